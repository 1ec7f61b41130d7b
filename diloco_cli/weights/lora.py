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
            factors = changes.get(name)
            if factors:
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
    loaded = getattr(architecture, "hugging_face_parameters", architecture.hugging_face_tensors)
    tensors = dict[str, Values]()
    ranks = dict[str, int]()
    others = []
    takes_input_first = False
    bare: dict[str, int] = {}  # the ranks of tensors that are no module's weight, as those of experts are
    for theirs, parts in parts_by_tensor(loaded()).items():
        module = theirs.removesuffix(".weight")
        changed = [part for part in parts if part.ours in changes]
        if not changed:
            others.append(module)
            continue
        pieces_a = []
        pieces_b = []
        for part in changed:
            factors = changes[part.ours]
            pieces_a.append(trained[factors.a.name][part.place])
            own = trained[factors.b.name][part.place]
            columns = (
                own if each is part else np.zeros_like(own, shape=(*own.shape[:-1], outputs[each.ours]))
                for each in parts
            )
            pieces_b.append(np.concatenate(list(columns), axis=-1))
            takes_input_first = factors.takes_input_last == part.is_transposed
        a_RI = np.concatenate(pieces_a, axis=-2)
        b_RO = np.concatenate(pieces_b, axis=-2)
        (ranks if module != theirs else bare)[module] = a_RI.shape[-2]
        # PEFT wraps a module once for each of its bare tensors, so the last is outermost.
        owner = f"base_model.model.{module if module != theirs else module.rpartition('.')[0]}"
        for name in [f"{owner}.lora_A.weight", f"{owner}.lora_B.weight"] * (f"{owner}.lora_A.weight" in tensors):
            tensors[name.replace(".lora_", ".base_layer.lora_")] = tensors.pop(name)
        tensors[f"{owner}.lora_A.weight"] = a_RI.reshape(-1, a_RI.shape[-1])  # by expert, and then by rank
        tensors[f"{owner}.lora_B.weight"] = b_RO.T.reshape(b_RO.shape[-1], -1)  # the other way round
    modules = {_shortest_name(module, [*others, *bare]): rank for module, rank in ranks.items()}
    parameters = {".".join(name.split(".")[-2:]): rank for name, rank in bare.items()}
    fused = {name: rank for name, rank in (modules | parameters).items() if rank != lora.rank}
    config = {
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
    return config, tensors


def _shortest_name(module: str, others: list[str]) -> str:
    """PEFT adapts every module whose name ends in a target, and GPT-2 has two that are called c_proj."""
    parts = module.split(".")
    ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next(end for end in ends if not any(other.endswith(f".{end}") for other in others))
