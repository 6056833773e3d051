"""Turns what the user names (files, folders, globs, list files, video, cameras) into a stream of frames."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidet.errors import InputError, MinidetError
from minidet.images.decoding import File, has_pages, pages
from minidet.images.video import read_camera, read_video
from minidet.kernels.records import record
from minidet.weights_io.files import FormatError, read_text

# HEIC cannot be decoded. It is listed so that a phone's photographs fail aloud instead of being passed over.
IMAGES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".bmp", ".dib", ".tif", ".tiff", ".webp", ".gif", ".jp2",
    ".avif", ".pgm", ".ppm", ".pbm", ".pnm", ".mpo", ".heic", ".heif",
)  # fmt: skip
VIDEOS = (
    ".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".avi", ".divx", ".mkv", ".webm", ".wmv", ".asf", ".flv",
    ".mpg", ".mpeg", ".m2v", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".mxf", ".ogv", ".dv", ".dav", ".y4m",
    ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg",
)  # fmt: skip
OUTPUT_MARK = ".minidet"  # in the name of every picture that we write, so that no scan reads one back in
LARGEST_LIST = 256 << 20
WINDOWS_HIDDEN = ("$recycle.bin", "system volume information")  # on every drive; the first holds deleted pictures


class Source(NamedTuple):
    name: str  # as given or found
    kind: str  # "image", "video", "camera", or "failure" with the cause in `error`
    error: str | None = None


@record
class Frame:
    source: str | None
    image: Any = None  # whatever `as_picture` takes
    index: int | None = None  # within a video, or a picture that has several frames
    rate: float = 0  # a video's frames per second; 0 for a picture
    error: str | None = None
    time: float | None = None  # seconds since a video's first frame


def _file(name: str) -> Source:
    return Source(name, "video" if name.lower().endswith(VIDEOS) else "image")


def _found(path: str, passed_over: Counter[str]) -> Iterator[Source]:
    """A file that a scan met, if it is an input."""
    stem, suffix = os.path.splitext(path)
    if stem.endswith(OUTPUT_MARK):
        return
    is_pipe_or_device = not os.path.isfile(path) and os.path.exists(path)  # reading one may never end
    if suffix.lower() in IMAGES + VIDEOS and not is_pipe_or_device:
        yield _file(path)
    else:
        passed_over[suffix.lower()] += 1


def _scan(folder: str, passed_over: Counter[str], above: tuple[str, ...] = ()) -> Iterator[Source]:
    """Follows links, except back into a folder that it is in. Hidden files are other programs' business."""
    real = os.path.realpath(folder)
    try:
        names = [] if real in above else sorted(os.listdir(folder))
    except OSError as error:
        yield Source(folder, "failure", error.strerror)
        return
    shown = (name for name in names if not name.startswith(".") and name.lower() not in WINDOWS_HIDDEN)
    for path in (os.path.join(folder, name) for name in shown):
        if os.path.isdir(path):
            yield from _scan(path, passed_over, (*above, real))
        else:
            yield from _found(path, passed_over)


def _listed(name: str, passed_over: Counter[str]) -> Iterator[Source]:
    """One path per line, relative to the list's folder or else to the current one."""
    try:
        lines = read_text(Path(name), LARGEST_LIST).splitlines()
    except (FormatError, OSError) as error:
        yield Source(name, "failure", str(error))
        return
    for line in (line.strip(' \t\xa0"\x1a\ufeff') for line in lines):
        if line and (os.path.exists(line) or not line.startswith("#")):
            near = [os.path.join(os.path.dirname(name), path) for path in (line, line.replace("\\", "/"))]
            path = next(filter(os.path.exists, [*near, line, line.replace("\\", "/")]), line)
            yield from _scan(path, passed_over) if os.path.isdir(path) else [_file(path)]


def _expand(name: str, passed_over: Counter[str]) -> Iterator[Source]:
    if os.path.isdir(name):
        yield from _scan(name, passed_over)
    elif os.path.exists(name):
        yield from _listed(name, passed_over) if name.lower().endswith((".txt", ".lst")) else [_file(name)]
    elif (name.isdecimal() and len(name) < 4) or name.startswith(("rtsp://", "rtsps://")):
        yield Source(name, "camera")
    elif glob.has_magic(name):
        for path in sorted(glob.iglob(name, recursive=True)):
            if os.path.isdir(path):
                yield from () if "**" in name else _scan(path, passed_over)
            else:
                yield from _found(path, passed_over)
    else:
        yield Source(name, "failure", "no such file or folder")


def expand(names: Iterable[str], passed_over: Counter[str] | None = None) -> Iterator[Source]:
    """`passed_over` counts, by suffix, the files in folders and globs that are neither pictures nor videos."""
    passed_over = Counter() if passed_over is None else passed_over
    for name in names:
        found = _expand(name, passed_over)
        yield next(found, Source(name, "failure", "no images or videos were found there"))
        yield from found


def public_name(source: Source) -> str:
    """Without the password that a camera's address may hold."""
    scheme, _, rest = source.name.partition("://")
    return (
        f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if source.kind == "camera" and rest else source.name
    )


def _picture_frames(name: str | None, file: File) -> Iterator[Frame]:
    """A plain picture is left for a worker to decode. Pages depend on each other, so they are decoded here."""
    if not has_pages(file):
        yield Frame(name, file)
        return
    held: list[Frame] = []  # the first page, until we know whether it is the only one
    try:
        for index, page in enumerate(pages(file)):
            held.append(Frame(name, page, index))
            while index and held:
                yield held.pop(0)
    except InputError as error:
        yield from (*held, Frame(name, error=str(error)))
    else:
        yield from (replace(frame, index=None) for frame in held)  # the rest were thumbnails


def frames_of(source: Source) -> Iterator[Frame]:
    name = public_name(source)
    if source.kind == "failure":
        yield Frame(name, Path(name).absolute(), error=source.error)
    elif source.kind == "image":
        yield from _picture_frames(name, Path(name).absolute())
    else:
        try:
            for shot in (read_camera if source.kind == "camera" else read_video)(source.name):
                yield Frame(name, shot.pixels, shot.number, shot.rate, time=shot.time)
        except InputError as error:
            yield Frame(name, error=str(error))


def _contents(source: Any) -> bytes:
    data = source.read() if hasattr(source, "read") and not hasattr(source, "encoding") else source
    if not isinstance(data, bytes | bytearray | memoryview):
        raise MinidetError("open a picture's file in binary mode, with 'rb'")
    return bytes(data)


def frames(source: Any) -> Iterator[Frame]:
    """From anything that a detector may be called with."""
    if isinstance(source, str | os.PathLike | int):
        for found in expand([str(source) if isinstance(source, int) else os.fspath(source)]):
            yield from frames_of(found)
    elif hasattr(source, "getexif") or (isinstance(source, np.ndarray) and source.ndim != 4):  # PIL's, or pixels
        yield Frame(None, source)
    elif isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read"):
        yield from _picture_frames(None, _contents(source))
    elif isinstance(source, Iterable) and getattr(source, "ndim", 4) == 4:
        for item in source:
            if isinstance(item, list | int):
                raise MinidetError("give pixels as a NumPy array, not as lists of numbers")
            yield from frames(item)
    else:
        raise MinidetError(
            "a source is a path, a picture file's bytes, a PIL image, a NumPy array or a list of those, "
            f"not {type(source).__name__}"
        )
