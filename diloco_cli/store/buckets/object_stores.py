"""Sets up the libraries of the stores that URLs stand for."""

import contextlib
from collections.abc import Iterable
from typing import Any

from diloco_cli.errors import InputError, RefusalError, StorageError, as_bad_input
from diloco_cli.store.buckets.failures import ENDPOINT_HINT, EXTRAS, reporting, scheme_of
from diloco_cli.store.buckets.handover import Handover

_FIRST_ANSWER_SECONDS = 18

_found_buckets: set[str] = set()


def set_up(path: str) -> None:
    """Registers and configures fsspec's file system for this kind of path.

    Call it before another library is given the path, since Orbax and JAX make file systems of their own.
    """
    import fsspec

    protocol = scheme_of(path)
    fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)  # other processes write too
    try:
        if EXTRAS.get(protocol) == "gcs":
            from diloco_cli.store.buckets.gcs import GcsFileSystem

            for name in ("gs", "gcs"):  # Orbax and JAX ask for the second, whichever a URL has
                fsspec.register_implementation(name, GcsFileSystem, clobber=True)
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
    """Returns fsspec's file system for the path. The first time that it meets a bucket, it checks that it exists."""
    import fsspec

    set_up(path)
    with reporting(path, "reached"):
        protocol = scheme_of(path)
        store = fsspec.filesystem(protocol)
    if protocol in EXTRAS:
        bucket = "/".join(path.split("/")[:3])  # such as s3://name
        if bucket not in _found_buckets:
            _find_bucket(store, bucket, path)
            _found_buckets.add(bucket)
    return store


def _find_bucket(store: Any, bucket: str, path: str) -> None:
    """Raises a StorageError if the bucket does not exist.

    A missing bucket would otherwise pass for an empty one, and some stores create it at the first write.
    """
    # A key that may not list the whole bucket can still be good for this path.
    with contextlib.suppress(RefusalError), reporting(path, "reached"):
        try:
            store.find(bucket, prefix="diloco-lists-nothing", timeout=_FIRST_ANSWER_SECONDS)
        except FileNotFoundError:
            hint = ENDPOINT_HINT.get(scheme_of(path), "")
            raise StorageError(
                path, f"the bucket {bucket} does not exist. Create it, or correct its name{hint}", "reached"
            ) from None
        except TimeoutError:
            raise ConnectionError(f"no attempt succeeded within {_FIRST_ANSWER_SECONDS} s") from None


def handover_for(paths: Iterable[str]) -> Handover:
    """Returns what another machine needs to reach these paths as this one does."""
    url = next((path for path in paths if scheme_of(path) == "s3"), None)
    if not url:
        return Handover()
    set_up(url)
    from diloco_cli.store.buckets import s3

    with as_bad_input(), reporting(url, "reached"):
        return s3.handover()
