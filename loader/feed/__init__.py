"""Which rows of which blocks come when, on each rank. `batching` makes them into batches."""
