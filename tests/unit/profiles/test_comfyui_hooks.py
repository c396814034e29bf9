import json

import pytest

from tests.support.profiles import (
    body_of,
    calls_to_cancel,
    prepare,
    rewritten,
    routes_of,
    sample_of,
    sent,
    settings_of,
)
from workergate.engines.comfyui_seeds import vary_job
from workergate.errors import PayloadError, SetupError
from workergate.hooks import Reply
from workergate.profiles.loader import ENGINES_DIR

SYNC = routes_of(BACKEND="comfyui-json")["/generate/sync"]
LEGACY = routes_of(BACKEND="comfyui")
PROMPT = {"prompt": "a cat", "width": 1024, "height": 1024, "steps": 28, "seed": 1}
WORKFLOW = {"3": {"class_type": "KSampler", "inputs": {"seed": 42, "steps": 20}}}


def engine_id(request):
    return json.loads(body_of(request))["input"]["request_id"]


def test_a_job_with_an_id_of_its_own_is_sent_byte_for_byte_also_when_it_comes_again():
    route = routes_of(BACKEND="comfyui-json", S3_BUCKET_NAME="pictures")["/generate/sync"]
    raw = b'{"input": {"request_id": "again", "workflow_json": {"1": {"cfg": 1.0}}}}'

    assert body_of(prepare(route, raw)) == raw
    assert body_of(prepare(route, raw)) == raw


@pytest.mark.parametrize(
    ("given", "inline"),
    [
        ({}, True),
        ({"s3": None}, True),
        ({"s3": {"bucket_name": "", "access_key_id": ""}}, True),
        ({"s3": {"bucket_name": "a"}}, None),
        ({"s3": {"bucket_name": "a"}, "return_outputs_as_base64": True}, True),
        ({"return_outputs_as_base64": False}, False),
    ],
)
def test_the_outputs_come_in_the_reply_unless_they_go_to_a_bucket(given, inline):
    job = json.loads(body_of(prepare(SYNC, {"input": given})))["input"]

    assert job.get("return_outputs_as_base64") is inline


def test_a_job_without_an_id_gets_one_to_be_cancelled_by():
    first, second = (prepare(SYNC, {"input": {"request_id": ""}}) for _ in range(2))

    assert engine_id(first) != engine_id(second)
    assert calls_to_cancel(SYNC, first)[1].path == f"/cancel/{engine_id(first)}"


def test_an_id_in_use_is_changed_for_the_engine_and_restored_for_the_client():
    first, second = (prepare(SYNC, {"input": {"request_id": "shared"}}) for _ in range(2))
    reply = Reply(200, json.dumps({"id": engine_id(second), "output": []}).encode())

    assert engine_id(first) == "shared" != engine_id(second)
    assert json.loads(rewritten(SYNC, reply, second).body) == {"id": "shared", "output": []}
    assert rewritten(SYNC, Reply(502, b"Bad gateway"), second) == Reply(502, b"Bad gateway")


def test_a_cancelled_id_is_not_used_again_and_stays_inside_the_path():
    payload = {"input": {"request_id": "gone/a/?"}}

    assert calls_to_cancel(SYNC, prepare(SYNC, payload))[1].path == "/cancel/gone%2Fa%2F%3F"
    assert engine_id(prepare(SYNC, payload)).startswith("gone/a/?-")


def test_a_failed_job_is_no_benchmark_run_even_with_status_200():
    request = prepare(SYNC, sample_of(SYNC))

    assert SYNC.benchmark_workload(request, b'{"status": "completed"}') == 100
    with pytest.raises(PayloadError, match="failed: no such checkpoint"):
        SYNC.benchmark_workload(request, b'{"status": "failed", "message": "no such checkpoint"}')


def test_without_a_workflow_the_benchmark_is_a_picture_of_the_test_size():
    route = routes_of(BACKEND="comfyui-json", BENCHMARK_TEST_WIDTH=768)["/generate/sync"]
    job = sample_of(route)["input"]

    assert job["modifier"] == "Text2Image"
    assert [job["modifications"][key] for key in ("width", "height", "steps")] == [768, 512, 20]


def benchmark_with(path):
    return routes_of(BACKEND="comfyui-json", BENCHMARK_JSON_PATH=path)["/generate/sync"]


def test_the_example_benchmark_gets_a_new_seed_each_time():
    route = benchmark_with(ENGINES_DIR / "comfyui-json/benchmark.example.json")
    samplers = [sample_of(route, seed)["input"]["workflow_json"]["sampler"] for seed in (1, 2)]

    assert samplers[0]["inputs"]["seed"] - samplers[1]["inputs"]["seed"] != 0


