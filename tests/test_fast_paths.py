"""Kernels that work on many items at once, at the sizes where their pieces do not come out even."""

import ctypes
import mmap

import numba
import numpy as np
import pytest
import torch

import loader
from loader.batching.gather import BLOCK_KEY, Segment, gather, shuffled
from loader.bench.workloads import Workloads
from loader.compiled import intrinsics, stream_bits
from loader.encodings.base import OutputSpec
from loader.encodings.buffers import Buffers
from loader.encodings.planes import Planes
from loader.games import BLACK, WHITE, Go
from loader.games.go_legal import legal_moves
from loader.table import turning
from loader.table.addresses import Slots, as_blocks, take_runs
from loader.table.layouts import stone_bits_of
from loader.table.positions import Positions
from tests.own_games import ODD, random_game, write


@pytest.mark.parametrize("most_picked", [0, 512])  # Each processor uses just one of them.
@pytest.mark.parametrize("layers", [1, 2])
def test_bits_are_unpacked_alike_singly_and_in_vectors(monkeypatch, most_picked, layers):
    monkeypatch.setattr(turning, "_MOST_PICKED", most_picked)
    chance, count = np.random.default_rng(0), 40
    for items in (1, 7, 63, 64, 65, 362, 511, 512, 513):
        maps = np.argsort(chance.random((2, 3, items))).astype(np.int16)
        density = np.linspace(0, 1, count)[:, None, None]
        flags = chance.random((count, layers, -(-items // 8) * 8)) < density  # also past the end
        ones = chance.integers(1, 256, count, np.uint8)
        to_play = chance.choice([BLACK, WHITE], count)
        symmetry = chance.integers(0, 3, count, np.uint8)
        expected = np.empty((count, layers, items), np.uint8)
        for i, side in enumerate((to_play == WHITE).astype(int)):
            movers_first = flags[i, ::-1] if side else flags[i]
            expected[i][:, maps[side, symmetry[i]]] = movers_first[:, :items] * ones[i]
        bits = np.packbits(flags, 2, "little")
        assert np.array_equal(turning.unpacked(bits, ones, to_play, symmetry, maps), expected)


@pytest.mark.parametrize("has_avx512", [False, True])  # Any processor can run both forms.
def test_a_word_becomes_values_of_every_width(monkeypatch, has_avx512):
    monkeypatch.setattr(intrinsics, "HAS_AVX512", has_avx512)
    monkeypatch.setattr(intrinsics, "_VECTOR_BYTES", 64 if has_avx512 else 32)
    stream = numba.njit(lambda values, word, one: stream_bits(values, 0, word, one))
    for dtype in map(np.dtype, ("int8", "int16", "int32", "int64")):
        for flags in (*np.eye(64, dtype=bool), *~np.eye(64, dtype=bool)):
            values = Buffers().take((64,), dtype)
            stream(values, np.packbits(flags, bitorder="little").view(np.uint64)[0], dtype.type(-3))
            assert np.array_equal(values, -3 * flags)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("size", [2, 3, 8, 15])
def test_streamed_planes_equal_torchs_in_every_batch_of_a_group(size, channels_last):
    output = OutputSpec(Go.describe(size), torch.device("cpu"), torch.float32, channels_last)
    planes, chance = Planes().bound(output), np.random.default_rng(0)
    for batch in (1, 3, 64, 101):
        history = chance.integers(0, 256, (3 * batch, 2, size * size), np.uint8)
        to_play = chance.choice([BLACK, WHITE], len(history))
        expected = planes.on_device(torch.from_numpy(history), torch.from_numpy(to_play), {})
        assert torch.equal(torch.cat(planes.batches_on_host(history, to_play, {}, batch)), expected)


def go_move_is_legal(board, before, point):
    """The mover's stones are 1 and the opponent's -1, on boards with a border of 2."""

    def around(cell):
        return [(cell[0] + y, cell[1] + x) for y, x in ((0, 1), (1, 0), (0, -1), (-1, 0))]

    def dead_group(cell):
        group = [cell]
        for stone in group:
            group += [n for n in around(stone) if after[n] == after[cell] and n not in group]
        return [] if any(after[n] == 0 for stone in group for n in around(stone)) else group

    after = board.copy()
    after[point] = 1
    is_surrounded = all(after[n] in (-1, 2) for n in around(point))
    captured = {stone for n in around(point) if after[n] == -1 for stone in dead_group(n)}
    for stone in captured:
        after[stone] = 0
    is_ko = is_surrounded and len(captured) == 1 and np.array_equal(after, before)
    return not (is_ko or dead_group(point))


@pytest.mark.parametrize("size", [2, 5, 8, 9, 19])
def test_go_positions_that_are_settled_together_do_not_affect_each_other(size):
    chance, count = np.random.default_rng(size), 70
    boards = chance.choice([-1, 0, 1], (count, 2, size, size), p=[0.45, 0.17, 0.38])
    for now, before in boards:  # Put a ko in a corner, which half of the time was just taken.
        if size > 2:
            now[0, :3], now[1, :2] = (0, -1, 1), (-1, 1)
            now[2, 0] = 0
            before[:] = now
            before[0, :2] = 1, chance.choice([0, 1])
    history = np.stack([boards[:, 0] == s for s in (1, -1)], 1).astype(np.uint8)
    history |= np.stack([boards[:, 1] == s for s in (1, -1)], 1).astype(np.uint8) << 1
    words = legal_moves(stone_bits_of(history.reshape(count, 2, -1), 2), size)
    legal = np.unpackbits(words.view(np.uint8), 1, size * size + 1, "little")
    for (now, before), found in zip(boards, legal, strict=True):
        now, before = (np.pad(board, 1, constant_values=2) for board in (now, before))
        points = [(y + 1, x + 1) for y, x in np.ndindex(size, size)]
        expected = [now[p] == 0 and go_move_is_legal(now, before, p) for p in points]
        assert found.tolist() == [*expected, True]


@pytest.mark.parametrize("width", [1, 3, 4, 20, 100, 300])
def test_runs_are_taken_right_up_to_memory_that_cannot_be_read(width):
    """A short copy reads past its end. The page after these rows would end the process."""
    page, rows = mmap.PAGESIZE, 12
    memory = np.frombuffer(mmap.mmap(-1, 2 * page), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + page)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(page), 0) == 0
    chance = np.random.default_rng(width)
    values = memory[page - rows * width : page]
    values[:] = chance.integers(0, 256, len(values))
    count = np.array([0, 2 * width] + [width] * (rows - 3) + [0], np.uint16)
    wide, cells = values.reshape(rows, width), values[width:]
    table = Positions({"count": count, "cells": cells, "wide": wide})
    slots, order = Slots(table.types), chance.permutation(rows)
    blocks = as_blocks(table, slots, np.array([5, rows - 5]))
    ragged = np.split(cells, count.cumsum()[:-1])

    def check(taken, order):
        assert np.array_equal(taken["wide"], wide[order])
        assert np.array_equal(taken["cells"], np.concatenate([ragged[row] for row in order]))

    in_second, ones = (order >= 5).astype(np.int64), np.ones(rows, np.int64)
    check(take_runs(blocks, slots, in_second, order - 5 * in_second, ones), order)
    check(table.take(order), order)
    keys = np.zeros(2, BLOCK_KEY)
    keys["first"], keys["is_shuffled"], keys["row_key"], keys["symmetries"] = [0, 5], True, 7, 1
    mixed = gather(Segment.of_all_rows(shuffled(blocks, keys, slots), keys), slots)
    assert sorted(mixed.scratch["index"]) == list(range(rows)) != list(mixed.scratch["index"])
    check(mixed, mixed.scratch["index"])


def test_more_entries_than_offsets_can_count_are_refused():
    counts = {"count": np.zeros(2, np.uint8), "next_policy_count": np.full(2, 2**30, np.uint32)}
    table = Positions(counts | {"next_policy_steps": np.zeros(0, np.uint8)})
    with pytest.raises(loader.UsageError, match="2,147,483,648 entries"):
        as_blocks(table, Slots(table.types))


def test_a_side_that_no_writer_stores_moves_nothing_off_the_board():
    maps = np.tile(np.arange(81, dtype=np.int16), (2, 1, 1))
    moves, sides = np.full((4, 1), 80, np.uint8), np.array([[0], [2], [100], [-128]], np.int8)
    assert turning._turned(moves, sides, np.zeros(4, np.uint8), maps).tolist() == [[0], *[[80]] * 3]


def test_the_benchmark_counts_only_the_columns_that_go_to_a_device(tmp_path):
    games = [random_game(ODD, 30, seed) for seed in range(3)]
    write(tmp_path / "with", ODD.spec, games)
    write(tmp_path / "without", ODD.spec, [game | {"legal": None} for game in games])
    with_legal, without = (Workloads(str(tmp_path / name)) for name in ("with", "without"))
    assert with_legal.device_bytes() == without.device_bytes()
