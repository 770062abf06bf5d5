"""Real PostgreSQL and Temporal servers on loopback, from scripts/install_cluster.sh."""

import contextlib
import itertools
import os
import pwd
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

from tests.support.programs import free_port, listening

PREFIX = Path(__file__).resolve().parents[2] / ".servers" / "cluster"
PASSWORD = "made-up-hunter2"


class _Server:
    """Starts on entry with a new folder and port. `stop` and `start` keep both."""

    stop_signal = signal.SIGTERM

    def __enter__(self):
        if not (PREFIX / "installed").exists():
            raise RuntimeError("The servers are not installed. Run scripts/install_cluster.sh.")
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trimtab-cluster-")))
            self.port, self.process, self.identity = free_port(), None, {}
            stack.callback(self.stop)
            self.prepare()
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def prepare(self):
        pass

    def spawn(self, *command):
        environment = {"HOME": str(self.folder), "PATH": os.defpath, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.folder, env=environment, **self.identity
            )

    def failure(self):
        return RuntimeError(f"{type(self).__name__} did not start:\n{(self.folder / 'log').read_text()}")

    def start(self):
        self.process = self.spawn(*self.command())
        deadline = time.monotonic() + 90
        while not self.ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure()
            time.sleep(0.05)

    def stop(self):
        """With no warning to clients and no tidying up, as in a crash."""
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    @contextlib.contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


class Postgres(_Server):
    stop_signal = signal.SIGQUIT
    _names = itertools.count()

    def __init__(self, fsync=True):
        self.fsync = fsync

    def prepare(self):
        self.bin = PREFIX / "bin"
        (self.folder / "password").write_text(PASSWORD)
        if os.getuid() == 0:
            self._prepare_for_nobody()
        options = "-D data -U app -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        if self.spawn(self.bin / "initdb", *options.split()).wait():
            raise self.failure()

    def _prepare_for_nobody(self):
        """PostgreSQL refuses root, and another user may not reach the checkout, so it gets a copy."""
        unused = shutil.ignore_patterns("*.a", "doc", "man", "locale", "terminfo")
        for name in "lib", "share":
            shutil.copytree(PREFIX / name, self.folder / name, symlinks=True, ignore=unused)
        self.bin = self.folder / "bin"
        self.bin.mkdir()
        for name in "postgres", "initdb":
            (self.bin / name).write_bytes(_relocated((PREFIX / "bin" / name).read_bytes(), self.folder))
            (self.bin / name).chmod(0o755)
        user = pwd.getpwnam("nobody")
        for path in self.folder, *self.folder.rglob("*"):
            os.lchown(path, user.pw_uid, user.pw_gid)
        self.identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}

    def command(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync={self.fsync}"
        return self.bin / "postgres", *options.split()

    def url(self, database="postgres"):
        return f"postgresql://app:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def ready(self):
        return psycopg.pq.PGconn.ping(self.url().encode()) == psycopg.pq.Ping.OK

    def new_database(self):
        name = f"runs{next(self._names)}"
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)


class PgBouncer(_Server):
    """In transaction mode, in front of a `Postgres`. Each database gets `sessions` sessions to share."""

    stop_signal = signal.SIGKILL

    def __init__(self, postgres, sessions):
        self.postgres, self.sessions = postgres, sessions

    def prepare(self):
        self.program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if self.program is None:
            raise RuntimeError("PgBouncer is not installed. On Debian, run: apt-get install pgbouncer")
        (self.folder / "users").write_text(f'"app" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n"
            f"default_pool_size = {self.sessions}\nserver_round_robin = 1\n"
        )
        self.identity = self.postgres.identity  # It refuses root too.
        os.chown(self.folder, self.identity.get("user", -1), -1)

    def command(self):
        return self.program, "pgbouncer.ini"

    def before(self, url):
        """The URL of the same database, through the pooler."""
        return url.replace(f":{self.postgres.port}/", f":{self.port}/")

    def ready(self):
        return listening(self.port)


class Temporal(_Server):
    stop_signal = signal.SIGKILL

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def command(self):
        options = f"--headless --ip 127.0.0.1 --port {self.port} --db-filename temporal.db --log-level error"
        return PREFIX / "bin" / "temporal", "server", "start-dev", *options.split()

    def ready(self):
        command = "operator", "namespace", "describe", "--namespace", "default", "--address", self.address
        return self.spawn(PREFIX / "bin" / "temporal", *command).wait() == 0


def _relocated(program, folder):
    """conda writes its prefix into programs and pads it with NULs, which leaves room for another."""

    def move(found):
        path = found[0].rstrip(b"\0").replace(bytes(PREFIX), bytes(folder))
        return path.ljust(len(found[0]), b"\0") if len(path) < len(found[0]) else found[0]

    return re.sub(re.escape(bytes(PREFIX)) + rb"[^\0]*\0+", move, program)


def sql(url, statement, values=None):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement, values)
        return cursor.fetchall() if cursor.description else None
