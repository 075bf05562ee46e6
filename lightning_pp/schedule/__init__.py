"""Schedules as data: who runs what in which order, and the proof that it ends. Nothing here imports torch."""
