"""Reads a checkpoint as transformers saves it: whole or in shards, text-only or multimodal, and with any adapter.

"Ours" are the names of the weights in diloco's models, and "theirs" the names of the tensors in transformers.
"""

import fnmatch
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from diloco_cli.data import hub, tokenizer_files
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, warn
from diloco_cli.spec.architecture import Importable, Portable, locate
from diloco_cli.spec.data import BYTES
from diloco_cli.spec.sections import Model
from diloco_cli.store.checkpointing.saved_model import Rows
from diloco_cli.weights.from_peft import PeftAdapter
from diloco_cli.weights.parts import Part, axis_of_rows, loaded_parts, stored_parts
from diloco_cli.weights.tensor_files import TensorFiles
from diloco_cli.wording import first_few

CONFIG = "config.json"
STEM = "model"
TUNED_OVER = "diloco_tuned_over"  # a key of an export's config
GENERATION = "generation_config.json"
SPECIAL_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id"

# The architectures that come with diloco. A model gets the first that can describe it.
_SHIPPED = "diloco_cli.models.gemma3.Gemma3Config", "diloco_cli.models.decoder.DecoderConfig"
_HEAD = "lm_head.weight"
_TIED = "tie_word_embeddings"
_BAD_CONFIG_ERRORS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError
_DEFAULT_CONTEXT = 131_072  # for a config that names none
_UNUSED_NAMES_SHOWN = 8


