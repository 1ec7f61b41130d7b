"""Reads a LoRA adapter as PEFT saves it, and merges it into the tensors of its base.

Shapes: R rank, I inputs, O outputs, N experts.
"""

import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from diloco_cli.data import hub
from diloco_cli.errors import InputError
from diloco_cli.weights.tensor_files import TensorFiles
from diloco_cli.wording import first_few

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_STEM = "adapter_model"
PREFIX = "base_model.model."  # of every tensor's name
TRAINED_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it holds whole rows

_PEFT_DEFAULT = 8  # of the rank and of alpha
_MERGE_IT = "Merge it with PEFT's merge_and_unload, and use the result."
_UNMERGEABLE_KEYS = "layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config"
_STARTS_THAT_CHANGE_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga"
# Where PEFT saves a whole tensor in place of the base's: by itself, or inside one of its wrappers.
_WRAPPERS = "", "base_layer.", "token_adapter.base_layer."


class PeftAdapter:
    """The adapter in a folder, or under a name on the hub."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        self.name = name
        self._config = config
        self._files = TensorFiles(name, ADAPTER_STEM)
        if config.get("peft_type") != "LORA":
            raise InputError(f"{name} is an adapter of the peft_type {config.get('peft_type')}, not LORA. {_MERGE_IT}")
        unmergeable = [key for key in _UNMERGEABLE_KEYS if config.get(key)]
        if str(config.get("init_lora_weights")).startswith(_STARTS_THAT_CHANGE_THE_BASE):
            unmergeable.append("init_lora_weights")
        if unmergeable:
            raise InputError(f"The adapter {name} has {unmergeable[0]}={config[unmergeable[0]]}. {_MERGE_IT}")

    @classmethod
    def at(cls, name: str) -> Self | None:
        """Returns the adapter that is saved there, or None if there is none."""
        path = hub.fetch_optional(name, ADAPTER_CONFIG)
        return cls(name, hub.read_json(path)) if path else None

    @property
    def base(self) -> str:
        """The model that it was trained on, as `hub.fetch` takes it."""
        base = self._config.get("base_model_name_or_path")
        if not base:
            raise InputError(f"The adapter {self.name} names no base. Set base_model_name_or_path in {ADAPTER_CONFIG}.")
        revision = self._config.get("revision")
        return f"{base}@{revision}" if revision and not hub.is_folder(base) else base

    def vocab_size(self, embedding: str) -> int | None:
        """Returns the rows of the embedding that it has saved, which it does if tokens were added, or else None."""
        key = self._replacement(embedding)
        return self._files.shape(key)[0] if key else None

    def unties(self, embedding: str, head: str) -> bool:
        """Says whether it changes the embedding or the head apart from the other."""
        if self._config.get("ensure_weight_tying"):
            return False
        modules = [name.removesuffix(".weight") for name in (embedding, head)]
        saved_modules = tuple(self._config.get("modules_to_save") or ())
        return any(self._factors_of(module) or module.endswith(saved_modules) for module in modules)

    def replacement(self, theirs: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """Returns the tensor that it has saved in place of the base's, if there is one."""
        key = self._replacement(theirs)
        return self._files.whole(key, shape) if key else None

    def merged(self, theirs: str, tensor: np.ndarray) -> np.ndarray:
        """Returns a module's weight with the adapter's change to it."""
        if not theirs.endswith(".weight"):
            return tensor
        module = theirs.removesuffix(".weight")
        factors = self._factors_of(module)
        if factors:
            tensor = self._with_factors(module, tensor, *map(self._files.whole, factors))
        rows = self._find(f"{module}.{TRAINED_ROWS}")
        if rows:
            tokens = self._config.get("trainable_token_indices") or []
            if isinstance(tokens, Mapping):
                tokens = next((ids for name, ids in tokens.items() if module.endswith(name)), [])
            tensor[tokens] = self._files.whole(rows, (len(tokens), tensor.shape[1]))
        return tensor

    def merge_experts(self, parameter: str, place: tuple[int, int], expert: tuple[int, ...], piece: np.ndarray) -> None:
        """Adds the adapter's change to a piece of one of the parameters into which transformers fuses experts.

        The piece is one projection, of one `expert` or of all. `place` has its number among the parameter's
        projections, and their count.
        """
        number, count = place
        outputs, inputs = piece.shape[-2:]
        module = parameter.rpartition(".")[0]
        # PEFT wraps the module once for each of its parameters. Only their shapes tell which factors are whose.
        for wrapper in module, f"{module}.base_layer":
            if self._shape_of_change(wrapper) != (count * outputs, inputs):
                continue
            a_stacked, b_stacked = map(self._files.whole, self._factors_of(wrapper) or ())
            rank = self._by_pattern("rank_pattern", parameter, self._config.get("r", _PEFT_DEFAULT))
            a_NRI = a_stacked.reshape(-1, rank, inputs)
            b_NOR = b_stacked.reshape(count, outputs, rank, -1)[number].transpose(2, 0, 1)
            piece += self._scale(parameter, rank) * (b_NOR[expert] @ a_NRI[expert])

    def check_all_merged(self, tied_head: str | None) -> None:
        """Refuses an adapter with tensors that were not merged. Those of a tied head repeat the embedding's."""
        if tied_head:
            self._replacement(tied_head)
            self._factors_of(tied_head.removesuffix(".weight"))
            self._find(tied_head.replace("weight", TRAINED_ROWS))
        unused = self._files.unused()
        if unused:
            raise InputError(f"No weight of its base fits {first_few(unused)} of the adapter {self.name}. {_MERGE_IT}")

    def _with_factors(self, module: str, tensor: np.ndarray, a_RI: np.ndarray, b_OR: np.ndarray) -> np.ndarray:
        # An embedding takes its input first, and so do the projections of GPT-2.
        is_embedding = self._find(f"{module}.lora_embedding_A")
        is_input_first = is_embedding or (self._config.get("fan_in_fan_out") and not module.endswith("lm_head"))
        weight_OI = tensor.T if is_input_first else tensor
        if (len(b_OR), a_RI.shape[-1]) != weight_OI.shape:
            raise InputError(f"The adapter {self.name} was trained on a model with another size of {module}.")
        weight_OI = weight_OI + self._scale(module, len(a_RI)) * (b_OR @ a_RI)
        magnitudes = self._find(f"{module}.lora_magnitude_vector")
        if magnitudes:  # DoRA
            weight_OI *= (self._files.whole(magnitudes, (len(b_OR),)) / np.linalg.norm(weight_OI, axis=1))[:, None]
        return weight_OI.T if is_input_first else weight_OI

    def _shape_of_change(self, module: str) -> tuple[int, int] | None:
        """Returns the outputs and inputs of a module's factors, without counting them as used."""
        a_key = self._files.peek(f"{module}.lora_A.weight", PREFIX)
        b_key = self._files.peek(f"{module}.lora_B.weight", PREFIX)
        return (self._files.shape(b_key)[0], self._files.shape(a_key)[1]) if a_key and b_key else None

    def _scale(self, name: str, rank: int) -> float:
        alpha = self._by_pattern("alpha_pattern", name, self._config.get("lora_alpha", _PEFT_DEFAULT))
        return alpha / (rank**0.5 if self._config.get("use_rslora") else rank)

    def _by_pattern(self, key: str, name: str, default: Any) -> Any:
        """Returns the value that the config's patterns give a module or a parameter, by the ending of its name."""
        patterns = self._config.get(key) or {}
        values = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        return next(values, default)

    def _factors_of(self, module: str) -> tuple[str, str] | None:
        """Returns the stored names of a module's two factors, or None if it is not adapted."""
        for spelling in "{}.lora_{}.weight", "{}.lora_embedding_{}":
            a_key = self._find(spelling.format(module, "A"))
            b_key = a_key and self._find(spelling.format(module, "B"))
            if a_key and b_key:
                return a_key, b_key
        return None

    def _replacement(self, theirs: str) -> str | None:
        module, _, kind = theirs.rpartition(".")
        keys = [self._find(f"{module}.{wrapper}{kind}") for wrapper in _WRAPPERS]
        return next(filter(None, keys), None)

    def _find(self, name: str) -> str | None:
        return self._files.find(name, PREFIX)
