import re
from pathlib import Path

from docs import write_settings

ROOT = Path(__file__).parent.parent


def test_the_settings_page_is_current():
    assert write_settings.PAGE.read_text() == write_settings.page(), "run python docs/write_settings.py"


def test_links_lead_to_files():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
