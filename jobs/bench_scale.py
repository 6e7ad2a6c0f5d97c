"""What a rank costs in a large job: python -m jobs.bench_scale DATASET [--minio PROGRAM].

DATASET must be on a local disk. With MinIO's program, the feed is also timed from a loopback S3
server whose every request is delayed.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import math
import multiprocessing
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from loader import Feed
from loader.bench.timing import Entry, time_in_turns
from loader.bench.workloads import Workloads
from loader.dataset.folder import MANIFEST
from loader.dataset.manifest import read_manifest
from loader.dataset.snapshot import Snapshot
from loader.storage import locate

_DELAY = 0.02


def one_rank_of_eight(dataset: str) -> str:
    process, snapshot = psutil.Process(), Snapshot.open(locate(dataset))
    before = peak = process.memory_info().rss
    feed = Feed(dataset, 1024, augment=True, rank=3, world_size=8)
    for _ in range(2):  # The first epoch also reads compiled code.
        read = process.io_counters().read_chars
        for step, _batch in enumerate(feed):
            if step % 10 == 0:
                peak = max(peak, process.memory_info().rss)
    share = (process.io_counters().read_chars - read) / (snapshot.bytes / 8)
    megabytes = (peak - before) / 1e6
    return f"Rank 3 of 8 read {share:.2f}× its share, in {megabytes:.0f} MB beyond the imports."


def five_billion(dataset: str) -> str:
    """Time the first batch of a made-up dataset, whose shards are all links to one real shard."""
    manifest = read_manifest(locate(dataset))
    build = manifest.builds[0]
    real = build.splits["train"][0]
    count = math.ceil(5_000_000_000 / real.positions)
    shards = [dataclasses.replace(real, file=f"train-{n:06d}.tar") for n in range(count)]
    huge = dataclasses.replace(build, splits={"train": shards})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, build.id).mkdir()
        for shard in shards:
            Path(folder, build.id, shard.file).symlink_to(
                Path(dataset, build.id, real.file).resolve()
            )
        content = dataclasses.replace(manifest, lanes=1024, builds=[huge]).to_bytes()
        Path(folder, MANIFEST).write_bytes(content)
        seconds = []
        for place in (0, 2_500_000_000):
            started = time.perf_counter()
            feed = Feed(folder, 1024, augment=True, rank=700, world_size=1024)
            state = feed.state_dict()
            state["place"] = state["parts"][0]["served"] = place
            feed.load_state_dict(state)
            next(iter(feed))
            seconds.append(time.perf_counter() - started)
    return (
        f"With {feed.num_positions:,} positions and 1,024 ranks, the first batch took "
        f"{seconds[0]:.2f} s in a new process, and resuming mid-epoch {seconds[1]:.2f} s."
    )


def _listening() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0))


async def _delaying_proxy(listener: socket.socket, port: int) -> None:
    async def forward(
        source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float
    ) -> None:
        with contextlib.suppress(ConnectionError), contextlib.closing(sink):
            while data := await source.read(1 << 20):
                await asyncio.sleep(delay)
                sink.write(data)

    async def serve(asked: asyncio.StreamReader, answer: asyncio.StreamWriter) -> None:
        answered, ask = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        await asyncio.gather(forward(asked, ask, _DELAY), forward(answered, answer, 0))

    await (await asyncio.start_server(serve, sock=listener)).serve_forever()


def _run_proxy(listener: socket.socket, port: int) -> None:
    asyncio.run(_delaying_proxy(listener, port))


@contextlib.contextmanager
def slow_s3(program: str, dataset: str) -> Iterator[str]:
    from pyarrow import fs

    login = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark"}
    os.environ.update(login, AWS_EC2_METADATA_DISABLED="true")
    settings = {"MINIO_ROOT_USER": "benchmark", "MINIO_ROOT_PASSWORD": "benchmark"}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with contextlib.ExitStack() as stack:
        with _listening() as probe:
            port = probe.getsockname()[1]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = [program, "server", folder, "--quiet", "--address", f"127.0.0.1:{port}"]
        server = stack.enter_context(subprocess.Popen(command, env=os.environ | settings))
        stack.callback(server.kill)
        store = fs.S3FileSystem(
            endpoint_override=f"http://127.0.0.1:{port}",
            region="us-east-1",
            allow_bucket_creation=True,
            retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=10),
        )
        store.create_dir("bench")
        fs.copy_files(os.path.abspath(dataset), "bench/shards", destination_filesystem=store)
        listener = stack.enter_context(_listening())
        proxy = multiprocessing.get_context("spawn").Process(
            target=_run_proxy, args=(listener, port)
        )
        proxy.start()
        stack.callback(proxy.kill)
        yield f"s3://bench/shards?endpoint_override=http://127.0.0.1:{listener.getsockname()[1]}"


def from_s3(program: str, dataset: str) -> Iterator[str]:
    with slow_s3(program, dataset) as url:
        counts = sorted({1, torch.get_num_threads()})
        entries: dict[Any, Entry] = {
            (path, threads): Entry(partial(Workloads(path).feed, 1024), 1024, threads)
            for threads in counts
            for path in (dataset, url)
        }
        rates: Any = time_in_turns(entries, seconds=3, rounds=3, shown=False)
    for threads in counts:
        local, remote = rates[dataset, threads].median, rates[url, threads].median
        yield (
            f"From S3 with {_DELAY * 1000:.0f} ms added, threads={threads}: {remote:,.0f} "
            f"positions a second, {remote / local:.2f} of the local rate."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--minio", metavar="PROGRAM")
    options = parser.parse_args()
    next(iter(Feed(options.dataset, 1024, augment=True, world_size=1)))  # Fills Numba's cache.
    for measure in (one_rank_of_eight, five_billion):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(fresh.submit(measure, options.dataset).result(), flush=True)
    if options.minio:
        print(*from_s3(options.minio, options.dataset), sep="\n")


if __name__ == "__main__":
    main()
