"""What the stored fixtures and their maker share."""

import hashlib
from pathlib import Path

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.order import DataOrder
from diloco_cli.store.directory import RunDirectory

FIXTURES = Path(__file__).parents[1] / "store/fixtures"


def order_digest(root):
    """Checkpoints and tapes name data by its place in the order, which therefore must never change."""
    spec = RunDirectory(root / "cut").read_spec().with_values("data", prepared=(str(root / "tokens"),))
    single = Corpus(spec.data, spec.train.seq_len)
    mixed = Corpus(spec.data, spec.train.seq_len)
    mixed.splits, mixed.shares = mixed.splits * 2, [0.7, 0.3]
    rows = (row for corpus in (single, mixed) for row in DataOrder(corpus, seed=3).rows(range(0, 5000, 7)))
    return hashlib.sha256(b"".join(row.tokens.tobytes() for row in rows)).hexdigest()
