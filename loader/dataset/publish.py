"""Publishing a build: what in a dataset's folder may be replaced or deleted, and when."""

import contextlib
import functools
import re
from collections.abc import Iterator

from loader.dataset import claim
from loader.dataset.build import is_whole_flush
from loader.dataset.commits import (
    COMMIT_COPY,
    HOLDOUT_ENDING,
    LOG_FILE,
    POINTER_ENDING,
    PROBE,
    SHAPE_PREFIX,
)
from loader.dataset.manifest import (
    BUILD_FOLDER,
    FORMAT,
    JOURNAL_NOTE,
    LOG_FOLDER,
    MANIFEST,
    MANIFEST_COPY_ENDING,
    REJECTS,
    Build,
    Manifest,
    log_names,
    lost_manifest,
    read_manifest,
)
from loader.dataset.tracing import SOURCE_ROWS_ENDING, SPANS_FILE, source_rows_name
from loader.errors import (
    DataError,
    DeniedError,
    LoaderError,
    LostFileError,
    MissingError,
    StorageError,
    UsageError,
)
from loader.storage import ReadablePath, WritablePath
from loader.storage.paths import PARTIAL

_OUR_MANIFEST = re.compile(rf'"format"\s*:\s*"{FORMAT}"'.encode())
_OUR_FILES = (
    rf"{BUILD_FOLDER}/(train|val)-\d{{6}}(\.tar|{re.escape(SOURCE_ROWS_ENDING)})",
    rf"{BUILD_FOLDER}/({re.escape(REJECTS)}|{re.escape(SPANS_FILE)}|{re.escape(COMMIT_COPY)})",
    rf"{LOG_FOLDER}/({LOG_FILE}|{PROBE}|{SHAPE_PREFIX}[\w-]+\.json)",
    rf"{LOG_FOLDER}({re.escape(POINTER_ENDING)}|{re.escape(MANIFEST_COPY_ENDING)})",
    rf"{LOG_FOLDER}{re.escape(HOLDOUT_ENDING)}",
    rf"{BUILD_FOLDER}/{re.escape(JOURNAL_NOTE)}",
)
_OUR_FILE = re.compile("|".join(_OUR_FILES))


