"""Chess PGN as programs and people write it, read into tables of positions."""

import io
import random

import chess
import chess.pgn
import numpy as np
import pytest

import loader
from loader import readers
from loader.readers import chess_pgn, chess_scanner, text
from loader.readers.events import Count, ParsedGames, Reject
from loader.readers.facts import tag_fact
from loader.readers.records import ReadOptions
from loader.table.positions import Positions
from tests.chess_reference import CROWDED, boards_of, move_number, random_game
from tests.helpers import ROOT

ODD = ROOT / "tests/fixtures/odd-inputs/chess"
TAGS = '[Event "Club"]\n[White "Ann"]\n[Black "Bo"]\n[WhiteElo "1900"]\n[Result "1/2-1/2"]\n\n'
MOVES = "1. e4 d5 2. e5 f5 3. exf6 Nc6 4. Bb5 Bg4 5. Nf3 Qd6 6. O-O O-O-O 7. fxg7 a6 8. gxh8=Q"
CLEAN = f"{TAGS}{MOVES} 1/2-1/2\n\n"
NULL_MOVES = ("--", "Z0", "--?", "Z0!!", "null")


class Read:
    def __init__(self, content, named=True, **wanted):
        data = content if isinstance(content, bytes) else content.encode()
        events = list(readers.read([readers.File(data, "a.pgn", named)], ReadOptions(**wanted)))
        self.parts = [event for event in events if isinstance(event, ParsedGames)]
        self.sizes = [size for part in self.parts for size in part.sizes.tolist()]
        self.digests = [digest for part in self.parts for digest in part.digests.tolist()]
        self.lines = [line for part in self.parts for line in part.origins.spans["line"].tolist()]
        self.rejects = [(e.line, e.reason) for e in events if isinstance(e, Reject)]
        self.notes = " ".join(f"{e.what}: {e.amount}" for e in events if isinstance(e, Count))

    def __getitem__(self, name):
        """The column as a list, with None where its flag says that it is not known."""
        table = Positions.concat([part.positions for part in self.parts])
        known = table[f"has_{name}"] if f"has_{name}" in table.columns else np.ones(len(table))
        assert not table[name][known == 0].any()
        return [v if k else None for v, k in zip(table[name].tolist(), known, strict=True)]

    def tag(self, name):
        """For each position, the text or None."""
        facts = [part.facts[tag_fact(name)] for part in self.parts]
        pairs = (zip(fact.values.map(str), fact.is_known, strict=True) for fact in facts)
        return [value if is_known else None for each in pairs for value, is_known in each]


@pytest.mark.parametrize("name", sorted({file.name for file in ODD.glob("*.pgn")} - {"dutch.pgn"}))
def test_an_odd_file_equals_its_clean_twin(name):
    odd, clean = (Read((folder / name).read_bytes()) for folder in (ODD, ODD / "clean"))
    assert (odd.rejects, odd.sizes, odd.parts[0].game.name) == ([], clean.sizes, "chess")
    for column in ("move", "outcome"):
        assert odd[column] == clean[column]
    if name == "minutes.pgn":
        assert (odd["base_time"], odd["clock"][:3]) == ([5400] * 8, [5400, 5400, 5366])
    if name == "daily.pgn":
        assert odd["clock"] == [86400] * 8
    assert ("contradicts: 1" in odd.notes) == name.startswith("result-against")


def lettered(pgn, letters):
    """With these letters for the king, the queen, the rook, the bishop and the knight."""
    return pgn.replace(MOVES, MOVES.translate(str.maketrans("KQRBN", letters)))


def ending(pgn, result):
    """With this in place of the result after the moves, and with no Result tag."""
    return pgn.replace('[Result "1/2-1/2"]', "").replace("1/2-1/2", result)


