"""Takes a transport from its first byte to a worker that serves, or says why it could not."""

import contextlib
import errno
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.clock import NS_PER_S, now_ns
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.home import without_home
from gpuwitness.core.text import printable
from gpuwitness.hosts import scripts
from gpuwitness.hosts.link import ProcessLink, deadline_after

_GREET_AGAIN_S = 1.0  # Proxies and start-up files can swallow what was typed before the prompt.
_SETTLE_S = 0.2  # The quiet after a line that has no end, which makes it a prompt.
# tmux, screen and menus take the alternate screen, or set the rows that scroll. A shell does neither.
_FULL_SCREEN = re.compile(rb"\x1b\[(?:\?(?:1049|1047|47)h|\d+;\d+r)")
# What tmux and screen say with no terminal, or with one that cannot draw.
_WANTS_A_SCREEN = re.compile(
    "open terminal failed|Must be connected to a terminal|Clear screen capability required"
)
_HIDDEN = "\N{HORIZONTAL ELLIPSIS}"
_TELLING_CHARS = 5  # A shorter piece of an argument is hidden only where it stands as a word.


class Launch(msgspec.Struct, frozen=True):
    """What to start on a host, whatever the transport."""

    label: str
    bundle: bytes
    python: str | None
    simulated: bool


class NoShell(Exception):
    """The transport ended, or stayed silent, before any shell answered."""

    def __init__(self, errors: str, reason: str, exit_status: int | None, wants_a_screen: bool) -> None:
        self.errors = errors
        self.reason = reason
        self.exit_status = exit_status
        self.wants_a_screen = wants_a_screen
        """The login leads to tmux or the like, where typing would reach someone's own programs."""


def start_command(prefix: Sequence[str], launch: Launch) -> ProcessLink:
    # The variable gets through only where the far end is this machine, as with exec:env.
    try:
        return start([*prefix, "sh"], {"GPUWITNESS_VERIFIER_PYTHON": sys.executable}, launch, private=prefix)
    except NoShell as failure:
        raise WitnessError(
            "no-shell",
            f"{launch.label} gave no shell ({failure.reason}); check that the command, with `sh` after it, "
            "runs what it reads from standard input (docker and kubectl need -i, and srun --unbuffered).",
        ) from None


def cannot_run(program: str, error: OSError) -> WitnessError:
    crowded = error.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
    advice = "reach fewer hosts at once, or raise `ulimit`" if crowded else "install it or put it on the PATH"
    return WitnessError(
        "no-command", f"Cannot run {printable(PurePath(program).name)} ({error.strerror}); {advice}."
    )


def start(
    command: Sequence[str],
    environment: Mapping[str, str],
    launch: Launch,
    *,
    private: Sequence[str] = (),
    terminal: bool = False,
) -> ProcessLink:
    """`private` is a command that no message may repeat, but for its program's name."""
    try:
        # On a terminal that cannot draw, tmux and screen refuse to attach.
        link = ProcessLink(command, {**environment, "TERM": "dumb"})
    except OSError as error:
        raise cannot_run(command[0], error) from None
    dialogue = _Dialogue(link, launch, private)
    try:
        dialogue.greet(terminal)
        dialogue.send_worker()
    except (EOFError, TimeoutError) as error:
        link.close()
        raise dialogue.failure(silent=isinstance(error, TimeoutError)) from None
    except BaseException:
        link.close()
        raise
    return link


