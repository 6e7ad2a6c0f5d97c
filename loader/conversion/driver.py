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
from loader.conversion.census import Census, take_census
from loader.conversion.corpus import Corpus
from loader.conversion.destination import Destination
from loader.conversion.intake import Intake, read_sources
from loader.conversion.options import MAX_BAD, Recipe, share
from loader.conversion.runner import LocalRunner, Runner
from loader.conversion.sources import find_items
from loader.conversion.summary import Summary
from loader.conversion.write import Written, write_shards
from loader.errors import (
    LoaderWarning,
    StorageError,
    UsageError,
    one_of,
    printable,
    switch,
    whole_number,
)
from loader.games import GAMES
from loader.games.game import MAX_SIZE
from loader.prefetch import thread_pool
from loader.readers.records import Choice
from loader.shards import blocks
from loader.shards.manifest import REJECTS, VERSION, Build, Manifest, Shard
from loader.spool import Spool
from loader.storage import DiskPath, Folder, PathLike, locate, require_folder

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
        game, size: Choose among the games and board sizes found, and settle doubt.
        progress: Show progress on standard error.
    """
    started = time.perf_counter()
    recipe = Recipe.checked(seed, dedup, holdout, holdout_by)
    one_of("game", game, (*GAMES, None))
    choice = Choice(game, None if size is None else whole_number("size", size, 2, MAX_SIZE))
    max_bad = share("max_bad", max_bad)
    workers = None if workers is None else whole_number("workers", workers)
    named = (
        list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    )
    if not named:
        raise UsageError("No source was given.")
    sources = [require_folder(locate(path), "a source") for path in named]
    destination = Destination(_lasting_folder(dest), switch("overwrite", overwrite))
    destination.check_ours()

    with contextlib.ExitStack() as stack:
        tallies: Counter[str] = Counter()
        # A long listing goes on while Ray starts; a short one reports its errors before that.
        listing = stack.enter_context(thread_pool(1, "list")).submit(find_items, sources, tallies)
        with contextlib.suppress(TimeoutError):
            listing.result(timeout=0.2)
        stack.enter_context(destination.claimed())
        runner = stack.enter_context(_runner(workers))
        items = listing.result()
        probes = [*sources, sources[items[-1].source].at(items[-1].path)]
        _check_nodes(runner, probes, destination)
        intake = read_sources(runner, sources, items, tallies, recipe, choice, max_bad, progress)
        corpus = intake.corpus
        build_id = _build_id(intake, recipe)
        destination.prepare(build_id)
        census = take_census(runner, corpus, recipe, progress)
        _check_splits(census, recipe, intake.games)

        folder = destination.folder / build_id
        written = write_shards(runner, corpus, census, recipe.seed, folder, progress)
        if intake.rejected:
            from loader.conversion.rejects import write_rejects  # Parquet is slow to import.

            write_rejects(folder / REJECTS, map(runner.fetch, intake.reject_batches))
        manifest = _manifest(build_id, recipe, corpus, _counts(intake, census, written), written)
        changed = destination.publish(manifest)

    for message in intake.warnings:
        warnings.warn(printable(message), LoaderWarning, stacklevel=2)
    counts = manifest.counts
    return Summary(
        destination=str(destination.folder),
        game=corpus.game.name,
        board_size=corpus.game.size,
        files=intake.files,
        rows_read=counts["rows_read"],
        positions=manifest.positions,
        rejected=intake.rejected,
        rejects_file=str(folder / REJECTS) if intake.rejected else None,
        duplicates_removed=counts["duplicates_removed"],
        full_history=counts["full_history"],
        counts=counts,
        notes=intake.notes,
        bytes=manifest.bytes,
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


def _lasting_folder(dest: PathLike) -> Folder:
    folder = require_folder(locate(dest), "a destination")
    if cluster.inside_job() and isinstance(folder, DiskPath):
        relative = "://" not in str(dest) and not os.path.isabs(os.path.expanduser(dest))
        if relative or "/runtime_resources/working_dir_files/" in folder.path:
            raise UsageError(
                f"The destination {dest} is relative to this job's working directory, and would "
                "vanish with it. Give an absolute path on a shared disk, or an s3:// or gs:// URL."
            )
    return folder


def _check_nodes(runner: Runner, sources: list[Folder], destination: Destination) -> None:
    # Seeing this run's own claim proves that a node has the same disk, and not just the same path.
    wanted = [(source, f"the source {source}") for source in sources]
    wanted.append((destination.claim.file, f"the destination {destination.folder}"))
    if complaints := runner.on_other_nodes(functools.partial(_first_unseen, wanted)):
        node, what = next(iter(complaints.items()))
        others = f" (nor can {len(complaints) - 1} more see all)" if len(complaints) > 1 else ""
        raise StorageError(
            f"Node {node} cannot see {what}{others}. Use a disk that every node mounts at the "
            "same path, or an object store for which every node has credentials."
        )


def _first_unseen(wanted: list[tuple[Folder, str]]) -> str | None:
    for location, description in wanted:
        try:
            if not location.exists():
                return description
        except StorageError as error:
            return f"{description} ({error})"
    return None


def _check_splits(census: Census, recipe: Recipe, games: int) -> None:
    train, val = census.split_sizes
    if recipe.holdout and not (train and val):
        empty, change = ("val", "Raise") if train else ("train", "Lower")
        remedy = f"{change} --holdout."
        if recipe.holdout_by == "game":
            use = f"{change} --holdout, or use" if games > 1 else "Use"
            remedy = (
                f"The source has {games:,} game{'s' * (games != 1)} (a file of rows counts as "
                f"one). {use} --holdout-by position."
            )
        raise UsageError(f"--holdout {recipe.holdout} leaves the {empty} split empty. {remedy}")


def _build_id(intake: Intake, recipe: Recipe) -> str:
    identity = [VERSION, _WRITER, intake.corpus.digest, intake.rejected, dataclasses.asdict(recipe)]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _counts(intake: Intake, census: Census, written: list[Written]) -> dict[str, int]:
    kept = sum(shard.shard.positions for shard in written)
    if kept != sum(census.split_sizes):
        raise AssertionError(f"{kept} positions were written, not {sum(census.split_sizes)}")
    return {
        "games": intake.games,
        "rows_read": intake.corpus.positions + intake.rejected,
        "rejected": intake.rejected,
        "duplicates_removed": intake.corpus.positions - kept,
        "full_history": sum(shard.full_history for shard in written),
    } | census.counts


def _manifest(
    build_id: str, recipe: Recipe, corpus: Corpus, counts: dict[str, int], written: list[Written]
) -> Manifest:
    splits: dict[str, list[Shard]] = {}
    for shard in written:
        splits.setdefault(shard.split, []).append(shard.shard)
    build = Build(
        id=build_id,
        options=dataclasses.asdict(recipe),
        block_positions=blocks.BLOCK_POSITIONS,
        cells=written[0].cells,
        columns=written[0].columns,
        counts=counts,
        splits=splits,
    )
    # More lanes let more ranks share the reading, but each lane keeps a block in memory.
    lanes = 64
    while lanes < 1024 and corpus.positions > 64 * lanes * blocks.BLOCK_POSITIONS:
        lanes *= 2
    return Manifest(corpus.game, lanes, [build])
