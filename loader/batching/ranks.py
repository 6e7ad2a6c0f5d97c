"""Finding out which part of a distributed job this process is."""

import contextlib
import os
import threading
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from loader.errors import UsageError, check_int, warn

# The variables for the rank and the size. RANK and WORLD_SIZE come before all of them.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # Only srun sets this: a batch script is one process.
)
_PATIENCE = 30.0  # seconds
_ABSENT = (
    "A feed of a growing dataset waits for the other ranks, to agree on a commit. Every rank must "
    "make it and call refresh. For a feed of one rank alone, pass world_size=1."
)

_times_asked = Counter[str]()


class Ranks:
    """A feed's rank and world size.

    They are found on each use, since a feed may be made before its process group, or be sent to
    another process.
    """

    def __init__(self, rank: int | None, world_size: int | None, device: torch.device) -> None:
        self._given = _checked(rank, world_size)
        self._device = device
        self._of_parent = (0, 1)  # as they were where this was pickled
        self._doubt_of_parent = ""
        self._unpickled_in = 0  # a process id

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_of_parent": self.rank_and_size(), "_doubt_of_parent": self._doubt()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unpickled_in=os.getpid())

    def rank_and_size(self) -> tuple[int, int]:
        if self._in_spawned_worker():  # It has no process group to ask.
            return self._of_parent
        return self._given or detected_rank()

    def are_a_group(self) -> bool:
        """Whether there are other ranks, and a process group through which to reach them all."""
        _, world_size = self.rank_and_size()
        return world_size > 1 and group_size() == world_size and not get_worker_info()

    def from_every_rank(self, value: Any) -> list[Any]:
        """Each rank's `value`, or just this one if there is no group. It warns of a long wait."""
        if not self.are_a_group():
            return [value]
        values = [None] * group_size()
        reminder = threading.Timer(_PATIENCE, warn, [_ABSENT])
        reminder.start()
        with contextlib.ExitStack() as stack:
            stack.callback(reminder.cancel)
            if self._device.type == "cuda":  # NCCL uses the current card, by default the first.
                stack.enter_context(torch.cuda.device(self._device))
            dist.all_gather_object(values, value)
        return values

    def require_group(self) -> None:
        """Refuse several ranks that have no way to agree on a commit."""
        _, world_size = self.rank_and_size()
        if world_size > 1 and not self.are_a_group():
            raise UsageError(
                f"The {world_size} ranks could see different commits of a growing dataset. "
                "Initialise torch.distributed before making the feed, or give every rank the same "
                "commit=."
            )

    def require_certainty(self) -> None:
        """Refuse to serve a share that the program may not have meant to take.

        This waits until the first batch, since a process group may be made after the feed.
        """
        if doubt := self._doubt():
            raise UsageError(doubt)

    def _doubt(self) -> str:
        if self._in_spawned_worker():
            return self._doubt_of_parent
        if self._given or group_size():
            return ""
        rank, world_size = detected_rank()
        if world_size > 1 and not os.environ.get("WORLD_SIZE"):
            return (
                f"SLURM or MPI started this as task {rank} of {world_size}, which does not say "
                "whether the tasks train together. If they do, initialise torch.distributed, or "
                f"pass rank={rank} and world_size={world_size}. If each is a run of its own, pass "
                "world_size=1."
            )
        return inherited_rank()

    def _in_spawned_worker(self) -> bool:
        return bool(get_worker_info()) and self._unpickled_in == os.getpid()


def _checked(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    """The rank and world size that the caller gave, if any."""
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise UsageError("Give both rank and world_size, or neither to have them found.")
    world_size = check_int("world_size", world_size, 1)
    return check_int("rank", rank or 0, 0, world_size - 1), world_size


def detected_rank() -> tuple[int, int]:
    """The rank and world size, from the process group or else from a launcher's variables."""
    if group_size():
        return dist.get_rank(), dist.get_world_size()
    world_size = os.environ.get("WORLD_SIZE")
    if has_torch_rank():
        return _rank_in("RANK", "WORLD_SIZE")
    if world_size == "1":
        return 0, 1
    if world_size:
        return _rank_in(_variable_for_rank(world_size), "WORLD_SIZE")
    for rank_name, size_name in _LAUNCHERS:
        if size := os.environ.get(size_name):
            is_alone = size == "1" and not os.environ.get(rank_name)
            return (0, 1) if is_alone else _rank_in(rank_name, size_name)
    return 0, 1


def any_rank() -> int:
    """A number that tells this process from a job's others, even if their count is not known."""
    if group_size():
        return dist.get_rank()
    stated = (os.environ.get(name, "") for name in ("RANK", *(rank for rank, _ in _LAUNCHERS)))
    return next((int(rank) for rank in stated if rank.isdecimal()), 0)


def has_torch_rank() -> bool:
    """Whether the environment has the variables that torchrun, Ray Train and most others set."""
    return bool(os.environ.get("RANK") and os.environ.get("WORLD_SIZE"))


def inherited_rank() -> str:
    """An error's text if a batch script has exported one RANK to all tasks, or else ""."""
    if not has_torch_rank() or dist.is_torchelastic_launched():  # torchrun numbers ranks itself.
        return ""
    rank, world_size = os.environ["RANK"], os.environ["WORLD_SIZE"]
    for rank_name, size_name in _LAUNCHERS:
        task = os.environ.get(rank_name)
        if task and os.environ.get(size_name) == world_size and task != rank:
            return (
                f"The environment has RANK={rank!r} but {rank_name}={task!r}, so every task may "
                "have inherited one RANK, and would read the same share. Do not export RANK from "
                "the batch script, or pass rank= and world_size=."
            )
        if os.environ.get(size_name):
            break
    return ""


def _variable_for_rank(world_size: str) -> str:
    """Where the rank is, if a batch script has exported WORLD_SIZE and left RANK to a launcher."""
    for rank_name, size_name in _LAUNCHERS:
        if not os.environ.get(rank_name):
            continue
        size = os.environ.get(size_name)
        if size and size != world_size:
            raise UsageError(
                f"The environment has WORLD_SIZE={world_size!r} and no RANK, but {size_name}="
                f"{size!r}. Start one task for each rank, or pass rank and world_size."
            )
        if not size and os.environ.get("SLURM_JOB_ID") and rank_name == "SLURM_PROCID":
            raise UsageError(
                f"The environment has WORLD_SIZE={world_size!r}, but SLURM started this process "
                "alone. Start the ranks with srun or torchrun, or unset WORLD_SIZE."
            )
        return rank_name
    return "RANK"


def _rank_in(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
    if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
        return int(rank), int(size)
    raise UsageError(
        f"The environment has {size_name}={size!r} and {rank_name}={rank!r}, which name "
        "no rank. Initialise torch.distributed first, or pass rank and world_size."
    )


def group_size() -> int:
    """How many ranks the process group has, or 0 if there is none."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def group_store() -> Any:
    """Our own keys in the process group's store, or None if it has none."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun may keep its store.
    with contextlib.suppress(AttributeError, RuntimeError):  # torch does not make the store public.
        store = dist.distributed_c10d._get_default_store()
        return dist.PrefixStore(f"board-loader/{restarts}", store)
    return None


def first_of_all_ranks(question: str, answer: str) -> str:
    """The answer of the rank that came here first. It uses the group's store, and never waits.

    A rank's nth call with a question is compared with the other ranks' nth.
    """
    _times_asked[question] += 1
    if store := group_store():
        return store.compare_set(f"{question}/{_times_asked[question]}", "", answer).decode()
    return answer
