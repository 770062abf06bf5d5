import asyncio
from decimal import Decimal

import pydantic
import pytest

import trimtab as tt
from tests.support.replies import reply
from tests.support.server import MockServer
from trimtab.testing import Recording, ScriptedModel, answer, call, refusal

pytest_plugins = ["pytester"]


class Refund(pydantic.BaseModel):
    amount: Decimal


class Reply(pydantic.BaseModel):
    answer: int


@tt.tool(name="issue_refund", approval=True)
def refund(order: str, amount: Decimal, ctx: tt.Context) -> str:
    return f"paid {amount!r}"


def look(order: str) -> str:
    return order


def test_a_script_in_the_users_own_terms():
    agent = tt.Agent("gpt-4.1", tools=[look, refund], answer=list[Refund])
    steps = [call(look, "A1"), call(refund, "A1", amount=Decimal("1.10"))], [Refund(amount="1.10")]
    with ScriptedModel(*steps).standing_in(agent) as model:
        run = agent.run("go")
        run = agent.resume(run.approve(run.pending[0].id).id)
    assert run.answer == [Refund(amount="1.10")] and run.cost == 0
    assert model.requests[-1]["messages"][-1]["content"] == "paid Decimal('1.10')"
    with pytest.raises(tt.MissingCredentialError):
        agent.run("go")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("kind", "value"),
    [(Reply, Reply(answer=1)), (Refund, Refund(amount=2)), (str | None, "a b"), (list[int], [])],
)
def test_answers_of_any_root(kind, value, streamed):
    model = ScriptedModel(answer(value))
    agent = tt.Agent(model.name, client=model.client, answer=kind)
    stream = agent.stream("go")
    assert (list(stream) and stream.run if streamed else agent.run("go")).answer == value


def test_failures_refusals_and_sub_agents():
    child = tt.Agent("gpt-4.1", name="child")
    parent = tt.Agent("gpt-4.1", tools=[child])
    busy = tt.ModelError("busy", kind="overloaded", retry_after=0)
    echo = lambda body: body["messages"][-1]["content"]  # noqa: E731
    with ScriptedModel(busy, call(child, "count"), echo, refusal("no")).standing_in(parent, child):
        run = asyncio.run(parent.arun("go"))
    assert (run.outcome, run.messages[2].parts[0].content) == ("refused", "count")


def test_a_script_that_does_not_match_fails_the_test():
    agent = tt.Agent("gpt-4.1", tools=[look])
    with pytest.raises(TypeError, match="ordr"):
        call(look, ordr="A1")
    with (
        pytest.raises(AssertionError, match="no step left"),
        ScriptedModel(call(look, "A")).standing_in(agent),
    ):
        agent.run("go")
    with pytest.raises(AssertionError, match="1 steps left"), ScriptedModel("a", "b").standing_in(agent):
        agent.run("go")


def test_record_then_replay_with_no_key_and_no_server(tmp_path):
    key, path = "sk-made-up-0123456789", tmp_path / "calls.json"

    def handler(request):
        body = reply("chat", text=f"é {key}", stream=request.json.get("stream", False))
        return 200, {"set-cookie": "session=private"}, body

    def texts(client):
        with client.stream("groq:m", "two") as stream:
            list(stream)
        return asyncio.run(client.acomplete("groq:m", "one")).text, stream.response.usage

    with MockServer(handler) as server:
        urls = {"groq": server.url}
        recorded = texts(Recording(path).client(api_keys={"groq": key}, base_urls=urls))
    assert key not in path.read_text() and "private" not in path.read_text()
    assert texts(Recording(path).client(base_urls=urls)) == ("é [scrubbed]", recorded[1])
    with pytest.raises(AssertionError, match="differs in .*messages"):
        Recording(path).client(base_urls=urls).complete("groq:m", "three")


def test_the_fixture_isolates_the_store_and_blocks_providers(pytester, tmp_path):
    real = tmp_path / "real.db"
    pytester.makepyfile(f"""
        import pytest, trimtab as tt
        from trimtab.testing import ScriptedModel
        from trimtab.transport.curl import CurlTransport

        agent = tt.Agent("gpt-4.1", store={str(real)!r}, client=tt.Client(api_keys={{"openai": "made-up"}}))

        @pytest.fixture(autouse=True)
        def nothing_leaves_even_if_the_guard_fails(monkeypatch):
            monkeypatch.setattr(CurlTransport, "send", lambda *_: 1 / 0)

        @pytest.mark.parametrize("text", ["one", "two"])
        def test_each_has_its_own_store(trimtab_sandbox, text):
            with ScriptedModel(text).standing_in(agent):
                assert agent.run("go", id="same").answer == text
            assert len(trimtab_sandbox.list()) == 1

        def test_a_real_call(trimtab_sandbox):
            agent.run("go")
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*tried to reach api.openai.com*"])
    assert not real.exists()


def test_a_call_by_name_does_not_drop_positional_arguments():
    with pytest.raises(TypeError, match="give its arguments by name"):
        call("refund", "A1")
