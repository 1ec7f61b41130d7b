"""Every use of a private name of JAX, Orbax or lm-eval. Hydra's are in `cli.config.hydra_internals`."""

import contextlib
import functools
import inspect
import math
import os
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def listen_for_cpu_collectives(host: str) -> None:
    """Makes the collectives between CPU hosts listen on the address `host`.

    Gloo would listen on whatever the machine's name resolves to, and JAX has no public setting for that.
    """
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    factory = functools.partial(xla_bridge.make_cpu_client, collectives=collectives)
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


@contextlib.contextmanager
def constant_cudnn_masks() -> Iterator[None]:
    """Makes JAX treat the masks of cuDNN's attention as constants, inside the block.

    Up to 0.11.0, JAX asks cuDNN for a mask's gradient. That takes gigabytes, and some GPUs refuse it.
    """
    cudnn = _cudnn()
    original = getattr(cudnn, "should_export_dbias", None)
    cudnn.should_export_dbias = lambda *_: False
    try:
        yield
    finally:
        cudnn.should_export_dbias = original


def is_cudnn_attention(primitive: Any, *_: object, **__: object) -> bool:
    """Serves as a policy for `jax.checkpoint` that keeps cuDNN's attention output and its softmax's sums."""
    return primitive is _cudnn()._dot_product_attention_fwd_p_wrapper


def assume_gpu(compute_capability: float) -> None:
    """Lets cuDNN's attention be traced without a GPU. JAX would ask the local GPU for its compute capability."""
    _cudnn().check_compute_capability = lambda least: compute_capability >= float(least)


def leave_cudnn_out() -> None:
    """Gives cuDNN's calls names that XLA does not know, so that it compiles around them without asking cuDNN."""
    name_of = _cudnn().get_custom_call_name
    _cudnn().get_custom_call_name = lambda *args, **kwargs: f"absent{name_of(*args, **kwargs)}"


def _cudnn() -> Any:
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


def set_orbax_barrier_timeout(seconds: float) -> None:
    """Sets how long a save waits for the other hosts. Orbax gives up after five minutes, and has no public setting."""
    from orbax.checkpoint._src.multihost import multihost

    multihost._DEFAULT_BARRIER_TIMEOUT = math.ceil(seconds)


@functools.cache
def stop_orbax_leaks() -> None:
    """Keeps Orbax from leaking memory with each array that it saves.

    tensorstore never frees the JSON that it hands to Python. Orbax asks for two such things with each array: metrics
    that we do not read, and the normal form of a store's spec that is already in normal form.
    """
    import tensorstore
    from orbax.checkpoint._src.serialization import tensorstore_utils

    class Spec(dict[str, Any]):  # tensorstore takes JSON wherever it takes a spec
        to_json = dict.copy

    tensorstore_utils.ts = _with_replaced(
        tensorstore,
        KvStore=_with_replaced(tensorstore.KvStore, Spec=Spec),
        experimental_collect_matching_metrics=lambda _: [],
    )


def _with_replaced(original: object, **attributes: Any) -> Any:
    """Returns a stand-in for a module or class, which has the same attributes apart from the given ones."""
    return types.SimpleNamespace(**dict(inspect.getmembers(original)) | attributes)


@functools.cache
def add_orbax_url_scheme(scheme: str, kvstore: Callable[[str], Any]) -> None:
    """Teaches Orbax the URLs of another scheme. `kvstore` returns tensorstore's spec for such a URL.

    By itself, Orbax hands tensorstore only gs:// and paths on a disk.
    """
    from orbax.checkpoint._src.path import gcs_utils
    from orbax.checkpoint._src.serialization import tensorstore_utils

    prefix = f"{scheme}://"

    def extend(module: Any, name: str, for_scheme: Callable[[str], Any]) -> None:
        original = getattr(module, name)
        setattr(module, name, lambda path: for_scheme(str(path)) if str(path).startswith(prefix) else original(path))

    extend(tensorstore_utils, "_normalize_path", lambda url: prefix + os.path.normpath(url.removeprefix(prefix)))
    extend(tensorstore_utils, "_use_gcs_driver", lambda _: True)
    extend(gcs_utils, "get_kvstore_for_gcs", kvstore)


def read_task_file(file: Path) -> dict[str, Any]:
    """Reads a task's YAML as lm-eval does, with the files that it includes, but imports none of its functions."""
    from lm_eval.tasks._yaml_loader import load_yaml

    return load_yaml(file, resolve_func=False)
