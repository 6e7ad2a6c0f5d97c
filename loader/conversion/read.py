"""The first stage, as the driver sees it: have every file read, and judge what came of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from loader.conversion.numbering import Corpus, number_positions
from loader.conversion.options import BuildOptions
from loader.conversion.read_task import EXAMPLES, ReadStats, read_items
from loader.conversion.runner import Call, Handle, Runner, run_all
from loader.conversion.sources import Item, no_data, split_into_tasks
from loader.errors import DataError, UsageError
from loader.games import Game
from loader.readers import LOOKED_FOR
from loader.readers.records import GameFilter
from loader.storage import WritablePath


@dataclass(frozen=True)
class ReadResult:
    corpus: Corpus
    files: int
    games: int
    notes: list[str]
    rejected: int
    reject_batches: list[Handle]
    warnings: list[str]


def read_sources(
    runner: Runner,
    sources: Sequence[WritablePath],
    items: Sequence[Item],
    passed_over: Counter[str],
    options: BuildOptions,
    wanted: GameFilter,
    max_bad: float,
    shown: bool,
) -> ReadResult:
    calls = [
        Call(
            read_items,
            (sources, run, wanted, max_bad == 0),
            weight=sum(item.weight for item in run),
        )
        for run in split_into_tasks(items, runner.workers)
    ]
    results = run_all(runner, calls, "reading", shown)
    stats: list[ReadStats] = [result.returned for result in results]
    outputs = [pair for r in results for pair in zip(r.outputs, r.returned.chunks, strict=True)]
    chunks = [(handle, chunk) for handle, chunk in outputs if chunk]

    games = sum((task.games for task in stats), Counter[Game]())
    counts = sum((task.counts for task in stats), passed_over)
    notes = [f"{what}: {count:,}" for what, count in sorted(counts.items())]
    if len(games) > 1:
        found = "; ".join(f"{count:,} of {game}" for game, count in games.most_common())
        raise UsageError(
            f"A dataset has one game and one board size, but the games found are: {found}. "
            "Choose with --game and --size."
        )

    good = sum(int(chunk.sizes.sum()) for _, chunk in chunks)
    rejected = sum(task.rejected for task in stats)
    bad_rows = _examples([task.first_rejects for task in stats], rejected, "bad rows")
    if rejected and (not good or rejected > max_bad * (good + rejected)):
        verdict = (
            f"{rejected:,} of {good + rejected:,} rows are bad, which is more than --max-bad "
            f"{max_bad:g} allows. Nothing was published. Fix the rows, or raise --max-bad."
            if good
            else f"No row is good. Nothing was published. Is {sources[0]} the right source? "
            f"What is read: {LOOKED_FOR}."
        )
        raise DataError(*bad_rows, verdict)
    if not good:
        raise DataError(*notes, no_data(sources))

    diagnostics = sum(task.diagnostics for task in stats)
    corpus = number_positions(chunks, options)
    if copies := games.total() - corpus.distinct_games:
        notes.append(f"games or files that are exact copies of another: {copies:,}")
    return ReadResult(
        corpus=corpus,
        files=sum(task.files for task in stats),
        games=games.total(),
        notes=notes,
        rejected=rejected,
        reject_batches=[handle for handle, chunk in outputs if not chunk],
        warnings=bad_rows
        + _examples([r.first_diagnostics for r in stats], diagnostics, "warnings"),
    )


def _examples(by_task: list[list[str]], total: int, kind: str) -> list[str]:
    lines = [line for lines in by_task for line in lines][:EXAMPLES]
    return lines + ([f"And {total - len(lines):,} more {kind}."] if total > len(lines) else [])
