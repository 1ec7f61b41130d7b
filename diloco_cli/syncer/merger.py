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
    """Returns a state of zeros. It has no momentum for a plug-in's optimizer, which makes its own state later."""
    values, momentum, error = (np.zeros(portion.size, np.float32) for _ in FragmentState._fields)
    return FragmentState(values, None if "outer" in spec.plugins else momentum, error)


class Merger:
    """Runs the fused kernel if it can, and the plain JAX otherwise."""

    def __init__(self, payloads: Payloads, spec: RunSpec, threads: int) -> None:
        self.payloads = payloads
        self._spec = spec
        self._merge = FusedMerge(payloads.update, spec, threads) if can_fuse(spec) else JaxMerge(payloads, spec)
        self._routers = [index for index, group in enumerate(payloads.portion.groups) if group.role == "routers"]
        self._decode = jax.jit(lambda like, parts: decode_like(like, payloads.contribution.codec, parts))

    def warm_up(self) -> None:
        """Compiles the merge ahead of the first round, by merging zeros into zeros."""
        contribution_format = self.payloads.contribution
        if isinstance(self._merge, FusedMerge):
            zeros = memoryview(bytes(contribution_format.size))
            islands = 1  # the kernel is the same for any number
        else:
            zeros = contribution_format.of_zeros()
            islands = self._spec.active_slots
        self.merge(blank_state(self.payloads.portion, self._spec), [zeros] * islands, [1 / islands] * islands)

    def merge(self, old: FragmentState, payloads: Sequence[memoryview], weights: Sequence[float]) -> MergeOutput:
        """Merges the islands' payloads, and takes the outer step from `old`.

        It writes only to new arrays, since the old ones may be on their way to an island or a checkpoint.
        """
        output = self._merge(old, payloads, np.array(weights, np.float32))
        spread, squares = self._router_sums(old.values, payloads, weights)
        return output._replace(sums=replace(output.sums, router_spread=spread, router_squares=squares))

    def _router_sums(
        self, values: Values, payloads: Sequence[memoryview], weights: Sequence[float]
    ) -> tuple[float, float]:
        """Measures how far the islands' routers have drifted apart. With a single island, both results are zero.

        Returns the islands' mean squared distance from their mean, and the sum of the squares of the routers' values.
        """
        spread = 0.0
        squares = 0.0
        if len(payloads) < 2:
            return spread, squares
        for index in self._routers:
            rows_RW = self.payloads.portion.groups[index].of(values)
            by_island = [self.payloads.contribution.by_group(payload)[index] for payload in payloads]
            gradients_NRW = np.stack([self._decode(rows_RW, parts) for parts in by_island])
            mean_RW = np.average(gradients_NRW, axis=0, weights=weights)
            squared_distances_N = np.sum((gradients_NRW - mean_RW) ** 2, axis=(1, 2))
            spread += float(np.average(squared_distances_N, axis=0, weights=weights))
            squares += float(np.sum(rows_RW**2))
        return spread, squares
