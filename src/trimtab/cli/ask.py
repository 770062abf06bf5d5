"""`trimtab ask`, and `trimtab plan`, which shows what it would send."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import click
import msgspec
from msgspec.structs import replace

from trimtab.cli import conversation, options, output, prompts
from trimtab.cli.conversation import Saved, Stored
from trimtab.cli.errors import Exit
from trimtab.core.errors import TrimtabError
from trimtab.core.events import ReasoningDelta, TextDelta
from trimtab.core.model_errors import AnswerError
from trimtab.core.response import Response
from trimtab.providers.address import named_addresses

if TYPE_CHECKING:
    from trimtab.client.client import Client
    from trimtab.core.messages import Origin
    from trimtab.core.routes import Resolution
    from trimtab.providers.streams import Stream
    from trimtab.runs.run import Run

_continuing = options.flag("-c", "--continue", "continued", help="Go on from the last reply.")
_UNFINISHED = {
    "length": "The reply was cut at the output limit. Raise --max-output-tokens, or go on with --continue.",
    "pause": "The provider paused before the reply's end. Go on with --continue.",
}


def _prepare(given: options.Options) -> tuple[Client, Saved]:
    """The conversation to send, ending in the new prompt. Options beat what the last one had."""
    last = conversation.load() if given["continued"] else Saved()
    given["model"] = given["model"] or last.models
    if given["system"] is None:
        given["system"] = last.system
    models = options.models(given)
    providers = options.providers_of(models)
    urls = {name: url for name, url in named_addresses(os.environ).items() if name in providers}
    urls |= last.base_urls | options.addresses(given["base_url"], providers)
    given["base_url"] = [f"{name}={url}" for name, url in urls.items()]
    client = options.client(given, providers)
    prompt = prompts.read_prompt(given["words"], given["attach"])
    output.mute_adjustments()
    return client, Saved(tuple(models), given["system"], urls, last.messages).plus(prompt)


@click.command(short_help="Ask a model, and stream its reply.")
@prompts.arguments
@_continuing
@options.request
@options.flag("--show-reasoning", help="Print the model's reasoning on standard error.")
@options.flag("--no-stream", help="Wait for the whole reply.")
@options.flag("--no-save", help="Keep nothing on disk, so this cannot be continued.")
@options.quiet
@options.as_json
def ask(**given: Any) -> Exit:
    """Ask a model. The reply goes to standard output; sources, cost and adjustments go to standard error.

    Piped input is put before PROMPT.

    \b
      trimtab ask -m openai:gpt-6-luna 'Why is the sky blue?'
      trimtab ask -c 'And sunsets?'
      git diff | trimtab ask -s 'You review code' 'Find the bug'
      trimtab ask -a receipt.jpg --schema 'shop, total float' 'Read this'
      trimtab ask -m vllm:qwen3 --base-url http://gpu:8000/v1 'Hello'
    """
    given["retries"] = 2 if given["retries"] is None else given["retries"]  # A run would wait far longer.
    client, talk = _prepare(given)
    settings, schema = options.settings(given), given["schema"]
    # A typed answer is printed only once it is known to be valid.
    is_whole = schema is not None or given["as_json"] or given["no_stream"]
    if given["continued"] and not (is_whole or given["no_save"]):
        return _go_on(client, talk, given)
    flow = output.Flow()
    try:
        if is_whole:
            response = client.complete(talk.models, talk.to_send(), answer=schema, **settings)
            _show_whole(response, flow, given)
        else:
            stream: Stream[Any] = client.stream(talk.models, talk.to_send(), **settings)
            with stream:
                for event in stream:
                    _show_delta(event, flow, given)
                response = stream.response
    except AnswerError as error:
        if given["as_json"]:
            output.show_json(_record(error.response))
        _show_spent(error.response.plan.resolution, error.response, given)
        raise
    finally:
        flow.end()

    for line in () if given["as_json"] else output.sources(response.message):
        output.note(line)
    _show_spent(response.plan.resolution, response, given)
    if response.text and not given["no_save"]:  # Providers refuse a history with an empty turn.
        conversation.save(talk.plus(response.message))
    if response.finish_reason == "stop":
        return Exit.DONE
    output.error(_UNFINISHED.get(response.finish_reason) or f"No answer: {response.refusal or 'refused'}")
    return Exit.NO_ANSWER


def _go_on(client: Client, talk: Saved, given: options.Options) -> Exit:
    """Stream the next run of the stored conversation, which first takes in what the file holds."""
    from trimtab.runs.agent import Agent
    from trimtab.runs.conversation import stream_send
    from trimtab.runs.events import Restarted, TurnFinished
    from trimtab.runs.identity import new_id

    settings = options.settings(given)
    agent: Agent[str] = Agent(
        talk.models, name="ask", client=client, store=conversation.store_path(), **settings
    )
    sent, held, last = talk.to_send(), talk.messages, agent.store.list(limit=1)
    if isinstance(held, Stored) and last and last[0].id == held.run:
        id, (*history, prompt) = last[0].conversation, held.since
    else:  # A prompt that failed or was interrupted stays behind, or it could fail every later one too.
        id, (*history, prompt) = None, sent
    flow, reply, has_shown = output.Flow(), None, False
    try:
        with stream_send(agent.conversation(id or new_id()), prompt, queue=True, history=history) as stream:
            for event in stream:
                if isinstance(event, Restarted) and has_shown:  # What was printed cannot be taken back.
                    raise TrimtabError(f"The reply broke off: {event.reason}")
                has_shown |= isinstance(event, TextDelta) and bool(event.text.strip())
                reply = event.message if isinstance(event, TurnFinished) else reply
                _show_delta(event, flow, given)
    finally:
        flow.end()
    if (run := stream.run).error and run.outcome == "failed":
        raise run.error
    for line in output.sources(reply) if reply else ():
        output.note(line)
    _show_spent(reply.origin if reply else None, run, given)
    if reply and reply.text:
        is_replaced = not os.path.exists(conversation.store_path())  # By another `ask`, meanwhile.
        conversation.save(replace(talk, messages=(*sent, reply) if is_replaced else Stored(run.id)))
    if run.error is None:
        return Exit.DONE
    output.error(_UNFINISHED["length"] if run.outcome == "output_limited" else f"No answer: {run.error}")
    return Exit.NO_ANSWER


def _show_delta(event: object, flow: output.Flow, given: options.Options) -> None:
    if isinstance(event, TextDelta):
        flow.text(event.text)
    elif given["show_reasoning"] and isinstance(event, ReasoningDelta):
        flow.reasoning(event.text)


def _show_whole(response: Response[Any], flow: output.Flow, given: options.Options) -> None:
    if given["show_reasoning"] and response.reasoning:
        output.note(response.reasoning, dim=True)
    if given["as_json"]:
        output.show_json(_record(response))
    elif given["schema"] is not None:
        output.show_json(response.answer)
    else:
        flow.text(response.text)


def _record(response: Response[Any]) -> dict[str, Any]:
    names = "text answer reasoning citations logprobs finish_reason refusal id model usage cost adjustments"
    return {name: getattr(response, name) for name in names.split()} | {
        "provider": response.plan.resolution.provider
    }


def _show_spent(
    route: Resolution | Origin | None, result: Response[Any] | Run[Any], given: options.Options
) -> None:
    output.show_adjustments(result.adjustments)
    if not given["quiet"]:
        model = f"{route.provider}:{route.model}" if route else options.models(given)[0]
        output.note(f"{model} · {output.spent(result.usage, result.cost)}", dim=True)


@click.command(short_help="Show the request that ask would send.")
@prompts.arguments
@_continuing
@options.request
@options.flag("--no-stream", help="As for ask.")
@options.as_json
def plan(**given: Any) -> None:
    """Show the request that `trimtab ask` would send. It calls no model and needs no key.

    The body goes to standard output; the address and adjustments go to standard error.

    \b
      trimtab plan -m anthropic:claude-sonnet-5-6 --reasoning high --temperature 0 'Hello'
      trimtab plan -m openai:gpt-6-luna --schema person.json 'Invent someone' | jq .text
    """
    client, talk = _prepare(given)
    stream = given["schema"] is None and not given["no_stream"]
    settings = options.settings(given)
    made = client.plan(talk.models, talk.to_send(), answer=given["schema"], stream=stream, **settings)
    body = msgspec.Raw(made.content)
    if given["as_json"]:
        shown = {
            "resolution": made.resolution,
            "url": made.url,
            "body": body,
            "adjustments": made.adjustments,
        }
        return output.show_json(shown)
    output.note(f"POST {made.url}", bold=True)
    output.show_json(body)
    output.show_adjustments(made.adjustments)
