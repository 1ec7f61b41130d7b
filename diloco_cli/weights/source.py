"""A trained model, wherever it is kept."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from diloco_cli.algorithm.fragments import Values
from diloco_cli.data import hub
from diloco_cli.data.chat.template import template_of
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, warn
from diloco_cli.spec.adapter import Adapter, Lora
from diloco_cli.spec.architecture import KEYS_OF_NO_WEIGHT
from diloco_cli.spec.checks.validation import validate_section
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Model
from diloco_cli.spec.weights import weights_of
from diloco_cli.store.checkpointing.checkpoints import is_checkpoint_name
from diloco_cli.store.checkpointing.saved_model import Rows, SavedModel
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Location, absolute, is_url
from diloco_cli.store.paths import location_of
from diloco_cli.store.personal import trust
from diloco_cli.weights.from_hugging_face import GENERATION, HuggingFaceModel, is_tokenizer_file, stops_in
from diloco_cli.weights.initial import InitialModel
from diloco_cli.weights.lora import merged_rows

Shapes = dict[str, tuple[int, ...]]

_ALIGNMENT_BYTES = 64


class ModelSource(Protocol):
    """A trained model that can be read: a run's, or one in Hugging Face's format."""

    name: str
    model: Model
    context: int  # the sequence length that it is meant for
    tokenizer_name: str  # as data.tokenizer takes it, whether or not there is one
    tuned_over: tuple[str, ...]  # the quantized formats whose levels its weights are still close to

    @property
    def commits(self) -> tuple[tuple[str, str], ...]:
        """Each name on the Hugging Face hub that it is read from, with its commit."""

    @property
    def has_tokenizer(self) -> bool: ...

    def tokenizer(self) -> Tokenizer | None: ...

    def stop_tokens(self) -> list[int]:
        """Returns the tokens that end a document."""

    def generation_config(self) -> dict[str, Any]: ...

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the tokenizer's files by name, as transformers loads them, with any chat template."""

    def rows(self, shapes: Shapes) -> Iterator[Rows]:
        """Yields every parameter, a little at a time and in any order."""


def open_source(name: str, target: str | None = None, checkpoint: str | None = None) -> ModelSource:
    """Opens a run's directory or one of its checkpoints, the folder of a Hugging Face model, or a name on the hub."""
    run = RunDirectory(name)
    names_a_checkpoint = is_checkpoint_name(run.path.name) and run.path.parent.name == "checkpoints"
    if names_a_checkpoint and not checkpoint:
        return RunModel(RunDirectory(run.path.parent.parent), run.path.name, target)
    if is_url(name) or run.exists or run.is_sweep:
        return RunModel(run, checkpoint, target)
    if checkpoint:
        raise InputError(f"{name} is not a run's directory, so it has no checkpoint {checkpoint}.")
    return HuggingFaceModel(name, target)


def mismatches(source: ModelSource, model: Model) -> Iterator[str]:
    """Yields a problem for each setting in which `model` could not take the source's weights.

    A source's vocabulary may be larger, as the padded ones of the multimodal checkpoints are.
    """
    advice = "Leave `model` unset to take its own."
    if source.model.target != model.target:
        yield f"model={model.name} is a {model.target}, but {source.name} is a {source.model.target}. {advice}"
        return

    ours = model.architecture()
    theirs = source.model.architecture()
    for key in model.settings:
        if key in KEYS_OF_NO_WEIGHT:
            continue
        our_value = getattr(ours, key)
        their_value = getattr(theirs, key)
        fits = our_value <= their_value if key == "vocab_size" else our_value == their_value
        if not fits:
            shown = source.model.settings.get(key, their_value)
            yield f"model.{key}={model.settings[key]}, but {source.name} has {shown}. {advice}"


def check_keeps_its_tuning(source: ModelSource, adapter: Adapter) -> None:
    """Refuses to quantize a model again as it was quantized for its tuning.

    Its weights are that format's levels plus the tuning's small change, so that rounding would give the levels back.
    """
    if isinstance(adapter, Lora) and adapter.base_dtype in source.tuned_over:
        finer = "bfloat16" if "int8" in source.tuned_over else "int8"
        raise InputError(
            f"init.source={source.name} was tuned over a base in {adapter.base_dtype}, and quantizing it so again "
            f"would round that tuning away. Use adapter.base_dtype={finer}."
        )


def wrong_tokenizer(source: ModelSource, tokenizer: Tokenizer) -> InputError:
    """Returns the error for a run whose tokenizer is not the one that its source was trained with."""
    return InputError(
        f"data.tokenizer={tokenizer.name} is not the tokenizer that init.source={source.name} was trained with, so "
        "the model would misread every token. Leave data.tokenizer unset, and make any prepared tokens again. "
        "To change a model's tokenizer on purpose, replace the tokenizer.json in an export of it."
    )


