"""These modules fit the pipeline into Lightning's Trainer. `run.py` puts them together."""
