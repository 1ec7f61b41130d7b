"""The syncer's maths on whole fragments, with the outer optimizer's state kept between rounds."""

from collections import defaultdict

import numpy as np

from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.syncer.merger import Merger, blank_state


class WholeMerger(Merger):
    def __init__(self, layout, spec, threads=1):
        super().__init__(payloads := Payloads.of(spec, layout), spec, threads)
        self.layout, self.states = layout, defaultdict(lambda: blank_state(payloads.portion, spec))

    def step(self, fragment, values, payloads, weights=(1.0,)):
        old = self.states[fragment]._replace(values=np.frombuffer(values, np.float32))
        result = self.merge(old, payloads, weights)
        self.states[fragment] = result.state
        return result
