"""Write a model as safetensors, with a config and a tokenizer, for transformers to load. An adapter is
merged into the weights, unless you ask for it alone.

examples:
  diloco export runs/mine exported/
  diloco export runs/mine exported/ --dtype bfloat16
  diloco export runs/tuned adapter/ --adapter
"""

from pathlib import Path

from diloco_cli.cli.arguments import ARCHITECTURE, CHECKPOINT, DTYPE, SOURCE, Argument, Options, flag
from diloco_cli.errors import InputError
from diloco_cli.wording import size

_ADAPTER = flag("--adapter", help="write only the run's adapter, in PEFT's format")
ARGUMENTS = (
    SOURCE,
    Argument("out", metavar="OUT", help="a new or empty folder"),
    _ADAPTER,
    DTYPE,
    CHECKPOINT,
    ARCHITECTURE,
)


def run(options: Options) -> int:
    if "://" in options.out:
        raise InputError(f"{options.out} is a URL. Export to a folder on this machine.")

    # Imported late, so that help does not wait for them.
    from diloco_cli.weights.export import export, export_adapter
    from diloco_cli.weights.source import open_source

    write = export_adapter if options.adapter else export
    written = write(
        open_source(options.source, options.architecture, options.checkpoint),
        Path(options.out).expanduser(),
        options.dtype,
    )
    print(f"Wrote {size(written)} of {options.dtype} {'adapter ' * options.adapter}weights to {options.out}.")
    return 0
