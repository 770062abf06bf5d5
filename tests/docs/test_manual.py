"""Every example in the manual runs and prints what is shown, and every link in it leads somewhere."""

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
BLOCK = re.compile(r"(?ms)^(?:<!-- run by (\S+) -->\n+)?```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?")
PRELUDE = """
import trimtab.transport
from tests.support.plausible import Plausible
trimtab.transport.default_transport = Plausible
"""


def run(folder, *arguments):
    keys = {name: "made-up-key" for row in tt.PROVIDERS.values() for name in row.env_keys}
    env = os.environ | keys | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)


def own_blocks(page):
    return [code for runner, code, _ in BLOCK.findall(page.read_text()) if not runner]


def anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if own_blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    source = "\n".join([PRELUDE, *own_blocks(page)])
    (tmp_path / "example.py").write_text(source)
    has_tests = "\ndef test_" in source
    done = run(tmp_path, *(["-m", "pytest", "-q"] if has_tests else []), "example.py")
    assert done.returncode == 0, done.stdout + done.stderr
    for runner, _, shown in BLOCK.findall(page.read_text()):
        assert runner or shown in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    assert len(re.findall(r"(?m)^```\w", text)) == len(re.findall(r"(?m)^```$", text)), "a block is open"
    for runner, _, _ in BLOCK.findall(text):
        assert not runner or page.name in (ROOT / runner).read_text()
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", text)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_crash_example_pays_once(tmp_path):
    page = (ROOT / "docs" / "durability.md").read_text()
    (tmp_path / "crash.py").write_text(PRELUDE + BLOCK.search(page)[2])
    session = "".join(f"$ python crash.py\n{run(tmp_path, 'crash.py').stdout}" for _ in range(2))
    assert f"```console\n{session}```" in page


def test_the_state_diagram_is_current():
    text = state_diagram.PAGE.read_text()
    assert "running --> uncertain" in text and text == state_diagram.with_diagram(text)
