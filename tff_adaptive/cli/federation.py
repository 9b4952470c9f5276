"""The command that sets up a federation, and runs its server and its sites."""

import socket
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from tff_adaptive.cli import command, startup
from tff_adaptive.console import Console
from tff_adaptive.errors import UserError
from tff_adaptive.federation import kits, network
from tff_adaptive.federation.settings import InitSettings, KitSettings, SiteSettings
from tff_adaptive.settings import declarations

_USAGE = """
Trains across real sites, each of which keeps its data on its own machine.

  federation.py init --server=HOST:PORT --sites=a,b,c --output_dir=KITS
  federation.py server --kit=KITS/server
  federation.py site --kit=KITS/a --data=a.csv --budget=3
  federation.py status --kit=KITS/a       what a site has spent; with KITS/admin, who is connected
  federation.py demo                      all of it on this machine, on embedded data

Then: train.py --federation=KITS/admin --schema=schema.json --privacy_unit=example --epsilon=1
"""
_FLAGS = {
    "init": ["server", "sites", "output_dir"],
    "server": ["kit", "listen"],
    "site": ["kit", "ledger", *(declared.name for declared in declarations(SiteSettings))],
    "status": ["kit", "ledger"],
    "demo": ["output_dir"],
}
_NEEDED = {"init": _FLAGS["init"], "demo": []}
_STATUS_SECONDS = 10
_say = Console(verbose=True).say


def main() -> NoReturn:
    """Runs the command line."""
    command.run(_run)


def _run(argv: list[str]) -> None:
    groups = [InitSettings, KitSettings, SiteSettings]
    given, words = command.parse(argv, _USAGE, groups, positional=True)
    if len(words) != 1 or words[0] not in _FLAGS:
        raise UserError(f"Give one of {', '.join(_FLAGS)}. See --help.")
    action = words[0]
    for name in given.keys() - set(_FLAGS[action]):
        raise UserError(f"--{name} is not a flag of {action}. Leave it out.")
    for name in _NEEDED.get(action, ["kit"]):
        if not given.get(name):
            raise UserError(f"{action} needs --{name}. See --help.")
    kits.check_installed()
    {"init": _init, "server": _server, "site": _site, "status": _status, "demo": _demo}[action](
        given
    )


def _network() -> network.Network:
    from tff_adaptive.federation.flare import joined

    return joined


def _init(given: dict[str, Any]) -> None:
    sites, output = [name.strip() for name in given["sites"]], Path(given["output_dir"])
    from tff_adaptive.federation.issuing import issue

    issue(given["server"], sites, output.expanduser())
    _say(
        f"Wrote kits in {output} for server, admin, {', '.join(sites)}. Each holds a private key: "
        "give it to its party alone, by a safe channel, and delete your copy."
    )


def _server(given: dict[str, Any]) -> None:
    kit = kits.Kit.read(given["kit"], role=kits.SERVER)
    address = given.get("listen") or kit.server
    try:  # FLARE would try again for ever, in silence.
        socket.create_server(kits.host_and_port(address, "listen")).close()
    except OSError as error:
        raise UserError(
            f"The server cannot listen at {address}: {error.strerror}. If others reach it through "
            "a router, give this machine's own address as --listen."
        ) from None
    with network.Relay(kit, _say).serving(address, _network()):
        _say(f"Listening at {address} for {', '.join(kit.sites)}. Ctrl-C stops the server.")
        threading.Event().wait()


def _ledger_path(kit: kits.Kit, given: dict[str, Any]) -> Path:
    from tff_adaptive.federation.ledger import FILE

    if not given.get("ledger"):
        return kit.folder / FILE
    if not (path := Path(given["ledger"]).expanduser()).is_file():  # A new one has spent nothing.
        raise UserError(f"--ledger={path} does not exist. Give the {FILE} of this site's old kit.")
    return path


def _site(given: dict[str, Any]) -> None:
    kit, settings = kits.Kit.read(given["kit"], role="site"), command.build(SiteSettings, given)
    startup.prepare()
    from tff_adaptive.federation.ledger import Ledger

    terms = settings.budget, settings.delta, settings.privacy_unit
    with Ledger.opened(_ledger_path(kit, given), *terms) as ledger:
        from tff_adaptive.federation.site import Site

        startup.after_imports()
        if settings.clear_error:
            ledger.note_failure(None)
        site = Site(kit, settings, ledger, _say)
        _say(f"{kit.name}: {ledger.account().summary}")
        _say(f"Connecting to {kit.server}. Ctrl-C stops the site, and loses nothing.")
        with network.Link.opened(kit, _network()) as link:
            site.serve(link, threading.Event())


def _status(given: dict[str, Any]) -> None:
    kit = kits.Kit.read(given["kit"])
    if kit.role == kits.SERVER:
        raise UserError("The server keeps no status. Give the admin's kit, or a site's.")
    if kit.role == kits.ADMIN:
        with network.Link.opened(kit, _network()) as link:
            end = time.monotonic() + _STATUS_SECONDS
            while (sites := link.sites) is None and time.monotonic() < end:
                time.sleep(0.05)
        if sites is None:
            raise UserError(f"No server of this federation answers at {kit.server}.")
        for name in kit.sites:
            _say(f"{name}: {'connected' if name in sites else 'not connected'}")
        _say("A run is going." if link.is_busy else "No run is going.")
        return
    from tff_adaptive.federation.ledger import Ledger

    if not (path := _ledger_path(kit, given)).exists():
        _say(f"{kit.name} has no ledger at {path}. The site makes one when it first starts.")
        return
    account = Ledger.account_in(path)
    _say(f"{kit.name}: {account.summary}")
    for run, began, rounds, epsilon in account.runs:
        _say(f"  {began}  run {run}, {rounds} rounds, which brought the total to {epsilon:g}")


def _demo(given: dict[str, Any]) -> None:
    from tff_adaptive.federation import demo
    from tff_adaptive.store import folder

    with folder.chosen(given.get("output_dir")) as path:
        demo.run(path, _say)
