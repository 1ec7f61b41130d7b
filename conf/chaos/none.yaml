# Injects no faults. The other options in this group inject faults for testing, and extend this file.
# A fault has a kind, a target and one of at_seconds (since the first step), at_step or at_share (of the budget).
#   kind: kill, preempt, freeze, lose_host (a kill, after which the host stays down), cut (connections break), mute
#         (connections go silent), slow (stopped and continued by signals), slow_compute, slow_input or slow_link;
#         or what happens to each step's change of the parameters: scale, negate, scramble or noise
#   factor: multiplies a corrupted change, or sets the noise's size beside it; 10 for scale and noise, and otherwise 1
#   target: island (a random one), an island's name, or syncer
#   host: the index of one of the island's hosts, counted from 0; by default a random one
faults: []  # the scheduled faults; conf/chaos/none.yaml lists the keys of a fault
every_seconds: null  # mean time between extra random faults (kill, preempt, freeze, slow, cut or mute); null: none
seconds: 6  # how long a fault other than kill or preempt lasts, unless the fault has its own `seconds`
slowdown: 3  # the default factor of the slow faults; slow_link adds (slowdown - 1) step times to each round trip
jitter: 0.0  # standard deviation of a padded step's duration, as a share of train.min_step_seconds
