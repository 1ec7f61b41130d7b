"""Reads a checkpoint as transformers saves it: whole or in shards, text-only or multimodal.

"Ours" are the names of the weights in diloco's models, and "theirs" the names of the tensors in transformers.
"""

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

# The architectures that come with diloco. A model gets the first that can describe it.
_SHIPPED = "diloco_cli.models.gemma3.Gemma3Config", "diloco_cli.models.decoder.DecoderConfig"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_HEAD = "lm_head.weight"
_BAD_CONFIG_ERRORS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError
_BLOCK_VALUES = 2**23
_FLOAT_TYPES = "F32", "F16", "BF16", "F64"
_DEFAULT_CONTEXT = 131_072  # for a config that names none


class Part(NamedTuple):
    """One of our tensors, or one layer or expert of it, within one of theirs."""

    ours: str
    place: tuple[int, ...]  # an index into our leading axes
    is_transposed: bool


def parts_by_tensor(tensors: Iterable[TensorPart]) -> dict[str, list[Part]]:
    """Returns, by the name of each of their tensors, the parts of ours that are concatenated in it."""
    parts = defaultdict(list)
    for theirs, ours, index, is_transposed in tensors:
        place = (index,) if isinstance(index, int) else (index or ())
        parts[theirs].append(Part(ours, place, is_transposed))
    return parts


def axis_of_rows(dimensions: int) -> int:
    """Returns the axis along which parts are concatenated: the last but one, or the only one of a vector."""
    return max(0, dimensions - 2)


