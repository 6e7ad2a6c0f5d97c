"""Bringing equal boards together: to drop duplicates, and to keep each board in one split.

A board is known by a 128-bit hash of its canonical image, which is the one of its symmetric images
with the least hash. Five billion boards then collide with a chance below 1 in 10^18. Observations
stand for the board where they were given in its place.

A held-out position whose board also occurs in `train` *leaks*, and is moved there.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy import uint64

from loader.compiled import copy_items, kernel
from loader.conversion import exchange
from loader.conversion.exchange import BUCKET_SHIFT, Piece
from loader.conversion.numbering import NUMBERS, Corpus
from loader.conversion.options import BuildOptions
from loader.conversion.runner import Call, Runner, Task, run_all
from loader.conversion.summary import MOVED
from loader.errors import UsageError
from loader.games import Game
from loader.hashing import derive_key, hash_all, keyed_hash
from loader.table.layouts import history_bits
from loader.table.observations import observed
from loader.table.positions import Positions
from loader.table.schema import Turns, column, flag_of, relative_width, stored_name
from loader.table.turning import entry_places, renumbered

_MOST_SYMMETRIES = 256  # A position's is one byte.
_AT_ONCE = 2048  # positions whose history_bits fit the processor's cache

# A board and a side to move, with a part of the corpus in which they are held out.
_LEAK = np.dtype([("part", np.int32), ("high", np.uint64), ("low", np.uint64), ("black", np.bool_)])


@dataclass(frozen=True)
class Deduplication:
    parts: list[Piece]  # the positions to keep; once prepared, with the scratch columns `NUMBERS`
    split_sizes: tuple[int, int]  # train and val
    counts: dict[str, int]


def deduplicate(
    runner: Runner, corpus: Corpus, options: BuildOptions, shown: bool
) -> Deduplication:
    has_both_splits = 0 < corpus.held_out < corpus.positions
    if options.dedup == "none" and not (options.holdout or has_both_splits):
        sizes = (corpus.positions - corpus.held_out, corpus.held_out)
        return Deduplication(corpus.parts, sizes, {})

    # Two images have the same canonical one only if the symmetries include all their combinations.
    game = corpus.game.with_closed_symmetries(_MOST_SYMMETRIES)
    if not game and (options.dedup == "symmetry" or options.holdout_by == "position"):
        raise UsageError(
            f"The symmetries of {corpus.game} combine to over {_MOST_SYMMETRIES}, which is too "
            "many to find mirror images by. Use --dedup exact, and --holdout-by game."
        )
    game, width = game or corpus.game, corpus.width
    buckets = math.ceil(corpus.positions * width / exchange.TASK_POSITIONS)
    route = functools.partial(_route, game, options, buckets)
    numbered = [
        part.then(functools.partial(_from_part, number)) for number, part in enumerate(corpus.parts)
    ]
    gathered = exchange.exchange(runner, numbered, route, buckets, width, "hashing", shown)
    calls = [Call(_count, (options,), [p.handle for p in parts]) for parts in gathered if parts]
    results = run_all(runner, calls, "comparing", shown)
    totals: Counter[str] = Counter()
    for result in results:
        totals.update(result.returned)
    sizes = (totals.pop("train"), totals.pop("val"))

    if options.dedup != "none":
        parts = [Piece(r.outputs[0], r.returned["train"] + r.returned["val"]) for r in results]
    else:
        parts = corpus.parts
        if options.holdout_by == "position":
            split_by_board = functools.partial(_split_by_board, game, options)
            parts = [part.then(split_by_board) for part in parts]
        # Copies were merged on their way, so the parts as they were read are told what to move.
        leaks = np.concatenate([runner.fetch(r.outputs[0]).view(_LEAK) for r in results])
        leaks = leaks[np.argsort(leaks["part"])]
        by_part = np.split(leaks, leaks["part"].searchsorted(range(1, len(corpus.parts))))
        parts = [
            part.then(functools.partial(_move_to_train, game, options, its)) if len(its) else part
            for part, its in zip(parts, by_part, strict=True)
        ]
    return Deduplication(parts, sizes, dict(totals))


def _from_part(number: int, table: Positions) -> Positions:
    return table.with_scratch(part=np.full(len(table), number, np.int32))


def _with_hashes(game: Game, options: BuildOptions, table: Positions) -> Positions:
    """Add the scratch columns by which positions are compared.

    `high` and `low` are the halves of the board's hash. `symmetry` leads to its canonical image,
    and `label` is the move there. `targets` is a hash of what else must be equal, if anything.
    """
    stones = hash_all(np.arange(4 * game.layer_cells), derive_key("stones")).reshape(2, 2, -1)
    maps = game.orientations(with_views=False)
    hashes = np.ascontiguousarray(stones[..., maps.cells[0].T])  # (half, colour, cell, symmetry)
    compared = _compared_columns(table, game, options) if options.dedup != "none" else []
    found, targets = [], []
    at_once = math.ceil(_AT_ONCE / relative_width(table.types))
    for start in range(0, len(table), at_once):
        part = table.slice(start, start + at_once)
        bits = history_bits(part, game)
        sides, moves, of_inputs = part["to_play"], part["move"], _of_inputs(part, game, hashes)
        found.append(_canonical(bits, sides, moves, hashes, of_inputs, game.move_maps))
        if any(map(_turns, compared)):
            part = renumbered(part, maps, found[-1][2])
        if compared:
            targets.append(_hash_columns(part, compared))
    high, low, symmetry, label = map(np.concatenate, zip(*found, strict=True))
    table = table.with_scratch(high=high, low=low, symmetry=symmetry, label=label)
    if compared:
        table = table.with_scratch(targets=np.concatenate(targets))
    if options.holdout_by == "position":
        held_out = hash_all(low, derive_key("holdout")) < uint64(options.holdout_threshold)
        if options.is_holdout_inherited:  # What a source has held out stays so.
            held_out |= table.scratch["split"] == 1
        table = table.with_scratch(split=held_out.view(np.uint8))
    return table


def _of_inputs(table: Positions, game: Game, hashes: np.ndarray) -> np.ndarray:
    """uint64 (n, half, symmetry): the hash of each image of any observations. Else n is 0."""
    if not (seen := observed(table.types, game)):
        return np.empty((0, 2, len(game.cell_maps)), np.uint64)
    values = seen.values(table).astype(np.float32) + 0  # Adding 0 turns −0 into 0.
    cells = game.num_cells if seen.is_on_board else 1
    return _hash_images(values.view(np.uint32).reshape(len(table), -1, cells), hashes)


def _compared_columns(table: Positions, game: Game, options: BuildOptions) -> list[str]:
    """Those that must be equal in duplicates: all extras but those about players and records."""
    of_records = [extra.name for extra in options.extras if extra.is_about_the_record(game)]
    ignored = {*game.player_extras, *map(stored_name, of_records)}
    ignored |= set(map(flag_of, ignored))
    names = [name for name in table.extras if name not in ignored and table.columns[name].ndim]
    names += [name for name in ("legal_bits", "legal_moves") if name in table.columns]
    return ["outcome", *sorted(names)] if names or table["outcome"].dtype.kind == "f" else []


def _turns(name: str) -> bool:
    described = column(name)
    by_move = described.holds_moves or described.move_bits or described.indexed_by
    return bool(by_move) or described.turns is not Turns.NO


def _hash_columns(table: Positions, names: list[str]) -> np.ndarray:
    """uint64 (n,): a hash of these columns. The order of a ragged one's entries is ignored."""
    hashes = np.zeros(len(table), np.uint64)
    for name in names:
        values, described = table[name], column(name)
        if values.dtype.kind == "f":
            values = (values.astype(np.float64) + 0).view(np.int64)  # Adding 0 turns −0 into 0.
        entries = hash_all(values.astype(np.int64).ravel(), derive_key(name))
        if described.lengths:
            moves = described.indexed_by or name
            places = entry_places(table, moves)[1].astype(np.int64) << 16 | table[moves]
            ends = table.offsets(described.lengths)
        else:
            width = len(entries) // len(table)
            places, ends = np.tile(np.arange(width), len(table)), width * np.arange(len(table) + 1)
        entries = hash_all(entries + places.view(np.uint64), derive_key("places"))
        hashes += np.diff(np.append(uint64(0), np.cumsum(entries))[ends])
    return hashes


