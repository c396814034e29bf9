"""`python start.py FILE PIPE SOCKET SOCKET` starts the host without adding to `sys.path`.

The folder above may hold packages, or another `worker.py`, that the user's file must not see.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).parent
    spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder.resolve()]
    importlib.import_module(f"{spec.name}.main").main(*sys.argv[1:])
