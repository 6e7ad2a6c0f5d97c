"""The fused kernel: its values, on a card or in Triton's interpreter, and its compiled form."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import loader
from jobs.peers import plain_encodings
from loader.encodings import ENCODINGS
from loader.encodings.base import DTYPES
from loader.feed.backends.triton_backend import TritonBackend
from tests import reference
from tests.helpers import (
    ROOT,
    TRITON,
    assert_same,
    first_block,
    records,
    slow,
    whole,
    write_dataset,
)

triton = pytest.importorskip("triton")
# A kernel that differs from the torch backend is replaced by it, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")


@pytest.fixture(scope="module")
def few(played, tmp_path_factory):
    """For each game, 45 positions in blocks of 10, since the interpreter is slow."""
    made = {}
    for name, game in played.items():
        rules, table = first_block(game.dataset)
        made[name] = write_dataset(tmp_path_factory.mktemp(name), rules, table.slice(0, 45), 10)
    return made


def assert_same_as_numba(path, batch_size, steps=None, **options):
    fused, numba = (loader.Feed(path, batch_size, **options, **way) for way in (TRITON, {}))
    made = list(itertools.islice(fused, steps))
    assert_same([batch.to("cpu") for batch in made], itertools.islice(numba, steps))
    return made


@pytest.mark.parametrize("game", ["gomoku", "go", "othello", "breakthrough"])
def test_it_equals_the_plain_reference(played, few, game, large_tiles):
    """The oracle's histories come from OpenSpiel and sgfmill, or for Gomoku from plain Python."""
    truth = {sample for each in played[game].games for sample in each}
    boards = whole(few[game], encoding="boards")
    batch = whole(few[game], **TRITON).to("cpu")
    for planes, history, side, move in zip(
        batch.inputs,
        boards.inputs.numpy(),
        batch.to_play.tolist(),
        batch.move.tolist(),
        strict=True,
    ):
        assert (history.tobytes(), side, move) in truth
        assert np.array_equal(planes, reference.planes(history, side))


@pytest.mark.parametrize("game", ["go", *slow("gomoku")])
@pytest.mark.parametrize(("dtype", "history"), list(zip(DTYPES, (8, 1, 2, 5, 7), strict=True)))
@pytest.mark.parametrize("channels_last", [False, True])
def test_every_form_of_planes(few, game, dtype, history, channels_last):
    options = {"dtype": dtype, "history": history, "channels_last": channels_last}
    (batch,) = assert_same_as_numba(few[game], 5, steps=1, augment=True, **options)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    assert batch.inputs.is_contiguous(memory_format=layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": False}, {"rank": 1, "world_size": 3}, {"resident": True, "drop_last": True}],
    ids=str,
)
def test_the_order_over_several_segments(few, monkeypatch, options):
    monkeypatch.setattr(TritonBackend, "segment_samples", 16)
    assert_same_as_numba(few["othello"], 7, augment=True, seed=3, **options)


@pytest.mark.slow
def test_rows_of_a_whole_block_are_shuffled_alike(dataset, tmp_path, large_tiles):
    game, table = first_block(dataset)
    write_dataset(tmp_path, game, table.take(np.arange(9000) % len(table)))
    assert_same_as_numba(tmp_path, 64, steps=1, augment=True, encoding="cells")


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(ENCODINGS) - {"planes"}))
def test_other_encodings(few, name):
    assert_same_as_numba(few[ENCODINGS[name].game or "go"], 16, 1, encoding=name, augment=True)


def test_othello_features_of_any_board():
    from loader.encodings.othello_triton import features

    random = np.random.default_rng(0)
    boards = np.array(
        [random.choice([0, 1, -1], 64, p=random.dirichlet([0.5] * 3)) for _ in range(200)]
    )
    older = random.integers(0, 128, (200, 2, 64)) * 2
    history = (boards[:, None] == np.array([[1], [-1]])) + older
    counts = features(torch.tensor(history, dtype=torch.uint8, device=TRITON["device"]))
    plain = [plain_encodings.othello_features(board.reshape(8, 8).tolist(), 1) for board in boards]
    assert counts.tolist() == plain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "encoding", "kernels", "most"),
    [("gomoku", "planes", 1, 4), ("go", "planes", 1, 4), ("othello", "othello-features", 2, 15)],
)
def test_operations_on_the_trainers_thread(few, monkeypatch, game, encoding, kernels, most):
    operations, launches = [], []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view:
                operations.append(function)
            return function(*args, **(kwargs or {}))

    def run(kernel, *arguments, **keywords):
        launches.append(kernel)
        with _disable_current_modes():  # The interpreter copies its arguments.
            return launch(kernel, *arguments, **keywords)

    from loader.feed.backends.triton_kernel import make_batch

    batches = iter(loader.Feed(few[game], 4, encoding=encoding, augment=True, **TRITON))
    next(batches)
    launch = type(make_batch).run
    monkeypatch.setattr(type(make_batch), "run", run)
    with Count():
        next(batches)
    assert len(launches) == kernels
    assert 0 < len(operations) <= most


@pytest.mark.parametrize("fault", ["gave another inputs", "failed .RuntimeError: no compiler"])
def test_a_faulty_kernel_gives_way_to_torch(few, monkeypatch, fault):
    launch = TritonBackend.launch

    def faulty(self, plan, runs, start, size, inputs, groups):
        if "failed" in fault:
            raise RuntimeError("no compiler")
        launch(self, plan, runs, start, size, inputs, groups)
        inputs[-1, 0, 0, 0] = 0.5

    monkeypatch.setattr(TritonBackend, "launch", faulty)
    with pytest.warns(loader.LoaderWarning, match=fault) as caught:
        assert_same_as_numba(few["othello"], 8, augment=True)
    assert len(caught) == 1
    options = {"dtype": torch.float16 if "failed" in fault else torch.bfloat16}
    with pytest.warns(loader.LoaderWarning, match=fault):
        batch = loader.collate(records(few["othello"])[:1], **options, **TRITON)
    assert_same([batch.to("cpu")], [loader.collate(records(few["othello"])[:1], **options)])


def test_an_old_triton_is_no_fault(few, monkeypatch):
    monkeypatch.delattr("triton.constexpr_function")
    with pytest.warns(loader.LoaderWarning, match="needs Triton 3.5") as said:
        batches = [batch.to("cpu") for batch in loader.Feed(few["gomoku"], 8, **TRITON)]
    assert ["report" in str(warning.message) for warning in said] == [False]
    assert_same(batches, loader.Feed(few["gomoku"], 8))


def test_it_is_refused_where_it_cannot_run(few, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(loader.UsageError, match="CUDA only"):
        loader.Feed(few["go"], 4, backend="triton")


@pytest.mark.slow
def test_it_compiles_for_real_cards_with_no_spills(dataset, few, tmp_path):
    feeds = [
        (dataset, {}),
        (few["go"], {"dtype": "bfloat16", "channels_last": True}),
        (few["othello"], {"encoding": "othello-features"}),
    ]
    wanted = [(card, str(path), options) for card in (80, 90) for path, options in feeds]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.triton_compile", json.dumps(wanted)]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    kernels = list(map(json.loads, output.splitlines()))
    names = ["make_batch"] * 3 + ["count_features"]
    assert [kernel[:2] for kernel in kernels] == [[card, n] for card in (80, 90) for n in names]
    assert all(0 < registers <= 128 and not spills for *_, registers, spills in kernels), kernels
