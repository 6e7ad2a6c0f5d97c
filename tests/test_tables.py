"""Tables of positions and of games, in each kind of file. python-chess is the reference."""

import csv
import functools
import io
import json
import random
import tarfile

import chess
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import loader
from loader import readers
from loader.games import WHITE
from loader.games.chess_fen import Chess960Error, parse_fen
from loader.readers import File, text
from loader.readers.events import CUT_MOVE, Count, ParsedGames, Reject
from loader.readers.facts import Texts, tag_fact
from loader.readers.records import ReadOptions
from loader.readers.tables import rows as table_rows
from loader.table.layouts import boards
from loader.table.positions import Positions
from tests import reference
from tests.chess_reference import move_number
from tests.helpers import convert, files

START = chess.STARTING_FEN
CASTLES = "r3k2r/1P6/8/8/8/8/8/R3K2R w KQkq - 0 1"
PAWNS = "4k3/pp1p3p/8/1P2P1P1/1p2p1p1/8/P1PP1P1P/4K3 w - - 0 30"
KINDS = ["csv", "tsv", "jsonl", "parquet"]


class Read:
    def __init__(self, content, name="a.csv", columns=(), facts=(), tags=(), **options):
        columns = tuple(dict(columns).items())
        wanted = ReadOptions(
            columns=columns, facts=frozenset(facts), tags=frozenset(tags), **options
        )
        data = content if isinstance(content, bytes) else content.encode()
        events = list(readers.read([File(data, name, True)], wanted))
        self.parts = [event for event in events if isinstance(event, ParsedGames)]
        self.rejects = {e.line: e.reason for e in events if isinstance(e, Reject)}
        self.counts = " ".join(event.what for event in events if isinstance(event, Count))
        if self.parts:
            self.table = Positions.concat([part.positions for part in self.parts])

    def __getitem__(self, name):
        return self.table[name].tolist() if self.parts else []

    @property
    def lines(self):
        spans = np.concatenate([part.origins.spans for part in self.parts])
        sized = spans[["line", "step", "size"]].tolist()
        return [line + step * row for line, step, size in sized for row in range(size)]

    def fact(self, name):
        found = []
        for values, is_known in (part.facts[name] for part in self.parts):
            cells = values.map(str) if isinstance(values, Texts) else values
            found += [c if k else None for c, k in zip(cells.tolist(), is_known, strict=True)]
        return found

    def same_as(self, other):
        assert not self.rejects and self.table.columns.keys() == other.table.columns.keys()
        return all(self[name] == other[name] for name in self.table.columns)


def written(kind, records, **options):
    """A table's bytes and a name for it."""
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), sink := io.BytesIO(), **options)
        return sink.getvalue(), "a.parquet"
    if kind == "jsonl":
        return "".join(json.dumps(record) + "\n" for record in records).encode(), "a.jsonl"
    writer = csv.DictWriter(sink := io.StringIO(), records[0], delimiter=",\t"[kind == "tsv"])
    writer.writeheader()
    writer.writerows(records)
    return sink.getvalue().encode(), f"a.{kind}"


@functools.cache
def played(count=300):
    """Positions of random games, each with a legal move. Pawns' moves are favoured."""
    chance, board, found = random.Random(0), chess.Board(PAWNS), []
    while len(found) < count:
        moves = list(board.legal_moves)
        rare = [m for m in moves if board.is_castling(m) or board.is_en_passant(m) or m.promotion]
        pawns = [move for move in moves if board.piece_type_at(move.from_square) == chess.PAWN]
        if not moves or board.ply() > 70:
            board = chess.Board(chance.choice([START, CASTLES, PAWNS]))
            continue
        move = chance.choice(chance.choice([moves, pawns or moves, rare or moves]))
        found.append((board.copy(stack=False), move))
        board.push(move)
    return found


def evaluations(count=300):
    """As Lichess's: one to three rows for each FEN."""
    return [
        {"fen": board.epd(), "line": f"{move.uci()} a1a1", "cp": 10 * number + rank}
        for number, (board, move) in enumerate(played()[:count])
        for rank in range(1 + number % 3)
    ]


