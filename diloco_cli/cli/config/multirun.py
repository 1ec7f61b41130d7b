"""`diloco train -m`. We launch the points ourselves, and any of Hydra's sweepers may choose them."""

import argparse
import contextlib
import posixpath
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf

from diloco_cli.cli.config import hydra_internals
from diloco_cli.cli.config.compose import using_hydra
from diloco_cli.cli.config.overrides import parse_override
from diloco_cli.cli.config.sweep_space import Composed, Space
from diloco_cli.errors import DilocoError, InputError
from diloco_cli.spec.checks.validation import TO_LAUNCH
from diloco_cli.store.files.location import is_url

_UNSET_DIRECTORY = "runs/${now:%Y-%m-%d_%H-%M-%S}"
Batch = Sequence[Sequence[str]]


def multirun(options: argparse.Namespace) -> int:
    space = Space(options)
    if space.config.hydra.launcher._target_ != hydra_internals.BASIC_LAUNCHER:
        raise InputError("hydra/launcher has no effect. Use --jobs, or platform=slurm or gke.")
    with contextlib.ExitStack() as stack:
        batches = _Batches(space, options.jobs, stack)
        if space.is_a_grid:
            batches.train(space.grid())
        else:
            _follow_sweeper(space, batches)
    return int(batches.has_failures)


class _Batches:
    def __init__(self, space: Space, jobs: int, stack: contextlib.ExitStack) -> None:
        self._space = space
        self._jobs = jobs
        self._stack = stack
        self._train: Callable[[list[Any]], list[Any]] | None = None
        self._root = ""
        self.has_failures = self.has_trained = False
        swept = {parse_override(text).key_or_group for text in space.swept}
        self._each_has_a_directory = "run.dir" in swept or OmegaConf.is_interpolation(space.config.run, "dir")

    def train(self, batch: Batch, first_job: int = 0) -> list[float | None]:
        """Returns the held-out losses."""
        composed = self._space.compose(batch, TO_LAUNCH, first_job)
        from diloco_cli.launch.sweep import Point, Sweep  # late, so that a bad config is refused without waiting

        if self._train is None:
            sweep = Sweep(self._settle_folder(composed[0]), self._jobs, is_search=not self._space.is_a_grid)
            self._train = self._stack.enter_context(sweep).run
        fixed = [parse_override(text).key_or_group for text in self._space.fixed]
        results = self._train(
            [Point(each.varied, [*fixed, *each.varied], each.spec, self._directory_of(each)) for each in composed]
        )
        self.has_failures |= any(each.state == "failed" for each in results)
        self.has_trained = True
        return [each.loss for each in results]

    def _settle_folder(self, first: Composed) -> Path:
        """A `run.dir` that the points share is the folder of their runs."""
        settings = self._space.config.hydra.sweep
        shared = None if self._each_has_a_directory else first.spec.run.dir
        is_unset = OmegaConf.to_container(settings)["dir"] == _UNSET_DIRECTORY  # type: ignore[call-overload,index]
        with using_hydra():
            folder = shared if is_unset and shared and not is_url(shared) else str(settings.dir)
        if is_url(folder):
            raise InputError(f"hydra.sweep.dir={folder} must be a folder on this machine. run.dir may be a URL.")
        path = Path(folder).expanduser()
        settings.dir = str(path).replace("${", r"\${")  # for the sweeper's own files
        self._root = shared or str(path)
        return path

    def _directory_of(self, point: Composed) -> Callable[[int], str]:
        def directory(number: int) -> str:
            if self._each_has_a_directory and point.spec.run.dir:
                return point.spec.run.dir
            hydra = self._space.hydra_config(point.overrides)[0].hydra
            hydra.job.num = hydra.job.id = number
            with using_hydra():
                hydra.job.override_dirname = hydra.job.override_dirname.replace("++", "")
                return posixpath.join(self._root, str(hydra.sweep.subdir))

        return directory


class _Launcher(Launcher):
    batches: ClassVar[_Batches]  # Hydra makes the instance

    def setup(self, **_: Any) -> None:
        pass

    def launch(self, job_overrides: Batch, initial_job_idx: int) -> list[JobReturn]:
        try:
            losses = self.batches.train(job_overrides, initial_job_idx)
        except InputError as error:
            if not self.batches.has_trained:
                raise
            if len(job_overrides) > 1:
                return [self.launch([each], number)[0] for number, each in enumerate(job_overrides, initial_job_idx)]
            print(f"{' '.join(job_overrides[0])} is refused: {error}", file=sys.stderr)
            self.batches.has_failures = True
            losses = [None]
        failure = DilocoError("Too many points have failed for hydra.sweeper.max_failure_rate.")
        return [
            JobReturn(overrides, status=JobStatus.FAILED, _return_value=failure)
            if loss is None
            else JobReturn(overrides, status=JobStatus.COMPLETED, _return_value=loss)
            for overrides, loss in zip(job_overrides, losses, strict=True)
        ]


def _follow_sweeper(space: Space, batches: _Batches) -> None:
    settings = space.config.hydra.sweeper
    plugins = Plugins.instance()
    if settings.get("max_failure_rate") == 0 and not any("max_failure_rate" in text for text in space.of_hydra):
        settings.max_failure_rate = 1.0  # a failed point must not end the rest
    _Launcher.batches = batches
    context = hydra_internals.context_with(_Launcher, space.loader, space.config)
    try:
        sweeper = plugins.instantiate_sweeper(hydra_context=context, task_function=lambda _: None, config=space.config)
        sweeper.sweep(space.swept)
    except (ValueError, HydraException, NotImplementedError) as error:
        raise (DilocoError if batches.has_trained else InputError)(f"The sweeper has given up: {error}") from None
