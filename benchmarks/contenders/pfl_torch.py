"""pfl's FederatedAveraging on PyTorch, with fused Adam and channels-last convolutions."""

import functools
import os
import subprocess
import sys
from typing import Any

import numpy as np
import workload


def start_peers() -> None:
    """Makes this the first of a process per core, which pfl finds through the environment."""
    if "PFL_WORKER_RANK" not in os.environ:
        addresses = ",".join(f"127.0.0.1:{8000 + rank}" for rank in range(workload.CORES))
        os.environ.update(PFL_WORKER_ADDRESSES=addresses, GLOO_SOCKET_IFNAME="lo")
        for rank in reversed(range(workload.CORES)):
            os.environ["PFL_WORKER_RANK"] = str(rank)
            if rank:
                subprocess.Popen([sys.executable, *sys.argv], stdin=subprocess.DEVNULL)


def build_network(name: str, compiled: bool) -> Any:
    import torch
    from torch import nn

    class ChannelsLastFlatten(nn.Module):
        def forward(self, x: Any) -> Any:
            return x.permute(0, 2, 3, 1).flatten(1)

    class Lstm(nn.LSTM):
        def forward(self, x: Any) -> Any:
            return super().forward(x)[0].flatten(0, 1)

    relu = functools.partial(nn.ReLU, inplace=True)
    if name == "mlp":
        layers = [nn.Flatten(), nn.Linear(784, 200), relu(), nn.Linear(200, 200), relu()]
        layers += [nn.Linear(200, workload.CLASSES)]
    elif name == "lstm":
        layers = [nn.Embedding(workload.TOKENS, 8), Lstm(8, 256, 2, batch_first=True)]
        layers += [nn.Linear(256, workload.TOKENS)]
    else:
        layers = [nn.Conv2d(1, 32, 3), relu(), nn.Conv2d(32, 64, 3), relu(), nn.MaxPool2d(2)]
        layers += [ChannelsLastFlatten(), nn.Dropout(0.25), nn.Linear(9216, 128), relu()]
        layers += [nn.Dropout(0.5), nn.Linear(128, workload.CLASSES)]
    network = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    forward = torch.compile(network) if compiled else network
    network.loss = lambda x, y: nn.functional.cross_entropy(forward(x), y.flatten())
    network.metrics = lambda x, y: {}  # pfl insists on evaluating in the first round.
    return network


def main() -> None:
    given = workload.arguments()
    workload.isolate()  # torch.distributed listens on every interface.
    if given.spread == "clients":
        start_peers()
    os.environ["OMP_NUM_THREADS"] = str(1 if given.spread == "clients" else workload.CORES)
    import torch
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel
    from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

    class TakeTurns(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
            if os.environ.get("PFL_WORKER_RANK", "0") == "0":
                workload.end_round()
            if torch.distributed.is_initialized():
                torch.distributed.barrier()  # Or the peers would start before the clock does.
            return False, Metrics()

    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    np.random.seed(0)
    tensors = [map(torch.from_numpy, client) for client in workload.load_clients(given.data)]
    clients = [(x.permute(0, 3, 1, 2) if x.ndim == 4 else x.long(), y.long()) for x, y in tensors]
    data = FederatedDataset(
        lambda i: Dataset(clients[i]), get_user_sampler("minimize_reuse", list(range(len(clients))))
    )
    noise = GaussianMechanism(workload.CLIP_NORM, workload.NOISE_MULTIPLIER)
    network = build_network(given.model, given.compile)
    FederatedAveraging().run(
        NNAlgorithmParams(workload.ROUNDS, workload.ROUNDS, given.cohort, None),
        SimulatedBackend(data, data, postprocessors=[CentrallyAppliedPrivacyMechanism(noise)]),
        PyTorchModel(
            network,
            functools.partial(torch.optim.Adam, fused=True),
            torch.optim.SGD(network.parameters(), 1.0),
        ),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=workload.LEARNING_RATE,
            local_batch_size=given.batch,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[TakeTurns()],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    main()