def number(fen, uci):
    return move_number(chess.Board(fen), chess.Move.from_uci(uci))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(table_rows, "BLOCK_ROWS", 50)
    monkeypatch.setattr(text, "PIECE", 1001)


@pytest.mark.parametrize("kind", KINDS)
def test_positions_equal_those_of_python_chess(kind, small_blocks):
    spell = [lambda board, move: move.uci(), chess.Board.san, chess.Board.lan]
    records = [
        {"FEN": board.fen(en_passant="fen"), "Move": spell[row % 3](board, move), "result": "0-1"}
        for row, (board, move) in enumerate(played())
    ]
    got = Read(*written(kind, records), facts=["ply"])
    present = boards(got.table, got.parts[0].game)[:, 0]
    for row, (board, move) in enumerate(played()):
        expected = np.zeros((8, 8), np.int8)
        for square, piece in board.piece_map().items():
            expected[square % 8, square // 8] = piece.piece_type * (-1 if piece.color else 1)
        assert (present[row] == expected).all()
        sides = board.turn, not board.turn
        rights = [
            has(side)
            for side in sides
            for has in (board.has_queenside_castling_rights, board.has_kingside_castling_rights)
        ]
        assert {name: got.table[name][row] for name in ("castling", "en_passant", "move")} == {
            "castling": sum(right << bit for bit, right in enumerate(rights)),
            "en_passant": board.ep_square % 8 + 1 if board.has_pseudo_legal_en_passant() else 0,
            "move": move_number(board, move),
        }
    assert got["to_play"] == [WHITE if board.turn else -WHITE for board, _ in played()]
    for (board, move), side, outcome in zip(played(), got["to_play"], got["outcome"], strict=True):
        (after := board.copy(stack=False)).push(move)
        assert outcome == (1 if after.is_checkmate() else 0 if after.is_stalemate() else side)
    assert any(got["en_passant"])
    assert got["halfmove_clock"] == [board.halfmove_clock for board, _ in played()]
    assert got.fact("ply") == [board.ply() for board, _ in played()]
    assert got.lines == list(range(1 + (kind[1:] == "sv"), 301 + (kind[1:] == "sv")))
    assert "has_move" not in got.table.columns and set(got["depth"]) == {0}


def test_a_position_is_stored_as_the_first_of_a_game_from_it():
    rows = "".join(f"{board.fen()},{move}\n" for board, move in played()[:100])
    alone, in_games = Read(f"fen,move\n{rows}").table, Read(f"fen,moves\n{rows}").table
    for name in alone.columns.keys() - {"outcome", "has_outcome"}:
        np.testing.assert_array_equal(alone[name], in_games[name], strict=True)


def test_a_mutated_fen_is_accepted_only_if_python_chess_reads_it_alike():
    chance, accepted = random.Random(0), 0
    for board, _ in played() * 5:
        fen = list(board.fen())
        at = chance.randrange(len(fen))
        fen[at : at + chance.randrange(2)] = chance.choice(["", *"1289/ pPkKqwb-é\0"])
        try:
            start = parse_fen("".join(fen))
            theirs = chess.Board("".join(fen))
        except ValueError as error:
            # Only we take "44" for "8", and castling rights in any order.
            assert (
                type(error) is not ValueError
                or "subsequent" in str(error)
                or "castling" in str(error)
            )
            continue
        accepted += 1
        pieces = {8 * (s % 8) + s // 8: p.piece_type for s, p in theirs.piece_map().items()}
        assert {cell: abs(kind) for cell, kind in enumerate(start.board) if kind} == pieces
        assert not theirs.was_into_check() and start.state[3] == theirs.halfmove_clock
    assert 100 < accepted < 1000


def test_stale_castling_rights_are_not_chess960():
    assert parse_fen("r4rk1/ppp2ppp/2n5/8/8/2N5/PPP2PPP/R4RK1 w KQkq - 0 1").state[1] == 0
    assert parse_fen("2kr3r/8/8/8/8/8/8/R3K2R w KQkq -").state[1] == 0b0011
    for fen in ("rk5r/8/8/8/8/8/8/RK5R w HAha -", "rkrbbnnq/8/8/8/8/8/8/RKRBBNNQ w KQkq -"):
        with pytest.raises(Chess960Error):
            parse_fen(fen)
        got = Read(f"fen,move\n{fen},a1a2\n")
        assert (got.rejects, got.parts, "Chess960" in got.counts) == ({}, [], True)


@pytest.mark.parametrize(
    ("cell", "uci"),
    [
        *[(cell, "e1g1") for cell in ("e1g1", "e1h1", "O-O", "0-0 0-0", "1. O-O Kd7")],
        *[(cell, "e1c1") for cell in ("e1a1 e8h8", "['e1c1', 'e8g8']")],
        *[(cell, "b7a8n") for cell in ("b7a8n", "bxa8=N")],
        ("b7b8q", "b7b8q"),
        *[(cell, None) for cell in ("b7b8", "e1e3", "e8g8", "207", "Ke9")],
    ],
)
def test_labels(cell, uci):
    got = Read(f'fen,move\n{CASTLES},"{cell}"\n')
    assert (got["move"], list(got.rejects)) == (([number(CASTLES, uci)], []) if uci else ([], [2]))


def test_a_column_may_name_a_variant():
    got = Read(f"fen,move,Variant\n{START},e4,Atomic\n{START},d4,From Position\n{START},c4,\n")
    assert (got.lines, got.rejects, "variants" in got.counts) == ([3, 4], {}, True)


@pytest.mark.parametrize("kind", KINDS)
def test_positions_with_no_label(kind):
    content = written(kind, [{"fen": START, "move": m} for m in (None, "e4", "", "(none)")])
    got = Read(*content)
    assert (got["has_move"], got["move"]) == ([0, 1, 0, 0], [0, number(START, "e2e4"), 0, 0])
    flags = Read(*content, columns={"move": ""}).table.columns["has_move"]
    assert (flags.shape, flags.item()) == ((), False)


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (f"fen,line\n{START},e2e4\n", {}, "no column of labels.*fen, line.*--columns move="),
        (f"fen,line\n{START},e2e4\n", {"move": "pv"}, "no column pv.*fen, line"),
        (f"fen,move,moves\n{START},e4,e4\n", {}, "both move and moves.*move=move"),
        (f"fen,move,Move\n{START},e4,d4\n", {}, "2 columns named move"),
        (f"fen,move,result\n{START},e4,1\n", {}, "line 2: the result is the number 1.*result="),
        ("moves,result\ne4 e5 Nf3,0.5\n", {}, "line 2: the result is the number 0.5"),
        (f"board,best\n{START},e4\n", {}, "--columns fen=NAME"),
        (f"{START},c4c5 d6d5\n", {}, "needs a header"),
        ('[{"fen": 1}]', {}, "make JSON lines"),
        ('{"a": 1}\n', {}, "no column fen, moves or movetext. Its columns are: a"),
        ("id,moves\n1,a2a3 a7a6\n", {}, "what game.*--read-as"),
        (f'fen,move\n{START},e4\n"{"x," * 600_000}', {}, "line 3: .*limit of 1 MiB.*quote"),
        (written("parquet", [{"fen": START}])[0][:-9], {}, "damaged or cut short"),
    ],
    ids=range(13),
)
def test_a_doubt_is_an_error(content, columns, message):
    with pytest.raises(loader.DataError, match=message):
        Read(content, columns=columns)


