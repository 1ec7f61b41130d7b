"""The global model at the two ends of a syncer's life."""

from typing import Any

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.messages import Copy
from diloco_cli.protocol.state import RestoredState
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.recovery import StartingPoint
from diloco_cli.store.checkpointing.saved_model import model_hash
from diloco_cli.syncer.fused_kernel import checksum_of
from diloco_cli.syncer.merger import Merger, as_values


def restore(checkpoints: Checkpoints, start: StartingPoint, merger: Merger) -> RestoredState:
    """The merger gets its part."""
    name, manifest, state, interventions = start
    fragments = {}
    if name and manifest:
        if (manifest.tensors, len(manifest.revisions)) != (merger.layout.tensors, merger.layout.count):
            raise checkpoints.damaged(name, "it is of another model")
        for index, saved in enumerate(checkpoints.load_fragments(name, manifest)):
            fragments[index] = copy = Copy(index, manifest.revisions[index], payload=saved.values.data.cast("B"))
            if checksum_of(copy.payload) != copy.revision.checksum:
                raise checkpoints.damaged(name, f"fragment {index} does not match its checksum")
            merger.momentum[index], merger.error[index] = saved.momentum, saved.error
    return RestoredState(name, state, fragments, checkpoints.optimizer_states(), interventions)


def closing_figures(coordinator: Coordinator, layout: Layout) -> dict[str, Any]:
    """For the summary."""
    copies = coordinator.replication.copies() if coordinator.replication.complete else ()
    digest = model_hash(layout.by_tensor([as_values(copy.payload) for copy in copies])) if copies else None
    return {"model_hash": digest, "parameters": sum(layout.parameters), "repeated_tokens": coordinator.repeated_tokens}
