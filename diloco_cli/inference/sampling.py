"""Generation with a cache of keys and values: a token at a time for one prompt, or in batches for many."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from diloco_cli.errors import InputError
from diloco_cli.inference.backend import Cache, CachingBackend
from diloco_cli.inference.loaded import Loaded
from diloco_cli.inference.tasks.answering import LOGITS_NOT_FINITE, Answerer
from diloco_cli.inference.tasks.task_model import TaskModel
from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.train.sharding import mesh_of_one


def generate(
    model: Loaded, prompt: Sequence[int], count: int, temperature: float, seed: int, stops: Collection[int]
) -> Iterator[int]:
    """Yields up to `count` tokens, and ends after any in `stops`. A temperature of zero takes the likeliest."""
    capacity = len(prompt) + count
    random = np.random.default_rng(seed)
    next_logits = jax.jit(functools.partial(_next_logits, model.abstract_model.unrolled, capacity), donate_argnums=1)
    cache: Cache = []
    tokens = list(prompt)
    cached_tokens = 0
    while len(tokens) < capacity:
        is_first_call = len(tokens) == len(prompt)
        inputs = tokens[cached_tokens:]
        if not cache and not is_first_call:
            # A model that never calls `attend` has no cache, and sees everything again, padded to one length.
            inputs += [0] * (capacity - len(tokens))
        last_input = len(tokens) - cached_tokens - 1
        logits_V, cache = next_logits(model.params, cache, np.array([inputs], np.int32), cached_tokens, last_input)
        cached_tokens = len(tokens) if cache else 0

        token = _sample(np.asarray(logits_V, float), temperature, random)
        tokens.append(token)
        yield token
        if token in stops:
            return


def generate_for_each(
    model: Loaded, prompts: Sequence[list[int]], count: int, temperature: float, seed: int, stops: Collection[int]
) -> list[list[int]]:
    """Returns what `generate` would yield for each prompt, although with other random numbers."""
    answerer = Answerer(TaskModel.on_one_device(model), context=max(map(len, prompts)) + count, seed=seed)
    return answerer.continuations(prompts, count, temperature, is_finished=lambda answer: answer[-1] in stops)


def _sample(logits_V: np.ndarray, temperature: float, random: np.random.Generator) -> int:
    """Draws a token from the softmax at this temperature, by adding Gumbel noise and taking the largest."""
    if not np.isfinite(logits_V).all():
        raise InputError(LOGITS_NOT_FINITE)
    return int(np.argmax(logits_V + temperature * random.gumbel(size=len(logits_V))))


def _next_logits(
    abstract_model: AbstractModel,
    capacity: int,
    params: dict[str, Any],
    cache: Cache,
    tokens_BL: Array,
    start: Array,
    last: Array,
) -> tuple[Array, Cache]:
    """Runs the model on new tokens that begin at the position `start`.

    Returns the logits that follow the token at the index `last` among them, and the new cache.
    """
    model = abstract_model.bind(params)
    no_padding = jnp.zeros(1, int)
    backend = CachingBackend(mesh_of_one(jax.devices()[0]), cache, capacity, start, no_padding, tokens_BL.shape[1])
    hidden_BLD = backend.hidden(model, tokens_BL)
    return model.logits(hidden_BLD[:, last])[0], backend.cache
