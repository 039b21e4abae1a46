"""Reading a video in another process, so that a crash or an endless loop in FFmpeg costs only that video."""

import atexit
import fcntl
import os
import pickle
import shutil
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import islice
from operator import attrgetter
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Self, TypeVar

from vltk.allocator import reuse_freed_memory
from vltk.errors import VltkError
from vltk.media import containers
from vltk.media.containers import BadVideo, FileRange, VideoFile
from vltk.media.timeline import Timeline
from vltk.media.videos import Video, VideoInfo

Result = TypeVar("Result")

CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
PIPE_BYTES = 1 << 20  # the most that Linux allows; a frame then passes in few turns
LARGEST_REUSED_BYTES = 32 << 20  # a 4K frame
# Not multiprocessing, which would import the user's script, and torch with it. Ctrl-C is the parent's.
PROGRAM = f"""
import os, signal, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or numpy starts a thread that spins on every core
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve()
"""


class IsolatedVideo:
    """A `Video` that is open in a decoder process, for one thread and one iteration at a time.

    The two processes take turns, so they need one core. Functions travel by name.
    """

    def __init__(self, source: Path | FileRange, timeline: Timeline | None = None) -> None:
        with ExitStack() as stack:
            local = stack.enter_context(_on_this_machine(source))
            self._decoder = stack.enter_context(_lent_decoder())
            self.timeline: Timeline = self._decoder.ask(_Session.open, local, timeline)
            self.close = stack.pop_all().close
        self.duration = self.timeline.duration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def info(self) -> VideoInfo:
        return self.call(attrgetter("info"))

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(video, *arguments)`."""
        return self._decoder.ask(_Session.call, function, arguments)

    def each(self, function: Callable[..., Iterator[Result]], *arguments: Any) -> Iterator[Result]:
        """What `function(video, *arguments)` yields, as it is asked for."""
        self._decoder.ask(_Session.begin, function, arguments)
        while items := self._decoder.ask(_Session.advance):
            yield from items


def call_isolated(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, in a decoder process."""
    with _lent_decoder() as decoder:
        return decoder.ask(_Session.run, function, arguments)


def start_decoders(count: int) -> None:
    """Have so many get ready, while this process does something else."""
    _idle.extend(_Decoder() for _ in range(count - len(_idle)))


@contextmanager
def _on_this_machine(source: Path | FileRange) -> Iterator[Path | FileRange]:
    """A video on an object store is copied, which also spares receiving it twice: to scan, and to decode."""
    if isinstance(source, Path) or isinstance(source.path, Path):
        yield source
        return
    file = VideoFile(source)
    with NamedTemporaryFile() as copy:
        try:
            file.seek(0)
            shutil.copyfileobj(file, copy)
        finally:
            file.release()
        copy.flush()
        yield Path(copy.name)


class _Decoder:
    """The process, which serves one video after another."""

    def __init__(self) -> None:
        self.surroundings = _surroundings()
        command = [sys.executable, "-P", "-c", PROGRAM, *sys.path]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._owes_answer = False

    def is_ready(self) -> bool:
        return not self._owes_answer and self._process.poll() is None

    def ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        request = pickle.dumps((containers.PATIENCE_SECONDS, method, arguments))
        self._owes_answer = True
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise self._cause_of_death() from None
        self._owes_answer = False
        if isinstance(answer, Exception):
            raise answer
        return answer

    def end(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:  # closes its pipes, and waits
            pass

    def _cause_of_death(self) -> Exception:
        status = self._process.wait()
        if status == -signal.SIGPROF:
            return BadVideo("too_slow", f"{containers.PATIENCE_SECONDS:g} seconds of work gave nothing")
        if -status in CRASHES:
            return BadVideo("corrupt_video", f"it crashes the decoder ({signal.Signals(-status).name})")
        return VltkError(
            f"A video decoder's process ended with status {status}: "
            "run the command again, with fewer --workers if memory ran out."
        )


_idle: deque[_Decoder] = deque()  # starting one takes longer than reading a short video


def _surroundings() -> tuple[Path, list[str]]:
    """What a process inherits, and finds files and ffmpeg by."""
    return Path.cwd(), os.get_exec_path()


@contextmanager
def _lent_decoder() -> Iterator[_Decoder]:
    decoder = _idle_decoder()
    try:
        yield decoder
    finally:
        if decoder.is_ready():
            decoder.ask(_Session.close)
            _idle.append(decoder)
        else:
            decoder.end()


def _idle_decoder() -> _Decoder:
    with suppress(IndexError):
        while not ((decoder := _idle.pop()).is_ready() and decoder.surroundings == _surroundings()):
            decoder.end()
        return decoder
    return _Decoder()


@atexit.register
def _end_idle_decoders() -> None:
    while _idle:
        _idle.pop().end()


class _Session:
    """The decoder process's side."""

    video: Video | None = None
    items: Iterator[Any] = iter(())

    def open(self, source: Path | FileRange, timeline: Timeline | None) -> Timeline:
        self.video = Video(source, timeline)
        return self.video.timeline

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return function(*arguments)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return function(self.video, *arguments)

    def begin(self, function: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> None:
        self.items = self.call(function, arguments)

    def advance(self) -> list[Any]:
        return list(islice(self.items, 1))

    def close(self) -> None:
        self.items = iter(())
        if self.video:
            self.video.close()
        self.video = None


def serve() -> None:
    session, answers = _Session(), os.dup(1)
    os.dup2(2, 1)  # whatever a library prints is no answer
    reuse_freed_memory(LARGEST_REUSED_BYTES)
    if sys.platform == "linux":
        with suppress(PermissionError):  # a user's pipes have a quota
            fcntl.fcntl(answers, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    # Either error means that the parent has gone.
    with suppress(EOFError, BrokenPipeError), os.fdopen(answers, "wb") as pipe:
        while True:
            seconds, method, arguments = pickle.load(sys.stdin.buffer)
            # After so much processor time the system ends this process, wherever it is.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                answer = method(session, *arguments)
            except Exception as error:  # noqa: BLE001 (the parent raises it)
                error.add_note(traceback.format_exc())
                answer = error
            pickle.dump(answer, pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()
