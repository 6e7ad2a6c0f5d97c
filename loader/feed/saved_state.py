"""A feed's state as the dict that users save, and back. docs/internals.md describes it."""

from collections.abc import Mapping
from typing import Any

from loader.errors import PrunedError, UsageError, check_bool, check_int, check_positive
from loader.feed.parts import Part, Parts
from loader.feed.sampling import Batching
from loader.feed.state import Draw, State, replanned, resumed, samples_for_reuse, shared_out

VERSION = 4
MAX_EPOCH = 2**63 - 1

_OTHER_DATASET = "It is from another dataset; to start on this one, call set_epoch instead."
_WITHOUT_THE_STATE = (
    "Go on without the feed's state, by calling feed.refresh(), and let prune keep more."
)


def pack_state(state: State, identity: dict[str, Any], worker: list[int] | None) -> dict[str, Any]:
    """The JSON-safe form of a state.

    Args:
        identity: The split, seed and shuffle, on which the order depends too.
        worker: In a DataLoader worker, whose state is its own: [id, workers, global batch].
    """
    parts = []
    for draw, served in zip(state.draws, state.served, strict=True):
        fields = draw._asdict()
        size = len(fields.pop("indices"))
        parts.append(fields | {"size": size, "served": served})
    saved = {"version": VERSION, **identity, "epoch": state.epoch, "place": sum(state.served)}
    saved |= {"fresh": state.fresh, "has_trained": state.has_trained, "parts": parts}
    return saved | {"worker": worker} if worker else saved


