import pytest

from tests.support.command import answering, last_text
from tests.support.server import MockServer


@pytest.fixture(autouse=True)
def server(home, tmp_path, monkeypatch):
    """The default model echoes, until a test sets `server.handler`."""
    with MockServer(lambda request: answering(request, text=f"re: {last_text(request)}")) as mock:
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("TRIMTAB_PROFILE", raising=False)
        monkeypatch.delenv("TRIMTAB_DEBUG", raising=False)
        monkeypatch.setenv("TRIMTAB_MODEL", "groq:mock")
        monkeypatch.setenv("TRIMTAB_BASE_URL", f"groq={mock.url}")
        monkeypatch.setenv("GROQ_API_KEY", "made-up-key-0123456789")
        yield mock
