"""Merging 8 int4 contributions on all cores, with the outer step and encoding, against one copy of the fragment."""

import os
import time

import numpy as np

from benchmarks.figures import ratios, spread
from diloco_cli.algorithm.codecs import DENSE_CODECS
from diloco_cli.algorithm.fragments import Layout, Tensor
from diloco_cli.algorithm.payloads import PayloadFormat
from support.merging import WholeMerger
from support.specs import make_spec

CONTRIBUTIONS, REPEATS, WARM_UP = 8, 7, 3
WIDTH = 3840  # of Gemma 3 12B


def random_payload(layout, rng):
    form = PayloadFormat(DENSE_CODECS["int4"], layout)
    codes, scales = form.view(payload := form.allocate())
    codes[:], scales[:] = rng.integers(256, size=codes.shape, dtype=np.uint8), 0x3900  # 1.2e-4
    return payload


def measure(_scratch):
    rng, cores = np.random.default_rng(0), os.cpu_count()
    for size in (2**24, 10 * 2**24):
        layout = Layout([Tensor("matrix", (-(-size // WIDTH), WIDTH), is_embedding=False)], 1)
        fused, plain = (
            WholeMerger(layout, make_spec("compression=int4", f"method.fused_merge={each}"), cores)
            for each in (True, False)
        )
        payloads = tuple(random_payload(layout, rng) for _ in range(CONTRIBUTIONS))
        values, target = rng.standard_normal(layout.size, np.float32), np.ones(layout.size, np.float32)
        marks = []
        for _ in range(WARM_UP + REPEATS):
            marks.append([time.perf_counter()])
            for merger in (fused, plain):
                values = merger.step(0, values, payloads, (1 / CONTRIBUTIONS,) * CONTRIBUTIONS).state.values
                marks[-1].append(time.perf_counter())
            np.copyto(target, values)  # into memory that is mapped already, which is the quickest copy
            marks[-1].append(time.perf_counter())
        merges, in_jax, copies = np.diff(marks[WARM_UP:]).T.tolist()
        yield (
            f"{layout.size / 1e6:.0f}M values on {cores} cores: {spread(merges, '.3f')} s, or "
            f"{spread((1e9 * each / layout.size for each in merges), '.1f')} ns a value; "
            f"{ratios(merges, copies, '.1f')} copies. Plain JAX takes {ratios(in_jax, merges, '.1f')} times as long"
        )
