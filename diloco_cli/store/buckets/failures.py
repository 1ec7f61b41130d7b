"""Tells a store's refusal and its outage apart from an error that is about a file."""

import contextlib
import re
from collections.abc import Iterator

from diloco_cli.errors import OutageError, RefusalError, StorageError
from diloco_cli.store.files.location import is_url

EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}  # by a URL's scheme: the extra of this package that it needs
PASSING_STATUSES = 408, 429, 500, 502, 503, 504  # HTTP statuses of an outage, which may pass
SLOWEST_UPLOAD = 2**16  # bytes per second; a store that takes a request more slowly counts as unavailable
KEYS_FILE_VARIABLE = "DILOCO_S3_KEYS_FILE"  # names a file with S3 keys, which another machine keeps up to date
_REFUSAL_STATUSES = 401, 403
_MAX_MESSAGE_CHARACTERS = 300
_CREDENTIALS = {
    "gcs": "Google's application default credentials",
    "s3": "the credentials in the AWS_* variables or ~/.aws",
}
ENDPOINT_HINT = {"s3": ". If it is not on AWS, check AWS_ENDPOINT_URL"}
# gcsfs and tensorstore have no exception types for these, so their messages are matched.
_REFUSAL = re.compile(r"^Forbidden: |\b(PERMISSION_DENIED|UNAUTHENTICATED): ")
_OUTAGE = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED): ")


@contextlib.contextmanager
def reporting(path: str, action: str) -> Iterator[None]:
    """Turns any error of the block into a StorageError of the right kind, which says that `path` cannot be `action`."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:  # each store has errors of its own
        raise (access_failure(path, error, action) or StorageError(path, error, action)) from None


def access_failure(path: str, error: BaseException, action: str) -> RefusalError | OutageError | None:
    """Returns a refusal or an outage, if the error or one that led to it shows that the store kept the file from us.

    Returns None for an error that may be about the file itself.
    """
    extra = EXTRAS.get(scheme_of(path), "")
    cause: BaseException | None = error
    while cause is not None:
        words = _short_message(cause)
        status = getattr(cause, "code", None)

        is_refusal = isinstance(cause, PermissionError) or status in _REFUSAL_STATUSES or _REFUSAL.search(words)
        if is_refusal:
            if not is_url(path):
                return RefusalError(path, cause if isinstance(cause, OSError) else words, action)
            way_out = f"Check {_CREDENTIALS.get(extra, 'the credentials')}, and what they are allowed to do"
            return RefusalError(path, f"access is refused ({words}). {way_out}", action)

        is_outage = _is_lost_connection(cause) or status in PASSING_STATUSES or _OUTAGE.search(words)
        if is_url(path) and is_outage:
            way_out = f"Check the network and the store{ENDPOINT_HINT.get(extra, '')}"
            return OutageError(path, f"the store is not available ({words or 'no answer'}). {way_out}", action)
        cause = cause.__cause__
    return None


def _short_message(error: BaseException) -> str:
    one_line = " ".join(str(error).split())
    without_specs = one_line.partition(" [")[0]  # tensorstore appends its specs in brackets
    return without_specs[:_MAX_MESSAGE_CHARACTERS].rstrip(".")


def _is_lost_connection(error: BaseException) -> bool:
    """Says whether a connection failed. It goes by class names, since aiohttp and requests come only with an extra."""
    names = {"ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "HTTPClientError"}
    return any(kind.__name__ in names for kind in type(error).__mro__)


def scheme_of(path: str) -> str:
    return path.partition("://")[0] if is_url(path) else "file"
