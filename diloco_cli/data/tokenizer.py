"""Tokenizers: UTF-8 bytes, or any that the `tokenizers` library loads."""

import array
import copy
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from diloco_cli.data import tokenizer_files
from diloco_cli.data.start_token import WORD, make_start, named_tokens, puts_a_token_first, spelling_of
from diloco_cli.data.tokenizer_files import FILE, SETTINGS_FILE, TEMPLATE_FILE
from diloco_cli.errors import InputError, as_bad_input
from diloco_cli.spec.data import BYTES
from diloco_cli.spec.recorded import BYTE_VOCABULARY
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import absolute
from diloco_cli.store.paths import location_of

_DECLARED_END = "declared_end"
_WHAT_SETS_THE_IDS = ("added_tokens", "normalizer", "pre_tokenizer", "model")

Ids = NDArray[np.unsignedinteger[Any]]


class _UnknownToken(msgspec.Struct):
    """The two ways in which the `model` of a tokenizer.json can name its token for unknown text."""

    unk_token: str | None = None
    unk_id: int | None = None


class Tokenizer:
    """Turns text into ids and back.

    Every document begins with the token `start`. A prompt begins with it only if `opens_prompts`: for models such as
    GPT-2 and Qwen it just separates documents. Text that spells a special token stays text.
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

        # The template is kept apart from the settings, which would otherwise keep one that has been replaced.
        settings = dict(settings)
        template = settings.pop("chat_template", None)

        self.opens_prompts = puts_a_token_first(inner)
        self._settings = make_start(inner, name, start, settings)
        self.start: int = inner.token_to_id(self._settings["bos_token"])
        inner.encode_special_tokens = True

        self._declared_tokens = named_tokens(settings or self._settings)
        # What ends a text in transformers. The stored settings may name another eos_token, and so have to keep it.
        self.declared_end: str = settings.get(_DECLARED_END) or self._declared_tokens.get("eos_token", "")
        if self.declared_end != spelling_of(self._settings.get("eos_token") or ""):
            self._settings[_DECLARED_END] = self.declared_end
        self.named_tokens = named_tokens(self._settings)  # such as eos_token
        self.chat_template: str | None = None
        self.set_chat_template(template if isinstance(template, str) else None)

        added_tokens = inner.get_added_tokens_decoder()  # by id
        vocabulary_ids = inner.get_vocab(with_added_tokens=False).values()
        ordinary_added_ids = [token_id for token_id, token in added_tokens.items() if not token.special]
        self.size: int = max(self.start, *vocabulary_ids, *ordinary_added_ids) + 1
        self.full_size: int = max(self.size - 1, *added_tokens, 0) + 1  # with every special token
        self._definition = inner.to_str()
        sections = msgspec.json.decode(self._definition, type=dict[str, msgspec.Raw])
        sections_that_set_ids = [sections[key] for key in _WHAT_SETS_THE_IDS]
        self.fingerprint = _digest([self.start, *sections_that_set_ids])
        self._fingerprint_without_start = _digest(sections_that_set_ids)

        model = msgspec.json.decode(sections["model"], type=_UnknownToken)
        self.unknown: int | None = inner.token_to_id(model.unk_token) if model.unk_token else model.unk_id
        if getattr(inner.model, "dropout", None):  # dropout would give other tokens each time
            inner.model.dropout = None

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        return vars(self), self._inner.encode_special_tokens  # the library leaves this setting out of a pickle

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        attributes, keeps_spellings_as_text = state
        vars(self).update(attributes)
        self._inner.encode_special_tokens = keeps_spellings_as_text

    @classmethod
    def load(cls, name: str, start: str | None = None) -> "Tokenizer":
        """Loads `bytes`, a tokenizer.json, a folder with one, or a name on the Hugging Face hub."""
        if name == BYTES:
            if start:
                raise InputError("data.document_token has no effect with data.tokenizer=bytes.")
            return _Bytes()
        return cls(name, *tokenizer_files.read(name), start)

    @classmethod
    def stored(cls, folder: str) -> Self:
        """Loads the tokenizer that is stored in a folder of prepared tokens."""
        with as_bad_input():
            names = FILE, SETTINGS_FILE, TEMPLATE_FILE
            return cls._from_files(folder, {name: (location_of(folder) / name).read() for name in names})

    @classmethod
    def of_run(cls, run: RunDirectory) -> Self:
        """Loads the tokenizer that is stored in a run's directory."""
        return cls._from_files(absolute(str(run.path / "tokenizer")), run.read_files("tokenizer"))

    @classmethod
    def _from_files(cls, folder: str, files: Mapping[str, bytes | None]) -> Self:
        """Builds a tokenizer from the files that `as_files` gave."""
        try:
            definition = files.get(FILE)
            settings = files.get(SETTINGS_FILE)
            if definition is None or settings is None:
                raise ValueError(f"it needs both {FILE} and {SETTINGS_FILE}")
            tokenizer = cls(folder, definition.decode(), json.loads(settings))
            template = files.get(TEMPLATE_FILE)
            if template:
                tokenizer.set_chat_template(template.decode())
            return tokenizer
        except ValueError as error:
            raise InputError(f"The tokenizer in {folder} cannot be read: {error}") from None

    def as_files(self) -> dict[str, bytes]:
        """Returns the contents, by name, of the files from which transformers loads this tokenizer."""
        texts = {
            FILE: self._definition,
            SETTINGS_FILE: json.dumps(self._settings, indent=2),
            TEMPLATE_FILE: self.chat_template,
        }
        return {name: text.encode() for name, text in texts.items() if text}

    def set_chat_template(self, template: str | None) -> None:
        """Sets the chat template.

        A template is written for the tokens that the tokenizer's files declared, such as bos_token. Where ours differ,
        assignments that restore the declared ones are put before it.
        """
        if not template:
            self.chat_template = template
            return
        declared = dict.fromkeys(self.named_tokens, "") | self._declared_tokens
        assignments = [
            f"{{% set {key} = {json.dumps(spelling, ensure_ascii=False)} %}}"
            for key, spelling in declared.items()
            if key in template and spelling != self.named_tokens.get(key)
        ]
        self.chat_template = "".join(assignments) + template

    @property
    def adds_start(self) -> bool:
        """Whether the files that `as_files` gives put the start before a text."""
        return puts_a_token_first(self._inner)

    @property
    def start_spelling(self) -> str:
        return self._settings["bos_token"]

    @property
    def added_tokens(self) -> dict[int, str]:
        """The spellings, by id, of the tokens that are no pieces of words, such as those that mark turns."""
        return {token_id: token.content for token_id, token in self._inner.get_added_tokens_decoder().items()}

    @property
    def special_spellings(self) -> tuple[str, ...]:
        return tuple(token.content for token in self._inner.get_added_tokens_decoder().values() if token.special)

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Says whether both give the same ids for any text, whichever token each puts before a document."""
        return self._fingerprint_without_start == other._fingerprint_without_start

    def end_token(self, name: str | None) -> int | None:
        """Returns the id that data.end_token=`name` puts after each document, or None if it adds none.

        Where one token both ends and starts a document, `auto` adds none.
        """
        if not name:
            return None
        if name == "auto":
            end = self._inner.token_to_id(spelling_of(self._settings.get("eos_token")) or "")
            return None if end == self.start else end
        end = self._inner.token_to_id(name)
        if end is None:
            raise InputError(f"data.end_token={name} is not a token of {self.name}.")
        return end

    def parsing_special_tokens(self) -> Self:
        """Returns a copy for which text that spells a special token is that token."""
        if self.name == BYTES:
            raise InputError("data.parse_special_tokens has no effect with data.tokenizer=bytes.")
        parsing = self._copy()
        parsing._inner.encode_special_tokens = False
        return parsing

    def guarding_special_tokens(self) -> Self:
        """Returns a tokenizer for which no text becomes a special token. For most, that is the tokenizer itself.

        Some, such as T5's, also have their special tokens as ordinary pieces. For those it returns a copy that cuts
        each such spelling after its first character.
        """
        spellings = [
            token.content
            for token_id, token in self._inner.get_added_tokens_decoder().items()
            if token.special and len(token.content) > 1 and token_id in self._ids_if_any(token.content)
        ]
        if not spellings:
            return self

        guarding = self._copy()
        pattern = "|".join(f"{re.escape(spelling[0])}(?={re.escape(spelling[1:])})" for spelling in spellings)
        cut = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        original = self._inner.pre_tokenizer
        guarding._inner.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([original, cut]) if original else cut
        return guarding

    def as_library(self) -> Any:
        """Returns a new `tokenizers.Tokenizer`, which the caller may change.

        It adds no tokens to a text, and finds special ones before it normalizes.
        """
        definition = json.loads(self.guarding_special_tokens()._inner.to_str()) | {"post_processor": None}
        for token in definition["added_tokens"]:
            if token["special"]:
                token["normalized"] = False
        return tokenizers.Tokenizer.from_str(json.dumps(definition))

    def dropped(self, characters: Iterable[str]) -> set[str]:
        """Returns those of the characters that leave no trace in the tokens. Spaces are not counted."""
        visible = [character for character in characters if not character.isspace()]
        texts = [WORD] + [WORD + character for character in visible]
        word_ids, *encoded = [ids.tolist() for ids in self.encode(texts)]
        return {
            character
            for character, ids in zip(visible, encoded, strict=True)
            if ids == word_ids and self.unknown not in ids
        }

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Returns the ids of each text, with no token added. It runs on all cores, and without the GIL."""
        try:
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library has no class of its own
            raise self._cannot_encode("".join(texts), error) from None
        return [np.frombuffer(array.array("I", encoding.ids), np.uint32) for encoding in encodings]

    def encode_prompt(self, text: str) -> list[int]:
        """Returns the ids of a prompt, after `start` if prompts open with it or if there would be no ids."""
        ids = self.guarding_special_tokens().encode([text])[0].tolist()
        return [self.start, *ids] if self.opens_prompts or not ids else ids

    def encode_pieces(self, pieces: Sequence[tuple[str, bool]]) -> list[Ids]:
        """Returns the ids of each piece. A piece is a text, and whether that continues an earlier one.

        Some tokenizers put a space before any text. So a continuation is encoded behind a word, whose ids are cut off.
        """
        texts = [WORD + text if is_continuation else text for text, is_continuation in pieces]
        word_ids, *encoded = self.encode([WORD, *texts])
        for index, (text, is_continuation) in enumerate(pieces):
            if not is_continuation:
                continue
            if np.array_equal(encoded[index][: len(word_ids)], word_ids):
                encoded[index] = encoded[index][len(word_ids) :]
            else:  # the word has merged with the text into one token
                encoded[index] = self.encode([text])[0]
        return encoded

    def decode(self, ids: Sequence[int], with_special_tokens: bool = False) -> str:
        return self._inner.decode(ids, skip_special_tokens=not with_special_tokens)

    def count_bytes(self, ids: Sequence[int]) -> int:
        """Returns the length of the ids' text in UTF-8. A document's start, and part of a character, count as one."""
        return len(self.decode(ids).replace("\ufffd", "?").encode()) + ids.count(self.start)

    def _copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate._inner = tokenizers.Tokenizer.from_str(self._inner.to_str())
        duplicate._inner.encode_special_tokens = True
        return duplicate

    def _ids_if_any(self, text: str) -> list[int]:
        """Returns the ids of the text, or an empty list if it cannot be encoded."""
        try:
            return self._inner.encode(text, add_special_tokens=False).ids
        except Exception:  # the library has no class of its own
            return []

    def _cannot_encode(self, text: str, error: Exception) -> InputError:
        """Returns the error for a text that failed to encode. It names the first character that has no token."""
        visible = (character for character in dict.fromkeys(text) if not character.isspace())
        lacking = (character for character in visible if not self._ids_if_any(character))
        character = next(lacking, None)
        if character is None:
            return InputError(f"{self.name} cannot encode the text: {error}")
        return InputError(
            f"{self.name} has no token for {character!r} (U+{ord(character):04X}), and none for unknown text. "
            "Use a tokenizer that covers this text."
        )


class _Bytes(Tokenizer):
    """The tokenizer in which each byte is its own id. It is also an ordinary tokenizer.json, for other tools."""

    def __init__(self) -> None:
        # The library spells bytes as characters: printable ones as themselves, the rest from 256 up.
        alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = iter(sorted(character for character in alphabet if ord(character) >= 256))
        vocabulary = {}
        for byte in range(256):
            spelling = chr(byte) if chr(byte) in alphabet else next(stand_ins)
            vocabulary[spelling] = byte
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens(["<bos>"])
        super().__init__(BYTES, inner.to_str(), settings={})
        self.opens_prompts = True
        assert self.size == BYTE_VOCABULARY

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:16]
