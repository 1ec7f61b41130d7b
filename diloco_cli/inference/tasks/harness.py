"""Lets lm-eval run its tasks on one of our models."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager

from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import DilocoError, InputError, refuse
from diloco_cli.inference.tasks.answering import Answerer
from diloco_cli.private_apis import read_task_file
from diloco_cli.spec.sections import Eval, is_task_file
from diloco_cli.wording import did_you_mean

_GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "temperature"}
# Other settings of generation change nothing at these values.
_NEUTRAL = {"top_p": 1, "top_k": 0, "num_beams": 1, "repetition_penalty": 1}

logging.getLogger("lm_eval").setLevel(logging.ERROR)


class Tasks(NamedTuple):
    manager: TaskManager
    by_name: dict[str, Any]  # tasks and groups of them


class _Model(TemplateLM):  # type: ignore[misc]
    """Turns lm-eval's requests into tokens, as its own backend for transformers does."""

    def __init__(self, answerer: Answerer, tokenizer: Tokenizer, stop_tokens: Collection[int]) -> None:
        super().__init__()
        self._answerer = answerer
        self._tokenizer = tokenizer.guarding_special_tokens()
        self._stop_tokens = stop_tokens

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode([string])[0].tolist()
        return self._tokenizer.encode_prompt(string)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._answerer.likelihoods([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        pairs = [([self._tokenizer.start], self.tok_encode(request.args[0], False)) for request in requests]
        return [log_prob for log_prob, _ in self._answerer.likelihoods(pairs)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        by_settings = defaultdict[str, list[int]](list)
        for number, request in enumerate(requests):
            by_settings[json.dumps(normalize_gen_kwargs(request.args[1]), sort_keys=True)].append(number)
        answers: dict[int, str] = {}
        for settings, numbers in by_settings.items():
            prompts = [requests[number].args[0] for number in numbers]
            answers.update(zip(numbers, self._generate(prompts, json.loads(settings)), strict=True))
        return [answers[number] for number in range(len(requests))]

    def _generate(self, prompts: Sequence[str], settings: dict[str, Any]) -> list[str]:
        until = [text for text in settings["until"] if text]
        temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0.0

        def is_finished(tokens: list[int]) -> bool:
            text = self._tokenizer.decode(tokens, with_special_tokens=True)
            return tokens[-1] in self._stop_tokens or any(stop in text for stop in until)

        encoded = [self.tok_encode(prompt) for prompt in prompts]
        answers = self._answerer.continuations(encoded, settings["max_gen_toks"], temperature, is_finished)
        return [postprocess_generated_text(self._tokenizer.decode(tokens), until, None) for tokens in answers]


def load_tasks(entries: Sequence[str]) -> Tasks:
    """Loads tasks by their names, files or folders, with their data. Of a group, it returns only the group."""
    paths = [Path(entry) for entry in entries if is_task_file(entry)]
    refuse(f"{path} is no task: there is no such file or folder." for path in paths if not path.exists())
    names = [entry for entry in entries if not is_task_file(entry)]
    folders = [path if path.is_dir() else path.parent for path in paths]
    manager = TaskManager(include_path=folders, include_defaults=bool(names))  # listing its own takes seconds
    refuse(_unknown(name, manager) for name in names if name not in manager.task_index)
    for path in paths:
        own = _defined_in(path, manager)
        if not own:
            raise InputError(_why_no_task(path, manager))
        names += own

    try:
        loaded = manager.load(list(dict.fromkeys(names)))
    except Exception as error:  # those of YAML, templates, datasets and the network
        raise InputError(f"The tasks {', '.join(entries)} cannot be loaded: {error!r}") from None
    refuse(problem for name, task in loaded["tasks"].items() for problem in _problems(name, task))
    in_a_group = {member for members in loaded["group_map"].values() for member in members}
    groups_and_tasks = loaded["groups"] | loaded["tasks"]
    return Tasks(manager, {name: task for name, task in groups_and_tasks.items() if name not in in_a_group})


def _unknown(name: str, manager: TaskManager) -> str:
    problem = f"{name} is not one of lm-eval's tasks."
    if Path(name).is_dir():
        return f"{problem} For the folder, write {name}/."
    return problem + did_you_mean(name, manager.all_tasks, prefix="")


def _why_no_task(path: Path, manager: TaskManager) -> str:
    """Says why lm-eval has passed over a file or a folder, which it does in silence."""
    for file in sorted(path.rglob("*.yaml")) if path.is_dir() else [path]:
        try:
            config = read_task_file(file)
        except Exception as error:  # those of YAML, of its encoding and of the files that it includes
            return f"{file} cannot be read: {error}"
        name = config.get("group") or config.get("task")
        if isinstance(name, str) and name in manager.task_index:
            return f"{file} defines {name}, and so does {manager.task_index[name].yaml_path}. Rename one of them."
    return f"{path} defines no task. That takes a file that ends in .yaml and has a `task` key."


def _defined_in(path: Path, manager: TaskManager) -> list[str]:
    """Returns the groups that a file or a folder defines, and those of its tasks that are in none of them."""
    entries = {
        name: entry
        for name, entry in manager.task_index.items()
        if entry.yaml_path and entry.yaml_path.is_relative_to(path)
    }
    groups = [entry.cfg for name, entry in entries.items() if name in manager.all_groups]
    in_a_group = {member for group in groups for member in _members(group, manager)}
    return [name for name in entries if name not in in_a_group]


def _members(group: dict[str, Any], manager: TaskManager) -> Iterator[str]:
    """Yields the names of a group's members. It may list them by name, with settings, by tag or in an inline group."""
    listed = group.get("task")
    for member in listed if isinstance(listed, list) else []:
        name = member
        if isinstance(member, dict):
            name = member.get("group") or member.get("task")
            yield from _members(member, manager)
        if not isinstance(name, str):
            continue  # lm-eval refuses it when it loads the group
        yield name
        if name in manager.all_tags:
            yield from manager.task_index[name].tags


def _problems(name: str, task: Any) -> list[str]:
    """Returns the reasons why a task cannot be run here."""
    if task.get_config("unsafe_code"):
        return [f"The task {name} runs the code that the model writes. Export the model, and use lm-eval in a sandbox."]
    if task.get_config("output_type") != "generate_until":
        return []
    settings = normalize_gen_kwargs(task.get_config("generation_kwargs"))
    ignored = {"top_p", "top_k"} if not settings["do_sample"] else set()
    return [
        f"The task {name} generates with {key}={value}, and only a temperature is known."
        for key, value in settings.items()
        if key not in _GENERATION_KEYS | ignored and value != _NEUTRAL.get(key)
    ]


def scores(
    tasks: Tasks, answerer: Answerer, tokenizer: Tokenizer, stop_tokens: Collection[int], settings: Eval
) -> dict[str, float]:
    """Runs the tasks, and returns each score as TASK/METRIC, with any filter after a comma.

    A group has its own scores, or else those of its tasks.
    """
    try:
        outcome = lm_eval.simple_evaluate(
            _Model(answerer, tokenizer, stop_tokens),
            tasks=list(tasks.by_name.values()),
            task_manager=tasks.manager,
            num_fewshot=settings.fewshot,
            limit=settings.task_limit,
            bootstrap_iters=0,
            log_samples=False,
            torch_random_seed=None,
        )
    except DilocoError:
        raise
    except Exception as error:  # a task's templates and metrics can raise anything
        raise InputError(f"The tasks {', '.join(settings.tasks)} failed: {error!r}") from None

    def scores_of(name: str) -> dict[str, float]:
        figures = outcome["results"].get(name, {}).items()
        own = {
            f"{name}/{key.removesuffix(',none')}": float(value)
            for key, value in figures
            if "," in key and "_stderr," not in key and isinstance(value, Real)
        }
        members = outcome["group_subtasks"].get(name, ())
        return own or {key: value for member in members for key, value in scores_of(member).items()}

    return {key: value for name in tasks.by_name for key, value in scores_of(name).items()}
