"""Write a model as safetensors, with a config and a tokenizer, for transformers to load. An adapter is
merged into the weights, unless you ask for it alone.

examples:
  diloco export runs/mine exported/
  diloco export runs/mine exported/ --dtype bfloat16
  diloco export runs/tuned adapter/ --adapter
"""

from diloco_cli.cli.arguments import ARCHITECTURE, CHECKPOINT, DTYPE, SOURCE, TRUST_CODE, Argument, Options, flag
from diloco_cli.wording import size

_ADAPTER = flag("--adapter", help="write only the run's adapter, in PEFT's format")
ARGUMENTS = (
    SOURCE,
    Argument("out", metavar="OUT", help="a new or empty folder, here or in a bucket"),
    _ADAPTER,
    DTYPE,
    CHECKPOINT,
    ARCHITECTURE,
    TRUST_CODE,
)


def run(options: Options) -> int:
    # Imported late, so that help does not wait for them.
    from diloco_cli.weights.export import export, export_adapter
    from diloco_cli.weights.source import open_source

    source = open_source(options.source, options.architecture, options.checkpoint)
    write = export_adapter if options.adapter else export
    written_bytes = write(source, options.out, options.dtype)
    weights = "adapter weights" if options.adapter else "weights"
    print(f"Wrote {size(written_bytes)} of {options.dtype} {weights} to {options.out}.")
    return 0
