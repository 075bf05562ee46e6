"""These modules hand the LightningModule's steps to the pipeline. Start at `runner.py`."""
