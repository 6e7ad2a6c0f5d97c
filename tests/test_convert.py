"""What a conversion writes: the same bytes every time, cleaned as asked."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

import loader
from loader.cli import main
from loader.conversion.sources import Item, split_into_tasks
from tests import reference
from tests.helpers import ROWS, cli, convert, expected_samples, files, samples, small_shards


def write_rows(file, rows):
    file.parent.mkdir(exist_ok=True)
    spelt = ["_".join(map(reference.name, moves)) + ":" + reference.name(m) for moves, m in rows]
    file.write_text("\n".join([*spelt, ""]))
    return file


def board(sample):
    return sample[0][:225]


def canonical(sample):
    images = reference.images(np.frombuffer(board(sample), np.int8).reshape(15, 15))
    return min(zip((i.tobytes() for i in images), reference.move_images(sample[1]), strict=True))


@pytest.mark.parametrize("options", [{}, {"dedup": "symmetry", "holdout": 0.3}])
def test_bytes_depend_on_neither_tasks_nor_paths(corpus, tmp_path, options):
    for number, folder in enumerate(sorted(corpus.iterdir(), reverse=True)):
        if folder.is_dir():
            shutil.copytree(folder, tmp_path / "moved" / f"{number:04d}")
    with small_shards(task=10**6, fan_out=32):
        convert(corpus, tmp_path / "a", **options)
    with small_shards(task=300, fan_out=2):
        convert(tmp_path / "moved", tmp_path / "b", **options)
    assert files(tmp_path / "a") == files(tmp_path / "b")


@pytest.mark.cluster
def test_bytes_do_not_depend_on_workers(corpus, tmp_path):
    convert(corpus, tmp_path / "none", dedup="exact", holdout=0.2)
    done = cli("convert", corpus, tmp_path / "ray", "--workers=2", "--dedup=exact", "--holdout=.2")
    assert done.returncode == 0, done.stderr
    assert files(tmp_path / "ray") == files(tmp_path / "none")
    for fact in ("files", "rows read     6,000", "kept", "set aside", "history  100.0%", "time"):
        assert fact in done.stdout
    assert "reading: 100%" in done.stderr
    assert "\r" not in done.stderr


def test_the_seed_changes_the_order_but_not_the_splits(corpus, tmp_path):
    for seed in (0, 1):
        convert(corpus, tmp_path / str(seed), seed=seed, holdout=0.3)
    assert samples(tmp_path / "0", "val") == samples(tmp_path / "1", "val")
    assert list(samples(tmp_path / "0")) != list(samples(tmp_path / "1"))


@pytest.fixture(scope="module")
def repetitive(games, tmp_path_factory):
    """Rows with copies, mirror images, other orders and other labels, in 40 files."""
    random, rows = np.random.default_rng(0), [((), 0), ((), 224), ((112, 96), 1), ((112, 96), 15)]
    for pick in random.integers(0, 300, 1996):
        moves, label = games[pick * 7]
        symmetry = random.integers(3)
        moves = tuple(reference.move_images(move)[symmetry] for move in moves)
        label = reference.move_images(label)[symmetry] if random.random() < 0.9 else 14
        if label not in moves:
            rows.append((moves if random.random() < 0.5 else moves[2:] + moves[:2], label))
    folder = tmp_path_factory.mktemp("repetitive")
    return rows, [write_rows(folder / f"{n}.txt", rows[n::40]) for n in range(40)]


@pytest.mark.parametrize(
    ("dedup", "key"),
    [("exact", lambda sample: (board(sample), sample[1])), ("symmetry", canonical)],
)
def test_dedup_keeps_one_of_each(repetitive, tmp_path, dedup, key):
    rows, sources = repetitive
    with small_shards():
        summary = convert(sources, tmp_path, dedup=dedup)
    everything, kept = expected_samples(rows), samples(tmp_path)
    distinct = set(map(key, everything))
    assert Counter(map(key, kept.elements())) == Counter(distinct)
    assert kept.keys() <= everything.keys()
    assert summary.duplicates_removed == len(rows) - len(distinct) > 0
    labels = Counter(board for board, _ in distinct)
    assert summary.counts["boards_with_several_labels"] == sum(n > 1 for n in labels.values()) > 0


def test_dedup_prefers_known_history(corpus, games, tmp_path):
    (tmp_path / "flat").write_text("".join(reference.row(*row) + "\n" for row in games))
    summary = convert([tmp_path / "flat", corpus], tmp_path / "out", dedup="exact")
    assert summary.full_history == summary.positions["train"] <= ROWS


def test_holdout_by_position_parts_mirror_images_too(repetitive, tmp_path):
    rows, sources = repetitive
    with small_shards():
        summary = convert(sources, tmp_path, holdout=0.3, holdout_by="position")
    train, val = samples(tmp_path), samples(tmp_path, "val")
    assert train + val == expected_samples(rows)
    assert not {canonical(s)[0] for s in train} & {canonical(s)[0] for s in val}
    assert 0.2 < val.total() / len(rows) < 0.4
    assert summary.counts["val_boards_mirrored_in_train"] == 0


def test_an_empty_split_suggests_the_remedy(tree_file, tmp_path):
    with pytest.raises(loader.UsageError, match="--holdout-by position"):
        convert(tree_file, tmp_path / "out", holdout=0.1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "option",
    [{"workers": -1}, {"seed": 1.5}, {"dedup": "yes"}, {"holdout": 10}, {"max_bad": float("nan")}],
)
def test_bad_options(corpus, tmp_path, option):
    with pytest.raises(loader.UsageError, match=next(iter(option))):
        convert(corpus, tmp_path, **option)


def test_info(corpus, tmp_path, capsys):
    (tmp_path / "bad").write_text("h8:a1\n")
    summary = convert([corpus, tmp_path / "bad"], tmp_path / "out", dedup="exact", holdout=0.3)
    assert main(["info", f"{tmp_path}/out", "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert info["positions"] == summary.positions
    assert (info["rows_read"], info["rejected"]) == (ROWS + 1, 1)
    assert info["duplicates_removed"] == ROWS - sum(summary.positions.values())
    assert main(["info", f"{tmp_path}/out"]) == 0
    assert "6,001" in capsys.readouterr().out


def test_work_is_shared_out_by_bytes():
    sizes = [170] * 3000 + [2 << 20] * 100 + [2 << 30]
    items = [Item(0, f"{number:04d}", size) for number, size in enumerate(sizes)]
    first, *others = (list(run) for run, _ in split_into_tasks(items, workers=4))
    assert first == items[-1:]
    assert [item for run in others for item in run] == items[:-1]
    weights = [sum(item.weight for item in run) for run in others[:-1]]
    assert len(weights) > 2
    assert max(weights) < 1.1 * min(weights)


@pytest.mark.slow
def test_exit_codes(corpus, tmp_path):
    (tmp_path / "file").touch()
    assert cli("convert", tmp_path / "absent", tmp_path / "out").returncode == 2
    assert cli("info", tmp_path / "absent").returncode == 2
    assert cli("convert", tmp_path / "file", tmp_path / "out", "--workers=0").returncode == 3
    assert cli("convert", corpus, tmp_path / "file/out", "--workers=0").returncode == 4
