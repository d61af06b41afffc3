"""Troupe trains language models by reinforcement learning. This package holds its command, `troupe`."""
