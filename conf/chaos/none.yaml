# Faults on purpose, to rehearse with. This option has none; the others build on it.
# A fault is {kind, target} and one of at_seconds (since the first step), at_step or at_share (of the budget).
#   kind: kill, preempt, freeze, slow, cut (connections break), mute (they go silent), or lose_host (a kill, after
#         which the host stays away)
#   target: island (a random one), an island's name, or syncer
#   host: which of an island's hosts, counted from 0; without it, a random one
faults: []
every_seconds: null  # mean time between further, random faults of every kind but lose_host; null: none
seconds: 6  # that a fault other than kill and preempt lasts, unless the fault has its own `seconds`
slowdown: 3  # how many times slower a slowed process runs
