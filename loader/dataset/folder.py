"""The names of all files in a dataset's folder. docs/internals.md says what each holds."""

import contextlib
import re
import shlex
from collections.abc import Iterable

from loader.dataset import claim
from loader.errors import LostFileError, StorageError
from loader.storage import ReadablePath, WritablePath, require_writable
from loader.storage.paths import PARTIAL

MANIFEST = "manifest.json"

BUILD_FOLDER = "[0-9a-f]{16}"
SOURCE_ROWS_ENDING = ".sources"  # in place of a shard's ".tar"
ORIGINS = "sources.bin"
REJECTS = "rejects.parquet"
COMMIT_COPY = "commit.json"
JOURNAL_NOTE = "journal.json"

LOG_FOLDER = "commits-[0-9a-f]{16}"
LOG_FILE = r"(\d{10})(?:\.json|\.mark|\.totals\.json|-(\d{10})\.jsonl)"
PROBE = "probe"
COLUMN_FILE = r"column-[\w-]+\.json"
# These follow the name of the log's folder. They lie outside it, so that they outlast its loss.
POINTER_ENDING = ".newest"
MANIFEST_COPY_ENDING = ".manifest"
MARKS_ENDING = ".marks"  # a folder
HOLDOUT_ENDING = ".holdout"


def _any_of(*names: str) -> str:
    return f"({'|'.join(map(re.escape, names))})"


_OUR_FILE = re.compile(
    rf"{BUILD_FOLDER}/(train|val)-\d{{6}}{_any_of('.tar', SOURCE_ROWS_ENDING)}"
    rf"|{BUILD_FOLDER}/{_any_of(ORIGINS, REJECTS, COMMIT_COPY, JOURNAL_NOTE)}"
    rf"|{LOG_FOLDER}/({LOG_FILE}|{PROBE}|{COLUMN_FILE})"
    rf"|{LOG_FOLDER}{_any_of(MARKS_ENDING)}/{LOG_FILE}"
    rf"|{LOG_FOLDER}{_any_of(POINTER_ENDING, MANIFEST_COPY_ENDING, HOLDOUT_ENDING)}"
)


def is_ours(name: str) -> bool:
    """Whether only we could have written this. Other files are never deleted."""
    if name.endswith(PARTIAL):
        name = name.removesuffix(PARTIAL).rpartition(".")[0]
        if name == MANIFEST or name.startswith(claim.PREFIX):
            return True
    return bool(_OUR_FILE.fullmatch(name))


def is_whole_flush(names: set[str]) -> bool:
    """Whether these names in a build's folder are all that a `Writer` makes before it commits."""
    return ORIGINS in names and not any(name.endswith(SOURCE_ROWS_ENDING) for name in names)


def last_commit_in(name: str) -> int:
    """The highest commit that a log's file or mark covers, or 0 for any other name."""
    match = re.fullmatch(LOG_FILE, name)
    return int(match[2] or match[1]) if match else 0


def log_names(root: ReadablePath) -> set[str]:
    """The logs of which a listing shows any file. There is one if the dataset can grow."""
    if isinstance(root, WritablePath):
        with contextlib.suppress(StorageError):  # Some readers may not list.
            matches = (re.match(LOG_FOLDER, name) for name in root.names("commits-"))
            return {match[0] for match in matches if match}
    return set()


def delete_build(root: WritablePath, build_id: str, names: Iterable[str]) -> None:
    """Delete these files of a build, and its folder if that is then empty."""
    # What shows that the folder is a leftover goes last, in case this is cut short.
    for name in sorted(names, key=lambda name: (name in (COMMIT_COPY, JOURNAL_NOTE), name)):
        (root / f"{build_id}/{name}").erase()
    (root / build_id).prune()


def writable(file: ReadablePath) -> WritablePath:
    return require_writable(file, "written to")


def lost_manifest(root: ReadablePath) -> LostFileError:
    return LostFileError(
        f"{root / MANIFEST} is missing, damaged or out of date, though games were added to that "
        f"dataset. {repair_advice(root)} To start afresh instead, delete the folder."
    )


def repair_advice(root: ReadablePath) -> str:
    return (
        f"Run `board-loader repair {shlex.quote(str(root))}`, which keeps every game that is "
        "still there."
    )