@pytest.mark.parametrize("saved", [WORKFLOW, {"input": {"workflow_json": WORKFLOW}}])
def test_a_workflow_with_a_fixed_seed_is_not_answered_from_the_cache(tmp_path, saved):
    path = tmp_path / "benchmark.json"
    path.write_text(json.dumps(saved, indent=2), encoding="utf-8-sig", newline="\r\n")
    inputs = sample_of(benchmark_with(path))["input"]["workflow_json"]["3"]["inputs"]

    assert (inputs["steps"], type(inputs["seed"])) == (20, int)
    assert inputs["seed"] != 42


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ('{\n"3": {},\n}', r"benchmark.json, line \d, .*remove the comma"),
        ('{"nodes": [], "links": []}', r"not a workflow in API format; in ComfyUI, use Export"),
        ("[]", "holds no payload"),
        ('{"3": {"class_type": "A",\n"inputs": {"a": "__RANDOM_X__"}}}', "benchmark.json, line 2"),
    ],
)
def test_a_bad_benchmark_json_stops_the_start(tmp_path, text, message):
    if text:
        (tmp_path / "benchmark.json").write_text(text)

    with pytest.raises(SetupError, match=f"BENCHMARK_JSON_PATH: .*{message}"):
        benchmark_with(tmp_path / "benchmark.json")


@pytest.mark.parametrize(("model", "workload"), [("sd3", 1200), ("flux", 4600)])
def test_a_legacy_prompt_fills_its_models_workflow_and_stays_text(model, workload):
    route = routes_of(BACKEND="comfyui", COMFY_MODEL=model)["/prompt"]
    job = sent(route, PROMPT | {"prompt": '"$seed", \\'})["input"]
    nodes = {name: node["inputs"] for name, node in job["workflow_json"].items()}

    assert nodes["wanted"]["text"] == '"$seed", \\'
    assert (nodes["canvas"]["width"], nodes["sampler"]["steps"]) == (1024, 28)
    assert json.dumps(nodes).count("$") == 1
    assert prepare(route, PROMPT).workload == pytest.approx(workload)


def test_a_custom_workflow_is_weighed_by_its_custom_fields():
    payload = {"custom_fields": {"width": 512, "height": "513"}, "workflow": WORKFLOW}
    request = prepare(LEGACY["/custom-workflow"], payload)

    assert request.workload == pytest.approx(6 * 200 * 435 * (0.61 * 28 + 6.57) / 18565.25)
    assert json.loads(body_of(request))["input"]["workflow_json"] == WORKFLOW


def test_a_legacy_prompt_names_what_is_missing_or_wrong():
    with pytest.raises(PayloadError, match="missing: width, height, steps, seed"):
        prepare(LEGACY["/prompt"], {"prompt": "a cat"})
    with pytest.raises(PayloadError, match="steps"):
        prepare(LEGACY["/prompt"], PROMPT | {"steps": -1})


def test_a_legacy_reply_without_a_readable_picture_says_so(tmp_path):
    route = LEGACY["/prompt"]
    request = prepare(route, PROMPT)
    lost = json.dumps({"output": {"images": [{"local_path": str(tmp_path / "a.png")}]}}).encode()

    assert rewritten(route, Reply(200, b'{"status": "failed"}'), request).status == 422
    with pytest.raises(PayloadError, match="no image"):
        route.benchmark_workload(request, b'{"status": "failed"}')
    with pytest.raises(PayloadError, match="must see ComfyUI's output folder"):
        rewritten(route, Reply(200, lost), request)


def node(**inputs):
    return {"class_type": "Any", "inputs": inputs}


def benchmark_of(tmp_path, **nodes):
    (tmp_path / "w.json").write_text(json.dumps(nodes))
    return benchmark_with(tmp_path / "w.json")


@pytest.mark.parametrize(
    "source",
    [
        node(value=5),
        node(Number="5"),
        node(seed=5, width=512),
        node(value=5, width=512),
        node(a=5, b=512),
    ],
    ids=str,
)
def test_a_linked_seed_is_varied_at_its_source_beside_other_placeholders(tmp_path, source):
    route = benchmark_of(
        tmp_path,
        source=source,
        relay=node(any=["source", 0]),
        sampler=node(noise_seed=["relay", 0], steps=20),
        save=node(images=["sampler", 0], filename_prefix="__RANDOM_INT__"),
    )
    first, second = (sample_of(route, n)["input"]["workflow_json"] for n in range(2))
    name, *others = source["inputs"]

    assert int(first["source"]["inputs"][name]) != int(second["source"]["inputs"][name])
    assert type(first["source"]["inputs"][name]) is type(source["inputs"][name])
    assert [first["source"]["inputs"][other] for other in others] == [512] * len(others)
    assert first["sampler"] == node(noise_seed=["relay", 0], steps=20)


