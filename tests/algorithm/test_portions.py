"""Cutting a fragment among shards and hosts."""

import itertools
import random

import jax
import numpy as np
import pytest

from diloco_cli.algorithm.codecs import encode
from diloco_cli.algorithm.fragments import Layout, Tensor
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.algorithm.portions import Portion
from diloco_cli.errors import InputError
from diloco_cli.protocol import messages as m
from diloco_cli.transport.pieces import Assembler, cut
from support.specs import make_spec


def random_layout(rng):
    shapes = ((rng.randint(200, 900), rng.choice([1, 24, 48, 64, 100])) for _ in range(rng.randint(2, 4)))
    return Layout((Tensor(f"t{i}", shape, rng.random() < 0.3) for i, shape in enumerate([(900, 64), *shapes])), 3)


def encoded(payloads, values):
    form = payloads.contribution
    return form.join(
        jax.jit(encode, static_argnums=0)(form.codec, group.of(values)) for group in payloads.portion.groups
    )


@pytest.mark.parametrize("codec", ["int4", "bf16", "sparse"])
@pytest.mark.parametrize("seed", range(2))
def test_hosts_that_encode_their_own_rows_give_each_shard_its_cut_of_the_whole(codec, seed):
    rng = random.Random(seed)
    whole = Payloads.of(make_spec(f"compression={codec}"), layout := random_layout(rng))
    values = np.random.default_rng(seed).normal(size=layout.size).astype(np.float32)
    devices = [each.portion.spans for each in whole.by_shard(4)]
    hosts = [whole.on(Portion(layout, devices[host] + devices[host + 2])) for host in range(2)]  # interleaved
    header = m.Contribution(0, 1, False, steps=1)
    sent = [
        m.Contribution(
            0,
            1,
            False,
            steps=1,
            payload=encoded(host, np.concatenate([values[at] for at in whole.portion.places(host.portion)])),
        )
        for host in hosts
    ]
    expected = m.Contribution(0, 1, False, steps=1, payload=encoded(whole, values))
    for shard in whole.by_shard(3):
        assembler, pieces = (
            Assembler(shard),
            [(each, host, host.portion & shard.portion) for each, host in zip(sent, hosts, strict=True)],
        )
        *early, last = (assembler.add(cut(*each), each[2]) for each in pieces if each[2].size)
        assert not any(early)
        assert m.without_payload(last) == header
        assert bytes(last.payload) == bytes(cut(expected, whole, shard.portion).payload)


@pytest.mark.parametrize("model", ["tiny", "gemma3_12b", "gemma4_26b_a4b", "llama3_70b"])
def test_shards_hold_every_row_once_and_nearly_equal_shares(model):
    spec = make_spec(f"model={model}")
    whole = Payloads.of(spec, Layout.of(spec.weights(), spec.method.fragments))
    portions = [each.portion for each in whole.by_shard(4)]
    assert not any((a & b).size for a, b in itertools.combinations(portions, 2))
    assert sum(each.size for each in portions) == whole.portion.size
    assert max(each.size for each in portions) <= (1.1 if model == "tiny" else 1.001) * whole.portion.size / 4


def test_more_shards_than_a_fragment_has_blocks_are_refused():
    with pytest.raises(InputError, match=r"syncer_shards=3 leaves a shard without rows.*128 values"):
        Payloads.of(make_spec(), Layout([Tensor("w", (2, 64), False)], 1)).by_shard(3)
