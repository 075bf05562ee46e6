"""Run batches on the ranks: decide how each step runs, execute its schedule, and recover from failures."""
