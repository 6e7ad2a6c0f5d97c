"""Othello's or Breakthrough's encodings against plain Python, and replay against OpenSpiel.

python -m jobs.bench_games RECORDS, where RECORDS is one file of game records.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import loader
from jobs.peers import plain_encodings
from loader import readers
from loader.bench.timing import Entry, time_in_turns
from loader.bench.workloads import again
from loader.cli import report_errors
from loader.encodings import ENCODINGS
from loader.encodings.base import OutputSpec
from loader.games import WHITE, Game, rules_of
from loader.readers.events import ParsedGames
from loader.readers.records import ReadOptions, Record
from loader.table.layouts import boards, history_bits
from loader.table.positions import Positions

_BATCH = 4096


def read(file: Path) -> list[ParsedGames]:
    events = readers.read([readers.File(file.read_bytes(), str(file), True)], ReadOptions())
    return [event for event in events if isinstance(event, ParsedGames)]


def openspiel_replay(game: Game, played: list[ParsedGames]) -> Callable[[], None]:
    """A function that replays the games in OpenSpiel.

    The comparison favours OpenSpiel: it gets its own action numbers, and unlike us keeps no boards.
    """
    import pyspiel

    rules, games = pyspiel.load_game(game.name), []
    for part in played:
        moves = zip(
            part.positions["move"].tolist(), part.positions["to_play"].tolist(), strict=True
        )
        for size in part.sizes.tolist():
            state = rules.new_initial_state()
            for move, side in itertools.islice(moves, size):
                if state.legal_actions() == [64] and rules_of(game).passes_are_implied:
                    state.apply_action(64)
                state.apply_action(openspiel_action(state, game, move, side))
            games.append(state.history())

    def replay() -> None:
        for actions in games:
            state = rules.new_initial_state()
            for action in actions:
                state.apply_action(action)

    return replay


def openspiel_action(state: Any, game: Game, move: int, to_play: int) -> int:
    cells = rules_of(game).move_cells(move, to_play)
    if game.first_player == WHITE:  # In OpenSpiel, Black starts, from ranks 7 and 8.
        cells = [cell ^ 7 for cell in cells]
    wanted = "".join(loader.cell_name(cell, 8) for cell in cells)
    return int(
        next(a for a in state.legal_actions() if state.action_to_string(a).rstrip("*") == wanted)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    file = parser.parse_args().records
    with tempfile.TemporaryDirectory() as scratch:  # For its checks and its errors.
        loader.convert(file, scratch, workers=0)
    played = read(file)
    game, table = played[0].game, Positions.concat([part.positions for part in played])
    names = [name for name, kind in ENCODINGS.items() if kind.game == game.name]
    if not names:
        raise loader.UsageError(f"{file} holds {game.name}, not Othello or Breakthrough.")

    records = list(readers.parse(readers.File(file.read_bytes(), str(file), True), ReadOptions()))
    games = [np.asarray(record.actions) for record in records if isinstance(record, Record)]
    games = [actions for actions in games if len(actions)]
    rules = rules_of(game)
    entries = {
        "replay": Entry(
            partial(again, lambda: [rules.replay(a).played for a in games]), len(table), 1
        ),
        "parse, store and replay": Entry(partial(again, partial(read, file)), len(table), 1),
        "replay, plain": Entry(partial(again, openspiel_replay(game, played)), len(table), 1),
    }
    sample = table.take(np.random.default_rng(0).integers(len(table), size=_BATCH))
    sample = sample.with_columns(depth=np.zeros(_BATCH, np.uint8))  # As a feed does for these.
    to_play = sample["to_play"].astype(np.int64)
    lists = list(zip(boards(sample, game)[:64, 0].tolist(), to_play.tolist(), strict=False))
    for name in names:
        encoding = ENCODINGS[name]().bound(OutputSpec(game, torch.device("cpu")))
        maps = encoding.orientations().cells
        plain = getattr(plain_encodings, name.replace("-", "_"))

        def fast(encoding: Any = encoding, maps: Any = maps) -> Any:
            return encoding.on_host(history_bits(sample, game, maps), to_play, {})

        def slow(plain: Any = plain) -> Any:
            return [plain(*position) for position in lists]

        if fast()[: len(lists)].tolist() != slow():
            raise loader.DataError(f"{name} differs from its reference. Please report this.")
        entries[name] = Entry(partial(again, fast), _BATCH, 1)
        entries[f"{name}, plain"] = Entry(partial(again, slow), len(lists), 1)

    rates = time_in_turns(entries, seconds=0.5, rounds=3, shown=False)
    print("| On one core | Positions/s | Plain Python, or OpenSpiel | Ratio |\n|---|---|---|---|")
    for name in (*names, "replay", "parse, store and replay"):
        rival = f"{name}, plain" if name in names else "replay, plain"
        ours, theirs = rates[name].median, rates[rival].median
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f}× |")


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
