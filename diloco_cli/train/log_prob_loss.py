"""Makes a step's objective of a function of the tokens' log-probabilities, such as DPO or a user's own.

Shapes: B sequences, L positions, N places for terms in a sequence.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli import plugins
from diloco_cli.data.eval_sets import TERMS
from diloco_cli.spec.architecture import LanguageModel, Routing
from diloco_cli.spec.objective import Dpo as DpoSettings
from diloco_cli.spec.objective import NextToken
from diloco_cli.spec.run import RunSpec
from diloco_cli.train.batch import Batch
from diloco_cli.train.dpo import Dpo
from diloco_cli.train.next_token import NextTokenLoss
from diloco_cli.train.objective import Loss, Metrics, Objective


def objective_of(spec: RunSpec, next_token: NextTokenLoss) -> Objective:
    """Returns the run's objective. Any other than the next token's gets its log-probabilities from that one."""
    settings = spec.objective
    if isinstance(settings, NextToken):
        return next_token
    terms = Dpo(settings.beta) if isinstance(settings, DpoSettings) else spec.build("objective")
    return LogProbLoss(terms, next_token, settings.reference)


@dataclass(frozen=True)
class LogProbLoss:
    """The `Objective` whose loss is the mean of what `terms` makes of the tokens' log-probabilities."""

    terms: plugins.Objective
    next_token: NextTokenLoss
    uses_reference: bool

    def count_terms(self, batch: Batch) -> Array:
        zeros_BL = jnp.zeros(batch.targets_BL.shape)
        return jnp.sum(self.terms(batch, zeros_BL, zeros_BL if self.uses_reference else None).is_counted_BN)

    def total(self, model: LanguageModel, batch: Batch, weight: Array, reference: LanguageModel | None = None) -> Loss:
        sums, routing = self._sums(model, batch, reference)
        del sums[TERMS]
        means = {name: weight * sum_B.sum() for name, sum_B in sums.items()}
        loss = means.pop("loss")
        return Loss(loss, routing, means | {"untrained_tokens": batch.untrained_tokens})

    def by_sequence(self, model: LanguageModel, batch: Batch, reference: LanguageModel | None = None) -> Metrics:
        sums, _ = self._sums(model, batch, reference)
        return sums

    def _sums(
        self, model: LanguageModel, batch: Batch, reference: LanguageModel | None
    ) -> tuple[Metrics, Routing | None]:
        """Returns each sequence's sums of the loss and of the metrics over its terms, and the model's routing."""
        reference_BL = None
        if reference is not None:
            reference_losses_BL, _ = self.next_token.by_token(reference, batch)
            # The barrier makes the reference go first, while the model keeps nothing for its backward pass yet.
            reference_BL, batch = jax.lax.optimization_barrier((-reference_losses_BL, batch))
        losses_BL, routing = self.next_token.by_token(model, batch)
        terms = self.terms(batch, -losses_BL, reference_BL)
        by_term = {**terms.metrics, "loss": terms.losses_BN, TERMS: jnp.ones(())}
        sums = {name: jnp.where(terms.is_counted_BN, values_BN, 0.0).sum(axis=1) for name, values_BN in by_term.items()}
        return sums, routing
