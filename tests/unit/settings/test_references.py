import pytest

from tests.support.env_files import AS_COMPOSE, KNOWN
from workergate.errors import SetupError
from workergate.settings.env_file import read_env_file


@pytest.fixture
def read(tmp_path):
    def read(line, **environ):
        (tmp_path / ".env").write_text(f"{KNOWN}{line}\n")
        return read_env_file(tmp_path / ".env", environ)[line.partition("=")[0]]

    return read


@pytest.mark.parametrize(("typed", "value"), AS_COMPOSE)
@pytest.mark.parametrize("name", ["ROUTER_API_KEY", "MODEL_NAME"])
def test_a_reference_is_expanded_as_compose_does_it(read, name, typed, value):
    assert read(f"{name}={typed}") == value


@pytest.mark.parametrize("name", ["ROUTER_API_KEY", "MASTER_TOKEN", "DB_PASS", "REDIS_URL"])
@pytest.mark.parametrize("key", ["pa$sword", "$argon2$v=19$abc", "x$y$z"])
def test_a_dollar_inside_a_key_that_names_no_variable_stays(read, name, key):
    assert read(f"{name}={key}") == read(f'{name}="{key}"') == key


@pytest.mark.parametrize(
    "line",
    [
        "ROUTER_API_KEY=$hush",
        'ROUTER_API_KEY="$hush"',
        "ROUTER_API_KEY=$hush$EMPTY",
        "ROUTER_API_KEY=${NO:-$hush}",
        "ROUTER_API_KEY=sk-${hush}",
        "ROUTER_API_KEY=hush-${EMPTY}",
        "ROUTER_API_KEY=hush-$EMPTY",
        'ROUTER_API_KEY="$hush "',
        "ROUTER_API_KEY=sk-$(cat hush)",
        "ROUTER_API_KEY=${hush",
        "ROUTER_API_KEY=${A:=hush}",
        "ROUTER_API_KEY=${}",
        "ROUTER_API_KEY=${EMPTY:?}",
        "ROUTER_API_KEY=$(cat hush)",
        "MODEL_LOG=$hush/model.log",
        "ROUTER_KEYS_FILE=$hush/keys",
    ],
)
def test_a_reference_that_has_no_value_is_refused_with_its_line(read, line):
    with pytest.raises(SetupError, match=f"line 4: {line.partition('=')[0]} ") as refusal:
        read(line)

    assert "hush" not in str(refusal.value).partition("line 4")[2]


def test_a_required_variable_is_named_with_the_users_reason(read):
    with pytest.raises(SetupError, match="needs NO, which is not set: ask Ann"):
        read("MASTER_TOKEN=${NO:?ask Ann}")


def test_the_environment_wins_in_a_reference_and_over_one(read):
    assert read("MODEL_NAME=$A", A="two") == "two"
    assert read("ROUTER_API_KEY=$NO", ROUTER_API_KEY="given") == "given"
