"""Runs the system's ssh toward a host that is not trusted, and explains its failures."""

import re
import shlex
import subprocess
from pathlib import Path

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.hosts.link import ProcessLink
from gpuwitness.hosts.start import Launch, NoShell, cannot_run, last_words, start
from gpuwitness.hosts.targets import Ssh

# ssh keeps the first value that it meets, so these overrule the pasted command and the user's configuration.
_FORCED = (
    "BatchMode=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "Tunnel=no",
    "GSSAPIDelegateCredentials=no",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "ControlMaster=no",  # A master that is already open is used, but none is left behind.
    "EscapeChar=none",  # Frames can hold a new line followed by `~.`.
    "LogLevel=ERROR",
)
# New in OpenSSH 8.7. An older ssh refuses a setting that it does not know.
_FORCED_WHERE_KNOWN = {"forkafterauthentication": "no", "sessiontype": "default", "stdinnull": "no"}
_DEFAULTS = (f"ConnectTimeout={limits.SSH_CONNECT_S}", "ServerAliveInterval=15")
_ENVIRONMENT = {"SSH_ASKPASS_REQUIRE": "never"}  # BatchMode does not reach the ssh of a jump host.
_SSH_FAILED = 255

# What ssh says, then the code and the message for it. The first that matches is the cause.
_CAUSES = (
    (
        ("REMOTE HOST IDENTIFICATION HAS CHANGED",),
        "host-key-changed",
        "The host key of {label} has changed since your last visit; if you expect that, as with a new rental "
        "at an old address, remove the old key with `{forget}`.",
    ),
    (
        ("Host key verification failed",),
        "host-key-unknown",
        "The host key of {label} is unknown and your ssh settings refuse new keys; log in once by hand to "
        "accept it, or add -o StrictHostKeyChecking=accept-new.",
    ),
    (
        ("UNPROTECTED PRIVATE KEY FILE",),
        "login-refused",
        "ssh ignored your key for {label} because others can read the file; run `chmod 600` on it.",
    ),
    (
        ("not accessible: No such file",),
        "login-refused",
        "{label} refused the login, and the key file after -i does not exist; correct its path.",
    ),
    (
        ("Permission denied (", "Too many authentication failures"),
        "login-refused",
        "{label} refused the login; check the user, and name your key with -i or load it with ssh-add, "
        "since no password or passphrase is asked for.",
    ),
)
_LOGIN_FAILED = _CAUSES[-1][0]
_NOT_REACHED = (
    "ssh: connect to host",
    "Could not resolve hostname",
    "kex_exchange_identification",
    "banner exchange",
    "Unable to negotiate",
)


def start_ssh(target: Ssh, launch: Launch) -> ProcessLink:
    """Tries plain pipes first, then a terminal with no command, which some marketplaces' proxies demand."""
    options = [f"-o{setting}" for setting in _FORCED]
    options += ["-l", target.user] if target.user else []
    options += ["-p", str(target.port)] if target.port else []
    options += [*target.options, *(f"-o{setting}" for setting in _DEFAULTS)]
    settings = _settings(options, target.host)
    options[:0] = [f"-o{name}={value}" for name, value in _FORCED_WHERE_KNOWN.items() if name in settings]
    # Rented hosts are nearly always new. Where ssh would ask, say yes; a stricter setting is the user's.
    if settings.get("stricthostkeychecking") == "ask":
        options.insert(0, "-oStrictHostKeyChecking=accept-new")

    wants_a_screen = False
    for terminal in (True, False) if target.terminal else (False, True):
        if terminal and wants_a_screen:
            break
        ending = ["-tt", "--", target.host] if terminal else ["-T", "--", target.host, "sh"]
        try:
            return start(["ssh", *options, *ending], _ENVIRONMENT, launch, terminal=terminal)
        except NoShell as failure:
            if error := _explain(target, settings, failure):
                raise error from None
            reason, wants_a_screen = failure.reason, wants_a_screen or failure.wants_a_screen
    if wants_a_screen:
        raise WitnessError(
            "login-takes-screen",
            f"Logging in to {target.label} starts tmux, screen or a menu, so nothing was typed there; "
            "turn that off on the host (on Vast, `touch ~/.no_auto_tmux`), or take it out of ~/.bashrc.",
        )
    raise WitnessError(
        "no-shell",
        f"{target.label} gave no shell, with a terminal or without ({reason}); "
        "check that the same ssh command gives you one.",
    )


def _settings(options: list[str], host: str) -> dict[str, str]:
    """What ssh makes of the options and the user's configuration. It connects to nothing."""
    try:
        shown = subprocess.run(
            ["ssh", *options, "-G", "--", host, "sh"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limits.SSH_CONNECT_S,
            start_new_session=True,
        )
    except OSError as error:
        raise cannot_run("ssh", error) from None
    except subprocess.TimeoutExpired:
        raise WitnessError(
            "bad-target", "ssh hangs on its configuration; try `ssh -G HOST` by hand."
        ) from None
    if shown.returncode:
        reason = last_words(shown.stderr.partition("\n")[0])
        raise WitnessError("bad-target", f"ssh refuses its options ({reason}); correct them.")
    return dict(line.partition(" ")[::2] for line in shown.stdout.splitlines())


def _explain(target: Ssh, settings: dict[str, str], failure: NoShell) -> WitnessError | None:
    """The error, if a second attempt would only count against the user."""

    def said(*phrases: str) -> bool:
        return any(phrase in failure.errors for phrase in phrases)

    if said("Your password has expired"):  # With a terminal, the greeting would be typed as the new one.
        return WitnessError(
            "login-refused", f"The password on {target.label} has expired; log in once by hand to change it."
        )
    if failure.exit_status != _SSH_FAILED:
        return None
    if said(*_LOGIN_FAILED, "Host key verification failed"):
        code, message = next((code, message) for phrases, code, message in _CAUSES if said(*phrases))
        return WitnessError(code, message.format(label=target.label, forget=_forget_key(settings)))
    if said(*_NOT_REACHED):
        return WitnessError(
            "unreachable",
            f"Cannot reach {target.label} ({failure.reason}); check the address and the port, "
            "and that the machine is running.",
        )
    return None


def _forget_key(settings: dict[str, str]) -> str:
    """An alias is not the name on file, and a host can forge ssh's own advice, so this uses the settings."""
    host, port = settings["hostname"], settings["port"]
    name = settings.get("hostkeyalias", host if port == "22" else f"[{host}]:{port}")
    first_file = re.split(r" (?=[/~])", settings["userknownhostsfile"])[0]
    return shlex.join(["ssh-keygen", "-R", name, "-f", str(Path(first_file).expanduser())])
