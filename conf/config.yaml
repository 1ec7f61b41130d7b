defaults:
  - _self_
  - model: tiny
  - adapter: none
  - objective: next_token
  - mesh: fsdp
  - topology: local
  - method: decoupled
  - outer: nesterov
  - compression: int4
  - failure: elastic
  - chaos: none
  - data: stdlib
  - optimizer: auto
  - platform: local
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0  # determines the initial parameters and the order of the data
dry_run: false  # true: print the plan and compile for fake CPU devices, without training; tpu or gpu: compile for those chips

run:
  name: null  # the name shown in the display and in W&B; null: the name of the run directory
  dir: null  # the run directory; null: a new folder under runs/, or under the site config's `runs`

init:
  source: null  # initial weights: a run directory or a Hugging Face model (folder or name); null: from the seed
  default_lr: auto  # the default of optimizer.lr for a pretrained model; auto: by its size and the adapter; null: as for a new model

train:
  tokens: 1_200_000  # the budget: tokens to train on, summed over all islands
  steps: null  # if set, replaces train.tokens with this many steps of each island that the run starts with
  epochs: null  # if set, replaces train.tokens with this many passes over the training data
  max_cost: null  # saves and stops the run once it has cost this much, over all launches, at the pools' prices; null: no cap
  max_hours: null  # saves and stops the run once it has lasted this many hours, over all launches; null: no cap
  batch_size: 8  # sequences per island per step
  seq_len: auto  # tokens per sequence; auto: by the model's size, from 64 for a toy to 4,096
  microbatches: auto  # parts that each batch is split into for gradient accumulation; auto: the fewest that fit an accelerator
  compute_dtype: auto  # float32 or bfloat16; parameters stay float32; auto: bfloat16 on TPUs and on GPUs from Ampere on
  remat: auto  # a layer keeps for the backward pass all (none), its matmuls (projections) or its input (full); auto: the fastest that fits
  attention: auto  # the attention kernel: plain, blockwise, splash (TPU) or cudnn (GPU); auto: the fastest that can be used
  deterministic: false  # true: a GPU repeats its results bit for bit, as CPUs and TPUs always do; it is slower
  max_logits: auto  # the most logits that a device holds at once, as it takes the loss in chunks; auto: 2^29 where that fits an accelerator, else 2^27
  offload_anchors: auto  # true: the anchors stay in the hosts' memory between rounds; auto: where an accelerator's is short
  min_step_seconds: 0.0  # pads each step to at least this many seconds, to imitate accelerator time

eval:
  count: 4  # number of evaluations of the global model; they are evenly spaced, and the last is at the end
  tokens: 65_536  # size of the held-out sample, in tokens
  tasks: []  # lm-eval tasks that each evaluation also scores: names such as hellaswag, YAML files, or folders such as tasks/
  task_limit: null  # the most documents to score of each task; null: all
  fewshot: null  # number of examples before each question of a task; null: as the task says

checkpoint:
  every_seconds: 30  # seconds from the end of one checkpoint to the start of the next; 0: save continuously
  keep: 3  # number of complete checkpoints to keep; older ones are deleted, except the last good one
  keep_best: 0  # also saves after each evaluation, and keeps this many with the lowest held-out loss
  milestone_tokens: null  # also saves at each multiple of this many tokens, and keeps all of those
  anchors_dir: auto  # where each island's hosts keep its anchors for a quick restart; auto: a temporary folder; null: nowhere
  update_log: 0.3  # recent updates that the syncer always keeps for islands that rejoin, as a share of the model's size

network:
  host: 127.0.0.1  # the syncer's address, which turns on TLS unless it is loopback; 0.0.0.0 on gke, slurm, ssh and manual
  port: 0  # the syncer's port; 0: any free port; 7447 on gke, ssh and manual
  advertise: null  # the host that islands connect to; null: network.host; for 0.0.0.0, this machine's name or address
  certificate: null  # your own PEM certificate for the advertised host; null: generate one for this run
  key: null  # the PEM file with that certificate's private key
  authority: null  # the PEM file that islands verify the certificate against; null: the certificate itself
  streams: auto  # TCP connections for payloads, up to 32, from each host to each shard; auto: as its link needs

