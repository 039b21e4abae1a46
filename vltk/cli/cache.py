"""`vltk cache`."""

from typing import Any

import click

from vltk.cli import extract, pretrain

NOT_ABOUT_MODELS = ("dataset", "features", *extract.STAGE_OPTIONS)
OPTIONS = [
    click.Option(["--features"], metavar="KIND", help="As for extract. Default: what --arch usually reads."),
    *(option for option in extract.command.params if option.name not in NOT_ABOUT_MODELS),
    *(option for option in pretrain.command.params if option.name in ("arch", "size", "init", "settings")),
]


@click.command("cache", params=OPTIONS, short_help="Download the weights that a run needs, to run offline.")
def command(**options: Any) -> None:
    """Download the weights and tokenizers that extract and pretrain need with these options.

    Nodes with no internet can then run them, if they see the same HF_HOME and TORCH_HOME.
    """
    from vltk.stages.cache import cache_weights

    cache_weights(**options)
