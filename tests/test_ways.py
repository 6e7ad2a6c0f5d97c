"""Every way to a batch gives the feed's samples: pipelines, lookups and live games."""

import itertools
import pickle
import threading
from collections import Counter

import numpy as np
import pytest
import torch
import webdataset
from torch.utils._python_dispatch import TorchDispatchMode

import loader
from loader.batching import resident, stage
from loader.batching.backends.base import CopyStream
from loader.dataset.split import Split
from loader.table import layouts
from tests import own_games
from tests.helpers import assert_same, first_block, records, served, whole, write_dataset
from tests.own_games import BACKENDS, ODD, random_game, with_targets, write
from tests.servers import torchrun

pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")

COUNT = 30
each_backend = pytest.mark.parametrize("way", BACKENDS, ids=lambda way: way["backend"])


def odd_games(seeds, length=9):
    return [with_targets(ODD, random_game(ODD, length, seed), seed) for seed in seeds]


class WithSide(loader.Encoding):
    needs = ("to_play", "outcome")

    def encode(self, planes, to_play, outcome):
        return planes * (to_play + 2 * outcome).to(planes.dtype).view(-1, 1, 1, 1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("gomoku", {"pad_to": 21, "dtype": torch.bool}, marks=pytest.mark.slow),
        pytest.param(
            "go", {"encoding": WithSide(), "dtype": torch.bfloat16}, marks=pytest.mark.slow
        ),
        ("othello", {"encoding": "othello-patterns"}),
        ("breakthrough", {"encoding": "breakthrough-perspective"}),
        ("chess", {}),
        ("own", {}),
    ],
)
def test_all_ways_equal_the_feed(played, chess_games, tmp_path, monkeypatch, name, options):
    if name == "own":
        source = write(tmp_path / "run", ODD.spec, odd_games(range(5)), unroll=2)
    else:
        source = chess_games if name == "chess" else played[name].dataset
    game, table = first_block(source)
    table, symmetries = table.slice(0, COUNT), len(game.cell_maps)
    path = write_dataset(tmp_path / "few", game, table, block=7)
    shared = options | {"legal": True}

    size = 12 * COUNT * symmetries
    feed = loader.Feed(path, size, epoch_size=size, augment=True, **shared)
    (fed,) = feed
    keys, rows = np.unique(fed.index * symmetries + fed.symmetry, return_index=True)
    assert keys.tolist() == list(range(COUNT * symmetries))
    fed = fed[rows]  # Each position under each symmetry.

    monkeypatch.setattr(stage, "_POOL_POSITIONS", 100)
    blocks = records(path) * 12 * symmetries
    staged = list(loader.batches(64, augment=True, seed=0, **shared)(blocks))
    for made in (staged, [loader.collate(blocks, augment=True, seed=0, **shared)]):
        keys = [batch.index * symmetries + batch.symmetry for batch in made]
        assert len(torch.cat(keys).unique()) == COUNT * symmetries
        assert_same(made, [fed[each] for each in keys])

    mixed = fed[np.random.default_rng(0).permutation(len(rows))]
    for is_resident in (False, True):
        data = loader.Dataset(path, resident=is_resident, **shared)
        assert_same([data.get(mixed.index, symmetry=mixed.symmetry)], [mixed])
        drawn = data.get(mixed.index.repeat(8), augment=True)
        assert len(drawn.symmetry.unique()) == symmetries
        assert_same([drawn], [fed[drawn.index * symmetries + drawn.symmetry]])
        assert_same([data[:]], [whole(path, **shared)])
    assert feed.spec == data.spec == (ODD.spec if name == "own" else None)

    boards = layouts.boards(table, game).reshape(COUNT, 8, -1)
    turned = np.stack([boards[..., np.argsort(cells)] for cells in game.cell_maps], axis=1)
    history, extras = turned.reshape(-1, 8, *game.shape), {"outcome": fed.outcome}
    live = loader.encode_batch(
        history, fed.to_play, game=data.spec or name, extras=extras, **options
    )
    assert live.dtype == fed.inputs.dtype and torch.equal(live, fed.inputs)


