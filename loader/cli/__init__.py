"""The `board-loader` command. Each subcommand imports what is slow only when it runs."""

import argparse
from collections.abc import Callable, Sequence

import loader
from loader.cli import bench, convert, datasets, runs
from loader.cli.common import Parser, report_errors

__all__ = ["main", "report_errors"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit code."""
    parser = Parser(
        prog="board-loader",
        description="Training data for board games, from text files to batches on your device.",
        epilog="Exit codes: 2 bad usage, 3 bad data, 4 a storage fault, 130 interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {loader.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, purpose: str, run: Callable[..., None]) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    for module in (convert, datasets, runs, bench):
        module.register(command)
    options = vars(parser.parse_args(argv))
    run = options.pop("run")
    return report_errors(lambda: run(**options))
