"""The safetensors files of a Hugging Face model or of a PEFT adapter, whole or in shards."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
import safetensors

from diloco_cli.data import hub
from diloco_cli.errors import InputError

_BLOCK_VALUES = 2**23
_FLOAT_TYPES = "F32", "F16", "BF16", "F64"
# Tensors that hold no weight of a language model: other towers, and constants that old versions saved.
_OF_NO_USE = re.compile(r"vision|audio|multi_modal|rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$")


class TensorFiles:
    """The tensors in `STEM.safetensors`, or in the shards that its index lists. Nothing is fetched until it is read."""

    def __init__(self, model: str, stem: str) -> None:
        self.model = model
        self._single_file = f"{stem}.safetensors"
        self._index = index_of(stem)
        self._fetch = functools.cache(functools.partial(hub.fetch, model))  # each call may ask the hub
        self._found: set[str] = set()

    @property
    def are_in_a_folder(self) -> bool:
        """Whether the model is a folder on this machine that has such files."""
        return any(hub.fetch(self.model, file, local_only=True) for file in (self._single_file, self._index))

    def find(self, theirs: str, prefix: str = "") -> str | None:
        """Does what `peek` does, and counts the tensor as used."""
        key = self.peek(theirs, prefix)
        if key:
            self._found.add(key)
        return key

    def peek(self, theirs: str, prefix: str = "") -> str | None:
        """Returns the name under which a tensor is stored, or None if it is not.

        A model that was saved without its head has no prefix, and a multimodal one has a longer one.
        """
        bare = theirs.removeprefix("model.").removeprefix("transformer.")
        names = theirs, bare, f"language_model.{theirs}", f"model.language_model.{bare}"
        return next((prefix + name for name in names if prefix + name in self._file_by_tensor), None)

    def unused(self) -> list[str]:
        """Returns the names of the language model's tensors that nothing has looked for."""
        return sorted(name for name in self._file_by_tensor.keys() - self._found if not _OF_NO_USE.search(name))

    def shape(self, key: str) -> tuple[int, ...]:
        with self._opened(key) as opened:
            return tuple(opened.get_slice(key).get_shape())

    def whole(self, key: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Returns a tensor in float32. If a shape is given, one that has another is refused."""
        shape = self.shape(key) if shape is None else shape
        return np.concatenate(list(self.blocks(key, shape))).reshape(shape)

    def blocks(self, key: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yields a tensor in float32 blocks of rows, and refuses one that does not have this shape.

        The file is opened anew for each block, so that the pages of the last one are unmapped.
        """
        length = shape[0] if len(shape) > 1 else 1
        step = max(1, _BLOCK_VALUES // math.prod(shape[1:]))
        for start in range(0, length, step):
            with self._opened(key) as opened:
                tensor = opened.get_slice(key)
                if tuple(tensor.get_shape()) != shape or tensor.get_dtype() not in _FLOAT_TYPES:
                    found = f"{tensor.get_dtype()} {tensor.get_shape()}"
                    raise InputError(f"{self.model}: {key} is {found}, but its config implies floats of {list(shape)}.")
                block = tensor[start : min(length, start + step)] if length > 1 else opened.get_tensor(key)
            width = shape[-1] if shape else 1
            yield block.reshape(-1, width).astype(np.float32)

    @functools.cached_property
    def _file_by_tensor(self) -> dict[str, str]:
        # A single file that is at hand comes first, since offline the hub cannot say that a model has no index.
        if not hub.is_at_hand(self.model, self._single_file):
            index = self._fetch(self._index)
            if index:
                return hub.read_json(index).get("weight_map", {})
        with self._opened_file(self._single_file) as file:
            return dict.fromkeys(file.keys(), self._single_file)

    def _opened(self, key: str) -> Any:
        """Opens the file that holds this tensor."""
        file = self._file_by_tensor[key]
        opened = self._opened_file(file)
        if key not in opened.keys():  # noqa: SIM118 - it is no dict
            raise InputError(f"{self.model}: {file} lacks the tensor {key}, which {self._index} puts there.")
        return opened

    def _opened_file(self, file: str) -> Any:
        path = self._fetch(file)
        if path is None:
            raise InputError(f"{self.model} has no {file}. Only safetensors can be read.")
        try:
            return safetensors.safe_open(path, "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from None


def index_of(stem: str) -> str:
    """Returns the name of the file that lists the shards."""
    return f"{stem}.safetensors.index.json"
