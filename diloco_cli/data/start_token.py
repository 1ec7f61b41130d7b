"""Decides which token starts a document, and reads the tokens that a tokenizer's settings name."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers

from diloco_cli.errors import InputError

WORD = "a"  # an ordinary word, to find out how a tokenizer treats the text around one
_USUAL_STARTS = ("<bos>", "<|begin_of_text|>", "<s>", "<|endoftext|>", "[CLS]", "<eos>", "</s>")
_USUAL_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")


def make_start(inner: tokenizers.Tokenizer, name: str, chosen: str | None, settings: dict[str, Any]) -> dict[str, Any]:
    """Makes the `chosen` start, or else the usual one, the only token added to a text. Returns settings that name it.

    The stored files have to say so too, since a model expects the start that it was trained with. But a published
    tokenizer that adds no token stays so, unless the user has chosen one: llama.cpp knows it by the ids it gives.
    """
    start = chosen or _usual_start(inner, settings)
    if start is None:
        raise InputError(f"{name} has no token that starts a document. Name one with data.document_token.")
    start_id = inner.token_to_id(start)
    if start_id is None:
        raise InputError(f"data.document_token={start} is not a token of {name}.")

    added = inner.encode("")
    if settings and not added.ids and not chosen:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": start}
    elif added.ids != [start_id] or not settings:
        adds_start_and_end = len(added.ids) == 2 and added.ids[0] == start_id
        end = added.tokens[1] if adds_start_and_end else start
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            single=["start", "$A"], special_tokens=[{"id": "start", "ids": [start_id], "tokens": [start]}]
        )
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
    return settings | {"bos_token": start}


def puts_a_token_first(inner: tokenizers.Tokenizer) -> bool:
    """Says whether the tokenizer by itself adds a special token before a text."""
    return inner.encode(WORD).special_tokens_mask[:1] == [1]


def spelling_of(token: Any) -> str | None:
    """Returns the text of a token in tokenizer_config.json, which is given either as a string or as an object."""
    return token.get("content") if isinstance(token, dict) else token


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the spellings of the tokens that the settings name, by keys such as `eos_token`."""
    spellings = {
        key: spelling_of(token) for key, token in settings.items() if re.fullmatch(r"\w+_token", key, re.ASCII)
    }
    return {key: spelling for key, spelling in spellings.items() if isinstance(spelling, str)}


def _usual_start(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> str | None:
    """Returns the token that most likely began the documents that this tokenizer's model was trained on."""
    bos = spelling_of(settings.get("bos_token"))
    eos = spelling_of(settings.get("eos_token"))
    # A model whose tokenizer adds no first token was trained with a separator, whatever it calls its bos_token.
    separators = _USUAL_SEPARATORS if eos and not puts_a_token_first(inner) else ()
    for candidate in (*separators, bos, *_USUAL_STARTS, eos):
        if candidate and inner.token_to_id(candidate) is not None:
            return candidate
    return None
