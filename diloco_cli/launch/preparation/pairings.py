"""Whether the model suits `init.source`, and the objective its data. `plan` and a dry run refuse what `train` does."""

from collections.abc import Iterator

from diloco_cli.data import sources
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.manifest import read_manifest
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, collecting
from diloco_cli.spec.data import PreferenceData, TokenData
from diloco_cli.spec.platforms import UNSET
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.files.location import is_url
from diloco_cli.weights.source import ModelSource, check_keeps_its_tuning, mismatches, open_source, wrong_tokenizer


def check_pairings(spec: RunSpec) -> None:
    """Refuses what does not go together, as far as that shows without the data, which may be unset."""
    with collecting() as problems:
        has_pairs = _holds_pairs(spec)
        if has_pairs is not None:
            problems += objective_problems(spec, has_pairs)
        if spec.init.source:
            source = open_source(spec.init.source, spec.model.target)
            check_source(spec, source)
            named = spec.data.tokenizer
            if named and named not in (UNSET, source.tokenizer_name):
                shared_tokenizer(spec, source, Tokenizer.load(named))


def missing_source(spec: RunSpec) -> str | None:
    """Returns why the run cannot start without `init.source`, if it needs one and has none. A plan can do without."""
    if spec.init.source:
        return None
    if spec.has_adapter:
        return "adapter=lora needs a trained model to adapt. Name one with init.source."
    if spec.objective.reference:
        return f"objective={spec.objective.name} needs a model to compare with. Name one with init.source."
    return None


def check_source(spec: RunSpec, source: ModelSource) -> None:
    """Refuses a source whose weights the run cannot take as they are."""
    with collecting() as problems:
        problems += mismatches(source, spec.model)
        check_keeps_its_tuning(source, spec.adapter)


def shared_tokenizer(spec: RunSpec, source: ModelSource, tokenizer: Tokenizer) -> Tokenizer | None:
    """Returns the source's tokenizer if it encodes like the run's, or None if that does not matter. Else it refuses."""
    sources_own = source.tokenizer()
    if sources_own and sources_own.encodes_like(tokenizer):
        return sources_own
    if sources_own and spec.data.name != "synthetic":  # synthetic tokens stand for no text
        raise wrong_tokenizer(source, tokenizer)
    return None


def _holds_pairs(spec: RunSpec) -> bool | None:
    """Returns whether the data holds pairs of answers, or None for tokens that are not yet on this machine."""
    if not isinstance(spec.data, TokenData):
        return isinstance(spec.data, PreferenceData)
    # A run takes one kind of data, so the first path shows what all of them hold.
    path = with_absolute_paths(spec.data).paths[0]
    if is_url(path):
        return None
    try:
        folder = sources.first_prepared_folder(path)
    except InputError:  # it is still being prepared
        return None
    if folder is None:  # files of ids cannot mark a rejected answer
        return False
    manifest = read_manifest(folder)
    return bool(manifest.counts.pairs) if manifest else None


def objective_problems(spec: RunSpec, has_pairs: bool) -> Iterator[str]:
    """Yields a problem if the objective is not made for data that has, or lacks, pairs of answers."""
    if has_pairs and spec.objective.name == "next_token":
        yield "The data holds pairs, and objective=next_token would learn the rejected answers too. Use objective=dpo."
    if not has_pairs and spec.objective.name == "dpo":
        yield f"objective=dpo needs pairs of answers, and data={spec.data.name} holds none. Use data=preferences."