class HuggingFaceModel:
    """A `ModelSource` that is a folder of a Hugging Face model, or a name on the hub."""

    def __init__(self, name: str, target: str | None = None) -> None:
        """Reads the model's config. `target` is the user's own architecture, if the model is to be read as one."""
        path = hub.fetch(name, CONFIG)
        if path is None:
            raise InputError(f"{name} is neither a run nor a Hugging Face model: it has no spec.yaml and no {CONFIG}.")
        document = hub.read_json(path)

        self.name = name
        self._config = (document.get("text_config") or {}) | document
        try:
            self.model = self._read_as(self._choose_target(target, document), document)
        except ValidationError as error:
            first = error.errors()[0]
            cause = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ").rstrip(".")])
            raise InputError(f"{path} cannot be used: {cause}.") from None
        except KeyError as error:
            raise InputError(f"{path} cannot be used: it lacks {error}.") from None
        except _BAD_CONFIG_ERRORS as error:
            raise InputError(f"{path} cannot be used: {error}.") from None

        self._fetch = functools.cache(functools.partial(hub.fetch, name))  # each call may ask the hub
        self.context = (
            self._config.get("max_position_embeddings") or self._config.get("n_positions") or _DEFAULT_CONTEXT
        )
        # "./" keeps a folder that is called "bytes" from being taken for the built-in tokenizer.
        self.tokenizer_name = f"./{name}" if name == BYTES else name

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.tokenizer_name) if hub.fetch(self.name, TOKENIZER_FILE) else None

    def stop_tokens(self) -> list[int]:
        return stops_in(self.generation_config())

    def generation_config(self) -> dict[str, Any]:
        """Returns the model's generation config. Special tokens that it lacks are taken from config.json."""
        path = self._fetch(GENERATION)
        generation = hub.read_json(path) if path else {}
        for key in SPECIAL_TOKENS:
            if key not in generation and self._config.get(key) is not None:
                generation[key] = self._config[key]
        return generation

    def tokenizer_files(self) -> dict[str, bytes]:
        return hub.read_matching(self.name, _TOKENIZER_FILES)

    def rows(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Rows]:
        """Yields every weight that `shapes` names, a block of rows at a time, in float32."""
        architecture = self.model.architecture()
        files = self._file_by_tensor()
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

        if architecture.hugging_face_config().get("tie_word_embeddings"):
            embedding, parts = next(iter(tensors.items()))  # the first tensor is the embedding
            self._check_head_is_tied(embedding, shapes[parts[0].ours], files)

    def _check_head_is_tied(self, embedding: str, shape: tuple[int, ...], files: Mapping[str, str]) -> None:
        """Refuses a checkpoint that stores an output head which differs from its embedding."""
        head_key = _stored_name(_HEAD, files)
        if not head_key:
            return
        embedding_key = str(_stored_name(embedding, files))
        head_blocks = self._blocks(files[head_key], head_key, shape)
        embedding_blocks = self._blocks(files[embedding_key], embedding_key, shape)
        for head_block, embedding_block in zip(head_blocks, embedding_blocks, strict=True):
            if not np.array_equal(head_block, embedding_block):
                raise InputError(f"{self.name} has an output head of its own, but tie_word_embeddings=true.")

    def _choose_target(self, target: str | None, document: Mapping[str, Any]) -> str:
        """Returns the user's own architecture, or else the first shipped one that can describe the model.

        If none can, it returns the last, whose error then tells the user why.
        """
        if target is not None and target not in _SHIPPED:
            return target
        for candidate in _SHIPPED[:-1]:
            if self._can_read(candidate, document):
                return candidate
        return _SHIPPED[-1]

    def _read_as(self, target: str, document: Mapping[str, Any]) -> Model:
        """Returns the `model` section that describes this config.json with the architecture `target`."""
        architecture = locate(target)
        if not issubclass(architecture, Importable):
            raise ValueError(f"{target} needs read_hugging_face_config, hugging_face_config and hugging_face_tensors")
        fields = architecture.read_hugging_face_config(document)
        model = Model.model_validate({"_target_": target, "name": Path(self.name).name or "imported", **fields})
        model.architecture()  # building it checks the settings
        return model

    def _can_read(self, target: str, document: Mapping[str, Any]) -> bool:
        try:
            return bool(self._read_as(target, document))
        except _BAD_CONFIG_ERRORS:
            return False

    def _rows_of(self, file: str, key: str, parts: list[Part], shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Rows]:
        """Yields one stored tensor as rows of our weights.

        Only a tensor that has to be split or transposed is read whole.
        """
        part_shapes = [shapes[part.ours][len(part.place) :] for part in parts]
        first_rows = [_first_row(part.place, shapes[part.ours]) for part in parts]
        is_transposed = parts[0].is_transposed
        if len(parts) == 1 and not is_transposed:
            row = first_rows[0]
            for block in self._blocks(file, key, part_shapes[0]):
                yield Rows(parts[0].ours, row, block)
                row += len(block)
            return

        shape = part_shapes[0]
        axis = axis_of_rows(len(shape))
        lengths = [part_shape[axis] for part_shape in part_shapes if part_shape]
        if len(parts) > 1:
            shape = (*shape[:axis], sum(lengths), *shape[axis + 1 :])
        if is_transposed:
            shape = (*shape[:-2], *reversed(shape[-2:]))

        tensor = np.concatenate(list(self._blocks(file, key, shape))).reshape(shape)
        if is_transposed:
            tensor = tensor.mT
        pieces = np.split(tensor, np.cumsum(lengths)[:-1], axis)
        for part, first_row, piece in zip(parts, first_rows, pieces, strict=True):
            yield Rows(part.ours, first_row, piece.reshape(-1, piece.shape[-1]))

    def _file_by_tensor(self) -> dict[str, str]:
        """Returns the name of the file that holds each stored tensor."""
        # A single file that is at hand comes first, since offline the hub cannot say that a model has no index.
        if not hub.is_at_hand(self.name, WEIGHTS):
            index = hub.fetch(self.name, INDEX)
            if index:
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
        """Yields a stored tensor in float32 blocks of rows, and refuses one that does not have this shape.

        The file is opened anew for each block, so that the pages of the last one are unmapped.
        """
        length = shape[0] if len(shape) > 1 else 1
        step = max(1, _BLOCK_VALUES // math.prod(shape[1:]))
        for start in range(0, length, step):
            with self._opened(file) as opened:
                if key not in opened.keys():  # noqa: SIM118 - it is no dict
                    raise InputError(f"{self.name}: {file} lacks the tensor {key}, which {INDEX} puts there.")
                tensor = opened.get_slice(key)
                if tuple(tensor.get_shape()) != shape or tensor.get_dtype() not in _FLOAT_TYPES:
                    found = f"{tensor.get_dtype()} {tensor.get_shape()}"
                    raise InputError(f"{self.name}: {key} is {found}, but its config implies floats of {list(shape)}.")
                block = tensor[start : min(length, start + step)] if length > 1 else opened.get_tensor(key)
            width = shape[-1] if shape else 1
            yield block.reshape(-1, width).astype(np.float32)


def _first_row(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    """Returns the row at which `weight[index]` begins, when all but the weight's last axis are flattened."""
    return sum(place * math.prod(shape[axis + 1 : -1]) for axis, place in enumerate(index))


def stops_in(generation_config: Mapping[str, Any]) -> list[int]:
    """Returns the tokens that end generation. A config gives none, one, or a list."""
    tokens = generation_config.get("eos_token_id")
    if tokens is None:
        return []
    return tokens if isinstance(tokens, list) else [tokens]


def _stored_name(theirs: str, stored: Container[str]) -> str | None:
    """Returns the name under which the checkpoint stores this tensor, or None if it does not.

    A model that was saved without its head has no prefix, and a multimodal one has a longer one.
    """
    bare = theirs.removeprefix("model.").removeprefix("transformer.")
    names = theirs, bare, f"language_model.{theirs}", f"model.language_model.{bare}"
    return next((name for name in names if name in stored), None)


def is_tokenizer_file(name: str) -> bool:
    """Says whether transformers gives that name to a file of a tokenizer. No such name leads out of its folder."""
    return any(name.count("/") == known.count("/") and fnmatch.fnmatchcase(name, known) for known in _TOKENIZER_FILES)
