"""Quantizes rows of a weight on the host, in the formats of `spec.quantization`, and expands them again.

Shapes: R rows, W width, N blocks of K values each.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from diloco_cli.machine import usable_cores
from diloco_cli.spec.quantization import NF4_LEVELS, block_size

Floats = NDArray[np.float32]

_LEVELS = np.array(NF4_LEVELS, np.float32)
# A block's scale is the best of these multiples of its largest magnitude. The levels are not symmetric, so the sign
# matters. Against that magnitude alone, this leaves a fifth less squared error.
_TRIED_SCALES = 1.0, -1.0, 0.9, -0.9
_STEPS = 1024  # of the table that finds the nearest level, from zero to one
_TABLE_RANGE = 1.25  # beyond what any tried scale gives
_RATIOS = (np.arange(2 * _TABLE_RANGE * _STEPS) + 0.5) / _STEPS - _TABLE_RANGE
_NEAREST_CODES = np.abs(_RATIOS[:, None] - _LEVELS).argmin(axis=1).astype(np.uint8)
_INT8_LEVEL = 127
_BLOCKS_AT_ONCE = 2**11  # so that the work stays in a core's cache
_TINY = np.float32(1e-30)


def quantized(values_RW: Floats, dtype: str) -> tuple[NDArray[np.generic], NDArray[np.generic]]:
    """Returns the codes and the scales of some rows, each with one row for each of them."""
    values_NK = values_RW.reshape(-1, block_size(values_RW.shape[1]))
    pieces = np.split(values_NK, range(_BLOCKS_AT_ONCE, len(values_NK), _BLOCKS_AT_ONCE))
    results = list(_threads().map(_as_nf4 if dtype == "nf4" else _as_int8, pieces))
    codes, scales = (np.concatenate(arrays).reshape(len(values_RW), -1) for arrays in zip(*results, strict=True))
    return codes, scales.astype(ml_dtypes.bfloat16)


def expanded(codes: NDArray[np.generic], scales: NDArray[np.generic]) -> Floats:
    """Returns the values of a quantized matrix."""
    codes_NK = codes.reshape(scales.size, -1)
    if codes.dtype == np.uint8:
        packed_NK = codes_NK.view(np.uint8)
        levels_NK = _LEVELS[np.concatenate([packed_NK & 15, packed_NK >> 4], axis=1)]
    else:
        levels_NK = codes_NK.astype(np.float32)
    return (levels_NK * scales.astype(np.float32).reshape(-1, 1)).reshape(len(codes), -1)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, int(usable_cores())), "quantize")


def _as_int8(values_NK: Floats) -> tuple[NDArray[np.generic], Floats]:
    scales_N1 = (_largest_magnitudes(values_NK) / _INT8_LEVEL).astype(ml_dtypes.bfloat16).astype(np.float32)
    return np.rint(values_NK / scales_N1).clip(-_INT8_LEVEL, _INT8_LEVEL).astype(np.int8), scales_N1


def _as_nf4(values_NK: Floats) -> tuple[NDArray[np.generic], Floats]:
    largest_N1 = _largest_magnitudes(values_NK)
    ratios_NK = values_NK / largest_N1
    tries = [_fitted(ratios_NK, multiple) for multiple in _TRIED_SCALES]
    codes, scales, explained = map(np.stack, zip(*tries, strict=True))
    best = explained.argmax(axis=0), np.arange(len(values_NK))
    low_NK, high_NK = np.split(codes[best], 2, axis=1)
    return low_NK | high_NK << 4, scales[best][:, None] * largest_N1


def _fitted(ratios_NK: Floats, multiple: float) -> tuple[NDArray[np.uint8], Floats, Floats]:
    """Returns the codes for one trial scale, the scale that then fits best, and the sum of squares that it explains."""
    places_NK = (ratios_NK * np.float32(_STEPS / multiple) + np.float32(_TABLE_RANGE * _STEPS)).astype(np.intp)
    codes_NK = _NEAREST_CODES.take(places_NK)
    levels_NK = _LEVELS[_NEAREST_CODES].take(places_NK)
    overlaps_N = np.einsum("nk,nk->n", ratios_NK, levels_NK)
    scales_N = overlaps_N / np.maximum(np.einsum("nk,nk->n", levels_NK, levels_NK), _TINY)
    return codes_NK, scales_N, scales_N * overlaps_N


def _largest_magnitudes(values_NK: Floats) -> Floats:
    return np.maximum(np.abs(values_NK).max(axis=1, keepdims=True), _TINY)
