"""The gap in held-out loss to data-parallel training, by the model's size and the number of islands."""

from benchmarks.losses import TUNED_DATA_PARALLEL, TUNED_DATA_PARALLEL_LR, VIRTUAL, summaries
from support.specs import make_spec

SHAPES = (64, 2), (128, 2), (224, 3)  # width and layers; the first is `tiny`
ISLANDS = 2, 4, 8
GLOBAL_BATCH = 32


def jobs(width, layers):
    """Both sides' rates were tuned on `tiny`, and fall in proportion to the width."""
    model = f"model.width={width}", f"model.mlp_width={3 * width}", f"model.layers={layers}", "seed=1"
    model += f"model.heads={width // 32}", f"model.kv_heads={width // 32}"
    scale = SHAPES[0][0] / width
    yield *TUNED_DATA_PARALLEL, *model, f"optimizer.lr={TUNED_DATA_PARALLEL_LR * scale}"
    for count in ISLANDS:
        islands = f"topology.count={count}", f"train.batch_size={GLOBAL_BATCH // count}"
        yield VIRTUAL, *model, *islands, f"optimizer.lr={make_spec().optimizer.lr * scale}"


def measure(scratch):
    runs = summaries(scratch, [job for shape in SHAPES for job in jobs(*shape)])
    for _ in SHAPES:
        loss = (baseline := next(runs))["eval_loss"]
        gaps = ", ".join(f"{count} islands {next(runs)['eval_loss'] / loss - 1:+.1%}" for count in ISLANDS)
        yield f"{baseline['parameters']:,} parameters: data-parallel {loss:.4f}, {gaps}"
