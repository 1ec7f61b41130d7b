"""The requests of `diloco leave`, and the syncer's answers. They last until the run is resumed.

A request is an empty file, `ISLAND.TOKEN`. Its answer has the same name with `.granted` or `.refused` added, and a
refusal holds its reason. One listing therefore shows all that a syncer has to know.
"""

import secrets

from diloco_cli.protocol.actions import AnswerLeave, Leave
from diloco_cli.store.directory import RunDirectory

_GRANTED = ".granted"
_REFUSED = ".refused"


class LeaveRequests:
    def __init__(self, run: RunDirectory) -> None:
        self._folder = run.leaves

    def ask(self, island: str) -> str:
        """Stores a request, and returns its id."""
        request_id = f"{island}.{secrets.token_hex(6)}"
        (self._folder / request_id).write(b"")
        return request_id

    def read(self) -> list[Leave]:
        """Returns the requests that were not refused. Those that were granted come first."""
        names = self._folder.entries()
        request_ids = [name for name in names if name.count(".") == 1 and not name.startswith(".")]
        requests = [
            Leave(request_id, island=request_id.partition(".")[0], is_granted=request_id + _GRANTED in names)
            for request_id in sorted(request_ids)
            if request_id + _REFUSED not in names
        ]
        return sorted(requests, key=lambda request: not request.is_granted)

    def write_answer(self, answer: AnswerLeave) -> None:
        suffix = _REFUSED if answer.refusal else _GRANTED
        (self._folder / f"{answer.id}{suffix}").write((answer.refusal or "").encode())

    def read_answer(self, request_id: str) -> AnswerLeave | None:
        """Returns the answer to a request, or None if it has none yet."""
        names = self._folder.entries()
        if request_id + _GRANTED in names:
            return AnswerLeave(request_id, refusal=None)
        if request_id + _REFUSED not in names:
            return None
        reason = (self._folder / f"{request_id}{_REFUSED}").read() or b""
        return AnswerLeave(request_id, reason.decode(errors="replace") or "the syncer has refused")
