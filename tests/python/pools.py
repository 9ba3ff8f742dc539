"""Real servers on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import time

SERVER = shutil.which("valkey-server") or "redis-server"
CLIENT = shutil.which("valkey-cli") or "redis-cli"
_held = []


def free_port():
    """It stays bound, so that the kernel gives it to no other test. A server can still listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _held.append(holder)
    return holder.getsockname()[1]


def eventually(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it did not come about"
        time.sleep(0.02)
    return result


def listens(port):
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) == 0


class Process:
    def __init__(self, command, port, folder):
        self._command, self.port, self._folder = list(map(str, command)), port, folder
        self.start()

    def start(self):
        self._process = subprocess.Popen(
            self._command, cwd=self._folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        eventually(lambda: listens(self.port))

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)
        # Its threads may still answer until the last of them has stopped.
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Server(Process):
    def __init__(self, folder, *options):
        port = free_port()
        command = [SERVER, "--bind", "127.0.0.1", "--port", port, "--save", "", *options]
        super().__init__(command, port, folder)
        self.url = f"valkey://127.0.0.1:{port}"

    def ask(self, *words, value=None):
        """A value goes last."""
        command = [CLIENT, "-p", self.port, "--raw", *(["-x"] if value else []), *words]
        result = subprocess.run(
            list(map(str, command)), input=value, capture_output=True, check=True
        )
        return result.stdout.removesuffix(b"\n")

    def names(self, pattern="*"):
        return sorted(self.ask("KEYS", pattern).decode().split())


class Cluster:
    def __init__(self, folder):
        self.nodes = []
        for index, first in enumerate(range(0, 16384, 5462)):
            bus = free_port()
            options = ("--cluster-enabled", "yes", "--cluster-config-file", f"{index}.conf")
            node = Server(folder, *options, "--cluster-port", bus)
            node.ask("CLUSTER", "ADDSLOTSRANGE", first, min(first + 5461, 16383))
            node.ask("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            for other in self.nodes:
                other.ask("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
            self.nodes.append(node)
        self.url = self.nodes[0].url
        self.settle()

    def settle(self):
        eventually(lambda: all(b"state:ok" in node.ask("CLUSTER", "INFO") for node in self.nodes))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()


def make_certificate(folder, name):
    files = ("-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt")
    subject = ("-subj", "/CN=pool", "-addext", "subjectAltName=IP:127.0.0.1")
    kind = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
    subprocess.run(
        ["openssl", "req", "-x509", *kind, *subject, *files], capture_output=True, check=True
    )
    return folder / f"{name}.crt", folder / f"{name}.key"


class SecureServer(Server):
    """It asks for a password, and for a certificate of the client's."""

    PASSWORD = "s3cr@t:/?word"

    def __init__(self, folder):
        certificate, key = make_certificate(folder, "pool")
        self.tls_port = free_port()
        files = (
            "--tls-cert-file",
            certificate,
            "--tls-key-file",
            key,
            "--tls-ca-cert-file",
            certificate,
        )
        super().__init__(
            folder, "--tls-port", self.tls_port, *files, "--requirepass", self.PASSWORD
        )
        self.url = f"valkeys://:{self.PASSWORD}@127.0.0.1:{self.tls_port}/2"
        self.url += f"?ca={certificate}&cert={certificate}&key={key}"
