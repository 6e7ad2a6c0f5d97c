"""KataGo's and Leela Zero's files: real ones against plain decoders, and synthetic faults."""

import gzip
import io
import re
import zipfile
from collections import Counter

import numpy as np
import pytest

import loader
from tests.helpers import convert, files, whole


def rows(**changes):
    """Two synthetic rows of 5×5 in a frame of 6: Black on b1, and then White on a3."""
    planes = np.zeros((2, 22, 6, 6), np.uint8)  # by number, then letter
    planes[:, 0, :5, :5] = planes[0, 2, 0, 1] = planes[1, 1, 0, 1] = planes[1, 2, 2, 0] = 1
    visits, facts = np.zeros((2, 2, 37), np.int16), np.zeros((2, 64), np.float32)
    visits[:, 0, [3, 6]] = 1, 3
    facts[:, [0, 16, 17, 25]], facts[0, 27] = (1, 0.75, 0.25, 1), 1
    for name, (index, value) in changes.items():
        {"planes": planes, "visits": visits, "facts": facts}[name][index] = value
    packed = np.packbits(planes.reshape(2, 22, -1), axis=2)
    return {
        "binaryInputNCHWPacked": packed,
        "policyTargetsNCMove": visits,
        "globalTargetsNC": facts,
    }


def test_synthetic_rows(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **rows())
    convert(tmp_path, tmp_path / "out", read_as="gomoku")
    batch = whole(tmp_path / "out")
    batch = batch[batch.to_play.argsort()]
    expected = loader.encode_moves([["b1"], ["b1", "a3"]], size=5, history=1)
    assert (batch.inputs == expected).all()
    assert [loader.cell_name(move, 5) for move in batch.move] == ["a2", "a2"]
    assert batch.policy[:, [1, 15]].tolist() == [[0.75, 0.25]] * 2
    assert (batch.value.tolist(), batch.has_outcome.tolist()) == ([0.5, 0.5], [True, False])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (rows(planes=((0, 1, 0, 1), 1)), "both colours"),
        (rows(planes=((0, 1, slice(3, 5), 3), 1)), "not Gomoku.*which colour"),
        (rows(visits=((0, 0, 1), 1)), "line 1: .*no empty cell"),
        (rows(visits=((1, 0, 5), 1)), "line 2: .*no empty cell"),
        (rows(visits=(1, 0)), "line 2: .*no visits"),
        (rows(facts=((0, 16), np.nan)), "NaN"),
        (rows(planes=((0, 0, 5, 0), 1)), "not square"),
        (rows() | {"globalTargetsNC": np.array([None, None])}, "damaged.*[Pp]ickle"),
        (rows() | {"globalTargetsNC": np.zeros((3, 64))}, "shapes"),
        (rows(), "500 times"),
        ({"x": np.zeros(1)}, "does not hold KataGo's rows"),
    ],
    ids=range(11),
)
def test_rows_that_are_refused(tmp_path, arrays, message):
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)
    data = stream.getvalue()
    if message == "500 times":  # Zeros shrink 1,000 times, so this declares more than it may.
        with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name in arrays:
                archive.writestr(name, bytes(20 << 20))
        data = stream.getvalue()
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(loader.DataError, match=message):
        convert(tmp_path / "a.npz", tmp_path / "out", read_as="gomoku")


def test_rows_name_no_game(tmp_path):
    np.savez(tmp_path / "a.npz", **rows())
    for source, options in ((tmp_path / "a.npz", {"read_as": "go"}), (tmp_path, {})):
        with pytest.raises(loader.LoaderError, match=r"--read-as gomoku.*which colour is to move"):
            convert(source, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("25EE", (2242, 1138, 38_048, 39_152, 33_185, 1133, 926, 183)),
        ("9EC1", (9114, 4457, 141_643, 146_300, 123_748, 4556, 3832, 726)),
    ],
)
def test_real_gomoku_rows(real_data, tmp_path, name, counts):
    (file,) = (real_data / "selfplay/katago-npz-gomoku").glob(f"{name}*")
    convert(file, tmp_path, read_as="gomoku", max_bad=0)
    data = loader.Dataset(tmp_path)
    batch = data[:]
    masks = (
        batch.mask,
        batch.to_play == 1,
        batch.inputs[:, 0],
        batch.inputs[:, 1],
        batch.policy > 0,
    )
    masks += (batch.outcome > 0, batch.outcome < 0, ~batch.has_outcome)
    assert tuple(int(mask.sum()) for mask in masks) == counts
    assert batch.has_value.all()
    assert not batch.inputs[:, 2:16].any()
    assert sum(map(len, files(tmp_path, sources=True).values())) <= 150 * len(data)

    with np.load(file) as stored:
        packed, visits = stored["binaryInputNCHWPacked"], stored["policyTargetsNCMove"][:, 0]
        facts = stored["globalTargetsNC"]
    for index in range(0, len(data), 97):
        row = data.source(index).line - 1
        planes = np.unpackbits(packed[row], axis=1)[1:3, :400].reshape(2, 20, 20)
        policy = (visits[row, :400] / visits[row].sum()).reshape(20, 20).T.ravel()
        assert np.array_equal(batch.inputs[index, :2], planes.swapaxes(1, 2))
        assert np.abs(batch.policy[index].numpy() - policy).max() < 0.0001
        assert policy[batch.move[index]] == policy.max()
        assert batch.value[index] == facts[row, 16] - facts[row, 17]


