"""The rules of chess, against published counts, python-chess and OpenSpiel."""

import math
import random

import chess
import numpy as np
import pyspiel
import pytest

from loader.games import BLACK, WHITE, Chess, rules_of
from loader.games.chess import replay_games
from loader.games.chess_fen import USUAL_FEN, Chess960Error, parse_fen
from loader.games.rules import Illegal, StartError
from tests.chess_reference import CROWDED, NAMES, board_array, move_number, random_game

RULES = rules_of(Chess.describe(8))
# From the Chess Programming Wiki's "Perft Results": the number of games of each length.
PERFT = {
    USUAL_FEN: [20, 400, 8902, 197281],
    CROWDED[0]: [48, 2039, 97862, 4085603],
    CROWDED[1]: [14, 191, 2812, 43238, 674624],
    CROWDED[2]: [6, 264, 9467, 422333],
    CROWDED[3]: [6, 264, 9467, 422333],
    CROWDED[4]: [44, 1486, 62379],
    CROWDED[5]: [46, 2079, 89890],
}


def legal_mask(boards, to_play, columns):
    kinds = np.arange(1, 7)[:, None] * np.array([1, -1])[:, None, None]
    layers = (boards * to_play[:, None])[:, None, None] == kinds
    stones = np.packbits(layers, -1, "little").reshape(len(boards), 1, 2, -1).view(np.uint64)
    return np.unpackbits(RULES.legal(stones, to_play, columns).view(np.uint8), 1, 1858, "little")


def replayed(fen, moves):
    actions = [RULES.named_move(move) if isinstance(move, str) else move for move in moves]
    return RULES.replay_from(fen, np.array(actions, np.int64))


def legal_at_each_turn(replay):
    columns = {name: values[:-1] for name, values in replay.columns.items()}
    return legal_mask(replay.boards, replay.to_play, columns)


@pytest.mark.parametrize("fen", PERFT)
def test_perft(fen):
    start, games, counts = parse_fen(fen), np.zeros((1, 0), np.int64), []
    for depth in range(len(PERFT[fen])):
        lengths = np.full(len(games), depth)
        turns, _, illegal = replay_games([start] * len(games), games.ravel(), lengths)
        assert not illegal.any()
        last = slice(depth, None, depth + 1)
        columns = {name: values[last] for name, values in turns.columns.items()}
        to_play = np.full(len(games), start.state[0] * (-1) ** depth, np.int8)
        legal = legal_mask(turns.boards[last], to_play, columns)
        counts.append(np.count_nonzero(legal))
        if counts[-1] < 100_000:
            game, move = legal.nonzero()
            games = np.column_stack([games[game], move])
    assert counts == PERFT[fen]


def test_the_moves_have_lc0s_numbers():
    assert (len(NAMES), NAMES[34], NAMES[103], NAMES[207]) == (1858, "b1a3", "e1h1", "a2a4")
    assert NAMES[1792:1796] == ["a7a8q", "a7a8r", "a7a8b", "a7b8q"]
    for number, name in enumerate(NAMES):
        assert RULES.move_name(number, WHITE) == name


@pytest.mark.parametrize("fen", PERFT)
def test_random_games_equal_python_chess(fen):
    for seed in range(3):
        end = random_game(fen, seed, 150)
        board, boards, sans = chess.Board(fen), [], []
        for move in end.move_stack:
            boards.append(board.copy(stack=False))
            sans.append(board.san(move))
            board.push(move)
        numbers = list(map(move_number, boards, end.move_stack))
        for spelling in (numbers, sans, [move.uci() for move in end.move_stack]):
            replay = replayed(fen, spelling)
            assert replay.moves.tolist() == numbers
        assert np.array_equal(replay.boards, list(map(board_array, boards)))
        assert replay.columns["halfmove_clock"][:-1].tolist() == [b.halfmove_clock for b in boards]
        for board, legal in zip(boards, legal_at_each_turn(replay), strict=True):
            wanted = sorted(move_number(board, move) for move in board.legal_moves)
            assert legal.nonzero()[0].tolist() == wanted
        names = map(RULES.move_name, numbers, replay.to_play.tolist(), replay.boards)
        assert list(names) == [move.uci() for move in end.move_stack]
        mated = {chess.WHITE: BLACK, chess.BLACK: WHITE}[end.turn] if end.is_checkmate() else 0
        assert math.isnan(replay.score) if any(end.legal_moves) else replay.score == mated


@pytest.mark.parametrize("fen", CROWDED)
def test_a_replay_takes_just_the_legal_numbers(fen):
    board = chess.Board(fen)
    _, played, _ = replay_games([parse_fen(fen)] * 1858, np.arange(1858), np.ones(1858, np.int64))
    taken = played.nonzero()[0].tolist()
    assert taken == sorted(move_number(board, move) for move in board.legal_moves)


def test_random_games_equal_openspiel():
    game, rng = pyspiel.load_game("chess"), random.Random(0)
    for _ in range(6):
        state, names, counts, fens = game.new_initial_state(), [], [], []
        while not state.is_terminal():
            fens.append(str(state))
            counts.append(len(state.legal_actions()))
            action = rng.choice(state.legal_actions())
            names.append(state.action_to_string(action))
            state.apply_action(action)
        replay = replayed(USUAL_FEN, names)
        assert legal_at_each_turn(replay).sum(1).tolist() == counts
        starts = list(map(parse_fen, fens))
        assert np.array_equal(replay.boards, [start.board for start in starts])
        assert replay.columns["castling"][:-1].tolist() == [start.state[1] for start in starts]
        assert np.nan_to_num(replay.score) == state.returns()[0]  # Its player 0 is Black.


