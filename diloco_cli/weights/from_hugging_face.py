"""A Gemma 3 checkpoint as transformers saves it: whole or in shards, text-only or multimodal."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
import safetensors
from pydantic import ValidationError

from diloco_cli.data import hub
from diloco_cli.data.tokenizer import FILE as TOKENIZER_FILE
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.spec.architecture import Portable, locate
from diloco_cli.spec.data import BYTES
from diloco_cli.spec.sections import Model
from diloco_cli.store.checkpoints import Rows

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

_TARGET = "diloco_cli.models.gemma3.Gemma3Config"
_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "")
_OUTPUT_HEADS = ("lm_head.weight", "language_model.lm_head.weight")
_BLOCK_VALUES = 2**23


class HuggingFaceModel:
    def __init__(self, name: str) -> None:
        if (path := hub.fetch(name, CONFIG)) is None:
            raise InputError(f"{name} is neither a run nor a Hugging Face model: it has no spec.yaml and no {CONFIG}.")
        document = hub.read_json(path)
        try:
            fields = locate(_TARGET).read_hugging_face_config(document)
            self.model = Model.model_validate({"_target_": _TARGET, "name": Path(name).name or "imported", **fields})
            self.model.architecture()
        except ValidationError as error:
            raise InputError(f"{path} cannot be used: {error.errors()[0]['loc']} {error.errors()[0]['msg']}.") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} cannot be used: {error}.") from None
        self.name, self._config = name, (document.get("text_config") or {}) | document
        self._fetch = functools.cache(functools.partial(hub.fetch, name))  # each call may ask the hub
        self.context = self._config.get("max_position_embeddings", 131_072)

    def tokenizer(self) -> Tokenizer | None:
        # "./" keeps a folder that is called "bytes" from being taken for the built-in tokenizer.
        name = f"./{self.name}" if self.name == BYTES else self.name
        return Tokenizer.load(name) if hub.fetch(self.name, TOKENIZER_FILE) else None

    def stop_tokens(self) -> list[int]:
        path = hub.fetch(self.name, "generation_config.json")
        tokens = (self._config | (hub.read_json(path) if path else {})).get("eos_token_id")
        return [] if tokens is None else tokens if isinstance(tokens, list) else [tokens]

    def rows(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Rows]:
        architecture, files = self.model.architecture(), self._files()
        assert isinstance(architecture, Portable)
        tensors = list(architecture.hugging_face_tensors())
        stem = tensors[0][0].removeprefix("model.")
        prefix = next((each for each in _PREFIXES if each + stem in files), _PREFIXES[0])
        for theirs, ours, layer, is_transposed in tensors:
            key, shape = prefix + theirs.removeprefix("model."), shapes[ours][layer is not None :]
            if key not in files:
                raise InputError(f"{self.name} has no tensor {key}.")
            first = (layer or 0) * math.prod(shape[:-1])
            for start, block in self._blocks(files[key], key, shape[::-1] if is_transposed else shape, is_transposed):
                yield Rows(ours, first + start, block)
        for head in (head for head in _OUTPUT_HEADS if head in files):
            shape = shapes[tensors[0][1]]
            pairs = zip(*(self._blocks(files[key], key, shape) for key in (head, prefix + stem)), strict=True)
            if not all(np.array_equal(ours, theirs) for (_, ours), (_, theirs) in pairs):
                raise InputError(f"{self.name} has an output head of its own. Gemma 3's is its embedding table.")

    def _files(self) -> dict[str, str]:
        """The file of each tensor."""
        if index := hub.fetch(self.name, INDEX):
            return hub.read_json(index).get("weight_map", {})
        with self._opened(WEIGHTS) as file:
            return dict.fromkeys(file.keys(), WEIGHTS)

    def _opened(self, file: str) -> Any:
        if (path := self._fetch(file)) is None:
            raise InputError(f"{self.name} has no {file}. Only safetensors can be read.")
        try:
            return safetensors.safe_open(path, "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from None

    def _blocks(
        self, file: str, key: str, shape: tuple[int, ...], is_transposed: bool = False
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of rows, each with the number of its first. The file is opened anew for each, to unmap the last."""
        rows = 1 if is_transposed or len(shape) == 1 else shape[0]
        step = max(1, _BLOCK_VALUES // shape[-1])
        for start in range(0, rows, step):
            with self._opened(file) as opened:
                if key not in opened.keys():  # noqa: SIM118 - it is no dict
                    raise InputError(f"{self.name}: {file} lacks the tensor {key}, which {INDEX} puts there.")
                tensor = opened.get_slice(key)
                if tuple(tensor.get_shape()) != shape or tensor.get_dtype() not in ("F32", "F16", "BF16", "F64"):
                    found = f"{tensor.get_dtype()} {tensor.get_shape()}"
                    raise InputError(f"{self.name}: {key} is {found}, but its config implies floats of {list(shape)}.")
                block = tensor[start : min(rows, start + step)] if rows > 1 else opened.get_tensor(key)
            yield start, np.atleast_2d(block.T if is_transposed else block).astype(np.float32)
