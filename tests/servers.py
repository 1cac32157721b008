"""Real Redis, Postgres and PgBouncer servers on loopback, as pytest fixtures.

With LLAMAMEM_NO_SKIPS set, a skipped test fails the run.
"""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

STORE_TYPES = ["simple", "file", "redis", "postgres"]
PASSWORD = "s3cret-pa55word"


def find_program(name, package):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin") or (debian and debian[-1])
    if not found:
        pytest.skip(f"{name} is missing: apt-get install {package}")
    return str(found)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {seconds} s")
        time.sleep(0.02)


class Server:
    """Runs for the length of a `with` block, and keeps its port and data when restarted."""

    stop_signal = signal.SIGKILL
    user = None

    def __init__(self):
        self.port = free_port()
        # Not pytest's folder, which a server running as another user cannot enter.
        self.folder = Path(tempfile.mkdtemp(prefix="llamamem-server-"))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        log = self.folder / "server.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, stdout=output, stderr=output, user=self.user
            )
        wait_until(lambda: self.process.poll() is not None or self.ready_text in log.read_text())
        if self.process.poll() is not None:
            raise RuntimeError(f"the server did not start:\n{log.read_text()}")

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait(30)

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Its sockets stay open, and nothing answers."""
        os.kill(self.process.pid, signal.SIGSTOP)  # Now it neither starts nor reaps children.
        with ExitStack() as thaw:
            thaw.callback(os.kill, self.process.pid, signal.SIGCONT)
            for child in self.children():
                os.kill(child, signal.SIGSTOP)
                thaw.callback(os.kill, child, signal.SIGCONT)
            yield

    def children(self):
        program = find_program("pgrep", "procps")
        found = subprocess.run([program, "-P", str(self.process.pid)], capture_output=True)
        return [int(pid) for pid in found.stdout.split()]


class RedisServer(Server):
    """`settings` are lines of redis.conf, in which `{port}` stands for the server's port."""

    ready_text = "eady to accept connections"

    def __init__(self, *settings, sentinel=False):
        program = find_program("redis-server", "redis-server")
        super().__init__()
        lines = "\n".join(["port {port}", "bind 127.0.0.1", 'save ""', *settings])
        (self.folder / "redis.conf").write_text(lines.format(port=self.port))
        self.command = [program, "redis.conf"]
        self.url = f"redis://127.0.0.1:{self.port}"
        if sentinel:
            self.command.append("--sentinel")
            self.ready_text = "+monitor"


class PostgresServer(Server):
    stop_signal = signal.SIGQUIT
    ready_text = "database system is ready to accept connections"

    def __init__(self):
        initdb, postgres = (find_program(name, "postgresql") for name in ("initdb", "postgres"))
        super().__init__()
        if os.geteuid() == 0:  # Postgres refuses to run as root.
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        (self.folder / "password").write_text(PASSWORD)
        options = ["-U", "llamamem", "--pwfile=password", "--auth=password", "-E", "UTF8"]
        subprocess.run(
            [initdb, "-D", "data", "--no-sync", "--no-locale", *options],
            cwd=self.folder,
            user=self.user,
            check=True,
            capture_output=True,
        )
        self.command = [postgres, "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.url = f"postgresql://llamamem:{PASSWORD}@127.0.0.1:{self.port}/postgres"


class PgBouncer(Server):
    """In transaction mode. It has few server connections, and hands them out in turn."""

    ready_text = "process up"
    server_connections = 3

    def __init__(self, postgres_url):
        program = find_program("pgbouncer", "pgbouncer")
        super().__init__()
        if os.geteuid() == 0:  # PgBouncer refuses to run as root.
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        (self.folder / "users").write_text(f'"llamamem" "{PASSWORD}"\n')
        settings = [
            "[databases]",
            f"postgres = host=127.0.0.1 port={urlsplit(postgres_url).port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = plain",
            "auth_file = users",
            "pool_mode = transaction",
            f"default_pool_size = {self.server_connections}",
            "server_round_robin = 1",
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join(settings) + "\n")
        self.command = [program, "pgbouncer.ini"]
        self.url = f"postgresql://llamamem:{PASSWORD}@127.0.0.1:{self.port}/postgres"


@pytest.fixture(scope="session")
def redis_url():
    with RedisServer() as server:
        yield server.url


@pytest.fixture(scope="session")
def postgres_url():
    with PostgresServer() as server:
        yield server.url


@pytest.fixture(scope="session")
def pgbouncer_url(postgres_url):
    with PgBouncer(postgres_url) as server:
        yield server.url


@pytest.fixture(scope="session")
def redis_cluster_url():
    import redis

    with ExitStack() as stack:
        nodes = []
        for first, last in [(0, 5000), (5001, 11000), (11001, 16383)]:
            bus_port = free_port()
            server = RedisServer("cluster-enabled yes", f"cluster-port {bus_port}")
            node = stack.enter_context(redis.Redis.from_url(stack.enter_context(server).url))
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last)
            for earlier in nodes:
                earlier.execute_command("CLUSTER", "MEET", "127.0.0.1", server.port, bus_port)
            nodes.append(node)
        wait_until(lambda: all(node.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
        yield server.url.replace("redis://", "redis+cluster://")


def new_prefix():
    return f"test_{uuid.uuid4().hex[:12]}"


@pytest.fixture(params=STORE_TYPES)
def store_config(request, tmp_path):
    """The config's `store:` section for a new, empty store of each type."""
    kind = request.param
    if kind == "simple":
        return {"type": kind}
    config = {"type": kind, "path": str(tmp_path / "store")}
    if kind != "file":
        config |= {"url": request.getfixturevalue(f"{kind}_url"), "prefix": new_prefix()}
    return config


def _forbid_skip(report):
    if report.skipped and os.environ.get("LLAMAMEM_NO_SKIPS") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"LLAMAMEM_NO_SKIPS is set. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))
