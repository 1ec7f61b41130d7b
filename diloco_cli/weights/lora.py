"""A trained adapter: merged into its base, or as PEFT stores it.

Shapes: R rank, I inputs, O outputs.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diloco_cli.algorithm.fragments import Values
from diloco_cli.spec.adapter import Factors, Lora
from diloco_cli.spec.architecture import Adaptable, Architecture, Portable
from diloco_cli.spec.weights import weights_of
from diloco_cli.store.checkpointing.saved_model import Rows
from diloco_cli.weights.from_peft import PREFIX, TRAINED_ROWS
from diloco_cli.weights.initial import InitialModel
from diloco_cli.weights.parts import Part, loaded_parts


def merged_rows(
    base: InitialModel, lora: Lora, architecture: Architecture, trained: Mapping[str, Values]
) -> Iterator[Rows]:
    """Yields the base's weights with the adapter's change added, a layer at a time."""
    factors_by_weight = _factors_by_weight(lora, architecture)
    row_changes = lora.row_changes(architecture)
    for name in base.weights:
        for number, (layer, values) in enumerate(base.matrices(name)):
            factors = factors_by_weight.get(name)
            if factors:
                change_IO = lora.scale * trained[factors.a.name][layer].T @ trained[factors.b.name][layer]
                values += change_IO.T if factors.takes_input_last else change_IO
            if name in row_changes:
                values[list(lora.new_tokens)] += trained[row_changes[name].name]
            yield Rows(name, number * len(values), values)


def as_peft(
    lora: Lora, architecture: Architecture, trained: Mapping[str, Values]
) -> tuple[dict[str, Any], dict[str, Values]]:
    """Returns the adapter's config and tensors, as PEFT stores them.

    Where transformers fuses projections, their factors become one pair of a higher rank.
    """
    assert isinstance(architecture, Portable) and isinstance(architecture, Adaptable)
    factors_by_weight = _factors_by_weight(lora, architecture)
    output_sizes = _output_sizes(architecture)

    tensors: dict[str, Values] = {}
    module_ranks: dict[str, int] = {}
    bare_ranks: dict[str, int] = {}  # of tensors that are no module's weight, as those of experts are
    unadapted: list[str] = []
    takes_input_first = False
    for theirs, parts in loaded_parts(architecture).items():
        name = theirs.removesuffix(".weight")
        adapted_parts = [part for part in parts if part.ours in factors_by_weight]
        if not adapted_parts:
            unadapted.append(name)
            continue

        a_RI, b_RO = _fused_factors(parts, factors_by_weight, trained, output_sizes)
        last_part = adapted_parts[-1]
        takes_input_first = factors_by_weight[last_part.ours].takes_input_last == last_part.is_transposed
        if theirs.endswith(".weight"):
            module_ranks[name] = a_RI.shape[-2]
            module = name
        else:
            bare_ranks[name] = a_RI.shape[-2]
            module = name.rpartition(".")[0]
        _add_factors(tensors, module, a_RI, b_RO)

    return _peft_config(lora, module_ranks, bare_ranks, unadapted, takes_input_first), tensors


def rows_as_peft(
    base: InitialModel, lora: Lora, architecture: Architecture, trained: Mapping[str, Values]
) -> tuple[dict[str, Any], dict[str, Values]]:
    """Returns what the rows of the new tokens add to the adapter's config and tensors. PEFT stores them whole."""
    assert isinstance(architecture, Portable)
    row_changes = lora.row_changes(architecture)
    tokens = list(lora.new_tokens)
    tokens_by_module = {}
    tensors = {}
    for theirs, (part, *_) in loaded_parts(architecture).items():
        if part.ours in row_changes:
            module = theirs.removesuffix(".weight")
            tokens_by_module[module.rpartition(".")[2]] = tokens
            rows = base.read(part.ours)[tokens].astype(np.float32)
            tensors[f"{PREFIX}{module}.{TRAINED_ROWS}"] = rows + trained[row_changes[part.ours].name]
    return {"trainable_token_indices": tokens_by_module}, tensors


