"""The commands that read a dataset: info, show, verify and export."""

import functools
import json
from collections import Counter
from typing import TYPE_CHECKING, Any

from loader.cli.common import Command
from loader.errors import DataError, UsageError, printable
from loader.progress import size_text
from loader.storage import locate, require_writable

if TYPE_CHECKING:
    from loader.dataset.inspection import Survey
    from loader.dataset.snapshot import Snapshot
    from loader.games import Rules
    from loader.table.positions import Positions

_MOST_SOURCES = 10  # how many sources `info` lists
_MOST_POLICY_MOVES = 8  # how many of the policy's moves `show` lists
_MOST_VALUES = 8  # Of a larger extra, `show` gives only the shape.


def register(command: Command) -> None:
    add = command("info", "Describe a dataset.", info).add_argument
    add("dataset", metavar="DATASET")
    add("--json", action="store_true", dest="as_json", help="print JSON")
    add("--png", metavar="FILE", help="draw the label heat map and the histograms")

    add = command("show", "Show one position, and where it came from.", show).add_argument
    add("dataset", metavar="DATASET")
    add("index", type=int, metavar="INDEX", help="as in batch.index")
    add("--split", default="train", help="default: train")
    add("--png", metavar="FILE", help="draw it beside its planes")

    add = command("verify", "Check every byte of a dataset.", verify).add_argument
    add("dataset", metavar="DATASET")

    add = command("export", "Write a dataset in a form for other tools.", export).add_argument
    add("dataset", metavar="DATASET")
    add("out", metavar="OUT", help="a new or empty folder, or a new .parquet file")
    add("--format", choices=["webdataset", "parquet"], required=True, dest="form")


def info(dataset: str, as_json: bool, png: str | None) -> None:
    """Print a dataset's sizes and counts, and the shares of a sample of its positions."""
    from loader.cli.pictures import dataset_picture
    from loader.conversion.summary import table
    from loader.dataset.inspection import take_survey

    snapshot = _open(dataset)
    survey = take_survey(snapshot)
    if png:
        title = (
            f"{snapshot.positions:,} positions of {snapshot.game}{_sample_note(snapshot, survey)}"
        )
        _save(png, dataset_picture(survey, snapshot.game, title))
    if as_json:
        print(json.dumps(_info_json(snapshot, survey), indent=2))
    else:
        print(table(f"{snapshot.root} ({snapshot.game})", _info_rows(snapshot, survey)))
        _print_sources(survey)


def _sample_note(snapshot: "Snapshot", survey: "Survey") -> str:
    """Return the words that mark a figure as from a sample, or "" if all positions were read."""
    if survey.positions < snapshot.positions:
        return f" (in a sample of {survey.positions:,})"
    return ""


def _info_json(snapshot: "Snapshot", survey: "Survey") -> dict[str, Any]:
    return {
        "game": snapshot.game.name,
        "board_size": snapshot.game.board_size,
        "board_shape": snapshot.game.shape,
        "extras": _extras(snapshot),
        "observations": _observations(snapshot),
        "positions": snapshot.split_sizes,
        **snapshot.counts,
        "bytes": snapshot.bytes,
        "rejects": [str(file) for file in snapshot.reject_files],
        "commit": snapshot.commit,
        "pruned": {name: snapshot.manifest.pruned_positions(name) for name in snapshot.split_sizes},
        "by_outcome": dict(survey.outcomes.most_common()),
        "by_rule": dict(survey.rules.most_common()),
        "by_source": dict(survey.sources.most_common()),
        "stones": survey.stone_range() | {"sampled": survey.positions},
    }


def _extras(snapshot: "Snapshot") -> dict[str, dict[str, Any]]:
    """Return the stored dtype and shape of each extra, and what it turns with, by its name."""
    from loader.table.schema import Role, column, joined_types, served_name

    types = joined_types(split.types for split in snapshot.splits() if split.types)
    return {
        served_name(name): {
            "dtype": held.dtype,
            "shape": held.shape,
            "turns_with": column(name).turns.value.rstrip("-") or None,
        }
        for name, held in types.items()
        if column(name).role is Role.EXTRA
    }


