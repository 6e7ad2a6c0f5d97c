"""How a manifest or a block says which game it holds.

A built-in game has only its name and size. A user's game has its whole description. Each of its
tables is written as ranges, "start:stop:step" as in Python, which keeps a regular one short.
"""

import functools
import json
from typing import Any

import numpy as np

from loader.games import GAMES, WHITE, Game
from loader.games.game import MAX_NUM_MOVES, described_game


def game_to_json(game: Game) -> dict[str, Any]:
    content: dict[str, Any] = {"game": game.name, "board_size": game.board_size}
    if not game.has_rules:
        content["description"] = _description(game)
    return content


def game_from_json(content: dict[str, Any]) -> Game | None:
    """None for a built-in game that only a newer release knows. Raises a `ValueError`."""
    name, size = content["game"], content["board_size"]
    if "description" in content:
        return _described(name, json.dumps(content["description"]))
    if name not in GAMES:
        return None
    if size not in GAMES[name].sizes:
        raise ValueError(f"the board size is {size}")
    return GAMES[name].describe(size)


@functools.lru_cache(maxsize=16)
def _description(game: Game) -> dict[str, Any]:
    view_cells, view_moves = game.view(WHITE)
    return {
        "shape": list(game.shape),
        "piece_kinds": game.piece_kinds,
        "cell_maps": list(map(_as_ranges, game.cell_maps)),
        "move_maps": list(map(_as_ranges, game.move_maps)),
        "second_player_cells": _as_ranges(view_cells),
        "second_player_moves": _as_ranges(view_moves),
    }


@functools.lru_cache(maxsize=16)
def _described(name: str, description: str) -> Game:
    content = json.loads(description)
    return described_game(
        name,
        tuple(content["shape"]),
        content["piece_kinds"],
        list(map(_from_ranges, content["cell_maps"])),
        list(map(_from_ranges, content["move_maps"])),
        _from_ranges(content["second_player_cells"]),
        _from_ranges(content["second_player_moves"]),
    )


def _as_ranges(table: np.ndarray) -> str:
    numbers, ranges, first = table.tolist(), [], 0
    while first < len(numbers):
        end = first + 1
        step = numbers[end] - numbers[first] if end < len(numbers) else 1
        while end < len(numbers) and numbers[end] - numbers[end - 1] == step:
            end += 1
        ranges.append(f"{numbers[first]}:{numbers[end - 1] + step}:{step}")
        first = end
    return " ".join(ranges)


def _from_ranges(text: str) -> list[int]:
    ranges = [range(*map(int, each.split(":"))) for each in text.split()]
    if sum(map(len, ranges)) > MAX_NUM_MOVES:
        raise ValueError("a table of the game is too long")
    return [number for each in ranges for number in each]
