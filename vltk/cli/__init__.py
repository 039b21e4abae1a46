"""The command line: a module per command, which parses, calls the library and prints."""

import atexit
import errno
import gc
import shlex
import sys
from importlib import import_module
from typing import Any

import click

from vltk import __version__
from vltk.cli.completion import with_completion
from vltk.errors import VltkError, is_out_of_memory

INTERRUPTED = 130
CLEAR_LINE = "\r\x1b[K"  # another stage of the pipe may have its progress bar there

# Each module has a click command called `command`, and imports its stage only when that runs.
COMMANDS = (
    "fetch",
    "filter",
    "extract",
    "pretrain",
    "finetune",
    "distil",
    "eval",
    "score",
    "compare",
    "predict",
    "search",
    "generate",
    "import",
    "export",
    "report",
    "inspect",
    "verify",
    "cache",
    "list",
    "completion",
)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        command = import_module(f"vltk.cli.{name}").command
        return with_completion(command) if ctx.resilient_parsing else command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["command"] = shlex.join(["vltk", *args])
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            message, status = "Interrupted: run the same command again to continue.", INTERRUPTED
        except VltkError as error:
            message, status = f"{'Error: ' * (error.exit_status != INTERRUPTED)}{error}", error.exit_status
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            message, status = "Error: The device ran out of memory: lower --image-size or --workers.", 1
        except OSError as error:
            if error.errno in (None, errno.EPIPE):
                raise
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cure = "free some space" if full else "put that right"
            place = f" ({error.filename})" if error.filename else ""
            message, status = f"Error: {error.strerror}{place}: {cure} and run the same command again.", 1
        click.echo(f"{CLEAR_LINE if sys.stderr.isatty() else ''}{message}", err=True)
        sys.exit(status)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="vltk")
def main() -> None:
    """From a list of URLs to a scored vision-language model.

    Each stage prints its artifact's path, so they chain:

    \b
        vltk fetch shapes | vltk extract --features region | vltk pretrain --arch lxmert | vltk eval

    To resume a stage, run the same command again.
    """
    atexit.register(gc.freeze)  # or Python spends half a second searching torch's objects for cycles
