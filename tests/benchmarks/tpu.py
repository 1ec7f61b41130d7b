"""`just tpu`: compiles every shipped TPU experiment for its chips. Fails unless each fits, near its estimate."""

import re
import sys

from diloco_cli.cli.config.catalogue import group_options
from diloco_cli.cli.config.compose import compose_spec
from support.tpu import can_compile, tpu_dry_run

TOLERANCE_PERCENT = 20


def uses_tpus(experiment):
    pools = compose_spec([f"+experiment={experiment}"], needed=()).pools.values()
    return any(pool.slice.chip.platform == "tpu" for pool in pools)


if not can_compile():
    sys.exit("This needs `just libtpu`, and `unshare` for a network namespace.")
failed = []
for experiment in filter(uses_tpus, group_options(None)["experiment"]):
    result = tpu_dry_run(f"+experiment={experiment}")
    report = result.stdout[result.stdout.find("Compiling") :]
    print(f"{experiment}\n{report}{result.stderr}", flush=True)
    errors = [abs(int(percent)) for percent in re.findall(r"\(([-+]\d+)%\)", report)]
    if result.returncode or "splash" not in report or max(errors) > TOLERANCE_PERCENT:
        failed.append(experiment)
sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)
