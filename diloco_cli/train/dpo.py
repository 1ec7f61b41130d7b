"""Direct preference optimization (arXiv 2305.18290). It is written as a plug-in would be.

Shapes: B sequences, L positions, P places for pairs in a sequence.
"""

from dataclasses import dataclass

import jax
from jax import Array

from diloco_cli.plugins import Batch, Terms


@dataclass(frozen=True)
class Dpo:
    beta: float

    def __call__(self, batch: Batch, log_probs_BL: Array, reference_BL: Array | None, /) -> Terms:
        assert reference_BL is not None
        chosen_rewards_BP, rejected_rewards_BP = batch.sums_by_side(self.beta * (log_probs_BL - reference_BL))
        margins_BP = chosen_rewards_BP - rejected_rewards_BP
        metrics = {"reward_margin": margins_BP, "reward_accuracy": margins_BP > 0}
        return Terms(-jax.nn.log_sigmoid(margins_BP), batch.is_pair_BP, metrics)
