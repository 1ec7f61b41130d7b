"""What the stored fixtures and their maker share."""

import hashlib
from pathlib import Path

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.order import DataOrder
from diloco_cli.store.directory import RunDirectory
from support.command import SHORT_CYCLE

FIXTURES = Path(__file__).parents[1] / "store/fixtures"
ROOT = Path("/tmp/diloco-fixture")  # which the specs will name
JOB = f"""
    data=tokens data.paths={ROOT}/tokens model.vocab_size=300 model.width=8 model.mlp_width=16 model.head_size=4
    model.scan=true train.batch_size=4 train.seq_len=16 topology.count=2 eval.count=1 eval.tokens=512
    checkpoint.keep=1 wandb.mode=disabled platform.compile_cache=null
""".split()
SWEEP = "train", "-m", *JOB, *SHORT_CYCLE, "method=decoupled,data_parallel", "train.steps=40", "hydra.sweep.dir=sweep"


def order_digest(root):
    """Checkpoints and tapes name data by its place in the order, which therefore must never change."""
    spec = RunDirectory(root / "cut").read_spec().with_values("data", prepared=(str(root / "tokens"),))
    single = Corpus(spec.data, spec.train.seq_len)
    mixed = Corpus(spec.data, spec.train.seq_len)
    mixed.sources, mixed.shares_by_stage = mixed.sources * 2, [[0.7, 0.3]]
    seeded = spec.model_copy(update={"seed": 3})
    rows = (row for corpus in (single, mixed) for row in DataOrder(corpus, seeded).rows(range(0, 5000, 7)))
    return hashlib.sha256(b"".join(row.tokens.tobytes() for row in rows)).hexdigest()
