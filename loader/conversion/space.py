"""Noticing, while the sources are read, that a disk is too small.

What has been read gives an estimate of the whole. If that does not fit, it is a warning, and if not
even half of it does, an error. But files differ, and a filter may keep the start and none of the
rest. So then the error waits until the positions that are kept already need half of the space.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loader.conversion.runner import Note, SpillArea
from loader.dataset.packing import packed_columns, packer_of
from loader.dataset.widths import bytes_of
from loader.errors import StorageError, warn
from loader.progress import size_text
from loader.storage import DiskPath, WritablePath
from loader.storage.versions import share_read
from loader.table.positions import Positions

_SAMPLE = 8192  # positions, as in a block
_NUMBERS_BYTES = 12  # of a position's sort key and source row
_FILING_BYTES = 6  # of its source row and its share of the tar's headers, in a dataset
_LEAST_SHARE = 0.01  # of the sources, for an estimate
_SMALLER = "or keep fewer positions with --where or --fraction"


class Measure(NamedTuple):
    """Of one output of a reading task."""

    positions: int
    plain: int  # the bytes that its plain columns will take in shards
    packed: int  # about what the others will, or 0 if it is too small to tell
    share_read: float  # of the file that the task has open


def measure(output: Any) -> Measure:
    if not isinstance(output, Positions):
        return Measure(0, 0, 0, share_read())
    names, rows = packed_columns(output.types), len(output)
    to_pack = Positions({name: output.columns[name] for name in names})
    packed = 0
    if names and rows >= _SAMPLE:
        # A block of a dataset of nothing but copies of this table. Any other packs less well.
        drawn = np.random.default_rng(0).integers(rows, size=_SAMPLE)
        sample, pack = to_pack.take(drawn).columns.values(), packer_of(output.types)
        packed = sum(len(pack(values.tobytes())) for values in sample) * rows // _SAMPLE
    return Measure(rows, bytes_of(output) - bytes_of(to_pack), packed, share_read())


class SpaceWatch:
    """Adds up what the reading tasks have kept, and compares that with the disks.

    Args:
        weights: Each task's part of the work.
        has_one_file: For each task, whether its `share_read` says how far it has got.
        keeps_all: Whether every position that is kept will be stored, with no duplicate removed.
        is_even: Whether the rest of the sources can be expected to give as much as their start.
        estimates: If False, only the positions that are kept already count.
    """

    def __init__(
        self,
        spill: SpillArea | None,
        dest: WritablePath,
        weights: Sequence[float],
        has_one_file: Sequence[bool],
        keeps_all: bool,
        is_even: bool,
        estimates: bool,
    ) -> None:
        self._spill, self._dest = spill, dest
        self._weights, self._has_one_file = np.array(weights) / sum(weights), has_one_file
        self._keeps_all, self._is_even, self._has_warned = keeps_all, is_even, False
        self._estimates = estimates
        self._done = np.zeros(len(weights))  # each task's share
        self._likely = np.zeros((len(weights), 2))  # each task's bytes of spill and of shards
        self._positions = self._waiting = self._least_in_shards = 0

    def __call__(self, task: int, note: Note | None) -> None:
        """Take a task's note of an output, or None at its end."""
        if note:
            self._add(task, note)
        else:
            self._done[task] = 1
        if self._keeps_all and (short := self._shortage(self._waiting, self._least_in_shards)):
            raise StorageError(
                f"The {self._positions:,} positions that are kept so far need at least {short}, "
                f"{_SMALLER}. Nothing was published."
            )
        if self._estimates and (share := float(self._done @ self._weights)) >= _LEAST_SHARE:
            self._check_estimate(share)

    def _check_estimate(self, share: float) -> None:
        spill, shards = self._likely[self._done > 0].sum(axis=0) / share
        if not (short := self._shortage(spill - self._waiting, shards)):
            return
        message = (
            f"By the first {share:.0%} of the sources, this conversion will need about "
            f"{short}, {_SMALLER}."
        )
        is_far_too_much = self._shortage(spill / 2 - self._waiting, shards / 2)
        is_trusted = self._is_even or self._shortage(2 * self._waiting, 2 * self._least_in_shards)
        if self._keeps_all and is_far_too_much and is_trusted:
            raise StorageError(
                f"{message} Nothing was published. If the rest of the sources gives far fewer, "
                "give --no-estimate."
            )
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def _add(self, task: int, note: Note) -> None:
        found: Measure = note.measured
        self._positions += found.positions
        if found.positions:
            self._waiting += note.waiting  # The shuffle makes a second copy, which is no smaller.
        self._least_in_shards += found.plain + found.packed * 3 // 4  # A sample may be unlucky.
        shuffled = found.plain + found.packed + _NUMBERS_BYTES * found.positions
        stored = found.plain + found.packed + _FILING_BYTES * found.positions
        self._likely[task] += note.waiting + shuffled, stored
        if self._has_one_file[task]:
            self._done[task] = found.share_read

    def _shortage(self, spill: float, shards: float) -> str | None:
        """If so many more bytes do not fit, the part of a message that says where."""
        if self._spill:
            folder, needed = self._spill.folder, spill - self._spill.memory
            if needed > (free := _free_bytes(folder)):
                return (
                    f"{size_text(needed)} more of temporary space in {folder}, where "
                    f"{size_text(free)} is free. Point TMPDIR at a larger disk"
                )
        if isinstance(self._dest, DiskPath):
            free = _free_bytes(self._dest.path)
            if shards > free and shards > free + self._in_dest:
                return (
                    f"{size_text(shards)} for the shards in {self._dest}, where {size_text(free)} "
                    "is free. Convert to a larger disk"
                )
        return None

    @functools.cached_property
    def _in_dest(self) -> int:
        """A repeat may keep these bytes, or a new start delete them."""
        return sum(file.size for file in self._dest.walk())


def _free_bytes(folder: str) -> float:
    """On the disk where this folder is or will be. Infinite if that is not known."""
    folder = os.path.abspath(folder)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(folder)
        if usage.total:  # Some mounted buckets state no size.
            return usage.free if os.geteuid() else usage.total - usage.used  # Root has a reserve.
    return np.inf
