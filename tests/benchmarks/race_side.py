"""The peers of `race`, as a program for torchft's environment: a lighthouse, or one replica that trains `tiny_llama`.

A replica trains under torchft's DiLoCo, or data-parallel with bf16 gradients. It prints a line for each step and each
evaluation. The folder of its job has the first weights, the training sequences and the held-out ones.
"""

import json
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

LIGHTHOUSE = "127.0.0.1:29510"
TIMEOUT_SECONDS = 15
HEADS = 2
START_TOKEN = 256
MUON_POLYNOMIAL = 3.4445, -4.7750, 2.0315


class Llama(torch.nn.Module):
    """Has the weights of `tiny_llama`, under their names and in their shapes."""

    def __init__(self, file):
        super().__init__()
        arrays = np.load(file)
        self.weights = torch.nn.ParameterDict({name.split(".")[-1]: torch.tensor(arrays[name]) for name in arrays})

    def forward(self, tokens):
        """Returns the mean loss of a batch, in which attention does not look past the start of a document."""
        weights = self.weights
        inputs = tokens[:, :-1]
        document = (inputs == START_TOKEN).cumsum(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()[:, None]
        x = weights["embedding"][inputs]
        for layer in range(len(weights["query"])):
            own = {name: weight[layer] for name, weight in weights.items() if name not in ("embedding", "final_norm")}
            x = x + attention(normed(x, own["pre_attention_norm"]), own, visible)
            h = normed(x, own["pre_mlp_norm"])
            x = x + (functional.silu(h @ own["gate"].T) * (h @ own["up"].T)) @ own["down"]
        logits = normed(x, weights["final_norm"]) @ weights["embedding"].T
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def normed(x, scale):
    return functional.rms_norm(x, scale.shape, scale, 1e-5)


def attention(x, own, visible):
    query, key, value = (
        (x @ own[name].T).unflatten(-1, (HEADS, -1)).transpose(1, 2) for name in ("query", "key", "value")
    )
    mixed = functional.scaled_dot_product_attention(rotated(query), rotated(key), value, visible)
    return mixed.transpose(1, 2).flatten(2) @ own["output"]


def rotated(x):
    first, second = x.chunk(2, -1)
    half = first.shape[-1]
    angles = torch.arange(x.shape[-2])[:, None] * 10_000 ** (-torch.arange(half) / half)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Muon(torch.optim.Optimizer):
    """Muon for the stacks of matrices and Adam for the rest, as `optimizer=muon` has them.

    torch's own Muon multiplies in bf16, which is slow on many CPUs, and would be a second optimizer beside Adam.
    """

    def __init__(self, model, settings):
        super().__init__(model.parameters(), settings | {"steps": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += 1
        torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state |= {"first": torch.zeros_like(weight), "second": torch.zeros_like(weight)}
            direction = self._muon if weight.ndim == 3 else self._adam
            weight -= group["lr"] * direction(weight, state, group)

    def _muon(self, weight, state, group):
        state["first"].lerp_(weight.grad, 1 - group["momentum"])
        x = weight.grad.lerp(state["first"], group["momentum"]).mT  # no matrix has fewer rows than columns
        x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-8)
        a, b, c = MUON_POLYNOMIAL
        for _ in range(5):
            gram = x @ x.mT
            x = a * x + (b * gram + c * gram @ gram) @ x
        return 0.2 * x.shape[-1] ** 0.5 * x.mT + group["weight_decay"] * weight

    def _adam(self, weight, state, group):
        b1, b2, steps = group["b1"], group["b2"], group["steps"]
        state["first"].lerp_(weight.grad, 1 - b1)
        state["second"].lerp_(weight.grad.square(), 1 - b2)
        first = b1 * state["first"] / (1 - b1 ** (steps + 1)) + (1 - b1) * weight.grad / (1 - b1**steps)
        return first / ((state["second"] / (1 - b2**steps)).sqrt() + 1e-8)


class Replica:
    def __init__(self, settings):
        torch.set_num_threads(1)
        self.settings = settings
        self.rank = settings["rank"]
        self.folder = Path(settings["folder"])
        job = Path(settings["job"])
        self.model = Llama(job / "weights.npz")
        self.inner = Muon(self.model, settings["optimizer"])
        self.sequences = torch.tensor(np.load(job / "training.npy")).long()
        self.held_out = torch.tensor(np.load(job / "held_out.npy")).long()
        self.began = None  # when its first step did
        self.due = 0.0  # when the step that is under way may end
        self.evaluated = 0  # the step of the last evaluation

    def differentiate(self, step):
        """Takes the gradients of this replica's batch for a step, in no less than its paced time, and sets the rate."""
        settings = self.settings
        self.began = self.began or time.time()
        self.due = time.monotonic() + settings["step_seconds"]
        first = (step * settings["replicas"] + self.rank) * settings["batch_size"]
        self.inner.zero_grad()
        self.model(self.sequences[first : first + settings["batch_size"]]).backward()
        progress = (step + 1) / settings["steps"]
        warmup = settings["optimizer"]["warmup_share"]
        share = min(progress / warmup, 0.01 + 0.99 * (1 - progress) / (1 - warmup))
        self.inner.param_groups[0]["lr"] = share * settings["optimizer"]["lr"]

    def keep_pace(self):
        time.sleep(max(0, self.due - time.monotonic()))

    def report(self, step, is_global):
        """Prints a finished step. The first replica evaluates in the last third, whenever it has the global model."""
        line = {"time": time.time(), "step": step, "began": self.began}
        steps = self.settings["steps"]
        is_due = step == steps or (3 * step >= 2 * steps and step >= self.evaluated + steps // 12)
        if self.rank == 0 and is_global and is_due:
            self.evaluated = step
            line["loss"] = self.held_out_loss()
        print(json.dumps(line), flush=True)

    @torch.no_grad()
    def held_out_loss(self):
        return self.model(self.held_out).item()

    def state(self):
        return self.model.state_dict(), self.inner.state_dict()

    def load(self, state):
        self.model.load_state_dict(state[0])
        self.inner.load_state_dict(state[1])


def lighthouse(settings):
    from torchft._torchft import LighthouseServer

    _server = LighthouseServer(LIGHTHOUSE, min_replicas=1, **settings["lighthouse"])
    signal.pause()


def torchft(settings):
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    replica = Replica(settings)
    model = replica.model
    outer = torch.optim.SGD(model.parameters(), settings["outer_lr"], settings["outer_momentum"], nesterov=True)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    manager = Manager(
        ProcessGroupGloo(timeout=timeout),
        load_state_dict=replica.load,
        state_dict=replica.state,
        min_replica_size=1,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=str(replica.rank),
        hostname="127.0.0.1",
        timeout=timeout,
        init_sync=False,
    )
    period = settings["period"]
    await_start(replica)
    options = {"pin_memory": False, "use_bucketization": True, "fragment_sync_delay": settings["overlap"]}
    with DiLoCo(manager, [model], replica.inner, outer, period, **options):
        while manager.current_step() * period < settings["steps"]:
            syncs = manager.current_step()
            for offset in range(period):
                replica.differentiate(syncs * period + offset)
                if offset == period - settings["overlap"] - 1:
                    replica.keep_pace()  # no sync can begin before the step's gradients are there
                replica.inner.step()
                replica.keep_pace()
                has_synced = manager.current_step() > syncs
                replica.report(syncs * period + offset + 1, is_global=has_synced)


def data_parallel(settings):
    """Saves after every step, so that a restart repeats as little as possible."""
    replica = Replica(settings)
    checkpoint = replica.folder / "checkpoint.pt"
    await_start(replica)
    count = settings["replicas"]
    dist.init_process_group(
        "gloo", f"file://{replica.folder}/group-{settings['life']}", rank=replica.rank, world_size=count
    )
    if checkpoint.exists():
        replica.load(torch.load(checkpoint))
    for step in range(replica.inner.param_groups[0]["steps"], settings["steps"]):
        replica.differentiate(step)
        replica.keep_pace()
        average_in_bf16([weight.grad for weight in replica.model.parameters()], count)
        replica.inner.step()
        if replica.rank == 0:
            torch.save(replica.state(), replica.folder / "checkpoint.new")
            (replica.folder / "checkpoint.new").replace(checkpoint)
        replica.report(step + 1, is_global=True)


def average_in_bf16(gradients, count):
    """One buffer crosses the link twice, which is the kindest form for a long link. A ring would cross it six times."""
    sizes = [gradient.numel() for gradient in gradients]
    padding = torch.zeros(-sum(sizes) % count)
    own = torch.cat([*(gradient.flatten() for gradient in gradients), padding]).bfloat16()
    parts = torch.empty_like(own)
    dist.all_to_all_single(parts, own)
    mean = parts.view(count, -1).float().mean(0).bfloat16()
    dist.all_to_all_single(own, mean.repeat(count))
    for gradient, values in zip(gradients, own[: sum(sizes)].split(sizes), strict=True):
        gradient.copy_(values.view_as(gradient))


def await_start(replica):
    """Waits until all replicas have been ready once, since the race does not count the first start."""
    (replica.folder / f"ready-{replica.rank}").touch()
    while len(list(replica.folder.glob("ready-*"))) < replica.settings["replicas"]:
        time.sleep(0.01)


ROLES = {role.__name__: role for role in (lighthouse, torchft, data_parallel)}
ROLES[sys.argv[1]](json.loads(sys.argv[2]))
