"""What a conversion reports."""

from dataclasses import dataclass

from loader.dataset.manifest import REJECTS, Build
from loader.errors import printable
from loader.games import Game
from loader.progress import size_text
from loader.storage import ReadablePath


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The result of `convert`. `str()` gives what the command prints.

    rows_read = sum(positions.values()) + rejected + duplicates_removed + left_out, always.
    """

    destination: str
    game: str
    board_size: int
    files: int
    rows_read: int
    positions: dict[str, int]  # in each split
    rejected: int
    rejects_file: str | None
    duplicates_removed: int
    full_history: int  # positions with all eight boards known, or all since the game began
    counts: dict[str, int]  # the manifest's counts, which docs/format.md lists
    notes: list[str]  # what was passed over or assumed
    bytes: int
    seconds: float
    shards: int
    shards_kept: int  # were there already, and right
    changed: bool  # False if this very dataset was there already
    left_out: int = 0  # by --where and --fraction; `counts` has each
    commit: int | None = None  # with --append, the dataset's newest once this was added

    def __str__(self) -> str:
        kept = sum(self.positions.values())
        rows = {
            **({"files": f"{self.files:,}"} if self.files else {}),
            **count_rows(self.positions, self.counts, self.rejects_file),
            "bytes": f"{size_text(self.bytes)} in {self.shards:,} shard{'s' * (self.shards != 1)}"
            f", {self.bytes / kept:.1f} a position"
            + (f"; {self.shards_kept:,} already there" if self.shards_kept else ""),
            "time": f"{self.seconds:.1f} s",
        }
        verb = "Wrote" if self.changed or self.shards_kept < self.shards else "Already up to date:"
        if self.commit is not None and self.changed:
            verb = f"Added commit {self.commit:,} to"
        title = f"{verb} {self.destination} ({self.game} {self.board_size}×{self.board_size})"
        return "\n".join([table(title, rows), *(f"  Note: {note}" for note in self.notes)])


def summary_of_build(
    folder: ReadablePath,
    game: Game,
    build: Build,
    *,
    files: int,
    notes: list[str],
    seconds: float,
    shards_kept: int,
    changed: bool,
    commit: int | None,
) -> Summary:
    """The keywords are the fields of `Summary` that the build itself does not record."""
    counts = build.counts
    return Summary(
        destination=str(folder),
        game=game.name,
        board_size=game.size,
        files=files,
        rows_read=counts["rows_read"],
        positions={
            split: sum(shard.positions for shard in shards)
            for split, shards in build.splits.items()
        },
        rejected=counts["rejected"],
        rejects_file=str(folder / f"{build.id}/{REJECTS}") if counts["rejected"] else None,
        duplicates_removed=counts["duplicates_removed"],
        full_history=counts["full_history"],
        counts=counts,
        notes=notes,
        bytes=sum(shard.bytes for shard in build.shards),
        seconds=seconds,
        shards=len(build.shards),
        shards_kept=shards_kept,
        changed=changed,
        left_out=sum(_left_out_by_flag(counts).values()),
        commit=commit,
    )


def _left_out_by_flag(counts: dict[str, int]) -> dict[str, int]:
    """How many positions "where" and "fraction" each left out, if they were used."""
    prefix = "left_out_by_"
    return {name.removeprefix(prefix): n for name, n in counts.items() if name.startswith(prefix)}


def count_rows(
    positions: dict[str, int], counts: dict[str, int], rejects_file: str | None
) -> dict[str, str]:
    """The lines that the summary shares with `board-loader info`."""
    kept, full = sum(positions.values()), counts["full_history"]
    rows = {
        "rows read": f"{counts['rows_read']:,}",
        "kept": f"{kept:,}",
        "set aside": f"{counts['rejected']:,}" + (f", see {rejects_file}" if rejects_file else ""),
        "duplicates": f"{counts['duplicates_removed']:,} removed",
    }
    if filters := _left_out_by_flag(counts):
        rows["left out"] = ", ".join(f"{count:,} by --{flag}" for flag, count in filters.items())
    if "boards_with_several_labels" in counts:
        rows["duplicates"] += (
            f"; {counts['boards_with_several_labels']:,} boards have several labels"
        )
    if val := positions.get("val"):
        rows["splits"] = f"train {kept - val:,}, val {val:,} ({val / kept:.1%} held out)"
    if "val_boards" in counts:
        rows["also in train"] = (
            f"{counts['val_boards_in_train']:,} of {counts['val_boards']:,} held-out boards "
            f"({counts['val_boards_mirrored_in_train']:,} counting mirror images)"
        )
    # Rounded down, so that 100% means all.
    rows["full history"] = f"{1000 * full // max(kept, 1) / 10:.1f}%"
    if full < kept:
        rows["full history"] += f"; for {kept - full:,} positions history is unknown or shorter"
    return rows


def table(title: str, rows: dict[str, str]) -> str:
    lines = [title, *(f"  {name:<14}{value}" for name, value in rows.items())]
    return "\n".join(map(printable, lines))
