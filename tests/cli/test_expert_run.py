"""A model with experts, through the command."""

import json

import numpy as np
import pytest

from support.command import SHORT_CYCLE, diloco, events, train

POOLS = "{one:{count:1,accelerator:cpu-1},four:{count:1,accelerator:cpu-4,mesh:{expert:2}}}"
MODEL = "model=tiny_moe", "model.width=32", "model.mlp_width=16", "train.seq_len=32", "train.batch_size=4"


@pytest.mark.slow
def test_islands_with_different_meshes_share_experts_and_the_model_can_be_used(tmp_path):
    job = "topology=fleet", f"topology.pools={POOLS}", "failure.quorum=2", "train.steps=80", *SHORT_CYCLE
    result = train(run := tmp_path / "run", *MODEL, *job, "train.min_step_seconds=0.05", "eval.count=1")
    assert result["eval_loss"] < 3.3 and not events(run, "anchor_mismatch")
    drifts = [each["router_drift"] for each in events(run, "round") if "router_drift" in each]
    assert len(drifts) > 4 and 0 < min(drifts) <= max(drifts) < 2
    loads = {each["island"]: each["expert_load"] for each in events(run, "step") if "expert_load" in each}
    assert np.shape(list(loads.values())) == (2, 2, 8)
    np.testing.assert_allclose(np.mean(list(loads.values()), axis=2), 1, atol=1e-2)

    assert diloco("report", run).returncode == 0
    page, exported = (run / "report.html").read_text(), tmp_path / "exported"
    assert '"load-0"' in page and '"drift"' in page
    assert diloco("export", run, exported).returncode == 0
    assert json.loads((exported / "config.json").read_text())["model_type"] == "mixtral"
    samples = [diloco("sample", each, "--prompt", "def ", "--temperature", "0").stdout for each in (run, exported)]
    assert samples[0] == samples[1] and len(samples[0]) > len("def ")
