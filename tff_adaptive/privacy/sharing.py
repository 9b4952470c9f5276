"""Whether a model is safe to share: the one list of reasons why it may not be."""

import enum
from collections.abc import Collection


class Reason(enum.Enum):
    """Why a model is not safe to share, and how to train one that is. Files store the names."""

    NO_NOISE = "it was trained without privacy", "give --epsilon"
    NO_EPSILON = "no epsilon covers all its training", "start without --initial_model"
    UNBOUNDED = "its epsilon is unbounded", "give --epsilon"
    SEED = "its noise follows from a typed seed, which can be guessed", "leave out --seed"
    TRIAL = (
        "it is a sweep's trial, whose noise follows from a known seed",
        "run bin/train.py with its flags.txt as --flagfile",
    )
    CANDIDATE = (
        "it is one of the trials of a private search, which must stay secret",
        "share the search's release/ folder",
    )
    SIMULATED_CLIENTS = (
        "its clients are made up, so epsilon is for no real person",
        "train on your own --data without --partition and --num_clients",
    )
    EXACT_SCHEMA = (
        "its classes and columns were taken from the data without noise",
        "leave out --schema=exact, or declare --class_names",
    )
    UNSAFE_START = (
        "it starts from a model that is not safe to share",
        "start without --initial_model",
    )
    UNKNOWN_START = (
        "it starts from a model that may have seen these clients without privacy",
        "give --initial_model_clients=other if that model never saw them",
    )
    EARLIER_RELEASE = (
        "an earlier release began it, and may have stored a single client's values in it",
        "start a new run",
    )


def verdict(reasons: Collection[Reason]) -> str:
    """Returns one line on whether the model is safe to share."""
    if not reasons:
        return "The model is safe to share."
    causes, remedies = zip(*(each.value for each in Reason if each in reasons), strict=True)
    return (
        f"This run is an experiment, and its model is not safe to share: {'; '.join(causes)}. "
        f"To train for release, {', and '.join(dict.fromkeys(remedies))}."
    )
