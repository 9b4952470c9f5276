"""`train --federation`: agrees a run with the sites, and runs the server's half of its rounds."""

import contextlib
import dataclasses
import json
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive.config.config import Config
from tff_adaptive.config.flag_files import read_flags, write_flags
from tff_adaptive.config.resolve import resolve
from tff_adaptive.console import Console
from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.federation import code, flare, messages, network
from tff_adaptive.federation import flags as rules
from tff_adaptive.federation.kits import ADMIN, Kit
from tff_adaptive.federation.outline import Members
from tff_adaptive.federation.sites import Sites
from tff_adaptive.runs.api import Result
from tff_adaptive.store import folder, layout


@dataclasses.dataclass(frozen=True)
class Launch:
    """Stored before any site releases anything, so that a crash even then spends nothing twice.

    Attributes:
      name: What the sites' ledgers call the run.
      given: The flags of a run that has no record yet.
    """

    name: str
    kit: str
    deadline: float | None
    given: dict[str, Any]
    units: dict[str, int]

    @staticmethod
    def of(path: Path, given: dict[str, Any], resume: bool, has_record: bool) -> "Launch":
        """Takes `federation` and `deadline_seconds` out of `given`."""
        kit, deadline = given.pop("federation", None), given.pop("deadline_seconds", None)
        if deadline is not None and not 0 < deadline < np.inf:
            raise UserError(f"--deadline_seconds={deadline} must be above 0.")
        own = {name: v for name, v in given.items() if name not in ("resume", "output_dir")}
        own = json.loads(json.dumps(own, default=str))
        place = str(Path(kit or "").expanduser().absolute())
        new = Launch(secrets.token_hex(8), place, deadline, own, {})
        if not (path / layout.FEDERATION).exists():
            if has_record:
                raise UserError(f"{path} holds a simulation, which cannot go on with --federation.")
            return new
        try:
            old = Launch(**layout.read_json(path / layout.FEDERATION))
        except TypeError as error:
            raise UserError(f"{path / layout.FEDERATION} is damaged: {error}.") from None
        if not has_record and own != old.given and not (resume and not own):
            return dataclasses.replace(new, kit=new.kit if kit else old.kit)
        deadline = deadline or (old.deadline if resume else None)
        return dataclasses.replace(old, kit=new.kit if kit else old.kit, deadline=deadline)

    def write(self, path: Path) -> None:
        (path / layout.CHECKPOINTS).mkdir(mode=0o700, exist_ok=True)
        layout.write_json(path / layout.FEDERATION, dataclasses.asdict(self), mode=0o600)


def train(
    flags: Mapping[str, Any],
    *,
    typed: Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    verbose: bool = True,
    after_imports: Callable[[], None] = lambda: None,
    over: network.Network = flare.joined,
) -> Result:
    """Does `train` on real sites. `typed` are the flags to warn of, by default all of them."""
    given, console = rules.checked(flags), Console(verbose)
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(folder.chosen(given.get("output_dir")))
        record = stack.enter_context(folder.claim(path, resume := bool(given.get("resume"))))
        launch = Launch.of(path, given, resume, record is not None)
        kit = Kit.read(launch.kit, "federation", ADMIN)
        link = stack.enter_context(network.Link.opened(kit, over, trains=True))
        sites = Sites(link, kit.server, console.say)

        def load(config: Config) -> Members:
            if record is not None:
                return Members(Schema.from_json(record.preprocessing["schema"]), launch.units)
            schema = rules.declared_schema(config)
            request = messages.Describe(
                data_schema=code.schema_to_send(schema, config.model.model),
                privacy_unit=config.data.privacy_unit,
            )
            units = sites.ask(kit.sites, request, messages.Described, lambda _, r, __: r.units)
            return Members(schema, units)

        given = given if record else rules.with_defaults(launch.given)
        config, members = resolve(given, load, record)
        launch = dataclasses.replace(launch, units=dict(members.units))
        launch.write(path)

        from tff_adaptive.federation import agreement
        from tff_adaptive.federation.rounds import SitesTrainer
        from tff_adaptive.runs import messages as lines
        from tff_adaptive.runs.loop import Loop
        from tff_adaptive.runtime.choice import prepare

        after_imports()
        prepare(config.runtime)
        ready, offer = agreement.agreed(launch.name, config, members, record, sites)
        watched = rules.to_warn_of(flags if typed is None else typed)
        for line in lines.unused_flags(ready, watched, rules.WITHOUT_EFFECT):
            console.say(line)
        for line in lines.introduction(ready, path):
            console.say(line)
        trainer = SitesTrainer(ready, kit, sites, offer, launch.deadline)
        stack.enter_context(trainer.running(console.say))
        loop = Loop(path, ready, trainer, console)
        where = {"data": None, "federation": launch.kit, "deadline_seconds": launch.deadline}
        write_flags(path, read_flags(path / layout.FLAGS) | where)
        loop.try_saving()
        trainer.begin(loop.progress)
        summary = loop.run(callback)
    for line in lines.conclusion(ready, summary, path):
        console.say(line)
    return Result(summary, path, ready.model)
