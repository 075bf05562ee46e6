"""These modules get the whole batch's loss, logs and gradients from micro-batches, and check that they match."""
