"""Damages one file of a real run, 500 times over, and fails at a traceback, a wrong model or a run that is stuck."""

from collections import Counter

from support.damage import Specimen

CASES = 500
TRAINS_EVERY = 100


def measure(scratch):
    run, counts = Specimen(scratch, "method=streaming"), Counter()
    for number in range(CASES):
        name, how, is_changed = run.case(number)
        try:
            run.check(name, is_changed, trains=number % TRAINS_EVERY == TRAINS_EVERY // 10)
        except BaseException as error:
            error.add_note(f"Case {number}: {name}, {how}")
            raise
        counts[how] += 1
    yield f"{CASES} cases passed, over {len(run.kinds)} kinds of file: {dict(counts)}"
