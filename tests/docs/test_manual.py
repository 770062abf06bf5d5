"""Every example in the manual runs, and every link in it leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import trimtab as tt
from scripts import state_diagram

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?ms)^(?:<!-- run by (\S+) -->\n+)?```python\n(.*?)^```")
PRELUDE = """
import trimtab.transport
from tests.support.plausible import Plausible
trimtab.transport.default_transport = Plausible
"""


def own_blocks(page):
    return [code for runner, code in BLOCK.findall(page.read_text()) if not runner]


@pytest.mark.parametrize("page", [page for page in PAGES if own_blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    source = "\n".join([PRELUDE, *own_blocks(page)])
    (tmp_path / "example.py").write_text(source)
    keys = {name: "made-up-key" for row in tt.PROVIDERS.values() for name in row.env_keys}
    has_tests = "\ndef test_" in source
    done = subprocess.run(
        [sys.executable, *(["-m", "pytest", "-q"] if has_tests else []), "example.py"],
        cwd=tmp_path,
        env=os.environ | keys | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    for runner, _ in BLOCK.findall(text):
        assert not runner or page.name in (ROOT / runner).read_text()
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", text)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_the_state_diagram_is_current():
    text = state_diagram.PAGE.read_text()
    assert "running --> uncertain" in text and text == state_diagram.with_diagram(text)
