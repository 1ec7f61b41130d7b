"""The `ssh` command line, and what its failures mean."""

import re

INSTALLS = ".local/share/diloco"  # in a host's home folder; `current` there links to the latest installation
CONNECT_SECONDS = 10
FAILURE_EXIT_CODE = 255  # of ssh itself, and not of the remote command

# Nobody is there to answer a prompt. A shared connection would outlive the process that has to end it.
_OPTIONS = {
    "BatchMode": "yes",
    "ConnectTimeout": CONNECT_SECONDS,
    "ServerAliveInterval": 5,
    "ServerAliveCountMax": 3,
    "ControlPath": "none",
    "RequestTTY": "no",
    "RemoteCommand": "none",
    "ForwardAgent": "no",
    "ExitOnForwardFailure": "no",
    "StreamLocalBindUnlink": "yes",
}
# What to tell the user, by a pattern in ssh's errors. The first that matches counts, and the last matches anything.
_FAILURES = {
    r"IDENTIFICATION HAS CHANGED|Host key for .* has changed": (
        "{host} has another host key than before. If the machine was replaced, remove the old key with "
        "`ssh-keygen -R`, as `{ssh}` will tell you"
    ),
    "Host key verification failed": "{host} is not a known host. Connect once with `{ssh}`, and check its key",
    "Permission denied|Too many authentication failures": (
        "{host} refuses your keys ({said}). `{ssh}` must work without a prompt, so add a locked key to ssh-agent"
    ),
    "Could not resolve hostname": "{host} is no host that this machine knows of ({said})",
    "": "{host} cannot be reached ({said})",
}


def ssh_command(destination: str, remote_command: str, *options: str) -> list[str]:
    """Returns the command line that runs `remote_command` on the destination.

    A login shell of any kind reads `remote_command`, so users' text and secrets must go through standard input.
    """
    settings = (f"-o{name}={value}" for name, value in _OPTIONS.items())
    return ["ssh", *settings, *options, *target(destination), remote_command]


def target(destination: str) -> list[str]:
    """Returns ssh's arguments for HOST or HOST:PORT. An IPv6 address loses its brackets."""
    host, _, port = destination.rpartition(":")
    if host and port.isdecimal():
        options = ["-p", port]
    else:
        host = destination
        options = []
    return [*options, host.replace("[", "").replace("]", "")]


def why_unreachable(destination: str, errors: str) -> str:
    """Returns a sentence that explains why the connection failed, from the `errors` that ssh has printed."""
    sentence = next(text for pattern, text in _FAILURES.items() if re.search(pattern, errors))
    lines = [line.strip(" .\r") for line in errors.splitlines() if line.strip() and "UNKNOWN port" not in line]
    said = lines[-1].removeprefix("ssh: ") if lines else "ssh says nothing"
    return sentence.format(host=destination, ssh=" ".join(["ssh", *target(destination)]), said=said)
