"""An unambiguous defect in a tool definition is repaired; `check` reports other defects of a server."""

import json

import pytest
from support import parse_echo_result
from support.config_files import run_check
from support.supervision import SHORT_EXIT_TIMEOUT

CITY = {"city": {"type": "string"}}
REPAIRABLE_SCHEMAS = {
    "empty": {},
    "no_type": {"properties": CITY, "required": ["city"]},
    "properties_array": {"type": "object", "properties": []},
    "no_type_and_properties_array": {"properties": []},
    "empty_array": [],
    "null": None,
}


def make_schema(**properties):
    return {"type": "object", "properties": properties}


def test_input_schema_is_repaired_live_and_cached(proxy_env, host_era, server_era):
    tools = [{"name": name, "inputSchema": schema} for name, schema in REPAIRABLE_SCHEMAS.items()]
    tools.append({"name": "missing", "exact": True})
    proxy_env.add_server("a", server_era, tools=tools, entry={"lazy": True, "prefix": ""})
    for _ in range(2):
        host = proxy_env.start_host(host_era)
        schemas = {tool["name"]: tool["inputSchema"] for tool in host.list()}
        assert list(schemas) == [*REPAIRABLE_SCHEMAS, "missing"]
        assert schemas.pop("no_type") == {"type": "object", "properties": CITY, "required": ["city"]}
        assert all(schema in ({"type": "object"}, make_schema()) for schema in schemas.values()), schemas
        assert parse_echo_result(host.call("no_type", city="Oslo"))["arguments"] == {"city": "Oslo"}
        host.close()


def test_nested_and_output_properties_arrays_are_repaired(proxy_env):
    """PHP encodes every empty map as `[]`."""
    empty_object = {"type": "object", "properties": []}
    proxy_env.add_server(
        "a", tools=[{"name": "t", "inputSchema": make_schema(options=empty_object), "outputSchema": empty_object}]
    )
    (tool,) = proxy_env.start_host().list()
    assert tool["inputSchema"]["properties"]["options"].get("properties", {}) == {}
    assert tool["outputSchema"].get("properties", {}) == {}


def test_properties_array_with_whitespace_is_repaired(proxy_env):
    tool = '{"name":"t","inputSchema":{"type":"object","properties":[ \t]}}'
    response = '{"jsonrpc":"2.0","id":$ID,"result":{"tools":[' + tool + "]}}"
    proxy_env.add_server("a", on={"tools/list": [{"raw": response}, {"silent": True}]})
    assert [tool["inputSchema"] for tool in proxy_env.start_host().list()] == [make_schema()]


def test_ambiguous_input_schema_is_dropped_and_reported(proxy_env):
    schemas = {"string_type": {"type": "string"}, "property_names": {"type": "object", "properties": ["city"]}}
    proxy_env.add_server("a", tools=[{"name": name, "inputSchema": schema} for name, schema in schemas.items()])
    row = run_check(proxy_env)["a"]
    assert row["tools"] == 0
    assert all(any(name in note and "inputSchema" in note for note in row["notes"]) for name in schemas), row


@pytest.mark.parametrize("capabilities", [{}, {"logging": {}}, {"tools": None}], ids=["empty", "logging", "null"])
def test_check_reports_missing_tools_capability(proxy_env, server_era, capabilities):
    proxy_env.add_server("undeclared", server_era, capabilities=capabilities)
    proxy_env.add_server("declared", server_era)
    rows = run_check(proxy_env)
    assert rows["undeclared"]["tools"] == 0
    assert any("capabilit" in note and "tools" in note for note in rows["undeclared"]["notes"]), rows
    assert rows["declared"]["notes"] == []


RESPONSE = '{"jsonrpc":"2.0","id":$ID,"result":{"protocolVersion":"2025-11-25","capabilities":{}}}'
INVALID_OUTPUTS = {  # by server name: the text on stdout, and the part of it that `check` must show
    "header_framing": (f"Content-Length: {len(RESPONSE)}\r\n\r\n{RESPONSE}", "Content-Length"),
    "no_newline": (RESPONSE, "protocolVersion"),
    "prompt": ("Enter your API key: ", "Enter your API key"),
    "banner": ("Listening on port 3000\n", "Listening on port 3000"),
    "secret": ("token made-up-secret-value", "token ***"),
}


@pytest.mark.slow
def test_check_shows_stdout_after_start_timeout(proxy_env):
    for name, (output, _) in INVALID_OUTPUTS.items():
        entry = {"startTimeoutSeconds": 3, "env": {"API_TOKEN": "made-up-secret-value"}}
        proxy_env.add_server(name, entry=entry, on={"initialize": [{"write": output}, {"silent": True}]})
    process = proxy_env.run("check", "--json", constants=SHORT_EXIT_TIMEOUT)
    assert process.returncode == 1
    for row, (_, expected) in zip(json.loads(process.stdout)["servers"], INVALID_OUTPUTS.values(), strict=True):
        assert row["state"] == "failed"
        assert "stdout" in row["error"] and expected in row["error"], row
        assert "raise" not in row["error"], row


UNPORTABLE_SCHEMAS = {
    "top_any_of": {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "top_one_of": {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "top_all_of": {"type": "object", "allOf": [{"required": ["a"]}]},
    "plain_array": make_schema(tags={"type": "array"}),
    "nullable_array": make_schema(tags={"type": ["array", "null"]}),
    "nested_array": make_schema(rows={"type": "array", "items": make_schema(cells={"type": "array"})}),
    "array_in_union": make_schema(tags={"anyOf": [{"type": "array"}, {"type": "null"}]}),
}
PORTABLE_SCHEMAS = {
    "inner_union": make_schema(id={"anyOf": [{"type": "string"}, {"type": "integer"}]}),
    "typed_items": make_schema(tags={"type": "array", "items": {"type": "string"}}),
    "keyword_names": make_schema(anyOf={"type": "string"}, type={"type": "string", "default": "array"}),
}


def test_check_names_tools_that_model_apis_reject(proxy_env):
    schemas = {**UNPORTABLE_SCHEMAS, **PORTABLE_SCHEMAS}
    proxy_env.add_server("a", tools=[{"name": name, "inputSchema": schema} for name, schema in schemas.items()])
    row = run_check(proxy_env)["a"]
    assert row["state"] == "ok"
    assert [name for name in schemas if any(name in note for note in row["notes"])] == list(UNPORTABLE_SCHEMAS)
    assert [tool["inputSchema"] for tool in proxy_env.start_host().list()] == list(schemas.values())
