"""Committing the games that a dead writer left in its journal."""

from loader.dataset import tar
from loader.dataset.blocks import MALFORMED, pack_block, stored_blocks
from loader.dataset.committing import commits_after
from loader.dataset.journal import Journal, damaged, journal_files, taken
from loader.dataset.journal_commits import commit_games, delete_journal, finish_commits
from loader.dataset.journal_records import unpack_game
from loader.dataset.manifest import read_manifest
from loader.dataset.shapes import Shapes
from loader.dataset.snapshot import Snapshot
from loader.errors import LostFileError, NoDatasetError, StorageError, UsageError, warn
from loader.storage import ReadablePath, WritablePath
from loader.table.positions import Positions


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
                    _commit(journal, root)
        except NoDatasetError:
            return
        except (StorageError, LostFileError, UsageError) as error:
            warn(f"The games of a writer that has ended still wait in {file}. {error}")


def _commit(journal: Journal, root: WritablePath) -> None:
    manifest = read_manifest(root)
    if manifest.log != journal.header.log:
        raise UsageError(
            f"They belong to another dataset than the one that is now at {root}. If that is gone "
            "for good, delete the file."
        )
    seen = commits_after(Snapshot.start(root, manifest), journal.header.after)
    _check_games(journal, seen)
    finish_commits(journal, seen)
    delete_journal(journal, commit_games(journal, seen))


def _check_games(journal: Journal, dataset: Snapshot) -> None:
    """Anyone may have written the file, so its games get all the checks of a block that is read."""
    shapes = Shapes(dataset)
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
    shapes.settle(table.types)
