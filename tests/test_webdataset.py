"""Other people's readers on our shards, and `collate` on their records."""

import dataclasses
import itertools
import tarfile

import pytest
import torch
import webdataset

import loader
from loader.cli import main
from tests.helpers import assert_same, convert, whole


def export(dataset, out):
    return main(["export", str(dataset), str(out), "--format", "webdataset"])


def records(folder, decode=True):
    shards = sorted(map(str, folder.rglob("train-*.tar")))
    pipeline = webdataset.WebDataset(shards, shardshuffle=False)
    return pipeline.decode() if decode else pipeline


@pytest.fixture(scope="module")
def exported(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    assert export(dataset, out) == 0
    return out


@pytest.mark.parametrize("decode", [True, False])
def test_blocks_collate_to_the_feeds_batch(dataset, decode):
    assert_same([loader.collate(list(records(dataset, decode)))], [whole(dataset)])


@pytest.mark.parametrize("decode", [False, True])
def test_single_positions_do_too(dataset, exported, decode):
    count = 1100  # from many of the exported files
    unknown = {"outcome": torch.zeros(count), "has_outcome": torch.zeros(count, dtype=torch.bool)}
    expected = dataclasses.replace(whole(dataset)[:count], **unknown, extras={})
    assert_same([loader.collate(itertools.islice(records(exported, decode), count))], [expected])


def test_an_export_holds_only_the_known_boards(tmp_path):
    (tmp_path / "rows").write_text("h8_h7:a1\n")
    convert(tmp_path / "rows", tmp_path / "in")
    assert export(tmp_path / "in", tmp_path / "out") == 0
    (record,) = records(tmp_path / "out")
    assert (record["history.npy"].dtype, record["history.npy"].shape) == ("int8", (3, 15, 15))
    assert record["history.npy"][:, 7, 6:8].tolist() == [[-1, 1], [0, 1], [0, 0]]
    assert (record["to_play.cls"], record["move.cls"]) == (1, 0)
    assert export(tmp_path / "in", tmp_path / "out") == 2


def test_collate_on_a_device(dataset, exported):
    for folder in (dataset, exported):
        batch = loader.collate([next(iter(records(folder)))], device="meta", dtype=torch.bfloat16)
        assert (batch.inputs.is_meta, batch.move.is_meta) == (True, True)
        assert (batch.inputs.dtype, batch.inputs.shape[1:]) == (torch.bfloat16, (17, 15, 15))


def test_collate_notices_damage_and_misuse(dataset):
    record = next(iter(records(dataset)))
    for bad in ([], record, [{"image.png": b""}]):
        with pytest.raises(loader.UsageError, match="record"):
            loader.collate(bad)
    record["move.npy"] = record["move.npy"] ^ 1
    with pytest.raises(loader.DataError, match=r"train-000000\.tar is damaged"):
        loader.collate([record])


def test_headers_are_what_tarfile_would_write(dataset):
    shard = next(dataset.rglob("*.tar"))
    with tarfile.open(shard) as archive:
        member = archive.next()
    assert member.mtime == 0
    assert member.tobuf(tarfile.USTAR_FORMAT) == shard.read_bytes()[:512]


def test_threads_share_the_planes_of_one_batch(dataset, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_same(
        [loader.collate(list(records(dataset)), dtype=torch.bool)],
        [whole(dataset, dtype=torch.bool)],
    )


def test_the_index_counts_over_all_commits(tmp_path):
    with loader.Writer(tmp_path, "gomoku") as writer:
        for game in ("h8_h9", "a1_a2_a3", "b1_b2"):
            writer.add_game(game)
            writer.flush()
    loader.prune(tmp_path, 5)
    data = loader.Dataset(tmp_path)
    (batch,) = webdataset.WebDataset(data.shards, shardshuffle=False).compose(loader.batches(9))
    assert sorted(batch.index.tolist()) == list(range(2, 7))
    assert torch.equal(data[batch.index].move, batch.move)


@pytest.mark.parametrize("variable", ["RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"])
def test_ranks_with_one_seed_make_batches_of_their_own(dataset, monkeypatch, variable):
    blocks = list(itertools.islice(records(dataset), 4))

    def first(rank):
        monkeypatch.setenv(variable, str(rank))
        return next(loader.batches(50, seed=1)(blocks)).index.tolist()

    assert first(0) == first(0) != first(1)
