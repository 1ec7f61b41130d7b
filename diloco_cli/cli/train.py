"""`diloco train`."""

import argparse
import functools
import os
import shlex
import sys

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from diloco_cli.cli import site
from diloco_cli.cli.arguments import composing
from diloco_cli.cli.compose import CONFIG_MODULE, CONFIG_NAME, compose_spec, group_options, to_spec, using_hydra
from diloco_cli.errors import DilocoError, InputError, Problems
from diloco_cli.launch.clusters.choice import scheduler_of
from diloco_cli.launch.devices import cannot_start
from diloco_cli.spec.platforms import Local, Scheduled
from diloco_cli.spec.run import RunSpec

_EXAMPLES = """\
examples:
  diloco train
  diloco train method=streaming compression=int8 topology.count=2
  diloco train data=text data.paths=~/corpus model=small optimizer.lr=2e-3
  diloco train init.source=google/gemma-3-270m data=text data.paths=notes.jsonl optimizer.lr=5e-5
  diloco train --config-dir my_configs +experiment=mine
  diloco train +experiment=gemma12b dry_run=true
  diloco train +experiment=gemma12b +rehearse=cpu
  diloco train -m seed=1,2,3
  diloco train --cfg job          (print every key and its value)

groups:
"""


def run(arguments: list[str]) -> int:
    parser = composing("train", "Train a model on several islands.", add_help=False)
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("-m", "--multirun", action="store_true", help="one run for each combination of values")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and exit")
    options, other_flags = parser.parse_known_intermixed_args(arguments)
    if options.help:
        groups = group_options(options.config_dir).items()
        parser.epilog = _EXAMPLES + "\n".join(f"  {group:13}{', '.join(names)}" for group, names in groups)
        parser.print_help()
        return 0
    if options.multirun or options.cfg or other_flags:
        return _through_hydra(arguments)
    return _train(_launchable(options, arguments))


def _launchable(options: argparse.Namespace, arguments: list[str]) -> RunSpec:
    """Of a run that is sound but cannot start here, says what can be done with it instead."""
    compose = functools.partial(compose_spec, options.overrides, options.config_dir, options.config_name)
    problems = Problems()
    with problems.noting():
        spec = compose()
    if problems:
        try:
            spec = compose(needed=())
        except InputError:
            raise InputError(*problems) from None
    if (obstacles := _obstacles(spec)) or (problems and not isinstance(spec.platform, Local)):
        is_scheduled = isinstance(spec.platform, Scheduled)
        command = shlex.join(["diloco", "train", *arguments])
        problems += [
            *obstacles,
            *([f"A site config in {site.path()} can hold these settings."] if problems and is_scheduled else []),
            "To try it on this machine:",
            f"  {command} dry_run=true",
            f"  {command} +rehearse=cpu",
        ]
    if problems:
        raise InputError(*problems)
    return spec


def _obstacles(spec: RunSpec) -> list[str]:
    if spec.dry_run or (isinstance(spec.platform, Scheduled) and not spec.platform.submit):
        return []
    return cannot_start(spec) if isinstance(spec.platform, Local) else scheduler_of(spec).problems()


def _train(spec: RunSpec) -> int:
    # Imported late, so that a bad config is refused without waiting for them.
    if spec.dry_run:
        from diloco_cli.launch.dry_run import dry_run

        return dry_run(spec)
    if not isinstance(spec.platform, Local):
        from diloco_cli.launch.clusters.submission import launch

        return launch(spec)
    from diloco_cli.launch.prepare import exclusively, prepare
    from diloco_cli.launch.supervisor import supervise

    directory, spec, introduction = prepare(spec)
    with exclusively(directory):
        return supervise(directory, spec, introduction)


def _through_hydra(arguments: list[str]) -> int:
    """Sweeps and Hydra's informational flags go through its own entry point, which reads `sys.argv`."""
    codes = [0]

    @hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, version_base="1.3")
    def train_point(config: DictConfig) -> None:
        if max(codes) > 128:
            return
        try:
            spec = to_spec(config, overrides=list(HydraConfig.get().overrides.task))
            if obstacles := _obstacles(spec):
                raise InputError(*obstacles)
            directory = spec.run.dir or HydraConfig.get().runtime.output_dir
            codes.append(_train(spec.with_values("run", dir=directory)))
        except DilocoError as error:
            print(error, file=sys.stderr)
            codes.append(error.exit_code)

    sys.argv = ["diloco train", *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors, where Hydra would print them and exit with 1
    with using_hydra():
        train_point()
    return max(codes)
