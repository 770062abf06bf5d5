"""A long thread is shown with no copy of each message."""

import trimtab as tt
from trimtab.agui.transcript import Transcript


def test_a_snapshot_copies_no_message():
    transcript = Transcript("ana:t")
    transcript.receive("m1", tt.Message.user("Hello"))
    [snapshot] = transcript.snapshot()
    assert snapshot.messages[0] is transcript.messages["m1"]
