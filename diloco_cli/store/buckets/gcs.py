"""How gcsfs reaches Cloud Storage. Importing this needs the `gcs` extra."""

import contextvars
import io
import itertools
import logging
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import aiohttp
import gcsfs

from diloco_cli.store.buckets.failures import SLOWEST_UPLOAD

# A renewal of the leader lease that hangs has to be sent again while the lease lasts. Each further try is twice as
# patient, so an answer that is only slow still arrives.
_FIRST_SILENCE_SECONDS = 2

_timeouts = contextvars.ContextVar[Iterator[aiohttp.ClientTimeout] | None]("timeouts", default=None)


class GcsFileSystem(gcsfs.GCSFileSystem):  # type: ignore[misc]
    """gcsfs with our timeouts. It is registered for gs://, so Orbax and JAX's cache use it too.

    The coroutines that it overrides have the names by which fsspec and gcsfs call them.
    """

    @property
    def requests_timeout(self) -> Any:
        """The timeout of the next try of the request in progress. gcsfs reads this once for each try."""
        timeouts = _timeouts.get()
        return next(timeouts) if timeouts else self._usual_timeout

    @requests_timeout.setter
    def requests_timeout(self, timeout: Any) -> None:
        self._usual_timeout = timeout

    async def _call(self, *arguments: Any, **request: Any) -> Any:
        """Makes one request, with a timeout that grows from try to try."""
        token = _timeouts.set(_growing_timeouts(request.get("data")))
        try:
            return await super()._call(*arguments, **request)
        finally:
            _timeouts.reset(token)

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        try:
            return await super()._cat_file(path, start=start, end=end, **options)
        except gcsfs.retry.HttpError as error:
            if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""  # the range begins at the end of the file
            raise


def _growing_timeouts(body: io.BytesIO | bytes | str | None) -> Iterator[aiohttp.ClientTimeout]:
    """Yields the timeout of each try. It bounds a silence, and not how long a download takes.

    The wait for an answer begins while the body may still be in the socket's buffer, so a body adds to it.
    """
    body_bytes = body.getbuffer().nbytes if isinstance(body, io.BytesIO) else len(body or b"")
    for failed_tries in itertools.count():
        seconds = _FIRST_SILENCE_SECONDS * 2**failed_tries
        yield aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds + body_bytes / SLOWEST_UPLOAD)


# gcsfs logs a traceback for an error before it raises that, even for a range at the end of a file.
logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)
