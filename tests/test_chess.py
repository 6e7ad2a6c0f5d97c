"""Chess from PGN or a Writer to batches, against a plain reference and against Lc0's own sums."""

import csv
import json
import os
from types import SimpleNamespace

import chess
import chess.pgn
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import loader
from loader.cli import main
from loader.dataset.tracing import unpack_origins
from tests import chess_reference as plain
from tests.helpers import ROOT, TRITON, convert, files, fresh, records, slow, small_shards, whole
from tests.test_docs import follow

CASTLES = ["e4", "e5", "Nf3", "Nf6", "Bc4", "Bc5", "O-O", "O-O"]
PROMOTES = "7k/P7/8/8/8/8/1p6/7K w - - 300 200"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Random games as PGN, as a converted dataset, and as a Writer's, whose order is theirs."""
    folder = tmp_path_factory.mktemp("chess")
    fens = [chess.STARTING_FEN, *plain.CROWDED[:4], "4k3/8/8/8/8/8/8/R3K3 b Q - 250 1"]
    ends = [plain.random_game(fen, seed, 32) for seed, fen in enumerate(fens)]
    games = [chess.pgn.Game.from_board(end) for end in ends]
    for number, game in enumerate(games):
        game.headers.update(WhiteElo=str(1000 + 100 * number), TimeControl="60+1", Result="1-0")
        for turn, node in enumerate(game.mainline()):
            node.set_clock(60 - turn)
    (folder / "games.pgn").write_text("\n\n".join(map(str, games)))
    with small_shards():
        convert(folder / "games.pgn", folder / "converted", max_bad=0)
    lists = [[end.root().fen(), *map(str, end.move_stack)] for end in ends]
    for moves in lists:
        with loader.Writer(folder / "written", "chess") as writer:
            writer.add_game(moves, outcome=-1)

    each = [plain.boards_of(end)[:-1] for end in ends]
    boards = [board for game in each for board in game]
    moves = [move for end in ends for move in end.move_stack]
    inputs = torch.from_numpy(np.concatenate(list(map(plain.lc0_inputs, each))))
    assert inputs[:, 12::13].amax((0, 2, 3)).tolist() == [1] * 8  # Each age has a repetition.
    return SimpleNamespace(
        folder=folder,
        written=folder / "written",
        converted=folder / "converted",
        before=[game[:turn] for game in lists for turn in range(1, len(game))],
        boards=boards,
        uci=list(map(str, moves)),
        inputs=inputs,
        move=torch.tensor(list(map(plain.move_number, boards, moves))),
        legal=torch.from_numpy(plain.legal_masks(boards)),
    )


BACKENDS = {"numba": {"backend": "numba"}, "torch": {"backend": "torch"}, "triton": TRITON}


@pytest.mark.parametrize("backend", ["numba", "torch", *slow("triton")])
@pytest.mark.parametrize(
    "options",
    [
        {"legal": True},
        {"dtype": torch.bfloat16, "channels_last": True},
        {"dtype": torch.uint8, "history": 3},
    ],
    ids=["legal", "bfloat16", "history"],
)
@pytest.mark.filterwarnings("error::loader.LoaderWarning")  # such as of a fallback from Triton
def test_lc0_inputs_equal_the_reference(made, backend, options, large_tiles):
    feed = loader.Feed(
        made.written, 50, augment=True, encoding="lc0", **BACKENDS[backend], **options
    )
    wanted = made.inputs.clone()
    wanted[:, 13 * options.get("history", 8) : 104] = 0
    if options.get("dtype") == torch.uint8:
        wanted = wanted.clamp(max=255)
    assert feed.input_shape == (112, 8, 8)
    for batch in feed:
        batch = batch.to("cpu")
        assert torch.equal(batch.inputs, wanted[batch.index].to(batch.inputs.dtype))
        assert (batch.inputs.stride(1) == 1) == options.get("channels_last", False)
        assert torch.equal(batch.move, made.move[batch.index])
        assert torch.equal(batch.outcome, -batch.to_play.float())
        assert "legal" not in options or torch.equal(batch.legal, made.legal[batch.index])


