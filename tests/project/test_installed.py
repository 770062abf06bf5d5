"""Trimtab as a user gets it: installed outside the checkout, and run on the real local model."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.servers, pytest.mark.timeout(600)]


@pytest.fixture
def run(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    environment = os.environ | {"XDG_CACHE_HOME": str(ROOT / ".servers" / "demo")}
    return run


def install(run, folder, source):
    """Into a new environment. It borrows the dependencies from ours, so that nothing is downloaded."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "-I", source)
    assert run(python, "-c", "import trimtab; print(trimtab.__file__)").startswith(str(site))
    assert (site / "trimtab" / "py.typed").exists()
    return python


def test_the_demo_runs_from_a_built_wheel(run, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", ROOT)
    python = install(run, tmp_path / "env", next(tmp_path.glob("trimtab-*.whl")))
    shutil.copy(ROOT / "examples" / "refunds.py", tmp_path)
    shown = run(python, "refunds.py")
    assert "is suspended" in shown and "Refund(order_id='A1042'" in shown
    assert "completed" in run(python.with_name("trimtab"), "runs", "list")


def test_the_readmes_example_runs_from_a_git_url_and_pays_once(run, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *step)
    python = install(run, tmp_path / "env", f"git+{source.as_uri()}")

    (tmp_path / "example.py").write_text(
        re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    )
    first = run(python, "example.py")
    assert first.strip() and run(python, "example.py") == first
    log = run(python.with_name("trimtab"), "runs", "export", "ticket-7")
    assert (log.count('"type":"approved"'), log.count('"type":"started"')) == (1, 1)
