"""The first stage in the driver: have every file read, and judge what came of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from loader.conversion.corpus import Corpus, number_positions
from loader.conversion.options import Recipe
from loader.conversion.read import EXAMPLES, Report, read_items
from loader.conversion.runner import Call, Handle, Runner, run_all
from loader.conversion.sources import Item, no_data, share_out
from loader.errors import DataError, UsageError
from loader.games import Game
from loader.readers import LOOKED_FOR
from loader.readers.records import Choice
from loader.storage import Folder


@dataclass(frozen=True)
class Intake:
    corpus: Corpus
    files: int
    games: int
    notes: list[str]
    rejected: int
    reject_batches: list[Handle]
    warnings: list[str]


def read_sources(
    runner: Runner,
    sources: Sequence[Folder],
    items: Sequence[Item],
    tallies: Counter[str],
    recipe: Recipe,
    choice: Choice,
    max_bad: float,
    shown: bool,
) -> Intake:
    calls = [
        Call(
            read_items,
            (sources, run, choice, max_bad == 0),
            weight=sum(item.weight for item in run),
        )
        for run in share_out(items, runner.workers)
    ]
    results = run_all(runner, calls, "reading", shown)
    reports: list[Report] = [result.note for result in results]
    outputs = [pair for r in results for pair in zip(r.outputs, r.note.chunks, strict=True)]
    chunks = [(handle, chunk) for handle, chunk in outputs if chunk]

    games = sum((report.games for report in reports), Counter[Game]())
    tallies = sum((report.tallies for report in reports), tallies)
    notes = [f"{what}: {count:,}" for what, count in sorted(tallies.items())]
    if len(games) > 1:
        found = "; ".join(f"{count:,} of {game}" for game, count in games.most_common())
        raise UsageError(
            f"A dataset has one game and one board size, but the games found are: {found}. "
            "Choose with --game and --size."
        )

    good = sum(int(chunk.sizes.sum()) for _, chunk in chunks)
    rejected = sum(report.rejected for report in reports)
    bad_rows = _examples([report.first_rejects for report in reports], rejected, "bad rows")
    if rejected and (not good or rejected > max_bad * (good + rejected)):
        verdict = (
            f"{rejected:,} of {good + rejected:,} rows are bad, which is more than --max-bad "
            f"{max_bad:g} allows. Nothing was published. Fix the rows, or raise --max-bad."
            if good
            else f"No row is good. Nothing was published. Is {sources[0]} the right source? "
            f"What is read: {LOOKED_FOR}."
        )
        raise DataError("\n".join([*bad_rows, verdict]))
    if not good:
        raise DataError("\n".join([*notes, str(no_data(sources))]))

    notices = sum(report.notices for report in reports)
    corpus = number_positions(chunks, recipe)
    if copies := games.total() - corpus.distinct_games:
        notes.append(f"games or files that are exact copies of another: {copies:,}")
    return Intake(
        corpus=corpus,
        files=sum(report.files for report in reports),
        games=games.total(),
        notes=notes,
        rejected=rejected,
        reject_batches=[handle for handle, chunk in outputs if not chunk],
        warnings=bad_rows + _examples([r.first_notices for r in reports], notices, "warnings"),
    )


def _examples(by_task: list[list[str]], total: int, kind: str) -> list[str]:
    lines = [line for lines in by_task for line in lines][:EXAMPLES]
    return lines + ([f"And {total - len(lines):,} more {kind}."] if total > len(lines) else [])