@each_backend
def test_symmetry_says_how_a_sample_was_turned(tmp_path, way, large_tiles):
    """The reference turns with the user's own functions, whose sorted order is theirs here."""
    games = odd_games([0, 1])
    path = write(tmp_path, ODD.spec, games, unroll=2)
    wanted = own_games.by_index(own_games.images(ODD, games, unroll=2))
    options = {"legal": True, **way}
    data = loader.Dataset(path, resident=True, **options)
    given = torch.arange(len(data)) % 3
    looked_up = data.get(slice(None), symmetry=given).to("cpu")
    assert torch.equal(looked_up.symmetry, given)
    staged = list(loader.batches(8, augment=True, seed=1, **options)(records(path)))
    for batch in (looked_up, whole(path, augment=True, **options), *staged):
        assert own_games.symmetries_in(batch, wanted) == batch.symmetry[:, None].tolist()

    back = looked_up.policy.gather(1, data.turned_moves(looked_up.to_play, looked_up.symmetry))
    stored = np.concatenate([game["policy"][game["weight"] > 0] for game in games])
    assert np.array_equal(64 * back, stored)


@each_backend
def test_a_padded_mixture_counts_each_boards_own_symmetries(tmp_path, way, large_tiles):
    paths = [write(tmp_path / str(n), "go", [{"moves": [1, 5, 2]}], size=n) for n in (4, 5)]
    options = {"pad_to": 5, "augment": True, **way}
    fed = next(iter(loader.Feed(paths, 6, **options))).to("cpu")
    staged = next(loader.batches(6, **options)(records(paths[0]) + records(paths[1]))).to("cpu")
    for batch, (size, path) in itertools.product((fed, staged), zip((4, 5), paths, strict=True)):
        own = batch[batch.on_board.sum((1, 2)) == size * size]
        again = loader.Dataset(path, pad_to=5).get(own.index, symmetry=own.symmetry)
        assert len(own.move) == 3 and torch.equal(again.inputs, own.inputs)
    with pytest.raises(loader.UsageError, match="mix go 4×4 and go 5×5"):
        loader.collate(records(paths[0]) + records(paths[1]))


def test_a_stored_symmetry_keeps_its_name(tmp_path):
    write(tmp_path, "go", [{"moves": [1, 2], "extras": {"symmetry": [70, 80]}}], size=5)
    data = loader.Dataset(tmp_path)
    for batch in (whole(tmp_path, augment=True), data[:], data.get([0, 1], augment=True)):
        assert batch.symmetry.tolist() == [70, 80]


def test_missing_next_values_are_flagged_and_older_data_has_them_all(tmp_path):
    game = random_game(ODD, 3, 0) | {"value": [0.5, None, 0], "to_play": [1, 1, -1]}
    new = write(tmp_path / "new", ODD.spec, [game], unroll=2)
    described, table = first_block(new)
    old = write_dataset(tmp_path / "old", described, table.without("has_next_value"))
    stored, has_next = [[0, 1], [1, 0], [0, 0]], [[1, 1], [1, 0], [0, 0]]
    assert whole(new).next_to_play.tolist() == [[1, -1], [-1, 0], [0, 0]]
    for batch in (whole(old), loader.Dataset(old)[:], loader.collate(records(old))):
        assert batch.has_next_value.tolist() == has_next
    assert loader.collate(records(old) + records(new)).has_next_value.tolist() == has_next + stored
    both = next(iter(loader.Feed([old, new], 6, shuffle=False)))
    assert both.has_next_value.tolist() == has_next + stored


def pipeline(path, **options):
    return webdataset.WebDataset(
        loader.Dataset(path).shards, shardshuffle=False, **options
    ).decode()


