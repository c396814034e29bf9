"""This package is the `workergate` command."""

import sys

# `python -m` puts the current folder first on the path, where a user's `queue.py` or `redis.py`
# would shadow the real one. Our first argument is "-m" only while Python imports this package.
if sys.argv[:1] == ["-m"] and not getattr(sys.flags, "safe_path", sys.flags.isolated):
    del sys.path[0]
