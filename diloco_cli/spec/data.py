"""The `data` group."""

import codecs
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from diloco_cli.spec.keys import (
    Added,
    Count,
    Fact,
    NonNegative,
    Number,
    Positive,
    Section,
    Text,
    as_list,
    either,
)
from diloco_cli.spec.recorded import DataRecord

BYTES = "bytes"  # the built-in tokenizer


def _text_encoding(name: str) -> str:
    """Checks the name of a text encoding, and returns its standard spelling."""
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("is not a text encoding. Use one such as utf-8, latin-1 or cp1252") from None
    return codecs.lookup(name).name


_Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
_Paths = Annotated[_Texts, Field(min_length=1), Fact.NOT_TAPED]
_Cache = Annotated[Text, Fact.PATH, Fact.NOT_TAPED, Fact.NOT_REPORTED, Fact.SAME_POINT]
_EvalPaths = Annotated[_Paths | None, Fact.PATH_PATTERN, Fact.NOT_TAPED, Added(2, None)]


class _Data(DataRecord):
    held_out: Annotated[Number, Field(gt=0, le=0.5), Fact.FIXED, Fact.SHARED]
    block_size: Annotated[Count, Fact.FIXED, Fact.SHARED]


class _Documents(_Data):
    """Data that is made of documents, which can be held out whole."""

    held_out_by: Annotated[Literal["documents", "sequences"], Fact.FIXED, Fact.SHARED, Added(2, "sequences")]


def _not_all_zero(weights: tuple[float, ...]) -> tuple[float, ...]:
    if not any(weights):
        raise ValueError("must have a weight above 0")
    return weights


_Weights = Annotated[tuple[NonNegative, ...], BeforeValidator(as_list), AfterValidator(_not_all_zero)]


class Stage(Section):
    """The weights that hold from a share of the budget on."""

    at_share: Annotated[Number, Field(gt=0, lt=1)]
    weights: _Weights


class _Mixed(_Data):
    """Data from several paths, which may be mixed by weight."""

    paths: _Paths
    weights: Annotated[_Weights | None, Fact.FIXED]
    stages: Annotated[tuple[Stage, ...], Fact.FIXED, Fact.SHARED, Added(3, ())]


class Untokenized(_Documents):
    """Text that has to be tokenized into the cache before a run."""

    tokenizer: Annotated[Text, Fact.FIXED, Fact.PATH_OR_HUB_NAME]
    document_token: Annotated[Text | None, Fact.FIXED]
    end_token: Annotated[Text | None, Fact.FIXED, Added(2, None)]
    parse_special_tokens: Annotated[bool, Fact.FIXED, Added(2, False)]
    reader_version: Annotated[Literal[1, 2], Added(2, 1)]
    cache: _Cache
    auto_prepare_mb: NonNegative


class StdlibData(Untokenized):
    name: Annotated[Literal["stdlib"], Fact.FIXED]


class _Files(_Mixed):
    paths: Annotated[_Paths, Fact.PATH_PATTERN]
    eval_paths: _EvalPaths
    exclude: Annotated[_Texts, Added(2, ())]
    csv_quotes: Annotated[bool | Literal["auto"], either("must be auto, true or false"), Added(2, True)]
    skip_bad_records: Annotated[bool, Added(2, False)]
    encoding: Annotated[str, AfterValidator(_text_encoding)]
    max_expansion: Positive


class TextData(Untokenized, _Files):
    name: Annotated[Literal["text"], Fact.FIXED]
    format: Literal["auto", "text", "jsonl", "json", "csv", "parquet", "arrow"]
    field: Text
    separator: Annotated[Text | None, Added(2, None)]


class ConversationData(_Files):
    """Records that go through a chat template, and are packed into sequences."""

    format: Literal["auto", "jsonl", "json", "csv", "parquet", "arrow"]
    fields: _Texts | None
    template: Annotated[Text | None, Fact.FIXED, Fact.NOT_TAPED, Fact.PATH_OR_HUB_NAME]
    too_long: Annotated[Literal["auto", "cut", "drop"], Fact.FIXED]
    tokenizer: Annotated[Text, Fact.FIXED, Fact.PATH_OR_HUB_NAME]
    cache: _Cache
    auto_prepare_mb: NonNegative
    reader_version: ClassVar[int] = 2


class ChatData(ConversationData):
    name: Annotated[Literal["chat"], Fact.FIXED]
    fields: Annotated[_Texts, Field(min_length=1, max_length=2)] | None


class PreferenceData(ConversationData):
    name: Annotated[Literal["preferences"], Fact.FIXED]
    fields: Annotated[_Texts, Field(min_length=2, max_length=3)] | None
    strings: Annotated[Literal["text", "turns"], Fact.FIXED]


class HubData(Untokenized, _Mixed):
    name: Annotated[Literal["hf"], Fact.FIXED]
    paths: Annotated[_Paths, Fact.PATH_OR_HUB_NAME]
    subset: Text | None
    split: Text
    revision: Text | None
    field: Text
    skip_bad_records: Annotated[bool, Added(2, False)]


class TokenData(_Documents, _Mixed):
    name: Annotated[Literal["tokens"], Fact.FIXED]
    paths: Annotated[_Paths, Fact.PATH_PATTERN]
    eval_paths: _EvalPaths
    tokenizer: Annotated[Text | None, Fact.FIXED, Fact.PATH_OR_HUB_NAME]
    document_token: Annotated[Text | None, Fact.FIXED, Added(2, None)]
    dtype: Annotated[Literal["auto", "uint16", "uint32", "int32", "int64"], Added(2, "auto")]
    cache: Annotated[_Cache, Added(2, "~/.cache/diloco/data")]
    auto_prepare_mb: Annotated[NonNegative, Added(2, 500)]


class SyntheticData(_Data):
    name: Annotated[Literal["synthetic"], Fact.FIXED]
    tokenizer: Literal["bytes"]


Data = StdlibData | TextData | ChatData | PreferenceData | HubData | TokenData | SyntheticData
CachedData = Untokenized | ConversationData | TokenData
FileData = TextData | ConversationData  # read by the formats' readers
PathData = FileData | TokenData


def weights_of(data: Data) -> tuple[float, ...] | None:
    """Returns the weights by which the data's paths are mixed, or None if it has none."""
    return data.weights if isinstance(data, _Mixed) else None


def stages_of(data: Data) -> tuple[Stage, ...]:
    return data.stages if isinstance(data, _Mixed) else ()


def eval_paths_of(data: Data | CachedData) -> tuple[str, ...]:
    """Returns `data.eval_paths`, or () if that is unset or this kind of data has no such key."""
    if isinstance(data, PathData):
        return data.eval_paths or ()
    return ()


def token_places(data: Data) -> tuple[str, ...]:
    """Returns the paths at which a run reads tokens: its prepared folders, and any files that those may only list."""
    return data.prepared + data.paths if isinstance(data, TokenData) else data.prepared


def holds_out_documents(data: Data) -> bool:
    """Returns whether whole documents are held out for evaluation, rather than sequences."""
    return isinstance(data, _Documents) and data.held_out_by == "documents" and not data.is_packed
