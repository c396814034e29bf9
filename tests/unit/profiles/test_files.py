"""A route's `files`, and the benchmark payloads of such a route."""

import pytest

from tests.support.profiles import (
    body_of,
    form_of,
    prepare,
    profile_of,
    routes_of,
    sample_of,
    settings_of,
)
from workergate.errors import PayloadError, SetupError
from workergate.hooks import File
from workergate_bencher.measure.fingerprint import fingerprint

PROFILE = """
engine_url: http://127.0.0.1:1
health: {route: /health}
routes:
  /run:
    files: [photo]
    workload: {first_of: [steps], default: 1}
    benchmark: {payload: {photo: [cat.png, "data:a/b;base64,YQ=="], note: cat.png}}
"""
URL = "data:image/png;base64,YQ=="


@pytest.fixture
def load(tmp_path):
    (tmp_path / "mine.yaml").write_text(PROFILE)
    (tmp_path / "cat.png").write_bytes(b"\x89PNG")
    return lambda name="mine.yaml": routes_of(ENGINE_PROFILE=tmp_path / name)["/run"]


def test_json_values_become_the_text_that_was_written(load):
    raw = b'{"steps": 1.50, "on": true, "no": null, "tags": ["007", {"a": 1}], "photo": "%b"}'
    request = prepare(load(), raw % URL.encode())

    assert request.workload == 1.5
    assert form_of(request).fields == [
        *(("steps", "1.50"), ("on", "true"), ("tags", "007"), ("tags", '{"a": 1}')),
        ("photo", File("photo", b"a", "image/png")),
    ]


@pytest.mark.parametrize(
    "value",
    ["http://127.0.0.1:1/a.png", "cat.png", "/srv/cat", "", "data:,abcd", f"{URL}!", 7, [None], {}],
)
def test_only_a_data_url_is_a_file(load, value):
    with pytest.raises(PayloadError, match="photo must be a file: upload it in a form"):
        prepare(load(), {"photo": value})


def test_a_head_cannot_add_a_header_or_choose_another_field(load):
    url = "data:a/b;name=a%0D%0AX:1;declared=c/d%0D%0AX:1;field=other;base64,"

    head = b'name="photo"; filename="a%0D%0AX:1"\r\nContent-Type: a/b\r\n\r\n\r\n--'
    assert head in body_of(prepare(load(), {"photo": url}))


def test_the_form_is_made_of_what_parse_returned(load, tmp_path):
    (tmp_path / "mine.py").write_text("def rename(payload, _): return {'photo': payload['old']}")
    (tmp_path / "mine.yaml").write_text(f"{PROFILE}    parse: mine:rename")

    assert form_of(prepare(load(), {"old": URL})).get("photo").content == b"a"


def test_a_benchmark_names_files_beside_the_profile_that_holds_it(load, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/child.yaml").write_text("extends: ../mine.yaml")
    route = load("other/child.yaml")

    assert form_of(prepare(route, sample_of(route))).fields == [
        ("photo", File("cat.png", b"\x89PNG", "image/png")),
        ("photo", File("photo", b"a", "a/b")),
        ("note", "cat.png"),
    ]
    (tmp_path / "cat.png").unlink()
    with pytest.raises(SetupError, match=r"/run: cannot read .*cat\.png: No such file"):
        load()


@pytest.mark.usefixtures("load")
def test_another_sample_file_outdates_the_score(tmp_path):
    profile = profile_of(ENGINE_PROFILE=tmp_path / "mine.yaml")
    before = fingerprint(profile, settings_of())
    (tmp_path / "cat.png").write_bytes(b"a larger cat")

    assert fingerprint(profile, settings_of()) != before
