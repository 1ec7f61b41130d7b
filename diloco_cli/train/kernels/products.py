"""Matrix products, in the forms that the compilers have quick kernels for.

A CPU's compiler uses its bfloat16 instructions only if the result is float32 and neither side is a transpose.

Shapes: T tokens, and a projection's I inputs and O outputs. A weight `w` is [O, I] if it takes its input last, and
otherwise [I, O].
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

in_float32 = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def rounded(subscripts: str, left: Array, right: Array) -> Array:
    """Returns a product that is summed in float32, and then rounded to the type of its left side."""
    return in_float32(subscripts, left, right).astype(left.dtype)


def project(x_TI: Array, w: Array, takes_input_last: bool) -> Array:
    return x_TI @ (w.T if takes_input_last else w)


@functools.partial(jax.custom_vjp, nondiff_argnums=[2])
def project_on_cpu(x_TI: Array, w: Array, takes_input_last: bool) -> Array:
    """Does what `project` does, with a gradient for the weight that is quicker on one CPU than JAX's own."""
    return _projected(x_TI, w, takes_input_last)


def _projected(x_TI: Array, w: Array, takes_input_last: bool) -> Array:
    return rounded("ti,oi->to" if takes_input_last else "ti,io->to", x_TI, w)


def _forward(x_TI: Array, w: Array, takes_input_last: bool) -> tuple[Array, tuple[Array, Array]]:
    return _projected(x_TI, w, takes_input_last), (x_TI, w)


def _backward(takes_input_last: bool, kept: tuple[Array, Array], dy_TO: Array) -> tuple[Array, Array]:
    x_TI, w = kept
    dx_TI = _projected(dy_TO, w, not takes_input_last)
    dw = over_tokens(dy_TO, x_TI) if takes_input_last else over_tokens(x_TI, dy_TO)
    return dx_TI, dw.astype(w.dtype)


project_on_cpu.defvjp(_forward, _backward)


def over_tokens(left_TM: Array, right_TN: Array) -> Array:
    """Returns `left.mT @ right` in float32. Any leading axes are those of a batch."""
    as_it_stands = functools.partial(in_float32, "...tm,...tn->...mn")
    return jax.lax.platform_dependent(left_TM, right_TN, cpu=_with_a_transposed_copy, default=as_it_stands)


def _with_a_transposed_copy(left_TM: Array, right_TN: Array) -> Array:
    """Suits a CPU's quick kernel, which takes no transposed left side. It copies the side that leaves less to move.

    The barriers keep XLA from undoing that, and the added axis keeps it from seeing the copy as a transpose.
    """
    T, M = left_TM.shape[-2:]
    N = right_TN.shape[-1]
    if T * N + M * N < T * M:
        return _with_a_transposed_copy(right_TN, left_TM).mT
    left_MT = jax.lax.optimization_barrier(left_TM.mT[None])[0]
    return jax.lax.optimization_barrier(in_float32("...mt,...tn->...mn", left_MT, right_TN))
