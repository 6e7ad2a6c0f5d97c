"""The log of a growing dataset: its commits, each of which adds one build.

Commit n is a file of one line, created only if it is absent. A writer that loses the race for n
tries n + 1, so no process can undo another's work, however long it stalls.

The log's other files only repeat what the commits say. For every hundred commits, a summary joins
them and a checkpoint has their totals, which keeps opening quick. Copies of the commits and the
manifest serve `repair`.

A lost commit must not pass for the log's end. So the pointer names a commit that has been made. It
may lag, since GCS takes only one write a second to a file. A commit that could not move it gets a
mark instead, which is an empty file.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from loader.dataset.folder import (
    BUILD_FOLDER,
    COMMIT_COPY,
    HOLDOUT_ENDING,
    JOURNAL_NOTE,
    MANIFEST,
    MANIFEST_COPY_ENDING,
    MARKS_ENDING,
    POINTER_ENDING,
    PROBE,
    last_commit_in,
    repair_advice,
)
from loader.dataset.manifest import (
    BAD_JSON,
    VERSION,
    Build,
    JournalRange,
    Json,
    Manifest,
    Totals,
    check_version,
    checksum,
    manifest_in,
)
from loader.errors import (
    DataError,
    HiddenError,
    LoaderError,
    LostFileError,
    MissingError,
    StorageError,
)
from loader.storage import ReadablePath, WritablePath, absence

T = TypeVar("T")

SUMMARY_COMMITS = 100


class Commit(NamedTuple):
    number: int
    build: Build


class Log:
    """Names and reads the files of a dataset's log."""

    def __init__(self, root: ReadablePath, manifest: Manifest) -> None:
        self._root, self._manifest = root, manifest
        self.folder = root / str(manifest.log)
        self.pointer = root / f"{manifest.log}{POINTER_ENDING}"
        self.marks = root / f"{manifest.log}{MARKS_ENDING}"
        self.manifest_copy = root / f"{manifest.log}{MANIFEST_COPY_ENDING}"
        self.holdout_file = root / f"{manifest.log}{HOLDOUT_ENDING}"

    def commit_file(self, number: int) -> ReadablePath:
        return self.folder / f"{number:010d}.json"

    def mark_file(self, number: int) -> ReadablePath:
        return self.marks / f"{number:010d}.mark"

    def summary_file(self, end: int) -> ReadablePath:
        return self.folder / f"{end - SUMMARY_COMMITS + 1:010d}-{end:010d}.jsonl"

    def checkpoint_file(self, number: int) -> ReadablePath:
        return self.folder / f"{number:010d}.totals.json"

    def commit(self, number: int) -> Build | None:
        """The build in that commit's own file, or None if there is no such file."""
        return self._read(self.commit_file(number), lambda data: _build(data, number))

    def appears(self, number: int) -> bool:
        """Whether there is such a commit, once any cache has had time to show it."""
        file = self.commit_file(number)
        with contextlib.suppress(MissingError):
            file.when_visible(file.read)
            return True
        return False

    def summary(self, end: int) -> dict[int, Build] | None:
        """The builds of the hundred commits up to that one, by number. None if there is no file."""
        numbers = range(end - SUMMARY_COMMITS + 1, end + 1)
        return self._read(self.summary_file(end), lambda data: _builds(data, numbers))

    def checkpoint(self, number: int) -> Totals | None:
        return self._read(self.checkpoint_file(number), lambda data: _totals(data, number))

    def last_checkpoint(self, at_most: int, above: int) -> Totals | None:
        """The latest in that range of commits, if there is any."""
        numbers = range(at_most - at_most % SUMMARY_COMMITS, above, -SUMMARY_COMMITS)
        return next(filter(None, map(self.checkpoint, numbers)), None)

    def commit_copy(self, build_id: str) -> Commit | None:
        """The commit that added this build, as the copy in the build's folder has it."""
        return self._read(self._root / f"{build_id}/{COMMIT_COPY}", _commit)

    def journal_note(self, build_id: str) -> JournalRange | None:
        """Which games a `Writer`'s build has. See `loader.dataset.recovery` for its use."""
        file = self._root / f"{build_id}/{JOURNAL_NOTE}"
        return self._read(file, lambda data: JournalRange.from_json(unsigned(data)))

    def holdout(self) -> float | None:
        """The share that was named last, or None if there is no such file."""
        return self._read(self.holdout_file, lambda data: float(unsigned(data)["holdout"]))

    def column_use(self, name: str) -> Json | None:
        """What that column file says, if there is one. See `loader.dataset.columns`."""
        return self._read(self.folder / name, _column_use)

    def made_column_use(self, name: str) -> Json:
        """For a file that is known to have been made, though a cache may not show it yet."""
        file = self.folder / name
        return file.when_visible(lambda: self._parsed(file, _column_use))

    def builds_after(self, number: int, known: int) -> Iterator[Build]:
        """The builds of all later commits. Those up to `known` must be there."""
        while True:
            end = summary_end(number + 1)
            summary = self.summary(end)
            for later in range(number + 1, end + 1):
                build = summary[later] if summary else self.commit(later)
                if not build and (later <= known or self._was_made(later)):
                    build = self._made_commit(later)
                if not build:
                    return
                yield build
            number = end

    def pointed_to(self) -> int | None:
        """The commit that the pointer names. Later ones may exist. None if there is no pointer."""
        try:
            return self._parsed(self.pointer, _pointer)
        except HiddenError as error:  # Commits that are forbidden would look like the log's end.
            if not self._can_be_read():
                raise StorageError(
                    f"{error} Nor can anything in {self.folder} be read, so the dataset would lack "
                    "its commits. Allow reading all of its files."
                ) from None
        except (MissingError, DataError):
            pass  # The next commit writes it afresh.
        return None

    def read_pointer(self) -> int | None:
        """As `pointed_to`, but a damaged pointer is an error."""
        return self._read(self.pointer, _pointer)

    def _can_be_read(self) -> bool:
        """Runs of format 2 have no pointer, but every log has its probe or a first commit."""
        first_commit = self.commit_file(self._manifest.pruned_commit + 1)
        return _is_there(self.folder / PROBE) or _is_there(first_commit)

    def newest_known(self) -> int:
        """A commit that has certainly been made: by the pointer or, with none, by a listing."""
        pointed_to = self.pointed_to()
        return self._newest_listed() if pointed_to is None else pointed_to

    def _newest_listed(self) -> int:
        """The highest commit that a listing shows to have been made, or 0 if there is none."""
        if not isinstance(self.folder, WritablePath) or not isinstance(self._root, WritablePath):
            return 0
        with contextlib.suppress(StorageError):  # Some readers may not list.
            if names := list(self.folder.names()):
                return max(map(last_commit_in, names))
            # A writer makes the folder before any build, so a build shows that the folder is lost.
            first_builds = {build.id for build in self._manifest.builds}
            folders = {name for name in self._root.names() if re.fullmatch(BUILD_FOLDER, name)}
            if folders - first_builds and not any(self.folder.names()):
                return 1
        return 0

    def lost(self, number: int, cause: MissingError | None = None) -> LostFileError:
        return LostFileError(
            f"{self.commit_file(number)} {absence(cause)}, though that commit was made. "
            f"{repair_advice(self._root)}"
        )

    def _was_made(self, number: int) -> bool:
        """Whether anything but the pointer shows that, for a commit whose file is not found."""
        return _is_there(self.mark_file(number)) or _is_there(self.commit_file(number + 1))

    def _made_commit(self, number: int) -> Build:
        """Read a commit that is known to have been made, though a cache may not show it yet."""
        file = self.commit_file(number)

        def read() -> Build:
            try:
                return self._parsed(file, lambda data: _build(data, number))
            except MissingError as error:
                if self._was_pruned(number):  # No wait would bring it back.
                    raise self.lost(number) from error
                raise

        try:
            return file.when_visible(read)
        except MissingError as error:
            raise self.lost(number, error) from error

    def _was_pruned(self, number: int) -> bool:
        with contextlib.suppress(LoaderError):  # `repair` reads a log that has no manifest.
            return number <= manifest_in(self._root / MANIFEST).pruned_commit
        return False

    def _read(self, file: ReadablePath, parse: Callable[[bytes], T]) -> T | None:
        """None if there is no such file."""
        try:
            return self._parsed(file, parse)
        except MissingError:
            return None

    def _parsed(self, file: ReadablePath, parse: Callable[[bytes], T]) -> T:
        def read() -> T:
            try:
                return parse(file.read())
            except BAD_JSON as error:
                raise LostFileError(
                    f"{file} is damaged ({error}). {repair_advice(self._root)}"
                ) from error
            except DataError as error:  # It is from a newer release.
                raise DataError(f"{file}: {error}") from None

        return file.recheck(read)


