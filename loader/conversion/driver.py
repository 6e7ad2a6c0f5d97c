"""`convert`: the steps of a conversion, in order."""

import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from loader.conversion import cluster
from loader.conversion.deduplicate import deduplicate
from loader.conversion.options import MAX_BAD, BuildOptions
from loader.conversion.read import read_sources
from loader.conversion.runner import LocalRunner, Runner
from loader.conversion.sources import find_sources, identity_of
from loader.conversion.splits import check_splits
from loader.conversion.storing import Conversion, check_nodes
from loader.conversion.summary import Summary, summary_of_build
from loader.dataset.holdout import holdout_to_use
from loader.dataset.inventory import check_destination
from loader.dataset.manifest import holds_dataset
from loader.dataset.publish import Destination
from loader.dataset.recovery import recover
from loader.errors import (
    LoaderWarning,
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
from loader.spool import Spool
from loader.storage import (
    DiskPath,
    PathLike,
    ReadablePath,
    StoreOptions,
    WritablePath,
    locate,
    require_writable,
)
from loader.table.schema import FLAG
from loader.threads import OrderedMap


def convert(
    source: PathLike | Sequence[PathLike],
    dest: PathLike,
    *,
    workers: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    dedup: str = "none",
    holdout: float | None = None,
    holdout_by: str | None = None,
    max_bad: float = MAX_BAD,
    game: str | None = None,
    size: int | None = None,
    progress: bool = False,
    read_as: str | None = None,
    where: str | None = None,
    fraction: float = 1.0,
    append: bool = False,
    extras: str | Sequence[str] | Mapping[str, str] | None = None,
    columns: str | Mapping[str, str | None] | None = None,
    partial: bool = False,
    no_estimate: bool = False,
) -> Summary:
    """Check, shuffle and store the positions in `source` as a dataset at `dest`.

    Args:
        source: One or several folders, files, archives or datasets, on a disk or an object store.
        dest: A new or empty folder, or one that holds a dataset.
        workers: How many Ray tasks run at once; by default one a core. 0 uses no Ray.
        seed: Decides the stored order.
        overwrite: Allow replacing a different dataset, unless it has grown.
        dedup: "none", "exact", or "symmetry" to count mirror images as duplicates too.
        holdout: The share that goes to the `val` split. By default none or, with `append`, the
            dataset's own.
        holdout_by: "game" or, for rows with no history, "position". By default "game" or, with
            `append`, the dataset's own.
        max_bad: The share of bad rows beyond which nothing is published.
        game: Keep only this game, when the source holds several.
        size: Keep only this board size.
        progress: Show progress on standard error.
        read_as: The game that the records are of, whatever they claim.
        where: Keep only the positions for which this holds, such as "outcome > 0 and ply >= 10".
        fraction: Keep this share of the positions, the same ones every time.
        append: Add the result to the dataset at `dest`, as one commit.
        extras: More numbers to store, such as "ply,gap=elo-opponent_elo", or a dict by name.
        columns: Which of a table's columns is which, such as "move=line", or a dict by our name.
        partial: Allow compressed sources to be cut short, and read what is whole before the cut.
        no_estimate: Go on even if the start of the sources suggests that a disk is too small.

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
    wanted = _read_options(game, size, read_as, columns)
    max_bad = check_fraction("max_bad", max_bad)
    estimates = not check_bool("no_estimate", no_estimate)
    workers = None if workers is None else check_int("workers", workers)
    folder = _lasting_folder(dest)
    named = _named_sources(source, folder)
    append = check_bool("append", append)
    overwrite = check_bool("overwrite", overwrite)
    if append and overwrite:
        raise UsageError("Give --append or --overwrite, not both.")
    destination = Destination(folder, overwrite)
    check_destination(folder)
    share = holdout
    if append:
        recover(folder)
        share, holdout_by = holdout_to_use(folder, holdout, holdout_by)
    share, holdout_by = 0.0 if share is None else share, holdout_by or "game"
    options = BuildOptions.checked(seed, dedup, share, holdout_by, where, fraction, extras)
    options = dataclasses.replace(options, is_holdout_inherited=append and holdout is None)
    wanted = dataclasses.replace(
        wanted,
        partial=check_bool("partial", partial),
        facts=options.names | {name.removeprefix(FLAG) for name in options.names},
        tags=frozenset(tag for each in options.expressions for tag in each.tags),
    )

    with contextlib.ExitStack() as stack:
        # A long listing goes on while Ray starts; a short one reports its errors before that.
        listing = stack.enter_context(OrderedMap(find_sources, [named], "list", io=True))
        listing.wait(0.2)
        if not append:
            stack.enter_context(destination.claimed())
        runner = stack.enter_context(_runner(workers))
        sources = next(listing)
        check_nodes(runner, sources, None if append else destination.claim.file)

        found = read_sources(runner, sources, options, wanted, max_bad, folder, estimates, progress)
        kept = deduplicate(runner, found.corpus, options, progress)
        doubts = found.warnings + ([] if append else check_splits(kept, options, found.games))
        conversion = Conversion(runner, sources, found, kept, options, progress)
        stored = conversion.append_to(folder) if append else conversion.publish_at(destination)

    for message in doubts:
        warnings.warn(printable(message), LoaderWarning, stacklevel=2)
    return summary_of_build(
        folder,
        found.corpus.game,
        stored.build,
        files=found.files,
        notes=found.notes + stored.notes,
        seconds=time.perf_counter() - started,
        shards_kept=stored.shards_kept,
        changed=stored.changed,
        commit=stored.commit,
    )


def _read_options(
    game: str | None, size: int | None, read_as: str | None, columns: object
) -> ReadOptions:
    check_choice("game", game, (*GAMES, None))
    check_choice("read_as", read_as, (*GAMES, None))
    if game and read_as not in (None, game):
        raise UsageError(f"--read-as {read_as} leaves no game for --game {game} to keep.")
    if size is not None:
        size = check_int("size", size, 2, MAX_SIZE)
    return ReadOptions(game, size, read_as, () if columns is None else _column_pairs(columns))


def _column_pairs(given: object) -> tuple[tuple[str, str], ...]:
    """Our names and theirs, from "ours=theirs,…" or a dict."""
    pairs: list[Sequence[object]] = [[given]]
    if isinstance(given, str):
        pairs = [item.split("=", 1) for item in given.split(",") if item.strip()]
    elif isinstance(given, Mapping):
        pairs = [(ours, "" if theirs is None else theirs) for ours, theirs in given.items()]
    names: dict[str, str] = {}
    for pair in pairs:
        match pair:
            case [str(ours), str(theirs)] if ours.strip().isidentifier():
                if names.setdefault(ours.strip(), theirs.strip()) != theirs.strip():
                    raise UsageError(f"--columns gives {ours.strip()} two columns.")
            case _:
                raise UsageError(
                    f"--columns must pair our names with the table's, as in move=best_move, "
                    f"and {given!r:.100} does not."
                )
    return tuple(names.items())


def _named_sources(source: PathLike | Sequence[PathLike], dest: WritablePath) -> list[ReadablePath]:
    store = StoreOptions(for_tasks=True)
    if isinstance(source, str) or not isinstance(source, Iterable):
        named = [locate(source, store)]
    else:
        named = [locate(path, store) for path in source]
    if not named:
        raise UsageError("No source was given.")
    if dest.identity() in map(identity_of, named) and holds_dataset(dest):
        raise UsageError(f"{dest} is both a source and the destination. Name another destination.")
    return named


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
