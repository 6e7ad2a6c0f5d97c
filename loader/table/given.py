"""Checking the arrays that a user's program gives with a game: boards, legal moves and extras."""

from collections.abc import Container, Mapping, Set
from typing import Any, NoReturn

import numpy as np

from loader.errors import UsageError
from loader.games import BLACK, WHITE, Game
from loader.games.gomoku import Rule
from loader.games.moves import check_length, checked_numbers
from loader.games.rules import Illegal, Replay
from loader.table.observations import has_board_axes, in_own_frame, observation_column
from loader.table.positions import Arrays
from loader.table.schema import COLUMNS, FLAG, TARGETS, Turns, stored_name
from loader.table.whole_numbers import EXACT_IN_FLOAT32, EXACT_IN_FLOAT64, first_large

MAX_NAME_BYTES = 40  # So that a tar's header holds any name, once it is encoded.
MAX_EXTRAS, MAX_BYTES = 256, 1 << 20  # of a game, and of all its extras for one position

ARGUMENTS = {Turns.NO: "extras", Turns.CELLS: "cell_extras", Turns.MOVES: "move_extras"}
_TAKEN = {
    *COLUMNS,
    *TARGETS,
    *("inputs", "mask", "index", "dataset", "on_board", "board_number"),  # in a batch
    *("ply", "stones", "player", "rank", "rating"),  # in --where
    *("split", "move_name", "known_boards", "history"),  # in an export
    *("planes", "self", "next"),  # `Encoding.encode` has the first two, and has_next is taken.
}
_OF_ENCODINGS = ("stage", "decided")  # Built-in games' own encodings add these.
_MOST_AXES = 8  # of observations, whose shape may be part of a column's name
_LARGEST_FLOAT = np.finfo(np.float32).max


def as_array(name: str, values: Any, dtype: type | None = None) -> np.ndarray:
    """The argument `name` as a new array of numbers, whether it is a list, an array or a tensor."""
    try:
        array = np.array(_without_tensors(values), dtype, order="C")
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise UsageError(f"{name} is not an array of numbers ({error}).") from error
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise UsageError(f"{name} is not an array of numbers, but {values!r:.60}.")
    return array if array.dtype.isnative else array.astype(array.dtype.name)


def _without_tensors(values: Any) -> Any:
    if hasattr(values, "detach"):  # a tensor, on any device
        values = values.detach().cpu()
        return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        return list(map(_without_tensors, values))
    return values


def checked_array(
    name: str, values: Any, shape: tuple[int, ...], dtype: type | None = np.float64
) -> np.ndarray:
    """`as_array`, for an argument that must have this shape."""
    array = as_array(name, values, dtype)
    if array.shape != shape:
        refuse_shape(name, array.shape, shape)
    return array


def refuse_shape(name: str, found: tuple[int, ...], wanted: object) -> NoReturn:
    raise UsageError(f"{name} has the shape {found}, and for these moves it must have {wanted}.")


def given_replay(game: Game, moves: list[Any], boards: Any, to_play: Any) -> Replay:
    """What the rules would give, for a user's game of one move or more."""
    check_length(moves, "moves")
    numbers, count = checked_numbers(game, moves, "moves"), len(moves)
    if boards is None:
        raise UsageError(
            f"{game} is your own game, so give boards=, with the board before each move, or "
            "observations=, with the network's inputs."
        )
    _refuse_one_object("boards", boards)
    given = checked_array("boards", boards, (count, *game.shape), None)
    kinds = game.piece_kinds
    is_piece = (given >= -kinds) & (given <= kinds)
    if given.dtype.kind == "f":
        is_piece &= given == given.round()
    if not is_piece.all():
        where = np.argwhere(~is_piece)[0].tolist()
        raise UsageError(
            f"boards{where} is {given[tuple(where)]}, which is no piece of {game}. A cell has 0 "
            f"if it is empty, k for side 1's kind k and -k for side -1's, with k up to {kinds}."
        )
    sides = np.full(count, BLACK, np.int8)
    sides[1::2] = WHITE
    if to_play is not None:
        stated = checked_array("to_play", to_play, (count,))
        if (wrong := abs(stated) != 1).any():
            turn = wrong.argmax()
            raise UsageError(f"to_play[{turn}] is {stated[turn]:g}, but a side is 1 or -1.")
        sides = stated.astype(np.int8)
    flat = given.astype(np.int8).reshape(count, -1)
    return Replay(flat, sides, numbers.astype(np.int16), count, Illegal.NO, flat[-1])


