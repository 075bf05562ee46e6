"""These modules write and read checkpoints, as one file or sharded. Start at `save_and_load.py`."""