SPELLINGS = {
    "Windows": lambda pgn: pgn.replace("\n", "\r\n"),
    "old Mac": lambda pgn: pgn.replace("\n", "\r"),
    "UTF-16": lambda pgn: pgn.encode("utf-16"),
    "joined files": lambda pgn: pgn.replace("[Event", "\ufeff[Event") + "\x1a",
    "one line": lambda pgn: pgn.replace("\n", ""),
    "a word a line": lambda pgn: pgn.replace(MOVES, MOVES.replace(" ", "\n\n")),
    "blank lines in tags": lambda pgn: pgn.replace("]\n", "]\n\n"),
    "titles": lambda pgn: pgn.replace("[Event", "Round 1. (Sunday {\n---\n[Event"),
    "no final result": lambda pgn: pgn.replace(" 1/2-1/2\n", "\n"),
    "no result tag": lambda pgn: pgn.replace('[Result "1/2-1/2"]', ""),
    "tags in small letters": lambda pgn: pgn.replace("WhiteElo", "whiteelo"),
    "quotes in a tag": lambda pgn: pgn.replace("Club", 'The "A" [team] {x \\"] (y'),
    "tight": lambda pgn: pgn.replace(". ", "."),
    "numbers for Black": lambda pgn: pgn.replace(" d5", " 1... d5").replace(" f5", " 2. ... f5"),
    "zeros": lambda pgn: pgn.replace("O-O-O", "0-0-0").replace("O-O", "0-0"),
    "marks": lambda pgn: pgn.replace("Nc6", "Nc6!? $14 N +/- = ±").replace("Bb5", "Bb5$1"),
    "glued": lambda pgn: pgn.replace("c6", "c6+=").replace("g4", "g4-/+").replace("f3", "f3+-"),
    "glyphs": lambda pgn: pgn.replace("c6", "c6² [#] ↑").replace("b5", "b5N").replace("a6", "a6N"),
    "a repeated tag": lambda pgn: pgn.replace("[Result", '[White "Ann"]\n[Result'),
    "a wrapped tag": lambda pgn: pgn.replace('"Bo"', '"B\nand\no"'),
    "e.p.": lambda pgn: pgn.replace("exf6", "exf6 e.p.", 1).replace("exf6 N", "exf6e.p. N"),
    "comments": lambda pgn: pgn.replace("Bg4", 'Bg4{1-0 ( ;\n\n[%csl Ga4] [A "b"]\n[x] e4}'),
    "a first comment": lambda pgn: "{ 1. d4 } " + pgn.replace("1. e4", "{ 1. d4 } 1. e4"),
    "line comments": lambda pgn: pgn.replace("Bg4", "Bg4 ; Bd7 { (\n% Qd7\n"),
    "variations": lambda pgn: pgn.replace("d5", "d5 (1... c5 {)} (1... -- 2. Z0 *) 2. c3 0-1)(e5)"),
    "a long line": lambda pgn: pgn.replace("Bg4", "Bg4 {" + "long " * 300_000 + "}"),
    "figurines": lambda pgn: pgn.replace("Nc6", "♞c6").replace("Bb5", "♗b5").replace("=Q", "♕"),
    "typeset": lambda pgn: pgn.replace("O-O", "O–O").replace(" 1/2-1/2", "\u00a0½–½"),
    "ChessBase": lambda pgn: pgn.replace("Club", "Café").replace(" 1/2-1/2", " ½-½").encode("l1"),
    "Latin-1": lambda pgn: pgn.replace("Ann", "Zoé").replace("Bg4", "Bg4 {é}").encode("latin-1"),
    "UCI": lambda pgn: pgn.replace(
        MOVES, "e2e4 d7d5 e4e5 f7f5 e5f6 b8c6 f1b5 c8g4 g1f3 d8d6 e1g1 e8a8 f6g7 a7a6 g7h8q"
    ),
    "spaced figurines": lambda pgn: pgn.replace("Nc6", "♞ c6").replace("Bb5", "♗\ufe0e\nb5"),
    "a figurine that promotes": lambda pgn: pgn.replace("=Q", "(♕)").replace("a6", "♟ a6"),
    "old marks": lambda pgn: pgn.replace("=Q", "=(Q)†").replace("g4", "g4⁉").replace("xg7", "g7:"),
    "letters for pawns": lambda pgn: pgn.replace(" e4", " Pe4").replace(" a6", " Pa6"),
    "German": lambda pgn: lettered(pgn, "KDTLS").replace("d5", "d5 {Nf6} (1... Sf6)"),
    "Dutch": lambda pgn: lettered(pgn, "KDTLP"),
    "Czech": lambda pgn: lettered(pgn, "KDVSJ"),
    "Romanian": lambda pgn: lettered(pgn, "RDTNC"),
    "two languages": lambda pgn: lettered(CLEAN, "KDTLR") + lettered(CLEAN, "RDTFC"),
    "decimal points": lambda pgn: ending(pgn, "0,5 : 0.5"),
    "a spaced result": lambda pgn: ending(pgn, "½ – ½"),
    "a spaced tag": lambda pgn: pgn.replace(" 1/2-1/2", " *").replace("1/2-1/2", "0,5 : 0,5"),
    "double brackets": lambda pgn: pgn.replace("]", "]]").replace("[White", "[[White"),
    "numbered titles": lambda pgn: pgn.replace("[Event", "1. Весна, B22\n1.5.2024\n[Event"),
    "Markdown": lambda pgn: f"```pgn\n{TAGS}{MOVES}\n```\nAnd:\n~~~\n{TAGS}{MOVES}\n~~~\nBye",
    "a long preface": lambda pgn: pgn.replace("1. e4", "{" + "1. f5 d6\n" * 1200 + "} 1. e4"),
    "a long foreword": lambda pgn: "{" + "words\n" * 2000 + "}" + pgn,
    "sorted tags": lambda pgn: pgn.replace(
        TAGS, "".join(f"{tag}\n\n" for tag in sorted(TAGS.strip().split("\n")))
    ),
    "the usual FEN": lambda pgn: pgn.replace("[White ", f'[FEN "{chess.STARTING_FEN}"][White '),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_changes_nothing(name):
    clean, spelt = Read(CLEAN * 2), Read(SPELLINGS[name](CLEAN * 2))
    assert (spelt.sizes, spelt.rejects, spelt.digests) == ([15, 15], [], clean.digests)


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [("O-O-O", "O–O–O", 11), ("exf6", "e×f6", 4), ("e5 ", "e5\xa0", 2)],
)
def test_moves_that_are_not_utf8_are_reported_as_that(old, new, kept):
    read = Read((CLEAN.replace(old, new) + CLEAN).encode("cp1252"))
    ((line, reason),) = read.rejects
    assert (read.sizes, line, "save the file as UTF-8" in reason) == ([kept, 15], 7, True)


