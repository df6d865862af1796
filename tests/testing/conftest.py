import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def open_folder():
    """Like `tmp_path`, but within reach of `nobody`, who runs PostgreSQL for root."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