def summary_end(number: int) -> int:
    """The last commit of the summary that has this one. It is the one to have a checkpoint."""
    return number + -number % SUMMARY_COMMITS


def unless_lost(read: Callable[..., T], *arguments: object) -> T | None:
    """None if the file is missing or damaged. One from a newer release stays an error."""
    with contextlib.suppress(MissingError, LostFileError):
        return read(*arguments)
    return None


def signed(content: Json) -> bytes:
    """One line of JSON with a version and a checksum, as all small files of a run have it."""
    content = {"version": VERSION} | content
    with_checksum = content | {"sha256": checksum(content)}
    return json.dumps(with_checksum, separators=(",", ":")).encode() + b"\n"


def unsigned(line: bytes, where: object = "It") -> Json:
    """What was given to `signed`. Raises one of `BAD_JSON`, or a `DataError` if it is too new."""
    content: Json = json.loads(line)
    check_version(content, where)
    if content.pop("sha256") != checksum(content):
        raise ValueError("its checksum does not match")
    del content["version"]
    return content


def commit_line(number: int, build: Build) -> bytes:
    return signed({"commit": number, "build": build.to_json()})


def _is_there(file: ReadablePath) -> bool:
    try:
        file.read()
    except MissingError:
        return False
    return True


def _pointer(line: bytes) -> int:
    return int(unsigned(line)["commit"])


def _totals(line: bytes, number: int) -> Totals:
    totals = Totals.from_json(unsigned(line))
    if totals.commit != number:
        raise ValueError("it is that of another commit")
    return totals


def _column_use(line: bytes) -> Json:
    content = json.loads(line)
    if content.keys() != {"column", "shape"}:
        return unsigned(line)
    # The releases of format 3 wrote neither a version nor a checksum.
    return {"column": str(content["column"]), "shape": list(map(int, content["shape"]))}


def _commit(line: bytes) -> Commit:
    content = unsigned(line)
    return Commit(content["commit"], Build.from_json(content["build"]))


def _build(data: bytes, number: int) -> Build:
    return _builds(data, range(number, number + 1))[number]


def _builds(data: bytes, numbers: range) -> dict[int, Build]:
    """Of a file that must have just these commits."""
    commits = list(map(_commit, data.splitlines()))
    if [commit.number for commit in commits] != list(numbers):
        raise ValueError("it is cut short, or holds other commits")
    return dict(commits)
