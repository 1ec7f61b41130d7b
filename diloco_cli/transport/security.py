"""The run's token, and TLS for any address but loopback."""

import contextlib
import datetime
import os
import secrets
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from diloco_cli.errors import InputError
from diloco_cli.spec.sections import Network
from diloco_cli.store.directory import RunDirectory, write_whole

TOKEN_VARIABLE = "DILOCO_TOKEN"

# A run's own certificate is for this name, wherever its syncer moves. Islands trust that certificate alone.
RUN_SERVER_NAME = "diloco-syncer"


@dataclass(frozen=True)
class Security:
    token: str = field(repr=False)
    certificate: Path | None = None  # None: no TLS
    key: Path | None = None
    authority: Path | None = None
    server_name: str | None = None  # None: the advertised host

    @classmethod
    def of(cls, run: RunDirectory, network: Network) -> Self:
        token = _read_token(run)
        if network.certificate and network.key:
            authority = network.authority or network.certificate
            return cls(token, Path(network.certificate), Path(network.key), Path(authority))
        if network.uses_tls:
            certificate = run.secrets / "certificate.pem"
            return cls(token, certificate, run.secrets / "key.pem", certificate, RUN_SERVER_NAME)
        return cls(token)


def create_secrets(run: RunDirectory, network: Network) -> None:
    """Makes whichever are missing, readable by their owner alone. A token in the environment is not stored."""
    wanted = {} if os.environ.get(TOKEN_VARIABLE) else {"token": secrets.token_hex(32).encode()}
    if network.uses_tls and not network.certificate and not (run.secrets / "certificate.pem").exists():
        key, certificate = self_signed(RUN_SERVER_NAME)
        wanted |= {"key.pem": key, "certificate.pem": certificate}
    for name, content in wanted.items():
        if name != "token" or not (run.secrets / name).exists():
            write_whole(run.secrets / name, content, mode=0o600)


def check_certificate(network: Network) -> None:
    """gRPC would only say that it cannot bind, or cannot connect."""
    if not network.certificate:
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(network.certificate, network.key, password="")
        context.load_verify_locations(network.authority or network.certificate)
    except OSError as error:
        raise InputError(
            f"network.certificate={network.certificate}, network.key and network.authority must be readable PEM "
            f"files, with an unencrypted key that matches the certificate: {error.strerror}."
        ) from None


def self_signed(name: str) -> tuple[bytes, bytes]:
    """A private key, and a certificate for a host name, in PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, certificate.public_bytes(pem)


def _read_token(run: RunDirectory) -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    with contextlib.suppress(OSError):
        token = token or (run.secrets / "token").read_text().strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} or {run.secrets / 'token'} must hold the run's token, in printable ASCII.")
    return token