def test_a_tag_in_quotes_that_are_not_utf8():
    assert Read(CLEAN.replace('"1900"', "“1900”").encode("cp1252"))["elo"][0] == 1900


def annotated(seed):
    """A game as python-chess writes it, with clocks, evaluations and variations."""
    rng = random.Random(seed)
    end = random_game(rng.choice([chess.STARTING_FEN, *CROWDED]), seed, 40)
    game = chess.pgn.Game.from_board(end)
    game.headers.update(Result=rng.choice(["1-0", "0-1", "1/2-1/2"]), BlackElo=str(1000 + seed))
    for node, board in zip(game.mainline(), boards_of(end), strict=False):
        node.set_clock(rng.randrange(40_000) / 4)
        score = rng.choice([chess.engine.Cp, chess.engine.Mate])(rng.choice([-125, -3, 2, 50]))
        node.set_eval(chess.engine.PovScore(score, chess.WHITE), rng.choice([None, 20]))
        if rng.random() < 0.2:
            node.parent.add_variation(rng.choice(list(board.legal_moves)), nags=[2]).set_clock(1)
    return game


@pytest.mark.parametrize("piece", [1 << 20, 300])
def test_games_equal_python_chess_wherever_the_file_is_cut(piece, monkeypatch):
    monkeypatch.setattr(text, "PIECE", piece)
    monkeypatch.setattr(chess_scanner, "_MOST_GAMES", 5)
    games = [annotated(seed) for seed in range(12)]
    content = "\n\n".join(game.accept(chess.pgn.StringExporter(columns=60)) for game in games)
    read = Read(content)
    lines = enumerate(io.StringIO(content), 1)
    assert read.lines == [number for number, line in lines if line.startswith("[Event ")]

    wanted = {name: [] for name in ("move", "outcome", "elo", "clock", "eval", "mate")}
    for game in games:
        nodes = [game, *game.mainline()]
        for turn, board in enumerate(boards_of(game.end().board())[:-1]):
            for_white = {"1-0": 1, "0-1": -1}.get(game.headers["Result"], 0)
            score = nodes[turn].eval().pov(board.turn) if turn else None
            wanted["move"].append(move_number(board, nodes[turn + 1].move))
            wanted["outcome"].append(for_white if board.turn else -for_white)
            wanted["elo"].append(None if board.turn else int(game.headers["BlackElo"]))
            wanted["clock"].append(nodes[turn - 1].clock() if turn >= 2 else None)
            wanted["mate"].append(score.mate() if score else None)
            wanted["eval"].append(score.score() / 100 if score and not score.is_mate() else None)
    for name, values in wanted.items():
        assert read[name] == pytest.approx(values), name


