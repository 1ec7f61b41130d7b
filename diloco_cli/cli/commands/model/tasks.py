"""`diloco eval --tasks`."""

import json
import sys

from rich.console import Console
from rich.progress import Progress

from diloco_cli.cli.arguments import Options
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.cli.config.overrides import key_of
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import collecting
from diloco_cli.spec.architecture import length_problems, task_problems
from diloco_cli.weights.source import ModelSource

_ALLOWED_KEYS = "eval.fewshot", "eval.task_limit", "train.seq_len"


def score_tasks(source: ModelSource, tokenizer: Tokenizer, options: Options) -> int:
    """Prints the model's scores on the tasks, and returns the exit code."""
    # Imported late, so that help does not wait for JAX.
    from diloco_cli.inference.loaded import load_model
    from diloco_cli.inference.tasks import import_harness
    from diloco_cli.inference.tasks.answering import Answerer
    from diloco_cli.inference.tasks.task_model import TaskModel

    keys = list(map(key_of, options.overrides))
    tasks = tuple(filter(None, map(str.strip, options.tasks.split(","))))
    architecture = source.model.architecture()
    with collecting() as problems:
        problems += (f"{key} has no effect with --tasks." for key in keys if key not in _ALLOWED_KEYS)
        if options.held_out:
            problems.append("--held-out has no effect with --tasks.")
        if not tasks:
            problems.append("--tasks names no task.")
        problems += task_problems(architecture, "--tasks")
        spec = compose_spec(options.overrides)
        context = spec.train.seq_len if "train.seq_len" in keys else source.context
        problems += length_problems(architecture, context, f"train.seq_len={context}")
    settings = with_absolute_paths(spec.eval.model_copy(update={"tasks": tasks}))
    harness = import_harness()
    loaded_tasks = harness.load_tasks(settings.tasks)

    model = TaskModel.on_one_device(load_model(source, options.dtype))
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
        requests = bar.add_task("Requests", total=None)
        answerer = Answerer(
            model, context, report=lambda done, total: bar.update(requests, completed=done, total=total)
        )
        scores = harness.scores(loaded_tasks, answerer, tokenizer, source.stop_tokens(), settings)
    if answerer.warning:
        print(f"{answerer.warning}. train.seq_len sets another.", file=sys.stderr)
    if options.json:
        print(json.dumps({"scores": scores}))
    else:
        print(*(f"{name} {value:.4f}" for name, value in scores.items()), sep="\n")
    return 0
