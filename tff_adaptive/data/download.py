"""Downloads a file so that it appears whole or not at all."""

import base64
import hashlib
import re
import ssl
from pathlib import Path
from typing import Any

import requests
import urllib3
from tqdm import tqdm

from tff_adaptive import limits

# To connect, and to wait for a server that has accepted the connection.
_TIMEOUT_SECONDS = (6.0, 60.0)
# A machine with no network is told so soon. A busy server is given the time that it asks for.
_RETRY = urllib3.Retry(
    total=6,
    connect=1,
    read=2,
    other=0,  # A bad certificate will not get better.
    status_forcelist=(408, 429, 500, 502, 503, 504),
    backoff_factor=0.5,
    retry_after_max=300,
)


class DownloadError(Exception):
    """The file could not be fetched. What did arrive is kept for the next attempt."""


class WrongChecksum(DownloadError):
    """What arrived is not what the server has, and was thrown away."""


class _Adapter(requests.adapters.HTTPAdapter):
    """Also trusts what the system trusts, or what `SSL_CERT_FILE` and `SSL_CERT_DIR` name."""

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {**pool, "ssl_context": ssl.create_default_context()}


def download(url: str, path: Path) -> None:
    """Fetches `url` to `path`, going on from where an earlier attempt stopped.

    The caller makes sure that no other process is fetching to the same path.
    """
    partial = path.with_name(path.name + ".part")
    partial.touch()
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, _Adapter(max_retries=_RETRY))
        while True:
            had = partial.stat().st_size
            try:
                _fetch_rest(session, url, partial, had)
                break
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                if partial.stat().st_size <= had:
                    cause = getattr(error.args[0], "reason", None) or error
                    raise DownloadError(cause) from None
    partial.replace(path)


def _fetch_rest(session: requests.Session, url: str, partial: Path, have: int) -> None:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if have and response.status_code == requests.codes.range_not_satisfiable:
            return _fetch_rest(session, url, partial, 0)
        response.raise_for_status()
        start, total = 0, response.raw.length_remaining or 0
        if response.status_code == requests.codes.partial_content:
            sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
            start, total = map(int, sent.groups()) if sent else (-1, 0)
            if have and start not in (0, have):
                return _fetch_rest(session, url, partial, 0)
            if start not in (0, have):
                raise DownloadError("the server sent another part than was asked for")
        title = f"Downloading {partial.stem}"
        with (
            partial.open("ab" if start else "wb") as file,
            tqdm(desc=title, total=total, initial=start, unit="B", unit_scale=True) as bar,
        ):
            while data := response.raw.read1(1 << 18):
                bar.update(file.write(data))
                limits.check(url, "bytes", file.tell(), limits.FILE_BYTES)
    if (size := partial.stat().st_size) < total:
        raise requests.ConnectionError(f"only {size:,} of {total:,} bytes arrived")
    # Google's storage sends a checksum of the whole file, which the LZMA format itself lacks.
    if stated := re.search(r"md5=([\w+/]{22}==)", response.headers.get("x-goog-hash", "")):
        digest = hashlib.md5(partial.read_bytes(), usedforsecurity=False).digest()
        if digest != base64.b64decode(stated[1]):
            partial.unlink()
            raise WrongChecksum("the file does not match its checksum")
