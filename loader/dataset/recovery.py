"""Committing the games that a dead writer left."""

from loader.storage import ReadablePath


def recover(root: ReadablePath) -> None:
    """Call this before reading the newest commits. Writers keep no journal yet."""
