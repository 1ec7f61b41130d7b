# No fault on purpose. The other options, which are to rehearse with, build on this one.
# A fault is {kind, target} and one of at_seconds (since the first step), at_step or at_share (of the budget).
#   kind: kill, preempt, freeze, lose_host (a kill, after which the host stays away), cut (connections break), mute
#         (they go silent), slow (stopped and continued from outside), slow_compute, slow_input or slow_link
#   target: island (a random one), an island's name, or syncer
#   host: which of an island's hosts, counted from 0; without it, a random one
faults: []  # planned ones; conf/chaos/none.yaml lists a fault's keys
every_seconds: null  # mean time between further, random kills, preemptions, freezes, slows, cuts and mutes; null: none
seconds: 6  # that a fault other than kill and preempt lasts, unless the fault has its own `seconds`
slowdown: 3  # of a slow fault without its own `slowdown`; slow_link adds this many steps, less one, to a round trip
jitter: 0.0  # standard deviation of each step's train.min_step_seconds, as a share of it
