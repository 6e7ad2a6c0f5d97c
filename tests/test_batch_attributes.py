"""What is assigned to a batch is an extra, and goes wherever the batch goes."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch.utils import _pytree

import loader

NAMES = ["policy", "value", "has_value", "weight", "legal", "dataset", "advantage"]
COPIES = {
    "to": lambda batch: batch.to("cpu"),
    "pytree": lambda batch: _pytree.tree_map(torch.clone, batch),
    "replace": lambda batch: dataclasses.replace(batch, move=batch.move + 1),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
}


@pytest.fixture
def batch():
    """Four synthetic samples, which have a value and a komi."""
    return loader.Batch(
        inputs=torch.zeros(4, 17, 3, 3),
        move=torch.arange(4),
        to_play=torch.ones(4, dtype=torch.int64),
        outcome=torch.zeros(4),
        has_outcome=torch.zeros(4, dtype=torch.bool),
        mask=torch.ones(4, dtype=torch.bool),
        index=torch.arange(4),
        extras={"value": torch.zeros(4), "komi": torch.full((4,), 7.0)},
    )


@pytest.fixture
def rows():
    return torch.tensor([2.0, 3.0, 5.0, 7.0])


@pytest.mark.parametrize("name", NAMES)
def test_it_is_stored_as_the_extra_and_sliced(batch, rows, name):
    setattr(batch, name, rows)
    assert getattr(batch[:2], name).tolist() == [2, 3]
    assert getattr(batch[rows > 4], name).tolist() == [5, 7]
    assert getattr(batch, name) is batch.extras[name] is rows
    assert name in repr(batch) and name in dir(batch)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("way", COPIES)
def test_a_copy_has_it_and_goes_its_own_way(batch, rows, name, way):
    setattr(batch, name, rows)
    other = COPIES[way](batch)
    assert getattr(other[1:], name).tolist() == [3, 5, 7]
    setattr(other, name, -rows)
    del other.komi
    assert getattr(batch, name) is rows and "komi" in batch.extras
    assert other.extras[name].tolist() == [-2, -3, -5, -7] and "komi" not in other.extras


@pytest.mark.parametrize("name", NAMES)
def test_it_is_moved_and_pinned(batch, rows, name, monkeypatch):
    setattr(batch, name, rows)
    assert getattr(batch.to("meta"), name).is_meta
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: t.flip(0))  # Pinning needs a GPU.
    assert torch.equal(getattr(batch.pin_memory(), name), rows.flip(0))


def test_the_attribute_and_the_extra_never_differ(batch, rows):
    batch.weight *= 2  # from the default of 1
    assert batch.extras["weight"].tolist() == [2] * 4
    batch.extras["weight"] = rows
    assert batch.weight is rows
    del batch.weight
    assert batch.weight.tolist() == [1] * 4


def test_a_compiled_function_reads_and_assigns(batch, rows):
    def step(batch):
        batch.value = batch.weight * batch.advantage
        batch.bonus = batch.value + batch.komi
        return batch[:2].bonus, batch

    compiled = torch.compile(step, backend="eager", fullgraph=True)
    for scale in (1, 2):
        batch.weight, batch.advantage = rows, torch.full((4,), float(scale))
        before = copy.copy(batch)
        bonus, returned = compiled(batch)
        assert bonus.tolist() == [2 * scale + 7, 3 * scale + 7]
        assert torch.equal(returned.extras["value"], rows * scale)
        assert torch.equal(batch.extras["bonus"], rows * scale + 7)
        assert not torch.equal(before.value, batch.value)


@pytest.mark.parametrize("name", ["weight", "advantage"])
@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (3, "of type int"),
        ([1, 2, 3, 4], "of type list"),
        (torch.ones(4).numpy(), "of type ndarray"),
        (torch.tensor(3.0), r"of shape \(\)"),
        (torch.ones(9, 4), r"of shape \(9, 4\)"),
    ],
)
def test_what_could_not_be_sliced_is_refused_at_once(batch, name, value, shown):
    with pytest.raises(loader.UsageError, match=rf"batch\.{name} .* 4 samples.*{shown}"):
        setattr(batch, name, value)
    assert list(batch.extras) == ["value", "komi"]


def test_a_method_is_not_replaced_and_a_misspelt_name_is_explained(batch, rows):
    with pytest.raises(loader.UsageError, match=r"batch\.to .* another name"):
        batch.to = rows
    with pytest.raises(AttributeError, match=r"no kommi.*value, komi"):
        _ = batch.kommi
    with pytest.raises(AttributeError, match="kommi"):
        del batch.kommi
