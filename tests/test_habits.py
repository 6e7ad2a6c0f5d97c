"""What PyTorch users expect of a batch and a feed."""

import collections
import dataclasses

import pytest
import torch
from torch.utils import _pytree
from torch.utils.data import default_convert

import loader
from loader.cli import main
from tests.helpers import FIELDS, ROWS, assert_same, convert
from tests.servers import torchrun


@pytest.fixture
def batch(dataset):
    return list(loader.Feed(dataset, 4096, legal=True, pad_last=True))[-1]


def test_slicing_and_masking(batch):
    real = batch[batch.mask]
    assert (len(real.move), len(real.legal), real.mask.all()) == (ROWS - 4096, ROWS - 4096, True)
    assert torch.equal(batch[2:9:3].inputs, batch.inputs[[2, 5, 8]])
    assert_same([batch[5], batch[[5, -1]][1]], [batch[5:6], batch[-1:]])
    with pytest.raises(IndexError, match="4096 samples"):
        batch[4096]
    with pytest.raises(loader.UsageError, match=r"batch\.inputs"):
        batch["inputs"]


def test_it_is_still_no_sequence_to_frameworks(batch):
    assert (
        [field.name for field in dataclasses.fields(batch)]
        == list(vars(batch))
        == [*FIELDS, "extras"]
    )
    assert default_convert(batch) is batch
    assert bool(batch)
    for use in (iter, len):
        with pytest.raises(TypeError):
            use(batch)


def test_it_is_a_pytree(batch):
    assert len(_pytree.tree_leaves(batch)) == len(FIELDS) + len(batch.extras)
    assert_same([_pytree.tree_map(lambda tensor: tensor[:3], batch)], [batch[:3]])
    compiled = torch.compile(
        lambda b: b.legal.sum() + b.weight.sum(), backend="eager", fullgraph=True
    )
    assert compiled(batch) == batch.legal.sum() + ROWS - 4096


def test_its_repr_is_short(batch):
    assert len(repr(batch).splitlines()) == 4
    assert all(fact in repr(batch) for fact in ("float32 (4096, 17, 15, 15)", "legal (4096, 225)"))


def test_an_absent_attribute_says_how_to_get_it(dataset):
    batch = next(iter(loader.Feed(dataset, 2)))
    for name, remedy in {"legal": "legal=True", "policy": "add_game", "dataset": "mixture"}.items():
        assert not hasattr(batch, name)
        with pytest.raises(loader.UsageError, match=remedy):
            getattr(batch, name)


def test_encode_takes_a_deque():
    history = loader.history_from_moves("h8_h7_a1")
    assert torch.equal(loader.encode(collections.deque(history, 8), -1), loader.encode(history, -1))


def test_show_draws_go_as_its_players_do_and_gives_the_outcome(tmp_path, capsys):
    (tmp_path / "a.sgf").write_text("(;SZ[5]RE[W+R]AB[aa];B[])")
    convert(tmp_path / "a.sgf", tmp_path / "out")
    main(["show", str(tmp_path / "out"), "0"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith("label pass")
    assert lines[2].split()[:2] == ["1", "X"]  # SGF's aa is at the top left.
    assert "outcome: White wins" in lines[-2]


@pytest.mark.cluster
def test_the_wrong_ways_of_accelerate_fail_with_the_remedy(dataset, tmp_path):
    (tmp_path / "wrong.py").write_text("""
import sys, loader
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
accelerator = Accelerator(cpu=True)
for sent, options in [
    (False, {"batch_size": None}),
    (False, {"batch_size": 1, "collate_fn": lambda batches: batches[0]}),
    (False, {"batch_size": 1, "collate_fn": lambda batches: batches[0], "num_workers": 1}),
    (True, {"batch_size": None}),
    (True, {"batch_size": None, "collate_fn": vars}),
]:
    wrapped = DataLoader(loader.Feed(sys.argv[1], 100), **options)
    try:
        next(iter(prepare_data_loader(wrapped, "cpu", put_on_device=True, dispatch_batches=sent)))
    except loader.UsageError as error:
        sys.stdout.write(f"{'prepare(feed)' in str(error)} ")
""")
    assert torchrun([tmp_path / "wrong.py"], dataset, agents=1).split() == ["True"] * 10
