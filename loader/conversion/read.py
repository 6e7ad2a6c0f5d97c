"""The first stage, as the driver sees it: have every file read, and judge what came of it."""

import itertools
from collections import Counter
from dataclasses import dataclass, replace

from loader.conversion.archives import is_archive
from loader.conversion.contents import SMALL_FILE
from loader.conversion.datasets import plan_datasets
from loader.conversion.names import GAME, check_names, flags_of
from loader.conversion.numbering import Corpus, number_positions
from loader.conversion.options import BuildOptions
from loader.conversion.read_task import EXAMPLES, ReadStats, read_items
from loader.conversion.runner import Call, Handle, Runner, TaskResult, run_all
from loader.conversion.shares import by_section, read_share, share_large_files
from loader.conversion.sources import Sources, as_notes, no_data, split_into_tasks
from loader.conversion.space import SpaceWatch, measure
from loader.conversion.summary import BY_FRACTION, BY_WHERE, describe_unknown
from loader.dataset.columns import check_merging
from loader.dataset.recovery import recover
from loader.dataset.snapshot import Snapshot
from loader.errors import DataError, UsageError
from loader.games import Game
from loader.readers import LOOKED_FOR
from loader.readers.events import notes_of_missing
from loader.readers.records import ReadOptions
from loader.storage import WritablePath
from loader.table.schema import FLAG

_LIKE_GOMOKU = "games of Go that look like Gomoku, as a few do by chance"


@dataclass(frozen=True)
class ReadResult:
    corpus: Corpus
    files: int
    games: int
    notes: list[str]
    rejected: int
    left_out: dict[str, int]  # the build's counts for the filters that were used
    reject_batches: list[Handle]
    warnings: list[str]

    @property
    def rows_read(self) -> int:
        return self.corpus.ordinals + self.corpus.forgotten + self.rejected


def read_sources(
    runner: Runner,
    sources: Sources,
    options: BuildOptions,
    wanted: ReadOptions,
    max_bad: float,
    dest: WritablePath,
    estimates: bool,
    shown: bool,
) -> ReadResult:
    for root in sources.datasets:
        recover(root)
    snapshots = list(map(Snapshot.open, sources.datasets))
    admitted = [snapshot for snapshot in snapshots if wanted.admits(snapshot.game)]
    check_merging(admitted)
    options = replace(options, flags=flags_of(admitted))
    datasets = plan_datasets(snapshots, wanted, options)
    strict = max_bad == 0
    results = _run_readers(
        runner, datasets.calls, sources, wanted, options, strict, dest, estimates, shown
    )
    stats: list[ReadStats] = [result.returned for result in results]
    chunks, reject_batches = [], []
    for result in results:
        for handle, chunk in zip(result.outputs, result.returned.chunks, strict=True):
            if chunk:
                chunks.append((handle, chunk))
            else:
                reject_batches.append(handle)

    in_files = sum((task.games for task in stats), Counter[Game]())
    games = in_files + datasets.games
    counts = sum((task.counts for task in stats), sources.passed_over + datasets.left_out)
    counts[_LIKE_GOMOKU] = _check_go_is_no_gomoku(stats)
    notes = as_notes(counts) + notes_of_missing({each for task in stats for each in task.sought})
    if len(games) > 1:
        found = "; ".join(f"{count:,} of {game.description}" for game, count in games.most_common())
        raise UsageError(
            f"A dataset has one game and one board size, but the games found are: {found}. "
            "Choose with --game and --size.",
        )

    good = sum(int(chunk.sizes.sum()) + chunk.forgotten_rows for _, chunk in chunks)
    rejected = sum(task.rejected for task in stats)
    bad_rows = _examples([task.first_rejects for task in stats], rejected, "bad rows")
    if rejected and not good:
        verdict = (
            f"No row is good. Nothing was published. Is {sources.all[0]} the right source? "
            f"What is read: {LOOKED_FOR}."
        )
        raise DataError(*bad_rows, *notes, verdict)
    if rejected > max_bad * (good + rejected):
        verdict = (
            f"{rejected:,} of {good + rejected:,} rows are bad, which is more than --max-bad "
            f"{max_bad:g} allows. Nothing was published. Fix the rows, or raise --max-bad."
        )
        raise DataError(*bad_rows, verdict)
    if not good:
        raise DataError(*notes, no_data(sources.all))

    total = sum(task.diagnostics for task in stats)
    diagnostics = _examples([task.first_diagnostics for task in stats], total, "warnings")
    _check_names(options, stats)
    _check_signs(wanted, stats)
    corpus = number_positions(chunks, datasets.origins)
    filtered = sum((task.left_out for task in stats), Counter[str]())
    left_out = _left_out(corpus, options, filtered)
    forgotten_games = sum(chunk.forgotten_games for _, chunk in chunks)
    if copies := in_files.total() - forgotten_games - corpus.distinct_games:
        notes.append(f"games or files that are exact copies of another: {copies:,}")
    return ReadResult(
        corpus=corpus,
        files=sum(task.files for task in stats),
        games=games.total(),
        notes=notes,
        rejected=rejected,
        left_out=left_out,
        reject_batches=reject_batches,
        warnings=bad_rows + diagnostics,
    )


