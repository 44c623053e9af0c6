"""Headless Chromium against a real ComfyUI. Set W6A8_SCREENSHOTS to a folder to keep pictures.

ComfyUI-GGUF is installed too if it is in the folder that W6A8_TEST_PACKS names, or in ComfyUI's custom_nodes.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
from live_server import serve
from support import needs_host

from browser.editor import Editor
from testbed import comfyui

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def install_gguf(base):
    places = [Path(place) for place in (os.environ.get("W6A8_TEST_PACKS"), comfyui.find() / "custom_nodes") if place]
    found = [folder for place in places for folder in place.glob("*") if folder.name.lower() == "comfyui-gguf"]
    (base / "custom_nodes").mkdir()
    if found:
        (base / "custom_nodes" / "ComfyUI-GGUF").symlink_to(found[0].resolve(), target_is_directory=True)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    needs_host()
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    from browser import stand_ins  # which imports ComfyUI

    base = tmp_path_factory.mktemp("comfyui")
    stand_ins.write(base / "models")
    install_gguf(base)
    with serve(base) as running:
        yield running
    shutil.rmtree(base)  # over a gigabyte


@pytest.fixture(scope="package")
def tab(server):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1500, "height": 900}, permissions=["clipboard-read"])
        page.set_default_timeout(60_000)
        playwright.expect.set_options(timeout=20_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.on("dialog", lambda dialog: dialog.accept())
        settings = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.VueNodes.Enabled": False}
        page.request.post(f"{server.url}/settings", data=settings)
        editor = Editor(page, server.url)
        editor.visit()
        yield editor
        browser.close()


@pytest.fixture
def page_errors():
    return []


@pytest.fixture
def editor(tab, page_errors):
    """Fails a test during which the page throws, or the pack's scripts log a complaint."""

    def logged(message):
        is_ours = re.search(r"/extensions/comfy-w6a8/\w+\.js", message.location["url"])
        is_about_us = message.type == "error" and "w6a8" in message.text.lower()
        if is_about_us or (is_ours and message.type in ("error", "warning")):
            page_errors.append(message.text)

    def raised(error):
        page_errors.append(error.stack)

    tab.page.on("console", logged)
    tab.page.on("pageerror", raised)
    yield tab
    tab.page.remove_listener("console", logged)
    tab.page.remove_listener("pageerror", raised)
    tab.close_messages()
    tab.js("document.querySelector('.w6a8-dialog')?.close()")
    tab.close_other_tabs()
    tab.look()
    assert not page_errors
