"""The share of a growing dataset's games that goes to `val`, which the dataset remembers.

The share that was named last is in a file of its own. That is replaced in one step, so it needs no
claim, and no prune touches it. Where there is no such file, the builds' options tell the share.
"""

import contextlib
from collections.abc import Iterable

from loader.dataset.commits import holdout_line
from loader.dataset.committing import writable
from loader.dataset.manifest import read_manifest
from loader.dataset.snapshot import Snapshot
from loader.errors import LostFileError, NoDatasetError, UsageError
from loader.storage import ReadablePath

SHARE_OF_SOURCES = "holdout_of_sources"  # among the options of a build made from datasets


def share_to_use(root: ReadablePath, named: float | None) -> float:
    """The share for games that are to be added. It changes nothing, and needs no dataset yet.

    Raises a `UsageError` if none is named or stored, though the dataset has a `val`.
    """
    if named is not None:
        return named
    with contextlib.suppress(NoDatasetError):
        return inherited_share(Snapshot.start(root, read_manifest(root)).recent()) or 0.0
    return 0.0


def common_share(roots: Iterable[ReadablePath]) -> float | None:
    """The share of those datasets that have one, unless they differ or one is not known."""
    try:
        shares = {share_to_use(root, None) for root in roots} - {0}
    except UsageError:
        return None
    return shares.pop() if len(shares) == 1 else None


def method_to_use(root: ReadablePath) -> str:
    """What the dataset's newest conversion with a holdout held out: "game" or "position"."""
    with contextlib.suppress(NoDatasetError):
        dataset = Snapshot.open(root)
        for build in reversed(dataset.manifest.builds + dataset.appended):
            if build.is_shuffled and build.options.get("holdout"):
                return str(build.options["holdout_by"])
    return "game"


def store_share(root: ReadablePath, share: float) -> None:
    """Set the share from now on. The dataset must have a log, as `open_for_commits` sees to."""
    log = Snapshot.start(root, read_manifest(root)).log
    with contextlib.suppress(LostFileError):
        if log.holdout() == share:  # Many writers name the same, and GCS limits writes to a file.
            return
    writable(log.holdout_file).replace(holdout_line(share))


def inherited_share(dataset: Snapshot) -> float | None:
    """As `share_to_use` with none named, but None if the dataset has never had a share."""
    share = share_in_file(dataset)
    if share is None:
        share = _share_in_builds(dataset)
    if share is None and "val" in dataset.split_sizes:
        raise UsageError(
            f"{dataset.root} has a val split, but has not stored what share of the games goes "
            "there. Name it once, with holdout= or --holdout, and it is kept. 0 holds out no more."
        )
    return share


def share_in_file(dataset: Snapshot) -> float | None:
    return dataset.log.holdout() if dataset.manifest.log else None


def keep_share(dataset: Snapshot) -> None:
    """If only the builds tell the share, put it into its file, where it outlasts them."""
    file = writable(dataset.log.holdout_file)
    if not file.exists() and (share := _share_in_builds(dataset)) is not None:
        file.create(holdout_line(share))


def _share_in_builds(dataset: Snapshot) -> float | None:
    """That of the newest build which states one."""
    if "val" in dataset.split_sizes:  # Only then is it worth reading the whole log.
        dataset = dataset.reaching_back()
    for build in reversed(dataset.manifest.builds + dataset.appended):
        share = build.options.get(SHARE_OF_SOURCES, build.options.get("holdout"))
        is_conversions_default = build.is_shuffled and share == 0
        if share is not None and not is_conversions_default:
            return float(share)
    return None
