"""The little of tar and .npy that shards use, with no time or owner to make bytes differ."""

import functools
import io
from collections.abc import Iterator, Sequence

import numpy as np

from loader.compiled import inlined, kernel

SECTOR = 512
END_OF_ARCHIVE = bytes(2 * SECTOR)
_DOT = ord(".")
_NAME_BYTES = 100
_NPY_PREFIX = 10  # bytes, of which the last two give the length of the rest of a version 1 header

# A header with no name, and its sum without the size, counting the checksum's field as spaces.
_MODE_AND_OWNERS, _TIME = b"0000644\0" + b"0000000\0" * 2, b"00000000000\0"
_BLANK = bytes(100) + _MODE_AND_OWNERS + bytes(12) + _TIME + b" " * 8 + b"0" + bytes(100)
_BLANK = (_BLANK + b"ustar\0" + b"00").ljust(SECTOR, b"\0")
_BLANK_SUM = sum(_BLANK)


def member(name: str, data: bytes) -> bytes:
    """A file in ustar format. Made here, since `tarfile` would be most of an export's time."""
    label, size = name.encode(), b"%011o" % len(data)
    checksum = b"%06o\0 " % (_BLANK_SUM + sum(label) + sum(size))
    header = label.ljust(100, b"\0") + _BLANK[100:124] + size + _BLANK[135:148] + checksum
    return b"".join((header, _BLANK[156:], data, bytes(-len(data) % SECTOR)))


def member_bytes(size: int) -> int:
    """What a member with so many bytes of content takes, with its header and padding."""
    return SECTOR + size + -size % SECTOR


def members(archive: bytes) -> Iterator[tuple[str, memoryview]]:
    """The name and content of each member. Views, not copies."""
    view, offset = memoryview(archive), 0
    while offset < len(archive) and archive[offset]:
        name = archive[offset : offset + 100].rstrip(b"\0").decode()
        size = int(archive[offset + 124 : offset + 135], 8)
        if size < 0:
            raise ValueError(f"{name} has a negative size")
        offset += SECTOR
        yield name, view[offset : offset + size]
        offset += size + -size % SECTOR


def to_npy(array: np.ndarray) -> bytes:
    """What `np.save` writes for an array of numbers in C order, with one copy and not three."""
    return _npy_header(array.dtype, array.shape) + np.ascontiguousarray(array).data


@functools.lru_cache(maxsize=256)
def _npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    stream = io.BytesIO()
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


def find_arrays(data: np.ndarray, bounds: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Find the values of the members KEY.NAME.npy in each of b archives, for each of n names.

    Args:
        data: uint8 (bytes,), in which archive i is `data[bounds[i]:bounds[i + 1]]`.

    Returns:
        int64 (2, b, n): where in `data` the values start, and how many bytes they have. That is
        −1 if the member is missing or cut short.
    """
    return _find_arrays(data, bounds, _endings(tuple(names), ".npy"))


def find_members(
    data: np.ndarray, bounds: np.ndarray, names: Sequence[str], ending: str
) -> np.ndarray:
    """Like `find_arrays`, for the whole content of the members KEY.NAME with this ending."""
    return _find_members(data, bounds, _endings(tuple(names), ending))


@functools.lru_cache(maxsize=64)
def _endings(names: tuple[str, ...], ending: str) -> np.ndarray:
    """uint8 (n, longest + 1), padded with zeros."""
    endings = np.array([f"{name}{ending}\0".encode() for name in names])
    return endings.view(np.uint8).reshape(len(names), -1)


@kernel
def _find_arrays(data: np.ndarray, bounds: np.ndarray, endings: np.ndarray) -> np.ndarray:
    found = _find_members(data, bounds, endings)
    skip_npy_headers(data, found[0].reshape(-1), found[1].reshape(-1))
    return found


@kernel
def skip_npy_headers(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
    """Narrow int64 (m,) ranges of `data` from .npy files to their values, or to a length of −1."""
    for i in range(len(starts)):
        skipped = _NPY_PREFIX
        if lengths[i] >= _NPY_PREFIX:
            skipped += data[starts[i] + 8] + 256 * data[starts[i] + 9]
        starts[i] += skipped
        lengths[i] = max(lengths[i] - skipped, -1)


@kernel
def _find_members(data: np.ndarray, bounds: np.ndarray, endings: np.ndarray) -> np.ndarray:
    found = np.full((2, len(bounds) - 1, len(endings)), -1, np.int64)
    for archive in range(len(bounds) - 1):
        header, stop = bounds[archive], bounds[archive + 1]
        while header + SECTOR <= stop and data[header]:
            content, size = header + SECTOR, 0
            for digit in data[header + 124 : header + 135]:  # in octal
                size = 8 * size + (digit & 7)
            if content + size > stop:
                break
            dot = header
            while dot < header + _NAME_BYTES and data[dot] != _DOT:
                dot += 1
            for number in range(len(endings)):
                if _has_ending(data, dot + 1, header + _NAME_BYTES, endings, number):
                    found[0, archive, number], found[1, archive, number] = content, size
            header = content + size + -size % SECTOR
    return found


@inlined
def _has_ending(data: np.ndarray, start: int, stop: int, endings: np.ndarray, number: int) -> bool:
    """Whether `data[start:stop]` is `endings[number]`. Zeros may pad both."""
    for i in range(endings.shape[1]):
        if endings[number, i] != (data[start + i] if start + i < stop else 0):
            return False
    return True
