"""A trained adapter: merged into its base, or as PEFT stores it.

Shapes: R rank, I inputs, O outputs.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from diloco_cli.algorithm.fragments import Values
from diloco_cli.spec.adapter import Lora
from diloco_cli.spec.architecture import Adaptable, Architecture, Portable
from diloco_cli.spec.weights import weights_of
from diloco_cli.store.checkpointing.saved_model import Rows
from diloco_cli.weights.from_hugging_face import parts_by_tensor
from diloco_cli.weights.initial import InitialModel


def merged_rows(
    base: InitialModel, lora: Lora, architecture: Architecture, trained: Mapping[str, Values]
) -> Iterator[Rows]:
    """A layer at a time."""
    changes = {each.base.name: each for each in lora.factors(architecture)}
    for name in base.weights:
        whole = np.atleast_2d(base.read(name))
        for number, layer in enumerate(np.ndindex(whole.shape[:-2])):
            values = whole[layer].astype(np.float32)
            if factors := changes.get(name):
                change_IO = lora.scale * trained[factors.a.name][layer].T @ trained[factors.b.name][layer]
                values += change_IO.T if factors.takes_input_last else change_IO
            yield Rows(name, number * len(values), values)


def as_peft(
    lora: Lora, architecture: Architecture, trained: Mapping[str, Values]
) -> tuple[dict[str, Any], dict[str, Values]]:
    """Its config and tensors. Where transformers fuses projections, their factors become one pair of a higher rank."""
    assert isinstance(architecture, Portable) and isinstance(architecture, Adaptable)
    changes = {each.base.name: each for each in lora.factors(architecture)}
    shapes = {each.name: each.shape for each in weights_of(architecture)}
    outputs = {name: shapes[name][-3 - inputs] for name, inputs in architecture.projections().items()}
    tensors, ranks, others, takes_input_first = {}, {}, [], False
    for theirs, parts in parts_by_tensor(architecture).items():
        module, changed = theirs.removesuffix(".weight"), [part for part in parts if part.ours in changes]
        if not changed:
            others.append(module)
            continue
        a_RI, b_RO = [], []
        for part in changed:
            factors, layer = changes[part.ours], () if part.layer is None else part.layer
            a_RI.append(trained[factors.a.name][layer])
            columns = (
                trained[factors.b.name][layer]
                if each is part
                else np.zeros((lora.rank, outputs[each.ours]), np.float32)
                for each in parts
            )
            b_RO.append(np.hstack(list(columns)))
            takes_input_first = factors.takes_input_last == part.is_transposed
        tensors[f"base_model.model.{module}.lora_A.weight"] = np.vstack(a_RI)
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.vstack(b_RO).T
        ranks[module] = len(changed) * lora.rank
    by_name = {_shortest_name(module, others): rank for module, rank in ranks.items()}
    fused = {name: rank for name, rank in by_name.items() if rank != lora.rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "target_modules": sorted(by_name),
        "rank_pattern": fused,
        "alpha_pattern": {name: lora.scale * rank for name, rank in fused.items()},
        "fan_in_fan_out": takes_input_first,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    return config, tensors


def _shortest_name(module: str, others: list[str]) -> str:
    """PEFT adapts every module whose name ends in a target, and GPT-2 has two that are called c_proj."""
    parts = module.split(".")
    ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next(end for end in ends if not any(other.endswith(f".{end}") for other in others))
