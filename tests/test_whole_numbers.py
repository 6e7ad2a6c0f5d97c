"""A whole number is never rounded in silence."""

import operator
import pickle
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import loader
from loader.cli import main
from loader.conversion.expressions import Expression, Scope
from loader.dataset.columns import Columns
from loader.readers.facts import Fact
from loader.writer import played
from tests.helpers import convert, records, whole
from tests.own_games import write
from tests.runs import die, in_forks

pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")

ODD = 2**24 + 1  # the first whole number that a float32 lacks
HUGE = 2**60 + 1  # A float64 lacks this one too.
SIGNS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}


def with_ids(path, *ids, **options):
    """A dataset of one-move games, with an extra `id` each."""
    games = [{"moves": [move], "extras": {"id": id}} for move, id in enumerate(ids)]
    return write(path, "go", games, size=5, **options)


def ids_in(path):
    return whole(path).extras["id"].tolist()


def test_comparisons_are_as_exact_as_pythons():
    ints = [-(2**63), -HUGE, 0, 1, ODD - 1, ODD, HUGE - 1, HUGE, 2**63 - 1]
    columns = {
        "ints": np.array(ints),
        "bytes": np.array(ints).astype(np.uint8),
        "flags": np.array(ints) > 0,
        "singles": np.array(ints, np.float32),
        "doubles": np.array(ints, np.float64),
    }
    numbers = [*ints, 2**63, 2**63 + 1, -(2**63) - 1, 10**30, 0.5, ODD - 0.5, float(ODD), 2.0**60]
    others = {str(number): [number] * len(ints) for number in numbers[:-1]}
    others |= {f"{HUGE}.0": [HUGE] * len(ints), f"{HUGE - 1}.0": [HUGE - 1] * len(ints)}
    others |= {name: columns[name].tolist() for name in columns if name in ("ints", "bytes")}

    scope = Scope(len(ints), lambda name: Fact(columns[name], np.ones(len(ints), bool)), bool)

    for name, column in columns.items():
        for text, other in others.items():
            for sign, compare in SIGNS.items():
                found = Expression.parse(f"{name} {sign} {text}", "--where").value(scope).is_true
                assert found.tolist() == list(map(compare, column.tolist(), other)), (name, text)
                found = Expression.parse(f"{text} {sign} {name}", "--where").value(scope).is_true
                assert found.tolist() == list(map(compare, other, column.tolist())), (name, text)
    with pytest.raises(loader.UsageError, match="more digits"):
        Expression.parse(f"ints < {HUGE}.5", "--where")


def test_where_tells_neighbours_apart(tmp_path):
    convert(with_ids(tmp_path / "a", HUGE - 1, HUGE, HUGE + 1), tmp_path / "b", where=f"id=={HUGE}")
    assert ids_in(tmp_path / "b") == [HUGE]


@pytest.mark.parametrize("ids", [(0.3, 0.5), (0.3, 7), (np.float64(0.3), 0.5)], ids=str)
def test_a_decimal_equals_itself_however_it_is_stored(tmp_path, ids):
    convert(with_ids(tmp_path / "a", *ids), tmp_path / "b", where="id == 0.3")
    assert ids_in(tmp_path / "b") == [np.float32(0.3)]


@pytest.mark.parametrize(
    "given",
    [
        {"extras": {"id": [0.5, ODD]}},
        {"extras": {"id": [0.5, HUGE]}},
        {"extras": {"id": [-1, 2**63 + 1]}},
        {"extras": {"id": [np.int64(-1), np.uint64(HUGE)]}},
        {"extras": {"id": [torch.tensor(0.5), torch.tensor(HUGE)]}},
        {"extras": {"id": float(ODD)}},
        {"extras": {"id": np.array([1, -ODD], np.float64)}},
        {"cell_extras": {"id": torch.full((2, 5, 5), ODD, dtype=torch.float64)}},
        {"extras": {"komi": ODD}},
        {"weight": [1, ODD]},
    ],
    ids=range(10),
)
def test_a_game_with_a_number_that_would_be_rounded_is_refused(tmp_path, given):
    with pytest.raises(loader.UsageError, match=r"\d,\d{3}, which .* float32"):
        write(tmp_path, "go", [{"moves": [0, 1], **given}], size=5)


def test_large_ints_come_out_exact_by_every_way(tmp_path, capsys):
    run = with_ids(tmp_path / "run", HUGE, 1)
    assert whole(run, backend="torch").extras["id"].tolist() == [HUGE, 1]
    assert main(["export", str(run), f"{tmp_path}/a.parquet", "--format=parquet"]) == 0
    assert pq.read_table(tmp_path / "a.parquet")["id"].to_pylist() == [HUGE, 1]
    assert main(["export", str(run), f"{tmp_path}/tars", "--format=webdataset"]) == 0
    assert loader.collate(records(tmp_path / "tars")).extras["id"].tolist() == [HUGE, 1]
    assert main(["show", str(run), "0"]) == 0
    assert f"id: {HUGE}" in capsys.readouterr().out


