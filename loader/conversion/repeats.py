"""Recognising a conversion that an earlier release finished, so that a repeat leaves it alone.

A build's id is a hash of what was read. So once a reader is corrected, the same command gives
another id, and a scheduler's retry would fail, or append the same games again. Instead, a build
counts as the same conversion if earlier readers made it, with the same options, from as many rows.

Which readers made a build is noted in its sources.bin, as `readers.REVISION`. The oldest builds
have no such file. Where the readers are the same, another id means that the input has changed.
"""

from dataclasses import dataclass

from loader import readers
from loader.conversion.options import BuildOptions
from loader.conversion.read import ReadResult
from loader.dataset.manifest import Build, read_manifest
from loader.dataset.origins import NO_ORIGINS, Origins, read_origins
from loader.dataset.publish import incomplete_shard
from loader.dataset.snapshot import Snapshot
from loader.errors import DataError, MissingError
from loader.storage import WritablePath


@dataclass(frozen=True)
class EarlierBuild:
    """A build in `dataset` that is to be left as it is."""

    dataset: Snapshot
    build: Build

    @property
    def was_pruned(self) -> bool:
        return self.dataset.manifest.was_pruned(self.build.id)

    @property
    def remedy(self) -> str:
        manifest = self.dataset.manifest
        if not manifest.log:
            return "--overwrite reads it afresh"
        if self.build in manifest.builds:
            return (
                "To read it afresh, convert to a new place: --overwrite does not, since that would "
                "drop what was appended"
            )
        return "--overwrite reads it afresh, but replaces the whole dataset with all its commits"

    @property
    def note(self) -> str:
        """For the summary."""
        if self.was_pruned:
            return "the dataset had this conversion and has pruned it, so it is not written again"
        return (
            "this conversion is from an earlier release, or lost its sources, and is left as it "
            f"is. {self.remedy}"
        )

    @property
    def warning(self) -> str:
        """For when the sources now give other positions than it holds."""
        return (
            f"Nothing was written: {self.dataset.root} already has a conversion of as many rows "
            "with these options. It differs from what is read now, because a reader was corrected "
            f"or because the sources have changed. {self.remedy}."
        )

    def check_complete(self) -> None:
        if self.was_pruned:
            return
        if file := incomplete_shard(self.dataset.root, self.build):
            raise DataError(
                f"{file} is missing or cut short, and only the release that made it can write it "
                f"again. Restore it from a copy. {self.remedy}."
            )


def find_earlier_build(
    folder: WritablePath,
    found: ReadResult,
    options: BuildOptions,
    build_id: str,
    *,
    append: bool,
    overwrite: bool,
) -> EarlierBuild | None:
    """The build in `folder` that an earlier release made by this conversion, if it is to stay.

    With `overwrite` it stays only in a dataset that can grow, whose commits would go with it.
    """
    try:
        dataset = Snapshot.start(folder, read_manifest(folder))
        if append:  # Only then can the conversion be one of the commits.
            dataset = dataset.at(None)
    except (MissingError, DataError):
        return None  # The later steps make the dataset, or report its damage.
    if dataset.game != found.corpus.game or (overwrite and not dataset.manifest.log):
        return None

    builds = dataset.manifest.builds + dataset.appended  # The first are there even if pruned.
    with_this_id = [build for build in builds if build.id == build_id]
    for build in with_this_id or builds:
        if build.options != options.to_json() or build.counts["rows_read"] != found.rows_read:
            continue
        if _is_earlier_reading(dataset, build, found.corpus.origins):
            return EarlierBuild(dataset, build)
    return None


def _is_earlier_reading(dataset: Snapshot, build: Build, read_now: Origins) -> bool:
    """Whether earlier readers made the build, and nothing shows that they read other sources."""
    try:
        stored = read_origins(dataset.root, build)
    except DataError:
        return False  # An ordinary repeat mends a damaged sources.bin.
    if stored is NO_ORIGINS:
        return build in dataset.manifest.builds  # Builds that old were never commits.
    if stored.revision >= readers.REVISION:
        return False
    # Self-play programs write files of equal length, so as many rows alone would prove too little.
    # A correction may change the moves, and files may move, so either kind of match is enough.
    return _files(stored) == _files(read_now) or _game_keys(stored) == _game_keys(read_now)


def _files(origins: Origins) -> set[str]:
    return {origins.texts[number] for number in origins.spans["file"].tolist()}


def _game_keys(origins: Origins) -> set[int]:
    """A hash of each game's boards and moves."""
    return set(origins.spans["key"].tolist())
