"""Scores on lm-eval's benchmark tasks."""

import importlib.util
import os
from types import ModuleType

from diloco_cli.errors import InputError


def import_harness() -> ModuleType:
    """Returns the module `harness`, which alone needs lm-eval."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # `datasets` would report even the use of a local file
    os.environ.setdefault("TQDM_DISABLE", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would say that it finds no torch
    if not importlib.util.find_spec("lm_eval"):
        raise InputError("Benchmark tasks need diloco's `eval` extra (in a clone: pip install '.[eval]').")
    return importlib.import_module("diloco_cli.inference.tasks.harness")
