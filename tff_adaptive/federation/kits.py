"""A kit is the folder that makes one party a member: its key, and everyone's certificates."""

import dataclasses
import functools
import json
import re
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tff_adaptive.errors import UserError
from tff_adaptive.extras import require

SERVER, ADMIN = "server", "admin"
DESCRIPTION, KEY, CERTIFICATE, AUTHORITY = "kit.json", "own.key", "own.crt", "authority.crt"
_ADDRESS = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]*):([0-9]{1,5})")
_PADDING = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH)


@dataclasses.dataclass(frozen=True)
class Kit:
    """One party's kit.

    Attributes:
      name: `server`, `admin` or a site's.
      server: Where the others reach the server, as `HOST:PORT`.
      certificates: Every party's, by name. A connection or signature counts only with these.
    """

    folder: Path
    name: str
    server: str
    sites: tuple[str, ...]
    certificates: dict[str, x509.Certificate]

    @staticmethod
    def read(path: str | Path, flag: str = "kit", role: str | None = None) -> "Kit":
        """Opens the kit that `--flag` names. `role` is `server`, `admin` or `site`."""
        folder = Path(path).expanduser().absolute()
        try:
            found = json.loads((folder / DESCRIPTION).read_bytes())
            certificates = {
                name: x509.load_pem_x509_certificate(found["certificates"][name].encode())
                for name in (SERVER, ADMIN, *found["sites"])
            }
            kit = Kit(folder, found["name"], found["server"], tuple(found["sites"]), certificates)
            if kit._key.public_key() != certificates[kit.name].public_key():
                raise ValueError(f"{KEY} is not the key of {kit.name}")
            for name in (CERTIFICATE, AUTHORITY):
                x509.load_pem_x509_certificate((folder / name).read_bytes())
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"--{flag}={path} is not a whole kit ({error}). Give one of the folders that "
                "`federation.py init` wrote."
            ) from None
        if role not in (None, kit.role):
            raise UserError(f"--{flag}={path} is the kit of {kit.name}. This needs the {role}'s.")
        return kit

    @property
    def role(self) -> str:
        return self.name if self.name in (SERVER, ADMIN) else "site"

    def sign(self, statement: bytes) -> bytes:
        return self._key.sign(statement, _PADDING, hashes.SHA256())

    def is_signed_by(self, name: str, statement: bytes, signature: bytes) -> bool:
        key = self.certificates[name].public_key()
        assert isinstance(key, rsa.RSAPublicKey)
        try:
            key.verify(signature, statement, _PADDING, hashes.SHA256())
        except InvalidSignature:
            return False
        return True

    @functools.cached_property
    def _key(self) -> rsa.RSAPrivateKey:
        key = serialization.load_pem_private_key((self.folder / KEY).read_bytes(), None)
        if not isinstance(key, rsa.RSAPrivateKey):
            raise ValueError(f"{KEY} is no RSA key")
        return key


def check_installed() -> None:
    require("federation", "A federation of real sites", "nvflare", "pydantic", "randomgen")


def host_and_port(address: str, flag: str = "server") -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found[2]) < 2**16:
        raise UserError(
            f"--{flag}={address} must be HOST:PORT, with a name or an IPv4 address and a port "
            "from 1 to 65535."
        )
    return found[1], int(found[2])
