"""A feed's cursor as the dict that users save, and back.

Version 1 is that of a feed of one dataset, at commit 0 and with no options. Any other feed has
version 2, which adds the options that shape an epoch, its data, and what was served of each part.
Version 3 is that of a feed with `sample_by`, and adds that and the length of a pass.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from loader.errors import PrunedError, UsageError, check_int, check_positive
from loader.feed.cursor import Cursor
from loader.feed.epochs import EpochData, plan_epoch
from loader.feed.parts import EpochOptions, Parts

VERSION = 3
MAX_EPOCH = 2**63 - 1

_ADDED_IN_VERSION_2 = ("commits", "sizes", "offsets", "fresh", "refreshed", "taken")
_LARGEST = 2**63 - 1
_OTHER_DATASET = "It is from another dataset; to start on this one, call set_epoch instead."
_WITHOUT_THE_STATE = (
    "Go on without the feed's state, by calling feed.refresh(max_new=N), and let prune keep more."
)


def pack_state(
    cursor: Cursor, identity: dict[str, Any], worker: list[int] | None
) -> dict[str, Any]:
    """The JSON-safe state of a feed.

    Args:
        identity: The split, seed and shuffle, on which the order depends too.
        worker: In a DataLoader worker, whose state is its own: [id, workers, global batch].
    """
    data = cursor.data
    state = {"version": 1, "split": identity["split"], "dataset": data.fingerprint}
    state |= identity | {"epoch": cursor.epoch, "place": cursor.samples_served}
    if not data.options.is_plain or data.refreshed or any(data.commits):
        place_says_all = data.single_pass or not cursor.samples_served
        state |= {
            "version": 2,
            **_options_json(data.options),
            "commits": list(data.commits),
            "sizes": list(data.sizes),
            "offsets": list(data.offsets),
            "fresh": data.fresh,
            "refreshed": data.refreshed,
            "taken": None if place_says_all else list(cursor.served),
        }
    if data.options.sample_by:
        state |= {"version": 3, "sample_by": data.options.sample_by, "lengths": list(data.lengths)}
    if worker:
        state["worker"] = worker
    return state


def unpack_state(
    state: Any, parts: Parts, identity: dict[str, Any], worker: list[int] | None
) -> tuple[int, EpochData, tuple[int, ...]]:
    """The epoch, its data and what was served, if this feed can go on from the state."""
    _check_keys(state, identity)
    for name, value in identity.items():
        if state[name] != value:
            raise UsageError(
                f"The state has {name} {state[name]!r}, but this feed has {value!r}. "
                f"Make the feed with {name}={state[name]!r}."
            )
    if "worker" in state and list(state["worker"]) != worker:
        raise UsageError(
            "The state is that of one DataLoader worker, and loads only through a "
            "StatefulDataLoader with the same num_workers and the same global batch."
        )
    data = dataclasses.replace(_epoch_data(state, parts), loaded=True)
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
    if state["version"] > 2:
        needed.update(("sample_by", "lengths"))
    if missing := needed - state.keys():
        raise UsageError(f"The state lacks {min(missing)!r}. Pass all that state_dict() returned.")


def refuse_if_pruned(data: EpochData, parts: Parts) -> None:
    """For a state whose epoch is still to be finished."""
    for number, part in enumerate(parts.parts):
        used = data.indices(number)
        if used and used.start < part.pruned:
            raise PrunedError(
                f"The state's epoch draws on positions of {part.root} from {used.start:,} on, and "
                f"those below {part.pruned:,} were pruned. {_WITHOUT_THE_STATE}"
            )


def _options_json(options: EpochOptions) -> dict[str, Any]:
    is_mixture = options.weights is not None
    return {
        "weights": list(options.weights) if options.weights else None,
        "epoch_size": options.epoch_size,
        "window": list(options.windows) if is_mixture else options.windows[0],
        "reuse": options.reuse,
        "counted": list(options.counted) if is_mixture and options.reuse else None,
    }


def _options(state: Mapping[str, Any], parts: Parts) -> EpochOptions:
    """Those with which the state's epoch was planned. The feed's own may be others."""
    own = _options_json(parts.options)
    saved: dict[str, Any] = {name: state.get(name) for name in own}
    saved = {name: list(v) if isinstance(v, tuple) else v for name, v in saved.items()}
    sample_by = str(state["sample_by"]) if state["version"] > 2 else None
    if saved == own and sample_by == parts.options.sample_by:
        return parts.options
    weights, epoch_size, reuse = saved["weights"], saved["epoch_size"], saved["reuse"]
    windows = saved["window"] if weights else [saved["window"]]
    count = len(parts.parts)
    if not all(isinstance(each, list) and len(each) == count for each in (weights or [1], windows)):
        raise UsageError(
            f"The state has weights {weights!r}, but this feed has {own['weights']!r}. Make the "
            "feed with the same parts, in the same order."
        )
    counted = saved["counted"] or parts.options.counted
    return EpochOptions(
        weights=tuple(check_positive("A state's weight", w) for w in weights) if weights else None,
        epoch_size=epoch_size and check_int("The state's epoch_size", epoch_size, 1),
        windows=tuple(windows),
        reuse=reuse and check_positive("The state's reuse", reuse),
        sample_by=sample_by,
        counted=tuple(check_int("The state's counted", i, 0, count - 1) for i in counted),
        is_plain=not (weights or epoch_size or reuse or sample_by or any(windows)),
    )


def _epoch_data(state: Mapping[str, Any], parts: Parts) -> EpochData:
    options, unlimited = _options(state, parts), [_LARGEST] * len(parts.parts)
    commits = _numbers("commits", state.get("commits", [0]), 0, unlimited)
    try:
        fingerprint = parts.fingerprint(commits)
    except PrunedError as error:
        raise PrunedError(f"The state cannot be used. {error} {_WITHOUT_THE_STATE}") from None
    except UsageError as error:
        raise UsageError(f"The state does not fit: {error} {_OTHER_DATASET}") from None
    if state["dataset"] != fingerprint:
        raise UsageError(
            f"The state has dataset {state['dataset']!r}, but this feed has {fingerprint!r}. "
            f"{_OTHER_DATASET}"
        )
    totals = [part.total(commit) for part, commit in zip(parts.parts, commits, strict=True)]
    if state["version"] == 1:
        return plan_epoch(parts, commits, options=options, sizes=totals)
    return plan_epoch(
        parts,
        commits,
        options=options,
        sizes=_numbers("sizes", state["sizes"], 0, totals),
        lengths=_numbers("lengths", state["lengths"], 0, unlimited) if options.sample_by else None,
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
