"""Makes report.webp, for the README, from the demo's report: python docs/picture_report.py runs/demo"""

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

WIDTH = 1200


def main(run):
    with sync_playwright() as tool, tool.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page = browser.new_page(viewport={"width": WIDTH, "height": 800})
        page.goto((Path(run).resolve() / "report.html").as_uri())
        whole = Image.open(io.BytesIO(page.screenshot(full_page=True)))
        box = page.locator("#map").bounding_box()
    top, height = round(box["y"]) - 14, round(box["height"]) + 28
    picture = Image.new("RGB", (2 * WIDTH - 60, height))
    picture.paste(whole.crop((30, 0, WIDTH, height)))
    picture.paste(whole.crop((0, top, WIDTH - 30, top + height)), (WIDTH - 30, 0))
    picture.thumbnail((1800, 1800))
    picture.save(Path(__file__).with_name("report.webp"), quality=88)


if __name__ == "__main__":
    main(sys.argv[1])
