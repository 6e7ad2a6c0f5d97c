"""The examples in the docs, run as they stand."""

import re
import subprocess
import sys

import pytest

import loader
from tests.helpers import ROOT, convert
from tests.servers import torchrun


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def sizes(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return convert(corpus, "shards", holdout=0.3).positions


def test_the_readme(sizes):
    import torch

    seen = []
    layer = torch.nn.Linear(17 * 225, 225)
    scope = {"model": lambda inputs: seen.append(len(inputs)) or layer(inputs.flatten(1))}
    for example in examples("README.md"):
        seen.clear()
        exec(example.replace('"cuda"', '"cpu"'), scope)
        assert sum(seen) >= sizes["train"]


def test_the_encodings_page(played, tmp_path, monkeypatch):
    monkeypatch.chdir(played["breakthrough"].dataset.parent)
    scope = {}
    for example in examples("docs/encodings.md"):
        exec(example, scope)
    assert scope["hidden"].shape == (256, 320)


@pytest.mark.parametrize("number", [0, 1])
def test_the_torchrun_recipes(sizes, tmp_path, number):
    script = tmp_path / "recipe.py"
    script.write_text(
        f"import os; os.chdir({str(tmp_path)!r})\n{examples('docs/recipes.md')[number]}"
    )
    assert f"on {sizes['val']} positions" in torchrun([script], agents=1)


def test_the_lightning_recipe(sizes, tmp_path):
    (tmp_path / "recipe.py").write_text(examples("docs/recipes.md")[2])
    done = subprocess.run(
        [sys.executable, "recipe.py"], capture_output=True, text=True, timeout=200
    )
    assert f"trained on {2 * sizes['train']} positions" in done.stdout, done.stderr
    assert "repeated" not in done.stderr


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_recipe_resumes(sizes):
    import lightning

    scope = {}

    def fit(checkpoint=None, batch_size=256, **options):
        recipe = examples("docs/recipes.md")[2].replace("256", str(batch_size))
        exec(recipe.partition("lightning.Trainer(")[0], scope)

        class Recording(scope["Model"]):
            def training_step(self, batch):
                steps.append(batch.index.tolist())
                return super().training_step(batch)

        steps = []
        trainer = lightning.Trainer(max_epochs=2, logger=False, accelerator="cpu", **options)
        trainer.fit(Recording(), ckpt_path=checkpoint)
        return steps

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        ".", "{step}", every_n_train_steps=1, save_top_k=-1
    )
    unbroken = fit(callbacks=saver)
    for step in (3, len(unbroken) // 2, len(unbroken) // 2 + 1):
        assert fit(f"step={step}.ckpt", enable_checkpointing=False) == unbroken[step:]

    at_the_end = lightning.pytorch.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    fit(callbacks=at_the_end)
    for size in (100, 700):
        whole_run = fit(batch_size=size, enable_checkpointing=False)
        resumed = fit("epoch=0.ckpt", size, enable_checkpointing=False)
        assert resumed == whole_run[len(whole_run) // 2 :]


def test_every_public_name_exists_and_is_documented():
    text = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    for name in loader.__all__:
        assert getattr(loader, name).__doc__
        assert name in text
