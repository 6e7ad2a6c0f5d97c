"""Publishing a build: what in a dataset's folder may be replaced or deleted, and when."""

import contextlib
import dataclasses
import re
import secrets
from collections.abc import Iterator

from loader.dataset import claim
from loader.dataset.build import lanes_for
from loader.dataset.commits import Committer
from loader.dataset.manifest import (
    FORMAT,
    LOG_FOLDER,
    MANIFEST,
    REJECTS,
    Build,
    Manifest,
    read_manifest,
)
from loader.dataset.origins import (
    SOURCE_ROWS_ENDING,
    SPANS_FILE,
    Origins,
    read_origins,
    source_rows_name,
)
from loader.dataset.snapshot import Snapshot
from loader.errors import DataError, MissingError, StorageError, UsageError
from loader.games import Game
from loader.storage import ReadablePath, WritablePath
from loader.storage.base import PARTIAL

_OUR_MANIFEST = re.compile(rf'"format"\s*:\s*"{FORMAT}"'.encode())
_BUILD_FILE = re.compile(
    rf"[0-9a-f]{{16}}/((train|val)-\d{{6}}(\.tar|{re.escape(SOURCE_ROWS_ENDING)})"
    rf"|{re.escape(REJECTS)}|{re.escape(SPANS_FILE)})"
    rf"|{LOG_FOLDER}/(\d{{10}}\.json|\d{{10}}-\d{{10}}\.jsonl|probe)"
)
_UPGRADE_TRIES = 5


class Destination:
    def __init__(self, folder: WritablePath, overwrite: bool) -> None:
        self.folder, self._overwrite = folder, overwrite
        self.claim = claim.Claim(folder)
        self._found: bytes | None = None  # the manifest that `prepare` allowed to be replaced
        self._has_writers = False  # whose files may be there before a commit lists them

    def check_ours(self) -> None:
        """Refuse a place that holds other files and no dataset."""
        with contextlib.suppress(MissingError):
            if self.folder.size() is not None:
                raise UsageError(
                    f"{self.folder} is a file, and the last argument must be the destination "
                    "folder. Add one."
                )
        if holds_dataset(self.folder):
            return
        for name in self._names():
            stray = name.rpartition("/")[2] == ".DS_Store"
            damaged = name == MANIFEST and any(map(_BUILD_FILE.fullmatch, self._names()))
            if not (stray or damaged or is_ours(name) or name.startswith(claim.PREFIX)):
                if holds_dataset(self.folder):  # A writer has just made it.
                    return
                raise UsageError(
                    f"{self.folder} holds no dataset, but other files, such as {name}. The last "
                    "argument is the destination: name a new or empty folder."
                )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        existed = self.folder.exists()
        try:
            with self.claim:
                with contextlib.suppress(MissingError, DataError):
                    self._has_writers = bool(read_manifest(self.folder).log)
                try:
                    yield
                except BaseException:
                    # Complete shards stay, for the same command to keep.
                    with contextlib.suppress(StorageError):
                        self._delete_partial_files()
                    raise
        finally:
            if not existed:
                with contextlib.suppress(StorageError):
                    self.folder.prune()

    def prepare(self, build: str) -> None:
        """Check that `build` may be published here, and clear what failed conversions left."""
        self.claim.check_not_being_deleted(build)
        self._found = self._manifest_bytes()
        try:
            manifest = read_manifest(self.folder)
            published, self._has_writers = [b.id for b in manifest.builds], bool(manifest.log)
        except MissingError:
            published = []
        except DataError as error:
            if not self._overwrite:
                raise UsageError(f"{error} To replace the dataset, add --overwrite.") from error
            return  # With no list of what is in use, nothing is deleted until the new one is whole.
        if self._found and published != [build] and not self._overwrite:
            raise UsageError(
                f"{self.folder} holds a different dataset (other input, other flags, or files that "
                "an earlier release read otherwise). Add --overwrite to replace it or --append to "
                "add to it, or name another place."
            )
        self._delete(
            [n for n in self._own_names() if n.partition("/")[0] not in (*published, build)]
        )

    def publish(self, manifest: Manifest) -> bool:
        """Write the manifest, then delete what it does not list. False if it was already there."""
        (build,) = manifest.builds
        changed = True
        with contextlib.suppress(MissingError, DataError):
            # Neither a log that it has gained nor the keys of later releases count.
            changed = dataclasses.replace(read_manifest(self.folder), log=None) != manifest
        # `prepare` saw this very build. Its counts may differ, and no commit is dropped for that.
        changed &= self._overwrite or not self._has_writers
        if changed:
            data = manifest.to_bytes()
            with self.claim.replacing(self.folder / MANIFEST, data):
                self._check_ready(build)
            self._found, self._has_writers = data, False
        else:
            self.claim.confirm()
            self._check_ready(build)
        beside = (REJECTS, SPANS_FILE, *map(source_rows_name, build.shards))
        listed = {*map(build.shard_path, build.shards), *(f"{build.id}/{n}" for n in beside)}
        self._delete([name for name in self._own_names() if name not in listed])
        return changed

    def _check_ready(self, build: Build) -> None:
        self._check_unchanged()
        self.claim.check_not_being_deleted(build.id)
        _check_written(self.folder, build)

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


