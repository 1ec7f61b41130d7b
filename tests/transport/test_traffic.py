"""Bytes on the socket, between a syncer and an island that were started by hand."""

import contextlib

import pytest

from diloco_cli.launch.chaos.tcp_proxy import FarEnd, TcpProxy
from diloco_cli.launch.preparation.opening import prepare
from support.command import Background, summary
from support.specs import LONG_PERIOD, make_spec


@pytest.mark.slow
def test_int4_sends_at_most_four_and_a_half_bits_per_value_each_way(tmp_path):
    overrides = (
        "model=small",
        "topology.count=1",
        "train.steps=130",
        "train.batch_size=4",
        "optimizer=adamw",
        LONG_PERIOD,
    )
    path = tmp_path / "run"
    prepare(make_spec(f"run.dir={path}", *overrides, "eval.count=1", "eval.tokens=256", "wandb.mode=disabled"))
    with (
        Background(path, "syncer", path, DILOCO_TOKEN="secret") as syncer,
        contextlib.closing(TcpProxy([FarEnd(lambda: syncer.until("syncer_started")["address"])])) as proxy,
        Background(
            path, "island", path, "--name=island-0", f"--syncer={proxy.addresses[0]}", DILOCO_TOKEN="secret"
        ) as island,
    ):
        assert island.wait() == syncer.wait() == 0
    result = summary(path)
    values = result["rounds"] * result["parameters"] / 24
    # All but the float32 model that the island hands over at the start, so handshakes and framing are counted.
    bits_up = 8 * (proxy.carried["up"] - 4 * result["parameters"]) / values
    bits_down = 8 * proxy.carried["down"] / values
    print(f"{bits_up:.3f} bits per value up, {bits_down:.3f} down, over {result['rounds']} rounds")
    assert 4.25 < bits_up <= 4.5
    assert 4.25 < bits_down <= 4.5
    assert result["bytes_up"] == pytest.approx(proxy.carried["up"], rel=0.01)
    assert result["bytes_down"] == pytest.approx(proxy.carried["down"], rel=0.01)
