"""These modules choose the cuts and the schedule for a step, and try them in a dry run. Start at `step_planner.py`."""
