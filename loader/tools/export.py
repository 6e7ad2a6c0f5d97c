"""Writing a dataset in forms that other tools read."""

import contextlib
import io
import itertools
import operator
from collections.abc import Iterator

from loader import progress
from loader.errors import LoaderError, MissingError, UsageError
from loader.games import Game
from loader.layouts import boards, known_boards
from loader.positions import BOARDS, Positions
from loader.shards import tar
from loader.shards.manifest import Manifest
from loader.shards.split import Split
from loader.storage import DiskPath, Folder, Location
from loader.tools.parquet import write_parquet

_BLOCKS_A_PARQUET = 32

Block = tuple[str, int, Positions]  # its split, and the index of its first position


def export(root: Location, manifest: Manifest, out: Folder, form: str, shown: bool) -> int:
    """Write a folder of files, or one file if `out` ends in .parquet. Returns how many."""
    _require_empty(out)
    game, written = manifest.game, []
    try:
        with progress.stage("exporting", sum(manifest.positions.values()), shown) as advance:
            blocks = _blocks(root, manifest, advance)
            if form == "parquet" and isinstance(out, DiskPath) and out.path.endswith(".parquet"):
                with out.replacing() as file:
                    write_parquet(file, blocks, game)
                return 1
            for split, of_split in itertools.groupby(blocks, operator.itemgetter(0)):
                files = iter(of_split)
                for number, block in enumerate(files):
                    if form == "parquet":
                        rest, sink = itertools.islice(files, _BLOCKS_A_PARQUET - 1), io.BytesIO()
                        write_parquet(sink, itertools.chain([block], rest), game)
                        data, ending = sink.getvalue(), "parquet"
                    else:
                        data, ending = position_records(block[2], game, block[1]), "tar"
                    written.append(out / f"{split}-{number:06d}.{ending}")
                    written[-1].write(data)
    except BaseException:
        _undo(written, out)
        raise
    return len(written)


def _blocks(root: Location, manifest: Manifest, advance: progress.Advance) -> Iterator[Block]:
    for name in manifest.positions:
        for first, block in Split(root, manifest, name).blocks():
            yield name, first, block
            advance(len(block))


def position_records(table: Positions, game: Game, first: int) -> bytes:
    """A tar of history.npy (the known boards only), to_play.cls and move.cls for each position."""
    history = boards(table, game)
    known = known_boards(table)
    headers = [
        tar.to_npy(history[0, :t])[: -history[0, :t].nbytes or None] for t in range(BOARDS + 1)
    ]
    members = []
    rows = zip(known.tolist(), table["to_play"].tolist(), table["move"].tolist(), strict=True)
    for row, (count, to_play, move) in enumerate(rows):
        key = f"{first + row:012d}"
        members += [
            tar.member(f"{key}.history.npy", headers[count] + history[row, :count].tobytes()),
            tar.member(f"{key}.to_play.cls", b"%d" % to_play),
            tar.member(f"{key}.move.cls", b"%d" % move),
        ]
    return b"".join([*members, tar.END_OF_ARCHIVE])


def _require_empty(out: Folder) -> None:
    with contextlib.suppress(MissingError):
        if out.size() is not None or any(out.walk()):
            raise UsageError(f"{out} already holds something. Name a new or empty place.")


def _undo(written: list[Folder], out: Folder) -> None:
    """An export has no manifest, so a partial one would pass for a whole one."""
    with contextlib.suppress(LoaderError):
        for file in written:
            file.delete()
        out.prune()
