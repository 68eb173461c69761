"""`call` with `--help`, `-`, `--timeout` and unknown arguments."""

import json

import pytest
from support.messages import HANG

FORECAST = {
    "name": "forecast",
    "description": "Predict the weather.\nCovers one week.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "The city's name"},
            "days": {"type": "integer", "default": 3},
            "unit": {"enum": ["celsius", "kelvin"]},
        },
        "required": ["city"],
    },
}


@pytest.fixture
def server(proxy_env):
    open_tool = {"name": "open", "inputSchema": {"type": "object", "additionalProperties": True}}
    return proxy_env.add_server("s", tools=[FORECAST, open_tool, "run", {"name": "hang", "do": [HANG]}])


def test_tool_help_shows_description_and_arguments(proxy_env, server):
    completed = proxy_env.run("call", "s__forecast", "--help")
    assert completed.returncode == 0 and server.get_run_count() == 0
    for expected in "Predict the weather.", "Covers one week.", "The city's name", "days", "integer", "kelvin":
        assert expected in completed.stdout


def test_help_without_tool_describes_the_subcommand(proxy_env, server):
    completed = proxy_env.run("call", "--help")
    assert completed.returncode == 0 and "--timeout" in completed.stdout
    assert server.get_pids() == []


def test_help_for_unknown_tool_gets_suggestion(proxy_env, server):
    completed = proxy_env.run("call", "s__forcast", "--help")
    assert completed.returncode != 0 and "s__forecast" in completed.stderr


def test_help_does_not_disclose_excluded_tool(proxy_env, server):
    server.entry["excludeTools"] = ["forecast"]
    completed = proxy_env.run("call", "s__forecast", "--help")
    assert completed.returncode != 0 and "Predict" not in completed.stdout


def test_arguments_from_stdin(proxy_env, server):
    arguments = {"city": "北京\n" * 100_000, "days": 2**70}
    completed = proxy_env.run("call", "s__forecast", "-", input=json.dumps(arguments, indent=2, ensure_ascii=False))
    assert json.loads(completed.stdout)["arguments"] == arguments


@pytest.mark.parametrize("text", ["", "[1]", "{", "city=Oslo"])
def test_invalid_stdin_is_a_usage_error(proxy_env, server, text):
    completed = proxy_env.run("call", "s__forecast", "-", input=text)
    assert completed.returncode == 2 and "JSON" in completed.stderr
    assert server.get_run_count() == 0


def test_timeout_cancels_the_call(proxy_env, server):
    completed = proxy_env.run("call", "s__hang", "--timeout", "1.5")
    assert completed.returncode == 1 and "1.5" in completed.stderr
    assert server.wait("notifications/cancelled")["params"]["requestId"] == server.wait("tools/call")["id"]


def test_timeout_covers_a_server_that_never_starts(proxy_env, server):
    server.write(on={"initialize": [HANG]})
    completed = proxy_env.run("call", "s__run", "--timeout", "0.5")
    assert completed.returncode == 1 and "0.5" in completed.stderr


def test_call_within_timeout_succeeds(proxy_env, server):
    assert proxy_env.run("call", "s__forecast", "--timeout", "600", "city=Oslo").returncode == 0


@pytest.mark.parametrize("value", ["0", "-1", "nan", "soon"])
def test_invalid_timeout_is_a_usage_error(proxy_env, server, value):
    completed = proxy_env.run("call", "s__run", f"--timeout={value}")
    assert completed.returncode == 2 and "--timeout" in completed.stderr


@pytest.mark.parametrize("argument", ["citty=Oslo", '{"citty": "Oslo"}'])
def test_unknown_argument_is_sent_with_a_warning(proxy_env, server, argument):
    completed = proxy_env.run("call", "s__forecast", argument)
    assert '"citty"' in completed.stderr and "city?" in completed.stderr
    assert completed.returncode == 0 and json.loads(completed.stdout)["arguments"] == {"citty": "Oslo"}


@pytest.mark.parametrize("tool", ["s__forecast", "s__open"])
def test_valid_argument_gets_no_warning(proxy_env, server, tool):
    assert proxy_env.run("call", tool, "city=Oslo").stderr == ""


@pytest.mark.parametrize("declared_type", [{"a": 1}, [["string"]], 5], ids=str)
def test_referenced_schema_of_wrong_type_allows_any_value(proxy_env, declared_type):
    schema = {"type": "object", "properties": {"n": {"$ref": "#/other"}}, "other": {"type": declared_type}}
    proxy_env.add_server("s", tools=[{"name": "run", "inputSchema": schema}])
    assert json.loads(proxy_env.run("call", "s__run", "n=1").stdout)["arguments"] == {"n": 1}
    assert proxy_env.run("call", "s__run", "--help").returncode == 0
