"""How a model runs on an island: its shardings, what it keeps for the backward pass, and its attention kernel."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh

from diloco_cli.errors import InputError
from diloco_cli.spec.architecture import LogicalAxes
from diloco_cli.spec.hardware import CHIPS, Chip
from diloco_cli.spec.kernels.attention_kernels import Kernel, query_block
from diloco_cli.train.kernels import attention, context, expansion, experts, keeping, products
from diloco_cli.train.sharding import is_one_cpu, sharding, splitting

_WITHOUT_A_KERNEL = "plain", "blockwise"


@dataclass(frozen=True)
class MeshBackend:
    """Implements the `Backend` that a model is called with, for training on a mesh."""

    mesh: Mesh
    policy: str  # `train.remat`
    kernel: Kernel
    chip: Chip = CHIPS["cpu"]  # the kernels are chosen and sized for this chip
    is_padding_BL: Array | None = None  # of the batch at hand, if it can have any

    def shard(self, x: Array, axes: LogicalAxes) -> Array:
        return jax.lax.with_sharding_constraint(x, sharding(self.mesh, axes))

    def remat(self, layer: Callable[..., Any], /) -> Callable[..., Any]:
        """Wraps a layer as `train.remat` says. With either wrapper, layers that are one function are traced once."""
        if self.policy == "none":
            return jax.jit(layer)
        return jax.checkpoint(layer, policy=keeping.POLICIES[self.policy])

    def as_stored(self, weight: Array, axes: LogicalAxes) -> Array:
        """Pins a layer's weight to its row-major layout, on GPUs that shard it by FSDP.

        A GPU gathers along the outermost axis, and would otherwise transpose all layers at once, ahead of their loop.
        """
        if self.chip.platform != "gpu" or self.is_on_cpu or not splitting(self.mesh, "embed"):
            return weight
        row_major = functools.partial(with_layout_constraint, layouts=Layout(tuple(range(weight.ndim))))
        spec = sharding(self.mesh, axes).spec  # outside shard_map, JAX 0.10 would gather the weight first
        return jax.shard_map(row_major, mesh=self.mesh, in_specs=spec, out_specs=spec)(weight)

    def expanded(self, codes: Array, scales: Array, axes: LogicalAxes, dtype: Any) -> Array:
        """Gathers the codes from the devices that share them by FSDP, which is less to send than their values."""
        gathered = tuple(None if axis == "embed" else axis for axis in axes)
        values = expansion.expanded(self.shard(codes, gathered), self.shard(scales, gathered), dtype)
        return self.shard(values, gathered)

    def positions(self, length: int) -> Array:
        return jnp.arange(length)

    def project(self, x_TI: Array, w: Array, takes_input_last: bool = False) -> Array:
        project = products.project_on_cpu if is_one_cpu(self.mesh) else products.project
        return project(x_TI, w, takes_input_last)

    def mean_over_tokens(self, x_TN: Array) -> Array:
        if self.is_padding_BL is None:
            return x_TN.mean(axis=0)
        is_text_T = ~self.is_padding_BL.ravel()
        return jnp.where(is_text_T[:, None], x_TN, 0).sum(axis=0) / jnp.maximum(1, is_text_T.sum())

    def attend(
        self,
        q_BLHE: Array,
        k_BLKE: Array,
        v_BLKE: Array,
        segments_BL: Array,
        window: int | None,
        cap: float | None = None,
    ) -> Array:
        kernel = self._attention_kernel(window, cap)
        on_each_device = functools.partial(jax.shard_map, mesh=self.mesh, check_vma=False)
        sequences = sharding(self.mesh, ("sequences",)).spec
        if self.mesh.shape["context"] > 1:
            by_token = sharding(self.mesh, ("batch", "heads")).spec
            in_specs = by_token, by_token, by_token, sequences
            attend = on_each_device(
                functools.partial(context.across_devices, kernel), in_specs=in_specs, out_specs=by_token
            )
            flat = (jax.lax.collapse(x, 0, 2) for x in (q_BLHE, k_BLKE, v_BLKE))
            return attend(*flat, segments_BL).reshape(q_BLHE.shape)
        if self.kernel not in _WITHOUT_A_KERNEL:
            # The compiler cannot partition a kernel, and need not: sequences and key/value heads are independent.
            heads = sharding(self.mesh, ("sequences", None, "heads")).spec
            kernel = on_each_device(kernel, in_specs=(heads, heads, heads, sequences), out_specs=heads)
        return kernel(q_BLHE, k_BLKE, v_BLKE, segments_BL)

    def _attention_kernel(self, window: int | None, cap: float | None) -> context.Kernel:
        if self.kernel == "plain":
            return functools.partial(attention.plain, window=window, cap=cap)
        if self.kernel == "blockwise":
            block = query_block(self.mesh.devices.flat[0].platform)
            return functools.partial(attention.blockwise, window=window, cap=cap, block=block)
        if self.kernel == "splash":
            return functools.partial(
                attention.splash, window=window, cap=cap, largest_block=self.chip.splash_block, interpret=self.is_on_cpu
            )
        if cap:
            raise InputError("cuDNN cannot cap attention scores. Use train.attention=blockwise.")
        return functools.partial(attention.fused, window=window)

    def mix_experts(
        self,
        expert: experts.Expert,
        weights: Mapping[str, Array],
        axes: Mapping[str, LogicalAxes],
        x_TD: Array,
        chosen_TA: Array,
        shares_TA: Array,
    ) -> Array:
        """Returns, for each token, the sum of its chosen experts' outputs times their shares.

        The devices along the expert axis pool their tokens, and each adds what its own experts make of them. GPUs
        gather the experts instead, since their kernel costs what the worst load would, which is all the pooled tokens.
        """
        pools_tokens = self.chip.platform != "gpu"
        pooling_axes = splitting(self.mesh, "experts") if pools_tokens else ()
        mlp_axes = splitting(self.mesh, "mlp")
        kernel = self._expert_kernel(experts.count_of(weights))

        def gathered(shard: Array, logical_axes: LogicalAxes) -> Array:
            """Casts a device's shard of a weight and then gathers it. Left to itself, the compiler gathers float32."""
            whole = shard.astype(x_TD.dtype)
            for index, logical in enumerate(logical_axes):
                if logical == "embed" or (logical == "experts" and not pools_tokens):
                    whole = jax.lax.all_gather(whole, splitting(self.mesh, logical), axis=index, tiled=True)
            return whole

        def on_each_device(shards: Mapping[str, Array], *local_tokens: Array) -> Array:
            local_weights = {name: gathered(shard, axes[name]) for name, shard in shards.items()}
            x_TD, chosen_TA, shares_TA = jax.lax.all_gather(local_tokens, pooling_axes, tiled=True)
            first_expert = experts.count_of(local_weights) * jax.lax.axis_index(pooling_axes) if pooling_axes else 0
            y_TD = kernel(expert, local_weights, x_TD, chosen_TA - first_expert, shares_TA)
            return jax.lax.psum(jax.lax.psum_scatter(y_TD, pooling_axes, tiled=True), mlp_axes)

        if self.mesh.size == 1:
            return on_each_device(weights, x_TD, chosen_TA, shares_TA)
        specs = {name: sharding(self.mesh, axes[name]).spec for name in weights}
        batch = sharding(self.mesh, ("batch",)).spec
        mix = jax.shard_map(
            on_each_device, mesh=self.mesh, in_specs=(specs, batch, batch, batch), out_specs=batch, check_vma=False
        )
        return mix(dict(weights), x_TD, chosen_TA, shares_TA)

    def _expert_kernel(self, all_experts: int) -> Callable[..., Array]:
        match self.chip.platform:
            case "tpu":
                return functools.partial(experts.ragged, interpret=self.is_on_cpu)
            case "gpu":
                return experts.tiled
            case _:
                project = products.project_on_cpu if self.is_on_cpu else products.project
                return functools.partial(experts.batched, all_experts=all_experts, project=project)

    @property
    def is_on_cpu(self) -> bool:
        """Whether the mesh's devices are CPUs. They can stand in for any chip, and then interpret a TPU's kernels."""
        return self.mesh.devices.flat[0].platform == "cpu"
