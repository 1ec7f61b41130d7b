"""`diloco train -m`. We launch the points ourselves, and any of Hydra's sweepers may choose them."""

import argparse
import contextlib
import posixpath
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf

from diloco_cli.cli.config import hydra_internals
from diloco_cli.cli.config.catalogue import group_options
from diloco_cli.cli.config.compose import using_hydra
from diloco_cli.cli.config.overrides import parse_override
from diloco_cli.cli.config.sweep_space import Composed, Space
from diloco_cli.errors import DilocoError, InputError
from diloco_cli.spec.checks.validation import TO_LAUNCH
from diloco_cli.store.files.location import is_url

_UNSET_DIRECTORY = "runs/${now:%Y-%m-%d_%H-%M-%S}"
Batch = Sequence[Sequence[str]]  # the overrides that vary, for each of some points


def multirun(options: argparse.Namespace) -> int:
    """Runs a sweep, and returns the exit code."""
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
    """Trains the batches of points that a sweeper chooses. The sweep's folder is opened for the first of them."""

    def __init__(self, space: Space, jobs: int, stack: contextlib.ExitStack) -> None:
        self._space = space
        self._jobs = jobs
        self._stack = stack
        self._train: Callable[[list[Any]], list[Any]] | None = None
        self._root = ""  # the folder or URL that holds the points' runs
        self.has_failures = False
        self.has_trained = False
        swept = {parse_override(text).key_or_group for text in space.swept}
        self._each_has_a_directory = "run.dir" in swept or OmegaConf.is_interpolation(space.config.run, "dir")
        settings = cast(dict[str, str], OmegaConf.to_container(space.config.hydra.sweep))
        sweeps_files = bool(swept & group_options(space.config_dir).keys())  # any file may name them in its own way
        self._is_named_by_number = settings["subdir"] == "${hydra.job.num}" and not sweeps_files

    def train(self, batch: Batch, first_job: int = 0) -> list[float | None]:
        """Trains each point of the batch, and returns their held-out losses. An unfinished point has None."""
        composed = self._space.compose(batch, TO_LAUNCH, first_job)
        from diloco_cli.launch.sweep import Point, Sweep  # late, so that a bad config is refused without waiting

        if self._train is None:
            sweep = Sweep(self._settle_folder(composed[0]), self._jobs, is_search=not self._space.is_a_grid)
            self._train = self._stack.enter_context(sweep).run
        fixed = [parse_override(text).key_or_group for text in self._space.fixed]
        points = [
            Point(point.varied, [*fixed, *point.varied], point.spec, self._directory_of(point)) for point in composed
        ]
        results = self._train(points)
        self.has_failures |= any(result.state == "failed" for result in results)
        self.has_trained = True
        return [result.loss for result in results]

    def _settle_folder(self, first: Composed) -> Path:
        """Returns the sweep's own folder, and notes where its runs go.

        A `run.dir` that the points share is the folder of their runs. If it is on this machine and `hydra.sweep.dir` is
        unset, it is the sweep's folder too.
        """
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
        """Returns a function that gives a point's directory, once its number in the sweep is known."""

        def directory(number: int) -> str:
            if self._each_has_a_directory and point.spec.run.dir:
                return point.spec.run.dir
            if self._is_named_by_number:  # this spares composing the point again
                return posixpath.join(self._root, str(number))
            config = self._space.hydra_config(point.overrides)
            hydra = config.hydra
            hydra.job.num = number
            hydra.job.id = number
            with using_hydra():
                hydra.job.override_dirname = hydra.job.override_dirname.replace("++", "")
                return posixpath.join(self._root, str(hydra.sweep.subdir))

        return directory


class _Launcher(Launcher):
    """Lets one of Hydra's sweepers train its points through `_Batches`."""

    batches: ClassVar[_Batches]  # set on the class, since Hydra makes the instance

    def setup(self, **_: Any) -> None:
        pass

    def launch(self, job_overrides: Batch, initial_job_idx: int) -> list[JobReturn]:
        """Trains a batch of points. Once any have trained, a point with a bad config fails without ending the sweep."""
        try:
            losses = self.batches.train(job_overrides, initial_job_idx)
        except InputError as error:
            if not self.batches.has_trained:
                raise
            if len(job_overrides) > 1:  # launch them one by one, to find which is refused
                returns = []
                for number, overrides in enumerate(job_overrides, initial_job_idx):
                    returns += self.launch([overrides], number)
                return returns
            print(f"{' '.join(job_overrides[0])} is refused: {error}", file=sys.stderr)
            self.batches.has_failures = True
            losses = [None]
        return [_job_return(overrides, loss) for overrides, loss in zip(job_overrides, losses, strict=True)]


def _job_return(overrides: Sequence[str], loss: float | None) -> JobReturn:
    if loss is None:
        # The sweeper raises this only if it gives up.
        failure = DilocoError("Too many points have failed for hydra.sweeper.max_failure_rate.")
        return JobReturn(overrides, status=JobStatus.FAILED, _return_value=failure)
    return JobReturn(overrides, status=JobStatus.COMPLETED, _return_value=loss)


def _follow_sweeper(space: Space, batches: _Batches) -> None:
    """Lets the configured sweeper, such as Optuna, choose the points."""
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
        error_type = DilocoError if batches.has_trained else InputError
        raise error_type(f"The sweeper has given up: {error}") from None
