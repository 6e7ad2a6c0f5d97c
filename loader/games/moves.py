"""Games as a program states them: the name of a game, and a list of moves."""

import array
import contextlib
import functools
import operator
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any, NoReturn

import numpy as np

from loader.errors import UsageError, check_choice, check_int
from loader.games import GAMES
from loader.games.game import ILLEGAL_REASONS, MAX_MOVES, Game, Illegal, Replay

Moves = Iterable[int | str]

_USUAL_SIZES = {"gomoku": 15, "go": 19}


def named_game(name: str, size: int | None) -> Game:
    check_choice("game", name, GAMES)
    sizes = GAMES[name].sizes
    size = _USUAL_SIZES.get(name, sizes[0]) if size is None else size
    return _game(name, check_int(f"The size of a {name} board", size, sizes[0], sizes[-1]))


@functools.cache
def _game(name: str, size: int) -> Game:
    """Kept, with its tables."""
    return GAMES[name](size)


def as_list(moves: Any, where: str) -> list[Any]:
    """Text such as "h8_h7" is split into names."""
    if isinstance(moves, str):
        return re.findall(r"[^\s_,]+", moves)
    if isinstance(moves, Iterable) and not isinstance(moves, Mapping | Set | bytes):
        listed = moves.tolist() if hasattr(moves, "tolist") else list(moves)
        if isinstance(listed, list):
            return listed
    raise UsageError(f"{where} must be a list of moves, not {moves!r:.60}.")


def move_number(game: Game, move: Any) -> int:
    """From a number or a name; or −1 if it is no move of this game."""
    if isinstance(move, str):
        name = move.strip().lower()
        pawn = re.fullmatch(r"([a-z]\d)[x:]?([a-z]\d)", name)  # Breakthrough's other spellings
        return game.move_numbers.get("-".join(pawn.groups()) if pawn else name, -1)
    with contextlib.suppress(TypeError):
        if 0 <= operator.index(move) < game.num_moves:
            return operator.index(move)
    return -1


def move_numbers(game: Game, moves: list[Any]) -> np.ndarray:
    """int64 (m,): `move_number` of each."""
    try:
        numbers = np.asarray(array.array("q", moves), np.int64)  # Unlike NumPy, it takes no floats.
    except (TypeError, OverflowError):
        return np.array([move_number(game, move) for move in moves], np.int64)
    return np.where((numbers >= 0) & (numbers < game.num_moves), numbers, -1)


def checked_replay(game: Game, moves: list[Any], where: str) -> Replay:
    """Raises an error that names the first illegal move, as `where`[its index]."""
    if len(moves) > MAX_MOVES:
        raise UsageError(f"{where} has {len(moves):,} moves, and the limit is {MAX_MOVES:,}.")
    numbers = move_numbers(game, moves)
    replay = game.replay(np.where(numbers < 0, -1, game.actions(numbers)))
    if replay.illegal:
        _refuse(game, where, moves, replay.played, Illegal(replay.illegal))
    if game.name == "breakthrough":  # A number says which way a pawn goes, but not which side's.
        for turn, (move, side) in enumerate(zip(moves, replay.to_play.tolist(), strict=True)):
            if (
                isinstance(move, str)
                and move.strip()[-1] != game.move_name(numbers[turn], side)[-1]
            ):
                _refuse(game, where, moves, turn, Illegal.NO_PAWN_MOVE)
    return replay


def _refuse(game: Game, where: str, moves: list[Any], turn: int, why: Illegal) -> NoReturn:
    move, number = moves[turn], move_number(game, moves[turn])
    shown = f"{move!r:.40}"
    if not isinstance(move, str) and number >= 0 and game.name != "breakthrough":
        shown = f"{number} ({game.move_name(number)})"
    hint = ""
    if game.name == "othello" and move in ("pass", game.num_cells):
        hint = " Passes are implied, so leave them out."
    raise UsageError(f"In {game}, {where}[{turn}] = {shown} {ILLEGAL_REASONS[why]}.{hint}")
