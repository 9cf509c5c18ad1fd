"""Real servers, started from the installed programs on free loopback ports."""

import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import kombu
import psycopg
import pytest
import redis

from tests.support import features

# Below the range that the kernel hands to outgoing connections, which could otherwise take a
# port while its server restarts. Each test process has a stretch of its own.
_PORTS = iter(range(10_000 + os.getpid() % 200 * 100, 32_000))


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no free port")


def eventually(condition, timeout=60, what=None):
    """Polls until the condition gives something true, and returns that."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise AssertionError(f"gave up waiting for {what or condition}")
        time.sleep(0.02)
    return value


def program(name, package, *folders):
    search = os.pathsep.join([*folders, os.environ["PATH"]])
    if found := shutil.which(name, path=search):
        return found
    message = f"{name} is not installed; on Debian or Ubuntu: apt-get install {package}"
    if os.environ.get("CI") == "true":
        pytest.fail(message)
    pytest.skip(message)


class Server:
    user = None
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="tsumugi-test-"))
        self.port = free_port()
        self.process = None
        if self.user:
            shutil.chown(self.folder, self.user)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def spawn(self, command, env=None):
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                user=self.user,
                start_new_session=True,
            )

    def start(self):
        self.process = self.launch()
        eventually(self._is_ready, 120, f"{type(self).__name__} to start")
        return self

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            self.ping()
        except Exception:
            return False
        return True

    @contextmanager
    def frozen(self):
        """It still takes connections and bytes, and answers nothing."""
        # PostgreSQL's children each lead a process group of their own.
        os.kill(self.process.pid, signal.SIGSTOP)
        listing = subprocess.run(["pgrep", "-P", str(self.process.pid)], capture_output=True)
        children = list(map(int, listing.stdout.split()))
        try:
            for pid in children:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in *children, self.process.pid:
                os.kill(pid, signal.SIGCONT)

    def kill(self):
        """A crash, not a clean stop."""
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, self.stop_signal)
            self.process.wait()


class Redis(Server):
    DURABLE = ("--appendonly", "yes", "--appendfsync", "always")

    def __init__(self, *arguments):
        self.program = program("redis-server", "redis-server")
        super().__init__()
        self.arguments = arguments
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, decode_responses=True, retry=None)

    def launch(self):
        options = ["--port", self.port, "--bind", "127.0.0.1", "--save", ""]
        return self.spawn([self.program, *options, *self.arguments])

    def ping(self):
        self.client.ping()


class Sentinel(Redis):
    def __init__(self, master):
        super().__init__()
        self.url = f"sentinel://127.0.0.1:{self.port}/0"
        (self.folder / "sentinel.conf").write_text(
            f"port {self.port}\nbind 127.0.0.1\n"
            f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
            "sentinel down-after-milliseconds main 1000\n"
            "sentinel failover-timeout main 3000\n"
        )

    def launch(self):
        return self.spawn([self.program, "sentinel.conf", "--sentinel"])


class Twemproxy(Server):
    """Routes by key, and hangs up on any command that has none."""

    def __init__(self, *shards):
        self.program = program("nutcracker", "nutcracker", "/usr/sbin")
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        (self.folder / "proxy.yml").write_text(
            f'main:\n  listen: 127.0.0.1:{self.port}\n  redis: true\n  hash_tag: "{{}}"\n'
            + "  servers:\n"
            + "".join(f"    - 127.0.0.1:{shard.port}:1\n" for shard in shards)
        )

    def launch(self):
        return self.spawn([self.program, "-c", "proxy.yml", "-a", "127.0.0.1", "-s", free_port()])

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()


class Postgres(Server):
    # PostgreSQL refuses to run as root.
    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
    # An immediate shutdown, which the next start must recover from.
    stop_signal = signal.SIGQUIT

    def __init__(self, *arguments):
        folders = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        self.programs = Path(program("initdb", "postgresql", *folders)).parent
        super().__init__()
        self.arguments = arguments
        initdb = [self.programs / "initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8"]
        assert self.spawn([*initdb, "--no-sync", "--no-locale"]).wait() == 0

    def launch(self):
        options = ["-p", self.port, "-h", "127.0.0.1", "-k", self.folder, "-N", "300"]
        return self.spawn([self.programs / "postgres", "-D", "data", *options, *self.arguments])

    def dsn(self, database="postgres"):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def ping(self):
        psycopg.connect(self.dsn()).close()

    def new_database(self, options=""):
        """Gives its URL, without Celery's ``db+``."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.dsn(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.dsn(name).replace("postgresql:", f"postgresql+{features.POSTGRES_DRIVER}:")


class PgBouncer(Server):
    """In transaction mode, with few connections to the server, which it uses in turn."""

    user = Postgres.user

    def __init__(self, postgres):
        self.program = program("pgbouncer", "pgbouncer", "/usr/sbin")
        super().__init__()
        self._behind = postgres.port
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            "default_pool_size = 2\nserver_round_robin = 1\n"
        )

    def launch(self):
        return self.spawn([self.program, "pgbouncer.ini"])

    def in_front_of(self, url):
        return url.replace(f":{self._behind}/", f":{self.port}/")

    def ping(self):
        psycopg.connect(f"postgresql://test@127.0.0.1:{self.port}/postgres").close()


class RabbitMQ(Server):
    def __init__(self):
        self.program = program("rabbitmq-server", "rabbitmq-server", "/usr/lib/rabbitmq/bin")
        self.epmd_program = program("epmd", "rabbitmq-server")
        super().__init__()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        self.epmd, self.epmd_port, self.cluster_port = None, free_port(), free_port()
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text("disk_free_limit.absolute = 1MB\n")

    def launch(self):
        # Erlang would otherwise leave a port mapper of its own behind.
        mapper = [self.epmd_program, "-port", self.epmd_port, "-address", "127.0.0.1"]
        self.epmd = self.epmd or self.spawn(mapper)
        settings = {
            "NODENAME": "test@localhost",
            "NODE_IP_ADDRESS": "127.0.0.1",
            "NODE_PORT": self.port,
            "DIST_PORT": self.cluster_port,
            "MNESIA_BASE": self.folder / "data",
            "LOG_BASE": self.folder,
            "CONFIG_FILE": self.folder / "rabbitmq.conf",
            "ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none "
            "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }
        env = {f"RABBITMQ_{name}": str(value) for name, value in settings.items()}
        env |= {"HOME": str(self.folder), "ERL_EPMD_PORT": str(self.epmd_port)}
        return self.spawn([self.program], os.environ | env)

    def ping(self):
        with kombu.Connection(self.url) as connection:
            connection.connect()

    def __exit__(self, *_):
        super().__exit__()
        if self.epmd:
            self.epmd.kill()
            self.epmd.wait()


@contextmanager
def frozen(server):
    os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(server.process.pid, signal.SIGCONT)
