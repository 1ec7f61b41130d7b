"""`diloco resume`."""

from diloco_cli.cli.arguments import add_keep_tokens, amending
from diloco_cli.cli.config import stored
from diloco_cli.launch.operations import resume
from diloco_cli.spec.checks.changes import resume_problems

_DESCRIPTION = """\
Continue a run from its newest complete checkpoint.

examples:
  diloco resume runs/mine
  diloco resume runs/mine topology.count=2 mesh=fsdp_tp
  diloco resume runs/mine train.tokens=5e6"""


def run(arguments: list[str]) -> int:
    parser = amending("resume", _DESCRIPTION)
    add_keep_tokens(parser)
    options = parser.parse_intermixed_args(arguments)
    return resume(*stored.amend(options, resume_problems), options.keep_tokens)