def _split_by_board(game: Game, options: BuildOptions, table: Positions) -> Positions:
    return _with_hashes(game, options, table).keep_scratch(*NUMBERS)


def _move_to_train(
    game: Game, options: BuildOptions, leaks: np.ndarray, table: Positions
) -> Positions:
    """Move the table's held-out positions that have the board of one of the _LEAK (m,) `leaks`."""
    rows = np.flatnonzero(table.scratch["split"])
    held_out = _with_hashes(game, options, table.take(rows))
    both = np.concatenate([leaks, _as_leaks(held_out, part=0)])
    board, _ = _number_keys(both["high"].copy(), both["low"].copy(), both["black"].astype(np.int64))
    split = table.scratch["split"].copy()
    split[rows[np.isin(board[len(leaks) :], board[: len(leaks)], kind="table")]] = 0
    return table.with_scratch(split=split)


def _as_leaks(table: Positions, part: np.ndarray | int) -> np.ndarray:
    leaks = np.empty(len(table), _LEAK)
    leaks["high"], leaks["low"] = table.scratch["high"], table.scratch["low"]
    leaks["part"], leaks["black"] = part, table["to_play"] > 0
    return leaks


def _route(game: Game, options: BuildOptions, buckets: int, table: Positions) -> Positions:
    """Give each position a `sort_key` that sends all images of a board to one bucket."""
    table = _with_hashes(game, options, table).with_scratch(copies=np.ones(len(table), np.int64))
    # Merging copies before they travel keeps a very common board from swelling its bucket.
    table = _distinct(table, options)
    bucket = (table.scratch["low"] % uint64(buckets)).astype(np.int64)
    return table.with_scratch(sort_key=bucket << BUCKET_SHIFT)


