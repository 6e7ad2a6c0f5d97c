"""Damage is never silent."""

import contextlib
import json
import random
import shutil

import pytest
import torch

import loader
from loader.cli import main
from tests.helpers import convert, small_shards, whole


@pytest.fixture
def tiny(tree_file, tmp_path):
    with small_shards(block=40, shard=80):
        convert(tree_file, tmp_path / "tiny")
    return tmp_path / "tiny"


def assert_noticed(path, name, truth):
    with pytest.raises(loader.LoaderError, match=name):
        for batch in loader.Feed(path, 32):
            assert torch.equal(batch.inputs, truth.inputs[batch.index])


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def test_every_cut_and_a_flip_in_every_sector(tiny):
    truth, shard = whole(tiny), next(tiny.rglob("train-000001.tar"))
    data = shard.read_bytes()
    for sector in range(0, len(data), 512):
        for damaged in (
            data[:sector],
            flipped(data, 8 * sector + random.Random(sector).randrange(4096)),
        ):
            shard.write_bytes(damaged)
            assert_noticed(tiny, shard.name, truth)
    shard.write_bytes(data + bytes(512))
    assert_noticed(tiny, shard.name, truth)
    shard.unlink()
    assert_noticed(tiny, shard.name, truth)


@pytest.mark.slow
def test_a_flip_in_any_byte_of_the_manifest(tiny):
    manifest = tiny / "manifest.json"
    data = manifest.read_bytes()
    for byte in range(len(data)):
        changed = flipped(data, 8 * byte + byte % 8)
        with contextlib.suppress(ValueError):
            if json.loads(changed) == json.loads(data):  # One kind of white space became another.
                continue
        manifest.write_bytes(changed)
        with pytest.raises(loader.DataError, match=r"manifest\.json"):
            loader.Feed(tiny, 4)
    for content in (data[: len(data) // 2], b"", b"[]", b"{}"):
        manifest.write_bytes(content)
        with pytest.raises(loader.DataError, match=r"manifest\.json"):
            loader.Feed(tiny, 4)


def test_verify_names_every_damaged_shard(copy, capsys):
    assert main(["verify", str(copy)]) == 0
    shards = sorted(copy.rglob("*.tar"))
    shards[1].unlink()
    shutil.copy(shards[2], shards[4])
    assert main(["verify", str(copy)]) == 3
    said = capsys.readouterr().err
    assert [shard for shard in shards if shard.name in said] == [shards[1], shards[4]]


def test_a_replaced_dataset_is_never_mixed_in(corpus, copy):
    feed = loader.Feed(copy, 32)
    with small_shards():
        convert(corpus, copy, seed=1, overwrite=True)
    with pytest.raises(loader.LoaderError, match="replaced"):
        next(iter(feed))
