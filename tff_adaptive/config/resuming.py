"""What may change when a run is resumed, and what is refused."""

from collections.abc import Mapping
from typing import Any

from tff_adaptive.config.config import FLAGS, Config, overlay, with_preset
from tff_adaptive.errors import UserError
from tff_adaptive.learning.settings import BUILT_IN
from tff_adaptive.settings import Role
from tff_adaptive.store.folder import Record

_MAY_CHANGE = (Role.INCIDENTAL, Role.FILE, Role.LENGTH, Role.BUDGET)


def seed_secret(seed: int) -> bytes:
    """Returns the secret that stands for `--seed`."""
    return str(seed).encode()


def resumed_config(record: Record, given: Mapping[str, Any]) -> Config:
    """Returns the stored settings with the changes that a resume allows."""
    changes = with_preset(given)
    changes.pop("preset", None)
    if changes.get("noise_multiplier") == record.noise_multiplier:
        del changes["noise_multiplier"]  # As an extended run's flags.txt has it.
    if "bands" in record.design and changes.get("bands") == record.design["bands"]:
        del changes["bands"]
    if "runtime" in changes:
        changes.setdefault("ray_address", None)
    before = Config.from_flags(record.flags)
    stored = before.flags()
    if not {stored["algorithm"], changes.get("algorithm", stored["algorithm"])} & BUILT_IN.keys():
        stored["algorithm"] = changes.pop("algorithm", stored["algorithm"])  # Its file may move.
    for name, value in changes.items():
        if name in ("algorithm", "server_optimizer") and value != stored[name]:
            raise _changed(name, value, stored[name])
    config = Config.from_flags(overlay(stored, changes))

    old, new = before.flags(), config.flags()
    if (old["initial_model"] is None) != (new["initial_model"] is None):
        raise _changed("initial_model", new["initial_model"], old["initial_model"])
    for name in sorted(new, key=lambda name: name not in changes):
        if new[name] != old[name] and FLAGS[name].role not in _MAY_CHANGE:
            raise _changed(name, new[name], old[name])
    old_budget, budget = before.privacy.budget, config.privacy.budget
    if budget != old_budget and (budget is None or old_budget is None or budget < old_budget):
        raise _changed("epsilon", budget, old_budget)
    seed = config.run.seed
    if seed is not None and seed_secret(seed).hex() != record.secret:
        raise UserError("--seed is not the one that this run was started with. Leave it out.")
    return config.settled()


def check_fingerprints(record: Record, found: Mapping[str, str], config: Config) -> None:
    """Refuses data, a model, an algorithm or devices other than those that the run began with."""
    for name, fingerprint in found.items():
        if fingerprint != record.fingerprints.get(name, fingerprint):
            name = name.removesuffix("_outline")
            loss = " or the loss" * (name == "model")
            raise UserError(
                f"--{name}={config.flags()[name]}{loss} has changed since this run began, so the "
                f"run cannot be resumed. Restore the {name}, or start in a new --output_dir."
            )


def check_first_weights(record: Record, sha256: str) -> None:
    """Refuses to replay a run from other weights, which would put its noise on other updates."""
    if record.first_weights not in (None, sha256):
        raise UserError(
            "This run has no usable checkpoint, and --model now starts from other weights than it "
            "did, so the run cannot be replayed. Restore them, or start in a new --output_dir."
        )


def check_rounds(record: Record, rounds: int, config: Config) -> None:
    """Refuses a length that the run cannot take."""
    flag = "--rounds" if config.run.rounds else "--megabytes"
    if rounds < record.rounds_calibrated:
        raise UserError(
            f"{flag} gives {rounds} rounds, and this run was started with "
            f"{record.rounds_calibrated}. A resume can only add rounds."
        )
    if rounds != record.rounds_calibrated and "metrics_noise_multiplier" in record.design:
        raise UserError(
            f"{flag} cannot change with --metrics_share, which pays for the metrics of round "
            f"{record.rounds_calibrated} alone. Train on from this run with --initial_model."
        )
    if rounds != record.rounds_calibrated and config.server.server_schedule == "cosine":
        raise UserError(
            f"{flag} cannot change with --server_schedule=cosine, which ends at round "
            f"{record.rounds_calibrated}. Train on from this run with --initial_model instead."
        )


def _changed(name: str, new: Any, old: Any) -> UserError:
    was = f"without --{name}" if old is None else f"with --{name}={old}"
    return UserError(
        f"--{name}={new} cannot be used to resume a run that was started {was}. Leave it out, or "
        "start in a new --output_dir."
    )
