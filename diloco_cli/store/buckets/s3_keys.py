"""Where a process gets its S3 keys from, and how temporary ones stay fresh. Importing this needs the `s3` extra."""

import os
from pathlib import Path
from typing import Literal

import botocore.exceptions
import botocore.session
import msgspec
from botocore.credentials import Credentials, ReadOnlyCredentials, RefreshableCredentials

from diloco_cli.store.buckets.failures import KEYS_FILE_VARIABLE

NO_CREDENTIALS = (
    botocore.exceptions.NoCredentialsError,
    botocore.exceptions.PartialCredentialsError,
    botocore.exceptions.CredentialRetrievalError,
    botocore.exceptions.ProfileNotFound,
    botocore.exceptions.SSOError,
    botocore.exceptions.TokenRetrievalError,
)

# Of temporary keys, "renewable" ones come from a role, a single sign-on or a program, and "rewritten" ones from a
# profile that another tool may update. Nothing can replace "expiring" ones without the user.
Lifetime = Literal["permanent", "renewable", "rewritten", "expiring"]


class Keys(msgspec.Struct, frozen=True):
    """One set of keys, as the file that `KEYS_FILE_VARIABLE` names holds it."""

    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return f"Keys({self.access_key})"


class KeySource:
    """Gives the keys that are valid at present: those that another machine keeps sending, or else this machine's own.

    Any thread may ask. Keys that cannot be had are a PermissionError.
    """

    def __init__(self) -> None:
        self._renewing: Credentials | None = None

    def current(self) -> Keys:
        file = os.environ.get(KEYS_FILE_VARIABLE)
        if file:
            return read_keys(file)
        try:
            credentials = self._renewing or _credentials(botocore.session.Session())
            self._renewing = None  # after a failure the profile is read again, since the user may have logged in
            keys: ReadOnlyCredentials = credentials.get_frozen_credentials()
        except (*NO_CREDENTIALS, botocore.exceptions.ClientError) as error:
            raise PermissionError(str(error)) from None
        if isinstance(credentials, RefreshableCredentials):
            self._renewing = credentials
        return Keys(keys.access_key, keys.secret_key, keys.token)


def read_keys(file: str) -> Keys:
    """Returns the keys in a file that another machine keeps up to date."""
    try:
        return msgspec.json.decode(Path(file).read_bytes(), type=Keys)
    except (OSError, msgspec.DecodeError) as error:
        raise PermissionError(f"the keys in {file} cannot be read: {error}") from None


def lifetime() -> Lifetime:
    """Says how long this process's keys last. Raises a PermissionError if it has none."""
    if os.environ.get(KEYS_FILE_VARIABLE):
        return "renewable"
    session = botocore.session.Session()
    try:
        credentials = _credentials(session)
    except NO_CREDENTIALS as error:
        raise PermissionError(str(error)) from None
    if credentials.method == "env":
        return "expiring" if os.environ.get("AWS_SESSION_TOKEN") else "permanent"
    if isinstance(credentials, RefreshableCredentials):
        asks_for_a_code = credentials.method == "assume-role" and "mfa_serial" in session.get_scoped_config()
        return "expiring" if asks_for_a_code else "renewable"
    return "rewritten" if credentials.token else "permanent"


def _credentials(session: botocore.session.Session) -> Credentials:
    credentials = session.get_credentials()
    if credentials is None:
        raise botocore.exceptions.NoCredentialsError
    return credentials
