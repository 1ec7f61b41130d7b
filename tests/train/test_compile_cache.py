from pathlib import Path

import jax
import numpy as np
import pytest

from diloco_cli.train import compile_cache
from diloco_cli.train.compile_cache import compiler
from diloco_cli.train.sharding import build_mesh
from support.specs import make_spec


@pytest.fixture
def loads(tmp_path):
    """Whether a spec finds the programs of an earlier one."""

    def loads(*overrides, **recorded):
        spec = make_spec(f"platform.compile_cache={tmp_path}", *overrides).with_values("data", **recorded)
        traced = []

        def lower():
            traced.append(True)
            yield "double", jax.jit(lambda x: 2 * x).lower(np.float32(0))

        shape = spec.islands[0].shape
        assert compiler(spec, shape, build_mesh(shape))("step", lower)["double"](np.float32(2)) == 4
        return not traced

    assert not loads()
    return loads


def test_a_run_that_differs_in_no_program_traces_nothing(loads):
    assert loads("seed=3", "optimizer.lr=1", "topology.count=7", "method=streaming")


def test_any_other_difference_compiles(loads):
    changes = "model.window=3", "optimizer.b1=0.5", "train.batch_size=2", "train.remat=full", "train.seq_len=8"
    assert [change for change in changes if loads(change)] == []
    assert not loads(start_token=3)


def test_a_damaged_entry_is_named_and_replaced(loads, tmp_path, capsys):
    (entry,) = tmp_path.glob("programs/*")
    entry.write_bytes(entry.read_bytes()[:99])
    assert [loads(), loads()] == [False, True]
    assert f"{entry} cannot be loaded" in capsys.readouterr().err


def test_an_edit_to_any_source_that_could_be_traced_compiles(loads, monkeypatch):
    read_bytes = Path.read_bytes
    edited_files = "data/chat/marks.py", "weights/quantizing.py", "private_apis.py", "decoder/rope.py"
    for edited in edited_files:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", lambda path, name=edited: read_bytes(path) + b"#" * path.match(name))
            patch.setattr(compile_cache, "_SOURCE_DIGEST", compile_cache._source_digest())
            assert not loads(), edited
