"""`convert`: the steps of a conversion, in order."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence

from loader import readers
from loader.conversion import cluster
from loader.conversion.deduplicate import Deduplication, deduplicate
from loader.conversion.options import MAX_BAD, BuildOptions
from loader.conversion.read import ReadResult, read_sources
from loader.conversion.repeats import find_earlier_build
from loader.conversion.runner import LocalRunner, Runner
from loader.conversion.shuffle import write_shards
from loader.conversion.sources import Sources, find_sources, identity_of
from loader.conversion.splits import check_splits
from loader.conversion.summary import Summary, summary_of_build
from loader.dataset.append import Appender
from loader.dataset.build import WrittenShard, describe_build, new_manifest, write_unless_there
from loader.dataset.manifest import MANIFEST, REJECTS, read_manifest
from loader.dataset.origins import SPANS_FILE, Origins
from loader.dataset.publish import Destination, holds_dataset
from loader.dataset.spool import Spool
from loader.errors import (
    LoaderWarning,
    StorageError,
    UsageError,
    check_bool,
    check_choice,
    check_fraction,
    check_int,
    printable,
)
from loader.games import GAMES
from loader.games.cells import MAX_SIZE
from loader.readers.records import ReadOptions
from loader.storage import DiskPath, PathLike, ReadablePath, WritablePath, locate, require_writable
from loader.threads import OrderedMap

# Raise this whenever the same positions and options come to give other bytes: a build's id must
# never name two contents.
_WRITER = 1
_NOT_CHECKED = (
    "some of the dataset has no sources, so it was not checked whether it had these games already"
)


def convert(
    source: PathLike | Sequence[PathLike],
    dest: PathLike,
    *,
    workers: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    dedup: str = "none",
    holdout: float = 0.0,
    holdout_by: str = "game",
    max_bad: float = MAX_BAD,
    game: str | None = None,
    size: int | None = None,
    progress: bool = False,
    read_as: str | None = None,
    where: str | None = None,
    fraction: float = 1.0,
    append: bool = False,
) -> Summary:
    """Check, shuffle and store the positions in `source` as a dataset at `dest`.

    Args:
        source: One or several folders, files, archives or datasets, on a disk or an object store.
        dest: A new or empty folder, or one that holds a dataset.
        workers: How many Ray tasks run at once; by default one a core. 0 uses no Ray.
        seed: Decides the stored order.
        overwrite: Allow replacing a different dataset, or one that an earlier release converted.
        dedup: "none", "exact", or "symmetry" to count mirror images as duplicates too.
        holdout: The share that goes to the `val` split.
        holdout_by: "game" or "position": what stays whole on one side.
        max_bad: The share of bad rows beyond which nothing is published.
        game: Keep only this game, when the source holds several.
        size: Keep only this board size.
        progress: Show progress on standard error.
        read_as: The game that the records are of, whatever they claim.
        where: Keep only the positions for which this holds, such as "outcome > 0 and ply >= 10".
        fraction: Keep this share of the positions, the same ones every time.
        append: Add the result to the dataset at `dest`, as one commit.

    Returns:
        A `Summary` of what was read, kept and set aside. If `dest` holds this conversion already,
        it stays as it is, and the summary's `changed` is False.

    Example:
        >>> summary = loader.convert("data/divided", "data/held-out", holdout=0.2,
        ...                          holdout_by="position", workers=0)
        >>> summary.game, summary.board_size, sorted(summary.positions)
        ('gomoku', 15, ['train', 'val'])
    """
    started = time.perf_counter()
    options = BuildOptions.checked(seed, dedup, holdout, holdout_by, where, fraction)
    wanted = _read_options(game, size, read_as)
    max_bad = check_fraction("max_bad", max_bad)
    workers = None if workers is None else check_int("workers", workers)
    folder = _lasting_folder(dest)
    named = _named_sources(source, folder)
    append = check_bool("append", append)
    overwrite = check_bool("overwrite", overwrite)
    if append and overwrite:
        raise UsageError("Give --append or --overwrite, not both.")
    destination = Destination(folder, overwrite)
    destination.check_ours()

    with contextlib.ExitStack() as stack:
        # A long listing goes on while Ray starts; a short one reports its errors before that.
        listing = stack.enter_context(OrderedMap(find_sources, [named], "list", io=True))
        listing.wait(0.2)
        if not append:
            stack.enter_context(destination.claimed())
        runner = stack.enter_context(_runner(workers))
        sources = next(listing)
        _check_nodes(runner, sources, None if append else destination.claim.file)

        found = read_sources(runner, sources, options, wanted, max_bad, progress)
        corpus, build_id = found.corpus, _build_id(found, options)
        earlier = find_earlier_build(
            folder, found, options, build_id, append=append, overwrite=overwrite
        )
        if earlier and (earlier.build.id != build_id or earlier.was_pruned):
            earlier.check_complete()
            if earlier.build.id != build_id:
                warnings.warn(printable(earlier.warning), LoaderWarning, stacklevel=2)
            return summary_of_build(
                folder,
                corpus.game,
                earlier.build,
                files=found.files,
                notes=[earlier.note],
                seconds=time.perf_counter() - started,
                shards_kept=len(earlier.build.shards),
                changed=False,
                commit=earlier.dataset.commit if append else None,
            )

        if not append:
            destination.prepare(build_id)
        kept = deduplicate(runner, corpus, options, progress)
        of_splits = check_splits(*kept.split_sizes, options, found.games)
        appender = None
        if append:
            appender = Appender(folder, corpus.game, corpus.positions, build_id, corpus.origins)
            _check_nodes(runner, sources, folder / MANIFEST)

        # An earlier release's build with this very id is mended if need be, but gains no files.
        with_sources, build_folder = earlier is None, folder / build_id
        written = write_shards(
            runner, corpus, kept, options.seed, build_folder, with_sources, progress
        )
        if with_sources:
            _write_origins(build_folder, corpus.origins, sources)
        if found.rejected and not (earlier and (build_folder / REJECTS).exists()):
            from loader.conversion.rejects import write_rejects  # Parquet is slow to import.

            write_rejects(build_folder / REJECTS, map(runner.fetch, found.reject_batches))
        build = describe_build(build_id, options.to_json(), _counts(found, kept, written), written)
        if appender:
            changed = appender.commit(build)
        else:
            changed = destination.publish(new_manifest(corpus.game, build, corpus.positions))

    of_growth = _warnings_of_growth(folder, options, append, changed)
    for message in (*found.warnings, *of_splits, *of_growth):
        warnings.warn(printable(message), LoaderWarning, stacklevel=2)
    notes = list(found.notes)
    if earlier:
        notes.append(earlier.note)
    if appender and appender.may_repeat_games:
        notes.append(_NOT_CHECKED)
    return summary_of_build(
        folder,
        corpus.game,
        build,
        files=found.files,
        notes=notes,
        seconds=time.perf_counter() - started,
        shards_kept=sum(shard.was_there for shard in written),
        changed=changed,
        commit=appender.newest if appender else None,
    )


def _read_options(game: str | None, size: int | None, read_as: str | None) -> ReadOptions:
    check_choice("game", game, (*GAMES, None))
    check_choice("read_as", read_as, (*GAMES, None))
    if game and read_as not in (None, game):
        raise UsageError(f"--read-as {read_as} leaves no game for --game {game} to keep.")
    if size is not None:
        size = check_int("size", size, 2, MAX_SIZE)
    return ReadOptions(game, size, read_as)


def _named_sources(source: PathLike | Sequence[PathLike], dest: WritablePath) -> list[ReadablePath]:
    if isinstance(source, str) or not isinstance(source, Iterable):
        named = [locate(source)]
    else:
        named = [locate(path) for path in source]
    if not named:
        raise UsageError("No source was given.")
    if dest.identity() in map(identity_of, named) and holds_dataset(dest):
        raise UsageError(f"{dest} is both a source and the destination. Name another destination.")
    return named


def _write_origins(build_folder: WritablePath, origins: Origins, sources: Sources) -> None:
    roots = tuple(sorted({*origins.roots, *map(str, sources.folders)}))
    origins = dataclasses.replace(origins, roots=roots, revision=readers.REVISION)
    write_unless_there(build_folder / SPANS_FILE, origins.to_bytes())


@contextlib.contextmanager
def _runner(workers: int | None) -> Iterator[Runner]:
    if workers == 0:
        with Spool() as spool:
            yield LocalRunner(spool)
    else:
        with cluster.ray_runner(workers) as runner:
            yield runner


def _lasting_folder(dest: PathLike) -> WritablePath:
    """The destination, unless it lies in a Ray job's working directory, which is temporary."""
    folder = require_writable(locate(dest), "a destination")
    if cluster.inside_job() and isinstance(folder, DiskPath):
        relative = "://" not in str(dest) and not os.path.isabs(os.path.expanduser(dest))
        if relative or "/runtime_resources/working_dir_files/" in folder.path:
            raise UsageError(
                f"The destination {dest} is relative to this job's working directory, and would "
                "vanish with it. Give an absolute path on a shared disk, or an s3:// or gs:// URL."
            )
    return folder


