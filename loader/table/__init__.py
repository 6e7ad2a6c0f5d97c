"""Positions in memory, with no input or output."""
