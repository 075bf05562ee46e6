"""Tools on top of the rest of the package, for planning, checking and looking at a pipeline."""
