"""Which of the islands' tokens have reached the global model.

A token counts in equal parts for each fragment. A fragment's round settles an island's tokens since that fragment's
last round: they are kept if the island is merged, and are otherwise overwritten. The steps of the overlap count with
the next round. The syncer keeps this account to warn, and the summary works it out again from the events.
"""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass
class WorkLedger:
    _fragments: int
    _trained: dict[str, int] = field(default_factory=dict)
    _settled: dict[str, list[int]] = field(default_factory=dict)  # by fragment

    def trained(self, island: str, tokens: int) -> None:
        if island not in self._trained:
            self._trained[island], self._settled[island] = 0, [0] * self._fragments
        self._trained[island] += tokens

    def settle(self, fragment: int, merged: Collection[str]) -> tuple[float, dict[str, float]]:
        """Returns the tokens that this round keeps, and those that each other island loses."""
        due = {}
        for island, trained in self._trained.items():
            due[island] = (trained - self._settled[island][fragment]) / self._fragments
            self._settled[island][fragment] = trained
        return sum(due.pop(island, 0.0) for island in merged), due

    def write_off(self, island: str) -> float:
        """Returns the tokens that no round has settled, which are lost with the island's parameters."""
        return self._trained.pop(island, 0) - sum(self._settled.pop(island, ())) / self._fragments
