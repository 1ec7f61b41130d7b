"""What is this user's own, and is not handed on with a run: the code that they trust, and their secrets."""

import hashlib
import os

from diloco_cli.store.files.location import Location, absolute
from diloco_cli.store.paths import location_of


def state_folder() -> Location:
    return location_of(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "diloco"


def folder_for_run(kind: str, run: Location) -> Location:
    """Returns the folder in which this user keeps one kind of file about the run in that place."""
    digest = hashlib.sha256(absolute(str(run)).encode(errors="surrogatepass")).hexdigest()[:32]
    return state_folder() / kind / digest
