"""The command in a user's `launch` section, as people type it."""

import shlex

import pytest

from workergate.profiles.loader import read_profile


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("python \\\n    server.py \\\n    --port {port}", ["server.py", "--port", "{port}"]),
        ("|\n    python \\\n      server.py \\\n      {port}", ["server.py", "{port}"]),
        (">\n    python \\\n    server.py", ["server.py"]),
        (r"python my\ \ server.py", ["my  server.py"]),
        (r"""python 'a \ b' "c \ d" it\'s \ e""", [r"a \ b", r"c \ d", "it's", "e"]),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_continued_line_is_joined_and_other_backslashes_stay(tmp_path, typed, words, line_end):
    text = f"launch:\n  command: {typed}\nscore: 1\nroutes:\n  /run: {{workload: 1}}\n"
    (path := tmp_path / "mine.yaml").write_text(text, newline=line_end)

    assert shlex.split(read_profile(path).launch.command) == ["python", *words]
