"""`just gpu [PART...] [OVERRIDE...]`: checks this machine's first GPU, and times a step. Fails unless all holds.

Each part runs in a process of its own, and is meant to take under ten minutes.
"""

import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.figures import gaps
from benchmarks.peers import python_with
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.machine import visible_gpus
from diloco_cli.plan.planner import Planner
from diloco_cli.spec.hardware import CHIPS, GIB
from diloco_cli.spec.kernels import attention_kernels
from support.command import Background, diloco, events, train

KERNEL_TOLERANCE = 0.02  # of the norm: bf16 against float32
MEMORY_TOLERANCE = 0.25
STEPS, WARM_UP = 12, 3
SMALL = "+experiment=single_gpu", "model.layers=6", "train.batch_size=8", "eval.count=1", "eval.tokens=8192"
LARGE = (
    *("topology=one_gpu", "topology.pools.gpu.count=1", "data=synthetic", "train.seq_len=2048", "train.steps=1000"),
    *("optimizer=adamw", "optimizer.lr=1e-4"),  # as on PyTorch's side
    *("checkpoint.every_seconds=3600", "eval.count=1"),
)
LARGEST_FIRST = (
    ("model=llama3_1b", "model.scan=false", "train.batch_size=6"),
    ("model=llama3_1b", "train.batch_size=4"),
    ("model=smollm2_360m", "train.batch_size=4"),
)
OVERRIDES = tuple(word for word in sys.argv[1:] if "=" in word)


@functools.cache
def hardware():
    """The overrides that describe the GPU, and the user's own."""
    if any("accelerator=" in override for override in OVERRIDES):
        return OVERRIDES
    if not visible_gpus():
        sys.exit("nvidia-smi shows no GPU.")
    known = [chip.name for chip in CHIPS.values() if chip.matches(visible_gpus()[0])]
    if not known:
        sys.exit("Name this GPU, as in: just gpu topology.pools.gpu.accelerator=a100-1")
    return f"topology.pools.gpu.accelerator={known[0]}-1", *OVERRIDES


@functools.cache
def large_job():
    jobs = ((*LARGE, *model, *hardware()) for model in LARGEST_FIRST)
    return next(job for job in jobs if Planner(compose_spec(job)).plan().fits)


def recovery(scratch):
    """Two islands on one GPU, and one on the CPU. Each compares its anchors with the syncer's after every round."""
    on_cpu = "+topology.pools.cpu={count: 1, accelerator: cpu-1, batch_size: 1}"
    small = "model=tiny", "train.seq_len=128", "train.tokens=6e5", "train.min_step_seconds=0.05"
    kill = "chaos.faults=[{kind: kill, target: island-1, at_share: 0.15}]"
    result = train(run := scratch / "killed", *SMALL[:1], *hardware(), *small, on_cpu, kill)
    (killed,), (recovered, *_) = events(run, "chaos"), events(run, "recovery")
    rounds = [set(each["islands"]) for each in events(run, "round") if each["time"] > recovered["time"]]
    together, mismatches = rounds.count({"island-0", "island-1", "island-2"}), len(events(run, "anchor_mismatch"))
    yield f"{killed['target']} was killed, and merged again after {recovered['seconds']:.1f} s"
    yield f"{together} later rounds had both GPU islands and the CPU's; {mismatches} anchor mismatches in the run"
    yield f"{result['state']}, at a held-out loss of {result['eval_loss']:.2f}"
    assert result["state"] == "finished" and together and not mismatches
    assert result["eval_loss"] < events(run, "step")[0]["loss"] - 1


def smollm2(scratch):
    """Two islands train SmolLM2-135M's architecture from the seed, with offloaded anchors, checkpoints and a kill."""
    job = "topology=one_gpu", "model=smollm2_135m", "train.seq_len=1024", "train.steps=400", "optimizer.lr=1e-3"
    job += ("data.tokenizer=bytes",)
    saving = "train.offload_anchors=true", "checkpoint.every_seconds=10", "train.min_step_seconds=0.2", "eval.count=1"
    kill = "chaos.faults=[{kind: kill, target: island-1, at_share: 0.2}]"
    result = train(run := scratch / "smollm2", *job, *saving, kill, *hardware())
    recovered, *_ = events(run, "recovery")
    saved, mismatches = (len(events(run, kind)) for kind in ("checkpoint", "anchor_mismatch"))
    yield f"merged again after {recovered['seconds']:.1f} s; {saved} checkpoints; {mismatches} anchor mismatches"
    yield f"{result['state']}, at a held-out loss of {result['eval_loss']:.2f}"
    assert result["state"] == "finished" and saved > 1 and not mismatches
    assert result["eval_loss"] < events(run, "step")[0]["loss"] / 2


def replay(scratch):
    """With train.deterministic, a run repeats from its tape, in programs that are compiled afresh."""
    settings = "train.deterministic=true", "train.steps=40", "platform.compile_cache=null"
    result = train(run := scratch / "repeated", *SMALL, *hardware(), *settings)
    replayed = diloco("replay", run)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    again = json.loads((run / "replay/summary.json").read_text())
    yield f"{again['rounds']} rounds; model_hash {result['model_hash'][:12]}, and {again['model_hash'][:12]} replayed"
    assert again["model_hash"] == result["model_hash"]


