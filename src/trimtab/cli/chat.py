"""`trimtab chat`: a conversation at the terminal, or with the lines of a pipe."""

from __future__ import annotations

import select
import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from typing import Any

import click

from trimtab.cli import agents, attend, files, options, output, standing
from trimtab.cli.errors import Exit, message
from trimtab.core.errors import RunBusyError, StaleDecisionError
from trimtab.runs import chain
from trimtab.runs.agent import Agent
from trimtab.runs.conversation import stream_send
from trimtab.runs.identity import new_id
from trimtab.runs.journal import Journal
from trimtab.runs.machine.log import run_of
from trimtab.runs.machine.turns import logged_setup
from trimtab.runs.run import Run
from trimtab.runs.store import RunStore


@click.command(short_help="Talk with a model or an agent.")
@options.agent_spec("spec", metavar="[MODULE:AGENT]", required=False)
@click.option("--id", help="Name the conversation, or go on with it.")
@options.labels(help="Say whose conversation it is. Can be repeated.")
@options.context
@options.request
@options.store
@options.quiet
def chat(spec: str | None, id: str | None, **given: Any) -> Exit:
    """Talk with an agent, or with none named, a model. The conversation is stored.

    Ctrl-C stops a reply, and Ctrl-D leaves. An empty line goes on with a run that has failed or waited.
    Each line of piped input is a message.

    \b
      trimtab chat -m openai:gpt-6-luna -s 'Be brief'
      trimtab chat shop:agent --id cust-17 --label tenant=acme
    """
    words = ["trimtab", *sys.argv[1:]]
    if id is None:
        id = new_id()
        words[2:2] = ["--id", id]
    output.divert_prints()
    agent = _named_agent(spec, given) if spec else _model_agent(id, given)
    session = _Chat(agent, id, spec, shlex.join(words), given)
    try:
        return session.talk()
    finally:
        if not given["quiet"] and agent.store.list(conversation=id, limit=1):
            output.note(f"\nTo go on with this conversation: {shlex.join(words)}", dim=True)


def _named_agent(spec: str, given: options.Options) -> Agent[Any]:
    if unused := [*options.settings(given), *["schema"] * (given["schema"] is not None)]:
        raise click.UsageError(
            f"An agent has its own settings. Set {', '.join(unused)} where {spec} is made."
        )
    return options.named_agents([spec], given)[0].using(model=given["model"] or None)


def _model_agent(id: str, given: options.Options) -> Agent[Any]:
    """A conversation keeps its model and system prompt, unless options say otherwise."""
    store = RunStore(given["store"])
    for last in store.list(conversation=id, agent="chat", limit=1):
        if config := Journal.read(store.backend, last.id).state.config:
            given["model"] = given["model"] or config.models
            given["system"] = logged_setup(config).system if given["system"] is None else given["system"]
    return options.plain_agent("chat", given, store)


class _Chat:
    def __init__(
        self, agent: Agent[Any], id: str, spec: str | None, again: str, given: options.Options
    ) -> None:
        self._agent, self._spec, self._again = agent, spec, again
        self._chat = agent.conversation(id, labels=given["labels"])
        self._context = agents.make_context(given["context"], id)
        self._watcher = attend.Watcher(agent, self._context, given)
        self._unseen = 1
        """The number of the first run whose end the person has not been shown."""

    def talk(self) -> Exit:
        """Send each line. After a failure a person can try again, but piped input stops."""
        is_typed, code = output.can_ask(), Exit.DONE
        if last := self._last():
            self._unseen = last._state.created.number
            self._show_missed()
        # Go on with an unfinished run first, since a new message would withdraw its open calls.
        run = self._exchange("") if last and (last.outcome in (None, "failed") or last.uncertain) else None
        lines = _typed() if is_typed else _piped()
        while True:
            code = standing.exit_code(run) if run else code
            if run and code and not is_typed and (run.outcome or run.pending or run.uncertain):
                return code
            if (text := next(lines, None)) is None:
                return code
            try:
                run = self._exchange(text)
            except RunBusyError as error:
                if not is_typed:
                    raise
                output.error(message(error))

    def _last(self) -> Run[Any] | None:
        info = self._chat._latest()
        return self._agent.load(info.id) if info else None

    def _show_missed(self) -> None:
        """Show a person the answers that were given elsewhere, as by a worker."""
        find = self._agent.store.backend.info
        while output.can_ask() and (info := find(run_of(self._chat.id, self._unseen))):
            if info.outcome in (None, "failed"):
                return
            self._watcher.show_answer(self._agent.load(info.id), end="\n")
            self._unseen += 1

    def _exchange(self, text: str) -> Run[Any] | None:
        """Send a message, or with none, drive on whatever is unfinished."""
        watcher, run = self._watcher, None
        try:
            chain.deliver_due(self._agent.store.backend, self._chat.id)
            self._show_missed()
            if text.strip():
                run = watcher.follow(stream_send(self._chat, text, self._context))
            elif (last := self._last()) and last.outcome != "completed":
                run = watcher.resume(last.id)
                if (last := self._last()) and last.id != run.id:  # A message had waited for that run.
                    run = watcher.resume(last.id)
            run = run and watcher.attend(run)
        except KeyboardInterrupt:
            if not output.can_ask():
                raise
            output.warn("\nStopped.")
            with suppress(StaleDecisionError):  # It has just finished.
                # Left open, it would be taken up by a worker.
                run = (last := self._last()) and last.cancel(standing.user_name())
            if not (run and run.uncertain):
                return None
        if run:
            self._unseen = run._state.created.number + run._state.closed
            watcher.show_answer(run, end="\n")
            watcher.show_standing(run, "press Enter" if output.can_ask() else self._again, self._spec)
        return run


def _piped() -> Iterator[str]:
    for line in sys.stdin.buffer:
        if text := files.decode(line, "-", "Convert it to UTF-8.").strip():
            yield text


def _typed() -> Iterator[str]:
    """Lines that are pasted together are one message."""
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing, and lines longer than a terminal's 4 KB.

    with suppress(EOFError):
        while True:
            with redirect_stdout(sys.__stdout__ if output.on_terminal() else sys.stderr):
                lines = [input("\n> ")]
                while sys.platform != "win32" and select.select([sys.stdin], [], [], 0.02)[0]:
                    lines.append(input())
            yield "\n".join(lines)
