"""The `adapter` group, and the weights that LoRA adds to a model."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from diloco_cli.spec.architecture import Adaptable, Architecture, Portable
from diloco_cli.spec.keys import Count, Positive, Section, Text, as_list
from diloco_cli.spec.weights import Weight, weights_of
from diloco_cli.wording import one_of

_ALL = "all"


class Factors(NamedTuple):
    """For a projection y = x W, LoRA adds scale * (x a^T) b. Each factor is [..., rank, features]."""

    base: Weight
    a: Weight
    b: Weight
    takes_input_last: bool  # whether the base is stored as [..., outputs, inputs]


class NoAdapter(Section):
    name: Literal["none"]


class Lora(Section):
    name: Literal["lora"]
    rank: Count
    alpha: Positive
    targets: Annotated[tuple[Text, ...], BeforeValidator(as_list), Field(min_length=1)]
    base_dtype: Literal["float32", "bfloat16"]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factors(self, architecture: Architecture) -> list[Factors]:
        """A factor's features are sharded as the same axis of its base is."""
        assert isinstance(architecture, Adaptable)
        weights = {each.name: each for each in weights_of(architecture)}
        names = _names_of_projections(architecture)

        def factor(base: Weight, letter: str, axis: int) -> Weight:
            shape = (*base.shape[:-2], self.rank, base.shape[axis])
            axes = (*base.axes[:-2], None, base.axes[axis])
            return Weight(f"{base.name}_lora_{letter}", shape, axes)

        return [
            Factors(base := weights[name], factor(base, "a", inputs), factor(base, "b", -3 - inputs), inputs == -1)
            for name, inputs in architecture.projections().items()
            if {_ALL, *names[name]} & set(self.targets)
        ]

    def problems(self, architecture: Architecture, model: str) -> Iterator[str]:
        if not isinstance(architecture, Adaptable):
            yield f"adapter=lora needs a model that lists its projections, and model={model} has no `projections()`."
            return
        names = _names_of_projections(architecture).values()
        for target in self.targets:
            if not any(target in (_ALL, *each) for each in names):
                known = one_of(dict.fromkeys([_ALL, *(each[0] for each in names)]))
                yield f"adapter.targets has {target}, which is no projection of {model}. Use {known}."


Adapter = NoAdapter | Lora


def adapted_weights(architecture: Architecture, adapter: Adapter) -> Sequence[Weight]:
    """All that an island holds. Under an adapter the model's own are frozen, and its vectors stay float32."""
    weights = weights_of(architecture)
    if not isinstance(adapter, Lora):
        return weights
    frozen = [
        each._replace(is_frozen=True, dtype=adapter.base_dtype if each.is_matrix else "float32") for each in weights
    ]
    return [*frozen, *(factor for each in adapter.factors(architecture) for factor in (each.a, each.b))]


def _names_of_projections(architecture: Adaptable) -> dict[str, list[str]]:
    """Ours first, such as query, and then the one that PEFT's users know, such as q_proj."""
    tensors = architecture.hugging_face_tensors() if isinstance(architecture, Portable) else ()
    theirs = {ours: name.removesuffix(".weight").split(".")[-1:] for name, ours, *_ in tensors}
    return {name: [name.rpartition(".")[2], *theirs.get(name, ())] for name in architecture.projections()}
