import shutil
from itertools import count

import pytest
from playwright.sync_api import sync_playwright

from rocflow.report.html_renderer import render_report

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "the report's tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.fixture
def open_report(browser, tmp_path):
    """Yield a function that opens a report, passed as HTML bytes or as a `RunSummary`.

    The test fails if a page logs a message, raises an error or requests an external URL.
    """
    contexts = []
    errors = []
    file_indices = count()

    def open_page(report, **context_options):
        html = report if isinstance(report, bytes) else render_report(report, {}, 0)["report.html"]
        path = tmp_path / f"{next(file_indices)}.html"
        path.write_bytes(html)

        def check_request(request):
            if not request.url.startswith((path.as_uri(), "data:", "blob:")):
                errors.append(request.url)

        contexts.append(browser.new_context(offline=True, **context_options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("request", check_request)
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not errors
