"""From a `local` or `exec:` target to a worker that serves."""

import errno
import os
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hosts import backend
from hosts.support import BUNDLE, ask, carries_every_byte, inventory, pyenv_python, reach, refusal
from sshd import write_script

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.cuda.sources import kernel_sources
from gpuwitness.hosts import scripts
from gpuwitness.hosts.bundle import Bundle, worker_sources
from gpuwitness.hosts.session import connect


@pytest.mark.parametrize("target", ["local", "exec:env"])
def test_this_machine_uses_the_verifiers_python(target, tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with reach(target) as session:
        assert (session.target, session.simulated) == (target, False)
        assert inventory(session)["python"] == list(sys.version_info[:2])
        assert carries_every_byte(session)


def test_the_whole_worker_runs_on_python_3_9_with_no_site_packages(tmp_path):
    python = write_script(tmp_path / "python", f'exec {pyenv_python("3.9")} -I -S "$@"')
    modules = [
        "gpuwitness." + name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for name in worker_sources()
        # The one module that imports torch is loaded only for calls that are about torch.
        if name != "worker/probe_torch.py"
    ]
    bundle = Bundle(files=BUNDLE.files, kernels={"extra.cu": "// \u00e9"}, entry=BUNDLE.entry)
    with connect("exec:env LC_ALL=C", python=str(python), bundle=bundle) as session:
        worker = inventory(session)
        assert (worker["python"], worker["site"]) == ([3, 9], False)
        assert carries_every_byte(session)
        loaded = ask(session, "evaluate", source=f"len(list(map(__import__, {modules})))")
        assert getattr(loaded, "value", loaded) == {"result": len(modules)}
        assert ask(session, "kernels").value == {**kernel_sources(), "extra.cu": "// \u00e9"}


@pytest.mark.parametrize("version", ["2.7", "3.8"])
def test_an_old_python_is_named(version):
    error = refusal("local", python=str(pyenv_python(version)))
    assert (error.code, f"Python {version}" in error.message) == ("old-python", True)


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/sh", "./'; touch ran; '$(touch ran)", "a\nb"])
def test_a_wrong_python_is_refused_and_never_read_as_shell(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WitnessError, match="--python") as caught:
        reach(python=python)
    assert caught.value.code == "no-python"
    assert not (tmp_path / "ran").exists()


def test_the_python_that_has_nvidias_libraries_is_preferred(tmp_path):
    (tmp_path / "site" / "nvidia").mkdir(parents=True)
    (tmp_path / "site" / "torch").mkdir()
    python = shlex.quote(sys.executable)
    write_script(tmp_path / "system" / "python3", f'exec {python} -S "$@"')
    write_script(tmp_path / "venv" / "bin" / "python3", f'PYTHONPATH={tmp_path}/site exec {python} -S "$@"')
    (tmp_path / "system" / "sh").symlink_to("/bin/sh")
    with reach(f"exec:env -i HOME={tmp_path} PATH={tmp_path}/system") as session:
        assert inventory(session)["environment"]["PYTHONPATH"] == f"{tmp_path}/site"


def test_a_host_whose_sh_is_bash(tmp_path, monkeypatch):
    if not (bash := shutil.which("bash")):
        pytest.skip("bash is not installed")
    (tmp_path / "sh").symlink_to(bash)
    greeting = scripts.greeting
    monkeypatch.setattr(
        scripts, "greeting", lambda t: greeting(t).replace(b"/bin/sh", bytes(tmp_path / "sh"))
    )
    write_script(tmp_path / "env" / "only-here", f'exec {shlex.quote(sys.executable)} "$@"')
    (tmp_path / ".bashrc").write_text("PATH=~/env:$PATH")
    with reach(f"exec:env HOME={tmp_path}", python="only-here") as session:
        assert carries_every_byte(session)


def test_a_relay_that_swallows_early_input_and_reads_no_arguments(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuwitness.hosts.start._GREET_AGAIN_S", 0.05)
    relay = write_script(tmp_path / "relay", "read -r lost; read -r lost; sleep 0.2; exec sh")
    with reach(f"exec:{relay} --token secret", python=sys.executable) as session:
        assert session.target == "exec:relay"
        assert carries_every_byte(session)


def test_a_transport_cannot_prompt_on_the_verifiers_terminal(tmp_path):
    relay = write_script(tmp_path / "relay", "read -r password </dev/tty")
    verifier = (
        "import os, sys; from gpuwitness.hosts.session import connect; "
        "os.login_tty(os.dup(0)); open('/dev/tty').close(); connect(sys.argv[1])"
    )
    keyboard, terminal = os.openpty()
    try:
        subprocess.run([sys.executable, "-c", verifier, f"exec:{relay}"], stdin=terminal, timeout=20)
        shown = os.read(keyboard, 65536).decode()
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert "gave no shell" in shown
    assert "/dev/tty" in shown.splitlines()[-1]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("exit", "ended with no output"),
        ("exec sh </dev/null", "need -i"),
        (r"printf 'first\nno pod \033[2Jhere\n' >&2", "no pod \ufffd[2Jhere"),
        ("sleep 100", "no answer in"),
        ("while echo; do sleep 0.01; done", "no answer in"),
        ("yes >&2", "no answer in"),
    ],
)
def test_a_transport_that_gives_no_shell(tmp_path, monkeypatch, impatient, script, words):
    if words == "no answer in":
        monkeypatch.setattr(limits, "SHELL_START_S", 0.2)
    error = refusal(f"exec:{write_script(tmp_path / 'relay', script)}")
    assert (error.code, words in error.message) == ("no-shell", True), error


