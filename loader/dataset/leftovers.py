"""Finding and deleting the builds' folders that no commit lists, and that none ever will."""

import contextlib
import re
from collections import defaultdict

from loader.dataset.commits import COMMIT_COPY
from loader.dataset.journal_commits import games_committed, read_note
from loader.dataset.manifest import BUILD_FOLDER, JOURNAL_NOTE
from loader.dataset.publish import is_ours
from loader.dataset.snapshot import Snapshot
from loader.errors import LostFileError
from loader.storage import WritablePath

Files = dict[str, set[str]]  # the names in each folder, and under "" those at the top


def list_files(folder: WritablePath) -> Files:
    files: Files = defaultdict(set)
    for file in folder.walk():
        inside, _, name = file.path.removeprefix(f"{folder.path}/").rpartition("/")
        files[inside].add(name)
    return files


def leftover_builds(dataset: Snapshot, files: Files) -> list[str]:
    """The ids of the builds that were pruned, or whose games another commit took first.

    The snapshot must list all commits that are left.
    """
    manifest, listed = dataset.manifest, {build.id for build in dataset.builds}

    def is_leftover(build_id: str, names: set[str]) -> bool:
        if manifest.was_pruned(build_id):
            return True
        if COMMIT_COPY in names:
            with contextlib.suppress(LostFileError):
                if copy := dataset.log.copy_of_commit(build_id):
                    return copy[0] <= manifest.pruned_commit
        covered = read_note(dataset.root, build_id) if JOURNAL_NOTE in names else None
        return covered is not None and games_committed(covered.id, dataset) > covered.first

    return [
        folder
        for folder, names in files.items()
        if re.fullmatch(BUILD_FOLDER, folder)
        and folder not in listed
        and is_leftover(folder, names)
    ]


def delete_folder(root: WritablePath, build_id: str, names: set[str]) -> None:
    """Delete those of a build's files that we wrote, and its folder if that is then empty."""
    ours = [n for n in names if is_ours(f"{build_id}/{n}")]
    # What shows that the folder is a leftover goes last, in case this is cut short.
    for name in sorted(ours, key=lambda name: (name in (COMMIT_COPY, JOURNAL_NOTE), name)):
        (root / f"{build_id}/{name}").erase()
    (root / build_id).prune()
