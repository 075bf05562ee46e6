"""Get the whole batch's results from micro-batches: the split check, and the pass that joins them."""
