"""DP-SGD in Opacus on `small_cnn`. A turn is one epoch.

With `clients`, each core has a process and a share of the data, and they never even average.
"""

import argparse
import multiprocessing
from typing import Any

import numpy as np
import workload

MODES = ("ghost", "hooks", "ew")


def network() -> Any:
    from torch import nn

    first = [nn.Conv2d(1, 16, 8, 2, 3), nn.Tanh(), nn.MaxPool2d(2, 1)]
    second = [nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)]
    head = [nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)]
    return nn.Sequential(*first, *second, *head)


def train(given: argparse.Namespace, rank: int, processes: int, barrier: Any) -> None:
    import opacus
    import torch

    torch.set_num_threads(workload.CORES // processes)
    with np.load(given.data) as file:
        rows = np.flatnonzero(~file["is_test"])[rank::processes]
        x = torch.tensor((0.964 - file["images"][rows, None] / np.float32(255)) / 0.16).float()
        y = torch.tensor(file["labels"][rows]).long()
    model, loss = network(), torch.nn.CrossEntropyLoss()
    model = model.to(memory_format=torch.channels_last)  # A quarter faster.
    made = opacus.PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), workload.LEARNING_RATE, fused=True),
        criterion=loss,
        data_loader=torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(x, y), workload.UNITS_IN_A_STEP
        ),
        noise_multiplier=workload.NOISE_MULTIPLIER,
        max_grad_norm=workload.CLIP_NORM,
        grad_sample_mode=given.mode,
    )
    model, optimizer, loss = made[0], made[1], made[2] if given.mode == "ghost" else loss
    while True:
        for _ in range(len(y) // workload.UNITS_IN_A_STEP):
            # Indexing the tensors is quicker than the data loader's own Poisson batches.
            batch = torch.where(torch.rand(len(y)) < workload.UNITS_IN_A_STEP / len(y))[0]
            optimizer.zero_grad()
            loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
        barrier.wait()
        if not rank:
            workload.end_round()
        barrier.wait()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("spread", choices=("clients", "kernels"))
    parser.add_argument("mode", choices=MODES)
    given = parser.parse_args()
    processes = workload.CORES if given.spread == "clients" else 1
    barrier = multiprocessing.Barrier(processes)
    for rank in range(1, processes):
        arguments = given, rank, processes, barrier
        multiprocessing.Process(target=train, args=arguments, daemon=True).start()
    train(given, 0, processes, barrier)


if __name__ == "__main__":
    main()
