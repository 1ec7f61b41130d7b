"""Carries the requests of `diloco leave` to the coordinator of one epoch, and its answers back."""

from collections.abc import Callable

from diloco_cli.errors import StorageError
from diloco_cli.protocol.actions import AnswerLeave, Leave
from diloco_cli.store.leave_requests import LeaveRequests


class LeaveDesk:
    def __init__(self, requests: LeaveRequests, read: Callable[[], list[Leave]]) -> None:
        """`read` returns the stored requests, without waiting for a remote store."""
        self._requests = requests
        self._read = read
        self._delivered: set[str] = set()

    def take_new(self) -> list[Leave]:
        """Returns the requests that the coordinator has yet to be given."""
        new = [request for request in self._read() if request.id not in self._delivered]
        self._delivered.update(request.id for request in new)
        return new

    def answer(self, answer: AnswerLeave) -> None:
        """Stores an answer. If that fails, the request is delivered again, and so gets another."""
        try:
            self._requests.write_answer(answer)
        except StorageError:
            self._delivered.discard(answer.id)
