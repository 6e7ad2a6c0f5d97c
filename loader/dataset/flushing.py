"""The games that wait in one process, and how they are committed exactly once.

A flush may be cut short anywhere: by an error, by Ctrl-C, or by a signal handler that flushes too.
A handler runs on the thread that it interrupts, so no lock keeps it out, and the interrupted flush
goes on afterwards. Every step here can therefore be repeated without harm. A game waits until its
commit is certain, and it belongs to one `_Flush` for good, whose build has one id.
"""

import contextlib
import multiprocessing.util
import secrets
import threading
from dataclasses import dataclass, field, replace

import numpy as np

from loader.dataset.build import describe_build, write_shard
from loader.dataset.committing import add_commit, newest_commits, writable
from loader.dataset.manifest import Build
from loader.dataset.origins import SPANS_FILE, Origins
from loader.dataset.snapshot import Snapshot
from loader.dataset.table import Positions
from loader.errors import LoaderError, warn


@dataclass(eq=False)
class WaitingGame:
    positions: Positions
    origins: Origins
    split: str
    flushes: list["_Flush"] = field(default_factory=list)  # that begin with it; the first counts


@dataclass(eq=False)
class _Flush:
    """Games that are to be one commit."""

    games: list[WaitingGame]
    start: Snapshot  # the dataset before any of its files was written
    # Not named by its content, since two writers may well play the same game.
    build_id: str = field(default_factory=lambda: secrets.token_hex(8))
    written: Build | None = None
    committed: Snapshot | None = None

    def run(self) -> Snapshot:
        """Do whatever is still to be done, and return the dataset with these games."""
        if not self.written:
            try:
                self.written = self._write()
            except LoaderError:
                with contextlib.suppress(LoaderError):
                    writable(self.start.root / self.build_id).prune()
                raise
        if not self.committed:
            self.committed, _ = add_commit(self.start, self.written)
        return self.committed

    def _write(self) -> Build:
        folder, game = writable(self.start.root / self.build_id), self.start.game
        games = sorted(self.games, key=lambda each: each.split)
        table = Positions.concat([each.positions for each in games])
        sizes = np.array([len(each.positions) for each in games])
        shards, start = [], 0
        for split in sorted({each.split for each in games}):
            stop = start + sum(len(each.positions) for each in games if each.split == split)
            shard = write_shard(folder, split, 0, 0, game, table.slice(start, stop))
            shards.append(shard.from_source_row(start))
            start = stop
        firsts = np.cumsum(sizes) - sizes
        origins = (each.origins.moved(first) for each, first in zip(games, firsts, strict=True))
        (folder / SPANS_FILE).write(replace(Origins.join(origins), copied=True).to_bytes())
        counts = {
            "games": len(games),
            "rows_read": len(table),
            "rejected": 0,
            "duplicates_removed": 0,
            "full_history": sum(shard.full_history for shard in shards),
        }
        return describe_build(self.build_id, {"shuffled": False}, counts, shards)


class GameBuffer:
    """A writer's waiting games in one process. Any thread or signal handler may use it."""

    def __init__(
        self, dataset: Snapshot, flush_positions: int, flush_seconds: float | None
    ) -> None:
        self._dataset = dataset  # as it was last seen
        self._flush_positions, self._flush_seconds = flush_positions, flush_seconds
        self._lock = threading.RLock()
        self._games: dict[WaitingGame, None] = {}  # an ordered set, with the oldest first
        self._positions = 0  # of those games; it only decides when to flush
        self._timer: threading.Timer | None = None
        self._at_exit: multiprocessing.util.Finalize | None = None

    @property
    def is_empty(self) -> bool:
        return not self._games

    def add(self, game: WaitingGame) -> None:
        """Take a game, and flush if it is time. If this raises, the game was not taken."""
        with self._lock:
            if self._positions >= self._flush_positions:  # The last flush failed.
                self.flush()
            self._games[game] = None
            self._positions += len(game.positions)
            if _process_is_ending():
                self._last_flush()
            elif self._positions >= self._flush_positions:
                self._flush_or_warn()
            else:
                self._flush_later()

    def flush(self) -> None:
        with self._lock:
            while games := list(self._games):
                flush = self._flush_of(games)
                self._dataset = flush.run()
                # The first game goes last, since it is what leads to this flush.
                for game in reversed(flush.games):
                    self._games.pop(game, None)
            self._positions = 0
            self._cancel_timer()
            # The hook holds this object, so it is dropped while there is nothing to lose.
            hook, self._at_exit = self._at_exit, None
            if hook:
                hook.cancel()
            self._flush_later()  # A handler may have added a game just now.

    def _flush_of(self, games: list[WaitingGame]) -> _Flush:
        """The flush that the first game is in: an unfinished one, or a new one of all the games."""
        flushes = games[0].flushes
        if not flushes:
            # If this fails, the games are still written, so that `repair` can find them.
            with contextlib.suppress(LoaderError):
                self._dataset = newest_commits(self._dataset)
            flushes.append(_Flush(games, self._dataset))
        return flushes[0]

    def _flush_later(self) -> None:
        """See to it that waiting games are flushed when their time is up, or the process ends."""
        if not self._games:
            return
        # Unlike atexit, this also runs in the forked children of multiprocessing.
        if not (self._at_exit and self._at_exit.still_active()):
            self._at_exit = multiprocessing.util.Finalize(None, self._last_flush, exitpriority=100)
        if self._flush_seconds and not self._timer and not _process_is_ending():
            timer = threading.Timer(self._flush_seconds, self._flush_or_warn)
            timer.daemon = True
            self._timer = timer
            timer.start()

    def _cancel_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()

    def _flush_or_warn(self) -> None:
        with self._lock:
            try:
                self.flush()
            except LoaderError as error:
                self._cancel_timer()
                self._flush_later()
                warn(f"A flush failed, so its games wait for the next one. {error}")

    def _last_flush(self) -> None:
        try:
            self.flush()
        except LoaderError as error:
            warn(f"This process is ending with {len(self._games):,} games not committed. {error}")


def _process_is_ending() -> bool:
    """Whether it is too late to count on the hook. Other threads and hooks may still add games."""
    return multiprocessing.util.is_exiting() or not threading.main_thread().is_alive()