def test_bad_rows_have_their_own_lines(small_blocks):
    good = f"{START},e4,1-0,"
    bad = {
        f"{START},e5,1-0,": "e5 is not one legal move",
        f"{START},e4": "columns of the others: 2, not 4",
        f"{good},\xff": "5, not 4",
        ",e4,1-0,": "the FEN does not have eight ranks",
        f"{START},e4,white,": "the result white",
    }
    lines = ["Some title", "", "fen,move,result,note", *[good] * 48, f'{good}"a\n\n""b"",c"', ",,,"]
    got = Read("\r\n".join([*lines, *bad, good, f'{good}"open', good]).encode("latin-1"))
    assert got.lines == [*range(4, 53), 61]
    assert sorted(got.rejects) == [*range(56, 61), 62]
    for line, reason in zip(sorted(got.rejects), [*bad.values(), "not closed"], strict=True):
        assert reason in got.rejects[line]

    records = [{"fen": START, "move": "e5" if row == 60 else "e4"} for row in range(1, 70)]
    assert list(Read(*written("parquet", records, row_group_size=7)).rejects) == [60]
    line = json.dumps(records[0])
    got = Read(f"{line}\n\n{line[:-9]}\n{line} {line}\n[1]\n{line}", "a.jsonl")
    assert (got.lines, list(got.rejects)) == ([1, 6], [3, 4, 5])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([3, None, -(2**53) - 1], None),
        ([0.5, None, 2.0], None),
        ([True, None, False], None),
        (["fork", None, "12", "pin"], None),
        (["2020-01-02", "2020-01-03"], None),
        (["+31", "#3", "M3", "-M2", "#-1", "NA", " -7 "], [31, *[None] * 5, -7]),
        (["1", "2", "0.25", "1e2", "0,5", "−1"], [1, 2, 0.25, 100, 0.5, -1]),
        (["1", "1.125", "2.375"], [1, 1.125, 2.375]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
    ],
)
def test_facts(kind, cells, expected):
    records = [{"fen": START, "move": "e4", "x": cell} for cell in cells]
    got = Read(*written(kind, records), facts=["x", "elo"])
    assert got.fact("x") == (expected or cells)
    assert got.parts[0].facts.keys() == {"x"}
    assert got.parts[0].offered == ("fen", "move", "x", "first")


