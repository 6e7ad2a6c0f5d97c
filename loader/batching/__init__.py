"""Rows of a table → a `Batch`, for the feed, lookups, `collate` and live games."""
