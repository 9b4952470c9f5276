"""The real connections, on loopback."""

import contextlib
import dataclasses
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

from tff_adaptive.federation import kits
from tff_adaptive.federation.flare import joined
from tff_adaptive.federation.issuing import issue
from tff_adaptive.federation.kits import Kit
from tff_adaptive.federation.network import Link, Relay


def until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def listening_at(port):
    """Returns the addresses, as the kernel writes them."""
    files = [Path("/proc/self/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for f in files if f.exists() for line in f.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")]


@contextlib.contextmanager
def serving(issued):
    kit = Kit.read(issued / "server")
    with Relay(kit, lambda _: None).serving(kit.server, joined):
        until(lambda: listening_at(kits.host_and_port(kit.server)[1]))
        yield


def opened(issued, name, **options):
    return Link.opened(Kit.read(issued / name), joined, **options)


def test_members_talk_through_a_server_that_restarts_and_strangers_stay_out(issued, tmp_path):
    b = Kit.read(issued / "b")
    host, port = kits.host_and_port(b.server)
    issue(b.server, ["b"], tmp_path)
    (tmp_path / "b" / kits.AUTHORITY).write_bytes((issued / "b" / kits.AUTHORITY).read_bytes())
    with contextlib.ExitStack() as stack:
        with serving(issued):
            assert listening_at(port) == [f"0100007F:{port:04X}"]
            stack.enter_context(socket.create_connection((host, port)))  # It says nothing.
            strangers = [
                dataclasses.replace(b, folder=tmp_path / "b"),  # Another federation's key.
                dataclasses.replace(b, name="c"),
                dataclasses.replace(b, name="admin"),
            ]
            for kit in strangers:
                stack.enter_context(Link.opened(kit, joined, trains=True))
            context = ssl.create_default_context(cafile=issued / "a" / kits.AUTHORITY)
            plain = socket.create_connection((host, port), timeout=60)
            with (
                contextlib.suppress(ssl.SSLError, ConnectionError),
                context.wrap_socket(plain, server_hostname="server") as no_certificate,
            ):
                assert no_certificate.recv(1) == b""

            site = stack.enter_context(opened(issued, "a"))
            until(lambda: site.token)
            admin = stack.enter_context(opened(issued, "admin", trains=True))
            until(admin.connections)
            with opened(issued, "admin", trains=True) as second:
                until(lambda: second.sites)
                assert second.is_busy and list(second.sites) == ["a"]
            first = admin.connections()
        until(lambda: not admin.connections())
        with serving(issued):
            until(admin.connections)
            assert list(first) == list(admin.connections()) == ["a"]
            assert first != admin.connections()
            admin.send(bytes(5_000_000), ["a", "b"])
            assert site.receive(60) == ("admin", bytes(5_000_000))
            site.send(b"reply")
            assert admin.receive(60) == ("a", b"reply")


def test_what_the_demo_starts_ends_with_it_even_if_it_is_killed(issued, tmp_path):
    port = kits.host_and_port(Kit.read(issued / "server").server)[1]
    program = (
        "import pathlib, sys; from tff_adaptive.federation.processes import Processes\n"
        "started = Processes(pathlib.Path(sys.argv[1]), len)\n"
        "started.start('server', 'federation', 'server', sys.argv[2]); started.wait('server')"
    )
    words = [sys.executable, "-c", program, tmp_path, f"--kit={issued / 'server'}"]
    with subprocess.Popen(words, cwd=Path(kits.__file__).parents[2]) as demo:
        try:
            until(lambda: listening_at(port))
        finally:
            demo.kill()
    until(lambda: not listening_at(port))


def test_a_site_takes_no_other_server_even_with_a_certificate_that_it_trusts(issued, tmp_path):
    a = Kit.read(issued / "a")
    issue(a.server, ["a"], tmp_path)
    with open(tmp_path / "a" / kits.AUTHORITY, "ab") as trusted:
        trusted.write((issued / "a" / kits.AUTHORITY).read_bytes())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*(issued / "server" / name for name in (kits.CERTIFICATE, kits.KEY)))
    with socket.create_server(kits.host_and_port(a.server)) as listener, opened(tmp_path, "a"):
        listener.settimeout(60)
        with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
            assert connection.recv(100) == b""
