"""Finds the sources whose results still stand, so that a resumed run ends as a fresh one would.

The journal holds ["begin", key], then a source's files and ["record", record] for each frame, then ["done", key].
"""

import hashlib
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from minidet.errors import MinidetError
from minidet.images.sources import Frame, Source, frames_of
from minidet.outputs.folder import Folder, checksum
from minidet.outputs.job import Outcome
from minidet.outputs.layout import Place


@dataclass(frozen=True, eq=False)
class Task:
    source: Source
    place: Place
    key: str | None  # changes with the file and with the names of its outputs; None where there is no file

    @classmethod
    def of(cls, source: Source, place: Place) -> "Task":
        try:
            now = os.stat(source.name)
        except (OSError, ValueError):
            return cls(source, place, None)
        # Copying can forge a modification time, but not the time of the last change.
        facts = [os.path.abspath(source.name), now.st_size, now.st_mtime_ns, now.st_ctime_ns, source.name, *place]
        return cls(source, place, hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:24])


def check_settings(folder: Folder, settings: dict[str, Any]) -> None:
    before = next((value for _, kind, value in folder.entries() if kind == "settings"), None)
    now = json.loads(json.dumps(settings))
    if before and (changed := [name for name in now if before.get(name) != now[name]]):
        raise MinidetError(
            f"cannot resume: the run in {folder.path} was made with other settings ({', '.join(changed)})"
        )


def keep_what_stands(folder: Folder, tasks: Iterable[Task]) -> dict[str | None, int]:
    """The journal's offset, by key, of each source that is finished and unchanged, with unchanged files.

    Every other file of the run moves to `earlier/N/`.
    """
    keys, standing = {task.key for task in tasks} - {None}, dict[str | None, int]()
    start, intact = 0, False
    doubtful, current = set[str](), list[str]()  # names of files
    for offset, kind, value in folder.entries():
        if kind in ("begin", "settings"):  # whatever came before is unfinished, or belongs to no source
            doubtful.update(current)
            start, intact, current = offset, kind == "begin" and value in keys, []
        elif kind == "file":
            current.append(value)
        elif kind == "checksum":
            intact = intact and checksum(folder.path / value[0]) == value[1]
        elif kind == "torn":
            intact = False
        elif kind == "done" and intact:
            standing[value], current = start, []
    doubtful.update(current)
    for start in standing.values():  # a later attempt may have finished a file that an earlier one began
        doubtful.difference_update(_of_source(folder, start, "file"))
    folder.retire(doubtful)
    return standing


def _of_source(folder: Folder, start: int, wanted: str) -> Iterator[Any]:
    entries = takewhile(lambda entry: entry[1] != "done", folder.entries(start))
    return (value for _, kind, value in entries if kind == wanted)


def outcomes_in_order(
    tasks: Iterable[Task],
    work: Callable[[Iterator[Frame]], Iterator[Outcome]],
    folder: Folder | None,
    standing: dict[str | None, int],
) -> Iterator[tuple[Task | None, Outcome]]:
    """Each frame's outcome with its task, or with None where the record is reused and there is nothing to write."""
    waiting: deque[Task | int] = deque()  # `work` reads ahead: a task for each frame given to it, or an offset

    def frames() -> Iterator[Frame]:
        for task in tasks:
            if task.key in standing:
                waiting.append(standing[task.key])
                continue
            for frame in frames_of(task.source):
                waiting.append(task)
                yield frame

    def reused() -> Iterator[tuple[None, Outcome]]:
        while folder and waiting and isinstance(start := waiting[0], int):
            waiting.popleft()
            yield from ((None, Outcome(record)) for record in _of_source(folder, start, "record"))

    for outcome in work(frames()):
        yield from reused()
        task = waiting.popleft()
        assert isinstance(task, Task)
        yield task, outcome
    yield from reused()
