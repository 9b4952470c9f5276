"""All that we use of NVIDIA FLARE: its certificates, and its connections with mutual TLS.

FLARE's jobs are left out. They let a server deploy files, run commands and fetch logs at a site,
and a site here does nothing for the server but answer our messages.
"""

import contextlib
import datetime
import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding
from nvflare.fuel.f3.comm_error import CommError
from nvflare.fuel.f3.communicator import Communicator
from nvflare.fuel.f3.drivers.aio_tcp_driver import AioTcpDriver
from nvflare.fuel.f3.drivers.connector_info import Mode
from nvflare.fuel.f3.endpoint import Endpoint, EndpointMonitor, EndpointState
from nvflare.fuel.f3.message import Message, MessageReceiver
from nvflare.lighter import utils

from tff_adaptive.federation import kits
from tff_adaptive.federation.network import Headers, Party, Send

VALID_DAYS = 3 * 365
_APP = 1
_STOP_SECONDS = 2.0


def provision(names: Sequence[str]) -> tuple[bytes, dict[str, tuple[bytes, bytes]]]:
    """Returns a new authority's certificate, and a key and a certificate for each name, as PEM."""
    signer, public = utils.generate_keys()
    authority = utils.Identity(f"federation-{secrets.token_hex(8)}")
    # A day's grace, for machines whose clocks are behind.
    since = datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(days=1)

    def certified(subject: Any, key: Any) -> bytes:
        is_root = subject is authority
        made = utils.generate_cert(
            subject, authority, signer, key, VALID_DAYS, ca=is_root, not_valid_before=since
        )
        return utils.serialize_cert(made)

    keys = {name: utils.generate_keys() for name in names}
    return certified(authority, public), {
        name: (utils.serialize_pri_key(private), certified(utils.Identity(name), own))
        for name, (private, own) in keys.items()
    }


@contextlib.contextmanager
def joined(kit: kits.Kit, name: str, party: Party, address: str) -> Iterator[Send]:
    """Is a `Network`. The server listens at `address` alone, and the others connect only to it."""
    logging.getLogger("nvflare").setLevel(logging.CRITICAL)  # We report what a user can act on.
    host, port = kits.host_and_port(address)
    side = "server" if kit.role == kits.SERVER else "client"
    parameters = {
        "url": f"satcp://{address}",
        "scheme": "satcp",
        "host": host,
        "port": port,
        "ca_cert": str(kit.folder / kits.AUTHORITY),
        f"{side}_cert": str(kit.folder / kits.CERTIFICATE),
        f"{side}_key": str(kit.folder / kits.KEY),
    }
    peers = (kits.ADMIN, *kit.sites) if kit.role == kits.SERVER else (kits.SERVER,)
    driver = _PinnedDriver({kit.certificates[peer].public_bytes(Encoding.DER) for peer in peers})
    communicator, listener = Communicator(Endpoint(name)), _Listener(party)
    communicator.register_message_receiver(_APP, listener)
    communicator.register_monitor(listener)
    mode = Mode.PASSIVE if kit.role == kits.SERVER else Mode.ACTIVE
    communicator.add_connector_advanced(driver, mode, parameters, secure=True)

    def send(peer: str, headers: Headers, payload: bytes) -> None:
        with contextlib.suppress(CommError):  # A message to a peer that has gone is lost.
            communicator.send(Endpoint(peer), _APP, Message(dict(headers), payload))

    communicator.start()
    try:
        yield send
    finally:
        _within(_STOP_SECONDS, communicator.stop)


def _within(seconds: float, action: Callable[[], None]) -> None:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(seconds)


class _PinnedDriver(AioTcpDriver):
    """Admits only the kit's certificates. FLARE's clients also trust the system's authorities."""

    def __init__(self, admitted: set[bytes]) -> None:
        super().__init__()
        self._admitted = admitted

    def add_connection(self, conn: Any) -> None:
        if conn.writer.get_extra_info("ssl_object").getpeercert(True) in self._admitted:
            super().add_connection(conn)
        else:
            conn.close()


class _Listener(MessageReceiver, EndpointMonitor):
    """FLARE has checked that an endpoint's name, up to its first dot, is its certificate's."""

    def __init__(self, party: Party) -> None:
        self._party = party

    def process_message(self, endpoint: Any, connection: Any, app_id: int, message: Any) -> None:
        headers = message.headers if isinstance(message.headers, dict) else {}
        self._party.received(endpoint.name, headers, message.payload or b"")

    def state_change(self, endpoint: Any) -> None:
        self._party.changed(endpoint.name, endpoint.state == EndpointState.READY)
