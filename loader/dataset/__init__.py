"""The stored format, which docs/format.md defines."""
