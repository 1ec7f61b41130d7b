"""A checkpoint as transformers saves it: whole or in shards, text-only or multimodal."""

import fnmatch
import functools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
import safetensors
from pydantic import ValidationError

from diloco_cli.data import hub
from diloco_cli.data.tokenizer import FILE as TOKENIZER_FILE
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.spec.architecture import Importable, Portable, TensorPart, locate
from diloco_cli.spec.data import BYTES
from diloco_cli.spec.sections import Model
from diloco_cli.store.checkpointing.saved_model import Rows

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION = "generation_config.json"
SPECIAL_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id"

# A model gets the first that can describe it.
_SHIPPED = "diloco_cli.models.gemma3.Gemma3Config", "diloco_cli.models.decoder.DecoderConfig"
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)
_HEAD = "lm_head.weight"
_OF_A_BAD_CONFIG = ValueError, LookupError, TypeError, AttributeError, ArithmeticError
_BLOCK_VALUES = 2**23


class Part(NamedTuple):
    """One of our tensors, or one layer or expert of it, within one of theirs."""

    ours: str
    place: tuple[int, ...]  # an index into our leading axes
    is_transposed: bool


def parts_by_tensor(tensors: Iterable[TensorPart]) -> dict[str, list[Part]]:
    parts = defaultdict(list)
    for theirs, ours, index, is_transposed in tensors:
        parts[theirs].append(Part(ours, (index,) if isinstance(index, int) else index or (), is_transposed))
    return parts


def axis_of_rows(dimensions: int) -> int:
    """Along which parts are concatenated."""
    return max(0, dimensions - 2)


