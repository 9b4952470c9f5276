"""Named recipes. Flags given beside a preset win."""

from typing import Any

# Spelled out, so that a change of defaults leaves the presets as they are.
_FADABOUND = {
    "data": "emnist",
    "model": "fixed_cnn",
    "algorithm": "fadabound",
    "client_learning_rate": 0.001,
    "gamma": 0.03,
    "batch_size": 20,
    "server_optimizer": "momentum",
    "server_momentum": 0.8,
    "weight_averaging": "polynomial",
    "averaging_power": 8.0,
    "epsilon": 2.0,
}
_NEXT_CHARACTER = {
    "data": "shakespeare",
    "task": "next_token",
    "vocabulary": "characters",
    "sequence_length": 80,
    "algorithm": "fedavg",
    "server_momentum": 0.8,
    "weight_averaging": "polynomial",
    "averaging_power": 8.0,
}

PRESETS: dict[str, dict[str, Any]] = {
    "emnist_digits": _FADABOUND
    | {
        "classes": "digits",
        "rounds": 160,
        "clients_per_round": 250,
        "final_learning_rate": 1.0,
        "server_learning_rate": 0.4,
        "clip_norm": 0.5,
        "clip_quantile": 0.7,
    },
    "emnist_characters": _FADABOUND
    | {
        "classes": "all",
        "rounds": 120,
        "clients_per_round": 300,
        "final_learning_rate": 0.2,
        "server_learning_rate": 0.6,
        "clip_norm": 0.3,
        "clip_quantile": 0.5,
    },
    # In a private run this short, FedAvg did best: see docs/results.md.
    "fedavg_short": _FADABOUND
    | {
        "algorithm": "fedavg",
        "classes": "all",
        "rounds": 30,
        "clients_per_round": 50,
        "client_learning_rate": 0.1,
        "server_learning_rate": 0.3,
        "clip_norm": 0.3,
        "clip_quantile": 0.5,
    },
    # The scheme of Wu et al. 2022, with all five steps. The numbers are ours, not the paper's.
    "paper": _FADABOUND
    | {
        "classes": "digits",
        "rounds": 60,
        "devices": "simulated",
        "clients_per_round": 170,
        "quorum": 120,
        "client_learning_rate": 1.0,
        "final_learning_rate": 1.0,
        "clipping": "fixed",
        "clip_norm": 1.0,
        "compression_bits": 8,
        "secure_aggregation": True,
        "server_optimizer": "sgd",
        "server_learning_rate": 1.0,
        "server_momentum": 0.0,
        "weight_averaging": "none",
    },
    # The next character. `bands` is left to the plan, since it depends on the population's size.
    "shakespeare": _NEXT_CHARACTER
    | {
        "model": "ngram",
        "epsilon": 8.0,
        "rounds": 45,
        "clients_per_round": 223,
        "sampling": "cyclic",
        "mechanism": "banded",
        "clipping": "fixed",
        "clip_norm": 0.4,
        "max_client_examples": 48,
        "batch_size": 12,
        "client_learning_rate": 0.5,
        "server_optimizer": "momentum",
        "server_learning_rate": 1.0,
    },
    "shakespeare_nonprivate": _NEXT_CHARACTER
    | {
        "model": "large_ngram",
        "noise_multiplier": 0.0,
        "rounds": 130,
        "clients_per_round": 12,
        "sampling": "fixed",
        "clipping": "none",
        "client_weighting": "examples",
        "max_client_examples": 160,
        "batch_size": 24,
        "client_learning_rate": 0.8,
        "server_optimizer": "adam",
        "server_learning_rate": 0.015,
        "eval_every": 50,
    },
    # TFF's tutorial "Differential privacy in TFF".
    "tff_tutorial": {
        "data": "emnist",
        "classes": "digits",
        "model": "mlp",
        "algorithm": "fedavg",
        "client_learning_rate": 0.01,
        "batch_size": 32,
        "client_epochs": 1,
        "server_optimizer": "momentum",
        "server_learning_rate": 1.0,
        "server_momentum": 0.9,
        "server_schedule": "constant",
        "weight_averaging": "none",
        "rounds": 100,
        "clients_per_round": 120,
        "noise_multiplier": 1.2,
        "accountant": "rdp",
        "clipping": "adaptive",
        "clip_norm": 0.1,
        "clip_quantile": 0.5,
        "clip_learning_rate": 0.2,
    },
    # FedAvg in Reddi et al., "Adaptive federated optimization", ICLR 2021.
    "reddi_fedavg": {
        "data": "emnist",
        "classes": "all",
        "model": "cnn",
        "algorithm": "fedavg",
        "client_learning_rate": 0.1,
        "batch_size": 20,
        "client_epochs": 1,
        "client_weighting": "examples",
        "server_optimizer": "sgd",
        "server_learning_rate": 1.0,
        "server_schedule": "constant",
        "weight_averaging": "none",
        "rounds": 1500,
        "clients_per_round": 10,
        "sampling": "fixed",
        "noise_multiplier": 0.0,
        "clipping": "none",
        "eval_every": 100,
    },
}
