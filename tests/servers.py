"""Real servers on loopback, started and stopped by the tests."""

import base64
import email.utils
import hmac
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest
from support import wait_until


def need(is_there, what):
    """CI sets TEST_REQUIRE_SERVERS, so that these tests can't be skipped unnoticed."""
    if not is_there:
        (pytest.fail if os.environ.get("TEST_REQUIRE_SERVERS") else pytest.skip)(f"needs {what}")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in sockets]


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def start(command, log, **keywords):
    with open(log, "ab") as file:
        return subprocess.Popen(
            command, stdout=file, stderr=file, start_new_session=True, **keywords
        )


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class SeaweedFS:
    def __init__(self, folder):
        need(shutil.which("weed"), "SeaweedFS (`weed`)")
        identity = {
            "name": "tests",
            "credentials": [{"accessKey": "test-key-id", "secretKey": "test-secret"}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        flags = [f"-{name}={port}" for name, port in ports.items()]
        flags += [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            f"-dir={folder}",
        ]
        flags += [
            "-s3",
            f"-s3.config={folder}/s3.json",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=100",
        ]
        flags += ["-s3.port.iceberg=0", "-master.raftHashicorp"]
        self.process = start(["weed", "server", *flags], folder / "log", cwd=folder)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test-key-id",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_REGION": "us-east-1",
        }
        try:
            wait_until(lambda: listens(self.port))
            master = f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
            command = b"s3.bucket.create -name kernels"
            subprocess.run(
                ["weed", "shell", master],
                input=command,
                capture_output=True,
                timeout=60,
                check=True,
            )
        except BaseException:
            self.close()
            raise

    def client(self):
        from obstore.store import S3Store

        config = {"access_key_id": "test-key-id", "secret_access_key": "test-secret"}
        config["endpoint"] = self.environment["AWS_ENDPOINT_URL"]
        return S3Store("kernels", config=config, client_options={"allow_http": True})

    def close(self):
        stop(self.process)


class Relay:
    """Passes traffic on to a server on loopback, and calls `inspect` with each chunk of it.

    If that returns bytes, they go back to the sender in the chunk's place, and the connection ends.
    """

    def __init__(self, port, inspect, chunk=1 << 16):
        self._port, self._inspect, self._chunk = port, inspect, chunk
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                client = self._listener.accept()[0]
                upstream = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, upstream), (upstream, client)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with suppress(OSError):
            while data := source.recv(self._chunk):
                if (answer := self._inspect(data)) is not None:
                    source.sendall(answer)
                    break
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


def throttle(bytes_per_second):
    """Return a `Relay`'s `inspect` that makes all its connections share a link of this speed."""
    lock, free_at = threading.Lock(), 0

    def wait(data):
        nonlocal free_at
        with lock:
            free_at = done = max(free_at, time.monotonic() - 0.05) + len(data) / bytes_per_second
        time.sleep(max(0, done - time.monotonic()))

    return wait


class Azurite:
    """Microsoft's emulator of Azure Blob Storage, with one account and the container `kernels`."""

    KEY = base64.b64encode(b"a key for the tests alone").decode()

    def __init__(self, folder):
        need(shutil.which("azurite-blob"), "Azurite (`azurite-blob`)")
        (port,) = free_ports(1)
        flags = ["--blobHost=127.0.0.1", f"--blobPort={port}", "--inMemoryPersistence", "--silent"]
        flags += ["--skipApiVersionCheck", "--disableTelemetry"]
        accounts = {"AZURITE_ACCOUNTS": f"tests:{self.KEY}"}
        command = ["azurite-blob", *flags]
        self.process = start(command, folder / "log", cwd=folder, env=os.environ | accounts)
        self.environment = {
            "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/tests",
            "AZURE_STORAGE_ACCOUNT_NAME": "tests",
            "AZURE_STORAGE_ACCOUNT_KEY": self.KEY,
        }
        try:
            wait_until(lambda: listens(port))
            self._create_container(port)
        except BaseException:
            self.close()
            raise

    def _create_container(self, port):
        """Send the one request that obstore has no call for, signed with the account's key."""
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        listed = "".join(f"{name}:{value}\n" for name, value in headers.items())
        message = "PUT" + "\n" * 12 + listed + "/tests/tests/kernels\nrestype:container"
        signature = hmac.digest(base64.b64decode(self.KEY), message.encode(), "sha256")
        headers["Authorization"] = f"SharedKey tests:{base64.b64encode(signature).decode()}"
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("PUT", "/tests/kernels?restype=container", headers=headers)
            assert connection.getresponse().status == 201

    def close(self):
        stop(self.process)


class Dask:
    def __init__(self, folder, **environment):
        self._folder, self.workers = folder, {}
        (port,) = free_ports(1)
        self.address = f"tcp://127.0.0.1:{port}"
        flags = [
            f"--port={port}",
            "--host=127.0.0.1",
            "--no-dashboard",
            "--dashboard-address=127.0.0.1:0",
        ]
        self._scheduler = start(
            [sys.executable, "-m", "dask", "scheduler", *flags],
            folder / "log",
            env=os.environ | environment,
        )
        wait_until(lambda: listens(port))

    def add_worker(self, name, **environment):
        flags = [
            f"--name={name}",
            "--nthreads=1",
            "--host=127.0.0.1",
            "--no-nanny",
            "--no-dashboard",
        ]
        flags += ["--dashboard-address=127.0.0.1:0", f"--local-directory={self._folder}"]
        log = self._folder / f"{name}.log"
        command = [sys.executable, "-m", "dask", "worker", self.address, *flags]
        self.workers[name] = start(command, log, env=os.environ | environment)
        wait_until(lambda: "Registered to" in log.read_text())

    def close(self):
        for process in (*self.workers.values(), self._scheduler):
            stop(process)


class Registry:
    """Docker's own registry. With a password, it has the one user `ci`."""

    PASSWORD = "open sesame"
    _HTPASSWD = "ci:$2y$04$sC1Rva5UKw9YVNFjtCikMeTtbWKb.6KcK7UViweCwZkAkQhA7k1MG"

    def __init__(self, folder, has_password=False, is_read_only=False):
        need(shutil.which("docker-registry"), "Docker's registry (`docker-registry`)")
        (self.port,) = free_ports(1)
        self.host, self.blobs = f"127.0.0.1:{self.port}", folder / "docker/registry/v2/blobs"
        storage = {"filesystem": {"rootdirectory": str(folder)}}
        storage["maintenance"] = {"readonly": {"enabled": is_read_only}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": self.host}}
        folder.mkdir(exist_ok=True)
        if has_password:
            (folder / "users").write_text(self._HTPASSWD)
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "users")}}
        (folder / "config.yml").write_text(json.dumps(config))
        self.process = start(["docker-registry", "serve", folder / "config.yml"], folder / "log")
        wait_until(lambda: listens(self.port))

    def blob(self, digest):
        """Return the file in which the registry keeps a blob."""
        name = digest.removeprefix("sha256:")
        return self.blobs / "sha256" / name[:2] / name / "data"

    def close(self):
        stop(self.process)
