"""Shell completion: the script that a shell loads, and the values that it then offers."""

import re
from collections.abc import Iterable
from glob import escape, glob
from importlib import import_module

import click
from click.shell_completion import CompletionItem, get_completion_class

# By a parameter's name, the module and the table of its values. None of them imports torch.
TABLES = {
    "arch": ("systems", "SYSTEMS"),
    "task": ("tasks", "TASKS"),
    "features": ("features", "EXTRACTORS"),
    "source": ("sources", "DATASETS"),
}
OTHER_NAMES: dict[tuple[str | None, str | None], list[str]] = {("eval", "task"): ["pretraining"]}
PATH_METAVARS = re.compile(r"(FILE\|)?DIR|(NAME_OR_)?PATH|FILE|IN|MODEL|CODES|DATASET|PHOTO")


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    """Print the script that completes vltk's commands in a shell.

    \b
        bash: eval "$(vltk completion bash)"    in ~/.bashrc
        zsh:  eval "$(vltk completion zsh)"     in ~/.zshrc, after compinit
        fish: vltk completion fish > ~/.config/fish/completions/vltk.fish
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(command, {}, "vltk", "_VLTK_COMPLETE").source())


class Completed(click.types.StringParamType):
    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        is_path = isinstance(param, click.Argument) or PATH_METAVARS.fullmatch(param.metavar or "")
        names = list(_names(param.name or "", incomplete))
        names += [
            one for one in OTHER_NAMES.get((ctx.info_name, param.name), ()) if one.startswith(incomplete)
        ]
        if not is_path:
            return list(map(CompletionItem, names))
        if not names:
            return [CompletionItem(incomplete, type="file")]
        # A shell offers either its own files or our words, so the files join the words.
        files = glob(f"{escape(incomplete)}*")  # noqa: PTH207 (it leaves out hidden files)
        return list(map(CompletionItem, sorted({*names, *files})))


def _names(parameter: str, typed: str) -> Iterable[str]:
    """Of a list such as `vqa+gq`, only the last is completed."""
    if parameter in TABLES:
        module, table = TABLES[parameter]
        last = re.split("[+,]", typed)[-1]
        for name in getattr(import_module(f"vltk.{module}"), table):
            if name.startswith(last):
                yield typed.removesuffix(last) + name


def with_completion(command: click.Command) -> click.Command:
    for parameter in command.params:
        if parameter.type is click.STRING:
            parameter.type = Completed()
    return command
