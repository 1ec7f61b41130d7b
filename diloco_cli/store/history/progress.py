"""The state of a run, as it follows from its events. The display, W&B, status and the summary all read this."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from diloco_cli import clock
from diloco_cli.protocol.work_ledger import WorkLedger
from diloco_cli.spec.faults import RunPosition
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.history.events import Event
from diloco_cli.store.history.island_progress import IslandProgress
from diloco_cli.store.history.meter import Meter

REWARD_METRICS = "reward_accuracy", "reward_margin"  # of the steps of an objective that compares pairs
_ROUNDS_SINCE_A_CHECKPOINT = 4096  # if there are more, every second one is forgotten
_FREQUENT = ("round", "traffic")  # events that come often, and cannot change the number of devices


@dataclass
class ShardProgress:
    pid: int = 0
    address: str = ""
    epoch: int = 0  # the one in which it has joined the coordinator, or zero


class _Kept(NamedTuple):
    """The work in the global model up to and including a round, and all that had been spent on it by then."""

    round: int
    device_seconds: float
    tokens: float
    allocated: float = 0.0
    lost_tokens: float = 0.0


class Saved(NamedTuple):
    """When a checkpoint was published, and how far the run was in it."""

    time: float
    round: int
    tokens: int


@dataclass
class Progress:
    """The state of a run, built by adding its events in turn.

    All of it can be stored in a digest, and none of it grows with the steps or rounds.
    """

    budget: int
    islands: dict[str, IslandProgress]
    has_syncer: bool
    devices: int  # of every active slot, filled or not
    _active_devices: int
    _active_slots: int
    _is_virtual: bool
    _ledger: WorkLedger
    meter: Meter
    shards: dict[str, ShardProgress] = field(default_factory=dict)  # only those that are processes of their own
    tokens: int = 0
    repeated_tokens: int = 0  # of steps that were lost and taken again, which `tokens` counts once
    rounds: int = 0
    contributions: int = 0
    rollbacks: int = 0
    eval_loss: float | None = None
    eval_sets: dict[str, float | None] = field(default_factory=dict)
    eval_metrics: dict[str, float | None] = field(default_factory=dict)
    eval_scores: dict[str, float | None] = field(default_factory=dict)
    checkpoint: Saved | None = None  # the newest that the run has not gone back behind
    begun_in_epoch: int = 0  # the last epoch whose syncer got training going
    injected: list[dict[str, Any]] = field(default_factory=list)  # entries of `chaos.faults`
    repeating: dict[str, float] = field(default_factory=dict)  # when each source of data began to repeat
    launched: float = 0.0  # when the run was last launched
    began: float = 0.0  # when training last began
    latest: float = 0.0  # the time of the newest event
    end: Event = field(default_factory=dict)
    training_seconds: float = 0.0
    allocated: float = 0.0  # device-seconds
    _last_step: float | None = None  # when the newest step of this launch ended
    # Running totals: at the start, at each checkpoint, and then at the rounds since the last checkpoint.
    _kept: list[_Kept] = field(default_factory=lambda: [_Kept(-1, 0.0, 0.0)])
    _kept_at_checkpoints: int = 1  # how many of `_kept` are at the start or at a checkpoint
    _lost_tokens: float = 0.0
    _launched_islands: list[str] = field(default_factory=list)  # with the standbys, and without those that join
    _may_go_back: bool = False  # the run is being resumed, and it is the user who chooses the checkpoint
    _restarted: set[str] = field(default_factory=set)  # islands that have not stepped since they started anew

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        """Returns the progress of a run before any event."""
        return cls(
            budget=spec.budget,
            islands={island.name: IslandProgress() for island in spec.islands},
            has_syncer=spec.method.has_syncer,
            devices=spec.active_devices,
            _active_devices=spec.active_devices,
            _active_slots=spec.active_slots,
            _is_virtual=spec.platform.is_virtual,
            _ledger=WorkLedger(spec.method.fragments),
            meter=Meter("syncer_started" if spec.method.has_syncer else "island_started", spec.failure.startup_seconds),
        )

    def now(self) -> float:
        """Returns the present time, on the clock that the run's events follow."""
        return self.latest if self._is_virtual else clock.now()

    def add(self, event: Event) -> None:
        previous_time = self.latest
        self.latest = max(self.latest, event.get("time", 0))
        if "island" in event:
            island = self.islands.get(event["island"])
            if island is None:
                island = IslandProgress()
                self.islands[event["island"]] = island
            if island.is_retired and event["event"] != "traffic":  # it was cut off or starting, and has yet to hear
                return
            if event["event"] == "step":
                self._add_step(island, event)
                return
            island.add(event)
        if event["event"] != "round":  # the meter can count the time of rounds and steps later
            self.meter.add(event, previous_time, self.latest)
        self._add_to_run(event)
        if event["event"] not in _FREQUENT:
            self.devices = self._active_devices + sum(extra.devices for extra in self._extras())

    @property
    def position(self) -> RunPosition:
        step = max(island.step for island in self.islands.values())
        return RunPosition(self.training_seconds, step, self.tokens / self.budget)

    @property
    def active_slots(self) -> int:
        """The number of islands that should be training."""
        return self._active_slots + len(self._extras())

    @property
    def tokens_per_second(self) -> float:
        return sum(island.tokens_per_second for island in self.islands.values())

    @property
    def bytes_up(self) -> int:
        return sum(island.bytes_up for island in self.islands.values())

    @property
    def bytes_down(self) -> int:
        return sum(island.bytes_down for island in self.islands.values())

    @property
    def islands_per_round(self) -> float:
        return self.contributions / self.rounds if self.rounds else 0.0

    @property
    def goodput(self) -> float:
        """The share of the allocated device time whose work is in the global model."""
        return min(1.0, self._kept[-1].device_seconds / self.allocated) if self.allocated else 0.0

    @property
    def kept_share(self) -> float | None:
        """The share that is in the global model, of the tokens whose fate is known."""
        kept = self._kept[-1].tokens
        settled = kept + self._lost_tokens
        return kept / settled if settled else None

    def summary(self) -> dict[str, Any]:
        from_end = ("state", "reason", "parameters", "model_hash", "repeated_tokens")
        return {key: self.end.get(key) for key in from_end} | {
            "tokens": self.end.get("tokens", self.tokens),
            "eval_loss": self.eval_loss,
            "eval_sets": self.eval_sets,
            "eval_metrics": self.eval_metrics,
            "eval_scores": self.eval_scores,
            "goodput": self.goodput,
            "kept_share": self.kept_share,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "rounds": self.rounds,
            "islands_per_round": self.islands_per_round,
            "training_seconds": self.training_seconds,
            "rollbacks": self.rollbacks,
            **self.meter.reading(self.latest)._asdict(),
        }

    def _add_to_run(self, event: Event) -> None:
        match event:
            case {"event": "launched"}:
                self._add_launch(event)
            case {"event": "training_began"}:
                self._add_beginning(event)
            case {"event": "round"}:
                self._add_round(event)
            case {"event": "checkpoint", "round": round}:
                self.checkpoint = Saved(event["time"], round, event["tokens"])
                self._forget_rounds_before(round)
            case {"event": "shard_started", "shard": name}:
                shard = self.shards.setdefault(name, ShardProgress())
                shard.pid = event["pid"]
                shard.address = event["address"]
            case {"event": "shard_joined" | "shard_lost", "shard": name}:
                shard = self.shards.setdefault(name, ShardProgress())
                shard.epoch = event.get("epoch", 0)
            case {"event": "recount", "tokens": tokens}:
                self._recount(tokens)
            case {"event": "rollback"}:
                self.rollbacks += 1
                self._may_go_back = False
            case {"event": "island_left", "island": name, "is_retired": True}:
                self._retire(self.islands[name])
            case {"event": "island_started" | "island_reset", "island": name}:
                self._restarted.add(name)
            case {"event": "chaos", "planned": dict(fault)}:
                self.injected.append(fault)
            case {"event": "eval"}:
                self.eval_loss = event["loss"]
                self.eval_sets = event.get("sets", {})
                self.eval_metrics = event.get("metrics", {})
                self.eval_scores = event.get("scores", {})
            case {"event": "process_exited", "process": name} if name in self.islands:
                self.islands[name].mark_gone("lost")
            case {"event": "run_end"}:
                self.end = event
                self._recount(event.get("tokens", self.tokens))
                for island in self.islands.values():
                    island.mark_gone("done")

    def _add_launch(self, event: Event) -> None:
        before = self.islands
        starting = {name: before.get(name, IslandProgress()).carried_over("starting") for name in event["islands"]}
        left = {name: island.carried_over("left") for name, island in before.items() if name not in starting}
        self.islands = starting | left
        self._launched_islands = list(starting)
        self.shards = {}
        self._active_slots = event["seats"]
        self._active_devices = event["devices"]
        self.launched = event["time"]
        self._may_go_back = self.end.get("state") != "failed"
        self.end = {}
        self._last_step = None

    def _add_beginning(self, event: Event) -> None:
        """Adds the event with which a syncer begins to train. Its `source` says where the model came from."""
        self.began = event["time"]
        self.begun_in_epoch = event["epoch"]
        connected = event.get("connected", self.islands)
        for name, island in self.islands.items():
            island.straggling = None  # a new syncer judges afresh
            if island.is_active and name not in connected:  # it went while no syncer was there to record that
                island.state = "lost"
        if event["source"] == "cut":
            self._restarted.clear()  # a snapshot holds the restarted islands' unmerged steps
        if event["source"] != "islands":
            self._roll_back(event["round"], event["tokens"])
        if self.checkpoint and event["round"] < self.checkpoint.round:
            if self._may_go_back:
                self._forget_undone_work()
            self.checkpoint = Saved(event["time"], event["round"], event["tokens"]) if event["round"] else None
        self._may_go_back = False

    def _add_round(self, event: Event) -> None:
        self.rounds += 1
        self.contributions += len(event["islands"])
        merged = zip(event["islands"], event["kept_seconds"], strict=True)
        kept_tokens, missed = self._ledger.settle(event["fragment"], event["islands"])
        self._lost_tokens += sum(missed.values())
        device_seconds = sum(self.islands[name].devices * seconds for name, seconds in merged if name in self.islands)
        self._keep(event["round"], device_seconds, kept_tokens)

    def _add_step(self, island: IslandProgress, event: Event) -> None:
        island.add_step(event)
        for source in event.get("repeats", ()):
            self.repeating.setdefault(source, event["time"])

        self.tokens += event["tokens"]
        name = event["island"]
        if name in self._restarted:
            self._restarted.remove(name)
            self._lost_tokens += self._ledger.write_off(name)

        # A follower can get one island's step after another's later one.
        elapsed = event["seconds"] if self._last_step is None else max(0.0, event["time"] - self._last_step)
        self._last_step = max(event["time"], self._last_step or 0.0)
        self.training_seconds += elapsed
        self.allocated += elapsed * self.devices

        if self.has_syncer:
            self._ledger.trained(name, event["tokens"])
        else:  # every step merges, and so counts as a round does
            self._keep(event["step"] - 1, island.devices * event["seconds"], event["tokens"])

    def _keep(self, round: int, device_seconds: float, tokens: float) -> None:
        """Adds the work that a round has merged to the running totals."""
        last = self._kept[-1]
        kept_seconds = last.device_seconds + device_seconds
        self._kept.append(_Kept(round, kept_seconds, last.tokens + tokens, self.allocated, self._lost_tokens))
        if len(self._kept) > self._kept_at_checkpoints + _ROUNDS_SINCE_A_CHECKPOINT:
            del self._kept[self._kept_at_checkpoints + 1 : -1 : 2]  # every second round, but never the newest

    def _forget_rounds_before(self, round: int) -> None:
        """Keeps only the last total from before a checkpoint's round, since a run can only go back to a checkpoint."""
        first = self._kept_at_checkpoints
        earlier_rounds = sum(kept.round < round for kept in self._kept[first:])
        if earlier_rounds:
            del self._kept[first : first + earlier_rounds - 1]
            self._kept_at_checkpoints += 1

    def _recount(self, tokens: int) -> None:
        """Takes the syncer's count of the tokens. Whatever the steps had added beyond it was trained on twice."""
        self.repeated_tokens += self.tokens - tokens
        self.tokens = tokens

    def _roll_back(self, round: int, tokens: int) -> None:
        """Goes back to before this round, and counts the tokens that were merged since then as lost."""
        self.tokens = tokens
        while self._kept[-1].round >= round:
            undone = self._kept.pop()
            self._lost_tokens += undone.tokens - self._kept[-1].tokens
        self._kept_at_checkpoints = min(self._kept_at_checkpoints, len(self._kept))

    def _forget_undone_work(self) -> None:
        """Takes what came after the last kept round out of the account. A user has discarded it, and no fault."""
        self.allocated = self._kept[-1].allocated
        self._lost_tokens = self._kept[-1].lost_tokens
        for name in self.islands:
            self._ledger.write_off(name)

    def _retire(self, island: IslandProgress) -> None:
        """Takes an island out of the launch, and with it an active slot unless a standby is left to fill that."""
        island.is_retired = True
        island.pids = []
        island.straggling = None
        remaining = sum(not self.islands[name].is_retired for name in self._launched_islands)
        if remaining < self._active_slots:
            self._active_devices -= island.devices or self._active_devices // self._active_slots
            self._active_slots -= 1

    def _extras(self) -> list[IslandProgress]:
        """Returns the islands that train beyond the run's own slots, and are still there."""
        return [island for island in self.islands.values() if island.extra and not island.is_gone]