class HuggingFaceModel:
    def __init__(self, name: str, target: str | None = None) -> None:
        """`target` is the user's own architecture, if it is to be read as one."""
        path = hub.fetch(name, CONFIG)
        if path is None:
            raise InputError(f"{name} is neither a run nor a Hugging Face model: it has no spec.yaml and no {CONFIG}.")
        document = hub.read_json(path)
        *earlier, last = _SHIPPED if target in (None, *_SHIPPED) else [str(target)]
        self.name = name
        self._config = (document.get("text_config") or {}) | document
        try:
            self.model = self._read(next((each for each in earlier if self._can_read(each, document)), last), document)
        except ValidationError as error:
            first = error.errors()[0]
            cause = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ").rstrip(".")])
            raise InputError(f"{path} cannot be used: {cause}.") from None
        except KeyError as error:
            raise InputError(f"{path} cannot be used: it lacks {error}.") from None
        except _OF_A_BAD_CONFIG as error:
            raise InputError(f"{path} cannot be used: {error}.") from None
        self._fetch = functools.cache(functools.partial(hub.fetch, name))  # each call may ask the hub
        self.context = self._config.get("max_position_embeddings") or self._config.get("n_positions") or 131_072
        # "./" keeps a folder that is called "bytes" from being taken for the built-in tokenizer.
        self.tokenizer_name = f"./{name}" if name == BYTES else name

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.tokenizer_name) if hub.fetch(self.name, TOKENIZER_FILE) else None

    def stop_tokens(self) -> list[int]:
        return stops_in(self.generation_config())

    def generation_config(self) -> dict[str, Any]:
        path = self._fetch(GENERATION)
        own = hub.read_json(path) if path else {}
        return own | {
            key: self._config[key] for key in SPECIAL_TOKENS if key not in own and self._config.get(key) is not None
        }

    def tokenizer_files(self) -> dict[str, bytes]:
        return hub.read_matching(self.name, _TOKENIZER_FILES)

    def rows(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Rows]:
        architecture = self.model.architecture()
        files = self._files()
        assert isinstance(architecture, Portable)
        tensors = parts_by_tensor(architecture.hugging_face_tensors())
        unnamed = shapes.keys() - {part.ours for parts in tensors.values() for part in parts}
        if unnamed:
            raise InputError(f"{self.model.target}.hugging_face_tensors() leaves out {min(unnamed)}.")
        for theirs, parts in tensors.items():
            key = _stored_name(theirs, files)
            if key is None:
                raise InputError(f"{self.name} has no tensor {theirs}.")
            yield from self._rows_of(files[key], key, parts, shapes)
        if architecture.hugging_face_config().get("tie_word_embeddings") and (head := _stored_name(_HEAD, files)):
            table, (part, *_) = next(iter(tensors.items()))
            keys = head, str(_stored_name(table, files))
            pairs = zip(*(self._blocks(files[key], key, shapes[part.ours]) for key in keys), strict=True)
            if not all(np.array_equal(*pair) for pair in pairs):
                raise InputError(f"{self.name} has an output head of its own, but tie_word_embeddings=true.")

    def _read(self, target: str, document: Mapping[str, Any]) -> Model:
        architecture = locate(target)
        if not issubclass(architecture, Importable):
            raise ValueError(f"{target} needs read_hugging_face_config, hugging_face_config and hugging_face_tensors")
        fields = architecture.read_hugging_face_config(document)
        model = Model.model_validate({"_target_": target, "name": Path(self.name).name or "imported", **fields})
        model.architecture()
        return model

    def _can_read(self, target: str, document: Mapping[str, Any]) -> bool:
        try:
            return bool(self._read(target, document))
        except _OF_A_BAD_CONFIG:
            return False

    def _rows_of(self, file: str, key: str, parts: list[Part], shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Rows]:
        each = [shapes[part.ours][len(part.place) :] for part in parts]
        axis = axis_of_rows(len(each[0]))
        lengths = [shape[axis] for shape in each if shape]
        whole = (*each[0][:axis], sum(lengths), *each[0][axis + 1 :]) if parts[1:] else each[0]
        firsts = [_first_row(part.place, shapes[part.ours]) for part in parts]
        if parts[1:] or parts[0].is_transposed:
            stored = (*whole[:-2], *whole[:-3:-1]) if parts[0].is_transposed else whole
            tensor = np.concatenate(list(self._blocks(file, key, stored))).reshape(stored)
            pieces = np.split(tensor.mT if parts[0].is_transposed else tensor, np.cumsum(lengths)[:-1], axis)
            for part, first, piece in zip(parts, firsts, pieces, strict=True):
                yield Rows(part.ours, first, piece.reshape(-1, piece.shape[-1]))
        else:
            for block in self._blocks(file, key, whole):
                yield Rows(parts[0].ours, firsts[0], block)
                firsts[0] += len(block)

    def _files(self) -> dict[str, str]:
        """The file of each tensor. Offline, the hub cannot say that a downloaded model has no index."""
        if not hub.is_at_hand(self.name, WEIGHTS) and (index := hub.fetch(self.name, INDEX)):
            return hub.read_json(index).get("weight_map", {})
        with self._opened(WEIGHTS) as file:
            return dict.fromkeys(file.keys(), WEIGHTS)

    def _opened(self, file: str) -> Any:
        path = self._fetch(file)
        if path is None:
            raise InputError(f"{self.name} has no {file}. Only safetensors can be read.")
        try:
            return safetensors.safe_open(path, "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from None

    def _blocks(self, file: str, key: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Runs of rows. The file is opened anew for each, to unmap the last."""
        length = shape[0] if shape[1:] else 1
        step = max(1, _BLOCK_VALUES // math.prod(shape[1:]))
        for start in range(0, length, step):
            with self._opened(file) as opened:
                if key not in opened.keys():  # noqa: SIM118 - it is no dict
                    raise InputError(f"{self.name}: {file} lacks the tensor {key}, which {INDEX} puts there.")
                tensor = opened.get_slice(key)
                if tuple(tensor.get_shape()) != shape or tensor.get_dtype() not in ("F32", "F16", "BF16", "F64"):
                    found = f"{tensor.get_dtype()} {tensor.get_shape()}"
                    raise InputError(f"{self.name}: {key} is {found}, but its config implies floats of {list(shape)}.")
                block = tensor[start : min(length, start + step)] if length > 1 else opened.get_tensor(key)
            yield block.reshape(-1, shape[-1] if shape else 1).astype(np.float32)


def _first_row(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    return sum(place * math.prod(shape[axis + 1 : -1]) for axis, place in enumerate(index))


def stops_in(generation_config: Mapping[str, Any]) -> list[int]:
    tokens = generation_config.get("eos_token_id")
    return [] if tokens is None else tokens if isinstance(tokens, list) else [tokens]


def _stored_name(theirs: str, stored: Container[str]) -> str | None:
    """A model that was saved without its head has no prefix, and a multimodal one has a longer one."""
    bare = theirs.removeprefix("model.").removeprefix("transformer.")
    names = theirs, bare, f"language_model.{theirs}", f"model.language_model.{bare}"
    return next((name for name in names if name in stored), None)


def is_tokenizer_file(name: str) -> bool:
    """Says whether transformers gives that name to a file of a tokenizer. No such name leads out of its folder."""
    return any(name.count("/") == known.count("/") and fnmatch.fnmatchcase(name, known) for known in _TOKENIZER_FILES)
