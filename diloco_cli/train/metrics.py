"""Turns the metrics that a step has left on the devices into the fields of its event."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from diloco_cli.train.objective import Metrics

Fields = dict[str, Any]
_STEPS_IN_A_LOAD = 20  # every expert's load is reported once in so many steps, as their mean


class MetricReader:
    """Fetches each step's metrics. A scalar is passed on under its own name, so a new one needs no change here."""

    def __init__(self) -> None:
        self._loads: list[NDArray[np.float32]] = []  # of the steps since they were last reported
        self._of_last_update: Metrics = {}

    def read(self, of_gradients: Metrics, of_update: Metrics) -> Fields:
        """Returns the fields for a step's gradients, and for the update of the step before.

        The metrics of an update are reported a step late, so that the host never waits for one.
        """
        values = jax.device_get(of_gradients | self._of_last_update)
        self._of_last_update = of_update
        shares_YN = values.pop("expert_load", None)
        fields = {name: value.item() for name, value in values.items()}
        if not fields.get("untrained_tokens"):
            fields.pop("untrained_tokens", None)  # plain text has none, and its events are shorter without it
        if shares_YN is not None:
            fields |= self._describe_load(shares_YN)
        return fields

    def forget_update(self) -> None:
        self._of_last_update = {}

    def _describe_load(self, shares_YN: NDArray[np.float32]) -> Fields:
        """Returns the busiest expert's load, and now and then every expert's. A load is a multiple of the even one."""
        load_YN = shares_YN * shares_YN.shape[1]
        fields: Fields = {"busiest_expert": float(load_YN.max())}
        self._loads.append(load_YN)
        if len(self._loads) == _STEPS_IN_A_LOAD:
            fields["expert_load"] = np.mean(self._loads, axis=0, dtype=float).round(3).tolist()
            self._loads = []
        return fields