@pytest.mark.parametrize(
    ("control", "first_clock", "stated"),
    [
        ("180+2", "0:03:00", (180, 2, 180)),
        ("180+2", "0:01:30", (180, 2, 90)),  # berserk
        ("5400+30", "1:30:21", (5400, 30, 5400)),
        ("40/7200:20/3600:900+30", "1:59:00", (7200, 0, 7200)),
        ("15+0", "0:00:08", (15, 0, 7.5)),  # berserk, and rounded
        ("1+0", "0:00:00.5", (1, 0, 1)),  # an engine
        ('480+0"][Event "Rapid swiss', "0:04:00", (480, 0, 480)),  # which has no berserk
        ("0+1", "0:00:03", (0, 1, 3)),
        ("0+10", "0:00:10", (0, 10, 10)),
        ("0+10", "0:00:07", (0, 10, None)),
        ("90+30", "1:30:57", (5400, 30, 5400)),
        ("90+30", "0:01:55", (90, 30, 90)),
        ("3+2", "0:03:01", (180, 2, 180)),
        ("40/120:60", "1:58:00", (7200, 0, 7200)),
        ("2+30", "2:00:00", (None,) * 3),
        ("300", "0:09:58", (300, 0, None)),  # at odds
        ("1/259200", "0:00:05", (259200, 0, 259200)),
        ("1/60:300", "soon", (60, 0, None)),
        ("10.5+0.25", "soon", (10.5, 0.25, None)),
        *[(control, "0:03:00", (None,) * 3) for control in ("-", "?", "90 min", "90:00")],
    ],
)
def test_the_time_control_and_the_first_clock(control, first_clock, stated):
    read = Read(f'[TimeControl "{control}"]\n1. e4 {{[%clk {first_clock}]}} *')
    assert (*read["base_time"], *read["increment"], *read["clock"]) == stated


def test_the_base_time_is_no_clock_in_the_middle_of_a_game():
    tags = '[TimeControl "5400"][FEN "k7/8/8/8/8/8/8/K7 w - - 0 60"]'
    read = Read(f"{tags} 60. Kb1 {{[%clk 0:00:35]}} Kb8 {{[%clk 0:00:40]}} 61. Kc1 *")
    assert read["clock"] == [None, None, 35]


def test_each_game_has_its_own_unit_of_time():
    game = '[TimeControl "3+2"] 1. e4 e5 {{[%clk {}]}} *\n'
    read = Read("".join(map(game.format, ("0:00:04", "0:03:00", "", "0:02:00"))))
    assert read["base_time"][::2] == [3, 180, 3, 180]


def test_a_clock_is_not_known_where_a_new_period_may_have_begun():
    moves = zip(
        ("Kb1", "Kb8", "Kc1", "Kc8", "Kd1"),
        ("01:00", "02:00", "30:50", "02:20", "29:00"),
        strict=True,
    )
    tags = '[TimeControl "40/5400+30:1800+30"][FEN "k7/8/8/8/8/8/8/K7 w - - 0 40"]'
    read = Read(tags + " ".join(f"{move} {{[%clk 0:{clock}]}}" for move, clock in moves))
    assert read["clock"] == [None, None, None, 120, 1850]


def test_an_evaluation_before_the_first_move_is_the_first_positions():
    black = '[FEN "k7/8/8/8/8/8/8/KQ6 b - - 0 1"]'
    read = Read(
        f'[Event "a"] {{[%eval 0.25]}} 1. e4 {{[%eval 0.5]}} e5 {{[%eval 9]}} * {black} Ka7 *'
        f'{black} {{[%eval 7]}} * [Event "b"] 1. d4 * {black} 1... {{[%eval #4]}} Ka7 *'
    )
    assert read["eval"] == [0.25, -0.5, None, None, None]
    assert read["mate"] == [None, None, None, None, -4]


@pytest.mark.parametrize(
    ("tag", "final", "outcome"),
    [("*", "1 - 0", 1), ("*", "0:1", -1), ("1:0", "*", 1), ("0–1", "", -1), ("1-0", "0-1", None)],
)
def test_the_result_is_what_the_tag_and_the_moves_agree_on(tag, final, outcome):
    read = Read(f'[Result "{tag}"]\n1. e4 e5 2. Nf3 {final}\n')
    assert (read["outcome"][0], read.rejects) == (outcome, [])
    assert ("two results" in read.notes) == (outcome is None)


