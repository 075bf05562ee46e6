"""These modules connect the ranks: process groups, messages, and the report on a run that hangs."""
