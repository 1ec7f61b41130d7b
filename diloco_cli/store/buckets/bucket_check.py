"""Checks whether a run can be kept in a bucket. Stores that speak S3 differ in what they honour."""

import contextlib

from diloco_cli.errors import InputError, OutageError, RefusalError, StorageError, as_bad_input
from diloco_cli.store.buckets.failures import reporting
from diloco_cli.store.buckets.location import Bucket
from diloco_cli.store.files.location import Location, temporary_name

_REQUEST_SECONDS = 15


def check_holds_a_run(folder: Location) -> None:
    """Refuses a bucket that lacks the conditional writes that a run needs.

    It tries them on one small object, which it then removes.
    """
    if not isinstance(folder, Bucket):
        return
    probe = folder / temporary_name("probe")
    with as_bad_input("run.dir="):
        try:
            problem = _problem_with_conditional_writes(probe)
            if problem:
                raise InputError(
                    f"run.dir={folder} is in a store that {problem}. A run needs them, so that only one syncer "
                    "writes to it. Use another store or a newer version of this one. It can still hold the data."
                )
            if folder.path.startswith("s3://"):
                _check_tensorstore_writes(probe)
        except OutageError:
            raise  # the probe could not be removed either
        except BaseException:
            with contextlib.suppress(StorageError):
                probe.remove()
            raise
        probe.remove()


def _problem_with_conditional_writes(probe: Bucket) -> str | None:
    """Creates the probe twice. Returns what the store does wrong, or None if only the first write succeeds."""
    try:
        created_first = probe.create(b"first")
        created_second = probe.create(b"second")
    except (OutageError, RefusalError):
        raise
    except StorageError as error:
        probe.write(b"plain")  # if this fails too, the condition is not to blame
        return f"rejects conditional writes (If-None-Match), with the words: {error.reason.rstrip('.')}"
    if not created_first or created_second or probe.read() != b"first":
        return "ignores conditional writes (If-None-Match): it let one replace an object"
    return None


def _check_tensorstore_writes(probe: Bucket) -> None:
    """Refuses a store in which tensorstore, which writes the checkpoints, cannot replace the probe.

    tensorstore needs If-Match, which nothing else uses.
    """
    import tensorstore

    from diloco_cli.store.buckets import s3

    unfit = f"run.dir={probe.parent} cannot hold checkpoints"
    try:
        with reporting(probe.parent.path, "written"):
            store = tensorstore.KvStore.open(s3.kvstore(probe.path)).result(_REQUEST_SECONDS)
            version = store.read("").result(_REQUEST_SECONDS).stamp.generation
            is_replaced = store.write("", b"third", if_equal=version).result(_REQUEST_SECONDS).generation
    except RefusalError as error:
        raise InputError(f"{unfit}. For tensorstore, which writes them, {error.reason}.") from None
    except StorageError as error:
        raise InputError(f"{unfit}. tensorstore's conditional write (If-Match) fails: {error.reason}.") from None
    if not is_replaced:
        raise InputError(f"{unfit}: its store rejects conditional writes (If-Match). Use another store.")
