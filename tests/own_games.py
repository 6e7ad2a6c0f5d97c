"""Synthetic games of a user's own, and a plain reference for what a feed must make of them.

The reference calls the user's functions on the arrays themselves, so it shares no table with the
product.
"""

import importlib.util
import random
from dataclasses import dataclass

import numpy as np

import loader
from tests.helpers import TRITON

BACKENDS = [{"backend": "numba"}, {"backend": "torch"}]
BACKENDS += [TRITON] if importlib.util.find_spec("triton") else []


def unturned(board, policy):
    return board, policy


@dataclass
class Kind:
    """A game as its user has it. `turns` has the identity first."""

    name: str
    shape: tuple
    num_moves: int
    kinds: int = 1
    turns: tuple = (unturned,)
    view: object = unturned

    @property
    def spec(self):
        def symmetries(board, policy):
            return [turn(board, policy) for turn in self.turns[1:]]

        return loader.GameSpec(
            self.name, self.shape, self.num_moves, self.kinds, symmetries, self.view
        )


def on_cells(turn):
    """For a game whose moves are its cells, and then any others, which stay."""

    def turned(board, policy):
        cells = turn(policy[: board.size].reshape(board.shape))
        return turn(board), np.append(cells, policy[board.size :]).astype(policy.dtype)

    return turned


SQUARE = tuple(
    on_cells(lambda board, k=k, flip=flip: np.rot90(board.T if flip else board, k))
    for flip in (False, True)
    for k in range(4)
)
RECTANGLE = tuple(
    on_cells(lambda board, i=i, j=j: board[::i, ::j]) for i in (1, -1) for j in (1, -1)
)


def rolled(by, moves_by):
    return lambda board, policy: (np.roll(board, by, 1), np.roll(policy, moves_by))


# Three symmetries, and a view that is not its own inverse and does not commute with them.
ODD = Kind(
    "odd",
    (2, 3),
    9,
    kinds=3,
    turns=(unturned, rolled(1, 3), rolled(2, 6)),
    view=lambda board, policy: (
        np.roll(board[::-1, ::-1], 1),
        np.roll(policy[::-1], 1)[[1, 2, 0, *range(3, 9)]],
    ),
)
SHOGI_SIZED = Kind(
    "large",
    (9, 9),
    2187,
    kinds=14,
    turns=(unturned, lambda board, policy: (board[:, ::-1], policy[::-1])),
    view=lambda board, policy: (board[::-1, ::-1], np.roll(policy, 5)),
)


def random_game(kind, length, seed):
    """The arguments of `add_game` for boards that change at random."""
    rng = np.random.default_rng(seed)
    boards = np.zeros((length, *kind.shape), np.int8)
    for turn in range(length):
        changes = rng.random(kind.shape) < 0.3
        pieces = rng.integers(-kind.kinds, kind.kinds + 1, kind.shape)
        boards[turn] = np.where(changes, pieces, boards[turn - 1])
    legal = rng.random((length, kind.num_moves)) < min(0.6, 20 / kind.num_moves)
    moves = rng.integers(kind.num_moves, size=length)
    legal[np.arange(length), moves] = True
    to_play = rng.choice([1, -1], length)
    return {"moves": moves, "boards": boards, "to_play": to_play, "legal": legal, "outcome": -1}


def with_targets(kind, game, seed):
    """The game with a search's targets, and with extras of every kind."""
    rng, legal = np.random.default_rng(seed), np.array(game["legal"])
    length = len(legal)
    policy = np.array([rng.multinomial(64, row / row.sum()) for row in legal])
    return game | {
        "policy": policy,
        "value": rng.integers(-8, 9, length) / 8,
        "weight": np.where(np.arange(length) % 3 == 1, 0, 1.5),
        "extras": {"Komi/½": seed + 0.5, "wdl": rng.random((length, 3)).astype(np.float16)},
        "cell_extras": {
            "own": rng.integers(-1, 2, (length, *kind.shape), np.int8),
            "heat": rng.random((length, 2, *kind.shape)).astype(np.float16),
        },
        "move_extras": {"seen": rng.random((length, 2, kind.num_moves)) < 0.5},
    }


def spiel_game(name, seed, board_of, **parameters):
    """The arguments of `add_game` for random play in OpenSpiel, whose first player is side 1."""
    import pyspiel

    state, rng = pyspiel.load_game(name, parameters).new_initial_state(), random.Random(seed)
    first, game = state.current_player(), {"moves": [], "boards": [], "to_play": [], "legal": []}
    while not state.is_terminal() and len(game["moves"]) < 40:
        game["boards"].append(board_of(state))
        game["to_play"].append(1 if state.current_player() == first else -1)
        game["legal"].append(state.legal_actions())
        game["moves"].append(rng.choice(state.legal_actions()))
        state.apply_action(game["moves"][-1])
    return game | {"outcome": state.returns()[first]}


