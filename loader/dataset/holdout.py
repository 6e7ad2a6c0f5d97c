"""The share of a growing dataset's games that goes to `val`, which the dataset remembers.

The share that was named last is in a file of its own. That is replaced in one step, so it needs no
claim, and no prune touches it. Where there is no such file, the builds' options tell the share.
"""

import contextlib
from collections.abc import Iterable

from loader.dataset.folder import writable
from loader.dataset.log import signed, unless_lost
from loader.dataset.snapshot import Snapshot
from loader.errors import NoDatasetError, UsageError
from loader.storage import ReadablePath

SHARE_OF_SOURCES = "holdout_of_sources"  # among the options of a build made from datasets


def holdout_to_use(
    root: ReadablePath, share: float | None, method: str | None
) -> tuple[float, str]:
    """The share and the method for a conversion that is to be appended, from those that it names.

    It changes nothing, and needs no dataset yet. Raises a `UsageError` if no share is named or
    stored, though the dataset has a `val`.
    """
    with contextlib.suppress(NoDatasetError):
        dataset = Snapshot.open_recent(root)
        if share is None:
            share = inherited_share(dataset)
        if share and not method:
            method = _newest_method(dataset.reaching_back())
    return 0.0 if share is None else share, method or "game"


def common_share(roots: Iterable[ReadablePath]) -> float | None:
    """The share of those datasets that have one, unless they differ or one is not known."""
    try:
        shares = {inherited_share(Snapshot.open_recent(root)) or 0 for root in roots} - {0}
    except UsageError:
        return None
    return shares.pop() if len(shares) == 1 else None


def store_share(dataset: Snapshot, share: float) -> None:
    """Set the share from now on. The dataset must have a log, as `open_for_commits` sees to."""
    # Many writers name the same, and GCS limits writes to a file.
    if unless_lost(dataset.log.holdout) != share:
        writable(dataset.log.holdout_file).replace(signed({"holdout": share}))


def inherited_share(dataset: Snapshot) -> float | None:
    """The share for those who name none, or None if the dataset has never had one."""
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
        file.create(signed({"holdout": share}))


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


def _newest_method(dataset: Snapshot) -> str | None:
    """What the newest conversion with a holdout held out: "game" or "position"."""
    for build in reversed(dataset.manifest.builds + dataset.appended):
        if build.is_shuffled and build.options.get("holdout"):
            return str(build.options["holdout_by"])
    return None
