# The run goes on while a quorum of islands is left.
on_fault: continue  # continue or stop, when an island is lost
quorum: 1  # K: contributions that a round needs
startup_seconds: 900  # for an island to start and compile
gather_seconds: 30  # that the first island to be ready waits for the rest; blocking methods wait for all
heartbeat_seconds: 20  # of silence before an island counts as lost
progress_seconds: 300  # for one step, before the island counts as stuck
outage_seconds: 300  # that the run waits for a quorum, and an island for the syncer
max_unsynced_periods: 10  # an island waits once it has gone this many periods (H) without an update
max_update_ratio: 100  # a contribution is refused if a value moved by more than this times lr, per step
max_resets: 3  # refused contributions in a row after which an island is dropped
