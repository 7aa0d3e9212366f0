"""Calls the command line in this process."""

from click.testing import CliRunner

from shardtune.cli import cli


def invoke(*arguments, status=0):
    result = CliRunner().invoke(cli, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def refusal(*arguments):
    """The message with which a command refuses bad input."""
    result = invoke(*arguments, status=2)
    assert not result.stdout
    return result.stderr
