"""What wraps a feed, and refusing the wrappers that would batch or shard it a second time.

Neither torch nor Accelerate tells a dataset how it is used, so this looks at the objects that are
calling the feed. Should those libraries change, users get their own errors instead.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType

from torch.utils.data import DataLoader, default_collate, default_convert

from loader.errors import UsageError

_WRAPPING_MODULES = ("torch.utils.data", "accelerate.")
_MODULES_IN_BETWEEN = ("loader.", "torchdata.", "multiprocessing.", "torch.")
_DEFAULT_PREFETCH_FACTOR = 2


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


def is_accelerate_starting_a_loop() -> bool:
    """Its DataLoaders then set the epoch to their count of the loops that ran to their end."""
    callers = ((_module(frame), frame.f_code.co_name) for frame in _frames())
    return ("accelerate.data_loader", "__iter__") in callers


def prefetch_factor() -> int:
    """How many batches the DataLoader that is starting a worker asks of it ahead."""
    for frame in _frames():
        is_loop = frame.f_code.co_name == "__iter__"
        if is_loop and isinstance(caller := frame.f_locals.get("self"), DataLoader):
            return caller.prefetch_factor or _DEFAULT_PREFETCH_FACTOR
    return _DEFAULT_PREFETCH_FACTOR


def _wrappers() -> Iterator[object]:
    """The libraries' objects on the stack, from the feed outwards."""
    for frame in _frames():
        if _module(frame).startswith(_WRAPPING_MODULES):
            yield frame.f_locals.get("self")
        elif not _module(frame).startswith(_MODULES_IN_BETWEEN):
            return  # The user's own code may make anything of the batches.


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
