"""Where each of the decoder's weights is among the tensors of transformers."""

from collections.abc import Iterator, Mapping

from diloco_cli.spec.architecture import TensorPart

from .families import BARE
from .settings import DecoderSettings
from .weights import described, layers_by_weight


def tensors(config: DecoderSettings, modules: Mapping[str, str]) -> Iterator[TensorPart]:
    """Yields the tensor of transformers for each weight, or for each of its layers and experts.

    In `modules`, the first {} is a layer's number, and a second one an expert's.
    """
    layers = layers_by_weight(config)
    for ours in described(config):
        name = ours.rpartition(".")[2].removesuffix("_bias")
        is_bias = ours.endswith("_bias")
        theirs = _tensor_name(modules[name], is_bias)
        is_transposed = name in config.traits.transposed and not is_bias
        if ours not in layers:
            yield theirs, ours, None, is_transposed
            continue

        for place, layer in enumerate(layers[ours]):
            if theirs.count("{}") == 1:
                yield theirs.format(layer), ours, place, is_transposed
            else:
                for expert in range(config.experts or 0):
                    yield theirs.format(layer, expert), ours, (place, expert), is_transposed


def _tensor_name(module: str, is_bias: bool) -> str:
    if module.endswith(BARE):
        return module.removesuffix(BARE)
    return f"{module}.bias" if is_bias else f"{module}.weight"
