"""The coordinator's part in loading, publishing and summing up the global model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from diloco_cli.algorithm.fragments import Layout, Tensor, Values
from diloco_cli.algorithm.portions import Portion
from diloco_cli.errors import DamageError, StorageError
from diloco_cli.protocol.actions import Checkpointed, FinishCheckpoint
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.shard.shard import SyncerShard
from diloco_cli.protocol.state import RestoredState
from diloco_cli.spec.sections import Checkpoint
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.fragment_rows import manifest_of
from diloco_cli.store.checkpointing.migration import with_leased_positions
from diloco_cli.store.checkpointing.recovery import StartingPoint
from diloco_cli.store.checkpointing.saved_model import model_hash
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.syncer.merger import as_values
from diloco_cli.transport.framing import MAX_HEADER_BYTES

_CHUNK_VALUES = MAX_HEADER_BYTES // 8  # float32 values that fill half a message, which leaves room for the rest


def restored_state(checkpoints: Checkpoints, start: StartingPoint, layout: Layout, block_size: int) -> RestoredState:
    """Returns what a coordinator needs of a starting point. Raises if its checkpoint is of another model."""
    name, manifest, state, interventions, evaluated_tokens = start
    if name and manifest and (manifest.tensors, len(manifest.revisions)) != (layout.tensors, layout.count):
        raise checkpoints.damaged(name, "it is of another model")
    state = with_leased_positions(state, block_size)
    revisions = manifest.revisions if manifest else ()
    return RestoredState(name, state, revisions, checkpoints.optimizer_states(), interventions, evaluated_tokens)


def publish(
    saved: FinishCheckpoint,
    shards: Sequence[Portion],
    checkpoints: Checkpoints,
    settings: Checkpoint,
    leadership: Leadership,
) -> Checkpointed:
    """Writes the checkpoint's manifest, unless it is to be discarded, and deletes those that are no longer kept."""
    error = None
    leadership.confirm()
    try:
        if saved.state:
            checkpoints.publish(saved.name, manifest_of(saved, shards))
    except (DamageError, StorageError) as failure:
        error = str(failure)
    try:
        checkpoints.prune(settings, up_to=saved.name)
        return Checkpointed(error, checkpoints.optimizer_states())
    except StorageError as failure:
        return Checkpointed(error or str(failure), {})


def model_chunks(shard: SyncerShard, portion: Portion) -> Iterator[Values]:
    """Yields a shard's rows in chunks, in the order in which the model's hash takes them."""
    for tensor in portion.layout.tensors:
        for fragment in range(portion.layout.count):
            for place in _chunk_places(portion, tensor, fragment):
                yield as_values(shard.rows(fragment).values)[place]


def hash_of_shards(portions: Sequence[Portion], next_chunk: Callable[[int], Values]) -> str:
    """Returns the model's hash. `next_chunk(shard)` gives the next of that shard's `model_chunks`.

    It takes one chunk at a time, so that no process needs room for the whole model.
    """
    layout = portions[0].layout

    def pieces(tensor: Tensor) -> Iterator[Values]:
        for fragment in range(layout.count):
            for shard, portion in enumerate(portions):
                for _ in _chunk_places(portion, tensor, fragment):
                    yield next_chunk(shard)

    return model_hash({tensor.name: pieces(tensor) for tensor in layout.tensors})


def hash_of_only_shard(shard: SyncerShard, portion: Portion) -> str:
    chunks = model_chunks(shard, portion)
    return hash_of_shards([portion], lambda _: next(chunks))


def closing_figures(coordinator: Coordinator, layout: Layout, digest: Callable[[], str | None]) -> dict[str, Any]:
    """Returns what the run's summary says of the final model. `digest` computes the model's hash."""
    has_model = coordinator.replication.complete and coordinator.shards.is_complete
    figures = {"model_hash": digest() if has_model else None, "parameters": sum(layout.parameters)}
    if coordinator.rounds.settled:
        figures["tokens"] = coordinator.ledger.tokens
    return figures


def _chunk_places(portion: Portion, tensor: Tensor, fragment: int) -> Iterator[slice]:
    """Yields where a tensor's rows lie in a portion of a fragment, in slices that each fit into a message."""
    for _, place in portion.rows_of(tensor, fragment):
        for start in range(place.start, place.stop, _CHUNK_VALUES):
            yield slice(start, min(start + _CHUNK_VALUES, place.stop))
