"""The host's handshake, and the fields that modern requests and results must have."""

import pytest
from support import LEGACY, LEGACY_REVISIONS, META, MODERN, parse_echo_result, wait_until
from support.messages import ROOTS, expect_rpc_error
from support.supervision import RESOURCE_COUNTER_SETUP, get_resource_counts

VERSION, CAPABILITIES = META + "protocolVersion", META + "clientCapabilities"


@pytest.mark.parametrize("revision", LEGACY_REVISIONS)
def test_legacy_host_gets_requested_version(proxy_env, revision):
    proxy_env.add_server("a", LEGACY_REVISIONS)
    host = proxy_env.start_host(revision)
    assert (host.hello["protocolVersion"], host.hello["serverInfo"]["name"]) == (revision, "mcproxy")
    assert host.request("ping") == {}
    assert set(host.request("tools/list")) == {"tools"}
    assert set(host.call("a__echo")) == {"content"}


@pytest.mark.parametrize("requested_version", ["1999-01-01", MODERN])
def test_unknown_version_gets_latest_legacy(proxy_env, requested_version):
    params = {"protocolVersion": requested_version, "capabilities": {}, "clientInfo": {"name": "h", "version": "1"}}
    assert proxy_env.start_host(handshake=False).request("initialize", params)["protocolVersion"] == LEGACY


def test_ping_before_handshake_starts_no_server(proxy_env):
    server = proxy_env.add_server("a")
    host = proxy_env.start_host(handshake=False)
    assert host.request("ping") == {}
    assert host.close() == 0
    assert server.get_pids() == []


def test_discover_returns_name_and_versions(proxy_env):
    proxy_env.add_server("a")
    result = proxy_env.start_host(MODERN).hello
    assert MODERN in result["supportedVersions"]
    assert result["_meta"][META + "serverInfo"]["name"] == "mcproxy"
    assert result["capabilities"]["tools"] == {"listChanged": True}


def test_discover_is_optional(proxy_env, server_era):
    proxy_env.add_server("a", server_era)
    assert parse_echo_result(proxy_env.start_host(MODERN, handshake=False).call("a__echo"))["server"] == "a"


def test_initialize_after_discover_replaces_capabilities(proxy_env, server_era):
    server = proxy_env.add_server("a", server_era)
    host = proxy_env.start_host(MODERN, capabilities={})
    host.revision, host.capabilities = LEGACY, {"roots": {}}
    host.handshake()
    result = host.call("a__run", do=[{"ask": ROOTS}])
    assert parse_echo_result(result)["answers"] == [host.input_responses["roots/list"]]
    assert server_era == MODERN or "roots" in server.get_received("initialize")[-1]["params"]["capabilities"]


def test_modern_capabilities_are_per_request(proxy_env, server_era):
    proxy_env.add_server("a", server_era)
    host = proxy_env.start_host(MODERN, capabilities={"roots": {}})
    host.call("a__echo")
    host.capabilities = {}
    if server_era == MODERN:
        steps = [{"python": f"job.do_text(json.dumps(job.meta[{CAPABILITIES!r}]))"}]
        assert parse_echo_result(host.call("a__run", do=steps)) == {}
    else:
        response = host.wait_for_response(host.start_call("a__run", do=[{"ask": ROOTS}]))
        assert "inputRequests" not in response.get("result", {})


def test_modern_request_meta_is_validated(proxy_env):
    server = proxy_env.add_server("a")
    host = proxy_env.start_host(MODERN)

    def get_error_for_meta(meta):
        params = {"name": "a__echo", "_meta": meta}
        host.send({"jsonrpc": "2.0", "id": "bad", "method": "tools/call", "params": params})
        return expect_rpc_error(host.wait_for_result, "bad")

    for meta in ({VERSION: MODERN}, {CAPABILITIES: {}}, {VERSION: MODERN, CAPABILITIES: []}, {}, None):
        assert get_error_for_meta(meta).code == -32602, meta
    assert get_error_for_meta({VERSION: 7, CAPABILITIES: {}}).code == -32602
    error = get_error_for_meta({VERSION: "2099-01-01", CAPABILITIES: {}})
    assert (error.code, error.data["requested"]) == (-32022, "2099-01-01")
    assert MODERN in error.data["supported"]
    assert server.get_run_count() == 0


def test_legacy_only_methods_are_not_found(proxy_env):
    proxy_env.add_server("a", resources=["a://1"])
    host = proxy_env.start_host(MODERN)
    for method in ("ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"):
        assert expect_rpc_error(host.request, method, {"level": "info", "uri": "a://1"}).code == -32601, method


def test_legacy_results_gain_modern_fields(proxy_env):
    proxy_env.add_server("a", prompts=["p"], resources=["a://1"])
    host = proxy_env.start_host(MODERN)
    lists = [host.request(f"{kind}/list") for kind in ("tools", "prompts", "resources", "resources/templates")]
    for result in [*lists, host.read("a://1")]:
        assert (result["resultType"], result["cacheScope"]) == ("complete", "private")
        assert result["ttlMs"] >= 0
    assert host.read("a://1")["ttlMs"] == 0
    assert host.call("a__echo")["resultType"] == "complete"
    assert lists[0]["_meta"][META + "serverInfo"]["name"] == "mcproxy"


def test_read_preserves_cache_hints(proxy_env):
    steps = [{"result": {"contents": [], "ttlMs": 1234, "cacheScope": "public"}}]
    proxy_env.add_server("a", MODERN, resources=[{"uri": "a://1", "do": steps}])
    result = proxy_env.start_host(MODERN).read("a://1")
    assert (result["ttlMs"], result["cacheScope"]) == (1234, "public")


def test_instructions_start_with_server_list(proxy_env, host_era, server_era):
    proxy_env.add_server("wordy", server_era, instructions="Blah. " * 1000)
    proxy_env.add_server("terse", server_era, instructions="Look before you send.", entry={"prefix": "t"})
    proxy_env.config["mcpServers"]["absent"] = {"command": "no-such-program"}
    instructions = proxy_env.start_host(host_era).hello["instructions"]
    assert all(word in instructions[:2000] for word in ("wordy", "terse", "absent", "no-such-program"))
    assert all(text in instructions for text in ("Blah. " * 999, "Look before you send.", "wordy__", "t__"))


def test_empty_config_gives_empty_lists(proxy_env, host_era):
    host = proxy_env.start_host(host_era)
    assert host.list() == host.list("prompts") == host.list("resources") == []


def test_input_requests_cancelled_before_initialized_are_released(proxy_env):
    cancellation = {"method": "notifications/cancelled", "params": {"requestId": "early"}}
    steps = [{"send": {"id": "early", **ROOTS}}, {"send": cancellation}] * 200
    steps += [{"send": {"id": "open", **ROOTS}}, {"send": {"id": "last", "method": "ping"}}]
    server = proxy_env.add_server("a", on={"notifications/initialized": steps})
    proxy_env.setup_code = RESOURCE_COUNTER_SETUP
    host = proxy_env.start_host(handshake=False)
    client_info = {"name": "test", "version": "1"}
    host.request("initialize", {"protocolVersion": LEGACY, "capabilities": {"roots": {}}, "clientInfo": client_info})
    wait_until(lambda: any(message.get("id") == "last" for message in server.get_received()))
    assert get_resource_counts(proxy_env)["instances"].get("PendingRequest", 0) < 10
    host.notify("notifications/initialized")
    wait_until(lambda: any(message.get("id") == "open" for message in server.get_received()))
    assert len(host.input_requests) == 1
