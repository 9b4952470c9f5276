"""Certificates and partial replies, against servers on loopback."""

import contextlib
import datetime
import http.server
import ipaddress
import ssl
import threading

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tff_adaptive.data.download import DownloadError, download

BODY = bytes(range(250)) * 4


class Handler(http.server.BaseHTTPRequestHandler):
    """Replies with the range that `server.part` chooses for the start that was asked for."""

    def do_GET(self):
        start, end = self.server.part(int(self.headers.get("Range", "bytes=0-")[6:-1]))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(BODY)}")
        self.send_header("Content-Length", end - start)
        self.end_headers()
        self.wfile.write(BODY[start:end])

    def log_message(self, *_):
        pass


class Server(http.server.HTTPServer):
    connections = 0

    def get_request(self):
        self.connections += 1
        return super().get_request()


@contextlib.contextmanager
def serving(part, tls=None):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.part, server.url = part, f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}/"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "part",
    [lambda at: (at, min(at + 300, 1000)), lambda at: (at // 2, 1000)],
    ids=["shorter", "elsewhere"],
)
def test_another_part_than_was_asked_for(part, tmp_path):
    (tmp_path / "file.part").write_bytes(BODY[:100])
    with serving(part) as server:
        download(server.url, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == BODY


def test_a_part_is_never_taken_for_the_whole(tmp_path):
    with serving(lambda _: (0, 300)) as server, pytest.raises(DownloadError, match="300 of 1,000"):
        download(server.url, tmp_path / "file")
    assert not (tmp_path / "file").exists()


def test_a_certificate_is_tried_once_unless_the_system_trusts_it(tmp_path, monkeypatch):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    years = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
    pem, encoding = tmp_path / "server.pem", serialization.Encoding.PEM
    secret = key.private_bytes(
        encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    pem.write_bytes(certificate.public_bytes(encoding) + secret)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with serving(lambda at: (at, 1000), tls) as server:
        with pytest.raises(DownloadError, match="CERTIFICATE_VERIFY_FAILED"):
            download(server.url, tmp_path / "file")
        assert server.connections == 1
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        download(server.url, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == BODY
