"""Which of the islands' tokens have reached the global model.

A token counts in equal parts for each fragment. A fragment's round settles an island's tokens since that fragment's
last round: they are kept if the island is merged, and are otherwise overwritten. The steps of the overlap count with
the next round. The syncer keeps this account to warn, and the summary works it out again from the events.
"""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass
class WorkLedger:
    """Counts the tokens that each island has trained on, and how many of them each fragment has settled."""

    _fragments: int
    _trained: dict[str, int] = field(default_factory=dict)
    _settled: dict[str, list[int]] = field(default_factory=dict)  # by island and fragment

    def trained(self, island: str, tokens: int) -> None:
        if island not in self._trained:
            self._trained[island] = 0
            self._settled[island] = [0] * self._fragments
        self._trained[island] += tokens

    def settle(self, fragment: int, merged: Collection[str]) -> tuple[float, dict[str, float]]:
        """Settles a round. Returns the tokens that the `merged` islands keep, and those that each other one loses."""
        unsettled = {}
        for island, trained in self._trained.items():
            unsettled[island] = (trained - self._settled[island][fragment]) / self._fragments
            self._settled[island][fragment] = trained
        kept = sum(unsettled.get(island, 0.0) for island in merged)
        lost = {island: tokens for island, tokens in unsettled.items() if island not in merged}
        return kept, lost

    def write_off(self, island: str) -> float:
        """Forgets an island. Returns its tokens that no round has settled, which are lost with its parameters."""
        trained = self._trained.pop(island, 0)
        settled = sum(self._settled.pop(island, ())) / self._fragments
        return trained - settled