class HuggingFaceModel:
    """A `ModelSource` that is a folder of a Hugging Face model or of a PEFT adapter, or a name on the hub."""

    def __init__(self, name: str, target: str | None = None) -> None:
        """Reads the model's config. `target` is the user's own architecture, if the model is to be read as one."""
        self.name = name
        self._target = target
        self.adapter = PeftAdapter.at(name)
        self._files = TensorFiles(name, STEM)
        if self.adapter and not self._files.are_in_a_folder:
            self._files = TensorFiles(self.adapter.base, STEM)
        self._base = self._files.model
        self._config_path = self._find_config()
        document = hub.read_json(self._config_path)

        self._config = (document.get("text_config") or {}) | document
        self.model = self._described_by(document)
        self._is_stored_tied = self._is_tied
        corrections = self._corrections()
        if corrections:
            text_config = {"text_config": document["text_config"] | corrections} if document.get("text_config") else {}
            self.model = self._described_by(document | corrections | text_config)
        self.context = (
            self._config.get("max_position_embeddings") or self._config.get("n_positions") or _DEFAULT_CONTEXT
        )
        self.tuned_over = tuple(document.get(TUNED_OVER) or ())
        self._tokenizers_home = name if self.adapter and tokenizer_files.has_tokenizer(name) else self._base
        # "./" keeps a folder that is called "bytes" from being taken for the built-in tokenizer.
        self.tokenizer_name = f"./{BYTES}" if self._tokenizers_home == BYTES else self._tokenizers_home

    @property
    def commits(self) -> tuple[tuple[str, str], ...]:
        found = {name: hub.commit_of(name) for name in (self.name, self._base)}
        return tuple((name, commit) for name, commit in found.items() if commit)

    @property
    def has_tokenizer(self) -> bool:
        return tokenizer_files.has_tokenizer(self._tokenizers_home)

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.tokenizer_name) if self.has_tokenizer else None

    def stop_tokens(self) -> list[int]:
        return stops_in(self.generation_config())

    def generation_config(self) -> dict[str, Any]:
        """Returns the model's generation config. Special tokens that it lacks are taken from config.json."""
        generation = dict(self._stored_generation_config)
        for key in SPECIAL_TOKENS:
            if key not in generation and self._config.get(key) is not None:
                generation[key] = self._config[key]
        return generation

    def tokenizer_files(self) -> dict[str, bytes]:
        return hub.read_matching(self._tokenizers_home, tokenizer_files.ALL_FILES)

    def rows(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Rows]:
        """Yields every weight that `shapes` names, a block of rows at a time, in float32. An adapter is merged in."""
        tensors = stored_parts(self._architecture)
        unnamed = shapes.keys() - {part.ours for parts in tensors.values() for part in parts}
        if unnamed:
            raise InputError(f"{self.model.target}.hugging_face_tensors() leaves out {min(unnamed)}.")

        for theirs, parts in tensors.items():
            yield from self._rows_of(theirs, parts, shapes)
        if self._is_tied and not all(self._head_equals_embedding()):
            raise InputError(
                f"{self._base} has an output head of its own, but {_TIED}=true. "
                f"Set that to false in the {CONFIG} of a folder with its files."
            )
        if self.adapter:
            self.adapter.check_all_merged(tied_head=_HEAD if self._is_tied else None)
        unused = self._files.unused()
        if unused:
            warn(
                f"{self._base} has {len(unused):,} tensors that its {CONFIG} has no place for. As in transformers, "
                f"they are left out: {first_few(unused, _UNUSED_NAMES_SHOWN)}."
            )

    @property
    def _architecture(self) -> Portable:
        architecture = self.model.architecture()
        assert isinstance(architecture, Portable)
        return architecture

    @property
    def _is_tied(self) -> bool:
        return bool(self._architecture.hugging_face_config().get(_TIED))

    @functools.cached_property
    def _embedding(self) -> str:
        """Their name for the embedding, which is the first tensor."""
        return next(iter(self._architecture.hugging_face_tensors()))[0]

    @functools.cached_property
    def _stored_generation_config(self) -> dict[str, Any]:
        path = (self.adapter and hub.fetch(self.name, GENERATION)) or hub.fetch(self._base, GENERATION)
        return hub.read_json(path) if path else {}

    def _find_config(self) -> Path:
        if self._base == self.name:
            path = hub.fetch(self.name, CONFIG)
            if path is None:
                raise InputError(
                    f"{self.name} is neither a run nor a Hugging Face model: it has no spec.yaml and no {CONFIG}."
                )
            return path
        try:
            path = hub.fetch(self._base, CONFIG)
        except InputError as error:
            raise InputError(f"The adapter {self.name} needs its base. {error}") from None
        if path is None or PeftAdapter.at(self._base):
            raise InputError(
                f"The base of the adapter {self.name} is {self._base}, which is no plain model. Export it."
            )
        return path

    def _corrections(self) -> dict[str, Any]:
        """Returns the keys of the config that the tensors overrule, as they do in transformers and PEFT."""
        corrections: dict[str, Any] = {}
        if self._is_tied:
            # Only the first rows are compared, and nothing is downloaded. What that misses is refused as it is read.
            has_own_head = self._files.are_in_a_folder and not next(self._head_equals_embedding(), True)
            if has_own_head or (self.adapter and self.adapter.unties(self._embedding, _HEAD)):
                corrections[_TIED] = False
        vocab_size = self.adapter and self.adapter.vocab_size(self._embedding)
        if vocab_size:
            corrections["vocab_size"] = vocab_size
        return corrections

    def _head_equals_embedding(self) -> Iterator[bool]:
        """Yields whether each block of the head equals that of the embedding, if both are stored."""
        head = self._files.find(_HEAD)
        embedding = self._files.find(self._embedding)
        if head and embedding:
            shape = self._files.shape(embedding)
            yield from map(np.array_equal, self._files.blocks(head, shape), self._files.blocks(embedding, shape))

    def _described_by(self, document: Mapping[str, Any]) -> Model:
        """Returns the `model` section for a config.json, or refuses that with the cause."""
        path = self._config_path
        try:
            return self._read_as(self._choose_target(self._target, document), document)
        except ValidationError as error:
            first = error.errors()[0]
            cause = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ").rstrip(".")])
            raise InputError(f"{path} cannot be used: {cause}.") from None
        except KeyError as error:
            raise InputError(f"{path} cannot be used: it lacks {error}.") from None
        except _BAD_CONFIG_ERRORS as error:
            raise InputError(f"{path} cannot be used: {error}.") from None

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

    def _rows_of(self, theirs: str, parts: list[Part], shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Rows]:
        """Yields one stored tensor as rows of our weights.

        Only a tensor that has to be split, transposed or adapted is read whole.
        """
        part_shapes = [shapes[part.ours][len(part.place) :] for part in parts]
        first_rows = [_first_row(part.place, shapes[part.ours]) for part in parts]
        is_transposed = parts[0].is_transposed
        if len(parts) == 1 and not is_transposed and not self.adapter:
            row = first_rows[0]
            for block in self._files.blocks(self._key(theirs), part_shapes[0]):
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

        tensor = self._whole(theirs, parts, shape)
        if is_transposed:
            tensor = tensor.mT
        pieces = np.split(tensor, np.cumsum(lengths)[:-1], axis)
        for part, first_row, piece in zip(parts, first_rows, pieces, strict=True):
            yield Rows(part.ours, first_row, piece.reshape(-1, piece.shape[-1]))

    def _whole(self, theirs: str, parts: list[Part], shape: tuple[int, ...]) -> np.ndarray:
        """Returns one stored tensor, with any adapter merged in."""
        key = self._key(theirs)
        if not self.adapter:
            return self._files.whole(key, shape)
        tensor = self.adapter.replacement(theirs, shape)
        if tensor is None:
            tensor = self._files.whole(key, shape)
        for part, piece in zip(parts, np.array_split(tensor, len(parts), axis_of_rows(tensor.ndim)), strict=True):
            fused = self._fused_experts.get((part.ours, part.place[:1]))
            if fused and piece.ndim > 1:
                self.adapter.merge_experts(*fused, expert=part.place[1:], piece=piece)
        return self.adapter.merged(theirs, tensor)

    @functools.cached_property
    def _fused_experts(self) -> dict[tuple[str, tuple[int, ...]], tuple[str, tuple[int, int]]]:
        """For each layer of our weights that transformers loads into a bare parameter: that, and its place in it."""
        return {
            (part.ours, part.place): (parameter, (number, len(parts)))
            for parameter, parts in loaded_parts(self._architecture).items()
            for number, part in enumerate(parts)
            if not parameter.endswith((".weight", ".bias"))
        }

    def _key(self, theirs: str) -> str:
        """Returns the name under which a tensor is stored. Of two that are tied, either may stand for both."""
        tied = self._embedding, _HEAD
        names = [theirs, *tied] if self._is_stored_tied and theirs in tied else [theirs]
        key = next(filter(None, map(self._files.find, names)), None)
        if key is None:
            raise InputError(f"{self._base} has no tensor {theirs}.")
        return key


def _first_row(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    """Returns the row at which `weight[index]` begins, when all but the weight's last axis are flattened."""
    return sum(place * math.prod(shape[axis + 1 : -1]) for axis, place in enumerate(index))


def stops_in(generation_config: Mapping[str, Any]) -> list[int]:
    """Returns the tokens that end generation. A config gives none, one, or a list."""
    tokens = generation_config.get("eos_token_id")
    if tokens is None:
        return []
    return tokens if isinstance(tokens, list) else [tokens]


def is_tokenizer_file(name: str) -> bool:
    """Says whether transformers gives that name to a file of a tokenizer. No such name leads out of its folder."""
    patterns = (pattern for pattern in tokenizer_files.ALL_FILES if pattern.count("/") == name.count("/"))
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
