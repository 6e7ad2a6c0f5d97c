"""One conversion at a time in a destination, on stores that have no locks.

Whatever else replaces a manifest, such as a prune, takes the same claim.

A conversion writes a claim file, then looks for others; if it sees none, any later rival will see
its own. It renews the file while it lives, so a claim that stops changing may be taken over.

Its owner may only be stalled, and wake at any point. So the two actions that could harm a successor
are first announced in a file, and only then is the claim confirmed:

- New content is staged, and then moved into place. A successor deletes what others have staged,
  which makes a late move fail.
- Files to be deleted are listed. No store can make a late deletion fail, so a successor does not
  use those files for as long as the list is there.
"""

import contextlib
import json
import os
import random
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, Self

from loader.errors import MissingError, StorageError
from loader.storage import WritablePath

PREFIX = ".board-loader-claim-"
RENEW_SECONDS = 2.0
ABANDONED_SECONDS = 20.0

_STAGED, _DELETING = ".staged", ".deleting"  # These follow the name of a claim's file.


class Claim:
    def __init__(self, folder: WritablePath) -> None:
        self._folder = folder
        self.file = folder / f"{PREFIX}{secrets.token_hex(8)}"
        self._stop = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="board-loader-claim", daemon=True)

    def __enter__(self) -> Self:
        self.file.check_deletable()  # A claim that stayed would hold up the next one.
        try:
            while True:
                for rival in self._of_others():
                    self._outwait(rival)
                self._write()
                if not self._of_others():
                    break
                self.file.delete()  # Two started at once. Both step back, for different times.
                time.sleep(random.SystemRandom().uniform(0, 1))
            self._renewer.start()
            for staged in self._of_others(_STAGED):
                staged.delete()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._renewer.is_alive():
            self._renewer.join()
        with contextlib.suppress(StorageError):  # Then it is abandoned, which is safe.
            self.file.delete()

    def confirm(self) -> None:
        # A renewal that stalled may bring back a claim that was taken over, so look for rivals too.
        if not self.file.exists() or self._of_others():
            self.taken_over()

    def taken_over(self) -> NoReturn:
        raise StorageError(
            f"{self._folder} was taken over by another conversion while this one was stalled. "
            "Run the same command again when that has ended."
        )

    @contextlib.contextmanager
    def replacing(self, target: WritablePath, data: bytes) -> Iterator[None]:
        """Replace `target` when the block ends, unless another has had the claim since it began.

        What the block checks in the folder therefore still holds at the moment of replacing.
        """
        with self._announced(_STAGED, data) as staged:
            yield
            try:
                staged.move_to(target)
            except MissingError:
                self.taken_over()

    def deleting(self, names: list[str]) -> contextlib.AbstractContextManager[object]:
        """From the start of the block to its end, no successor begins to use these files."""
        return self._announced(_DELETING, _signed(names=names))

    def check_not_being_deleted(self, subfolder: str) -> None:
        for file in self._of_others(_DELETING):
            with contextlib.suppress(MissingError):
                listed = file.read()
                if _is_dead_here(listed):
                    file.delete()
                elif f'"{subfolder}/'.encode() in listed:
                    raise StorageError(
                        f"Another conversion stopped while it was deleting "
                        f"{self._folder / subfolder}, and could yet delete what this one writes "
                        f"there. Once that process has ended, delete {file} and run this again."
                    )

    @contextlib.contextmanager
    def _announced(self, ending: str, data: bytes) -> Iterator[WritablePath]:
        file = self._folder.at(self.file.path + ending)
        try:
            file.write(data)
            self.confirm()
            yield file
        finally:
            with contextlib.suppress(StorageError):
                file.delete()

    def _of_others(self, ending: str = "") -> list[WritablePath]:
        """Other processes' claims or, with an ending, their announcements of that kind."""
        pattern = re.compile(f"{re.escape(PREFIX)}[0-9a-f]+{re.escape(ending)}")
        found = (
            self._folder / name for name in self._folder.names(PREFIX) if pattern.fullmatch(name)
        )
        return [file for file in found if file.path != self.file.path + ending]

    def _outwait(self, rival: WritablePath) -> None:
        """Return once the rival is gone or dead. Raise if it shows a sign of life."""
        deadline = time.monotonic() + ABANDONED_SECONDS
        with contextlib.suppress(MissingError):
            seen = rival.read()
            while time.monotonic() < deadline and not _is_dead_here(seen):
                time.sleep(0.2)
                if rival.read() != seen:
                    raise StorageError(
                        f"Another conversion, prune or repair is writing to {self._folder}. "
                        "Wait for it to end, or choose another destination."
                    )
            rival.delete()

    def _write(self) -> None:
        self.file.write(_signed(renewal=secrets.token_hex(8)))

    def _renew(self) -> None:
        while not self._stop.wait(RENEW_SECONDS):
            with contextlib.suppress(StorageError):
                if self.file.exists():  # A claim that was taken over must stay lost.
                    self._write()


def _signed(**content: object) -> bytes:
    """JSON that also says which process wrote it."""
    return json.dumps({"machine": _machine(), "pid": os.getpid()} | content).encode()


def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _is_dead_here(claim: bytes) -> bool:
    try:
        owner = json.loads(claim)
        if owner["machine"] == _machine() and os.name == "posix":
            os.kill(owner["pid"], 0)
    except ProcessLookupError:
        return True
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return False
