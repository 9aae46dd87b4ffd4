import re
import shlex
import socket
import subprocess
from pathlib import Path

import pytest
from hosts.support import ask, carries_every_byte, eventually, inventory, reach, refusal, running
from sshd import TERMINAL_ONLY, USER, free_port, make_key, write_script


def logins(server):
    return server.log.read_text().count("Accepted publickey")


def test_a_first_visit_accepts_the_key_and_the_worker_ends_with_the_session(sshd):
    server = sshd()
    with reach(server.url) as session:
        assert carries_every_byte(session)
        worker = inventory(session)
        assert session.target == server.url
    assert not worker["terminal"]
    assert worker["environment"]["HOME"] == str(server.home)
    assert f"[127.0.0.1]:{server.port} " in sshd.known_hosts.read_text()
    assert eventually(lambda: not running(worker["pid"]))


def test_a_pasted_command_logs_in_with_its_key_and_forwards_nothing(sshd, tmp_path):
    server, port = sshd(), free_port()
    sshd.configure(identity=make_key(tmp_path / "other"))
    key = sshd.key.rename(tmp_path / "my key")
    forward = f"{port}:127.0.0.1:{server.port}"
    with reach(f"ssh -p {server.port} {USER}@127.0.0.1 -L {forward} -i '{key}' -N -f") as session:
        assert carries_every_byte(session)
        assert "key" not in session.target
        socket.create_server(("127.0.0.1", port)).close()


def test_a_tunnels_configuration_is_overruled(sshd, tmp_path):
    server, port = sshd(), free_port()
    sshd.configure(
        "Host box",
        "HostName 127.0.0.1",
        f"Port {server.port}",
        f"LocalForward {port} 127.0.0.1:{server.port}",
        "RemoteCommand tmux attach",
        "RequestTTY force",
        "SessionType none",
        "StdinNull yes",
        "ForkAfterAuthentication yes",
        "PermitLocalCommand yes",
        f"LocalCommand touch {tmp_path}/ran",
    )
    with reach("ssh box") as session:
        assert not inventory(session)["terminal"]
        socket.create_server(("127.0.0.1", port)).close()
    assert not (tmp_path / "ran").exists()


def test_a_jump_host(sshd):
    jump, server = sshd(), sshd()
    sshd.configure("StrictHostKeyChecking accept-new")
    with reach(f"ssh -J {USER}@127.0.0.1:{jump.port} -p {server.port} {USER}@127.0.0.1") as session:
        assert inventory(session)["environment"]["HOME"] == str(server.home)
    assert logins(jump) == 1


@pytest.mark.parametrize(("flag", "attempts"), [("", 2), ("-t", 1)])
def test_a_proxy_that_demands_a_terminal_and_drops_the_command(sshd, flag, attempts):
    server = sshd(TERMINAL_ONLY)
    if flag:
        (server.bin / "stty").unlink()  # The launcher must then fit a terminal's line.
    with reach(f"ssh {flag} {server.url}") as session:
        worker = inventory(session)
        assert worker["terminal"]
        assert carries_every_byte(session)
        assert ask(session, "chatter").value == {}
        assert ask(session, "wait", timeout_s=0.01).code == "timeout"
    assert logins(server) == attempts
    assert eventually(lambda: not running(worker["pid"]))


def test_banners_before_the_first_frame(sshd, tmp_path):
    (tmp_path / "banner").write_text("Permission denied (to strangers).\n")
    server = sshd(
        f"Banner {tmp_path}/banner",
        r"ForceCommand printf 'GWF1\377\033[1m<0:shell> %090000d'; printf %090000d >&2; exec sh",
    )
    with reach(server.url) as session:
        assert carries_every_byte(session)


@pytest.mark.parametrize("ending", ["", "read -r answer; exit", "sleep 100 & echo $! >~/daemon"])
def test_python_that_only_bashrc_puts_on_the_path(sshd, ending):
    server = sshd()
    server.install("bash", "timeout", "sleep")
    (server.home / "env").mkdir()
    (server.bin / "python3").rename(server.home / "env" / "real")
    write_script(server.home / "env" / "python", f'CHOSEN=yes exec {server.home}/env/real "$@"')
    (server.home / ".bashrc").write_text(
        '[ -z "$PS1" ] && return\necho Welcome\nexport PATH=~/env:$PATH LD_LIBRARY_PATH=~/lib\n' + ending
    )
    try:
        with reach(server.url) as session:
            environment = inventory(session)["environment"]
    finally:
        if (daemon := server.home / "daemon").exists():
            subprocess.run(f"kill {daemon.read_text()}", shell=True)
    assert environment["CHOSEN"] == "yes"
    assert environment["LD_LIBRARY_PATH"] == f"{server.home}/lib"


