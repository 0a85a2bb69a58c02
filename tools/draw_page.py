"""Redraw docs/page.png: the page for a profile of BERT, in the Chromium that is on PATH."""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from playwright.sync_api import sync_playwright

import axloom

PICTURE = Path(__file__).parents[1] / "docs/page.png"


def main():
    chromium = shutil.which("chromium") or sys.exit("there is no chromium on PATH")
    model = transformers.BertModel(transformers.BertConfig()).eval()
    with torch.no_grad():
        report = axloom.explain(model, torch.ones(1, 128, dtype=torch.int64), profile=True)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report.save(path := Path(folder, "bert.html"))
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1400, "height": 840})
        page.goto(path.as_uri())
        page.locator(".node", has_text="layer_norm").nth(1).click()
        page.mouse.move(0, 0)
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
