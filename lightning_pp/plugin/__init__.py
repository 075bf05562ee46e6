"""All that knows about Lightning's Trainer."""
