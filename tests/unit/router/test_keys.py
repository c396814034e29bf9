from pathlib import Path

import pytest

from workergate.errors import SetupError
from workergate.runtime.files import read_user_text
from workergate_router.keys import Key, parse_keys

DEFAULT = Key("default", "the-default-key")


@pytest.mark.parametrize(
    "saved",
    [
        b"search=sk-1234#56=\n",
        b"\xef\xbb\xbf\r\n# ours\r\n  Search = sk-1234#56=  \r\n\r\n",
        b"search: 'sk-1234#56=' # since May\rsearch=\t\"sk-1234#56=\"",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "keys").write_bytes(saved)

    assert parse_keys(read_user_text(path), path, DEFAULT) == [DEFAULT, ("search", "sk-1234#56=")]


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
        ("b=sk-secret-0", "also the key of first"),
        ("b=the-default-key", "also the key of default"),
    ],
)
def test_a_bad_line_is_named_and_not_quoted(line, cause):
    with pytest.raises(SetupError, match=f"keys, line 2: .*{cause}") as error:
        parse_keys(f"first=sk-secret-0\n{line}", Path("keys"), DEFAULT)

    assert "secret" not in str(error.value)
