"""Packs requests into rows as trees, so that what several of them begin with is computed once.

The choices of a question share the question, and the questions of a task often share their examples.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple


class Request(NamedTuple):
    """Asks for the likelihood of the last `scored` tokens, of which each follows at least one other."""

    tokens: list[int]
    scored: int


class Target(NamedTuple):
    """One token to score."""

    place: int  # in its row, of the token that it follows
    token: int
    request: int


class Tree:
    """One row: a tree's tokens in depth-first order. Each has its depth, and the place at which its subtree ends."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.ends: list[int] = []
        self.targets: list[Target] = []
        self._path: list[int] = []  # the places of the tokens that lead to the last one

    def shared_with(self, inputs: Sequence[int]) -> int:
        """Returns how many of these tokens, from the first on, are on the path to the last token."""
        shared = 0
        for place, token in zip(self._path, inputs, strict=False):
            if self.tokens[place] != token:
                break
            shared += 1
        return shared

    def add(self, number: int, request: Request) -> None:
        """Adds a request's targets, and a branch for those of its tokens that are not on the path to the last token."""
        inputs = request.tokens[:-1]
        shared = self.shared_with(inputs)
        if shared < len(inputs):
            self._path[shared:] = range(len(self.tokens), len(self.tokens) + len(inputs) - shared)
            self.tokens += inputs[shared:]
            self.depths += range(shared, len(inputs))
            self.ends += [0] * (len(inputs) - shared)
            for place in self._path:
                self.ends[place] = len(self.tokens)
        for depth in range(len(inputs) - request.scored, len(inputs)):
            self.targets.append(Target(self._path[depth], request.tokens[depth + 1], number))

    def pad(self, length: int) -> None:
        """Fills the row with tokens that are each a tree by themselves."""
        padding = range(len(self.tokens), length)
        self.tokens += [0] * len(padding)
        self.depths += [0] * len(padding)
        self.ends += [place + 1 for place in padding]


def packed(requests: Mapping[int, Request], length: int) -> Iterator[Tree]:
    """Yields rows of that length, which hold the requests by their numbers. Sorting puts the most alike together."""
    tree = Tree()
    for number, request in sorted(requests.items(), key=lambda numbered: numbered[1].tokens):
        inputs = request.tokens[:-1]
        if len(tree.tokens) + len(inputs) - tree.shared_with(inputs) > length:
            tree.pad(length)
            yield tree
            tree = Tree()
        tree.add(number, request)
    tree.pad(length)
    yield tree
