"""`just bench [NAME...]`: prints measurements. Nothing here asserts a time."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

BENCHMARKS = (
    "race",
    "first_run",
    "maxtext",
    "torchft",
    "pytorch",
    "inference",
    "commands",
    "overhead",
    "merging",
    "clients",
    "link",
    "throughput",
    "distance",
    "overlap",
    "goodput",
    "quality",
    "rates",
    "optimizers",
    "adapter_gap",
    "sparse",
    "experts",
    "expert_speed",
    "virtual",
    "continued",
    "tuning",
    "tools",
    "quantized",
    "dpo",
    "dpo_speed",
    "adapters",
    "factors",
    "compression",
    "faults",
    "shards",
    "shard_faults",
    "rejoin",
    "resume",
    "storm",
    "soak",
    "leaks",
    "damage",
    "divergence",
    "faulty_islands",
    "compound",
    "history",
    "operating",
    "shared_cores",
    "stragglers",
    "paper",
    "prediction",
    "report",
    "flagship",
    "size",
    "data",
    "corpus",
    "trillion",
    "tasks",
    "conversations",
    "formats",
)

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
for name in sys.argv[1:] or BENCHMARKS:
    if name not in BENCHMARKS:
        sys.exit(f"{name} is not a benchmark. Use {', '.join(BENCHMARKS)}.")
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for line in module.measure(Path(scratch)):
            print(f"  {line}", flush=True)
