"""Writing a dataset in forms that other tools read."""

import contextlib
from collections.abc import Callable

import numpy as np

from loader import progress
from loader.errors import LoaderError, MissingError, UsageError
from loader.games import Game
from loader.positions import BOARDS, Positions
from loader.shards import tar
from loader.shards.manifest import Manifest
from loader.shards.split import Split
from loader.storage import Folder, Location
from loader.trails import boards


def export_webdataset(root: Location, manifest: Manifest, out: Folder, shown: bool) -> int:
    """One record a position, and one tar a block. Returns the number of files."""
    _require_empty(out)
    written = []
    try:
        with progress.stage("exporting", sum(manifest.positions.values()), shown) as advance:
            for name in manifest.positions:
                for number, (first, block) in enumerate(Split(root, manifest, name).blocks()):
                    written.append(out / f"{name}-{number:06d}.tar")
                    written[-1].write(position_records(block, manifest.game, first))
                    advance(len(block))
    except BaseException:
        _undo(written, out)
        raise
    return len(written)


def position_records(table: Positions, game: Game, first: int) -> bytes:
    """A tar of history.npy (the known boards only), to_play.cls and move.cls for each position."""
    history = boards(table, game)
    known = np.minimum(table["depth"], BOARDS - 1) + 1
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


FORMATS: dict[str, Callable[[Location, Manifest, Folder, bool], int]] = {
    "webdataset": export_webdataset,
}
