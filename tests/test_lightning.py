"""The guide's Lightning recipe, which has no hooks, stopped and resumed."""

import os

import pytest
from torch.utils.data import DataLoader

import loader
from tests.helpers import indices
from tests.test_docs import examples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

EPOCHS, STEPS = 3, 3
BY_STEPS = {"max_epochs": -1, "max_steps": EPOCHS * STEPS}


@pytest.fixture
def fit(dataset, tmp_path, monkeypatch):
    """Trains the recipe's model, and returns the indices of each step."""
    import lightning

    monkeypatch.chdir(tmp_path)
    os.symlink(dataset, "shards")
    scope = {}
    exec(examples("docs/training.md", "Frameworks")[0].partition("lightning.Trainer(")[0], scope)

    def run(checkpoint=None, batch_size=100, validates=False, workers=None, **options):
        class Recording(scope["Model"]):
            def train_dataloader(self):
                feed = loader.Feed("shards", batch_size, epoch_size=250)
                return feed if workers is None else DataLoader(feed, None, num_workers=workers)

            def training_step(self, batch):
                steps.append(batch.index.tolist())
                return super().training_step(batch)

        if validates:
            Recording.val_dataloader = lambda self: loader.Feed("shards", 50, epoch_size=150)
            Recording.validation_step = lambda self, batch: None
        steps = []
        options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(**{"max_epochs": EPOCHS, "accelerator": "cpu"} | options)
        trainer.fit(Recording(), ckpt_path=checkpoint)
        return steps

    return run


def epochs(batch_size=100, steps=None):
    feed = loader.Feed("shards", batch_size, epoch_size=250)
    return [step for _ in range(EPOCHS) for step in indices(feed)[:steps]]


def saver(**options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    return ModelCheckpoint(".", "{step}", save_top_k=-1, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validates": True},
        BY_STEPS,
        BY_STEPS | {"validates": True},
        {"limit_train_batches": 1},
        {"limit_train_batches": 2},
        {"reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("every", [None, 1], ids=["epoch", "step"])
def test_a_run_that_is_stopped_at_any_checkpoint(fit, tmp_path, every, options):
    def ends_a_limited_epoch(step):
        """Its state is from the middle of the feed's epoch, and the resumed run finishes that."""
        return every and step % options.get("limit_train_batches", step + 1) == 0

    unbroken = fit(callbacks=saver(every_n_train_steps=every), **options)
    assert unbroken == epochs(steps=options.get("limit_train_batches"))
    checkpoints = list(tmp_path.glob("step=*.ckpt"))
    assert len(checkpoints) == (len(unbroken) if every else EPOCHS)
    for file in checkpoints:
        step = int(file.stem.removeprefix("step="))
        if step < len(unbroken) and not ends_a_limited_epoch(step):
            assert fit(file, enable_checkpointing=False, **options) == unbroken[step:], step


@pytest.mark.parametrize("every", [None, 1], ids=["epoch", "step"])
def test_a_run_that_is_stopped_twice(fit, tmp_path, every):
    """After the first stop, Lightning's count of epochs is one ahead."""
    unbroken = fit(callbacks=saver(), **BY_STEPS)
    first = (tmp_path / "step=3.ckpt").rename(tmp_path / "first")
    for file in tmp_path.glob("step=*.ckpt"):
        file.unlink()
    fit(first, callbacks=saver(every_n_train_steps=every), **BY_STEPS)
    steps = {int(file.stem.removeprefix("step=")) for file in tmp_path.glob("step=?.ckpt")}
    assert {4, 6} <= steps
    for step in steps - {len(unbroken)}:
        assert fit(f"step={step}.ckpt", enable_checkpointing=False, **BY_STEPS) == unbroken[step:]


@pytest.mark.parametrize("steps", [1, 2, 4, 5])
def test_a_run_that_reached_max_steps_is_made_longer(fit, tmp_path, steps):
    done = fit(max_epochs=-1, max_steps=steps)
    (file,) = tmp_path.glob("checkpoints/*.ckpt")
    assert done + fit(file, enable_checkpointing=False, **BY_STEPS) == epochs()


@pytest.mark.parametrize("workers", [0, 2])
def test_through_a_dataloader_which_passes_on_no_epoch(fit, tmp_path, workers):
    options = {"workers": workers, "enable_checkpointing": False}
    reloaded = fit(reload_dataloaders_every_n_epochs=1, **options)
    # Lightning then starts workers twice an epoch, which passes over one. None may come twice.
    assert len({tuple(step) for step in reloaded}) == EPOCHS * STEPS
    done = fit(max_epochs=1, workers=workers)
    (file,) = tmp_path.glob("checkpoints/*.ckpt")
    assert done + fit(file, **options) == epochs()


def test_the_default_checkpoint_with_another_batch_size(fit, tmp_path):
    fit(max_epochs=1)
    (file,) = tmp_path.glob("checkpoints/*.ckpt")
    assert fit(file, 50, enable_checkpointing=False) == epochs(50)[5:]
