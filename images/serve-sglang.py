"""serve-sglang.py ARGUMENT...: runs SGLang's server, with ENGINE_API_KEY as its key.

SGLang reads no key from the environment. One that is added here is not in the process's arguments,
which every user can list.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    if key := os.environ.get("ENGINE_API_KEY", "").strip():
        sys.argv.insert(1, f"--api-key={key}")
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