def stage_source(spec: RunSpec, folder: Location) -> str | None:
    """Copies `init.source` into the folder, and returns its checksum if the run keeps it."""
    with hub.at_commits(spec.init.commits):
        source = open_source(str(spec.init.source), spec.model.target)
        return InitialModel(folder, spec).stage(source.rows(shapes_of(source.model)))


@contextlib.contextmanager
def initial_model_of(run: RunDirectory, spec: RunSpec) -> Iterator[InitialModel]:
    """Gives the base that the run keeps, or else a temporary copy of `init.source`."""
    with tempfile.TemporaryDirectory() as scratch:
        initial = InitialModel(run.initial_model, spec) if spec.keeps_initial_model else None
        if initial is None or not initial.is_staged:
            initial = InitialModel(location_of(scratch) / "init", spec)
            stage_source(spec, initial.folder)
        initial.checked()
        yield initial


def files_to_inherit(source: ModelSource) -> dict[str, bytes]:
    """Returns the files that a run keeps of the model that it starts from, for its own export."""
    return source.tokenizer_files() | {GENERATION: json.dumps(source.generation_config(), indent=2).encode()}


def shapes_of(model: Model) -> Shapes:
    return {weight.name: weight.shape for weight in weights_of(model.architecture())}


def load(source: ModelSource) -> dict[str, Values]:
    """Returns the source's whole model in memory, in float32, by the names of its weights."""
    shapes = shapes_of(source.model)
    parameters = {name: _aligned(shape) for name, shape in shapes.items()}
    for rows in source.rows(shapes):
        rows.copy_into(parameters[rows.tensor])
    return parameters


def _aligned(shape: tuple[int, ...]) -> Values:
    """Returns an empty float32 array at an aligned address. On a CPU, JAX takes such an array over without a copy."""
    size = int(np.prod(shape))
    value_bytes = np.dtype(np.float32).itemsize
    buffer = np.empty(size + _ALIGNMENT_BYTES // value_bytes, np.float32)
    bytes_to_boundary = -buffer.ctypes.data % _ALIGNMENT_BYTES
    start = bytes_to_boundary // value_bytes
    return buffer[start : start + size].reshape(shape)


class RunModel:
    """A `ModelSource` that is a checkpoint of a run: the named one, or else the newest."""

    commits = ()
    has_tokenizer = True

    def __init__(self, run: RunDirectory, checkpoint: str | None = None, target: str | None = None) -> None:
        """`target` is a model's class that the user has named, and so trusts. No other code of the run is used."""
        self.run = run
        self.checkpoint = checkpoint
        self.spec = run.read_settings()
        if self.spec.model.target != target:
            trust.require(trust.model_code(self.spec.model.target), run.path)
        validate_section("model", Model, self.spec.model.model_dump())  # this imports the class
        self.name = str(run.path)
        self.model = self.spec.model
        self.tokenizer_name = absolute(str(run.path / "tokenizer"))
        self.context = max(self.spec.train.seq_len, self.spec.init.context)
        own_formats = (weight.quantized_as for weight in self.spec.weights() if weight.quantized_as)
        self.tuned_over = tuple(dict.fromkeys([*self.spec.init.tuned_over, *own_formats]))

    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.of_run(self.run)
        tokenizer.opens_prompts = self.spec.init.opens_prompts
        return tokenizer

    def stop_tokens(self) -> list[int]:
        """Returns the source's stop tokens, the one that ends a turn of a conversation, and the document start."""
        turn_endings = template_of(self.tokenizer()).stop_tokens if self.spec.data.is_packed else []
        return list(dict.fromkeys([*self.spec.init.stop_tokens, *turn_endings, self.spec.data.start_token]))

    def generation_config(self) -> dict[str, Any]:
        """Returns the config of the run's own source, made to stop also at the tokens that this run has added."""
        stored = self.run.read_files("source").get(GENERATION)
        config = json.loads(stored) if stored else {"bos_token_id": self.spec.data.start_token, "pad_token_id": None}
        if stops_in(config) == self.stop_tokens():
            return config
        return config | {"eos_token_id": self.stop_tokens()}

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the tokenizer's files that the run inherited from its source, or else those of its own."""
        stored = self.run.read_files("source")
        inherited = {name: content for name, content in stored.items() if is_tokenizer_file(name)}
        for name in sorted(stored.keys() - inherited.keys() - {GENERATION}):
            warn(f"{self.run.path}/source holds {name!r}, which is not one of a tokenizer's files. It is left out.")
        return inherited or self.tokenizer().as_files()

    def rows(self, shapes: object) -> Iterator[Rows]:
        """Yields the checkpoint's parameters. An adapter is merged into its base."""
        saved = SavedModel(self.run, self.checkpoint)
        lora = self.spec.adapter
        if isinstance(lora, Lora):
            factors = saved.parameters()
            with initial_model_of(self.run, self.spec) as base:
                yield from merged_rows(base, lora, self.model.architecture(), factors)
        else:
            yield from saved.rows()
