"""Answers a task's requests, in batches of a few shapes, since each shape is a program to compile."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from diloco_cli.algorithm.integers import ceil_div, round_up
from diloco_cli.errors import InputError
from diloco_cli.inference.tasks import trees
from diloco_cli.inference.tasks.task_model import NO_TOKEN, TaskModel
from diloco_cli.inference.tasks.trees import Request, Tree

T = TypeVar("T")

# It calls a function with arguments on the thread that may use the devices, and returns the result.
OnDevices = Callable[..., Any]

LOGITS_NOT_FINITE = "The model's logits are not finite."

_SHORTEST_ROW = 256
_TOKENS_AT_ONCE = 1024  # on each device
_CAPACITY_STEP = 64  # a cache's length is a multiple of this, so that similar requests share a program
_SEEDS = 2**31  # a program takes its seed as an int32


def _here(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class Answerer:
    """Scores and continues sequences of tokens, with a model that sees at most `context` of them.

    After each batch, it reports how many of the requests at hand it has answered, and how many there are.
    """

    def __init__(
        self,
        model: TaskModel,
        context: int,
        on_devices: OnDevices = _here,
        report: Callable[[int, int], None] = lambda *_: None,
        seed: int = 1234,
    ) -> None:
        self._report = report
        self._model = model
        self._context = context
        self._on_devices = on_devices
        self._seeds = itertools.count(seed)
        self._cut_prompts = 0

    @property
    def warning(self) -> str | None:
        """Says so if the model has not seen all of some prompts."""
        if not self._cut_prompts:
            return None
        return (
            f"{self._cut_prompts:,} of the tasks' prompts lost their beginning, to fit a context of "
            f"{self._context:,} tokens with their answers"
        )

    def likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Returns the log-probability of each continuation after its context, and whether it is the greedy one.

        A continuation that is too long for the model goes in windows, each with as much as fits before it.
        """
        owners: list[int] = []  # of each request, the number of its pair
        by_length = defaultdict[int, dict[int, Request]](dict)
        for owner, (context, continuation) in enumerate(pairs):
            first_window = min(len(continuation), self._context)
            if len(context) + first_window > self._context + 1:
                self._cut_prompts += 1
            for start in range(0, len(continuation), self._context):
                window = continuation[start : start + self._context]
                tokens = (context + continuation[:start] + window)[-self._context - 1 :]
                request_number = len(owners)
                by_length[_row_length(len(tokens))][request_number] = Request(tokens, len(window))
                owners.append(owner)

        log_probs = np.zeros(len(pairs))
        misses = np.zeros(len(pairs))
        answered = 0
        for length, requests in by_length.items():
            rows = trees.packed(requests, length)
            row_count = self._model.row_shards * max(1, _TOKENS_AT_ONCE // length)
            while batch := list(itertools.islice(rows, row_count)):
                numbers, token_log_probs, is_likeliest = self._scored(batch, row_count)
                pair_numbers = [owners[number] for number in numbers]
                np.add.at(log_probs, pair_numbers, token_log_probs)
                np.add.at(misses, pair_numbers, ~is_likeliest)
                answered += len(set(numbers))
                self._report(answered, len(owners))
        if np.isnan(log_probs).any():
            raise InputError(LOGITS_NOT_FINITE)
        return list(zip(log_probs.tolist(), (misses == 0).tolist(), strict=True))

    def continuations(
        self, prompts: Sequence[list[int]], count: int, temperature: float, is_finished: Callable[[list[int]], bool]
    ) -> list[list[int]]:
        """Returns up to `count` new tokens for each prompt. A long prompt loses its beginning to make room."""
        if count >= self._context:
            count = self._context // 2
        room = self._context - count
        self._cut_prompts += sum(len(prompt) > room for prompt in prompts)
        prompts = [prompt[-room:] for prompt in prompts]
        longest = max(map(len, prompts))
        batch_count = ceil_div(len(prompts), self._model.rows_to_generate(longest + count))
        rows = round_up(ceil_div(len(prompts), batch_count), self._model.row_shards)
        # The prompts go through the model this many positions at a time.
        chunk = min(longest, max(1, _TOKENS_AT_ONCE * self._model.row_shards // rows))
        capacity = round_up(round_up(longest, chunk) + count, _CAPACITY_STEP)

        answers: list[list[int]] = [[] for _ in prompts]
        by_length = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
        for first in range(0, len(prompts), rows):
            numbers = by_length[first : first + rows]
            batch = _filled([prompts[number] for number in numbers], rows)
            unfinished = {row: answers[number] for row, number in enumerate(numbers)}
            for tokens in itertools.islice(self._generated(batch, chunk, capacity, temperature), count):
                for row, answer in unfinished.items():
                    answer.append(tokens[row])
                unfinished = {row: answer for row, answer in unfinished.items() if not is_finished(answer)}
                if not unfinished:
                    break
            self._report(first + len(numbers), len(prompts))
        return answers

    def _scored(self, batch: list[Tree], row_count: int) -> tuple[list[int], np.ndarray, np.ndarray]:
        """Returns for each target in the rows its request, its log-probability, and whether it is the likeliest."""
        length = len(batch[0].tokens)
        places = [row * length + target.place for row, tree in enumerate(batch) for target in tree.targets]
        targets = [target for tree in batch for target in tree.targets]
        target_tokens = [target.token for target in targets]
        rows = _filled(batch, row_count)
        tokens = [tree.tokens for tree in rows]
        depths = [tree.depths for tree in rows]
        ends = [tree.ends for tree in rows]
        log_probs, is_likeliest = self._on_devices(self._model.score, tokens, depths, ends, places, target_tokens)
        return [target.request for target in targets], log_probs, is_likeliest

    def _generated(
        self, prompts: list[list[int]], chunk: int, capacity: int, temperature: float
    ) -> Iterator[list[int]]:
        """Yields the next token of every prompt, again and again. The prompts are padded so that they end together."""
        end = round_up(max(map(len, prompts)), chunk)
        begins = [end - len(prompt) for prompt in prompts]
        padded = [[0] * begin + prompt for begin, prompt in zip(begins, prompts, strict=True)]
        seed = next(self._seeds) % _SEEDS

        def advance(tokens: list[list[int]], start: int) -> list[int]:
            next_tokens_R = self._on_devices(self._model.advance, tokens, start, begins, capacity, temperature, seed)
            if NO_TOKEN in next_tokens_R:
                raise InputError(LOGITS_NOT_FINITE)
            return next_tokens_R.tolist()

        for start in range(0, end, chunk):
            tokens = advance([row[start : start + chunk] for row in padded], start)
        for start in itertools.count(end):
            yield tokens
            tokens = advance([[token] for token in tokens], start)


def _filled(batch: list[T], row_count: int) -> list[T]:
    """Returns a batch of `row_count` rows, by repeating the last of these as often as that takes."""
    return batch + batch[-1:] * (row_count - len(batch))


def _row_length(tokens: int) -> int:
    """Returns the length of the rows for a request of so many tokens, with some room for others that begin like it."""
    length = _SHORTEST_ROW
    while length < tokens + _SHORTEST_ROW // 2:
        length *= 2
    return length
