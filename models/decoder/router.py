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
    """Means over the tokens, for one layer or stacked."""

    chosen_N: Array
    probabilities_N: Array


def route(config: DecoderSettings, backend: Backend, router_ND: Array, x_TD: Array) -> tuple[Array, Array, RouterUsage]:
    """The chosen experts, and their shares of the output. All in float32, since rounding would change choices."""
    with jax.default_matmul_precision("highest"):
        x32_TD = backend.shard(x_TD, ("batch", None)).astype(jnp.float32)
        logits_TN = backend.project(x32_TD, router_ND.astype(jnp.float32).T)
    probabilities_TN = jax.nn.softmax(logits_TN)
    largest_TA, chosen_TA = jax.lax.top_k(jax.lax.stop_gradient(probabilities_TN), config.experts_per_token)
    is_chosen_TAN = jax.nn.one_hot(chosen_TA, len(router_ND))
    shares_TA = _chosen(probabilities_TN, largest_TA, is_chosen_TAN)
    if config.normalize_shares:
        shares_TA /= shares_TA.sum(axis=-1, keepdims=True)
    return chosen_TA, shares_TA, RouterUsage(is_chosen_TAN.sum(axis=1).mean(axis=0), probabilities_TN.mean(axis=0))


@jax.custom_vjp
def _chosen(probabilities_TN: Array, largest_TA: Array, is_chosen_TAN: Array) -> Array:
    """Returns the largest probabilities, with a gradient that is a product where `top_k`'s own would be a scatter.

    Selecting them by a product too would crash the GPU compiler of JAX 0.12, which turns that into a gather.
    """
    return largest_TA


_chosen.defvjp(
    lambda _, largest_TA, is_chosen_TAN: (largest_TA, is_chosen_TAN),
    lambda is_chosen_TAN, gradient_TA: (jnp.sum(is_chosen_TAN * gradient_TA[..., None], axis=1), None, None),
)


def routing(config: DecoderSettings, usage: RouterUsage) -> Routing:
    """Switch Transformer's loss, which is A under an even load. transformers pools the layers before the product."""
    chosen_YN, probabilities_YN = usage if config.balance_each_layer else (x.mean(axis=0, keepdims=True) for x in usage)
    balance = chosen_YN.shape[1] * jnp.sum(chosen_YN * probabilities_YN, axis=1).mean()
    return Routing(config.balance_weight * balance, balance, usage.chosen_N / config.experts_per_token)
