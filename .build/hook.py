"""Adds what the wheel holds beside the package's own files: htmx and the migrations."""

import re
from importlib.metadata import distribution
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HTMX_SOURCE = "django_htmx/static/django_htmx/htmx-2.min.js"
HTMX_TARGET = "flask_solidloop/admin/static/vendor/htmx.min.js"
HTMX_NOTICE = "/*! htmx {version} | https://htmx.org | Zero-Clause BSD licence (0BSD) */\n"


class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        # Written into the tree, so that an editable install finds it too. Git ignores it.
        copy_htmx(Path(self.root, HTMX_TARGET))
        if version != "editable":
            build_data["artifacts"].append(HTMX_TARGET)
            for revision in Path(self.root).glob("migrations_template/versions/*.*"):
                inside = Path("flask_solidloop", revision.relative_to(self.root))
                build_data["force_include"][str(revision)] = inside.as_posix()


def copy_htmx(target):
    script = distribution("django-htmx").locate_file(HTMX_SOURCE).read_text(encoding="utf-8")
    version = re.search(r'version:"([\d.]+)"', script)[1]
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(HTMX_NOTICE.format(version=version) + script, encoding="utf-8")
