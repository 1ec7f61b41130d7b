"""What a step minimizes. The step knows an objective only by this protocol."""

from typing import NamedTuple, Protocol

from jax import Array

from diloco_cli.spec.architecture import LanguageModel, Routing
from diloco_cli.train.batch import Batch

Metrics = dict[str, Array]  # by the name that each has in a `step` event


class Loss(NamedTuple):
    value: Array  # the step differentiates this
    routing: Routing | None  # what the batch did to the model's routers, if it has any
    metrics: Metrics  # each is summed over a step's microbatches, and recorded


class Objective(Protocol):
    """A step's loss is a mean over terms, such as tokens, however these are spread over its microbatches."""

    def count_terms(self, batch: Batch) -> Array:
        """Returns how many terms the batch adds to the mean."""

    def total(self, model: LanguageModel, batch: Batch, weight: Array) -> Loss:
        """Returns `weight` times the sum of the batch's terms."""

    def by_sequence(self, model: LanguageModel, batch: Batch) -> Array:
        """Returns each sequence's held-out loss."""
