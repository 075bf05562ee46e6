"""A schedule is data that says which stage runs what, in which order. Nothing here imports torch."""
