"""The attention kernel for the device that is really there."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from diloco_cli.errors import InputError, warn
from diloco_cli.spec.kernels import attention_kernels
from diloco_cli.spec.kernels.attention_kernels import Kernel
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.train.kernels import attention
from diloco_cli.train.sharding import mesh_of_one, sharding

_TRIAL_HEADS = 2


def attention_for(spec: RunSpec, declared: Shape, device: Any) -> Kernel:
    """Returns the attention kernel for an island that runs on this device.

    A GPU may be older than the one that its pool names, and what cuDNN takes also depends on its version.
    """
    if device.platform != "gpu":
        return attention_kernels.choose(spec, declared)
    chip = dataclasses.replace(declared.chip, compute_capability=float(device.compute_capability))
    shape = dataclasses.replace(declared, slice=dataclasses.replace(declared.slice, chip=chip))
    kernel = attention_kernels.choose(spec, shape)
    obstacle = attention_kernels.obstacle(spec, kernel, shape)
    if obstacle:
        raise InputError(f"On {device.device_kind}, train.attention={kernel} needs {obstacle}. Use auto.")

    refusal = _refusal_of_any_layer(spec, device) if kernel == "cudnn" else None
    if refusal is None:
        return kernel
    refused = f"On {device.device_kind}, cuDNN refuses this model's attention ({refusal})."
    if spec.train.attention != "auto":
        raise InputError(f"{refused} Use train.attention=auto.")
    warn(f"{refused} train.attention=auto takes blockwise, which gives the same results more slowly.")
    return "blockwise"


def cudnn_refusal(device: Any, length: int, head_size: int, window: int | None, **options: Any) -> str | None:
    """Compiles both passes of the kernel alone, with the compiler's `options`. Returns its objection, if it has one."""
    on_device = sharding(mesh_of_one(device))
    heads = jax.ShapeDtypeStruct((1, length, _TRIAL_HEADS, head_size), jnp.bfloat16, sharding=on_device)
    segments = jax.ShapeDtypeStruct((1, length), jnp.int32, sharding=on_device)

    def both_passes(segments_BL: jax.Array, *qkv: jax.Array) -> Any:
        out, pull_back = jax.vjp(functools.partial(attention.fused, segments_BL=segments_BL, window=window), *qkv)
        return pull_back(out)

    try:
        jax.jit(both_passes).lower(segments, heads, heads, heads).compile(options)
    except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
        return str(error).splitlines()[0].partition(" in external/")[0]
    return None


def _refusal_of_any_layer(spec: RunSpec, device: Any) -> str | None:
    kinds = dict.fromkeys((layer.head_size, layer.window) for layer in spec.model.architecture().attention_layers())
    refusals = (cudnn_refusal(device, spec.train.seq_len, head_size, window) for head_size, window in kinds)
    return next(filter(None, refusals), None)
