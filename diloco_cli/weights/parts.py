"""How our weights lie within the tensors of transformers.

"Ours" are the names of the weights in diloco's models, and "theirs" the names of the tensors in transformers.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from diloco_cli.spec.architecture import Portable, TensorPart


class Part(NamedTuple):
    """One of our tensors, or one layer or expert of it, within one of theirs."""

    ours: str
    place: tuple[int, ...]  # an index into our leading axes
    is_transposed: bool


def stored_parts(architecture: Portable) -> dict[str, list[Part]]:
    """Returns, by the name of each tensor in a checkpoint's files, the parts of ours that are concatenated in it."""
    return _by_tensor(architecture.hugging_face_tensors())


def loaded_parts(architecture: Portable) -> dict[str, list[Part]]:
    """Returns the same for the parameters of a model that transformers has loaded, which are what PEFT adapts."""
    parameters = getattr(architecture, "hugging_face_parameters", architecture.hugging_face_tensors)
    return _by_tensor(parameters())


def axis_of_rows(dimensions: int) -> int:
    """Returns the axis along which parts are concatenated: the last but one, or the only one of a vector."""
    return max(0, dimensions - 2)


def _by_tensor(tensors: Iterable[TensorPart]) -> dict[str, list[Part]]:
    parts = defaultdict(list)
    for theirs, ours, index, is_transposed in tensors:
        place = (index,) if isinstance(index, int) else (index or ())
        parts[theirs].append(Part(ours, place, is_transposed))
    return parts
