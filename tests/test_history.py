"""The order of play: recovered where it can be, and never invented."""

import csv
import io
import os
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loader
from loader import readers
from loader.readers import File, text
from loader.readers.events import Diagnostic, ParsedGames, Reject
from loader.readers.records import ReadOptions
from tests import reference
from tests.helpers import cli, convert, expected_samples, python, samples, whole
from tests.own_games import BACKENDS


def read(lines, name):
    """(stones, depth, label) for each position, and the other events."""
    data = lines if isinstance(lines, bytes) else "".join(f"{line}\n" for line in lines).encode()
    events, positions = list(readers.read([File(data, name, True)], ReadOptions())), []
    for table in (event.positions for event in events if isinstance(event, ParsedGames)):
        stones = np.split(table["cells"], table.offsets()[1:-1])
        columns = zip(stones, table["depth"].tolist(), table["move"].tolist(), strict=True)
        positions += [(tuple(s.tolist()), depth, move) for s, depth, move in columns]
    return positions, [event for event in events if not isinstance(event, ParsedGames)]


def assert_never_differs(positions, truth):
    assert len(positions) == len(truth)
    for (stones, depth, label), (moves, true_label) in zip(positions, truth, strict=True):
        assert label == true_label
        assert (set(stones[::2]), set(stones[1::2])) == (set(moves[::2]), set(moves[1::2]))
        assert stones[len(stones) - depth :] == moves[len(moves) - depth :]


def lose_each_row_in_turn(file):
    lines, truth = file.read_text().splitlines(), reference.tree(file)
    for lost in range(len(lines)):
        for remains in ([], [lines[lost][:60]], ["garbage"]):
            positions, _ = read([*lines[:lost], *remains, *lines[lost + 1 :]], file.name)
            assert_never_differs(positions, truth[:lost] + truth[lost + 1 :])


def test_the_synthetic_corpus_equals_the_reference(dataset, games):
    assert samples(dataset) == expected_samples(games)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::loader.LoaderWarning")  # So no backend falls back.
