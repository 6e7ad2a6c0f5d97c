"""*Facts*: what a record says about its positions, for --where and --extras to use.

A fact is a tag, or a table's column. Unlike a position's columns it is not stored, so a reader
makes only those that `ReadOptions` asks for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Texts:
    """A text for each position, held as int (n,) indices into a list of texts."""

    numbers: np.ndarray
    texts: list[str]

    def map(self, function: Callable[[str], Any]) -> np.ndarray:
        """(n,): the function of each position's text. It is called once for each text in use."""
        used, inverse = np.unique(self.numbers, return_inverse=True)
        return np.array([function(self.texts[number]) for number in used.tolist()])[inverse]


class Fact(NamedTuple):
    """What a name stands for in n positions."""

    values: np.ndarray | Texts  # (n,), and anything where it is not known
    is_known: np.ndarray  # bool (n,)

    @staticmethod
    def of_texts(texts: list[str | None]) -> "Fact":
        """None stands for a text that is not known."""
        values = Texts(np.arange(len(texts)), [text or "" for text in texts])
        return Fact(values, np.array([text is not None for text in texts], np.bool_))

    def take(self, rows: np.ndarray) -> "Fact":
        """For these int (m,) rows, such as the game of each position."""
        if isinstance(self.values, Texts):
            return Fact(Texts(self.values.numbers[rows], self.values.texts), self.is_known[rows])
        return Fact(self.values[rows], self.is_known[rows])


def tag_fact(tag: str) -> str:
    """The name of a tag among the facts. No column of a table can have it."""
    return f"tag({tag!r})"
