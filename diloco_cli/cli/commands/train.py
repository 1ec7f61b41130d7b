"""Train a model on several islands.

examples:
  diloco train
  diloco train method=streaming compression=int8 topology.count=2
  diloco train data=text data.paths=~/corpus model=small optimizer.lr=2e-3
  diloco train +experiment=smollm2 data.paths=notes.jsonl
  diloco train init.source=Qwen/Qwen3-0.6B data=text data.paths=notes.jsonl
  diloco train --config-dir my_configs +experiment=mine
  diloco train +experiment=gemma12b dry_run=true
  diloco train +experiment=gemma12b +rehearse=cpu
  diloco train -m optimizer.lr=2e-3,8e-3 topology.count=2,4 hydra.sweep.dir=runs/grid
  diloco train --cfg job          (print every key and its value)
"""

import functools
import os
import shlex
import sys

import hydra

from diloco_cli.cli.arguments import COMPOSING, CONFIG_NAME, MULTIRUN, Argument, Options, flag
from diloco_cli.cli.config import site
from diloco_cli.cli.config.catalogue import CONFIG_MODULE, group_options
from diloco_cli.cli.config.compose import compose_spec, using_hydra
from diloco_cli.cli.config.multirun import multirun
from diloco_cli.cli.config.overrides import spelled_for_hydra
from diloco_cli.cli.config.search_path import config_folders, searching_first
from diloco_cli.cli.config.sweep_space import declares_a_sweep
from diloco_cli.errors import InputError, Problems, refuse
from diloco_cli.launch.starting import obstacles, start
from diloco_cli.spec.run import RunSpec

ARGUMENTS = (
    *COMPOSING,
    flag("-h", "--help", help="show this help"),
    MULTIRUN,
    Argument("-j", "--jobs", type=int, default=1, metavar="N", help="points of a sweep at a time; default: 1"),
    Argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and exit"),
)
TAKES_ANY_FLAG = True  # the flags that are not listed here go to Hydra


def run(options: Options) -> int:
    if options.help:
        _print_help(options)
        return 0
    if options.cfg or options.other_flags:
        return _through_hydra(options)
    if options.jobs < 1:
        raise InputError(f"--jobs {options.jobs} must be 1 or more.")
    if options.multirun or declares_a_sweep(options):
        return multirun(options)
    if options.jobs > 1:
        raise InputError("--jobs has an effect only on a sweep. Add -m.")
    return start(_launchable(options))


def _print_help(options: Options) -> None:
    print(options.parser.format_help())
    print("groups (`diloco list` says what each option is):")
    for group, names in group_options(options.config_dir).items():
        print(f"  {group:13}{', '.join(names)}")


def _launchable(options: Options) -> RunSpec:
    """Returns the spec if its run can start, and otherwise raises InputError.

    For a run that is sound but cannot start here, the error also says what can be done with it instead.
    """
    compose = functools.partial(compose_spec, options.overrides, options.config_dir, options.config_name)
    problems = Problems()
    with problems.noting():
        spec = compose()
    if problems:
        try:
            spec = compose(needed=())  # this succeeds if only settings for the launch are wrong
        except InputError:
            raise InputError(*problems) from None

    lacks_launch_settings = bool(problems)
    in_the_way = obstacles(spec)
    if in_the_way or (lacks_launch_settings and not spec.is_on_this_machine):
        problems += in_the_way
        if lacks_launch_settings and spec.platform.has_site_config:
            problems.append(f"A site config in {site.path()} can hold these settings.")
        command = shlex.join(["diloco", "train", *options.arguments])
        problems += ["To try it on this machine:", f"  {command} dry_run=true", f"  {command} +rehearse=cpu"]
    refuse(problems)
    return spec


def _through_hydra(options: Options) -> int:
    """Passes Hydra's informational flags, such as --cfg, to its own entry point, which reads `sys.argv`."""

    # Hydra calls this only if none of its flags has made it print something and stop.
    @hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, version_base="1.3")
    def fail(_: object) -> None:
        raise InputError("Of Hydra's flags, only --cfg, --info, --package and --resolve apply. See `diloco train -h`.")

    spelled = {text: spelled_for_hydra(text) for text in options.overrides if "=" in text}
    sys.argv = ["diloco train", *(spelled.get(text, text) for text in options.arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors, where Hydra would print them and exit with 1
    folders = config_folders(options.overrides, options.config_dir, options.config_name)
    with using_hydra(), searching_first(folders):
        fail()
    return 0