def test_what_loses_no_whole_number_is_taken(tmp_path):
    assert ids_in(with_ids(tmp_path / "a", 7, 6.5, 2**40, flush_positions=2)) == [7, 6.5, 2**40]
    assert ids_in(with_ids(tmp_path / "b", 1, np.uint64(HUGE), True)) == [1, HUGE, 1]
    floats = [-1e30, ODD + 0.5, np.float32(ODD)]
    assert ids_in(with_ids(tmp_path / "c", *floats)) == np.float32(floats).tolist()


@pytest.mark.parametrize("ids", [(ODD, 0.5), (0.5, HUGE), (np.int32(-ODD), 1.0)], ids=str)
def test_writers_keep_floats_and_large_numbers_apart(tmp_path, ids):
    with loader.Writer(tmp_path, "go", 5) as one, loader.Writer(tmp_path, "go", 5) as other:
        one.add_game([0], extras={"id": ids[0]})
        for writer in (one, other, pickle.loads(pickle.dumps(other))):
            with pytest.raises(loader.UsageError, match=r"'id'.*another name"):
                writer.add_game([1], extras={"id": ids[1]})
        one.add_game([2], extras={"id": 7})
    assert ids_in(tmp_path) == [ids[0], 7]


@pytest.mark.parametrize("ids", [(ODD, 0.5), (0.5, ODD)], ids=str)
def test_datasets_keep_floats_and_large_numbers_apart(tmp_path, ids):
    first, second = (
        write(tmp_path / str(id), "go", [{"moves": [move], "extras": {"id": id}}], size=5)
        for move, id in enumerate(ids)
    )
    convert(first, tmp_path / "converted")  # Only its shards say what its numbers are.
    for path in (first, second):
        assert main(["export", str(path), f"{path}-tars", "--format=webdataset"]) == 0
    exported = [records(tmp_path / f"{id}-tars")[0] for id in ids]
    for attempt in (
        lambda: convert([first, second], tmp_path / "merged"),
        lambda: list(loader.Feed([first, second], 2)),
        lambda: loader.collate(records(first) + records(second)),
        lambda: loader.collate(exported),
        lambda: convert(second, tmp_path / "converted", append=True),
        lambda: with_ids(tmp_path / "converted", ids[1]),
    ):
        with pytest.raises(loader.UsageError, match=r"'id'.*float32"):
            attempt()
    assert ids_in(tmp_path / "converted") == [ids[0]]


def test_a_merger_also_checks_the_games_in_a_dead_writers_journal(tmp_path):
    def play_and_die():
        loader.Writer(tmp_path / "large", "gomoku").add_game([0], extras={"id": ODD})
        die()

    assert in_forks(play_and_die) == [-9]
    with loader.Writer(tmp_path / "floats", "gomoku") as writer:
        writer.add_game([1], extras={"id": 0.5})
    with pytest.raises(loader.UsageError, match=f"has {ODD:,} in"):
        convert([tmp_path / "large", tmp_path / "floats"], tmp_path / "merged")


def test_small_whole_numbers_mix_with_floats_everywhere(tmp_path):
    seven, half = with_ids(tmp_path / "seven", 7), with_ids(tmp_path / "half", 6.5)
    convert([seven, half], tmp_path / "merged")
    (mixed,) = loader.Feed([seven, half], 2)
    convert(half, seven, append=True)
    for found in (ids_in(tmp_path / "merged"), mixed.extras["id"].tolist(), ids_in(seven)):
        assert sorted(found) == [6.5, 7]


@pytest.mark.parametrize(
    ("ids", "flush_positions"), [((ODD, 0.5), 1), ((HUGE, 0.5), 1), ((np.float64(ODD), 0.5), 2)]
)
def test_a_dataset_that_has_both_already_opens_whole_and_says_so(tmp_path, ids, flush_positions):
    def unchecked(game, count, given, taken):
        return {"id": np.full(count, next(iter(given.values()))["id"])}

    with mock.patch.object(Columns, "settle"), mock.patch.object(played, "given_extras", unchecked):
        run = with_ids(tmp_path / "run", *ids, flush_positions=flush_positions)
    for read in (lambda: whole(run), lambda: loader.Dataset(run)[:]):
        with pytest.warns(loader.LoaderWarning, match=r"'id'.*rounded"):
            assert read().extras["id"].tolist() == [np.float32(ids[0]), 0.5]
    with pytest.warns(loader.LoaderWarning, match=r"'id'.*rounded"):
        loader.convert(run, tmp_path / "copy", workers=0)
    assert len(loader.Dataset(tmp_path / "copy")) == 2


def test_live_games_refuse_what_a_writer_refuses():
    class Needy(loader.Encoding):
        def __init__(self, name):
            self.needs = (name,)

        def encode(self, planes, **needed):
            return needed[self.needs[0]][:, None]

    def encoded(game, name, values):
        return loader.encode_moves([[], []], game, encoding=Needy(name), extras={name: values})

    for game, name, values, said in (
        ("go", "id", [0.5, ODD], "float32"),
        ("go", "komi", ODD, "float32"),
        ("gomoku", "rule", 257, "must be one of"),
    ):
        with pytest.raises(loader.UsageError, match=said):
            encoded(game, name, values)
