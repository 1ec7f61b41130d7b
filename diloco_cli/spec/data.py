"""The `data` group."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from diloco_cli.spec.keys import Count, Natural, NonNegative, Number, Positive, Section, Text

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


class _Data(Section):
    held_out: Annotated[Number, Field(gt=0, le=0.5)]
    block_size: Count
    # Not settings: the launcher records them, so that islands find the tokens and notice if they differ.
    prepared: tuple[str, ...] = ()
    fingerprint: str | None = None
    start_token: Natural = BYTE_VOCABULARY - 1


class _Mixed(_Data):
    paths: Annotated[tuple[Text, ...], BeforeValidator(_as_list), Field(min_length=1)]
    weights: Annotated[tuple[Positive, ...], BeforeValidator(_as_list)] | None


class Untokenized(_Data):
    tokenizer: Text
    document_token: Text | None
    cache: Text
    auto_prepare_mb: NonNegative


class StdlibData(Untokenized):
    name: Literal["stdlib"]


class TextData(Untokenized, _Mixed):
    name: Literal["text"]
    format: Literal["auto", "text", "jsonl", "parquet"]
    field: Text
    encoding: Annotated[str, AfterValidator(_text_encoding)]
    max_expansion: Positive


class HubData(Untokenized, _Mixed):
    name: Literal["hf"]
    subset: Text | None
    split: Text
    revision: Text | None
    field: Text


class TokenData(_Mixed):
    name: Literal["tokens"]
    tokenizer: Text | None


class SyntheticData(_Data):
    name: Literal["synthetic"]
    tokenizer: Literal["bytes"]


Data = StdlibData | TextData | HubData | TokenData | SyntheticData


def weights_of(data: Data) -> tuple[float, ...] | None:
    return data.weights if isinstance(data, _Mixed) else None
