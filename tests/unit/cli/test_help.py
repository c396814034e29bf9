import pytest
from click.testing import CliRunner

from workergate_cli.main import main


@pytest.mark.parametrize("command", ["--help", *main.list_commands(None)])
def test_help_has_an_example(command):
    result = CliRunner().invoke(main, ["--env-file", "/dev/null", command, "--help"])

    assert (result.exit_code, "Example" in result.output) == (0, True)
