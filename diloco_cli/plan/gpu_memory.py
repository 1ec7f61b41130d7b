"""What a step needs on one GPU, beside the model's state and its gradients.

The terms are the buffers that XLA allocates. Their factors are fitted so that the sum is never under its figure, which
`just gpu-compile` checks.
"""

import math
from collections.abc import Callable, Sequence

from diloco_cli.spec.algorithm import Muon
from diloco_cli.spec.kernels import attention_kernels
from diloco_cli.spec.kernels.expert_tiles import expert_tiles
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import Weight, trained

# How many copies are live in a layer's backward pass, which is unrolled twice and has the next weights gathered.
_PROJECTION_COPIES = 2.5
_STREAM_COPIES = 5  # of a value for each token and column of the model's width
_WEIGHT_COPIES = 4
_SCORE_COPIES = 3
_EXPERT_ROW_COPIES = 1.5
_TABLE_GRADIENT_COPIES = 1.5
# The same in the loss, and in what a layer keeps.
_STREAM_COPIES_IN_THE_LOSS = 9
_STREAM_COPIES_KEPT = 3.5
_STREAM_COPIES_OF_A_SCANNED_NORM = 4
# And of Muon's matrices in an update.
_MUON_COPIES = 0.75
_MUON_COPIES_ON_A_MESH = 1.75
_SMALL_BUFFERS = 200 * 2**20


