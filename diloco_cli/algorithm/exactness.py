"""Finds where a function rounds. One that does can give other bits on another device, or after a compiler's fusion."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

_ARITHMETIC = {
    *("add", "sub", "mul", "div", "rem", "square", "sqrt", "rsqrt", "cbrt", "pow", "integer_pow"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sinh", "sin", "cos", "erf", "erf_inv"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod"),
}
# The primitives that call another program, each with the name of the parameter that holds that program.
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def roundings(function: Callable[..., Any], *arguments: Any) -> list[str]:
    """Returns the names of the operations whose result, on these arguments, differs from the one in float64."""
    found: list[str] = []
    program = jax.make_jaxpr(function)(*arguments)
    _evaluate(program, jax.tree.leaves(arguments), found)
    return list(dict.fromkeys(found))


def _evaluate(program: ClosedJaxpr, arguments: Sequence[Any], found: list[str]) -> list[Any]:
    """Runs a program one operation at a time, and returns its outputs. Adds the operations that round to `found`."""
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return np.asarray(variable.val, cast(Any, variable.aval).dtype)
        return values[variable]

    for equation in jaxpr.eqns:
        inputs = [read(variable) for variable in equation.invars]
        name = equation.primitive.name
        if name in _CALLS:
            outputs = _evaluate(equation.params[_CALLS[name]], inputs, found)
        else:
            result = equation.primitive.bind(*inputs, **equation.params)
            outputs = result if equation.primitive.multiple_results else [result]
            if _rounds(equation, inputs, outputs[0]):
                found.append(name)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _rounds(equation: Any, inputs: Sequence[Any], result: Any) -> bool:
    """Returns whether an operation has rounded its result, or has to be assumed to."""
    name = equation.primitive.name
    if name == "dot_general" or name.endswith("callback"):
        return True  # a TPU multiplies matrices in bf16, and the host's code cannot be seen
    if name not in _ARITHMETIC or not jax.numpy.issubdtype(result.dtype, jax.numpy.floating):
        return False
    with jax.enable_x64():
        wide_inputs = [np.asarray(array).astype(np.float64) for array in inputs]
        exact = equation.primitive.bind(*wide_inputs, **equation.params)
    return not np.array_equal(np.asarray(exact), np.asarray(result).astype(np.float64), equal_nan=True)
