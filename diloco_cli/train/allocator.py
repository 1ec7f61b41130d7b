"""Settings of glibc's allocator.

By itself, it would return a step's buffers to the kernel and fault them in again for the next step. It would also keep
a syncer's freed fragments in gaps that nothing fits.
"""

import ctypes
import os

import jax

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
LARGEST_KEPT_BYTES = 2**30  # a larger buffer comes straight from the kernel, and goes straight back
# Each option's number in malloc.h and its value, under the environment variable with which a user overrules it.
SETTINGS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
    "MALLOC_TOP_PAD_": (-2, 2**26),
    "MALLOC_MMAP_THRESHOLD_": (-3, LARGEST_KEPT_BYTES),
    "MALLOC_ARENA_MAX": (-8, 1),
}
_GAPS = 3
_GAP_BYTES = 2**26


def keep_freed_memory(devices: int) -> None:
    """Makes an island of CPU devices keep the memory that a step frees. Call it before any thread has started.

    Only the main arena can keep a large buffer, so with several devices all threads share it. A single device runs its
    programs on the main thread, and so leaves other threads their own arenas: sharing one makes a compile a quarter
    slower.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", devices > 1)
    for variable, (_, value) in SETTINGS.items():
        if devices > 1 or variable != "MALLOC_ARENA_MAX":
            _set(variable, value)


def return_large_buffers() -> None:
    """Makes large buffers go back to the kernel when they are freed. The network's chunks stay on the heap.

    This suits a syncer, whose merges reuse their arrays by themselves.
    """
    _set("MALLOC_MMAP_THRESHOLD_", 2**22)
    _set("MALLOC_TRIM_THRESHOLD_", 2**24)


def _set(variable: str, value: int) -> None:
    """Sets one of the allocator's options, unless the user's environment has set it."""
    if _IS_GLIBC and variable not in os.environ:
        _LIBC.mallopt(SETTINGS[variable][0], value)


def trim() -> None:
    """Hands the freed memory back to the kernel. Call it when no step will reuse that memory."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)


def leave_gaps() -> None:
    """Leaves a few free gaps in the heap, for small allocations to use.

    A small allocation takes the smallest gap that fits. Without these, it would cut into the gap that a step's buffer
    has left, and the next step would need a second buffer. Nothing here is ever touched, so it takes no memory.
    """
    if _IS_GLIBC:
        _LIBC.malloc.restype = ctypes.c_void_p
        blocks = [_LIBC.malloc(_GAP_BYTES) for _ in range(2 * _GAPS)]
        for block in sorted(filter(None, blocks))[::2]:  # the blocks in between keep the gaps from merging
            _LIBC.free(ctypes.c_void_p(block))
