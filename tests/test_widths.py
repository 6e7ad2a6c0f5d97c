"""Wide positions: blocks, tasks, exports, flushes and a feed's queues are bounded in bytes."""

import gc
import weakref

import numpy as np
import pyarrow.parquet as pq
import pytest

import loader
from loader.batching.backends.numba_backend import NumbaBackend
from loader.cli import main
from loader.conversion import exchange, numbering, parcels, read_task
from loader.dataset import export
from loader.dataset.snapshot import Snapshot
from loader.dataset.widths import bytes_of, list_entries
from loader.feed import pipeline, supply
from loader.storage import locate
from loader.table.positions import Positions
from loader.table.schema import relative_width
from loader.writer import flushing
from tests.helpers import assert_same, convert, files, records, small_shards

APART = [cell for cell in range(225) if cell // 15 % 5 and cell % 15 % 5]  # never five in a row


def write_run(folder, searched):
    """600 positions in 30 commits, whose policies have 3 bytes for each of `searched` moves."""
    chance = np.random.default_rng(0)
    with loader.Writer(folder, "gomoku", flush_positions=1) as writer:
        for _ in range(30):
            moves = chance.permutation(APART)[:20].tolist()
            others = [cell for cell in range(225) if cell not in moves][:searched]
            policy = np.zeros((20, 225))
            policy[:, others] = chance.integers(1, 9, (20, searched))
            writer.add_game(moves, policy=policy)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("run"), searched=200)


@pytest.fixture(scope="module")
def wide(run, tmp_path_factory):
    with small_shards(block=40):
        convert(run, folder := tmp_path_factory.mktemp("wide"))
    return folder


def spy(monkeypatch, owner, name, note):
    """A list that gets what `note` makes of the arguments of each call."""
    real, seen = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *given: seen.append(note(*given)) or real(*given))
    return seen


def test_only_long_lists_narrow_blocks_and_shards(wide, tmp_path):
    split = Snapshot.open(locate(wide)).split("train")
    assert max(bytes_of(block) for _, block in split.blocks()) < 40 * 256
    assert max(shard.unpacked_bytes for _, shard in split.shards) < 1000 * 256
    with small_shards(block=40):
        convert(write_run(tmp_path / "run", searched=70), tmp_path / "out")
    assert len(records(tmp_path / "out")) == 600 / 40


def test_the_width_is_the_same_however_tables_were_joined(wide, dataset):
    tables = [Snapshot.open(locate(path)).split("train").read_block(0) for path in (wide, dataset)]
    assert list_entries(Positions.concat(tables)) == list_entries(tables[0])


def test_a_conversion_from_before_lists_were_counted_can_be_repeated(run, tmp_path, monkeypatch):
    with small_shards(block=40), monkeypatch.context() as earlier:
        earlier.setattr(numbering, "width_with_lists", lambda types, *_: relative_width(types))
        convert(run, tmp_path)
    before = files(tmp_path)
    with small_shards(block=40):
        assert not convert(run, tmp_path).changed
    assert files(tmp_path) == before


def test_tasks_hold_few_bytes_and_make_the_same_shards(run, tmp_path, monkeypatch):
    convert(run, tmp_path / "at once", holdout=0.5)  # A single shard would need no exchange.
    monkeypatch.setattr(exchange, "TASK_BYTES", 60_000)
    held = spy(monkeypatch, exchange, "_partition", lambda *given: sum(map(bytes_of, given[3:])))
    convert(run, tmp_path / "in pieces", holdout=0.5)
    assert max(held) <= 60_000
    assert files(tmp_path / "in pieces") == files(tmp_path / "at once")


def test_no_table_waits_for_the_garbage_collector(run, tmp_path, monkeypatch):
    read = spy(monkeypatch, read_task, "chunk_of", lambda parsed, *_: weakref.ref(parsed.positions))
    gc.disable()
    try:
        convert(run, tmp_path)
        assert [table() for table in read] == [None] * 30
    finally:
        gc.enable()


def test_tables_are_joined_one_at_a_time(wide):
    blocks = [block for _, block in Snapshot.open(locate(wide)).split("train").blocks()]
    joined = parcels.joined(iter(blocks), 600)
    for name, values in Positions.concat(blocks).columns.items():
        np.testing.assert_array_equal(joined.columns[name], values, strict=True)


def test_an_export_is_made_in_pieces(run, tmp_path, monkeypatch):
    assert main(["export", str(run), str(tmp_path / "one.parquet"), "--format=parquet"]) == 0
    monkeypatch.setattr(export, "_BLOCK_BYTES", 15 * 225 * 4)
    monkeypatch.setattr(export, "_PARQUET_BYTES", 50_000)
    assert main(["export", str(run), str(tmp_path / "out"), "--format=parquet"]) == 0
    made = [pq.ParquetFile(file).metadata for file in (tmp_path / "out").iterdir()]
    assert max(file.num_rows for file in made) < 100
    assert max(file.row_group(0).num_rows for file in made) < 15
    assert pq.read_table(tmp_path / "out").equals(pq.read_table(tmp_path / "one.parquet"))


def test_a_writer_flushes_by_bytes_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(flushing, "_FLUSH_BYTES", 100_000)
    with loader.Writer(tmp_path, "gomoku") as writer:
        for game in range(10):
            writer.add_game([0, 1], extras={"wide": np.full((2, 5000), game, np.float32)})
    assert [build.counts["games"] for build in Snapshot.open(locate(tmp_path)).builds] == [
        3,
        3,
        3,
        1,
    ]
    stored = loader.Dataset(tmp_path)[list(range(20))].extras["wide"]
    assert stored[::2, -1].tolist() == list(range(10))


def test_a_feed_holds_few_bytes_and_serves_the_same_batches(wide, monkeypatch):
    expected = list(loader.Feed(wide, 8, augment=True))
    monkeypatch.setattr(pipeline, "_SEGMENT_BYTES", 50_000)
    monkeypatch.setattr(pipeline, "_GROUP_BYTES", 20_000)
    monkeypatch.setattr(supply, "_READ_BYTES", 1)
    monkeypatch.setattr(supply, "_BYTES_AHEAD", 100_000)
    groups = spy(
        monkeypatch, NumbaBackend, "prepare", lambda _, held, a, b, _size: (bytes_of(held), b - a)
    )
    ahead = spy(monkeypatch, supply.Supply, "blocks", lambda self, _: self.reads_ahead)
    assert_same(loader.Feed(wide, 8, augment=True), expected)
    segment_bytes, samples = np.max(groups, axis=0)
    assert (segment_bytes < 55_000, samples * 225 * 4 <= 20_000) == (True, True)
    assert max(ahead) * 5 * 600 <= 100_000  # A block has 5 positions.
