"""Whether a function rounds. One that does gives other bits on another device, or once a compiler has fused it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

_ARITHMETIC = {
    *("add", "sub", "mul", "div", "rem", "square", "sqrt", "rsqrt", "cbrt", "pow", "integer_pow"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sinh", "sin", "cos", "erf", "erf_inv"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod"),
}
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def roundings(function: Callable[..., Any], *arguments: Any) -> list[str]:
    """The names of the operations whose result, on these arguments, differs from the one in float64."""
    found: list[str] = []
    _evaluate(jax.make_jaxpr(function)(*arguments), jax.tree.leaves(arguments), found)
    return list(dict.fromkeys(found))


def _evaluate(program: ClosedJaxpr, arguments: Sequence[Any], found: list[str]) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [
            np.asarray(each.val, cast(Any, each.aval).dtype) if isinstance(each, Literal) else values[each]
            for each in variables
        ]

    for step in jaxpr.eqns:
        inputs = read(step.invars)
        name = step.primitive.name
        if name in _CALLS:
            outputs = _evaluate(step.params[_CALLS[name]], inputs, found)
        else:
            result = step.primitive.bind(*inputs, **step.params)
            outputs = result if step.primitive.multiple_results else [result]
            found += _rounding_in(step, inputs, outputs[0])
        values.update(zip(step.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _rounding_in(step: Any, inputs: Sequence[Any], result: Any) -> Iterator[str]:
    name = step.primitive.name
    if name == "dot_general" or name.endswith("callback"):
        yield name  # a TPU multiplies matrices in bf16, and the host's code cannot be seen
    elif name in _ARITHMETIC and jax.numpy.issubdtype(result.dtype, jax.numpy.floating):
        with jax.enable_x64():
            exact = step.primitive.bind(*(np.asarray(each).astype(np.float64) for each in inputs), **step.params)
        if not np.array_equal(np.asarray(exact), np.asarray(result).astype(np.float64), equal_nan=True):
            yield name
