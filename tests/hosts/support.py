import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuwitness.core.errors import WitnessError
from gpuwitness.hosts.bundle import Bundle
from gpuwitness.hosts.session import Reply, connect

BACKEND = Path(__file__).with_name("backend.py")
BUNDLE = Bundle(files={"obedient.py": BACKEND.read_text()}, entry="obedient")
PATIENCE_S = 30


def reach(target="local", **options):
    return connect(target, bundle=BUNDLE, **options)


def ask(session, op, *, card=0, timeout_s=PATIENCE_S, body=b"", **args):
    return session.ask(
        op, {card: args}, dict, timeout_s=timeout_s, max_body_bytes=len(body), bodies={card: body}
    ).replies[card]


def inventory(session):
    reply = ask(session, "inventory", card=None)
    assert isinstance(reply, Reply), reply
    return reply.value


def carries_every_byte(session):
    """With the sequences that ssh and terminals act on, and more than a pipe holds."""
    body = (bytes(range(256)) + b"\n~.\r~.\r\n") * 1000
    return ask(session, "echo", body=body).body == body


def refusal(target, **options):
    """The error that `target` gives, which must be one sentence that goes on to say what to do."""
    with pytest.raises(WitnessError) as caught:
        reach(target, **options).close()
    message = caught.value.message
    assert message.isprintable()
    assert message.endswith(".")
    assert "; " in message
    return caught.value


def eventually(condition, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def running(pid):
    """A dead orphan can stay listed, where nothing reaps it."""
    if sys.platform == "linux":
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False
    return subprocess.run(["ps", "-p", str(pid)], capture_output=True).returncode == 0


def pyenv_python(version):
    versions = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
    for python in versions.glob(f"{version}.*/bin/python"):
        return python
    pytest.skip(f"pyenv has no Python {version}")
