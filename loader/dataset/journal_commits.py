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
import json

from loader.dataset.build import delete_build, describe_build, write_shard
from loader.dataset.committing import add_commit, commits_after, finish_commit, writable
from loader.dataset.holdout import share_in_file
from loader.dataset.journal import Journal
from loader.dataset.journal_records import joined_origins, unpack_game
from loader.dataset.manifest import BAD_JSON, JOURNAL_NOTE, Build, JournalRange
from loader.dataset.snapshot import Snapshot
from loader.dataset.tracing import SPANS_FILE, pack_origins
from loader.errors import LoaderError, MissingError, StorageError
from loader.storage import ReadablePath, WritablePath
from loader.table.digests import holdout_threshold
from loader.table.positions import Positions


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
                delete_build(writable(seen.root), build)
    return seen


def delete_journal(journal: Journal, seen: Snapshot) -> None:
    """For a journal that takes no more games, with the dataset that `commit_games` gave."""
    journal.file.delete()
    with contextlib.suppress(StorageError):  # A note that stays costs a few bytes of the manifest.
        for _, build in _commits_of(journal.id, seen):
            writable(seen.root / f"{build.id}/{JOURNAL_NOTE}").delete()


def finish_commits(journal: Journal, seen: Snapshot) -> None:
    """Do what the journal's writer had still to do, if it died just after a commit."""
    for number, build in _commits_of(journal.id, seen):
        finish_commit(seen, number, build)


def games_committed(journal_id: str, dataset: Snapshot) -> int:
    """How many of a journal's games are in the commits that are listed, or remembered as pruned."""
    pruned = dataset.manifest.pruned
    remembered = pruned.journals.get(journal_id, 0) if pruned else 0
    ranges = (build.journal for _, build in _commits_of(journal_id, dataset))
    return max([remembered, *(covered.stop for covered in ranges if covered)])


def read_note(root: ReadablePath, build_id: str) -> JournalRange | None:
    """None if the build has no note that can be read."""
    with contextlib.suppress(MissingError, *BAD_JSON):
        return JournalRange.from_json(json.loads((root / f"{build_id}/{JOURNAL_NOTE}").read()))
    return None


def _commits_of(journal_id: str, dataset: Snapshot) -> list[tuple[int, Build]]:
    return [(n, b) for n, b in dataset.commits() if b.journal and b.journal.id == journal_id]


def _first_to_commit(journal: Journal, seen: Snapshot, stop: int) -> int:
    """The number of the first game that no commit has, or at least `stop` if there is none."""
    may_be_forgotten = seen.manifest.pruned_commit > journal.header.after
    # The file is looked for only after the log was read. If it is still there, then no prune had
    # forgotten the journal by that time. If it is gone, all of its games were committed.
    if may_be_forgotten and not _commits_of(journal.id, seen) and not journal.file.exists():
        return stop
    return games_committed(journal.id, seen)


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
        (folder / JOURNAL_NOTE).create(json.dumps(covered.to_json()).encode())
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
            shard = write_shard(folder, split, 0, 0, dataset.game, table.slice(start, stop))
            shards.append(shard.from_source_row(start))
    (folder / SPANS_FILE).create(pack_origins(joined_origins(train + val)))
    counts = {
        "games": len(games),
        "rows_read": len(table),
        "rejected": 0,
        "duplicates_removed": 0,
        "full_history": sum(shard.full_history for shard in shards),
    }
    options = {"shuffled": False} if share is None else {"shuffled": False, "holdout": share}
    return describe_build(build_id, options, counts, shards)
