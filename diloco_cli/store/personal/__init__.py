"""What is this user's own, and is not handed on with a run: the code that they trust, and their secrets."""

import os

from diloco_cli.store.files.location import Location
from diloco_cli.store.paths import location_of


def state_folder() -> Location:
    return location_of(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "diloco"