def test_pgn_gives_what_a_writer_gives(made):
    def rows(path):
        batch = whole(path, encoding="lc0", legal=True)
        fields = (batch.inputs, batch.legal, batch.move, batch.outcome, batch.to_play)
        return sorted(
            map(bytes, torch.column_stack([f.flatten(1 % f.ndim) for f in fields]).numpy())
        )

    assert rows(made.converted) == rows(made.written)


def test_planes_show_the_board_by_file_and_rank(made):
    batch = whole(made.written)
    assert batch.inputs.shape[1:] == (97, 8, 8)
    for planes, board in zip(batch.inputs, made.boards, strict=True):
        own = plain.board_array(board).reshape(8, 8) * (-1 if board.turn == chess.WHITE else 1)
        kinds = np.array([1, 2, 3, 4, 5, 6, -1, -2, -3, -4, -5, -6])
        assert np.array_equal(planes[:12], own == kinds[:, None, None])
        assert planes[96].unique().tolist() == [board.turn == chess.BLACK]


def test_live_games_equal_the_feed(made):
    assert torch.equal(loader.encode_moves(made.before, "chess", encoding="lc0"), made.inputs)
    assert torch.equal(loader.encode_moves(made.before, "chess"), whole(made.written).inputs)
    assert torch.equal(loader.legal_moves(made.before, "chess", encoding="lc0"), made.legal)
    assert torch.equal(loader.encode_moves([[]], "chess", encoding="lc0"), made.inputs[:1])
    assert loader.encode_moves([], "chess", encoding="lc0").shape == (0, 112, 8, 8)
    assert list(map(loader.uci_move, made.move, made.before)) == made.uci


def test_one_number_has_several_names():
    assert [loader.uci_move(103, CASTLES[:turn]) for turn in (6, 7)] == ["e1g1", "e8g8"]
    assert loader.uci_move(103, ["k7/8/8/8/8/8/K7/4R3 w - -"]) == "e1h1"
    numbers = [plain.NAMES.index(name) for name in ("a7a8", "a7a8q")]
    assert [loader.uci_move(number, [PROMOTES]) for number in numbers] == ["a7a8n", "a7a8q"]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: loader.uci_move(103, ["e4"]), r"\[1\] = 103 is not legal in that position"),
        (lambda: loader.uci_move(207, PROMOTES), "as the first item of a list"),
        (lambda: loader.uci_move(1858, []), "1858 is not a move"),
        (lambda: loader.legal_moves([[PROMOTES, "a8"]], "chess"), r"games\[0\]\[1\] = 'a8' is not"),
        (lambda: loader.legal_moves([["8/8/8 w"]], "chess"), r"\[0\] = '8/8/8 w' does not have"),
        (lambda: loader.encode_moves([[]], "chess", encoding="lc0", dtype=torch.bool), "109"),
        (lambda: loader.encode_moves([[]], "othello", encoding="lc0"), "is for chess"),
    ],
)
def test_mistakes_are_named(call, said):
    with pytest.raises(loader.UsageError, match=said):
        call()


def test_an_outcome_that_the_last_board_contradicts_is_refused(tmp_path):
    mate = ["7k/8/6K1/8/8/8/8/R7 w - - 0 1", "Ra8#"]
    stalemate = ["7k/8/6K1/8/8/8/8/5Q2 w - - 0 1", "Qf7"]
    with loader.Writer(tmp_path, "chess") as writer:
        for moves, outcome in ((mate, 1), (mate, 0), (stalemate, -1)):
            with pytest.raises(loader.UsageError, match=r"last board.*for Black"):
                writer.add_game(moves, outcome)
        for moves, outcome in ((mate, -1), (mate, -0.5), (stalemate, 0), (stalemate, -0.25)):
            writer.add_game(moves, outcome)
    assert whole(tmp_path).outcome.tolist() == [1, 0.5, 0, 0.25]


@pytest.mark.parametrize("moves", [[PROMOTES], [], ""])
def test_a_game_with_no_move_is_refused(tmp_path, moves):
    with pytest.raises(loader.UsageError, match="has no move"):
        loader.Writer(tmp_path, "chess").add_game(moves, outcome=1)


