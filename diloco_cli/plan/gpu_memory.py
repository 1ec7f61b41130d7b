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
from diloco_cli.spec.weights import FLOAT32_BYTES, VALUE_BYTES, Weight, parameters_in, trained

# How many copies are live in a layer's backward pass, which is unrolled twice and has the next weights gathered.
_PROJECTION_COPIES = 2.5
_STREAM_COPIES = 5  # of a value for each token and column of the model's width
_WEIGHT_COPIES = 4
_SCORE_COPIES = 3
_MASK_COPIES_IN_BLOCKS = 3  # where cuDNN takes a block of queries at a time
_EXPERT_ROW_COPIES = 1.5
_TABLE_GRADIENT_COPIES = 1.5
# How many copies are live in the loss, and in what a layer keeps.
_STREAM_COPIES_IN_THE_LOSS = 9
_STREAM_COPIES_KEPT = 3.5
_STREAM_COPIES_OF_A_SCANNED_NORM = 4
_EXPANDED_COPIES = 1.5  # of a layer's weights, if they are quantized
_MUON_COPIES = 2  # of the matrices that a device orthogonalizes
_SMALL_BUFFERS = 200 * 2**20
_HOPPER = 9.0  # its compute capability
_BLACKWELL = 10  # the major compute capability of those in data centres


