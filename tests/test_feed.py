"""What is in a batch."""

import gc
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import loader
from loader.batching.options import DTYPES
from loader.encodings.buffers import Buffers
from tests import reference
from tests.helpers import FIELDS, ROWS, assert_same, convert, files, python, whole


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Random games of 0 to 224 moves, some of unknown order; and their boards by index."""
    folder, random = tmp_path_factory.mktemp("varied"), np.random.default_rng(0)
    lines, truth = [], {}
    for label, stones in enumerate([*range(0, 20, 2), *range(0, 226, 2)]):
        moves = [m for m in random.permutation(225).tolist() if m != label][:stones]
        ordered = label % 3 > 0
        spelt = f"{'_'.join(map(reference.name, moves))}:{reference.name(label)}"
        lines.append(spelt if ordered else reference.row(moves, label))
        truth[label] = reference.history(moves, known=8 if ordered else 1)
    (folder / "rows").write_text("\n".join([*lines, ""]))
    convert(folder / "rows", folder / "out")
    by_index = [(truth[move], move) for move in whole(folder / "out").move.tolist()]
    return type("Varied", (), {"path": folder / "out", "truth": by_index})


@settings(max_examples=40)
@given(
    batch_size=st.integers(1, 150),
    history=st.integers(1, 8),
    seed=st.integers(0, 2**64),
    augment=st.booleans(),
    channels_last=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_both_backends_equal_the_reference(varied, **options):
    path, truth = varied.path, varied.truth
    feeds = [loader.Feed(path, backend=backend, **options) for backend in ("numba", "torch")]
    assert_same(*feeds)
    layout = torch.channels_last if options["channels_last"] else torch.contiguous_format
    for feed in feeds:
        feed.set_epoch(1)
        batch = next(iter(feed))
        assert batch.inputs.dtype == options["dtype"]
        assert batch.inputs.is_contiguous(memory_format=layout)
    for planes, move, index in zip(
        batch.inputs[:20].float(), batch.move, batch.index, strict=False
    ):
        boards, label = truth[index]
        images = reference.images(reference.planes(boards[: options["history"]], 1))
        allowed = list(zip(images, reference.move_images(label), strict=True))
        allowed = allowed if options["augment"] else allowed[:1]
        assert any(np.array_equal(planes, image) and move == m for image, m in allowed)


def test_all_eight_symmetries_are_used_evenly(dataset):
    plain, turned = whole(dataset), whole(dataset, augment=True)
    images = reference.images(plain.inputs.numpy())
    counts = [(image == turned.inputs.numpy()).all(axis=(1, 2, 3)).sum() for image in images]
    assert min(counts) > 0.85 * ROWS / 8


def test_the_other_fields(dataset):
    feed = loader.Feed(dataset, 7)
    batch = next(iter(feed))
    dtypes = [getattr(batch, field).dtype for field in FIELDS]
    long, flag = torch.int64, torch.bool
    assert dtypes == [torch.float32, long, long, torch.float32, flag, flag, long]
    for ones in (batch.to_play, batch.outcome, batch.has_outcome, batch.mask, batch.extras["rule"]):
        assert ones.tolist() == [1] * 7
    facts = (feed.game, feed.board_size, feed.input_shape, feed.num_moves)
    assert facts == ("gomoku", 15, (17, 15, 15), 225)
    assert batch.to("meta").extras["rule"].is_meta


def test_boards_encode_to_the_planes(varied):
    boards, planes = (whole(varied.path, encoding=e, augment=True) for e in ("boards", "planes"))
    assert boards.inputs.dtype == torch.int8
    assert torch.equal(loader.encode_batch(boards.inputs, boards.to_play), planes.inputs)


@pytest.mark.parametrize("encoding", ["planes", "boards"])
def test_only_raw_history_crosses_and_nothing_comes_back(dataset, encoding):
    """The meta device has no values, so any synchronisation or mixing of devices would raise."""
    crossed = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sources = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_cpu]
            if getattr(result, "is_meta", False):
                crossed.extend(source.nbytes for source in sources)
            return result

    batches = iter(loader.Feed(dataset, 1000, encoding=encoding, device="meta", augment=True))
    next(batches)
    with Watch():
        batch = next(batches)
    assert all(getattr(batch, field).is_meta for field in FIELDS)
    assert len(crossed) == 1
    assert crossed[0] <= 64 * 1000


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_what_the_caller_holds_never_changes(dataset, backend):
    holds = (
        lambda batch: batch.inputs,
        lambda batch: batch.inputs[3:, 1],
        lambda batch: batch.inputs.numpy()[::2],
        lambda batch: torch.from_dlpack(batch.inputs.detach()),
        lambda batch: batch.move,
    )
    held = []
    for step, batch in enumerate(loader.Feed(dataset, 64, backend=backend, augment=True)):
        if step % 3 == 0:
            view = holds[step % len(holds)](batch)
            held.append((view, torch.as_tensor(view).clone()))
        else:  # Nor does what the caller writes reach a later batch.
            assert batch.inputs.max() == 1
            batch.inputs.fill_(7)
    assert all(torch.equal(torch.as_tensor(view), copy) for view, copy in held)


def test_memory_is_recycled():
    buffers, made = Buffers(), []
    for _ in range(3):
        array = buffers.take((100,), np.dtype(np.int32))
        made.append(array.base)  # Keeping this rules out the allocator's own reuse.
        del array
    assert made[0] is made[1] is made[2]


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("how", ["break", "interrupt", "finish"])
def test_no_thread_is_left(dataset, backend, how):
    def ours():
        return [
            thread for thread in threading.enumerate() if thread.name.startswith("board-loader")
        ]

    gc.collect()
    try:
        for _ in loader.Feed(dataset, 500, backend=backend):
            assert ours()
            if how == "break":
                break
            if how == "interrupt":
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        pass
    assert not ours()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sigkill_leaves_nothing(copy):
    before = files(copy)
    code = """