def _run_readers(
    runner: Runner,
    of_datasets: list[Call],
    sources: Sources,
    wanted: ReadOptions,
    options: BuildOptions,
    strict: bool,
    dest: WritablePath,
    estimates: bool,
    shown: bool,
) -> list[TaskResult]:
    """Read everything. Each result has returned a `ReadStats`."""
    folders, how = sources.folders, (wanted, options, strict)
    shared, others = share_large_files(sources.items, runner.workers)
    # The shares are the longest tasks, so they start first.
    calls = [
        Call(read_share, (folders, file, share, *how), weight=file.item.weight / file.shares)
        for file in shared
        for share in range(file.shares)
    ]
    has_one_file = [not file.item.member for file in shared for _ in range(file.shares)]
    calls += of_datasets
    has_one_file += [False] * len(of_datasets)
    for items, weight in split_into_tasks(others, runner.workers):
        calls.append(Call(read_items, (folders, items, *how), weight=weight))
        has_one_file.append(len(items) == 1 and items[0].size > SMALL_FILE and not items[0].member)
    calls = [replace(call, measure=measure) for call in calls]
    weights = [call.weight for call in calls]
    is_one_file = len(sources.items) == 1 and not (of_datasets or is_archive(sources.items[0].path))
    is_even = is_one_file and not (options.where or wanted.game or wanted.size)
    keeps_all = options.dedup == "none"
    watch = SpaceWatch(runner.spill, dest, weights, has_one_file, keeps_all, is_even, estimates)
    results = iter(run_all(runner, calls, "reading", shown, watch))
    sections = []
    for file in shared:
        sections += by_section(folders, file.item, list(itertools.islice(results, file.shares)))
    return [*sections, *results]


def _check_go_is_no_gomoku(stats: list[ReadStats]) -> int:
    """Raise if more games look like Gomoku than chance explains. Otherwise return how many do.

    That is a tenth of all, or else half of those in one file or folder, if it is three or more.
    """
    alike, games = Counter[str](), Counter[str]()
    if not any(task.like_gomoku for task in stats):
        return 0
    for task in stats:
        for by_place, by_file in ((alike, task.like_gomoku), (games, task.read_as_go)):
            for file, count in by_file.items():
                by_place.update(dict.fromkeys(("", file.rpartition("/")[0], file), count))
    for place, count in alike.most_common():
        if (count >= 3 and 2 * count >= games[place]) if place else 10 * count >= games[place]:
            raise DataError(
                f"{count:,} of the {games[place]:,} games in {place or 'the source'} that were "
                "read as Go look like Gomoku, so nothing was published. If they are Gomoku, give "
                "--read-as gomoku, and otherwise --read-as go. If there are both, convert them "
                "apart."
            )
    return alike[""]


def _check_signs(wanted: ReadOptions, stats: list[ReadStats]) -> None:
    """Raise if a name is both ours and a table's, unless --columns says that they are the same."""
    signed = {each for task in stats for each in task.signed}
    both = {name for name, by_table in signed if by_table and (name, False) in signed}
    if name := min(both - dict(wanted.columns).keys(), default=""):
        raise UsageError(
            f"{name} is for the mover in PGN, but a table's may be for White. Give the table's a "
            f"name of its own with --columns my_{name}={name}, or say that it is for the mover too "
            f"with --columns {name}={name}."
        )


def _check_names(options: BuildOptions, stats: list[ReadStats]) -> None:
    """Raise if --where or --extras has a name that no source has."""
    known = {name for task in stats for name in task.names}
    known |= {FLAG + name for name in known if not name.startswith(FLAG)}
    if options.where:
        check_names(options.where, known)
    for extra in options.extras:
        check_names(extra.expression, known | {GAME} if extra.is_game_number else known)


def _left_out(corpus: Corpus, options: BuildOptions, counted: Counter[str]) -> dict[str, int]:
    """How many positions each filter that was used left out. Raises if none is left."""
    if not corpus.positions:
        flag = "--fraction" if counted[BY_FRACTION] else "--where"
        read = corpus.ordinals + corpus.forgotten
        remedy = "Loosen it"
        if unknown := describe_unknown(counted):
            remedy += f", or test only what the records state: {unknown}"
        raise UsageError(f"{flag} keeps none of the {read:,} positions. {remedy}.")
    left_out = {}
    if options.where:
        left_out[BY_WHERE] = counted[BY_WHERE]
    if options.fraction < 1:
        left_out[BY_FRACTION] = counted[BY_FRACTION]
    return left_out | {name: counted[name] for name in sorted(counted) if counted[name]}


def _examples(by_task: list[list[str]], total: int, kind: str) -> list[str]:
    """The first few of all tasks' messages, and how many more there are."""
    examples = [line for lines in by_task for line in lines][:EXAMPLES]
    if total > len(examples):
        examples.append(f"And {total - len(examples):,} more {kind}.")
    return examples
