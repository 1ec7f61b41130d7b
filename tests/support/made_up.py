"""The directory of a run that never ran, with events that a test chooses."""

import msgspec

from diloco_cli.report.peaks import peak_of
from diloco_cli.spec.prices import island_price, prices_at_launch
from diloco_cli.store.directory import RunDirectory
from support.specs import long_period_spec


class MadeUpRun(RunDirectory):
    """Its islands are active at second 10, and take a second for a step."""

    def __init__(self, path, *overrides, **settings):
        super().__init__(path)
        self.spec = (
            long_period_spec(*overrides)
            .with_values("run", dir=str(path), **settings)
            .with_values("wandb", id="made-up")
        )
        self.create(self.spec)
        self.names = [island.name for island in self.spec.islands]
        self.recorded, self.now, self.steps = [], 0.0, 0
        self.launch()
        self.now = 10.0
        self.record("training_began", epoch=1, source="seed", round=0, tokens=0)
        for name in self.names:
            self.slot(name)

    def launch(self):
        slots = self.spec.active_slots
        self.record("launched", islands=self.names, seats=slots, devices=slots, prices=prices_at_launch(self.spec))
        self.record("syncer_started", pid=None, epoch=1, address=None)
        for island in self.spec.islands:
            facts = {"peak": peak_of(self.spec, island), "price": island_price(self.spec, island)}
            self.record("island_started", island=island.name, pids=[], **facts)

    def record(self, event, **fields):
        self.recorded.append({"time": 1e9 + self.now, "event": event, **fields})

    def slot(self, name):
        self.record("island_joined", island=name, devices=1, extra=False, replaces=None, training=len(self.names))

    def kill(self, name, restart_in):
        self.record("island_lost", island=name, reason="connection closed", training=len(self.names) - 1)
        exit = {"host": None, "reason": "was killed", "log": "its log", "is_given_up": restart_in is None}
        self.record("process_exited", process=name, restart_in=restart_in, **exit)

    def train(self, seconds, names=None, busy=1.0):
        names = self.names if names is None else names
        for _ in range(seconds):
            self.now, self.steps = self.now + 1, self.steps + 1
            step = {"step": self.steps, "tokens": 8, "loss": 1 + 4 / self.steps**0.5, "lr": 0.1, "gradient_norm": 1}
            for name in names:
                self.record("step", island=name, seconds=busy, **step)
            merged = {"islands": names, "kept_seconds": [busy] * len(names), "gradient_norm": 2, "agreement": 0.5}
            self.record("round", round=self.steps, fragment=self.steps % self.spec.method.fragments, **merged)
            self.record("traffic", island=self.names[0], bytes_up=100, bytes_down=50)

    def save(self, end=None):
        if end:
            self.record("run_end", state=end, reason="as the test says")
        lines = [{"time": 0, "event": "segment", "format": 1}, *self.recorded]
        (self.events / "test.000000.jsonl").write(msgspec.json.Encoder().encode_lines(lines))
        return self
