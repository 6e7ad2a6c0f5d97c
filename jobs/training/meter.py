"""Progress of a training loop."""

import time

import torch

import loader

REPORT_SECONDS = 10


class Meter:
    """Prints progress, the rate, and the share of time spent waiting for data."""

    def __init__(self, feed: loader.Feed, epochs: int) -> None:
        self._feed, self._epochs, self._steps, self._waited = feed, epochs, 0, 0.0
        self._since = self._asked = time.perf_counter()

    def received(self) -> None:
        self._waited += time.perf_counter() - self._asked

    def stepped(self, loss: torch.Tensor, done: float) -> None:
        feed, seconds = self._feed, time.perf_counter() - self._since
        self._steps += 1
        if feed.rank == 0 and (seconds >= REPORT_SECONDS or done == 1):
            rate = self._steps * feed.batch_size * feed.world_size / seconds
            print(
                f"{done:4.0%}  epoch {feed.epoch + 1}/{self._epochs}  loss {loss.item():.3f}  "
                f"{rate:,.0f} positions/s  waiting for data {self._waited / seconds:.1%}",
                flush=True,
            )
            self._steps, self._waited, self._since = 0, 0.0, time.perf_counter()
        self._asked = time.perf_counter()