def unpack_state(
    saved: Any, parts: Parts, identity: dict[str, Any], worker: list[int] | None, batching: Batching
) -> State:
    """The state from which this feed goes on, or an error if it cannot."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get("version"), int):
        raise UsageError("This is not a feed's state. Pass what feed.state_dict() returned.")
    if saved["version"] > VERSION:
        raise UsageError(
            f"The state has version {saved['version']}, and this release of board-loader reads "
            f"up to {VERSION}. Upgrade board-loader."
        )
    for name, value in identity.items():
        if _entry(saved, name) != value:
            raise UsageError(
                f"The state has {name} {saved[name]!r}, but this feed has {value!r}. "
                f"Make the feed with {name}={saved[name]!r}."
            )
    if "worker" in saved and list(saved["worker"]) != worker:
        raise UsageError(
            "The state is that of one DataLoader worker, and loads only through a "
            "StatefulDataLoader with the same num_workers and the same global batch."
        )

    is_old = saved["version"] < VERSION
    state = _state(_migrated(saved, parts) if is_old else saved, parts)
    # An old state's epoch stays as its release planned it, unless the feed was tuned.
    keeps_plan = is_old and any(state.quotas) and _has_options_of(saved, state, parts)
    if not (state.has_begun or keeps_plan):
        state = replanned(state, parts)
    state = resumed(state, batching)
    if not state.used_up:
        _refuse_if_pruned(state, parts)
    return state


def _state(saved: Mapping[str, Any], parts: Parts) -> State:
    entries = _for_each_part(saved, "parts", parts)
    draws = tuple(_draw(entry, part) for entry, part in zip(entries, parts.parts, strict=True))
    served = tuple(
        _number(entry, "served", most=draw.quota)
        for entry, draw in zip(entries, draws, strict=True)
    )
    if _number(saved, "place") != sum(served):
        raise UsageError("The state's place and its parts do not agree. Pass it as it was saved.")
    return State(
        epoch=_number(saved, "epoch", most=MAX_EPOCH),
        draws=draws,
        served=served,
        fresh=None if _entry(saved, "fresh") is None else _number(saved, "fresh"),
        has_trained=_flag(saved, "has_trained"),
    )


def _draw(entry: Any, part: Part) -> Draw:
    commit = _number(entry, "commit")
    total = _total_if_same(part, commit, _entry(entry, "fingerprint"))
    size, sample_by = _number(entry, "size", most=total), _entry(entry, "sample_by")
    if not isinstance(start := _entry(entry, "start"), int):
        raise UsageError(f"The state's start must be a whole number, not {start!r:.60}.")
    return Draw(
        commit=commit,
        fingerprint=entry["fingerprint"],
        indices=range(total - size, total),
        in_memory=_flag(entry, "in_memory"),
        sample_by=None if sample_by is None else str(sample_by),
        scales_weights=_flag(entry, "scales_weights"),
        pass_length=_number(entry, "pass_length", least=1) if sample_by and size else size,
        start=start,
        quota=_number(entry, "quota", most=None if size else 0),
        is_counted=_flag(entry, "is_counted"),
    )


def _total_if_same(part: Part, commit: int, fingerprint: Any) -> int:
    """How many positions the part has at that commit, if they are those that the state names."""
    try:
        own = part.fingerprint(commit)
    except PrunedError as error:
        raise PrunedError(f"The state cannot be used. {error} {_WITHOUT_THE_STATE}") from None
    except UsageError as error:
        raise UsageError(f"The state does not fit: {error} {_OTHER_DATASET}") from None
    if fingerprint != own:
        raise UsageError(
            f"The state has dataset {fingerprint!r}, but {part.root} is {own!r}. {_OTHER_DATASET}"
        )
    return part.total(commit)


def _refuse_if_pruned(state: State, parts: Parts) -> None:
    for draw, part in zip(state.draws, parts.parts, strict=True):
        if draw.indices and draw.indices.start < part.pruned:
            raise PrunedError(
                f"The state's epoch draws on positions of {part.root} from {draw.indices.start:,} "
                f"on, and those below {part.pruned:,} were pruned. {_WITHOUT_THE_STATE}"
            )


def _migrated(old: Mapping[str, Any], parts: Parts) -> dict[str, Any]:
    """A state of version 1 to 3 as one of version 4.

    Those stored the feed's options, from which this works out the epoch that their release served.
    """
    epoch, place = _number(old, "epoch", most=MAX_EPOCH), _number(old, "place")
    old = {**old, "fingerprints": str(_entry(old, "dataset")).split()}
    fingerprints = _for_each_part(old, "fingerprints", parts)
    if old["version"] == 1:
        total = _total_if_same(parts.parts[0], 0, fingerprints[0])
        old |= {"commits": [0], "sizes": [total], "offsets": [0], "fresh": 0, "refreshed": False}
    commits, sizes = _numbers(old, "commits", parts), _numbers(old, "sizes", parts)
    sample_by = _entry(old, "sample_by") if old["version"] == 3 else None
    lengths = _numbers(old, "lengths", parts) if sample_by else sizes
    offsets = _numbers(old, "offsets", parts, least=-(2**63))
    is_mixture = bool(old.get("weights"))
    weights = _for_each_part(old, "weights", parts) if is_mixture else [1]
    weights = [check_positive("A state's weight", weight) for weight in weights]
    windows = _for_each_part(old, "window", parts) if is_mixture else [old.get("window")]

    counted = [i for i, window in enumerate(windows) if window is not None]
    size = _number(old, "epoch_size", least=1) if old.get("epoch_size") else sum(lengths)
    if old.get("reuse"):
        counted = [
            check_int("The state's counted", i, 0, len(sizes) - 1)
            for i in old.get("counted") or [0]
        ]
        reuse = check_positive("The state's reuse", old["reuse"])
        size = samples_for_reuse(reuse, _number(old, "fresh"), weights, counted)
    quotas = shared_out(size if all(lengths) else 0, weights)
    served = _numbers(old, "taken", parts) if is_mixture and place else [place] * len(sizes)

    entries = []
    for i, part in enumerate(parts.parts):
        _total_if_same(part, commits[i], fingerprints[i])
        in_memory = windows[i] is not None or bool(sample_by) or part.is_mixed_poorly(commits[i])
        epoch_is_pass = not (is_mixture or in_memory or old.get("epoch_size") or old.get("reuse"))
        entry = {
            "commit": commits[i],
            "fingerprint": fingerprints[i],
            "size": sizes[i],
            "in_memory": in_memory,
            "sample_by": sample_by,
            "scales_weights": not sample_by,
            "pass_length": lengths[i],
            "start": epoch * quotas[i] + (0 if epoch_is_pass else offsets[i]),
            "quota": quotas[i],
            "is_counted": i in counted,
            "served": served[i],
        }
        entries.append(entry)
    fresh = _entry(old, "fresh") if _entry(old, "refreshed") else None
    return old | {"fresh": fresh, "has_trained": epoch > 0, "parts": entries}


def _has_options_of(old: Mapping[str, Any], state: State, parts: Parts) -> bool:
    """Whether a state of version 1 to 3 is from a feed with the options that this one has."""
    saved = [old.get(name) for name in ("epoch_size", "reuse", "sample_by")]
    used = [part.newest(commit) for part, commit in zip(parts.parts, state.commits, strict=True)]
    return (
        saved == [parts.epoch_size, parts.reuse, parts.sample_by]
        and tuple(old.get("weights") or ()) == (parts.weights or ())
        and used == [draw.indices for draw in state.draws]
    )


def _entry(saved: Any, name: str) -> Any:
    if not isinstance(saved, Mapping) or name not in saved:
        raise UsageError(f"The state lacks {name!r}. Pass all that state_dict() returned.")
    return saved[name]


def _number(saved: Any, name: str, least: int = 0, most: int | None = None) -> int:
    return check_int(f"The state's {name}", _entry(saved, name), least, most)


def _flag(saved: Any, name: str) -> bool:
    return check_bool(f"The state's {name}", _entry(saved, name))


def _for_each_part(saved: Any, name: str, parts: Parts) -> list[Any]:
    values = _entry(saved, name)
    if not isinstance(values, list | tuple) or len(values) != len(parts.parts):
        raise UsageError(
            f"The state's {name} are not those of a feed of {len(parts.parts)} dataset(s). "
            "Make the feed with the same parts, in the same order."
        )
    return list(values)


def _numbers(saved: Any, name: str, parts: Parts, least: int = 0) -> list[int]:
    return [check_int(f"The state's {name}", n, least) for n in _for_each_part(saved, name, parts)]
