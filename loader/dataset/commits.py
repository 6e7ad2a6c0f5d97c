"""The commits of a growing dataset, each of which adds one build.

Commit n is a file of one line, created only if it is absent. A writer that loses the race for n
tries n + 1, so no process can undo another's work, however long it stalls. Every hundred commits
are also joined in a summary, which keeps opening quick.
"""

import json
import re
import time
from collections.abc import Iterator

from loader.dataset.manifest import BAD_JSON, VERSION, Build, checksum
from loader.errors import DataError, MissingError
from loader.storage import ReadablePath, WritablePath

SUMMARY_COMMITS = 100


def commit_file(log: ReadablePath, number: int) -> ReadablePath:
    return log / f"{number:010d}.json"


def commit_line(number: int, build: Build) -> bytes:
    content = {"version": VERSION, "commit": number, "build": build.to_json()}
    signed = content | {"sha256": checksum(content)}
    return json.dumps(signed, separators=(",", ":")).encode() + b"\n"


def read_commits(log: ReadablePath, after: int, summaries: bool = True) -> Iterator[Build]:
    """The builds of the commits from `after` + 1 to the newest."""
    number = after
    while True:
        start = number - number % SUMMARY_COMMITS
        if summaries and (builds := _read(_summary_file(log, start), start, SUMMARY_COMMITS)):
            yield from builds[number - start :]
            number = start + SUMMARY_COMMITS
            continue
        while number < start + SUMMARY_COMMITS:
            if not (build := _read_commit(log, number + 1)):
                return
            yield build
            number += 1


def newest_listed(log: WritablePath) -> int:
    """The highest number of any commit's file, which shows a gap of any length."""
    names = (re.search(r"/(\d{10})\.json$", file.path) for file in log.walk())
    return max((int(name[1]) for name in names if name), default=0)


def missing_commit(log: ReadablePath, number: int) -> DataError:
    return DataError(
        f"{commit_file(log, number)} is missing, though later commits are there. "
        "Restore it from a copy."
    )


class Committer:
    """Adds builds to a log, beside any number of other processes."""

    def __init__(self, log: WritablePath, newest: int) -> None:
        """The builds that it is given must not be among the commits up to `newest`."""
        self._log, self.newest = log, newest
        self._last_try = "", 0  # a build's id, and `newest` before it was first tried

    def commit(self, build: Build) -> bool:
        """False if the build was there already, as after a try whose answer was lost."""
        if self._last_try[0] != build.id:
            self._last_try = build.id, self.newest
        self.newest = self._last_try[1]  # So a repeat finds the build, wherever a try was cut off.
        while True:
            file = self._log.at(commit_file(self._log, self.newest + 1).path)
            if file.create(commit_line(self.newest + 1, build)):
                self.newest += 1
                return True
            others = [each.id for each in read_commits(self._log, self.newest)]
            if build.id in others:
                return False
            self.newest += len(others)
            if not others:  # A network's disk may not show the rival's file at once.
                time.sleep(0.05)

    def summarise(self, since: int) -> None:
        """Write the summaries that the commits after `since` have completed, if nobody has."""
        for start in range(
            since - since % SUMMARY_COMMITS, self.newest - SUMMARY_COMMITS + 1, SUMMARY_COMMITS
        ):
            summary = self._log.at(_summary_file(self._log, start).path)
            if not summary.exists():
                numbers = range(start + 1, start + SUMMARY_COMMITS + 1)
                data = b"".join(commit_file(self._log, number).read() for number in numbers)
                _parse(data, summary, start, SUMMARY_COMMITS)
                summary.replace(data)


def _summary_file(log: ReadablePath, after: int) -> ReadablePath:
    return log / f"{after + 1:010d}-{after + SUMMARY_COMMITS:010d}.jsonl"


def _read_commit(log: ReadablePath, number: int) -> Build | None:
    builds = _read(commit_file(log, number), number - 1, 1)
    if not builds and _read(commit_file(log, number + 1), number, 1):
        builds = _read(commit_file(log, number), number - 1, 1)  # Both may just have been made.
        if not builds:
            raise missing_commit(log, number)
    return builds[0] if builds else None


def _read(file: ReadablePath, after: int, count: int) -> list[Build]:
    """Empty if there is no such file."""
    try:
        return file.recheck(lambda: _parse(file.read(), file, after, count))
    except MissingError:
        return []


def _parse(data: bytes, file: ReadablePath, after: int, count: int) -> list[Build]:
    builds = []
    try:
        for number, line in enumerate(data.splitlines(), after + 1):
            content = json.loads(line)
            if content["version"] > VERSION:
                raise DataError(
                    f"{file} has format version {content['version']}, and this release of "
                    f"board-loader reads up to {VERSION}. Upgrade board-loader."
                )
            if content.pop("sha256") != checksum(content) or content["commit"] != number:
                raise ValueError("its checksum or its number does not match")
            builds.append(Build.from_json(content["build"]))
        if len(builds) != count:
            raise ValueError("it is cut short")
    except BAD_JSON as error:
        remedy = "Delete it, since it only repeats commits." if count > 1 else "Restore it."
        raise DataError(f"{file} is damaged ({error}). {remedy}") from error
    return builds
