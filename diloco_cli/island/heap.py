"""Islands tell glibc to keep freed memory for the next step. What no step will reuse has to be handed back."""

import ctypes


def trim() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