def speed(scratch):
    """One island and its syncer, through two periods."""
    spec = compose_spec(large_job())
    with Background.train(scratch / "large", *large_job()) as run:
        first, last = (run.until("step", step=step) for step in (12, 60))
    seconds, shape = (last["time"] - first["time"]) / 48, spec.islands[0].shape
    rounds = sum(first["time"] < each["time"] <= last["time"] for each in events(run.directory, "round"))
    yield f"{spec.model.name}, {shape.batch_size} x {spec.train.seq_len}: {seconds:.3f} s a step, in {rounds} rounds"
    yield f"MFU with syncing: {_mfu(spec, seconds):.1%} of {shape.chip.name}'s {shape.chip.teraflops} TFLOP/s"


def pytorch(_):
    """The same model and batch in transformers, compiled, in bf16 and with fused AdamW. Neither side syncs."""
    spec = compose_spec(large_job())
    shape = spec.islands[0].shape
    python = sys.executable if importlib.util.find_spec("torch") else python_with("transformers")
    config = json.dumps(spec.model.architecture().hugging_face_config())
    device = "cuda" if shape.chip.platform == "gpu" else "cpu"
    sizes = map(str, (STEPS, shape.batch_size, spec.train.seq_len))
    printed = subprocess.check_output([python, Path(__file__).with_name("pytorch_gpu_side.py"), config, device, *sizes])
    theirs = statistics.median(gaps([list(map(float, printed.split()))[WARM_UP:]]))
    yield f"PyTorch: {theirs:.3f} s a step, at an MFU of {_mfu(spec, theirs):.1%}"
    ours = statistics.median(_step_seconds(_island(spec).state, spec)[WARM_UP:])
    yield f"diloco: {ours:.3f} s a step, at an MFU of {_mfu(spec, ours):.1%}; {theirs / ours:.2f} times PyTorch's rate"


def memory(_):
    """The same island in this process. A checkpoint's copy leaves the device while it steps and exchanges."""
    spec = compose_spec(large_job())
    island, planned = _island(spec), Planner(spec).plan().pools[0]
    usual = statistics.median(_step_seconds(island.state, spec)[WARM_UP:])
    for which in "first", "second":
        began = time.perf_counter()
        copy = island.state.snapshot(with_params=False)
        _step_seconds(island.state, spec, count=3)
        yield f"the {which} copy delayed the steps by {time.perf_counter() - began - 3 * usual:.3f} s"
        del copy
    for fragment in range(3):
        island.overwrite(fragment, is_exact=False, kept=0.5, payload=island.contribution(fragment)().payload)()
        _step_seconds(island.state, spec, count=1)
    stats = _jax().devices()[0].memory_stats()
    peak, limit = stats["peak_bytes_in_use"], stats["bytes_limit"]
    error = planned.bytes_per_device / peak - 1
    yield f"peak {peak / GIB:.1f} GiB, planned {planned.bytes_per_device / GIB:.1f} ({error:+.0%})"
    yield f"JAX may use {limit / GIB:.1f} GiB, planned {planned.capacity_bytes / GIB:.1f}"
    assert 0 <= error < MEMORY_TOLERANCE and limit > 0.98 * planned.capacity_bytes


def kernels(_):
    """Outputs and gradients in bf16, against plain attention in float32, on packed documents."""
    jax = _jax()
    from diloco_cli.train.kernels import attention

    def attended(kernel, window, segments, *qkv):
        out, pull_back = jax.vjp(lambda *qkv: kernel(*qkv, segments, window), *qkv)
        return [each.astype("float32") for each in (out, *pull_back(jax.numpy.cos(out)))]

    for model, window in ("llama3_1b", None), ("qwen3_0.6b", 300), ("gemma3_1b", 512):
        spec = compose_spec([*LARGE, f"model={model}", *hardware()])
        sizes, keys = spec.model.architecture(), jax.random.split(jax.random.key(0), 4)
        shapes = ((2, 2048, heads, sizes.head_size) for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads))
        q, k, v = (jax.random.normal(key, shape, "bfloat16") for key, shape in zip(keys, shapes, strict=False))
        qkv, segments = (q * sizes.head_size**-0.5, k, v), (jax.random.uniform(keys[3], (2, 2048)) < 0.002).cumsum(1)
        run = jax.jit(attended, static_argnums=(0, 1))
        with jax.default_matmul_precision("highest"):
            expected = run(attention.plain, window, segments, *(each.astype("float32") for each in qkv))
        for name, kernel in {"blockwise": attention.blockwise, "cudnn": attention.fused}.items():
            if obstacle := attention_kernels.obstacle(spec, name, spec.islands[0].shape):
                yield f"{name}, heads of {model}: left out, since it needs {obstacle}"
                continue
            pairs = zip(run(kernel, window, segments, *qkv), expected, strict=True)
            errors = [float(jax.numpy.linalg.norm(a - b) / jax.numpy.linalg.norm(b)) for a, b in pairs]
            yield f"{name}, heads of {model}, window {window}: off by at most {max(errors):.4f}"
            assert all(error < KERNEL_TOLERANCE for error in errors)


