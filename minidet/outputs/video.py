"""Annotated frames to a video file, which appears under its name only once it is closed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2

from minidet.kernels.records import Array
from minidet.weights_io.files import replacing


@contextmanager
def recording(path: Path, rate: float, first: Array) -> Iterator[Callable[[Array], None]]:
    """Yields a function that adds a frame. Ctrl-C keeps the frames so far, since that is how a camera's run ends."""
    size, written, interrupt = (max(2, first.shape[1]), max(2, first.shape[0])), 0, None
    with replacing(path.absolute()) as unfinished:
        writer = cv2.VideoWriter(str(unfinished), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), rate, size)

        def add(frame: Array) -> None:
            nonlocal written
            writer.write(frame if frame.shape[1::-1] == size else cv2.resize(frame, size))
            written += 1

        try:
            if not writer.isOpened():
                raise OSError(f"cannot write a {size[0]}x{size[1]} video to {path}")
            yield add
        except KeyboardInterrupt as error:
            interrupt = error
        finally:
            writer.release()
        if cv2.VideoCapture(str(unfinished), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) < written:
            raise OSError(f"cannot write all of {path}. Is the disk full?")  # the writer itself reports nothing
    if interrupt:
        raise interrupt
