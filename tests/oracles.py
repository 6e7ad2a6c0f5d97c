"""Games as other people's libraries replay them: sgfmill for Go, OpenSpiel for the rest.

A game is a list of samples (boards newest first, side to move, move), with our numbering.
"""

import itertools
import random

import numpy as np
import pyspiel
from sgfmill import boards as sgf_boards
from sgfmill import sgf, sgf_grammar

from tests import reference

_GO_STONES = {"b": 1, "w": -1, None: 0}
_STONES = {"x": 1, "o": -1, "-": 0, "b": -1, "w": 1, ".": 0}  # OpenSpiel's "b" moves first.


def sample(boards, to_play, move):
    """`boards` are all so far, oldest first, each as bytes."""
    history = b"".join(boards[:-9:-1])
    return history.ljust(8 * len(boards[-1]), b"\0"), to_play, move


def go_games(data):
    for tree in sgf_grammar.parse_sgf_collection(data):
        yield _go_game(sgf.Sgf_game.from_coarse_game_tree(tree, override_encoding="latin-1"))


def _go_game(game):
    size, seen, samples = game.get_size(), [], []
    board = sgf_boards.Board(size)
    for node in game.get_main_sequence():
        if node.has_setup_stones():
            board.apply_setup(*node.get_setup_stones())
        colour, point = node.get_move()
        if colour:
            stones = map(_GO_STONES.get, itertools.chain.from_iterable(board.board))
            rows = np.fromiter(stones, np.int8).reshape(size, size)
            seen.append(rows[::-1].T.tobytes())  # sgfmill counts rows from the bottom.
            move = point[1] * size + size - 1 - point[0] if point else size * size
            samples.append(sample(seen, 1 if colour == "b" else -1, move))
            if point:
                board.play(*point, colour)
    return samples


def _spiel_board(state):
    """Both games print rank by rank. Breakthrough's ranks are mirrored, so they too ascend."""
    rows = [line for line in str(state).splitlines() if line[:1].isdigit()]
    cells = [[_STONES[c] for c in row[1:] if c in _STONES] for row in rows]
    return np.array(cells, np.int8).T.tobytes()


def _named_actions(state, name):
    actions = {state.action_to_string(a).rstrip("*"): a for a in state.legal_actions()}
    if name == "othello":
        return actions
    return {f"{t[0]}{9 - int(t[1])}-{t[2]}{9 - int(t[3])}": a for t, a in actions.items()}


def spiel_game(name, moves=None, seed=0):
    """Play `moves`, or at random. Returns the moves, the samples and Black's return."""
    state, chance = pyspiel.load_game(name).new_initial_state(), random.Random(seed)
    first, played, seen, samples = 1 if name == "othello" else -1, [], [], []
    while not state.is_terminal() and (moves is None or len(played) < len(moves)):
        actions = _named_actions(state, name)
        seen.append(_spiel_board(state))
        move = "pass"
        if move not in actions:
            move = moves[len(played)] if moves else chance.choice(sorted(actions))
            label = reference.cell(move[:2], 8)
            if name == "breakthrough":
                label = 3 * label + 1 + ord(move[3]) - ord(move[0])
            played.append(move)
            samples.append(sample(seen, first * (1 - 2 * state.current_player()), label))
        state.apply_action(actions[move])
    return played, samples, first * state.returns()[0]


def random_go(size, seed, moves=150):
    """SGF of a random game that OpenSpiel finds legal, with some passes."""
    state, chance = (
        pyspiel.load_game("go", {"board_size": size}).new_initial_state(),
        random.Random(seed),
    )
    nodes = []
    while not state.is_terminal() and len(nodes) < moves:
        action = chance.choice(state.legal_actions())
        point = "" if action == size * size else "".join(chr(97 + n) for n in divmod(action, size))
        nodes.append(f";{'BW'[state.current_player()]}[{point}]")
        state.apply_action(action)
    return f"(;GM[1]SZ[{size}]KM[6.5]RE[{'BW'[seed % 2]}+R]{''.join(nodes)})\n"


def gomoku_game(moves, size):
    """Checked by OpenSpiel, with a line so long that no five ends the game."""
    state = pyspiel.load_game("gomoku", {"size": size, "connect": size}).new_initial_state()
    seen, samples = [], []
    for turn, move in enumerate(moves):
        if not 0 <= move < size * size or move not in state.legal_actions():
            break
        stones = [c for c in str(state).partition("\n")[2] if c in "bw."]
        seen.append(np.array([-_STONES[c] for c in stones], np.int8).tobytes())
        samples.append(sample(seen, -1 if turn % 2 else 1, move))
        state.apply_action(move)
    return samples


def as_pgn(moves, result):
    pairs = [f"{n // 2 + 1}. {' '.join(moves[n : n + 2])}" for n in range(0, len(moves), 2)]
    return f'[Event "synthetic"]\n[Result "{result}"]\n{" ".join(pairs)} {result}\n\n'