def test_endless_text_before_the_worker(impatient):
    assert "printed over 1 MiB" in refusal("exec:yes").message


def test_a_python_that_hangs(tmp_path, monkeypatch, impatient):
    monkeypatch.setattr(limits, "WORKER_START_S", 0.2)
    error = refusal("local", python=str(write_script(tmp_path / "python", "sleep 100")))
    assert (error.code, "no answer in" in error.message) == ("no-worker", True)


def test_a_transport_that_alters_bytes(tmp_path, impatient):
    alter = "import os\nwhile data := os.read(0, 65536): os.write(1, bytes(byte & 127 for byte in data))"
    relay = write_script(
        tmp_path / "relay", f"{shlex.join([sys.executable, '-c', alter])} | {{ sh; kill 0; }}"
    )
    error = refusal(f"exec:{relay}", python=sys.executable)
    assert (error.code, "binary data" in error.message) == ("no-worker", True)


def test_a_missing_program():
    assert refusal("exec:no-such-transport").code == "no-command"


def test_running_out_of_descriptors_ends_the_transport(monkeypatch):
    def second_fails(command, **options):
        monkeypatch.setattr(subprocess, "Popen", fail)
        return popen(command, **options)

    def fail(*command, **options):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", second_fails)
    assert "fewer hosts" in refusal("local").message


def test_a_worker_that_cannot_load():
    with pytest.raises(WitnessError, match=r"did not load.*ZeroDivisionError"):
        connect("local", bundle=Bundle(files={"loop.py": "1 / 0"}))


def test_a_back_end_that_cannot_open_refuses_each_request():
    source = (
        "from ..core.refusal import Refusal as R\ndef open_host(): raise R('no-gpu', 'There is no card.')"
    )
    with connect("local", bundle=Bundle(files={"card.py": source})) as session:
        replies = [ask(session, "inventory", card=None) for _ in range(2)]
    assert [(reply.code, reply.message) for reply in replies] == [("no-gpu", "There is no card.")] * 2


def test_a_simulated_host_runs_here_or_at_the_far_end_on_a_modelled_clock(tmp_path, monkeypatch):
    package = tmp_path / "gpuwitness" / "hosts"
    package.mkdir(parents=True)
    package.with_name("core").mkdir()
    (package / "sim.py").write_text(BUNDLE.files["obedient.py"].replace("open_host()", "open_host(name)"))
    sim = SimpleNamespace(open_host=lambda name: backend.open_host())
    monkeypatch.setitem(sys.modules, "gpuwitness.hosts.sim", sim)
    python = str(write_script(tmp_path / "python", f'exec {shlex.quote(sys.executable)} -S "$@"'))
    far = {"target": f"exec:env PYTHONPATH={tmp_path}", "simulate": "any", "python": python}
    for options in ({"target": "sim:any"}, far):
        with connect(**options) as session:
            assert session.simulated
            assert ask(session, "echo", modelled_s=7).arrived_ns == session.clock.now_ns() == 7 * 10**9
    assert "needs gpuwitness there" in refusal("exec:env PYTHONPATH=", simulate="any", python=python).message
    assert refusal("sim:any", simulate="any").code == "bad-target"