def test_a_workflow_that_would_come_from_the_cache_starts_but_is_not_measured(tmp_path):
    route = benchmark_of(
        tmp_path,
        load=node(image="a.png"),
        unused=node(seed=1),
        save=node(images=["load", 0], filename_prefix="__RANDOM_INT__"),
    )

    with pytest.raises(SetupError, match=r"BENCHMARK_JSON_PATH: .*from its cache"):
        sample_of(route)


def test_a_workflow_in_a_profile_gets_new_seeds_too(tmp_path):
    benchmark = {"benchmark": {"payload": {"input": {"workflow_json": WORKFLOW}}}}
    profile = {"extends": "wan", "routes": {"/generate/sync": benchmark}}
    (tmp_path / "mine.yaml").write_text(json.dumps(profile))
    route = routes_of(ENGINE_PROFILE=tmp_path / "mine.yaml")["/generate/sync"]

    assert sample_of(route, 1) != sample_of(route, 2)


@pytest.mark.parametrize(
    ("status", "message", "answered", "reason"),
    [
        (500, "Generation failed: ComfyUI node errors: {}", 422, "class_type is missing or unk"),
        (502, "Generation failed: ComfyUI node errors: {'timed out'}", 422, "{'timed out'}"),
        (200, "Preprocessing failed: Unknown modifier: Nope", 422, "Unknown modifier"),
        (500, "Generation failed: Execution error: {'exception_type': 'ValueError'}", 422, "Value"),
        (500, 'Generation failed: "Result" object has no field "comfyui_job_id"', 422, "no output"),
        (
            500,
            "Generation failed: Execution error: {'exception_type': 'torch.OutOfMemoryError'}",
            500,
            "",
        ),
        (500, "Generation failed: Execution error: {'[Errno 28] No space', 'OSError'}", 500, ""),
        (500, "Preprocessing failed: [Errno 28] No space left on device", 500, ""),
        (500, "Generation failed: Execution error: {'traceback': [], 'CUDA error'}", 422, "CUDA"),
        (502, "Generation failed: Failed to post workflow after 5 attempts", 502, ""),
    ],
)
def test_only_the_workflows_own_fault_is_a_422(status, message, answered, reason):
    body = json.dumps({"status": "failed", "message": message}).encode()

    reply = rewritten(SYNC, Reply(status, body), prepare(SYNC, {"input": {}}))

    assert reply.status == answered
    assert reason in json.loads(reply.body).get("error", "")


@pytest.mark.parametrize("workflow", [{"last_node_id": 3, "nodes": []}, {"1": {"class_type": []}}])
def test_a_workflow_that_would_crash_comfyuis_check_never_reaches_it(workflow):
    with pytest.raises(PayloadError, match="not in API format"):
        prepare(SYNC, {"input": {"workflow_json": workflow}})


@pytest.mark.parametrize(
    "client_id", ["a\nBACKEND_UNRECOVERABLE", "../up", "/etc", "a" * 300, "illegal memory access"]
)
def test_an_id_that_would_be_a_log_line_or_another_folder_is_replaced(client_id):
    assert len(engine_id(prepare(SYNC, {"input": {"request_id": client_id}}))) == 36


@pytest.mark.parametrize(
    "nodes",
    [
        {
            "from": node(x=1, y=2),
            "big": node(seed=["from", 0]),
            "last": node(seed=1, on=["big", 0]),
        },
        {"last": node(image="a.png"), "dead end": node(seed=1, on=["last", 0])},
    ],
    ids=["a seed that cannot be varied", "a seed that leads to no output"],
)
def test_a_workflow_whose_main_work_would_be_cached_is_refused(tmp_path, nodes):
    save = node(images=["last", 0]) | {"class_type": "SaveImage"}

    with pytest.raises(SetupError, match="from its cache"):
        sample_of(benchmark_of(tmp_path, **nodes, save=save))


def test_a_modifiers_seed_is_varied():
    job = vary_job({"input": {"modifier": "M", "modifications": {"seed": 42}}}, settings_of())

    assert job["input"]["modifications"]["seed"].startswith("__RANDOM_INT")
