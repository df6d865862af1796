"""The machine's own Chromium. Playwright keeps an event loop running, so hold it only briefly."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not on the PATH.")
    with sync_playwright() as playwright:
        lean = ["--disable-quic", "--disable-gpu", "--disable-software-rasterizer"]
        yield playwright.chromium.launch(executable_path=program, args=lean)
