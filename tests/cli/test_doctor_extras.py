"""`doctor` must know every extra, or it says that nothing is missing when something is."""

import tomllib
from pathlib import Path

from tests.support.command import trimtab

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]


def test_doctor_reports_each_extra_that_users_can_install():
    extras = PROJECT["optional-dependencies"].keys() - {"dev"}
    assert trimtab("doctor", "--json").json()["extras"].keys() == extras
