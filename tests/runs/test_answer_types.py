import re
import subprocess
import sys

import pytest

PROGRAM = """
from dataclasses import dataclass
from typing import Any, Literal, assert_type

import trimtab as tt


@dataclass
class Refund:
    amount: int


@tt.tool(approval=True)
def refund(amount: int) -> str:
    return "paid"


async def main() -> None:
    agent = tt.Agent("m", tools=[refund, main, tt.Agent("m")], answer=list[Refund], temperature=0)
    assert_type(agent.run("p").answer, list[Refund])
    assert_type((await agent.arun("p")).approve("c1").answer, list[Refund])
    assert_type(agent.map(["p"])[0].answer, list[Refund])
    assert_type(agent.using(model="n").stream("p").run.answer, list[Refund])
    assert_type(tt.Agent("m").resume("r").answer, str)
    assert_type(tt.Agent("m", answer=Literal["a", "b"]).load("r").answer, Literal["a", "b"])
    assert_type(tt.Agent("m", answer=Refund | None).run("p").answer, Refund | None)
    assert_type(tt.Agent("m", answer={"type": "string"}).run("p").answer, Any)
    assert_type(refund(1), str)
    refund("1")  # wrong
    tt.Agent("m", temprature=1)  # wrong
    tt.Agnet  # wrong
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_checkers_know_an_agents_answer(checker, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = {"mypy": ["--follow-imports=silent"], "pyright": ["--pythonpath", sys.executable]}[checker]
    output = subprocess.run(
        [sys.executable, "-m", checker, *options, "program.py"],
        cwd=tmp_path,
        env={"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},
        capture_output=True,
        text=True,
    )
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+):.*error", output.stdout)}
    assert flagged == {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}, (
        output.stdout
    )