def test_the_real_rows_equal_their_known_order(real_data, tmp_path, large_tiles):
    sample = real_data / "divided-sample"
    with open(sample / "expected.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    expected = []
    for row in rows:
        history = reference.history([reference.cell(move) for move in row["moves"].split("_")])
        expected.append((reference.planes(history, 1).tobytes(), reference.cell(row["label"])))
    done = cli("convert", sample / "divided", tmp_path)
    assert re.search(r"files +25\n.*history +100.0%", done.stdout, re.DOTALL)
    assert "warning" not in done.stderr
    for way in BACKENDS:
        fed = [
            (planes.tobytes(), move)
            for b in loader.Feed(tmp_path, 256, **way)
            for planes, move in zip(b.inputs.cpu().numpy(), b.move.tolist(), strict=True)
        ]
        assert sorted(fed) == sorted(expected)


def test_losing_any_synthetic_row(tree_file):
    lose_each_row_in_turn(tree_file)


def test_losing_any_real_row(real_data):
    found = list((real_data / "divided-sample").rglob("*.board2action.txt"))
    assert len(found) == 25
    for file in found:
        lose_each_row_in_turn(file)


def test_a_lost_row_whose_only_child_fits_under_its_sibling():
    games = [(0, 1), (0, 1, 2, 3), (0, 1, 2, 4), (0, 1, 2, 4, 5, 3)]
    lines = [reference.row(moves, 100) for moves in games]
    lines[2] = lines[2][:50]
    positions, _ = read(lines, "a1_a2.txt.board2action.txt")
    assert [depth for _, depth, _ in positions] == [2, 4, 0]


def test_a_lost_inner_row_costs_only_its_branch():
    root = (0, 1)
    branches = [[(2, w), (2, w, 9, 10), (2, w, 9, 11)] for w in (3, 4, 5, 6)]
    del branches[2][0]
    games = [root] + [root + moves for branch in branches for moves in branch]
    positions, (notice,) = read(
        [reference.row(m, 100) for m in games], "a1_a2.txt.board2action.txt"
    )
    assert [depth for _, depth, _ in positions] == [2, 4, 6, 6, 4, 0, 0, 0, 0, 4, 6, 6]
    assert isinstance(notice, Diagnostic)
    assert notice.line == 8


def test_a_row_with_a_bad_label_is_still_a_parent(tree_file):
    lines, truth = tree_file.read_text().splitlines(), reference.tree(tree_file)
    inner = [i for i in range(len(lines) - 1) if len(truth[i + 1][0]) > len(truth[i][0])]
    for i in inner:
        lines[i] = lines[i].split(":")[0] + ":`0"
    positions, rejects = read(lines, tree_file.name)
    assert [reject.line - 1 for reject in rejects] == inner
    assert positions == [(m, len(m), label) for i, (m, label) in enumerate(truth) if i not in inner]


@pytest.mark.parametrize("seed", range(20))
def test_a_file_shuffled_under_its_own_name(tree_file, seed):
    first, *rest = zip(tree_file.read_text().splitlines(), reference.tree(tree_file), strict=True)
    random.Random(seed).shuffle(rest)
    lines, truth = zip(first, *rest, strict=True)
    assert_never_differs(read(lines, tree_file.name)[0], truth)


def test_a_flattened_file_has_the_current_board_only(games, tmp_path):
    rows = random.Random(0).sample(games, 500)
    (tmp_path / "all.txt").write_text("".join(reference.row(*row) + "\n" for row in rows))
    summary = convert(tmp_path / "all.txt", tmp_path / "out")
    assert "history is unknown" in str(summary)
    assert samples(tmp_path / "out") == expected_samples(rows, known=1)
    assert whole(tmp_path / "out").inputs[:, 2:16].sum() == 0


def test_rows_of_moves_keep_their_order(tmp_path):
    (tmp_path / "moves.txt").write_text("h8_i9_i7_g9:j7\n:h8\nH8_H7 : I7\n")
    assert convert(tmp_path / "moves.txt", tmp_path / "out").full_history == 3
    rows = [((112, 128, 126, 98), 141), ((), 112), ((112, 111), 126)]
    assert samples(tmp_path / "out") == expected_samples(rows)


@pytest.mark.parametrize("damage", ["none", "lost row", "CRLF"])
def test_where_a_file_is_cut_into_pieces_changes_nothing(tree_file, monkeypatch, damage):
    lines, truth = tree_file.read_text().splitlines(), reference.tree(tree_file)
    if damage == "lost row":
        del lines[max(i for i in range(len(lines) - 1) if len(truth[i + 1][0]) > len(truth[i][0]))]
    data = ("\r\n" if damage == "CRLF" else "\n").join([*lines, ""]).encode()

    def outcome():
        played = [
            e
            for e in readers.read([File(io.BytesIO(data), tree_file.name, True)], ReadOptions())
            if isinstance(e, ParsedGames)
        ]
        depths = np.concatenate([part.positions["depth"] for part in played])
        return depths.tolist(), {part.digests.tobytes() for part in played}

    at_once = outcome()
    monkeypatch.setattr(text, "PIECE", 97)
    assert outcome() == at_once


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 400)))
@given(st.data())
def test_mutated_bytes_give_a_right_answer_or_a_clear_error(data):
    games = [(112, 111), (112, 111, 126, 98), (112, 111, 126, 98, 0, 224), (112, 111, 126, 97)]
    content = bytearray(
        "".join(reference.row(m, 50) + "\n" for m in games).encode() + b"a1_o15:b2\n"
    )
    junk = st.binary(max_size=4) | st.text("0123456789,:_\nao", max_size=4).map(str.encode)
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(content)))
        content[at : at + data.draw(st.sampled_from([0, 1, 1, 2, 9, 170, 999]))] = data.draw(junk)
    try:
        positions, events = read(bytes(content), "h8_h7.txt.board2action.txt")
    except loader.DataError:
        return
    rejected = {event.line for event in events if isinstance(event, Reject)}
    kept = {(frozenset(s[::2]), frozenset(s[1::2]), label) for s, _, label in positions}
    for stones, depth, label in positions:
        assert len({*stones, label}) == len(stones) + 1
        assert depth <= len(stones)
        assert max((*stones, label)) < 225
    for number, line in enumerate(bytes(content).splitlines(), 1):
        if line.decode(errors="replace") in [reference.row(moves, 50) for moves in games]:
            black, white, label = reference.decode(line.decode())
            assert number not in rejected
            assert (black, white, label) in [tuple(map(set, k[:2])) + k[2:] for k in kept]


@pytest.mark.slow
def test_mutated_bytes_never_read_out_of_bounds():
    """More of the same fuzzing, with kernels that are compiled to check every index."""
    checked = {"NUMBA_BOUNDSCHECK": "1", "FUZZ_EXAMPLES": "1500"}
    arguments = ["tests/test_history.py", "tests/test_records.py", "-k", "mutated and not bounds"]
    output = python(f"import pytest; exit(pytest.main({arguments!r}))", env=os.environ | checked)
    assert "2 passed" in output