def masks(kind, legal):
    if isinstance(legal, np.ndarray):
        return legal
    return np.array([np.isin(np.arange(kind.num_moves), row) for row in legal])


def sample(kind, game, turn, symmetry, unroll=0, pad_to=None):
    """What a batch must hold for one turn of a game, by name."""
    sides, count = np.array(game["to_play"]), len(game["moves"])
    side, area = sides[turn], kind.shape[0] * kind.shape[1]
    no_board, no_policy = np.zeros(kind.shape), np.zeros(kind.num_moves)

    def shown(board, policy, side):
        board, policy = kind.turns[symmetry](board, policy)
        return kind.view(board, policy) if side == -1 else (board, policy)

    def framed(board):
        return np.pad(board, [(0, pad_to - length) for length in kind.shape]) if pad_to else board

    def cells(values):
        if values.ndim > 2:
            return np.array([cells(each) for each in values])
        return framed(shown(values, no_policy, side)[0])

    def moves(values, side=side):
        if values.ndim > 1:
            return np.array([moves(each, side) for each in values])
        values = shown(no_board, values, side)[1]
        if pad_to:
            return np.append(framed(values[:area].reshape(kind.shape)), values[area:])
        return values

    def move_at(turn):
        return moves(np.arange(kind.num_moves) == game["moves"][turn], sides[turn]).argmax()

    def policy_at(turn):
        return moves(game["policy"][turn] / 64, sides[turn])

    planes = []
    for age in range(8):
        board = cells(np.array(game["boards"][turn - age]) if age <= turn else no_board)
        planes += [board == s * k for s in (side, -side) for k in range(1, kind.kinds + 1)]
    found = {
        "inputs": np.array([*planes, framed(np.full(kind.shape, side == 1))]),
        "move": move_at(turn),
        "to_play": side,
        "outcome": game["outcome"] * side,
        "legal": moves(masks(kind, game["legal"])[turn]),
    }
    if pad_to:
        found["on_board"] = framed(np.ones(kind.shape, bool))
    if "policy" in game:
        found |= {"policy": policy_at(turn), "value": game["value"][turn], "has_value": True}
        found["weight"] = game["weight"][turn]
        found |= {name: v[turn] if np.ndim(v) else v for name, v in game["extras"].items()}
        found |= {name: cells(v[turn]) for name, v in game["cell_extras"].items()}
        found |= {name: moves(v[turn]) for name, v in game["move_extras"].items()}
    if unroll:
        later = range(turn + 1, turn + 1 + unroll)
        found["has_next"] = [t < count for t in later]
        found["has_next_value"] = found["has_next"]
        found["next_to_play"] = [sides[t] if t < count else 0 for t in later]
        found["next_move"] = [move_at(t) if t < count else 0 for t in later]
        found["next_value"] = [game["value"][t] if t < count else 0 for t in later]
        found["next_policy"] = [policy_at(t) if t < count else moves(no_policy) for t in later]
    return found


def images(kind, games, **options):
    """For each index of a dataset of these games, its sample under each symmetry."""
    return [
        [sample(kind, game, turn, symmetry, **options) for symmetry in range(len(kind.turns))]
        for game in games
        for turn in range(len(game["moves"]))
        if "weight" not in game or game["weight"][turn]
    ]


def symmetries_in(batch, images_of, ignored=()):
    """For each sample, the symmetries under which all of it equals the reference. It has some."""
    batch, found, ignored = batch.to("cpu"), [], (*ignored, "symmetry")
    tensors = {name: getattr(batch, name) for name in ("inputs", "move", "to_play", "outcome")}
    tensors |= {name: values for name, values in batch.extras.items() if name not in ignored}
    for row in range(len(batch.move)):
        wrong = {}
        for symmetry, wanted in enumerate(images_of(batch, row)):
            assert wanted.keys() - set(ignored) == tensors.keys()
            wrong[symmetry] = [
                name
                for name, values in tensors.items()
                if not np.array_equal(values[row].numpy(), wanted[name])
            ]
        found.append([symmetry for symmetry, names in wrong.items() if not names])
        assert found[-1], f"position {batch.index[row]} differs in {wrong}"
    return found


def by_index(all_images):
    return lambda batch, row: all_images[batch.index[row]]


def write(path, game, games, **options):
    with loader.Writer(path, game, **options) as writer:
        for each in games:
            writer.add_game(**each)
    return path
