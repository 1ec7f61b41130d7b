"""How a model runs on an island: its shardings, what it keeps for the backward pass, and its attention kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier
from jax.sharding import Mesh

from diloco_cli.errors import InputError
from diloco_cli.spec.architecture import LogicalAxes
from diloco_cli.spec.attention_kernels import Kernel
from diloco_cli.train import attention
from diloco_cli.train.sharding import sharding

_KEPT = {
    "projections": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}
_WITHOUT_A_KERNEL: dict[str, Callable[..., Array]] = {"plain": attention.plain, "blockwise": attention.blockwise}


@dataclass(frozen=True)
class MeshBackend:
    mesh: Mesh
    policy: str  # `train.remat`
    kernel: Kernel

    def shard(self, x: Array, axes: LogicalAxes) -> Array:
        return jax.lax.with_sharding_constraint(x, sharding(self.mesh, axes))

    def remat(self, layer: Callable[..., Array], /) -> Callable[..., Array]:
        """Either way, layers that are the same function are traced once."""
        return jax.jit(layer) if self.policy == "none" else jax.checkpoint(layer, policy=_KEPT[self.policy])

    def positions(self, length: int) -> Array:
        return jnp.arange(length)

    def project(self, x_TI: Array, w_IO: Array) -> Array:
        is_one_cpu = self.mesh.size == 1 and self._is_on_cpu
        return project_on_cpu(x_TI, w_IO) if is_one_cpu else x_TI @ w_IO

    def attend(
        self,
        q_BLHE: Array,
        k_BLKE: Array,
        v_BLKE: Array,
        segments_BL: Array,
        window: int | None,
        cap: float | None = None,
    ) -> Array:
        if self.kernel in _WITHOUT_A_KERNEL:
            return _WITHOUT_A_KERNEL[self.kernel](q_BLHE, k_BLKE, v_BLKE, segments_BL, window, cap)
        if self.kernel == "cudnn":
            if cap:
                raise InputError("cuDNN cannot cap attention scores. Use train.attention=blockwise.")
            kernel = functools.partial(attention.fused, window=window)
        else:
            kernel = functools.partial(attention.splash, window=window, cap=cap, interpret=self._is_on_cpu)  # for tests
        # The compiler cannot partition a kernel, and need not: sequences and key/value heads are independent.
        heads, batch = sharding(self.mesh, ("batch", None, "heads")).spec, sharding(self.mesh, ("batch",)).spec
        on_each_device = jax.shard_map(
            kernel, mesh=self.mesh, in_specs=(heads, heads, heads, batch), out_specs=heads, check_vma=False
        )
        return on_each_device(q_BLHE, k_BLKE, v_BLKE, segments_BL)

    @property
    def _is_on_cpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"


@jax.custom_vjp
def project_on_cpu(x_TI: Array, w_IO: Array) -> Array:
    return x_TI @ w_IO


def _forward(x_TI: Array, w_IO: Array) -> tuple[Array, tuple[Array, Array]]:
    return x_TI @ w_IO, (x_TI, w_IO)


def _backward(kept: tuple[Array, Array], dy_TO: Array) -> tuple[Array, Array]:
    x_TI, w_IO = kept
    is_widening = x_TI.shape[1] <= dy_TO.shape[1]
    return dy_TO @ w_IO.T, _over_tokens(x_TI, dy_TO) if is_widening else _over_tokens(dy_TO, x_TI).T


def _over_tokens(narrow: Array, wide: Array) -> Array:
    """The quick kernel takes no transposed left side, so it gets a real copy. The barriers keep XLA from undoing it."""
    return optimization_barrier(optimization_barrier(narrow.T) @ wide)


project_on_cpu.defvjp(_forward, _backward)
