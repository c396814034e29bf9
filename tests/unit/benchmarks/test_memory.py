import contextlib
import subprocess
import sys

import psutil
import pytest

from benchmarks.subjects import memory_of

FILE_BYTES = 30 * 10**6
MAPS_THE_FILE = """
import mmap, sys
with open(sys.argv[1], "rb") as file:
    pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
pages.find(b"1")
print(flush=True)
sys.stdin.read()
"""


def test_a_library_counts_in_full_and_once_whoever_else_has_it(tmp_path):
    (library := tmp_path / "library").write_bytes(bytes(FILE_BYTES))
    with contextlib.ExitStack() as stack:

        def start():
            command, pipe = [sys.executable, "-c", MAPS_THE_FILE, library], subprocess.PIPE
            process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
            process.stdout.readline()
            return psutil.Process(process.pid)

        first = start()
        alone = memory_of([first])
        second = start()

        assert alone > FILE_BYTES
        assert memory_of([first]) == pytest.approx(alone, rel=0.02)
        assert alone < memory_of([first, second]) < alone + FILE_BYTES / 2
