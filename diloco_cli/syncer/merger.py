"""Merges contributions and takes the outer step, on one shard's rows of a fragment."""

from collections.abc import Sequence

import jax
import numpy as np
from msgspec.structs import replace

from diloco_cli.algorithm.codecs import decode_like
from diloco_cli.algorithm.fragments import FragmentState, Values
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.algorithm.portions import Portion
from diloco_cli.spec.run import RunSpec
from diloco_cli.syncer.fused_merge import FusedMerge, can_fuse
from diloco_cli.syncer.jax_merge import JaxMerge, MergeOutput


def as_values(payload: memoryview) -> Values:
    return np.frombuffer(payload, np.float32)


def blank_state(portion: Portion, spec: RunSpec) -> FragmentState:
    """Zeros. A plug-in's outer optimizer makes its own state in the first round."""
    values, momentum, error = (np.zeros(portion.size, np.float32) for _ in FragmentState._fields)
    return FragmentState(values, None if "outer" in spec.plugins else momentum, error)


class Merger:
    def __init__(self, payloads: Payloads, spec: RunSpec, threads: int) -> None:
        self.payloads = payloads
        self._spec = spec
        self._merge = FusedMerge(payloads.update, spec, threads) if can_fuse(spec) else JaxMerge(payloads, spec)
        self._routers = [index for index, group in enumerate(payloads.portion.groups) if group.role == "routers"]
        self._decode = jax.jit(lambda like, parts: decode_like(like, payloads.contribution.codec, parts))

    def warm_up(self) -> None:
        """Compiles, by merging zeros into zeros."""
        is_fused = isinstance(self._merge, FusedMerge)
        form = self.payloads.contribution
        nothing, count = (memoryview(bytes(form.size)), 1) if is_fused else (form.of_zeros(), self._spec.active_slots)
        self.merge(blank_state(self.payloads.portion, self._spec), [nothing] * count, [1 / count] * count)

    def merge(self, old: FragmentState, payloads: Sequence[memoryview], weights: Sequence[float]) -> MergeOutput:
        """Writes only to new arrays: the old ones may be on their way to an island or a checkpoint."""
        new = self._merge(old, payloads, np.array(weights, np.float32))
        spread = 0.0
        squares = 0.0
        for index in self._routers if payloads[1:] else ():
            rows = self.payloads.portion.groups[index].of(old.values)
            by_island = (self.payloads.contribution.by_group(each)[index] for each in payloads)
            gradients_NRW = np.stack([self._decode(rows, parts) for parts in by_island])
            squares_N = np.sum((gradients_NRW - np.average(gradients_NRW, 0, weights)) ** 2, axis=(1, 2))
            spread = spread + float(np.average(squares_N, 0, weights))
            squares = squares + float(np.sum(rows**2))
        return new._replace(sums=replace(new.sums, router_spread=spread, router_squares=squares))
