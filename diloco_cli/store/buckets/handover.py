"""What the syncer's machine is sent, so that it can reach a bucket."""

from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class Handover:
    """Holds the settings with which another machine reaches a store as this one does. They include secrets."""

    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # each content, by the variable that is to name its file
    caveat: str | None = None  # what the user has to know about keys that expire
