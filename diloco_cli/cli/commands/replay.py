"""Repeat a run from its tape, in one process, and check every round against it. Its summary.json goes to RUN/replay/,
or to run.dir. Exits with 1 at the first round whose checksum differs. A simulated tape has none, and also takes
another model, data, seed, compression or outer optimizer.

examples:
  diloco replay runs/mine
  diloco replay runs/simulated method.merge=mean run.dir=runs/with-the-mean
"""

import functools
import itertools

from diloco_cli.cli.arguments import AMENDING, KEEP_TOKENS, Options, flag
from diloco_cli.cli.config import stored
from diloco_cli.errors import InputError, refuse
from diloco_cli.replay.run import replay
from diloco_cli.spec.checks.changes import replay_problems, tape_problems
from diloco_cli.spec.checks.methods import require_syncer
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Location
from diloco_cli.store.history.tape import read_tape
from diloco_cli.worker.devices import set_up_jax

ARGUMENTS = *AMENDING, KEEP_TOKENS, flag("--keep-going", help="play the whole tape, even if checksums differ")


def run(options: Options) -> int:
    directory = RunDirectory(options.run)
    recorded = directory.read_spec()
    require_syncer(recorded, "has no tape. Training it again repeats it bit for bit")
    if recorded.run.parent:
        raise InputError(
            f"{directory.path} is a branch, whose tape begins at a checkpoint, and a replay begins at the first step. "
            f"Only its parent, {recorded.run.parent.dir}, can be replayed."
        )
    tape = read_tape(directory)
    refuse(tape_problems(tape.specs[-1], recorded))
    forbidden = functools.partial(replay_problems, is_simulated=tape.is_simulated)
    _, _, spec = stored.amend(options, forbidden, needed=["data"])

    default_out = _unused_folder(directory)
    chosen_out = spec.run.dir if spec.run.dir != recorded.run.dir else None
    out = RunDirectory(chosen_out or default_out)
    out.check_unused()

    shapes = [incarnation.setup.shape for incarnation in tape.incarnations.values()]
    set_up_jax(spec, max(shape.devices if shape.chip.platform == "cpu" else 1 for shape in shapes))
    summary = replay(directory, tape, spec, out, options.keep_tokens, options.keep_going)
    print(f"{summary['state'].title()}: {summary['reason']}.")
    print(f"{summary['rounds']:,} rounds, model_hash {summary['model_hash']}. See {out.path}.")
    return int(summary["state"] == "failed")


def _unused_folder(directory: RunDirectory) -> Location:
    """Returns the first of replay, replay-2, replay-3 and so on that is not yet in the run's directory."""
    names = itertools.chain(["replay"], (f"replay-{number}" for number in itertools.count(2)))
    taken = directory.path.entries()
    return directory.path / next(name for name in names if name not in taken)