class Appender:
    """Adds one converted build to a dataset, unless it is there already."""

    def __init__(
        self, folder: WritablePath, game: Game, positions: int, build_id: str, origins: Origins
    ) -> None:
        self._committer: Committer | None = None
        self.may_repeat_games = False  # unseen, because some of the dataset has no sources
        found = Snapshot.open(folder) if holds_dataset(folder) else None
        if found and build_id in (build.id for build in found.builds):
            self._snapshot = found
            return
        if found:
            self.may_repeat_games = not _refuse_repeats(found, origins)
        # Once there is a log, no conversion takes the new build's files for leftovers.
        manifest = open_for_commits(folder, game, lanes_for(positions))
        self._snapshot = found.reopened() if found else Snapshot(folder, manifest)
        self._committer = Committer(folder / str(manifest.log), self._snapshot.commit)

    @property
    def newest(self) -> int:
        return self._committer.newest if self._committer else self._snapshot.commit

    def commit(self, build: Build) -> bool:
        """False if it was there already."""
        if not self._committer:
            return False
        _check_written(self._snapshot.root, build)
        added = self._committer.commit(build)
        self._snapshot.reopened()  # The commit counts only if this is still the dataset.
        with contextlib.suppress(StorageError):  # Readers can do without.
            self._committer.summarise(self._snapshot.commit)
        return added


def _refuse_repeats(dataset: Snapshot, origins: Origins) -> bool:
    """Raise if the dataset has these games already. Returns whether all of it could be checked.

    Two sources may well share a game, but not at the same line of the same file, nor all games.
    """
    all_checked = True
    new = origins.games()
    keys = {key for key, _, _ in new}
    for build in filter(lambda build: build.is_shuffled, dataset.builds):
        old = read_origins(dataset.root, build).games()
        all_checked &= bool(old)
        holds_all = all(key in keys for key, _, _ in old)
        if repeats := old if holds_all else [file for _, file, _ in old & new if file]:
            raise UsageError(
                f"{dataset.root} already has {len(repeats):,} of these games, from another source "
                "or with other flags, so nothing was appended. Name only the new files, or merge "
                f"the two: board-loader convert {dataset.root} SOURCE NEW --dedup exact"
            )
    return all_checked


def incomplete_shard(folder: ReadablePath, build: Build) -> ReadablePath | None:
    """The first of the build's shards that is missing or has the wrong size, if any."""
    for shard in build.shards:
        file, size = folder / build.shard_path(shard), None
        with contextlib.suppress(MissingError):
            size = file.read_range(0, 1)[1]
        if size != shard.bytes:
            return file
    return None


def _check_written(folder: ReadablePath, build: Build) -> None:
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


def open_for_commits(folder: WritablePath, game: Game, lanes: int) -> Manifest:
    """The manifest of a dataset that can grow, which is made, or given a log, if need be.

    A store that cannot commit safely is refused before anything changes.
    """
    log, failure = f"commits-{secrets.token_hex(8)}", None
    if not holds_dataset(folder):
        Destination(folder, False).check_ours()
        (folder / MANIFEST).create(Manifest(game, lanes, [], log=log).to_bytes())
    for _ in range(_UPGRADE_TRIES):
        manifest = read_manifest(folder)
        if manifest.game != game:
            raise UsageError(f"{folder} holds {manifest.game}, so {game} cannot be added to it.")
        probe = folder / f"{manifest.log or log}/probe"
        probe.create(b"")
        if manifest.log:
            return manifest
        probe.delete()
        (folder / log).prune()
        try:
            grown = dataclasses.replace(manifest, log=log).to_bytes()
            with claim.Claim(folder) as held, held.replacing(folder / MANIFEST, grown):
                if read_manifest(folder) != manifest:
                    held.taken_over()
        except StorageError as error:  # Most likely another writer has done the same.
            failure = error
    raise failure or StorageError(f"{folder} keeps being replaced. Try again when that has ended.")


def is_ours(name: str) -> bool:
    """Whether only we could have written this. Other files are never deleted."""
    if name.endswith(PARTIAL):
        name = name.removesuffix(PARTIAL).rpartition(".")[0]
        if name == MANIFEST or name.startswith(claim.PREFIX):
            return True
    return bool(_BUILD_FILE.fullmatch(name))