def _observations(snapshot: "Snapshot") -> dict[str, Any] | None:
    """Return the stored dtype and the shape of the observations, or None if it has boards."""
    from loader.table.observations import observed

    each = (observed(split.types, snapshot.game) for split in snapshot.splits())
    return next(({"dtype": seen.dtype, "shape": seen.shape} for seen in each if seen), None)


def _info_rows(snapshot: "Snapshot", survey: "Survey") -> dict[str, str]:
    """Return the text of each row of `info`'s table, by its label."""
    from loader.conversion.summary import count_rows

    def shares(counts: Counter[str]) -> str:
        return ", ".join(f"{name} {n / survey.positions:.1%}" for name, n in counts.most_common())

    rejects = ", ".join(str(file) for file in snapshot.reject_files)
    rows = count_rows(snapshot.split_sizes, snapshot.counts, rejects)
    stones = survey.stone_range()
    rows["stones"] = f"{stones['mean']:.1f} a position, from {stones['min']} to {stones['max']}"
    rows["stones"] += _sample_note(snapshot, survey)
    bytes_each = snapshot.bytes / max(snapshot.positions, 1)
    rows["bytes"] = f"{size_text(snapshot.bytes)}, {bytes_each:.1f} a position"
    if snapshot.manifest.log:
        rows["commits"] = f"{snapshot.commit:,}"
    if snapshot.manifest.pruned:
        rows["pruned"] = (
            f"the first {snapshot.manifest.pruned_positions('train'):,} positions of train, up to "
            f"commit {snapshot.manifest.pruned_commit:,}"
        )
    if not snapshot.game.has_rules:
        rows["game"] = snapshot.game.description
    if extras := _extras(snapshot):
        named = (f"{name} {each['shape'] or ''}".strip() for name, each in extras.items())
        rows["extras"] = ", ".join(named)
    if seen := _observations(snapshot):
        rows["observations"] = f"{seen['dtype']} {seen['shape']}"
        del rows["stones"]
    if survey.outcomes:
        rows["outcome"] = f"{shares(survey.outcomes)}, for the side to move"
    if survey.rules:
        rows["rule"] = shares(survey.rules)
    return rows


def _print_sources(survey: "Survey") -> None:
    """Print the share of each of the largest sources, and of all the others together."""
    largest = survey.sources.most_common(_MOST_SOURCES)
    rest = survey.positions - sum(count for _, count in largest)
    if rest:
        largest.append((f"{len(survey.sources) - len(largest):,} others", rest))
    for number, (source, count) in enumerate(largest):
        label = "source" if number == 0 else ""
        print(f"  {label:<14}{count / survey.positions:6.1%} {printable(source)}")


