"""The user's own settings of W&B: its mode, their server and their key."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from diloco_cli.errors import InputError
from diloco_cli.spec.run import RunSpec

if TYPE_CHECKING:
    import wandb

Mode = Literal["online", "offline", "disabled"]

_ENVIRONMENT_MODES: dict[str, Mode] = {
    "online": "online",
    "run": "online",
    "offline": "offline",
    "dryrun": "offline",
    "disabled": "disabled",
}


def requested_mode(spec: RunSpec) -> Mode | None:
    """Returns the mode that the user has asked for, or None if it depends on whether they are logged in.

    The commands `wandb offline` and `wandb disabled` count too.
    """
    mode = explicit_mode(spec)
    if mode:
        return mode
    mode_in_files = _ENVIRONMENT_MODES.get(_settings_in_files().mode)
    return None if mode_in_files == "online" else mode_in_files  # the files also say "online" if nothing is set


def explicit_mode(spec: RunSpec) -> Mode | None:
    """Returns what the spec or the environment says, which is known without W&B's slow import."""
    if spec.wandb.mode != "auto":
        return spec.wandb.mode
    variable = os.environ.get("WANDB_MODE")
    if variable and variable not in _ENVIRONMENT_MODES:
        raise InputError(f"WANDB_MODE={variable} must be online, offline or disabled.")
    return _ENVIRONMENT_MODES.get(variable or "")


def check_login(spec: RunSpec) -> None:
    """Raises InputError if the run must log online and the user is not logged in."""
    if explicit_mode(spec) == "online" and not is_logged_in():
        raise InputError(
            "wandb.mode is online, but you are not logged in. Run `wandb login`, or use wandb.mode=offline."
        )


def _settings_in_files() -> "wandb.Settings":
    """Returns what W&B's own commands have stored, for this user and for the working directory."""
    quieten()
    import wandb

    users_file = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings").expanduser()
    settings = wandb.Settings(settings_system=str(users_file))
    settings.update_from_system_settings()
    return settings


def server_variables() -> dict[str, str]:
    """Returns the variables that lead a process on another machine to the user's own server and team."""
    stored = _settings_in_files()
    variables = {}
    for name, key in {"WANDB_BASE_URL": "base_url", "WANDB_ENTITY": "entity"}.items():
        in_files = getattr(stored, key) if key in stored.model_fields_set else None
        value = os.environ.get(name) or in_files
        if value:
            variables[name] = value
    return variables


def variables_for_syncer(spec: RunSpec) -> dict[str, str]:
    """Returns what makes a syncer elsewhere log as one started here would. It gets the key only if it will use it."""
    mode = requested_mode(spec)
    if mode in ("offline", "disabled"):
        return {"WANDB_MODE": str(mode)}
    key = api_key()
    variables = server_variables()
    if key:
        variables["WANDB_API_KEY"] = key
    return variables


def api_key() -> str | None:
    """Returns the user's key for W&B, if they have one, for a syncer on another machine to use."""
    server = os.environ.get("WANDB_BASE_URL") or _settings_in_files().base_url
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    try:
        return os.environ.get("WANDB_API_KEY") or read_netrc_auth(host=server)
    except wandb.Error as error:
        raise InputError(f"The W&B credentials cannot be used: {error}") from None


def is_logged_in() -> bool:
    """Looks for credentials, without a prompt or a request."""
    quieten()
    import wandb

    try:
        return wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise InputError(f"The W&B credentials cannot be used: {error}") from None


def quieten() -> None:
    """Sets W&B's variables, and must come before its import. An offline run would otherwise send error reports."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    if os.environ.get("WANDB_MODE") == "":  # templated environments leave it empty, which W&B refuses
        del os.environ["WANDB_MODE"]
