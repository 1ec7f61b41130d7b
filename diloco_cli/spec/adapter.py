"""The `adapter` group, and the weights that LoRA adds to a model."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from diloco_cli.spec import quantization
from diloco_cli.spec.architecture import Adaptable, Architecture, HasTokenTables, Portable
from diloco_cli.spec.keys import Count, Positive, Section, Text, as_list
from diloco_cli.spec.recorded import AdapterRecord
from diloco_cli.spec.weights import Weight, weights_of
from diloco_cli.wording import one_of

_ALL = "all"


class Factors(NamedTuple):
    """The two weights that LoRA adds to one projection.

    For a projection y = x W, LoRA adds scale * (x a^T) b. Each factor is [..., rank, features].
    """

    base: Weight
    a: Weight
    b: Weight
    takes_input_last: bool  # whether the base is stored as [..., outputs, inputs]


class NoAdapter(Section):
    name: Literal["none"]


class Lora(AdapterRecord):
    name: Literal["lora"]
    rank: Count
    alpha: Positive
    targets: Annotated[tuple[Text, ...], BeforeValidator(as_list), Field(min_length=1)]
    base_dtype: Literal["float32", "bfloat16", "int8", "nf4"]

    @property
    def is_quantized(self) -> bool:
        return self.base_dtype in quantization.CODES

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factors(self, architecture: Architecture) -> list[Factors]:
        """Returns the factors of each projection that `targets` names."""
        assert isinstance(architecture, Adaptable)
        weights = {weight.name: weight for weight in weights_of(architecture)}
        aliases = _aliases_of_projections(architecture)

        def factor(base: Weight, letter: str, axis: int) -> Weight:
            """Describes a factor whose features are those along an axis of its base, and are sharded alike."""
            shape = (*base.shape[:-2], self.rank, base.shape[axis])
            axes = (*base.axes[:-2], None, base.axes[axis])
            return Weight(f"{base.name}_lora_{letter}", shape, axes)

        factors = []
        for name, input_axis in architecture.projections().items():
            if {_ALL, *aliases[name]} & set(self.targets):
                base = weights[name]
                takes_input_last = input_axis == -1
                output_axis = -2 if takes_input_last else -1
                a = factor(base, "a", input_axis)
                b = factor(base, "b", output_axis)
                factors.append(Factors(base, a, b, takes_input_last))
        return factors

    def row_changes(self, architecture: Architecture) -> dict[str, Weight]:
        """Returns the weight that is added to the rows of `new_tokens`, by the name of each table that has them."""
        if not self.new_tokens:
            return {}
        assert isinstance(architecture, HasTokenTables)
        return {
            table.name: Weight(f"{table.name}_lora_rows", (len(self.new_tokens), table.shape[1]), table.axes)
            for table in weights_of(architecture)
            if table.name in architecture.token_tables()
        }

    def problems(self, architecture: Architecture, model: str) -> Iterator[str]:
        """Yields the reasons why this adapter does not fit the architecture, whose name is `model`."""
        if not isinstance(architecture, Adaptable):
            yield f"adapter=lora needs a model that lists its projections, and model={model} has no `projections()`."
            return
        if self.is_quantized and not getattr(architecture, "takes_quantized_weights", False):
            yield f"adapter.base_dtype={self.base_dtype} needs a model that takes quantized weights, unlike {model}."
        elif self.base_dtype == "nf4" and architecture.axis_sizes().get("embed", 2) % 2:
            yield f"adapter.base_dtype=nf4 needs an even width, unlike that of {model}. Use int8."
        all_aliases = _aliases_of_projections(architecture).values()
        for target in self.targets:
            if not any(target in (_ALL, *aliases) for aliases in all_aliases):
                our_names = [aliases[0] for aliases in all_aliases]
                known = one_of(dict.fromkeys([_ALL, *our_names]))
                yield f"adapter.targets has {target}, which is no projection of {model}. Use {known}."


Adapter = NoAdapter | Lora


def adapted_weights(architecture: Architecture, adapter: Adapter) -> Sequence[Weight]:
    """Returns all the weights that an island holds.

    Under an adapter, the model's weights are frozen and its matrices have `base_dtype`. Its vectors stay float32.
    Only projections are quantized, and the other matrices are then bfloat16.
    """
    weights = weights_of(architecture)
    if not isinstance(adapter, Lora):
        return weights
    assert isinstance(architecture, Adaptable)
    matrix_dtype = "bfloat16" if adapter.is_quantized else adapter.base_dtype
    formats = dict.fromkeys(architecture.projections(), adapter.base_dtype) if adapter.is_quantized else {}
    adapted = [
        weight._replace(
            is_frozen=True, dtype=matrix_dtype if weight.is_matrix else "float32", quantized_as=formats.get(weight.name)
        )
        for weight in weights
    ]
    for factors in adapter.factors(architecture):
        adapted += [factors.a, factors.b]
    return [*adapted, *adapter.row_changes(architecture).values()]


def _aliases_of_projections(architecture: Adaptable) -> dict[str, list[str]]:
    """Returns the short names by which `adapter.targets` may mean each projection.

    Ours comes first, such as query, and then the one that PEFT's users know, such as q_proj.
    """
    tensors = architecture.hugging_face_tensors() if isinstance(architecture, Portable) else ()
    peft_names = {ours: [_last_part(theirs.removesuffix(".weight"))] for theirs, ours, *_ in tensors}
    return {name: [_last_part(name), *peft_names.get(name, ())] for name in architecture.projections()}


def _last_part(dotted_name: str) -> str:
    return dotted_name.rpartition(".")[2]
