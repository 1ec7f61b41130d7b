"""A model's loss on a sample of text."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from diloco_cli.data.chat import marks
from diloco_cli.data.eval_sets import TERMS, EvalLoss, EvalSample, Sums, by_row, rows_of
from diloco_cli.data.splits import Tokens
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.inference.loaded import Loaded
from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.kernels.attention_kernels import LONGEST_PLAIN_ON_CPU, Kernel
from diloco_cli.spec.run import RunSpec
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.batch import Batch
from diloco_cli.train.log_prob_loss import objective_of
from diloco_cli.train.next_token import NextTokenLoss
from diloco_cli.train.objective import Metrics, Objective
from diloco_cli.train.sharding import mesh_of_one

_MAX_EXPONENT = 700  # math.exp overflows soon after it


class _Sizes(NamedTuple):
    """How much an evaluation computes at once."""

    batch_tokens: int
    chunk_logits: int
    longest_plain: int  # the longest sequence whose attention scores all exist together


_ON_ACCELERATORS = _Sizes(batch_tokens=2048, chunk_logits=2**26, longest_plain=2048)
_ON_CPUS = _Sizes(batch_tokens=1024, chunk_logits=2**23, longest_plain=LONGEST_PLAIN_ON_CPU)  # to suit their caches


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
    segment_token = None if marks.is_first(sample[0, 0]) else tokenizer.start
    sums = _sums(model, _next_token_loss(sample, vocab_size), sample, segment_token)
    losses = [row["loss"] for row in sums]
    sets = {name: _score(losses[rows], sample[rows], tokenizer) for name, rows in rows_of(held_out.sets).items()}
    return _score(losses, sample, tokenizer), sets


def score_pairs(model: Loaded, spec: RunSpec, held_out: EvalSample) -> tuple[EvalLoss, int]:
    """Returns the loss and the metrics of a run's own objective on a sample of pairs, and the number of pairs."""
    sample = held_out.tokens
    objective = objective_of(spec, _next_token_loss(sample, spec.model.architecture().vocab_size))
    sums = _sums(model, objective, sample, segment_token=None, has_reference=spec.objective.reference)
    pair_count = round(sum(row[TERMS] for row in sums))
    return EvalLoss.of(sums, held_out), pair_count


def _sizes() -> _Sizes:
    return _ON_CPUS if jax.default_backend() == "cpu" else _ON_ACCELERATORS


def _batch_size(sample: Tokens) -> int:
    return min(len(sample), max(1, _sizes().batch_tokens // (sample.shape[1] - 1)))


def _next_token_loss(sample: Tokens, vocab_size: int) -> NextTokenLoss:
    seq_len = sample.shape[1] - 1
    chunks = min(seq_len, math.ceil(_batch_size(sample) * seq_len * vocab_size / _sizes().chunk_logits))
    kernel: Kernel = "plain" if seq_len <= _sizes().longest_plain else "blockwise"
    return NextTokenLoss(MeshBackend(mesh_of_one(jax.devices()[0]), policy="none", kernel=kernel), chunks)


def _sums(
    model: Loaded, objective: Objective, sample: Tokens, segment_token: int | None, has_reference: bool = False
) -> list[Sums]:
    """Returns the objective's sums for each sequence of the sample."""
    scanned = model.abstract_model.scanned

    @jax.jit
    def sums_of(params: Params, batch_BX: Array) -> Metrics:
        reference = scanned.bind_reference(params) if has_reference else None
        return objective.by_sequence(scanned.bind(params), Batch.of(batch_BX, segment_token), reference)

    batch_size = _batch_size(sample)
    padding_rows = -len(sample) % batch_size  # to fill the last batch
    batches = np.pad(sample, ((0, padding_rows), (0, 0))).reshape(-1, batch_size, sample.shape[1])
    sums: list[Sums] = []
    for batch_BX in batches:
        sums += by_row(sums_of(model.params, batch_BX))
    return sums[: len(sample)]


def _score(losses: Sequence[float], sample: Tokens, tokenizer: Tokenizer) -> Score:
    """Sums up the sequences' losses."""
    targets = [row[marks.is_trained(row)].tolist() for row in sample[:, 1:]]
    seq_len = sample.shape[1] - 1
    tokens = sum(map(len, targets))
    text_bytes = sum(map(tokenizer.count_bytes, targets))
    loss = sum(losses) / tokens
    bits = loss * tokens / math.log(2)
    return Score(
        loss=loss,
        perplexity=math.exp(min(loss, _MAX_EXPONENT)),
        bits_per_byte=bits / max(1, text_bytes),
        tokens=tokens,
        bytes=text_bytes,
        seq_len=seq_len,
    )
