"""Continue a run from its newest checkpoint, or go back to another and set the later ones aside.

examples:
  diloco resume runs/mine
  diloco resume runs/mine topology.count=2 mesh=fsdp_tp
  diloco resume runs/mine train.tokens=5e6
  diloco resume runs/mine --checkpoint 00001-0000004
"""

from diloco_cli.cli.arguments import AMENDING, CHECKPOINT, KEEP_TOKENS, Options
from diloco_cli.cli.config import stored
from diloco_cli.cli.config.overrides import key_of
from diloco_cli.launch.starting import resume
from diloco_cli.spec.checks.changes import resume_problems

ARGUMENTS = *AMENDING, CHECKPOINT, KEEP_TOKENS


def run(options: Options) -> int:
    named = set(map(key_of, options.overrides))
    directory, before, spec = stored.amend(options, resume_problems)
    return resume(directory, before, spec, options.keep_tokens, named, options.checkpoint)