class GpuStep:
    """All sizes are in bytes. A step peaks either in the loss or in one layer's backward pass, beside all it keeps."""

    def __init__(self, spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> None:
        self._spec = spec
        self._shape = shape
        self._architecture = spec.model.architecture()
        self._attention = self._architecture.attention_layers()
        self._kernel = attention_kernels.choose(spec, shape)
        self._layers = max(1, len(self._attention))
        self._width = self._architecture.axis_sizes().get("embed", 1)
        self._tokens = shape.sequences_per_device * spec.train.seq_len
        self._value = 2 if shape.compute_dtype == "bfloat16" else 4

        of_the_model = [weight for weight in weights if weight.is_frozen == spec.has_adapter]
        matrices = [weight for weight in of_the_model if weight.is_matrix and not weight.is_embedding]
        self._dense = [weight for weight in matrices if weight.role != "experts"]
        self._experts = [weight for weight in matrices if weight.role == "experts"]
        self._norms = sum(weight.size for weight in of_the_model if not weight.is_matrix) / self._layers / self._width
        self._orthogonalized = sum(w.bytes for w in trained(weights) if w.is_matrix and not w.is_embedding)
        self._table = self._architecture.vocab_size * self._width
        self._vocab_shards = 1 if self._architecture.vocab_size % shape.mesh.tensor else shape.mesh.tensor

    @property
    def activations(self) -> int:
        kept = (self._layers + self._layers_of_an_inner_loop()) * self._kept_by_a_layer()
        return int(max(kept + self._backward_pass(), self._update()) + _SMALL_BUFFERS)

    @property
    def logits(self) -> int:
        """What the loss needs beyond the memory that a layer's backward pass takes later."""
        return int(max(0, self._loss() - self._backward_pass()))

    @property
    def cudnn_workspace(self) -> int:
        """For the backward pass: gradients in float32, and all the scores' if their sums must be repeatable."""
        if self._kernel != "cudnn":
            return 0
        capability = self._shape.chip.compute_capability
        queries = self._tokens * max((layer.heads * layer.head_size for layer in self._attention), default=0)
        workspace = queries * (8 if capability == 9.0 else 12) // self._shape.mesh.tensor
        if self._spec.train.deterministic and int(capability) != 10:
            workspace += 2 * self._scores(self._spec.train.seq_len)
        return workspace

    def _kept_by_a_layer(self) -> float:
        column = self._tokens * self._value
        stream = column * self._width / self._shape.mesh.tensor
        if self._shape.remat == "full":
            return stream
        # The input of the MLP's last projection is made again from the results of those before it.
        dense = column * (self._rows(self._dense) - self._rows(self._dense, max))
        mixed = self._slots * self._value
        experts = mixed * (self._rows(self._experts) - self._rows(self._experts, max) + self._width)
        if self._shape.remat == "projections":
            return dense + experts + _STREAM_COPIES_KEPT * stream
        inner = column * self._rows(self._dense) + mixed * (self._rows(self._experts) + 3 * self._width)
        inner += self._copies_of_experts() + (self._attention_memory() if self._kernel == "plain" else 0)
        if not self._spec.model.settings.get("scan"):
            return inner + (_STREAM_COPIES_KEPT + 1) * stream
        # A scan also stacks the weights as they were cast, and the inner values of activation functions and norms.
        return (
            2 * inner
            + _STREAM_COPIES_OF_A_SCANNED_NORM * self._norms * stream
            + self._weights(self._dense) / self._shape.mesh.fsdp
        )

    def _layers_of_an_inner_loop(self) -> int:
        """Local layers between global ones have a loop inside the scan's, which holds what they keep once more."""
        is_local = [bool(layer.window and layer.window < self._spec.train.seq_len) for layer in self._attention]
        is_nested = self._spec.model.settings.get("scan") and any(is_local) and not all(is_local)
        return sum(is_local) // is_local.count(False) if is_nested else 0

    def _update(self) -> float:
        """Muon orthogonalizes whole matrices, so every device of an island gathers them all."""
        if not isinstance(self._spec.optimizer, Muon):
            return 0
        return self._orthogonalized * (_MUON_COPIES_ON_A_MESH if self._shape.devices > 1 else _MUON_COPIES)

    def _backward_pass(self) -> float:
        column = self._tokens * self._value
        dense = column * (_PROJECTION_COPIES * self._rows(self._dense) + _STREAM_COPIES * self._width)
        dense += _WEIGHT_COPIES * self._weights(self._dense)
        experts = self._slots * self._value * _EXPERT_ROW_COPIES * (self._rows(self._experts, max) + self._width)
        experts += self._copies_of_experts() + _WEIGHT_COPIES * self._weights(self._experts)
        # The table's gradient is reduced while the layers go on.
        reducing = _TABLE_GRADIENT_COPIES * self._table_gradient() if self._shape.devices > 1 else 0
        return dense + experts + self._attention_memory() + reducing

    def _loss(self) -> float:
        chunks = self._spec.loss_chunks(self._shape)
        logits = math.ceil(self._tokens / chunks) * self._architecture.vocab_size / self._vocab_shards
        table = self._table * self._value / self._vocab_shards
        if self._spec.has_adapter and self._shape.mesh.fsdp > 1:
            table += table / self._shape.mesh.fsdp  # a device's own columns, transposed to be gathered
        # A single chunk has freed its float32 logits before the table's gradient is made.
        combine = max if chunks == 1 else sum
        in_float32 = combine([4 * logits, self._table_gradient()])
        return (
            in_float32
            + logits * self._value
            + table
            + _STREAM_COPIES_IN_THE_LOSS * self._tokens * self._value * self._width
        )

    def _attention_memory(self) -> float:
        length = self._spec.train.seq_len
        if self._kernel == "cudnn":
            return self._tokens * length * self._value + self.cudnn_workspace
        queries = min(length, attention_kernels.QUERY_BLOCK) if self._kernel == "blockwise" else length
        return _SCORE_COPIES * 4 * self._scores(queries)

    def _scores(self, queries: int) -> int:
        heads = max((layer.heads for layer in self._attention), default=0)
        return self._tokens * queries * heads // self._shape.mesh.tensor

    def _table_gradient(self) -> float:
        return 0 if self._spec.has_adapter else 4 * self._table / self._vocab_shards

    @property
    def _tiles(self) -> tuple[int, int, int]:
        """The number of experts, the rows of a tile, and the number of spare tiles."""
        count = self._architecture.axis_sizes()["experts"]
        return count, *expert_tiles(self._tokens * getattr(self._architecture, "experts_per_token", 1), count)

    @property
    def _slots(self) -> int:
        """The rows that a layer's experts multiply, padding included."""
        if not self._experts:
            return 0
        count, rows, spares = self._tiles
        return (count + spares) * rows

    def _copies_of_experts(self) -> float:
        if not self._experts:
            return 0
        count, _, spares = self._tiles
        return self._weights(self._experts) * spares / count

    def _rows(self, matrices: Sequence[Weight], combine: Callable[[list[float]], float] = sum) -> float:
        """How many values a layer's matrices have for a token on their sides that are not the model's width."""
        experts = self._architecture.axis_sizes().get("experts", 1)
        sizes = [weight.size / (experts if weight.role == "experts" else 1) for weight in matrices]
        return combine([0.0, *sizes]) / self._width / self._layers / self._shape.mesh.tensor

    def _weights(self, matrices: Sequence[Weight]) -> float:
        """One layer's, as they are multiplied."""
        return sum(weight.size for weight in matrices) * self._value / self._layers / self._shape.mesh.tensor