def test_a_changed_host_key_is_refused_with_a_command_that_mends_it(sshd):
    server = sshd()
    sshd.configure("Host box", "HostName 127.0.0.1", f"Port {server.port}")
    reach("ssh://box").close()
    server.change_host_key()
    error = refusal("ssh://box")
    assert error.code == "host-key-changed"
    assert logins(server) == 0
    command = shlex.split(re.search("`(.*)`", error.message)[1])
    assert command[-2:] == ["-f", str(sshd.known_hosts)]
    subprocess.run(command, check=True, capture_output=True)
    reach("ssh://box").close()
    assert logins(server) == 1


def test_a_strict_setting_still_refuses_an_unknown_key(sshd):
    sshd.configure("StrictHostKeyChecking yes")
    assert refusal(sshd().url).code == "host-key-unknown"
    assert not sshd.known_hosts.exists()


def test_a_refused_login_is_tried_once_and_never_prompts(sshd, tmp_path, monkeypatch):
    server = sshd("PasswordAuthentication yes")
    monkeypatch.setenv("SSH_ASKPASS", str(write_script(tmp_path / "ask", f"touch {tmp_path}/asked")))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    sshd.configure(identity=make_key(tmp_path / "other"))
    error = refusal(f"ssh -o BatchMode=no {server.url}")
    assert (error.code, "ssh-add" in error.message) == ("login-refused", True)
    assert not (tmp_path / "asked").exists()
    assert eventually(lambda: "[preauth]" in server.log.read_text())
    assert server.log.read_text().count("[preauth]") == 1

    assert "does not exist" in refusal(f"ssh -i {tmp_path}/absent {server.url}").message
    sshd.key.chmod(0o644)
    assert "chmod 600" in refusal(f"ssh -i {sshd.key} {server.url}").message


def test_an_expired_password_is_not_tried_again_with_a_terminal(sshd):
    server = sshd("ForceCommand echo 'WARNING: Your password has expired.' >&2; exit 1")
    assert "expired" in refusal(server.url).message
    assert logins(server) == 1


def test_a_closed_port(sshd):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        error = refusal(f"ssh://127.0.0.1:{ours.getsockname()[1]}")
    assert error.code == "unreachable"


def test_a_port_that_stays_silent(sshd):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        error = refusal(f"ssh -o ConnectTimeout=1 -p {ours.getsockname()[1]} 127.0.0.1")
    assert (error.code, "timed out" in error.message) == ("unreachable", True)


def test_no_python(sshd):
    if any(Path(place).exists() for place in ("/opt/conda", "/opt/venv", "/venv")):
        pytest.skip("this machine has a Python in a place that is always searched")
    server = sshd()
    (server.bin / "python3").unlink()
    error = refusal(server.url)
    assert (error.code, "--python" in error.message) == ("no-python", True)


def test_an_account_with_no_shell(sshd):
    error = refusal(sshd("ForceCommand echo This account is for file transfer only").url)
    assert (error.code, "file transfer only" in error.message) == ("no-shell", True)


def test_a_mistyped_option_and_a_missing_ssh(sshd, tmp_path, monkeypatch):
    target = f"ssh -o Prot=22 -p {free_port()} 127.0.0.1"
    error = refusal(target)
    assert (error.code, "prot" in error.message) == ("bad-target", True)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert refusal(target).code == "no-command"


def test_a_dropped_connection_is_seen_and_a_new_session_works(sshd):
    server = sshd()
    with reach(server.url) as session:
        assert (
            ask(session, "evaluate", source="os.kill(os.getppid(), 15) or time.sleep(60)").code == "link-lost"
        )
    with reach(server.url) as session:
        assert carries_every_byte(session)


def test_an_echo_of_the_greeting_is_not_taken_for_the_hosts_last_words(sshd, monkeypatch):
    monkeypatch.setattr("gpuwitness.core.limits.PROMPT_S", 0.1)
    echoes_last = 'read -r line; echo This account is for file transfer only; echo "$line"'
    error = refusal(sshd(f"ForceCommand {echoes_last}").url)
    assert (error.code, "(This account is for file transfer only)" in error.message) == ("no-shell", True)
