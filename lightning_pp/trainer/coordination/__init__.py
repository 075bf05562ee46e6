"""These modules keep the ranks together outside the schedule: in loaders, hooks, collectives and signals."""
