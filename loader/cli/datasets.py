"""The commands that read a whole dataset: verify and export."""

from loader.cli.command import Command
from loader.errors import DataError, printable
from loader.progress import size_text
from loader.storage import locate, require_folder


def register(command: Command) -> None:
    add = command(
        "verify", "Check every byte of a dataset's manifest and shards.", verify
    ).add_argument
    add("dataset", metavar="DATASET")

    add = command("export", "Write a dataset in a form for other tools.", export).add_argument
    add("dataset", metavar="DATASET")
    add("out", metavar="OUT", help="a new or empty folder, or a new .parquet file")
    add("--format", choices=["webdataset", "parquet"], required=True, dest="form")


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
    from loader.tools.export import export as write

    root, folder = locate(dataset), require_folder(locate(out), "a destination")
    manifest = read_manifest(root)
    files = write(root, manifest, folder, form, shown=True)
    total = sum(manifest.positions.values())
    print(
        f"Wrote {total:,} positions to {printable(folder)}, in {files:,} file{'s' * (files != 1)}."
    )
