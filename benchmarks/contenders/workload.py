"""What every contender trains, and how it takes turns."""

import argparse
import os
import sys
from typing import Any

import numpy as np

CLASSES = 62
SHAPE = (28, 28, 1)
EXAMPLES = 200
BATCH = 20
# Text: windows of a client, their length, and the batch size of Reddi et al. 2021.
TOKENS, WINDOWS, LENGTH, TEXT_BATCH = 90, 16, 80, 4
UNITS_IN_A_STEP = 240  # In a silo.
LEARNING_RATE = 1e-3
CLIP_NORM = 0.1
NOISE_MULTIPLIER = 1.0
ROUNDS = 1000  # Planned, and never reached.
CORES = len(os.sched_getaffinity(0))
DONE = "round done"


def arguments() -> argparse.Namespace:
    """Returns what rounds.py gave. `spread` is what runs side by side: clients or a kernel."""
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("cohort", type=int)
    parser.add_argument("data")
    parser.add_argument("spread", choices=("clients", "kernels"))
    parser.add_argument("--compile", action="store_true", help="use the C compiler")
    given = parser.parse_args()
    given.batch = TEXT_BATCH if given.model == "lstm" else BATCH
    return given


def load_clients(path: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns each client's float32 images or tokens, and int32 labels."""
    with np.load(path) as file:
        train = ~file["is_test"]
        if "tokens" in file:
            x = file["tokens"][train].astype(np.float32).reshape(-1, WINDOWS, LENGTH)
        else:
            x = (file["images"][train] / np.float32(255)).reshape(-1, EXAMPLES, *SHAPE)
        y = file["labels"][train].astype(np.int32)
    return list(zip(x, y.reshape(*x.shape[:2], *y.shape[1:]), strict=True))


def keras_model(name: str) -> Any:
    """Returns this project's model of that name. Only this function needs TensorFlow."""
    from tff_adaptive.models import architectures, text

    if name == "lstm":
        return text.lstm((LENGTH,), TOKENS, text.Vocabulary(("",) * TOKENS), per_token=True)
    return getattr(architectures, "centred_mlp" if name == "mlp" else name)(SHAPE, CLASSES)


def end_round() -> None:
    """Tells rounds.py that a round is over, and waits until it asks for the next."""
    print(DONE, flush=True)
    if not sys.stdin.readline():
        sys.exit()


def isolate() -> None:
    """Restarts this program in a network namespace of its own, where its ports reach nobody."""
    namespace = os.readlink("/proc/self/ns/net")
    if os.environ.setdefault("BENCHMARK_OUTER_NETWORK", namespace) == namespace:
        script = 'ip link set lo up && exec "$@"'
        program = [sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", script, "sh", *program])
