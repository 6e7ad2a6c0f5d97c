"""Which of the files in a folder, a zip or a tar are read. The rules are the same for all three."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from loader import readers
from loader.readers import divided

T = TypeVar("T")

ARCHIVE_ENDINGS = (".zip", ".tar.gz", ".tgz")

_UNOPENED_ENDINGS = (".tar", ".bz2", ".xz", ".zst", ".7z", ".rar")  # Each gets a warning.
_HIDDEN = re.compile(r"(?:^|/)(?:\.[^./]|__MACOSX/)")
_NESTED = "archives inside archives passed over (unpack the outer one to read them)"
_LOOSE_TEXT = ".txt files passed over beside divided ones (name them as sources to read them)"


def select(
    listing: Callable[[], Iterable[tuple[str, T]]], passed_over: Counter[str], in_archive: bool
) -> Iterator[T]:
    """The files to read, among those that `listing` gives with their paths from its top.

    Beside divided rows, other text may be a list of openings, which would pass for games. So such
    text waits for a second listing, which is made only if the first had no divided rows.
    """
    has_rows, loose_texts = False, 0
    for path, file in listing():
        name = _name(path)
        if _HIDDEN.search(path) or divided.is_sibling(name):
            continue
        if name.endswith(divided.ENDING):
            has_rows = True
            yield file
        elif _is_loose_text(name):
            loose_texts += 1
        elif in_archive and path.lower().endswith(ARCHIVE_ENDINGS):
            passed_over[_NESTED] += 1
        elif path.lower().endswith(ARCHIVE_ENDINGS) or _is_opened(name):
            yield file
    if has_rows:
        passed_over[_LOOSE_TEXT] += loose_texts
    elif loose_texts:
        for path, file in listing():
            if _is_loose_text(_name(path)) and not _HIDDEN.search(path):
                yield file


def is_worth_listing(name: str) -> bool:
    """False for two files in three of the divided dataset, whose sizes then need not be asked."""
    return not divided.is_sibling(readers.plain_name(name))


def _name(path: str) -> str:
    return readers.plain_name(path.rpartition("/")[2])


def _is_loose_text(name: str) -> bool:
    return name.endswith(".txt") and not (name.endswith(divided.ENDING) or divided.is_sibling(name))


def _is_opened(name: str) -> bool:
    # Rows under another ending are not read, but they are counted.
    renamed_rows = ".board2action." in name and not name.endswith(".tmp")
    return renamed_rows or name.endswith((*readers.ENDINGS, *_UNOPENED_ENDINGS))
