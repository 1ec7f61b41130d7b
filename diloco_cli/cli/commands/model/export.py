"""`diloco export`."""

from pathlib import Path

from diloco_cli.cli.commands import model
from diloco_cli.errors import InputError

_DESCRIPTION = """\
Write a model as safetensors, with a config and a tokenizer, for transformers to load.

examples:
  diloco export runs/mine exported/
  diloco export runs/mine exported/ --dtype bfloat16"""


def run(arguments: list[str]) -> int:
    parser = model.parser("export", _DESCRIPTION)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    options = parser.parse_args(arguments)
    if "://" in options.out:
        raise InputError(f"{options.out} is a URL. Export to a folder on this machine.")

    # Imported late, so that help does not wait for them.
    from diloco_cli.weights.export import export
    from diloco_cli.weights.source import open_source
    from diloco_cli.wording import size

    written = export(open_source(options.source), Path(options.out).expanduser(), options.dtype)
    print(f"Wrote {size(written)} of {options.dtype} weights to {options.out}.")
    return 0
