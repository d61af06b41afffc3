"""Troupe trains language models by reinforcement learning. This package holds its command, and a client of that."""

from troupe.client import InputError, Interrupted, Result, RunError, train

__all__ = ["InputError", "Interrupted", "Result", "RunError", "train"]
