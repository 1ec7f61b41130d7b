"""Keeps non-finite and absurdly large contributions from the global model."""

from collections import Counter
from collections.abc import Iterable

from diloco_cli.protocol.messages import Contribution
from diloco_cli.protocol.settings import ProtocolSettings


class DivergenceGuard:
    def __init__(self, settings: ProtocolSettings) -> None:
        self._settings = settings
        self._refusals: Counter[str] = Counter()
        self._clean_streak: Counter[str] = Counter()

    def objection(self, island: str, contribution: Contribution) -> str | None:
        """Optimizers move a value by a small multiple of the rate per step. Far more than that is a fault."""
        limit = self._settings.failure.max_update_ratio * self._settings.optimizer.lr * contribution.steps
        if contribution.peak <= limit and (
            contribution.tokens > contribution.untrained_tokens or not contribution.steps
        ):
            self._clean_streak[island] += 1
            if self._clean_streak[island] >= 2 * self._settings.method.fragments:
                del self._refusals[island]
            return None
        self._refusals[island] += 1
        del self._clean_streak[island]
        return f"its contribution held a change of {contribution.peak:.3g}, where the limit is {limit:.3g}"

    def is_hopeless(self, island: str) -> bool:
        return self._refusals[island] > self._settings.failure.max_resets

    def suspects_all(self, islands: Iterable[str]) -> bool:
        return bool(self._refusals) and all(island in self._refusals for island in islands)

    @property
    def diverged(self) -> bool:
        return sum(not self.is_hopeless(island) for island in self._settings.islands) < self._settings.failure.quorum
