import pytest

from workergate_router.teams.team import Team
from workergate_router.teams.team_file import MistakeError, parse_teams

RED = Team("red", 3, 600, 50_000, 9_000_000, ("Qwen/Qwen3-8B",))
BLOCK = """\
red:
  share: 3
  requests_per_minute: 600
  tokens_per_minute: 50000
  tokens_per_month: 9000000
  models: [Qwen/Qwen3-8B]
"""


@pytest.mark.parametrize(
    "text",
    [
        BLOCK,
        BLOCK.replace("\n", "\r\n"),
        BLOCK.replace(" ", "\xa0"),
        BLOCK.replace("\n", "  \n\n").replace("red:", "# teams\n---\nRed:").replace("sha", "SHA"),
        BLOCK.replace("9000000", "9,000,000").replace("50000", "50_000").replace("600", '"600"'),
        BLOCK.replace("9000000", "9e+06").replace("50000", "50 000").replace("600", "0600"),
        BLOCK.replace("[Qwen/Qwen3-8B]", "Qwen/Qwen3-8B").rstrip(),
        "red: {share: 3, requests_per_minute: 600, tokens_per_minute: 50000, "
        "tokens_per_month: 9000000, models: [Qwen/Qwen3-8B]}",
        BLOCK.replace("red:", "blue: &usual").replace("share: 3", "share: 1")
        + "red: {<<: *usual, share: 3}",
    ],
)
def test_a_file_reads_the_same_however_it_is_typed(text):
    assert parse_teams(text)["red"] == RED


@pytest.mark.parametrize("text", ["", "\n", "# nothing yet\n", "{}", "---\n"])
def test_an_empty_file_has_no_teams(text):
    assert parse_teams(text) == {}


def test_names_are_text_and_settings_are_optional():
    teams = parse_teams("no:\n2024: {}\nred: {tokens_per_month: 0, models: []}")

    assert list(teams.values()) == [
        Team("no"),
        Team("2024"),
        Team("red", tokens_per_month=0, models=()),
    ]


@pytest.mark.parametrize(
    ("second_line", "advice"),
    [
        ("red: {request_per_minute: 5}", "use requests_per_minute"),
        ("red: {rpm: 5}", "use share, requests_per_minute"),
        ("red: {share: 0}", "above 0"),
        ("red: {share: .nan}", "above 0"),
        ("red: {share: inf}", "above 0"),
        ("red: {tokens_per_month: -1}", "whole number"),
        ("red: {tokens_per_month: 9M}", "whole number"),
        ("red: {tokens_per_month: 50.000}", "whole number"),
        ("red: {tokens_per_month: 9,000}", "'000' is not a setting"),
        ("red: {tokens_per_month: }", "whole number"),
        ("red: {tokens_per_month:5}", "is not a setting"),
        ("red: {models: }", "list of names"),
        ("red: {models: 'a, b'}", "list of names"),
        ("red: {share: 1, share: 2}", "written twice"),
        ("Blue: {}", "written twice"),
        ("red: 5", "settings of red"),
        ("share: 5", "settings of share"),
        ("red team: {}", "name of a key"),
        ("red: {share: 2\ngreen: {}", "not valid YAML"),
        ("\tred: {}", "not valid YAML"),
        ("red: {}\x07", "control character"),
    ],
)
def test_a_mistake_names_its_line(second_line, advice):
    with pytest.raises(MistakeError, match=f"^line 2: .*{advice}"):
        parse_teams(f"blue: {{share: 2}}\n{second_line}\n")


def test_a_misspelt_name_is_a_mistake_but_a_removed_or_early_one_is_not():
    with pytest.raises(MistakeError, match="line 2: no key is named rde, and red is"):
        parse_teams("blue:\nrde:", before={"red"}, key_names={"red", "blue"})

    assert parse_teams("blue:", {"red"}, {"red", "blue"}).keys() == {"blue"}
    assert parse_teams("red:\nlater:", {"red"}, {"red"}).keys() == {"red", "later"}
