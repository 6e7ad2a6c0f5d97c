"""A block: thousands of positions as one WebDataset record, with a member for each column."""

import io
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from loader.dataset import packing, tar
from loader.dataset.game_json import game_to_json
from loader.dataset.manifest import FORMAT, VERSION, Json, check_version, known_game
from loader.games import Game
from loader.table.addresses import Blocks, Slots, slots_of
from loader.table.bounds import checked_blocks
from loader.table.positions import Arrays, Positions, starts_of
from loader.table.schema import check_types, dtype_name

META = "meta.json"
CONTENTS = "contents.json"  # in place of that, in a record of one exported position
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError)
_MOST_HEADER_BYTES = 1024  # of a packed .npy file

STAMP: Json = {"version": VERSION}  # how a block states its version
# Those of earlier releases. They are part of a shard's bytes, which a repeated conversion compares.
EARLIER_STAMPS: tuple[Json, ...] = (
    {"version": 1},
    {"version": 2},
    {"version": 3, "needs": ["described game"]},
    {"version": 3, "needs": ["turning columns"]},
    {"version": 3, "needs": ["described game", "turning columns"]},
)

Packer = Callable[[str, bytes], bytes]  # From a packed member's name and content, it makes a frame.


def pack_block(
    table: Positions, game: Game, first: int, stamp: Json = STAMP, packer: Packer | None = None
) -> bytes:
    """The tar members of a block whose first position has index `first`.

    Without a `packer`, all of them are plain.
    """
    columns = sorted(table.columns.items())
    stored = {name: values for name, values in columns if values.ndim}
    # The record repeats what the manifest says, for pipelines that see only records.
    meta: dict[str, Any] = {
        "format": FORMAT,
        **stamp,
        **game_to_json(game),
        "first": first,
        "stored": {name: dtype_name(values.dtype) for name, values in stored.items()},
        "constants": {
            name: {"dtype": dtype_name(values.dtype), "value": values.item()}
            for name, values in columns
            if not values.ndim
        },
    }
    meta["crc32"] = _content_checksum(meta, stored)
    members = [tar.member(f"{first:012d}.{META}", _compact(meta))]
    packed = packing.packed_columns(table.types) if packer else []
    for name, values in stored.items():
        member, content = f"{first:012d}.{name}.npy", tar.to_npy(values)
        if packer and name in packed and len(content) <= packing.MOST_BYTES:
            member += packing.ENDING
            content = packer(member, content)
        members.append(tar.member(member, content))
    return b"".join(members)


def find_blocks(
    data: np.ndarray, bounds: np.ndarray, sizes: np.ndarray, slots: Slots, game: Game
) -> Blocks:
    """b blocks whose checksums have been verified, where they lie. Raises a `MALFORMED`.

    Args:
        data: uint8 (bytes,), in which block i is `data[bounds[i]:bounds[i + 1]]`.
        sizes: int64 (b,): how many positions each block has.
    """
    stored, unpacked = list(slots.columns), None
    starts, lengths = tar.find_arrays(data, bounds, stored)  # (b, columns)
    addresses = data.ctypes.data + starts
    if lengths.min() < 0:
        frames = tar.find_members(data, bounds, stored, f".npy{packing.ENDING}")
        is_packed = (lengths < 0) & (frames[1] >= 0)
        if is_packed.any():
            most = sizes[:, None] * slots.widths + _MOST_HEADER_BYTES
            most = np.where(slots.offsets_of < 0, most, packing.MOST_BYTES)[is_packed]
            unpacked, starts, lengths[is_packed] = _unpacked(data, frames[:, is_packed], most)
            addresses[is_packed] = unpacked.ctypes.data + starts
        if lengths.min() < 0:
            raise ValueError(f"it lacks {stored[lengths.min(axis=0).argmin()]}.npy")
    return checked_blocks((data, unpacked), addresses, lengths, sizes, slots, game)


def _unpacked(
    data: np.ndarray, ranges: np.ndarray, most: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unpack the members at int64 (2, m) starts and lengths, each to at `most` so many bytes.

    Returns their uint8 content, and the starts and lengths of their values in it.
    """
    frames = [data.data[start : start + length] for start, length in ranges.T.tolist()]
    lengths = np.array([packing.member_size(frame) for frame in frames])
    if (lengths > most).any():
        raise ValueError("a packed member is larger than its positions need")
    unpacked, starts = packing.unpack(b"".join(frames), int(lengths.sum())), starts_of(lengths)
    tar.skip_npy_headers(unpacked, starts, lengths)
    return unpacked, starts, lengths


def from_record(meta: dict[str, Any], record: Mapping[str, Any]) -> tuple[Game, Positions]:
    """A block from its members by name, which may have been decoded. Raises one of `MALFORMED`."""
    check_version(meta, "A record")
    game = known_game(meta, "A record")
    stored = {
        name: np.ascontiguousarray(_array_in(record, f"{name}.npy"), dtype)
        for name, dtype in meta["stored"].items()
    }
    if _content_checksum(meta, stored) != meta["crc32"]:
        raise ValueError("its checksum does not match")
    constants = {name: np.array(c["value"], c["dtype"]) for name, c in meta["constants"].items()}
    table = Positions(dict(sorted((stored | constants).items())))
    types = table.types
    check_types(types)
    slots = slots_of(types)
    arrays = [table.columns[name] for name in slots.columns]
    addresses = np.array([[array.ctypes.data for array in arrays]])
    lengths = np.array([[array.nbytes for array in arrays]])
    checked_blocks(arrays, addresses, lengths, np.array([len(table)]), slots, game)
    return game, table


def _array_in(record: Mapping[str, Any], name: str) -> Any:
    packed = record.get(name + packing.ENDING)
    value = record[name] if packed is None else packing.unpack_member(packed)
    if isinstance(value, bytes | memoryview):
        return np.lib.format.read_array(io.BytesIO(value), allow_pickle=False)
    return value


def stored_blocks(shard: bytes) -> Iterator[tuple[bytes, Game, Positions]]:
    """Each block of a shard that no manifest describes, with its bytes. Raises a `MALFORMED`."""
    if not shard.endswith(tar.END_OF_ARCHIVE):
        raise ValueError("it is cut short")
    start = 0
    for _, members in itertools.groupby(tar.members(shard), lambda m: m[0].partition(".")[0]):
        parts = {name.partition(".")[2]: content for name, content in members}
        stop = start + sum(tar.member_bytes(len(content)) for content in parts.values())
        if stop == len(shard) - len(tar.END_OF_ARCHIVE):
            stop = len(shard)
        game, table = from_record(json.loads(bytes(parts[META])), parts)
        yield shard[start:stop], game, table
        start = stop


def _compact(content: dict[str, Any]) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()


def _content_checksum(meta: dict[str, Any], stored: Arrays) -> int:
    checksum = zlib_ng.crc32(_compact({key: meta[key] for key in meta if key != "crc32"}))
    for name in sorted(stored):
        checksum = zlib_ng.crc32(stored[name].data, checksum)
    return checksum
