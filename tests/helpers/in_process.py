"""Runs a command in the test's own process, which saves the start of an interpreter."""

import json

from click.testing import CliRunner

from tuner.cli.main import main


def command(*arguments, status=0):
    done = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def command_json(*arguments, status=0):
    return json.loads(command(*arguments, "--json", status=status).stdout)
