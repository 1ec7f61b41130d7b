"""Measures the data for a budget that is given in epochs."""

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.preparation import cache
from diloco_cli.errors import InputError
from diloco_cli.plan.recipe import with_recipe
from diloco_cli.spec.platforms import UNSET
from diloco_cli.spec.run import RunSpec


def lacks_data_for_its_budget(spec: RunSpec) -> bool:
    """Returns whether the budget is in epochs of data that has not been named."""
    return not spec.is_budget_known and UNSET in getattr(spec.data, "paths", ())


def with_epoch_measured(spec: RunSpec) -> RunSpec:
    """Returns the spec with its recipe. For a budget in epochs, this prepares the data, and records its size."""
    if spec.is_budget_known:
        return with_recipe(spec)
    if lacks_data_for_its_budget(spec):
        raise InputError(
            f"train.epochs={spec.train.epochs:g} depends on the size of the data. Set data.paths, or train.tokens."
        )
    data = with_absolute_paths(spec.data)
    seq_len = spec.train.seq_len
    provided = cache.provide(data, cache.tokenizer_of(data), spec.model.architecture().vocab_size, seq_len)
    corpus = Corpus(provided.data, seq_len)
    corpus.check_fills(1)
    return with_recipe(spec.with_values("data", epoch_tokens=corpus.epoch_tokens))
