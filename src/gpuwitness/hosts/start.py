"""Takes a transport from its first byte to a worker that serves, or says why it could not."""

import contextlib
import errno
import re
import secrets
import sys
from collections.abc import Mapping, Sequence

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.clock import now_ns
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.hosts import scripts
from gpuwitness.hosts.link import ProcessLink, deadline_after

_GREET_AGAIN_S = 1.0  # Proxies and start-up files can swallow what was typed before the prompt.


class Launch(msgspec.Struct, frozen=True):
    """What to start on a host, whatever the transport."""

    label: str
    bundle: bytes
    python: str | None
    simulated: bool


class NoShell(Exception):
    """The transport ended, or stayed silent, before any shell answered."""

    def __init__(self, errors: str, output: str, exit_status: int | None, silent: bool) -> None:
        self.errors = errors
        self.exit_status = exit_status
        self.silent = silent
        self.reason = f"no answer in {limits.SHELL_START_S} s" if silent else last_words(errors, output)


def start_command(prefix: Sequence[str], launch: Launch) -> ProcessLink:
    # The variable gets through only where the far end is this machine, as with exec:env.
    try:
        return start([*prefix, "sh"], {"GPUWITNESS_VERIFIER_PYTHON": sys.executable}, launch)
    except NoShell as failure:
        raise WitnessError(
            "no-shell",
            f"{launch.label} gave no shell ({failure.reason}); check that the command, with `sh` after it, "
            "runs what it reads from standard input (docker and kubectl need -i).",
        ) from None


def cannot_run(program: str, error: OSError) -> WitnessError:
    crowded = error.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
    advice = "reach fewer hosts at once, or raise `ulimit`" if crowded else "install it or put it on the PATH"
    return WitnessError("no-command", f"Cannot run {printable(program)} ({error.strerror}); {advice}.")


def start(command: Sequence[str], environment: Mapping[str, str], launch: Launch) -> ProcessLink:
    try:
        link = ProcessLink(command, environment)
    except OSError as error:
        raise cannot_run(command[0], error) from None
    dialogue = _Dialogue(link, launch)
    try:
        dialogue.greet()
        dialogue.send_worker()
    except (EOFError, TimeoutError) as error:
        link.close()
        raise dialogue.failure(silent=isinstance(error, TimeoutError)) from None
    except BaseException:
        link.close()
        raise
    return link


class _Dialogue:
    def __init__(self, link: ProcessLink, launch: Launch) -> None:
        self._link = link
        self._launch = launch
        self._token = secrets.token_hex(8)
        self._mark = re.compile(rb"<%b:([a-z-]{1,20}) ?([^>]{0,200})>" % self._token.encode())
        self._text = b""
        self._text_bytes = 0
        self._has_shell = False

    def greet(self) -> None:
        deadline_ns = deadline_after(limits.SHELL_START_S)
        while not self._has_shell:
            self._send(scripts.greeting(self._token), deadline_ns)
            try:
                self._expect("shell", min(deadline_ns, deadline_after(_GREET_AGAIN_S)))
                self._has_shell = True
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
        if not self._has_shell:
            return NoShell(errors, output, self._link.exit_status, silent)
        reason = f"no answer in {limits.WORKER_START_S} s" if silent else last_words(errors, output)
        return WitnessError(
            "no-worker",
            f"The worker did not start on {self._launch.label} ({reason}); name another interpreter with "
            "--python, and check that the transport passes binary data unchanged.",
        )

    def _send(self, data: bytes, deadline_ns: int) -> None:
        with contextlib.suppress(EOFError):  # The read that follows collects the reason.
            self._link.write(data, deadline_ns)

    def _expect(self, wanted: str, deadline_ns: int) -> None:
        """Skips other text up to the host's next mark."""
        while not (mark := self._mark.search(self._text)):
            if self._text_bytes > limits.START_TEXT_BYTES:
                raise WitnessError(
                    "no-worker",
                    f"{self._launch.label} printed over {limits.START_TEXT_BYTES // limits.MIB} MiB before "
                    "the worker started; quieten its shell's start-up files.",
                )
            chunk = self._link.read(deadline_ns)
            self._text_bytes += len(chunk)
            self._text = self._text[-limits.KEPT_TEXT_BYTES :] + chunk
        self._link.unread(self._text[mark.end() :])
        self._text = b""
        event, detail = mark[1].decode(), printable(mark[2].decode(errors="replace"))
        if event != wanted:
            raise self._refusal(event, detail)

    def _refusal(self, event: str, detail: str) -> WitnessError:
        label, python = self._launch.label, self._launch.python
        advice = "install Python {}.{} or newer there, or give its path with --python".format(
            *scripts.OLDEST_PYTHON
        )
        if event == "no-python":
            missing = f"{printable(python)} is not a working Python" if python else "No Python was found"
            return WitnessError("no-python", f"{missing} on {label}; {advice}.")
        if event == "old-python":
            return WitnessError("old-python", f"{detail} on {label} is too old; {advice}.")
        if self._launch.simulated:
            advice = "--simulate needs gpuwitness there, so name an interpreter that has it with --python"
        else:
            advice = "name another interpreter with --python"
        return WitnessError("no-worker", f"The worker did not load on {label} ({detail or event}); {advice}.")


def last_words(errors: str, output: str = "") -> str:
    lines = (errors.strip() or output.strip()).splitlines()
    return printable(lines[-1], 160).rstrip(".") if lines else "it ended without a word"
