"""The state of a run, as it follows from its events. The display, W&B, status and the summary all read this."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from diloco_cli import clock
from diloco_cli.protocol.work_ledger import WorkLedger
from diloco_cli.spec.faults import RunPosition
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.history.events import Event

_RECENT_STEPS = 50
_ROUNDS_SINCE_A_CHECKPOINT = 4096  # beyond which every second one is forgotten
_ACTIVE = ("training", "evaluating", "waiting")
_GONE = ("lost", "left", "done")
_FREQUENT = ("round", "traffic")


@dataclass
class IslandProgress:
    state: str = "starting"
    pids: list[int] = field(default_factory=list)
    devices: int = 0
    extra: bool = False
    straggling: str | None = None  # the cause
    step: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    last_sign: float = 0.0  # when it last recorded anything itself, or came to the end of its start-up
    ready: float = -1.0  # when it last took an active slot, or began to stand by
    recent: list[Event] = field(default_factory=list)

    @property
    def is_active(self) -> bool:
        return self.state in _ACTIVE

    @property
    def loss(self) -> float | None:
        """The mean over recent steps."""
        losses = [step["loss"] for step in self.recent]
        return sum(losses) / len(losses) if losses and None not in losses else None

    @property
    def tokens_per_second(self) -> float:
        if not (self.recent and self.is_active):
            return 0.0
        first = self.recent[0]
        last = self.recent[-1]
        return sum(step["tokens"] for step in self.recent) / (last["time"] - first["time"] + first["seconds"])


@dataclass
class ShardProgress:
    pid: int = 0
    address: str = ""
    epoch: int = 0  # in which the coordinator has it


class _Kept(NamedTuple):
    """The work in the global model, up to and including a round."""

    round: int
    device_seconds: float
    tokens: float


@dataclass
class Progress:
    """All of it can be stored, and none of it grows with the steps or rounds."""

    budget: int
    islands: dict[str, IslandProgress]
    has_syncer: bool
    devices: int  # of every active slot, filled or not
    _active_devices: int
    _active_slots: int
    _is_virtual: bool
    _ledger: WorkLedger
    shards: dict[str, ShardProgress] = field(default_factory=dict)  # that are processes of their own
    tokens: int = 0
    repeated_tokens: int = 0  # of steps that were lost and taken again, which `tokens` counts once
    rounds: int = 0
    contributions: int = 0
    rollbacks: int = 0
    eval_loss: float | None = None
    eval_sets: dict[str, float | None] = field(default_factory=dict)
    begun_in_epoch: int = 0  # the last whose syncer got training going
    injected: list[dict[str, Any]] = field(default_factory=list)  # entries of `chaos.faults`
    repeating: dict[str, float] = field(default_factory=dict)  # when each source of data began to
    launched: float = 0.0  # when it last was
    began: float = 0.0  # when training last did
    latest: float = 0.0  # the time of the newest event
    end: Event = field(default_factory=dict)
    training_seconds: float = 0.0
    allocated: float = 0.0  # device-seconds
    _last_step: float | None = None
    _kept: list[_Kept] = field(default_factory=lambda: [_Kept(-1, 0.0, 0.0)])  # at each checkpoint, and since the last
    _kept_at_checkpoints: int = 1
    _lost_tokens: float = 0.0
    _restarted: set[str] = field(default_factory=set)  # islands that have not stepped since

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        """Before any event."""
        islands = {island.name: IslandProgress() for island in spec.islands}
        devices = spec.active_devices
        is_virtual = spec.platform.is_virtual
        ledger = WorkLedger(spec.method.fragments)
        return cls(
            spec.budget, islands, spec.method.has_syncer, devices, devices, spec.active_slots, is_virtual, ledger
        )

    def now(self) -> float:
        """On the clock that the run's events follow."""
        return self.latest if self._is_virtual else clock.now()

    def add(self, event: Event) -> None:
        self.latest = max(self.latest, event.get("time", 0))
        if "island" in event:
            island = self.islands.get(event["island"]) or self.islands.setdefault(event["island"], IslandProgress())
            if event["event"] == "step":
                self._add_step(island, event)
                return
            self._add_to_island(island, event)
        match event:
            case {"event": "launched"}:
                self.islands = {name: self._carried_over(name) for name in event["islands"]} | {
                    name: self._carried_over(name, "left") for name in self.islands if name not in event["islands"]
                }
                self.shards = {}
                self._active_slots = event["seats"]
                self._active_devices = event["devices"]
                self.launched = event["time"]
                self.end = {}
                self._last_step = None
            case {"event": "training_began"}:
                self.began = event["time"]
                self.begun_in_epoch = event["epoch"]
                for island in self.islands.values():
                    island.straggling = None  # a new syncer judges afresh
                if event["source"] == "cut":
                    self._restarted.clear()  # a snapshot holds their unmerged steps
                if event["source"] != "islands":
                    self._roll_back(event["round"], event["tokens"])
            case {"event": "round"}:
                self.rounds += 1
                self.contributions += len(event["islands"])
                merged = zip(event["islands"], event["kept_seconds"], strict=True)
                kept_tokens, missed = self._ledger.settle(event["fragment"], event["islands"])
                self._lost_tokens += sum(missed.values())
                seconds = sum(self.islands[name].devices * each for name, each in merged if name in self.islands)
                self._keep(event["round"], seconds, kept_tokens)
            case {"event": "checkpoint", "round": round}:
                self._forget_rounds_before(round)
            case {"event": "shard_started", "shard": name}:
                shard = self.shards.setdefault(name, ShardProgress())
                shard.pid = event["pid"]
                shard.address = event["address"]
            case {"event": "shard_joined" | "shard_lost", "shard": name}:
                self.shards.setdefault(name, ShardProgress()).epoch = event.get("epoch", 0)
            case {"event": "recount", "tokens": tokens}:
                self._recount(tokens)
            case {"event": "rollback"}:
                self.rollbacks += 1
            case {"event": "island_started" | "island_reset", "island": name}:
                self._restarted.add(name)
            case {"event": "chaos", "planned": dict(fault)}:
                self.injected.append(fault)
            case {"event": "eval"}:
                self.eval_loss, self.eval_sets = event["loss"], event.get("sets", {})
            case {"event": "process_exited", "process": name} if name in self.islands:
                self._mark_gone(self.islands[name], "lost")
            case {"event": "run_end"}:
                self.end = event
                self._recount(event.get("tokens", self.tokens))
                for island in self.islands.values():
                    self._mark_gone(island, "done")
        if event["event"] not in _FREQUENT:
            self.devices = self._active_devices + sum(extra.devices for extra in self._extras())

    @property
    def position(self) -> RunPosition:
        step = max(island.step for island in self.islands.values())
        return RunPosition(self.training_seconds, step, self.tokens / self.budget)

    @property
    def active_slots(self) -> int:
        """How many islands should be training."""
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
        return min(1.0, self._kept[-1].device_seconds / self.allocated) if self.allocated else 0.0

    @property
    def kept_share(self) -> float | None:
        """Of the tokens whose fate is known, those that are in the global model."""
        kept = self._kept[-1].tokens
        return kept / (kept + self._lost_tokens) if kept + self._lost_tokens else None

    def summary(self) -> dict[str, Any]:
        from_end = ("state", "reason", "parameters", "model_hash", "repeated_tokens")
        return {key: self.end.get(key) for key in from_end} | {
            "tokens": self.end.get("tokens", self.tokens),
            "eval_loss": self.eval_loss,
            "eval_sets": self.eval_sets,
            "goodput": self.goodput,
            "kept_share": self.kept_share,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "rounds": self.rounds,
            "islands_per_round": self.islands_per_round,
            "training_seconds": self.training_seconds,
            "rollbacks": self.rollbacks,
        }

    def _add_to_island(self, island: IslandProgress, event: Event) -> None:
        kind = event["event"]
        match kind:
            case "island_started":
                island.pids = event["pids"]
                island.last_sign = event["time"]
                if event["time"] > island.ready:  # an island's events may be stored later than the syncer's
                    island.state = "starting"
                island.straggling = None
                island.recent.clear()
            case "island_joined":
                island.state = "training"
                island.devices = event["devices"]
                island.extra = event["extra"]
                island.last_sign = island.ready = event["time"]
            case "island_standby":
                island.state = "standby"
                island.last_sign = island.ready = event["time"]
            case "straggler":
                island.straggling = None if event["action"] in ("recover", "replace") else event["cause"]
            case "island_left":
                island.state = "left"
            case "island_lost":
                island.state = "lost"
            case "island_refused" if island.state == "starting":
                self._mark_gone(island, "lost")
            case "traffic":
                island.bytes_up += event["bytes_up"]
                island.bytes_down += event["bytes_down"]
            case "waiting" | "evaluating":
                island.last_sign = event["time"]
                if island.is_active:
                    island.state = kind

    def _add_step(self, island: IslandProgress, event: Event) -> None:
        island.step = event["step"]
        island.last_sign = event["time"]
        if island.state in _ACTIVE:
            island.state = "training"
        island.recent.append(event)
        del island.recent[:-_RECENT_STEPS]
        for source in event.get("repeats", ()):
            self.repeating.setdefault(source, event["time"])
        self.tokens += event["tokens"]
        name = event["island"]
        if name in self._restarted:
            self._restarted.remove(name)
            self._lost_tokens += self._ledger.write_off(name)
        if self.has_syncer:
            self._ledger.trained(name, event["tokens"])
        else:  # every step merges, and so counts as a round does
            self._keep(event["step"] - 1, island.devices * event["seconds"], event["tokens"])
        # A follower can get one island's step after another's later one.
        elapsed = event["seconds"] if self._last_step is None else max(0.0, event["time"] - self._last_step)
        self._last_step = max(event["time"], self._last_step or 0.0)
        self.training_seconds += elapsed
        self.allocated += elapsed * self.devices

    def _keep(self, round: int, device_seconds: float, tokens: float) -> None:
        last = self._kept[-1]
        self._kept.append(_Kept(round, last.device_seconds + device_seconds, last.tokens + tokens))
        if len(self._kept) > self._kept_at_checkpoints + _ROUNDS_SINCE_A_CHECKPOINT:
            del self._kept[self._kept_at_checkpoints + 1 : -1 : 2]

    def _forget_rounds_before(self, round: int) -> None:
        """A run can only go back to a checkpoint."""
        first = self._kept_at_checkpoints
        before = sum(each.round < round for each in self._kept[first:])
        del self._kept[first : first + max(0, before - 1)]
        self._kept_at_checkpoints += min(1, before)

    def _recount(self, tokens: int) -> None:
        self.repeated_tokens += self.tokens - tokens
        self.tokens = tokens

    def _roll_back(self, round: int, tokens: int) -> None:
        self.tokens = tokens
        while self._kept[-1].round >= round:
            self._lost_tokens += self._kept.pop().tokens - self._kept[-1].tokens
        self._kept_at_checkpoints = min(self._kept_at_checkpoints, len(self._kept))

    def _extras(self) -> list[IslandProgress]:
        return [island for island in self.islands.values() if island.extra and island.state not in _GONE]

    def _carried_over(self, name: str, state: str = "starting") -> IslandProgress:
        before = self.islands.get(name, IslandProgress())
        return IslandProgress(state, step=before.step, bytes_up=before.bytes_up, bytes_down=before.bytes_down)

    def _mark_gone(self, island: IslandProgress, state: str) -> None:
        island.state = island.state if island.state in _GONE else state
        island.pids = []
