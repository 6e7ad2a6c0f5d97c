"""Adding a conversion to a dataset as one commit, unless the dataset has its games already."""

import contextlib

from loader.dataset.build import delete_build, lanes_for
from loader.dataset.committing import add_commit, open_for_commits
from loader.dataset.manifest import Build
from loader.dataset.number_kinds import large_in_builds
from loader.dataset.publish import check_written, holds_dataset
from loader.dataset.shapes import Shapes
from loader.dataset.snapshot import Snapshot
from loader.dataset.tracing import read_origins
from loader.errors import StorageError, UsageError
from loader.games import Game
from loader.storage import WritablePath
from loader.table.origins import Origins, RecordedGame


class Appender:
    """Made before a converted build's files are written, and told to `commit` afterwards.

    Attributes:
        may_repeat_games: Some of the dataset has no sources, so not all repeats could be seen.
    """

    def __init__(
        self, folder: WritablePath, game: Game, positions: int, build_id: str, origins: Origins
    ) -> None:
        self._folder, self._build_id = folder, build_id
        self._files: dict[RecordedGame, list[str]] = {}  # of each new game, less its file
        for new in origins.games():
            self._files.setdefault(new._replace(file=""), []).append(new.file)
        self.may_repeat_games = False
        checked: set[str] = set()
        if holds_dataset(folder):  # A refusal should come before the dataset is given a log.
            builds = Snapshot.open(folder).builds
            self._refuse_repeats(builds)
            checked = {build.id for build in builds}
        # Once there is a log, no conversion takes the new build's files for leftovers.
        self._dataset = open_for_commits(folder, game, lanes_for(positions)).reaching_back()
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
            Shapes(self._dataset).settle(build.columns, large_in_builds(self._dataset, [build]))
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
