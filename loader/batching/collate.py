"""`collate`: records from a WebDataset pipeline of the user's own → one batch on the device."""

import functools
import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.batching.backends.base import default_threads
from loader.batching.batch import Batch
from loader.batching.encode import inputs_of_boards, unnamed_game
from loader.batching.encoder import shared_encoder
from loader.batching.options import Options
from loader.dataset import blocks
from loader.encodings.planes import Planes
from loader.errors import DataError, UsageError, check_int
from loader.games import BLACK, WHITE
from loader.games.game import MAX_PIECE_KINDS
from loader.table.positions import Positions
from loader.table.schema import HISTORY_LENGTH, TARGETS, ColumnType, joined_types, served_name
from loader.table.whole_numbers import check_joining

Record = Mapping[str, Any]

_planes = functools.cache(Planes)  # The same object in each call gets the same encoder.


def collate(
    records: Iterable[Record],
    device: torch.device | str | int = "cpu",
    *,
    dtype: torch.dtype = torch.float32,
    backend: str | None = None,
) -> Batch:
    """Turn records from a WebDataset pipeline of your own into one batch of planes.

    The compact history is copied to `device` and encoded there, so call this in the training
    process and not in a DataLoader's worker. No symmetry is applied.

    Args:
        records: Dicts as WebDataset yields them, decoded or not. They are either blocks of a
            dataset's shards, or the single positions that `board-loader export --format webdataset`
            writes.
        device: Where the batch is made.
        dtype: The dtype of the planes: float32, float16, bfloat16, uint8 or bool.
        backend: "numba", "triton" or "torch". By default, the fastest for the device. It applies to
            blocks only, since single positions hold whole boards.

    Returns:
        A `Batch` with all positions of all records, in order.

    Example:
        >>> import webdataset
        >>> shards = loader.Dataset("data/shards").shards
        >>> record = next(iter(webdataset.WebDataset(shards, shardshuffle=False)))
        >>> loader.collate([record]).inputs.shape[1:]
        torch.Size([17, 15, 15])
    """
    planes = _planes(default_threads())
    options = Options(encoding=planes, device=device, dtype=dtype, backend=backend)
    listed = list(records) if isinstance(records, Iterable) else []
    if not listed or not all(isinstance(record, Mapping) for record in listed):
        raise UsageError(
            "collate takes a list of one or more records, each a dict as WebDataset yields it. "
            "Group them with .batched(n, collation_fn=list), or pass [record]."
        )
    if all(blocks.META in record for record in listed):
        return _collate_blocks(listed, options)
    if all("history.npy" in record for record in listed):
        return _collate_positions(listed, options)
    raise UsageError(
        f"The records must all be blocks (with {blocks.META}) or all single positions (with "
        f"history.npy). The first has {', '.join(map(str, listed[0]))}."
    )


def _collate_blocks(records: list[Record], options: Options) -> Batch:
    games = set()
    tables: list[tuple[int, Positions]] = []  # each with the index of its first position
    for record in records:
        try:
            meta = _json(record[blocks.META])
            game, table = blocks.from_record(meta, record)
            tables.append((int(meta["first"]), table))
        except blocks.MALFORMED as error:
            raise _damaged(record, error) from error
        games.add(game)
    if len(games) > 1:
        raise UsageError(
            f"The records mix {' and '.join(sorted(game.description for game in games))}."
        )
    game = games.pop()
    encoder = shared_encoder(options, game)
    types = joined_types([encoder.types(table.types, game) for _, table in tables])
    for record, (_, table) in zip(records, tables, strict=True):
        check_joining(table.columns, types, f"record {_name(record)}")
    return encoder.batch([(first, encoder.prepared(table, game)) for first, table in tables], types)


