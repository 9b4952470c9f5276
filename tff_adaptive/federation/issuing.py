"""Makes a new federation's kits."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from tff_adaptive.errors import UserError
from tff_adaptive.federation import flare
from tff_adaptive.federation.kits import (
    ADMIN,
    AUTHORITY,
    CERTIFICATE,
    DESCRIPTION,
    KEY,
    SERVER,
    host_and_port,
)

MOST_SITES = 100
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")


def issue(server: str, sites: Sequence[str], output: Path) -> None:
    """Writes a kit for the server, the admin and each site. The authority's key is not kept."""
    host_and_port(server)
    _check_names(sites)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output_dir={output} is not an empty folder. Give a new one.")
    authority, pairs = flare.provision([SERVER, ADMIN, *sites])
    certificates = {name: certificate.decode() for name, (_, certificate) in pairs.items()}
    for name, (key, certificate) in pairs.items():
        (output / name).mkdir(0o700, parents=True)
        described = dict(name=name, server=server, sites=sorted(sites), certificates=certificates)
        contents = {KEY: key, CERTIFICATE: certificate, AUTHORITY: authority}
        for file, content in (contents | {DESCRIPTION: json.dumps(described).encode()}).items():
            (output / name / file).touch(0o600)
            (output / name / file).write_bytes(content)


def _check_names(sites: Sequence[str]) -> None:
    if not 1 <= len(sites) <= MOST_SITES:
        raise UserError(f"--sites must name from 1 to {MOST_SITES} sites, such as --sites=a,b,c.")
    taken = {SERVER, ADMIN}
    for name in sites:
        if not _NAME.fullmatch(name):
            raise UserError(
                f"--sites: {name!r} must be 1 to 40 letters, digits, - and _, and begin with a "
                "letter or digit."
            )
        if name.lower() in taken:
            raise UserError(f"--sites: the name {name} is taken. Give each site its own.")
        taken.add(name.lower())
