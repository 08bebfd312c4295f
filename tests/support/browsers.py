"""Drives the console in the Chromium on PATH, under Playwright."""

import ast
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import urlencode

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)
PHONE = {"width": 340, "height": 700}

_OFFLINE = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "chromium is not on PATH; `make test-real` installs it"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_OFFLINE) as browser:
        yield browser


@contextlib.contextmanager
def visits(browser):
    """Gives a function that opens the console at a URL, with `place` in its address.

    It fails on a script error, a breach of policy, or a call to anything that is not under that URL.
    """
    faults = []

    def visit(url, **place):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith((url, "data:")) or faults.append(sent.url))
        page.on("console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line.text))
        page.goto(f"{url}#{urlencode(place)}")
        return page

    # Chromium cannot be given a test's own CA.
    with browser.new_context(permissions=["clipboard-read"], ignore_https_errors=True) as context:
        yield visit
    assert faults == []


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def field(page, name):
    return page.get_by_label(name, exact=True)


def output(page, name):
    return field(page, "Result").locator(".output").filter(has=page.get_by_text(name, exact=True)).locator("pre, .text")


def figure(page, plot):
    return field(page, plot).locator("strong")


def unlock(page, api_key):
    field(page, "API key").fill(api_key)
    press(page, "Unlock")


def run_copied(page, language, cwd=None, **environment):
    """What the snippet prints, as it comes off the clipboard. It may hold no value of `environment`."""
    page.get_by_role("radio", name=language).check()
    press(page, "Copy")
    code = page.evaluate("navigator.clipboard.readText()")
    assert not [value for value in environment.values() if value[:6] in code]
    command = ["sh"] if language == "curl" else [sys.executable, "-"]
    environment["PATH"] = os.environ["PATH"]
    return subprocess.check_output(command, input=code, env=environment, cwd=cwd, text=True, timeout=90)


def copied_results(page, **options):
    by_curl = json.loads(run_copied(page, "curl", **options))
    assert ast.literal_eval(run_copied(page, "Python", **options)) == by_curl
    return by_curl["result"]
