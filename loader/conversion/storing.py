"""The last stage of a conversion: writing its build, and publishing or appending it.

A published build is mended if it is damaged, and otherwise never changes. Another release may make
other shards of the same files and options, so no id proves that a build is this conversion. A
repeat makes the shards again, and compares them with those that the build lists.
"""

import dataclasses
import functools
import hashlib
import json
from dataclasses import dataclass

from loader.conversion.deduplicate import Deduplication
from loader.conversion.options import SPLITS, BuildOptions
from loader.conversion.read import ReadResult
from loader.conversion.runner import Runner
from loader.conversion.shuffle import write_shards
from loader.conversion.sources import Sources
from loader.dataset.build import WrittenShard, describe_build, new_manifest, write_unless_there
from loader.dataset.folder import MANIFEST, ORIGINS, REJECTS
from loader.dataset.holdout import SHARE_OF_SOURCES, common_share
from loader.dataset.manifest import Build, read_manifest
from loader.dataset.publish import Appender, Destination
from loader.dataset.snapshot import Snapshot
from loader.dataset.tracing import pack_origins
from loader.dataset.verify import any_fails, checks_of_origins, checks_of_rejects
from loader.errors import DataError, MissingError, StorageError, UsageError
from loader.storage import WritablePath
from loader.table.origins import Origins, ShortPaths

_PRUNED = "the dataset had this conversion and has pruned it, so it is not written again"
_NOT_CHECKED = (
    "some of the dataset has no sources, so it was not checked whether it had these games already"
)


@dataclass(frozen=True)
class Stored:
    """What became of a conversion. The fields are those of `Summary`."""

    build: Build
    shards_kept: int
    changed: bool
    notes: list[str] = dataclasses.field(default_factory=list)
    commit: int | None = None


