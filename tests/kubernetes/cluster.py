"""A namespace of our own, in the cluster of KUBECONFIG or in one that is started for it."""

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psutil

from scripts.base_images import debian_image, derived_image
from scripts.cache import run, say
from scripts.programs import conda_environment, system_program
from tests.support.chart import program
from workergate.errors import SetupError

_PACKAGES = (
    *(f"kubernetes-{part}=1.34.3" for part in ("server", "node", "client")),
    *("etcd=3.4.16", "coredns=1.8.4", "cni-plugins=1.3.0"),
)
_NAMESPACES = ("--net", "--mount", "--pid")


def wait_until(condition, seconds, what):
    """The first true value. A command that fails is no answer yet."""
    deadline, problem = time.monotonic() + seconds, ""
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except SetupError as error:
            problem = f"\n{error}"
        time.sleep(1)
    raise AssertionError(f"not within {seconds} s: {what}{problem}")


class Cluster:
    def __init__(self, enter=(), **environment):
        self.namespace = f"workergate-test-{uuid.uuid4().hex[:8]}"
        self._enter = [*enter, "env", *(f"{name}={text}" for name, text in environment.items())]

    def command(self, name, *arguments):
        words = *self._enter, program(name), "--namespace", self.namespace, *arguments
        return list(map(str, words))

    def kubectl(self, *arguments, **options):
        return run(*self.command("kubectl", *arguments), **options)

    def helm(self, *arguments, **options):
        return run(*self.command("helm", *arguments), **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json"))

    def create(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "--filename", "-", input=json.dumps(listed))


@contextlib.contextmanager
def cluster_with(images):
    with (_given if os.environ.get("KUBECONFIG") else _own)(images) as cluster:
        cluster.kubectl("create", "namespace", cluster.namespace)
        try:
            wait_until(lambda: cluster.get("serviceaccount", "default"), 60, "pods may be made")
            yield cluster
        finally:
            cluster.kubectl("delete", "namespace", cluster.namespace, "--timeout", "5m")


@contextlib.contextmanager
def _given(images):
    if loader := shlex.split(os.environ.get("LOAD_IMAGE", "")):
        for image in images:
            run(*loader, image)
    yield Cluster()


@contextlib.contextmanager
def _own(images):
    if os.geteuid():
        raise SetupError("only root can start a cluster; name one of yours in KUBECONFIG")
    for name in ("containerd", "iptables", "openssl"):
        system_program(name)
    prefix = conda_environment(*_PACKAGES)
    sandbox = derived_image("pause", debian_image(), 'ENTRYPOINT ["sleep", "infinity"]')
    environment = os.environ | {
        "PATH": f"{prefix}/bin:{os.environ['PATH']}:/usr/sbin",
        "CNI_PLUGINS": f"{prefix}/lib/cni",
        "SANDBOX_IMAGE": sandbox,
    }
    script = Path(__file__).with_name("one-node.sh")
    say("Starting a cluster")
    with tempfile.TemporaryDirectory(prefix="workergate-cluster-") as folder:
        isolated = "unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"
        node = subprocess.Popen([*isolated, "bash", script, folder], env=environment)
        first = None
        try:
            (first,) = wait_until(psutil.Process(node.pid).children, 10, "the node starts")
            enter = "nsenter", "--target", str(first.pid), "--net"
            cluster = Cluster(
                enter, KUBECONFIG=f"{folder}/kubeconfig", KUBECACHEDIR=f"{folder}/cache"
            )
            wait_until(lambda: Path(folder, "containerd.sock").exists(), 30, "containerd starts")
            run("docker", "save", "--output", f"{folder}/images.tar", sandbox, *images)
            ctr = "ctr", "--address", f"{folder}/containerd.sock", "--namespace", "k8s.io"
            run(*enter, "--mount", "--pid", *ctr, "images", "import", f"{folder}/images.tar")
            is_ready = "wait", "--for", "condition=Ready", "node/node", "--timeout", "5s"
            wait_until(lambda: cluster.kubectl(*is_ready), 120, "the node is ready")
            yield cluster
        except BaseException:
            for log in Path(folder).glob("*.log"):
                print(f"--- {log.name}\n{log.read_text(errors='replace')[-1500:]}")
            raise
        finally:
            (first or node).kill()  # and with the first process, all of its namespace
            node.wait()
            for group in Path("/sys/fs/cgroup").glob("**/k8s.io"):
                with contextlib.suppress(OSError):  # it goes only if it is empty
                    group.rmdir()