def _collate_positions(records: list[Record], options: Options) -> Batch:
    """Stack exported positions. They hold whole boards, so no backend is needed."""
    kinds, extras = _contents(records[0])
    wrong_cell = ValueError("a cell is not 0, 1 or -1" if kinds == 1 else "a cell holds no piece")
    boards: np.ndarray = np.empty(0, np.int8)  # (B, 8, H, W), once the first record has shown that
    numbers = np.empty((3, len(records)), np.int64)  # each record's side to move, label and index
    for i, record in enumerate(records):
        try:
            history = _array(record["history.npy"])[:HISTORY_LENGTH]
            if i == 0:
                # Only a game of the user's own, which has `CONTENTS`, may be a rectangle.
                shape = history.shape[-2:] if blocks.CONTENTS in record else 2 * history.shape[-1:]
                boards = np.zeros((len(records), HISTORY_LENGTH, shape[0], shape[1]), np.int8)
            if history.shape[1:] != shape or not len(history):
                raise ValueError(f"its history is {history.shape}, not (T, {shape[0]}, {shape[1]})")
            if history.dtype != np.int8 and not np.isin(history, range(-kinds, kinds + 1)).all():
                raise wrong_cell
            if record.get(blocks.CONTENTS) != records[0].get(blocks.CONTENTS):
                raise ValueError("it has other pieces or extras than the first record")
            boards[i, : len(history)] = history
            key = str(record.get("__key__", "")).rpartition("/")[2]
            to_play = int(record["to_play.cls"])
            if to_play not in (BLACK, WHITE):
                raise ValueError(f"to_play is {to_play}, not 1 or -1")
            numbers[:, i] = to_play, int(record["move.cls"]), int(key) if key.isdecimal() else -1
        except (*blocks.MALFORMED, IndexError) as error:
            raise _damaged(record, error) from error
    # Boards that came as int8 are checked only here, all at once, which is quicker.
    if boards.min() < -kinds or boards.max() > kinds:
        wrong = ((boards < -kinds) | (boards > kinds)).any(axis=(1, 2, 3)).argmax()
        raise _damaged(records[wrong], wrong_cell)
    encoder = shared_encoder(options, unnamed_game(*boards.shape[2:], kinds))
    device = options.device
    side, move, index = _sent(numbers, device)
    targets = {name: _sent(array, device) for name, array in _targets(records, extras).items()}
    return Batch(
        inputs=inputs_of_boards(encoder, _sent(boards, device), side),
        move=move,
        to_play=side,
        outcome=targets.pop("outcome", torch.zeros_like(move, dtype=torch.float32)),
        has_outcome=targets.pop("has_outcome", torch.zeros_like(move, dtype=torch.bool)),
        mask=torch.ones_like(move, dtype=torch.bool),
        index=index,
        extras=targets,
    )


def _contents(record: Record) -> tuple[int, list[str]]:
    """An exported position's kinds of piece, and its extras other than a search's targets."""
    try:
        contents = _json(record.get(blocks.CONTENTS, {}))
        kinds = check_int("piece_kinds", contents.get("piece_kinds", 1), 1, MAX_PIECE_KINDS)
        return kinds, list(contents.get("extras", ()))
    except blocks.MALFORMED as error:
        raise _damaged(record, error) from error


def _json(value: Any) -> Any:
    """Return a record's .json member, whether or not WebDataset has decoded it."""
    return json.loads(value) if isinstance(value, bytes | str) else value


def _targets(records: list[Record], extras: list[str]) -> dict[str, np.ndarray]:
    """Stack the extras, and any outcomes and targets of a search, as (B, ...) arrays."""
    keys = {key for record in records for key in record}
    names = [name for name in ("outcome", "has_outcome", *TARGETS) if f"{name}.npy" in keys]
    names += extras
    stacked: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for record in records:
        try:
            for name, arrays in stacked.items():
                arrays.append(_array(record[f"{name}.npy"]))
                if arrays[-1].shape != arrays[0].shape:
                    raise ValueError(f"its {name} has another shape than the first record's")
        except blocks.MALFORMED as error:
            raise _damaged(record, error) from error
    targets = {}
    for name, arrays in stacked.items():
        values = np.stack(arrays)
        if values.dtype == np.float64:  # as when one export has ints and another floats
            joined = {name: ColumnType.of(values)}
            for record, array in zip(records, arrays, strict=True):
                check_joining({name: array}, joined, f"record {_name(record)}")
            values = values.astype(np.float32)
        targets[served_name(name)] = values
    return targets


def _array(value: Any) -> np.ndarray:
    """Return a record's .npy member as an array, whether or not WebDataset has decoded it."""
    if isinstance(value, bytes):
        return np.lib.format.read_array(io.BytesIO(value), allow_pickle=False)
    return np.asarray(value)


def _sent(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device. On CUDA the host does not wait for the copy."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _name(record: Record) -> str:
    return f"{record.get('__key__', '?')} of {record.get('__url__', 'the pipeline')}"


def _damaged(record: Record, error: Exception) -> DataError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else error
    return DataError(
        f"Record {_name(record)} is damaged: {reason}. "
        "Check the dataset with `board-loader verify`."
    )