class _Dialogue:
    def __init__(self, link: ProcessLink, launch: Launch, private: Sequence[str]) -> None:
        self._private = private
        self._full_screen = False
        self._link = link
        self._launch = launch
        self._token = secrets.token_hex(8)
        self._mark = re.compile(rb"<%b:([a-z-]{1,20}) ?([^>]{0,200})>" % self._token.encode())
        self._text = b""
        self._text_bytes = 0
        self._has_shell = False

    def greet(self, terminal: bool) -> None:
        deadline_ns = deadline_after(limits.SHELL_START_S)
        if terminal:
            self._await_prompt(deadline_ns - round(2 * _GREET_AGAIN_S * NS_PER_S))
        while not self._has_shell:
            self._send(scripts.greeting(self._token), deadline_ns)
            try:
                self._expect("shell", min(deadline_ns, deadline_after(_GREET_AGAIN_S)))
                self._has_shell = True
                self._link.take_shell()
            except TimeoutError:
                if now_ns() >= deadline_ns:
                    raise

    def send_worker(self) -> None:
        launch = self._launch
        deadline_ns = deadline_after(limits.WORKER_START_S)
        self._send(
            scripts.launcher(self._token, len(launch.bundle), launch.python, launch.simulated), deadline_ns
        )
        self._expect("python", deadline_ns)
        self._send(launch.bundle, deadline_ns)
        self._expect("serving", deadline_ns)

    def failure(self, silent: bool) -> Exception:
        # A terminal echoes the greeting, before or after the host's own words.
        said = self._text.replace(scripts.greeting(self._token).strip(), b"")
        errors, output = (text.decode(errors="replace") for text in (self._link.errors, said))
        waited_s = limits.WORKER_START_S if self._has_shell else limits.SHELL_START_S
        reason = f"no answer in {waited_s} s" if silent else last_words(errors, output, self._private)
        if self._full_screen:
            reason = "it opened a full-screen program"
        if not self._has_shell:
            wants_a_screen = self._full_screen or bool(_WANTS_A_SCREEN.search(errors + output))
            return NoShell(errors, reason, self._link.exit_status, wants_a_screen)
        return WitnessError(
            "no-worker",
            f"The worker did not start on {self._launch.label} ({reason}); name another interpreter with "
            "--python, and check that the transport passes binary data unchanged.",
        )

    def _await_prompt(self, deadline_ns: int) -> None:
        """A terminal keeps what is typed early for whichever program reads first, so look before typing."""
        with contextlib.suppress(TimeoutError):
            while True:
                quiet_s = _SETTLE_S if self._text.rpartition(b"\n")[2].strip() else limits.PROMPT_S
                self._read(min(deadline_ns, deadline_after(quiet_s)))

    def _read(self, deadline_ns: int) -> None:
        if self._text_bytes > limits.START_TEXT_BYTES:
            raise WitnessError(
                "no-worker",
                f"{self._launch.label} printed over {limits.START_TEXT_BYTES // limits.MIB} MiB before "
                "the worker started; quieten its shell's start-up files.",
            )
        chunk = self._link.read(deadline_ns)
        self._text_bytes += len(chunk)
        self._text = self._text[-limits.KEPT_TEXT_BYTES :] + chunk
        if not self._has_shell and _FULL_SCREEN.search(self._text):
            self._full_screen = True
            raise EOFError

    def _send(self, data: bytes, deadline_ns: int) -> None:
        with contextlib.suppress(EOFError):  # The read that follows collects the reason.
            self._link.write(data, deadline_ns)

    def _expect(self, wanted: str, deadline_ns: int) -> None:
        """Skips other text up to the host's next mark."""
        while not (mark := self._mark.search(self._text)):
            self._read(deadline_ns)
        self._link.unread(self._text[mark.end() :])
        self._text = b""
        event, detail = mark[1].decode(), printable(without_home(mark[2].decode(errors="replace")))
        if event != wanted:
            raise self._refusal(event, detail)

    def _refusal(self, event: str, detail: str) -> WitnessError:
        label, python = self._launch.label, self._launch.python
        advice = "install Python {}.{} or newer there, or give its path with --python".format(
            *scripts.OLDEST_PYTHON
        )
        if event == "no-python":
            missing = (
                f"{printable(without_home(python))} is not a working Python"
                if python
                else "No Python was found"
            )
            return WitnessError("no-python", f"{missing} on {label}; {advice}.")
        if event == "old-python":
            return WitnessError("old-python", f"{detail} on {label} is too old; {advice}.")
        if self._launch.simulated:
            advice = "--simulate needs gpuwitness there, so name an interpreter that has it with --python"
        else:
            advice = "name another interpreter with --python"
        return WitnessError("no-worker", f"The worker did not load on {label} ({detail or event}); {advice}.")


def last_words(errors: str, output: str = "", private: Sequence[str] = ()) -> str:
    lines = (errors.strip() or output.strip()).splitlines()
    if not lines:
        return "it ended with no output"
    return printable(_without_arguments(without_home(lines[-1]), private), 160).rstrip(".")


def _without_arguments(line: str, command: Sequence[str]) -> str:
    """A program may repeat an argument quoted, escaped, cut short or in another case, so go word by word."""
    if not command:
        return line
    folder = str(PurePath(command[0]).parent)
    pieces = set(re.findall(r"[^\W_]+", " ".join([folder, *command[1:]]).lower()))
    long = [piece for piece in pieces if len(piece) >= _TELLING_CHARS]

    def hidden(match: re.Match[str]) -> str:
        word = match[0].lower()
        within = len(word) >= _TELLING_CHARS and any(word in piece or piece in word for piece in long)
        return _HIDDEN if within or word in pieces else match[0]

    return re.sub(r"[^\W_]+", hidden, line[: limits.TEXT_CHARS])
