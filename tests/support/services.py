"""What an operator runs beside lorafleet, all on loopback: S3, Valkey and Ray's nodes."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

import psutil
import redis
from servers import PATIENCE, wait_for

from lorafleet.cluster.start import ray_environment
from lorafleet.cluster.start.processes import dying_with_us, kill
from lorafleet.cluster.start.programs import installed
from lorafleet.cluster.store import s3
from lorafleet.worker.scratch import short_temporary_folder

BUCKET = "bucket"


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Service:
    """A program that runs in `folder`, writes to the file `log` there, and dies with the tests."""

    def __init__(self, folder, *command, **options):
        self.log = folder / "log"
        with self.log.open("ab") as log:
            command = dying_with_us(*map(str, command))
            options = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL} | options
            self.process = subprocess.Popen(command, cwd=folder, **options)

    def wait_until(self, call, *errors):
        """Wait until `call()` raises none of `errors`. The program must not end meanwhile."""

        def works():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(*errors):
                call()
                return True

        wait_for(works, seconds=PATIENCE)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            kill(psutil.Process(self.process.pid).children(recursive=True))
        self.process.kill()
        self.process.wait()


def _without_aws():
    return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}


def s3_clients_at(port, secret):
    """A context in which the environment leads every S3 client to that port on loopback."""
    environment = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}",
    }
    return patch.dict(os.environ, _without_aws() | environment, clear=True)


@contextmanager
def seaweedfs(folder):
    """Run an S3 server that has BUCKET, lead every S3 client to it, and yield its file system."""
    keys = {"accessKey": "test", "secretKey": secrets.token_hex(8)}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.{kind}" for part in parts for kind in ("port", "port.grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with short_temporary_folder() as private:
        service = Service(
            folder,
            *(installed("seaweedfs", "weed"), "server", "-dir=.", "-s3", "-s3.config=keys.json"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"),
            *(f"-{part}.localSocket={private}/{part}" for part in ("s3", "filer")),
            *(f"-{name}={port}" for name, port in ports.items()),
            env=_without_aws(),
        )
        try:
            with s3_clients_at(ports["s3.port"], keys["secretKey"]):
                files = s3.filesystem()

                def write():
                    with s3.as_os_errors():
                        files.makedirs(BUCKET, exist_ok=True)
                        files.pipe_file(f"{BUCKET}/ready", b"x" * 4096)

                service.wait_until(write, OSError)
                yield files
        finally:
            service.kill()
            for part in parts:  # No flag moves these.
                Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(True)


class Valkey:
    """A Valkey server that needs a password and speaks only TLS."""

    PASSWORD = "p@ss/word#1"

    def __init__(self, folder):
        self._folder, self._program = folder, installed("valkey-server", "valkey-server")
        (self._port,) = free_ports(1)
        request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
        command = [self._program.with_name("openssl"), *request.split()]
        command += ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        self.url = f"rediss://:{quote(self.PASSWORD, safe='')}@127.0.0.1:{self._port}"
        self.url += f"/3?ssl_ca_certs={quote(str(folder))}/cert.pem"
        self.start()

    def start(self):
        options = f"--bind 127.0.0.1 --port 0 --tls-port {self._port} --tls-auth-clients no "
        options += "--tls-cert-file cert.pem --tls-key-file key.pem --appendonly yes "
        options += f"--appendfsync always --requirepass {self.PASSWORD}"
        self.service = Service(self._folder, self._program, *options.split())
        with redis.Redis.from_url(self.url) as client:
            self.service.wait_until(client.ping, redis.ConnectionError)


@contextmanager
def valkey(folder):
    server = Valkey(folder)
    try:
        yield server
    finally:
        server.service.kill()


def redis_pid(url):
    """The process id of the server at `url`, or None while it does not answer."""
    with suppress(redis.ConnectionError), redis.Redis.from_url(url) as client:
        return client.ping() and client.info()["process_id"]


class RayNodes:
    """A Ray cluster of one-core nodes, in a process that has the settings of a private Ray."""

    def __init__(self, folder, private):
        (private / "ray_bootstrap_config.yaml").write_text("{}")  # Or it probes cloud metadata.
        with patch.dict(os.environ):
            ray_environment.configure_private()
            environment = os.environ | {"HOME": str(private), "RAY_TMPDIR": str(private)}
        self.credentials = {name: environment[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.service = Service(folder, sys.executable, __file__, env=environment, **pipes)

    def ask(self, action, **environment):
        """`add` starts a node with that environment, and `remove` stops the last one."""
        process = self.service.process
        print(json.dumps([action, environment]), file=process.stdin, flush=True)
        answer = next((line for line in process.stdout if line.startswith("address ")), None)
        assert answer, self.service.log.read_text()
        self.address = answer.split()[1]


@contextmanager
def ray_nodes(folder):
    with short_temporary_folder() as private:
        nodes = RayNodes(folder, private)
        try:
            yield nodes
        finally:
            nodes.service.kill()


def _run_nodes():
    """Carry out the lines that `RayNodes.ask` writes to this process."""
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), []
    options = {"node_ip_address": "127.0.0.1", "include_dashboard": False}
    for action, environment in map(json.loads, sys.stdin):
        if action == "add":
            with patch.dict(os.environ, environment):
                nodes.append(cluster.add_node(**options, object_store_memory=80 * 2**20))
        else:
            cluster.remove_node(nodes.pop())
        print("address", cluster.address, flush=True)


if __name__ == "__main__":
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    _run_nodes()
