"""`deploy`, `undeploy` and `status --endpoint` as processes, against the stand-in for Vast."""

import asyncio
import json
import os
import pty
import signal

import pytest

from tests.support.forking import ForkedCommand
from tests.support.vast_console import ACCOUNT_KEY
from tests.support.waiting import until
from tests.support.worker import WORKERGATE, clean_environment, run_command

SECRETS = {"HF_TOKEN": "hf_c81d0b6e5a4f", "REGISTRY_TOKEN": "ghp_77e1c09a4b"}
FIRST = """
name: chat
image: example.org/team/worker:1
registry: {user: team, password: "${REGISTRY_TOKEN}"}
gpus: gpu_ram>=16 num_gpus=1
max_workers: 3
env: {MODEL_NAME: small, HF_TOKEN: "${HF_TOKEN}"}
"""
SECOND = FIRST.replace("worker:1", "worker:2")
TEMPLATES, ENDPOINTS, GROUPS = (f"/api/v0/{n}/" for n in ("template", "endptjobs", "workergroups"))
WORKERS = "/get_endpoint_workers/"


class User:
    def __init__(self, vast, folder):
        self.vast, self.folder, self.env = vast, folder, vast.env | SECRETS
        self.file = folder / "endpoint.yaml"
        self.file.write_text(FIRST)

    async def run(self, *words, status=0):
        done = await run_command(words, self.env, self.folder)
        output = done.stdout + done.stderr
        assert not any(secret[-8:] in output for secret in (ACCOUNT_KEY, *SECRETS.values()))
        assert (done.returncode, "Traceback" in output) == (status, False), output
        return output

    async def deploy(self, text=FIRST, options=("--yes", "--no-wait"), status=0):
        self.file.write_text(text)
        return await self.run("deploy", "endpoint.yaml", *options, status=status)

    def follow(self, text=FIRST, status=0):
        return asyncio.create_task(self.deploy(text, ["--yes"], status))

    async def undeploy(self, status=0):
        return await self.run("undeploy", "endpoint.yaml", "--yes", status=status)

    async def sees_workers_again(self):
        looks = len(self.vast.asked(WORKERS))
        await until(lambda: len(self.vast.asked(WORKERS)) > looks)

    def rent(self, status):
        worker = self.vast.workers[
            self.vast.rent(only(self.vast.console.endpoints))["CONTAINER_ID"]
        ]
        worker.status = status
        return worker


@pytest.fixture
def vast(stand_in_vast):
    return stand_in_vast


@pytest.fixture
def user(vast, tmp_path):
    return User(vast, tmp_path)


def only(items):
    (item,) = items.values()
    return item


def counts(vast):
    return [
        len(each) for each in (vast.console.templates, vast.console.endpoints, vast.console.groups)
    ]


def running(vast):
    return vast.console.template_of(only(vast.console.groups))


async def test_nothing_is_changed_unasked(user, vast):
    plan = await user.deploy(options=["--dry-run", "--yes"])
    refusal = await user.deploy(options=[], status=1)

    assert "Create the endpoint chat" in plan
    assert "HF_TOKEN, MODEL_NAME" in plan
    assert "add --yes" in refusal
    assert not vast.writes()


@pytest.mark.parametrize(("answer", "made"), [(b"y\n", [1, 1, 1]), (b"\n", [0, 0, 0])])
async def test_a_terminal_is_asked(user, vast, answer, made):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    command = (*WORKERGATE, "deploy", user.file, "--no-wait")
    options = {"env": clean_environment(user.env), "cwd": user.folder, "stdin": terminal}

    await (await asyncio.create_subprocess_exec(*command, **options)).wait()

    os.close(keyboard)
    os.close(terminal)
    assert counts(vast) == made


async def test_an_idle_endpoint_rents_nothing_and_its_template_is_private(user, vast):
    await user.deploy()

    endpoint, group = only(vast.console.endpoints), only(vast.console.groups)
    for scaling in (endpoint, group):
        assert (scaling["min_load"], scaling["cold_workers"], scaling["cold_mult"]) == (0, 0, 1)
        assert scaling["max_workers"] == 3
    assert (group["test_workers"], group["gpu_ram"]) == (1, 16)
    assert group["search_query"]["gpu_ram"] == {"gte": 16_000}
    assert group["search_query"]["verified"] == {"eq": True}
    template = running(vast)
    assert template["private"] is True
    login = [template[f"docker_login_{part}"] for part in ("repo", "user", "pass")]
    assert login == ["example.org", "team", SECRETS["REGISTRY_TOKEN"]]


