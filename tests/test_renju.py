"""Renju's forbidden points, against the `renju` package, which ports Gomocup's referee."""

import re
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch

import loader
from loader import cell_number
from loader.games import BLACK, WHITE, renju
from tests.helpers import python, whole

check_forbid = pytest.importorskip("renju.check_forbid")


def forbidden(boards, to_play=BLACK):
    """bool (n, N, N): the empty cells that are not legal. `boards` is int8 (n, N, N)."""
    count, size, _ = boards.shape
    sides = np.broadcast_to(to_play, count).astype(np.int8)
    own = boards.reshape(count, -1) * sides[:, None]
    cells = np.zeros((count, 1, 2, -(-size * size // 64) * 64), bool)
    cells[:, 0, 0, : size * size], cells[:, 0, 1, : size * size] = own > 0, own < 0
    stones = np.packbits(cells, axis=3, bitorder="little").view(np.uint64)
    words = renju.legal_moves(stones, sides, size)
    assert words.dtype == np.uint64 and words.shape == (count, stones.shape[3])
    bits = np.unpackbits(words.view(np.uint8), axis=1, count=size * size, bitorder="little")
    legal = bits.view(bool).reshape(boards.shape)
    assert not legal[boards != 0].any()
    return (boards == 0) & ~legal


def board_of(black, white=""):
    board = np.zeros((15, 15), np.int8)
    for side, names in ((BLACK, black), (WHITE, white)):
        board.flat[[cell_number(name) for name in names.split()]] = side
    return board


def crowded_board(size, random):
    """Many black stones and few white ones, in a patch that may touch any edge."""
    board, width = np.zeros((size, size), np.int8), min(size, 11)
    x, y = np.clip(random.integers(-3, size - width + 4, 2), 0, size - width)
    black, white = random.uniform(0.2, 0.42), random.uniform(0, 0.06)
    shares = [black, white, 1 - black - white]
    board[x : x + width, y : y + width] = random.choice([BLACK, WHITE, 0], (width, width), p=shares)
    return board


class Referee(check_forbid.ForbidChecker):
    """The package's checker, which also counts the hard cases that it meets."""

    def __init__(self, board, seen):
        super().__init__(np.where(board == WHITE, 2, board).tolist(), 0, 0)
        self.seen, self.depth = seen, 0

    def foulr(self, x, y, five):
        self.depth += 1
        foul = super().foulr(x, y, five)
        self.depth -= 1
        lines = (self.x1[x], y), (self.x2[y], x)
        if self.depth == 0:
            self.seen[("allowed", "two threes", "two fours", "six")[foul]] += 1
            if any(self.line(*each).B4(self.N) == 2 for each in lines) and foul == 2:
                self.seen["two fours on one line"] += 1
        if any(self.line(*each).A5(self.N) for each in lines):
            self.seen["a three that needs a five" if self.depth else "five"] += 1
        elif self.depth and foul:
            self.seen[f"a false three, {min(self.depth, 3)} deep"] += 1
        return foul

    def line(self, cells, place):
        line = self.Line()
        line.setline(list(cells), place)
        return line


def judged(board, seen):
    referee, fouls = Referee(board, seen), np.zeros(board.shape, bool)
    for x, y in np.argwhere(board == 0).tolist():
        fouls[x, y] = referee.foulr(x, y, 0)
    return fouls


def test_crowded_boards_equal_the_referee():
    random, seen = np.random.default_rng(0), Counter()
    for size, count in {15: 15, 11: 40, 8: 20, 6: 20, 16: 4, 20: 3, 26: 3}.items():
        boards = np.array([crowded_board(size, random) for _ in range(count)])
        assert np.array_equal(forbidden(boards), [judged(board, seen) for board in boards])
    assert len(seen) == 10 and min(seen.values()) >= 10, seen


@pytest.mark.parametrize(
    ("black", "white", "move", "is_forbidden"),
    [
        ("h6 h7 f8 g8", "", "h8", True),
        ("h6 h7 f8 g8", "h9", "h8", False),  # One three is closed.
        ("h6 h7 f8 g8", "h4 h10", "h8", False),  # It has no room to become an open four.
        ("h5 h6 h7 f8 g8", "", "h8", False),  # a four and a three
        ("h5 h6 h7 e8 f8 g8", "h4 d8", "h8", True),
        ("h4 h6 h8 h10", "", "h7", True),  # two fours on one line
        ("a1 a2 a3 a4 a5", "", "a6", True),
        ("h4 h5 h6 h7 e8 f8 g8 i8 j8", "", "h8", False),  # A five outranks a six.
        ("a5 a6 c6 c7 d6 d8 e6 e9 f6", "", "b6", False),
    ],
)
def test_known_positions(black, white, move, is_forbidden):
    board = board_of(black, white)
    x, y = divmod(cell_number(move), 15)
    assert forbidden(board[None])[0, x, y] == is_forbidden
    fouled = check_forbid.get_foul_type(np.where(board == WHITE, 2, board).tolist(), x, y)
    assert bool(fouled) == is_forbidden


def test_white_has_no_forbidden_points():
    board = board_of("h6 h7 f8 g8")
    boards, sides = np.array([board, -board, board, board]), [WHITE, WHITE, BLACK, WHITE]
    assert forbidden(boards, sides).sum(axis=(1, 2)).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_tiny_boards(size):
    boards = (np.random.default_rng(0).random((50, size, size)) < 0.3).astype(np.int8)
    assert np.array_equal(forbidden(boards), [judged(board, Counter()) for board in boards])


@pytest.mark.slow
def test_a_second_process_loads_it_from_the_cache():
    board = board_of("h6 h7 f8 g8")
    assert forbidden(board[None]).sum() == 1
    code = """if True:
        import sys
        import numpy as np
        from loader.games import renju
        stones = np.zeros((1, 1, 2, 4), np.uint64)
        for cell in map(int, sys.argv[1:]):
            stones[0, 0, 0, cell // 64] |= np.uint64(1 << cell % 64)
        legal = renju.legal_moves(stones, np.ones(1, np.int8), 15)
        print(np.bitwise_count(~legal).sum(), len(renju.legal_moves.stats.cache_hits))
    """
    assert python(code, *np.flatnonzero(board)).split() == ["5", "1"]


def gomocup_boards(folder):
    """int8 (n, 15, 15): the board before each of Black's moves in the Renju leagues."""
    boards = []
    for file in sorted(folder.glob("gomocup*_Renju.zip")):
        with zipfile.ZipFile(file) as archive:
            games = [archive.read(name) for name in archive.namelist() if name.endswith(".psq")]
        for game in games:
            board = np.zeros((15, 15), np.int8)
            for turn, (x, y) in enumerate(re.findall(rb"^(\d+),(\d+),-?\d+\s*$", game, re.M)):
                cell = int(x) - 1, int(y) - 1
                if min(cell) < 0 or board[cell]:
                    break
                if turn % 2 == 0:
                    boards.append(board.copy())
                board[cell] = WHITE if turn % 2 else BLACK
    return np.array(boards)


def test_real_gomocup_games(real_data):
    points = forbidden(gomocup_boards(real_data / "records/gomoku")).sum(axis=(1, 2))
    assert (len(points), points.sum(), np.count_nonzero(points)) == (64_679, 8_777, 7_372)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_feed_and_a_live_game_mask_the_forbidden_points(tmp_path, backend):
    moves = ["h8", "a1", "i8", "a3", "j9", "a5", "j10", "a7", "b2", "c1"]  # j8 makes two threes.
    with loader.Writer(tmp_path, "gomoku") as writer:
        writer.add_game(moves)
    plain, masked = (whole(tmp_path, legal=rule, backend=backend).legal for rule in (True, "renju"))
    assert (plain != masked).nonzero().tolist() == [[8, cell_number("j8")]]
    lists = [moves[:turn] for turn in range(len(moves))]
    assert torch.equal(loader.legal_moves(lists, rule="renju"), masked)
    assert torch.equal(loader.Dataset(tmp_path, legal="renju")[:].legal, masked)
    turned = whole(tmp_path, legal="renju", augment=True, encoding="boards", pad_to=16, seed=1)
    board = turned.inputs[8:9, 0, :15, :15].numpy()
    wanted = (board == 0) & ~forbidden(board)
    assert np.array_equal(turned.legal.view(-1, 16, 16)[8:9, :15, :15], wanted)


def test_a_rule_that_the_game_does_not_have(tmp_path):
    loader.Writer(tmp_path, "go").close()
    with pytest.raises(loader.UsageError, match=r"no rule of go 19×19.*'renju' for gomoku"):
        loader.Feed(tmp_path, 1, legal="renju")
    with pytest.raises(loader.UsageError, match="rule is 'Renjo'"):
        loader.legal_moves([[]], rule="Renjo")
