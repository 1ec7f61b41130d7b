"""Which experts each token goes to, and the loss that spreads the tokens over them.

Shapes: T tokens, D width, N experts, A of them active for a token, Y layers with experts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.spec.architecture import Backend, Routing

from .config import DecoderConfig


class RouterUsage(NamedTuple):
    """Means over the tokens, for one layer or stacked."""

    chosen_N: Array
    probabilities_N: Array


def route(config: DecoderConfig, backend: Backend, router_ND: Array, x_TD: Array) -> tuple[Array, Array, RouterUsage]:
    """The chosen experts, and their shares of the output. All in float32, since rounding would change choices."""
    with jax.default_matmul_precision("highest"):
        x32_TD = backend.shard(x_TD, ("batch", None)).astype(jnp.float32)
        logits_TN = backend.project(x32_TD, router_ND.astype(jnp.float32).T)
    probabilities_TN = jax.nn.softmax(logits_TN)
    _, chosen_TA = jax.lax.top_k(jax.lax.stop_gradient(probabilities_TN), config.experts_per_token)
    # A product, where the gradient of a gather would be a scatter.
    is_chosen_TAN = jax.nn.one_hot(chosen_TA, len(router_ND))
    shares_TA = jnp.sum(is_chosen_TAN * probabilities_TN[:, None], axis=-1)
    if config.normalize_shares:
        shares_TA /= shares_TA.sum(axis=-1, keepdims=True)
    return chosen_TA, shares_TA, RouterUsage(is_chosen_TAN.sum(axis=1).mean(axis=0), probabilities_TN.mean(axis=0))


def routing(config: DecoderConfig, usage: RouterUsage) -> Routing:
    """Switch Transformer's loss, which is A under an even load. transformers pools the layers before the product."""
    chosen_YN, probabilities_YN = usage if config.balance_each_layer else (x.mean(axis=0, keepdims=True) for x in usage)
    balance = chosen_YN.shape[1] * jnp.sum(chosen_YN * probabilities_YN, axis=1).mean()
    return Routing(config.balance_weight * balance, balance, usage.chosen_N / config.experts_per_token)
