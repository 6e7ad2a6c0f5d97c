"""`GameSpec`: a game that a user describes, and whose rules we never need."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from loader.errors import UsageError, check_int
from loader.games.game import (
    MAX_CELLS,
    MAX_NUM_MOVES,
    MAX_PIECE_KINDS,
    MAX_SYMMETRIES,
    WHITE,
    Game,
    described_game,
)

_MAX_NAME = 100  # characters

Pair = tuple[Any, Any]  # a board and a policy
Maps = tuple[tuple[int, ...], tuple[int, ...]]  # where each cell goes, and where each move does


class GameSpec:
    """Describes a game of your own, for `Writer` and `encode_batch`.

    The description is stored in the dataset, so whatever reads that needs none of your code. The
    two functions are called once, here, on arrays of numbered cells and moves. So they must only
    rearrange what they are given.

    Args:
        name: Any text, which `feed.game` then gives.
        shape: The board's (H, W), with up to 1,024 cells.
        num_moves: Moves are numbered from 0 up to this, which is at most 32,767.
        piece_kinds: How many kinds of piece each side has, up to 16.
        symmetries: Takes a board (H, W) and a policy (num_moves,), and returns up to 16 turned
            pairs of them, with or without the unturned one.
        second_player_view: Takes the same, and returns the one pair that is shown when side −1 is
            to move. Planes are the mover's anyway, so it need not swap the sides' signs.

    Attributes:
        name, shape, num_moves, piece_kinds: As they were given.
        second_player_moves: int64 (num_moves,): the number that each move has in a batch when side
            −1 is to move. `scores[..., spec.second_player_moves]` turns a network's answer back.
            With `pad_to`, first cut the answer down to the moves of the game's own board.

    Example:
        >>> def mirror(board, policy):
        ...     return [(board[:, ::-1], policy[::-1])]
        >>> spec = loader.GameSpec("connect-four", shape=(6, 7), num_moves=7, symmetries=mirror)
        >>> with loader.Writer("four", spec) as writer:
        ...     writer.add_game([3], boards=np.zeros((1, 6, 7), int))
        >>> loader.Feed("four", 1).input_shape
        (17, 6, 7)
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        num_moves: int,
        piece_kinds: int = 1,
        symmetries: Callable[[Any, Any], Iterable[Pair]] | None = None,
        second_player_view: Callable[[Any, Any], Pair] | None = None,
    ) -> None:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MAX_NAME):
            raise UsageError(f"name must be text of 1 to {_MAX_NAME} characters, not {name!r:.60}.")
        shape = _checked_shape(shape)
        num_moves = check_int("num_moves", num_moves, 1, MAX_NUM_MOVES)
        piece_kinds = check_int("piece_kinds", piece_kinds, 1, MAX_PIECE_KINDS)

        identity = tuple(range(shape[0] * shape[1])), tuple(range(num_moves))
        found = {identity}
        if symmetries is not None:
            pairs = _called("symmetries", symmetries, shape, num_moves)
            for number, pair in enumerate(pairs):
                found.add(_maps(f"symmetries(...)[{number}]", pair, shape, num_moves))
                if len(found) > MAX_SYMMETRIES:
                    raise UsageError(
                        f"symmetries gives more than {MAX_SYMMETRIES} different pairs, counting "
                        "the unturned one. Return only some of them."
                    )
        view = identity
        if second_player_view is not None:
            pair = _called("second_player_view", second_player_view, shape, num_moves)
            view = _maps("second_player_view(...)", pair, shape, num_moves, may_swap_sides=True)
        # Sorted, the identity comes first, and the order in which they were given does not matter.
        cell_maps, move_maps = zip(*sorted(found), strict=True)
        self._game = described_game(name, shape, piece_kinds, cell_maps, move_maps, *view)

    @property
    def name(self) -> str:
        return self._game.name

    @property
    def shape(self) -> tuple[int, int]:
        return self._game.shape

    @property
    def num_moves(self) -> int:
        return self._game.num_moves

    @property
    def piece_kinds(self) -> int:
        return self._game.piece_kinds

    @property
    def second_player_moves(self) -> np.ndarray:
        return self._game.view(WHITE)[1].astype(np.int64)

    def __repr__(self) -> str:
        return f"<GameSpec of {self._game.description}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GameSpec) and self._game == other._game

    def __hash__(self) -> int:
        return hash(self._game)


def game_of(spec: GameSpec) -> Game:
    return spec._game


def spec_of(game: Game) -> GameSpec | None:
    """The spec that describes a stored game, or None for a built-in one."""
    if game.has_rules:
        return None
    spec = GameSpec.__new__(GameSpec)  # Its tables are made already.
    spec._game = game
    return spec


def _checked_shape(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, tuple | list | np.ndarray) or len(shape) != 2:
        raise UsageError(f"shape must be the board's (H, W), such as (6, 7), not {shape!r:.60}.")
    height, width = (check_int("Each number of shape", length, 1) for length in shape)
    if height * width > MAX_CELLS:
        raise UsageError(f"A board has up to {MAX_CELLS:,} cells, and {height}×{width} has more.")
    return height, width


def _called(name: str, function: Any, shape: tuple[int, int], num_moves: int) -> Iterable[Any]:
    """What a user's function makes of cells and moves that are numbered from 1."""
    if not callable(function):
        raise UsageError(f"{name} must be a function of (board, policy), not {function!r:.60}.")
    board = np.arange(1, shape[0] * shape[1] + 1).reshape(shape)
    result = function(board, np.arange(1, num_moves + 1))
    if not isinstance(result, Iterable):
        raise UsageError(f"{name} must return (board, policy) pairs, not {result!r:.60}.")
    return result


def _maps(
    where: str, pair: Any, shape: tuple[int, int], num_moves: int, may_swap_sides: bool = False
) -> Maps:
    """Where each cell and each move has gone in a turned pair of numbered arrays."""
    try:
        board, policy = (np.asarray(each, np.float64) for each in pair)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{where} is not a pair of a board and a policy ({error}).") from error
    if may_swap_sides and (board < 0).all():
        board = -board
    places = []
    for name, values, wanted in (("board", board, shape), ("policy", policy, (num_moves,))):
        if values.shape != wanted:
            raise UsageError(f"The {name} of {where} has the shape {values.shape}, not {wanted}.")
        if not np.array_equal(np.sort(values, None), np.arange(1, values.size + 1)):
            raise UsageError(
                f"The {name} of {where} is no permutation of the one that was given. It must have "
                "each of that one's values once, unchanged."
            )
        places.append(tuple(np.argsort(values, None).tolist()))
    return places[0], places[1]
