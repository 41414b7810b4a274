"""Print results to stdout and everything else to stderr, with colour only on a terminal.

`kcache run` imports this module before its program starts, so slow imports wait until needed.
"""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from textwrap import TextWrapper
from typing import TextIO

from kcache.util.errors import KcacheError, UsageError, described
from kcache.util.text import printable

INTERRUPTED = 128 + signal.SIGINT

_COLOURS = {
    **dict.fromkeys(("built", "fresh", "ok"), "green"),
    **dict.fromkeys(("failed", "stale", "missing", "error", "fault"), "red"),
    **dict.fromkeys(("unknown", "warning", "note"), "yellow"),
}


def one_line(text: str, width: int = 200) -> str:
    """Escape `text` to fit on one line, and shorten it to at most `width` characters.

    The middle is what goes, since generated kernel names differ least there.
    """
    text = printable(text).replace("\n", "\\n").replace("\t", "\\t")
    if len(text) <= width:
        return text
    return f"{text[: (width - 1) // 2]}..{text[len(text) - (width - 2) // 2 :]}"


def tool_tag(tool: str) -> str:
    """Return " [TOOL]", or "" for NVRTC, to tell apart builds that have the same kernel name."""
    from kcache.model.request import DEFAULT_TOOL

    return "" if tool == DEFAULT_TOOL else f" [{tool}]"


def kind_tag(client: str, kind: str) -> str:
    """Return " [CLIENT KIND]", for an entry that no tool can build."""
    return f" [{kind}]" if client == kind else f" [{client} {kind}]"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def width() -> int:
    import shutil

    return max(60, shutil.get_terminal_size().columns)


class Output:
    """Prints one command's output, according to --json and --quiet."""

    def __init__(self, as_json: bool = False, quiet: bool = False, to_stderr: bool = False) -> None:
        """Set `to_stderr` to print results there, when stdout belongs to the user's program."""
        self._to_stderr = to_stderr
        self.as_json = as_json
        self.quiet = quiet
        self.shows_text = not (as_json or quiet)
        self._diffs: set[str] = set()
        self.closed_pipe_status = 128 + signal.SIGPIPE

    @property
    def _stream(self) -> TextIO:
        return sys.stderr if self._to_stderr else sys.stdout

    def line(self, text: str = "", status: str = "") -> None:
        """Print a line of the result, unless text is turned off, as by --json or --quiet.

        `status` is a word in `text`, such as "stale", to colour on a terminal.
        """
        if self.shows_text:
            self.write(_styled(text, status, self._stream) + "\n")

    def field(self, label: str, text: str, indent: int = 11, status: str = "") -> None:
        """Print, as `line` does, a label with wrapped text beside it that starts at `indent`."""
        self.line(_wrapped(text, label.ljust(indent - 1) + " ", " " * indent), status)

    def diff(self, text: str) -> None:
        """Print a diff in colour. If it was printed before, print "(the diff is above)" instead."""
        lines = ["(the diff is above)"] if text in self._diffs else text.split("\n")
        self._diffs.add(text)
        for line in lines if self.shows_text else ():
            colour = {"+": "green", "-": "red", "@": "cyan"}.get(line[:1])
            self.write(f"    {_coloured(printable(line), colour, self._stream)}\n")

    def note(self, text: str, status: str = "") -> None:
        """Print a remark to stderr, unless --quiet was given."""
        if not self.quiet:
            _to_stderr(_styled(text, status, sys.stderr))

    def problem(self, text: str, status: str = "") -> None:
        """Print a result line that reports a problem: even with --quiet, but not with --json."""
        if not self.as_json:
            self.write(_styled(text, status, sys.stdout) + "\n")

    def error(self, text: str) -> None:
        first, newline, rest = f"kcache: error: {text}".partition("\n")
        if sys.stderr.isatty():  # in a log file, a line that is not wrapped is easier to search
            first = _wrapped(first, "", "  ")
        _to_stderr(_styled(first + newline + rest, "error", sys.stderr))

    def failure(self, message: str, status: int) -> int:
        """Print an error, also as JSON if that was asked for, and return the exit status given."""
        self.error(message)
        with suppress(KcacheError):
            self.result(error=message)
        return status

    def result(self, **fields: object) -> None:
        """Print the command's JSON object, if --json was given."""
        if self.as_json:
            self.write(json.dumps(fields) + "\n")

    def write(self, data: str | bytes) -> None:
        try:
            if isinstance(data, str):
                self._stream.write(data)
            else:
                self._stream.buffer.write(data)
            self._stream.flush()
        except OSError as error:
            _silence(self._stream)
            if isinstance(error, BrokenPipeError):
                raise SystemExit(self.closed_pipe_status) from None
            raise KcacheError(f"can't write to standard output: {error.strerror}") from None

    def save(self, path: str, data: bytes) -> None:
        if path == "-":
            self.write(data)
        else:
            with open(path, "wb") as file:
                file.write(data)

    def will_write(self, path: str | None, source: str = "") -> None:
        """Raise UsageError if the output `path` is the file `source`, or is an unusable `-`.

        `-` means stdout, which must be open, no terminal, and not needed for --json. It also turns
        the text result off. Call this before any work is done.
        """
        if path and os.path.isfile(source) and os.path.realpath(path) == os.path.realpath(source):
            raise UsageError(f"-o {path} would overwrite the source")
        if path == "-":
            if self.as_json or sys.stdout.isatty():
                raise UsageError("`-` writes binary data, so it needs a pipe and no --json")
            if sys.__stdout__ is None:
                raise UsageError("`-` writes to standard output, which is closed")
            self.shows_text = False

    @contextmanager
    def progress(self, label: str) -> Iterator[Callable[[int], None]]:
        """Show a progress bar if stderr is a terminal and --quiet was not given.

        Yield a function to call after each item, with the total number of items.
        """
        if self.quiet or not sys.stderr.isatty():
            yield lambda total: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        console = Console(stderr=True, soft_wrap=True)
        redirect = sys.stdout.isatty()
        with Progress(*columns, console=console, transient=True, redirect_stdout=redirect) as bar:
            task = bar.add_task(label, total=None)
            yield lambda total: bar.update(task, total=total, advance=1)