def test_a_column_may_change_its_type(small_blocks):
    cells = [*range(60), 0.5, "#3", None, 2**53 + 1]
    records = [{"fen": START, "move": "e4", "x": cell} for cell in cells]
    for kind in ("csv", "jsonl"):
        got = Read(*written(kind, records), facts=["x"])
        assert got.fact("x")[:-1] == [*range(60), 0.5, None, None] and "no numbers" in got.counts


@pytest.mark.parametrize("cell", ["1,500", "1.500", "1 500"])
def test_marks_that_may_part_thousands(cell):
    with pytest.raises(loader.DataError, match=f"line 3: x is {cell}, whose marks"):
        Read(f"fen;move;x\n{START};e4;7\n{START};e4;{cell}\n", facts=["x"])
    assert Read(f"moves;WhiteElo;BlackElo\nNf3 e6;{cell};2.1E+03\n")["elo"] == [1500, 2100]


@pytest.mark.parametrize("kind", KINDS)
def test_first_and_runs_across_blocks(kind, small_blocks):
    records = evaluations()
    records[100]["line"] = "a1a1"
    got = Read(*written(kind, records), columns={"move": "line"}, facts=["first", "cp"])
    kept = records[:100] + records[101:]
    assert got.fact("cp") == [record["cp"] for record in kept]
    assert got.fact("first") == [record["cp"] % 10 == 0 for record in kept]
    for part in got.parts:  # Inside a block, a run begins only with a new FEN.
        assert (part.facts["cp"].values[np.cumsum(part.sizes)[:-1]] % 10 < 2).all()


def test_a_stray_quote_does_not_swallow_rows_unseen():
    notes = ['"open', "plain", '"quoted"', "last"]
    got = Read("fen,move,note\n" + "".join(f"{START},e4,{note}\n" for note in notes))
    assert (list(got.rejects), got.lines) == ([2], [5])


def test_first_is_unknown_after_a_row_that_cannot_be_read():
    got = Read(f"fen,move\n{CASTLES},O-O\n{START}\n{START},d4\n{START},c4\n", facts=["first"])
    assert got.fact("first") == [True, None, False]


def test_many_rows_make_few_games():
    two = f"{START},e4\n\n{CASTLES},O-O\n\n"
    got = Read("fen,move\n" + two * 32_000)
    assert sum(len(part.sizes) for part in got.parts) < 700
    assert sum(len(part.origins.spans) for part in got.parts) < 700
    assert got.lines == list(range(2, 128_002, 2))


