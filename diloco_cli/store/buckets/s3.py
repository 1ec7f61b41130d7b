"""How s3fs and tensorstore reach S3, or a store like it. Importing this needs the `s3` extra."""

import asyncio
import contextlib
import functools
import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiobotocore.credentials
import aiobotocore.session
import botocore.exceptions
import botocore.httpsession
import botocore.session
import msgspec
import s3fs
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.credentials import CredentialProvider, ReadOnlyCredentials

from diloco_cli.store.buckets import s3_keys
from diloco_cli.store.buckets.failures import KEYS_FILE_VARIABLE, PASSING_STATUSES, SLOWEST_UPLOAD
from diloco_cli.store.buckets.handover import Handover
from diloco_cli.store.buckets.s3_key_server import serve_keys

# A renewal of the leader lease that hangs is soon sent again, and one that keeps failing makes way for the next.
_CLIENT_SETTINGS = {
    "connect_timeout": 3,
    "read_timeout": 5,  # seconds of silence, however long the transfer takes
    "retries": {"mode": "legacy", "total_max_attempts": 4},  # the other modes do not retry every 429
    "max_pool_connections": 64,  # batches are read on many threads, and a renewal must not queue behind them
}
_REQUEST_SECONDS = 12  # with all its retries
# The store joins the parts of a large upload while it keeps the request waiting, which can take several minutes.
_COMPLETION = "complete_multipart_upload"
_COMPLETION_SECONDS = 900
# These variables are passed on to other machines as they are.
_PASSED_ON = "AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION", "AWS_EC2_METADATA_DISABLED"
_ON_EXPIRY = "Once they expire, the run is interrupted until you resume it."
_CAVEATS = {
    "renewable": (
        "Your S3 keys are temporary. This machine renews them for the syncer, so it must stay on, and logged in to "
        f"AWS. {_ON_EXPIRY}"
    ),
    "rewritten": (
        "Your S3 keys are temporary, and cannot be renewed from here. This machine passes on any newer ones in your "
        f"AWS profile, so it must stay on. {_ON_EXPIRY}"
    ),
    "expiring": (
        f"Your S3 keys are temporary, and cannot be renewed. {_ON_EXPIRY} To avoid that, use permanent keys, or an "
        "AWS_PROFILE with single sign-on, a credential_process or a role that asks for no code."
    ),
}
_NO_ANSWER = botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError


class S3FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    """s3fs with our timeouts and errors. It is registered for s3://, so Orbax and JAX's cache use it too.

    The coroutines that it overrides have the names by which fsspec calls them.
    """

    # These are s3fs's own retries, around those of botocore: for a download that breaks off, and for a conflict.
    retries = 3

    def __init__(self, **options: Any) -> None:
        name = os.environ.get("AWS_REGION")
        region = {"region_name": name} if name else {}  # botocore does not read AWS_REGION
        options["config_kwargs"] = _CLIENT_SETTINGS | region | _checksum_settings() | options.get("config_kwargs", {})
        options.setdefault("fixed_upload_size", True)  # R2 accepts only parts of equal size
        if os.environ.get(KEYS_FILE_VARIABLE):
            options.setdefault("session", _session_with_keys_in(os.environ[KEYS_FILE_VARIABLE]))
        super().__init__(**options)
        # A client has one timeout for all of its requests. This one connects only when it is first needed.
        patient_settings = options["config_kwargs"] | {"read_timeout": _COMPLETION_SECONDS}
        self._patient = s3fs.S3FileSystem(**options | {"config_kwargs": patient_settings}, skip_instance_cache=True)

    async def _call_s3(self, method: str, *arguments: Any, **request: Any) -> Any:
        """Makes one request within a time limit, and turns its errors into the built-in ones that `failures` knows."""
        if method == _COMPLETION:
            call = self._patient._call_s3
            seconds: float = _COMPLETION_SECONDS
        else:
            call = super()._call_s3
            seconds = _REQUEST_SECONDS + len(request.get("Body", b"")) / SLOWEST_UPLOAD
        try:
            async with asyncio.timeout(seconds):
                return await call(method, *arguments, **request)
        except TimeoutError:  # it is not passed on as a TimeoutError, since s3fs would begin again
            raise ConnectionError(f"no attempt succeeded within {seconds:.0f} s") from None
        except botocore.exceptions.SSLError as error:  # no outage: waiting does not mend a certificate
            raise OSError(str(error)) from None
        except _NO_ANSWER as error:
            raise ConnectionError(re.sub(r'\?[^"]*', "", str(error))) from None  # without the URL's query
        except s3_keys.NO_CREDENTIALS as error:
            raise PermissionError(str(error)) from None
        except OSError as error:
            # s3fs goes by the name of an error, which differs from store to store.
            status = _status(error.__cause__)
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise PermissionError(str(error.strerror or error)) from error.__cause__
            if status == HTTPStatus.PRECONDITION_FAILED and "IfNoneMatch" in request:
                raise FileExistsError(request["Key"]) from None
            if status in PASSING_STATUSES:
                raise ConnectionError(f"it keeps answering {status}") from None
            raise

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        try:
            return await super()._cat_file(path, start=start, end=end, max_concurrency=1)  # in one request
        except OSError as error:
            if _status(error.__cause__) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""  # the range begins at the end of the file
            raise

    async def _mkdir(self, path: str, *_: Any, **_options: Any) -> None:
        """Does nothing. A bucket has no folders, and s3fs would create the bucket itself."""


