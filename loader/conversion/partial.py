"""--partial: the whole games or rows of a file that is cut short."""

from collections import deque
from collections.abc import Callable, Iterator

from loader import readers
from loader.conversion.unpacking import UpToTheCut
from loader.readers import text
from loader.readers.records import ReadOptions

_HELD_BYTES = 16 << 20  # at least, so that they hold the start of the game that is cut


def without_cut_end(
    stream: text.Stream, name: str, named: bool, wanted: ReadOptions, at_a_cut: Callable[[], None]
) -> text.Stream:
    """The stream as it is or, if it proves to be cut short, without its last, incomplete game."""

    def chunks() -> Iterator[bytes]:
        source, head = UpToTheCut(stream), b""
        held, held_bytes = deque[bytes](), 0
        for chunk in text.utf8(source):
            head = head or chunk
            held.append(chunk)
            held_bytes += len(chunk)
            if held_bytes - len(held[0]) >= _HELD_BYTES:
                held_bytes -= len(held[0])
                yield held.popleft()
        if not source.is_cut:
            yield from held
            return
        at_a_cut()
        tail = b"".join(held)
        found = readers.format_of(readers.File(head, name, named), wanted) if head else None
        yield tail[: found.whole_bytes(tail) if found else 0]

    return text.Section(chunks(), first_line=1)
