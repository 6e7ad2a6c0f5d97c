"""The commands that read a dataset: info, show, verify and export."""

import json
from typing import TYPE_CHECKING, Any

from loader.cli.common import Command
from loader.errors import DataError, printable
from loader.progress import size_text
from loader.storage import locate, require_writable

if TYPE_CHECKING:
    from loader.dataset.snapshot import Snapshot

_MOST_SOURCES = 10  # that `info` lists


def register(command: Command) -> None:
    add = command("info", "Describe a dataset.", info).add_argument
    add("dataset", metavar="DATASET")
    add("--json", action="store_true", dest="as_json", help="print JSON")
    add("--png", metavar="FILE", help="draw the label heat map and the histograms")

    add = command("show", "Show one position, and where it came from.", show).add_argument
    add("dataset", metavar="DATASET")
    add("index", type=int, metavar="INDEX", help="as in batch.index")
    add("--split", default="train", help="default: train")
    add("--png", metavar="FILE", help="draw it beside its 17 planes")

    add = command("verify", "Check every byte of a dataset.", verify).add_argument
    add("dataset", metavar="DATASET")

    add = command("export", "Write a dataset in a form for other tools.", export).add_argument
    add("dataset", metavar="DATASET")
    add("out", metavar="OUT", help="a new or empty folder, or a new .parquet file")
    add("--format", choices=["webdataset", "parquet"], required=True, dest="form")


def info(dataset: str, as_json: bool, png: str | None) -> None:
    from loader.cli.pictures import dataset_picture
    from loader.conversion.summary import count_rows, table
    from loader.dataset.inspection import take_survey

    snapshot = _open(dataset)
    game, positions, counts = snapshot.game, snapshot.split_sizes, snapshot.counts
    rejects = list(map(str, snapshot.reject_files))
    survey, total = take_survey(snapshot), snapshot.positions
    stones = survey.stone_range()
    sampled = f" (in a sample of {survey.positions:,})" if survey.positions < total else ""
    shares = {"outcome": survey.outcomes, "rule": survey.rules, "source": survey.sources}
    if png:
        _save(png, dataset_picture(survey, game, f"{total:,} positions of {game}{sampled}"))
    if as_json:
        facts: dict[str, Any] = {"game": game.name, "board_size": game.size, "positions": positions}
        facts |= counts | {"bytes": snapshot.bytes, "rejects": rejects, "commit": snapshot.commit}
        facts |= {f"by_{name}": dict(counter.most_common()) for name, counter in shares.items()}
        print(json.dumps(facts | {"stones": stones | {"sampled": survey.positions}}, indent=2))
        return
    rows = count_rows(positions, counts, ", ".join(rejects))
    rows["stones"] = (
        f"{stones['mean']:.1f} a position, from {stones['min']} to {stones['max']}{sampled}"
    )
    rows["bytes"] = f"{size_text(snapshot.bytes)}, {snapshot.bytes / max(total, 1):.1f} a position"
    if snapshot.manifest.log:
        rows["commits"] = f"{snapshot.commit:,}"
    for name in ("outcome", "rule"):
        if shares[name]:
            listed = (
                f"{what} {n / survey.positions:.1%}" for what, n in shares[name].most_common()
            )
            rows[name] = ", ".join(listed) + ", for the side to move" * (name == "outcome")
    print(table(f"{snapshot.root} ({game})", rows))
    largest = survey.sources.most_common(_MOST_SOURCES)
    if rest := survey.positions - sum(count for _, count in largest):
        largest.append((f"{len(survey.sources) - len(largest):,} others", rest))
    for number, (source, count) in enumerate(largest):
        print(
            f"  {'' if number else 'source':<14}{count / survey.positions:6.1%} {printable(source)}"
        )


def show(dataset: str, index: int, split: str, png: str | None) -> None:
    from loader.cli.diagram import SIDES, diagram, policy_marks
    from loader.cli.pictures import position_picture
    from loader.dataset.layouts import boards, known_boards
    from loader.dataset.origins import Tracer
    from loader.dataset.policy import dense_policy
    from loader.games import rules_of
    from loader.games.gomoku import Rule

    opened = _open(dataset).split(split)
    game, position = opened.game, opened.read_position(index)
    history = boards(position, game)[0, : known_boards(position)[0]]
    to_play, move = (int(position[name][0]) for name in ("to_play", "move"))
    rules = rules_of(game)
    label, cells = rules.move_name(move, to_play), rules.move_cells(move, to_play)
    title = f"{split} {index}: {SIDES[to_play]} to play, label {label}"
    policy = dense_policy(position, game.num_moves)[0] if "policy" in position.columns else None
    percentages = {} if policy is None else policy_marks(policy, game, to_play)
    if png:
        _save(png, position_picture(history, to_play, cells, game, title, percentages))

    print(f"{title}\n{diagram(history, game, dict.fromkeys(cells, '*'))}")
    print("X is Black, O White, * the label. Recent moves are numbered, the latest highest.")
    if policy is not None:
        print(f"The policy, in per cent:\n{diagram(history[:1], game, percentages)}")
        best = [int(each) for each in (-policy).argsort(kind="stable")[:8] if policy[each]]
        print(", ".join(f"{rules.move_name(each, to_play)} {policy[each]:.1%}" for each in best))

    outcome, result = float(position["outcome"][0]), "unknown"
    if position["has_outcome"][0]:
        winner = SIDES[to_play if outcome > 0 else -to_play]
        result = f"{winner} wins" if outcome else "a draw"
        result += f" ({outcome:.2f} for the side to move)" * (abs(outcome) not in (0, 1))
    facts = {"outcome": result, "batch.move": move, "known boards": len(history)}
    facts |= {name: position[name][0] for name in position.extras if name != "policy"}
    if "rule" in facts:
        facts["rule"] = Rule(position["rule"][0]).name.lower()
    print(printable(", ".join(f"{name}: {value!s}" for name, value in facts.items())))
    source = Tracer(opened).source(index, position)
    print(printable(f"source: {source or 'none is recorded in this dataset'}"))


def verify(dataset: str) -> None:
    from loader.dataset.inspection import find_damage

    snapshot = _open(dataset)
    if damage := find_damage(snapshot, shown=True):
        raise DataError(*damage)
    size = f"{snapshot.positions:,} positions, {size_text(snapshot.bytes)}"
    size += f", {snapshot.commit:,} commits" * bool(snapshot.manifest.log)
    print(f"{printable(snapshot.root)} is whole: {size}.")


def export(dataset: str, out: str, form: str) -> None:
    from loader.dataset.export import export as write

    folder, snapshot = require_writable(locate(out), "a destination"), _open(dataset)
    files = write(snapshot, folder, form, shown=True)
    where = f"{printable(folder)}, in {files:,} file{'s' * (files != 1)}"
    print(f"Wrote {snapshot.positions:,} positions to {where}.")


def _open(dataset: str) -> "Snapshot":
    from loader.dataset.snapshot import Snapshot

    return Snapshot.open(locate(dataset))


def _save(file: str, picture: bytes) -> None:
    require_writable(locate(file), "a picture's file").replace(picture)
