"""The little of tar and .npy that shards use, with no time or owner to make bytes differ."""

import io
from collections.abc import Iterator

import numpy as np

SECTOR = 512
END_OF_ARCHIVE = bytes(2 * SECTOR)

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
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()


def npy_values(data: memoryview, dtype: str) -> np.ndarray:
    """A flat view of a version 1 .npy whose dtype is already known."""
    return np.frombuffer(data, dtype, offset=10 + int.from_bytes(data[8:10], "little"))
