"""Shards → batches.

order (pure) → windows of raw positions (prefetched) → host or device assembly → Batch
"""
