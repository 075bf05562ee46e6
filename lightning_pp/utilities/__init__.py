"""These small tools know nothing of pipelines: they walk containers, name call sites and keep RNG state."""
