"""Merges contributions and takes the outer step, and keeps the outer optimizer's state between rounds."""

import math
import threading
from collections.abc import Sequence

import jax
import numpy as np

from diloco_cli.algorithm.codecs import decode_like
from diloco_cli.algorithm.fragments import FragmentState, Layout, Values
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.protocol.actions import Merge, Merged
from diloco_cli.spec.run import RunSpec
from diloco_cli.syncer.fused_merge import FusedMerge, can_fuse
from diloco_cli.syncer.jax_merge import JaxMerge


def as_values(payload: memoryview) -> Values:
    return np.frombuffer(payload, np.float32)


def blank_state(layout: Layout, spec: RunSpec) -> FragmentState:
    """Zeros. A plug-in's outer optimizer makes its own state in the first round."""
    values, momentum, error = (np.zeros(layout.size, np.float32) for _ in FragmentState._fields)
    return FragmentState(values, None if "outer" in spec.plugins else momentum, error)


class Merger:
    def __init__(self, layout: Layout, spec: RunSpec, threads: int) -> None:
        self.layout, self.payloads = layout, Payloads.of(spec, layout)
        self._merge = (
            FusedMerge(layout, spec, self.payloads.update, threads)
            if can_fuse(spec)
            else JaxMerge(layout, spec, self.payloads)
        )
        self._decode = jax.jit(lambda like, parts: decode_like(like, self.payloads.contribution.codec, parts))
        self._spec, self._changing = spec, threading.Lock()
        self.forget()

    def forget(self) -> None:
        """As before the first round."""
        blanks = [blank_state(self.layout, self._spec) for _ in range(self.layout.count)]
        self.momentum, self.error = [each.momentum for each in blanks], [each.error for each in blanks]
        self._before: tuple[memoryview, FragmentState] | None = None

    def warm_up(self) -> None:
        """Compiles, by merging zeros into zeros."""
        is_fused, form = isinstance(self._merge, FusedMerge), self.payloads.contribution
        nothing, count = (memoryview(bytes(form.size)), 1) if is_fused else (form.of_zeros(), self._spec.active_slots)
        self.merge(blank_state(self.layout, self._spec), [nothing] * count, [1 / count] * count)

    def step(self, job: Merge) -> Merged:
        self._before = None
        old = self.state_of(job.fragment, job.values)
        new, result = self.merge(old, job.contributions, job.weights)
        with self._changing:
            self._before = job.values, old
            _, self.momentum[job.fragment], self.error[job.fragment] = new
        return result

    def state_of(self, fragment: int, values: memoryview) -> FragmentState:
        """With the momentum that belongs to these values, even if a newer merge is done but not yet published."""
        with self._changing:
            if self._before and self._before[0] is values:
                return self._before[1]
            return FragmentState(as_values(values), self.momentum[fragment], self.error[fragment])

    def merge(
        self, old: FragmentState, payloads: Sequence[memoryview], weights: Sequence[float]
    ) -> tuple[FragmentState, Merged]:
        """Writes only to new arrays: the old ones may be on their way to an island or a checkpoint."""
        new, update, checksum, (squares, agreeing, lengths) = self._merge(old, payloads, np.array(weights, np.float32))
        share = agreeing / lengths if lengths else 1.0
        router_drift = self._router_drift(old.values, payloads, weights)
        return new, Merged(new.values.data.cast("B"), checksum, update, math.sqrt(squares), share, router_drift)

    def _router_drift(self, values: Values, payloads: Sequence[memoryview], weights: Sequence[float]) -> float | None:
        """The islands' root-mean-square distance from their mean, over the length of the fragment's router rows."""
        index = next((index for index, group in enumerate(self.layout.groups) if group.role == "routers"), None)
        if index is None or not payloads[1:] or not (rows := self.layout.groups[index].of(values)).any():
            return None
        by_island = (self.payloads.contribution.by_group(each)[index] for each in payloads)
        gradients_NRW = np.stack([self._decode(rows, parts) for parts in by_island])
        squares_N = np.sum((gradients_NRW - np.average(gradients_NRW, 0, weights)) ** 2, axis=(1, 2))
        return math.sqrt(np.average(squares_N, 0, weights) / np.sum(rows**2))
