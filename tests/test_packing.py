"""Packed members: which there are, that all readers agree on them, and that they are bounded."""

import io
import shutil
import weakref

import numpy as np
import pytest
import torch
import webdataset

import loader
from loader.dataset import blocks, build, packing
from loader.dataset.packing import zstd
from loader.dataset.snapshot import Snapshot
from loader.storage import locate
from tests.helpers import (
    ROOT,
    assert_same,
    convert,
    files,
    first_block,
    records,
    small_shards,
    whole,
    write_dataset,
)

FIXTURES = ROOT / "tests/fixtures"
GAMES, STORED = FIXTURES / "v4/packed.pgn", FIXTURES / "v4/packed"


@pytest.fixture(scope="module")
def packed(chess_games, tmp_path_factory):
    with small_shards(block=100, shard=300):
        convert(chess_games, folder := tmp_path_factory.mktemp("packed"))
    return folder


def split_of(folder):
    return Snapshot.open(locate(folder)).split("train")


def packed_names(folder):
    return {name.removesuffix(".npy.zst") for name in records(folder)[0] if name.endswith(".zst")}


def use_another_zstd(monkeypatch):
    monkeypatch.setattr(packing, "pack", lambda data: zstd.compress(data, -9))


def test_what_is_packed(packed, chess_games, dataset, played, tmp_path):
    assert {"board", "cells", "move", "castling"} <= packed_names(packed)
    assert {"cells", "move"} <= packed_names(played["gomoku"].dataset)
    for plain in (chess_games, dataset, played["othello"].dataset, played["go"].dataset):
        assert not packed_names(plain)
    with loader.Writer(tmp_path / "run", "go") as writer:
        owners = {"owner": np.ones((2, 19, 19), np.int8)}
        writer.add_game([1, 2], policy=[{1: 1, 5: 1}, {2: 1}], cell_extras=owners)
    convert(tmp_path / "run", tmp_path / "go")
    assert "board" in packed_names(tmp_path / "go")
    assert {"policy.npy", "cells-owner.npy"} <= records(tmp_path / "go")[0].keys()


@pytest.mark.parametrize("decode", [False, True])
def test_stock_webdataset_and_collate(packed, decode):
    pipeline = webdataset.WebDataset(loader.Dataset(packed).shards, shardshuffle=False)
    found = list(pipeline.decode() if decode else pipeline)
    assert_same([loader.collate(found)], [whole(packed, encoding="planes")])
    assert_same(loader.batches(600, shuffle=False)(found), [whole(packed)])
    moves = [np.load(io.BytesIO(zstd.decompress(record["move.npy.zst"]))) for record in found]
    assert np.concatenate(moves).tolist() == whole(packed).move.tolist()


def test_packed_and_plain_blocks_in_one_read(packed, tmp_path, monkeypatch):
    """A member that is too large stays plain, so here one column is of both kinds."""
    game, table = first_block(packed)
    monkeypatch.setattr(packing, "MOST_BYTES", 96 * 20 + 128)
    write_dataset(tmp_path, game, table, block=40)
    assert ["board.npy" in record for record in records(tmp_path)] == [True, True, False]
    read = split_of(tmp_path).read_blocks(np.array([2, 0, 1]))
    for name, values in table.take(np.roll(np.arange(100), 20)).columns.items():
        np.testing.assert_array_equal(read.columns[name], values, strict=True)


def test_the_stored_example(tmp_path):
    stored, order = whole(STORED), [loader.Dataset(STORED).source(i) for i in range(9)]
    games = {1: ["f3", "e5", "g4", "Qh4"], 6: ["e4", "d5", "exd5", "c5", "dxc6"]}  # by line
    played = [games[each.line][: each.ply] for each in order]
    assert torch.equal(stored.inputs, loader.encode_moves(played, "chess"))
    assert stored.extras["eval"].count_nonzero() == 1
    dest = shutil.copytree(STORED, tmp_path / "dest")
    assert not convert(GAMES, dest).changed
    assert files(dest) == files(STORED)


def test_another_version_of_zstd_changes_nothing(chess_games, tmp_path, monkeypatch):
    convert(chess_games, dest := tmp_path / "dest")
    before = files(dest)
    use_another_zstd(monkeypatch)
    convert(chess_games, tmp_path / "anew")
    assert files(tmp_path / "anew") != before
    assert not convert(chess_games, dest).changed
    (dest / "manifest.json").unlink()  # as if it had been killed
    assert convert(chess_games, dest).shards_kept == 1
    assert files(dest) == before


def test_a_repeat_mends_a_packed_shard(tmp_path):
    convert(GAMES, tmp_path)
    before, (shard,) = files(tmp_path), tmp_path.rglob("*.tar")
    data = shard.read_bytes()
    frame = data.index(b"\x28\xb5\x2f\xfd")
    # zstd ignores that bit, so the damaged frame still has the right content.
    unused_bit = data[: frame + 4] + bytes([data[frame + 4] ^ 16]) + data[frame + 5 :]
    for damaged in (b"junk" * 200, data[: frame + 9], unused_bit):
        shard.write_bytes(damaged)
        assert not convert(GAMES, tmp_path).changed
        assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (lambda data: zstd.compress(bytes(5 << 20)), "does not state a size"),
        (
            lambda data: (each := zstd.ZstdCompressor()).compress(data) + each.flush(),
            "state a size",
        ),
        (lambda data: zstd.compress(data) + zstd.compress(bytes(1 << 20)), "cannot be unpacked"),
        (lambda data: zstd.compress(data)[:-3], "cannot be unpacked"),
        (lambda data: data, "is not zstd"),
    ],
    ids=["huge", "no size", "two frames", "cut", "plain"],
)
def test_a_wrong_frame_under_a_right_checksum(packed, tmp_path, monkeypatch, frame, reason):
    monkeypatch.setattr(packing, "pack", frame)
    game, table = first_block(packed)
    write_dataset(tmp_path, game, table)
    for read in (lambda: whole(tmp_path), lambda: loader.collate(records(tmp_path))):
        with pytest.raises(loader.DataError, match=f"is damaged.*{reason}"):
            read()


def test_a_member_unpacks_to_no_more_than_the_manifest_allows(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "pack", lambda data: zstd.compress(data + bytes(2000)))
    write_dataset(tmp_path, *first_block(packed))
    with pytest.raises(loader.DataError, match="larger than its positions need"):
        whole(tmp_path)


def test_memory_is_judged_by_the_unpacked_size(packed):
    split = split_of(packed)
    held = sum(v.nbytes for _, block in split.blocks() for v in block.columns.values() if v.ndim)
    assert split.bytes_in_memory == pytest.approx(held / split.positions)


def test_a_resident_feed_lets_go_of_the_bytes_that_it_read(packed, monkeypatch):
    read = []

    def find_blocks(data, *rest):
        read.append(weakref.ref(data))
        return blocks.find_blocks(data, *rest)

    monkeypatch.setattr("loader.dataset.split.find_blocks", find_blocks)
    feed = loader.Feed(packed, 100, resident=True)
    assert len(list(feed)) == 6
    assert {data() is None for data in read} == {True}


def test_a_lost_entry_is_made_again_from_packed_shards(packed):
    (listed,) = Snapshot.open(locate(packed)).builds
    names = {file.name for file in (packed / listed.id).iterdir()}
    _, found = build.describe_stored_build(locate(packed), listed.id, names)
    assert (found.splits, found.block_positions) == (listed.splits, 100)
