import collections
import contextlib
import functools
import json
import shutil
import socket
import threading

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization

from tff_adaptive.federation import coordinator, network, site_run, wire
from tff_adaptive.federation.issuing import issue
from tff_adaptive.federation.kits import Kit
from tff_adaptive.federation.ledger import Ledger
from tff_adaptive.federation.messages import REPLIES, Message
from tff_adaptive.federation.network import Link, Relay
from tff_adaptive.federation.settings import SiteSettings
from tff_adaptive.federation.site import Site
from tff_adaptive.federation.sites import Sites
from tff_adaptive.runs import setup
from tff_adaptive.runtime import graphs

SITES = tuple("abcd")
SCHEMA = {
    "classes": ["no", "yes"],
    "label_columns": ["ill"],
    "client_column": "site",
    "columns": [
        {"name": "age"},
        {"name": "dose"},
        {"name": "ward", "kind": "category", "categories": ["east", "west"]},
    ],
}


@pytest.fixture(scope="session")
def issued(tmp_path_factory):
    """The kits of a federation on loopback with the sites a to d. Copy one to run a site."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    path = tmp_path_factory.mktemp("kits")
    issue(address, list("abcd"), path)
    return path


class Memory:
    """A `Network` inside this process, which records all that is handed to it.

    `tamper(sender, message)` may return another message for a site's reply, or None to lose it.
    Its clock stands still, but for a leap whenever `train` waits only for sites that are cut off.
    """

    def __init__(self):
        self.parties, self.cut, self.sent = {}, set(), []
        self.tamper = lambda sender, message: message
        self.now, self._busy = 0.0, set()

    def receive(self, receive, link, seconds):
        is_idle = not self._busy and link.connections().keys() == set(SITES) - self.cut
        found = receive(link, seconds)
        self.now += 1e6 * bool(self.cut and is_idle and found is None)
        return found

    @contextlib.contextmanager
    def __call__(self, kit, name, party, address):
        self.parties[name] = party
        self._tell(name, True)
        try:
            yield functools.partial(self._send, name)
        finally:
            self._tell(name, False)
            del self.parties[name]

    def set_cut(self, name, is_cut):
        if is_cut:
            self._tell(name, False)
        (self.cut.add if is_cut else self.cut.discard)(name)
        self._tell(name, True)

    def _is_up(self, *names):
        return all(name in self.parties and name not in self.cut for name in names)

    def _tell(self, name, is_connected):
        for client in set(self.parties) - {"server"} if name == "server" else [name]:
            if self._is_up("server", client):
                self.parties["server"].changed(client, is_connected)
                self.parties[client].changed("server", is_connected)

    def _send(self, sender, peer, headers, payload):
        self.sent.append((sender, dict(headers), payload))
        is_reply, is_up = payload and sender in SITES, self._is_up(sender, peer)
        if payload and peer in SITES and is_up:
            self._busy.add(peer)
        if is_reply:
            message = self.tamper(sender, Message.decode(payload, REPLIES))
            payload = message and message.encode()
        if is_up and payload is not None:
            self.parties[peer].received(sender, headers, payload)
        if is_reply:
            self._busy.discard(sender)


class Federation:
    """A server and the sites a to d, each on a thread, with the files of a small table."""

    def __init__(self, issued, folder):
        self.folder, self.network, self.running = folder, Memory(), {}
        self.said = collections.defaultdict(list)
        shutil.copytree(issued, folder / "kits")
        rng, everyone = np.random.default_rng(0), ["site,split,age,dose,ward,ill"]
        for name, size in zip(SITES, (90, 60, 75, 50), strict=True):
            rows = [everyone[0]]
            for i in range(size):
                age, dose, ward = rng.normal(60, 10), rng.normal(2, 1), rng.choice(["east", "west"])
                ill = "yes" if (age - 60) / 10 + dose - 2 > 0 else "no"
                rows.append(
                    f"{name},{'train' if i % 5 else 'test'},{age:.1f},{dose:.2f},{ward},{ill}"
                )
            everyone += rows[1:]
            (folder / f"{name}.csv").write_text("\n".join(rows))
        (folder / "all.csv").write_text("\n".join(everyone))
        (folder / "schema.json").write_text(json.dumps(SCHEMA))
        self.start_server()

    def kit(self, name):
        return Kit.read(self.folder / "kits" / name)

    def start_server(self):
        stack = self.running["server"] = contextlib.ExitStack()
        stack.enter_context(Relay(self.kit("server"), lambda _: None).serving("", self.network))

    def site(self, name, **settings):
        """Returns a site that is not connected. `stop` closes its ledger."""
        stack = self.running[name] = contextlib.ExitStack()
        settings = SiteSettings(**{"data": self.folder / f"{name}.csv", "budget": 3.0} | settings)
        ledger = stack.enter_context(Ledger.opened(self._ledger(name), settings.budget, None))
        return Site(self.kit(name), settings, ledger, self.said[name].append)

    def start(self, names=SITES, **settings):
        for name in names:
            site, stopped = self.site(name, **settings), threading.Event()
            site.answer = functools.partial(_alone, site.answer)
            link = self.running[name].enter_context(Link.opened(self.kit(name), self.network))
            thread = threading.Thread(target=site.serve, args=[link, stopped])
            thread.start()
            self.running[name].callback(thread.join)
            self.running[name].callback(stopped.set)

    def stop(self, names):
        for name in names:
            self.running.pop(name).close()

    def flags(self, **flags):
        usual = dict(schema=str(self.folder / "schema.json"), privacy_unit="example", verbose=False)
        return usual | dict(rounds=3, batch_size=0) | flags

    def train(self, output="run", callback=None, **flags):
        flags = flags if flags.get("resume") else self.flags(**flags)
        flags = flags | {"output_dir": self.folder / output, "federation": self.kit("admin").folder}
        flags.pop("verbose", None)
        return coordinator.train(flags, callback=callback, over=self.network)

    def account(self, name):
        return Ledger.account_in(self._ledger(name))

    def replies(self, name):
        sent = self.network.sent
        return [
            Message.decode(payload, REPLIES) for by, _, payload in sent if by == name and payload
        ]

    def _ledger(self, name):
        return self.folder / "kits" / name / "ledger.sqlite"


def _alone(answer, payload, lock=threading.Lock()):  # noqa: B008
    """Keras builds models with global state."""
    with lock:
        return answer(payload)


@pytest.fixture(scope="session")
def builds():
    return {}


@pytest.fixture
def federation(issued, tmp_path, monkeypatch, builds, local_context):
    """To be quick, the sites share one build of a round, and so do the starts of one `train`."""

    def share(module, name, key_of):
        build = getattr(module, name)

        def shared(*arguments):
            if (key := (name, key_of(*arguments))) not in builds:
                builds[key] = build(*arguments), arguments
            return builds[key][0]

        monkeypatch.setattr(module, name, shared)

    def of_round(config, population, code, algorithm, trace, feed, schedule):
        return repr((config.flags(), population.input_shape, schedule.plan.describe(1)))

    def of_site(config, prepared, *_):
        return repr((config.flags(), prepared.schema, prepared.charge, prepared.raw.num_units))

    share(site_run, "set_up", of_site)
    share(setup, "_process", of_round)
    share(wire, "Program", lambda computation, _: id(computation))
    share(graphs, "Runner", id)
    share(serialization, "load_pem_private_key", lambda key, _: key)
    monkeypatch.setattr(network, "_BEAT_SECONDS", 0.02)
    made, receive = Federation(issued, tmp_path), Link.receive
    monkeypatch.setattr(Link, "receive", lambda *given: made.network.receive(receive, *given))
    monkeypatch.setattr(Sites, "clock", lambda _: made.network.now)
    yield made
    made.stop(list(made.running))
    print(*(f"{name}: {line}" for name, lines in made.said.items() for line in lines), sep="\n")
