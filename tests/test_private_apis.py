"""These fail when a library changes a private name that we rely on."""

import itertools
import re
import socket
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from hydra.core.plugins import Plugins
from omegaconf import OmegaConf
from orbax.checkpoint._src.multihost import multihost

from diloco_cli import private_apis
from diloco_cli.cli.config import hydra_internals
from diloco_cli.cli.config.compose import compose_unchecked, compose_with_hydra
from diloco_cli.cli.config.merging import merging_once
from support.command import TIMEOUT

PACKAGE = Path(private_apis.__file__).parent


def test_only_two_modules_use_private_names():
    private_module = re.compile(r"\._(src|internal)\b|from [\w.]+\._\w+ import")
    users = {path for path in PACKAGE.rglob("*.py") if private_module.search(path.read_text())}
    assert users == {Path(private_apis.__file__), Path(hydra_internals.__file__)}


def test_orbax_takes_its_timeout_from_where_we_set_it(monkeypatch):
    monkeypatch.setattr(multihost, "_DEFAULT_BARRIER_TIMEOUT", multihost._DEFAULT_BARRIER_TIMEOUT)
    private_apis.set_orbax_barrier_timeout(1233.5)
    assert multihost.coordination_timeout() == 1234


def test_saving_leaves_no_objects_behind(tmp_path):
    """In a process of its own, where no other test's thread allocates any. Unpatched, each save leaves hundreds.

    The first few each add about twenty to bounded caches.
    """
    program = """
import gc, sys
import jax, numpy as np
from diloco_cli.store.checkpointing import orbax_folders
arrays = {f"array_{number}": jax.device_put(np.ones(2)) for number in range(10)}
for number in range(8):
    orbax_folders.write(f"{sys.argv[1]}/{number}", arrays)
    sys._clear_type_cache()  # which keeps the names of attributes
    gc.collect()
    print(sys.getallocatedblocks())
"""
    command = [sys.executable, "-c", program, str(tmp_path)]
    counts = subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT).stdout.split()
    assert statistics.median(int(later) - int(earlier) for earlier, later in itertools.pairwise(counts)) < 50


def test_jax_makes_its_cpu_backend_with_our_collectives():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    program = f"""
import jax
from diloco_cli.private_apis import listen_for_cpu_collectives
address = "{address}"
jax.distributed.initialize(address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address)
listen_for_cpu_collectives("127.0.0.1")
factory = jax._src.xla_bridge._backend_factories["cpu"].factory
print(jax.default_backend(), type(factory.keywords["collectives"]).__name__)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=TIMEOUT)
    assert result.stdout.split() == ["cpu", "CpuCollectives"], result.stderr


def test_hydras_basic_launcher_and_sweeper_are_where_we_look_for_them():
    with compose_with_hydra([], [], None, "config") as config:
        targets = config.hydra.launcher._target_, config.hydra.sweeper._target_
    assert targets == (hydra_internals.BASIC_LAUNCHER, hydra_internals.BASIC_SWEEPER)
    assert hydra_internals.BASIC_LAUNCHER in Plugins.instance().class_name_to_class


def test_values_set_on_a_merged_config_give_what_hydra_composes():
    arguments = ["seed=3", "model=small", "model.layers=2"], ["hydra.job.num=4"], None, "config"
    with merging_once({}):
        shortcut = compose_unchecked(*arguments)
    assert OmegaConf.to_container(shortcut) == OmegaConf.to_container(compose_unchecked(*arguments))


@pytest.mark.slow
def test_lm_eval_reads_a_task_with_what_it_includes_and_imports_nothing(tmp_path):
    pytest.importorskip("lm_eval")
    (tmp_path / "base.yaml").write_text("test_split: test")
    (tmp_path / "mine.yaml").write_text("include: base.yaml\ntask: mine\nprocess_docs: !function absent.process")
    config = private_apis.read_task_file(tmp_path / "mine.yaml")
    assert (config["task"], config["test_split"]) == ("mine", "test")
