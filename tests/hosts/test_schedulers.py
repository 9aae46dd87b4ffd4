"""The manual's recipes for Slurm and Kubernetes, through their own clients."""

import base64
import hashlib
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from hosts.support import eventually
from sshd import USER, free_port

import gpuwitness
from gpuwitness.core.errors import WitnessError

MANUAL = (Path(__file__).parents[2] / "docs" / "targets.md").read_text()
SRUN = "exec:srun --unbuffered --ntasks=1 --gres=gpu:8 --nodelist=gpu17 --immediate=20"
KUBECTL = "exec:kubectl exec -i gpu-probe --"


def check(target, out):
    return gpuwitness.check(
        target, expect="H100", quick=True, simulate="honest", python=sys.executable, out=out
    )


def program(name):
    if not (found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip(f"{name} is not installed")
    return found


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """A controller and one node, with a key and ports of their own. Its cards are empty files."""
    munged, controller, node = map(program, ("munged", "slurmctld", "slurmd"))
    if os.getuid():
        pytest.skip("slurmd needs root")
    folder = tmp_path_factory.mktemp("s")
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    for card in range(8):
        (folder / f"card{card}").touch()
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-7] Flags=nvidia_gpu_env\n")
    (folder / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
        SlurmUser={USER}
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        AuthInfo=socket={folder}/munge
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/spool
        SlurmctldPidFile={folder}/controller.pid
        SlurmdPidFile={folder}/node.pid
        SlurmctldLogFile={folder}/controller.log
        SlurmdLogFile={folder}/node.log
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SlurmdParameters=config_overrides
        GresTypes=gpu
        NodeName=gpu17 NodeAddr=127.0.0.1 CPUs=1 Gres=gpu:8
        PartitionName=all Nodes=gpu17 Default=YES
    """)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
    with ExitStack() as undo:

        def start(*command):
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            undo.callback(process.wait)
            undo.callback(process.terminate)

        start(munged, "--foreground", "--force", *(f"--{key}={folder / name}" for key, name in files.items()))
        assert eventually((folder / "munge").exists)
        start(controller, "-D")
        start(node, "-D", "-N", "gpu17")
        assert eventually(lambda: output("sinfo", "-ho", "%t").strip() == "idle")
        yield


@pytest.mark.usefixtures("slurm")
def test_a_check_runs_in_a_slurm_job_and_leaves_none_behind(tmp_path):
    assert SRUN in MANUAL
    assert check(SRUN, tmp_path / "r.gwr").verdict == "pass"
    assert eventually(lambda: not output("squeue", "-h"))
    with pytest.raises(WitnessError, match="srun"):
        check(SRUN.replace("gpu:8", "gpu:9"), tmp_path / "none.gwr")


class Api(BaseHTTPRequestHandler):
    """As much of an API server as `kubectl exec` needs. Its one pod is this machine."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)
        pod = "/api/v1/namespaces/default/pods/gpu-probe"
        if url.path == f"{pod}/exec":
            return self.execute(parse_qs(url.query))
        pods = {"name": "pods", "namespaced": True, "kind": "Pod", "verbs": ["get"]}
        found = {
            "/api": {"kind": "APIVersions", "versions": ["v1"]},
            "/apis": {"kind": "APIGroupList", "groups": []},
            "/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [pods]},
            pod: {
                "kind": "Pod",
                "apiVersion": "v1",
                "metadata": {"name": "gpu-probe", "namespace": "default"},
                "spec": {"containers": [{"name": "probe"}]},
                "status": {"phase": "Running"},
            },
        }.get(url.path)
        body = json.dumps(found or {}).encode()
        self.send_response(200 if found else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    def execute(self, query):
        """A WebSocket whose messages each start with a stream's number: 0 in, 1 out, 3 status, 255 close."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header(
            "Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        )
        self.send_header("Sec-WebSocket-Protocol", "v5.channel.k8s.io")
        self.end_headers()
        self.close_connection = True
        with subprocess.Popen(query["command"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            if "stdin" in query:
                threading.Thread(target=self.feed, args=(process.stdin,), daemon=True).start()
            else:
                process.stdin.close()
            with suppress(OSError):
                while data := process.stdout.read1(30_000):
                    self.send(b"\1" + data)
                self.send(b'\3{"status": "Success"}')
                self.wfile.write(b"\x88\x02\x03\xe8")

    def send(self, data):
        length = struct.pack(">B", len(data)) if len(data) < 126 else struct.pack(">BH", 126, len(data))
        self.wfile.write(b"\x82" + length + data)

    def feed(self, stdin):
        stream = None
        with suppress(OSError, ValueError), stdin:
            while stream != 255 and (head := self.rfile.read(2)):
                size = head[1] & 127
                size = int.from_bytes(self.rfile.read({126: 2, 127: 8}[size])) if size > 125 else size
                mask = self.rfile.read(4)
                data = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))
                if head[0] & 15 == 2:
                    stream, data = data[0], data[1:]
                if head[0] & 15 in (0, 2) and stream == 0:
                    stdin.write(data)
                    stdin.flush()

    def log_message(self, *_):
        pass


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    kubectl = program("kubectl")
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server, ExitStack() as undo:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        undo.callback(server.shutdown)
        settings = {
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "current-context": "test",
        }
        (tmp_path / "config").write_text(json.dumps(settings))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
        version = json.loads(output(kubectl, "version", "--client", "-o", "json"))["clientVersion"]
        if int(version["minor"].rstrip("+")) < 30:
            pytest.skip("kubectl speaks WebSocket from 1.30")
        yield


@pytest.mark.usefixtures("cluster")
def test_a_check_runs_through_kubectl_which_needs_its_flag_for_input(tmp_path):
    assert KUBECTL in MANUAL
    assert check(KUBECTL, tmp_path / "r.gwr").verdict == "pass"
    with pytest.raises(WitnessError, match="kubectl need -i"):
        check(KUBECTL.replace(" -i", ""), tmp_path / "none.gwr")
