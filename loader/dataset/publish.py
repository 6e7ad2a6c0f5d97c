"""Publishing a conversion's build: as a dataset of its own, or as one commit of a dataset."""

import contextlib
import functools
from collections.abc import Iterator

from loader.dataset import claim
from loader.dataset.build import lanes_for
from loader.dataset.columns import Columns, large_in_builds
from loader.dataset.committing import add_commit, open_for_commits
from loader.dataset.folder import MANIFEST, delete_build, log_names, lost_manifest
from loader.dataset.holdout import store_share
from loader.dataset.inventory import Inventory
from loader.dataset.manifest import Build, Manifest, read_manifest
from loader.dataset.snapshot import Snapshot
from loader.dataset.tracing import read_origins
from loader.errors import DataError, LostFileError, MissingError, StorageError, UsageError
from loader.games import Game
from loader.storage import ReadablePath, WritablePath
from loader.storage.paths import PARTIAL
from loader.table.origins import Origins, RecordedGame


class Destination:
    """A folder for a conversion. It knows what there may be replaced or deleted, and when."""

    def __init__(self, folder: WritablePath, overwrite: bool) -> None:
        self.folder, self.overwrite = folder, overwrite
        self.claim = claim.Claim(folder)
        self._found: bytes | None = None  # the manifest that `prepare` allowed to be replaced
        self._build: str | None = None  # the one that `prepare` allowed to be written
        self._has_writers = False  # whose files may be there before a commit lists them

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
        listed = {f"{build.id}/{name}" for name in build.files}
        self._delete([name for name in self._own_names() if name not in listed])

    def _may_have_games(self, manifest: Manifest) -> bool:
        """A log that the manifest does not name may be all that is left of a run."""
        return bool(manifest.log or (not self.overwrite and log_names(self.folder)))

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

    def _own_names(self) -> list[str]:
        """Those that may be deleted."""
        if self._has_writers:
            return []
        renewing = self.claim.file.path.rpartition("/")[2]
        return [name for name in Inventory(self.folder).files if not name.startswith(renewing)]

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
    """Adds a conversion as one commit, unless the dataset has its games already.

    It is made before the build's files are written, and told to `commit` afterwards.

    Args:
        before: All that the folder held a moment ago, if that was a dataset.

    Attributes:
        may_repeat_games: Some of the dataset has no sources, so not all repeats could be seen.
    """

    def __init__(
        self,
        folder: WritablePath,
        before: Snapshot | None,
        game: Game,
        positions: int,
        build_id: str,
        origins: Origins,
    ) -> None:
        self._folder, self._build_id = folder, build_id
        self._files: dict[RecordedGame, list[str]] = {}  # of each new game, less its file
        for new in origins.games():
            self._files.setdefault(new._replace(file=""), []).append(new.file)
        self.may_repeat_games = False
        builds = before.builds if before else []
        self._refuse_repeats(builds)  # A refusal should come before the dataset is given a log.
        checked = {build.id for build in builds}
        # Once there is a log, no conversion takes the new build's files for leftovers.
        self._dataset = open_for_commits(folder, game, lanes_for(positions)).reaching_back()
        self._refuse_repeats([b for b in self._dataset.builds if b.id not in checked])

    @property
    def newest(self) -> int:
        """The newest commit that has been seen."""
        return self._dataset.commit

    def commit(self, build: Build, share: float | None) -> bool:
        """Add the build, and store any share that was named. False if it was there already."""
        if self._dataset.manifest.was_pruned(build.id):
            delete_build(self._folder, build.id, build.files)
        if self._has(build.id):
            return False
        _check_written(self._folder, build)
        try:
            Columns(self._dataset).settle(build.columns, large_in_builds(self._dataset, [build]))
            self._dataset, added = add_commit(self._dataset, build, self._refuse_repeats)
        except UsageError:  # A shape differs, or an append that overlaps this one was quicker.
            with contextlib.suppress(StorageError):
                delete_build(self._folder, build.id, build.files)
            raise
        if added and share is not None:
            store_share(self._dataset, share)
        return added

    def _has(self, build_id: str) -> bool:
        is_listed = any(build.id == build_id for build in self._dataset.builds)
        return is_listed or self._dataset.manifest.was_pruned(build_id)

    def _refuse_repeats(self, builds: list[Build]) -> None:
        """Raise if one of these builds has the new games already.

        Two sources may well share a game, but not all games, nor one with the same players at the
        same line of the same file.
        """
        if any(build.id == self._build_id for build in builds):  # The same append was quicker.
            return
        keys = {game.key for game in self._files}
        for build in builds:
            if not build.is_shuffled:  # A writer's games come from no file.
                continue
            old = read_origins(self._folder, build).games()
            self.may_repeat_games |= not old
            has_all = all(game.key in keys for game in old)
            if repeats := [game for game in old if has_all or self._is_new_too(game)]:
                example = min(game.file for game in repeats)
                raise UsageError(
                    f"{self._folder} already has {len(repeats):,} of these games, "
                    f"{f'such as one in {example}, ' if example else ''}from another source or "
                    "with other flags, so nothing was appended. Name only the new files, or merge "
                    f"the two: board-loader convert {self._folder} SOURCE NEW --dedup exact"
                )

    def _is_new_too(self, old: RecordedGame) -> bool:
        """Paths start at whatever folder was named, so one may be the end of the other."""
        paths = filter(None, self._files.get(old._replace(file=""), [])) if old.file else []
        return any(f"/{old.file}".endswith(f"/{p}") or p.endswith(f"/{old.file}") for p in paths)


def _check_written(folder: ReadablePath, build: Build) -> None:
    """Raise if one of the build's shards is missing, or has the wrong size."""
    for shard in build.shards:
        file, size = folder / build.shard_path(shard), None
        with contextlib.suppress(MissingError):
            size = file.when_visible(functools.partial(file.read_range, 0, 1))[1]
        if size != shard.bytes:
            raise StorageError(
                f"{file} was written, but is not there in full. Check that all nodes share this "
                "storage, then run the same command again."
            )