def _check_nodes(runner: Runner, sources: Sources, in_destination: WritablePath | None) -> None:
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


def _warnings_of_growth(
    folder: WritablePath, options: BuildOptions, append: bool, changed: bool
) -> Iterator[str]:
    if not (append or changed) and read_manifest(folder).log:
        yield (
            f"{folder} holds this very conversion, and keeps any commits since. To start afresh, "
            "delete it or convert to a new place."
        )
    if append and changed:
        for build in read_manifest(folder).builds:
            holdout = build.options.get("holdout")
            if holdout and holdout != options.holdout:
                yield (
                    f"{folder} was made with --holdout {holdout:g}. Append with the same, or "
                    "copies of held-out games go to train."
                )


def _build_id(found: ReadResult, options: BuildOptions) -> str:
    identity = [1, _WRITER, found.corpus.digest, found.rejected, options.to_json()]
    if found.corpus.forgotten:  # The build's counts depend on it.
        identity.append(found.corpus.forgotten)
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _counts(found: ReadResult, kept: Deduplication, written: list[WrittenShard]) -> dict[str, int]:
    stored = sum(each.shard.positions for each in written)
    if stored != sum(kept.split_sizes):
        raise AssertionError(f"{stored} positions were written, not {sum(kept.split_sizes)}")
    counts = {
        "games": found.games,
        "rows_read": found.rows_read,
        "rejected": found.rejected,
        "duplicates_removed": found.corpus.positions - stored,
        "full_history": sum(each.full_history for each in written),
    }
    return counts | kept.counts | found.left_out