class _KeysInFile(aiobotocore.credentials.AioCredentials):  # type: ignore[misc]
    """Keys that are read again for each request. The file has no expiry, so no two machines' clocks are compared."""

    def __init__(self, file: str) -> None:
        super().__init__(access_key="", secret_key="")
        self._file = file

    async def get_frozen_credentials(self) -> ReadOnlyCredentials:
        keys = s3_keys.read_keys(self._file)
        return ReadOnlyCredentials(keys.access_key, keys.secret_key, keys.token)


class _FileProvider(CredentialProvider):  # type: ignore[misc]
    METHOD = "diloco-file"

    def __init__(self, file: str) -> None:
        self._file = file

    async def load(self) -> _KeysInFile:
        return _KeysInFile(self._file)


def _checksum_settings() -> dict[str, str]:
    """Returns the setting that keeps uploads to a store other than AWS plain, unless the user has chosen one.

    Over TLS, botocore would send a checksum after the content, in the encoding aws-chunked. Some stores keep that as
    the object's own encoding, and tensorstore then cannot read it. The request's signature covers the content anyway.
    """
    key = "request_checksum_calculation"
    session = botocore.session.Session()
    with contextlib.suppress(botocore.exceptions.ProfileNotFound):  # the first request reports it
        is_chosen = f"AWS_{key.upper()}" in os.environ or key in session.get_scoped_config()
        if _endpoint(session) and not is_chosen:
            return {key: "when_required"}
    return {}


def _session_with_keys_in(file: str) -> aiobotocore.session.AioSession:
    session = aiobotocore.session.AioSession()
    session.get_component("credential_provider").providers.insert(0, _FileProvider(file))
    return session


def _status(error: BaseException | None) -> int | None:
    """Returns the HTTP status in an error of botocore, if it has one."""
    response = getattr(error, "response", None) or {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode")


def _is_conflict(error: Exception) -> bool:
    """Says whether s3fs should send the request again. AWS asks that of one of two conditional writes that overlap."""
    return "ConditionalRequestConflict" in str(error)


s3fs.set_custom_error_handler(_is_conflict)


def kvstore(url: str) -> dict[str, Any]:
    """Returns tensorstore's spec for the URL.

    tensorstore finds no endpoint by itself. On AWS it finds the region.
    """
    bucket, _, path = url.removeprefix("s3://").partition("/")
    variables = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", KEYS_FILE_VARIABLE)))
    return {"driver": "s3", "bucket": bucket, "path": path, **_tensorstore_settings(variables)}


@functools.cache
def _tensorstore_settings(_variables: object) -> dict[str, Any]:
    """Returns the part of tensorstore's spec that follows from this machine's AWS configuration.

    It is cached for each state of the variables, since Orbax asks for every array and a session takes 10 ms.
    """
    # Without this, tensorstore would wait for ever on a connection that has gone silent.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
    session = botocore.session.Session()
    authorities = session.get_config_variable("ca_bundle")
    if authorities:
        os.environ.setdefault("TENSORSTORE_CA_BUNDLE", authorities)

    # On stores other than AWS, tensorstore would imitate conditional writes, in a way that never ends on some stores.
    spec: dict[str, Any] = {"use_conditional_write": True}
    with contextlib.suppress(PermissionError):  # without keys, tensorstore can still read a public bucket
        spec["aws_credentials"] = _tensorstore_credentials(session)
    endpoint = _endpoint(session)
    if endpoint:
        spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": _region(session) or "us-east-1"}
    return spec


def _tensorstore_credentials(session: botocore.session.Session) -> dict[str, str]:
    """Returns where tensorstore finds the keys. Unless it is told, it logs an error for each other place."""
    if not os.environ.get(KEYS_FILE_VARIABLE) and os.environ.get("AWS_ACCESS_KEY_ID"):
        return {"type": "environment"}
    if s3_keys.lifetime() == "permanent" and "aws_access_key_id" in session.get_scoped_config():
        return {"type": "profile"}
    return serve_keys()


def handover() -> Handover:
    """Returns this machine's keys, region, endpoint and certificate authorities, wherever it has them from."""
    session = botocore.session.Session()
    lifetime = s3_keys.lifetime()
    keys = s3_keys.KeySource().current()
    variables = {
        "AWS_REGION": _region(session),
        "AWS_ENDPOINT_URL_S3": _endpoint(session),
        **{name: os.environ.get(name) for name in _PASSED_ON},
    }
    files = {}
    if lifetime in ("renewable", "rewritten"):
        files[KEYS_FILE_VARIABLE] = msgspec.json.encode(keys).decode()
    else:
        variables["AWS_ACCESS_KEY_ID"] = keys.access_key
        variables["AWS_SECRET_ACCESS_KEY"] = keys.secret_key
        variables["AWS_SESSION_TOKEN"] = keys.token

    authorities = session.get_config_variable("ca_bundle")
    if authorities:
        # The user's may be those of a proxy that the other machine is not behind, so the usual ones are added.
        bundles = authorities, botocore.httpsession.get_cert_path(verify=True)
        files["AWS_CA_BUNDLE"] = "\n".join(Path(bundle).read_text(errors="replace") for bundle in bundles)
    return Handover({name: value for name, value in variables.items() if value}, files, _CAVEATS.get(lifetime))


def _region(session: botocore.session.Session) -> str | None:
    return os.environ.get("AWS_REGION") or session.get_config_variable("region")


def _endpoint(session: botocore.session.Session) -> str | None:
    """Returns the configured endpoint, or None for AWS itself."""
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    return ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide()
