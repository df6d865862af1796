"""Runs a PostgreSQL server as a child process, on a socket in a private folder."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psycopg

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.testing.binaries import bundled_binaries, copy_bundled, find_binaries

START_SECONDS = 120

# The shell becomes the server, after it forks a watcher that reads our pipe. A line dismisses the
# watcher. The end of the pipe means that we died, even by SIGKILL, so it clears up after us.
DIE_WITH_PARENT = """
folder=$1; shift
{ (read _ <&3 || { kill -QUIT $$; sleep 1; rm -rf "$folder"; }) & } 3<&0
exec "$@" </dev/null
"""


class LocalPostgres:
    """A PostgreSQL server that runs inside a `with` block and never outlives this process.

    Args:
        data: The folder to keep its data in. Without one, the data is thrown away.
        fsync: `False` is faster, and unsafe if the machine crashes.
        settings: Those of postgresql.conf.
        binaries: The folder of the `initdb` and `postgres` to run.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        *,
        fsync: bool = True,
        settings: Mapping[str, object] | None = None,
        binaries: str | os.PathLike[str] | None = None,
    ) -> None:
        self._kept = Path(data).resolve() if data else None
        self._chosen = Path(binaries) if binaries else None
        self._settings = {"listen_addresses": "", "port": 5432, "fsync": fsync, **(settings or {})}
        self._process: subprocess.Popen[bytes] | None = None
        self._handle: int | None = None

    def __enter__(self) -> Self:
        # Not TMPDIR: a socket's path holds about 100 bytes, and `nobody` has to reach it.
        self._folder = Path(tempfile.mkdtemp(prefix="solidloop-postgres-", dir="/tmp"))
        self._data = self._kept or self._folder / "data"
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._end(signal.SIGINT if self._kept else signal.SIGQUIT)
        shutil.rmtree(self._folder)
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None

    @property
    def url(self) -> str:
        """The SQLAlchemy URL of the `postgres` database. It holds until the `with` block ends."""
        address = f"host={self._folder}&port={self._settings['port']}"
        return f"postgresql+psycopg://postgres@/postgres?{address}"

    def start(self) -> None:
        """Starts the server, unless it is running, and returns once it takes connections."""
        if self._process is not None:
            return
        settings = {**self._settings, "unix_socket_directories": self._folder}
        options = [f"--{name}={value}" for name, value in settings.items()]
        server = [str(self._binaries / "postgres"), "-D", self._data_path, *options]
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", DIE_WITH_PARENT, "postgres", str(self._folder), *server],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # Ctrl-C must not reach it before its clients have left.
                **self._process_options(),
            )
        deadline = time.monotonic() + START_SECONDS
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.crash()
                said = (self._folder / "log").read_text(errors="replace")
                raise ConfigurationError(f"PostgreSQL did not start in {self._data}:\n{said}")
            time.sleep(0.02)

    def stop(self) -> None:
        """Disconnects every client and shuts down cleanly."""
        self._end(signal.SIGINT)

    def crash(self) -> None:
        """Ends the server with no checkpoint, so that the next `start` recovers from its log."""
        self._end(signal.SIGQUIT)

    def _prepare(self) -> None:
        marker = self._data / "PG_VERSION"
        version = int(marker.read_text()) if marker.exists() else None
        self._binaries = (self._chosen or find_binaries(version)).absolute()
        if version is None:
            self._data.mkdir(parents=True, exist_ok=True)
            if any(self._data.iterdir()):
                raise ConfigurationError(
                    f"{self._data} is not empty, and holds no PostgreSQL data. Name a new folder."
                )
        self._data_path = str(self._data)
        if os.geteuid() == 0:
            self._hand_to_nobody()
        if version is None:
            try:
                self._initdb()
            except KeyboardInterrupt:
                # The folder was empty, and half of a cluster would never start.
                shutil.rmtree(self._data, ignore_errors=True)
                raise

    def _hand_to_nobody(self) -> None:
        """Gives `nobody` the data and the programs, without opening a folder such as /root."""
        shutil.chown(self._folder, "nobody")
        if not any(self._data.iterdir()):
            shutil.chown(self._data, "nobody")
        if self._binaries in bundled_binaries():
            self._binaries = copy_bundled(self._binaries, self._folder)
            for folder, _, _ in os.walk(self._folder):  # Or the watcher could not remove the copy.
                shutil.chown(folder, "nobody")
        if sys.platform == "linux":
            self._handle = os.open(self._data, os.O_RDONLY)
            self._data_path = f"/proc/self/fd/{self._handle}"

    def _initdb(self) -> None:
        command = [str(self._binaries / "initdb"), "-D", self._data_path, "--username=postgres"]
        command += ["--auth=trust", "--encoding=UTF8", "--no-locale"]
        command += [] if self._settings["fsync"] else ["--no-sync"]
        try:
            subprocess.run(command, check=True, capture_output=True, **self._process_options())
        except (OSError, subprocess.CalledProcessError) as error:
            said = error if isinstance(error, OSError) else error.stderr.decode(errors="replace")
            hint = "\nAs root it runs as `nobody`, who must be able to run its programs."
            raise ConfigurationError(
                f"PostgreSQL could not set up {self._data}: {said}{'' if os.geteuid() else hint}"
            ) from None

    def _process_options(self) -> dict[str, Any]:
        options = {"cwd": self._folder, "env": {"PATH": os.defpath, "LC_ALL": "C"}}
        if os.geteuid() != 0:
            return options
        import pwd  # Not on Windows, where the rest of the test kit works with DATABASE_URL.

        nobody = pwd.getpwnam("nobody")  # PostgreSQL refuses to run as root.
        account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        return {**options, **account, "pass_fds": [] if self._handle is None else [self._handle]}

    def _answers(self) -> bool:
        with suppress(psycopg.OperationalError), psycopg.connect(self.url.replace("+psycopg", "")):
            return True
        return False

    def _end(self, how: signal.Signals) -> None:
        if self._process is None:
            return
        self._process.send_signal(how)
        self._process.wait()
        self._process.communicate(b"\n")
        self._process = None
