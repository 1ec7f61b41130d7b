"""Tells a store's refusal and its outage apart from an error that is about a file."""

import contextlib
import re
from collections.abc import Iterator

from diloco_cli.errors import OutageError, RefusalError, StorageError
from diloco_cli.store.files.location import is_url

EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}  # of this package, by a URL's scheme
PASSING_STATUSES = 408, 429, 500, 502, 503, 504
_CREDENTIALS = {
    "gcs": "Google's application default credentials",
    "s3": "the credentials in the AWS_* variables or ~/.aws",
}
ENDPOINT_HINT = {"s3": ". If it is not on AWS, check AWS_ENDPOINT_URL"}
# gcsfs and tensorstore have no types for these.
_REFUSAL = re.compile(r"^Forbidden: |\b(PERMISSION_DENIED|UNAUTHENTICATED): ")
_OUTAGE = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED): ")


@contextlib.contextmanager
def reporting(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except Exception as error:  # each store has errors of its own
        raise (access_failure(path, error, action) or StorageError(path, error, action)) from None


def access_failure(path: str, error: BaseException, action: str) -> RefusalError | OutageError | None:
    """If the error, or one that led to it, says nothing about the file: only that the store kept it from us."""
    extra = EXTRAS.get(scheme_of(path), "")
    cause = error
    while True:
        words = " ".join(str(cause).split()).partition(" [")[0][:300].rstrip(".")  # tensorstore appends its specs
        status = getattr(cause, "code", None)
        if isinstance(cause, PermissionError) or status in (401, 403) or _REFUSAL.search(words):
            if not is_url(path):
                return RefusalError(path, cause if isinstance(cause, OSError) else words, action)
            way_out = f"Check {_CREDENTIALS.get(extra, 'the credentials')}, and what they are allowed to do"
            return RefusalError(path, f"access is refused ({words}). {way_out}", action)
        if is_url(path) and (_is_lost_connection(cause) or status in PASSING_STATUSES or _OUTAGE.search(words)):
            way_out = f"Check the network and the store{ENDPOINT_HINT.get(extra, '')}"
            return OutageError(path, f"the store is not available ({words or 'no answer'}). {way_out}", action)
        if cause.__cause__ is None:
            return None
        cause = cause.__cause__


def _is_lost_connection(error: BaseException) -> bool:
    """By name, since aiohttp and requests come only with an extra."""
    names = {"ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "HTTPClientError"}
    return any(kind.__name__ in names for kind in type(error).__mro__)


def scheme_of(path: str) -> str:
    return path.partition("://")[0] if is_url(path) else "file"
