"""Where each of the decoder's weights is among the tensors of transformers."""

from collections.abc import Iterator, Mapping

from diloco_cli.spec.architecture import TensorPart

from .families import BARE
from .settings import DecoderSettings
from .weights import described, layers_by_weight


def tensors(config: DecoderSettings, modules: Mapping[str, str]) -> Iterator[TensorPart]:
    """In `modules`, the first {} is a layer's number, and a second one an expert's."""
    layers = layers_by_weight(config)
    for ours in described(config):
        name = ours.rpartition(".")[2].removesuffix("_bias")
        is_bias = ours.endswith("_bias")
        module = modules[name]
        is_transposed = name in config.traits.transposed and not is_bias
        theirs = module.removesuffix(BARE) if module.endswith(BARE) else f"{module}.{'bias' if is_bias else 'weight'}"
        if ours not in layers:
            yield theirs, ours, None, is_transposed
        for place, layer in enumerate(layers.get(ours, ())):
            if theirs.count("{}") == 1:
                yield theirs.format(layer), ours, place, is_transposed
            else:
                yield from (
                    (theirs.format(layer, expert), ours, (place, expert), is_transposed)
                    for expert in range(config.experts or 0)
                )
