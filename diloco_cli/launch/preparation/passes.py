"""How often a run's budget goes through its text, and when that is too often."""

from collections.abc import Iterator

from diloco_cli import wording
from diloco_cli.data.corpus import Corpus
from diloco_cli.data.mixtures import Mixtures
from diloco_cli.spec.data import SyntheticData
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import parameters_in

_MAX_PASSES = 10
_MAX_TRIAL_PARAMETERS = 10_000_000


def describe_use_of_data(spec: RunSpec, corpus: Corpus) -> Iterator[str]:
    """Yields the lines that say, for each source, what is held out of it and whether its text repeats."""
    for source, copies, passes in zip(corpus.sources, corpus.held_out_copies, _passes(spec, corpus), strict=True):
        if source.split.held_out.size:
            yield f"Held out of {source.name}: {source.split.description}."
        if copies:
            yield f"  Documents among them that are not evaluated on, since a copy is trained on: {len(copies):,}."
        elif source.split.held_out.size and corpus.is_too_large_to_search:
            yield "  The corpus is too large to search for copies of them."
        if passes > 1:
            yield f"The budget is {passes:.1f} times the training text of {source.name}, so the text repeats."


def too_many_passes(spec: RunSpec, corpus: Corpus) -> Iterator[str]:
    """Yields a problem for each source that the budget would repeat too often without the user asking for that."""
    asks_for_passes = spec.train.epochs and not spec.train.steps
    if asks_for_passes or isinstance(spec.data, SyntheticData) or _is_small_trial(spec):
        return
    setting = f"train.steps={spec.train.steps}" if spec.train.steps else f"train.tokens={spec.train.tokens}"
    passes = _passes(spec, corpus)
    fitting_tokens = int(spec.budget * _MAX_PASSES / max(*passes, _MAX_PASSES))
    for source, count in zip(corpus.sources, passes, strict=True):
        if count > _MAX_PASSES:
            yield (
                f"{setting} makes {count:,.1f} passes over the {wording.count(source.stream.tokens)} tokens of "
                f"{source.name}. More than {_MAX_PASSES} teach a model its text by heart, and have to be asked for. "
                f"Add text, lower the budget to {fitting_tokens:,} tokens or fewer, or set train.epochs in its "
                f"place: 1 is one pass, and {spec.budget / corpus.epoch_tokens:.2f} keeps this budget."
            )


def _passes(spec: RunSpec, corpus: Corpus) -> list[float]:
    """Returns how often the budget goes through each source."""
    mixtures = Mixtures(spec, corpus.shares_by_stage)
    taken = mixtures.taken_before(mixtures.position_after(spec.budget // spec.train.seq_len))
    return [count / source.split.training.size for count, source in zip(taken, corpus.sources, strict=True)]


def _is_small_trial(spec: RunSpec) -> bool:
    """Says whether it is a small model on CPUs, as for trying things out on whatever text is at hand."""
    is_on_cpus = all(spec.computing(island.shape).chip.platform == "cpu" for island in spec.islands)
    return is_on_cpus and parameters_in(spec.weights()) <= _MAX_TRIAL_PARAMETERS
