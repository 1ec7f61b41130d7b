# Replaces whatever fails, while the rest of the run keeps training.
on_fault: continue  # what the run does when an island is lost: continue or stop
quorum: 1  # K: the number of contributions that a round needs
standby: 0  # number of spare islands, kept compiled and up to date, that can replace a lost island
syncer: restart  # what happens when the syncer is lost: restart, promote (an island's host starts one) or stop
max_restarts: 20  # restarts allowed for each island and for the syncer; preemptions (SIGTERM) do not count
backoff_seconds: 0.2  # delay before a restart; it doubles, up to a minute, while a process keeps dying in start-up
shrink_seconds: 120  # how long an island waits for a lost host before it uses a smaller mesh; null: it never shrinks

startup_seconds: 900  # timeout for a process to start and compile
gather_seconds: 30  # how long the first ready island waits for the others; it waits up to startup_seconds for a quorum, and under synchronous methods for all
heartbeat_seconds: 20  # an island or the syncer counts as lost after this many seconds of silence
progress_seconds: 300  # an island counts as stuck if one step takes longer than this
claim_seconds: 5  # how long the syncer's leader lease lasts unless it is renewed
outage_seconds: 300  # how long the run waits for a quorum of islands or for its storage, and an island waits for a syncer
max_unsynced_periods: auto  # periods without an update after which an island pauses, and the most that a slow link or island may stretch the period; auto: 10, or enough for 240 steps

max_update_ratio: 100  # a contribution is rejected if any value moved by more than this times optimizer.lr per step
max_resets: 3  # how often a faulty island is reset before it is replaced
max_loss_rise: 1.0  # a training or held-out loss this many nats above its lowest is a divergence; null: only NaN is
max_rollbacks: 3  # how often a diverged run goes back to a good checkpoint and skips data; after that, it fails
warmup_steps: 8  # steps of learning-rate warm-up when an island has to start with fresh optimizer state
stragglers:
  # The highest escalation level: none, report, exclude, reassign or replace. auto means replace, except that it means
  # report with on_fault: stop, and with a synchronous method, whose runs would no longer be reproducible.
  action: auto
  rule: mad  # mad (median, and MAD scaled to a standard deviation) or sigma (mean and standard deviation)
  deviations: 2  # a straggler's step time is more than this many deviations above the other islands'
  slowdown: 1.25  # a straggler must also be at least this many times slower, however little the others vary
  escalate_seconds: 60  # time at each escalation level before moving to the next
  cooldown_seconds: 600  # minimum time between two replacements
  max_replacements: 5  # the most replacements in one launch; they do not count towards max_restarts
  check_at_start: false  # true: each island measures its devices when it starts, as `diloco doctor --quick` does
