"""The `data` group."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from diloco_cli.spec.keys import Count, Fact, Natural, NonNegative, Not, Number, Positive, Section, Text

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


_Paths = Annotated[tuple[Text, ...], BeforeValidator(_as_list), Field(min_length=1), Fact.NOT_TAPED]


class _Data(Section):
    held_out: Annotated[Number, Field(gt=0, le=0.5), Fact.FIXED, Fact.SHARED]
    block_size: Annotated[Count, Fact.FIXED, Fact.SHARED]
    # Not settings: the launcher records them, so that islands find the tokens and notice if they differ.
    prepared: Annotated[tuple[str, ...], Fact.NOT_REPORTED] = ()
    fingerprint: Annotated[str | None, Fact.FIXED, Fact.SHARED, Fact.NOT_REPORTED] = None
    start_token: Annotated[Natural, Not(Fact.NOT_COMPILED), Fact.NOT_REPORTED] = BYTE_VOCABULARY - 1


class _Mixed(_Data):
    paths: _Paths
    weights: Annotated[Annotated[tuple[Positive, ...], BeforeValidator(_as_list)] | None, Fact.FIXED]


class Untokenized(_Data):
    tokenizer: Annotated[Text, Fact.FIXED, Fact.PATH_OR_HUB_NAME]
    document_token: Annotated[Text | None, Fact.FIXED]
    cache: Annotated[Text, Fact.PATH, Fact.NOT_TAPED, Fact.NOT_REPORTED]
    auto_prepare_mb: NonNegative


class StdlibData(Untokenized):
    name: Annotated[Literal["stdlib"], Fact.FIXED]


class TextData(Untokenized, _Mixed):
    name: Annotated[Literal["text"], Fact.FIXED]
    paths: Annotated[_Paths, Fact.PATH_PATTERN]
    format: Literal["auto", "text", "jsonl", "parquet"]
    field: Text
    encoding: Annotated[str, AfterValidator(_text_encoding)]
    max_expansion: Positive


class HubData(Untokenized, _Mixed):
    name: Annotated[Literal["hf"], Fact.FIXED]
    paths: Annotated[_Paths, Fact.PATH_OR_HUB_NAME]
    subset: Text | None
    split: Text
    revision: Text | None
    field: Text


class TokenData(_Mixed):
    name: Annotated[Literal["tokens"], Fact.FIXED]
    paths: Annotated[_Paths, Fact.PATH]
    tokenizer: Annotated[Text | None, Fact.FIXED, Fact.PATH_OR_HUB_NAME]


class SyntheticData(_Data):
    name: Annotated[Literal["synthetic"], Fact.FIXED]
    tokenizer: Literal["bytes"]


Data = StdlibData | TextData | HubData | TokenData | SyntheticData


def weights_of(data: Data) -> tuple[float, ...] | None:
    return data.weights if isinstance(data, _Mixed) else None
