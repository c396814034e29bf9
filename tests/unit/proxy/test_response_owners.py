from workergate.bus.redis_bus import RedisBus
from workergate.settings import read_settings
from workergate_proxy.tickets.response_owners import ResponseOwners

FORMAT_1 = ("resp_old red", "resp_1 red", "?chat-1 blue")


async def test_the_newest_stored_owners_and_reservations_open(redis_url):
    bus, owners = RedisBus(read_settings({"REDIS_URL": redis_url})), ResponseOwners(window=2)
    await bus.redis.rpush("workergate:v1:3000@127.0.0.1:response-owners", *FORMAT_1)

    await owners.restore(bus)
    await bus.redis.aclose()

    assert [owners.team_of(each) for each in ("resp_old", "resp_1", "chat-1")] == [
        None,
        "red",
        None,
    ]
    assert [owners.reserve("chat-1", team) for team in ("red", "blue")] == [False, True]
