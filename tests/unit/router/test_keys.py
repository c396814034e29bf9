import pytest

from workergate_router.teams.key_file import Key, parse_keys

DEFAULT = Key("default", "the-default-key")


@pytest.mark.parametrize(
    "saved",
    [
        "search=sk-1234#56=\n",
        "\r\n# ours\r\n  Search = sk-1234#56=  \r\n\r\n",
        "search: 'sk-1234#56=' # since May\rsearch=\t\"sk-1234#56=\"",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    assert parse_keys(saved, DEFAULT) == ([DEFAULT, ("search", "sk-1234#56=")], {})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sk-secret-alone", "write NAME=KEY"),
        ("a=secret", "at least 8"),
        ("a=", "write NAME=KEY"),
        ("sk-secret-1 search-team", "write NAME=KEY"),
        ("a=${secret_KEY}", "does not begin"),
        ("a=#secret-revoked", "does not begin"),
        ("team a=sk-secret-1", "write NAME=KEY"),
        ("a=sk-secret two", "without spaces"),
        ('a="sk-secret-1', "or quotes"),
        ("a=sk-secret-1b=sk-secret-2", "run together"),
        ("a:sk-secret-1b:sk-secret-2", "run together"),
        ("a=sk-secret-1==b=sk-secret-2", "run together"),
        ("b=sk-secret-0", "also the key of first"),
        ("b=the-default-key", "also the key of default"),
    ],
)
def test_a_bad_line_is_named_and_not_quoted(line, cause):
    keys, mistakes = parse_keys(f"first=sk-secret-0\n{line}\nlast=sk-secret-9", DEFAULT)

    assert [key.name for key in keys] == ["default", "first", "last"]
    assert list(mistakes) == [2]
    assert cause in mistakes[2]
    assert "secret" not in mistakes[2]


@pytest.mark.parametrize(
    "key", ["c2VjcmV0LWtleQ==", "client-id:client-secret", "'sk-secret=sk-secret'"]
)
def test_a_key_may_hold_the_signs_of_a_line(key):
    assert parse_keys(f"a={key}", DEFAULT) == ([DEFAULT, ("a", key.strip("'"))], {})


def test_a_bad_line_keeps_only_its_own_names_keys():
    red, blue = Key("red", "sk-red-0123"), Key("blue", "sk-blue-0123")

    keys, _ = parse_keys("Red=sk-red-0123green=sk-green-0123\nred=sk-red-new", DEFAULT, [red, blue])

    assert set(keys) == {DEFAULT, red, ("red", "sk-red-new")}


def test_a_key_under_two_names_stays_with_the_one_that_had_it():
    red = Key("red", "sk-red-0123")

    keys, mistakes = parse_keys("blue=sk-red-0123\nred=sk-red-0123", DEFAULT, [red])

    assert (keys, list(mistakes)) == ([DEFAULT, red], [1])
