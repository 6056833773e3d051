"""results.jsonl: one line per picture, written after its other files, and so also the log that a run resumes from."""

import filecmp
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from minidet.errors import MinidetError
from minidet.outputs.formats import Record
from minidet.weights_io.files import write_atomically

RESULTS, SETTINGS, TABLE, COCO = "results.jsonl", "settings.json", "results.csv", "results.coco.json"


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[Path]:
    """The folder, or a numbered one inside it while another run is writing there."""
    with ExitStack() as held:
        for number in count(1):
            chosen = folder / f"run{number}" if number > 1 else folder
            chosen.mkdir(parents=True, exist_ok=True)
            with suppress(filelock.Timeout):
                held.enter_context(filelock.FileLock(chosen / ".lock", timeout=0))
                break
            if resume:
                raise MinidetError(f"another run is still writing to {folder}")
        if chosen != folder:
            logging.getLogger("minidet").info("Another run is writing to %s, so this one uses %s.", folder, chosen)
        yield chosen


class Journal:
    def __init__(self, folder: Path, settings: dict[str, Any], resume: bool):
        self.folder, self.path, self._earlier = folder, folder / RESULTS, None
        text = json.dumps(settings, indent=1)
        if resume and self.path.exists():
            self._check_same(json.loads(text))
            self._drop_last_source()
            return
        if self.path.exists():  # a forgotten --resume must not cost a night's work
            self._earlier = next(path for number in count(1) if not (path := folder / "earlier" / str(number)).exists())
            self._earlier.mkdir(parents=True)
            for name in (RESULTS, SETTINGS, TABLE, COCO):
                with suppress(FileNotFoundError):
                    (folder / name).rename(self._earlier / name)
        write_atomically(folder / SETTINGS, text.encode())
        self.path.touch()

    def _check_same(self, settings: dict[str, Any]) -> None:
        try:
            before = dict(json.loads((self.folder / SETTINGS).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise MinidetError(f"cannot resume: {self.folder / SETTINGS} is missing or damaged") from None
        if changed := [name for name in settings if before.get(name) != settings[name]]:
            raise MinidetError(
                f"cannot resume: the run in {self.folder} was made with other settings ({', '.join(changed)})"
            )

    def _drop_last_source(self) -> None:
        """A video may have stopped halfway, and the last line may be torn."""
        keep = position = 0
        source = None
        with self.path.open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                    if record["source"] != source:
                        keep, source = position, record["source"]
                except (ValueError, KeyError, TypeError):
                    break
                position += len(line)
        os.truncate(self.path, keep)

    def records(self) -> Iterator[Record]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)

    def append(self, line: str) -> None:
        with self.path.open("ab", buffering=0) as file:
            start, data = file.tell(), line.encode() + b"\n"
            if file.write(data) != len(data):
                file.truncate(start)
                raise OSError(f"cannot write {self.path}: the disk is full")

    def finish(self) -> None:
        """An earlier run's results need no keeping if this one has repeated them."""
        if self._earlier and not any(
            filecmp.cmpfiles(self._earlier, self.folder, os.listdir(self._earlier), False)[1:]
        ):
            shutil.rmtree(self._earlier)
            with suppress(OSError):  # it holds others
                self._earlier.parent.rmdir()