@pytest.mark.parametrize(
    ("alone", "tags"),
    [
        ('[Event "a"]\n[Result "0-1"]\n \n', '[Round "2"]'),
        ('[Event "a"]\n\n[Result "0-1"]\n\n\n', '[Black "b"]'),
        ('[Site "a"]\n\n', '[Event "b"]'),
        ('[White "a"]\n\n', '[Site "b"]\n[White "b"]'),
    ],
)
def test_a_header_with_no_moves_lends_and_takes_nothing(alone, tags):
    read = Read(f'[WhiteElo "900"]\n{alone}{tags}\n[BlackElo "800"]\n\n1. Nf3 *')
    assert (read["outcome"], read["elo"], read["opponent_elo"]) == ([None], [None], [800])
    assert (read.lines, "no moves passed over: 1" in read.notes) == ([alone.count("\n") + 2], True)


def test_a_king_is_not_taken_for_a_rook():
    """In French, R is the king. Only the later T shows that."""
    fen = '[FEN "4k3/8/8/8/8/8/R7/4K3 w - - 0 1"]'
    read, english = Read(f"{fen} 1. Re2 Rd8 2. Ta8+ *"), Read(f"{fen} 1. Ke2 Kd8 2. Ra8+ *")
    assert (read["move"], read.rejects) == (english["move"], [])
    assert "another language: 1" in read.notes


@pytest.mark.parametrize(
    ("content", "sizes"),
    [
        ((ODD / "dutch.pgn").read_text(), []),  # P is a knight or a pawn.
        ("1. e4 e5 2. Se2 *", [2]),  # S is a knight or, in Czech, a bishop.
        ('[FEN "4k3/8/8/8/8/8/R7/4K3 w - - 0 1"] 1. Re2 Rd8 2. Tb8 *', []),
        ("1. Sf6 e5\n1. Sf3 e5", [2]),
    ],
)
def test_a_language_is_never_guessed(content, sizes):
    read = Read(content)
    ((_, reason),) = read.rejects
    assert (read.sizes, "language" in reason) == (sizes, True)


def test_wanted_tags():
    first = '[event "Blitz \\"A\\" [1]"][White_Team_Country "?"][Round ""] 1. Nf3 e5 *\n'
    passed_over = '[Variant "Atomic"][Round "2"] 1. e4 * [Round "3"] 1. e5 *\n'
    last = f'[White_Team_Captain "Zoë"][Round "{"4" * 300}"] 1. Sf3 *'
    tags = frozenset({"Event", "White_Team_Country", "Round", "ROUND", "Other"})
    read = Read(first + passed_over + last, tags=tags)
    assert read.tag("Event") == ['Blitz "A" [1]'] * 2 + [None]
    assert read.tag("White_Team_Country") == ["?", "?", None]
    assert read.tag("Round") == read.tag("ROUND") == ["", "", "4" * 300]
    assert read.tag("Other") == [None] * 3
    assert Read(first).parts[0].facts == {}


def test_each_line_may_be_a_game_of_its_own():
    """Tables of games are read in this form, and their rows are found again by the lines."""
    rows = [
        "1. e4 e5 2. Nf3 1-0",
        "e2e4 e7e5 *",
        "*",
        "d4 {never closed 0-1",
        "1. e4 e5 ; a remark *",
        "e5 e4 *",
        "Nf3 1/2-1/2 1/2-1/2",
        '[FEN "k7/8/8/8/8/8/8/K7 b - - 0 9"] a8b8 0-1',
        "1.Sf3 Sf6 *",
    ]
    content = "".join(f'[Event "?"] {row}\n' for row in rows).encode()
    events = list(chess_pgn.read(io.BytesIO(content), "a.csv", ReadOptions()))
    (part,) = (event for event in events if isinstance(event, ParsedGames))
    assert part.origins.spans["line"].tolist() == [1, 2, 4, 5, 7, 8, 9]
    assert part.sizes.tolist() == [3, 2, 1, 2, 1, 1, 2]
    assert [event.line for event in events if isinstance(event, Reject)] == [4, 6]