def test_epd():
    four = chess.Board().epd()
    got = Read(
        f'Tests\n{four} bm Nf3 e4; id "a;b"; ce -12; c9 "0-1"; hmvc 7; fmvn 9;\n'
        f'{four} am f3; c9 "e2e4 d2d4";\n{four} [0.5]\n{START} bm d4',
        "a.epd",
        facts=["ce", "id", "ply"],
    )
    assert got["move"] == [number(START, "g1f3"), 0, number(START, "d2d4")]
    assert (got["has_move"], got["outcome"], list(got.rejects)) == ([1, 0, 1], [-1, 0, 0], [4])
    assert (got.fact("ce"), got.fact("id")) == ([-12, None, None], ["a;b", None, None])
    assert (got["halfmove_clock"], got.fact("ply")) == ([7, 0, 0], [16, None, 0])


def test_our_own_export_needs_no_flags():
    black = "r3k3/8/8/8/8/8/8/4K3 b q - 3 9"
    rows = [(START, "e2e4", -1), (black, "e8c8", 1), (black, None, None)]
    records = [
        {"fen": fen, "move": 7, "move_name": name, "outcome": outcome, "to_play": 1, "board": [0]}
        for fen, name, outcome in rows
    ]
    got = Read(*written("parquet", records))
    assert got["move"] == [number(START, "e2e4"), number(black, "e8c8"), 0]
    assert (got["outcome"], got["has_outcome"], got["has_move"]) == ([-1, 1, 0], *[[1, 1, 0]] * 2)
    assert Read(f"fen,move,outcome\n{START},e4,1\n")["has_outcome"] == [False]  # Whose is it?


GAMES = [
    {
        "Event": "Rated Blitz game",
        "White": 'A "B" \\',
        "Result": "0-1",
        "WhiteElo": 1500,
        "BlackElo": None,
        "TimeControl": "300+2",
        "FEN": None,
        "movetext": "1. e4 { [%clk 0:05:00] } 1... e5 ; a remark\n2. Nf3 (2. f4) 0-1",
    },
    {"Event": None, "Result": "*", "BlackElo": 900, "FEN": CASTLES, "movetext": "e1h1 e8e7"},
]
PGN = f"""[Event "a"][Result "0-1"][WhiteElo "1500"][TimeControl "300+2"]
1. e4 {{ [%clk 0:05:00] }} e5 2. Nf3 0-1
[Event "b"][BlackElo "900"][FEN "{CASTLES}"] 1. O-O Ke7 *
"""


@pytest.mark.parametrize("kind", KINDS)
def test_games_equal_their_pgn(kind):
    got = Read(*written(kind, GAMES), facts=["WhiteElo"], tags=["event"])
    assert got.same_as(Read(PGN, "a.pgn")) and got["elo"] == [1500, 0, 1500, 0, 900]
    assert got.fact(tag_fact("event")) == ["Rated Blitz game"] * 3 + [None] * 2
    assert got.fact("WhiteElo") == [1500] * 3 + [None] * 2
    assert got.lines == ([2] * 3 + [4] * 2 if kind[1:] == "sv" else [1] * 3 + [2] * 2)


def test_a_cell_may_be_a_whole_pgn_or_a_list():
    first, second = PGN.replace("][", "]\n[").split('[Event "b"]')
    cells = [{"id": 1, "pgn": first}, {"id": 2, "pgn": second}]
    assert Read(*written("csv", cells), columns={"movetext": "pgn"}).same_as(Read(PGN, "a.pgn"))
    for kind in KINDS:
        got = Read(*written(kind, [{"id": 1, "moves": ["e4", "e5", "Nf3"]}]))
        assert got.same_as(Read("1. e4 e5 2. Nf3 *", "a.pgn"))


