"""Chooses the encoder for a kind of data, and says when two preparations give the same tokens."""

from collections.abc import Sequence

from diloco_cli.data.chat.packing import ConversationEncoder
from diloco_cli.data.manifest import digest_of
from diloco_cli.data.preparation.encoding import DocumentEncoder, Encoder
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.spec.data import CachedData, ConversationData

_RECIPE_VERSION = 1  # raise it when the same files and settings come to give other tokens


def encoder_for(data: CachedData, tokenizer: Tokenizer, seq_len: int) -> Encoder:
    if isinstance(data, ConversationData):
        return ConversationEncoder(tokenizer, data, seq_len)
    return DocumentEncoder(tokenizer, data)


def recipe_of(encoder: Encoder, inputs: Sequence[Sequence[object]]) -> str:
    """Returns a digest of the inputs, such as files, and of all else that decides their tokens."""
    described = _RECIPE_VERSION, encoder.tokenizer.fingerprint, list(map(tuple, inputs)), *encoder.settings
    return digest_of(repr(described).encode())
