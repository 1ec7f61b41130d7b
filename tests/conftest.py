import gc
import os

import pytest
from hypothesis import settings

# Before JAX is imported.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # halves compile times, which are most of the tests' time

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes compiles the package
# No test may reach W&B, whoever runs it.
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    """Or the collector looks through JAX's millions of objects again and again while the protocol's tests run."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory, pytestconfig):
    """Runs share compiled programs with those of earlier tests, and nothing with the user's own."""
    import jax

    cache, compiled = tmp_path_factory.mktemp("cache"), pytestconfig.cache.mkdir("jax")
    (cache / "diloco").mkdir()
    (cache / "diloco/jax").symlink_to(compiled)
    os.environ.pop("DILOCO_SITE", None)
    os.environ |= {"XDG_CONFIG_HOME": str(cache), "XDG_STATE_HOME": str(cache), "HF_HOME": str(cache)}
    os.environ |= {"XDG_CACHE_HOME": str(cache), "WANDB_CONFIG_DIR": str(cache), "NETRC": str(cache / "netrc")}
    os.environ["WANDB_DATA_DIR"] = str(cache)
    jax.config.update("jax_compilation_cache_dir", str(compiled))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture
def optimizing_compiler():
    """For tests of exact bits, which an optimisation could change, and of large models."""
    import jax

    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
