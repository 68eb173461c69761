"""`read_result` pages through and searches a stored result."""

import random

import pytest
from integration.large_results.helpers import (
    MAX_CHARS,
    count_result_chars,
    get_read_error,
    make_log_text,
    read_all_pages,
    read_page,
    search_result,
    start_limited_host,
    store_text,
)
from support import get_text
from support.supervision import call_succeeds

TEXT = make_log_text(10_000)


@pytest.fixture
def host(proxy_env):
    return start_limited_host(proxy_env)


@pytest.mark.parametrize(
    "text",
    [TEXT[:50_000], "a\r\nb\rc\n\n" * 1000, "😀" * 5000, "lone \ud800 surrogate \0 " * 500],
    ids=["mixed", "line ends", "one line", "surrogate"],
)
def test_pages_join_to_the_exact_text(host, text):
    id = store_text(host, text)
    assert read_all_pages(host, id) == read_all_pages(host, id, limit=777) == text


def test_offsets_count_characters(host):
    id = store_text(host, TEXT)
    generator = random.Random(0)
    block_boundaries = [2**exponent + delta for exponent in range(10, 19) for delta in (-1, 0)]
    for offset in [0, len(TEXT) - 1, *block_boundaries, *generator.sample(range(len(TEXT)), 50)]:
        limit = generator.randint(1, MAX_CHARS // 2)
        assert read_page(host, id, offset=offset, limit=limit) == TEXT[offset : offset + limit]


@pytest.mark.parametrize("arguments", [{}, {"limit": 10**9}, {"pattern": "line"}, {"pattern": "line", "limit": 10**9}])
def test_response_stays_within_the_limit(host, arguments):
    result = host.call("read_result", id=store_text(host, TEXT), **arguments)
    assert MAX_CHARS // 2 < count_result_chars(result) <= MAX_CHARS


def test_offset_past_the_end_names_the_size(host):
    result = host.call("read_result", id=store_text(host, TEXT), offset=10**9)
    assert str(len(TEXT)) in get_text(result).replace(",", "")


@pytest.mark.parametrize(
    "name, value", [("id", 1), ("offset", -1), ("offset", "x"), ("limit", 0), ("limit", 1.5), ("pattern", ["x"])]
)
def test_invalid_argument_is_named(host, name, value):
    assert name in get_read_error(host, **{"id": store_text(host, TEXT), name: value})


def test_null_arguments_are_omitted_arguments(host):
    assert TEXT.startswith(read_page(host, store_text(host, TEXT), offset=None, limit=None, pattern=None))


def test_pattern_returns_lines_with_offsets(host):
    id = store_text(host, TEXT)
    expected_lines = [line for line in TEXT.split("\n") if "line 00999" in line]
    assert search_result(host, id, "line 00999") == [(TEXT.index(line), line) for line in expected_lines]


def test_search_continues_from_offset(host):
    text = "".join(f"{index} {'match' if index % 40 == 0 else 'other'} 北京\n" for index in range(30_000))
    id = store_text(host, text)
    lines, offset = [], 0
    while matches := search_result(host, id, "match", offset=offset):
        lines += [line for _, line in matches]
        offset = matches[-1][0] + len(matches[-1][1]) + 1
    assert lines == [line for line in text.splitlines() if "match" in line]


def test_matches_beyond_the_match_limit_are_announced(proxy_env):
    host = start_limited_host(proxy_env, constants={"MAX_PATTERN_MATCHES": 3})
    result = host.call("read_result", id=store_text(host, "a\n" * MAX_CHARS), pattern="^a")
    assert get_text(result) == "0: a\n2: a\n4: a\n[There are more matches. Continue with offset=6.]"


def test_last_line_without_newline_is_shown_whole(host):
    line = "S" + "y" * 300 + "needle"
    assert search_result(host, store_text(host, "x" * MAX_CHARS + "\n" + line), "needle") == [(MAX_CHARS + 1, line)]


def test_match_in_a_very_long_line_is_shown(host):
    text = "北" * 300_000 + "needle" + "京" * 300_000
    id = store_text(host, text)
    [(offset, excerpt)] = search_result(host, id, "needle")
    assert "needle" in excerpt and "needle" in read_page(host, id, offset=offset)


def test_match_across_a_block_boundary(host):
    text = "".join("x" * (2**16 - 7) + "\nneedle" for _ in range(4))
    assert len(search_result(host, store_text(host, "abc" + text), "needle")) == 4


def test_no_match_is_not_an_error(host):
    assert search_result(host, store_text(host, TEXT), "absent") == []


@pytest.mark.parametrize(
    "pattern, expected_lines",
    [("f(x", ["f(x) = 1.5"]), ("1.5", ["f(x) = 1.5"]), (r"^\d+$", ["125"]), ("(?i)error|125", ["125", "ERROR 北京"])],
)
def test_pattern_is_text_or_else_a_regular_expression(host, pattern, expected_lines):
    text = "😀" * MAX_CHARS + "\nf(x) = 1.5\n125\nERROR 北京"
    matches = search_result(host, store_text(host, text), pattern)
    assert matches == [(text.index(line), line) for line in expected_lines]


def test_invalid_regular_expression_is_an_error(host):
    assert "regular expression" in get_read_error(host, id=store_text(host, TEXT), pattern="(")


def test_backtracking_pattern_does_not_stall_the_proxy(host):
    id = store_text(host, "a" * 5000 + "!")
    assert call_succeeds(host, "s")
    request_id = host.start_call("read_result", id=id, pattern="(a+)+$")
    assert call_succeeds(host, "s") and request_id not in host.responses
    result = host.wait_for_result(request_id)
    assert result["isError"] and "pattern" in get_text(result)
