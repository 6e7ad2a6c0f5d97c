"""Which of the files in a folder, a zip or a tar are read. The rules are the same for all three."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from loader import readers
from loader.dataset.folder import is_ours
from loader.readers import divided

T = TypeVar("T")

TAR_ENDINGS = (
    *(f".tar{packed}" for packed in ("", *readers.PACKED_ENDINGS)),
    *(".tgz", ".tbz2", ".txz", ".tzst"),
)
ARCHIVE_ENDINGS = (".zip", *TAR_ENDINGS)

_UNOPENED_ENDINGS = (".7z", ".rar")  # Each gets a warning.
_LOOSE_ENDINGS = (".txt", ".csv", ".tsv")
_HIDDEN = re.compile(r"(?:^|/)(?:\.[^./]|__MACOSX/)")
_NESTED = "archives inside archives passed over (unpack the outer one to read them)"
_LOOSE_TEXT = "{} files passed over beside divided ones (name them as sources to read them)"
_OF_A_DATASET = "files of datasets passed over (name a dataset's own folder to read it)"


def select(
    listing: Callable[[], Iterable[tuple[str, T]]], passed_over: Counter[str], in_archive: bool
) -> Iterator[T]:
    """The files to read, among those that `listing` gives with their paths from its top.

    Beside divided rows, other text may be a list of openings, which would pass for games. So such
    text waits for a second listing, which is made only if the first had no divided rows.
    """

    def candidates() -> Iterator[tuple[str, str, T]]:
        """Each file that is neither hidden nor a sibling, after its path and its plain name."""
        for path, file in listing():
            name = readers.plain_name(path.rpartition("/")[2])
            if not (_is_hidden(path) or divided.is_sibling(name)):
                yield path.lower(), name, file

    has_rows = False
    loose_texts = Counter[str]()
    for path, name, file in candidates():
        if name.endswith(divided.ENDING):
            has_rows = True
            yield file
        elif name.endswith(_LOOSE_ENDINGS):
            loose_texts[_LOOSE_TEXT.format(name[-4:])] += 1
        elif is_ours("/".join(path.split("/")[-2:])):  # Its name in a dataset is BUILD/FILE.
            passed_over[_OF_A_DATASET] += 1
        elif in_archive and path.endswith(ARCHIVE_ENDINGS):
            passed_over[_NESTED] += 1
        elif path.endswith((*ARCHIVE_ENDINGS, *readers.PACKED_ENDINGS)) or _is_opened(name):
            yield file  # Leela Zero's chunks have no ending but .gz.
        else:
            passed_over[readers.passed_over(name).what] += 1
    if has_rows:
        passed_over.update(loose_texts)
    elif loose_texts:
        yield from (file for _, name, file in candidates() if name.endswith(_LOOSE_ENDINGS))


def is_worth_listing(name: str) -> bool:
    """False for the siblings of divided files, so that a listing need not ask for their sizes."""
    return name.endswith(divided.ENDING) or not divided.is_sibling(readers.plain_name(name))


def _is_hidden(path: str) -> bool:
    might_be = "/." in path or "__" in path or path.startswith(".")  # quicker than the pattern
    return might_be and bool(_HIDDEN.search(path))


def _is_opened(name: str) -> bool:
    return name.endswith((*readers.ENDINGS, *_UNOPENED_ENDINGS))
