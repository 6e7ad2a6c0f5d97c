"""Reading many blocks in one call, against tarfile and NumPy."""

import io

import numpy as np
import pytest

import loader
from loader.dataset import build, tar
from loader.dataset.manifest import from_words
from loader.dataset.packing import zstd
from loader.dataset.snapshot import Snapshot
from loader.storage import DiskPath, locate
from loader.storage.ranges import read_ranges
from loader.table.positions import Positions
from tests.helpers import first_block, records, write_dataset


@pytest.mark.parametrize("damaged", [(0,), (1,), (2,), (0, 1)])
def test_a_read_of_several_blocks_names_the_first_that_is_damaged(dataset, tmp_path, damaged):
    game, table = first_block(dataset)
    write_dataset(tmp_path, game, table.slice(0, 30), block=10)
    split = Snapshot.open(locate(tmp_path)).split("train")
    ((_, shard),) = split.shards
    starts = np.append(0, from_words(shard.block_bytes).cumsum())
    (file,) = tmp_path.rglob("*.tar")
    data = bytearray(file.read_bytes())
    for block in damaged:
        data[starts[block + 1] - 1] ^= 1  # Padding, which only the checksum looks at.
    file.write_bytes(data)
    with pytest.raises(loader.DataError, match=f"byte {starts[damaged[0]]:,} fails its checksum"):
        split.read_blocks(np.arange(3))


def test_ranges_of_files_that_are_there_or_not(tmp_path):
    (tmp_path / "é").write_bytes(b"0123456789")
    (tmp_path / "longer name").write_bytes(b"abc")
    names = ["é", "longer name", "absent", "é", "longer name", "."]
    files = [DiskPath(str(tmp_path / name)) for name in names]
    data, sizes = read_ranges(files, np.array([7, 1, 0, 0, 2, 0]), 2 * np.arange(7))
    assert sizes.tolist() == [10, 3, -1, 10, -1, -1]
    assert (data[:4].tobytes(), data[6:8].tobytes()) == (b"78bc", b"01")


@pytest.mark.parametrize("game", ["gomoku", "go"])
def test_several_blocks_equal_their_members(played, game, tmp_path, monkeypatch):
    described, table = first_block(played[game].dataset)
    write_dataset(tmp_path, described, table.slice(0, 45), block=10)
    stored, wanted = records(tmp_path), [4, 0, 2, 0]
    split = Snapshot.open(locate(tmp_path)).split("train")
    monkeypatch.delattr(DiskPath, "read_range")  # Whole blocks never need the slow way.
    read = split.read_blocks(np.array(wanted))
    names = [name for name, values in read.columns.items() if values.ndim]
    assert {"cells", "count", "move"} <= set(names)
    for name in names:
        members = [stored[block] for block in wanted]
        plain = [m.get(f"{name}.npy") or zstd.decompress(m[f"{name}.npy.zst"]) for m in members]
        arrays = [np.load(io.BytesIO(each)) for each in plain]
        np.testing.assert_array_equal(read[name], np.concatenate(arrays), strict=True)


@pytest.mark.parametrize("name", ["move", "cells", "count"])
def test_one_blocks_surplus_never_makes_up_for_anothers_lack(dataset, tmp_path, monkeypatch, name):
    """Both blocks have right checksums, and together the right number of values."""
    game, table = first_block(dataset)
    pack = build.pack_block

    def faulty(block, game, first, *_):
        values = block[name][:-1] if first else np.append(block[name], block[name][-1:])
        return pack(Positions(block.columns | {name: values}), game, first)

    monkeypatch.setattr(build, "pack_block", faulty)
    write_dataset(tmp_path, game, table.slice(0, 20), block=10)
    with pytest.raises(loader.DataError, match="the block at byte 0 is malformed"):
        list(loader.Feed(tmp_path, 20, shuffle=False))


def test_members_that_are_missing_cut_or_named_alike():
    values = tar.to_npy(np.arange(3, dtype=np.uint16))
    whole = b"".join(tar.member(f"7.{name}.npy", values) for name in ("policy_count", "a.policy"))
    archives = [whole, whole[: -tar.SECTOR], tar.member("policy_count.npy", values)]
    data = np.frombuffer(bytearray(b"".join(archives)), np.uint8)
    bounds = np.cumsum([0, *map(len, archives)])
    starts, lengths = tar.find_arrays(data, bounds, ["policy", "policy_count", "a.policy"])
    assert lengths.T.tolist() == [[-1, -1, -1], [6, 6, -1], [6, -1, -1]]
    assert data[starts[1, 1] :][:6].view(np.uint16).tolist() == [0, 1, 2]