import sys, torch, loader
feed = loader.Feed(sys.argv[1], 500)
next(iter(torch.utils.data.DataLoader(feed, None, num_workers=1)))
for _ in feed: input('fed')
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, copy], **pipes) as process:
        assert process.stdout.read(3) == b"fed"
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        opened = [os.readlink(file) for file in Path(f"/proc/{process.pid}/fd").iterdir()]
        process.kill()
    shared = re.findall(r"/dev/shm/\S+", maps) + [name for name in opened if "memfd" in name]
    assert shared
    assert not any(map(os.path.exists, shared))
    assert files(copy) == before
    assert sum(int(batch.mask.sum()) for batch in loader.Feed(copy, 500)) == ROWS


@pytest.mark.slow
def test_another_process_has_the_same_order_and_exits_cleanly_in_the_middle_of_an_epoch(dataset):
    code = """
import atexit, sys, threading, loader
atexit.register(lambda: print(threading.active_count()))
feeds = [iter(loader.Feed(sys.argv[1], 9, augment=True, backend=b)) for b in ("numba", "torch")]
print(*(next(batches).move for batches in feeds))
"""
    here = next(iter(loader.Feed(dataset, 9, augment=True))).move
    there = python(code, dataset, env=os.environ | {"PYTHONHASHSEED": "123"})
    assert there == f"{here} {here}\n1\n"


@pytest.mark.slow
def test_memory_is_flat_and_neither_ray_nor_webdataset_is_needed(dataset):
    code = """
import sys, psutil, torch
sys.modules["ray"] = sys.modules["webdataset"] = None
import loader
feed = loader.Feed(sys.argv[1], 512, augment=True, dtype=torch.uint8)
through_a_worker = torch.utils.data.DataLoader(feed, None, num_workers=1, persistent_workers=True)
for batches, epochs in ((feed, 200), (through_a_worker, 40)):
    for epoch in range(epochs):
        feed.set_epoch(epoch)
        for batch in batches:
            pass
        if epoch in range(5, 10) or epoch >= epochs - 10:
            this = psutil.Process()
            family = [each.memory_info() for each in (this, *this.children())]
            print(sum(each.rss - each.shared for each in family), end=" ")
    print()
"""
    lines = python(code, dataset).splitlines()
    assert len(lines) == 2
    for line in lines:
        used = list(map(int, line.split()))
        assert min(used[5:]) - max(used[:5]) < 20e6


@pytest.mark.slow
def test_cached_kernels_load_without_numbas_array_functions(dataset):
    """Those import SciPy, which would double the wait for a first batch."""
    code = """
import sys, loader
next(iter(loader.Feed(sys.argv[1], 9, augment=True)))
print("numba.np.arraymath" in sys.modules)
"""
    assert python(code, dataset) == "False\n" or python(code, dataset) == "False\n"  # once cached


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_resident_feed_reads_each_block_once(copy, dataset, backend):
    options = {"augment": True, "rank": 1, "world_size": 3, "backend": backend}
    resident, plain = (
        loader.Feed(copy, 200, resident=True, **options),
        loader.Feed(dataset, 200, **options),
    )
    for epoch in range(3):
        resident.set_epoch(epoch)
        plain.set_epoch(epoch)
        assert_same(resident, plain)
        shutil.rmtree(copy, ignore_errors=True)


def test_a_dataset_that_does_not_fit(dataset, monkeypatch):
    monkeypatch.setattr("loader.feed.supply.free_memory", lambda device: 50_000)
    with pytest.raises(
        loader.UsageError, match=r"needs .* kB of memory on cpu, and 50.0 kB is free"
    ):
        next(iter(loader.Feed(dataset, 4, resident=True)))


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": 0},
        {"split": "val"},
        {"encoding": "pixels"},
        {"history": 9},
        {"dtype": torch.int32},
        {"device": "gpu"},
        {"seed": None},
        {"rank": 2, "world_size": 2},
        {"rank": 1},
    ],
)
def test_bad_options(dataset, option):
    with pytest.raises(loader.UsageError, match=next(iter(option))):
        loader.Feed(dataset, **{"batch_size": 4} | option)


def test_a_folder_that_is_no_dataset(corpus):
    with pytest.raises(loader.LoaderError, match="board-loader convert"):
        loader.Feed(corpus, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("channels_last", [False, True])
def test_batches_that_are_made_together_stay_apart(dataset, dtype, channels_last):
    """All are held to the end, so any whose memory was used again would differ."""
    options = {"augment": True, "legal": True, "dtype": dtype, "channels_last": channels_last}
    batches = list(loader.Feed(dataset, 37, **options))
    assert_same(batches, loader.Feed(dataset, 37, backend="torch", **options))
    order = torch.channels_last if channels_last else torch.contiguous_format
    for batch in batches:  # So saving one, or sending it to a process, copies no other.
        assert batch.inputs.is_contiguous(memory_format=order)
        assert batch.inputs.untyped_storage().nbytes() == batch.inputs.nbytes