def show(dataset: str, index: int, split: str, png: str | None) -> None:
    """Print one position as a diagram, with its label, policy, outcome and source."""
    from loader.cli.diagram import diagram, legend, policy_marks
    from loader.cli.pictures import position_picture
    from loader.dataset.recovery import recover
    from loader.dataset.tracing import Tracer
    from loader.games import rules_of
    from loader.games.gomoku import Rule
    from loader.table.layouts import boards, known_boards
    from loader.table.observations import observed
    from loader.table.policy import dense_policy
    from loader.table.schema import NO_LABEL, column, served_name
    from loader.table.unknown import is_stated

    recover(locate(dataset))
    opened = _open(dataset).split(split)
    game, position = opened.game, opened.read_position(index)
    history = boards(position, game)[0, : known_boards(position)[0]]
    to_play = int(position["to_play"][0])
    move = int(position["move"][0])
    rules = rules_of(game)
    name_of = functools.partial(rules.move_name, to_play=to_play, board=history[0].ravel())
    label, cells = f"label {name_of(move)}", rules.move_cells(move, to_play)
    if not is_stated(position, game, "move")[0]:
        move, label, cells = NO_LABEL, "no label", []
    title = f"{split} {index}: {rules.side_name(to_play)} to play, {label}"
    policy = dense_policy(position, game.num_moves)[0] if "policy" in position.columns else None
    percentages = {} if policy is None else policy_marks(policy, game, to_play)
    if seen := observed(position.types, game):
        if png:
            raise UsageError(f"{opened.root} has observations, and no board to draw. Drop --png.")
        values = seen.as_given(position, game)[0]
        print(f"{title}\nThe observation, {seen.dtype} {seen.shape}:\n{1 * values}")
    else:
        if png:
            _save(png, position_picture(history, to_play, cells, game, title, percentages))
        print(f"{title}\n{diagram(history, game, dict.fromkeys(cells, '*'))}")
        print(f"{legend(game)}, * the label. Recent moves are numbered, the latest highest.")
    if policy is not None:
        if percentages:
            print(f"The policy, in per cent:\n{diagram(history[:1], game, percentages)}")
        most_likely = (-policy).argsort(kind="stable")[:_MOST_POLICY_MOVES]
        best = [int(each) for each in most_likely if policy[each]]
        print(", ".join(f"{name_of(each)} {policy[each]:.1%}" for each in best))

    facts = {
        "outcome": _outcome_text(position, rules),
        "batch.move": move,
        "known boards": len(history),
    }
    if game.white_view and to_play < 0 and move != NO_LABEL:
        facts["batch.move"] = f"{game.view(to_play)[1][move]} (a batch shows this side's view)"
    for name in position.extras:
        if not column(name).lengths:
            values = position[name][0]
            shown = values.tolist() if values.ndim else values
            facts[served_name(name)] = shown if values.size <= _MOST_VALUES else f"{values.shape}"
    if "rule" in facts and "rule" in game.unknown_extras:
        facts["rule"] = Rule(position["rule"][0]).name.lower()
    print(printable(", ".join(f"{name}: {value!s}" for name, value in facts.items())))
    source = Tracer(opened).source(index, position)
    print(printable(f"source: {source or 'none is recorded in this dataset'}"))


def _outcome_text(position: "Positions", rules: "Rules") -> str:
    """Describe the outcome of a table's one position, such as "Black wins"."""
    if not position["has_outcome"][0]:
        return "unknown"
    outcome = float(position["outcome"][0])
    if outcome == 0:
        return "a draw"
    to_play = int(position["to_play"][0])
    winner = rules.side_name(to_play if outcome > 0 else -to_play)
    if abs(outcome) == 1:
        return f"{winner} wins"
    return f"{winner} wins ({outcome:.2f} for the side to move)"


def verify(dataset: str) -> None:
    """Check every file of a dataset. Raises a `DataError` that lists all the damage."""
    from loader.dataset.verify import find_damage

    snapshot = _open(dataset)
    damage = find_damage(snapshot, shown=True)
    if damage:
        raise DataError(*damage)
    size = f"{snapshot.positions:,} positions, {size_text(snapshot.bytes)}"
    if snapshot.manifest.log:
        size += f", {snapshot.commit:,} commits"
    print(f"{printable(snapshot.root)} is whole: {size}.")


def export(dataset: str, out: str, form: str) -> None:
    """Write one record or row for each position, as WebDataset tars or as Parquet."""
    from loader.dataset.export import export as write
    from loader.dataset.recovery import recover

    folder = require_writable(locate(out), "a destination")
    recover(locate(dataset))
    snapshot = _open(dataset)
    files = write(snapshot, folder, form, shown=True)
    noun = "file" if files == 1 else "files"
    print(f"Wrote {snapshot.positions:,} positions to {printable(folder)}, in {files:,} {noun}.")


def _open(dataset: str) -> "Snapshot":
    from loader.dataset.snapshot import Snapshot

    return Snapshot.open(locate(dataset))


def _save(file: str, picture: bytes) -> None:
    require_writable(locate(file), "a picture's file").replace(picture)