async def test_it_repeats_updates_and_rolls_back(user, vast):
    await user.deploy()
    first, ids = running(vast), (*vast.console.endpoints, *vast.console.groups)

    assert "already matches" in await user.deploy(options=["--no-wait"])
    assert len(vast.writes()) == 3

    plan = await user.deploy(SECOND.replace("small", "large"))
    assert "rolling update" in plan
    assert "MODEL_NAME (changed)" in plan
    assert running(vast)["tag"] == "2"
    assert only(vast.console.groups)["search_query"]["num_gpus"] == {"eq": "1"}

    await user.deploy()
    assert running(vast) is first
    assert counts(vast) == [2, 1, 1]
    assert (*vast.console.endpoints, *vast.console.groups) == ids


async def test_new_numbers_keep_the_template_and_a_removed_one_goes_back(user, vast):
    await user.deploy(FIRST + "cold_workers: 2")

    assert "0 (was 2)" in await user.deploy()

    assert only(vast.console.endpoints)["cold_workers"] == 0
    assert only(vast.console.groups)["cold_workers"] == 0
    assert counts(vast) == [1, 1, 1]


async def test_the_earlier_file_undoes_numbers_that_reached_only_the_group(user, vast):
    await user.deploy()
    vast.fail("PUT", f"{ENDPOINTS}{only(vast.console.endpoints)['id']}/", "refused")
    await user.deploy(FIRST + "cold_workers: 2", status=1)

    assert "0 (was 2)" in await user.deploy()

    assert only(vast.console.groups)["cold_workers"] == 0


async def test_a_new_password_is_a_change_although_vast_does_not_show_the_old_one(user, vast):
    await user.deploy()
    user.env["REGISTRY_TOKEN"] = "another-token"

    await user.deploy()

    assert running(vast)["docker_login_pass"] == "another-token"


async def test_a_strangers_template_of_the_same_name_is_not_used(user, vast):
    await user.deploy()
    ours = dict(running(vast))
    await user.undeploy()
    theirs = vast.console.add_template(**ours | {"creator_id": 8, "private": False})

    await user.deploy()
    assert running(vast) is not theirs
    await user.undeploy()

    assert only(vast.console.templates) is theirs


async def test_lost_answers_and_429s_create_nothing_twice(user, vast):
    for path in (TEMPLATES, ENDPOINTS, GROUPS):
        vast.fail("GET", path, "busy")
        vast.fail("POST", path, "busy", "lost")

    await user.deploy()

    assert counts(vast) == [1, 1, 1]
    assert len(vast.writes()) == 3


async def test_a_creation_that_may_yet_happen_is_not_sent_again(user, vast):
    vast.fail("POST", GROUPS, "down")

    assert "run the same command" in await user.deploy(status=1)
    assert [call.method for call in vast.asked(GROUPS)].count("POST") == 1

    await user.deploy()
    assert counts(vast) == [1, 1, 1]


@pytest.mark.parametrize("path", [TEMPLATES, ENDPOINTS, GROUPS])
async def test_the_next_run_goes_on_after_ctrl_c(user, vast, path):
    vast.fail("POST", path, "silent")
    log, words = user.folder / "output", ["deploy", "endpoint.yaml", "--yes"]
    process = ForkedCommand(words, clean_environment(user.env), user.folder, log, log)
    await until(lambda: any(call.path == path for call in vast.writes()))

    process.send_signal(signal.SIGINT)
    await until(lambda: process.poll() == 1)
    await user.deploy()

    assert "Traceback" not in log.read_text()
    assert counts(vast) == [1, 1, 1]


async def test_a_file_whose_group_was_refused_can_be_edited(user, vast):
    vast.fail("POST", GROUPS, "refused")
    await user.deploy(status=1)

    await user.deploy(FIRST.replace("max_workers: 3", "max_workers: 2"))

    assert only(vast.console.endpoints)["max_workers"] == 2


async def test_a_refusal_that_quotes_the_template_shows_no_secret(user, vast):
    vast.fail("POST", TEMPLATES, "refused")

    output = await user.deploy(status=1)

    assert "Vast refused: cannot accept" in output
    assert "HF_TOKEN=<key>" in output


async def test_a_list_that_fails_with_200_is_not_taken_for_an_empty_one(user, vast):
    await user.deploy()
    vast.fail("GET", ENDPOINTS, "refused")

    assert "Vast refused" in await user.deploy(status=1)
    assert counts(vast) == [1, 1, 1]


async def test_it_wakes_the_endpoint_and_follows_until_a_worker_serves(user, vast):
    deploying = user.follow()
    await until(lambda: len(vast.asked("/route/")) > 1)
    worker = user.rent("LOADING")
    await user.sees_workers_again()
    worker.status = "IDLE"

    output = await deploying

    assert f"Worker {worker.id}: loading\nWorker {worker.id}: ready\n" in output
    assert len({call.reply["request_idx"] for call in vast.asked("/route/")}) == 1