def reported(output: Output, command: Callable[[], int]) -> int:
    """Run a command and return its exit status. Print expected errors without a traceback.

    Wrong usage gives status 2, and other errors 1. Ctrl-C ends the process at once, with 130.
    """
    _prepare_streams()
    try:
        return command()
    except KcacheError as error:
        return output.failure(str(error), 2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        return output.failure(described(error), 1)
    except MemoryError:
        return output.failure("out of memory", 1)
    except UnicodeError as error:
        return output.failure(f"a name can't be spelled in this locale ({error}); use UTF-8", 2)
    except KeyboardInterrupt:
        # Exit at once, without waiting for threads. The service cleans up by itself.
        os._exit(output.failure("interrupted", INTERRUPTED))
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                _silence(stream)


def _prepare_streams() -> None:
    """Open /dev/null for each closed standard stream, so that no later file gets its descriptor.

    Also make stdout and stderr escape the characters that they can't encode.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def _to_stderr(line: str) -> None:
    try:
        print(line, file=sys.stderr, flush=True)
    except OSError:
        _silence(sys.stderr)


def _silence(stream: TextIO) -> None:
    """Point a broken stream at /dev/null, or Python would flush it again at exit and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _wrapped(text: str, first: str, rest: str) -> str:
    """Wrap text to the terminal's width, only at spaces, so that paths and options stay whole.

    `first` goes before the first line, and `rest` before each other line.
    """
    wrapper = TextWrapper(width(), first, rest, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(text)


def _styled(text: str, status: str, stream: TextIO) -> str:
    """Escape control characters in `text`, and on a terminal colour the first `status` in it."""
    return printable(text).replace(status, _coloured(status, _COLOURS.get(status), stream), 1)


def _coloured(text: str, colour: str | None, stream: TextIO) -> str:
    wanted = colour and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if not (wanted and stream.isatty()):
        return text
    import typer

    return typer.style(text, fg=colour)
