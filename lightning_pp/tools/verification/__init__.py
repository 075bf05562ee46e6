"""These modules implement `verify`."""