def test_ply_counts_on_from_a_fen_as_in_pgn(tmp_path):
    fen, moves = "7k/8/8/6K1/8/8/8/R7 b - - 3 40", ["Kg8", "Kg6", "Kh8"]
    (tmp_path / "a.pgn").write_text(f'[FEN "{fen}"]\n\n40... Kg8 41. Kg6 Kh8 *\n')
    convert(tmp_path / "a.pgn", tmp_path / "read")
    with loader.Writer(tmp_path / "written", "chess") as writer:
        writer.add_game([fen, *moves])
        writer.add_game([fen, *moves], weight=[0, 0, 1])
    for name, plies in (("read", [79, 80, 81]), ("written", [79, 80, 81, 81])):
        data = loader.Dataset(tmp_path / name)
        assert sorted(data.source(index).ply for index in data.indices) == plies


def test_a_writer_takes_a_policy_by_name(tmp_path):
    policy = [{"a8=N": 1, "a7a8q": 3}, {"Kh7": 1, plain.NAMES.index("h1g2"): 1}]
    with loader.Writer(tmp_path, "chess") as writer:
        for wrong, said in (
            ({"policy": [{"Kh8": 1}, None]}, r"policy\[0\] has 'Kh8', which is no move"),
            ({"policy": [None, {207: 1}]}, r"for the move h8h7, has weight on a7a5"),
            ({"extras": {"castling": 1}}, "taken"),
        ):
            with pytest.raises(loader.UsageError, match=said):
                writer.add_game([PROMOTES, "a8=Q+", "Kh7"], **wrong)
        with pytest.raises(loader.UsageError, match="as the first item of a list"):
            writer.add_game(PROMOTES)
        writer.add_game([PROMOTES, "a8=Q+", "Kh7"], policy=policy)
    found = [
        {plain.NAMES[move]: row[move].item() for move in row.nonzero().flatten()}
        for row in whole(tmp_path).policy
    ]
    assert found == [{"a7a8": 0.25, "a7a8q": 0.75}, {"h1h2": 0.5, "h1g2": 0.5}]


def test_choosing_by_rating_and_clock(made, tmp_path):
    where = "1100 <= elo < 1300 and not has_opponent_elo and base_time == 60 and clock > 50"
    for number, source in enumerate((made.folder / "games.pgn", made.converted)):
        convert(source, tmp_path / str(number), where=where)
        extras = whole(tmp_path / str(number)).extras
        found = sorted(zip(extras["elo"].tolist(), extras["clock"].tolist(), strict=True))
        assert found == [(elo, clock) for elo in (1100, 1200) for clock in (52, 54, 56, 58, 60, 60)]


