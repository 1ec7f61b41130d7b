# Faults on purpose, to rehearse with. This option has none; the others build on it.
# A fault is {kind, target} and one of at_seconds (since the first step), at_step or at_share (of the budget).
#   kind: kill, preempt, freeze, slow, cut (connections break) or mute (they go silent)
#   target: island (a random one), an island's name, or syncer
faults: []
every_seconds: null  # mean time between further, random faults of every kind; null: none
seconds: 6  # that a freeze, slowdown, cut or mute lasts, unless the fault has its own `seconds`
slowdown: 3  # how many times slower a slowed process runs
