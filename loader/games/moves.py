"""Checking what a user's program gives us: the name of a game, and a list of moves."""

import array
import functools
import operator
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any, NoReturn

import numpy as np

from loader.errors import UsageError, check_int
from loader.games import GAMES, rules_of
from loader.games.game import Game
from loader.games.rules import ILLEGAL_REASONS, MAX_MOVES, Illegal, Replay, Rules, StartError
from loader.games.spec import GameSpec, game_of

Moves = Iterable[int | str]


def named_game(name: str | GameSpec, size: int | None) -> Game:
    """A user's game or one of `GAMES`, on its usual board if `size` is None."""
    if isinstance(name, GameSpec):
        if size is not None and (size, size) != name.shape:
            raise UsageError(f"The shape of {name!r} is not {size!r}×{size!r}. Leave the size out.")
        return game_of(name)
    if not isinstance(name, str) or name not in GAMES:
        raise UsageError(
            f"game must be one of {', '.join(GAMES)}, not {name!r:.60}. For a game of your own, "
            "give a loader.GameSpec."
        )
    rules = GAMES[name]
    size = rules.usual_size if size is None else size
    smallest, largest = rules.sizes[0], rules.sizes[-1]
    return rules.describe(check_int(f"The size of a {name} board", size, smallest, largest))


def checked_variant(game: Game, argument: str, rule: Any) -> str:
    """The name of another rule for the legal moves, such as "renju", if this game has it."""
    if rule not in rules_of(game).variants:
        known = [
            f"{name!r} for {rules.name}" for rules in GAMES.values() for name in rules.variants
        ]
        raise UsageError(
            f"{argument} is {rule!r:.60}, which is no rule of {game.description}. "
            f"There is {', '.join(known)}."
        )
    return str(rule)


def as_list(moves: Any, where: str) -> list[Any]:
    """The moves of a list, an array or text such as "h8_h7". Errors call the argument `where`."""
    if isinstance(moves, str):
        return re.findall(r"[^\s_,]+", moves)
    if isinstance(moves, Iterable) and not isinstance(moves, Mapping | Set | bytes):
        listed = moves.tolist() if hasattr(moves, "tolist") else list(moves)
        if isinstance(listed, list):
            return listed
    raise UsageError(f"{where} must be a list of moves, not {moves!r:.60}.")


def moves_of(game: Game, moves: Any, where: str) -> list[Any]:
    """`as_list` for one game's moves. It would cut a starting position apart at its spaces."""
    if isinstance(moves, str) and rules_of(game).is_start(moves):
        raise UsageError(f"In {where}, give the starting position as the first item of a list.")
    return as_list(moves, where)


def move_numbers(game: Game, moves: list[Any], frame: Game | None = None) -> np.ndarray:
    """int64 (m,), from moves given as numbers or names. What is no move of this game gets −1.

    With the `frame` that the game is padded to, the numbers given are the frame's. Those returned
    are always the game's own.
    """
    own = _own_numbers(game, frame)
    try:
        numbers = np.asarray(array.array("q", moves), np.int64)  # Unlike NumPy, it takes no floats.
    except (TypeError, OverflowError):
        rules = rules_of(game)
        return np.array([_move_number(rules, move, own) for move in moves], np.int64)
    return np.where((numbers >= 0) & (numbers < len(own)), own.take(numbers, mode="clip"), -1)


@functools.lru_cache(maxsize=64)
def _own_numbers(game: Game, frame: Game | None) -> np.ndarray:
    """int64 (the frame's num_moves,): the game's own number for each, or −1 outside its board."""
    frame = frame or game
    own = np.full(frame.num_moves, -1, np.int64)
    own[game.places_in(frame)[1]] = np.arange(game.num_moves)
    return own


def _move_number(rules: Rules, move: Any, own: np.ndarray) -> int:
    if (name := rules.name_in(move)) is not None:
        return rules.named_move(name)
    number = _whole_number(move)
    return int(own[number]) if number is not None and 0 <= number < len(own) else -1


def _whole_number(move: Any) -> int | None:
    try:
        return operator.index(move)
    except TypeError:
        return None


def checked_numbers(game: Game, moves: list[Any], where: str) -> np.ndarray:
    """`move_numbers`, or an error that names the first that is no move as `where`[index]."""
    numbers = move_numbers(game, moves)
    if (numbers < 0).any():
        at = numbers.argmin()
        raise UsageError(
            f"{where}[{at}] = {moves[at]!r:.40} is no move of {game}, whose moves are whole "
            f"numbers from 0 to {game.num_moves - 1}."
        )
    return numbers


def check_length(moves: list[Any], where: str) -> None:
    if len(moves) > MAX_MOVES:
        raise UsageError(f"{where} has {len(moves):,} moves, and the limit is {MAX_MOVES:,}.")


def checked_replay(game: Game, moves: list[Any], where: str, frame: Game | None = None) -> Replay:
    """Replay the moves, or raise an error that names the first illegal one as `where`[index].

    `frame` is as for `move_numbers`.
    """
    check_length(moves, where)
    rules = rules_of(game)
    first = 1 if moves and isinstance(moves[0], str) and rules.is_start(moves[0]) else 0
    numbers = move_numbers(game, moves[first:], frame)
    actions = np.where(numbers < 0, -1, rules.actions(numbers))
    try:
        replay = rules.replay_from(moves[0], actions) if first else rules.replay(actions)
    except StartError as error:
        raise UsageError(f"In {game}, {where}[0] = {moves[0]!r:.100} {error}.") from None
    if replay.illegal:
        _refuse(rules, where, moves, first + replay.played, Illegal(replay.illegal), frame)
    if rules.names_depend_on_side:
        # The replay saw only numbers, so it takes the name of the other side's move for this one's.
        for turn, (move, side) in enumerate(zip(moves, replay.to_play.tolist(), strict=True)):
            if not isinstance(move, str):
                continue
            if rules.standard_name(move) != rules.move_name(numbers[turn], side):
                _refuse(rules, where, moves, turn, Illegal.NO_PAWN_MOVE, frame)
    return replay


def _refuse(
    rules: Rules, where: str, moves: list[Any], turn: int, why: Illegal, frame: Game | None
) -> NoReturn:
    game, move = rules.game, moves[turn]
    given, number = _whole_number(move), _move_number(rules, move, _own_numbers(game, frame))
    shown = f"{move if given is None else given!r:.40}"
    has_one_name = not (rules.names_depend_on_side or rules.names_depend_on_board)
    if given is not None and number >= 0 and has_one_name:
        shown += f" ({rules.move_name(number)})"
    message = f"In {game}, {where}[{turn}] = {shown} {ILLEGAL_REASONS[why]}."
    if rules.passes_are_implied and move in ("pass", (frame or game).num_cells):
        message += " Passes are implied, so leave them out."
    elif frame and given is not None and number < 0:
        message += _about_the_frame(frame, given)
    raise UsageError(message)


def _about_the_frame(frame: Game, number: int) -> str:
    """The rest of the message for a number that is no move on the board inside this frame."""
    size = frame.size
    said = f" With pad_to={size}, numbers are the frame's, from 0 to {frame.num_moves - 1}"
    if 0 <= number < frame.num_cells:
        said += (
            f", and this is the cell {list(divmod(number, size))} of the {size}×{size} frame, "
            "which is outside the board"
        )
    return f"{said}. Choose among legal_moves(..., pad_to={size}), or give names such as 'a1'."
