"""A model's loss on a sample of text."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from diloco_cli.data.chat import marks
from diloco_cli.data.eval_sets import EvalSample, rows_of
from diloco_cli.data.splits import Tokens
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.inference.loaded import Loaded
from diloco_cli.spec.abstract_model import Params
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.batch import Batch
from diloco_cli.train.next_token import NextTokenLoss
from diloco_cli.train.sharding import mesh_of_one

_BATCH_TOKENS = 2048
_CHUNK_LOGITS = 2**26
_MAX_EXPONENT = 700  # math.exp overflows soon after it


class Score(NamedTuple):
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int
    seq_len: int


def score(model: Loaded, tokenizer: Tokenizer, vocab_size: int, held_out: EvalSample) -> tuple[Score, dict[str, Score]]:
    """Returns the score of the whole sample, and that of each of its named sets."""
    sample = held_out.tokens
    seq_len = sample.shape[1] - 1
    batch_size = min(len(sample), max(1, _BATCH_TOKENS // seq_len))
    is_packed = marks.is_first(sample[0, 0])
    segment_token = None if is_packed else tokenizer.start
    chunks = min(seq_len, math.ceil(batch_size * seq_len * vocab_size / _CHUNK_LOGITS))
    backend = MeshBackend(mesh_of_one(jax.devices()[0]), policy="none", kernel="plain")
    loss = NextTokenLoss(backend, chunks)

    @jax.jit
    def losses(params: Params, batch_BX: Array) -> Array:
        return loss.by_sequence(model.abstract_model.bind(params), Batch.of(batch_BX, segment_token))

    padding_rows = -len(sample) % batch_size  # to fill the last batch
    batches = np.pad(sample, ((0, padding_rows), (0, 0))).reshape(-1, batch_size, seq_len + 1)
    by_sequence = np.concatenate([losses(model.params, batch) for batch in batches])[: len(sample)]
    sets = {name: _score(by_sequence[rows], sample[rows], tokenizer) for name, rows in rows_of(held_out.sets).items()}
    return _score(by_sequence, sample, tokenizer), sets


def _score(losses: NDArray[np.float32], sample: Tokens, tokenizer: Tokenizer) -> Score:
    """Sums up the sequences' losses, each of which is a mean over all positions, even those not trained on."""
    targets = [row[marks.is_trained(row)].tolist() for row in sample[:, 1:]]
    seq_len = sample.shape[1] - 1
    tokens = sum(map(len, targets))
    text_bytes = sum(map(tokenizer.count_bytes, targets))
    loss = float(losses.sum(dtype=float)) * seq_len / tokens
    bits = loss * tokens / math.log(2)
    return Score(
        loss=loss,
        perplexity=math.exp(min(loss, _MAX_EXPONENT)),
        bits_per_byte=bits / max(1, text_bytes),
        tokens=tokens,
        bytes=text_bytes,
        seq_len=seq_len,
    )
