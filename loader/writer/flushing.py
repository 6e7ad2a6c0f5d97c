"""The games that wait in one process's journals, and when they are committed.

A flush may be cut short anywhere: by an error, by Ctrl-C, or by a signal handler that flushes too.
A handler runs on the thread that it interrupts, so no lock keeps it out, and the interrupted flush
goes on afterwards. Every step here can therefore be repeated without harm.
"""

import contextlib
import dataclasses
import multiprocessing.util
import threading

from loader.dataset.journal import Header, OwnJournal
from loader.dataset.recovery import commit_games, delete_journal
from loader.dataset.snapshot import Snapshot
from loader.errors import LoaderError, StorageError, warn

_FLUSH_BYTES = 32 << 20  # Committing games takes several times their size in memory.


class GameBuffer:
    """A writer's waiting games in one process. Any thread or signal handler may use it."""

    def __init__(
        self, dataset: Snapshot, header: Header, flush_positions: int, flush_seconds: float | None
    ) -> None:
        self._dataset = dataset  # as it was last seen
        self._header = header
        self._flush_positions, self._flush_seconds = flush_positions, flush_seconds
        self._lock = threading.RLock()
        # An ordered set, with the oldest first. There are several only after a mishap.
        self._journals: dict[OwnJournal, None] = {}
        self._timer: threading.Timer | None = None
        self._at_exit: multiprocessing.util.Finalize | None = None

    def add(self, record: bytes, positions: int) -> None:
        """Take a game, and flush if it is time. If this raises, the game was not taken."""
        with self._lock:
            if self._is_full():  # The last flush failed.
                self.flush()
            self._append(record, positions)
            if self._is_full() or _process_is_ending():
                self._flush_or_warn()
            else:
                self._flush_later()

    def flush(self) -> None:
        with self._lock:
            for journal in list(self._journals):
                journal.is_open = False
                if journal.records:
                    self._dataset = commit_games(journal, self._dataset)
                if not journal.is_appending:  # Or the interrupted `add` still has a game for it.
                    self._delete(journal)
            self._cancel_timer()
            # The hook holds this object, so it is dropped while no game waits.
            hook, self._at_exit = self._at_exit, None
            if hook:
                hook.cancel()
            self._flush_later()  # A handler may have added a game just now.

    def _append(self, record: bytes, positions: int) -> None:
        journals = list(self._journals)
        journal = journals[-1] if journals else self._new_journal()
        try:
            while not journal.append(record, positions):
                journal = self._new_journal()
        except StorageError:
            if not journal.records:  # Or each game would leave an empty file on a full disk.
                with contextlib.suppress(StorageError):
                    self._delete(journal)
            raise

    def _new_journal(self) -> OwnJournal:
        after = max(self._header.after, self._dataset.commit)
        journal = OwnJournal(self._dataset.root, dataclasses.replace(self._header, after=after))
        self._journals[journal] = None
        return journal

    def _delete(self, journal: OwnJournal) -> None:
        delete_journal(journal, self._dataset)
        journal.release()
        self._journals.pop(journal, None)

    def _is_full(self) -> bool:
        journals = list(self._journals)
        has_enough = sum(journal.positions for journal in journals) >= self._flush_positions
        return has_enough or sum(journal.size for journal in journals) >= _FLUSH_BYTES

    def _flush_later(self) -> None:
        """See to it that waiting games are flushed when their time is up, or the process ends."""
        if not self._journals:
            return
        # Unlike atexit, this also runs in the forked children of multiprocessing.
        if not (self._at_exit and self._at_exit.still_active()):
            self._at_exit = multiprocessing.util.Finalize(
                None, self._flush_or_warn, exitpriority=100
            )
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
                warn(f"A flush failed, so its games wait in a journal on this machine. {error}")


def _process_is_ending() -> bool:
    """Whether it is too late to count on the hook. Other threads and hooks may still add games."""
    return multiprocessing.util.is_exiting() or not threading.main_thread().is_alive()
