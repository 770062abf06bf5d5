import pytest

from trimtab.cli.output import revealed


@pytest.mark.parametrize("blank", "\u034f\u17b4\u17b5\u180b\u180f\u3164\ufffc\U0001d159")
def test_an_approver_at_a_terminal_sees_characters_that_look_blank(blank):
    shown = revealed(f"a{blank}b")
    assert shown.isascii() and shown.startswith("a\\") and shown.endswith("b")
