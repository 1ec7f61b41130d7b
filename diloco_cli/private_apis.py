"""Every use of a private name of JAX or Orbax. Hydra's are in `cli.config.hydra_internals`."""

import functools
import math


def listen_for_cpu_collectives(host: str) -> None:
    """Gloo would listen on whatever the machine's name resolves to, and JAX has no public setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    factory = functools.partial(xla_bridge.make_cpu_client, collectives=collectives)
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def set_orbax_barrier_timeout(seconds: float) -> None:
    """How long a save waits for the other hosts. Orbax gives up after five minutes, and has no public setting."""
    from orbax.checkpoint._src.multihost import multihost

    multihost._DEFAULT_BARRIER_TIMEOUT = math.ceil(seconds)
