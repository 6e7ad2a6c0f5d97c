"""The log of a growing dataset: its commits, each of which adds one build.

Commit n is a file of one line, created only if it is absent. A writer that loses the race for n
tries n + 1, so no process can undo another's work, however long it stalls.

The log's other files only repeat what the commits say. For every hundred commits, a summary joins
them and a checkpoint has their totals, which keeps opening quick. The pointer names a commit that
has been made, which shows if any is lost. Copies of the commits and the manifest serve `repair`.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from loader.dataset.manifest import (
    BAD_JSON,
    BUILD_FOLDER,
    MANIFEST,
    MANIFEST_COPY_ENDING,
    VERSION,
    Build,
    Json,
    Manifest,
    check_version,
    checksum,
    manifest_in,
    repair_advice,
)
from loader.dataset.totals import Totals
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
COMMIT_COPY = "commit.json"  # in a build's folder
PROBE = "probe"
SHAPE_PREFIX = "column-"  # see `loader.dataset.shapes`
LOG_FILE = r"(\d{10})(?:\.json|\.totals\.json|-(\d{10})\.jsonl)"
POINTER_ENDING = ".newest"
HOLDOUT_ENDING = ".holdout"  # see `loader.dataset.holdout`


class Log:
    """Names and reads the files of a dataset's log."""

    def __init__(self, root: ReadablePath, manifest: Manifest) -> None:
        self._root, self._manifest = root, manifest
        self.folder = root / str(manifest.log)
        # These lie outside the folder, so that they outlast its loss.
        self.pointer = root / f"{manifest.log}{POINTER_ENDING}"
        self.manifest_copy = root / f"{manifest.log}{MANIFEST_COPY_ENDING}"
        self.holdout_file = root / f"{manifest.log}{HOLDOUT_ENDING}"

    def commit_file(self, number: int) -> ReadablePath:
        return self.folder / f"{number:010d}.json"

    def summary_file(self, after: int) -> ReadablePath:
        return self.folder / f"{after + 1:010d}-{after + SUMMARY_COMMITS:010d}.jsonl"

    def checkpoint_file(self, number: int) -> ReadablePath:
        return self.folder / f"{number:010d}.totals.json"

    def commit(self, number: int) -> Build | None:
        """The build in that commit's own file, or None if there is no such file."""
        return self._read(self.commit_file(number), lambda data: _builds(data, number - 1, 1)[0])

    def appears(self, number: int) -> bool:
        """Whether there is such a commit, once any cache has had time to show it."""
        file = self.commit_file(number)
        with contextlib.suppress(MissingError):
            file.when_visible(file.read)
            return True
        return False

    def summary(self, after: int) -> list[Build] | None:
        """The builds of the hundred commits after that one, or None if they have no summary."""
        return self._read(self.summary_file(after), lambda d: _builds(d, after, SUMMARY_COMMITS))

    def checkpoint(self, at_most: int, above: int) -> Totals | None:
        """The latest checkpoint in that range of commits, if there is any."""
        for number in range(at_most - at_most % SUMMARY_COMMITS, above, -SUMMARY_COMMITS):
            totals = self._read(self.checkpoint_file(number), _totals)
            if totals and totals.commit == number:
                return totals
        return None

    def copy_of_commit(self, build_id: str) -> tuple[int, Build] | None:
        """The commit that added this build, as the copy in the build's folder has it."""
        return self._read(self._root / f"{build_id}/{COMMIT_COPY}", _commit)

    def holdout(self) -> float | None:
        """The share that was named last, or None if there is no such file."""
        return self._read(self.holdout_file, lambda data: float(_unsigned(data)["holdout"]))

    def builds_after(self, number: int, known: int) -> Iterator[Build]:
        """The builds of all later commits. Those up to `known` must be there."""
        while True:
            start = number - number % SUMMARY_COMMITS
            if builds := self.summary(start):
                yield from builds[number - start :]
            else:
                for later in range(number + 1, start + SUMMARY_COMMITS + 1):
                    build = self.commit(later)
                    if not build and (later <= known or self.commit(later + 1)):
                        build = self._made_commit(later)
                    if not build:
                        return
                    yield build
            number = start + SUMMARY_COMMITS

    def pointed_to(self) -> int | None:
        """The commit that the pointer names. Later ones may exist. None if there is no pointer."""
        try:
            return self._parsed(self.pointer, lambda data: int(_unsigned(data)["commit"]))
        except HiddenError as error:  # Commits that are forbidden would look like the log's end.
            if not self._can_be_read():
                raise StorageError(
                    f"{error} Nor can anything in {self.folder} be read, so the dataset would lack "
                    "its commits. Allow reading all of its files."
                ) from None
        except (MissingError, DataError):
            pass  # The next commit writes it afresh.
        return None

    def _can_be_read(self) -> bool:
        """Runs of format 2 have no pointer, but every log has its probe or a first commit."""
        for file in (self.folder / PROBE, self.commit_file(self._manifest.pruned_commit + 1)):
            with contextlib.suppress(MissingError):
                file.read()
                return True
        return False

    def newest_known(self) -> int:
        """A commit that has certainly been made: by the pointer or, with none, by a listing."""
        pointed_to = self.pointed_to()
        return self.newest_listed() if pointed_to is None else pointed_to

    def newest_listed(self) -> int:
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

    def _made_commit(self, number: int) -> Build:
        """Read a commit that is known to have been made, though a cache may not show it yet."""
        file = self.commit_file(number)

        def read() -> Build:
            try:
                return self._parsed(file, lambda data: _builds(data, number - 1, 1)[0])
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


def checkpoints_between(after: int, last: int) -> range:
    """The commits in that range that end a summary, and so are to have a checkpoint."""
    return range(after - after % SUMMARY_COMMITS + SUMMARY_COMMITS, last + 1, SUMMARY_COMMITS)


def last_commit_in(name: str) -> int:
    """The highest commit that a file of the log's folder covers, or 0 for any other name."""
    match = re.fullmatch(LOG_FILE, name)
    return int(match[2] or match[1]) if match else 0


def commit_line(number: int, build: Build) -> bytes:
    return _signed({"commit": number, "build": build.to_json()})


def checkpoint_line(totals: Totals) -> bytes:
    return _signed(totals.to_json())


def pointer_line(number: int) -> bytes:
    return _signed({"commit": number})


def holdout_line(share: float) -> bytes:
    return _signed({"holdout": share})


def _signed(content: Json) -> bytes:
    content = {"version": VERSION} | content
    signed = content | {"sha256": checksum(content)}
    return json.dumps(signed, separators=(",", ":")).encode() + b"\n"


def _unsigned(line: bytes) -> Json:
    content: Json = json.loads(line)
    check_version(content, "It")
    if content.pop("sha256") != checksum(content):
        raise ValueError("its checksum does not match")
    return content


def _totals(line: bytes) -> Totals:
    return Totals.from_json(_unsigned(line))


def _commit(line: bytes) -> tuple[int, Build]:
    content = _unsigned(line)
    return content["commit"], Build.from_json(content["build"])


def _builds(data: bytes, after: int, count: int) -> list[Build]:
    """Of a file that must have so many commits, from `after` + 1 on."""
    commits = list(map(_commit, data.splitlines()))
    if [number for number, _ in commits] != list(range(after + 1, after + count + 1)):
        raise ValueError("it is cut short, or holds other commits")
    return [build for _, build in commits]
