"""The `trimtab` command."""

import sys


def main() -> None:
    try:
        from trimtab.cli.app import run

        sys.exit(run())
    except KeyboardInterrupt:
        # Python then ends by the signal itself, which is what makes a shell stop a loop of commands.
        sys.excepthook = lambda *_: None
        raise
