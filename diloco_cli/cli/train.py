"""`diloco train`."""

import argparse
import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from diloco_cli.cli.compose import CONFIG_MODULE, CONFIG_NAME, compose_spec, group_options, to_spec, using_hydra
from diloco_cli.errors import DilocoError
from diloco_cli.spec.run import RunSpec

_EXAMPLES = """\
examples:
  diloco train
  diloco train method=streaming compression=int8 topology.count=2
  diloco train data=text data.paths=~/corpus model=small optimizer.lr=2e-3
  diloco train --config-dir my_configs +experiment=mine
  diloco train -m seed=1,2,3
  diloco train --cfg job          (print every key and its value)

groups:
"""


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "diloco train",
        description="Train a model on several islands.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("overrides", nargs="*", help="group=option or key=value, in Hydra's syntax")
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own configs")
    parser.add_argument("-cn", "--config-name", default=CONFIG_NAME, metavar="NAME", help="the top config file")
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
    return _train(compose_spec(options.overrides, options.config_dir, options.config_name))


def _train(spec: RunSpec) -> int:
    # Imported late, so that a bad config is refused without waiting for them.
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
            spec = to_spec(config)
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
