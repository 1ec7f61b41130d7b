"""Three islands, paced at 0.1 s, that train the default job through a delay line, each over a link of its own."""

import contextlib
import os
import statistics

from benchmarks.delay_line import DelayLine
from benchmarks.figures import gaps, step_times
from diloco_cli.launch.preparation.opening import prepare
from support.command import Background, diloco, events, summary
from support.specs import make_spec

JOB = "topology.count=3", "train.min_step_seconds=0.1", "wandb.mode=disabled"
SEEDS = range(int(os.environ.get("DILOCO_BENCH_SEEDS", 2)))
UNEVEN = [(5, 10), (80, 10), (250, 1)]
# Each island's round trip in ms and rate in Mbit/s, and by how much the round trips grow halfway through.
CASES = {
    "no delay": ([(0, None)] * 3, 1),
    "150 ms": ([(150, None)] * 3, 1),
    "300 ms": ([(300, None)] * 3, 1),
    "20 ms, at 0.5 Mbit/s": ([(20, 0.5)] * 3, 1),
    "5, 80 and 250 ms, at 10, 10 and 1 Mbit/s": (UNEVEN, 1),
    "100 ms, then 300": ([(100, None)] * 3, 3),
}


def train(directory, links, growth, *overrides):
    _, spec, _ = prepare(make_spec(f"run.dir={directory}", "network.host=0.0.0.0", *JOB, *overrides))
    with DelayLine() as line, contextlib.ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(Background(directory, *arguments, prefix=line.prefix))

        def shape(factor):
            for number, (rtt_ms, mbps) in enumerate(links):
                line.shape(number + 2, factor * rtt_ms, mbps)

        shape(1)
        syncer = start("syncer", directory)
        port = syncer.until("syncer_started")["address"].rpartition(":")[2]
        for number, island in enumerate(spec.islands):
            start("island", directory, f"--name={island.name}", f"--syncer=127.0.0.{number + 2}:{port}")
        syncer.until("step", step=spec.budget // (2 * len(links) * spec.train.batch_size * spec.train.seq_len))
        shape(growth)
        assert syncer.wait() == 0, syncer.output
    return summary(directory) | {"step": statistics.mean(gaps(step_times(directory).values()))}


def described(directory, result):
    schedule, blamed = events(directory, "schedule")[-1], {each["cause"] for each in events(directory, "straggler")}
    return (
        f"{result['kept_share']:.1%} kept, {result['islands_per_round']:.2f} islands a round, overlap "
        f"{schedule['overlap']}, period {schedule['period']}, stragglers: {', '.join(blamed) or 'none'}"
    )


def forced_overlap(directory):
    job = *JOB, "method.overlap=2"
    plan = diloco("plan", *job, "topology.link_rtt_ms=300").stdout
    yield f"method.overlap=2 at 300 ms: {' '.join(plan[plan.index('Warning') :].split())}"
    with DelayLine() as line, Background(directory, "train", f"run.dir={directory}", *job, prefix=line.prefix) as run:
        line.shape(rtt_ms=300)
        warning = run.until("warning")
        yield f"after {warning['time'] - run.until('training_began')['time']:.0f} s of the run: {warning['message']}"


def measure(scratch):
    for seed in SEEDS:
        near = None
        for number, (name, case) in enumerate(CASES.items()):
            result = train(directory := scratch / f"{seed}-{number}", *case, f"seed={seed}")
            near = near or result
            yield (
                f"seed {seed}, {name}: {described(directory, result)}; {near['step'] / result['step']:.1%} of the step "
                f"rate; loss {result['eval_loss']:.4f} ({result['eval_loss'] / near['eval_loss'] - 1:+.2%})"
            )
    replayed = diloco("replay", directory).returncode == 0 and summary(directory / "replay")["model_hash"]
    yield f"a replay of the last has {'the same' if replayed == result['model_hash'] else 'ANOTHER'} model_hash"
    result = train(directory := scratch / "narrow", UNEVEN, 1, "compression=none", "train.steps=400")
    yield f"the uneven links with compression=none, which needs 1.6 Mbit/s: {described(directory, result)}"
    yield from forced_overlap(scratch / "forced")
