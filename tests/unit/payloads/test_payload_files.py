import pytest

from workergate.errors import SetupError
from workergate.hooks import encode_json
from workergate.payloads.payload_files import payloads_in
from workergate_cli.clients.jobs import read_payload


@pytest.mark.parametrize(
    "text", ['[{"a": NaN},\n {"b": "\\ud83d"}]\n', '\n{"a": NaN}\n\n{"b": "\\ud83d"}']
)
def test_an_array_and_json_lines_give_the_same_payloads(text):
    sent = [encode_json(payload.value) for payload in payloads_in(text, "mine.json")]

    assert sent == [b'{"a":NaN}', b'{"b": "\\ud83d"}']


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1\n"b": 2}', ", line 3, column 1: not valid JSON .*','"),
        ('{"a": 1}\n{"a": 2}\n{"a": \'b\'}', ", line 3, column 7: not valid JSON"),
        ('[\n{"a": 1},\n  "b"\n]', ", line 3, column 3: a payload must be a JSON object"),
        ('{"a": [1,\n]}', ", line .*remove the comma before the closing bracket"),
        ('{"a": 1,\n // b\n}', ", line 2, column 2: .*remove the comment"),
        ('{}\n{"a": %s}' % ("[" * 100_000), ", line 2, column 1: not valid JSON"),
        (" \n", " holds no payload"),
        ("[]", " holds no payload"),
    ],
    ids=range(8),
)
def test_an_error_gives_the_files_name_and_line(text, message):
    with pytest.raises(SetupError, match=f"^mine.json{message}"):
        payloads_in(text, "mine.json")


def test_a_job_takes_one_payload_as_it_is_written(tmp_path):
    file = tmp_path / "mine.json"
    file.write_text('{"é": 1.0 }\n', encoding="utf-8-sig", newline="\r\n")
    assert bytes(read_payload(file)) == '{"é": 1.0 }'.encode()

    file.write_text("{}\n\n{}")
    with pytest.raises(SetupError, match=r"mine\.json, line 3: a second payload"):
        read_payload(file)
