import pytest

from ibpbench.suite.cli.main import COMMANDS, main


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: ibpbench {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("sweep --widht 8", "did you mean --width?"),
        ("flow --max_halvings=2", "did you mean --max-halvings?"),
        ("check everything", "see --help"),
    ],
)
def test_an_unknown_argument_gets_one_line_with_the_nearest_flag(words, remedy, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(remedy)
