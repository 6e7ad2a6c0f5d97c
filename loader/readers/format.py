"""What an input format states about itself. `loader.readers.FORMATS` lists them all."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from loader.readers import text
from loader.readers.events import Event
from loader.readers.records import ReadOptions, Record

Reader = Callable[[text.Stream, str, ReadOptions], Iterator[Record | Event]]
Portion = Iterable[Event]  # some of a file, which is parsed only if it is iterated


@dataclass
class Head:
    """The first few kilobytes of a file, by which its format is recognised."""

    data: bytes
    wanted: ReadOptions
    named: bool  # by the user, rather than found in a folder or an archive
    name: str = ""  # of the file, for messages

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

    @cached_property
    def numbered_lines(self) -> list[tuple[int, str]]:
        """All the lines that are not blank, as they are written, after their numbers."""
        lines = re.split(r"\r\n?|\n", self.text.removeprefix("\ufeff"))
        return [(at + 1, line) for at, line in enumerate(lines) if line.strip(text.BLANK)]

    def title_before(self, is_row: Callable[[str], object], most: int) -> tuple[int, int] | None:
        """How many lines come before the first row, and how many of those are not blank.

        None if that would be more than `most`.
        """
        lines = enumerate(self.numbered_lines[: most + 1])
        return next(((number - 1, at) for at, (number, line) in lines if is_row(line)), None)


def whole_lines(data: bytes) -> int:
    return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1


def nothing_whole(data: bytes) -> int:
    """For a format whose files are one game, or cannot be read without their ends."""
    return 0


def up_to_last(pattern: re.Pattern[bytes], data: bytes) -> int:
    """Where the last match ends, or 0."""
    return max((found.end() for found in pattern.finditer(data)), default=0)


@dataclass(frozen=True)
class Format:
    """An input format.

    Attributes:
        name: For messages.
        read: Takes a file's bytes, its name and the options. Yields a `Record` for each game.
            It is None if the format has `parts`.
        recognise: Whether a file is in this format, where its ending does not say.
        endings: A file with one of these is in this format.
        shared_endings: A file with one of these may be, so it is worth opening.
        file_per_game: Collections have thousands of such files, so a failed download among them is
            one bad row, and does not stop the conversion.
        boundary: If given, several tasks can share a large file. It is searched for in the UTF-8
            bytes, and a match ends just after a "\\n". Reading the text before and after that place
            as two files must give exactly what the whole gives. The reader must number lines from
            `text.first_line`, as `text.lines` does.
        parts: For a format that cuts a file itself. Takes the file's bytes, its name, its head and
            a size. Yields at least one part, of about that size, or of any if that is 0.
        whole_bytes: Takes the last megabytes of a file that is cut short, and says how many of
            those bytes lie before the incomplete game or row. By default that is the last line.
    """

    name: str
    read: Reader | None
    recognise: Callable[[Head], bool]
    endings: tuple[str, ...] = ()
    shared_endings: tuple[str, ...] = ()
    file_per_game: bool = False
    boundary: re.Pattern[bytes] | None = None
    parts: Callable[[text.Stream, str, Head, int], Iterator[Portion]] | None = None
    whole_bytes: Callable[[bytes], int] = whole_lines
