"""Committing a journal's games exactly once, whether their writer does so or anyone else.

1. Those that no commit has yet become a build. It first gets a note of their range.
2. The build is committed with that range, unless another commit has taken any of those games
   meanwhile. Then only the rest is tried again.
3. The journal is deleted.
4. The note is deleted. So a note shows a prune that the journal may still be there, and that the
   manifest must remember the range. It could not look for itself, on a bucket's other machines.

Any step may be cut short and repeated, or be done by several processes at once.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from loader.dataset import tar
from loader.dataset.blocks import MALFORMED, pack_block, stored_blocks
from loader.dataset.build import describe_build, write_shard
from loader.dataset.columns import Columns
from loader.dataset.committing import add_commit, commits_after, finish_commit
from loader.dataset.folder import JOURNAL_NOTE, ORIGINS, delete_build, writable
from loader.dataset.holdout import share_in_file
from loader.dataset.journal import Journal, JournalGame, damaged, journal_files, taken, unpack_game
from loader.dataset.log import signed
from loader.dataset.manifest import Build, JournalRange, read_manifest
from loader.dataset.snapshot import Snapshot
from loader.dataset.tracing import pack_origins
from loader.errors import LoaderError, LostFileError, NoDatasetError, StorageError, UsageError, warn
from loader.storage import ReadablePath, WritablePath
from loader.table.digests import holdout_threshold
from loader.table.origins import SPAN, Origins
from loader.table.positions import Positions, starts_of


def recover(root: ReadablePath) -> None:
    """Commit what dead writers left. Call this before reading the newest commits.

    If there is no journal, it only lists one folder on a disk. Games that cannot be committed stay
    in their journal, and the dataset can still be read. Only a newer release's journal is an error.
    """
    if not isinstance(root, WritablePath):
        return
    for file in journal_files(root):
        try:
            with taken(file) as journal:
                if journal:
                    _recover(journal, root)
        except NoDatasetError:
            return
        except (StorageError, LostFileError, UsageError) as error:
            warn(f"The games of a writer that has ended still wait in {file}. {error}")


def commit_games(journal: Journal, seen: Snapshot) -> Snapshot:
    """Commit the games that the journal has now. Returns the dataset with all of its commits."""
    stop = max(journal.records, default=-1) + 1
    seen = commits_after(seen, journal.header.after)
    while (first := _first_to_commit(journal, seen, stop)) < stop:
        covered = JournalRange(journal.id, journal.header.after, first, stop)
        build = _write_build(journal, covered, seen)

        def is_next(now: Snapshot, first: int = first) -> bool:
            return _first_to_commit(journal, now, stop) == first

        seen, _ = add_commit(seen, build, is_wanted=is_next)
        if any(listed.id == build.id for listed in seen.appended):
            break
        if not is_next(seen):
            with contextlib.suppress(StorageError):  # The next prune deletes it too.
                delete_build(writable(seen.root), build.id, build.files)
    return seen


def delete_journal(journal: Journal, seen: Snapshot) -> None:
    """For a journal that takes no more games, with the dataset that `commit_games` gave."""
    journal.file.delete()
    with contextlib.suppress(StorageError):  # A note that stays costs a few bytes of the manifest.
        for _, build in seen.commits_of_journal(journal.id):
            writable(seen.root / f"{build.id}/{JOURNAL_NOTE}").delete()


def _recover(journal: Journal, root: WritablePath) -> None:
    manifest = read_manifest(root)
    if manifest.log != journal.header.log:
        raise UsageError(
            f"They belong to another dataset than the one that is now at {root}. If that is gone "
            "for good, delete the file."
        )
    seen = commits_after(Snapshot.start(root, manifest), journal.header.after)
    _check_games(journal, seen)
    for number, build in seen.commits_of_journal(journal.id):
        finish_commit(seen, number, build)  # Its writer may have died just after that commit.
    delete_journal(journal, commit_games(journal, seen))


def _check_games(journal: Journal, dataset: Snapshot) -> None:
    """Anyone may have written the file, so its games get all the checks of a block that is read."""
    try:
        games = list(map(unpack_game, journal.records.values()))
        for game in games:
            sizes = game.spans["size"]
            if sizes.min() < 1 or sizes.sum() != len(game.positions):
                raise ValueError("a game's sources do not add up")
        table = Positions.concat([game.positions for game in games])
        next(stored_blocks(pack_block(table, dataset.game, 0) + tar.END_OF_ARCHIVE))
    except (*MALFORMED, RecursionError) as error:
        raise damaged(journal.file, error) from error
    Columns(dataset).settle(table.types)


def _first_to_commit(journal: Journal, seen: Snapshot, stop: int) -> int:
    """The number of the first game that no commit has, or at least `stop` if there is none."""
    may_be_forgotten = seen.manifest.pruned_commit > journal.header.after
    # The file is looked for only after the log was read. If it is still there, then no prune had
    # forgotten the journal by that time. If it is gone, all of its games were committed.
    if may_be_forgotten and not seen.commits_of_journal(journal.id) and not journal.file.exists():
        return stop
    return seen.games_committed(journal.id)


def _write_build(journal: Journal, covered: JournalRange, dataset: Snapshot) -> Build:
    share = share_in_file(dataset) if journal.header.inherits else None
    if share is None:
        share = journal.header.holdout
    numbers = range(covered.first, covered.stop)
    records = [record for number, record in list(journal.records.items()) if number in numbers]
    # All who commit the same games write the same files, so a dead writer leaves no stray build.
    content = f"{covered.id} {covered.first} {covered.stop} {share} {len(records)}"
    build_id = hashlib.sha256(content.encode()).hexdigest()[:16]
    folder = writable(dataset.root / build_id)
    try:
        (folder / JOURNAL_NOTE).create(signed(covered.to_json()))
    except LoaderError:
        with contextlib.suppress(LoaderError):
            folder.prune()
        raise
    build = _write_shards(folder, build_id, dataset, records, share)
    return dataclasses.replace(build, journal=covered)


def _write_shards(
    folder: WritablePath,
    build_id: str,
    dataset: Snapshot,
    records: list[bytes],
    share: float | None,
) -> Build:
    held_out_below, games = holdout_threshold(share or 0), list(map(unpack_game, records))
    train = [game for game in games if game.key >= held_out_below]
    val = [game for game in games if game.key < held_out_below]
    table = Positions.concat([game.positions for game in train + val])
    first_of_val = sum(len(game.positions) for game in train)
    shards = []
    for split, start, stop in [("train", 0, first_of_val), ("val", first_of_val, len(table))]:
        if start < stop:
            # All who commit these games must write the same bytes, whatever their version of zstd.
            rows = table.slice(start, stop)
            shard = write_shard(folder, split, 0, 0, dataset.game, rows, may_pack=False)
            shards.append(shard.from_source_row(start))
    (folder / ORIGINS).create(pack_origins(_joined_origins(train + val)))
    counts = {
        "games": len(games),
        "rows_read": len(table),
        "rejected": 0,
        "duplicates_removed": 0,
        "full_history": sum(shard.full_history for shard in shards),
    }
    options = {"shuffled": False} if share is None else {"shuffled": False, "holdout": share}
    return describe_build(build_id, options, counts, shards)


def _joined_origins(games: Sequence[JournalGame]) -> Origins:
    """Of these games' positions, one after another. They come from no file and name no player."""
    given = np.frombuffer(b"".join(game.spans.tobytes() for game in games), SPAN)
    spans = np.zeros(len(given), SPAN)
    for name in ("size", "ply", "key"):
        spans[name] = given[name]
    spans["start"] = starts_of(spans["size"])
    return Origins(spans, [""], copied=True)