@pytest.mark.parametrize(
    "cell",
    [
        *("", "e4 { open", "e4 ( d4", "e4 ; rest", "{", "e4 e5 1-0 {", 'e4 [Result "1-0'),
        f'e4 [FEN "{CASTLES}"]',
        f'e4 {{\n[FEN "{CASTLES}"]\n',
        '[WhiteElo "2000"] [Result "1-0"]',
        "e4 e5 1-0 1. d4 d5",
        "e4 e5 1. d4 d5",
    ],
)
def test_a_cell_never_reaches_the_next_row(cell):
    records = [{"White": '"][Result "1-0', "moves": cell}, {"White": "", "moves": "Nf3 Nf6"}]
    got, alone = Read(*written("jsonl", records)), Read(*written("jsonl", records[1:]))
    assert got.lines[-2:] == [2, 2] and set(got.rejects) <= {1}
    assert got["move"][:-2] in ([], [number(START, "e2e4")], Read("1. e4 e5 *")["move"])
    assert not any(got["has_outcome"][-2:]) and not any(got["has_elo"])
    assert all(got[name][-2:] == alone[name] for name in ("move", "board"))
    assert ("more than one game" in got.rejects.get(1, "")) == cell.endswith("d5")


@pytest.mark.parametrize("columns", [{}, {"move": "Moves"}])
def test_a_puzzles_first_move_is_history(columns):
    got = Read(
        f"PuzzleId,FEN,Moves,Rating\na,{CASTLES},e1g1 e8e7 b7b8q,1760\nb,{START},e2e4,5\n"
        f"c,{START},c2c4 e7e6,900\n",
        columns=columns,
        facts=["Rating"],
    )
    whole = Read(f"fen,moves\n{CASTLES},e1g1 e8e7 b7b8q\n{START},c2c4 e7e6\n")
    whole.table = whole.table.take(np.array([1, 2, 4]))
    assert got.same_as(whole) and got["depth"] == [1, 2, 1]
    assert (got.fact("Rating"), got.lines) == ([1760, 1760, 900], [2, 2, 4])
    assert got.parts[0].origins.spans[["start", "ply"]].tolist() == [(0, 1), (2, 1)]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,moves,result\n0,e4 e5 Nf3,*\n1,c4 e6 d4,\n", {}),
        ('"id,moves"\n"0,""e4 e5 Nf3"""\n"1,c4 e6 d4"\n', {}),
        ("My games\n\ne4 e5 Nf3\nc4 e6 d4", {}),
        ("e2e4 e7e5 g1f3\nc2c4 e7e6 d2d4\n", {"read_as": "chess"}),
    ],
)
def test_a_game_on_each_line(content, options):
    assert Read(content, "a.txt", **options).same_as(Read("1. e4 e5 2. Nf3 * 1. c4 e6 2. d4 *"))


@pytest.mark.parametrize("content", ["id,moves\n1,60\n", "a,b\n1,2\n", f"{START}\n", '{"a": 1}'])
def test_other_tables_in_a_folder_are_passed_over(content):
    (event,) = readers.read([File(content.encode(), "a.txt", False)], ReadOptions(game="chess"))
    assert "passed over" in event.what


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("moves", "options", "record"),
    [
        ("f5d6c3", {}, "f5d6c3"),
        ("h8 i9 j10", {}, "h8_i9_j10"),
        ("1. a2-b3 b7-b6 1-0", {"read_as": "breakthrough"}, '[Result "1-0"] 1. a2-b3 b7-b6'),
        ("a1 pass c2", {"read_as": "go", "size": 9}, "(;SZ[9];B[aa];W[];B[cb])"),
    ],
)
def test_games_other_than_chess(kind, moves, options, record):
    records = [{"n": 4, "moves": moves, "result": "1-0"}]
    got, expected = Read(*written(kind, records), facts=["n"], **options), Read(record, "a")
    for name in ("cells", "move", "to_play", "outcome", "has_outcome"):
        assert got[name] == expected[name]
    assert got.fact("n") == [4] * len(got.table)


def test_a_game_of_positions_goes_on_in_the_next_block(small_blocks):
    cells = [f"{x}{y}" for x in "hijklmn" for y in range(8, 16)]
    lines = [f"{n},{''.join(cells[:n])},{cells[n]},{n % 2 * 2}\n" for n in range(3, 56)]
    got = Read("n,position,move,result\n" + "".join(lines), facts=["n"])
    assert [part.sizes.tolist() for part in got.parts] == [[53]]
    assert (got.fact("n"), all(got["has_outcome"])) == (list(range(3, 56)), True)