def _count(options: BuildOptions, *parts: Positions) -> Task:
    """Count what one bucket keeps. Yields those positions with --dedup, and otherwise the leaks."""

    def kept(table: Positions) -> np.ndarray:
        """int64 (n,): how many positions each row stands for."""
        return table.scratch["copies"] if options.dedup == "none" else np.ones(len(table), np.int64)

    table = _distinct(Positions.concat(parts), options)
    held_out = table.scratch["split"] == 1
    image, _ = _groups(table, table["to_play"] > 0)
    is_leak = held_out & np.isin(image, image[~held_out], kind="table")
    leaks = table.take(np.flatnonzero(is_leak))
    counts = {MOVED: kept(leaks).sum()} if options.holdout or held_out.any() else {}
    if len(leaks):
        table = _distinct(table.with_scratch(split=(held_out & ~is_leak).view(np.uint8)), options)
        held_out = table.scratch["split"] == 1
    counts |= {"train": kept(table)[~held_out].sum(), "val": kept(table)[held_out].sum()}

    symmetry, label = _symmetry_and_label(table, options)
    board, _ = _groups(table, symmetry, table["to_play"] > 0)
    labelled, _ = _groups(table, symmetry, table["to_play"] > 0, label)
    one_of_each = np.unique(labelled, return_index=True)[1]
    counts["boards_with_several_labels"] = (np.bincount(board[one_of_each]) > 1).sum()

    if MOVED in counts:  # Counted afresh, these show what the moves have left of the leak.
        is_black = table["to_play"] > 0
        exact, _ = _groups(table, table.scratch["symmetry"], is_black)
        image, _ = _groups(table, is_black)
        val_boards = np.flatnonzero(held_out)[np.unique(exact[held_out], return_index=True)[1]]
        counts["val_boards"] = len(val_boards)
        for name, key in (("val_boards_in_train", exact), ("val_boards_mirrored_in_train", image)):
            counts[name] = np.isin(key[val_boards], key[~held_out], kind="table").sum()
    if options.dedup == "none":
        yield _as_leaks(leaks, leaks.scratch["part"]).view(np.uint8)
    else:
        yield table.keep_scratch(*NUMBERS)
    return {name: int(count) for name, count in counts.items()}


def _symmetry_and_label(table: Positions, options: BuildOptions) -> tuple[np.ndarray, np.ndarray]:
    """Both (n,): what must be equal in duplicates, besides the canonical board."""
    if options.dedup == "symmetry":
        return np.zeros(len(table), np.uint8), table.scratch["label"]
    return table.scratch["symmetry"], table["move"]