PINNED_BESIDE = "4r1k1/3p4/8/4P3/8/8/8/4K1N1 b - -"


@pytest.mark.parametrize(
    ("fen", "moves", "repeats"),
    [
        (USUAL_FEN, "Nf3 Nf6 Ng1 Ng8 Nf3 e5", "0000110"),
        (USUAL_FEN, "e4 Nf6 Nf3 Ng8 Ng1", "000001"),  # No pawn could take on e3.
        (USUAL_FEN, "e4 a6 e5 d5 Nf3 Nf6 Ng1 Ng8 Nf3", "0000000001"),
        (USUAL_FEN, "Nf3 Nf6 Rg1 Ng8 Rh1 Nf6 Rg1", "00000001"),  # A right to castle was lost.
        (PINNED_BESIDE, "d5 Nf3 Kh8 Ng1 Kg8 Nf3", "0000001"),
        ("k7/8/8/8/8/8/8/K6R w - - 40 70", "Rh2 Kb8 Rh3 Ka8 Rh1", "000000"),  # Black is to move.
    ],
)
def test_repetitions(fen, moves, repeats):
    bits = replayed(fen, moves.split()).columns["repetitions"]
    assert "".join(str(value & 1) for value in bits) == repeats
    assert bits[-1] == int(repeats, 2) & 0xFF


@pytest.mark.parametrize(
    ("fen", "text", "uci"),
    [
        ("4k3/8/8/8/8/2n5/1P1B4/4K3 w - -", "Bxc3", "d2c3"),
        ("4k3/8/8/8/8/2n5/1P1B4/4K3 w - -", "bxc3", "b2c3"),
        ("4k3/8/8/8/8/2n5/1P1B4/4K3 w - -", "c3", Illegal.NO_SUCH_MOVE),
        ("4k3/8/8/8/8/8/8/1N2KN2 w - -", "Nd2", Illegal.AMBIGUOUS),
        ("4k3/8/8/8/8/8/8/1N2KN1r w - -", "Nd2", "b1d2"),  # The other knight is pinned.
        ("4k3/8/8/8/8/8/8/1N2KN2 w - -", "Nf1-d2!?", "f1d2"),
        ("4k3/8/8/8/8/8/8/1N2KN2 w - -", "Bf1-d2", Illegal.NO_SUCH_MOVE),
        *[(CROWDED[0], text, "e1g1") for text in ("O-O", "0-0+", "o-o", "e1g1", "e1h1")],
        *[(CROWDED[0], text, "e1c1") for text in ("O-O-O", "0-0-0", "e1c1", "e1a1")],
        *[(CROWDED[0], text, Illegal.NO_SUCH_MOVE) for text in ("Kh1", "Kg1", "a2a3q")],
        ("4k3/8/8/8/8/8/8/4K2R w - -", "O-O", Illegal.NO_SUCH_MOVE),
        ("4k3/8/8/8/8/8/8/6K1 w - -", "O-O", Illegal.NO_SUCH_MOVE),
        ("4k3/8/8/8/8/8/8/5K2 w - -", "f1h1", Illegal.NO_SUCH_MOVE),
        ("k7/8/8/8/8/8/K7/4R3 w - -", "e1h1", "e1h1"),
        *[("4k3/8/8/8/8/8/p7/4K3 b - -", text, "a2a1b") for text in ("a1=B+", "a1B", "a2a1b")],
        ("4k3/8/8/8/8/8/p7/4K3 b - -", "a1=N", "a2a1n"),
        *[
            ("4k3/8/8/8/8/8/p7/4K3 b - -", text, Illegal.NO_SUCH_MOVE)
            for text in ("a1", "a2a1", "a1=K")
        ],
        *[("4k3/8/8/3pP3/8/8/8/4K3 w - d6", text, "e5d6") for text in ("exd6 e.p.", "ed6ep")],
        ("4k3/8/8/3pP3/8/8/8/4K3 w - -", "exd6", Illegal.NO_SUCH_MOVE),
        ("7k/5Q2/6K1/8/8/8/8/8 b - -", "Kh7", Illegal.GAME_OVER),
        *[(USUAL_FEN, text, Illegal.OFF_BOARD) for text in ("", "e9", "nf3", "O-O-", "é4", "=Q")],
    ],
)
def test_what_a_name_means(fen, text, uci):
    replay = replayed(fen, [text])
    if isinstance(uci, Illegal):
        assert replay.illegal == uci
    else:
        assert replay.moves.tolist() == [move_number(chess.Board(fen), chess.Move.from_uci(uci))]


@pytest.mark.parametrize(
    ("fen", "fault"),
    [
        ("8/8/8/8/8/8/8/K6k", "a side to move"),
        ("8/8/8/8/8/8/44p/K6k w - -", "eight ranks"),
        ("8/8/8/8/8/8/8/K7 w - -", "one king"),
        ("P7/8/8/8/8/8/8/K6k w - -", "pawn"),
        ("7R/8/8/8/8/8/8/K6k w - -", "in check"),
    ],
)
def test_a_fen_that_cannot_be_played_from(fen, fault):
    with pytest.raises(StartError, match=fault):
        parse_fen(fen)


def test_a_fens_rights_must_fit_its_board():
    assert parse_fen("r3k3/8/8/3p4/8/8/4K3/7R w KQkq d6 7 12").state == (WHITE, 0b0100, 0, 7)
    assert parse_fen("r3k3/8/8/8/3Pp3/8/8/4K2R b Ha d3").state == (BLACK, 0b1001, 4, 0)
    with pytest.raises(Chess960Error):
        parse_fen("nbbrknrq/pppppppp/8/8/8/8/PPPPPPPP/NBBRKNRQ w KQkq - 0 1")
