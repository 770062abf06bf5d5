"""The group of commands. Each is imported only when it is called, as start-up is most of a short call."""

from importlib import import_module

import click

from trimtab import __version__
from trimtab.cli import output
from trimtab.cli.errors import Exit, report
from trimtab.core.hints import did_you_mean

_HOMES = {
    "ask": "ask",
    "chat": "chat",
    "map": "map",
    "embed": "embed",
    "run": "drive",
    "runs": "runs",
    "ui": "serve",
    "worker": "serve",
    "plan": "ask",
    "resolve": "providers",
    "models": "providers",
    "doctor": "providers",
    "check": "check",
    "completion": "completion",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        command: click.Command = getattr(import_module(f"trimtab.cli.{_HOMES[cmd_name]}"), cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _HOMES and not args[0].startswith("-") and not ctx.resilient_parsing:
            hint = did_you_mean(args[0], _HOMES, 0.6).strip() or "To ask a model, write: trimtab ask PROMPT"
            ctx.fail(f"There is no command {args[0]!r}. {hint}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would call this a failure.
            output.discard()
            return Exit.CLOSED_PIPE


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, message="trimtab %(version)s")
def trimtab() -> None:
    """Call any model, see exactly what is sent, and run agents that survive a crash.

    \b
      trimtab doctor
      export TRIMTAB_MODEL=openai:gpt-6-luna
      git diff | trimtab ask 'Write a commit message'
      trimtab map reviews.csv 'Rate: {text}' --schema 'stars int' -o rated.csv
      trimtab run shop.py:agent 'Refund order A1'

    \b
    Exit codes:
      0 done                   3 the run waits for a person or a value
      1 a call or row failed   4 the reply was refused, cut or invalid
      2 wrong usage or set-up
    """


def run() -> int:
    output.prepare()
    try:
        return int(trimtab.main(prog_name="trimtab", standalone_mode=False) or Exit.DONE)
    except click.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        return report(error)
