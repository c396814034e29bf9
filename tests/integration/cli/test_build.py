"""`workergate build` and `workergate engines`, as far as they go without Docker."""

import json
import subprocess
import tarfile

import pytest
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12

from tests.support.worker import WORKERGATE, clean_environment
from workergate.errors import SetupError
from workergate.profiles.loader import built_in_names, read_built_in
from workergate.profiles.schema import Launch
from workergate_cli.images.context import build_context, dockerfile_context, model_files


def workergate(tmp_path, *arguments):
    return subprocess.run(
        [*WORKERGATE, *arguments],
        env=clean_environment({"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )


def test_engines_lists_each_profile_with_its_upstream_image(tmp_path):
    rows = [line.split()[:2] for line in workergate(tmp_path, "engines").stdout.splitlines()[1:]]

    assert rows == [[name, read_built_in(name).launch.image] for name in built_in_names()]


def test_an_unknown_engine_names_the_choices(tmp_path):
    done = workergate(tmp_path, "build", "vlm")

    assert done.returncode == 1
    assert done.stderr.startswith("Error: there is no engine 'vlm'; use one of ace, ")


def test_a_missing_docker_is_named(tmp_path):
    done = workergate(tmp_path, "build", "vllm")

    assert done.returncode == 1
    assert done.stderr.startswith("Error: no Docker engine answers")


def test_the_context_is_the_same_each_time_and_holds_no_bytecode():
    with build_context() as context, build_context() as again:
        assert context.read() == again.read()
        context.seek(0)
        with tarfile.open(fileobj=context) as archive:
            assert not [name for name in archive.getnames() if "__pycache__" in name]


def test_a_models_folder_is_packed_without_keys_environments_and_what_it_ignores(tmp_path):
    names = ("m.yaml", "lib/a.py", ".env", "lib/.env", "venv/pyvenv.cfg", "big/a.bin", "needs.txt")
    names += ("worker.env", "state[1]/up.lock", "state[1]/master-token")
    names += ("router-keys", ".netrc", ".asked")
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("numpy")
    (tmp_path / ".dockerignore").write_text(
        "\ufeff# weights\r\n\r\nbig \r\n!lib\r\n!.asked\r\n!.env"
    )

    files = model_files(
        tmp_path / "m.yaml", Launch(folder=str(tmp_path), packages=("a", "needs.txt"))
    )

    packed = {name.removeprefix("model/") for name in files if name.startswith("model/")}
    assert packed == {"m.yaml", "lib/a.py", "needs.txt", ".dockerignore", ".asked"}
    with (
        dockerfile_context(tmp_path, tmp_path / "big/a.bin") as context,
        tarfile.open(fileobj=context) as archive,
    ):
        assert set(archive.getnames()) == packed | {".dockerfile"}
    assert files["model-packages/requirements.txt"] == b"a\nnumpy\n"


def test_a_linked_folder_is_refused_and_not_left_out(tmp_path):
    (tmp_path / "weights").symlink_to("/usr")

    with pytest.raises(SetupError, match="weights is a link"):
        model_files(tmp_path / "m.yaml", Launch())


def private_keys():
    key, plain = ec.generate_private_key(ec.SECP256R1()), forms.NoEncryption()
    locked, kinds = forms.BestAvailableEncryption(b"word"), forms.PrivateFormat
    pem = key.private_bytes(forms.Encoding.PEM, kinds.PKCS8, plain)
    return {
        "key.pem": pem,
        "windows.txt": b"\xef\xbb\xbfmy key\r\n" + pem.replace(b"\n", b"\r\n"),
        "account.json": json.dumps({"private_key": pem.decode()}).encode(),
        "id_ecdsa": key.private_bytes(forms.Encoding.PEM, kinds.OpenSSH, plain),
        "locked.key": key.private_bytes(forms.Encoding.PEM, kinds.TraditionalOpenSSL, locked),
        "key.der": key.private_bytes(forms.Encoding.DER, kinds.PKCS8, plain),
        "key.p12": pkcs12.serialize_key_and_certificates(b"", key, None, None, locked),
    }


@pytest.mark.parametrize("name", private_keys())
def test_a_private_key_is_refused_until_it_is_ignored(tmp_path, name):
    (tmp_path / "m.yaml").write_text("START = '-----BEGIN PRIVATE KEY-----'  # and no key")
    (tmp_path / name).write_bytes(private_keys()[name])

    with pytest.raises(SetupError, match=f"{name} holds a private key"):
        model_files(tmp_path / "m.yaml", Launch())

    (tmp_path / ".dockerignore").write_text(name)
    assert f"model/{name}" not in model_files(tmp_path / "m.yaml", Launch())