def test_a_double_forfeit_is_no_castling():
    moves = "1. e4 e5 2. Nf3 Nf6 3. Bc4 Bc5 0-0"
    read = Read(f'[Result "0-0"] {moves}\n[Result "0-0"] {moves} 0-0 0-0\n[Result "*"] {moves}\n')
    assert (read.sizes, read.rejects) == ([6, 8, 7], [])


def test_what_is_not_stated_is_not_known():
    tags = '[WhiteElo "0"][BlackElo "1500?"]'
    read = Read(
        f"{tags} 1. e4 {{[%eval 35,20]}} e5 {{+0.3/9 1s}} 2. d4 {{[%eval 1]}} * {tags} e4 *"
    )
    assert read["opponent_elo"] == [1500, None, 1500, 1500]
    assert read["eval"] == read["clock"] == read["outcome"] == [None] * 4


def test_mate_and_stalemate_decide_where_no_result_is_given():
    stalemate = '[FEN "7k/8/6K1/8/8/8/8/5Q2 w - - 0 1"] 1. Qf7'
    assert Read(f"1. f3 e5 2. g4 Qh4\n{stalemate}")["outcome"] == [-1, 1, -1, 1, 0]


@pytest.mark.parametrize(
    ("middle", "sizes", "line", "said"),
    [
        ("1. e4 e5\n2. Ke3 Nc6 1-0", [2], 3, "move Ke3 is not legal in that position"),
        ("1. Nf3 e5\n2. Sc3 Nc6 1-0", [2], 3, "Sc3 is not a move in SAN or UCI"),
        ("1. e4 ×e5 c5 *", [1], 2, "×e5 is not a move"),
        ("1. e4 × e5 c5 *", [1], 2, "× is not a move"),
        ("1. e4 e5 2. N f3 *", [2], 2, "N is not a move"),
        ("1. d4 d5 2. Nf3 Nf6 3. Nd2 *", [4], 2, "more than one piece"),
        ("1. f3 e5 2. g4 Qh4 3. a3 *", [4], 2, "after the end of the game"),
        ("1. e4 {a\n\ne5 2. Nf3 1-0", [1], 2, "the bracket { is never closed"),
        ("1. e4 (1. d4 (1. c4)\n e5 1-0", [1], 2, "the bracket ( is never closed"),
        ("1. e4 e5) 2. d4 1-0", [2], 2, ") is not a move"),
        ("1. e4 e5 00 *", [2], 2, "00 is not a move"),
        ("1. e4 e5 2. Nf3 Nf6 3. Bc4 Bc5 4. O-O-", [6], 2, "O-O- is not a move"),
        ("1. e5 *", [], 2, "move e5"),
        ('[FEN "8/8 w"]\n1. e4 *', [], 1, "the FEN does not have eight ranks"),
        pytest.param("Nf3 Nf6 Ng1 Ng8 " * 2501, [], 1, "limit of 10,000 moves", id="long"),
    ],
)
def test_a_bad_game_is_reported_and_loses_no_other(middle, sizes, line, said):
    read = Read(f'{CLEAN}[Event "?"]\n{middle}\n\n{CLEAN}')
    ((found_line, reason),) = read.rejects
    assert (read.sizes, found_line - CLEAN.count("\n")) == ([15, *sizes, 15], line)
    assert said in reason
    assert read.digests[0] == read.digests[-1]


@pytest.mark.parametrize(
    ("middle", "sizes", "note"),
    [
        *[(f"1. e4 e5 2. {null} d5 3. d4 1-0", [2], "null move: 1") for null in NULL_MOVES],
        ('[Variant "Atomic"]\n[White "A"]\n[White "A"]\n1. e4 1-0', [], "variants of chess"),
        ('[Variant "Atomic"]\n[Site "A\nB"]\n[White "A"]\n1. e4 1-0', [], "variants of chess"),
        ('[Variant "Atomic"]\n[White "A"]\n\n[Site "B"]\n[White "A"]\n1. e4 *', [1], "no moves"),
        (
            '[Variant "fromPosition"][FEN "7k/8/8/8/8/8/4P3/K7 w - -"]\n1. e4 *',
            [1],
            "no known result",
        ),
        ('[Variant "Atomic"]\n1. e4 e5 1-0', [], "variants of chess passed over: 1"),
        ('[FEN "rk5r/8/8/8/8/8/8/RK5R w HAha - 0 1"] 1. Ra2 *', [], "Chess960 and other"),
        ('[Event "A"]\n[FEN "k7/8/8/8/8/8/8/K7 w - - 0 1"]', [], "no moves passed over: 1"),
        ("1. e4 e5\n\n1. d4 d5 2. c4", [2, 3], "no known result: 2"),
        ("12. Qh4 Kg8\n13. a3", [], "lines passed over: 2"),
    ],
)
def test_what_is_passed_over_is_counted(middle, sizes, note):
    read = Read(f"{CLEAN}{middle}\n\n{CLEAN}")
    assert (read.sizes, read.rejects) == ([15, *sizes, 15], [])
    assert note in read.notes


