"""Documents as one stream of tokens, cut into sequences, some of them held out."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from diloco_cli.data.text import file_documents, stdlib_documents
from diloco_cli.errors import InputError
from diloco_cli.spec.run import BYTE_VOCABULARY
from diloco_cli.spec.sections import Data, TextData

DOCUMENT_START = BYTE_VOCABULARY - 1

# Text is held out in runs of about this many tokens, so that little of it borders on training text.
_HELD_OUT_RUN = 4096

Tokens = NDArray[np.int32]


class Corpus:
    """Sequence i is seq_len + 1 tokens from i * seq_len on: every token is the target of one sequence at most."""

    def __init__(self, data: Data, seq_len: int) -> None:
        texts = file_documents(data.paths, data.encoding) if isinstance(data, TextData) else stdlib_documents()
        documents = [text.encode() for text in texts if text]
        self._tokens = _pack(documents)
        self._seq_len = seq_len
        self.documents = len(documents)
        self.tokens = len(self._tokens)
        self.fingerprint = hashlib.sha256(self._tokens.data).hexdigest()[:16]
        if data.fingerprint not in (None, self.fingerprint):
            raise InputError(
                f"The text of data={data.name} has changed since the run began: its fingerprint is "
                f"{self.fingerprint}, not data.fingerprint={data.fingerprint}."
            )
        is_held_out = _held_out(max(0, self.tokens - 1) // seq_len, seq_len, data.held_out)
        self.held_out = np.flatnonzero(is_held_out)
        self.training = np.flatnonzero(~is_held_out)

    def check_fills(self, batch_size: int) -> None:
        if len(self.training) < batch_size:
            raise InputError(
                f"The text has {self.tokens:,} tokens: too few for one batch of train.batch_size={batch_size} x "
                f"train.seq_len={self._seq_len} and a held-out sequence. Add text, or lower those two."
            )

    def sequences(self, indices: NDArray[np.intp]) -> Tokens:
        return self._tokens[indices[:, None] * self._seq_len + np.arange(self._seq_len + 1)].astype(np.int32)

    def held_out_sample(self, tokens: int) -> Tokens:
        """Evenly spread over the held-out text, and the same for any seed, method or topology."""
        count = min(len(self.held_out), max(1, tokens // self._seq_len))
        return self.sequences(self.held_out[np.arange(count) * len(self.held_out) // count])


def _pack(documents: list[bytes]) -> NDArray[np.uint16]:
    tokens = np.full(sum(len(document) + 1 for document in documents), DOCUMENT_START, np.uint16)
    start = 1
    for document in documents:
        tokens[start : start + len(document)] = np.frombuffer(document, np.uint8)
        start += len(document) + 1
    return tokens


def _held_out(sequences: int, seq_len: int, share: float) -> NDArray[np.bool_]:
    """Marks evenly spaced runs of sequences, at least one."""
    wanted = max(1, round(sequences * share))
    run = min(wanted, max(1, _HELD_OUT_RUN // seq_len))
    stride = max(1, sequences // (wanted // run))
    return np.arange(sequences) % stride >= stride - run
