"""What users wrote, such as a file's name, stays text in errors and warnings."""

import pickle

import pytest
import torch

import loader
from loader.cli import main, report_errors
from loader.errors import warn

NAME, SPELT = "a\nerror: forged\x1b[2J", r"a\nerror: forged\x1b[2J"


@pytest.mark.parametrize("kind", [loader.UsageError, loader.DataError, loader.LoaderWarning])
def test_each_argument_is_one_line_even_after_pickling(kind):
    error = kind(f"{NAME} is bad.", "Mend it.")
    assert str(error) == str(pickle.loads(pickle.dumps(error))) == f"{SPELT} is bad.\nMend it."


def test_the_library_spells_out_a_name(tmp_path):
    with pytest.raises(loader.LoaderError) as caught:
        loader.Feed(tmp_path / NAME, 1)
    assert SPELT in str(caught.value)


def test_a_bad_row_takes_one_line_and_the_verdict_another(tmp_path, capsys):
    (tmp_path / NAME).write_text("h8_h7:a1\nh8_h8:a1\n")
    assert main(["convert", str(tmp_path / NAME), str(tmp_path / "out"), "--workers=0"]) == 3
    row, verdict = (line for line in capsys.readouterr().err.split("\n") if "error: " in line)
    assert SPELT in row
    assert verdict.startswith("error: 1 of 2 rows are bad")


def test_warnings_system_errors_and_usage_errors(tmp_path, capsys):
    report_errors(lambda: warn(NAME))
    report_errors((tmp_path / NAME).rmdir)
    with pytest.raises(SystemExit):
        main(["verify", "shards", NAME])
    assert capsys.readouterr().err.count(SPELT) == 3


def test_a_traceback_from_a_dataloader_worker_keeps_its_lines():
    def fail(_):
        raise loader.DataError(NAME)

    batches = iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=fail))
    with pytest.raises(loader.DataError) as caught:
        next(batches)
    assert not list(batches)  # This ends the worker. Left to the collector, that takes 5 s.
    assert f"\nloader.errors.DataError: {SPELT}\n" in str(caught.value)
