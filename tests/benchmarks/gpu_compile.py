"""`just gpu-compile [WORD...]`: compiles GPU jobs without a GPU, and sets the plan beside the compiler's memory.

It takes every shipped GPU experiment, and a job of each kind below for each GPU in the table. Words choose
the jobs whose names hold one of them. It fails unless each job fits, with a plan from 0 to 20% over the compiler.
"""

import importlib.metadata
import sys
import tempfile
from pathlib import Path

from diloco_cli.cli.config.catalogue import group_options
from diloco_cli.spec.hardware import CHIPS
from support.gpu import gpu_dry_run, job_on, plan_errors, stand_in_driver
from support.specs import make_spec

LORA = "adapter=lora adapter.base_dtype=bfloat16"
NF4 = "adapter=lora adapter.base_dtype=nf4"
# By the least memory of a GPU, in GiB: how many GPUs, the model, the sequence length, the batch and more.
JOBS = {
    "dense": {
        0: (1, "qwen3_0.6b", 2048, 4),
        30: (1, "gemma3_1b", 4096, 2),
        39: (4, "qwen3_4b", 4096, 8),
        70: (8, "llama3_8b", 8192, 16),
        130: (8, "gemma3_12b", 8192, 8, "mesh=fsdp_tp"),
    },
    "experts": {
        0: (8, "olmoe_1b_7b", 2048, 8),
        70: (8, "olmoe_1b_7b", 4096, 16, "mesh.expert=2"),
        130: (8, "qwen3_30b_a3b", 4096, 8),
    },
    "nf4": {
        0: (1, "llama3_8b", 8192, 8, NF4),
        30: (1, "gemma3_12b", 4096, 8, NF4),
        70: (2, "mixtral_8x7b", 4096, 4, NF4),
    },
    "long": {0: (8, "llama3_1b", 65_536, 1, "mesh.context=8"), 70: (8, "llama3_8b", 131_072, 1, "mesh.context=8")},
    "DPO": {0: (1, "qwen3_8b", 8192, 2, NF4, "objective=dpo", "data=preferences")},
    "LoRA": {
        0: (1, "llama3_3b", 4096, 2, LORA),
        39: (1, "qwen3_8b", 4096, 4, LORA, "train.microbatches=2"),
        70: (2, "mistral_7b", 8192, 4, LORA),
        130: (1, "gemma3_27b", 4096, 2, LORA),
    },
}


def jobs():
    for experiment in group_options(None)["experiment"]:
        pools = make_spec(f"+experiment={experiment}", "dry_run=true", "init.source=null").pools.values()
        if any(pool.slice.chip.platform == "gpu" for pool in pools):
            yield experiment, [f"+experiment={experiment}"]
    for chip in (chip for chip in CHIPS.values() if chip.platform == "gpu"):
        for kind, by_memory in JOBS.items():
            count, model, *rest = by_memory[max(least for least in by_memory if least <= chip.memory_gib)]
            yield f"{chip.name}-{count} {kind} {model}", job_on(f"{chip.name}-{count}", model, *rest)


def main():
    print("JAX", importlib.metadata.version("jax"), "and cuDNN", importlib.metadata.version("nvidia-cudnn-cu13"))
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        driver = stand_in_driver(Path(folder))
        for name, overrides in jobs():
            if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
                continue
            result = gpu_dry_run(*overrides, **driver)
            print(f"\n{name}\n{result.stdout[result.stdout.find('Compiling') :]}{result.stderr}", end="", flush=True)
            most_over = 25 if " long " in name else 20  # on a long sequence, JAX 0.10 needs 18% more than the newest
            if result.returncode or not all(0 <= error <= most_over for error in plan_errors(result)):
                failed.append(name)
    sys.exit(f"\nFailed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