@pytest.mark.parametrize("size", [37, 700, 10_000])
def test_the_stage_serves_each_position_once_in_full_batches(dataset, monkeypatch, size):
    monkeypatch.setattr(stage, "_POOL_POSITIONS", 400)
    count, blocks = len(loader.Dataset(dataset)), records(dataset)
    batches = list(loader.batches(size, encoding="cells")(blocks))
    assert [len(b.move) for b in batches] == [size] * (count // size) + [count % size]
    assert served(batches) == list(range(count))
    assert len((batches[0].index // 50).unique()) >= 7  # It draws on several blocks.
    in_order = loader.batches(size, encoding="cells", shuffle=False)(blocks)
    assert_same(in_order, loader.Feed(dataset, size, encoding="cells", shuffle=False))


def test_each_pass_is_fresh_unless_there_is_a_seed(dataset):
    blocks = records(dataset)[:4]

    def two_passes(**options):
        made = loader.batches(100, augment=True, **options)
        return next(made(blocks)), next(pickle.loads(pickle.dumps(made))(blocks))

    first, second = two_passes()
    assert not torch.equal(first.index, second.index)
    first, second = two_passes(shuffle=False)
    assert not torch.equal(first.symmetry, second.symmetry)
    first, second = two_passes(seed=3)
    assert_same([first], [second])
    assert not [each for each in threading.enumerate() if each.name.startswith("board-loader-b")]


RANKS = """
import os, sys, torch, webdataset, loader
torch.distributed.init_process_group("gloo")
shards = loader.Dataset(sys.argv[1]).shards
blocks = webdataset.WebDataset(shards, shardshuffle=False, nodesplitter=webdataset.split_by_node)
stage = loader.batches(100, encoding="cells", augment=True)
if torch.distributed.get_rank():  # One rank encodes in its workers, and the other after them.
    made = webdataset.WebLoader(blocks.decode().compose(stage), batch_size=None, num_workers=2)
else:
    made = webdataset.WebLoader(blocks.decode(), batch_size=None, num_workers=2).compose(stage)
tensors = [(batch.index, batch.symmetry, batch.inputs) for batch in made]
torch.save(tensors, f"{sys.argv[2]}/{os.environ['RANK']}.pt")
torch.distributed.destroy_process_group()
"""


@pytest.mark.cluster
def test_ranks_and_workers_share_the_shards(dataset, tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun([tmp_path / "ranks.py"], dataset, tmp_path, agents=1)
    batches = torch.load(tmp_path / "0.pt") + torch.load(tmp_path / "1.pt")
    index, symmetry, inputs = map(torch.cat, zip(*batches, strict=True))
    data = loader.Dataset(dataset, encoding="cells")
    assert sorted(index.tolist()) == list(data.indices)
    assert torch.equal(inputs, data.get(index, symmetry=symmetry).inputs)


def test_the_stage_notices_damage_and_misuse(dataset, tmp_path):
    record = next(iter(pipeline(dataset)))
    with pytest.raises(loader.UsageError, match="blocks of a dataset"):
        next(loader.batches(8)([{"history.npy": b""}]))
    with pytest.raises(loader.DataError, match=r"train-000000\.tar is damaged"):
        next(loader.batches(8)([record | {"move.npy": record["move.npy"] ^ 1}]))
    write(tmp_path, ODD.spec, [random_game(ODD, 3, 0) | {"legal": None}])
    with pytest.raises(loader.UsageError, match="no legal moves stored"):
        next(loader.batches(8, legal=True)(records(tmp_path)))
    with pytest.raises(loader.UsageError, match="exported position"):
        loader.collate([{"history.npy": b""}], augment=True)


@each_backend
def test_a_resident_dataset_follows_a_run(tmp_path, monkeypatch, way, large_tiles):
    def add(*moves, **more):
        write(tmp_path, "gomoku", [{"moves": moves, **more}], size=5)

    def refreshed():
        read.clear()
        data.refresh()
        count = sum(read)
        assert_same([data[:].to("cpu")], [loader.Dataset(tmp_path)[:]])
        return count

    read, read_blocks = [], Split.read_blocks
    monkeypatch.setattr(Split, "read_blocks", lambda s, b: read.append(len(b)) or read_blocks(s, b))
    loader.Writer(tmp_path, "gomoku", 5).close()
    data = loader.Dataset(tmp_path, resident=True, **way)
    add(0, 1, 2)
    refreshed()
    add(3, 4), add(5, 6)
    assert (len(data), refreshed(), len(data), data.commit) == (3, 2, 7, 3)
    add(7, 8)
    loader.prune(tmp_path, keep=4)
    assert (refreshed(), data.indices, len(data._resident.firsts)) == (1, range(5, 9), 2)
    with pytest.raises(IndexError, match="pruned"):
        data[4]
    read.clear()
    assert (data[[8, 5]].move.tolist(), data.refresh(), read) == ([8, 5], 4, [])
    add(9, value=[0.5])
    refreshed()
    assert pickle.loads(pickle.dumps(data))[:].has_value.tolist() == [0, 0, 0, 0, 1]


def test_a_resident_dataset_in_many_groups(dataset, monkeypatch):
    monkeypatch.setattr(resident, "_READ_BYTES", 3000)
    monkeypatch.setattr(resident, "_HELD_BYTES", 9000)
    data = loader.Dataset(dataset, resident=True, encoding="cells")
    index = torch.randperm(len(data))
    assert len(data._resident.firsts) > 10
    assert_same([data[index]], [whole(dataset, encoding="cells")[index]])
    assert data.get([], augment=True).symmetry.shape == (0,)


def test_lookups_refuse_what_cannot_work(dataset, monkeypatch):
    data = loader.Dataset(dataset)
    for symmetry in (8, -1, 0.5, [0], [0, 256], True):
        with pytest.raises(loader.UsageError, match="from 0 to 7"):
            data.get([0, 1], symmetry=symmetry)
    with pytest.raises(loader.UsageError, match="only it or symmetry"):
        data.get(0, augment=True, symmetry=1)
    monkeypatch.setattr(resident, "free_memory", lambda device: 1000)
    with pytest.raises(loader.UsageError, match="Leave out resident"):
        loader.Dataset(dataset, resident=True)


@pytest.mark.parametrize("options", [{"batch_size": 10**9}, {"batch_size": 8, "threads": 10**5}])
def test_absurd_sizes_are_refused(dataset, options):
    with pytest.raises(loader.UsageError, match=f"{list(options)[-1]} must be .* from 1 to"):
        loader.Feed(dataset, **options)


def test_on_a_device_nothing_waits_or_is_refused_in_deterministic_mode(tmp_path):
    """Reading a value fails on the meta device. torch's own docs list what that mode refuses."""
    path, used = write(tmp_path, ODD.spec, odd_games([0]), unroll=1), Counter()

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            used[function.overloadpacket.__name__] += 1
            return function(*args, **(kwargs or {}))

    data = loader.Dataset(path, resident=True, device="meta")
    with Count():
        staged = next(loader.batches(4, augment=True, device="meta")(records(path)))
        looked_up = data.get([0, 1], augment=True)
    assert all(b.policy.is_meta and b.symmetry.is_meta for b in (staged, looked_up))
    refused = torch.use_deterministic_algorithms.__doc__.split("operations will throw a")[1]
    assert "torch.Tensor.put_`" in refused and used["index_add_"]
    assert not [name for name in used if f"torch.Tensor.{name}`" in refused]

    boards, sides = torch.zeros(2, 1, 2, 3, device="meta"), torch.ones(2, device="meta")
    options = {"encoding": WithSide(), "extras": {"outcome": sides}, "dtype": torch.float16}
    live = loader.encode_batch(boards, sides, game=data.spec, **options)
    assert (live.is_meta, live.dtype) == (True, torch.float16)


def test_copies_are_not_on_a_stream_that_graphs_capture(monkeypatch):
    """The pools are as c10/cuda/CUDAStream.h describes them: 32 for each priority, in turn."""
    taken = Counter()

    def from_the_pool(device=None, priority=0):
        taken[priority] += 1
        return min(max(-priority, 0), 3), taken[priority] % 32

    monkeypatch.setattr(torch.cuda, "Stream", from_the_pool)
    capturing = {torch.cuda.Stream(), torch.cuda.Stream(priority=-1)}
    assert not capturing & {CopyStream(torch.device("cuda"))._stream for _ in range(32)}
