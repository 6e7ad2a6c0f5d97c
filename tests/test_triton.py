"""The Triton kernels: their values, on a card or in the interpreter, and their compiled form."""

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
from loader.batching.backends import triton_backend
from loader.batching.backends.triton_backend import TritonBackend
from loader.batching.options import DTYPES
from loader.encodings import ENCODINGS
from loader.encodings.base import OutputSpec
from loader.games import Othello
from tests import reference
from tests.helpers import (
    ROOT,
    TRITON,
    assert_same,
    first_block,
    records,
    whole,
    write_dataset,
)
from tests.own_games import SHOGI_SIZED, random_game, with_targets, write

triton = pytest.importorskip("triton")
# A kernel that differs from the torch backend is replaced by it, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")


@pytest.fixture(scope="module")
def few(played, chess_games, tmp_path_factory):
    """For each game, 45 positions in blocks of 10, since the interpreter is slow."""
    datasets = {name: game.dataset for name, game in played.items()} | {"chess": chess_games}
    made = {}
    for name, path in datasets.items():
        rules, table = first_block(path)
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


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "history"), list(zip(DTYPES, (8, 1, 2, 5, 7), strict=True)))
@pytest.mark.parametrize("game", ["go", "gomoku"])
def test_every_form_of_planes(few, game, dtype, history):
    """Any two of a game, a dtype and a memory format meet."""
    channels_last = (game == "go") == (DTYPES.index(dtype) % 2 == 0)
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
    from loader.encodings.othello_triton import launcher

    random = np.random.default_rng(0)
    boards = np.array(
        [random.choice([0, 1, -1], 64, p=random.dirichlet([0.5] * 3)) for _ in range(200)]
    )
    older = random.integers(0, 128, (200, 2, 64)) * 2
    history = (boards[:, None] == np.array([[1], [-1]])) + older
    rows = np.pad(history.reshape(200, 128), ((0, 0), (0, 8)))
    output = OutputSpec(Othello.describe(8), torch.device(TRITON["device"]))
    rows = torch.tensor(rows, dtype=torch.uint8, device=output.device)
    counts, _ = launcher(loader.OthelloFeatures().bound(output))(rows, torch.ones(200), {})
    plain = [plain_encodings.othello_features(board.reshape(8, 8).tolist(), 1) for board in boards]
    assert counts.tolist() == plain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "dtype"),
    [
        (loader.BreakthroughAttacks(dense=True), torch.bool),
        (loader.BreakthroughPerspective(num_inputs=112, dense=True), torch.bool),
        (loader.BreakthroughPerspective(num_inputs=112, dense=True), torch.bfloat16),
        (loader.BreakthroughPerspective(num_inputs=104, dense=True), torch.float32),
        (loader.BreakthroughPerspective(num_inputs=128), torch.float32),
    ],
)
def test_breakthroughs_options(played, encoding, dtype, large_tiles):
    path = played["breakthrough"].dataset
    (batch,) = assert_same_as_numba(path, 67, 1, encoding=encoding, dtype=dtype, drop_last=True)
    assert len(batch.to_play.unique()) == 2


@pytest.mark.slow
def test_more_entries_than_are_handled_at_once(tmp_path, large_tiles):
    with loader.Writer(tmp_path, "gomoku", 9) as writer:
        policy = [{move: 1 + move for move in range(turn, 81)} for turn in range(70)]
        writer.add_game(range(70), policy=policy)
    assert_same_as_numba(tmp_path, 35, augment=True, legal=True)


@pytest.fixture
def launches(monkeypatch):
    """The name of each Triton kernel that is launched, and of each torch operation with one."""
    from loader.batching.backends.triton_kernel import gather_samples

    launched, launch = [], type(gather_samples).run

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not (function.is_view or "empty" in str(function) or "split" in str(function)):
                launched.append(str(function))
            return function(*args, **(kwargs or {}))

    def run(kernel, *arguments, **keywords):
        launched.append(kernel.fn.__name__)
        with _disable_current_modes():  # The interpreter copies its arguments.
            return launch(kernel, *arguments, **keywords)

    def of_second_epoch(feed):
        list(feed)  # The first also makes tables, and checks its first batch.
        feed.set_epoch(1)
        monkeypatch.setattr(type(gather_samples), "run", run)
        with Count():
            return list(feed), launched

    return of_second_epoch


@pytest.mark.slow
@pytest.mark.parametrize("name", ["planes", "lc0", "othello-features", "breakthrough-perspective"])
def test_a_batch_takes_at_most_three_kernels(few, launches, name, large_tiles):
    feed = loader.Feed(few[ENCODINGS[name].game or "go"], 45, encoding=name, legal=True, **TRITON)
    batches, launched = launches(feed)
    assert (len(batches), launched[0]) == (1, "gather_samples")
    assert 2 <= len(launched) <= 3, launched


@pytest.mark.slow
def test_targets_take_no_more_launches(tmp_path, launches, large_tiles):
    targets = {"extras": {"komi": 7.5}, "cell_extras": {"own": np.ones((2, 5, 5), np.int8)}}
    with loader.Writer(tmp_path, "go", 5, unroll=1) as writer:
        writer.add_game([0, 1], policy=[{0: 1}, {1: 1}], **targets)
    (batch,), launched = launches(loader.Feed(tmp_path, 2, augment=True, **TRITON))
    assert {"komi", "own", "next_policy"} <= batch.extras.keys()
    assert launched == ["gather_samples", "write_planes"]


