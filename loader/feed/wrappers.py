"""What wraps a feed, and refusing the wrappers that would batch or shard it a second time.

None of these libraries tells a dataset how it is used, so this looks at the objects that are
calling the feed. Should they change, users get those libraries' own errors and defaults instead.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from torch.utils.data import default_collate

from loader.errors import UsageError

_WRAPPING_MODULES = ("torch.utils.data", "accelerate.")
_MODULES_IN_BETWEEN = ("loader.", "torchdata.", "multiprocessing.", "torch.")
_OF_ACCELERATE = ("DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard")
_DEFAULT_PREFETCH_FACTOR = 2


class Caller(NamedTuple):
    """What a loop needs to know of the libraries that run it."""

    prefetch_factor: int  # how many batches a DataLoader asks of each worker ahead
    lightning_epoch: int  # which a DataLoader does not pass on; 0 without Lightning


def refuse_wrong_wrappers() -> None:
    """Raise an error with the remedy."""
    collate = None
    for wrapper in _wrappers():
        collate = collate or getattr(wrapper, "collate_fn", None)
        if type(wrapper).__name__ in _OF_ACCELERATE:
            raise UsageError(
                "A feed gives each rank its own whole batches, which Accelerate would split again "
                "and take ahead of its state. Leave out the DataLoader: use "
                "accelerator.prepare(feed), with Feed(..., device=accelerator.device)."
            )
    if collate is default_collate:
        raise UsageError(
            "A feed's batches are whole already. Use DataLoader(feed, batch_size=None)."
        )


def find_caller() -> Caller:
    """Call this in the main process, as a loop begins or a worker is started."""
    prefetch_factor, lightning_epoch, is_direct = _DEFAULT_PREFETCH_FACTOR, 0, True
    for frame in _frames():
        module = _module(frame)
        if not (module.startswith(_MODULES_IN_BETWEEN) or "lightning" in module.split(".")[0]):
            is_direct = False  # The user's own code is looping, so Lightning's count is not ours.
        if module.startswith(("torch.utils.data", "torchdata.")):
            dataloader = frame.f_locals.get("self")
            prefetch_factor = getattr(dataloader, "prefetch_factor", 0) or prefetch_factor
        elif is_direct and module.endswith(".loops.fit_loop"):
            with contextlib.suppress(AttributeError, KeyError):
                lightning_epoch = frame.f_locals["self"].epoch_progress.current.processed
    return Caller(prefetch_factor, lightning_epoch)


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