ROW = reference.row((112, 111), reference.cell("j11"))


@pytest.mark.parametrize(
    ("first", "last", "options"),
    [
        (ROW, ROW[:-1], {}),
        ("h8_i9:j7", "h8_i9:j1", {}),
        ("h8_i9_j7", "h8_i9_j1", {}),
        ("h8_i9_j7", "h8_i9_j2", {"size": 20}),
        ("7,h8i9j7", "8,h8i9j1", {}),
        ("result,position,move\n2,h8i9j7,a1", "2,h8i9j7,j1", {}),
        ("id,moves\n1,a2 i2", "2,a2 j1", {"read_as": "go"}),
        (f"fen,move\n{START},e4", f"{CASTLES},O-O", {}),
        (f"fen,move\n{START},e4", f"{CASTLES},", {}),
        (f"move,fen\ne4,{START}", f"Kd1,{CASTLES[:-8]}", {}),
        (f"fen,moves\n{START},e4", f"{CASTLES},O-O", {}),
        (f"{START} bm e4;", f"{CASTLES} bm O-O", {}),
    ],
    ids=range(12),
)
def test_a_last_line_that_may_be_cut_inside_its_move(first, last, options):
    cut, whole = (Read(f"{first}\n{last}{end}", **options) for end in ("", "\n"))
    (line,) = cut.rejects
    assert (line, cut.rejects[line][:30]) == (first.count("\n") + 2, CUT_MOVE[:30])
    assert cut["move"] == Read(first + "\n", **options)["move"] != whole["move"]
    assert not whole.rejects


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("h8_i9_j1", {}),
        ("h8_i9\nh8_i9_j2", {}),
        ("h8_i9\nh8_i9_j11", {}),
        ("h8_i9\nh8_i9_a1", {"size": 9}),
        ("f5d6c3\nf5f6e6f4g5e7e3f3c5c4g3c6d6d7c3d3c2b1", {}),
        ('7,"h8i9j7"\n8,"h8i9j1"', {}),
        ("h8i9j7,7\nh8i9j1,8", {}),
    ],
)
def test_a_last_move_that_cannot_be_cut_is_kept(content, options):
    assert CUT_MOVE not in Read(content, **options).rejects.values()
    assert Read(content, **options)["move"] == Read(content + "\n", **options)["move"]


def test_every_kind_of_file_gives_one_dataset(tmp_path, monkeypatch, small_blocks):
    monkeypatch.setattr("loader.conversion.contents.SMALL_FILE", 500)
    records = [{"fen": row["fen"], "move": row["line"]} for row in evaluations(100)]
    data, _ = written("parquet", records, row_group_size=30)
    (tmp_path / "a.parquet").write_bytes(data)
    (tmp_path / "a.csv.zst").write_bytes(pa.compress(written("csv", records)[0], "zstd"))
    (tmp_path / "a.jsonl").write_bytes(written("jsonl", records)[0].decode().encode("utf-16"))
    (tmp_path / "other.parquet").write_bytes(written("parquet", [{"a": 1}])[0])
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        for name in ("a.parquet", "other.parquet"):
            archive.add(tmp_path / name, name)
    made = []
    for name in ("a.parquet", "a.csv.zst", "a.jsonl", "a.tgz"):
        summary = convert(tmp_path / name, tmp_path / f"{name}.out", holdout=0.3, max_bad=0)
        made.append({k: v for k, v in files(tmp_path / f"{name}.out").items() if ".tar" in k})
        assert ("tables passed over" in str(summary)) == (name == "a.tgz")
        assert "exact copies" not in str(summary)
    assert all(each == made[0] for each in made)
    train, val = (loader.Dataset(tmp_path / "a.tgz.out", split) for split in ("train", "val"))
    fens = [{records[d.source(i).line - 1]["fen"] for i in range(len(d))} for d in (train, val)]
    assert fens[0].isdisjoint(fens[1]) and len(train) + len(val) == len(records)
