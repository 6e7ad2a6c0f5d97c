"""`Secret`: a text that reaches a program's own processes, but no message and no file."""

from multiprocessing.reduction import ForkingPickler
from typing import Any, Self


class Secret:
    """A token, a password or a URL's query. A pickle leaves its text out.

    Args:
        text: None in a copy that has lost it.
        for_tasks: Keep the text in every pickle. This is for one that goes only to a cluster's
            tasks, since their pickles cannot be told from those that are saved.
    """

    def __init__(self, text: str | None, for_tasks: bool = False) -> None:
        self.text = text
        self._for_tasks = for_tasks

    def __reduce__(self) -> tuple[Any, ...]:
        return self.with_text() if self._for_tasks else (Secret, (None,))

    def __deepcopy__(self, _copies: object) -> Self:
        return self  # It would otherwise be copied as it is pickled.

    def with_text(self) -> tuple[Any, ...]:
        """`__reduce__` for a pickle that is not saved."""
        return Secret, (self.text, self._for_tasks)


# multiprocessing has a pickler of its own, for what it sends to a new process, a pool or a queue.
ForkingPickler.register(Secret, Secret.with_text)
