"""One stand-in base for the images that the tests build, so that they share its layers."""

from scripts.base_images import derived_image, python_image

# Where the upstream images keep their programs, and what each stand-in insists on.
PROGRAMS = {
    "usr/local/bin/stand-in": "cd /stand-ins && exec /opt/workergate/venv/bin/python "
    '-m tests.support.stand_in_engines "$@"',
    "usr/local/bin/vllm": '[ "$1 $2" = "serve stand-in" ] && exec stand-in vllm "$@"',
    "usr/local/bin/trtllm-serve": 'grep -q return_perf_metrics "$3" && exec stand-in trtllm "$@"',
    "opt/nvidia/nvidia_entrypoint.sh": 'exec "$@"',
    "tgi-entrypoint.sh": '[ "$MODEL_ID $JSON_OUTPUT" = "stand-in true" ] && '
    'exec stand-in tgi --host "$HOSTNAME" --port "$PORT"',
    "opt/instance-tools/bin/entrypoint.sh": '[ "$SUPERVISOR_SKIP_PYWORKER" = true ] && '
    '[ "$*" = --no-cert-gen ] && exec stand-in "$BACKEND" --port 18288',
    "usr/local/bin/init.sh": '[ "$SERVERLESS" = false ] && exec stand-in comfyui --port 38188',
}
FILES = {path: f"#!/bin/sh\n{line}\n" for path, line in PROGRAMS.items()} | {
    "usr/lib/python3/dist-packages/sglang/launch_server.py": "import os, sys\n"
    "assert '--enable-metrics' in sys.argv\n"
    "os.execvp('stand-in', ['stand-in', 'sglang', *sys.argv[1:]])\n"
}


def engine_base():
    def write_programs(context):
        for name, text in FILES.items():
            path = context / "root" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)

    steps = (f"# {FILES}", "COPY root /")
    return derived_image("gpu-engines", python_image(), *steps, fill_context=write_programs)
