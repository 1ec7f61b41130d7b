"""Two ways to make a run diverge."""

from types import SimpleNamespace

import numpy as np

from diloco_cli.data.corpus import CorpusSource
from diloco_cli.data.order import DataOrder
from diloco_cli.data.preparation import cache
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.splits import by_sequences
from support.specs import make_spec

SPIKE = """
def schedule(warmup, first, last, factor):
    def share(progress):
        usual = min(progress / warmup, 0.01 + 0.99 * (1 - progress) / (1 - warmup))
        return usual * factor if first <= progress < last else usual

    return share
"""


def spiked(folder, factor, first=0.4, last=0.45):
    """Overrides for the default schedule, `factor` times as high between those shares of the budget."""
    folder.mkdir(exist_ok=True)
    (folder / "spike.py").write_text(SPIKE)
    arguments = f"warmup:{make_spec().optimizer.warmup_share},first:{first},last:{last},factor:{factor}"
    return f"--config-dir={folder}", f"optimizer.schedule={{_target_:spike.schedule,{arguments}}}"


def poisoned(file, overrides, positions):
    """Overrides for the default text as a file of ids, with noise where a run gets to those positions."""
    spec = make_spec(*overrides)
    seq_len, vocabulary = spec.train.seq_len, spec.model.architecture().vocab_size
    (prepared,) = cache.provide(spec.data, cache.tokenizer_of(spec.data), vocabulary, seq_len).data.prepared
    tokens = np.array((shards := TokenShards(prepared)).read(0, shards.tokens), np.uint16)
    places = SimpleNamespace(tokens=len(tokens), read=lambda start, count: np.arange(start, start + count))
    source = CorpusSource("places", places, by_sequences(places, seq_len, spec.data.held_out))
    rng = np.random.default_rng(0)
    for row in DataOrder(SimpleNamespace(sources=[source], shares_by_stage=[[1]], is_remote=False), spec).rows(
        positions
    ):
        tokens[row.tokens[1:]] = rng.integers(0, 256, seq_len)
    tokens.tofile(file)
    return "data=tokens", f"data.paths={file}", "data.tokenizer=bytes", "data.held_out_by=sequences"
