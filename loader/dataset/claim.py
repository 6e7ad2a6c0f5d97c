"""One conversion at a time in a destination, on stores that have no locks.

A conversion writes a claim file, then looks for others; if it sees none, any later rival will see
its own. It renews the file while it lives, so a claim that stops changing has been abandoned.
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
from pathlib import Path
from typing import Self

from loader.errors import MissingError, StorageError
from loader.storage import WritablePath

PREFIX = ".board-loader-claim-"
RENEW_SECONDS = 2.0
ABANDONED_SECONDS = 20.0

_NAME = re.compile(re.escape(PREFIX) + "[0-9a-f]+")


class Claim:
    def __init__(self, folder: WritablePath) -> None:
        self._folder = folder
        self.file = folder / f"{PREFIX}{secrets.token_hex(8)}"
        self._stop = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="board-loader-claim", daemon=True)

    def __enter__(self) -> Self:
        try:
            while True:
                for rival in self._rivals():
                    self._outwait(rival)
                self._write()
                if not self._rivals():
                    break
                self.file.delete()  # Two started at once. Both step back, for different times.
                time.sleep(random.SystemRandom().uniform(0, 1))
            self._renewer.start()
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
        """Call before changing what readers see."""
        # A renewal that stalled may bring back a claim that was taken over, so look for rivals too.
        if not self.file.exists() or self._rivals():
            raise StorageError(
                f"{self._folder} was taken over by another conversion while this one was stalled. "
                "Run the same command again when that has ended."
            )

    def _rivals(self) -> list[WritablePath]:
        found = self._folder.walk(lambda name: bool(_NAME.fullmatch(name)))
        files = [self._folder.at(file.path) for file in found if file.path != self.file.path]
        return [file for file in files if file.path.rpartition("/")[0] == self._folder.path]

    def _outwait(self, rival: WritablePath) -> None:
        """Return once the rival is gone or dead. Raise if it shows a sign of life."""
        deadline = time.monotonic() + ABANDONED_SECONDS
        with contextlib.suppress(MissingError):
            seen = rival.read()
            while time.monotonic() < deadline and not _is_dead_here(seen):
                time.sleep(0.2)
                if rival.read() != seen:
                    raise StorageError(
                        f"Another conversion is writing to {self._folder}. "
                        "Wait for it to end, or choose another destination."
                    )
            rival.delete()

    def _write(self) -> None:
        claim = {"machine": _machine(), "pid": os.getpid(), "renewal": secrets.token_hex(8)}
        self.file.write(json.dumps(claim).encode())

    def _renew(self) -> None:
        while not self._stop.wait(RENEW_SECONDS):
            with contextlib.suppress(StorageError):
                if self.file.exists():  # A claim that was taken over must stay lost.
                    self._write()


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