def experts(_):
    """The GPU's experts in bf16, against the CPU's form in float32, under an uneven load."""
    jax = _jax()
    from diloco_cli.train.kernels import experts as forms
    from diloco_cli.train.kernels import products

    def expert(w, x, product):
        return product(jax.nn.silu(product(x, w["up"], True)), w["down"], False)

    def mixed(form, routing, *inputs):
        y, pull_back = jax.vjp(lambda w, x: form(expert, w, x, *routing), *inputs)
        return [part.astype("float32") for part in jax.tree.leaves((y, pull_back(jax.numpy.cos(y))))]

    rng = np.random.default_rng(0)
    routing = rng.binomial(15, 0.3, (8192, 4)), rng.random((8192, 4), "f4")
    weights = {name: rng.normal(0, 0.05, (16, 256, 512)).astype("f4") for name in ("up", "down")}
    inputs, run = (weights, rng.normal(size=(8192, 512)).astype("f4")), jax.jit(mixed, static_argnums=0)
    with jax.default_matmul_precision("highest"):
        expected = run(functools.partial(forms.batched, all_experts=16, project=products.project), routing, *inputs)
    found = run(forms.tiled, routing, *jax.tree.map(lambda x: jax.numpy.asarray(x, "bfloat16"), inputs))
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]
    yield f"off by at most {max(errors):.4f}"
    assert max(errors) < KERNEL_TOLERANCE


def anchors(_):
    """Each codec's update, applied on the GPU and on the CPU, over 60 orders of magnitude."""
    jax = _jax()
    from diloco_cli.algorithm.checksum import checksum
    from diloco_cli.algorithm.codecs import DENSE_CODECS, SparseCodec, encode
    from diloco_cli.algorithm.outer import apply_update

    rng = np.random.default_rng(0)
    anchor, change = (rng.normal(size=(2, 4096, 1024)) * 10 ** rng.uniform(-45, 15, (4096, 1))).astype(np.float32)
    for name, codec in (DENSE_CODECS | {"sparse": SparseCodec(256, 16)}).items():
        parts = jax.device_get(jax.jit(functools.partial(encode, codec))(change))
        moved = jax.jit(
            lambda anchor, parts, codec=codec: (new := apply_update(anchor, parts, codec), checksum(new, 0))
        )
        devices = jax.devices()[0], jax.devices("cpu")[0]
        (ours, our_sum), (theirs, their_sum) = (
            jax.device_get(moved(*jax.device_put((anchor, parts), each))) for each in devices
        )
        differing = int(np.sum(ours.view(np.uint32) != theirs.view(np.uint32)))
        yield f"{name}: {differing} of {ours.size:,} values differ; checksums {our_sum:08x} and {their_sum:08x}"
        assert not differing and our_sum == their_sum


def _mfu(spec, seconds):
    shape = spec.islands[0].shape
    return shape.batch_size * spec.train.seq_len / seconds / Planner(spec).step_time.peak_tokens_per_second(shape)


def _island(spec):
    _jax()
    from diloco_cli.train.compile_cache import compile_afresh
    from support.islands import make_anchors

    return make_anchors(spec, compile_afresh)


def _step_seconds(state, spec, count=STEPS):
    batch = np.random.default_rng(0).integers(0, 256, (state.shape.batch_size, spec.train.seq_len + 1), dtype=np.int32)
    ends = [time.perf_counter()]
    for _ in range(count):
        state.step(batch.__getitem__, 1e-4)
        ends.append(time.perf_counter())
    return np.diff(ends)


@functools.cache
def _jax():
    """As an island starts it."""
    import jax

    from diloco_cli.worker.devices import start_single_device

    start_single_device(compose_spec(large_job()))
    return jax


PARTS = {part.__name__: part for part in (kernels, experts, anchors, recovery, smollm2, replay, speed, pytorch, memory)}


def run_part(part):
    print(f"\n{part.__name__}: {part.__doc__}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for line in part(Path(scratch)):
            print(f"  {line}", flush=True)
    print(f"  ({time.monotonic() - began:.0f} s)")


def main():
    os.environ |= {"WANDB_MODE": "disabled", "JAX_PLATFORMS": "cpu"}
    names = [word for word in sys.argv[1:] if word not in OVERRIDES] or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        sys.exit(f"{', '.join(unknown)}: use {', '.join(PARTS)}.")
    hardware()
    if visible_gpus():
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus()[0].name
    if len(names) == 1:
        return run_part(PARTS[names[0]])
    command = sys.executable, "-P", "-m", "benchmarks.gpu"
    failed = [name for name in names if subprocess.run([*command, name, *OVERRIDES]).returncode]
    sys.exit(f"\nFailed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
