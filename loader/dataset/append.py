"""Adding a conversion to a dataset as one commit, unless the dataset has its games already."""

import contextlib

from loader.dataset.build import delete_build, lanes_for
from loader.dataset.committing import add_commit, open_for_commits
from loader.dataset.manifest import Build
from loader.dataset.origins import Origins, read_origins
from loader.dataset.publish import check_written, holds_dataset
from loader.dataset.shapes import Shapes
from loader.dataset.snapshot import Snapshot
from loader.errors import StorageError, UsageError
from loader.games import Game
from loader.storage import WritablePath


class Appender:
    """Made before a converted build's files are written, and told to `commit` afterwards.

    Attributes:
        may_repeat_games: Some of the dataset has no sources, so not all repeats could be seen.
    """

    def __init__(
        self, folder: WritablePath, game: Game, positions: int, build_id: str, origins: Origins
    ) -> None:
        self._folder, self._games = folder, origins.games()
        self.may_repeat_games = False
        checked: set[str] = set()
        if holds_dataset(folder):  # A refusal should come before the dataset is given a log.
            self._dataset = Snapshot.open(folder)
            if self._has(build_id):
                return
            self._refuse_repeats(self._dataset.builds)
            checked = {build.id for build in self._dataset.builds}
        # Once there is a log, no conversion takes the new build's files for leftovers.
        opened = open_for_commits(folder, game, lanes_for(positions))
        self._dataset = opened.reaching_back()
        if not self._has(build_id):
            self._refuse_repeats([b for b in self._dataset.builds if b.id not in checked])

    @property
    def newest(self) -> int:
        """The newest commit that has been seen."""
        return self._dataset.commit

    def commit(self, build: Build) -> bool:
        """Add the build. Returns False if it was there already."""
        if self._dataset.manifest.was_pruned(build.id):
            delete_build(self._folder, build)
        if self._has(build.id):
            return False
        check_written(self._folder, build)
        try:
            Shapes(self._dataset).settle(build.columns)
            self._dataset, added = add_commit(self._dataset, build, self._refuse_repeats)
        except UsageError:  # A shape differs, or an append that overlaps this one was quicker.
            with contextlib.suppress(StorageError):
                delete_build(self._folder, build)
            raise
        return added

    def _has(self, build_id: str) -> bool:
        is_listed = any(build.id == build_id for build in self._dataset.builds)
        return is_listed or self._dataset.manifest.was_pruned(build_id)

    def _refuse_repeats(self, builds: list[Build]) -> None:
        """Raise if one of these builds has the new games already.

        Two sources may well share a game, but not at the same line of the same file, nor all games.
        """
        keys = {key for key, _, _ in self._games}
        for build in builds:
            if not build.is_shuffled:  # A writer's games come from no file.
                continue
            old = read_origins(self._folder, build).games()
            self.may_repeat_games |= not old
            repeats = len(old)
            if not all(key in keys for key, _, _ in old):
                repeats = sum(1 for _, file, _ in old & self._games if file)
            if repeats:
                raise UsageError(
                    f"{self._folder} already has {repeats:,} of these games, from another source "
                    "or with other flags, so nothing was appended. Name only the new files, or "
                    f"merge the two: board-loader convert {self._folder} SOURCE NEW --dedup exact"
                )
