"""The commands for looking at a dataset: info and show."""

import json
from typing import Any

from loader.cli.command import Command
from loader.errors import printable
from loader.progress import size_text
from loader.storage import locate, require_folder


def register(command: Command) -> None:
    add = command("info", "Describe a dataset.", info).add_argument
    add("dataset", metavar="DATASET")
    add("--json", action="store_true", dest="as_json", help="print JSON")
    add("--png", metavar="FILE", help="draw the label heat map and the histograms")

    add = command("show", "Show one position.", show).add_argument
    add("dataset", metavar="DATASET")
    add("index", type=int, metavar="INDEX", help="as in batch.index")
    add("--split", default="train", help="default: train")
    add("--png", metavar="FILE", help="draw it beside its 17 planes")


def info(dataset: str, as_json: bool, png: str | None) -> None:
    from loader.conversion.summary import count_rows, table
    from loader.shards.manifest import REJECTS, read_manifest
    from loader.tools.pictures import dataset_picture
    from loader.tools.survey import take_survey

    root = locate(dataset)
    manifest = read_manifest(root)
    game, positions, counts = manifest.game, manifest.positions, manifest.counts
    rejects = [str(root / f"{b.id}/{REJECTS}") for b in manifest.builds if b.counts["rejected"]]
    survey, total = take_survey(root, manifest), sum(positions.values())
    stones = survey.stone_range()
    sampled = f" (in a sample of {survey.positions:,})" if survey.positions < total else ""
    if png:
        _save(png, dataset_picture(survey, game, f"{total:,} positions of {game}{sampled}"))
    if as_json:
        facts: dict[str, Any] = {"game": game.name, "board_size": game.size, "positions": positions}
        facts |= counts | {"bytes": manifest.bytes, "rejects": rejects}
        print(json.dumps(facts | {"stones": stones | {"sampled": survey.positions}}, indent=2))
        return
    rows = count_rows(positions, counts, ", ".join(rejects))
    rows["stones"] = (
        f"{stones['mean']:.1f} a position, from {stones['min']} to {stones['max']}{sampled}"
    )
    rows["bytes"] = f"{size_text(manifest.bytes)}, {manifest.bytes / total:.1f} a position"
    print(table(f"{root} ({game})", rows))


def show(dataset: str, index: int, split: str, png: str | None) -> None:
    from loader.games.gomoku import Rule
    from loader.layouts import boards, known_boards
    from loader.positions import extra_columns
    from loader.shards.manifest import read_manifest
    from loader.shards.split import Split
    from loader.tools.diagram import SIDES, diagram
    from loader.tools.pictures import position_picture

    root = locate(dataset)
    manifest = read_manifest(root)
    game, position = manifest.game, Split(root, manifest, split).read_position(index)
    history = boards(position, game)[0, : known_boards(position)[0]]
    to_play, move, outcome = (int(position[name][0]) for name in ("to_play", "move", "outcome"))
    label, cells = game.move_name(move, to_play), game.move_cells(move, to_play)
    title = f"{split} {index}: {SIDES[to_play]} to play, label {label}"
    if png:
        _save(png, position_picture(history, to_play, cells, game, title))

    result = ("loses", "draws", "wins")[outcome + 1] if position["has_outcome"][0] else "unknown"
    facts = {"move": move, "outcome": result, "known boards": len(history)}
    facts |= {name: position[name][0] for name in extra_columns(position)}
    if "rule" in facts:
        facts["rule"] = Rule(position["rule"][0]).name.lower()
    print(f"{title}\n{diagram(history, game, dict.fromkeys(cells, '*'))}")
    print("X is Black, O White, * the label. Recent moves are numbered, the latest highest.")
    print(printable(", ".join(f"{name} {value}" for name, value in facts.items())))


def _save(file: str, picture: bytes) -> None:
    require_folder(locate(file), "a picture's file").replace(picture)
