"""The `data` group."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from diloco_cli.spec.keys import Added, Count, Fact, Natural, NonNegative, Not, Number, Positive, Section, Text

BYTES = "bytes"  # the built-in tokenizer
BYTE_VOCABULARY = 257  # every byte, and the token that starts a document


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("is not a text encoding. Use one such as utf-8, latin-1 or cp1252") from None
    return codecs.lookup(name).name


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


_Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
_Paths = Annotated[_Texts, Field(min_length=1), Fact.NOT_TAPED]
_Cache = Annotated[Text, Fact.PATH, Fact.NOT_TAPED, Fact.NOT_REPORTED]
_EvalPaths = Annotated[_Paths | None, Fact.PATH_PATTERN, Fact.NOT_TAPED, Added(2, None)]
EvalSets = tuple[tuple[str, Count], ...]  # in the order of the held-out sample: each set's name and its sequences


class _Data(Section):
    held_out: Annotated[Number, Field(gt=0, le=0.5), Fact.FIXED, Fact.SHARED]
    block_size: Annotated[Count, Fact.FIXED, Fact.SHARED]
    # Not settings: the launcher records them, so that islands find the tokens and notice if they differ.
    prepared: Annotated[tuple[str, ...], Fact.NOT_REPORTED] = ()
    eval_prepared: Annotated[tuple[str, ...], Fact.NOT_REPORTED, Added(2, ())] = ()
    eval_sets: Annotated[EvalSets, Fact.NOT_REPORTED, Added(2, ())] = ()
    fingerprint: Annotated[str | None, Fact.FIXED, Fact.SHARED, Fact.NOT_REPORTED] = None
    start_token: Annotated[Natural, Not(Fact.NOT_COMPILED), Fact.NOT_REPORTED] = BYTE_VOCABULARY - 1


class _Documents(_Data):
    held_out_by: Annotated[Literal["documents", "sequences"], Fact.FIXED, Fact.SHARED, Added(2, "sequences")]


class _Mixed(_Documents):
    paths: _Paths
    weights: Annotated[Annotated[tuple[Positive, ...], BeforeValidator(_as_list)] | None, Fact.FIXED]


class Untokenized(_Documents):
    tokenizer: Annotated[Text, Fact.FIXED, Fact.PATH_OR_HUB_NAME]
    document_token: Annotated[Text | None, Fact.FIXED]
    end_token: Annotated[Text | None, Fact.FIXED, Added(2, None)]
    parse_special_tokens: Annotated[bool, Fact.FIXED, Added(2, False)]
    reader_version: Annotated[Literal[1, 2], Added(2, 1)]
    cache: _Cache
    auto_prepare_mb: NonNegative


class StdlibData(Untokenized):
    name: Annotated[Literal["stdlib"], Fact.FIXED]


class TextData(Untokenized, _Mixed):
    name: Annotated[Literal["text"], Fact.FIXED]
    paths: Annotated[_Paths, Fact.PATH_PATTERN]
    eval_paths: _EvalPaths
    exclude: Annotated[_Texts, Added(2, ())]
    format: Literal["auto", "text", "jsonl", "json", "csv", "parquet", "arrow"]
    field: Text
    separator: Annotated[Text | None, Added(2, None)]
    csv_quotes: Annotated[bool, Added(2, True)]
    skip_bad_records: Annotated[bool, Added(2, False)]
    encoding: Annotated[str, AfterValidator(_text_encoding)]
    max_expansion: Positive


class HubData(Untokenized, _Mixed):
    name: Annotated[Literal["hf"], Fact.FIXED]
    paths: Annotated[_Paths, Fact.PATH_OR_HUB_NAME]
    subset: Text | None
    split: Text
    revision: Text | None
    field: Text
    skip_bad_records: Annotated[bool, Added(2, False)]


class TokenData(_Mixed):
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


Data = StdlibData | TextData | HubData | TokenData | SyntheticData
CachedData = Untokenized | TokenData


def weights_of(data: Data) -> tuple[float, ...] | None:
    return data.weights if isinstance(data, _Mixed) else None


def eval_paths_of(data: Data | CachedData) -> tuple[str, ...]:
    return data.eval_paths or () if isinstance(data, TextData | TokenData) else ()


def holds_out_documents(data: Data) -> bool:
    return isinstance(data, _Documents) and data.held_out_by == "documents"
