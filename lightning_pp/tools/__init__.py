"""These modules implement `plan` and `verify` on top of the rest of the package."""
