"""A cache entry loads as the definitions that were saved, although it is not validated again."""

import json
import os

import pytest

import mcproxy

SCHEMA = {"type": "object"}
HEADER_PROPERTY = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
TOOLS = [
    {"name": "plain", "inputSchema": SCHEMA},
    {"description": "a\nb\0\1\x85\u2028", "name": 'Grüße "🌧"', "inputSchema": SCHEMA},
    {"name": "read", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}, "outputSchema": {"type": "array"}},
    {"name": "app", "inputSchema": SCHEMA, "_meta": {"ui": {"resourceUri": "ui://a", "visibility": ["app"]}}},
    {"name": "header", "inputSchema": {**SCHEMA, "properties": {"any": True, "location": HEADER_PROPERTY}}},
]
RESOURCES = [{"uri": "file:///北京.txt", "name": "notes"}]


def make_definitions(kind, values, ensure_ascii):
    page = mcproxy.to_raw(json.dumps(values, ensure_ascii=ensure_ascii))
    return [mcproxy.validate_definition(kind, raw, value, True) for raw, value in mcproxy.iter_decoded_elements(page)]


def make_entry(ensure_ascii=False):
    lists = {
        mcproxy.TOOLS: make_definitions(mcproxy.TOOLS, TOOLS, ensure_ascii),
        mcproxy.PROMPTS: [],
        mcproxy.RESOURCES: make_definitions(mcproxy.RESOURCES, RESOURCES, ensure_ascii),
    }
    return mcproxy.CacheEntry({"revision": '"2025-11-25"', "instructions": r'"two\nlines"'}, lists)


def open_cache():
    return mcproxy.ListCache(mcproxy.ServerConfig("s", url="http://localhost/"), None, mcproxy.StderrLogger())


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "mcproxy"


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_entry_round_trips(ensure_ascii):
    entry = make_entry(ensure_ascii)
    open_cache().save(entry)
    assert open_cache().load() == entry


def test_unchanged_entry_is_saved_again_after_deletion(cache_directory):
    cache = open_cache()
    cache.save(make_entry())
    os.remove(*cache_directory.iterdir())
    cache.save(make_entry())
    assert open_cache().load() == make_entry()
