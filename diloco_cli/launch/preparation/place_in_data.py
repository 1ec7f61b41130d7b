"""Where a branch goes on in its data.

With its parent's order of sequences, it goes on as a resume would. Otherwise it begins an order of its own, which takes
each source up where the parent had left it.
"""

from collections.abc import Collection, Sequence

from diloco_cli import wording
from diloco_cli.data.corpus import Corpus
from diloco_cli.data.manifest import read_manifest
from diloco_cli.data.mixtures import Mixtures
from diloco_cli.data.preparation import cache
from diloco_cli.data.sources import files_matched
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.spec.data import PathData, eval_paths_of, stages_of
from diloco_cli.spec.recorded import DataStart
from diloco_cli.spec.run import RunSpec


class PlaceInData:
    """Holds the `state` of the checkpoint that a branch begins from, and `notes` that say what became of the data."""

    def __init__(self, parent: RunSpec, state: CoordinatorState, tokenizer: Tokenizer) -> None:
        self._parent = parent
        self._tokenizer = tokenizer
        self.state = state
        self.notes: list[str] = []

    def taken_up(self, spec: RunSpec, corpus: Corpus) -> RunSpec:
        """Returns the branch's spec with its start in the corpus, and brings `state` into line with that."""
        parent = self._parent
        if _order_of(spec, corpus.fingerprint) == _order_of(parent, parent.data.fingerprint):
            return spec.with_values("data", start=parent.data.start)

        parent_corpus = self._parent_corpus()
        self._check_unseen_stays_so(spec, corpus, parent_corpus)
        mixtures = Mixtures(parent, parent_corpus.shares_by_stage)
        taken_by_parent = mixtures.taken_before(self._position_reached())
        parent_numbers = {fingerprint: number for number, fingerprint in enumerate(parent_corpus.source_fingerprints)}
        next_shuffle = max(mixtures.shuffles) + 1
        taken = []
        shuffles = []
        for index, source in enumerate(corpus.sources):
            number = parent_numbers.get(corpus.source_fingerprints[index])
            if number is not None and spec.train.seq_len == parent.train.seq_len:
                taken.append(taken_by_parent[number])
                shuffles.append(mixtures.shuffles[number])
                tokens = wording.count(taken_by_parent[number] * spec.train.seq_len)
                self.notes.append(f"{source.name} goes on after the {tokens} tokens that the parent took of it.")
                continue
            taken.append(0)
            shuffles.append(next_shuffle + index)
            if number is None:
                self.notes.append(f"{source.name} is new: the parent had no source with the same tokens.")
            else:
                seen = min(1, taken_by_parent[number] / parent_corpus.sources[number].split.training.size)
                self.notes.append(f"{source.name} is shuffled anew at this length. The parent saw {seen:.1%} of it.")

        sequences = self.state.tokens // spec.train.seq_len
        self.state = self.state.in_new_order(sequences, spec.train.seq_len, spec.data.block_size)
        position = self.state.frontier * spec.data.block_size
        start = DataStart(position=position, sequences=sequences, taken=tuple(taken), shuffles=tuple(shuffles))
        return spec.with_values("data", start=start)

    def _check_unseen_stays_so(self, spec: RunSpec, corpus: Corpus, parent_corpus: Corpus) -> None:
        """Refuses to hold out from files that the parent trained on. Grouped in another way, they split differently."""
        before = self._parent.data
        after = spec.data
        if not (isinstance(before, PathData) and isinstance(after, PathData)):
            return
        left_behind = _paths_of_other_sources(before, parent_corpus, corpus.source_fingerprints)
        trained_on = files_matched(left_behind, before).keys() - files_matched(eval_paths_of(before), before).keys()
        measured = eval_paths_of(after) or _paths_of_other_sources(after, corpus, parent_corpus.source_fingerprints)
        for real_path, name in files_matched(measured, after).items():
            if real_path in trained_on:
                raise InputError(
                    f"The branch would hold out text of {name}, which its parent trained on. Name each source of the "
                    "parent with the same files as one entry of data.paths, and new text as others, with data.weights."
                )

    def _position_reached(self) -> int:
        """Returns the position after all that the parent had trained on. The few gaps before it are passed over."""
        block_size = self._parent.data.block_size
        counted = self.state.tokens // self._parent.train.seq_len + round(self.state.skipped_blocks * block_size)
        holdings = self.state.snapshot.holdings.values() if self.state.snapshot else ()
        unmerged_ends = [stop for holding in holdings for _, spans in holding.unmerged for _, stop in spans]
        return max(counted, self.state.done(block_size).end, *unmerged_ends)

    def _parent_corpus(self) -> Corpus:
        """Opens the parent's corpus. Its text is needed only if its tokens are gone."""
        parent = self._parent
        seq_len = parent.train.seq_len
        data = parent.data
        if not all(map(read_manifest, data.prepared)):
            data = cache.provide(data, self._tokenizer, parent.model.architecture().vocab_size, seq_len).data
        return Corpus(data, seq_len)


def _paths_of_other_sources(data: PathData, corpus: Corpus, fingerprints: Collection[str]) -> Sequence[str]:
    """Returns the entries of `data.paths` whose source has none of these fingerprints."""
    own = corpus.source_fingerprints
    if len(own) == 1:
        own = own * len(data.paths)
    return [path for path, fingerprint in zip(data.paths, own, strict=True) if fingerprint not in fingerprints]


def _order_of(spec: RunSpec, fingerprint: str | None) -> tuple[object, ...]:
    """Returns all that decides which sequence is at which position, of what a branch can change."""
    stages = stages_of(spec.data)
    return fingerprint, spec.train.seq_len, spec.data.block_size, stages, spec.budget if stages else None
