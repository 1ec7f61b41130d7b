"""The hardware catalogue. Figures are the makers' published peaks, per chip."""

from dataclasses import dataclass
from typing import Literal, Self

from diloco_cli.machine import Card
from diloco_cli.spec.keys import Positive, Section
from diloco_cli.wording import one_of

GIGABIT_BYTES = 1e9 / 8
GIB = 2**30
TCP_WINDOW_BYTES = 2_800_000  # the most that one connection has in flight, with Linux's default send buffer of 4 MiB
CHIPS_PER_TPU_HOST = 4  # in a slice of several hosts
GPUS_PER_HOST = 8
RESIDENT_ANCHORS = 4  # fragments that stay on the devices when the anchors are offloaded

_LARGEST_COPY_ON_A_CPU = 2**27  # bytes
_LARGEST_TPU_HOSTS = {2: 8, 3: 4}  # the most chips in one host, by the dimensions of the torus
# By the dimensions of the torus, and then by the number of chips.
_TORUS_SHAPES = {
    2: {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"},
    3: {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8", 512: "8x8x8"}
    | {1024: "8x8x16"},
}


@dataclass(frozen=True)
class Chip:
    """One kind of accelerator, or a CPU."""

    name: str
    platform: Literal["tpu", "gpu", "cpu"]
    memory_gib: float | None  # None: the machine's own
    teraflops: float  # dense bf16; for a CPU, float32 on one core
    devices: int = 1  # how many devices JAX sees in one chip
    torus: int = 0  # the dimensions of a TPU's interconnect
    counted_as: int = 1  # what one chip adds to the number in a slice's name: v5p-128 counts cores, and has 64 chips
    compute_capability: float = 0  # of a GPU
    vector_memory_mib: int | None = None  # the allowance of a TPU's kernels; None: the compiler's small default

    @property
    def has_bfloat16(self) -> bool:
        """Whether it multiplies faster in bfloat16. GPUs do from Ampere on."""
        return self.platform == "tpu" or self.compute_capability >= 8

    @property
    def splash_block(self) -> int:
        """The most queries or keys that splash attention takes at once."""
        return 2048 if self.vector_memory_mib else 512

    @property
    def usable_share(self) -> float:
        """The share of its memory that arrays may take.

        The rest is for the runtime and the programs' code, and on a GPU for cuDNN and NCCL.
        """
        return 0.9 if self.platform == "gpu" else 0.95

    def matches(self, card: Card) -> bool:
        """Returns whether a local GPU is of this kind: of the same generation, with about as much memory."""
        is_as_large = abs(card.memory_gib / (self.memory_gib or 1) - 1) < 0.1
        return is_as_large and card.compute_capability == self.compute_capability

    def spills(self, snapshot_bytes: int) -> bool:
        """Returns whether the copy that a checkpoint is written from goes to a file, and not to the host's memory."""
        return self.platform == "cpu" and snapshot_bytes > _LARGEST_COPY_ON_A_CPU


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", "tpu", 32, 275, torus=3, counted_as=2),
        Chip("v5e", "tpu", 16, 197, torus=2),
        Chip("v5p", "tpu", 95, 459, torus=3, counted_as=2, vector_memory_mib=63),
        Chip("v6e", "tpu", 32, 918, torus=2, vector_memory_mib=96),
        Chip("tpu7x", "tpu", 192, 2307, devices=2, torus=3, counted_as=2, vector_memory_mib=63),
        # A GPU's memory is what nvidia-smi shows, and its rate is with sums in float32.
        Chip("a10", "gpu", 22.5, 125, compute_capability=8.6),
        Chip("a100", "gpu", 80, 312, compute_capability=8.0),
        Chip("a100-40gb", "gpu", 40, 312, compute_capability=8.0),
        Chip("l4", "gpu", 22.5, 121, compute_capability=8.9),
        Chip("l40s", "gpu", 45, 362, compute_capability=8.9),
        Chip("h100", "gpu", 79.6, 989, compute_capability=9.0),
        Chip("h200", "gpu", 140.4, 989, compute_capability=9.0),
        Chip("b200", "gpu", 179, 2250, compute_capability=10.0),
        Chip("rtx4090", "gpu", 24, 165, compute_capability=8.9),
        Chip("rtx5090", "gpu", 31.8, 209, compute_capability=12.0),
        Chip("cpu", "cpu", None, 0.1),
    )
}
_OTHER_SPELLINGS = {"v5litepod": "v5e"}


class Gpu(Section):
    """A user's own description of a GPU, in place of an entry of the catalogue."""

    memory_gib: Positive
    teraflops: Positive
    compute_capability: Positive


@dataclass(frozen=True)
class Slice:
    """Chips that share a fast interconnect: a TPU slice, or the GPUs of one machine."""

    chip: Chip
    chips: int

    @classmethod
    def named(cls, name: str, gpu: Gpu | None = None) -> Self:
        """Returns the slice with a name such as v5p-128, or raises ValueError.

        A `gpu` takes the place of the catalogue's entry.
        """
        kind, _, number = name.lower().rpartition("-")
        chip = CHIPS.get(_OTHER_SPELLINGS.get(kind, kind))
        if gpu and (kind.startswith("cpu") or (chip and chip.platform != "gpu")):
            raise ValueError("is no GPU, so its pool cannot have the key gpu")
        if gpu and kind:
            chip = Chip(kind, "gpu", **gpu.model_dump())
        if chip is None or not number.isdecimal() or not int(number):
            raise ValueError(
                f"must be KIND-SIZE, such as v5p-128 or a100-8, where KIND is {one_of(CHIPS)}. For another GPU, give "
                "its pool gpu: {memory_gib: ..., teraflops: ..., compute_capability: ...}"
            )

        size = int(number)
        chip_counts = {"tpu": _TORUS_SHAPES.get(chip.torus, ()), "gpu": range(1, GPUS_PER_HOST + 1), "cpu": [size]}
        offered = [chips * chip.counted_as for chips in chip_counts[chip.platform]]
        if size not in offered:
            raise ValueError(f"is no size of {chip.name}. Use {one_of(offered)}")
        return cls(chip, size // chip.counted_as)

    def __str__(self) -> str:
        return f"{self.chip.name}-{self.chips * self.chip.counted_as}"

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def host_counts(self) -> list[int]:
        """The numbers of hosts that the slice may have, with the usual one first.

        Eight v5e or v6e chips are one VM, but GKE also offers them as two.
        """
        if self.chip.platform != "tpu" or self.chips <= CHIPS_PER_TPU_HOST:
            return [1]
        several = self.chips // CHIPS_PER_TPU_HOST
        fits_one_host = self.chips <= _LARGEST_TPU_HOSTS[self.chip.torus]
        return [1, several] if fits_one_host else [several]

    @property
    def hosts(self) -> int:
        return self.host_counts[0]

    @property
    def torus_shape(self) -> str:
        return _TORUS_SHAPES[self.chip.torus][self.chips]
