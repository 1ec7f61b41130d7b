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

    def total(self, model: LanguageModel, batch: Batch, weight: Array, reference: LanguageModel | None = None) -> Loss:
        """Returns `weight` times the sum of the batch's terms. `reference` is the model that the run started from."""

    def by_sequence(self, model: LanguageModel, batch: Batch, reference: LanguageModel | None = None) -> Metrics:
        """Returns an array for each key of `eval_sets.Sums`, with a value for each sequence."""
