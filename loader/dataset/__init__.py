"""The stored format, which docs/internals.md defines."""
