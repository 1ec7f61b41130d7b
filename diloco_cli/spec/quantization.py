"""The formats of a quantized weight. `weights.quantizing` writes them, and `train.kernels.expansion` reads them.

Each row is cut into blocks, and each block has a bfloat16 scale. A value is its block's scale times a level: one of
NormalFloat's 16 for nf4 (arXiv 2305.14314), or a whole number from -127 to 127 for int8. An nf4 byte holds the code of
a value from the first half of its block in its low bits, and of one from the second half in its high bits.
"""

import math

# The type of the array of codes, and how many values share one of its elements.
CODES = {"nf4": ("uint8", 2), "int8": ("int8", 1)}
SCALE_DTYPE = "bfloat16"
SCALES_SUFFIX = "_scales"
NF4_LEVELS = (
    *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1.0),
)

_BLOCK = 32


def block_size(width: int) -> int:
    """Returns how many values of a row share a scale. Only a toy's width makes that fewer than 32."""
    return math.gcd(width, _BLOCK)