@pytest.mark.parametrize(
    ("size", "inputs_launches"), [(8, 3), pytest.param(9, 5, marks=pytest.mark.slow)]
)
def test_one_launch_makes_several_batches(few, launches, monkeypatch, size, inputs_launches):
    """Inputs are made for two batches at a time, unless that would leave the second unaligned."""
    monkeypatch.setattr(triton_backend, "_INPUT_BYTES", 2 * 9 * 17 * 64 * 4)
    options = {"augment": True, "pad_last": True}
    fused, numba = (loader.Feed(few["othello"], size, **options, **way) for way in (TRITON, {}))
    batches, launched = launches(fused)
    assert launched == ["gather_samples", *inputs_launches * ["write_planes"]]
    assert [batch.inputs.data_ptr() % 16 for batch in batches] == [0] * len(numba)
    numba.set_epoch(1)
    assert_same([batch.to("cpu") for batch in batches], numba)


@pytest.mark.slow
def test_batches_of_one_launch_are_as_good_as_separate(few):
    batches = iter(loader.Feed(few["othello"], 8, **TRITON))
    with torch.inference_mode():
        next(batches)
    second, third = next(batches), next(batches)
    weight = torch.ones((), device=TRITON["device"], requires_grad=True)
    loss = (weight * second.inputs).sum() + (weight * second.move).sum()
    third.inputs.zero_(), third.move.zero_()
    loss.backward()
    expected = list(loader.Feed(few["othello"], 8))[1]
    assert weight.grad == expected.inputs.sum() + expected.move.sum()


def test_changing_one_label_spares_the_backward_pass_of_another(few):
    batch = whole(few["othello"], augment=True, **TRITON)
    weight = torch.ones((), device=TRITON["device"], requires_grad=True)
    loss = (weight * batch.move).sum() + (weight * batch.mask).sum()
    batch.to_play.zero_(), batch.index.zero_(), batch.symmetry.zero_(), batch.has_outcome.zero_()
    loss.backward()
    assert weight.grad == batch.move.sum() + len(batch.move)


def test_a_users_encoding_may_draw_random_numbers(few):
    calls = []

    class Noisy(loader.Encoding):
        def encode(self, planes):
            calls.append(len(planes))
            return planes + torch.rand_like(planes) / 4

    batch = next(iter(loader.Feed(few["othello"], 8, encoding=Noisy(), **TRITON)))
    assert calls == [8]
    assert torch.equal(
        batch.inputs.round().cpu(), next(iter(loader.Feed(few["othello"], 8))).inputs
    )


@pytest.mark.slow
def test_a_caller_that_changes_its_stream_gets_batches_made_on_that(few, monkeypatch):
    stream, made_on, launch = 1, [], TritonBackend.launch
    monkeypatch.setattr(TritonBackend, "_current_stream", lambda self: stream)
    monkeypatch.setattr(TritonBackend, "launch", lambda *a: made_on.append(stream) or launch(*a))
    batches = iter(loader.Feed(few["othello"], 8, **TRITON))
    served = [next(batches), next(batches)]
    stream = 2
    served += batches
    assert made_on == [1, 1, 2, 2]  # The first is the trial, and the last the short step.
    assert_same([batch.to("cpu") for batch in served], loader.Feed(few["othello"], 8))


@pytest.mark.parametrize("fault", ["gave another inputs", "failed .RuntimeError: no compiler"])
def test_a_faulty_kernel_gives_way_to_torch(few, monkeypatch, fault):
    encode = TritonBackend.encode

    def faulty(self, *arguments):
        if "failed" in fault:
            raise RuntimeError("no compiler")
        inputs, extras = encode(self, *arguments)
        inputs[-1, 0, 0, 0] = 0.5
        return inputs, extras

    monkeypatch.setattr(TritonBackend, "encode", faulty)
    with pytest.warns(loader.LoaderWarning, match=fault) as caught:
        assert_same_as_numba(few["othello"], 8, augment=True)
    assert len(caught) == 1
    options = {"dtype": torch.float16 if "failed" in fault else torch.bfloat16}
    with pytest.warns(loader.LoaderWarning, match=fault):
        batch = loader.collate(records(few["othello"])[:1], **options, **TRITON)
    assert_same([batch.to("cpu")], [loader.collate(records(few["othello"])[:1], **options)])


def test_it_is_refused_where_it_cannot_run(few, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(loader.UsageError, match="CUDA only"):
        loader.Feed(few["go"], 4, backend="triton")


@pytest.mark.slow
def test_it_compiles_for_real_cards_with_no_spills(few, tmp_path):
    with loader.Writer(tmp_path / "run", "gomoku") as writer:
        writer.add_game([0], policy=[{0: 1}])
    game = with_targets(SHOGI_SIZED, random_game(SHOGI_SIZED, 3, 0), 0)
    wanted = [
        (90, write(tmp_path / "own", SHOGI_SIZED.spec, [game], unroll=2), {"legal": True}),
        (80, tmp_path / "run", {"legal": True}),
        (90, few["go"], {"dtype": "bfloat16", "channels_last": True}),
        (80, few["othello"], {"encoding": "othello-features"}),
        (90, few["breakthrough"], {"encoding": "breakthrough-perspective"}),
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.triton_compile", json.dumps(wanted, default=str)]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    kernels = list(map(json.loads, output.splitlines()))
    assert len(kernels) == 2 * len(wanted)
    assert len({kernel["name"] for kernel in kernels}) == 4
    assert all(0 < each["registers"] <= 128 and not each["spills"] for each in kernels), kernels
    stores = [each["stores"] for each in kernels if each["name"] == "write_planes"]
    assert stores == [["v4.b32"]] * 3  # of 16 bytes each
