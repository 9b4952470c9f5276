"""A typed flag either has an effect or gets a warning."""

import re

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.cli.train import filed_and_typed
from tff_adaptive.config import typed_flags
from tff_adaptive.config.config import FLAGS, Config, overlay
from tff_adaptive.runs import api

PLAIN = ["--algorithm=fedavg", "--noise_multiplier=0", "--clipping=none", "--batch_size=0"]
PLAIN += ["--weight_averaging=none", "--eval_every=0", "--rounds=2"]
# With PLAIN, a linear model, and a file of features that has its own clients and test split.
IDLE = """
    eval_examples=7 sheet=a date_order=day
    decimal_mark=comma dirichlet_alpha=9 shards_per_client=3 test_fraction=0.4 split_seed=5
    validation_by=client vocabulary=characters algorithm_args=mu=1
    client_optimizer=adam final_learning_rate=9 gamma=9 bound_clock=local steps_per_round=9
    client_momentum=0.5 target_offset=3 target_scale=2 preprocessing_share=0.4
    averaging_power=1 frozen_weights=once delta=0.01 accountant=rdp
    clip_norm=1e-9 max_clip_norm=1 clip_quantile=0.1 clip_learning_rate=0.9
    mechanism=gaussian bands=2
    min_separation=2 max_participations=1 noise_at=server max_dropout_fraction=0.3
    max_colluding_fraction=0.1 device_availability=0.85 device_examples_per_second=20
    device_upload_mbps=2 device_spread=0.8 device_jitter=0.25 device_failure_chance=0.03
    device_seed=0 round_interval_minutes=15 feature_cache_mb=1 initial_model_clients=other
    train_alone metrics_share=0 metrics_split=test max_silos_per_unit=2
"""
# Idle only in other settings, each of which has a test here or beside its reader.
SOMETIMES_IDLE = """
    workers native_kernels client_column label_column ignore_columns text_column image_shape test_by
    feature_offset feature_scale deployment_population deployment_cohort pixel_range polarity
    orientation categorical_columns feature_scaling gap_markers categories sequence_length
    client_epochs max_client_examples
"""
# These take effect in every run that accepts them.
NEVER_IDLE = """
    preset output_dir resume seed rounds megabytes clients_per_round eval_every checkpoint_seconds
    data task classes partition num_clients validation_fraction model
    schema class_names privacy_unit
    initial_model loss metrics algorithm batch_size
    client_learning_rate client_weighting server_optimizer server_learning_rate server_momentum
    server_schedule weight_averaging download_bits epsilon noise_multiplier clipping sampling
    compression_bits secure_aggregation deployment_epsilon devices deadline_seconds quorum runtime
    ray_address skip_masks federation lora_rank centre_updates
"""


def names(text):
    return {word.partition("=")[0] for word in text.split()}


def test_every_flag_has_been_considered():
    assert names(IDLE) | names(SOMETIMES_IDLE) | names(NEVER_IDLE) == FLAGS.keys()
    assert not [name for name in names(NEVER_IDLE) if FLAGS[name].needs]


def linear(input_shape, num_classes):
    layer = tf.keras.layers.Dense(num_classes, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), layer])


def test_exactly_the_typed_flags_without_effect_get_a_warning(tmp_path, capsys):
    x = np.float32(np.random.default_rng(0).normal(size=(40, 3)))
    ids, is_test = np.repeat(list("abcd"), 10), np.arange(40) % 5 == 0
    np.savez(tmp_path / "a.npz", features=x, labels=x.argmax(1), client_ids=ids, is_test=is_test)
    idle = [f"--{word}" for word in IDLE.split()]
    (tmp_path / "flags.txt").write_text("--gamma=7\n--clip_norm=7\n")

    def run(name, *more):
        argv = [*PLAIN, f"--data={tmp_path}/a.npz", f"--output_dir={tmp_path / name}", *more]
        filed, typed = filed_and_typed(argv)
        flags = overlay(filed, typed) | {"model": linear}
        weights = api.train_with(api.load_source, flags, typed=typed).model.get_weights()[0]
        return weights, set(re.findall(r"--(\w+) has no effect", capsys.readouterr().out))

    plain, warned = run("plain", f"--flagfile={tmp_path}/flags.txt")
    assert not warned and np.abs(plain).max() > 0.01
    weights, warned = run("idle", *idle)
    assert warned == names(IDLE)
    np.testing.assert_allclose(weights, plain, atol=1e-7)


@pytest.mark.parametrize(
    ("flags", "idle", "used"),
    [
        (
            {"runtime": "tff"},
            "workers native_kernels",
            "gamma clip_norm delta averaging_power",
        ),
        ({"noise_multiplier": 0}, "deployment_population deployment_cohort", "clip_quantile"),
        ({"clipping": "fixed"}, "clip_quantile clip_learning_rate", "clip_norm"),
        ({"algorithm": "fedprox"}, "gamma", "algorithm_args client_optimizer"),
        ({"algorithm": "fedprox", "client_optimizer": "adabound"}, "", "gamma bound_clock"),
        ({"bound_clock": "local"}, "steps_per_round", "gamma"),
        ({"algorithm": "fedavg", "devices": "simulated"}, "", "steps_per_round device_seed"),
        ({"sampling": "cyclic"}, "min_separation", "bands"),
        ({"secure_aggregation": True}, "", "max_dropout_fraction max_colluding_fraction"),
    ],
)
def test_other_settings_decide_which_flags_are_idle(flags, idle, used):
    found = typed_flags.without_effect(Config.from_flags(flags).flags()).keys()
    assert found >= names(idle) and not found & names(used)
