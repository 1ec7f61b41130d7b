"""One run through double kills, two minutes with every process frozen, and a minute with a full disk."""

from collections import Counter

from support.command import QUICK
from support.compound_faults import survive


def measure(scratch):
    result, after_sleep = survive(scratch, (*QUICK, "train.min_step_seconds=0.2"), sleep_seconds=120, full_seconds=60)
    yield f"the run {result['state']}; after the freeze: {dict(Counter(each['event'] for each in after_sleep))}"