async def test_a_worker_of_the_earlier_version_does_not_end_the_wait(user, vast):
    await user.deploy()
    worker = user.rent("IDLE")
    deploying = user.follow(SECOND)
    await until(lambda: len(vast.asked(WORKERS)) > 2)

    worker.status = "UPDATE_REBOOTING"
    await user.sees_workers_again()
    worker.status = "IDLE"

    assert f"update_rebooting\nWorker {worker.id}: ready\nThe endpoint chat is" in await deploying


@pytest.mark.parametrize("follows_manual", [False, True])
async def test_a_workers_error_is_shown_without_its_secrets(user, vast, follows_manual):
    vast.follows_manual = follows_manual
    deploying = user.follow(status=1)
    await until(lambda: vast.asked("/route/"))
    worker = user.rent("ERROR")
    vast.logs[worker.endpoint_id] += [f"worker {worker.id}: 401 for {SECRETS['HF_TOKEN']}\x1b[2J"]

    assert "401 for <key>\\x1b[2J" in await deploying


async def test_the_wait_ends_and_an_unchanged_file_wakes_nothing(user, vast):
    late = await user.deploy(options=["--yes", "--wait", "0.1"], status=1)
    tickets = len(vast.asked("/route/"))

    assert "check that offers match" in late
    assert "The next request starts one" in await user.deploy(options=[])
    assert len(vast.asked("/route/")) == tickets


async def test_status_lists_the_workers_and_the_version(user, vast):
    await user.deploy()
    assert "no workers" in await user.run("status", "--endpoint", "chat", status=1)
    worker = user.rent("IDLE")

    output = await user.run("status", "--endpoint", "chat")
    document = json.loads(await user.run("status", "--endpoint", "chat", "--json"))

    assert "example.org/team/worker:1+" in output
    assert output.splitlines()[-1].split()[:2] == [str(worker.id), "ready"]
    assert f"DEPLOYED_VERSION={document['deployed_version']} " in running(vast)["env"]
    assert "there are: chat" in await user.run("status", "--endpoint", "chta", status=1)


async def test_undeploy_needs_no_secret_and_names_a_worker_that_is_left(user, vast):
    await user.deploy()
    await user.deploy(SECOND)
    stuck, gone = user.rent("IDLE"), user.rent("IDLE")
    stuck.removable = False
    other = vast.add_endpoint("chat-old")
    user.env = vast.env

    assert "add --yes" in await user.run("undeploy", "endpoint.yaml", status=1)
    output = await user.undeploy(status=1)

    assert f"failed to destroy worker {stuck.id}" in output
    assert f"worker {gone.id}" not in output
    assert counts(vast) == [0, 1, 0]
    assert only(vast.console.endpoints) is other


async def test_undeploy_goes_on_after_a_lost_answer(user, vast):
    await user.deploy()
    vast.fail("DELETE", f"{ENDPOINTS}{only(vast.console.endpoints)['id']}/", "lost")

    assert "Check the instances" in await user.undeploy(status=1)
    await user.undeploy()

    assert counts(vast) == [0, 0, 0]


def add_group_by_hand(vast, endpoint):
    template = vast.console.add_template(name="by hand", image="other")
    return vast.console.add_group(endpoint_id=endpoint["id"], template_id=template["id"])


@pytest.mark.parametrize("has_group", [False, True])
async def test_an_endpoint_that_was_made_by_hand_is_left_alone(user, vast, has_group):
    await user.deploy()
    vast.console.endpoints.clear()  # Its owner deletes it in the console, and makes another.
    vast.console.groups.clear()
    endpoint = vast.add_endpoint("chat")
    if has_group:
        add_group_by_hand(vast, endpoint)
    before = dict(endpoint)

    assert "did not make" in await user.deploy(status=1)
    assert "Keep the endpoint" in await user.undeploy()

    assert only(vast.console.endpoints) == before
    assert counts(vast) == [has_group, 1, has_group]


async def test_a_group_that_was_added_by_hand_keeps_its_endpoint(user, vast):
    await user.deploy()
    group = add_group_by_hand(vast, only(vast.console.endpoints))

    await user.deploy(SECOND)
    await user.undeploy()

    assert only(vast.console.groups) is group
    assert running(vast)["image"] == "other"
    assert counts(vast) == [1, 1, 1]


async def test_the_file_of_init_deploys_once_it_names_an_account(user, vast):
    await user.run("init", "My Model")
    text = (user.folder / "My Model/endpoint.yaml").read_text()

    assert "use the name that you pushed" in await user.deploy(text, status=1)
    await user.deploy(text.replace("YOUR-ACCOUNT", "team"))

    assert "build 'My Model.yaml' --tag" in text
    assert running(vast)["image"] == "team/my-model"
