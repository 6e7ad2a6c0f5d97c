"""Refusing the wrappers that would batch or shard a feed a second time.

Neither torch nor Accelerate tells a dataset how it is used, so this looks at the objects that are
calling the feed. Should those libraries change, users get their own errors instead.
"""

import inspect
from collections.abc import Callable, Iterator

from torch.utils.data import default_collate, default_convert

from loader.errors import UsageError

_WRAPPING_MODULES = ("torch.utils.data", "accelerate.")
_MODULES_IN_BETWEEN = ("loader.", "torchdata.", "multiprocessing.", "torch.")


def refuse_wrong_wrappers(world_size: Callable[[], int]) -> None:
    """Raise an error with the remedy. `world_size` is called only where it matters."""
    collate = None
    for wrapper in _wrappers():
        collate = collate or getattr(wrapper, "collate_fn", None)
        name = type(wrapper).__name__
        shards_again = name in ("DataLoaderDispatcher", "IterableDatasetShard") and world_size() > 1
        if shards_again or (name == "DataLoaderDispatcher" and collate is default_convert):
            raise UsageError(
                "A feed gives each rank its own whole batches, which Accelerate would split again. "
                "Leave out the DataLoader: use accelerator.prepare(feed), with "
                "Feed(..., device=accelerator.device)."
            )
    if collate is default_collate:
        raise UsageError(
            "A feed's batches are whole already. Use DataLoader(feed, batch_size=None)."
        )


def _wrappers() -> Iterator[object]:
    """The libraries' objects on the stack, from the feed outwards."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_WRAPPING_MODULES):
            yield frame.f_locals.get("self")
        elif not module.startswith(_MODULES_IN_BETWEEN):
            return  # The user's own code may make anything of the batches.
        frame = frame.f_back
