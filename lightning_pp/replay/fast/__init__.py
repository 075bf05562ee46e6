"""The fast path: one micro-batch records a chunk's own calls, and the batch's other micro-batches repeat only those."""
