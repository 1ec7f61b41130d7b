"""The stores that URLs stand for: setting up their libraries, and telling their kinds of failure apart."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from diloco_cli.errors import InputError, OutageError, RefusalError, StorageError, as_bad_input

EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}  # of this package, by a URL's scheme
_CREDENTIALS = {
    "gcs": "Google's application default credentials",
    "s3": "the credentials in the AWS_* variables or ~/.aws",
}
_ENDPOINT_HINT = {"s3": ". If it is not on AWS, check AWS_ENDPOINT_URL"}
_FIRST_ANSWER_SECONDS = 18
# gcsfs and tensorstore have no types for these.
_REFUSAL = re.compile(r"^Forbidden: |\b(PERMISSION_DENIED|UNAUTHENTICATED): ")
_OUTAGE = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED): ")
PASSING_STATUSES = 408, 429, 500, 502, 503, 504

_found_buckets: set[str] = set()


def is_url(path: str) -> bool:
    return "://" in path


def set_up(path: str) -> None:
    """Before another library is given the path, since Orbax and JAX make file systems of their own."""
    import fsspec

    protocol = _protocol(path)
    fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)  # other processes write too
    try:
        if protocol == "s3":
            from diloco_cli.store.buckets.s3 import S3FileSystem

            fsspec.register_implementation(protocol, S3FileSystem, clobber=True)
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = f"Install diloco's `{EXTRAS[protocol]}` extra" if protocol in EXTRAS else error
        raise InputError(f"{path} cannot be reached. {remedy}.") from None
    except ValueError:
        raise InputError(f"{path} is not a kind of URL that can be read.") from None


def filesystem(path: str) -> Any:
    """The first time that it meets a bucket, it makes sure that there is one."""
    import fsspec

    set_up(path)
    with reporting(path, "reached"):
        protocol = _protocol(path)
        store = fsspec.filesystem(protocol)
    if protocol in EXTRAS and (bucket := "/".join(path.split("/")[:3])) not in _found_buckets:
        _find_bucket(store, bucket, path)
        _found_buckets.add(bucket)
    return store


def _find_bucket(store: Any, bucket: str, path: str) -> None:
    """Or a missing bucket would pass for an empty one, and some stores create it at the first write."""
    # A key that may not list the whole bucket can still be good for this path.
    with contextlib.suppress(RefusalError), reporting(path, "reached"):
        try:
            store.find(bucket, prefix="diloco-lists-nothing", timeout=_FIRST_ANSWER_SECONDS)
        except FileNotFoundError:
            hint = _ENDPOINT_HINT.get(_protocol(path), "")
            raise StorageError(
                path, f"the bucket {bucket} does not exist. Create it, or correct its name{hint}", "reached"
            ) from None
        except TimeoutError:
            raise ConnectionError(f"no attempt succeeded within {_FIRST_ANSWER_SECONDS} s") from None


def environment_for(paths: Iterable[str]) -> dict[str, str]:
    """The variables with which another machine reaches these paths as this one does. They hold secrets."""
    url = next((path for path in paths if _protocol(path) == "s3"), None)
    if not url:
        return {}
    set_up(url)
    from diloco_cli.store.buckets import s3

    with as_bad_input(), reporting(url, "reached"):
        return s3.environment()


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
    extra = EXTRAS.get(_protocol(path), "")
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
            way_out = f"Check the network and the store{_ENDPOINT_HINT.get(extra, '')}"
            return OutageError(path, f"the store is not available ({words or 'no answer'}). {way_out}", action)
        if cause.__cause__ is None:
            return None
        cause = cause.__cause__


def _is_lost_connection(error: BaseException) -> bool:
    """By name, since aiohttp and requests come only with an extra."""
    names = {"ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "HTTPClientError"}
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _protocol(path: str) -> str:
    return path.partition("://")[0] if is_url(path) else "file"
