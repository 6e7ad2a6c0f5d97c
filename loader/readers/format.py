"""What an input format states about itself. `loader.readers.FORMATS` lists them all."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from loader.readers import text
from loader.readers.events import Event
from loader.readers.records import ReadOptions, Record

Reader = Callable[[text.Stream, str, ReadOptions], Iterator[Record | Event]]


@dataclass
class Head:
    """The first few kilobytes of a file, by which its format is recognised."""

    data: bytes
    wanted: ReadOptions
    named: bool  # by the user, rather than found in a folder or an archive

    @property
    def expected(self) -> str | None:
        """The name of the game that the user says the file holds, if any."""
        return self.wanted.read_as or (self.wanted.game if self.named else None)

    @cached_property
    def text(self) -> str:
        return b"".join(text.utf8(io.BytesIO(self.data))).decode(errors="replace")

    @cached_property
    def lines(self) -> list[str]:
        """The first few lines that are not blank: enough to get past a title and a header."""
        stripped = (line.strip(' \t,;"\ufeff') for line in self.text.splitlines())
        return [line for line in stripped if line][:8]


@dataclass(frozen=True)
class Format:
    """An input format.

    Attributes:
        name: For messages.
        read: Takes a file's bytes, its name and the options. Yields a `Record` for each game.
        recognise: Whether a file is in this format, where its ending does not say.
        endings: A file with one of these is in this format.
        shared_endings: A file with one of these may be, so it is worth opening.
        file_per_game: Collections have thousands of such files, so a failed download among them is
            one bad row, and does not stop the conversion.
    """

    name: str
    read: Reader
    recognise: Callable[[Head], bool]
    endings: tuple[str, ...] = ()
    shared_endings: tuple[str, ...] = ()
    file_per_game: bool = False
