"""These need a CUDA device, and neither Ray nor webdataset."""

import pytest
import torch

import loader
from loader.encodings import ENCODINGS
from loader.encodings.base import DTYPES
from tests.helpers import assert_same

pytestmark = pytest.mark.gpu


def assert_same_as_cpu(path, **options):
    there, here = (
        loader.Feed(path, 257, augment=True, device=d, **options) for d in ("cuda", "cpu")
    )
    assert_same([batch.to("cpu") for batch in list(there)], here)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_planes(dataset, dtype, channels_last):
    assert_same_as_cpu(dataset, dtype=dtype, channels_last=channels_last)


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding(played, name):
    assert_same_as_cpu(played[ENCODINGS[name].game or "go"].dataset, encoding=name)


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