def _distinct(table: Positions, options: BuildOptions) -> Positions:
    """Merge the duplicates within each split, and add up their `copies`.

    The one that stays has the longest history, and among those the least ordinal.
    """
    symmetry, label = _symmetry_and_label(table, options)
    # 1 for a loss, 2 for a draw, 3 for a win, and 0 if it is not known.
    result = np.where(table["has_outcome"], np.sign(table["outcome"]).astype(np.int8) + 2, 0)
    samples = table
    if "targets" in table.scratch:
        samples = table.with_scratch(high=table.scratch["high"] ^ table.scratch["targets"])
    split = table.scratch["split"]
    if options.dedup == "none":  # Every part that holds out a board must learn whether it leaks.
        split = split * (table.scratch["part"] + 1)
    group, groups = _groups(samples, symmetry, split, table["to_play"] > 0, result, label)
    rank = (255 - table["depth"].astype(np.int64)) << BUCKET_SHIFT | table.scratch["ordinal"]
    best = np.full(groups, np.iinfo(np.int64).max)
    copies = np.zeros(groups, np.int64)
    np.minimum.at(best, group, rank)
    np.add.at(copies, group, table.scratch["copies"])
    rows = np.flatnonzero(rank == best[group])
    return table.take(rows).with_scratch(copies=copies[group[rows]])


def _groups(table: Positions, *small_columns: np.ndarray) -> tuple[np.ndarray, int]:
    """Group the rows that have the same canonical board, and equal values in these columns.

    Returns each row's group as int64 (n,), and how many there are.
    """
    tag = np.zeros(len(table), np.int64)
    for values in small_columns:  # A part has up to 31 bits, a label 15, and the others 11 in all.
        tag = tag * (int(values.max(initial=0)) + 1) + values
    group, groups = _number_keys(table.scratch["high"], table.scratch["low"], tag)
    return group, groups


@kernel
def _number_keys(high: np.ndarray, low: np.ndarray, tag: np.ndarray) -> tuple[np.ndarray, int]:
    """`_groups` by a hash table with linear probing."""
    slots = 2
    while slots < 2 * len(tag):
        slots *= 2
    first_row = np.full(slots, -1, np.int32)
    group = np.empty(len(tag), np.int64)
    groups = 0
    for row in range(len(tag)):
        slot = np.int64(keyed_hash(tag[row], high[row]) >> uint64(1)) & (slots - 1)
        while True:
            other = first_row[slot]
            if other < 0:
                first_row[slot] = row
                group[row] = groups
                groups += 1
                break
            if high[other] == high[row] and low[other] == low[row] and tag[other] == tag[row]:
                group[row] = group[other]
                break
            slot = (slot + 1) & (slots - 1)
    return group, groups


@kernel
def _hash_images(values: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """`_of_inputs` for (n, planes, cells) values. All of a cell's count as one kind of stone."""
    images = np.zeros((len(values), 2, hashes.shape[3]), np.uint64)
    stones = np.empty(values.shape[2], np.uint64)
    for i in range(len(values)):
        for half in range(2):
            stones[:] = hashes[half, 1, 0, 0]
            for plane in range(values.shape[1]):
                for cell in range(len(stones)):
                    stones[cell] = keyed_hash(values[i, plane, cell], stones[cell])
            for cell in range(len(stones)):
                for s in range(hashes.shape[3]):
                    images[i, half, s] ^= keyed_hash(stones[cell], hashes[half, 0, cell, s])
    return images


@kernel
def _canonical(
    bits: np.ndarray,
    to_play: np.ndarray,
    move: np.ndarray,
    hashes: np.ndarray,
    of_inputs: np.ndarray,
    move_maps: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For uint8 (n, 2, K·H·W) history bits: `high`, `low`, `symmetry` and `label`, each (n,).

    An image's hash is the XOR of its stones' `hashes`, uint64 (half, colour, cell, symmetry), and
    of its entry in `of_inputs`, if there are observations.
    """
    n, symmetries = len(bits), len(move_maps)
    high, low = np.empty(n, np.uint64), np.empty(n, np.uint64)
    symmetry, label = np.empty(n, np.uint8), np.empty(n, np.uint16)
    images = np.empty((2, symmetries), np.uint64)
    for i in range(n):
        images[:] = 0
        if len(of_inputs):
            copy_items(images.ravel(), 0, of_inputs.ravel(), i * images.size, images.size)
        for side in range(2):
            colour = side if to_play[i] > 0 else 1 - side
            for cell in range(bits.shape[2]):
                if bits[i, side, cell] & 1:
                    for s in range(symmetries):
                        images[0, s] ^= hashes[0, colour, cell, s]
                        images[1, s] ^= hashes[1, colour, cell, s]
        best = np.argmin(images[0])
        high[i], low[i] = images[0, best], images[1, best]
        symmetry[i] = best
        # A symmetric board has several routes to its canonical image; the least label stands.
        label[i] = move_maps[best, move[i]]
        for s in range(symmetries):
            if images[0, s] == high[i]:
                label[i] = min(label[i], move_maps[s, move[i]])
    return high, low, symmetry, label
