"""`overlap_accumulation`: run the steps of an accumulation window together, ahead of their hooks."""
