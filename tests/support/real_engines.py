"""The real vLLM, llama.cpp and Ollama on one thread of the CPU, as processes of the test."""

import contextlib
import os
import signal
import subprocess
import time

import psutil

from scripts.model import model_file
from scripts.programs import llama_server, ollama
from scripts.vllm_cpu import vllm_command
from tests.support.waiting import HOST, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADING_S = 600
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
}


class Vllm:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.process = None

    def start(self, log, model=MODEL, context=4096, more=""):
        self.kill()
        options = f"--host {HOST} --port {self.port} --enforce-eager --dtype float32"
        options += f" --max-model-len {context} --max-num-seqs 8 --enable-log-requests {more}"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [vllm_command(), "serve", model, *options.split()],
                env=os.environ | ENVIRONMENT,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def core(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        return next(child for child in children if "EngineCore" in " ".join(child.cmdline()))

    def kill(self):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Llama(Vllm):
    def start(self, log):
        options = f"--host {HOST} --port {self.port} -t 1 -np 4 -c 16384 -fa off --metrics"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [llama_server(), "-m", model_file(), *options.split()],
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


class Ollama(Vllm):
    """Its model is called `smol`."""

    def start(self, log, slots=1):
        home = log.parent / "ollama"
        home.mkdir()
        (home / "Modelfile").write_text(f"FROM {model_file()}\nPARAMETER num_thread 1\n")
        env = os.environ | {
            "HOME": str(home),
            "OLLAMA_HOST": f"{HOST}:{self.port}",
            "OLLAMA_KEEP_ALIVE": "-1",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": str(slots),
        }
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [ollama(), "serve"], env=env, stdout=output, stderr=output, start_new_session=True
            )
        create, deadline = [ollama(), "create", "smol"], time.monotonic() + 60
        while subprocess.run(
            create, env=env, cwd=home, capture_output=True, check=False
        ).returncode:
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
