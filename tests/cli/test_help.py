import re

import click
import pytest

from robustvit.cli import cli


def leaves(command, line=""):
    if not isinstance(command, click.Group):
        return {line.strip(): command}
    return {
        k: v for name, c in command.commands.items() for k, v in leaves(c, f"{line} {name}").items()
    }


@pytest.mark.parametrize("line", leaves(cli))
def test_every_option_is_explained_and_has_a_group(line, command):
    text = command(f"{line} --help")[1]
    for option in leaves(cli)[line].params:
        if isinstance(option, click.Option):
            explanation = re.sub(r"\[default.*|Repeatable\.", "", option.help or "")
            assert len(explanation.split()) > 2 and option.opts[0] in text, option.opts
            assert "Options:" not in text
    assert "Other options" not in text
