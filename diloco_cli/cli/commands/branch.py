"""Start a new run from a checkpoint of another, with its optimizers' state and its place in the data. The parent is
only read, and may be live. Beside what a resume can change, a branch can have another mixture, sequence length or RoPE.
Its budget includes the tokens that its parent had trained on.

examples:
  diloco branch runs/main runs/cooled train.tokens=2e9 optimizer.decay_share=0.1
  diloco branch runs/main runs/maths --checkpoint 00001-0000004 'data.paths=[web/,maths/]' 'data.weights=[1,3]'
  diloco branch runs/main runs/long train.seq_len=32768 model.rope_base=5e6 mesh.context=8
"""

from diloco_cli.cli.arguments import AMENDING, CHECKPOINT, KEEP_TOKENS, RUN, Argument, Options
from diloco_cli.cli.config import stored
from diloco_cli.cli.config.overrides import key_of
from diloco_cli.errors import refuse
from diloco_cli.launch.branching import Branch
from diloco_cli.launch.starting import obstacles, start
from diloco_cli.spec.checks.changes import branch_problems
from diloco_cli.spec.data import stages_of
from diloco_cli.store.directory import RunDirectory

_NEW = Argument("new", metavar="NEW", help="the branch's directory")
ARGUMENTS = RUN, _NEW, *(argument for argument in AMENDING if argument is not RUN), CHECKPOINT, KEEP_TOKENS


def run(options: Options) -> int:
    named = set(map(key_of, options.overrides))
    has_stages = stages_of(RunDirectory(options.run).read_settings().data)
    if has_stages and "data.weights" in named and "data.stages" not in named:
        options.overrides = [*options.overrides, "data.stages=[]"]  # one that has begun would replace those weights
    parent, before, spec = stored.amend(options, branch_problems)
    branch = Branch(parent, before, named, options.checkpoint, options.keep_tokens)
    spec = branch.spec_in(options.new, spec)
    refuse(obstacles(spec))
    return start(spec, branch.prepare)