def test_real_go_rows_are_refused(real_data, tmp_path):
    folder = real_data / "selfplay/katago-npz-go"
    for name, reason in (
        ("1F79", "197 of its 288 rows have stones of both"),
        ("8943", "not Gomoku"),
    ):
        with pytest.raises(loader.DataError, match=reason):
            convert(next(folder.glob(f"{name}*")), tmp_path, read_as="gomoku")


def test_values_in_comments(tmp_path):
    (tmp_path / "a.sgfs").write_text(
        "(;SZ[9]C[startTurnIdx=1];B[aa];W[bb]C[0.75 0.25 0.00 1.5 v=9]"
        ";B[cc]C[0.25 0.50 0.25 -2.0 v=9 weight=0.00];C[0.00 1.00 0.00 0.0 v=9])\n(;SZ[9];B[dd])\n"
    )
    convert(tmp_path, tmp_path / "out")
    batch = whole(tmp_path / "out")
    batch = batch[batch.move.argsort()]
    assert batch.value.tolist() == [0, 0.5, 0.25, 0]
    assert batch.has_value.tolist() == [False, True, True, False]


def test_real_games_with_values(real_data, tmp_path):
    (file,) = (real_data / "selfplay/katago-sgfs").glob("C78A*")
    games, by_size = file.read_text().splitlines(), {}
    for game in games:
        by_size.setdefault(re.search(r"SZ\[([\d:]+)\]", game)[1], []).append(game)
    plain = {
        size: np.array(
            [
                len(re.findall(form, " ".join(of_size)))
                for form in (r";[BW]\[", r";[BW]\[\w*\]C\[\d")
            ]
        )
        for size, of_size in by_size.items()
    }
    assert (len(games), len(by_size["9"]), sum(plain.values()).tolist()) == (
        200,
        141,
        [13_156, 12_287],
    )
    for size in filter(str.isdecimal, by_size):
        summary = convert(file, tmp_path / size, size=int(size), max_bad=0)
        batch = whole(tmp_path / size)
        assert [summary.rows_read, batch.has_value.sum()] == plain[size].tolist()
    sure = whole(tmp_path / "9")
    sure = sure[(sure.value.abs() > 0.98) & (sure.outcome != 0)]
    assert (sure.value.sign() == sure.outcome).float().mean() > 0.95


def chunk(probabilities="0 " * 360 + "0.25 0.75"):
    """White to move, with a black stone on their index 0 that was played last."""
    empty = "0" * 91
    return "\n".join([*[empty] * 8, "8" + empty[1:], *[empty] * 7, "1", probabilities, "-1", ""])


def test_synthetic_chunks(tmp_path):
    (tmp_path / "train.0.gz").write_bytes(gzip.compress((chunk() + chunk("nan " * 362)).encode()))
    summary = convert(tmp_path, tmp_path / "out", max_bad=0.5)
    batch = whole(tmp_path / "out")
    assert "line 37" in summary.warnings[0]
    assert (batch.inputs == loader.encode_moves([["a19"]], "go")).all()
    assert (batch.move.item(), batch.outcome.item()) == (361, -1)
    assert batch.policy[0, loader.cell_number("s1", 19)] == 0.25
    (tmp_path / "cut").write_text((chunk() * 2)[:-900])
    with pytest.raises(loader.DataError, match=r"line 20.*cut short"):
        convert(tmp_path / "cut", tmp_path / "no")


def test_a_real_chunk(real_data, tmp_path):
    summary = convert(real_data / "selfplay/leela-zero", tmp_path, max_bad=0)
    totals = Counter()
    for batch in loader.Feed(tmp_path, 1024, legal=True):
        batch = batch[batch.mask]
        masks = {
            "black": batch.to_play == 1,
            "wins": batch.outcome > 0,
            "passes": batch.move == 361,
        }
        masks |= {"bits": batch.inputs[:, :16] > 0, "legal": batch.legal[batch.policy == 1]}
        totals.update({name: int(mask.sum()) for name, mask in masks.items()})
    assert (summary.rows_read, summary.counts["games"]) == (6366, 32)
    assert totals == {"black": 3183, "wins": 3191, "passes": 41, "bits": 5_296_827, "legal": 6366}
