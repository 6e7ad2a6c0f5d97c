"""These need a CUDA device, and neither Ray nor webdataset."""

import itertools

import pytest
import torch

import loader
from loader.batching.options import DTYPES
from loader.encodings import ENCODINGS
from tests.helpers import assert_same

# A kernel that differs from the torch backend is replaced by it, with only a warning.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::loader.LoaderWarning")]


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    return request.param


def assert_same_as_cpu(path, backend, **options):
    there, here = (
        loader.Feed(path, 257, augment=True, **way, **options)
        for way in ({"device": "cuda", "backend": backend}, {})
    )
    assert_same([batch.to("cpu") for batch in list(there)], here)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_planes(dataset, dtype, channels_last, backend):
    assert_same_as_cpu(dataset, backend, dtype=dtype, channels_last=channels_last)


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding(played, chess_games, name, backend):
    game = ENCODINGS[name].game or "go"
    path = chess_games if game == "chess" else played[game].dataset
    assert_same_as_cpu(path, backend, encoding=name, legal=True)


def test_policies_in_a_mixture_and_resident_blocks(dataset, tmp_path, backend):
    with loader.Writer(tmp_path, "gomoku") as writer:
        writer.add_game(range(99), policy=[{move: 3, 224: 1} for move in range(99)])
    assert_same_as_cpu({dataset: 2, tmp_path: 1}, backend, legal=True, resident=True)


def test_a_graph_can_be_captured_while_the_feeds_threads_work(dataset):
    batches = iter(loader.Feed(dataset, 64, device="cuda", pad_last=True))
    inputs, graph = next(batches).inputs, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        total = inputs.sum()
    for batch in batches:
        inputs.copy_(batch.inputs)
        graph.replay()
        assert total == batch.inputs.sum()


def test_on_a_busy_stream_with_no_synchronisation(dataset):
    """While the stream lags, a buffer that was handed back too early would be overwritten."""
    with torch.cuda.stream(torch.cuda.Stream()):
        batches = iter(loader.Feed(dataset, 64, device="cuda"))
        held = [next(batches)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch in batches:
                torch.cuda._sleep(10_000_000)
                held.append(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same([batch.to("cpu") for batch in held], loader.Feed(dataset, 64))


def test_a_caller_may_change_its_stream_between_batches(dataset):
    """The first stream lags, so what was made ahead on it is not ready for the second."""
    batches, held = iter(loader.Feed(dataset, 64, device="cuda")), []
    for stream in itertools.islice(itertools.cycle([torch.cuda.Stream(), torch.cuda.Stream()]), 8):
        with torch.cuda.stream(stream):
            held.append(next(batches)[torch.arange(64, device="cuda")])  # a copy, on this stream
            torch.cuda._sleep(100_000_000)
    torch.cuda.synchronize()
    assert_same([batch.to("cpu") for batch in held], itertools.islice(loader.Feed(dataset, 64), 8))


@pytest.mark.parametrize("count", [1, 40])
def test_live_games(count):
    games = [list(range(length)) for length in range(count)]
    there = loader.encode_moves(games, device="cuda", channels_last=True)
    assert there.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(there, loader.encode_moves(games).cuda())
