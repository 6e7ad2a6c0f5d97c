"""A feed's cursor as the dict that users save, and back.

Version 1 is that of a feed of one dataset, at commit 0 and with no options. Any other feed has
version 2, which adds the options that shape an epoch, its data, and what was served of each part.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from loader.errors import UsageError, check_int
from loader.feed.cursor import Cursor
from loader.feed.parts import EpochData, Parts

VERSION = 2
MAX_EPOCH = 2**63 - 1

_ADDED_IN_VERSION_2 = ("commits", "sizes", "offsets", "fresh", "refreshed", "taken")
_LARGEST = 2**63 - 1
_OTHER_DATASET = "It is from another dataset; to start on this one, call set_epoch instead."


def pack_state(
    cursor: Cursor, parts: Parts, identity: dict[str, Any], worker: list[int] | None
) -> dict[str, Any]:
    """The JSON-safe state of a feed.

    Args:
        identity: The split, seed and shuffle, on which the order depends too.
        worker: In a DataLoader worker, whose state is its own: [id, workers, global batch].
    """
    data = cursor.data
    state = {"version": 1, "split": identity["split"], "dataset": parts.fingerprint(data.commits)}
    state |= identity | {"epoch": cursor.epoch, "place": cursor.samples_served}
    if parts.has_options or data.refreshed or any(data.commits):
        place_says_all = data.single_pass or not cursor.samples_served
        state |= {
            "version": 2,
            **parts.options(),
            "commits": list(data.commits),
            "sizes": list(data.sizes),
            "offsets": list(data.offsets),
            "fresh": data.fresh,
            "refreshed": data.refreshed,
            "taken": None if place_says_all else list(cursor.served),
        }
    if worker:
        state["worker"] = worker
    return state


def unpack_state(
    state: Any, parts: Parts, identity: dict[str, Any], worker: list[int] | None
) -> tuple[int, EpochData, tuple[int, ...]]:
    """The epoch, its data and what was served, if this feed can go on from the state."""
    _check_keys(state, identity)
    for name, value in (identity | parts.options()).items():
        saved = state.get(name)
        if (list(saved) if isinstance(saved, tuple) else saved) != value:
            raise UsageError(
                f"The state has {name} {saved!r}, but this feed has {value!r}. "
                f"Make the feed with {_argument(name, state, parts)}."
            )
    if "worker" in state and list(state["worker"]) != worker:
        raise UsageError(
            "The state is that of one DataLoader worker, and loads only through a "
            "StatefulDataLoader with the same num_workers and the same global batch."
        )
    data = _epoch_data(state, parts)
    return check_int("The state's epoch", state["epoch"], 0, MAX_EPOCH), data, _served(state, data)


def _check_keys(state: Any, identity: dict[str, Any]) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise UsageError("This is not a feed's state. Pass what feed.state_dict() returned.")
    if state["version"] > VERSION:
        raise UsageError(
            f"The state has version {state['version']}, and this release of board-loader reads "
            f"up to {VERSION}. Upgrade board-loader."
        )
    needed = {*identity, "dataset", "epoch", "place"}
    if state["version"] > 1:
        needed.update(_ADDED_IN_VERSION_2)
    if missing := needed - state.keys():
        raise UsageError(f"The state lacks {min(missing)!r}. Pass all that state_dict() returned.")


def _argument(name: str, state: Mapping[str, Any], parts: Parts) -> str:
    """The argument that gives a feed the state's value. A mixture takes its windows by path."""
    if name == "weights":
        return "the same parts and weights, in the same order"
    if name not in ("window", "counted") or not isinstance(state.get("window"), list | tuple):
        return f"{name}={state.get(name)!r}"
    named = {
        str(part.path): window
        for i, (part, window) in enumerate(zip(parts.parts, state["window"], strict=False))
        if window or i in (state.get("counted") or ())
    }
    return f"window={named or None}"


def _epoch_data(state: Mapping[str, Any], parts: Parts) -> EpochData:
    unlimited = [_LARGEST] * len(parts.parts)
    commits = _numbers("commits", state.get("commits", [0]), 0, unlimited)
    try:
        fingerprint = parts.fingerprint(commits)
    except UsageError as error:
        raise UsageError(f"The state does not fit: {error} {_OTHER_DATASET}") from None
    if state["dataset"] != fingerprint:
        raise UsageError(
            f"The state has dataset {state['dataset']!r}, but this feed has {fingerprint!r}. "
            f"{_OTHER_DATASET}"
        )
    if state["version"] == 1:
        return parts.epoch_data(commits)
    positions = [part.positions(commit) for part, commit in zip(parts.parts, commits, strict=True)]
    return parts.epoch_data(
        commits,
        sizes=_numbers("sizes", state["sizes"], 0, positions),
        offsets=_numbers("offsets", state["offsets"], -_LARGEST, unlimited),
        fresh=check_int("The state's fresh", state["fresh"]),
        refreshed=bool(state["refreshed"]),
    )


def _served(state: Mapping[str, Any], data: EpochData) -> tuple[int, ...]:
    place = check_int("The state's place", state["place"], 0, data.epoch_size)
    if data.single_pass:
        return (place,)
    if place == 0:
        return (0,) * len(data.quotas)
    served = _numbers("taken", state.get("taken"), 0, data.quotas)
    if sum(served) != place:
        raise UsageError("The state's place and taken do not agree. Pass it as it was saved.")
    return served


def _numbers(name: str, values: Any, least: int, most: Sequence[int]) -> tuple[int, ...]:
    """The state's list `name`, with a number for each part from `least` to that part's `most`."""
    if not isinstance(values, list | tuple) or len(values) != len(most):
        raise UsageError(f"The state's {name} must have a number for each of {len(most)} parts.")
    pairs = zip(values, most, strict=True)
    return tuple(check_int(f"The state's {name}", value, least, limit) for value, limit in pairs)
