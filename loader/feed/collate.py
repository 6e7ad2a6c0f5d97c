"""`collate`: records from a WebDataset pipeline of the user's own → one batch on the device."""

import dataclasses
import functools
import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loader.batch import Batch
from loader.encodings.boards import Boards
from loader.encodings.encoding import DTYPES, Target, checked_device, checked_target
from loader.encodings.history import stack_planes
from loader.errors import DataError, UsageError, one_of
from loader.feed.device import DeviceAssembler
from loader.games import BLACK, WHITE
from loader.positions import BOARDS, Positions
from loader.shards import blocks

Record = Mapping[str, Any]


def collate(
    records: Iterable[Record],
    device: torch.device | str | int = "cpu",
    *,
    dtype: torch.dtype = torch.float32,
) -> Batch:
    """Copy raw history to `device`, and encode it there as planes, by equality and stack.

    Call it in the training process.

    Args:
        records: Decoded or not: the blocks of a dataset's shards, or the single positions that
            `board-loader export --format webdataset` writes. The batch holds all their positions.
    """
    one_of("dtype", dtype, DTYPES)
    listed = list(records) if isinstance(records, Iterable) else []
    if not listed or not all(isinstance(record, Mapping) for record in listed):
        raise UsageError(
            "collate takes a list of one or more records, each a dict as WebDataset yields it. "
            "Group them with .batched(n, collation_fn=list), or pass [record]."
        )
    if all(blocks.META in record for record in listed):
        batch = _boards_of_blocks(listed, checked_device(device))
    elif all("history.npy" in record for record in listed):
        batch = _boards_of_positions(listed, checked_device(device))
    else:
        raise UsageError(
            f"The records must all be blocks (with {blocks.META}) or all single positions (with "
            f"history.npy). The first has {', '.join(map(str, listed[0]))}."
        )
    return dataclasses.replace(batch, inputs=stack_planes(batch.inputs, batch.to_play).to(dtype))


def _boards_of_blocks(records: list[Record], device: torch.device) -> Batch:
    games, tables = set(), []
    for record in records:
        try:
            meta = record[blocks.META]
            meta = json.loads(meta) if isinstance(meta, bytes | str) else meta
            arrays = {name: _array(record[f"{name}.npy"]) for name in meta["stored"]}
            game, table = blocks.from_record(meta, arrays)
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(record, error) from error
        games.add(game)
        tables.append(table.with_columns(index=meta["first"] + np.arange(len(table))))
    if len(games) > 1:
        raise UsageError(f"The records mix {' and '.join(sorted(map(str, games)))}.")
    table = Positions.concat(tables)
    table = table.with_columns(
        depth=np.minimum(table["depth"], BOARDS - 1), mask=np.array(True), symmetry=np.array(0)
    )
    assembler = _assembler(checked_target(games.pop(), device).resolved())
    return assembler.receive(assembler.send(table))


@functools.cache
def _assembler(target: Target) -> DeviceAssembler:
    """Kept, since copying its tables to the device makes the host wait."""
    return DeviceAssembler(Boards().bound(target))


def _boards_of_positions(records: list[Record], device: torch.device) -> Batch:
    boards: np.ndarray = np.empty(0, np.int8)
    numbers = np.empty((3, len(records)), np.int64)
    for i, record in enumerate(records):
        try:
            history = _array(record["history.npy"])[:BOARDS]
            if i == 0:
                boards = np.zeros((len(records), BOARDS, *history.shape[-1:] * 2), np.int8)
            if history.shape[1:] != boards.shape[2:] or not len(history):
                raise ValueError(
                    f"its history is {history.shape}, not (T, {boards.shape[2]}, {boards.shape[2]})"
                )
            boards[i, : len(history)] = history
            key = str(record.get("__key__", "")).rpartition("/")[2]
            to_play = int(record["to_play.cls"])
            if to_play not in (BLACK, WHITE):
                raise ValueError(f"to_play is {to_play}, not 1 or -1")
            numbers[:, i] = to_play, int(record["move.cls"]), int(key) if key.isdecimal() else -1
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise _damaged(record, error) from error
    if boards.min() < WHITE or boards.max() > BLACK:
        wrong = ((boards < WHITE) | (boards > BLACK)).any(axis=(1, 2, 3)).argmax()
        raise _damaged(records[wrong], ValueError("a cell is not 0, 1 or -1"))
    side, move, index = _sent(numbers, device)
    return Batch(
        inputs=_sent(boards, device),
        move=move,
        to_play=side,
        outcome=torch.zeros_like(move, dtype=torch.float32),
        has_outcome=torch.zeros_like(move, dtype=torch.bool),
        mask=torch.ones_like(move, dtype=torch.bool),
        index=index,
    )


def _array(value: Any) -> np.ndarray:
    if isinstance(value, bytes):
        return np.lib.format.read_array(io.BytesIO(value), allow_pickle=False)
    return np.asarray(value)


def _sent(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _damaged(record: Record, error: Exception) -> DataError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else error
    return DataError(
        f"Record {record.get('__key__', '?')} of {record.get('__url__', 'the pipeline')} is "
        f"damaged: {reason}. Check the dataset with `board-loader verify`."
    )