@dataclass
class Conversion:
    """Positions that have been read and cleaned, and wait with the runner to be stored."""

    runner: Runner
    sources: Sources
    found: ReadResult
    kept: Deduplication
    options: BuildOptions
    shown: bool

    def publish_at(self, destination: Destination) -> Stored:
        folder, build_id = destination.folder, self._build_id
        dataset = _opened(folder, with_commits=False)
        if dataset and (published := self._find_in(dataset)):
            renews_sources = destination.overwrite and not dataset.manifest.log
            if repeat := self._repeat(folder, dataset, published, renews_sources):
                if not dataset.manifest.was_pruned(published.id):
                    destination.keep(published)
                return repeat
            if published.id == build_id:  # The old shards must stay until the new ones are whole.
                build_id = _hashed([build_id])
        destination.prepare(build_id)
        build, shards_kept = self._write(folder / build_id, build_id)
        corpus = self.found.corpus
        destination.publish(new_manifest(corpus.game, build, corpus.positions))
        return Stored(build, shards_kept, changed=True)

    def append_to(self, folder: WritablePath) -> Stored:
        build_id, corpus = self._build_id, self.found.corpus
        dataset = _opened(folder, with_commits=True)
        if dataset and (published := self._find_in(dataset)):
            if published.options["holdout"] != self.options.holdout:  # It inherited another.
                return Stored(published, len(published.shards), False, commit=dataset.commit)
            check_nodes(self.runner, self.sources, folder / MANIFEST)
            if repeat := self._repeat(folder, dataset, published, renews_sources=False):
                return dataclasses.replace(repeat, commit=dataset.commit)
            if self._has_same_input(published):
                raise UsageError(
                    f"{folder} already has this conversion, as an earlier release made it, so "
                    "nothing was appended. This release would write other shards. To have those, "
                    "convert to a new place."
                )
        if dataset and dataset.manifest.was_pruned(self._input_id):
            build_id = self._input_id  # By that id, the appender knows not to bring it back.
        appender = Appender(folder, dataset, corpus.game, corpus.positions, build_id, self._origins)
        check_nodes(self.runner, self.sources, folder / MANIFEST)
        build, shards_kept = self._write(folder / build_id, build_id)
        named_share = None if self.options.is_holdout_inherited else self.options.holdout
        changed = appender.commit(build, named_share)
        notes = [_NOT_CHECKED] if appender.may_repeat_games else []
        return Stored(build, shards_kept, changed, notes, appender.newest)

    @property
    def _input_id(self) -> str:
        """A hash of what was read and of the options. Stored datasets depend on its value."""
        corpus = self.found.corpus
        identity = [1, 1, corpus.digest, self.found.rejected, self.options.as_named().to_json()]
        if corpus.forgotten:  # The build's counts depend on it.
            identity.append(corpus.forgotten)
        return _hashed(identity)

    @property
    def _build_id(self) -> str:
        """Where rules decide which positions are kept, it also covers how many they kept."""
        if self.options.is_holdout_inherited:  # Its id must be the same under any share.
            return self._input_id
        if self.kept.counts or self.options.where:
            return _hashed([self._input_id, self.kept.split_sizes])
        return self._input_id

    @functools.cached_property
    def _paths(self) -> ShortPaths:
        return ShortPaths(self._roots)

    @property
    def _roots(self) -> tuple[str, ...]:
        return (*self.found.corpus.origins.roots, *map(str, self.sources.folders))

    @functools.cached_property
    def _origins(self) -> Origins:
        origins = dataclasses.replace(self.found.corpus.origins, roots=self._roots)
        return origins.shortened(self._paths)

    @functools.cached_property
    def _options(self) -> dict[str, object]:
        """As the build stores them. A `val` that is taken over from datasets brings its share."""
        stored = self.options.to_json()
        takes_over_val = self.kept.split_sizes[1] and not self.options.holdout
        if takes_over_val and (share := common_share(self.sources.datasets)):
            stored[SHARE_OF_SOURCES] = share
        return stored

    def _has_same_input(self, build: Build) -> bool:
        return build.id in (self._input_id, _hashed([self._input_id, _split_sizes(build)]))

    def _find_in(self, dataset: Snapshot) -> Build | None:
        """The build that may be this one: by its id, or as a first conversion that is alike."""
        first = dataset.manifest.builds
        for build in first + dataset.appended:
            if self._has_same_input(build):
                return build
        for build in [] if dataset.manifest.pruned else first:
            if (build.options, _split_sizes(build)) == (self._options, self.kept.split_sizes):
                return build
        return None

    def _repeat(
        self, root: WritablePath, dataset: Snapshot, build: Build, renews_sources: bool
    ) -> Stored | None:
        """Mend the build, if it has the shards of this conversion. None if it has others."""
        if dataset.manifest.was_pruned(build.id):
            return Stored(build, len(build.shards), changed=False, notes=[_PRUNED])
        if _split_sizes(build) != self.kept.split_sizes:
            return None
        folder = root / build.id
        with_sources = renews_sources or any_fails(checks_of_origins(root, build))
        written = self._write_shards(folder, with_sources, build)
        is_same = [each.shard for each in written] == build.shards
        if not (is_same and written[0].types == build.columns):  # Blocks omit constant columns.
            return None
        if build.counts["rejected"] != self.found.rejected:
            return None
        if with_sources:
            write_unless_there(folder / ORIGINS, pack_origins(self._origins))
        if renews_sources or any_fails(checks_of_rejects(root, build)):
            self._write_rejects(folder)
        return Stored(build, sum(each.was_there for each in written), changed=False)

    def _write(self, folder: WritablePath, build_id: str) -> tuple[Build, int]:
        """Write a new build. Also returns how many of its shards were there already."""
        written = self._write_shards(folder, with_sources=True)
        write_unless_there(folder / ORIGINS, pack_origins(self._origins))
        self._write_rejects(folder)
        build = describe_build(build_id, self._options, self._counts(written), written)
        return build, sum(each.was_there for each in written)

    def _write_shards(
        self, folder: WritablePath, with_sources: bool, published: Build | None = None
    ) -> list[WrittenShard]:
        corpus, seed = self.found.corpus, self.options.seed
        return write_shards(
            self.runner, corpus, self.kept, seed, folder, with_sources, self.shown, published
        )

    def _write_rejects(self, folder: WritablePath) -> None:
        if self.found.rejected:
            from loader.dataset.rejects import write_rejects  # Parquet is slow to import.

            batches = map(self.runner.fetch, self.found.reject_batches)
            write_rejects(folder / REJECTS, batches, self._paths.of)

    def _counts(self, written: list[WrittenShard]) -> dict[str, int]:
        found, expected = self.found, sum(self.kept.split_sizes)
        if (stored := sum(each.shard.positions for each in written)) != expected:
            raise AssertionError(f"{stored} positions were written, not {expected}")
        counts = {
            "games": found.games,
            "rows_read": found.rows_read,
            "rejected": found.rejected,
            "duplicates_removed": found.corpus.positions - stored,
            "full_history": sum(each.full_history for each in written),
        }
        return counts | self.kept.counts | found.left_out


def check_nodes(runner: Runner, sources: Sources, in_destination: WritablePath | None) -> None:
    """Fail early unless every node of a shared cluster sees the sources and the destination.

    `in_destination` is a file that this run wrote. Seeing it proves that a node has the same disk,
    and not just a folder at the same path.
    """
    paths = sources.all
    if sources.items:
        last_file = sources.items[-1]
        paths = [*paths, sources.folders[last_file.source].at(last_file.path)]
    needed = [(path, f"the source {path}") for path in paths if isinstance(path, WritablePath)]
    if in_destination:
        needed.append((in_destination, f"the destination {str(in_destination).rpartition('/')[0]}"))
    if complaints := runner.on_other_nodes(functools.partial(_first_unseen, needed)):
        node, what = next(iter(complaints.items()))
        others = f" (nor can {len(complaints) - 1} more see all)" if len(complaints) > 1 else ""
        raise StorageError(
            f"Node {node} cannot see {what}{others}. Use a disk that every node mounts at the "
            "same path, or an object store for which every node has credentials."
        )


def _first_unseen(needed: list[tuple[WritablePath, str]]) -> str | None:
    for location, description in needed:
        try:
            if not location.exists():
                return description
        except StorageError as error:
            return f"{description} ({error})"
    return None


def _opened(folder: WritablePath, with_commits: bool) -> Snapshot | None:
    """None if there is no dataset, or a damaged one. The later steps report that."""
    try:
        dataset = Snapshot.start(folder, read_manifest(folder))
        return dataset.at(None) if with_commits else dataset
    except (MissingError, DataError):
        return None


def _split_sizes(build: Build) -> tuple[int, ...]:
    return tuple(map(build.positions, SPLITS))


def _hashed(identity: list[object]) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
