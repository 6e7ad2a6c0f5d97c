"""Every backend serves every column that a dataset may have, in `Feed` and in `collate`."""

import importlib.util
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import loader
from loader.table import schema
from loader.table.schema import FLOATS, INDICES, NUMBERS, SIGNED, Column, Role
from tests import reference
from tests.helpers import EXACTLY, TRITON, assert_same, first_block, records, whole, write_dataset

# A kernel that differs from the torch backend is replaced by it, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")

SIZE = 6
BACKENDS = [{"backend": "numba"}, {"backend": "torch"}]
BACKENDS += [TRITON] if importlib.util.find_spec("triton") else []


def every_way(path):
    """The whole dataset in stored order, by each route to a batch."""
    for options in BACKENDS:
        yield whole(path, **options).to("cpu")
        yield loader.collate(records(path), **options).to("cpu")


def values_of(dtype, shape):
    limits = {"max_value": 2**63 - 1} if dtype == "uint64" else None
    if dtype == "float64":  # Larger ones are infinite in a batch's float32.
        limits = {"min_value": -1e38, "max_value": 1e38}
    return arrays(dtype, shape, elements=limits, fill=st.nothing())


def served(values, dtype=None):
    """By way of Python's own numbers, so that no cast of the product's is trusted."""
    kind = {"b": torch.bool, "f": torch.float32}.get(values.dtype.kind, torch.int64)
    return torch.tensor(
        values.tolist() if values.ndim else [values.item()] * SIZE, dtype=dtype or kind
    )


@pytest.mark.slow
@settings(max_examples=8)
@given(st.data())
def test_every_dtype(dataset, data):
    warnings.filterwarnings("ignore", "The extra .* was stored")  # A large float64 is whole.
    game, table = first_block(dataset)
    table, draw = table.slice(0, SIZE), data.draw
    shapes = st.sampled_from([(SIZE,), (SIZE, 3), (SIZE, 2, 2), ()])
    extras = {dtype: draw(values_of(dtype, draw(shapes))) for dtype in NUMBERS}
    constants = [values for values in extras.values() if not values.ndim]
    assume(not any(map(np.isnan, constants)))  # JSON has no NaN, so a constant cannot be one.
    outcome = draw(values_of(draw(st.sampled_from([*FLOATS, "int8"])), (SIZE,)))
    labels = {
        "move": table["move"].astype(draw(st.sampled_from(INDICES))),
        "to_play": table["to_play"].astype(draw(st.sampled_from(SIGNED))),
    }
    with tempfile.TemporaryDirectory() as folder:
        table = table.with_columns(outcome=outcome, **labels, **extras)
        batches = list(every_way(write_dataset(Path(folder), game, table, block=4)))
    expected = {name: served(values) for name, values in extras.items()}
    for batch in batches:
        torch.testing.assert_close({k: batch.extras[k] for k in extras}, expected, **EXACTLY)
        torch.testing.assert_close(batch.outcome, served(outcome, torch.float32), **EXACTLY)
    assert_same(batches, [batches[0]] * len(batches))


def test_extras_may_have_the_names_that_the_feed_uses_itself(dataset, tmp_path):
    game, table = first_block(dataset)
    names = ("index", "mask", "symmetry", "numbers")
    extras = dict.fromkeys(names, np.full(SIZE, 40_000, np.uint16))
    table = table.slice(0, SIZE).with_columns(outcome=np.full(SIZE, 0.6, np.float32), **extras)
    for batch in every_way(write_dataset(tmp_path, game, table)):
        assert [batch.extras[name].tolist() for name in names] == [[40_000] * SIZE] * len(names)
        assert batch.index.tolist() == list(range(SIZE))
        assert batch.outcome.tolist() == pytest.approx([0.6] * SIZE)


@pytest.mark.parametrize("options", BACKENDS, ids=lambda options: options["backend"])
def test_new_columns_are_ragged_and_turn_with_the_board(dataset, tmp_path, monkeypatch, options):
    sparse = {"lengths": "candidates", "dtypes": INDICES}
    for name, described in {
        "reply": Column(dtypes=INDICES, holds_moves=True),
        "candidates": Column(Role.INTERNAL, INDICES),
        "candidate": Column(Role.INTERNAL, holds_moves=True, **sparse),
        "visits": Column(indexed_by="candidate", **sparse),
    }.items():
        monkeypatch.setitem(schema.COLUMNS, name, described)
    (game, table), random = first_block(dataset), np.random.default_rng(0)
    moves = [random.choice(225, i % 7, replace=False) for i in range(len(table))]
    visits = [random.integers(1, 60_000, len(each)) for each in moves]
    table = table.with_columns(
        reply=random.integers(0, 225, len(table), np.uint8),
        candidates=np.array([len(each) for each in moves], np.uint8),
        candidate=np.concatenate(moves).astype(np.uint8),
        visits=np.concatenate(visits).astype(np.uint16),
    )
    plain = whole(write_dataset(tmp_path, game, table, block=16))
    feed = loader.Feed(tmp_path, 25, augment=True, **options)
    for batch in (batch.to("cpu") for batch in feed):
        assert set(batch.extras) == {"rule", "reply", "visits", "symmetry"}
        for row, index in enumerate(batch.index.tolist()):
            dense = np.zeros(225, int)
            dense[moves[index]] = visits[index]
            allowed = zip(
                reference.images(plain.inputs[index].numpy()),
                reference.images(dense.reshape(15, 15)),
                reference.move_images(int(table["reply"][index])),
                strict=True,
            )
            found = (batch.inputs[row], batch.extras["visits"][row].view(15, 15))
            found += (batch.extras["reply"][row],)
            assert any(all(map(np.array_equal, found, image)) for image in allowed)


def changed(values, value):
    values = values.copy()
    values.flat[0] = value
    return values


@pytest.mark.parametrize(
    ("name", "column", "change"),
    [
        ("gomoku", "cells", lambda values: changed(values, 400)),
        ("gomoku", "cells", lambda values: values[:-1]),
        ("gomoku", "count", lambda values: changed(values, values[0] + 1)),
        ("gomoku", "move", lambda values: changed(values, 400)),
        ("gomoku", "to_play", lambda values: changed(values, 0)),
        ("gomoku", "has_outcome", lambda values: changed(values.view("u1"), 2).view(bool)),
        ("go", "cells", lambda values: changed(values, 81 | 1 << 11)),
        ("go", "cells", lambda values: changed(values, 8 << 11)),
        ("go", "board", lambda values: values[:, :-2].copy()),
        ("go", "board", lambda values: values | np.eye(22, dtype=np.uint8)[10] << 1),
        ("go", "board", lambda values: values | 1),
    ],
)
def test_a_malformed_block_with_a_right_checksum_is_refused(
    played, tmp_path, monkeypatch, name, column, change
):
    game, table = first_block(played[name].dataset)
    table = table.with_columns(**{column: change(table[column])})
    monkeypatch.setattr(type(table), "slice", lambda table, *_: table)  # It would mend some.
    write_dataset(tmp_path, game, table)
    monkeypatch.undo()
    for options in BACKENDS:
        with pytest.raises(loader.DataError, match=r"train-000000\.tar is damaged.*malformed"):
            next(iter(loader.Feed(tmp_path, 8, **options)))
        with pytest.raises(loader.DataError, match="damaged"):
            loader.collate(records(tmp_path), **options)
