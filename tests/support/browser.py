"""A real Chromium for tests of pages. Import `page` into a test module to use it as a fixture."""

import os
import shutil
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

PHONE = {"width": 390, "height": 800}
LAPTOP = {"width": 1280, "height": 900}
DESKTOP = {"width": 1920, "height": 1080}


@pytest.fixture
def page():
    """A tab of laptop size. The test fails if a script throws, logs an error or opens a dialog."""
    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    errors = []
    with sync_playwright() as playwright:
        if not (executable or Path(playwright.chromium.executable_path).exists() or os.environ.get("CI")):
            pytest.skip("needs Chromium, on the PATH or from `playwright install chromium`")
        browser = playwright.chromium.launch(executable_path=executable)
        tab = browser.new_page(viewport=LAPTOP)
        tab.on("pageerror", lambda error: errors.append(error.message))
        tab.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        tab.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        yield tab
        browser.close()
    assert errors == []


def has_horizontal_overflow(tab):
    return tab.evaluate("document.documentElement.scrollWidth > window.innerWidth")


@contextmanager
def run_prefix_proxy(target_url, prefix):
    """Yield the URL of a reverse proxy that serves `target_url` under the path `prefix`, and nothing else."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            request = urllib.request.Request(target_url + self.path.removeprefix(prefix), headers=dict(self.headers))
            try:
                response = urllib.request.urlopen(request, timeout=30)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                self.send_response_only(response.status)
                for name, value in response.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                return self.wfile.write(response.read())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()
