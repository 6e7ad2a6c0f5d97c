"""The state in which users save where a feed stands.

Version 1 is that of a plain feed at commit 0. Any other has version 2, which adds the options that
shape an epoch, the `Scope`, and what was taken of each part.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from loader.errors import UsageError, check_int
from loader.feed.cursor import Place
from loader.feed.parts import Parts, Scope

VERSION = 2

_LARGEST = 2**63 - 1
_OTHER_DATASET = "It is from another dataset; to start on this one, call set_epoch instead."


def pack_state(
    parts: Parts,
    identity: dict[str, Any],
    epoch: int,
    scope: Scope,
    place: Place,
    worker: list[int] | None,
) -> dict[str, Any]:
    """In a DataLoader worker, whose place is its own, `worker` is [id, workers, global batch]."""
    state = {"version": 1, "split": identity["split"], "dataset": parts.fingerprint(scope.commits)}
    state |= identity | {"epoch": epoch, "place": min(place.total, parts.epoch_size(scope))}
    if parts.has_options or scope.refreshed or any(scope.commits):
        taken = place.taken and list(place.taken)
        state |= {"version": 2, **parts.options(), **dataclasses.asdict(scope), "taken": taken}
    return state | {"worker": worker} if worker else state


def unpack_state(
    state: Any, parts: Parts, identity: dict[str, Any], worker: list[int] | None
) -> tuple[int, Scope, Place]:
    """The epoch and the rest, if the state is one that this feed can go on from."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise UsageError("This is not a feed's state. Pass what feed.state_dict() returned.")
    if state["version"] > VERSION:
        raise UsageError(
            f"The state has version {state['version']}, and this release of board-loader reads "
            f"up to {VERSION}. Upgrade board-loader."
        )
    needed = {*identity, "dataset", "epoch", "place"}
    if state["version"] > 1:
        needed |= {"taken", *(field.name for field in dataclasses.fields(Scope))}
    if missing := needed - state.keys():
        raise UsageError(f"The state lacks {min(missing)!r}. Pass all that state_dict() returned.")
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

    scope = _scope(state, parts)
    total = check_int("The state's place", state["place"], 0, parts.epoch_size(scope))
    taken = None
    if total and (streams := parts.streams(scope, 0, None)):
        taken = _numbers("taken", state.get("taken"), 0, streams.quotas)
        if sum(taken) != total:
            raise UsageError("The state's place and taken do not agree. Pass it as it was saved.")
    return check_int("The state's epoch", state["epoch"], 0, _LARGEST), scope, Place(total, taken)


def _argument(name: str, state: Mapping[str, Any], parts: Parts) -> str:
    """The one that gives a feed the state's value. A mixture takes its windows by path."""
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


def _scope(state: Mapping[str, Any], parts: Parts) -> Scope:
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
        return parts.first_scope(commits)
    positions = [part.positions(commit) for part, commit in zip(parts.parts, commits, strict=True)]
    return Scope(
        commits,
        _numbers("sizes", state["sizes"], 0, positions),
        _numbers("offsets", state["offsets"], -_LARGEST, unlimited),
        check_int("The state's fresh", state["fresh"]),
        bool(state["refreshed"]),
    )


def _numbers(name: str, values: Any, least: int, most: list[int]) -> list[int]:
    if not isinstance(values, list | tuple) or len(values) != len(most):
        raise UsageError(f"The state's {name} must have a number for each of {len(most)} parts.")
    pairs = zip(values, most, strict=True)
    return [check_int(f"The state's {name}", value, least, limit) for value, limit in pairs]
