"""`convert`: the steps of a conversion, in order."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from loader.conversion import cluster
from loader.conversion.deduplicate import Deduplication, deduplicate
from loader.conversion.options import MAX_BAD, BuildOptions
from loader.conversion.read import ReadResult, read_sources
from loader.conversion.runner import LocalRunner, Runner
from loader.conversion.shuffle import write_shards
from loader.conversion.sources import find_items
from loader.conversion.summary import Summary
from loader.dataset.build import WrittenShard, describe_build, new_manifest
from loader.dataset.manifest import REJECTS, VERSION
from loader.dataset.publish import Destination
from loader.dataset.snapshot import Snapshot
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
from loader.games.game import MAX_SIZE
from loader.readers.records import GameFilter
from loader.storage import DiskPath, PathLike, WritablePath, locate, require_writable
from loader.threads import OrderedMap

# Raise this whenever the same positions and options come to give other bytes: a build's id must
# never name two contents.
_WRITER = 1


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
) -> Summary:
    """Check, shuffle and store the positions in `source` as a dataset at `dest`.

    Args:
        source: Folders, files or archives, on a disk or an object store.
        dest: A new or empty folder, or one that holds a dataset.
        workers: How many Ray tasks run at once; by default one a core. 0 uses no Ray.
        seed: Decides the stored order.
        overwrite: Allow replacing a different dataset.
        dedup: "none", "exact", or "symmetry" to count mirror images as duplicates too.
        holdout: The share that goes to the `val` split.
        holdout_by: "game" or "position": what stays whole on one side.
        max_bad: The share of bad rows beyond which nothing is published.
        game, size: Keep only this game or board size, when the source holds several.
        progress: Show progress on standard error.
    """
    started = time.perf_counter()
    options = BuildOptions.checked(seed, dedup, holdout, holdout_by)
    check_choice("game", game, (*GAMES, None))
    wanted = GameFilter(game, None if size is None else check_int("size", size, 2, MAX_SIZE))
    max_bad = check_fraction("max_bad", max_bad)
    workers = None if workers is None else check_int("workers", workers)
    named = (
        list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    )
    if not named:
        raise UsageError("No source was given.")
    sources = [require_writable(locate(path), "a source") for path in named]
    destination = Destination(_lasting_folder(dest), check_bool("overwrite", overwrite))
    destination.check_ours()

    with contextlib.ExitStack() as stack:
        passed_over: Counter[str] = Counter()
        # A long listing goes on while Ray starts; a short one reports its errors before that.
        find = functools.partial(find_items, passed_over=passed_over)
        listing = stack.enter_context(OrderedMap(find, [sources], "list", io=True))
        listing.wait(0.2)
        stack.enter_context(destination.claimed())
        runner = stack.enter_context(_runner(workers))
        items = next(listing)
        probes = [*sources, sources[items[-1].source].at(items[-1].path)]
        _check_nodes(runner, probes, destination)
        found = read_sources(
            runner, sources, items, passed_over, options, wanted, max_bad, progress
        )
        corpus, build_id = found.corpus, _build_id(found, options)
        destination.prepare(build_id)
        kept = deduplicate(runner, corpus, options, progress)
        _check_splits(kept, options, found.games)

        folder = destination.folder / build_id
        written = write_shards(runner, corpus, kept, options.seed, folder, progress)
        if found.rejected:
            from loader.conversion.rejects import write_rejects  # Parquet is slow to import.

            write_rejects(folder / REJECTS, map(runner.fetch, found.reject_batches))
        counts = _counts(found, kept, written)
        build = describe_build(build_id, dataclasses.asdict(options), counts, written)
        snapshot = Snapshot(destination.folder, new_manifest(corpus.game, build, corpus.positions))
        changed = destination.publish(snapshot.manifest)

    for message in found.warnings:
        warnings.warn(printable(message), LoaderWarning, stacklevel=2)
    return Summary(
        destination=str(destination.folder),
        game=corpus.game.name,
        board_size=corpus.game.size,
        files=found.files,
        rows_read=counts["rows_read"],
        positions=snapshot.split_sizes,
        rejected=found.rejected,
        rejects_file=str(folder / REJECTS) if found.rejected else None,
        duplicates_removed=counts["duplicates_removed"],
        full_history=counts["full_history"],
        counts=counts,
        notes=found.notes,
        bytes=snapshot.bytes,
        seconds=time.perf_counter() - started,
        shards=len(written),
        shards_kept=sum(shard.was_there for shard in written),
        changed=changed,
    )


@contextlib.contextmanager
def _runner(workers: int | None) -> Iterator[Runner]:
    if workers == 0:
        with Spool() as spool:
            yield LocalRunner(spool)
    else:
        with cluster.ray_runner(workers) as runner:
            yield runner


def _lasting_folder(dest: PathLike) -> WritablePath:
    folder = require_writable(locate(dest), "a destination")
    if cluster.inside_job() and isinstance(folder, DiskPath):
        relative = "://" not in str(dest) and not os.path.isabs(os.path.expanduser(dest))
        if relative or "/runtime_resources/working_dir_files/" in folder.path:
            raise UsageError(
                f"The destination {dest} is relative to this job's working directory, and would "
                "vanish with it. Give an absolute path on a shared disk, or an s3:// or gs:// URL."
            )
    return folder


def _check_nodes(runner: Runner, sources: list[WritablePath], destination: Destination) -> None:
    # Seeing this run's own claim proves that a node has the same disk, and not just the same path.
    needed = [(source, f"the source {source}") for source in sources]
    needed.append((destination.claim.file, f"the destination {destination.folder}"))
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


def _check_splits(kept: Deduplication, options: BuildOptions, games: int) -> None:
    train, val = kept.split_sizes
    if options.holdout and not (train and val):
        empty, change = ("val", "Raise") if train else ("train", "Lower")
        remedy = f"{change} --holdout."
        if options.holdout_by == "game":
            use = f"{change} --holdout, or use" if games > 1 else "Use"
            remedy = (
                f"The source has {games:,} game{'s' * (games != 1)} (a file of rows counts as "
                f"one). {use} --holdout-by position."
            )
        raise UsageError(f"--holdout {options.holdout} leaves the {empty} split empty. {remedy}")


def _build_id(found: ReadResult, options: BuildOptions) -> str:
    identity = [VERSION, _WRITER, found.corpus.digest, found.rejected, dataclasses.asdict(options)]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _counts(found: ReadResult, kept: Deduplication, written: list[WrittenShard]) -> dict[str, int]:
    stored = sum(each.shard.positions for each in written)
    if stored != sum(kept.split_sizes):
        raise AssertionError(f"{stored} positions were written, not {sum(kept.split_sizes)}")
    return {
        "games": found.games,
        "rows_read": found.corpus.positions + found.rejected,
        "rejected": found.rejected,
        "duplicates_removed": found.corpus.positions - stored,
        "full_history": sum(each.full_history for each in written),
    } | kept.counts
