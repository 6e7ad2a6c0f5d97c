"""The commands that take a finished dataset: info, verify and export."""

import json

from loader.cli.command import Command
from loader.errors import DataError, printable
from loader.progress import size_text
from loader.storage import locate, require_folder


def register(command: Command) -> None:
    add = command("info", "Describe a dataset.", info).add_argument
    add("dataset", metavar="DATASET")
    add("--json", action="store_true", dest="as_json", help="print JSON")

    add = command("verify", "Check every byte of a dataset.", verify).add_argument
    add("dataset", metavar="DATASET")

    add = command("export", "Write a dataset in a form for other tools.", export).add_argument
    add("dataset", metavar="DATASET")
    add("out", metavar="OUT", help="a new or empty folder")
    add("--format", choices=["webdataset"], required=True, dest="form")


def info(dataset: str, as_json: bool) -> None:
    from loader.conversion.summary import count_rows, table
    from loader.shards.manifest import REJECTS, VERSION, read_manifest

    root = locate(dataset)
    manifest = read_manifest(root)
    game, positions, counts = manifest.game, manifest.positions, manifest.counts
    rejects = [str(root / f"{b.id}/{REJECTS}") for b in manifest.builds if b.counts["rejected"]]
    if as_json:
        facts = {"game": game.name, "board_size": game.size, "format_version": VERSION}
        facts |= {"positions": positions, **counts, "bytes": manifest.bytes, "rejects": rejects}
        print(json.dumps(facts, indent=2))
        return
    rows = count_rows(positions, counts, ", ".join(rejects))
    each = manifest.bytes / sum(positions.values())
    rows["bytes"] = f"{size_text(manifest.bytes)}, {each:.1f} a position"
    print(table(f"{root} ({game})", rows))


def verify(dataset: str) -> None:
    from loader.shards.manifest import read_manifest
    from loader.tools.verify import find_damage

    root = locate(dataset)
    manifest = read_manifest(root)
    if damage := find_damage(root, manifest, shown=True):
        raise DataError("\n".join(map(str, damage)))
    total = sum(manifest.positions.values())
    print(f"{printable(root)} is whole: {total:,} positions, {size_text(manifest.bytes)}.")


def export(dataset: str, out: str, form: str) -> None:
    from loader.shards.manifest import read_manifest
    from loader.tools.export import FORMATS

    root, folder = locate(dataset), require_folder(locate(out), "a destination")
    manifest = read_manifest(root)
    files = FORMATS[form](root, manifest, folder, True)
    total = sum(manifest.positions.values())
    print(
        f"Wrote {total:,} positions to {printable(folder)}, in {files:,} file{'s' * (files != 1)}."
    )
