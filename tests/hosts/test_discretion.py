"""Reaching a host types into nobody's programs, and its errors hold nothing private."""

import shutil
import subprocess
import tempfile

import pytest
from hosts.support import ask, eventually, reach, refusal
from sshd import write_script

from gpuwitness.core.home import without_home


@pytest.fixture
def tmux():
    """The command for a tmux server of the test's own, in which a renter's program waits for input."""
    if not (program := shutil.which("tmux")):
        pytest.skip("tmux is not installed")
    with tempfile.TemporaryDirectory() as folder:
        command = f"{program} -f /dev/null -S {folder}/socket"
        subprocess.run(f"{command} new-session -d cat", shell=True, check=True)
        try:
            yield command
        finally:
            subprocess.run(f"{command} kill-server", shell=True)


@pytest.mark.parametrize(
    ("flag", "before", "logins"),
    [
        ("", "", 1),
        ("-t", "", 2),
        ("", "test -t 0 || exit; echo Welcome; /bin/sleep 0.5; export TERM=xterm;", 2),
    ],
    ids=["a plain login", "a pasted -t", "a proxy that demands a terminal and sets its own TERM"],
)
def test_nothing_is_typed_into_the_renters_tmux(sshd, tmux, flag, before, logins):
    server = sshd(f"ForceCommand {before} {tmux} attach; exit")
    error = refusal(f"ssh {flag} {server.url}")
    assert (error.code, "no_auto_tmux" in error.message) == ("login-takes-screen", True)
    assert eventually(lambda: server.log.read_text().count("Accepted publickey") == logins)
    assert not subprocess.check_output(f"{tmux} capture-pane -p", shell=True).strip()


@pytest.mark.parametrize(
    "complaint",
    ['echo "denied: $0 $*"', 'echo "denied: ?t%3D${1#*=}"', 'printf "denied: %.14s" "$1" | tr h H'],
    ids=["whole", "escaped", "cut short"],
)
def test_a_transports_complaint_does_not_repeat_its_arguments(tmp_path, complaint):
    program = write_script(tmp_path / "clients" / "attach", f"{complaint} >&2; exit 1")
    message = refusal(f"exec:{program} --token=hunter2secret 4711").message
    assert "denied" in message
    assert not any(word in message.lower() for word in ("unter2", "4711", "clients"))


def test_a_missing_program_is_named_without_its_folder(tmp_path):
    assert "Cannot run attach (" in refusal(f"exec:{tmp_path}/attach").message


def test_a_workers_error_does_not_name_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with reach() as session:
        assert "'~/absent'" in ask(session, "evaluate", source=f"open('{tmp_path}/absent')").message


@pytest.mark.parametrize(
    ("home", "text", "shown"),
    [("/home/al", "/home/alice /home/al/x", "/home/alice ~/x"), ("/", "/usr/lib", "/usr/lib")],
)
def test_only_the_home_folder_is_taken_for_it(home, text, shown, monkeypatch):
    monkeypatch.setenv("HOME", home)
    assert without_home(text) == shown