class GpuStep:
    """Estimates a step's buffers. All sizes are in bytes.

    A step peaks either in the loss or in one layer's backward pass, beside all that the layers keep. The "stream" is
    the activations between layers, with a value for each token and column of the model's width.
    """

    def __init__(self, spec: RunSpec, shape: Shape, weights: Sequence[Weight]) -> None:
        self._spec = spec
        self._shape = shape
        self._architecture = spec.model.architecture()
        self._attention = self._architecture.attention_layers()
        self._kernel = attention_kernels.choose(spec, shape)
        self._layers = max(1, len(self._attention))
        self._width = self._architecture.axis_sizes().get("embed", 1)
        self._tokens = shape.tokens_per_device(spec.train.seq_len)
        self._value_bytes = VALUE_BYTES[shape.compute_dtype]

        # An adapter's own weights are left out. Under one, the model's weights are the frozen ones.
        model_weights = [weight for weight in weights if weight.is_frozen == spec.has_adapter]
        matrices = [weight for weight in model_weights if weight.is_hidden_matrix]
        self._dense = [weight for weight in matrices if weight.role != "experts"]
        self._experts = [weight for weight in matrices if weight.role == "experts"]
        vector_values = sum(weight.size for weight in model_weights if not weight.is_matrix)
        self._norms_per_layer = vector_values / self._layers / self._width
        self._trained_matrices = [weight for weight in trained(weights) if weight.is_hidden_matrix]
        self._table_values = self._architecture.vocab_size * self._width
        self._vocab_shards = 1 if self._architecture.vocab_size % shape.mesh.tensor else shape.mesh.tensor

    @property
    def activations(self) -> int:
        """The peak of what the layers keep and work with, or that of the update if it is higher."""
        kept = (self._layers + self._layers_of_an_inner_loop()) * self._kept_by_a_layer()
        quantized = [weight for weight in (*self._dense, *self._experts) if weight.quantized_as]
        kept += _EXPANDED_COPIES * self._weights(quantized)
        return int(max(kept + self._backward_pass(), self._update()) + _SMALL_BUFFERS)

    @property
    def logits(self) -> int:
        """The bytes that the loss needs beyond the memory that a layer's backward pass takes later."""
        return int(max(0, self._loss() - self._backward_pass()))

    @property
    def cudnn_workspace(self) -> int:
        """The workspace of cuDNN's backward pass.

        It holds gradients in float32, and those of all the scores if their sums must be repeatable.
        """
        if self._kernel != "cudnn":
            return 0
        capability = self._shape.chip.compute_capability
        query_values = self._tokens * max((layer.heads * layer.head_size for layer in self._attention), default=0)
        bytes_per_value = 8 if capability == _HOPPER else 12
        workspace = query_values * bytes_per_value // self._shape.mesh.tensor
        if self._spec.train.deterministic and int(capability) != _BLACKWELL:
            workspace += 2 * self._scores(attention_kernels.cudnn_queries(self._spec.train.seq_len))
        return workspace

    def _kept_by_a_layer(self) -> float:
        """Returns what one layer keeps for its backward pass, under the island's `train.remat`."""
        column = self._tokens * self._value_bytes  # one value for each token
        stream = column * self._width / self._shape.mesh.tensor
        if self._shape.remat == "full":
            return stream

        expert_column = self._slots * self._value_bytes
        dense_rows = self._rows(self._dense)
        expert_rows = self._rows(self._experts)
        if self._shape.remat == "projections":
            # The input of the MLP's last projection is made again from the results of those before it.
            dense = column * (dense_rows - self._rows(self._dense, combine=max))
            experts = expert_column * (expert_rows - self._rows(self._experts, combine=max) + self._width)
            return dense + experts + _STREAM_COPIES_KEPT * stream

        inner = column * dense_rows + expert_column * (expert_rows + 3 * self._width)
        scores = self._attention_memory() if self._kernel == "plain" else 0
        inner += self._copies_of_experts() + scores
        if not self._spec.model.settings.get("scan"):
            return inner + (_STREAM_COPIES_KEPT + 1) * stream
        # A scan also stacks the weights as they were cast, and the inner values of activation functions and norms.
        norms = _STREAM_COPIES_OF_A_SCANNED_NORM * self._norms_per_layer * stream
        cast_weights = self._weights(self._dense) / self._shape.mesh.column_shards
        return 2 * inner + norms + cast_weights

    def _layers_of_an_inner_loop(self) -> int:
        """Returns how many layers keep their values twice.

        Local layers between global ones have a loop inside the scan's, which holds what they keep once more.
        """
        is_local = [bool(layer.window and layer.window < self._spec.train.seq_len) for layer in self._attention]
        is_nested = self._spec.model.settings.get("scan") and any(is_local) and not all(is_local)
        return sum(is_local) // is_local.count(False) if is_nested else 0

    def _update(self) -> float:
        """Returns what the optimizer's update needs. Muon has a device's share of whole matrices, from every stack."""
        if not isinstance(self._spec.optimizer, Muon):
            return 0
        mesh = self._shape.mesh
        held_values = 0
        for weight in self._trained_matrices:
            matrix_values = math.prod(weight.shape[-2:])
            devices = mesh.column_shards * mesh.tensor * (mesh.expert if weight.role == "experts" else 1)
            held_values += math.ceil(weight.size / matrix_values / devices) * matrix_values
        return _MUON_COPIES * held_values * self._value_bytes

    def _backward_pass(self) -> float:
        """Returns what the backward pass of one layer needs."""
        column = self._tokens * self._value_bytes
        dense = column * (_PROJECTION_COPIES * self._rows(self._dense) + _STREAM_COPIES * self._width)
        dense += _WEIGHT_COPIES * self._weights(self._dense)
        expert_column = self._slots * self._value_bytes
        experts = expert_column * _EXPERT_ROW_COPIES * (self._rows(self._experts, combine=max) + self._width)
        experts += self._copies_of_experts() + _WEIGHT_COPIES * self._weights(self._experts)
        # The table's gradient is reduced while the layers go on.
        reducing = _TABLE_GRADIENT_COPIES * self._table_gradient() if self._shape.devices > 1 else 0
        return dense + experts + self._attention_memory() + reducing

    def _loss(self) -> float:
        """Returns what the loss needs: a chunk of logits, the gathered table and its gradient, and the stream."""
        chunks = self._spec.loss_chunks(self._shape)
        logit_count = math.ceil(self._tokens / chunks) * self._architecture.vocab_size / self._vocab_shards
        table = self._table_values * self._value_bytes / self._vocab_shards
        if self._spec.has_adapter and self._shape.mesh.column_shards > 1:
            table += table / self._shape.mesh.column_shards  # a device's own columns, transposed to be gathered
        float32_logits = FLOAT32_BYTES * logit_count
        # A single chunk has freed its float32 logits before the table's gradient is made.
        table_gradient = self._table_gradient()
        in_float32 = max(float32_logits, table_gradient) if chunks == 1 else float32_logits + table_gradient
        streams = _STREAM_COPIES_IN_THE_LOSS * self._tokens * self._value_bytes * self._width
        return in_float32 + logit_count * self._value_bytes + table + streams

    def _attention_memory(self) -> float:
        length = self._spec.train.seq_len
        if self._kernel == "cudnn":
            queries = attention_kernels.cudnn_queries(length)
            mask = self._shape.sequences_per_device * queries * length * self._value_bytes
            mask *= _MASK_COPIES_IN_BLOCKS if queries < length else 1
            return mask + self.cudnn_workspace
        queries = min(length, attention_kernels.QUERY_BLOCK) if self._kernel == "blockwise" else length
        return _SCORE_COPIES * FLOAT32_BYTES * self._scores(queries)

    def _scores(self, queries: int) -> int:
        """Returns the number of scores on a device, when each sequence has that many queries at once."""
        heads = max((layer.heads for layer in self._attention), default=0)
        return self._tokens * queries * heads // self._shape.mesh.tensor

    def _table_gradient(self) -> float:
        return 0 if self._spec.has_adapter else FLOAT32_BYTES * self._table_values / self._vocab_shards

    @property
    def _tiles(self) -> tuple[int, int, int]:
        """The number of experts, the rows of a tile, and the number of spare tiles."""
        count = self._architecture.axis_sizes()["experts"]
        choices = self._tokens * getattr(self._architecture, "experts_per_token", 1)
        rows, spares = expert_tiles(choices, count)
        return count, rows, spares

    @property
    def _slots(self) -> int:
        """The rows that a layer's experts multiply, padding included."""
        if not self._experts:
            return 0
        count, rows, spares = self._tiles
        return (count + spares) * rows

    def _copies_of_experts(self) -> float:
        """Returns the size of the copies of a layer's expert weights that the spare tiles get."""
        if not self._experts:
            return 0
        count, _, spares = self._tiles
        return self._weights(self._experts) * spares / count

    def _rows(self, matrices: Sequence[Weight], combine: Callable[[list[float]], float] = sum) -> float:
        """Returns the values per token on those sides of a layer's matrices that are not the model's width.

        That is their sum or, with `combine=max`, the largest matrix's alone. One expert counts for all.
        """
        experts = self._architecture.axis_sizes().get("experts", 1)
        sizes = [weight.size / (experts if weight.role == "experts" else 1) for weight in matrices]
        return combine([0.0, *sizes]) / self._width / self._layers / self._shape.mesh.tensor

    def _weights(self, matrices: Sequence[Weight]) -> float:
        """Returns the size of one layer's share of these matrices on a device, in the type that is multiplied."""
        return parameters_in(matrices) * self._value_bytes / self._layers / self._shape.mesh.tensor
