"""`diloco resume`."""

from diloco_cli.cli import stored
from diloco_cli.errors import InputError
from diloco_cli.launch import lifeline
from diloco_cli.launch.prepare import exclusively, reopen
from diloco_cli.launch.supervisor import supervise
from diloco_cli.report import sentences
from diloco_cli.spec.changes import resume_problems
from diloco_cli.store.checkpoints import Checkpoints
from diloco_cli.store.claims import Claims

_DESCRIPTION = """\
Continue a run from its newest complete checkpoint.

examples:
  diloco resume runs/mine
  diloco resume runs/mine topology.count=2 mesh=fsdp_tp
  diloco resume runs/mine train.tokens=5e6"""


def run(arguments: list[str]) -> int:
    parser = stored.parser("resume", _DESCRIPTION)
    parser.add_argument(
        "--keep-tokens", action="store_true", help="use the prepared tokens, whatever became of the text"
    )
    options = parser.parse_intermixed_args(arguments)
    directory, before, spec = stored.amend(options, resume_problems)
    with exclusively(directory):
        directory.withdraw_stop()  # at once: from here on the run looks live, and a new request must stand
        # The children of a supervisor that was killed get some time to save.
        Claims(directory.claims).wait_for_lapse(lifeline.GRACE_SECONDS)
        summary = directory.read_summary()
        newest = next(reversed(Checkpoints(directory.checkpoints).complete().items()), None)
        used = newest[1].memory.tokens if newest else 0
        if summary and summary["state"] == "finished" and spec.budget <= max(used, before.budget):
            if spec != before:
                raise InputError(
                    f"The run has finished. To train on, set train.tokens above {max(used, before.budget)}."
                )
            print(f"The run in {directory.path} has finished. To train on, raise train.tokens.")
            return 0
        spec, introduction = reopen(directory, spec, options.keep_tokens)
        origin = (
            f"checkpoint {newest[0]}, at {sentences.count(used)} tokens"
            if newest
            else "the start: it has no checkpoint"
        )
        return supervise(directory, spec, [*introduction, f"Resuming from {origin}."])
