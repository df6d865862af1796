"""Someone with an empty folder, who installs the package and types what a page says."""

import os
import pwd
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.docs.pages import ROOT
from tests.install.terminal import Terminal

SHIPPED = ["flask_solidloop", "migrations_template", ".build", ".gitignore"]
SHIPPED += ["LICENSE", "README.md", "pyproject.toml"]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def publish(clone):
    """Makes a git repository of the working tree, so that uncommitted changes are tested too."""
    clone.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, clone / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    plain = {"PATH": os.environ["PATH"]}  # The developer's own git settings may sign commits.
    for command in "init --quiet", "add .", "commit --quiet --message=Release":
        subprocess.run([*git, *command.split()], cwd=clone, env=plain, check=True)


def ordinary_account():
    """The options that make a process an ordinary user's."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def python_for(account):
    """Root's own Python may lie in a folder that nobody else can open."""
    for python in os.path.realpath(sys.executable), "/usr/bin/python3":
        check = f"{shlex.quote(python)} -c 'import tomllib'"  # New in 3.11
        if (
            subprocess.run(check, shell=True, cwd="/", capture_output=True, **account).returncode
            == 0
        ):
            return python
    return pytest.skip("There is no Python 3.11 or later that an ordinary user may run.")


class Newcomer(ExitStack):
    def __init__(self, requirements, account, by_pip=None):
        """uv installs `requirements`. The new environment's own pip installs `by_pip`, alone."""
        super().__init__()
        python = python_for(account)
        # Not pytest's folder, which is closed to other users. The space is on purpose.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(" project", dir="/tmp")))
        self.account = account
        venv = self.folder / ".venv"
        if by_pip:
            subprocess.run([python, "-m", "venv", venv], check=True)
            options = ["--quiet", "--no-deps", "--no-compile"]
            subprocess.run([venv / "bin/pip", "install", *options, by_pip], check=True)
        else:
            uv("venv", "--python", python, venv)
        uv("pip", "install", "--python", venv, *requirements)
        [self.packages] = venv.glob("lib/python*/site-packages")
        self.env = {"PATH": f"{venv}/bin:{os.defpath}", "HOME": str(self.folder)}
        # Leaves byte code behind, which another user could not write.
        subprocess.run([venv / "bin/python", "-c", "import flask_solidloop.testing"], cwd="/")
        os.chown(self.folder, account.get("user", -1), -1)

    def begin(self, command):
        """Leaves a command running in a terminal of its own."""
        return self.enter_context(Terminal(command, cwd=self.folder, env=self.env, **self.account))

    def run(self, command, status=0):
        return self.begin(command).ends(status)

    def installed(self):
        """The package's files, each with its hash."""
        [record] = self.packages.glob("flask_solidloop-*.dist-info/RECORD")
        return {line for line in record.read_text().split() if line.startswith("flask_solidloop/")}
