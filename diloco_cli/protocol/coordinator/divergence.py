"""Keeps non-finite and absurdly large contributions from the global model."""

from collections import Counter
from collections.abc import Iterable

from diloco_cli.protocol.messages import Contribution
from diloco_cli.protocol.settings import Rules


class Screening:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._strikes: Counter[str] = Counter()
        self._clean_streak: Counter[str] = Counter()

    def objection(self, island: str, contribution: Contribution) -> str | None:
        """Optimizers move a value by a small multiple of the rate per step. Far more than that is a fault."""
        limit = self._rules.failure.max_update_ratio * self._rules.optimizer.lr * contribution.steps
        if contribution.peak <= limit and (contribution.tokens or not contribution.steps):
            self._clean_streak[island] += 1
            if self._clean_streak[island] >= 2 * self._rules.method.fragments:
                del self._strikes[island]
            return None
        self._strikes[island] += 1
        del self._clean_streak[island]
        return f"its contribution held a change of {contribution.peak:.3g}, where the limit is {limit:.3g}"

    def is_hopeless(self, island: str) -> bool:
        return self._strikes[island] > self._rules.failure.max_resets

    def suspects_all(self, islands: Iterable[str]) -> bool:
        return bool(self._strikes) and all(island in self._strikes for island in islands)

    @property
    def diverged(self) -> bool:
        return sum(not self.is_hopeless(island) for island in self._rules.islands) < self._rules.failure.quorum
