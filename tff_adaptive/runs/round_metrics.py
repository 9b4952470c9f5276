"""What one round measured, as a typed record."""

import dataclasses
from typing import Any

from tff_adaptive.participation.fleet import Outcome
from tff_adaptive.runs.setup import Setup


@dataclasses.dataclass(frozen=True)
class RoundMetrics:
    """None stands for what this run does not measure.

    The guarantee covers `clip_norm`, `noise_stddev` and those named `noised_`, and no other.

    Attributes:
      frozen_download_bytes: The part of `download_bytes` that frozen weights take.
      gradient_norm: In silos, the mean over sampled units, of which `clipped_fraction` is too.
      optimizer: Means over clients of AdaBound's bounds, and of the shares of weights at them.
      scalars: Means over clients of the algorithm's own scalars.
      watched: What an audit of silos keeps track of.
    """

    train_loss: float | None
    train_accuracy: float | None
    clients: int
    non_finite_clients: int | None
    upload_bytes: int
    download_bytes: int
    frozen_download_bytes: int | None = None
    entropy_coded_upload_bytes: int | None = None
    abandoned: bool | None = None
    clip_norm: float | None = None
    noise_stddev: float | None = None
    noised_clipped_fraction: float | None = None
    noised_mean_norm: float | None = None
    update_norm: float | None = None
    sampled_units: int | None = None
    non_finite_units: int | None = None
    gradient_norm: float | None = None
    clipped_fraction: float | None = None
    optimizer: dict[str, float] = dataclasses.field(default_factory=dict)
    scalars: dict[str, float] = dataclasses.field(default_factory=dict)
    watched: Any = None

    @staticmethod
    def of(
        setup: Setup, measured: Any, outcome: Outcome, abandoned: bool, new: int
    ) -> "RoundMetrics":
        """Reads the learning process's measurements. `new` clients were in their first round."""
        work, plan, clients = measured["client_work"], setup.schedule.plan, len(outcome.reported)
        traffic, dropped = setup.schedule.traffic, len(outcome.dropped)
        upload, download = traffic.of_round(clients, dropped, new)
        frozen = traffic.download.frozen_bytes_sent(new)
        anyone_trained = clients and not abandoned
        measures = _of_aggregator(setup, measured["aggregator"], clients, upload)
        return RoundMetrics(
            train_loss=work["train"]["loss"],
            train_accuracy=work["train"]["accuracy"] if setup.task.link else None,
            clients=clients,
            upload_bytes=upload,
            download_bytes=download,
            frozen_download_bytes=frozen if traffic.download.frozen_bytes else None,
            abandoned=abandoned if plan.secure_aggregation else None,
            noised_mean_norm=measured["mean_norm"] if plan.is_private else None,
            optimizer=dict(work["optimizer"]) if anyone_trained else {},
            scalars=dict(work.get("scalars", {})) if anyone_trained else {},
            **measures | (_of_silos(setup, measured) if plan.silos else _of_clients(work)),
        )

    def by_name(self) -> dict[str, Any]:
        """Returns the entries of a line of `metrics.jsonl`."""
        named = {name: value for name, value in vars(self).items() if value is not None}
        scalars = {f"client_{name}": value for name, value in named.pop("scalars").items()}
        optimizer = named.pop("optimizer")
        return named | optimizer | scalars


def _of_clients(work: Any) -> dict[str, Any]:
    return {"non_finite_clients": work["non_finite_clients"]}


def _of_silos(setup: Setup, measured: Any) -> dict[str, Any]:
    plan, units = setup.schedule.plan, measured["client_work"]["units"]
    return {
        "non_finite_clients": measured["aggregator"]["unprotected"]["non_finite_updates"],
        "clip_norm": None if plan.clipping == "none" else plan.clip_norm,
        "clipped_fraction": units["clipped_fraction"],
        "gradient_norm": units["gradient_norm"],
        "sampled_units": int(units["sampled"]),
        "non_finite_units": int(units["non_finite"]),
        "watched": measured["client_work"].get("watched"),
    }


def _of_aggregator(setup: Setup, measured: Any, clients: int, upload: int) -> dict[str, Any]:
    if not setup.has_private_aggregator:
        if setup.schedule.plan.clipping == "none":
            return {}
        clipped = measured["clipped_count"] / max(clients, 1)
        return {"clip_norm": measured["clipping_norm"], "clipped_fraction": clipped}
    private, exact = measured["private"], measured["unprotected"]
    saved = exact["upload_bytes"] - exact["entropy_coded_bytes"]
    compresses = setup.schedule.plan.compression_bits
    return {
        "clip_norm": private.get("clip_norm"),
        "noise_stddev": private.get("noise_stddev"),
        "noised_clipped_fraction": private.get("clipped_fraction"),
        "update_norm": exact["update_norm"],
        "clipped_fraction": exact["clipped_fraction"],
        "entropy_coded_upload_bytes": upload - saved if compresses else None,
    }
