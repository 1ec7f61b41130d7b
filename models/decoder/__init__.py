"""One transformer decoder for every family of models. `families` has their differences."""

from .config import DecoderConfig

__all__ = ["DecoderConfig"]
