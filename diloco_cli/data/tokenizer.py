"""Tokenizers: UTF-8 bytes, or any that the `tokenizers` library loads."""

import array
import contextlib
import copy
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from diloco_cli.data import hub
from diloco_cli.data.text import read_text
from diloco_cli.errors import InputError, as_bad_input
from diloco_cli.spec.data import BYTES
from diloco_cli.spec.recorded import BYTE_VOCABULARY
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import absolute
from diloco_cli.store.paths import location_of

FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"

_WORD = "a"
_USUAL_STARTS = ("<bos>", "<|begin_of_text|>", "<s>", "<|endoftext|>", "[CLS]", "<eos>", "</s>")
_USUAL_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")
_WHAT_SETS_THE_IDS = ("added_tokens", "normalizer", "pre_tokenizer", "model")

Ids = NDArray[np.unsignedinteger[Any]]


class _UnknownToken(msgspec.Struct):
    unk_token: str | None = None
    unk_id: int | None = None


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
        self._declared_tokens = _named_tokens(settings or self._settings)
        self.named_tokens = _named_tokens(self._settings)  # such as eos_token
        self.chat_template: str | None = None
        self.set_chat_template(_template_in(settings))

        added = (number for number, token in inner.get_added_tokens_decoder().items() if not token.special)
        self.size: int = max(self.start, *inner.get_vocab(with_added_tokens=False).values(), *added) + 1
        self.full_size: int = max(self.size - 1, *inner.get_added_tokens_decoder(), 0) + 1  # with every special token
        self._definition = inner.to_str()
        described = msgspec.json.decode(self._definition, type=dict[str, msgspec.Raw])
        essence = [described[key] for key in _WHAT_SETS_THE_IDS]
        self.fingerprint = _digest([self.start, *essence])
        self._fingerprint_without_start = _digest(essence)
        model = msgspec.json.decode(described["model"], type=_UnknownToken)
        self.unknown: int | None = inner.token_to_id(model.unk_token) if model.unk_token else model.unk_id
        if getattr(inner.model, "dropout", None):  # it would give other tokens each time
            inner.model.dropout = None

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
        home = str(file.parent) if is_file and file.name == FILE else name
        settings = hub.fetch(home, SETTINGS_FILE, is_file)
        definition = read_text(file)
        tokenizer = cls(name, definition, hub.read_json(settings) if settings else {}, start)
        template = None
        with contextlib.suppress(InputError):  # offline, the hub's cache cannot say that there is none
            template = hub.fetch(home, TEMPLATE_FILE, is_file)
        if template:
            tokenizer.set_chat_template(read_text(template))
        return tokenizer

    @classmethod
    def stored(cls, folder: str) -> Self:
        with as_bad_input():
            names = FILE, SETTINGS_FILE, TEMPLATE_FILE
            return cls._from_files(folder, {name: (location_of(folder) / name).read() for name in names})

    @classmethod
    def of_run(cls, run: RunDirectory) -> Self:
        return cls._from_files(absolute(str(run.path / "tokenizer")), run.read_files("tokenizer"))

    @classmethod
    def _from_files(cls, folder: str, files: Mapping[str, bytes | None]) -> Self:
        """From what `as_files` gave."""
        try:
            definition = files.get(FILE)
            if definition is None or (settings := files.get(SETTINGS_FILE)) is None:
                raise ValueError(f"it needs both {FILE} and {SETTINGS_FILE}")
            tokenizer = cls(folder, definition.decode(), json.loads(settings))
            template = files.get(TEMPLATE_FILE)
            if template:
                tokenizer.set_chat_template(template.decode())
            return tokenizer
        except ValueError as error:
            raise InputError(f"The tokenizer in {folder} cannot be read: {error}") from None

    def as_files(self) -> dict[str, bytes]:
        """By name, as transformers loads them."""
        texts = {FILE: self._definition, SETTINGS_FILE: json.dumps(self._settings, indent=2)}
        return {name: text.encode() for name, text in (texts | {TEMPLATE_FILE: self.chat_template}).items() if text}

    def set_chat_template(self, template: str | None) -> None:
        """A template is written for the tokens that were declared. Where ours differ, it gets those as variables."""
        declared = dict.fromkeys(self.named_tokens, "") | self._declared_tokens
        differing = (key for key in declared if key in (template or "") and declared[key] != self.named_tokens.get(key))
        assignments = (f"{{% set {key} = {json.dumps(declared[key], ensure_ascii=False)} %}}" for key in differing)
        self.chat_template = template and "".join(assignments) + template

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Whichever token each puts before a document."""
        return self._fingerprint_without_start == other._fingerprint_without_start

    def end_token(self, name: str | None) -> int | None:
        """For data.end_token. Where one token both ends and starts a document, `auto` adds none."""
        if name == "auto":
            end = self._inner.token_to_id(_spelling(self._settings.get("eos_token")) or "")
            return None if end == self.start else end
        if name and (end := self._inner.token_to_id(name)) is None:
            raise InputError(f"data.end_token={name} is not a token of {self.name}.")
        return end if name else None

    def parsing_special_tokens(self) -> Self:
        """A copy for which text that spells a special token is that token."""
        if self.name == BYTES:
            raise InputError("data.parse_special_tokens has no effect with data.tokenizer=bytes.")
        parsing = self._copy()
        parsing._inner.encode_special_tokens = False
        return parsing

    def guarding_special_tokens(self) -> Self:
        """Some, such as T5's, also have them as ordinary pieces. Then this is a copy that cuts their spellings."""
        specials = self._inner.get_added_tokens_decoder().items()
        spellings = [
            token.content
            for number, token in specials
            if token.special and len(token.content) > 1 and number in self._ids_if_any(token.content)
        ]
        if not spellings:
            return self
        guarding = self._copy()
        splitters = tokenizers.pre_tokenizers
        pattern = "|".join(f"{re.escape(each[0])}(?={re.escape(each[1:])})" for each in spellings)
        cut = splitters.Split(tokenizers.Regex(pattern), "isolated")
        own = self._inner.pre_tokenizer
        guarding._inner.pre_tokenizer = splitters.Sequence([own, cut]) if own else cut
        return guarding

    def as_library(self) -> Any:
        """A `tokenizers.Tokenizer` to keep. It adds no tokens, and finds special ones before it normalizes."""
        described = json.loads(self.guarding_special_tokens()._inner.to_str()) | {"post_processor": None}
        for token in described["added_tokens"]:
            token["normalized"] &= not token["special"]
        return tokenizers.Tokenizer.from_str(json.dumps(described))

    def dropped(self, characters: Iterable[str]) -> set[str]:
        """Those that leave no trace in the tokens, spaces apart."""
        visible = [each for each in characters if not each.isspace()]
        word, *encoded = (ids.tolist() for ids in self.encode([_WORD, *(_WORD + each for each in visible)]))
        return {each for each, ids in zip(visible, encoded, strict=True) if ids == word and self.unknown not in ids}

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """On all cores, and without the GIL."""
        try:
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library has no class of its own
            raise self._cannot_encode("".join(texts), error) from None
        return [np.frombuffer(array.array("I", each.ids), np.uint32) for each in encodings]

    def encode_prompt(self, text: str) -> list[int]:
        ids = self.guarding_special_tokens().encode([text])[0].tolist()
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

    def decode(self, ids: Sequence[int], with_special_tokens: bool = False) -> str:
        return self._inner.decode(ids, skip_special_tokens=not with_special_tokens)

    def count_bytes(self, ids: Sequence[int]) -> int:
        """Of their text in UTF-8. A document's start, and part of a character, count as one."""
        return len(self.decode(ids).replace("\ufffd", "?").encode()) + ids.count(self.start)

    def _copy(self) -> Self:
        other = copy.copy(self)
        other._inner = tokenizers.Tokenizer.from_str(self._inner.to_str())
        other._inner.encode_special_tokens = True
        return other

    def _ids_if_any(self, text: str) -> list[int]:
        try:
            return self._inner.encode(text, add_special_tokens=False).ids
        except Exception:  # as in `encode`
            return []

    def _cannot_encode(self, text: str, error: Exception) -> InputError:
        lacking = (each for each in dict.fromkeys(text) if not each.isspace() and not self._ids_if_any(each))
        character = next(lacking, None)
        if character is None:
            return InputError(f"{self.name} cannot encode the text: {error}")
        return InputError(
            f"{self.name} has no token for {character!r} (U+{ord(character):04X}), and none for unknown text. "
            "Use a tokenizer that covers this text."
        )

    def _starting_with(self, start: str | None, settings: dict[str, Any]) -> dict[str, Any]:
        """Makes the files say so too, since a model expects the start that it was trained with."""
        inner = self._inner
        if start is None:
            raise InputError(f"{self.name} has no token that starts a document. Name one with data.document_token.")
        start_id = inner.token_to_id(start)
        if start_id is None:
            raise InputError(f"data.document_token={start} is not a token of {self.name}.")
        added = inner.encode("")
        if added.ids != [start_id] or not settings:
            end = added.tokens[1] if len(added.ids) == 2 and added.ids[0] == start_id else start
            inner.post_processor = tokenizers.processors.TemplateProcessing(
                single=["start", "$A"], special_tokens=[{"id": "start", "ids": [start_id], "tokens": [start]}]
            )
            settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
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


def _spelling(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    spellings = {key: _spelling(token) for key, token in settings.items() if re.fullmatch(r"\w+_token", key, re.ASCII)}
    return {key: spelling for key, spelling in spellings.items() if isinstance(spelling, str)}


def _template_in(settings: Mapping[str, Any]) -> str | None:
    """Of a tokenizer_config.json, which may have several by name."""
    match settings.get("chat_template"):
        case str(template):
            return template
        case [*named]:
            return next((each["template"] for each in named if each["name"] == "default"), None)
    return None


def _usual_start(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> str | None:
    bos, eos = (_spelling(settings.get(key)) for key in ("bos_token", "eos_token"))
    # A model whose tokenizer adds no first token was trained with a separator, whatever it calls its bos_token.
    separators = _USUAL_SEPARATORS if eos and not _puts_a_token_first(inner) else ()
    known = (each for each in (*separators, bos, *_USUAL_STARTS, eos) if each and inner.token_to_id(each) is not None)
    return next(known, None)
