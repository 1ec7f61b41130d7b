"""The run's token, and TLS for any address but loopback."""

import dataclasses
import datetime
import os
import secrets
import ssl
from dataclasses import dataclass, field
from typing import Self

from diloco_cli.errors import InputError, as_bad_input, warn
from diloco_cli.spec.sections import Network
from diloco_cli.store.files.location import Location
from diloco_cli.store.paths import location_of

TOKEN_VARIABLE = "DILOCO_TOKEN"
AUTHORITY_VARIABLE = "DILOCO_AUTHORITY"
CERTIFICATE_VARIABLE = "DILOCO_CERTIFICATE"
KEY_VARIABLE = "DILOCO_KEY"
# A run's own certificate is for this name, wherever its syncer moves. Islands trust that certificate alone.
RUN_SERVER_NAME = "diloco-syncer"


@dataclass(frozen=True)
class Security:
    """The secrets that one process needs.

    Each comes from its environment variable, or else from the file that `network` names, or else from a folder of
    secrets.
    """

    token: str = field(repr=False)
    authority: bytes | None = None  # the certificate that a dialling process trusts; None if it dials without TLS
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)

    @classmethod
    def of_island(cls, folder: Location | None, network: Network) -> Self:
        """Returns the secrets of a process that only dials."""
        token = _token(folder)
        if not network.uses_tls:
            return cls(token)
        file = network.authority or network.certificate
        return cls(token, authority=_needed(AUTHORITY_VARIABLE, file, folder, "certificate.pem"))

    @classmethod
    def of_syncer(cls, folder: Location, network: Network) -> Self:
        """Returns the secrets of a process that only listens."""
        if not network.uses_tls:
            return cls(_token(folder))
        certificate = _needed(CERTIFICATE_VARIABLE, network.certificate, folder, "certificate.pem")
        token = _token(folder)
        key = _needed(KEY_VARIABLE, network.key, folder, "key.pem")
        return cls(token, certificate=certificate, key=key)

    @classmethod
    def of_shard(cls, folder: Location, network: Network) -> Self:
        """Returns the secrets of a shard, which both listens for islands and dials the coordinator."""
        return dataclasses.replace(cls.of_syncer(folder, network), authority=cls.of_island(folder, network).authority)

    @classmethod
    def without_spec(cls, folder: Location | None) -> Self:
        """Returns the secrets of an island that has yet to fetch the spec. It uses TLS if it finds a certificate."""
        return cls(_token(folder), _secret(AUTHORITY_VARIABLE, None, folder, "certificate.pem"))

    def server_name(self, address: str) -> str:
        """Returns the name that the certificate of a syncer which advertises this address must have."""
        try:
            is_the_runs_own = RUN_SERVER_NAME.encode() in ssl.PEM_cert_to_DER_cert((self.authority or b"").decode())
        except ValueError:  # the authority is a bundle of several certificates
            is_the_runs_own = False
        host, _, _ = address.rpartition(":")
        return RUN_SERVER_NAME if is_the_runs_own else host.strip("[]")


def create_secrets(folder: Location, network: Network) -> None:
    """Makes the secrets that are missing or damaged, readable by their owner alone.

    A token that is in the environment is not stored.
    """
    wanted = {}
    if not os.environ.get(TOKEN_VARIABLE) and not _has_token(folder):
        wanted["token"] = secrets.token_hex(32).encode()
    if network.uses_tls and not network.certificate and not _has_key_pair(folder):
        wanted["key.pem"], wanted["certificate.pem"] = self_signed(RUN_SERVER_NAME)
    for name, content in wanted.items():
        if name in folder.entries():
            warn(f"{folder / name} cannot be used, and is made anew. Islands that have a copy need the new one.")
        (folder / name).write(content, private=True)


def _has_token(folder: Location) -> bool:
    content = (folder / "token").read() or b""
    return _is_token(content.decode(errors="replace"))


def _has_key_pair(folder: Location) -> bool:
    """Returns whether the folder has an intact self-signed certificate, and the key that belongs to it."""
    from cryptography import exceptions, x509
    from cryptography.hazmat.primitives import serialization

    try:
        certificate = x509.load_pem_x509_certificate((folder / "certificate.pem").read() or b"")
        certificate.verify_directly_issued_by(certificate)
        key = serialization.load_pem_private_key((folder / "key.pem").read() or b"", password=None)
    except (ValueError, exceptions.InvalidSignature, exceptions.UnsupportedAlgorithm, x509.InvalidVersion):
        return False
    return key.public_key() == certificate.public_key()


def _is_token(text: str) -> bool:
    token = text.strip()
    return bool(token) and token.isascii() and token.isprintable()


def check_certificate(network: Network) -> None:
    """Raises a clear error if the user's TLS files cannot be used.

    gRPC itself would only say that it cannot bind, or cannot connect.
    """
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
    """Returns a new private key and a self-signed certificate for a host name, both in PEM."""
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


def _token(folder: Location | None) -> str:
    token = _needed(TOKEN_VARIABLE, None, folder, "token").decode(errors="replace").strip()
    if not _is_token(token):
        raise InputError(f"{TOKEN_VARIABLE} or the file of secrets must hold the run's token, in printable ASCII.")
    return token


def _needed(variable: str, file: str | None, folder: Location | None, name: str) -> bytes:
    """Returns a secret as `_secret` does, and raises an error that says where to put it if there is none."""
    secret = _secret(variable, file, folder, name)
    if secret:
        return secret
    place = file or (folder / name if folder else f"a file {name} in the folder that --secrets names")
    raise InputError(f"{variable} or {place} must hold the run's {name.removesuffix('.pem')}.")


def _secret(variable: str, file: str | None, folder: Location | None, name: str) -> bytes | None:
    """Returns a secret from the environment variable, or else from `file`, or else from `name` in the folder."""
    value = os.environ.get(variable, "")
    if value.strip():
        return os.fsencode(value)
    with as_bad_input():
        if file:
            return location_of(file).read()
        if folder:
            return (folder / name).read()
        return None
