"""Brings the state in a checkpoint of an earlier format up to date."""

from msgspec.structs import replace

from diloco_cli.protocol.positions import Positions
from diloco_cli.protocol.state import CoordinatorState, SavedHolding, Snapshot


def with_leased_positions(state: CoordinatorState, block_size: int) -> CoordinatorState:
    """Returns the state with its snapshot's blocks turned into the positions that each island had yet to train on.

    Formats 1 and 2 list the blocks that each island held shortly before a snapshot, and not its positions at it.
    """
    snapshot = state.snapshot
    if snapshot is None or not snapshot.block_holdings:
        return state

    done = state.done(block_size)
    holdings = {}
    for name, old in snapshot.block_holdings.items():
        finished_blocks = old.leased - len(old.blocks)
        trained_sequences = (snapshot.step - old.first_step) * old.batch_size
        used = trained_sequences - finished_blocks * block_size  # of the blocks that it still held, taken in order
        leased = Positions()
        for block in old.blocks:
            start = block * block_size
            cursor = start + max(0, min(used, block_size))
            done.add([(start, cursor)])
            leased.add([(cursor, start + block_size)])
            used -= block_size
        holdings[name] = SavedHolding(old.batch_size, leased.spans)

    state = replace(state, snapshot=Snapshot(snapshot.step, holdings))
    skipped_sequences = round(state.skipped_blocks * block_size)
    return state.with_data(done, state.frontier, block_size, skipped_sequences, padding=0)