def given_observations(game: Game, observations: Any, to_play: np.ndarray) -> Arrays:
    """The column for a game's observations. `to_play` is (T,)."""
    count = len(to_play)
    _refuse_one_object("observations", observations)
    given = finite_numbers("observations", observations)
    if not 1 < given.ndim <= _MOST_AXES or len(given) != count or not given.size:
        refuse_shape("observations", given.shape, f"({count}, ...), with 2 to {_MOST_AXES} axes")
    if len(game.cell_maps) > 1 and not has_board_axes(given, game):
        raise UsageError(
            f"observations has the shape {given.shape}, but {game} has symmetries, so its last two "
            f"axes must be the board's {game.shape}. If channels come last, use np.moveaxis."
        )
    if given.itemsize >= 4:  # A batch holds no more than this.
        given = given.astype(np.float32)
    if given[0].nbytes > MAX_BYTES:
        raise UsageError(f"observations has more than {MAX_BYTES:,} bytes a position.")
    return observation_column(in_own_frame(given, to_play, game), game)


def _refuse_one_object(name: str, values: Any) -> None:
    if isinstance(values, list | tuple) and len(values) > 2 and len(set(map(id, values))) == 1:
        raise UsageError(f"{name} has the very same object for every move. Keep a copy of each.")


def given_legal(game: Game, legal: Any, moves: np.ndarray) -> np.ndarray:
    """bool (T, num_moves), from masks or lists of moves. The int (T,) `moves` must be in them."""
    shape = (len(moves), game.num_moves)
    if hasattr(legal, "ndim"):
        legal = as_array("legal", legal)
    if not isinstance(legal, list | tuple | np.ndarray) or getattr(legal, "ndim", 1) == 0:
        raise UsageError(f"legal must have a mask or a list for each move, not {legal!r:.60}.")
    if len(legal) != len(moves):
        refuse_shape("legal", (len(legal),), shape)
    if isinstance(legal, np.ndarray) and legal.shape == shape and legal.dtype == np.bool_:
        mask = legal
    else:
        rows = [_legal_moves(game, f"legal[{turn}]", row) for turn, row in enumerate(legal)]
        mask = np.zeros(shape, np.bool_)
        mask.put([turn * shape[1] + move for turn, row in enumerate(rows) for move in row], True)
    if not (is_legal := mask[np.arange(len(moves)), moves]).all():
        turn = is_legal.argmin()
        raise UsageError(f"In {game}, moves[{turn}] = {moves[turn]} is illegal by legal[{turn}].")
    return mask


def _legal_moves(game: Game, name: str, row: Any) -> list[int]:
    """The numbers of one position's legal moves, from a mask or a list."""
    values = as_array(name, list(row) if isinstance(row, Set) else row)
    listed: list[int] = values.tolist()
    is_bool = values.dtype == np.bool_
    if values.ndim != 1 or (is_bool and len(values) != game.num_moves):
        refuse_shape(name, values.shape, (game.num_moves,))
    if len(listed) == game.num_moves and set(listed) <= {0, 1} and listed != [0]:
        if not is_bool and sorted(listed) == [0, 1]:
            raise UsageError(f"{name} could be a mask or a list of moves. Give masks of bools.")
        return [move for move, flag in enumerate(listed) if flag]
    if not all(type(move) is int and 0 <= move < game.num_moves for move in listed):
        checked_numbers(game, listed, name)  # This raises the error that names the move.
    return listed


def given_extras(
    game: Game, count: int, given: Mapping[Turns, Any], taken: Container[str]
) -> Arrays:
    """The (count, ...) columns for a game's `extras`, `cell_extras` and `move_extras`.

    `taken` has the names of those that its rules produce.
    """
    columns: Arrays = {}
    arguments: dict[str, str] = {}  # that gave each name
    for turns, by_name in given.items():
        argument = ARGUMENTS[turns]
        if by_name is not None and not isinstance(by_name, Mapping):
            raise UsageError(f"{argument} must be a dict by name, not {by_name!r:.60}.")
        for name, values in (by_name or {}).items():
            check_extra_name(game, argument, name, turns, taken)
            if arguments.setdefault(name, argument) != argument:
                raise UsageError(f"{name!r} is in both {arguments[name]} and {argument}.")
            if len(arguments) > MAX_EXTRAS:
                raise UsageError(f"A game may have up to {MAX_EXTRAS} extras, and this has more.")
            where = f"{argument}[{name!r}]"
            array = _of_shape(where, finite_numbers(where, values), count, game, turns)
            if name in game.unknown_extras:
                columns |= _known_extra(game, where, name, array)
            else:
                columns[stored_name(name, turns)] = array
            if sum(each.nbytes for each in columns.values()) > count * MAX_BYTES:
                raise UsageError(f"With {where}, the extras pass {MAX_BYTES:,} bytes a position.")
    return columns