wandb:
  mode: auto  # online, offline or disabled; auto: $WANDB_MODE, else online if logged in, else offline
  project: diloco  # the W&B project
  entity: null  # the W&B user or team; null: your default team
  group: null  # the W&B group; null: the sweep's group if the run is part of a sweep, otherwise none
  id: null  # the W&B run id; null: a new id, which the run keeps when it is resumed
  alert_seconds: 600  # W&B and alerts.url get an alert after this many seconds without a step, or with islands missing

alerts:
  url: ${oc.env:DILOCO_ALERTS_URL,null}  # a webhook, such as Slack's, that gets every alert; it is kept with the run's secrets

profile:  # writes a JAX profiler trace of each island to RUN/profile/
  first_step: null  # the first step to trace; null: no trace
  steps: 3  # number of steps to trace

plan:  # assumptions for `diloco plan`; they do not affect training
  mfu: 0.4  # model FLOPs utilization: the share of the chips' peak that goes into the model's arithmetic
  merge_rate: 8.0e8  # values merged per second by one syncer core; the outer step costs as much as 9 contributions
  start_seconds: 240  # seconds to schedule a replacement island on accelerators, start it and compile
  restart_seconds: 90  # for a crashed island to start again on its own hosts, with its programs cached; null: start_seconds
  window_bytes: null  # that one TCP connection moves in a round trip; null: as with Linux's default socket buffers
  storage_price_per_gb_month: null  # what you pay to keep a GB of checkpoints for 30 days; null: no price
  soft_delete_days: null  # for how long the run's bucket keeps and bills deleted files; null: 7 on gs://, otherwise 0
  must_fit: true  # false: start a run even if the plan estimates that it does not fit in memory

simulate:  # assumptions for `diloco simulate`, and for the goodput in `diloco plan`
  chips: null  # total chips, split evenly over islands; affects only the failure rate; null: as in the topology
  islands: null  # number of islands, each like those of the first pool; null: as in the topology
  slice_chips: null  # chips taken out of service when one chip fails; null: the topology's slice size
  step_seconds: null  # the step time of every island; null: the plan's estimate
  jitter: 0.02  # standard deviation of the step time, as a share of it
  latency_seconds: null  # one-way latency of every link; null: half of the topology's round trip, or else 0.02
  chip_mtbf_days: 365  # mean time between failures of one chip; null: chips never fail
  elastic: true  # true: an island continues without a failed slice; false, or with one slice: it restarts on a spare
  recovery: restart  # restart: lose unmerged steps and download the model; pause: lose nothing, as in the paper
  restart_seconds: null  # from a fault until the island is ready; null: failure.heartbeat_seconds + plan.start_seconds
  reconfigure_seconds: null  # the pause while an island shrinks or grows; null: simulate.restart_seconds
  repair_seconds: 3600  # scale of the distribution (exponentiated Weibull) of the time to repair a failed slice
  repair_shape: 1  # shape of the repair-time distribution
  repair_exponent: 1  # exponent of the repair-time distribution; it is exponential if this and the shape are 1
  crash_hours: null  # mean time between two crashes of an island, after which it restarts on its own hosts; null: never
  preempt_hours: null  # mean time between two preemptions of an island; null: never
  absent_seconds: 600  # mean time until a preempted island's capacity is back
  straggle_hours: null  # mean time between episodes in which an island is chaos.slowdown times slower; null: never
  straggle_seconds: 600  # mean length of a slow episode
  hours: null  # the length of time to simulate; null: until the budget is used
  detail: auto  # membership (who is up) or protocol (every message); auto: protocol for chaos, a tape or a short run
  tape: false  # true: write a tape to run.dir, which `diloco replay` can train from

hydra:
  output_subdir: null  # Hydra need not save the config, since the run saves spec.yaml
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}