class Destination:
    def __init__(self, folder: WritablePath, overwrite: bool) -> None:
        self.folder, self.overwrite = folder, overwrite
        self.claim = claim.Claim(folder)
        self._found: bytes | None = None  # the manifest that `prepare` allowed to be replaced
        self._build: str | None = None  # the one that `prepare` allowed to be written
        self._has_writers = False  # whose files may be there before a commit lists them

    def check_ours(self, to_add: bool = False) -> None:
        """Refuse a place that holds no dataset, but other files or games that would be lost.

        Args:
            to_add: A log is to be started there, which would hide the shards of a conversion too.
        """
        with contextlib.suppress(MissingError):
            if self.folder.size() is not None:
                raise UsageError(
                    f"{self.folder} is a file, and the last argument must be the destination "
                    "folder. Add one."
                )
        if holds_dataset(self.folder):
            return
        refusal = self._refusal_of_files(to_add)
        if refusal and not holds_dataset(self.folder):  # A writer may just have made it.
            raise refusal

    def _refusal_of_files(self, to_add: bool) -> LoaderError | None:
        if log_names(self.folder):
            return lost_manifest(self.folder)
        builds: dict[str, set[str]] = {}  # the names in each build's folder
        for name in self._names():
            stray = name.rpartition("/")[2] == ".DS_Store"
            damaged = name == MANIFEST and any(map(_OUR_FILE.fullmatch, self._names()))
            if not (stray or damaged or is_ours(name) or name.startswith(claim.PREFIX)):
                return UsageError(
                    f"{self.folder} holds no dataset, but other files, such as {name}. The last "
                    "argument is the destination: name a new or empty folder."
                )
            if _OUR_FILE.fullmatch(name):
                build_id, _, file = name.partition("/")
                builds.setdefault(build_id, set()).add(file)
        if any(is_whole_flush(names) or COMMIT_COPY in names for names in builds.values()):
            return lost_manifest(self.folder)
        if builds and to_add:
            return UsageError(
                f"{self.folder} holds the shards of a conversion, but no {MANIFEST}. Repeat that "
                "conversion first, or name a new or empty folder."
            )
        return None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        existed = self.folder.exists()
        try:
            with self.claim:
                with contextlib.suppress(MissingError, DataError):
                    self._has_writers = self._may_have_games(read_manifest(self.folder))
                try:
                    yield
                except BaseException:
                    # Complete shards stay, for the same command to keep.
                    with contextlib.suppress(StorageError):
                        self._delete_partial_files()
                        if self._build:  # Its folder is empty if the first shard failed.
                            self.claim.confirm()
                            (self.folder / self._build).prune()
                    raise
        finally:
            if not existed:
                with contextlib.suppress(StorageError):
                    self.folder.prune()

    def prepare(self, build: str) -> None:
        """Check that `build` may be published here, and clear what failed conversions left."""
        self.claim.check_not_being_deleted(build)
        self._build, self._found = build, self._manifest_bytes()
        try:
            manifest = read_manifest(self.folder)
            published = [each.id for each in manifest.builds]
            self._has_writers = self._may_have_games(manifest)
        except MissingError:
            published = []
        except DataError as error:
            if log_names(self.folder) and isinstance(error, LostFileError):
                raise lost_manifest(self.folder) from error
            if log_names(self.folder):
                raise
            if not self.overwrite:
                raise UsageError(f"{error} To replace the dataset, add --overwrite.") from error
            return  # With no list of what is in use, nothing is deleted until the new one is whole.
        if self._found and published != [build]:
            self._check_replaceable()
        self._delete(
            [n for n in self._own_names() if n.partition("/")[0] not in (*published, build)]
        )

    def _check_replaceable(self) -> None:
        """Raise unless the dataset that is here may give way to another."""
        different = (
            f"{self.folder} holds a different dataset (other input, other flags, or what an "
            "earlier release made of them), so nothing was written."
        )
        if self._has_writers:
            raise UsageError(
                f"{different} It has grown, and --overwrite would delete what was added. Convert "
                "to a new place, or give --append to add other games. To start afresh, delete "
                "the folder."
            )
        if not self.overwrite:
            raise UsageError(
                f"{different} Add --overwrite to replace it or --append to add to it, or convert "
                "to a new place."
            )

    def publish(self, manifest: Manifest) -> None:
        """Write the manifest, then delete what it does not list."""
        (build,) = manifest.builds
        data = manifest.to_bytes()
        with self.claim.replacing(self.folder / MANIFEST, data):
            self._check_ready(build)
        self._found = data
        self._delete_all_but(build)

    def keep(self, build: Build) -> None:
        """In place of `publish`, for a build that is published here already."""
        self.prepare(build.id)
        self.claim.confirm()
        self._check_ready(build)
        self._delete_all_but(build)

    def _delete_all_but(self, build: Build) -> None:
        beside = (REJECTS, SPANS_FILE, *map(source_rows_name, build.shards))
        listed = {*map(build.shard_path, build.shards), *(f"{build.id}/{n}" for n in beside)}
        self._delete([name for name in self._own_names() if name not in listed])

    def _may_have_games(self, manifest: Manifest) -> bool:
        """A log that the manifest does not name may be all that is left of a run."""
        return bool(manifest.log or (not self.overwrite and log_names(self.folder)))

    def _check_ready(self, build: Build) -> None:
        self._check_unchanged()
        self.claim.check_not_being_deleted(build.id)
        check_written(self.folder, build)

    def _check_unchanged(self) -> None:
        """A whole other conversion may have come and gone while this one was stalled."""
        if self._manifest_bytes() != self._found:
            self.claim.taken_over()

    def _manifest_bytes(self) -> bytes | None:
        try:
            return (self.folder / MANIFEST).read()
        except MissingError:
            return None

    def _names(self) -> Iterator[str]:
        return (file.path[len(self.folder.path) + 1 :] for file in self.folder.walk())

    def _own_names(self) -> list[str]:
        """Those that may be deleted."""
        if self._has_writers:
            return []
        renewing = self.claim.file.path.rpartition("/")[2]
        return [name for name in self._names() if is_ours(name) and not name.startswith(renewing)]

    def _delete(self, names: list[str]) -> None:
        self._delete_partial_files()
        if whole := [name for name in names if not name.endswith(PARTIAL)]:
            with self.claim.deleting(whole):
                self._check_unchanged()
                self._remove(whole)

    def _delete_partial_files(self) -> None:
        """Their names are random, so no later conversion can come to need one."""
        if names := [name for name in self._own_names() if name.endswith(PARTIAL)]:
            self.claim.confirm()
            self._remove(names)

    def _remove(self, names: list[str]) -> None:
        for name in names:
            (self.folder / name).delete()
        for folder in {name.partition("/")[0] for name in names if "/" in name}:
            (self.folder / folder).prune()


def incomplete_shard(folder: ReadablePath, build: Build) -> ReadablePath | None:
    """The first of a written build's shards that is missing or has the wrong size, if any."""
    for shard in build.shards:
        file, size = folder / build.shard_path(shard), None
        with contextlib.suppress(MissingError):
            size = file.when_visible(functools.partial(file.read_range, 0, 1))[1]
        if size != shard.bytes:
            return file
    return None


def check_written(folder: ReadablePath, build: Build) -> None:
    if file := incomplete_shard(folder, build):
        raise StorageError(
            f"{file} was written, but is not there in full. Check that all nodes share this "
            "storage, then run the same command again."
        )


def holds_dataset(folder: ReadablePath) -> bool:
    try:
        return bool(_OUR_MANIFEST.search((folder / MANIFEST).read_range(0, 100)[0]))
    except MissingError:
        return False
    except DeniedError:  # That may mean "missing", which it must if `folder` is really a file.
        with contextlib.suppress(StorageError):
            if isinstance(folder, WritablePath) and folder.size() is not None:
                return False
        raise


def is_ours(name: str) -> bool:
    """Whether only we could have written this. Other files are never deleted."""
    if name.endswith(PARTIAL):
        name = name.removesuffix(PARTIAL).rpartition(".")[0]
        if name == MANIFEST or name.startswith(claim.PREFIX):
            return True
    return bool(_OUR_FILE.fullmatch(name))
