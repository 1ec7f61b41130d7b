"""Continue a run from its newest complete checkpoint.

examples:
  diloco resume runs/mine
  diloco resume runs/mine topology.count=2 mesh=fsdp_tp
  diloco resume runs/mine train.tokens=5e6
"""

from diloco_cli.cli.arguments import AMENDING, KEEP_TOKENS, Options
from diloco_cli.cli.config import stored
from diloco_cli.cli.config.overrides import key_of
from diloco_cli.launch.operations import resume
from diloco_cli.spec.checks.changes import resume_problems

ARGUMENTS = *AMENDING, KEEP_TOKENS


def run(options: Options) -> int:
    return resume(*stored.amend(options, resume_problems), options.keep_tokens, set(map(key_of, options.overrides)))
