"""Gemma 3, text only."""

from .config import Gemma3Config

__all__ = ["Gemma3Config"]
