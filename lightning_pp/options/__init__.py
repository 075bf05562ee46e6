"""These modules parse and validate the strategy's options."""
