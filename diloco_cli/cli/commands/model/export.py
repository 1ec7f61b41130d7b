"""Write a model as safetensors, with a config and a tokenizer, for transformers to load.

examples:
  diloco export runs/mine exported/
  diloco export runs/mine exported/ --dtype bfloat16
"""

from pathlib import Path

from diloco_cli.cli.arguments import ARCHITECTURE, DTYPE, SOURCE, Argument, Options
from diloco_cli.errors import InputError
from diloco_cli.wording import size

ARGUMENTS = SOURCE, Argument("out", metavar="OUT", help="a new or empty folder"), DTYPE, ARCHITECTURE


def run(options: Options) -> int:
    if "://" in options.out:
        raise InputError(f"{options.out} is a URL. Export to a folder on this machine.")

    # Imported late, so that help does not wait for them.
    from diloco_cli.weights.export import export
    from diloco_cli.weights.source import open_source

    written = export(open_source(options.source, options.architecture), Path(options.out).expanduser(), options.dtype)
    print(f"Wrote {size(written)} of {options.dtype} weights to {options.out}.")
    return 0