def test_players_and_plies():
    fen = "k7/8/8/8/8/8/8/K7 b - - 0 31"
    (part,) = Read(f'[White "Jo "K" \\"Ré\\""][FEN "{fen}"] 31... Kb8 *').parts
    (span,) = part.origins.spans
    assert (part.origins.texts[span["white"]], span["ply"]) == ('Jo "K" "Ré"', 61)


def test_an_endless_game_is_refused(monkeypatch):
    monkeypatch.setattr(chess_pgn, "MAX_GAME_BYTES", 1000)
    monkeypatch.setattr(text, "PIECE", 700)
    for begun in ("1. e4 {", TAGS + "1. e4 {", "{"):
        for filler in ("words\n", "words "):
            with pytest.raises(loader.DataError, match=r"a.pgn, from line 83 on: a game or a line"):
                Read(f"{CLEAN * 10}A title\n\n{begun}{filler * 600}")


@pytest.mark.parametrize(
    ("content", "wanted", "game"),
    [
        ('[Event "a"]\n1. c4 c5 2. Nc3 *', {}, "chess"),
        ('[Event "a"]\n1. c4 c5 2. ♘f3 *', {}, "chess"),
        ('[Event "a"]\n1. c4 c5 2. d6 *', {}, "othello"),
        ('[Event "a"]\n1. c4 c5 2. d3 *', {}, "chess"),
        ('[Event "a"]\n1. c4 c5 *', {"game": "chess"}, "chess"),
        ('[ECO "A30"]\n1. c4 c5 *', {}, "chess"),
        ('[Event "a"]\n1. f5 {unlike 1. Nf3} d6 *', {}, "othello"),
        ('[Event "a"]\n1. a2-a3 a7-b6 *', {}, "breakthrough"),
        ('[Variant "Breakthrough"]\n1. a2-a3 a7-a6 *', {}, "breakthrough"),
        ('[Event "a"]\n1. a2-a3 a7-a6 *', {"read_as": "breakthrough"}, "breakthrough"),
        ('[Event "a"]\n1. a2-a3 a7-a6 *', {"game": "chess", "named": False}, "chess"),
        ('[Event "a"]\n1. a2-a3 a7-a5 *', {}, "chess"),
        ('[Event "a"]\n1. e2-e3 a7-a6 2. f1-e2 g8-f6 *', {}, "chess"),
        ('[Event "a"]\n1. a2-a3 a7-a6 2. Ng1-f3 *', {}, "chess"),
        ('[Event "a"]\ne2e4 e7e5 *', {}, "chess"),
    ],
)
def test_chess_is_told_from_other_games_in_pgn(content, wanted, game):
    read = Read(content, **wanted)
    assert (read.parts[0].game.name, read.rejects) == (game, [])


@pytest.mark.parametrize("named", [True, False])
def test_moves_that_fit_both_chess_and_breakthrough_are_refused(named):
    with pytest.raises(loader.DataError, match=r"a\.pgn .*--read-as chess"):
        Read('[Event "a"]\n1. a2-a3 b7-b6 2. a3-a4 b6-b5 3. a4xb5 *', named)


def test_chess_is_left_out_where_another_game_is_wanted():
    assert Read(CLEAN * 3, game="othello").notes.endswith("left out by --game or --size: 3")


def test_damaged_text_never_breaks_the_reader():
    rng, clean = random.Random(0), (CLEAN + str(annotated(1)) + "\n\n").encode()
    for _ in range(300):
        data = bytearray(clean)
        for _ in range(6):
            data[rng.randrange(len(data))] = rng.choice(b'{}()[]"%;\n\0\xe2.1e*\\PS`:')
        data = bytes(data[: rng.randrange(len(data))])
        assert Read(CLEAN.encode() + data, game="chess").sizes[0] == 15