def _factors_by_weight(lora: Lora, architecture: Architecture) -> dict[str, Factors]:
    return {factors.base.name: factors for factors in lora.factors(architecture)}


def _output_sizes(architecture: Architecture) -> dict[str, int]:
    """Returns the number of outputs of each projection."""
    assert isinstance(architecture, Adaptable)
    shapes = {weight.name: weight.shape for weight in weights_of(architecture)}
    sizes = {}
    for name, input_axis in architecture.projections().items():
        output_axis = -2 if input_axis == -1 else -1
        sizes[name] = shapes[name][output_axis]
    return sizes


def _fused_factors(
    parts: Sequence[Part],
    factors_by_weight: Mapping[str, Factors],
    trained: Mapping[str, Values],
    output_sizes: Mapping[str, int],
) -> tuple[Values, Values]:
    """Returns one pair of factors for a tensor of transformers that is made of these parts.

    The parts' A factors are stacked. Each part's B fills that part's own outputs, with zeros for those of the others.
    """
    pieces_a = []
    pieces_b = []
    for part in parts:
        if part.ours not in factors_by_weight:
            continue
        factors = factors_by_weight[part.ours]
        pieces_a.append(trained[factors.a.name][part.place])
        b_RO = trained[factors.b.name][part.place]
        columns = []
        for column_part in parts:
            if column_part is part:
                columns.append(b_RO)
            else:
                columns.append(np.zeros_like(b_RO, shape=(*b_RO.shape[:-1], output_sizes[column_part.ours])))
        pieces_b.append(np.concatenate(columns, axis=-1))
    return np.concatenate(pieces_a, axis=-2), np.concatenate(pieces_b, axis=-2)


def _add_factors(tensors: dict[str, Values], module: str, a_RI: Values, b_RO: Values) -> None:
    """Adds a module's factors to `tensors`, under PEFT's names and in its layout."""
    name_a = f"{PREFIX}{module}.lora_A.weight"
    name_b = f"{PREFIX}{module}.lora_B.weight"
    if name_a in tensors:
        # PEFT wraps a module once for each of its bare tensors, so the earlier pair moves one wrapper inwards.
        for name in (name_a, name_b):
            tensors[name.replace(".lora_", ".base_layer.lora_")] = tensors.pop(name)
    tensors[name_a] = a_RI.reshape(-1, a_RI.shape[-1])  # its rows go by expert, and then by rank
    tensors[name_b] = b_RO.T.reshape(b_RO.shape[-1], -1)  # its columns go by rank, and then by expert


def _peft_config(
    lora: Lora,
    module_ranks: Mapping[str, int],
    bare_ranks: Mapping[str, int],
    unadapted: Sequence[str],
    takes_input_first: bool,
) -> dict[str, Any]:
    """Returns adapter_config.json, which names what is adapted by the endings of its names."""
    not_targets = [*unadapted, *bare_ranks]
    modules = {_shortest_name(module, not_targets): rank for module, rank in module_ranks.items()}
    parameters = {".".join(name.split(".")[-2:]): rank for name, rank in bare_ranks.items()}
    fused = {name: rank for name, rank in (modules | parameters).items() if rank != lora.rank}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "target_modules": sorted(modules),
        **({"target_parameters": sorted(parameters)} if parameters else {}),
        "rank_pattern": fused,
        "alpha_pattern": {name: lora.scale * rank for name, rank in fused.items()},
        "fan_in_fan_out": takes_input_first,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def _shortest_name(module: str, not_targets: list[str]) -> str:
    """Returns the shortest ending of the module's name that ends none of `not_targets`.

    PEFT adapts every module whose name ends in a target, and GPT-2 has two that are called c_proj.
    """
    components = module.split(".")
    endings = (".".join(components[start:]) for start in reversed(range(len(components))))
    return next(ending for ending in endings if not any(name.endswith(f".{ending}") for name in not_targets))
