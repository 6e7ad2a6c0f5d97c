"""What a conversion reports."""

from collections.abc import Mapping
from dataclasses import dataclass

from loader.dataset.folder import REJECTS
from loader.dataset.manifest import Build
from loader.errors import printable
from loader.games import Game
from loader.progress import size_text
from loader.storage import ReadablePath

MOVED = "moved_to_train"  # a count of a build: the held-out positions whose boards are in train
BY_WHERE, BY_FRACTION = "left_out_by_where", "left_out_by_fraction"
# Counts of a build, stored only if they are above 0. Both are part of what --where left out.
UNKNOWN = "left_out_unknown"  # the positions for which the condition is unknown
WITHOUT = "left_out_without_"  # and a name: those of them that lack it


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The result of `convert`. `str()` gives what the command prints.

    Every row is accounted for: `rows_read` is always the sum of `positions`, `rejected`,
    `duplicates_removed` and `left_out`.

    Attributes:
        destination: The dataset's folder or URL.
        game: The game's name.
        board_size: N, for a board of N×N. None for any other.
        files: How many files were read, counting each member of an archive.
        rows_read: How many positions and bad rows were in the sources.
        positions: How many positions were stored, by split.
        rejected: How many bad rows were set aside.
        rejects_file: The Parquet file that lists those, or None if there are none.
        duplicates_removed: How many positions `dedup` removed.
        full_history: How many positions have all eight boards, or all since their game began.
        counts: The counts that the manifest stores, such as "games". If `where` was unknown for
            some positions, "left_out_unknown" counts those, and "left_out_without_NAME" those of
            them that lack NAME.
        notes: What was passed over or assumed.
        bytes: The size of the shards.
        seconds: How long the conversion took.
        shards: How many shards hold these positions.
        shards_kept: How many of those were there already, and were not written again.
        changed: False if the dataset held this conversion already.
        left_out: How many positions `where` and `fraction` left out.
        commit: With `append`, the dataset's newest commit afterwards. Otherwise None.
        board_shape: The board's (H, W).

    Example:
        >>> summary = loader.convert("data/divided", "data/half", fraction=0.5, workers=0)
        >>> summary.positions["train"] + summary.left_out == summary.rows_read
        True
    """

    destination: str
    game: str
    board_size: int | None
    files: int
    rows_read: int
    positions: dict[str, int]
    rejected: int
    rejects_file: str | None
    duplicates_removed: int
    full_history: int
    counts: dict[str, int]
    notes: list[str]
    bytes: int
    seconds: float
    shards: int
    shards_kept: int
    changed: bool
    left_out: int = 0
    commit: int | None = None
    board_shape: tuple[int, int] | None = None

    def __str__(self) -> str:
        rows = {"files": f"{self.files:,}"} if self.files else {}
        rows |= count_rows(self.positions, self.counts, self.rejects_file)
        shards = "1 shard" if self.shards == 1 else f"{self.shards:,} shards"
        per_position = self.bytes / sum(self.positions.values())
        rows["bytes"] = f"{size_text(self.bytes)} in {shards}, {per_position:.1f} a position"
        if self.shards_kept:
            rows["bytes"] += f"; {self.shards_kept:,} already there"
        rows["time"] = f"{self.seconds:.1f} s"

        if self.changed and self.commit is not None:
            verb = f"Added commit {self.commit:,} to"
        elif self.changed or self.shards_kept < self.shards:
            verb = "Wrote"
        else:
            verb = "Already up to date:"
        height, width = self.board_shape or (self.board_size, self.board_size)
        title = f"{verb} {self.destination} ({self.game} {height}×{width})"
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
        board_size=game.board_size,
        board_shape=game.shape,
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


def describe_unknown(counts: Mapping[str, int]) -> str:
    """Such as "3 lack komi, 2 lack rank". A position that lacks both counts twice."""
    names = sorted(name for name, count in counts.items() if name.startswith(WITHOUT) and count)
    return ", ".join(f"{counts[name]:,} lack {name.removeprefix(WITHOUT)}" for name in names)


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
    if unknown := counts.get(UNKNOWN):
        rows["unknown"] = f"{unknown:,} of those left out by --where: {describe_unknown(counts)}"
    if "boards_with_several_labels" in counts:
        rows["duplicates"] += (
            f"; {counts['boards_with_several_labels']:,} boards have several labels"
        )
    if val := positions.get("val"):
        rows["splits"] = f"train {kept - val:,}, val {val:,} ({val / kept:.1%} held out)"
    if moved := counts.get(MOVED):
        rows["moved"] = f"{moved:,} from val to train, which has their boards"
    if leaked := counts.get("val_boards_mirrored_in_train"):  # Only older builds have any.
        rows["also in train"] = f"{leaked:,} of {counts['val_boards']:,} held-out boards"
    # Rounded down, so that 100% means all.
    rows["full history"] = f"{1000 * full // max(kept, 1) / 10:.1f}%"
    if full < kept:
        rows["full history"] += f"; for {kept - full:,} positions history is unknown or shorter"
    return rows


def table(title: str, rows: dict[str, str]) -> str:
    lines = [title, *(f"  {name:<14}{value}" for name, value in rows.items())]
    return "\n".join(map(printable, lines))
