"""Errors that reach the user as a message and an exit code, never as a traceback."""

import contextlib
import errno
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

LOG_MARK = "diloco: "  # sets our errors apart in a process's log, among whatever its libraries print
REGROUP_EXIT_CODE = 75  # the host is well, but must be started again to form its island anew
REPLACE_EXIT_CODE = 76  # the island is a straggler, whose next incarnation is best started elsewhere
_SIGNAL_EXIT_BASE = 128  # a shell reports death by a signal as this plus the signal's number
_COMMON_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM


def log_cause(cause: object) -> None:
    """Logs why this process is failing, for `logged_causes` to find.

    It takes one write and a line of its own, whatever other threads are printing.
    """
    sys.stderr.write(f"\n{LOG_MARK}{cause}\n")
    sys.stderr.flush()


def logged_causes(lines: Iterable[str]) -> list[str]:
    """Returns what `log_cause` has written among the lines of a log."""
    return [line.removeprefix(LOG_MARK) for line in lines if line.startswith(LOG_MARK)]


def exit_code_of(state: str, signals: Sequence[int]) -> int:
    """Returns the exit code of a command that has seen its run end in `state`, and has itself received `signals`."""
    if state == "stopped" and signals:
        return _SIGNAL_EXIT_BASE + signals[0]
    return 1 if state == "failed" else 0


@functools.cache
def warn(message: str) -> None:
    """Warns of damage that a command works around. Each message is printed once, however often it comes up."""
    with contextlib.suppress(OSError):
        print(f"Warning: {message}", file=sys.stderr)


class DilocoError(Exception):
    """The run cannot go on."""

    exit_code = 1


class InputError(DilocoError):
    """The config or an input file is wrong. Holds every problem that was found."""

    exit_code = 2

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class DamageError(InputError):
    """A stored file is not as it was written."""


class TokensLost(DamageError):
    """Prepared tokens are missing or have changed."""

    @property
    def reason(self) -> str:
        """The reason to give for a live run that fails over this error."""
        reason = f"its prepared tokens are lost, and `diloco resume` makes them again if they are missing: {self}"
        return reason.rstrip(".")


class StorageError(DilocoError):
    """Something in the run's directory could not be written, read or removed."""

    def __init__(self, path: object, cause: Exception | str, action: str = "written") -> None:
        reason = getattr(cause, "strerror", None)
        if not reason:
            # Storage libraries bury the system's own words in a page of detail.
            system_messages = map(os.strerror, _COMMON_ERRNOS)
            reason = next((message for message in system_messages if message in str(cause)), cause)
        super().__init__(f"{path} cannot be {action}: {reason}")
        self.reason = str(reason)


class RefusalError(StorageError):
    """The credentials are missing or wrong, or do not allow it. The file itself may be sound."""


class OutageError(StorageError):
    """An object store does not answer, or throttles. The same request may succeed later."""


class DirectoryGone(StorageError):
    """A live run's directory was removed or moved, and its path may belong to another run by now."""

    def __init__(self, path: object) -> None:
        super().__init__(
            path,
            "it was removed or moved while the run was live, so the run has stopped without saving. If it was moved, "
            "`diloco resume` continues it in its new place",
        )


def refuse(problems: Iterable[str]) -> None:
    """Raises one InputError with all the distinct problems, if there are any."""
    distinct = dict.fromkeys(problems)
    if distinct:
        raise InputError(*distinct)


@contextlib.contextmanager
def as_bad_input(prefix: str = "") -> Iterator[None]:
    """Turns a StorageError into an InputError, around the use of storage that the user has named.

    An outage passes unchanged, since it is not the user's mistake and is worth a restart.
    """
    try:
        yield
    except OutageError:
        raise
    except StorageError as error:
        raise InputError(f"{prefix}{error}.") from None


class Problems(list[str]):
    """The messages of the input errors found so far, which are to be reported together."""

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Notes an InputError, and goes on after the block."""
        try:
            yield
        except InputError as error:
            self.extend(error.problems)


@contextlib.contextmanager
def collecting() -> Iterator[Problems]:
    """Raises one InputError at the end, with the problems noted and any that ended the block."""
    problems = Problems()
    with problems.noting():
        yield problems
    refuse(problems)
