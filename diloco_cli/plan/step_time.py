"""How long an island's step takes, from its arithmetic and its chips' peak."""

from collections.abc import Sequence

from diloco_cli.machine import usable_cores
from diloco_cli.plan import memory
from diloco_cli.spec.algorithm import Muon
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import Weight, trained


class StepTime:
    """Estimates the steps of a run's islands."""

    def __init__(self, spec: RunSpec, weights: Sequence[Weight]) -> None:
        self._spec = spec
        self._trained = trained(weights)
        # These count the parameters that a token uses.
        self.active_trained = sum(map(spec.active_size, self._trained))
        self.active_frozen = sum(map(spec.active_size, weights)) - self.active_trained

    def seconds(self, shape: Shape) -> float:
        spec = self._spec
        flops = shape.batch_size * spec.train.seq_len * self._flops_per_token()
        flops += shape.mesh.data * self._optimizer_flops()  # each replica updates its own copy of the weights
        compute_seconds = flops / self.flops_per_second(shape)
        return spec.simulate.step_seconds or max(compute_seconds, spec.train.min_step_seconds)

    def flops_per_second(self, shape: Shape) -> float:
        """Returns the arithmetic that one island is assumed to reach."""
        return self._peak_flops_per_second(shape) * self._spec.plan.mfu

    def peak_tokens_per_second(self, shape: Shape) -> float:
        """Returns the tokens that one island would train on in a second, at the whole peak of its chips."""
        return self._peak_flops_per_second(shape) / self._flops_per_token()

    def _peak_flops_per_second(self, shape: Shape) -> float:
        chips = shape.chips / memory.sharing(self._spec, shape)
        if shape.chip.platform == "cpu":
            chips = usable_cores() / self._spec.active_slots
        return chips * shape.chip.teraflops * 1e12

    def _flops_per_token(self) -> float:
        length = self._spec.train.seq_len
        flops = 6.0 * self.active_trained + 4.0 * self.active_frozen  # a frozen weight needs no gradient
        attention_flops = 0.0  # of the forward pass
        for layer in self._spec.model.architecture().attention_layers():
            window = min(layer.window or length, length)
            attention_flops += 4 * layer.heads * layer.head_size * window * (1 - window / length / 2)
        if self._spec.objective.reference:
            flops += 2.0 * (self.active_frozen or self.active_trained) + attention_flops
        return flops + 3 * attention_flops

    def _optimizer_flops(self) -> float:
        """Returns the arithmetic of Muon's matrix products. Other optimizers have none."""
        if not isinstance(self._spec.optimizer, Muon):
            return 0.0
        flops = 0.0
        for weight in self._trained:
            if weight.is_hidden_matrix:
                short, long = sorted(weight.shape[-2:])
                flops += Muon.iterations * weight.size * short * (4 + 2 * short / long)
        return flops
