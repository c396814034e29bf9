import pytest
from aiohttp.test_utils import make_mocked_request

from workergate.http.forwarding import with_query
from workergate.http.w3c_trace import read_trace_context

IDS = "4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@pytest.mark.parametrize(
    ("target", "given", "sent"),
    [
        ("/t", "/x", "/t"),
        ("/t", "/x?to=de&q=a%20b+c&to=fr", "/t?to=de&q=a%20b+c&to=fr"),
        ("/t", "/x?api_key=secret", "/t"),
        ("/t", "/x?API%5Fkey=secret&to=de&api_key", "/t?to=de"),
        ("/t", "/x?to=é#top", "/t?to=%C3%A9"),
        ("/t?safe=1", "/x?safe=0&to=de", "/t?safe=1&to=de"),
    ],
)
def test_the_query_goes_on_without_the_key(target, given, sent):
    assert with_query(target, make_mocked_request("POST", given)) == sent


@pytest.mark.parametrize(
    "parents",
    [
        [f"ff-{IDS}"],
        [f"00-{IDS}-more"],
        [f"00-{'0' * 32}-00f067aa0ba902b7-01"],
        [f"00-{IDS[:32]}-{'0' * 16}-01"],
        [f"00-{IDS}"] * 2,
    ],
)
def test_an_invalid_traceparent_ends_the_trace(parents):
    assert read_trace_context(parents, ["a=1"]) == {}


@pytest.mark.parametrize(
    ("states", "passed"),
    [
        (["a=1, b=2", "", "c@d=x y"], "a=1,b=2,c@d=x y"),
        (["a=1,no entry,b=é"], "a=1"),
        ([f"a={'x' * 250},b={'x' * 250},c={'x' * 100}"], f"a={'x' * 250},c={'x' * 100}"),
        ([f"{n}={'x' * 100}" for n in range(6)], ",".join(f"{n}={'x' * 100}" for n in range(4))),
    ],
)
def test_tracestate_is_joined_and_shortened_by_whole_entries(states, passed):
    context = read_trace_context([f"01-{IDS}-more"], states)

    assert context == {"traceparent": f"00-{IDS}", "tracestate": passed}