def test_games_that_are_left_out_whole_are_forgotten(tmp_path):
    def game(number):
        tags = f'[White "w{number}"]\n[WhiteElo "{1000 + number % 3}"]\n[BlackElo "900"]\n'
        return f'[Event "?"]\n{tags}\n1. {"abcdefgh"[number]}4 e6 2. Nf3 Ke7 *\n\n'

    for name, numbers in (("all", range(8)), ("some", (1, 4, 7))):
        (tmp_path / f"{name}.pgn").write_text("".join(map(game, numbers)))
    with small_shards():
        summary = convert(tmp_path / "all.pgn", tmp_path / "a", where="elo == 1001")
    assert (summary.rows_read, summary.left_out, summary.positions) == (32, 26, {"train": 6})
    assert not any("copies" in note for note in summary.notes)
    convert(tmp_path / "some.pgn", tmp_path / "b", where="elo == 1001")
    data = loader.Dataset(tmp_path / "a")
    assert torch.equal(data[:].inputs, whole(tmp_path / "b").inputs)  # The others shape no order.
    found = {(s.white, s.ply, (s.line - 1) // 7) for s in map(data.source, data.indices)}
    assert found == {(f"w{number}", ply, number) for number in (1, 4, 7) for ply in (0, 2)}
    with pytest.raises(loader.UsageError, match="keeps none of the 32 positions"):
        convert(tmp_path / "all.pgn", tmp_path / "c", where="elo > 3000")


def test_equal_boards_with_other_rights_are_no_duplicates(tmp_path):
    fens = [f"r3k3/8/8/8/8/8/8/4K3 w {rights} - 0 1" for rights in ("q", "-", "q")]
    games = (f'[WhiteElo "{1000 + n}"][FEN "{fen}"] 1. Ke2 *' for n, fen in enumerate(fens))
    (tmp_path / "a.pgn").write_text("\n".join(games))
    convert(tmp_path / "a.pgn", tmp_path / "shards", dedup="exact")
    assert sorted(whole(tmp_path / "shards").extras["castling"].tolist()) == [0, 4]


@pytest.mark.slow
def test_show_info_and_export(made, tmp_path, capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    with loader.Writer(tmp_path / "game", "chess") as writer:
        writer.add_game(CASTLES)
    shown = run("show", tmp_path / "game", 7, "--png", tmp_path / "board.png")
    assert "Black to play, label e8g8" in shown
    assert " 8  r  n  b  q  k* .  .  r* 8" in shown
    assert json.loads(run("info", made.converted, "--json"))["stones"]["max"] == 32

    run("export", made.written, tmp_path / "all.parquet", "--format=parquet")
    assert pq.read_table(tmp_path / "all.parquet")["move_name"].to_pylist() == made.uci
    run("export", made.written, tmp_path / "tars", "--format=webdataset")
    exported, fed = loader.collate(records(tmp_path / "tars")), whole(made.written)
    assert torch.equal(exported.inputs, fed.inputs)
    torch.testing.assert_close(exported.extras, fed.extras)


@pytest.mark.slow
def test_the_triton_kernels_compile_for_a_real_card(made, tmp_path):
    options = [{"legal": True}, {"dtype": "bfloat16", "channels_last": True}]
    wanted = [(90, str(made.converted), {"encoding": "lc0"} | each) for each in options]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = fresh("-m", "tests.triton_compile", json.dumps(wanted), cwd=ROOT, env=environment)
    kernels = list(map(json.loads, done.stdout.splitlines()))
    assert len(kernels) == 2 * len(wanted), done.stderr  # for each batch
    assert all(0 < each["registers"] <= 128 and not each["spills"] for each in kernels), kernels
    assert [each["stores"] for each in kernels[1::2]] == [["v4.b32"]] * 2  # of 16 bytes each


@pytest.mark.filterwarnings("error::loader.LoaderWarning")
def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    games = [plain.random_game(chess.STARTING_FEN, seed, 6) for seed in range(30)]
    tags = '[WhiteElo "1500"][BlackElo "1500"][TimeControl "60+0"]'
    timed = [" ".join(f"{move} {{[%clk 0:00:50]}}" for move in end.move_stack) for end in games]
    text = "".join(f"{tags} {moves} 1-0\n" for moves in timed).encode()
    (tmp_path / "lichess.pgn.zst").write_bytes(pa.compress(text, "zstd", asbytes=True))
    scope = follow("docs/games.md", "Chess")
    assert len(loader.Dataset("games", "val")) > 0
    board = chess.Board()
    for move in scope["game"]:
        board.push_san(move)  # It raises if the network's move is illegal.
    assert len(board.move_stack) == 4
    assert whole("run").outcome.tolist() == [1]


def test_real_files_give_lc0s_sums(real_data, tmp_path):
    folder = real_data / "records" / "chess"
    with open(folder / "expected.tsv") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if int(row["positions"])]
    assert len(rows) > 10
    for number, row in enumerate(rows):
        convert(folder / row["file"], tmp_path / str(number), max_bad=0)
        sums = torch.zeros(4, dtype=torch.float64)
        for batch in loader.Feed(tmp_path / str(number), 512, encoding="lc0", legal=True):
            batch = batch[batch.mask]
            fields = batch.mask, batch.move, batch.legal, batch.inputs.sum((1, 2, 3)).long()
            sums += torch.stack([field.sum() for field in fields])
        (spans,) = (tmp_path / str(number)).glob("*/sources.bin")
        games = unpack_origins(spans.read_bytes(), spans).games()
        names = "games", "positions", "label_sum", "legal_moves", "input_sum"
        assert [len(games), *sums.tolist()] == [int(row[name]) for name in names], row["file"]


def test_a_lichess_file_is_stored_compactly_however_it_comes(real_data, tmp_path):
    source = real_data / "records" / "chess" / "lichess_2025-05.pgn"
    with pa.CompressedOutputStream(str(tmp_path / "month.pgn.zst"), "zstd") as packed:
        packed.write(source.read_bytes())
    summary = convert(source, tmp_path / "plain")
    assert summary.bytes / summary.positions["train"] <= 200
    convert(tmp_path / "month.pgn.zst", tmp_path / "packed")
    assert files(tmp_path / "packed") == files(tmp_path / "plain")
