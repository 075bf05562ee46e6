"""These modules turn what steps return and log into losses, logs, metrics and charts."""
