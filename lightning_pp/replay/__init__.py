"""These modules cut a step into chunks by replaying it. They work in one process. Start at `passes.py`."""
