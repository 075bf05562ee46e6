"""These modules carry out `parallelize_module` and `fully_shard` inside a stage. Start at `recording.py`."""
