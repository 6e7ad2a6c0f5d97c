"""A feed's state as users store it: a few JSON-safe values, checked when they come back."""

from collections.abc import Mapping
from typing import Any

from loader.errors import UsageError, whole_number

VERSION = 1


def pack_state(
    identity: dict[str, Any], epoch: int, place: int, worker: list[int] | None
) -> dict[str, Any]:
    """In a DataLoader worker, whose place is its own, `worker` is [id, workers, global batch]."""
    state = {"version": VERSION, **identity, "epoch": epoch, "place": place}
    return state | {"worker": worker} if worker else state


def unpack_state(
    state: Any, identity: dict[str, Any], positions: int, worker: list[int] | None
) -> tuple[int, int]:
    """The epoch and the place, if the state is one that this feed can go on from."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise UsageError("This is not a feed's state. Pass what feed.state_dict() returned.")
    if state["version"] > VERSION:
        raise UsageError(
            f"The state has version {state['version']}, and this release of board-loader reads "
            f"up to {VERSION}. Upgrade board-loader."
        )
    if missing := {*identity, "epoch", "place"} - state.keys():
        raise UsageError(f"The state lacks {min(missing)!r}. Pass all that state_dict() returned.")
    for name, value in identity.items():
        if state[name] != value:
            remedy = (
                "It is from another dataset; to start on this one, call set_epoch instead."
                if name == "dataset"
                else f"Make the feed with {name}={state[name]!r}."
            )
            raise UsageError(
                f"The state has {name} {state[name]!r}, but this feed has {value!r}. {remedy}"
            )
    if "worker" in state and list(state["worker"]) != worker:
        raise UsageError(
            "The state is that of one DataLoader worker, and loads only through a "
            "StatefulDataLoader with the same num_workers and the same global batch."
        )
    epoch = whole_number("The state's epoch", state["epoch"], 0, 2**63 - 1)
    return epoch, whole_number("The state's place", state["place"], 0, positions)
