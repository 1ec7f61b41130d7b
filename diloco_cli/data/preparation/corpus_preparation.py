"""`diloco data prepare`: every source of a corpus, whole or in shares, on this machine or on many."""

import contextlib
import itertools
import posixpath

from diloco_cli.data import files, sources
from diloco_cli.data.preparation import cache
from diloco_cli.data.preparation.contents import Contents
from diloco_cli.data.preparation.encoders import encoder_for
from diloco_cli.data.preparation.parts import cut
from diloco_cli.data.preparation.preparing import Preparation
from diloco_cli.data.preparation.progress_bar import progress_bar
from diloco_cli.data.preparation.tokenizing import PartTokenizer
from diloco_cli.data.preparation.unused_settings import check_settings
from diloco_cli.data.preparation.workers import on_ray, on_this_machine
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.sources import TextSource
from diloco_cli.errors import InputError
from diloco_cli.spec.data import Data, SyntheticData
from diloco_cli.store.files.location import absolute


class CorpusPreparation:
    """Tokenizes each source into a folder of its own, in `out` or else in the cache."""

    def __init__(self, data: Data, seq_len: int, out: str | None) -> None:
        data = files.with_absolute_paths(data)
        if isinstance(data, SyntheticData):
            raise InputError(
                f"data={data.name} needs no preparing. Use data=text, data=chat, data=preferences or data=hf."
            )
        self._data = data
        self._seq_len = seq_len
        self._tokenizer = cache.tokenizer_of(data)
        check_settings(data, self._tokenizer)
        training = sources.sources(data)
        self._training_count = len(training)
        all_sources = training + sources.eval_sources(data)
        if out and all(map(_is_prepared, all_sources)):
            raise InputError(f"--out has no effect: {all_sources[0].name} is prepared already.")

        encoder = encoder_for(data, self._tokenizer, seq_len)
        self._sources: list[tuple[TextSource, str]] = []  # each with its folder
        for number, source in enumerate(all_sources):
            if out and not _is_prepared(source):
                folder = posixpath.join(absolute(out), str(number)) if len(all_sources) > 1 else absolute(out)
                self._sources.append((source._replace(stays_in_place=False), folder))
            else:
                self._sources.append((source, cache.cached_at(source, encoder, data)))

    def finish(self, ray_address: str | None) -> tuple[list[Contents], list[Contents]]:
        """Does all that is left to do. Returns the contents for training, and those for evaluation."""
        prepared = []
        with on_ray(ray_address) if ray_address else contextlib.nullcontext(on_this_machine) as workers:
            for source, folder in self._sources:
                if source.files:
                    with progress_bar(source.size) as report:
                        Preparation(source, self._part_tokenizer(folder), workers, report).finish()
                prepared.append(Contents.of(TokenShards(folder), source, self._tokenizer))
        return prepared[: self._training_count], prepared[self._training_count :]

    def do_share(self, index: int, count: int) -> tuple[int, int]:
        """Tokenizes every `count`th part, from part `index` on. Returns their number, and that of all parts."""
        turns = itertools.cycle(range(count))
        done = 0
        all_parts = 0
        for source, folder in self._sources:
            if not source.files or source.stays_in_place:
                continue
            parts = cut(source.files, self._data)
            own = [part for part, turn in zip(parts, turns, strict=False) if turn == index]
            if own:
                with progress_bar(sum(part.size for part in own)) as report:
                    Preparation(source, self._part_tokenizer(folder), report=report).do_some(own)
            done += len(own)
            all_parts += len(parts)
        return done, all_parts

    def _part_tokenizer(self, folder: str) -> PartTokenizer:
        return PartTokenizer(self._data, self._tokenizer, self._seq_len, folder)


def _is_prepared(source: TextSource) -> bool:
    return not source.files or source.is_of_folders
