"""The records of `export --format webdataset`, one for each position → one batch."""

import numpy as np
import torch
from torch import Tensor

from loader.batching.batch import Batch
from loader.batching.encode import inputs_of_boards, unnamed_game
from loader.batching.encoder import shared_encoder
from loader.batching.live import needed_by
from loader.batching.options import Options
from loader.batching.records import Record, as_array, as_json, damaged, name_of
from loader.dataset import blocks
from loader.encodings.observations import Observations
from loader.errors import UsageError, check_int
from loader.games import BLACK, WHITE
from loader.games.game import MAX_PIECE_KINDS
from loader.table.observations import Observed
from loader.table.schema import HISTORY_LENGTH, INPUTS, TARGETS, ColumnType, served_name
from loader.table.whole_numbers import check_joining


def collate_positions(records: list[Record], options: Options) -> Batch:
    """Stack exported positions. They hold whole boards, so no backend is needed."""
    if options.augment or options.legal or options.pad_to:
        raise UsageError(
            "An exported position does not say what its game's moves are, so augment, legal and "
            "pad_to cannot be given for it. Read the dataset's own shards."
        )
    kinds, extras = _contents(records[0])
    wrong_cell = ValueError("a cell is not 0, 1 or -1" if kinds == 1 else "a cell holds no piece")
    boards: np.ndarray = np.empty(0, np.int8)  # (B, 8, H, W), once the first record has shown that
    numbers = np.empty((3, len(records)), np.int64)  # each record's side to move, label and index
    for i, record in enumerate(records):
        try:
            history = as_array(record["history.npy"])[:HISTORY_LENGTH]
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
            raise damaged(record, error) from error
    # Boards that came as int8 are checked only here, all at once, which is quicker.
    if boards.min() < -kinds or boards.max() > kinds:
        wrong = ((boards < -kinds) | (boards > kinds)).any(axis=(1, 2, 3)).argmax()
        raise damaged(records[wrong], wrong_cell)
    encoder = shared_encoder(options, unnamed_game(*boards.shape[2:], kinds))
    device = options.device
    side, move, index = _sent(numbers, device)
    arrays = _targets(records, extras)
    targets = {name: _sent(array, device) for name, array in arrays.items()}
    needed = needed_by(encoder, side, targets)
    if INPUTS in arrays:
        seen = Observed(INPUTS, arrays[INPUTS].shape[1:], arrays[INPUTS].dtype.name, False)
        encoding = Observations(encoder.bound(), seen)
        inputs = encoding.from_planes(encoding.cast({INPUTS: targets.pop(INPUTS)}), needed)
    else:
        inputs = inputs_of_boards(encoder, _sent(boards, device), side, needed)
    return Batch(
        inputs=inputs,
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
        contents = as_json(record.get(blocks.CONTENTS, {}))
        kinds = check_int("piece_kinds", contents.get("piece_kinds", 1), 1, MAX_PIECE_KINDS)
        return kinds, list(contents.get("extras", ()))
    except blocks.MALFORMED as error:
        raise damaged(record, error) from error


def _targets(records: list[Record], extras: list[str]) -> dict[str, np.ndarray]:
    """Stack the extras, and any outcomes, observations and targets, as (B, ...) arrays."""
    keys = {key for record in records for key in record}
    names = [name for name in ("outcome", "has_outcome", INPUTS, *TARGETS) if f"{name}.npy" in keys]
    names += extras
    stacked: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for record in records:
        try:
            for name, arrays in stacked.items():
                arrays.append(as_array(record[f"{name}.npy"]))
                if arrays[-1].shape != arrays[0].shape:
                    raise ValueError(f"its {name} has another shape than the first record's")
        except blocks.MALFORMED as error:
            raise damaged(record, error) from error
    targets = {}
    for name, arrays in stacked.items():
        values = np.stack(arrays)
        if values.dtype == np.float64:  # as when one export has ints and another floats
            joined = {name: ColumnType.of(values)}
            for record, array in zip(records, arrays, strict=True):
                check_joining({name: array}, joined, f"record {name_of(record)}")
            values = values.astype(np.float32)
        targets[served_name(name)] = values
    return targets


def _sent(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device. On CUDA the host does not wait for the copy."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
