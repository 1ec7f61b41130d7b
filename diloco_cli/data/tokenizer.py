"""Tokenizers: UTF-8 bytes, or any that the `tokenizers` library loads."""

import array
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from diloco_cli.data import hub
from diloco_cli.data.text import read_text
from diloco_cli.errors import InputError, StorageError
from diloco_cli.spec.data import BYTE_VOCABULARY, BYTES
from diloco_cli.store.location import Location

FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"

_WORD = "a"
_USUAL_STARTS = ("<bos>", "<|begin_of_text|>", "<s>", "<|endoftext|>", "[CLS]", "<eos>", "</s>")
_USUAL_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")
_WHAT_SETS_THE_IDS = ("added_tokens", "normalizer", "pre_tokenizer", "model")

Ids = NDArray[np.unsignedinteger[Any]]


class Tokenizer:
    """Every document begins with the token `start`. Text that spells a special token stays text.

    A prompt begins with it only if `opens_prompts`: for models such as GPT-2 and Qwen it just separates documents.
    """

    def __init__(self, name: str, definition: str, settings: dict[str, Any], start: str | None = None) -> None:
        self.name = name
        try:
            inner: Any = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library has no class of its own
            raise InputError(f"{name} is not a tokenizer.json: {error}") from None
        self._inner = inner
        inner.no_truncation()
        inner.no_padding()
        self.opens_prompts = _puts_a_token_first(inner)
        self._settings = self._starting_with(start or _usual_start(inner, settings), settings)
        self.start: int = inner.token_to_id(self._settings["bos_token"])
        inner.encode_special_tokens = True

        added = (number for number, token in inner.get_added_tokens_decoder().items() if not token.special)
        self.size: int = max(self.start, *inner.get_vocab(with_added_tokens=False).values(), *added) + 1
        described = msgspec.json.decode(inner.to_str(), type=dict[str, msgspec.Raw])
        essence = [described[key] for key in _WHAT_SETS_THE_IDS]
        self.fingerprint, self._fingerprint_without_start = _digest([self.start, *essence]), _digest(essence)

    @classmethod
    def load(cls, name: str, start: str | None = None) -> "Tokenizer":
        """`bytes`, a tokenizer.json, a folder with one, or a name on the Hugging Face hub."""
        if name == BYTES:
            if start:
                raise InputError("data.document_token has no effect with data.tokenizer=bytes.")
            return _Bytes()
        path = Path(name).expanduser()
        is_file = path.is_file() or name.lower().endswith(".json")
        file = path if is_file else hub.fetch(name, FILE)
        if file is None:
            raise InputError(f"{name} has no {FILE}.")
        settings = hub.fetch(str(file.parent) if is_file and file.name == FILE else name, SETTINGS_FILE, is_file)
        definition = read_text(file, "utf-8", "Save it as UTF-8.")
        return cls(name, definition, hub.read_json(settings) if settings else {}, start)

    @classmethod
    def stored(cls, folder: str) -> Self:
        """From what `as_files` gave."""
        try:
            definition, settings = ((Location.of(folder) / each).read() for each in (FILE, SETTINGS_FILE))
            if definition is None or settings is None:
                raise ValueError(f"it needs both {FILE} and {SETTINGS_FILE}")
            return cls(folder, definition.decode(), json.loads(settings))
        except (StorageError, ValueError) as error:
            raise InputError(f"The tokenizer in {folder} cannot be read: {error}") from None

    def as_files(self) -> dict[str, bytes]:
        """By name, as transformers loads them."""
        return {FILE: self._inner.to_str().encode(), SETTINGS_FILE: json.dumps(self._settings, indent=2).encode()}

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Whichever token each puts before a document."""
        return self._fingerprint_without_start == other._fingerprint_without_start

    @property
    def dtype(self) -> str:
        return "<u2" if self.size <= 2**16 else "<u4"

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """On all cores, and without the GIL."""
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.frombuffer(array.array("I", each.ids), np.uint32) for each in encodings]

    def encode_prompt(self, text: str) -> list[int]:
        ids = self.encode([text])[0].tolist()
        return [self.start, *ids] if self.opens_prompts or not ids else ids

    def encode_pieces(self, pieces: Sequence[tuple[str, bool]]) -> list[Ids]:
        """Each text comes with whether it goes on from an earlier one.

        Some tokenizers put a space before any text. So one that goes on is encoded behind a word, which is cut off.
        """
        word, *encoded = self.encode([_WORD, *(_WORD + text if goes_on else text for text, goes_on in pieces)])
        for index in (index for index, (_, goes_on) in enumerate(pieces) if goes_on):
            is_apart = np.array_equal(encoded[index][: len(word)], word)
            encoded[index] = encoded[index][len(word) :] if is_apart else self.encode([pieces[index][0]])[0]
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(ids, skip_special_tokens=True)

    def count_bytes(self, ids: Sequence[int]) -> int:
        """Of their text in UTF-8. A document's start, and part of a character, count as one."""
        return len(self.decode(ids).replace("\ufffd", "?").encode()) + ids.count(self.start)

    def _starting_with(self, start: str | None, settings: dict[str, Any]) -> dict[str, Any]:
        """Makes the files say so too, since a model expects the start that it was trained with."""
        inner = self._inner
        if start is None:
            raise InputError(f"{self.name} has no token that starts a document. Name one with data.document_token.")
        if (start_id := inner.token_to_id(start)) is None:
            raise InputError(f"data.document_token={start} is not a token of {self.name}.")
        if inner.encode("").ids != [start_id] or not settings:
            inner.post_processor = tokenizers.processors.TemplateProcessing(
                single=["start", "$A"], special_tokens=[{"id": "start", "ids": [start_id], "tokens": [start]}]
            )
            settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": start}
        return settings | {"bos_token": start}


class _Bytes(Tokenizer):
    """Each byte is its own id. It is also an ordinary tokenizer.json, for other tools."""

    def __init__(self) -> None:
        # The library spells bytes as characters: printable ones as themselves, the rest from 256 up.
        spelled = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        others = iter(sorted(each for each in spelled if ord(each) >= 256))
        vocabulary = {chr(byte) if chr(byte) in spelled else next(others): byte for byte in range(256)}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens(["<bos>"])
        super().__init__(BYTES, inner.to_str(), {})
        self.opens_prompts = True
        assert self.size == BYTE_VOCABULARY

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:16]


def _puts_a_token_first(inner: tokenizers.Tokenizer) -> bool:
    return inner.encode(_WORD).special_tokens_mask[:1] == [1]


def _usual_start(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> str | None:
    named = (settings.get(key) for key in ("bos_token", "eos_token"))
    bos, eos = (token.get("content") if isinstance(token, dict) else token for token in named)
    # A model whose tokenizer adds no first token was trained with a separator, whatever it calls its bos_token.
    separators = _USUAL_SEPARATORS if eos and not _puts_a_token_first(inner) else ()
    known = (each for each in (*separators, bos, *_USUAL_STARTS, eos) if each and inner.token_to_id(each) is not None)
    return next(known, None)
