"""How s3fs and tensorstore reach S3, or a store like it. Importing this needs the `s3` extra."""

import asyncio
import functools
import os
import re
from http import HTTPStatus
from typing import Any

import botocore.exceptions
import botocore.session
import s3fs
from botocore.configprovider import ConfiguredEndpointProvider

from diloco_cli.store.buckets.failures import PASSING_STATUSES

# A renewal of the leader lease that hangs is soon sent again, and one that keeps failing makes way for the next.
_CLIENT_SETTINGS = {
    "connect_timeout": 3,
    "read_timeout": 5,  # seconds of silence, however long the transfer takes
    "retries": {"mode": "legacy", "total_max_attempts": 4},  # the other modes do not retry every 429
    "max_pool_connections": 64,  # batches are read on many threads, and a renewal must not queue behind them
}
_REQUEST_SECONDS = 12  # with all its retries
_SLOWEST_UPLOAD = 2**16  # bytes per second
# These variables are passed on to other machines as they are.
_PASSED_ON = "AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION", "AWS_EC2_METADATA_DISABLED"
_NO_ANSWER = botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError
_NO_CREDENTIALS = (
    botocore.exceptions.NoCredentialsError,
    botocore.exceptions.PartialCredentialsError,
    botocore.exceptions.CredentialRetrievalError,
    botocore.exceptions.ProfileNotFound,
    botocore.exceptions.SSOError,
    botocore.exceptions.TokenRetrievalError,
)


class S3FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    """s3fs with our timeouts and errors. It is registered for s3://, so Orbax and JAX's cache use it too.

    The coroutines that it overrides have the names by which fsspec calls them.
    """

    # These are s3fs's own retries, around those of botocore: for a download that breaks off, and for a conflict.
    retries = 3

    def __init__(self, **options: Any) -> None:
        name = os.environ.get("AWS_REGION")
        region = {"region_name": name} if name else {}  # botocore does not read AWS_REGION
        options["config_kwargs"] = _CLIENT_SETTINGS | region | options.get("config_kwargs", {})
        options.setdefault("fixed_upload_size", True)  # R2 accepts only parts of equal size
        super().__init__(**options)

    async def _call_s3(self, method: str, *arguments: Any, **request: Any) -> Any:
        """Makes one request within a time limit, and turns its errors into the built-in ones that `failures` knows."""
        try:
            upload_seconds = len(request.get("Body", b"")) / _SLOWEST_UPLOAD
            async with asyncio.timeout(_REQUEST_SECONDS + upload_seconds):
                return await super()._call_s3(method, *arguments, **request)
        except TimeoutError:  # it is not passed on as a TimeoutError, since s3fs would begin again
            raise ConnectionError(f"no attempt succeeded within {_REQUEST_SECONDS} s") from None
        except botocore.exceptions.SSLError as error:  # no outage: waiting does not mend a certificate
            raise OSError(str(error)) from None
        except _NO_ANSWER as error:
            raise ConnectionError(re.sub(r'\?[^"]*', "", str(error))) from None  # without the URL's query
        except _NO_CREDENTIALS as error:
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

    tensorstore finds credentials by itself, but not an endpoint. On AWS it also finds the region.
    """
    bucket, _, path = url.removeprefix("s3://").partition("/")
    variables = tuple((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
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
    # Unless tensorstore is told where the keys are, it logs an error for each other place that it looks in.
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        spec["aws_credentials"] = {"type": "environment"}
    elif "aws_access_key_id" in session.get_scoped_config() and "AWS_WEB_IDENTITY_TOKEN_FILE" not in os.environ:
        spec["aws_credentials"] = {"type": "profile"}
    endpoint = _endpoint(session)
    if endpoint:
        spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": _region(session) or "us-east-1"}
    return spec


def environment() -> dict[str, str]:
    """Returns this machine's credentials, region and endpoint as variables, wherever it has them from."""
    session = botocore.session.Session()
    try:
        credentials = session.get_credentials()
        if credentials is None:
            raise botocore.exceptions.NoCredentialsError
        keys = credentials.get_frozen_credentials()
    except _NO_CREDENTIALS as error:
        raise PermissionError(str(error)) from None
    variables = {
        "AWS_ACCESS_KEY_ID": keys.access_key,
        "AWS_SECRET_ACCESS_KEY": keys.secret_key,
        "AWS_SESSION_TOKEN": keys.token,
        "AWS_REGION": _region(session),
        "AWS_ENDPOINT_URL_S3": _endpoint(session),
        **{name: os.environ.get(name) for name in _PASSED_ON},
    }
    return {name: value for name, value in variables.items() if value}


def _region(session: botocore.session.Session) -> str | None:
    return os.environ.get("AWS_REGION") or session.get_config_variable("region")


def _endpoint(session: botocore.session.Session) -> str | None:
    """Returns the configured endpoint, or None for AWS itself."""
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    return ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide()