def check_extra_name(
    game: Game, argument: str, name: Any, turns: Turns, taken: Container[str]
) -> None:
    is_text = isinstance(name, str) and name.isprintable()
    if not (is_text and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise UsageError(
            f"A name in {argument} must be text of 1 to {MAX_NAME_BYTES} bytes, not {name!r:.60}."
        )
    is_the_games = name == game.score_column or (name in game.unknown_extras and turns != Turns.NO)
    is_the_games |= game.has_rules and name in _OF_ENCODINGS
    if name in _TAKEN or name in taken or name.startswith(FLAG) or is_the_games:
        raise UsageError(f"The name {name!r} in {argument} is taken. Choose another.")


def finite_numbers(name: str, values: Any) -> np.ndarray:
    """`as_array`, with only numbers that a batch can hold. Python's floats become float32."""
    array = as_array(name, values)
    if array.dtype.kind == "f":
        if not _is_small(array):
            if not (is_valid := abs(array) <= _LARGEST_FLOAT).all():
                where = np.argwhere(~is_valid)[0].tolist() if array.ndim else ""
                raise UsageError(f"{name}{where} is NaN, infinite or too large for a float32.")
            check_not_rounded(name, values, array)
        if array.dtype == np.float64 and not hasattr(values, "dtype"):
            return array.astype(np.float32)
    if array.dtype == np.uint64:  # NumPy would join it with a signed type as float64.
        if array.max(initial=0) >= 2**63:
            raise UsageError(f"{name} has a number that is too large for an int64.")
        return array.astype(np.int64)
    return array


def _is_small(array: np.ndarray) -> bool:
    """Whether these floats are all numbers, and in the range where a float32 has every int."""
    return float(abs(array).max(initial=0)) <= EXACT_IN_FLOAT32


def check_not_rounded(name: str, values: Any, array: np.ndarray) -> None:
    """Refuse a whole number that a float32 lacks. `array` is the given `values` as floats."""
    if array.dtype != np.float64 or _is_small(array):
        return
    # Where a list had an int of this size, making the array may have rounded it already.
    is_suspect = (abs(array) >= EXACT_IN_FLOAT64) & (abs(array) <= 2.0**64)
    if isinstance(values, list | tuple) and is_suspect.any():
        for given in np.array(_without_tensors(values), object)[is_suspect]:
            number = given.item() if hasattr(given, "item") else given
            if isinstance(number, int) and number != float(np.float32(number)):
                _refuse_rounding(name, number)
    if large := first_large(array):
        _refuse_rounding(name, large)


def _refuse_rounding(name: str, number: int) -> NoReturn:
    raise UsageError(
        f"{name} has {number:,}, which would be rounded in a batch's float32. To keep it exact, "
        "give an extra of your own that has only ints within int64. To round it, give float32."
    )


def _of_shape(name: str, array: np.ndarray, count: int, game: Game, turns: Turns) -> np.ndarray:
    """The array as (count, ...), if it has a shape that such an extra may have."""
    if turns is Turns.NO and not array.ndim:
        return np.full(count, array)
    last = {Turns.NO: (), Turns.CELLS: game.shape, Turns.MOVES: (game.num_moves,)}[turns]
    middle = array.ndim - len(last)
    if middle < 1 or len(array) != count or array.shape[middle:] != last or not array.size:
        wanted = ", ".join(map(str, (count, "...", *last)))
        refuse_shape(name, array.shape, f"({wanted})" + ("" if last else ", or be one number"))
    return array


def _known_extra(game: Game, where: str, name: str, array: np.ndarray) -> Arrays:
    """An extra that the game always has, such as komi, in its usual dtype and with its flag."""
    if array.ndim > 1:
        refuse_shape(where, array.shape, f"({len(array)},), or be one number")
    columns = {name: in_usual_dtype(game, where, name, array)}
    if FLAG + name in game.unknown_extras:
        columns[FLAG + name] = np.array(True)
    return columns


def in_usual_dtype(game: Game, where: str, name: str, array: np.ndarray) -> np.ndarray:
    """The values of one of the game's `unknown_extras`, if its dtype can hold them."""
    if name == "rule" and not np.isin(array, list(Rule)).all():
        rules = ", ".join(f"{int(rule)} ({rule.name.lower()})" for rule in Rule)
        raise UsageError(f"{where} must be one of {rules}.")
    if large := first_large(array):
        _refuse_rounding(where, large)
    return array.astype(game.unknown_extras[name].dtype)
