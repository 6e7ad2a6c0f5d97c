"""One reader an input format: bytes → positions."""

from collections.abc import Iterator, Sequence

from loader.readers import divided
from loader.readers.records import Event
from loader.readers.text import Stream

LOOKED_FOR = f"*{divided.ENDING}"


def is_data(name: str) -> bool:
    """Whether a file that was found in a folder or an archive, named in lower case, is read."""
    return name.endswith(divided.ENDING)


def read(stream: Stream, name: str) -> Iterator[Event]:
    """Read a file of any size."""
    return divided.read(stream, name)


def read_small(files: Sequence[tuple[bytes, str]]) -> Iterator[Event]:
    """The same for many small files at once, as (content, name)."""
    return divided.read_small(files)
