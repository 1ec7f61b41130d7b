"""Which experts each token goes to, and the loss that spreads the tokens over them.

Shapes: T tokens, D width, N experts, A of them active for a token, Y layers with experts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.spec.architecture import Backend, Routing

from .settings import DecoderSettings


class RouterUsage(NamedTuple):
    """How often each expert is chosen, and its probability: means over the tokens, for one layer or stacked."""

    chosen_N: Array
    probabilities_N: Array


def route(config: DecoderSettings, backend: Backend, router_ND: Array, x_TD: Array) -> tuple[Array, Array, RouterUsage]:
    """Returns each token's chosen experts, their shares of its output, and the router's usage.

    All of it is computed in float32, since rounding would change choices.
    """
    with jax.default_matmul_precision("highest"):
        x32_TD = backend.shard(x_TD, ("batch", None)).astype(jnp.float32)
        logits_TN = backend.project(x32_TD, router_ND.astype(jnp.float32), takes_input_last=True)
    probabilities_TN = jax.nn.softmax(logits_TN)
    largest_TA, chosen_TA = jax.lax.top_k(jax.lax.stop_gradient(probabilities_TN), config.experts_per_token)
    is_chosen_TAN = jax.nn.one_hot(chosen_TA, len(router_ND))
    shares_TA = _chosen(probabilities_TN, largest_TA, is_chosen_TAN)
    if config.normalize_shares:
        shares_TA /= shares_TA.sum(axis=-1, keepdims=True)
    usage = RouterUsage(backend.mean_over_tokens(is_chosen_TAN.sum(axis=1)), backend.mean_over_tokens(probabilities_TN))
    return chosen_TA, shares_TA, usage


@jax.custom_vjp
def _chosen(probabilities_TN: Array, largest_TA: Array, is_chosen_TAN: Array) -> Array:
    """Returns the largest probabilities, with a gradient that is a product where `top_k`'s own would be a scatter.

    Selecting them by a product too would crash the GPU compiler of JAX 0.12, which turns that into a gather.
    """
    return largest_TA


def _chosen_forward(probabilities_TN: Array, largest_TA: Array, is_chosen_TAN: Array) -> tuple[Array, Array]:
    return largest_TA, is_chosen_TAN


def _chosen_backward(is_chosen_TAN: Array, gradient_TA: Array) -> tuple[Array, None, None]:
    gradient_TN = jnp.sum(is_chosen_TAN * gradient_TA[..., None], axis=1)
    return gradient_TN, None, None


_chosen.defvjp(_chosen_forward, _chosen_backward)


def routing(config: DecoderSettings, usage: RouterUsage) -> Routing:
    """Returns Switch Transformer's balance loss, which is A under an even load, and the load of each expert."""
    chosen_YN, probabilities_YN = usage
    if not config.balance_each_layer:  # as transformers does, pool the layers before the product
        chosen_YN = chosen_YN.mean(axis=0, keepdims=True)
        probabilities_YN = probabilities_YN.mean(axis=0, keepdims=True)
    experts = chosen_YN.shape[1]
    balance = experts * jnp.sum(chosen_YN * probabilities_YN, axis=1).mean()
    return Routing(config.balance_weight * balance, balance, usage.chosen_N / config.experts_per_token)
