"""Stored blocks → batches.

order → segments of raw history (gather) → a backend and the assembler → Batch
"""
