#!/usr/bin/env python3
"""Many MCP servers behind one connection: one file, standard library only.

Run `mcproxy.py --help` for the subcommands.

Terms:

    host           The application that starts mcproxy, or connects to it.
    server         One of the MCP servers behind mcproxy; "upstream" is their direction.
    era            "Legacy" is protocol 2024-11-05 to 2025-11-25, which opens with `initialize`.
                   "Modern" is 2026-07-28, which is stateless.
    input request  An elicitation, sampling or roots request from a server.
    tool policy    Filters, confirmation and pins.

The path of a tool call:

    host -> Transport -> HostConnection -> Router -> ToolHandler -> Forwarder -> ServerConnection -> Transport -> server
                         host's era        method    name, policy   readiness    server's era, id
    host <- Transport <- HostConnection <- Router <----------------------------- ServerConnection <- Transport <- server
                         host's id         URIs, task ids                        pending request

To trace one, read `JSONRPCConnection.messages_received`, `HostConnection._on_request`, `ToolHandler.call_tool`,
`ServerConnection.forward` and `Router.deliver_response`. To trace a restart, read `SERVER_TRANSITIONS`.
To add a config key, read the opening of the Config section.

Invariants:

    Transparent          Only ids, names, URIs and era fields change. All else keeps its bytes, unless it is shortened.
    Isolated             A server's failure affects only that server. No host receives another host's data.
    At most once         A request gets one response, or none once cancelled, and is resent only if it did not run.
    Access never widens  Tool policy fails closed.
    Light                The only network traffic is to configured servers and their authorization servers.

One asyncio loop owns all state. Threads do blocking I/O and post their results to the loop.
Each section uses only those above it:

    Errors and logging  exception types; the stderr logger
    Files               user directories; atomic writes; versioned state files
    Config syntax       JSONC, TOML and env files
    Host profiles       each host's config format
    Config              validation, variables and merging
    Wire                bytes to messages and back
    Protocol            methods, versions and the translations between them
    Catalog             public names and URIs, and their owners
    Search              tool ranking
    Transports          the event loop, flow control and pipes
    Processes           local servers
    HTTP client         connections, TLS and forward proxies
    OAuth               tokens and login
    Remote transports   Streamable HTTP, HTTP+SSE and WebSocket
    HTTP listener       hosts that connect over HTTP
    JSON RPC            one connection, to either side
    Servers             a server's protocol era, lists and lifecycle
    Hosts               a host's protocol era and suspended requests
    Stores              pins and the call log
    Large results       storing, shortening, paging and searching them
    Server pool         which process serves which host
    Routing             request handlers
    Sharing             one copy of a server for all of a user's proxies
    Management          the status of running proxies, server logs and restart requests
    Install             moving a host's servers behind mcproxy, and back
    Pack                a directory that runs a config with no network
    Command line        subcommands and main

MIT licence.
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 11):  # noqa: UP036 (older interpreters parse this file too)
    sys.exit(f"mcproxy: Python 3.11 or later is required; {sys.executable} is {sys.version.split()[0]}")

# Python 3.15 loads these on first use. Larger optional modules are imported by the functions that need them, so that
# earlier versions skip them too.
__lazy_modules__ = ["base64", "difflib", "glob", "hashlib", "hmac", "ipaddress", "shlex", "unicodedata", "urllib.parse"]

import argparse
import asyncio
import base64
import codecs
import contextlib
import difflib
import enum
import fnmatch
import functools
import gc
import glob
import hashlib
import heapq
import hmac
import io
import ipaddress
import itertools
import json
import math
import os
import queue
import re
import select
import shlex
import signal
import socket
import stat
import subprocess
import threading
import time
import traceback
import unicodedata
import urllib.parse
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

try:  # as in the `random` module: the same digests without initializing OpenSSL, which takes 2 MB
    from _sha2 import sha256  # type: ignore[import-not-found]
except ImportError:
    from hashlib import sha256

if TYPE_CHECKING:
    import http.client
    import http.cookiejar
    import http.server
    import ssl

__version__ = "0.3.0"

K = TypeVar("K")
T = TypeVar("T")


# ======================================================================================================================
# Errors and logging: exception types; the stderr logger.
#
# Every expected failure is a `ProxyError`, whose message is written for the user. It becomes a JSON-RPC error response
# or, on the command line, one line on stderr. Any other exception is a bug; see `Runtime.to_proxy_error`.
# ======================================================================================================================

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

# Codes of the modern era only.
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
MODERN_ERROR_CODES = (HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION)

# Codes of the legacy era only.
RESOURCE_NOT_FOUND = -32002
URL_ELICITATION_REQUIRED = -32042

MAX_LOG_BUFFER_BYTES = 1_000_000  # buffered while the host does not read stderr; later lines are dropped
# Control characters except tab and newline; zero-width and bidirectional marks; line and paragraph separators; tags and
# supplementary variation selectors, which can carry hidden text; and surrogates, which UTF-8 cannot encode.
CONTROL_CHARS_RE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff\U000e0000-\U000e01ef]"
)


class ProxyError(Exception):
    """An expected failure. `code` and `data` are the members of its JSON-RPC error."""

    def __init__(self, message: str, code: int = INTERNAL_ERROR, data: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data


class UsageError(ProxyError):
    """Invalid arguments or config. The exit status is 2."""


class UpstreamError(ProxyError):
    """A failure of one server. `reason` is the message without the server's name and stderr."""

    def __init__(
        self, server_name: str, reason: str, code: int = INTERNAL_ERROR, stderr_tail: Sequence[str] = ()
    ) -> None:
        self.reason = reason
        self.stderr_tail = tuple(stderr_tail)
        super().__init__(self.format_message(server_name), code)

    def format_message(self, server_name: str) -> str:
        """Return the message, with `server_name` as the server's name."""
        lines = [f'server "{server_name}": {self.reason}']
        if self.stderr_tail:
            lines += ["Last lines on stderr:", *self.stderr_tail]
        return "\n".join(lines)


class HTTPError(ProxyError):
    """A failure with an HTTP status, received from a server or sent to a host."""

    def __init__(self, status: int, message: str, code: int = INTERNAL_ERROR) -> None:
        super().__init__(message, code)
        self.status = status


class OAuthError(ProxyError):
    """A token endpoint's refusal. `oauth_code` is its `error` member (RFC 6749, section 5.2), if it sent one."""

    def __init__(self, message: str, oauth_code: str) -> None:
        super().__init__(message)
        self.oauth_code = oauth_code


def escape_control_chars(text: str) -> str:
    """Escape the characters that would control a terminal or be invisible to a reader."""
    return CONTROL_CHARS_RE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_exception_reason(error: BaseException) -> str:
    """Return the cause of `error`, without an errno or a server name."""
    if isinstance(error, UpstreamError):
        return error.reason
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a "did you mean" suffix for an error message, or "" if no choice resembles `name`."""
    name = name[:100]
    choices = list(choices)
    # A tool's name without its server's prefix may be too short for `difflib` to match to the public name.
    close_matches = [choice for choice in choices if choice.endswith("__" + name)]
    if not close_matches:
        close_matches = difflib.get_close_matches(name, choices)
    if not close_matches:
        return ""
    return f"; did you mean {' or '.join(close_matches[:3])}?"


def truncate(text: str, width: int) -> str:
    """Return `text` on one line of at most `width` characters."""
    text = " ".join(text.split())
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."


def start_thread(target: Callable[..., object], *args: object) -> None:
    """Run `target(*args)` on a daemon thread. Raises `ProxyError` if the system allows no more threads."""
    try:
        threading.Thread(target=target, args=args, daemon=True).start()
    except RuntimeError:
        raise ProxyError("cannot start a thread; raise the process or memory limit, or retry later") from None


def write_all(fd: int, data: bytes) -> None:
    """Write all of `data` to a blocking descriptor."""
    remaining = memoryview(data)
    while remaining:
        written = os.write(fd, remaining)
        remaining = remaining[written:]


class StderrLogger:
    """Writes diagnostics to stderr with secrets redacted. Any thread may call it.

    A thread does the writing, so a host that does not read stderr cannot block the caller.

    Attributes:
        is_verbose: Whether message traces are enabled. Callers test it; `trace` does not.
        secrets: The values to redact, which are never removed. The list is replaced, not mutated, so that a thread can
            iterate over it without the lock.
    """

    def __init__(self) -> None:
        self.is_verbose = False
        self.secrets: list[str] = []  # longest first, so that one which contains another is redacted whole
        self._is_quiet = False
        self._process_name = "mcproxy"
        self._history: Callable[[str, str], None] | None = None
        self._buffer = bytearray()
        self._condition = threading.Condition()
        start_thread(self._write_loop)

    def set_verbose(self, is_verbose: bool) -> None:
        """Enable message traces and tracebacks."""
        self.is_verbose = is_verbose

    def set_quiet(self, is_quiet: bool) -> None:
        """Discard lines unless verbose, for a subcommand that reports failures itself."""
        self._is_quiet = is_quiet and not self.is_verbose

    def set_process_name(self, process_name: str) -> None:
        """Set the name by which `record_event` identifies this process."""
        self._process_name = process_name

    def set_history(self, history: Callable[[str, str], None]) -> None:
        """Also pass each server's name and redacted text to `history`. Traces are excluded, as they hold user data."""
        self._history = history

    def add_secrets(self, secrets: Iterable[str | None]) -> None:
        """Register values to redact."""
        with self._condition:
            merged = {*self.secrets, *filter(None, secrets)}
            self.secrets = sorted(merged, key=len, reverse=True)

    def redact(self, text: str) -> str:
        """Return `text` with secrets replaced and control characters escaped."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return escape_control_chars(text)

    def log(self, server_name: str, text: str) -> None:
        """Write `text` about a server to stderr and to that server's history."""
        if self._history:
            self._history(server_name, self.redact(text))
        self.trace(server_name, text)

    def log_proxy_message(self, text: str) -> None:
        """Write `text`, which concerns no server, to stderr."""
        self.trace("mcproxy", text)

    def record_event(self, server_name: str, text: str) -> None:
        """Write `text` only to a server's history, after the name and id of this process, as several may write it."""
        if self._history:
            self._history(server_name, f"[{self._process_name} {os.getpid()}] {self.redact(text)}")

    def trace(self, source: str, text: str) -> None:
        """Write `text` only to stderr, with `source` before each of its lines."""
        if self._is_quiet or len(self._buffer) > MAX_LOG_BUFFER_BYTES:
            return
        label = f"[{escape_control_chars(source)}] "
        lines = label + self.redact(text).replace("\n", "\n" + label) + "\n"
        with self._condition:
            self._buffer += lines.encode()
            self._condition.notify_all()

    def flush(self) -> None:
        """Wait up to 0.3 s for the buffer to be written. Call this before exit, which ends the writer thread."""
        with self._condition:
            self._condition.wait_for(lambda: not self._buffer, timeout=0.3)

    def _write_loop(self) -> None:
        """Write the buffer to stderr. Bytes stay in the buffer until they are written, so that `flush` can wait."""
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._buffer)
                data = bytes(self._buffer)
            with contextlib.suppress(OSError):
                write_all(2, data)
            with self._condition:
                del self._buffer[: len(data)]
                self._condition.notify_all()


# ======================================================================================================================
# Files: user directories; atomic writes; versioned state files.
#
# mcproxy keeps three directories for each user: config, cache (disposable) and state (pins, logins, install records).
# Every file that it creates is private to the user, and is replaced whole or not at all.
# ======================================================================================================================

IS_WINDOWS = sys.platform == "win32"
WINDOWS_RENAME_RETRIES = 20
STATE_FORMAT_VERSION = 1  # of every `StateFile`; a change needs a migration

USER_DIRECTORIES = {  # by purpose: the XDG variable, then the defaults on Linux, macOS and Windows
    "config": ("XDG_CONFIG_HOME", "~/.config", "~/Library/Application Support", "%APPDATA%"),
    "cache": ("XDG_CACHE_HOME", "~/.cache", "~/Library/Caches", "%LOCALAPPDATA%"),
    "state": ("XDG_STATE_HOME", "~/.local/state", "~/Library/Application Support", "%LOCALAPPDATA%"),
}

FileSignature = tuple[int, int] | None  # size and modification time


def get_user_directory(purpose: str) -> str:
    """Return the root for "config", "cache" or "state"; the null device if the user has no home directory.

    The result is never relative, because the working directory may be an untrusted repository.
    """
    variable, linux, macos, windows = USER_DIRECTORIES[purpose]
    default = {"darwin": macos, "win32": os.path.expandvars(windows)}.get(sys.platform, linux)
    for path in (os.environ.get(variable, ""), os.path.expanduser(default), os.path.expanduser(linux)):
        if os.path.isabs(path):
            return os.path.normpath(path)
    return os.devnull


def get_app_path(purpose: str, *parts: str) -> str:
    """Return a path in mcproxy's own config, cache or state directory."""
    return os.path.join(get_user_directory(purpose), "mcproxy", *parts)


@functools.cache
def get_initial_cwd() -> str:
    """Return the working directory at launch. It is cached because it may be removed later."""
    return os.getcwd()


def expand_path(path: str) -> str:
    """Return `path` as an absolute path, with a leading ~ expanded."""
    return os.path.abspath(os.path.expanduser(path))


def resolve_relative_path(directory: str, path: str) -> str:
    """Return `path` with a leading ~ expanded, starting at `directory` if it is relative."""
    return os.path.join(directory, os.path.expanduser(path))


def hash_json(value: object) -> str:
    """Return 32 hex digits that identify a JSON value. Stored file names depend on this function."""
    return str(sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32])


def generate_token() -> str:
    """Return 48 cryptographically random hex digits."""
    return os.urandom(24).hex()


def make_file_name(label: str, identity: object) -> str:
    """Return a file name without a suffix that shows `label` and is unique to `identity`.

    Label "my db" and identity "x" give "my_db-ba2df4903a2c". `StateFile.find_all` relies on the 12 hash digits.
    """
    safe_label = re.sub(r"[^A-Za-z0-9_-]", "_", label)[:40]
    return f"{safe_label}-{hash_json(identity)[:12]}"


def get_file_signature(path: str) -> FileSignature:
    """Return a value that changes when the file does. A named pipe has none, as reading one changes its time.

    The result is also None for a missing or inaccessible file, so that creating or deleting one counts as a change.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISFIFO(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns


def read_bytes(path: str) -> bytes:
    """Return the contents of a file."""
    with open(path, "rb") as file:
        return file.read()


def decode_text(data: bytes) -> str:
    """Decode text that a person saved. Invalid bytes become surrogates, which are harmless in a comment.

    The encoding (UTF-8, UTF-16 or UTF-32) is detected, and a BOM is removed. `validate_string` rejects a surrogate that
    ends up in a value.
    """
    return data.decode(json.detect_encoding(data), "surrogateescape")


@contextlib.contextmanager
def translate_read_errors(path: str) -> Iterator[None]:
    """Raise `UsageError` in place of an error from reading or decoding `path`."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {format_exception_reason(error)}") from None


def read_text(path: str) -> str:
    """Return the text of a file that a person saved. Raises `UsageError` if it cannot be read."""
    with translate_read_errors(path):
        return decode_text(read_bytes(path))


def remove_file(path: str) -> None:
    """Remove a file if that is possible."""
    with contextlib.suppress(OSError):
        os.remove(path)


def make_private_directory(path: str) -> None:
    """Create a directory and its missing parents, each with mode 700."""
    parent = os.path.dirname(path)
    if os.path.isdir(path) or path == parent:
        return
    make_private_directory(parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)


def open_private(path: str, flags: int) -> int:
    """Open a file and return its descriptor. A missing file is created with mode 600, its directory too."""
    make_private_directory(os.path.dirname(os.path.abspath(path)))
    return os.open(path, flags | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)


def lock_file(file: IO[bytes], wait: bool) -> None:
    """Lock `file` until it is closed or the process dies. Raises `OSError` if it is locked and `wait` is false.

    On Windows, it also raises `OSError` after waiting for about 10 s.
    """
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def translate_write_errors(path: str) -> Iterator[None]:
    """Raise `ProxyError` in place of an `OSError` from writing `path`."""
    try:
        yield
    except OSError as error:
        if path.startswith(os.devnull + os.sep):
            raise ProxyError("there is no home directory to keep state in; set HOME or XDG_STATE_HOME") from None
        raise ProxyError(f"cannot write {path}: {format_exception_reason(error)}") from None


class AtomicWriter:
    """Replaces a file by renaming a temporary one. The file keeps its mode, its owner and symlinks to it.

    Use it with `contextlib.closing`. Its methods raise `ProxyError`.
    """

    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)
        self._temp_path = f"{self._path}.{generate_token()[:8]}.tmp"
        with translate_write_errors(self._path):
            self._file = open(open_private(self._temp_path, os.O_WRONLY | os.O_EXCL), "wb", buffering=0)

    def reserve(self, size: int) -> None:
        """Allocate `size` bytes now, so that a full disk is reported before `commit`.

        This is for data that cannot be obtained twice, such as a rotated refresh token: reserve first, then request it.
        """
        with translate_write_errors(self._path):
            write_all(self._file.fileno(), b" " * size)
            os.fsync(self._file.fileno())
            self._file.seek(0)

    def commit(self, data: bytes, fsync: bool = True) -> None:
        """Replace the file with `data`. Call this at most once.

        Without `fsync`, the caller does not wait for the disk, and a system crash may leave the file incomplete.
        """
        with translate_write_errors(self._path):
            write_all(self._file.fileno(), data)
            self._file.truncate(len(data))
            if fsync:
                os.fsync(self._file.fileno())
            self._file.close()
            self._copy_permissions()
            self._rename()

    def close(self) -> None:
        """Discard the temporary file unless it was committed."""
        self._file.close()
        remove_file(self._temp_path)

    def _rename(self) -> None:
        """Rename the temporary file. Windows refuses that while another process reads the old one, so it is retried."""
        for _ in range(WINDOWS_RENAME_RETRIES if IS_WINDOWS else 0):
            with contextlib.suppress(PermissionError):
                os.replace(self._temp_path, self._path)
                return
            time.sleep(0.005)
        os.replace(self._temp_path, self._path)

    def _copy_permissions(self) -> None:
        """Give the temporary file the mode and owner of the file that it replaces, as far as that is permitted."""
        with contextlib.suppress(FileNotFoundError, PermissionError):
            status = os.stat(self._path)
            os.chmod(self._temp_path, stat.S_IMODE(status.st_mode))
            if sys.platform != "win32":
                os.chown(self._temp_path, status.st_uid, status.st_gid)


def write_file_atomically(path: str, data: bytes, fsync: bool = True) -> None:
    """Replace or create a file, whole or not at all. Raises `ProxyError`."""
    with contextlib.closing(AtomicWriter(path)) as writer:
        writer.commit(data, fsync)


class StateFile:
    """One JSON object in the state directory, with its format version.

    An instance holds only the path, so any thread may use it. A reader needs no lock, because saves are atomic. A
    read-modify-write must hold `lock` from the `load` to the `save`.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def locate(cls, directory: str, label: str, identity: object) -> StateFile:
        """Return the file for `identity` in a subdirectory of the state directory.

        `identity` is any JSON value. Both it and `label` are part of the file's name, so a change to either orphans the
        existing file. The file need not exist.
        """
        return cls(get_app_path("state", directory, make_file_name(label, identity) + ".json"))

    @classmethod
    def find_all(cls, directory: str, label: str | None = None) -> list[StateFile]:
        """Return the existing files in a subdirectory: those with this label, or all."""
        stem = "*" if label is None else make_file_name(label, None)[:-12] + "?" * 12
        paths = glob.glob(os.path.join(glob.escape(get_app_path("state", directory)), stem + ".json"))
        return list(map(cls, sorted(paths)))

    def load(self) -> dict[str, Any]:
        """Return the object, or {} if there is no file. Raises `ProxyError` if it is damaged or of another format."""
        try:
            state: dict[str, Any] = json.loads(read_bytes(self.path))
            version = state["version"]
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            reason = format_exception_reason(error)
            raise ProxyError(f"cannot read {self.path}: {reason}; repair or delete the file") from None
        if version != STATE_FORMAT_VERSION:
            raise ProxyError(f"{self.path} has format {version}, which this mcproxy does not know; upgrade mcproxy")
        return state

    def serialize(self, state: Mapping[str, Any]) -> bytes:
        """Return the file's contents for `state`."""
        return json.dumps({**state, "version": STATE_FORMAT_VERSION}, indent=1).encode()

    def save(self, state: Mapping[str, Any]) -> None:
        """Replace the file. Raises `ProxyError`."""
        write_file_atomically(self.path, self.serialize(state))

    def delete(self) -> None:
        """Remove the file if it exists."""
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.path)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes between a load and a save. This blocks, so it is not for the event loop.

        Raises `ProxyError` if the lock cannot be taken.
        """
        with translate_write_errors(self.path):
            file = open(open_private(self.path + ".lock", os.O_RDWR), "rb")
        with file:
            try:
                lock_file(file, wait=True)
            except OSError as error:
                raise ProxyError(f"cannot lock {self.path}: {format_exception_reason(error)}") from None
            # A writer that was killed leaves a temporary file, which may hold tokens.
            for temp_path in glob.glob(glob.escape(os.path.realpath(self.path)) + ".*.tmp"):
                remove_file(temp_path)
            yield


# ======================================================================================================================
# Config syntax: JSONC, TOML and env files.
#
# These functions turn text into plain values. They accept what editors and people write, such as comments and trailing
# commas, and an error names the file, the position and the usual fix.
# ======================================================================================================================

JSON_STRING_PATTERN = r'"[^"\\\r\n]*(?:\\.[^"\\\r\n]*)*"'
# One comment or assignment, with the blank lines before it. The groups `double`, `single` and `bare` are the three
# forms of a value. A bare value cannot start with a quote, so an unclosed quote is an error and not part of the value.
ENV_LINE_PATTERN = r"""(?mx)
    \s* (?:
        \#.*
        | (?:export\s+)? (?P<name>[\w.-]+) [^\S\n]* = (?:
            [^\S\n]* (?: "(?P<double>[^"\\]*(?:\\(?s:.)[^"\\]*)*)" | '(?P<single>[^']*)' ) (?:[^\S\n]+(?:\#.*)?)?
            | (?![^\S\n]*["']) (?P<bare>.*)
        )
    ) $"""
ENV_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}
WINDOWS_PATH_HINT = r"in a Windows path, write each \ as \\ or as /"


class JSONObject(dict[str, Any]):
    """An object from a config file, which records its duplicate keys."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        key_counts = Counter(key for key, _ in pairs)
        self.duplicate_keys = [key for key, count in key_counts.items() if count > 1]


def get_duplicate_keys(value: object) -> list[str]:
    """Return the keys that a parsed JSON object had more than once."""
    if isinstance(value, JSONObject):
        return value.duplicate_keys
    return []


def strip_jsonc(text: str, keep_commas: bool = False) -> str:
    """Return plain JSON. Comments, non-JSON whitespace and trailing commas become spaces, so offsets stay valid.

    `keep_commas` leaves trailing commas, for a caller that edits the original text around them.
    """

    def replace_with_spaces(match: re.Match[str]) -> str:
        if match[0].startswith('"'):
            return match[0]
        return re.sub(r"[^\r\n]", " ", match[0])

    # An unclosed string or comment matches too, so that it is scanned once and left for the parser to report.
    ignorable = r"//[^\r\n]*|/\*(?s:.*?)(?:\*/|\Z)|[^\S \t\r\n]|[\ufeff\u200b]"
    text = re.sub(f"{JSON_STRING_PATTERN}?|{ignorable}", replace_with_spaces, text)
    if keep_commas:
        return text
    return re.sub(rf"{JSON_STRING_PATTERN}?|,(?=\s*[}}\]])", replace_with_spaces, text)


def parse_jsonc(text: str, path: str) -> Any:
    """Parse JSON with comments and trailing commas. Raises `UsageError`.

    Objects are `JSONObject`s, and a text of only comments and whitespace is {}. `path` is only for error messages.
    """
    try:
        return json.loads(strip_jsonc(text).rstrip() or "{}", object_pairs_hook=JSONObject)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}:{error.colno}: {error.msg}{_format_json_hint(text, error)}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None


def _format_json_hint(text: str, error: json.JSONDecodeError) -> str:
    """Return the fix for a common syntax error, as a suffix for its message."""
    if "escape" in error.msg or ("control" in error.msg and ":\\" in text):
        return f"; {WINDOWS_PATH_HINT}"
    if text.startswith(tuple("'“”„‘’"), error.pos):
        return '; JSON takes only straight double quotes (")'
    if text.startswith("```", error.pos):
        return "; remove the Markdown fence (```) around the JSON"
    if error.msg == "Extra data":
        fragment = re.match(rf"\s*({JSON_STRING_PATTERN})\s*:", error.doc)
        if fragment and fragment[1] == '"mcpServers"':
            return '; the pasted "mcpServers" fragment needs braces around it: {"mcpServers": {...}}'
        if fragment:
            return f'; the fragment {fragment[1]}: {{...}} was pasted alone; put it inside {{"mcpServers": {{...}}}}'
        return '; something was pasted after the closing brace; move its servers inside the first "mcpServers" object'
    if text.startswith("{", error.pos) and "property name" in error.msg:
        return '; a whole snippet was pasted inside an object; keep only its "name": {...} members'
    return ""


def parse_toml(text: str, path: str) -> Any:
    """Parse TOML. Raises `UsageError`."""
    import tomllib

    try:
        return tomllib.loads(_normalize_newlines(text))
    except (ValueError, RecursionError) as error:
        hint = ""
        if re.search("hex|Unescaped", str(error)):
            hint = f"; {WINDOWS_PATH_HINT}"
        elif text.lstrip().startswith("```"):
            hint = "; remove the Markdown fence (```) around the TOML"
        elif "\xa0" in text:
            hint = "; replace the no-break space (U+00A0), which text pasted from a web page often has, with a space"
        elif sys.version_info < (3, 15):
            hint = "; if the file is valid TOML 1.1, put each { } table on one line, or use Python 3.15"
        raise UsageError(f"{path}: {error}{hint}") from None


def _normalize_newlines(text: str) -> str:
    return re.sub(r"\r+\n?", "\n", text)


def is_toml(path: str) -> bool:
    """Return whether `path` names a TOML file."""
    return path.lower().endswith(".toml")


def parse_document(text: str, path: str) -> dict[str, Any]:
    """Parse a config file by its suffix. Raises `UsageError` unless it holds an object."""
    if path.lower().endswith((".yaml", ".yml")):
        raise UsageError(f'{path}: YAML is not supported; write the servers as JSON, under "mcpServers"')
    parse = parse_toml if is_toml(path) else parse_jsonc
    document = parse(text, path)
    if not isinstance(document, dict):
        raise UsageError(f'{path}: expected an object, such as {{"mcpServers": {{...}}}}')
    return document


def parse_env(text: str, path: str) -> dict[str, str]:
    """Parse NAME=value lines. Quoted values may span lines; variables are not expanded. Raises `UsageError`."""
    text = _normalize_newlines(text).rstrip()
    match_line = re.compile(ENV_LINE_PATTERN).match
    values = {}
    offset = 0
    while offset < len(text):
        match = match_line(text, offset)
        if not match:
            line_start = len(text) - len(text[offset:].lstrip())
            line_number = text.count("\n", 0, line_start) + 1
            raise UsageError(f"{path}:{line_number}: expected NAME=value, with any quote closed")
        if match["name"]:
            values[match["name"]] = _decode_env_value(match)
        offset = match.end()
    return values


def _decode_env_value(match: re.Match[str]) -> str:
    """Return the value in a match of `ENV_LINE_PATTERN`. Only double quotes enable escapes."""
    if match["bare"] is not None:
        without_comment: str = re.split(r"\s#", match["bare"])[0]
        return without_comment.strip()
    if match["single"] is not None:
        return match["single"]
    value = match["double"]
    if re.fullmatch(r'[A-Za-z]:\\(?!\\)[^"]*', value):  # a Windows path, whose backslashes are literal
        return value
    return re.sub(r"\\(.)", lambda escape: ENV_ESCAPES.get(escape[1], escape[0]), value)


# --- Parsed values ----------------------------------------------------------------------------------------------------


def get_nested(value: Any, *keys: str) -> Any:
    """Return `value[key][key]...`, or None."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def get_children(value: Any) -> Iterable[Any]:
    """Return the values of an object or the elements of an array; nothing for a scalar."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return ()


def find_nested(value: Any, *keys: str) -> list[Any]:
    """Return all values at `keys`, where "*" is every element of an array or every member of an object.

    `find_nested({"a": [{"b": 1}, {"b": 2}, {}]}, "a", "*", "b")` is `[1, 2]`.
    """
    values = [value]
    for key in keys:
        if key == "*":
            values = [child for parent in values for child in get_children(parent)]
        else:
            values = [parent[key] for parent in values if isinstance(parent, dict) and key in parent]
    return values


def map_strings(value: Any, rewrite: Callable[[str], str]) -> Any:
    """Return a copy of `value` with `rewrite` applied to each string that is not a key."""
    if isinstance(value, dict):
        return {key: map_strings(child, rewrite) for key, child in value.items()}
    if isinstance(value, list):
        return [map_strings(child, rewrite) for child in value]
    if isinstance(value, str):
        return rewrite(value)
    return value


def is_string_list(value: object) -> bool:
    """Return whether `value` is a list of strings."""
    return isinstance(value, list) and all(isinstance(element, str) for element in value)


def is_dict_of(value: object, is_valid: Callable[[Any], bool]) -> bool:
    """Return whether `value` is a dict whose values all satisfy `is_valid`."""
    return isinstance(value, dict) and all(map(is_valid, value.values()))


def format_json_type(value: object) -> str:
    """Return the JSON type of `value`, for an error message. The value itself may be a secret."""
    if isinstance(value, dict):
        return "an object"
    names = {list: "an array", str: "a string", bool: "a boolean", int: "a number", float: "a number"}
    return "null" if value is None else names.get(type(value), "a date or time")


def get_object(document: Any, keys: Sequence[str], path: str) -> dict[str, Any]:
    """Return the object at `keys` in the file `path`, or {} if there is none. Raises `UsageError` for another type."""
    value = get_nested(document, *keys)
    if not isinstance(value, dict | None):
        raise UsageError(f'{path}: "{keys[-1]}": expected an object, got {format_json_type(value)}')
    return value or {}


def normalize_key(key: object) -> str:
    """Return `key` in lowercase without separators, to compare spellings."""
    return re.sub(r"[\s_-]", "", str(key)).lower()


@functools.lru_cache(maxsize=256)
def _compile_globs(patterns: tuple[str, ...]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns))).match


def matches_any_glob(patterns: bool | Sequence[str], name: str) -> bool:
    """Return whether `name` matches one of the case-sensitive `patterns`. True matches all, and False none."""
    if isinstance(patterns, bool) or not patterns:
        return bool(patterns)
    return bool(_compile_globs(tuple(patterns))(name))


def remove_glob_prefix(pattern: str, prefix: str) -> list[str]:
    """Return globs that together match a non-empty name exactly if `pattern` matches `prefix` followed by that name.

    Only "*" and "?" can match characters of `prefix`. For "db_", "*_rm" gives ["*_rm", "rm"], and "mail_*" gives [].
    """
    remainders = {pattern}
    for character in prefix:
        # A leading "*" consumes the character and remains, or matches nothing and leaves it to the next element.
        unstarred = {each.lstrip("*") for each in remainders}
        remainders = {each for each in remainders if each.startswith("*")}
        remainders.update(each[1:] for each in unstarred if each.startswith((character, "?")))
    return sorted(filter(None, remainders))


# ======================================================================================================================
# Host profiles: each host's config format.
#
# `HOST_PROFILES` has one row for each host: where its files are, how it spells keys and variables, and where it keeps
# settings that apply to a server by name. What a row cannot express is in the host's `adapt_entry` function.
#
# A path in a row is a glob. It starts with <cfg> (the user's config root), <project>, <root>, ~ or $VARIABLE; with a
# letter, for the directory of the config file; or it is empty, for the config file itself.
#
# `ConfigFile` and `HostSettings` use a profile to read a host's file as the host would. The Install section also uses
# it to write entries back, and to find the restrictions that would stop applying if a server moved behind mcproxy.
# ======================================================================================================================

# ${SOURCE:NAME:-DEFAULT}, where the source and the default are optional.
# The lookahead reads ${env:-x} as the variable "env" with a default. A default may hold one more level of braces.
VARIABLE_RE = re.compile(r"\$\{(?:(env|input|file):(?!-))?([^{}]+?)(?::-((?:[^{}]|\{[^{}]*\})*))?\}")
COMMON_KEYS = ("command", "args", "env", "cwd", "url", "type", "headers")  # which every host has
SECRET_KEYWORDS = ("TOKEN", "SECRET", "PASSWORD", "KEY", "AUTH", "CREDENTIAL")

Settings = dict[str, Any]  # a server's entry under mcproxy's keys, with its variables not yet expanded


class TimeoutSetting(NamedTuple):
    """How a host writes the timeout of a call."""

    key: str = ""  # in a server's entry; "" if the host has none
    units_per_second: float = 0  # 1000 for milliseconds
    default_seconds: float = 0  # what the host applies to an entry without the key
    global_key: str = ""  # the dotted key that changes the default


class Source(NamedTuple):
    """The location of a host's setting."""

    path: str
    key: str = ""  # dotted; "*" is every member, and <project> is the project's path
    inner_key: str = ""  # within the JSON value of a row in a SQLite store


def _make_sources(paths: Iterable[str], *keys: str) -> tuple[Source, ...]:
    return tuple(Source(path, key) for path in paths for key in keys)


def _join_paths(directories: Iterable[str], *names: str) -> tuple[str, ...]:
    return tuple(f"{directory}/{name}" for directory in directories for name in names)


def _get_system_directories(linux: str, macos: str, windows: str) -> tuple[str, ...]:
    return f"<root>/etc/{linux}", f"<root>/Library/Application Support/{macos}", windows


class HostProfile(NamedTuple):
    """One host's config format."""

    # Files
    user_config_paths: tuple[str, ...] = ()  # the first that exists is the user's file
    project_config_paths: tuple[str, ...] = ()  # suffixes, after the project's directory
    path_suffixes: tuple[str, ...] = ()  # that identify its other files
    server_key_paths: tuple[str, ...] = ("mcpServers",)  # dotted keys of the objects that hold server entries

    # Entries
    key_aliases: Mapping[str, str] = {}  # from mcproxy's key to the host's, beyond COMMON_KEYS or spelled differently
    extra_keys: tuple[str, ...] = ()  # further keys that are translated, or that affect only the host's convenience
    required_stdio_fields: Mapping[str, object] = {}
    command_is_array: bool = False
    default_url_transport: str = ""
    timeout: TimeoutSetting = TimeoutSetting()
    adapt_entry: Callable[[Settings], None] | None = None  # edits normalized settings in place

    # Variables
    variable_syntax: str = "${%s}"  # "" if it has none; "$%s" if braces are optional
    builtin_variables: tuple[str, ...] = ()  # those of mcproxy's that it has too
    inherited_env: bool | list[str] = False  # the `inheritEnv` of its servers; ["*"] if that is not known
    default_env_names: tuple[str, ...] = ()  # that it passes to every server, if it forwards others by name
    dropped_env_names: tuple[str, ...] = ()  # globs that it removes from an entry's `env`

    # Settings outside the entries, which are translated to tool policy
    disabled_server_sources: tuple[Source, ...] = ()  # server names that are disabled; enabled, under "allowed"
    permission_sources: tuple[Source, ...] = ()  # rules on tools
    tool_prefix_format: str = ""  # how those rules start the name of a server's tool
    sanitizes_names: bool = False  # in that prefix, "_" replaces each invalid character of the server's name

    # Settings that only `install` reads
    policy_paths: tuple[str, ...] = ()  # files that may hold rules, hooks or agent definitions; see `iter_policy_rules`
    allow_list_sources: tuple[Source, ...] = ()  # where any value restricts all servers
    opaque_state_sources: tuple[Source, ...] = ()  # UI state, which is searched for the server's name
    approval_sources: tuple[Source, ...] = ()  # the approved names of a project's servers, or true for all
    has_unreadable_state: bool = False  # servers can be disabled where mcproxy cannot read
    has_unreadable_approvals: bool = False  # the same, for the approval of a project's servers

    def import_variables(self, text: str, directory: str) -> str:
        """Convert the host's variables in `text` to mcproxy's syntax, in which ${$} is a literal dollar sign.

        "$KEY" of Gemini becomes "${KEY}", and "{env:KEY}" of opencode "${KEY:-}". For a host that expands nothing,
        "${KEY}" becomes "${$}{KEY}". A relative path in opencode's {file:PATH} starts at `directory`.
        """
        if self.variable_syntax == "$%s":
            return re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", text)
        if not self.variable_syntax:
            return text.replace("${", "${$}{")
        if self.variable_syntax == "{env:%s}":
            text = re.sub(r"\$\{(?!env:|file:)", "${$}{", text)
            text = re.sub(r"\{env:(\w+)\}", r"${\1:-}", text)
            return re.sub(r"\{file:([^}]+)\}", lambda m: f"${{file:{resolve_relative_path(directory, m[1])}}}", text)
        return text

    def export_variables(self, text: str) -> str:
        """Convert mcproxy's plain environment variables in `text` to the host's syntax.

        ${$} and ${~} become the literal character. Any other variable, such as one with a non-empty default, is left as
        it is; `supports_variable` tells whether the host will expand it.
        """

        def export_variable(match: re.Match[str]) -> str:
            source, name, default = match.groups()
            if name in ("$", "~"):
                return name
            is_env_variable = source == "env" or (not source and name.isupper())
            if self.variable_syntax and is_env_variable and not default:
                return self.variable_syntax % name
            return match[0]

        return VARIABLE_RE.sub(export_variable, text)

    def supports_variable(self, variable: re.Match[str]) -> bool:
        """Return whether the host expands a match of `VARIABLE_RE` that `export_variables` has produced."""
        source, name, _ = variable.groups()
        return source == "env" or name in self.builtin_variables or (source != "file" and name.isupper())

    def export_setting(self, key: str, value: Any) -> tuple[str, Any] | None:
        """Return the host's key and value for one of mcproxy's, or None if the host has no equivalent.

        For Codex, ("disabled", True) gives ("enabled", False). A `value` of None stays None: the key is to be removed.
        """
        if key == "callTimeoutSeconds" and self.timeout.key:
            return self.timeout.key, value and round(value * self.timeout.units_per_second)
        if key not in COMMON_KEYS and key not in self.key_aliases:
            return None
        if key.endswith("Tools") and re.search(r"[*?[]", "".join(value or ())):  # hosts take names, not globs
            return None
        host_key = self.key_aliases.get(key, key)
        if host_key == "enabled" and value is not None:
            return host_key, not value
        return host_key, map_strings(value, self.export_variables)

    def format_command(self, program: str, args: list[str]) -> dict[str, Any]:
        """Return the members of an entry that state a command."""
        if self.command_is_array:
            return {"command": [program, *args]}
        return {"command": program, "args": args}


def _default_to_empty(text: str) -> str:
    """Make each environment variable in `text` expand to "" if it is unset."""
    return re.sub(r"\$\{((?:env:)?[A-Z_]\w*|env:\w+)\}", r"${\1:-}", text)


def _adapt_vscode_entry(settings: Settings) -> None:
    """VS Code expands an unset variable to "", and appends an entry's PATH to its own."""
    for key in settings.keys() & {"command", "args", "cwd", "env", "url", "headers"}:
        settings[key] = map_strings(settings[key], lambda text: re.sub(r"\$\{(env:\w+)\}", r"${\1:-}", text))
    search_path = get_nested(settings, "env", "PATH")
    if search_path and "${env:PATH" not in search_path:
        settings["env"]["PATH"] = f"${{env:PATH:-}}{os.pathsep}{search_path}"


def _adapt_gemini_entry(settings: Settings) -> None:
    """Gemini expands an unset variable to "" in `env` and `headers`, and reads "tool(arguments)" as "tool"."""
    for key in settings.keys() & {"env", "headers"}:
        settings[key] = map_strings(settings[key], _default_to_empty)
    if "includeTools" in settings:
        settings["includeTools"] = [name.partition("(")[0] for name in settings["includeTools"]]


EDITOR_VARIABLES = ("workspaceFolder", "workspaceFolderBasename", "userHome", "pathSeparator", "/")
VSCODE_STATE_DB_PATHS = _join_paths(("globalStorage", "profiles/*/globalStorage", "workspaceStorage/*"), "state.vscdb")

CLAUDE_CONFIG_PATHS = ("$CLAUDE_CONFIG_DIR/.claude.json", "~/.claude.json")
CLAUDE_SYSTEM_DIRECTORIES = _get_system_directories("claude-code", "ClaudeCode", "$PROGRAMFILES/ClaudeCode")
CLAUDE_DIRECTORIES = ("$CLAUDE_CONFIG_DIR", "~/.claude", "<project>/.claude")
CLAUDE_SETTINGS_PATHS = (
    *_join_paths(CLAUDE_DIRECTORIES, "settings.json", "settings.local.json", "remote-settings.json"),
    *_join_paths(CLAUDE_SYSTEM_DIRECTORIES, "managed-settings.json", "managed-settings.d/*.json"),
)
CLAUDE_AGENT_PATHS = _join_paths(
    (*CLAUDE_DIRECTORIES, *_join_paths(CLAUDE_SYSTEM_DIRECTORIES, ".claude"), "~/.claude/plugins/cache/*/*/*"),
    *("agents/**/*.md", "commands/**/*.md", "skills/*/SKILL.md", "hooks/hooks.json"),
)

GEMINI_USER_DIRECTORIES = ("$GEMINI_CLI_HOME/.gemini", "~/.gemini")
GEMINI_SYSTEM_DIRECTORIES = _get_system_directories("gemini-cli", "GeminiCli", "$PROGRAMDATA/gemini-cli")
GEMINI_DIRECTORIES = (*GEMINI_USER_DIRECTORIES, *GEMINI_SYSTEM_DIRECTORIES, "<project>/.gemini")
GEMINI_SETTINGS_PATHS = (
    "",
    "$GEMINI_CLI_SYSTEM_SETTINGS_PATH",
    "$GEMINI_CLI_SYSTEM_DEFAULTS_PATH",
    *_join_paths(GEMINI_DIRECTORIES, "settings.json", "system-defaults.json"),
)
GEMINI_WITHHELD_ENV_NAMES = (
    *(f"*{keyword}*" for keyword in (*SECRET_KEYWORDS, "PASSWD", "CREDS", "PRIVATE", "CERT")),
    *("CLIENT_ID", "DB_URI", "CONNECTION_STRING", "DATABASE_URL", "SLACK_WEBHOOK_URL", "TWILIO_ACCOUNT_SID"),
    *("AWS_DEFAULT_REGION", "AZURE_CLIENT_ID", "AZURE_TENANT_ID", "FIREBASE_PROJECT_ID"),
    *("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_ACCOUNT"),
)

COPILOT_DIRECTORIES = ("$COPILOT_HOME", "~/.copilot", "<project>/.github", "<project>/.github/copilot")
COPILOT_POLICY_PATHS = (
    *_join_paths(COPILOT_DIRECTORIES, "settings*.json", "config.json", "hooks/*.json", "agents/**/*.md"),
    *_join_paths(
        _get_system_directories("github-copilot", "GitHubCopilot", "$PROGRAMFILES/GitHubCopilot"),
        *("managed-settings.json", "policy.d/*.json"),
    ),
)

CODEX_SYSTEM_DIRECTORIES = ("<root>/etc/codex", "$PROGRAMDATA/OpenAI/Codex")
OPENCODE_DIRECTORIES = (
    *("$OPENCODE_CONFIG_DIR", "<cfg>/opencode", "~/.config/opencode", "~/.opencode", "<project>/.opencode"),
    *_get_system_directories("opencode", "opencode", "$PROGRAMDATA/opencode"),
)

HOST_PROFILES = {
    "mcproxy": HostProfile(),
    "claude-desktop": HostProfile(
        user_config_paths=(
            "$LOCALAPPDATA/Packages/Claude_*/LocalCache/Roaming/Claude/claude_desktop_config.json",
            "<cfg>/Claude/claude_desktop_config.json",
        ),
        path_suffixes=("/claude_desktop_config.json",),
        variable_syntax="",
        opaque_state_sources=(Source("mcp-user-tool-toggles.json", "owners"),),
        has_unreadable_state=True,
    ),
    "claude-code": HostProfile(
        user_config_paths=CLAUDE_CONFIG_PATHS,
        project_config_paths=("/.mcp.json",),
        path_suffixes=("/.claude.json", "/managed-mcp.json"),
        server_key_paths=("mcpServers", "projects.<project>.mcpServers"),
        extra_keys=("alwaysLoad",),
        timeout=TimeoutSetting("timeout", 1000, 100_000),
        inherited_env=True,
        disabled_server_sources=(
            *_make_sources(("", *CLAUDE_CONFIG_PATHS), "projects.<project>.disabledMcpServers"),
            *_make_sources(CLAUDE_CONFIG_PATHS, "projects.<project>.disabledMcpjsonServers"),
            *_make_sources(CLAUDE_SETTINGS_PATHS, "disabledMcpjsonServers"),
        ),
        permission_sources=_make_sources(CLAUDE_SETTINGS_PATHS, "permissions.deny", "permissions.ask"),
        tool_prefix_format="mcp__%s__",
        sanitizes_names=True,
        policy_paths=(*CLAUDE_SETTINGS_PATHS, *CLAUDE_AGENT_PATHS),
        allow_list_sources=_make_sources(_join_paths(CLAUDE_SYSTEM_DIRECTORIES, "managed-mcp.json"), ""),
        approval_sources=(
            *_make_sources(CLAUDE_SETTINGS_PATHS, "enabledMcpjsonServers", "enableAllProjectMcpServers"),
            *_make_sources(CLAUDE_CONFIG_PATHS, "projects.<project>.enabledMcpjsonServers"),
            *_make_sources(CLAUDE_CONFIG_PATHS, "projects.<project>.enableAllProjectMcpServers"),
        ),
    ),
    "cursor": HostProfile(
        user_config_paths=("~/.cursor/mcp.json",),
        project_config_paths=("/.cursor/mcp.json",),
        extra_keys=("envFile",),
        variable_syntax="${env:%s}",
        builtin_variables=EDITOR_VARIABLES,
        inherited_env=["*"],
        policy_paths=(
            *_join_paths(
                ("~/.cursor", "<project>/.cursor", *_get_system_directories("cursor", "Cursor", "$PROGRAMDATA/Cursor")),
                *("hooks.json", "permissions.json", "cli*.json", "agents/**/*.md"),
            ),
            *CLAUDE_SETTINGS_PATHS,
        ),
        opaque_state_sources=tuple(
            source
            for path in _join_paths(["<cfg>/Cursor/User"], *VSCODE_STATE_DB_PATHS)
            for source in (
                Source(path, "cursor/disabled*McpServers"),
                Source(path, "*.applicationUser", "mcpDisabledTools"),
            )
        ),
        has_unreadable_approvals=True,
    ),
    "vscode": HostProfile(
        user_config_paths=("<cfg>/Code/User/mcp.json",),
        project_config_paths=("/.vscode/mcp.json",),
        path_suffixes=("/User/mcp.json",),
        server_key_paths=("servers",),
        extra_keys=("dev", "envFile"),
        required_stdio_fields={"type": "stdio"},
        adapt_entry=_adapt_vscode_entry,
        variable_syntax="${env:%s}",
        builtin_variables=EDITOR_VARIABLES,
        inherited_env=True,
        policy_paths=(
            *_join_paths(("<cfg>/Code*/User", "<cfg>/Code*/User/profiles/*"), "settings.json", "prompts/*"),
            *_join_paths(["<project>"], ".vscode/settings.json", ".github/chatmodes/*.md", ".github/prompts/*.md"),
            "<root>/etc/vscode/policy.json",
            *COPILOT_POLICY_PATHS,
            *CLAUDE_SETTINGS_PATHS,
            *_join_paths(CLAUDE_DIRECTORIES, "agents/*.md"),
        ),
        opaque_state_sources=_make_sources(
            _join_paths(["<cfg>/Code*/User"], *VSCODE_STATE_DB_PATHS), "mcp.enablement", "chat/selectedTools"
        ),
        has_unreadable_approvals=True,
    ),
    "windsurf": HostProfile(
        user_config_paths=_join_paths(
            ("<cfg>/devin", "~/.config/devin", "~/.codeium/windsurf", "~/.codeium"), "mcp_config.json"
        ),
        project_config_paths=("/.devin/mcp_config.json", "/.devin/mcp_config.local.json"),
        key_aliases={"url": "serverUrl", "disabled": "disabled", "excludeTools": "disabledTools"},
        variable_syntax="${env:%s}",
        inherited_env=["*"],
        policy_paths=_join_paths(
            (
                *("<cfg>/devin", "~/.config/devin", "~/.codeium/windsurf", "~/.codeium"),
                *("<project>/.windsurf", "<project>/.devin"),
                *_get_system_directories("windsurf", "Windsurf", "$PROGRAMDATA/Windsurf"),
            ),
            *("hooks*.json", "config*.json"),
        ),
    ),
    "zed": HostProfile(
        user_config_paths=("<cfg>/zed/settings.json", "~/.config/zed/settings.json"),
        project_config_paths=("/.zed/settings.json",),
        path_suffixes=("/zed/settings.json",),
        server_key_paths=("context_servers",),
        key_aliases={"disabled": "enabled"},
        extra_keys=("source",),
        timeout=TimeoutSetting("timeout", 1, 60, "context_server_timeout"),
        variable_syntax="",
        inherited_env=True,
        permission_sources=_make_sources([""], "agent.tool_permissions.tools", "agent.profiles.*.context_servers"),
        tool_prefix_format="mcp:%s:",
        policy_paths=("", *_join_paths(("<cfg>/zed", "~/.config/zed", "<project>/.zed"), "*settings.json")),
    ),
    "gemini": HostProfile(
        user_config_paths=_join_paths(GEMINI_USER_DIRECTORIES, "settings.json"),
        project_config_paths=("/.gemini/settings.json",),
        path_suffixes=("/gemini-cli/settings.json", "/GeminiCli/settings.json"),
        key_aliases={"includeTools": "includeTools", "excludeTools": "excludeTools"},
        timeout=TimeoutSetting("timeout", 1000, 600),
        adapt_entry=_adapt_gemini_entry,
        variable_syntax="$%s",
        inherited_env=["*", *(f"!{name}" for name in GEMINI_WITHHELD_ENV_NAMES)],
        dropped_env_names=(
            *("NODE_OPTIONS", "NODE_CLI_FLAGS", "_FORCE_NODE_OPTIONS", "NODE_PATH", "ELECTRON_RUN_AS_NODE"),
            *("PYTHONPATH", "PYTHONSTARTUP", "RUBYOPT", "RUBYLIB", "PERL5*", "LD_*", "DYLD_*", "BASH_ENV", "ENV"),
            *("JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "CLASSPATH", "DOTNET_STARTUP_HOOKS", "CORECLR_*"),
        ),
        disabled_server_sources=(
            *_make_sources(GEMINI_SETTINGS_PATHS, "mcp.allowed", "mcp.excluded"),
            *_make_sources(_join_paths(GEMINI_USER_DIRECTORIES, "mcp-server-enablement.json"), ""),
        ),
        permission_sources=(
            *_make_sources(GEMINI_SETTINGS_PATHS, "tools.exclude"),
            *_make_sources(_join_paths(GEMINI_DIRECTORIES, "policies/*.toml"), "rule"),
        ),
        tool_prefix_format="mcp_%s_",
        policy_paths=(
            *GEMINI_SETTINGS_PATHS,
            *_join_paths(
                (*GEMINI_DIRECTORIES, *_join_paths(GEMINI_USER_DIRECTORIES, "extensions/*")),
                *("policies/*.toml", "agents/**/*.md", "hooks/hooks.json", "gemini-extension.json"),
            ),
        ),
        allow_list_sources=_make_sources(GEMINI_SETTINGS_PATHS, "admin.mcp.config"),
    ),
    "cline": HostProfile(
        user_config_paths=(
            "$CLINE_MCP_SETTINGS_PATH",
            *_join_paths(("$CLINE_DATA_DIR", "$CLINE_DIR/data", "~/.cline/data"), "settings/cline_mcp_settings.json"),
            "<cfg>/Code/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json",
        ),
        path_suffixes=("/cline_mcp_settings.json",),
        key_aliases={"disabled": "disabled"},
        default_url_transport="sse",
        timeout=TimeoutSetting("timeout", 1, 60),
        variable_syntax="${env:%s}",
        policy_paths=(
            "global-settings.json",
            *_join_paths(
                ("$CLINE_DIR", "~/.cline", "<project>/.cline", "<project>/.clinerules", "~/Documents/Cline"),
                *("[Hh]ooks/*", "[Aa]gents/*", "[Pp]lugins/*"),
            ),
        ),
    ),
    "roo": HostProfile(
        user_config_paths=("<cfg>/Code/User/globalStorage/rooveterinaryinc.roo-cline/settings/mcp_settings.json",),
        project_config_paths=("/.roo/mcp.json",),
        path_suffixes=("/mcp_settings.json",),
        key_aliases={"disabled": "disabled", "excludeTools": "disabledTools"},
        extra_keys=("watchPaths",),
        timeout=TimeoutSetting("timeout", 1, 60),
        variable_syntax="${env:%s}",
        builtin_variables=("workspaceFolder",),
        policy_paths=("custom_modes.*", "<project>/.roomodes"),
    ),
    "opencode": HostProfile(
        user_config_paths=("$OPENCODE_CONFIG", "<cfg>/opencode/opencode.json*", "~/.config/opencode/opencode.json*"),
        project_config_paths=("/opencode.json", "/opencode.jsonc"),
        server_key_paths=("mcp", "mcp.servers"),
        key_aliases={"env": "environment", "disabled": "enabled"},
        extra_keys=("codemode", "disabled"),
        required_stdio_fields={"type": "local"},
        command_is_array=True,
        timeout=TimeoutSetting("timeout", 1000, 60, "experimental.mcp_timeout"),
        variable_syntax="{env:%s}",
        inherited_env=True,
        permission_sources=_make_sources([""], "tools", "permission", "agent.*.tools", "agent.*.permission"),
        tool_prefix_format="%s_",
        sanitizes_names=True,
        policy_paths=(
            *("", "$OPENCODE_CONFIG", "<project>/opencode.json*"),
            *_join_paths(OPENCODE_DIRECTORIES, "opencode.json*", "config.json", "agent*/**/*.md", "mode*/*.md"),
            *_join_paths(OPENCODE_DIRECTORIES, "plugin*/*.[jt]s"),
        ),
    ),
    "copilot": HostProfile(
        user_config_paths=("$COPILOT_HOME/mcp-config.json", "~/.copilot/mcp-config.json"),
        project_config_paths=("/.github/mcp.json",),
        path_suffixes=("/.copilot/mcp-config.json",),
        key_aliases={"includeTools": "tools"},
        extra_keys=("deferTools", "disableToolCache"),
        required_stdio_fields={"type": "local", "tools": ["*"]},
        timeout=TimeoutSetting("timeout", 1000, 180),
        variable_syntax="$%s",
        inherited_env=True,
        disabled_server_sources=_make_sources(
            ("settings.json", "config.json", "<project>/.github/copilot/settings*.json"), "disabledMcpServers"
        ),
        policy_paths=(*COPILOT_POLICY_PATHS, "<project>/.claude/settings*.json"),
    ),
    "lmstudio": HostProfile(
        user_config_paths=("~/.lmstudio/mcp.json", "~/.cache/lm-studio/mcp.json"),
        path_suffixes=("/.lmstudio/mcp.json", "/lm-studio/mcp.json"),
        variable_syntax="",
        inherited_env=["*"],
        opaque_state_sources=(Source("conversations/**/*.conversation.json", "disabledPluginTools"),),
        has_unreadable_state=True,
    ),
    "kiro": HostProfile(
        user_config_paths=("~/.kiro/settings/mcp.json",),
        project_config_paths=("/.kiro/settings/mcp.json",),
        key_aliases={"disabled": "disabled", "excludeTools": "disabledTools"},
        inherited_env=["*"],
        policy_paths=_join_paths(
            ("$KIRO_HOME", "~/.kiro", "<project>/.kiro"),
            *("settings/permissions.yaml", "workspace-roots/*/permissions.yaml", "agents/*", "hooks/*"),
        ),
    ),
    "codex": HostProfile(
        user_config_paths=("$CODEX_HOME/config.toml", "~/.codex/config.toml"),
        project_config_paths=("/.codex/config.toml",),
        server_key_paths=("mcp_servers",),
        key_aliases={
            "headers": "http_headers",
            "inheritEnv": "env_vars",
            "disabled": "enabled",
            "includeTools": "enabled_tools",
            "excludeTools": "disabled_tools",
            "startTimeoutSeconds": "startup_timeout_sec",
        },
        extra_keys=("required", "supports_parallel_tool_calls", "startup_readiness", "tool_input_schema_max_bytes"),
        timeout=TimeoutSetting("tool_timeout_sec", 1, 300),
        variable_syntax="",
        default_env_names=("HOME", "LOGNAME", "PATH", "SHELL", "USER", "LANG", "LC_ALL", "TERM", "TMPDIR", "TZ"),
        tool_prefix_format="mcp__%s__",
        sanitizes_names=True,
        policy_paths=(
            "",
            *_join_paths(
                ("$CODEX_HOME", "~/.codex", "<project>/.codex", *CODEX_SYSTEM_DIRECTORIES),
                *("*.toml", "hooks.json", "agents/*.toml"),
            ),
        ),
        allow_list_sources=_make_sources(_join_paths(CODEX_SYSTEM_DIRECTORIES, "requirements.toml"), "mcp_servers"),
    ),
}


def find_files(pattern: str, project_directory: str = "") -> list[str]:
    """Return the files that a path in a profile matches.

    The result is sorted. It is empty if `pattern` starts with an unset $VARIABLE, or with <project> while
    `project_directory` is "". `HostSettings.find_paths` handles the paths that are relative to a config file.
    """
    roots = {
        "<cfg>": get_user_directory("config"),
        "<project>": project_directory,
        "<root>": os.environ.get("MCPROXY_ROOT") or os.sep,
        "~": os.path.expanduser("~"),
    }
    first, slash, remainder = pattern.partition("/")
    if first.startswith("$"):
        root = os.environ.get(first[1:], "")
    else:
        root = roots.get(first, first or "/")
    if not root:
        return []
    paths = glob.glob(glob.escape(root) + slash + remainder, recursive=True)
    return sorted(map(os.path.normpath, paths))


def detect_host(path: str, document: Mapping[str, Any]) -> str:
    """Return the name of the profile for a config file: by its path, else by its top-level keys."""
    # A file with "mcpServers" is not in the format of a host that lacks that key, wherever the file is.
    candidates = {
        name: profile
        for name, profile in HOST_PROFILES.items()
        if "mcpServers" not in document or "mcpServers" in profile.server_key_paths
    }
    comparable_path = path.replace("\\", "/").lower()
    for name, profile in candidates.items():
        if any(comparable_path.endswith(end.lower()) for end in profile.project_config_paths + profile.path_suffixes):
            return name
    for name, profile in candidates.items():
        if any(_is_same_config_path(path, pattern) for pattern in profile.user_config_paths):
            return name
    # VS Code's settings and opencode both use "mcp.servers"; the types "local" and "remote" are opencode's.
    nested_types = find_nested(document, "mcp", "servers", "*", "type")
    is_vscode_settings = (
        get_nested(document, "mcp", "servers") and "local" not in nested_types and "remote" not in nested_types
    )
    if is_vscode_settings or "mcp.servers" in document:
        return "vscode"
    # The first row wins, so "mcpServers" at an unknown path is read as mcproxy's own format.
    for name, profile in HOST_PROFILES.items():
        if profile.server_key_paths[0] in document:
            return name
    return "mcproxy"


def _is_same_config_path(path: str, pattern: str) -> bool:
    """Return whether `path` is one of the files that a profile's `pattern` matches."""
    # Comparing the names first spares most launches a search of the file system.
    name = pattern.rpartition("/")[2]
    return (name.startswith("$") or name.rstrip("*") in path) and path in find_files(pattern)


def split_key_path(dotted_key: str, project_directory: str = "") -> list[str]:
    """Return the keys that a dotted key in a profile stands for.

    <project> is replaced after the split, because the directory's path may contain dots.
    """
    project_key = project_directory.replace("\\", "/")
    return [project_key if key == "<project>" else key for key in dotted_key.split(".") if key]


# ======================================================================================================================
# Config: validation, variables and merging.
#
# An entry passes through three forms:
#
#     raw entry -> ConfigFile.normalize_entry -> Settings -> build_server_config -> ServerConfig
#     as written   host's keys and rules         canonical   variables, paths       frozen
#
# `Config.load` does this for every entry of every file, and merges `defaults` in between. An invalid entry fails only
# its own server, through `ServerConfig.config_error`.
#
# To add a key:
#
# 1. Add a row to `KEY_VALIDATORS`, and a field to `ServerConfig` that is named as the key in snake_case.
# 2. Add it to the first of these that fits, if any: `INTERPOLATED_KEYS`, `PROXY_ONLY_KEYS`, `NON_POLICY_KEYS`.
# 3. If a change must restart the server, add it to `get_restart_key`. Otherwise read it from `server.config` at each
#    use, so that a reload applies it. Every request to a server passes through `Forwarder.try_forward`.
# 4. If it affects how a local process starts, add it to the registration in `SharedServerTransport._connect`.
# 5. Describe it in docs/config.md.
# ======================================================================================================================


class ToolNaming(NamedTuple):
    """The fields of `ServerConfig` that determine its tools' public names."""

    prefix: str
    tool_overrides: Mapping[str, Mapping[str, str]]


class ServerConfig(NamedTuple):
    """One server's validated config, with its variables expanded.

    A reload creates new instances; do not mutate the mappings and lists, whose defaults all instances share.
    docs/config.md describes the keys. For a numeric limit or timeout, 0 means none.

    Test `disabled` and `config_error` first: if either is set, the entry's other keys, except `prefix`, are not loaded,
    and their fields hold the defaults.
    """

    name: str

    # One field for each config key.
    command: str = ""
    args: Sequence[str] = ()
    cwd: str = ""
    env: Mapping[str, str | None] = {}  # with the variables of `envFile`; None removes an inherited variable
    inherit_env: bool | Sequence[str] = False
    url: str = ""
    type: str = ""  # "http", "sse" or "ws"; "" to detect it
    headers: Mapping[str, str] = {}
    ca_file: str = ""
    oauth: Any = {}  # the keys of `OAUTH_KEY_VALIDATORS`, or False for no login
    disabled: bool = False
    prefix: str = ""
    include_tools: Sequence[str] = ("*",)
    exclude_tools: Sequence[str] = ()
    read_only: bool = False
    tool_overrides: Mapping[str, Mapping[str, str]] = {}
    confirm: bool | Sequence[str] = False
    pin: bool = False
    always_list: bool | Sequence[str] = False
    description: str = ""
    max_result_chars: int = 0
    lazy: bool = False
    shared: bool | None = None  # None: only with other hosts of --listen
    idle_seconds: float = 0
    start_timeout_seconds: float = 120
    call_timeout_seconds: float = 0

    # Derived while loading.
    extra_include_tools: Sequence[Sequence[str]] = ()  # from later files; a tool must match each list
    earlier_namings: Sequence[ToolNaming] = ()  # that overlays replaced; `exclude_tools` and `confirm` match them too
    secrets: tuple[str, ...] = ()  # to redact; see `extract_secrets`
    cli_args: Sequence[str] = ()  # the flags that lead to this config
    fingerprint: str = ""  # replaces the computed one; see `get_server_fingerprint`
    config_error: str = ""  # why the server cannot start
    policy_error: str = ""  # why a running server's tools are withheld after an invalid edit
    policy_hash: str = ""  # of the keys that may restrict access; "" if they could not be read

    def get_transport_type(self) -> str:
        """Return "stdio", "http", "sse" or "ws". A server without a `type` may turn out to be "sse"."""
        if self.command:
            return "stdio"
        if self.url.lower().startswith("ws"):
            return "ws"
        return self.url and (self.type or "http")

    def get_restart_key(self) -> object:
        """Return the values whose change restarts the server. All other keys apply while it runs."""
        local = (self.command, self.args, self.cwd, self.env, self.inherit_env, bool(self.shared))
        remote = (self.url, self.type, self.headers, self.ca_file, self.oauth)
        return self.name, self.config_error, local, remote

    def format_cli_command(self, subcommand: str) -> str:
        """Return the command line that runs `subcommand` on this server."""
        return format_command_line([sys.executable, os.path.abspath(__file__), subcommand, self.name, *self.cli_args])


def format_command_line(argv: Sequence[str]) -> str:
    """Return `argv` quoted for this platform's shell."""
    if IS_WINDOWS:
        return subprocess.list2cmdline(argv)
    return shlex.join(argv)


# --- Keys -------------------------------------------------------------------------------------------------------------


class Validator(NamedTuple):
    """The values that a key accepts."""

    description: str  # follows "expected" in an error message
    is_valid: Callable[[Any], bool]


def _is_tool_override(value: object) -> bool:
    return isinstance(value, dict) and set(value) <= {"name", "description"} and is_string_list(list(value.values()))


STRING = Validator("a string", lambda value: isinstance(value, str))
BOOLEAN = Validator("true or false, without quotes", lambda value: isinstance(value, bool))
GLOBS = Validator('a list of names or globs, such as ["get_*"]', is_string_list)
BOOLEAN_OR_GLOBS = Validator(
    "true, false or a list of names or globs", lambda value: isinstance(value, bool) or is_string_list(value)
)
# The exact type is tested because `bool` is a subclass of `int`. The upper bound also rejects Infinity and NaN.
SECONDS = Validator("a number of seconds above 0", lambda value: type(value) in (int, float) and 0 < value < 1e9)
NUMBER = Validator("a number, without quotes", lambda value: type(value) in (int, float) and value < 1e9)
STRING_MAP = Validator(
    "an object from names to strings", lambda value: is_dict_of(value, lambda child: isinstance(child, str | None))
)

KEY_VALIDATORS = {
    "command": STRING,
    "args": Validator('a list with one string for each argument, such as ["-y", "name"]', is_string_list),
    "cwd": STRING,
    "env": STRING_MAP,
    "envFile": STRING,
    "inheritEnv": BOOLEAN_OR_GLOBS,
    "url": STRING,
    "type": STRING,
    "headers": STRING_MAP,
    "caFile": STRING,
    "oauth": Validator("an object or false", lambda value: value is False or isinstance(value, dict)),
    "disabled": BOOLEAN,
    "prefix": STRING,
    "includeTools": GLOBS,
    "excludeTools": GLOBS,
    "readOnly": BOOLEAN,
    "toolOverrides": Validator(
        'an object such as {"tool": {"name": "...", "description": "..."}}',
        lambda value: is_dict_of(value, _is_tool_override),
    ),
    "confirm": BOOLEAN_OR_GLOBS,
    "pin": BOOLEAN,
    "alwaysList": BOOLEAN_OR_GLOBS,
    "description": STRING,
    "maxResultChars": Validator("an integer of at least 200", lambda value: type(value) is int and value >= 200),
    "lazy": BOOLEAN,
    "shared": BOOLEAN,
    "idleSeconds": SECONDS,
    "startTimeoutSeconds": SECONDS,
    "callTimeoutSeconds": SECONDS,
}
# Keys whose values may hold variables.
INTERPOLATED_KEYS = {"command", "args", "cwd", "env", "envFile", "url", "headers", "caFile", "oauth"}
# Keys that `uninstall` discards, because a host does not need them.
PROXY_ONLY_KEYS = {"lazy", "shared", "idleSeconds", "alwaysList", "description", "maxResultChars"}
# Keys that are not tool policy. An invalid edit that changes any other key withholds the server's tools.
NON_POLICY_KEYS = (
    INTERPOLATED_KEYS | PROXY_ONLY_KEYS | {"inheritEnv", "type", "startTimeoutSeconds", "callTimeoutSeconds"}
)

OAUTH_KEY_VALIDATORS = {
    "clientId": STRING,
    "clientSecret": STRING,
    "clientMetadataUrl": STRING,
    "scopes": Validator("a string or a list of strings", lambda value: isinstance(value, str) or is_string_list(value)),
    "callbackPort": Validator("a port number", lambda value: type(value) in (int, str)),
    "redirectUri": STRING,
    "grant": STRING,
    "issuer": STRING,
    "resource": Validator("a string or false", lambda value: value is False or isinstance(value, str)),
    "assumePkce": BOOLEAN,
    "authorizationParams": Validator("an object from names to strings", lambda v: is_dict_of(v, STRING.is_valid)),
    "authorizationUrl": STRING,
    "tokenUrl": STRING,
}

# Keys of hosts that have no single equivalent, and that `normalize_keys` reads in any file.
HOST_KEY_VALIDATORS = {
    "startup_timeout_ms": NUMBER,
    "tool_timeout_sec": NUMBER,
    "env_http_headers": Validator("an object from headers to variable names", lambda v: is_dict_of(v, STRING.is_valid)),
    "bearer_token_env_var": STRING,
    "default_tools_approval_mode": STRING,
    "auth": Validator("an object or a string", lambda value: isinstance(value, dict | str)),
    "scopes": OAUTH_KEY_VALIDATORS["scopes"],
}

# Every host's aliases are understood in every file, so that a pasted entry keeps its filter.
CANONICAL_KEYS = {alias: key for profile in HOST_PROFILES.values() for key, alias in profile.key_aliases.items()}
CANONICAL_KEYS.update(httpUrl="url", transportType="type", path="command")
TRANSPORT_ALIASES = {"http": "http", "streamablehttp": "http", "sse": "sse", "ws": "ws", "websocket": "ws"}

# Keys that request something that only the host can provide.
UNSUPPORTED_HOST_KEYS = {
    "sandboxEnabled": "a sandbox",
    "headersHelper": "headers from a helper command",
    "http_headers_helper": "headers from a helper command",
    "authProviderType": "a login that the host makes",
    "environment_id": "one of the host's environments",
    "remote": "the host's remote machine",
}

# A misspelled key must not disable tool policy. This maps each spelling that is checked to the key to suggest.
TYPO_CANDIDATES = {
    **{key: key for key in (*KEY_VALIDATORS, *CANONICAL_KEYS) if key not in ("tools", "path")},
    **dict.fromkeys(("include", "allowedTools"), "includeTools"),
    **dict.fromkeys(("exclude", "blockedTools"), "excludeTools"),
    "pinned": "pin",
    "confirmTools": "confirm",
}
TYPO_CHECK_EXEMPT_KEYS = ("transport", "timeout", "env_keys")  # hosts' keys that the typo check must accept


def validate_value(key_path: str, value: object, validator: Validator) -> None:
    """Raise `UsageError` unless `validator` accepts `value` and its strings are valid."""
    if not validator.is_valid(value):
        actual = format_json_type(value)
        if type(value) in (int, float):
            actual += f" ({value})"
        raise UsageError(f"{key_path}: expected {validator.description}, got {actual}")
    map_strings(value, functools.partial(validate_string, key_path))


def validate_string(location: str, text: str) -> str:
    """Return `text`, or raise `UsageError` if its encoding or its backslashes were misread."""
    if re.search(r"[\ud800-\udfff]", text):
        raise UsageError(f"{location}: a value has bytes that are not UTF-8; save the file as UTF-8")
    # A drive letter, then a control character: "C:\new" and "--dir=C:\temp" are valid JSON, but not the intended path.
    if re.match(r"(?:-[\w-]+=)?[A-Za-z]:(?:\\.*)?[\t\n\r\f\x08]", text):
        raise UsageError(rf"{location}: a single \ was read as \t, \n or the like; {WINDOWS_PATH_HINT}")
    return text


def reject_misspelled_key(key: str, candidates: Mapping[str, str]) -> None:
    """Raise `UsageError` if `key` resembles a key of `candidates`, whose values are the keys to suggest."""
    suggestions = {normalize_key(spelling): suggestion for spelling, suggestion in candidates.items()}
    close_matches = difflib.get_close_matches(normalize_key(key), suggestions, 1, 0.8)
    if close_matches and key not in TYPO_CHECK_EXEMPT_KEYS:
        raise UsageError(f'unknown key "{key}"; did you mean "{suggestions[close_matches[0]]}"?')


def flatten_entry(raw_entry: Any, key_path: str) -> dict[str, Any]:
    """Return an entry's members that are not null, with those that Cline and Zed may nest moved to the top."""
    if not isinstance(raw_entry, dict):
        actual = format_json_type(raw_entry)
        raise UsageError(f'{key_path}: expected an object with a "command" or a "url", got {actual}')
    duplicates = get_duplicate_keys(raw_entry)
    if duplicates:
        raise UsageError(f'{key_path}: "{duplicates[0]}" appears twice; keep one')
    members = dict(raw_entry)
    for key in ("transport", "command"):
        if isinstance(members.get(key), dict):
            members.update(members.pop(key))
    return {key: value for key, value in members.items() if value is not None}


def normalize_keys(raw_entry: Any, host: str, key_path: str) -> Settings:
    """Validate an entry and return it under mcproxy's keys. `key_path` locates it in error messages.

    A key that mcproxy does not know is ignored, unless it resembles a known one or requests something that only the
    host can provide. Raises `UsageError`.

    For opencode, {"command": ["npx", "x"], "enabled": false, "timeout": 5000} gives
    {"command": "npx", "args": ["x"], "disabled": True, "callTimeoutSeconds": 5.0}.
    """
    members = flatten_entry(raw_entry, key_path)
    settings: Settings = {}
    for key, value in members.items():
        canonical_key = CANONICAL_KEYS.get(key, key)
        if key == "tools" and not _is_tool_filter(value, host):
            canonical_key = key
        if canonical_key not in KEY_VALIDATORS:
            _validate_host_key(key, value, host, key_path)
            continue
        if canonical_key == "command" and value and isinstance(value, list):
            value = value[0]
        value = _coerce_value(canonical_key, value)
        validate_value(f"{key_path}.{key}", value, KEY_VALIDATORS[canonical_key])
        if canonical_key == "disabled":
            # An entry may have both "disabled" and "enabled"; either can disable it.
            is_disabled = not value if key == "enabled" else value
            value = settings.get("disabled", False) or is_disabled
        elif canonical_key in settings:
            raise UsageError(f'{key_path}: "{key}" and "{canonical_key}" mean the same; keep one')
        settings[canonical_key] = value

    if isinstance(members.get("command"), list):
        args = _coerce_value("args", members["command"][1:])
        validate_value(f"{key_path}.command", args, KEY_VALIDATORS["args"])
        settings["args"] = args + settings.get("args", [])
    _normalize_transport_type(settings, members, HOST_PROFILES[host], key_path)
    for key, seconds in _extract_timeouts(members, HOST_PROFILES[host].timeout, key_path):
        settings.setdefault(key, seconds)
    settings["oauth"] = _extract_oauth_config(members, key_path)
    return {key: value for key, value in settings.items() if value != {}}


def _is_tool_filter(value: object, host: str) -> bool:
    """Return whether `tools` is a filter, as in Copilot. In Codex it holds approval modes; others ignore it."""
    return host == "copilot" or (host == "mcproxy" and not isinstance(value, dict))


def _coerce_value(key: str, value: Any) -> Any:
    """Convert the other forms in which a value is commonly written."""

    def coerce_scalar(scalar: object) -> object:
        return json.dumps(scalar) if isinstance(scalar, int | float) else scalar

    if key == "args" and isinstance(value, list):
        return list(map(coerce_scalar, value))
    if key in ("env", "headers") and isinstance(value, dict):
        return {name.strip(): coerce_scalar(child) for name, child in value.items()}
    if key == "inheritEnv" and isinstance(value, list):  # Codex also writes {"name": ..., "source": "local"}
        return [get_nested(item, "name") or item for item in value if get_nested(item, "source") != "remote"]
    return value


def _validate_host_key(key: str, value: object, host: str, key_path: str) -> None:
    """Raise `UsageError` for a key of no equivalent that cannot safely be ignored."""
    # "dynamic_discovery" is the value of Gemini's "authProviderType" that selects standard OAuth.
    if key in UNSUPPORTED_HOST_KEYS and value and value != "dynamic_discovery":
        feature = UNSUPPORTED_HOST_KEYS[key]
        raise UsageError(f'"{key}" asks for {feature}, which mcproxy cannot provide; leave this server in the host')
    if key in HOST_KEY_VALIDATORS:
        validate_value(f"{key_path}.{key}", value, HOST_KEY_VALIDATORS[key])
        return
    reject_misspelled_key(key, TYPO_CANDIDATES)
    # A key such as "denyTools" resembles no known key, but ignoring it would expose the tools that it names.
    if host == "mcproxy" and "tool" in key.lower() and isinstance(value, list | dict):
        raise UsageError(f'"{key}" is not understood in that form; did you mean "includeTools" or "excludeTools"?')


def _normalize_transport_type(settings: Settings, members: Mapping[str, Any], profile: HostProfile, path: str) -> None:
    """Set "type" to "http", "sse" or "ws", or remove it if the transport is local or is to be detected."""
    default = "http" if "httpUrl" in members else profile.default_url_transport
    transport_type = settings.pop("type", default)
    if "url" not in settings or transport_type in ("", "remote"):
        return
    if normalize_key(transport_type) not in TRANSPORT_ALIASES:
        raise UsageError(f'{path}.type: expected "http", "sse" or "ws" beside a "url", got "{transport_type}"')
    settings["type"] = TRANSPORT_ALIASES[normalize_key(transport_type)]


def _extract_timeouts(members: Mapping[str, Any], timeout: TimeoutSetting, path: str) -> Iterator[tuple[str, float]]:
    """Yield mcproxy's key and the seconds for each timeout that a host's keys state."""
    call_timeout = members.get(timeout.key)
    if isinstance(call_timeout, dict):  # opencode's newer form
        call_timeout = call_timeout.get("execution")
    if call_timeout is not None:
        validate_value(f"{path}.{timeout.key}", call_timeout, NUMBER)
    for key, amount, units_per_second in (
        ("callTimeoutSeconds", call_timeout, timeout.units_per_second),
        ("callTimeoutSeconds", members.get("tool_timeout_sec"), 1),
        ("startTimeoutSeconds", members.get("startup_timeout_ms"), 1000),
    ):
        if amount is not None and amount >= units_per_second:  # hosts ignore a timeout of under a second
            yield key, amount / units_per_second


def _extract_oauth_config(members: Mapping[str, Any], key_path: str) -> object:
    """Return the OAuth settings, which hosts put under "auth" or "oauth", in any case and with any separators.

    The result is False for `"oauth": false`, else a dict. Unlike an entry's unknown key, an unknown member with a
    truthy value raises `UsageError`, unless it is in `OAUTH_HOST_STATE_KEYS`.
    """
    if members.get("oauth") is False:
        return False
    canonical_keys = {normalize_key(key): key for key in OAUTH_KEY_VALIDATORS}
    canonical_keys["scope"] = "scopes"
    oauth = {}
    if "scopes" in members:
        oauth["scopes"] = members["scopes"]
    for section in ("auth", "oauth"):
        if not isinstance(members.get(section), dict):
            continue
        for key, value in members[section].items():
            canonical_key = canonical_keys.get(normalize_key(key))
            if canonical_key and value is not None:
                validate_value(f"{key_path}.{section}.{key}", value, OAUTH_KEY_VALIDATORS[canonical_key])
                oauth[canonical_key] = value
            elif value and key not in OAUTH_HOST_STATE_KEYS:
                hint = format_suggestion(key, OAUTH_KEY_VALIDATORS) or "; remove the key"
                raise UsageError(f"{key_path}.{section}.{key}: mcproxy does not support this OAuth setting{hint}")
    return oauth


# Members of "oauth" in which a host enables or records its own login.
OAUTH_HOST_STATE_KEYS = ("enabled", "tokens", "clientInformation", "codeVerifier", "discoveryState", "redirectUrl")


def _extract_env_headers(members: Mapping[str, Any], static_headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers whose variables Codex's keys name. An unset variable leaves the static header, or none."""
    headers = {}
    for header, name in members.get("env_http_headers", {}).items():
        headers[header] = f"${{{name}:-{static_headers.get(header) or ''}}}"
    if members.get("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{members['bearer_token_env_var']}}}"
    return headers


def extract_approval_rules(members: Mapping[str, Any]) -> list[str]:
    """Return globs for the tools that Codex asks about. An unknown approval mode counts as asking."""
    modes = {"*": members.get("default_tools_approval_mode", "auto")}
    if isinstance(members.get("tools"), dict):
        for tool, tool_settings in members["tools"].items():
            modes[tool] = get_nested(tool_settings, "approval_mode") or "auto"
    return [tool for tool, mode in modes.items() if mode not in ("auto", "approve")]


def _prefix_relative_paths(settings: Settings, base: str, keys: Iterable[str]) -> None:
    """Put `base` before each relative path under `keys`."""
    for key in keys:
        # A path that starts with ~ or a variable is left alone, because it may expand to an absolute one.
        if key in settings and not re.match(r"[/\\~$]|[A-Za-z]:", settings[key]):
            settings[key] = base + settings[key]


def remove_noop_filters(settings: Mapping[str, Any]) -> Settings:
    """Drop the filters that hosts write by default, so that they do not replace one in "defaults"."""
    noop_filters: list[object] = [("excludeTools", []), ("includeTools", ["*"])]
    return dict(item for item in settings.items() if item not in noop_filters)


def merge_settings(base: Mapping[str, Any], override: Mapping[str, Any]) -> Settings:
    """Return `base` updated with `override`.

    `env` and `headers` merge by name. Non-empty `excludeTools` and `confirm` lists are concatenated. A `confirm` of
    true outranks a list. An empty list or false in `override` replaces the base value, which discards a default.
    """
    merged = {**base, **override}
    for key in base.keys() & override.keys():
        if key in ("env", "headers"):
            merged[key] = {**base[key], **override[key]}
        elif key in ("excludeTools", "confirm") and base[key] and override[key] and override[key] is not True:
            merged[key] = base[key] is True or base[key] + override[key]
    return merged


def is_server_entry(value: object) -> bool:
    """Return whether a raw value states how to start or reach a server."""
    if not isinstance(value, dict):
        return False
    return any(key == "transport" or CANONICAL_KEYS.get(key, key) in ("command", "url") for key in value)


# --- Files ------------------------------------------------------------------------------------------------------------
#
# A `ConfigFile` finds the entries in one document and normalizes them. For a host's file, `HostSettings` adds the
# restrictions that the host keeps outside the entries. The host applies those by server name, so they would stop
# matching once it sees only mcproxy. Both read through one `FileReader`, which is how a reload learns what to poll.

# Every dotted key under which some host keeps servers, and the flat key of VS Code's settings.
SERVER_KEY_PATHS = (
    *(["mcpServers"], ["servers"], ["mcp", "servers"], ["mcp.servers"]),
    *(["mcp"], ["mcp_servers"], ["context_servers"]),
)


class FileReader:
    """Reads the files that a config depends on, and records their signatures to detect edits.

    A file stays watched once it has been read, even if the read failed, so that creating it triggers a reload.
    """

    def __init__(self) -> None:
        self._signatures: dict[str, FileSignature] = {}
        self._pipe_contents: dict[str, str] = {}

    def read(self, path: str) -> str:
        """Return a file's text. A named pipe is read only once, because a second read could block for ever."""
        if path in self._pipe_contents:
            return self._pipe_contents[path]
        self._signatures[path] = get_file_signature(path)
        text = read_text(path)  # after the signature, so that the next poll detects an edit during the read
        if self._signatures[path] is None and not os.path.isfile(path):
            self._pipe_contents[path] = text
        return text

    def poll_changes(self) -> bool:
        """Return whether any file has changed since it was last read or polled."""
        previous = self._signatures
        self._signatures = {path: get_file_signature(path) for path in list(previous)}
        return self._signatures != previous


class RawEntry(NamedTuple):
    """One server as a file states it."""

    keys: list[str]  # its location in the document, its own key last
    value: Any
    error: str = ""  # why the entry is invalid, whatever its value


class ConfigFile:
    """One config file, mcproxy's or a host's.

    Attributes:
        document: The parsed file.
        host: The name of its profile in `HOST_PROFILES`.
        project_directory: The value of ${workspaceFolder}, and the project whose settings apply.
        reader: What the host's other files are read through, so that an edit to them reloads the config too.
    """

    def __init__(self, path: str, host: str | None = None, reader: FileReader | None = None, text: str | None = None):
        """`host` names a profile, which is otherwise detected. `text` replaces the file's. Raises `UsageError`."""
        self.reader = reader or FileReader()
        self.path = os.path.abspath(path)
        self.directory = os.path.dirname(self.path)
        self.text = self.reader.read(path) if text is None else text
        self.document = parse_document(self.text, path)
        self.host = host or detect_host(self.path, self.document)
        self.profile = HOST_PROFILES[self.host]
        workspace = os.environ.get("MCPROXY_WORKSPACE") or self.detect_project_directory()
        self.project_directory = workspace or get_initial_cwd()
        self._documents: dict[str, dict[str, Any]] = {}

    def load_document(self, path: str) -> dict[str, Any]:
        """Parse another file of the host, once."""
        if path not in self._documents:
            self._documents[path] = parse_document(self.reader.read(path), path)
        return self._documents[path]

    def detect_project_directory(self) -> str:
        """Return the project that this file belongs to by its location, else Claude Code's project, else ""."""
        parent, directory_name = os.path.split(self.directory)
        project_directory = ""
        if os.path.basename(self.path) == ".mcp.json":
            project_directory = self.directory
        elif directory_name.startswith("."):
            project_directory = parent
        if self.host == "mcproxy" or project_directory in ("", expand_path("~")):
            return os.environ.get("CLAUDE_PROJECT_DIR", "")
        return project_directory

    def get_projects(self) -> dict[str, Any]:
        """Return the host's settings for each project, by directory."""
        projects = self.document.get("projects")
        return projects if isinstance(projects, dict) else {}

    def get_section(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return the raw entries at `keys`, by name; for no keys, those at the top level. Raises `UsageError`."""
        section = get_nested(self.document, *keys)
        if section is None:
            return {}
        if not isinstance(section, dict):
            actual = format_json_type(section)
            raise UsageError(
                f'{self.path}: "{keys[-1]}": expected an object from server names to entries, got {actual}'
            )
        if not keys:
            return {name: entry for name, entry in section.items() if is_server_entry(entry) and name != "defaults"}
        if list(keys) == ["mcp"]:  # opencode's newer layout has settings here
            return {name: entry for name, entry in section.items() if name not in ("servers", "timeout")}
        return section

    def get_section_keys(self) -> list[list[str]]:
        """Return the locations of server entries: the host's own, then any other that holds servers."""
        sections = [split_key_path(key, self.project_directory) for key in self.profile.server_key_paths]
        for keys in SERVER_KEY_PATHS:
            if keys not in sections and any(map(is_server_entry, get_children(get_nested(self.document, *keys)))):
                sections.append(keys)
        if not any(map(self.get_section, sections)) and self.get_section([]):
            sections.append([])
        return sections

    def get_entries(self) -> dict[str, RawEntry]:
        """Return every entry by its server's name. Raises `UsageError` if the file's structure is invalid.

        A repeated name gives an entry with an `error`, except that a project's entry replaces the user's. Values are
        not validated here, so that one invalid entry does not fail the file.
        """
        entries: dict[str, RawEntry] = {}
        sections = self.get_section_keys()
        for keys in sections:
            duplicates = get_duplicate_keys(get_nested(self.document, *keys))
            for key, value in self.get_section(keys).items():
                error = self._find_entry_error(key, value, duplicates)
                name = key.strip()
                earlier = entries.get(name)
                if earlier and (keys[:1] != ["projects"] or earlier.keys[:-1] == keys):
                    locations = f'as "{".".join(earlier.keys)}" and "{".".join([*keys, key])}"'
                    error = f'the name "{name}" appears twice in {self.path}, {locations}; rename or remove one'
                entries[name] = RawEntry([*keys, key], value, error)
        for keys in [["defaults"], *sections]:
            for depth, key in enumerate(keys):
                if key in get_duplicate_keys(get_nested(self.document, *keys[:depth])):
                    raise UsageError(f'{self.path}: "{key}" appears twice; merge the two into one')
        if "defaults" in entries and not is_server_entry(entries["defaults"].value):
            raise UsageError(f'{self.path}: "defaults" is among the servers; move it out, beside "{sections[0][-1]}"')
        if not entries:
            self._reject_misplaced_servers()
        return entries

    def get_defaults(self) -> Settings:
        """Return the validated `defaults` object. Raises `UsageError`."""
        if not self.text.strip():  # as it may be briefly, while an editor saves it
            raise UsageError(f"{self.path} is empty")
        try:
            if self.host == "mcproxy":
                for key in self.document.keys() - {"defaults", "mcpServers"}:
                    reject_misspelled_key(key, {"defaults": "defaults"})
                    if key in KEY_VALIDATORS and not is_server_entry(self.document[key]):
                        raise UsageError(f'"{key}" belongs in "defaults", or in a server\'s entry under "mcpServers"')
            defaults = normalize_keys(self.document.get("defaults", {}), "mcproxy", "defaults")
        except UsageError as error:
            raise UsageError(f"{self.path}: {error}") from None
        return self.anchor_paths(defaults)

    def anchor_paths(self, settings: Settings) -> Settings:
        """Make the paths in `settings` start at this file's directory, for use with another file's entry."""
        settings = dict(settings)
        _prefix_relative_paths(settings, "${configDir}/", ("cwd", "envFile", "caFile"))
        return dict(map_strings(settings, lambda text: text.replace("${configDir}", self.directory)))

    def normalize_entry(self, name: str, entry: RawEntry) -> Settings:
        """Return an entry in mcproxy's format, with all that the host would apply to it. Raises `UsageError`.

        The host's deny rules become `excludeTools`, its ask rules `confirm`, and its lists of servers `disabled`.
        Variables are converted to mcproxy's syntax but not expanded, so `install` can write the result to a file
        without the secrets that they name. `defaults` is not applied.
        """
        if entry.error:
            raise UsageError(entry.error)
        key_path = ".".join(entry.keys)
        settings = normalize_keys(entry.value, self.host, key_path)
        members = flatten_entry(entry.value, key_path)
        self._import_variables(settings, members)

        host_settings = HostSettings(self, self.project_directory)
        restrictions = [*host_settings.iter_tool_restrictions(name), *host_settings.iter_unprefixed_exclusions()]
        restrictions += [("confirm", pattern) for pattern in extract_approval_rules(members)]
        for key, pattern in restrictions:
            if settings.get(key) is not True:
                settings[key] = [*(settings.get(key) or ()), pattern]
        if host_settings.is_server_disabled(name):
            settings["disabled"] = True
        if self.host == "mcproxy":
            return settings

        if self.profile.adapt_entry:
            self.profile.adapt_entry(settings)
        if "command" in settings:
            _prefix_relative_paths(settings, "${workspaceFolder}/", ("cwd", "envFile"))  # hosts start in the project
            if self.profile.inherited_env:
                settings.setdefault("inheritEnv", self.profile.inherited_env)
        return remove_noop_filters(settings)

    def _import_variables(self, settings: Settings, members: Mapping[str, Any]) -> None:
        """Convert the variables in `settings` to mcproxy's syntax, and add the headers that Codex's keys name."""
        for key in settings.keys() & INTERPOLATED_KEYS:
            settings[key] = map_strings(settings[key], lambda text: self.profile.import_variables(text, self.directory))
        if "args" in settings and not self.profile.variable_syntax:  # after ssh or wsl, ~ is another machine's home
            settings["args"] = [re.sub(r"\A~", "${~}", arg) for arg in settings["args"]]
        static_headers = settings.get("headers", {})
        env_headers = _extract_env_headers(members, static_headers)
        if env_headers:
            settings["headers"] = {**static_headers, **env_headers}

    def _find_entry_error(self, key: str, value: object, duplicates: Sequence[str]) -> str:
        """Return why the entry under `key` is invalid whatever its keys are, or ""."""
        if key in duplicates:
            return f'the name "{key}" appears twice in {self.path}; rename or remove one'
        if isinstance(value, dict) and not is_server_entry(value):
            children = [*value.values(), *find_nested(value, "*", "*")]
            if any(is_server_entry(child) for child in children if child is not value.get("toolOverrides")):
                return (
                    f'a whole snippet was pasted under "{key}"; move the servers in it up, directly under "mcpServers"'
                )
        return ""

    def _reject_misplaced_servers(self) -> None:
        """Raise `UsageError` if a file without entries evidently was meant to have some."""
        if is_server_entry(self.document):
            raise UsageError(f'{self.path}: the entry has no name; put it inside {{"mcpServers": {{"NAME": ...}}}}')
        for project, project_settings in self.get_projects().items():
            if get_nested(project_settings, "mcpServers"):
                raise UsageError(f"{self.path} has servers only for other projects; run this in one, such as {project}")
        for key, value in self.document.items():
            if any(map(is_server_entry, get_children(value))) and re.search("(?i)mcp|serv", key):
                raise UsageError(
                    f'{self.path}: servers are under "{key}"; expected "{self.profile.server_key_paths[0]}"'
                )
        if self.host == "mcproxy" and "mcpServers" not in self.document and set(self.document) != {"defaults"}:
            hint = format_suggestion("mcpServers", self.document).replace("did you mean", "is it misspelled as")
            raise UsageError(f'{self.path}: there is no "mcpServers" object{hint}')


class HostSettings:
    """What a host keeps outside its entries, as one project sees it: disabled servers and rules on tools."""

    def __init__(self, file: ConfigFile, project_directory: str) -> None:
        self.file = file
        self.project_directory = project_directory
        self._profile = file.profile

    def find_paths(self, pattern: str) -> list[str]:
        """Return the files that a path in the profile matches."""
        if not pattern:
            return [self.file.path]
        if pattern[0].isalpha():
            return find_files(f"<project>/{pattern}", self.file.directory)
        return find_files(pattern, self.project_directory)

    def iter_values(self, sources: Iterable[Source]) -> Iterator[tuple[str, Any]]:
        """Yield the last component of the dotted key, and the value, of each source that exists.

        For the key "permissions.deny", that is ("deny", the list), once for each file that has it. Callers use the last
        key to tell the formats apart. Raises `UsageError` if a file exists but cannot be read or parsed.
        """
        for source in sources:
            documents = [self.file.document]
            if source.path:
                documents = list(map(self.file.load_document, self.find_paths(source.path)))
            for value in find_nested(documents, "*", *split_key_path(source.key, self.project_directory)):
                yield source.key.rpartition(".")[2], value

    def is_server_disabled(self, server_name: str) -> bool:
        """Return whether a list of server names disables this one."""
        for key, names in self.iter_values(self._profile.disabled_server_sources):
            if isinstance(names, dict):  # Gemini's mcp-server-enablement.json
                is_disabled = get_nested(names, server_name.lower(), "enabled") is False
            elif key == "allowed":
                is_disabled = bool(names) and server_name not in get_children(names)
            else:
                is_disabled = server_name in get_children(names)
            if is_disabled:
                return True
        return False

    def get_tool_prefix(self, server_name: str) -> str:
        """Return what the host's rules put before the names of a server's tools."""
        if self._profile.sanitizes_names:
            server_name = re.sub(r"[^A-Za-z0-9_-]", "_", server_name)
        return self._profile.tool_prefix_format.replace("%s", server_name)

    def iter_tool_restrictions(self, server_name: str) -> Iterator[tuple[str, str]]:
        """Yield each deny or ask rule on a server's tools, as mcproxy's equivalent key and a glob.

        For the server "db" in Claude Code, denying "mcp__db__drop_*" gives ("excludeTools", "drop_*"), and asking for
        "mcp__db" gives ("confirm", "*"). An unknown decision counts as asking. Allow rules are ignored, so they never
        cancel a restriction.
        """
        prefix = self.get_tool_prefix(server_name)
        for pattern, decision in self._iter_permission_rules(server_name, prefix):
            if decision in (True, "allow"):
                continue
            key = "excludeTools" if decision in (False, "deny", "exclude") else "confirm"
            names_server = pattern == prefix.rstrip("_:")
            for tool_pattern in ["*"] if names_server else remove_glob_prefix(pattern, prefix):
                yield key, tool_pattern

    def iter_unprefixed_exclusions(self) -> Iterator[tuple[str, str]]:
        """Yield Gemini's exclusions of any server's tool by its bare name, which mcproxy's prefix would bypass."""
        for key, tools in self.iter_values(self._profile.permission_sources):
            if key == "exclude":
                for tool in get_children(tools):
                    if re.fullmatch(r"(?!mcp_)[\w.-]+", str(tool)):
                        yield "excludeTools", str(tool)

    def _iter_permission_rules(self, server_name: str, prefix: str) -> Iterator[tuple[str, object]]:
        """Yield every rule as a glob on the host's tool names, and its decision."""
        for key, rules in self.iter_values(self._profile.permission_sources):
            if key == "context_servers":  # a Zed profile
                for tools in find_nested(rules, server_name, "tools"):
                    if isinstance(tools, dict):
                        yield from ((prefix + tool, is_enabled) for tool, is_enabled in tools.items())
            elif isinstance(rules, dict):
                for pattern, decision in rules.items():
                    yield pattern, get_nested(decision, "default") or decision
            elif key == "rule":  # Gemini's policies
                for rule in get_children(rules):
                    tool = get_nested(rule, "toolName")
                    # Such a rule is applied to all of the server's tools, whichever tools it names.
                    if get_nested(rule, "mcpName") == server_name or (isinstance(tool, list) and prefix in str(tool)):
                        tool = prefix + "*"
                    elif get_nested(rule, "mcpName") not in (None, "*"):
                        continue
                    yield str(tool), get_nested(rule, "decision") or "allow"
            elif key == "permission" and isinstance(rules, str):  # opencode's decision for every tool
                yield "*", rules
            else:
                yield from ((str(pattern), key) for pattern in get_children(rules))


# --- Variables, environments and secrets ------------------------------------------------------------------------------

SECRET_NAME_RE = re.compile("|".join((*SECRET_KEYWORDS, "PASS", "PWD", "COOKIE", r"_PAT\b")), re.IGNORECASE)
URL_PASSWORD_PATTERN = r"://[^/:@]*:([^/]+)@"
NON_SECRET_VALUES = {"true", "false", "null", "none", "enabled", "disabled"}  # whatever the variable's name

# What a server inherits by default. The rest of mcproxy's environment holds other servers' secrets.
DEFAULT_ENV_NAMES = frozenset(
    """PATH HOME USER LOGNAME SHELL TERM TZ LANG LANGUAGE TMPDIR TEMP TMP DISPLAY WAYLAND_DISPLAY XAUTHORITY
    DBUS_SESSION_BUS_ADDRESS __CF_USER_TEXT_ENCODING HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY SSL_CERT_FILE
    SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS APPDATA LOCALAPPDATA ALLUSERSPROFILE COMSPEC
    COMPUTERNAME HOMEDRIVE HOMEPATH NUMBER_OF_PROCESSORS OS PATHEXT PROGRAMDATA PROGRAMW6432 PSMODULEPATH PUBLIC
    SYSTEMDRIVE SYSTEMROOT USERDOMAIN USERNAME USERPROFILE WINDIR DO_NOT_TRACK""".split()
)
DEFAULT_ENV_PREFIXES = ("LC_", "XDG_", "COMMONPROGRAM", "PROCESSOR_", "PROGRAMFILES")
# Mirror and offline settings of package managers, which a server inherits unless they hold a credential.
PACKAGE_MANAGER_ENV_PREFIXES = ("UV_", "PIP_", "PIPX_", "NPM_CONFIG_", "PNPM_", "YARN_", "BUN_CONFIG_", "COREPACK_")

# Variables that differ between terminals or launches and do not affect what a server provides.
# `get_stable_environment` omits them, so that they neither invalidate the list cache nor prevent sharing.
VOLATILE_ENV_GLOBS = """
    _ PWD OLDPWD SHLVL PS[0-4] PROMPT* COLUMNS LINES GPG_TTY TTY STY WINDOW WINDOWID WINDOWPATH *TERM TERM_* TERMINAL_*
    TERMINATOR_* TMUX* ZELLIJ* ITERM_* LC_TERMINAL* KITTY_* ALACRITTY_* WEZTERM_* GHOSTTY_* KONSOLE_* GNOME_TERMINAL_*
    VTE_* WT_* WARP_* TILIX_* SSH_TTY SSH_CLIENT SSH_CONNECTION SSH_AUTH_SOCK SSH_AGENT_PID SECURITYSESSIONID
    SYSTEMD_EXEC_PID MANAGERPID INVOCATION_ID JOURNAL_STREAM XDG_SESSION_* XDG_VTNR XDG_ACTIVATION_TOKEN
    DESKTOP_STARTUP_ID
    XPC_* VSCODE_* CURSOR_* CLAUDE_CODE_* GEMINI_CLI_* ATUIN_* STARSHIP_* WSL_INTEROP UV_RUN_RECURSION_DEPTH
    """.split()


def normalize_env_name(name: str) -> str:
    """Return a variable's name as `os.environ` stores it."""
    return name.upper() if IS_WINDOWS else name


def is_default_env_name(name: str) -> bool:
    """Return whether every server inherits this variable."""
    return name.upper() in DEFAULT_ENV_NAMES or name.upper().startswith(DEFAULT_ENV_PREFIXES)


def is_package_manager_env_name(name: str) -> bool:
    """Return whether this variable configures a package manager."""
    return name.upper().startswith(PACKAGE_MANAGER_ENV_PREFIXES)


def holds_credential(name: str, value: str) -> bool:
    """Return whether a variable is named like a secret, or holds a URL with a login or a token."""
    if value.lower() in NON_SECRET_VALUES:
        return False
    has_secret_query = any(map(SECRET_NAME_RE.search, re.findall(r"[?&]([\w-]+)=", value)))
    has_secret_url = "://" in value and (
        re.search(r"://[^/\s]+@", value) or has_secret_query or _find_url_tokens(value)
    )
    return bool(SECRET_NAME_RE.search(name) or has_secret_url)


def get_input_env_name(input_id: str) -> str:
    """Return the variable through which VS Code passes ${input:ID}, since only the host can prompt for it."""
    return "MCPROXY_INPUT_" + re.sub(r"\W", "_", input_id).upper()


def build_environment(config: ServerConfig) -> dict[str, str]:
    """Return the environment of a local server.

    Without "inheritEnv", a server gets only `DEFAULT_ENV_NAMES`, the variables with a default prefix, and package
    manager settings that hold no credential. The entry's `env` is applied last.

    A "!" glob in "inheritEnv" cannot remove a default variable; a null in `env` can.
    """
    requested = ["*"] if config.inherit_env is True else [name.upper() for name in config.inherit_env or ()]
    excluded = ["MCPROXY_*", *(pattern[1:] for pattern in requested if pattern.startswith("!"))]
    # `install` lists the variables that the host passes only for the sake of mcproxy or of one server.
    withheld = os.environ.get("MCPROXY_WITHHELD", "").upper().split()

    def is_inherited(name: str, value: str) -> bool:
        # Only the exact name in "inheritEnv" passes a withheld variable; a glob does not.
        if name in withheld:
            return name in requested
        if is_default_env_name(name):
            return True
        is_mirror_setting = is_package_manager_env_name(name) and not holds_credential(name, value)
        return (is_mirror_setting or matches_any_glob(requested, name)) and not matches_any_glob(excluded, name)

    environment = {name: value for name, value in os.environ.items() if is_inherited(name.upper(), value)}
    program_directory = os.path.dirname(config.command)
    search_path = environment.get("PATH", os.defpath).split(os.pathsep)
    if os.path.isabs(program_directory) and program_directory not in search_path:
        environment["PATH"] = os.pathsep.join((program_directory, *search_path))  # /opt/node/bin/npx needs its node
    for name, value in config.env.items():
        if value is None:
            environment.pop(normalize_env_name(name), None)
        else:
            environment[normalize_env_name(name)] = value
    return environment


def get_stable_environment(config: ServerConfig) -> dict[str, str]:
    """Return a local server's environment without the inherited variables that differ at every launch."""
    return {
        name: value
        for name, value in build_environment(config).items()
        if name in config.env or not matches_any_glob(VOLATILE_ENV_GLOBS, name.upper())
    }


BUILTIN_VARIABLE_NAMES = (*EDITOR_VARIABLES, "configDir", "python", "$", "~")


class VariableExpander:
    """Expands one entry's variables, and records the values that came from outside the file.

    Use one instance for each entry, and call `expand_env` before `expand`. A substituted value is not expanded again.

    Attributes:
        resolved_values: Each substituted value, by variable name, for `extract_secrets`. The contents of a file are
            under "SECRET <path>", so that they count as a secret whatever the file's name.
    """

    def __init__(self, file: ConfigFile, environment: Mapping[str, str]) -> None:
        self.resolved_values: dict[str, str] = {}
        self._builtin_values = {
            "userHome": os.path.expanduser("~"),
            "workspaceFolder": file.project_directory,
            "workspaceFolderBasename": os.path.basename(file.project_directory),
            "configDir": file.directory,
            "python": sys.executable,
            "pathSeparator": os.sep,
            "/": os.sep,
            "$": "$",
            "~": "~",
        }
        self._file = file
        self._environment = dict(environment)
        self._entry_env: Mapping[str, str | None] = {}

    def expand_env(self, env: Mapping[str, str | None], env_file: str | None) -> dict[str, str | None]:
        """Return an entry's own variables, from `envFile` and `env`. Later expansions can refer to them."""
        file_values: dict[str, str] = {}
        if env_file is not None:
            path = resolve_relative_path(self._file.directory, self.expand(env_file.strip()))
            file_values = parse_env(self._file.reader.read(path), path)
            map_strings(file_values, functools.partial(validate_string, path))
            self._environment.update({normalize_env_name(name): value for name, value in file_values.items()})
        self._entry_env = map_strings(env, self.expand)  # the usual `args` of mcp-remote name such a variable
        return {**file_values, **self._entry_env}

    def expand(self, text: str) -> str:
        """Return `text` with its variables and a leading ~ expanded. Raises `UsageError` for an unset variable."""
        text = re.sub(r"\A~(?=[/\\]|\Z)", "${userHome}", text)
        return VARIABLE_RE.sub(self._resolve_variable, text)

    def _resolve_variable(self, match: re.Match[str]) -> str:
        """Return the value for a match of `VARIABLE_RE`.

        The first of these that is not empty applies: the variable that `install` forwards, or else the one from
        `envFile` or the environment; the entry's own `env`; the default.
        """
        source, name, default = match.groups()
        if not source and name in BUILTIN_VARIABLE_NAMES:
            return self._get_builtin_value(name)
        if source == "file":
            path = resolve_relative_path(self._file.directory, name)
            return self.resolved_values.setdefault(f"SECRET {name}", self._file.reader.read(path).strip())
        if source == "input":
            name = get_input_env_name(name)
        key = normalize_env_name(name)
        # `install` forwards a variable under this prefix, which no server inherits.
        value = self._environment.get(f"MCPROXY_VAR_{key}", self._environment.get(key))
        if value in (f"${{{name}}}", f"${{env:{name}}}", f"${name}"):  # how some hosts pass on an unset variable
            value = None
        value = value or self._entry_env.get(name, value)
        if not value and default is not None:
            return self.expand(default)
        if value is None:
            raise UsageError(f'the variable {name} is not set; set it in the "env" of the host\'s entry for mcproxy')
        return self.resolved_values.setdefault(name, value)

    def _get_builtin_value(self, name: str) -> str:
        value = self._builtin_values[name]
        # Desktop hosts start in the root directory, which a filesystem server must not be given by accident.
        if name == "workspaceFolder" and value == os.path.dirname(value) and "MCPROXY_WORKSPACE" not in os.environ:
            raise UsageError(f"${{workspaceFolder}} would be {value}; set MCPROXY_WORKSPACE to the project's directory")
        return value


def _find_url_tokens(text: str) -> list[str]:
    """Return the parts of the URLs in `text` that look randomly generated."""
    paths = re.findall(r"://[^/\s]*(/\S*)", text)
    return [part for path in paths for part in re.split("[/?&=]", path) if is_token_like(part)]


def is_token_like(text: str) -> bool:
    """Return whether `text` looks randomly generated: a UUID, or a long run of both letters and digits."""
    if not re.fullmatch(r"[\w.=+~-]{16,}", text):
        return False
    runs = re.findall(r"[A-Za-z0-9]{16,}|[0-9a-fA-F-]{36}", text)
    return any(re.search("[0-9]", run) and re.search("[A-Za-z]", run) for run in runs)


def find_embedded_secrets(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return (name, value) for each secret that an entry holds in its URL, its arguments or a part of a value.

    The arguments ["--api-key", "abcd", "postgres://u:pw@h/db"] give [("--api-key", "abcd"), ("SECRET", "pw")]. "SECRET"
    stands in where the value has no name. This is a heuristic: it can miss a secret, and report a harmless value.
    """
    args = settings.get("args", [])
    secrets = [("SECRET", arg) for arg in args if is_token_like(arg)]
    for flag, value in itertools.pairwise(args):
        if re.fullmatch(r"-[\w-]+", flag) and SECRET_NAME_RE.search(flag) and not value.startswith("--"):
            secrets.append((flag, value))
    values = [*get_children(settings.get("env")), *get_children(settings.get("headers"))]
    for text in filter(None, (settings.get("url"), *args, *values)):
        secrets += [("SECRET", token) for token in re.findall(URL_PASSWORD_PATTERN, text) + _find_url_tokens(text)]
        pairs = re.findall(r"(?<![\w-])([\w-]+)(?:=|: )([^&]+)", text) + re.findall(r'"([\w-]+)": ?"([^"]+)', text)
        secrets += [(name, value) for name, value in pairs if SECRET_NAME_RE.search(name)]
    return secrets


def extract_secrets(settings: Mapping[str, Any], variables: Mapping[str, str]) -> tuple[str, ...]:
    """Return the values to redact: those named like a secret, and long values of any variable or header.

    Args:
        settings: The entry, with its variables expanded.
        variables: Values from outside the entry, by name: substituted variables and inherited credentials.
    """
    named_values = [*variables.items(), *settings.get("env", {}).items(), *settings.get("headers", {}).items()]
    named_values.append(("SECRET", get_nested(settings, "oauth", "clientSecret")))
    named_values += find_embedded_secrets(settings) + find_embedded_secrets({"env": dict(variables)})
    secrets = set()
    for name, value in named_values:
        # Existing paths and short values are exempt: redacting them would make diagnostics unreadable.
        if not value or is_default_env_name(name) or os.path.exists(value):
            continue
        min_length = 4 if SECRET_NAME_RE.search(name) else 8
        # A server may print a token without its scheme, or only one line of a multi-line secret.
        without_scheme = re.sub(r"\A(?i:bearer|basic|token) +", "", value)
        for part in map(str.strip, (*value.splitlines(), without_scheme)):
            if len(part) >= min_length and part.lower() not in NON_SECRET_VALUES:
                secrets.add(part)
    for _ in range(2):  # as escaped in JSON, and in JSON within a JSON string
        secrets |= {json.dumps(secret, ensure_ascii=flag)[1:-1] for secret in secrets for flag in (True, False)}
    return tuple(sorted(secrets))


# --- Loading ----------------------------------------------------------------------------------------------------------


def require_command_or_url(settings: Mapping[str, Any]) -> None:
    """Raise `UsageError` unless `settings` states exactly one way to reach the server."""
    if bool(settings.get("command")) == bool(settings.get("url")):
        raise UsageError('the entry needs either a "command" or a "url", and not both')


def build_server_config(name: str, settings: Mapping[str, Any], file: ConfigFile, **variables: str) -> ServerConfig:
    """Expand the variables and paths in `settings`, and collect the secrets to redact. This may read files.

    Args:
        name: The server's name, which is also its default prefix.
        settings: Validated settings, from `merge_layers` or `ConfigFile.normalize_entry`.
        file: The file at which relative paths start, and whose reader reads `envFile` and ${file:PATH}.
        variables: Fallback values for variables that the process's environment lacks.

    Raises:
        UsageError: A variable is unset, a file cannot be read, or there is not exactly one of a command and a URL.
    """
    if settings.get("disabled"):
        return ServerConfig(name, disabled=True, prefix=settings.get("prefix", name))
    require_command_or_url(settings)
    values = {"prefix": name, **settings}
    expander = VariableExpander(file, {**variables, **os.environ})
    env = expander.expand_env(values.pop("env", {}), values.pop("envFile", None))
    # Whitespace is stripped from pasted values, but may be significant in an argument or a description.
    for key in values.keys() - {"args", "toolOverrides"}:
        values[key] = map_strings(values[key], str.strip)
    for key in values.keys() & INTERPOLATED_KEYS:
        values[key] = map_strings(values[key], expander.expand)
    for key in ("cwd", "caFile"):
        if values.get(key):
            values[key] = resolve_relative_path(file.directory, values[key])
    if values.get("shared") and values.get("command") and not values.get("cwd"):
        # Proxies in different projects share one process, unless an argument such as "." names the project.
        has_relative_path = any(re.search(r"(?:^|=)\.\.?(?:[/\\]|$)", arg) for arg in values.get("args", ()))
        values["cwd"] = get_initial_cwd() if has_relative_path else expand_path("~")
    values["env"] = env
    # A header whose variable is optional and unset is omitted.
    values["headers"] = {
        header: value
        for header, value in values.get("headers", {}).items()
        if (value and value.strip()) or settings["headers"][header] == ""
    }

    fields = {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in values.items()}
    config = ServerConfig(name, **fields)
    inherited = build_environment(config) if config.command else {}
    inherited_secrets = {key: value for key, value in inherited.items() if holds_credential(key, value)}
    return config._replace(secrets=extract_secrets(values, {**inherited_secrets, **expander.resolved_values}))


class Layer(NamedTuple):
    """One file's entry for a server. A later file's entry with no command or URL is an overlay on the earlier one."""

    file: ConfigFile
    entry: RawEntry


def is_disabled_as_written(layers: Sequence[Layer]) -> bool:
    """Return whether the last layer with "disabled" or "enabled" disables the server. Other keys need not be valid."""
    for layer in reversed(layers):
        disabled = get_nested(layer.entry.value, "disabled")
        enabled = get_nested(layer.entry.value, "enabled")
        if disabled is not None or enabled is not None:
            return disabled is True or enabled is False
    return False


def merge_layers(name: str, layers: Sequence[Layer], defaults: Settings) -> Settings:
    """Return a server's settings. An overlay can narrow its tool policy, but not widen it. Raises `UsageError`.

    `layers[0]` is the entry that states the command or URL; the others are overlays, in the order of their files.
    """
    settings = merge_settings(defaults, layers[0].file.normalize_entry(name, layers[0].entry))
    for file, entry in layers[1:]:
        overlay = file.anchor_paths(file.normalize_entry(name, entry))
        # An empty or false value would make `merge_settings` clear the earlier restriction.
        for key in ("excludeTools", "confirm", "readOnly", "pin"):
            if not overlay.get(key):
                overlay.pop(key, None)
        # The intersection of two lists of globs is not a list of globs, so both lists are kept.
        if "includeTools" in overlay and "includeTools" in settings:
            overlay["extraIncludeTools"] = [*settings.get("extraIncludeTools", ()), overlay.pop("includeTools")]
        naming = ToolNaming(settings.get("prefix", name).strip(), settings.get("toolOverrides", {}))
        overrides = overlay.get("toolOverrides", {})
        is_renaming = "prefix" in overlay or any("name" in override for override in overrides.values())
        # An earlier pattern may refer to a name that the overlay replaces.
        if is_renaming and (settings.get("excludeTools") or is_string_list(settings.get("confirm"))):
            overlay["earlierNamings"] = [*settings.get("earlierNamings", ()), naming]
        if overrides:
            merged = {tool: {**naming.tool_overrides.get(tool, {}), **each} for tool, each in overrides.items()}
            overlay["toolOverrides"] = {**naming.tool_overrides, **merged}
        settings = merge_settings(settings, overlay)
    return settings


class InvalidConfigError(UsageError):
    """A config file that cannot be loaded. `may_restrict` is true if the failed edit may have tightened tool policy."""

    def __init__(self, message: str, may_restrict: bool) -> None:
        super().__init__(message)
        self.may_restrict = may_restrict


def _extract_policy_fragments(text: str) -> Counter[str]:
    """Return each member of a config's text that looks like tool policy, without parsing the text.

    `Config.load` compares the fragments of a text that failed to load with those of the last valid one. The patterns
    over-match on purpose: a false positive withholds tools until the file is repaired, a false negative exposes them.
    """
    key = r"[\w-]{0,40}(?:tool|conf[a-z]{2,3}\b|pin|read_?only|disab|enab|exclu|inclu|deny|ask|block)[\w-]{0,40}"
    value = r"\[[^\]]*|\{[^}]*|[^\s,}]*"
    members = re.findall(rf"(?i)(?<![\w-]){key}\W?\s*[:=]?\s*(?:{value})", text)
    return Counter("".join(member.split()) for member in members)


class Config:
    """The config files that the user named.

    One instance serves the first load and every reload. `FileWatcher` calls `poll_changes` on the event loop and
    `load` on a thread.

    Attributes:
        fingerprint: Identifies the set of files by their real paths. It does not depend on their order or contents.
        ancestor_fingerprints: Those of the proxies above this one, if mcproxy is running as another's server.
    """

    def __init__(
        self, paths: Sequence[str], host: str | None = None, selected_names: Sequence[str] = (), lazy: bool = False
    ) -> None:
        """Nothing is read until `load`.

        Args:
            paths: The files, in order of increasing precedence. With none, the default file is used.
            host: The profile to read every file with, or None to detect each file's.
            selected_names: The only servers to load, or none for all.
            lazy: Whether "lazy" defaults to true.
        """
        self.paths = [os.path.expanduser(path) for path in paths or [get_default_config_path()]]
        self.fingerprint = hash_json(sorted(map(os.path.realpath, self.paths)))
        # Each proxy passes its fingerprint to its servers, so that a proxy which starts itself loads no servers.
        self.ancestor_fingerprints = os.environ.get("MCPROXY_PARENTS", "").split()
        self._host = host
        self._selected_names = selected_names
        self._is_lazy = lazy
        self._cli_args = [arg for path in paths for arg in ("--config", expand_path(path))]
        if host:
            self._cli_args += ["--from", host]
        self._reader = FileReader()
        self._texts: list[str] = []  # of the files, as last read
        self._valid_texts: list[str] = []  # as last loaded without an error

    def poll_changes(self) -> bool:
        """Return whether a file that any `load` has read has changed since it was last read or polled."""
        return self._reader.poll_changes()

    def load(self) -> dict[str, ServerConfig]:
        """Read the files, and return each server's config by name, in config order. This blocks.

        Disabled and invalid entries are included; see `ServerConfig`. An entry that starts mcproxy on these same files
        is omitted, and the result is empty if an ancestor proxy has loaded them.

        Raises:
            InvalidConfigError: A file cannot be read or parsed, its structure or `defaults` is invalid, or a selected
                name is in no file.
        """
        try:
            defaults, layers_by_name = self.load_layers()
        except UsageError as error:
            new_policy = _extract_policy_fragments("\n".join(self._texts))
            old_policy = _extract_policy_fragments("\n".join(self._valid_texts))
            raise InvalidConfigError(str(error), may_restrict=not new_policy <= old_policy) from None
        self._valid_texts = self._texts
        if self.fingerprint in self.ancestor_fingerprints:
            return {}
        configs = [self._build_config(name, layers, defaults) for name, layers in layers_by_name.items()]
        return {config.name: config for config in configs if not self._is_self_reference(config)}

    def is_server_disabled(self, name: str, edited_texts: Mapping[str, str]) -> bool:
        """Return whether a server would be disabled with `edited_texts`; see `load_layers`. Raises `UsageError`."""
        defaults, layers_by_name = self.load_layers(edited_texts)
        return name in layers_by_name and self._build_config(name, layers_by_name[name], defaults).disabled

    def load_layers(self, edited_texts: Mapping[str, str] | None = None) -> tuple[Settings, dict[str, list[Layer]]]:
        """Read the files, and return the merged `defaults` and each selected server's layers. Raises `UsageError`.

        `edited_texts` replaces the text of files, by absolute path.
        """
        # Texts are stored before any is parsed, so that `load` can inspect them after a syntax error.
        self._texts = []
        for path in self.paths:
            self._texts.append(get_nested(edited_texts, os.path.abspath(path)) or self._reader.read(path))
        files = [
            ConfigFile(path, self._host, self._reader, text) for path, text in zip(self.paths, self._texts, strict=True)
        ]
        defaults = functools.reduce(merge_settings, (file.get_defaults() for file in files))
        if self._is_lazy:
            defaults["lazy"] = True
        layers_by_name: dict[str, list[Layer]] = {}
        for file in files:
            for name, entry in file.get_entries().items():
                is_overlay = isinstance(entry.value, dict) and not is_server_entry(entry.value)
                earlier_layers = layers_by_name.get(name, []) if is_overlay else []
                layers_by_name[name] = [*earlier_layers, Layer(file, entry)]
        for name in self._selected_names:
            if name not in layers_by_name:
                raise UsageError(f'--only: there is no server "{name}"{format_suggestion(name, layers_by_name)}')
        selected_names = self._selected_names or layers_by_name
        return defaults, {name: layers for name, layers in layers_by_name.items() if name in selected_names}

    def _build_config(self, name: str, layers: Sequence[Layer], defaults: Settings) -> ServerConfig:
        """Return a server's config. An invalid entry yields one with a `config_error`, not an exception."""
        if is_disabled_as_written(layers):
            return ServerConfig(name, disabled=True, prefix=str(get_nested(layers[0].entry.value, "prefix") or name))
        policy_hash = ""
        try:
            settings = merge_layers(name, layers, defaults)
            # Hashed before variables are expanded, so that an unset variable is not taken for a change of policy.
            policy_hash = hash_json({key: value for key, value in settings.items() if key not in NON_POLICY_KEYS})
            config = build_server_config(name, settings, layers[0].file)
        except UsageError as error:
            config = ServerConfig(name, prefix=name, config_error=str(error))
        except RecursionError:
            config = ServerConfig(name, prefix=name, config_error="the entry is nested too deeply")
        return config._replace(cli_args=self._cli_args, policy_hash=policy_hash)

    def _is_self_reference(self, config: ServerConfig) -> bool:
        """Return whether an entry starts mcproxy on these same files."""
        if not is_mcproxy_command([config.command, *config.args]):
            return False
        args = itertools.chain.from_iterable(arg.split("=", 1) for arg in config.args)
        paths = [path for flag, path in itertools.pairwise(args) if flag == "--config"]
        if not paths:
            paths = [config.env.get("MCPROXY_CONFIG") or get_app_path("config", "config.json")]
        directory = config.cwd or get_initial_cwd()
        real_paths = [os.path.realpath(resolve_relative_path(directory, path)) for path in paths]
        return hash_json(sorted(real_paths)) == self.fingerprint


def get_default_config_path(must_exist: bool = True) -> str:
    """Return the config that is used without --config. Raises `UsageError`."""
    path = os.environ.get("MCPROXY_CONFIG") or get_app_path("config", "config.json")
    if path.startswith(os.devnull + os.sep):
        raise UsageError("there is no home directory, and so no default config; name one with --config FILE")
    if os.path.exists(path) or not must_exist:
        return path
    installed_paths = find_files("<cfg>/mcproxy/*.json")
    if installed_paths:
        raise UsageError(f"there is no config at {path}; give --config {' or '.join(installed_paths)}")
    raise UsageError(f"there is no config at {path}; write one, name one with --config, or run: install, or: add")


class WrapperSyntax(NamedTuple):
    """The arguments that an interpreter or a launcher takes before the script, module or program that it runs."""

    name_pattern: str  # for the result of `get_program_name`
    value_flags: str  # space-separated; the next argument is the value
    skipped_pattern: str  # its other flags, and its subcommands


WRAPPER_SYNTAXES = (
    WrapperSyntax(r"(python|pypy)[\d.]*[tw]?|pyw?|\$\{python\}", "-W -X", r"-[WX].+|-[bBdEIOPqsSuv]*m?|-[\d.-]+"),
    WrapperSyntax(
        "uvx?|pipx",
        "--from --spec --with -w --python -p --directory --project --index --index-url --default-index",
        r"tool|run|-[qvnms]|--(quiet|verbose|isolated|offline|refresh|frozen|locked|script|module|no-[\w-]+|.+=.*)?",
    ),
    WrapperSyntax("env", "-u", r"-i|\w+=.*"),
    WrapperSyntax("cmd", "", "(?i)/[cdsq]"),
)


def get_program_name(command: str) -> str:
    """Return a command's name without its directory or a Windows suffix."""
    return re.sub(r"(?i)\.(exe|cmd|bat)$", "", re.split(r"[/\\]", command)[-1]).lower()


def is_mcproxy_command(argv: Sequence[str]) -> bool:
    """Return whether mcproxy is the program of a command line, or what its interpreter or launcher runs.

    The arguments of any other program are not examined. The result is False after a flag that `WRAPPER_SYNTAXES` lacks,
    since the next argument may be its value.
    """
    syntax = None
    args = iter(argv)
    for arg in args:
        if syntax and arg in syntax.value_flags.split():
            next(args, None)
        elif syntax and arg == "-c":
            if "mcproxy" not in next(args, ""):  # the code in the entry that `install` writes runs the next argument
                return False
        elif not (syntax and re.fullmatch(syntax.skipped_pattern, arg)):
            name = "python" if arg == sys.executable else get_program_name(arg)
            syntax = next((each for each in WRAPPER_SYNTAXES if re.fullmatch(each.name_pattern, name)), None)
            if not syntax:
                return name in ("mcproxy", "mcproxy.py")
    return False


# ======================================================================================================================
# Wire: bytes to messages and back. No I/O.
#
# A payload is never decoded and encoded again, which is slow and would change its numbers and escapes. It stays
# validated JSON text (`RawJSON`). To change a member, split the enclosing object into its members' texts (`RawObject`)
# and join them again.
#
# `RawJSON` holds one character for each byte of UTF-8, so its length is its size in bytes and non-ASCII text takes no
# extra memory. `decode_json` and `decode_json_string` return ordinary strings; `to_raw` and `from_raw` convert the text
# itself.
# ======================================================================================================================

RawJSON = str
RawObject = dict[str, RawJSON]
KeyPath = tuple[str, ...]  # keys into a RawJSON; "*" is every element of an array, or every member of an object
Scanner = Callable[[str, int], tuple[Any, int]]  # takes a text and an offset; returns a value and its end offset
Transform = Callable[[RawJSON], RawJSON | None]  # returns the new value, or None to remove it

RAW_ENCODING = "latin1"  # maps each byte to one character
MAX_MEMOIZED_LENGTH = 2000  # of a text that is cached because peers repeat it
LARGE_MESSAGE_BYTES = 1 << 16
UTF8_CHUNK_BYTES = 1 << 16  # validated at a time
WRITE_CHUNK_BYTES = 1 << 18
# The C scanner raises `StopIteration` where no value starts, and `scan_object` raises `IndexError` on truncated text.
JSON_SCAN_ERRORS = (ValueError, StopIteration, IndexError)
VALUE_START_CHARS = '"{[-0123456789tfn'

encode_json = json.JSONEncoder(separators=(",", ":")).encode  # the result is ASCII, so it is valid RawJSON
encode_json_string = json.encoder.encode_basestring_ascii  # the same for a string, and faster


def to_raw(text: str) -> RawJSON:
    """Convert JSON text from an ordinary string to `RawJSON`. A lone surrogate becomes its JSON escape."""
    return text.encode(errors="backslashreplace").decode(RAW_ENCODING)


def from_raw(raw: RawJSON) -> str:
    """Convert `RawJSON` to an ordinary string. In a slice, a partial UTF-8 sequence becomes U+FFFD."""
    if raw.isascii():
        return raw
    return raw.encode(RAW_ENCODING).decode(errors="replace")


def iter_byte_chunks(raw: RawJSON) -> Iterator[bytes]:
    """Yield the bytes of `raw` for writing, in chunks, so that a large message is not copied whole."""
    for offset in range(0, len(raw), WRITE_CHUNK_BYTES):
        yield raw[offset : offset + WRITE_CHUNK_BYTES].encode(RAW_ENCODING)


def _reject_json_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _make_scanner(**hooks: Any) -> Scanner:
    """Return the C scanner of the `json` module, with these `JSONDecoder` hooks. It rejects NaN and Infinity."""
    decoder = json.JSONDecoder(parse_constant=_reject_json_constant, **hooks)
    scanner: Scanner = vars(decoder)["scan_once"]
    return scanner


# Validates a value and builds almost nothing. For an object, the value returned is its number of members.
skip_value = _make_scanner(object_pairs_hook=len, parse_int=len, parse_float=len)
# Takes a text and the offset after a string's opening quote; returns the string and its end offset.
scan_string: Callable[[str, int], tuple[str, int]] = vars(json.decoder)["scanstring"]
# Python refuses to convert very long integers, and no decision depends on their digits.
_read_value = _make_scanner(parse_int=lambda digits: int(digits[:400]))


def _compile_json_regex(pattern: str) -> re.Pattern[str]:
    """Compile a pattern in which each space stands for any JSON whitespace."""
    return re.compile(pattern.replace(" ", r"[ \t\r\n]*+"))


UNESCAPED_CHARS_PATTERN = r'[^"\\\x00-\x1f]*+'
_match_whitespace = _compile_json_regex(" ").match
_match_next_element = _compile_json_regex(r" [\[,] (?=[^\]])").match
# The start of the arguments of call_tool, which hold another tool's name and arguments.
_match_wrapped_call = _compile_json_regex(r'\{ (?:"name" : "[^"]*+" , )?"arguments" : ').match
# Takes a validated `RawJSON`: a string, or an integer, which may be written as 1.0.
is_valid_id = re.compile(r'-?[0-9]+(?:\.0+)?|".*"').fullmatch

# Nearly every envelope is one payload with a few short members around it, in an order that differs between SDKs.
# The groups are the JSON-RPC version, the id, the method and, in the prefix, the payload's key.
ENVELOPE_MEMBER_PATTERN = (
    rf'(?:"jsonrpc" : "(2\.0)"|"id" : (-?[1-9][0-9]*|0|"{UNESCAPED_CHARS_PATTERN}")|"method" : "([!#-\[\]-~]++)")'
)
_match_envelope_prefix = _compile_json_regex(
    rf' \{{ (?:{ENVELOPE_MEMBER_PATTERN} , ){{0,3}}"(params|result|error)" : '
).match
# The commonest of those prefixes, with the same groups. It matches in half the time.
_match_common_prefix = re.compile(
    r'\{"jsonrpc":"(2\.0)","id":([1-9][0-9]*+),(?:"method":"([a-z/]++)",|)"(params|result)":(?=\{)'
).match
ENVELOPE_SUFFIX_RE = _compile_json_regex(rf"(?: , {ENVELOPE_MEMBER_PATTERN}){{0,3}} \}} \Z")


def _find_token(text: RawJSON, offset: int, expected_chars: str) -> int:
    """Return the offset after any whitespace at `offset`. Raises `ValueError` if none of `expected_chars` is there."""
    whitespace = _match_whitespace(text, offset)
    if not whitespace or text[whitespace.end()] not in expected_chars:
        raise ValueError(f"invalid JSON near offset {offset}")
    return whitespace.end()


def _normalize_key_escapes(key: RawJSON) -> RawJSON:
    """Give each key one spelling, so that an escaped "name" cannot bypass tool policy."""
    decoded = json.loads(f'"{from_raw(key)}"')
    return to_raw(json.dumps(decoded, ensure_ascii=False)[1:-1])


class ScannedObject(str):
    """The text of a large object together with its members, so that `split_object` need not scan it again."""

    fields: RawObject


def _scan_wrapped_call(text: RawJSON, offset: int) -> tuple[RawJSON, int]:
    """Return the object at `offset` as a `ScannedObject`, and its end offset."""
    fields, end = scan_object(text, offset)
    scanned = ScannedObject(text[offset:end])
    scanned.fields = fields
    return scanned, end


def scan_object(
    text: RawJSON, offset: int, known_meta: RawJSON = "{}", splits_wrapped_call: bool = False
) -> tuple[RawObject, int]:
    """Validate the object whose opening brace is at `offset`, and split it into its members.

    The last of a duplicate key wins. The `json` module's C scanners read each key and value. Whitespace between them is
    looked for only where the next character is not the expected one, because most peers write none.

    Args:
        known_meta: An object that is already validated. A modern peer repeats its `_meta` in every message, and
            comparing it is faster than scanning it.
        splits_wrapped_call: Whether "arguments" that look like those of call_tool become a `ScannedObject`.

    Returns:
        The members, and the offset after the closing brace.

    Raises:
        One of `JSON_SCAN_ERRORS` for invalid JSON.
    """
    fields: RawObject = {}
    while True:
        offset += 1  # past the opening brace or a comma
        if text[offset] != '"':
            offset = _find_token(text, offset, '"' if fields else '"}')
            if text[offset] == "}":
                return fields, offset + 1
        key, start = scan_string(text, offset + 1)
        if start - offset != len(key) + 2:  # the key has escapes
            key = _normalize_key_escapes(text[offset + 1 : start - 1])
        if text[start] != ":":
            start = _find_token(text, start, ":")
        start += 1
        if text[start] <= " ":
            start = _find_token(text, start, VALUE_START_CHARS)

        if key == "_meta" and text.startswith(known_meta, start):
            offset = start + len(known_meta)
            fields[key] = known_meta
        elif splits_wrapped_call and key == "arguments" and _match_wrapped_call(text, start):
            fields[key], offset = _scan_wrapped_call(text, start)
        else:
            offset = skip_value(text, start)[1]
            fields[key] = text[start:offset]

        if text[offset] == "}":
            return fields, offset + 1
        if text[offset] != ",":
            offset = _find_token(text, offset, ",}")
            if text[offset] == "}":
                return fields, offset + 1


def split_object(raw: RawJSON | None) -> RawObject:
    """Return the members of `raw`, or {} if it is not an object.

    `raw` must already be validated, and have no leading whitespace. The caller may modify the result. Keys have no
    quotes but are otherwise `RawJSON`, so a non-ASCII key must be looked up through `to_raw`.

        split_object('{"a": 1.0, "b": ["x"]}') == {"a": "1.0", "b": '["x"]'}
    """
    if not raw or raw[0] != "{":
        return {}
    if isinstance(raw, ScannedObject):
        return dict(raw.fields)
    return scan_object(raw, 0)[0]


def _scan_array(raw: RawJSON | None, scanner: Scanner) -> Iterator[tuple[RawJSON, Any]]:
    """Yield each element of `raw` with what `scanner` makes of it; nothing if it is not an array."""
    match = _match_next_element(raw or "")
    while match:
        value, end = scanner(match.string, match.end())
        yield match.string[match.end() : end], value
        match = _match_next_element(match.string, end)


def split_array(raw: RawJSON | None) -> list[RawJSON]:
    """Return the elements of `raw`, or [] if it is not an array."""
    return [element for element, _ in _scan_array(raw, skip_value)]


def iter_decoded_elements(raw: RawJSON) -> Iterator[tuple[RawJSON, Any]]:
    """Yield each element of an array with its decoded value."""
    for element, value in _scan_array(raw, _read_value):
        # The scanner has read each byte of UTF-8 as one character, which is correct only for ASCII.
        if not element.isascii():
            value = decode_json(element)
        yield element, value


def join_object(fields: Mapping[str, RawJSON]) -> RawJSON:
    """Return the object with these members. Keys are not escaped, so they must be as `split_object` returns them."""
    if not fields:
        return "{}"
    parts: list[str] = []  # joined once, so that a large value is copied once
    for key, value in fields.items():
        parts += (',"', key, '":', value)
    parts[0] = '{"'
    parts.append("}")
    return "".join(parts)


def join_array(elements: Iterable[RawJSON]) -> RawJSON:
    """Return the array with these elements."""
    return f"[{','.join(elements)}]"


def encode_fields(**values: object) -> RawObject:
    """Encode each keyword argument that is not None."""
    return {key: encode_json(value) for key, value in values.items() if value is not None}


def decode_json(raw: RawJSON | None) -> Any:
    """Return the value of validated `raw`, or None if `raw` is None or empty.

    Do not encode the value again to forward it: floats are rounded, and integers are truncated to 400 characters.
    """
    if not raw:
        return None
    return _read_value(from_raw(raw), 0)[0]


def decode_json_string(raw: RawJSON | None) -> str | None:
    """Return the value of `raw`, or None if it is not a string."""
    if not raw or raw[0] != '"':
        return None
    if "\\" in raw:
        return str(decode_json(raw))
    return from_raw(raw[1:-1])


def get_raw(raw: RawJSON | None, *keys: str) -> RawJSON | None:
    """Return `raw[key][key]...`, or None if a key is absent. A JSON null is returned as "null", which is truthy."""
    for key in keys:
        raw = split_object(raw).get(key)
    return raw


def transform_raw(raw: RawJSON, path: KeyPath, transform: Transform) -> RawJSON:
    """Apply `transform` to the values at `path`. Whatever does not change keeps its bytes.

    For example, the path ("content", "*", "uri") is the "uri" of each element of "content". A path that does not exist
    is not an error. A value for which `transform` returns None is removed from its object or array.

    `path` must not be empty, and cannot select an array element by index. If no value changes, the result is `raw`
    itself, so a caller can detect a change with `is`.
    """

    def transform_child(child: RawJSON) -> RawJSON | None:
        if len(path) > 1:
            return transform_raw(child, path[1:], transform)
        return transform(child)

    if raw[0] == "[" and path[0] == "*":
        elements = split_array(raw)
        new_elements = list(map(transform_child, elements))
        if new_elements == elements:
            return raw
        return join_array(filter(None, new_elements))
    fields = split_object(raw)
    changes = {key: transform_child(value) for key, value in fields.items() if path[0] in (key, "*")}
    new_fields = {**fields, **changes}
    if new_fields == fields:
        return raw
    return join_object({key: value for key, value in new_fields.items() if value})


def make_string_transform(rewrite: Callable[[str], str]) -> Transform:
    """Return a transform that applies `rewrite` to a string's value and leaves other types unchanged."""

    def transform(raw: RawJSON) -> RawJSON:
        value = decode_json_string(raw)
        if value is None:
            return raw
        new_value = rewrite(value)
        return raw if new_value == value else encode_json(new_value)

    return transform


def memoize_short_input(function: Callable[[RawJSON], T]) -> Callable[[RawJSON], T]:
    """Cache results for texts that peers repeat. A long text is user data, and is not kept.

    Callers share a cached result, so `function` must be pure and return an immutable value.
    """
    cached = functools.lru_cache(maxsize=16)(function)

    def call_function(raw: RawJSON) -> T:
        if len(raw) < MAX_MEMOIZED_LENGTH:
            return cached(raw)
        return function(raw)

    return call_function


def normalize_json_object(text: str) -> RawJSON:
    """Validate a JSON object that a person or a model typed, and put it on one line. Raises `ValueError`."""
    raw = replace_newlines(text.strip().encode()).decode(RAW_ENCODING)
    json.loads(raw, parse_int=len, parse_constant=_reject_json_constant)
    if raw[0] != "{":
        raise ValueError("expected an object")
    return raw


# --- Messages ---------------------------------------------------------------------------------------------------------


class Message:
    """A request (id and method), a notification (method only) or a response (id only).

    Attributes:
        id: As JSON text, so a string id includes its quotes. A response that mcproxy makes has none, since
            `serialize_response` is given the recipient's id.
        payload_key: "params", "result" or "error".
        fields: The payload's members. Change them through `set_field`, `transform_field` or `set_payload`: a direct
            assignment leaves `raw_payload` stale, and is then not sent.
        raw_payload: The payload as it was received, or "" if it must be joined from `fields`.
    """

    __slots__ = ("id", "method", "payload_key", "fields", "raw_payload")

    def __init__(
        self, id: RawJSON | None, method: str | None, payload_key: str, fields: RawObject, raw_payload: RawJSON = ""
    ) -> None:
        self.id = id
        self.method = method
        self.payload_key = payload_key
        self.fields = fields
        self.raw_payload = raw_payload

    @property
    def request_id(self) -> RawJSON | None:
        """The id, if this is a request."""
        return self.id if self.method else None

    def serialize_payload(self) -> RawJSON:
        """Return the payload, with its original bytes if no member has changed."""
        return self.raw_payload or join_object(self.fields)

    def set_field(self, key: str, value: RawJSON | None) -> None:
        """Set a member of the payload, or remove it if `value` is None."""
        if value == self.fields.get(key):
            return
        self.raw_payload = ""
        if value is None:
            del self.fields[key]
        else:
            self.fields[key] = value

    def set_payload(self, raw_payload: RawJSON) -> None:
        """Replace the whole payload."""
        self.raw_payload = raw_payload
        self.fields = split_object(raw_payload)

    def transform_field(self, path: KeyPath, transform: Transform) -> None:
        """Apply `transform` as `transform_raw` does. `path[0]` must name a member of the payload, and cannot be "*"."""
        value = self.fields.get(path[0])
        if not value:
            return
        if len(path) > 1:
            self.set_field(path[0], transform_raw(value, path[1:], transform))
        else:
            self.set_field(path[0], transform(value))

    def raise_for_error(self) -> Message:
        """Raise `ProxyError` if this is an error response; otherwise return it."""
        if self.payload_key == "error":
            error = decode_json(self.serialize_payload())
            raise ProxyError(error["message"], error["code"], error.get("data"))
        return self


class ErrorResponse(Message):
    """An error response that mcproxy made from an exception. `raise_for_error` keeps the exception's type."""

    __slots__ = ("error",)

    def __init__(self, error: ProxyError) -> None:
        super().__init__(None, None, "error", encode_fields(code=error.code, message=str(error), data=error.data))
        self.error = error

    def raise_for_error(self) -> Message:
        raise self.error


MessageOrBatch = Message | list[RawJSON]


def make_result(fields: RawObject | None = None) -> Message:
    """Return a successful response."""
    return Message(None, None, "result", fields or {})


def make_notification(method: str, fields: RawObject | None = None) -> Message:
    """Return a notification."""
    return Message(None, method, "params", fields or {})


def serialize_request(id: RawJSON | None, method: str, params: RawJSON) -> RawJSON:
    """Return a request, or a notification if `id` is None.

    A peer's envelope is never forwarded, because a duplicate "id" in it could refer to another peer's request.
    """
    name = encode_json_string(method)
    if id is None:
        return f'{{"jsonrpc":"2.0","method":{name},"params":{params}}}'
    return f'{{"jsonrpc":"2.0","id":{id},"method":{name},"params":{params}}}'


def serialize_response(id: RawJSON | None, response: Message) -> RawJSON:
    """Return a response. Only an error may have no `id`."""
    payload = response.raw_payload or response.serialize_payload()
    if id is None:
        return f'{{"jsonrpc":"2.0","error":{payload}}}'
    return f'{{"jsonrpc":"2.0","id":{id},"{response.payload_key}":{payload}}}'


def format_size_error(max_bytes: int) -> str:
    """Return the error text for a message that is too large."""
    return f"the message is over the limit of {max_bytes / 1e6:g} MB; request less data, or raise --max-message-mb"


class MalformedMessageError(ProxyError):
    """A line that is not a valid message.

    Attributes:
        id: The message's id if it could still be read, so that the request does not go unanswered; else None.
        is_response: Whether the line looks like a response, in which case `id` is that of a request from mcproxy.
    """

    def __init__(self, message: str, code: int, id: RawJSON | None, is_response: bool) -> None:
        super().__init__(message, code)
        self.id = id
        self.is_response = is_response


class TruncatedMessage(bytes):
    """The two ends of an oversized message. A byte that is invalid UTF-8 separates them, so parsing always fails.

    It is delivered like any other line. `parse_message` then raises an error with the id that it finds at either end,
    so only that request fails and the connection stays open.
    """

    EDGE_BYTES = 1024

    @classmethod
    def from_parts(cls, head: bytes, tail: bytes = b"") -> TruncatedMessage:
        """Keep the start of `head` and the end of `tail`."""
        return cls(head[: cls.EDGE_BYTES] + b"\xff" + tail[-cls.EDGE_BYTES :])


def extract_message_id(line: bytes) -> tuple[RawJSON | None, bool]:
    """Return a message's id and whether it is a response, from only the two ends of `line`.

    `line` is not validated, and may be truncated. The id is None for a notification, and also for an envelope that
    the patterns above do not match, such as one with no payload or with an unknown member.
    """
    prefix = _match_envelope_prefix(to_raw(line[: TruncatedMessage.EDGE_BYTES].decode(errors="replace")))
    if not prefix:
        return None, False
    id = prefix[2]
    if not id:
        suffix = ENVELOPE_SUFFIX_RE.search(to_raw(line[-TruncatedMessage.EDGE_BYTES :].decode(errors="replace")))
        if suffix:
            id = suffix[2]
    return id, prefix[4] != "params"


def _validate_utf8(data: bytes) -> None:
    """Raise `UnicodeDecodeError` for invalid UTF-8, without holding the decoded text in memory."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    for offset in range(0, len(data), UTF8_CHUNK_BYTES):
        decoder.decode(data[offset : offset + UTF8_CHUNK_BYTES])
    decoder.decode(b"", final=True)


def parse_message(line: bytes, known_meta: RawJSON = "{}") -> MessageOrBatch:
    """Validate `line` as UTF-8 and JSON; return its message, or the texts of a batch.

    A usual envelope is matched by regular expressions, so that only the payload is scanned, once. Every other line
    goes to `_parse_any_envelope`, which decides whether it is a valid message.

    Args:
        line: One message with no CR or LF, since its payload may be forwarded within a line; see `replace_newlines`.
        known_meta: See `scan_object`.

    Returns:
        A `Message`, or the elements of a non-empty array, each of which the caller must parse in turn.

    Raises:
        MalformedMessageError: `line` is invalid, too deeply nested, or a `TruncatedMessage`.
    """
    try:
        text = line.decode(RAW_ENCODING)
        if not text.isascii():
            _validate_utf8(line)
        prefix = _match_common_prefix(text) or _match_envelope_prefix(text)
        if not prefix:
            return _parse_any_envelope(text)
        start = prefix.end()
        if text[start] != "{":
            return _parse_any_envelope(text)
        version, id, method, payload_key = prefix.groups()
        fields, end = scan_object(text, start, known_meta, len(text) > LARGE_MESSAGE_BYTES)
        if text[end:] != "}":
            suffix = ENVELOPE_SUFFIX_RE.match(text, end)
            if not suffix:
                return _parse_any_envelope(text)
            version = suffix[1] or version
            id = suffix[2] or id
            method = suffix[3] or method
        # An error response takes the general path, which validates its code and message.
        if version and (payload_key == "params" if method else id and payload_key == "result"):
            return Message(id, method, payload_key, fields, text[start:end])
        return _parse_any_envelope(text)
    except (RecursionError, MemoryError, *JSON_SCAN_ERRORS) as error:
        reason, code = _describe_parse_error(line, error)
    raise MalformedMessageError(reason, code, *extract_message_id(line))


def _describe_parse_error(line: bytes, error: BaseException) -> tuple[str, int]:
    """Return the reason and the JSON-RPC code for an exception from scanning `line`."""
    if isinstance(line, TruncatedMessage):
        return "over the size limit", INVALID_REQUEST
    if isinstance(error, RecursionError):
        return "nested deeper than the limit of about 1,000 levels", INVALID_REQUEST
    if isinstance(error, MemoryError):
        return "too large for the memory that this process may use", INVALID_REQUEST
    if isinstance(error, UnicodeError):
        return "not valid UTF-8", PARSE_ERROR
    return "not valid JSON", PARSE_ERROR


def _parse_any_envelope(text: RawJSON) -> MessageOrBatch:
    """Parse a batch, an error, or a message with an unusual envelope.

    It tolerates a byte order mark, absent or null "params", and a null "error" beside a "result" or the reverse.

    Raises:
        MalformedMessageError: The text is JSON, but not a JSON-RPC message. Invalid JSON raises as in `scan_object`.
    """
    text = text.removeprefix(to_raw("\ufeff")).strip(" \t\r\n")
    if skip_value(text, 0)[1] != len(text):
        raise ValueError("text after the message")
    batch = split_array(text)
    if batch:
        return batch
    envelope = split_object(text)
    id = envelope.get("id")
    method = decode_json_string(envelope.get("method"))
    is_response = "method" not in envelope and ("result" in envelope or "error" in envelope)
    response_keys = [key for key in ("result", "error") if envelope.get(key, "null") != "null"]
    payload_key = "params"
    if is_response and response_keys:
        payload_key = response_keys[0]
    if is_response and id == "null":
        id = None
    payload = envelope.get(payload_key, "null")
    fields = split_object(payload)

    if id is not None and not is_valid_id(id):
        reason = '"id" is neither a string nor an integer'
        id = None
    elif decode_json_string(envelope.get("jsonrpc")) != "2.0":
        reason = '"jsonrpc": "2.0" is missing'
    elif not method and not (is_response and len(response_keys) == 1):
        reason = 'expected "method", or exactly one of "result" and "error"'
    elif payload != "null" and payload[0] != "{":
        reason = f'"{payload_key}" is not an object'
    elif payload_key == "error" and not _is_valid_error(fields):
        reason = '"error" lacks an integer code or a message'
    else:
        return Message(id, method, payload_key, fields, payload if fields else "")
    raise MalformedMessageError(f"not a JSON-RPC message: {reason}", INVALID_REQUEST, id, is_response)


def _is_valid_error(fields: RawObject) -> bool:
    return type(decode_json(fields.get("code"))) is int and decode_json_string(fields.get("message")) is not None


# --- Framing ----------------------------------------------------------------------------------------------------------
#
# Each transport's framing is decoded to the same output: the bytes of one message, for `parse_message`. All of them
# accumulate a message in a `LineDecoder`, which is therefore where they enforce the size limit.

# As integers, which `in` finds faster than bytes.
CR = ord("\r")
LF = ord("\n")


def replace_newlines(data: bytes) -> bytes:
    """Replace CR and LF with tabs. JSON treats all three alike, and some readers end a line at CR."""
    return data.replace(b"\r", b"\t").replace(b"\n", b"\t")


def split_lines(chunk: bytes) -> list[bytes]:
    """Split after each CR, LF or CRLF. Most chunks of a large message have none, which `in` finds much faster."""
    if LF in chunk or CR in chunk or not chunk:
        return chunk.splitlines(keepends=True)
    return [chunk]


class LineDecoder:
    """Splits a stream into lines. A line over `max_bytes` is not kept, and comes out as a `TruncatedMessage`.

    Call `feed` for a stream in which LF ends a line. With any other framing, call `append` for each part of a message
    and `flush` at its end. Lines are returned without the LF, and may be empty.

    An oversized line is returned exactly once. That happens as soon as it exceeds the limit if its start holds the id,
    so that the request fails without waiting for the rest. Otherwise it happens at its end, which may hold the id.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = 0  # of the unfinished line
        self._parts: list[bytes] = []
        self._oversized_head: bytes | None = None  # the start of an oversized line that is not yet reported

    def feed(self, data: bytes) -> list[bytes]:
        """Return the lines that `data` completes."""
        if LF not in data:
            return self.append(data)
        # On all but short lines, this is much faster than `bytes.split`, which compares one byte at a time.
        lines = [line[:-1] for line in io.BytesIO(data).readlines()]
        remainder = b"" if data[-1] == LF else lines.pop() + data[-1:]
        # Lines are checked one by one only if the unfinished line and `data` together exceed the limit.
        if self.size + len(data) > self.max_bytes:
            pieces = lines
            lines = []
            for piece in pieces:
                lines += self.append(piece) + self.flush()
        elif self.size:
            self._parts.append(lines[0])
            lines[:1] = self.flush()
        if remainder:
            lines += self.append(remainder)
        return lines

    def append(self, data: bytes) -> list[bytes]:
        """Extend the unfinished line. Return it, truncated, if it has just become oversized and its id is known."""
        was_oversized = self.size > self.max_bytes
        self._parts.append(data)
        self.size += len(data)
        if self.size <= self.max_bytes:
            return []
        buffered = b"".join(self._parts)
        self._parts = [buffered[-TruncatedMessage.EDGE_BYTES :]]
        if was_oversized:
            return []
        truncated = TruncatedMessage.from_parts(buffered)
        if extract_message_id(truncated)[0]:
            return [truncated]
        self._oversized_head = buffered[: TruncatedMessage.EDGE_BYTES]
        return []

    def flush(self) -> list[bytes]:
        """End the unfinished line and return it, unless `append` already has."""
        line = b"".join(self._parts)
        head = self._oversized_head
        is_oversized = self.size > self.max_bytes
        self._parts = []
        self.size = 0
        self._oversized_head = None
        if head:
            return [TruncatedMessage.from_parts(head, line)]
        if is_oversized:
            return []
        return [line]

    def peek(self) -> bytes:
        """Return the start of the unfinished line, for diagnostics."""
        return b"".join(self._parts[:4])[:4096]


class SSEDecoder:
    """Splits a server-sent event stream into (type, data) pairs, and tracks where and when to resume it.

    An event's data has a tab before each of its data lines, and keeps the space after "data:". Both are whitespace in
    JSON, but a caller must strip other data. An event with blank data is not yielded, though its id takes effect.

    Attributes:
        last_id: The id as of the last complete event, for the Last-Event-ID header; "" if there is none.
        retry_seconds: The reconnection delay that the server last set. Both attributes survive `reset`.
    """

    def __init__(self, max_bytes: int) -> None:
        self.last_id = ""
        self.retry_seconds = 1.0
        self._max_bytes = max_bytes
        self.reset()

    def reset(self) -> None:
        """Begin a new stream. An unfinished event of the previous one is dropped."""
        self._data = LineDecoder(self._max_bytes)  # receives data lines as they arrive, which bounds them
        self._line = b""  # any other line, or the start of one
        self._is_in_data = False
        self._is_after_cr = False
        self._event_type = "message"
        self._event_id = self.last_id

    def feed(self, chunk: bytes) -> Iterator[tuple[str, bytes]]:
        """Yield the events that `chunk` completes."""
        was_after_cr = self._is_after_cr
        self._is_after_cr = chunk.endswith(b"\r")
        if was_after_cr:  # a CRLF may span two chunks
            chunk = chunk.removeprefix(b"\n")
        for piece in split_lines(chunk):
            text = piece.rstrip(b"\r\n")
            ends_line = len(text) < len(piece)
            if not self._is_in_data:
                text = self._extend_line(text)
            if self._is_in_data:
                for truncated in self._data.append(text):
                    yield self._event_type, truncated
                self._is_in_data = not ends_line
            elif ends_line:
                yield from self._process_line()

    def _extend_line(self, text: bytes) -> bytes:
        """Buffer `text`. If the line turns out to be a data line, return the data so far."""
        line = (self._line + text).removeprefix(codecs.BOM_UTF8)
        if not line.startswith(b"data:"):
            self._line = line[:8192]
            return b""
        self._line = b""
        self._is_in_data = True
        return b"\t" + line[5:]  # the tab stands for the line break between data lines

    def _process_line(self) -> Iterator[tuple[str, bytes]]:
        """Apply one field, or dispatch the event at a blank line."""
        name, colon, value = self._line.decode(errors="replace").partition(":")
        self._line = b""
        value = value.removeprefix(" ")
        if name == "event":
            self._event_type = value or "message"
        elif name == "id" and "\0" not in value:
            self._event_id = value
        elif name == "retry" and re.fullmatch("[0-9]{1,9}", value):
            self.retry_seconds = int(value) / 1000
        elif not name and not colon:
            event_type = self._event_type
            self._event_type = "message"
            self.last_id = self._event_id
            for data in self._data.flush():
                if data and not data.isspace():
                    yield event_type, data


def iter_json_documents(chunks: Iterable[bytes], max_bytes: int) -> Iterator[bytes]:
    """Yield the messages in a JSON body: either one on each line, or one document that spans lines.

    Content-Type does not distinguish the two. So each line is yielded until one is not a whole JSON value; that line
    and the rest of the body are then one document.
    """
    document = LineDecoder(max_bytes)
    is_multiline = False
    first_line: list[bytes] = []
    for chunk in chunks:
        for piece in split_lines(chunk):
            yield from document.append(replace_newlines(piece))
            if is_multiline or not piece.endswith(b"\n"):
                continue
            first_line = [line for line in document.flush() if not line.isspace()]
            if all(map(_is_complete_json, first_line)):
                yield from first_line
            else:
                is_multiline = True
                yield from document.append(first_line[0])
    yield from (line for line in document.flush() if line.strip())


def _is_complete_json(line: bytes) -> bool:
    """Return whether `line` starts with a whole JSON value. An oversized line counts as one."""
    if isinstance(line, TruncatedMessage):
        return True
    try:
        skip_value(line.decode(RAW_ENCODING).lstrip(), 0)
    except (RecursionError, *JSON_SCAN_ERRORS):
        return False
    return True


# Opcodes of RFC 6455.
WS_CONTINUATION = 0
WS_TEXT = 1
WS_BINARY = 2
WS_CLOSE = 8
WS_PING = 9
WS_PONG = 10
WS_READ_BYTES = 1 << 20


def encode_websocket_frame(opcode: int, payload: bytes) -> bytes:
    """Return a client's final, masked frame (RFC 6455, section 5.2)."""
    size = len(payload)
    if size < 126:
        length = bytes([0x80 | size])
    elif size < 65536:
        length = bytes([0x80 | 126]) + size.to_bytes(2)
    else:
        length = bytes([0x80 | 127]) + size.to_bytes(8)
    mask = os.urandom(4)
    repeated_mask = (mask * (size // 4 + 1))[:size]
    # One XOR of two large integers runs in C, unlike a loop over the bytes.
    masked = int.from_bytes(payload) ^ int.from_bytes(repeated_mask)
    return bytes([0x80 | opcode]) + length + mask + masked.to_bytes(size)


def read_websocket_messages(read: Callable[[int], bytes], max_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield (opcode, payload) for each message and control frame. `read(n)` returns fewer than n bytes only at EOF.

    Fragments are joined, and a binary message is yielded as `WS_TEXT` too. The caller must answer `WS_PING` and stop
    at `WS_CLOSE`, since the iterator ends only by raising.

    Raises:
        EOFError: The connection was closed, within a frame or between two.
        ValueError: A frame is masked, has a reserved bit or an unknown opcode, or is an invalid control frame.
    """

    def read_exactly(size: int) -> bytes:
        data = read(size)
        if len(data) < size:
            raise EOFError("the connection was closed within a frame")
        return data

    message = LineDecoder(max_bytes)
    while True:
        flags, size = read_exactly(2)
        opcode = flags & 0x0F
        is_final = flags & 0x80
        is_control = opcode in (WS_CLOSE, WS_PING, WS_PONG) and is_final and size < 126
        is_data = opcode in (WS_CONTINUATION, WS_TEXT, WS_BINARY)
        has_reserved_bits_or_mask = flags & 0x70 or size & 0x80
        if has_reserved_bits_or_mask or not (is_control or is_data):
            raise ValueError("the server sent an invalid WebSocket frame")
        if is_control:
            yield opcode, read_exactly(size)
            continue
        if size == 126:
            size = int.from_bytes(read_exactly(2))
        elif size == 127:
            size = int.from_bytes(read_exactly(8))
        for offset in range(0, size, WS_READ_BYTES):
            data = read_exactly(min(size - offset, WS_READ_BYTES))
            for truncated in message.append(replace_newlines(data)):
                yield WS_TEXT, truncated
        if is_final:
            for data in message.flush():
                yield WS_TEXT, data


# ======================================================================================================================
# Protocol: methods, versions and the translations between them. No I/O.
#
# `ClientContext` is what a host has declared. The schemas reject what would make a host discard a whole list or drop
# its connection. The translations convert between the eras, and downgrade newer content for older versions.
# ======================================================================================================================

MODERN_VERSION = "2026-07-28"
LEGACY_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")  # newest first
LEGACY_VERSIONS_JSON = frozenset(map(encode_json, LEGACY_VERSIONS))
BATCH_VERSION = "2025-03-26"  # the only version with JSON-RPC batches
LEGACY_TASKS_VERSION = "2025-11-25"  # the only legacy version with tasks and URL elicitation

META_PREFIX = "io.modelcontextprotocol/"
META_PROTOCOL_VERSION = META_PREFIX + "protocolVersion"
META_CLIENT_CAPABILITIES = META_PREFIX + "clientCapabilities"
META_CLIENT_INFO = META_PREFIX + "clientInfo"
META_LOG_LEVEL = META_PREFIX + "logLevel"
META_SERVER_INFO = META_PREFIX + "serverInfo"
META_SUBSCRIPTION_ID = META_PREFIX + "subscriptionId"
TASKS_EXTENSION = META_PREFIX + "tasks"
APPS_EXTENSION = META_PREFIX + "ui"

IMPLEMENTATION_INFO = encode_json({"name": "mcproxy", "version": __version__})
SERVER_INFO_META = join_object({META_SERVER_INFO: IMPLEMENTATION_INFO})
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

ELICIT = "elicitation/create"
SAMPLE = "sampling/createMessage"
LIST_ROOTS = "roots/list"
LISTEN = "subscriptions/listen"
HANDSHAKE_METHODS = ("initialize", "server/discover")
LEGACY_ONLY_METHODS = {
    "initialize",
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
    "tasks/list",
    "tasks/result",
}
MODERN_ONLY_METHODS = {"server/discover", LISTEN, "tasks/update"}
MULTI_ROUND_TRIP_METHODS = ("tools/call", "prompts/get", "resources/read")  # may return input_required
INPUT_REQUEST_CAPABILITIES = {ELICIT: "elicitation", SAMPLE: "sampling", LIST_ROOTS: "roots"}

NOTIFY_INITIALIZED = "notifications/initialized"
NOTIFY_CANCELLED = "notifications/cancelled"
NOTIFY_PROGRESS = "notifications/progress"
NOTIFY_LOG_MESSAGE = "notifications/message"
NOTIFY_ROOTS_CHANGED = "notifications/roots/list_changed"
NOTIFY_RESOURCE_UPDATED = "notifications/resources/updated"
NOTIFY_SUBSCRIPTION_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"

# Members of a listen filter.
FILTER_RESOURCE_URIS = "resourceSubscriptions"
FILTER_TASK_IDS = "taskIds"
# Notifications for subscribers: the filter member, and the param that names the topic.
SUBSCRIPTION_NOTIFICATIONS = {
    NOTIFY_RESOURCE_UPDATED: (FILTER_RESOURCE_URIS, "uri"),
    "notifications/tasks": (FILTER_TASK_IDS, "taskId"),
}
# Legacy notifications for the host that owns an object: the object's type.
OWNER_SCOPED_NOTIFICATIONS = {"notifications/tasks/status": "task", "notifications/elicitation/complete": "elicitation"}


class ListKind(NamedTuple):
    """One of a server's four lists."""

    result_key: str  # the member of the result that holds the list
    method: str
    capability: str
    id_key: str  # the member that identifies an item

    @property
    def changed_notification(self) -> str:
        """The method that announces a change to this list."""
        return f"notifications/{self.capability}/list_changed"

    @property
    def filter_key(self) -> str:
        """The member of a listen filter that requests that notification."""
        return f"{self.capability}ListChanged"


TOOLS = ListKind("tools", "tools/list", "tools", "name")
PROMPTS = ListKind("prompts", "prompts/list", "prompts", "name")
RESOURCES = ListKind("resources", "resources/list", "resources", "uri")
TEMPLATES = ListKind("resourceTemplates", "resources/templates/list", "resources", "uriTemplate")
LIST_KINDS = (TOOLS, PROMPTS, RESOURCES, TEMPLATES)
LIST_CHANGED_NOTIFICATIONS = {kind.changed_notification for kind in LIST_KINDS}
LIST_METHODS = {kind.method for kind in LIST_KINDS}
CACHEABLE_METHODS = {"server/discover", "resources/read", *LIST_METHODS}

CONTENT_PATHS: dict[str, KeyPath] = {  # where each method's payload holds content blocks
    "tools/call": ("content", "*"),
    "tasks/result": ("content", "*"),
    "tasks/get": ("result", "content", "*"),
    "prompts/get": ("messages", "*", "content"),
    "resources/read": ("contents", "*"),
    SAMPLE: ("messages", "*", "content"),
}
RELATED_TASK_PATH = ("_meta", META_PREFIX + "related-task", "taskId")


class Feature(enum.StrEnum):
    """A protocol feature, with the version that introduced it. Versions are dates, so they compare as strings.

    Members with the same version are aliases of one enum member. Pass them to `has_feature`, and never use one as a
    key or compare two.
    """

    AUDIO = "2025-03-26"
    COMPLETIONS_CAPABILITY = "2025-03-26"
    ELICITATION = "2025-06-18"
    RESOURCE_LINKS = "2025-06-18"
    STRUCTURED_CONTENT = "2025-06-18"
    TITLED_ENUMS = "2025-11-25"
    MULTI_BLOCK_SAMPLING = "2025-11-25"
    ERRORS_WITHOUT_ID = "2025-11-25"


def has_feature(protocol_version: str, feature: Feature) -> bool:
    """Return whether `protocol_version` has `feature`."""
    return protocol_version >= feature


class ClientContext:
    """What a host has declared: once for a legacy connection, or on each modern request. Immutable.

    Attributes:
        capabilities: As the host declared them. A server is told only those that it can use with this host.
        client_info: The host's name and version, which servers are given; mcproxy's own by default.
        log_level: The least severe level of log messages that the host requests, or None if it has set none.
    """

    def __init__(
        self,
        protocol_version: str,
        capabilities: RawJSON,
        client_info: RawJSON = IMPLEMENTATION_INFO,
        log_level: str | None = None,
    ) -> None:
        self.protocol_version = protocol_version
        self.is_modern = protocol_version == MODERN_VERSION
        self.capabilities = capabilities
        self.client_info = client_info
        self.log_level = log_level
        self.has_structured_content = has_feature(protocol_version, Feature.STRUCTURED_CONTENT)

    @functools.cached_property
    def request_meta(self) -> RawJSON:
        """The members of `_meta` that declare this context to a modern server, without braces."""
        meta = {
            META_PROTOCOL_VERSION: encode_json(MODERN_VERSION),
            META_CLIENT_CAPABILITIES: self._get_forwarded_capabilities(is_modern_server=True),
            META_CLIENT_INFO: self.client_info,
        }
        if self.log_level:
            meta[META_LOG_LEVEL] = encode_json(self.log_level)
        return join_object(meta)[1:-1]

    def build_initialize_params(self) -> RawObject:
        """Return the params of `initialize` that declare this context to a legacy server."""
        protocol_version = LEGACY_VERSIONS[0] if self.is_modern else self.protocol_version
        return {
            "protocolVersion": encode_json(protocol_version),
            "capabilities": self._get_forwarded_capabilities(is_modern_server=False),
            "clientInfo": self.client_info,
        }

    def with_log_level(self, log_level: str | None) -> ClientContext:
        """Return a copy with another log level."""
        return ClientContext(self.protocol_version, self.capabilities, self.client_info, log_level)

    def with_shared_capabilities(self, capabilities: RawJSON) -> ClientContext:
        """Return a context of the same era that identifies no host, for a process that hosts share."""
        return ClientContext(MODERN_VERSION if self.is_modern else LEGACY_VERSIONS[0], capabilities)

    def filter_server_capabilities(self, server_version: str, capabilities: Mapping[str, Any]) -> dict[str, Any]:
        """Return the app and task capabilities of a server that this host can use. Tasks stay within their era.

        `server_version` is the protocol version of that server. The result has at most the keys "extensions" and
        "tasks", for the caller to merge into the capabilities that mcproxy declares.
        """
        is_same_version = server_version == self.protocol_version
        extension_names = [APPS_EXTENSION]
        if is_same_version and self.is_modern:
            extension_names.append(TASKS_EXTENSION)
        usable: dict[str, Any] = {}
        for name in extension_names:
            settings = get_nested(capabilities, "extensions", name)
            if isinstance(settings, dict):
                usable.setdefault("extensions", {})[name] = settings
        if "tasks" in capabilities and is_same_version and server_version == LEGACY_TASKS_VERSION:
            routable: dict[str, Any] = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
            declared = [key for key in routable if get_nested(capabilities, "tasks", key) is not None]
            usable["tasks"] = {key: routable[key] for key in declared}
        return usable

    def accepts_notification(self, notification: Message) -> bool:
        """Return whether a server's notification may be sent. A modern host gets log messages only on request.

        `notification` must have passed `validate_params`, which guarantees that a log message has a known level.
        """
        if notification.method in OWNER_SCOPED_NOTIFICATIONS:
            return self.protocol_version == LEGACY_TASKS_VERSION
        if notification.method != NOTIFY_LOG_MESSAGE:
            return True
        if not self.log_level:
            return not self.is_modern
        level = decode_json_string(notification.fields["level"])
        return LOG_LEVELS.index(level) >= LOG_LEVELS.index(self.log_level)

    def get_missing_capability(self, method: str, params: RawObject) -> dict[str, Any] | None:
        """Return the capability that an input request needs and the host lacks, or None.

        The result is a fragment of a capabilities object: {"elicitation": {"url": {}}} for a URL elicitation to a host
        that supports only forms. A `method` that is not an input request needs no capability.
        """
        name = INPUT_REQUEST_CAPABILITIES.get(method)
        if not name:
            return None
        required: dict[str, Any] = {}
        if decode_json_string(params.get("mode")) == "url":
            required = {"url": {}}
        elif params.get("tools", "null") != "null" or params.get("toolChoice", "null") != "null":
            required = {"tools": {}}
        declared = get_nested(decode_json(self.capabilities), name)
        is_too_old = method == ELICIT and not has_feature(self.protocol_version, Feature.ELICITATION)
        if is_too_old or not isinstance(declared, dict):
            return {name: required}
        # An elicitation capability with no mode means forms, so "form" must be declared only beside "url".
        if not required and method == ELICIT and "url" in declared:
            required = {"form": {}}
        if required.keys() <= declared.keys():
            return None
        return {name: required}

    def require_capability(self, missing_capability: object, message: str) -> None:
        """Raise the modern era's error for a result of `get_missing_capability`, unless that is None.

        The legacy era has no such error, so this returns for a legacy host, and the caller must still refuse.
        """
        if self.is_modern and missing_capability:
            raise ProxyError(message, MISSING_CAPABILITY, {"requiredCapabilities": missing_capability})

    def require_tasks(self) -> None:
        """Raise if a modern request does not declare the tasks extension."""
        if not get_raw(self.capabilities, "extensions", TASKS_EXTENSION):
            missing_capability = decode_json(TASKS_CLIENT_CONTEXT.capabilities)
            self.require_capability(missing_capability, f"this request must declare the extension {TASKS_EXTENSION}")

    def _get_forwarded_capabilities(self, is_modern_server: bool) -> RawJSON:
        """Return the capabilities that a server of that era can use with this host."""
        fields = split_object(self.capabilities)
        if is_modern_server != self.is_modern:
            fields.pop("tasks", None)  # the eras' tasks are incompatible
            if "roots" in fields:
                fields["roots"] = "{}"  # the modern era has no listChanged for roots
        # A server that could list the host's tasks would see those of other servers.
        capabilities = transform_raw(join_object(fields), ("tasks", "list"), lambda _: None)
        if is_modern_server and self.is_modern:
            return capabilities
        return transform_raw(capabilities, ("extensions", TASKS_EXTENSION), lambda _: None)


DEFAULT_CLIENT_CONTEXT = ClientContext(LEGACY_VERSIONS[0], "{}")  # of a host before its handshake
TASKS_CLIENT_CONTEXT = ClientContext(MODERN_VERSION, encode_json({"extensions": {TASKS_EXTENSION: {}}}))


class RequestMeta(NamedTuple):
    """The parts of a request's `_meta`."""

    context_fields: tuple[RawJSON | None, ...]  # the arguments of `parse_client_context`
    progress_token: RawJSON | None
    extra_meta: RawJSON  # all other members, without braces; they are forwarded unchanged


@memoize_short_input
def parse_request_meta(meta: RawJSON) -> RequestMeta:
    """Split a request's `_meta`. Raises `ProxyError` if it is neither an object nor null.

    An invalid progress token is dropped. For '{"progressToken":7,"trace":"a"}', `progress_token` is "7",
    `extra_meta` is '"trace":"a"', and each of the `context_fields` is None.
    """
    if meta[0] != "{" and meta != "null":
        raise ProxyError("_meta must be an object", INVALID_PARAMS)
    fields = split_object(meta)
    context_keys = (META_PROTOCOL_VERSION, META_CLIENT_CAPABILITIES, META_CLIENT_INFO, META_LOG_LEVEL)
    context_fields = tuple([fields.pop(key, None) for key in context_keys])
    progress_token = fields.pop("progressToken", None)
    if progress_token and not is_valid_id(progress_token):
        progress_token = None
    return RequestMeta(context_fields, progress_token, join_object(fields)[1:-1])


@functools.lru_cache(maxsize=16)
def parse_client_context(
    raw_version: RawJSON | None, capabilities: RawJSON | None, client_info: RawJSON | None, raw_level: RawJSON | None
) -> ClientContext:
    """Validate what a modern request declares. Requests that declare the same share one cached context.

    Raises:
        ProxyError: With `UNSUPPORTED_VERSION` and the supported versions for any version but `MODERN_VERSION`, even a
            legacy one. With `INVALID_PARAMS` for any other invalid member, or an absent version or capabilities.
    """
    version = decode_json_string(raw_version)
    if version is not None and version != MODERN_VERSION:
        hint = f"use {MODERN_VERSION}, or send initialize for an earlier one"
        data = {"supported": [MODERN_VERSION, *LEGACY_VERSIONS], "requested": version}
        raise ProxyError(f"protocol version {version[:40]} is not supported here; {hint}", UNSUPPORTED_VERSION, data)
    if version is None or not capabilities or capabilities[0] != "{":
        key = META_CLIENT_CAPABILITIES if version else META_PROTOCOL_VERSION
        raise ProxyError(f"the request's _meta lacks a valid {key}; add it, or send initialize first", INVALID_PARAMS)
    if client_info and violates_schema(client_info, IMPLEMENTATION_SCHEMA):
        raise ProxyError(f"{META_CLIENT_INFO} needs a name and a version", INVALID_PARAMS)
    context = ClientContext(MODERN_VERSION, capabilities, client_info or IMPLEMENTATION_INFO)
    if raw_level:
        return context.with_log_level(parse_log_level(raw_level))
    return context


def parse_log_level(raw_level: RawJSON | None) -> str:
    """Validate a log level. Raises `ProxyError`."""
    level = decode_json_string(raw_level)
    if level is None or level not in LOG_LEVELS:
        raise ProxyError(f"the log level must be one of {', '.join(LOG_LEVELS)}", INVALID_PARAMS)
    return level


def build_handshake_result(
    context: ClientContext, capabilities: Mapping[str, Any], instructions: str | None
) -> Message:
    """Return the result of `initialize` or `server/discover`."""
    if context.is_modern:
        fields = encode_fields(supportedVersions=[MODERN_VERSION, *LEGACY_VERSIONS])
    else:
        fields = {"protocolVersion": encode_json(context.protocol_version), "serverInfo": IMPLEMENTATION_INFO}
    fields.update(encode_fields(capabilities=capabilities, instructions=instructions))
    return make_result(fields)


def get_required_string(params: Mapping[str, RawJSON], key: str) -> str:
    """Return a string param. Raises `ProxyError` if it is missing or of another type."""
    value = decode_json_string(params.get(key))
    if value is None:
        raise ProxyError(f'"{key}" is missing, or is not a string', INVALID_PARAMS)
    return value


def make_request_state_error() -> ProxyError:
    """Return the error for a retry that matches no suspended request."""
    reason = "this requestState is unknown: it has expired, was already used, or belongs to another request"
    return ProxyError(f"{reason}; nothing was run, so send the request again without requestState", INVALID_PARAMS)


# --- Message schemas --------------------------------------------------------------------------------------------------

# A message schema is one of: a type or a tuple of types; a set of allowed strings; a list that holds the schema of an
# array's elements; a dict of an object's members, where "!" marks a required key; or UNIT_INTERVAL.
#
# A member that a schema does not name is allowed, so extensions are forwarded. Types are compared exactly, so a boolean
# is not an `int`. The type `object` accepts any value, including null.
NUMBER_TYPES = (int, float)
UNIT_INTERVAL = "a number from 0 to 1"

IMPLEMENTATION_SCHEMA = {"name!": str, "version!": str}
ICON_SCHEMA = {"src!": str, "sizes": [str], "mimeType": str, "theme": {"light", "dark"}}
BASE_ITEM_SCHEMA = {"name!": str, "title": str, "description": str, "_meta": dict, "icons": [ICON_SCHEMA]}
BASE_RESOURCE_SCHEMA = {
    **BASE_ITEM_SCHEMA,
    "mimeType": str,
    "annotations": {"audience": [{"user", "assistant"}], "priority": UNIT_INTERVAL, "lastModified": str},
}
MESSAGE_SCHEMAS: dict[str, Any] = {  # by list or method
    TOOLS.result_key: {
        **BASE_ITEM_SCHEMA,
        "inputSchema!": {"type!": {"object"}, "$schema": str, "properties": dict, "required": [str]},
        "outputSchema": {"$schema": str, "properties": dict, "required": [str]},
        "annotations": {
            "title": str,
            "readOnlyHint": bool,
            "destructiveHint": bool,
            "idempotentHint": bool,
            "openWorldHint": bool,
        },
        "execution": {"taskSupport": {"forbidden", "optional", "required"}},
    },
    PROMPTS.result_key: {
        **BASE_ITEM_SCHEMA,
        "arguments": [{"name!": str, "title": str, "description": str, "required": bool}],
    },
    RESOURCES.result_key: {**BASE_RESOURCE_SCHEMA, "uri!": str, "size": int},
    TEMPLATES.result_key: {**BASE_RESOURCE_SCHEMA, "uriTemplate!": str},
    NOTIFY_PROGRESS: {"progress!": NUMBER_TYPES, "total": NUMBER_TYPES, "message": str, "_meta": dict},
    NOTIFY_LOG_MESSAGE: {"level!": set(LOG_LEVELS), "data!": object, "logger": str, "_meta": dict},
    NOTIFY_RESOURCE_UPDATED: {"uri!": str, "_meta": dict},
    "notifications/elicitation/complete": {"elicitationId!": str, "_meta": dict},
    ELICIT: {"message!": str, "requestedSchema": {"properties!": dict}, "url": str, "_meta": dict},
    SAMPLE: {
        "messages!": [{"role!": str, "content!": (dict, list)}],
        "maxTokens!": int,
        "tools": list,
        "toolChoice": dict,
    },
}


def _iter_schema_violations(value: Any, schema: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, bool]]:
    """Yield the path of each violation, and whether it is only a null in place of an optional member."""
    if isinstance(schema, dict) and isinstance(value, dict):
        for marked_key, member_schema in schema.items():
            key = marked_key.rstrip("!")
            is_optional = key == marked_key
            if key not in value:
                if not is_optional:
                    yield (*path, key), False
            elif value[key] is None and member_schema is not object:
                yield (*path, key), is_optional
            elif type(value[key]) is not member_schema:
                yield from _iter_schema_violations(value[key], member_schema, (*path, key))
    elif isinstance(schema, list) and isinstance(value, list):
        for element in value:
            if type(element) is not schema[0]:
                yield from _iter_schema_violations(element, schema[0], (*path, "*"))
    elif not _matches_type(value, schema):
        yield path, False


def _matches_type(value: Any, schema: Any) -> bool:
    """Return whether `value` satisfies a message schema that has no members or elements."""
    if isinstance(schema, set):
        return isinstance(value, str) and value in schema
    if isinstance(schema, tuple):
        return type(value) in schema
    if schema is UNIT_INTERVAL:
        return type(value) in NUMBER_TYPES and 0 <= value <= 1
    return schema is object or type(value) is schema


def validate_and_strip_nulls(raw: RawJSON, value: Any, schema: Any) -> RawJSON:
    """Return `raw` without the nulls that some SDKs write for absent members and others reject.

    `value` is `raw` decoded. Raises `ProxyError` for any other violation of `schema`.
    """
    for path, is_optional_null in _iter_schema_violations(value, schema):
        if not is_optional_null:
            raise ProxyError(f"{'.'.join(path) or 'the object'} is missing or invalid", INVALID_PARAMS)
        # A "*" in `path` selects every element, including those in which this member is not null.
        raw = transform_raw(raw, path, lambda member: None if member == "null" else member)
    return raw


def violates_schema(raw: RawJSON, schema: Any) -> bool:
    """Return whether `raw` violates `schema` by more than a null in an optional member."""
    violations = _iter_schema_violations(decode_json(raw), schema)
    return any(not is_optional_null for _, is_optional_null in violations)


def validate_params(message: Message) -> None:
    """Make a server's notification or input request valid for every host, or raise `ProxyError`.

    The message is modified in place. For a method that is not in `MESSAGE_SCHEMAS`, only `_meta` is checked.
    """
    payload = message.serialize_payload()
    schema = MESSAGE_SCHEMAS.get(message.method or "", {"_meta": dict})
    valid_payload = validate_and_strip_nulls(payload, decode_json(payload), schema)
    if valid_payload is not payload:
        message.set_payload(valid_payload)


# --- JSON Schemas of tools --------------------------------------------------------------------------------------------

SCHEMA_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
EMPTY_ARRAY_RE = re.compile(r"\[\s*\]")
SCHEMA_COMBINATORS = ("allOf", "anyOf", "oneOf")
SUBSCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
SUBSCHEMA_KEYWORDS = SUBSCHEMA_MAP_KEYWORDS.union(
    SCHEMA_COMBINATORS,
    ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "additionalProperties"),
    ("unevaluatedProperties", "propertyNames", "contentSchema", "not", "if", "then", "else"),
)


def collect_subschemas(root: Any) -> list[tuple[KeyPath, Any]]:
    """Return a JSON Schema and all those inside it. A path has two steps a level: a keyword, then a name or "".

    The paths in {"properties": {"a": {"items": {}}}} are (), ("properties", "a") and ("properties", "a", "items", "").
    A `$ref` is not followed. A value in a schema's position is returned whatever its type, so callers must check it.
    """
    subschemas: list[tuple[KeyPath, Any]] = [((), root)]
    for path, schema in subschemas:  # the list grows as it is read
        if not isinstance(schema, dict):
            continue
        for keyword in SUBSCHEMA_KEYWORDS.intersection(schema):
            value = schema[keyword]
            if keyword in SUBSCHEMA_MAP_KEYWORDS:
                if isinstance(value, dict):
                    subschemas += [((*path, keyword, name), child) for name, child in value.items()]
            elif isinstance(value, list):
                subschemas += [((*path, keyword, ""), child) for child in value]
            else:
                subschemas.append(((*path, keyword, ""), value))
    return subschemas


def validate_json_schema(root: Any) -> None:
    """Raise `ProxyError` for a schema that makes a host's validator, or its model's API, reject the whole list.

    This is not a full validation. It checks only that each subschema is an object or a boolean, that each "type" is
    known, and that each "#/..." reference resolves.
    """
    pointers = []
    for path, schema in collect_subschemas(root):
        if isinstance(schema, bool):
            continue
        if not isinstance(schema, dict):
            raise ProxyError(f"the schema has something other than a schema at {'.'.join(path)}")
        types = schema.get("type", "object")
        if types not in SCHEMA_TYPES and not (is_string_list(types) and set(types).issubset(SCHEMA_TYPES)):
            raise ProxyError(f"the schema has an unknown type, {encode_json(types)}")
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference.startswith("#/"):
            pointers.append(reference)
    if pointers and "$id" not in encode_json(root):  # an $id would give the pointers another base
        for pointer in dict.fromkeys(pointers):
            _validate_json_pointer(root, pointer)


def _validate_json_pointer(root: Any, pointer: str) -> None:
    """Raise `ProxyError` unless a "#/..." `pointer` leads to a value in the schema `root`."""
    value = root
    try:
        for token in urllib.parse.unquote(pointer).split("/")[1:]:
            if isinstance(value, list):
                value = value[int(token)]
            else:
                # RFC 6901, section 4: in the other order, "~01" would become "/" and not "~1".
                value = value[token.replace("~1", "/").replace("~0", "~")]
    except (LookupError, ValueError, TypeError):
        raise ProxyError(f"the schema refers to {pointer}, which does not exist") from None


def repair_tool_schemas(raw: RawJSON, tool: Any) -> RawJSON:
    """Correct the mistakes in a tool's schemas that have only one meaning. `tool` is `raw` decoded.

    An input schema that is absent, null, [] or true becomes {"type":"object"}. One with no "type", or with a list of
    "object" and at most "null", gets the type "object". In either schema, "properties":[] becomes {} at any depth.

    Returns:
        `raw` itself if nothing was corrected. Otherwise new text, which `tool` no longer matches.
    """
    if not isinstance(tool, dict):
        return raw
    schema = tool.get("inputSchema")
    if schema in (None, [], True):
        raw = join_object({**split_object(raw), "inputSchema": '{"type":"object"}'})
    elif isinstance(schema, dict) and schema.get("type") in (None, ["object"], ["object", "null"], ["null", "object"]):
        raw = transform_raw(raw, ("inputSchema",), lambda old: join_object({**split_object(old), "type": '"object"'}))
    if EMPTY_ARRAY_RE.search(raw):  # PHP and Lua encode an empty object as an empty array
        for key in ("inputSchema", "outputSchema"):
            for path, subschema in collect_subschemas(tool.get(key)):
                if get_nested(subschema, "properties") == []:
                    raw = transform_raw(raw, (key, *_to_key_path(path), "properties"), _replace_empty_array)
    return raw


def _to_key_path(subschema_path: KeyPath) -> KeyPath:
    """Convert a path of `collect_subschemas` to one for `transform_raw`.

    Names become "*", so the result also selects the subschema's siblings, which the transform must leave unchanged.
    """
    keys: list[str] = []
    for keyword, name in zip(subschema_path[::2], subschema_path[1::2], strict=True):
        keys.append(keyword)
        if name or keyword in (*SCHEMA_COMBINATORS, "prefixItems"):
            keys.append("*")
    return tuple(keys)


def _replace_empty_array(raw: RawJSON) -> RawJSON:
    return "{}" if EMPTY_ARRAY_RE.fullmatch(raw) else raw


def iter_portability_warnings(input_schema: Mapping[str, Any]) -> Iterator[str]:
    """Yield the valid constructs for which some model APIs reject a whole request."""
    for keyword in SCHEMA_COMBINATORS:
        if keyword in input_schema:
            yield f"a top-level {keyword}"
    for path, schema in collect_subschemas(input_schema):
        types = get_nested(schema, "type")
        is_array = types == "array" or (isinstance(types, list) and "array" in types)
        if is_array and "items" not in schema:
            yield f'an array with no "items" at {".".join(filter(None, path))}'


# --- Translations -----------------------------------------------------------------------------------------------------
#
# A result for a legacy host passes `strip_modern_fields` in `ServerConnection`, then `downgrade_result` in
# `HostConnection.respond`. One for a modern host passes only `add_modern_fields` there. A function that takes a
# `Message` modifies it in place.


@memoize_short_input
def strip_modern_meta(meta: RawJSON) -> RawJSON | None:
    """Return `_meta` without the members of the modern era, or None if nothing else is left."""
    fields = split_object(meta)
    kept = {key: value for key, value in fields.items() if key not in (META_SERVER_INFO, META_SUBSCRIPTION_ID)}
    if kept == fields:
        return meta
    if not kept:
        return None
    return join_object(kept)


def add_modern_fields(response: Message, method: str) -> None:
    """Add to a result what the modern era requires.

    A result that already has "resultType" keeps its `_meta`. Unless the server gave caching hints, a cacheable result
    is marked as private and immediately stale.
    """
    fields = response.fields
    if "resultType" not in fields:
        response.set_field("resultType", '"complete"')
        meta = SERVER_INFO_META
        if "_meta" in fields:
            meta = join_object({META_SERVER_INFO: IMPLEMENTATION_INFO, **split_object(fields["_meta"])})
        response.set_field("_meta", meta)
    if method in CACHEABLE_METHODS and fields["resultType"] == '"complete"':
        response.set_field("ttlMs", fields.get("ttlMs", "0"))
        response.set_field("cacheScope", fields.get("cacheScope", '"private"'))


def strip_modern_fields(response: Message, method: str) -> None:
    """Remove the modern era's members from a result."""
    response.set_field("resultType", None)
    response.transform_field(("_meta",), strip_modern_meta)
    if method in CACHEABLE_METHODS:
        response.set_field("ttlMs", None)
        response.set_field("cacheScope", None)


def translate_error_code(response: Message, is_modern_host: bool) -> None:
    """Replace a code that the host's era lacks or defines differently."""
    code = decode_json(response.fields["code"])
    if is_modern_host and code == RESOURCE_NOT_FOUND:
        response.set_field("code", str(INVALID_PARAMS))
    elif not is_modern_host and code == MISSING_CAPABILITY:
        response.set_field("code", str(INVALID_REQUEST))
    elif is_modern_host and -32099 <= code < UNSUPPORTED_VERSION:  # reserved for the specification's future errors
        response.set_field("code", str(INTERNAL_ERROR))


# Matches "uri" itself, or the start of a key in which one of its three letters may be a \u00XX escape.
_search_uri_key = re.compile(r'"(?:uri"|u?r?\\u00)').search


def may_contain_uri(raw: RawJSON) -> bool:
    """Return False if `raw` certainly has no "uri" key, even an escaped one. This spares most results a full scan."""
    if "\\" not in raw:
        return '"uri"' in raw
    return _search_uri_key(raw) is not None


def make_text_content(text: str) -> RawJSON:
    """Return a text content block."""
    return encode_json({"type": "text", "text": text})


def make_tool_result(text: str, is_error: bool = False) -> Message:
    """Return the result of a tool that mcproxy implements or refuses."""
    fields = {"content": join_array([make_text_content(text)])}
    if is_error:
        fields["isError"] = "true"
    return make_result(fields)


def _downgrade_content_block(block: RawJSON, protocol_version: str) -> RawJSON:
    """Return the nearest equivalent of `block` in an older version."""
    fields = split_object(block)
    block_type = decode_json_string(fields.get("type"))
    if block_type == "resource_link" and not has_feature(protocol_version, Feature.RESOURCE_LINKS):
        parts = [decode_json_string(fields.get(key)) for key in ("name", "uri", "mimeType", "description")]
        replacement = split_object(make_text_content("Resource: " + " - ".join(filter(None, parts))))
    elif block_type == "audio" and not has_feature(protocol_version, Feature.AUDIO):
        resource = {
            "uri": '"mcproxy:audio"',
            "mimeType": fields.get("mimeType", '""'),
            "blob": fields.get("data", '""'),
        }
        replacement = {"type": '"resource"', "resource": join_object(resource)}
    else:
        return block
    replacement.update({key: fields[key] for key in ("annotations", "_meta") if key in fields})
    return join_object(replacement)


def downgrade_result(response: Message, method: str, protocol_version: str, wraps_output: bool) -> None:
    """Make a result valid for a legacy host.

    In the legacy era "structuredContent" must be an object, so any other value becomes {"result": value}. If "content"
    is empty and the host cannot use that value as it is, the value is also put there as text. Audio and resource links
    are replaced for the versions that lack them.

    Args:
        wraps_output: Whether `downgrade_tool_definition` wrapped the tool's output schema. Even an object or a null is
            then wrapped, so that it matches the schema that the host has.
    """
    if response.fields.get("structuredContent") == "null" and not wraps_output:  # some SDKs write null for "absent"
        response.set_field("structuredContent", None)
    structured = response.fields.get("structuredContent")
    if structured:
        is_object = structured[0] == "{"
        if wraps_output or not is_object:
            response.set_field("structuredContent", join_object({"result": structured}))
        is_usable = is_object and has_feature(protocol_version, Feature.STRUCTURED_CONTENT)
        if not is_usable and response.fields.get("content", "[]") == "[]":
            response.set_field("content", join_array([make_text_content(from_raw(structured))]))
    if method in CONTENT_PATHS and not has_feature(protocol_version, Feature.RESOURCE_LINKS):
        path = CONTENT_PATHS[method]
        blocks = response.fields.get(path[0], "")
        if '"resource_link"' in blocks or '"audio"' in blocks:
            response.transform_field(path, lambda block: _downgrade_content_block(block, protocol_version))


def downgrade_tool_definition(raw: RawJSON, context: ClientContext, wraps_output: bool) -> RawJSON:
    """Make a tool valid for a legacy host: its output is an object, and no property's schema is a boolean."""
    if context.is_modern:
        return raw
    if wraps_output:
        raw = transform_raw(raw, ("outputSchema",), _wrap_output_schema)
    equivalents = {"true": "{}", "false": '{"not":{}}'}
    for key in ("inputSchema", "outputSchema"):
        raw = transform_raw(raw, (key, "properties", "*"), lambda schema: equivalents.get(schema, schema))
    return raw


def _wrap_output_schema(schema: RawJSON) -> RawJSON:
    """Return an object schema whose only property, "result", has `schema`."""
    if '"$id"' not in schema:  # without an $id, references start at the root, which moves
        # "#" and "#/$defs/a" gain the prefix. "#name" refers to an anchor, which does not depend on the root.
        schema = re.sub(r'("\$ref"\s*:\s*"#)(?=[/"])', r"\1/properties/result", schema)
    return f'{{"type":"object","properties":{{"result":{schema}}},"required":["result"]}}'


def translate_input_request(method: str, params: RawObject, protocol_version: str) -> RawObject:
    """Return the params of an input request for a host of `protocol_version`.

    `params` is not modified. A URL elicitation has "elicitationId" only in the legacy era, so one is removed or
    generated. Forms and sampling messages are rewritten for the versions before 2025-11-25.

    Raises:
        ProxyError: A form has a multiple-choice field, which `protocol_version` cannot express.
    """
    request = make_notification(method, dict(params))
    if decode_json_string(params.get("mode")) == "url":
        if protocol_version == MODERN_VERSION:
            request.set_field("elicitationId", None)
        elif "elicitationId" not in params:
            request.set_field("elicitationId", encode_json(generate_token()))
    elif method == ELICIT and not has_feature(protocol_version, Feature.TITLED_ENUMS):
        request.transform_field(("requestedSchema", "properties", "*"), _downgrade_form_field)
    elif method == SAMPLE and not has_feature(protocol_version, Feature.MULTI_BLOCK_SAMPLING):
        request.set_field("messages", join_array(_split_sampling_messages(params.get("messages"))))
        if not has_feature(protocol_version, Feature.AUDIO):
            request.transform_field(CONTENT_PATHS[method], _replace_audio_block)
    return request.fields


def _replace_audio_block(block: RawJSON) -> RawJSON:
    if get_raw(block, "type") == '"audio"':
        return make_text_content("(audio, which this host does not support)")
    return block


def _split_sampling_messages(messages: RawJSON | None) -> Iterator[RawJSON]:
    """Yield one message for each content block."""
    for message in map(split_object, split_array(messages)):
        content = message.get("content", "{}")
        for block in split_array(content) or [content]:
            yield join_object({**message, "content": block})


def _downgrade_form_field(schema: RawJSON) -> RawJSON:
    """Convert a titled `oneOf` to `enum` and `enumNames`."""
    fields = split_object(schema)
    if fields.get("type") == '"array"':
        raise ProxyError("the host's protocol version has no multiple-choice fields", INVALID_PARAMS)
    options = [split_object(option) for option in split_array(fields.pop("oneOf", None))]
    if not options:
        return schema
    fields["enum"] = join_array(option.get("const", '""') for option in options)
    fields["enumNames"] = join_array(option.get("title", '""') for option in options)
    return join_object(fields)


def downgrade_sampling_result(response: Message, protocol_version: str) -> Message:
    """Return a host's sampling result for a server of `protocol_version`, or an error if that cannot express it."""
    if has_feature(protocol_version, Feature.MULTI_BLOCK_SAMPLING):
        return response
    content = response.fields.get("content", "")
    blocks = split_array(content) or [content]
    has_unsupported_audio = get_raw(blocks[0], "type") == '"audio"' and not has_feature(protocol_version, Feature.AUDIO)
    if len(blocks) > 1 or has_unsupported_audio:
        message = f"the host's sampling result has content that protocol version {protocol_version} lacks"
        return ErrorResponse(ProxyError(message))
    response.set_field("content", blocks[0] or None)
    return response


# --- HTTP headers that repeat parts of a modern request ---------------------------------------------------------------
#
# Streamable HTTP repeats these so that a gateway can route a request without parsing its body. Both directions start
# from `get_expected_headers`. Towards a server, mcproxy writes each value with `encode_header_value`. As a listener, it
# checks each of a host's headers with `header_matches`.

ParamHeaders = Mapping[str, KeyPath]  # from a header's name to the path of the argument that it repeats

is_valid_header_name = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+").fullmatch
_match_base64_header = re.compile(r"=\?base64\?(.*)\?=").fullmatch
MCP_NAME_PARAMS = {  # by method: the param that Mcp-Name repeats
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}


def get_param_headers(input_schema: Any) -> ParamHeaders:
    """Return the headers that a tool declares with `x-mcp-header`. Raises `ProxyError` for an invalid declaration.

    A property "region" with "x-mcp-header": "Region" gives {"Mcp-Param-Region": ("region",)}.
    """
    headers: dict[str, KeyPath] = {}
    for path, schema in collect_subschemas(input_schema):
        if not isinstance(schema, dict) or "x-mcp-header" not in schema:
            continue
        name = schema["x-mcp-header"]
        is_duplicate = f"mcp-param-{name}".lower() in map(str.lower, headers)
        if is_duplicate or not isinstance(name, str) or not is_valid_header_name(name):
            raise ProxyError(f"x-mcp-header {encode_json(name)} is not a valid and unique header name")
        types = [schema.get("type")]
        if isinstance(types[0], list):
            types = [type_name for type_name in types[0] if type_name != "null"]
        is_scalar = all(type_name in ("string", "integer", "boolean") for type_name in types)
        # The specification requires a property that is reachable from the root through "properties" alone.
        if not is_scalar or set(path[::2]) != {"properties"}:
            raise ProxyError(f"x-mcp-header {encode_json(name)} is not on a plain string, integer or boolean property")
        headers[f"Mcp-Param-{name}"] = path[1::2]
    return headers


def get_expected_headers(method: str | None, params: RawObject, param_headers: ParamHeaders) -> dict[str, object]:
    """Return the value that each header of a modern request must have; None for one that must be absent."""
    values: dict[str, object] = {"Mcp-Method": method}
    if method in MCP_NAME_PARAMS:
        values["Mcp-Name"] = decode_json_string(params.get(MCP_NAME_PARAMS[method]))
    if param_headers:
        arguments = decode_json(params.get("arguments"))
        values.update({name: get_nested(arguments, *path) for name, path in param_headers.items()})
    return values


def encode_header_value(value: object) -> str:
    """Return a JSON scalar as a header value, in base64 unless it is plain ASCII.

    42.0 gives "42", True gives "true", and "é" gives "=?base64?w6k=?=". As the specification requires, a string is also
    encoded if it has leading or trailing whitespace, or if it already looks like an encoded value.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else encode_json(value)
    if text.isascii() and text.isprintable() and text == text.strip() and not _match_base64_header(text):
        return text
    encoded = base64.b64encode(text.encode(errors="surrogatepass")).decode()
    return f"=?base64?{encoded}?="


def header_matches(header: str | None, expected: object) -> bool:
    """Return whether a received header value equals the JSON scalar `expected`.

    None on either side means absent, and matches only None. Numbers are compared by value, so "42.0" matches 42. A
    malformed header matches nothing.
    """
    if header is None or expected is None:
        return header is expected
    header = header.strip(" \t")
    if not re.fullmatch("[\t -~]*", header):
        return False
    encoded = _match_base64_header(header)
    try:
        if encoded:
            header = base64.b64decode(encoded[1], validate=True).decode(errors="surrogatepass")
        if isinstance(expected, str):
            return header == expected
        return encode_header_value(json.loads(header)) == encode_header_value(expected)
    except (ValueError, RecursionError):
        return False


# ======================================================================================================================
# Catalog: public names and URIs, and their owners. No I/O.
#
# A `Definition` is a tool, prompt, resource or template as its server lists it. A `Route` is a definition that a host
# may use, under its public name. A tool that fails its filters gets no route, so it cannot be listed, found or called.
#
# A URI stays unchanged while only one server claims it. Otherwise it is qualified with its server's name.
# ======================================================================================================================

MAX_DEFINITION_DEPTH = 100  # some hosts' parsers reject a whole list that is nested much deeper
MAX_TRACKED_URIS = 10_000  # links in results whose server is remembered
MAX_URI_LENGTH = 8192  # a longer URI holds its own content, as data: does, and is not routed
MIN_HASHED_PREFIX_LENGTH = 12  # characters of its prefix that a hashed name always keeps
PLACEHOLDER = "\0"  # JSON text never holds this character
APP_URI_PATHS = (("_meta", "ui", "resourceUri"), ("_meta", "ui/resourceUri"), ("_meta", "openai/outputTemplate"))

_is_valid_tool_name = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,49}").fullmatch  # for every host and model API
_match_qualified_uri = re.compile(r"(?s)(?:mcproxy://|(ui://)mcproxy/)([^/]+)/(.*)").fullmatch


class Definition(NamedTuple):
    """One tool, prompt, resource or template, as its server lists it.

    It does not depend on the config, so a reload builds new routes from the same definitions. The JSON text is kept,
    not a decoded value, so that members which mcproxy does not know reach the host unchanged.
    """

    name: str
    key: str  # how requests refer to it: its name, URI or URI template
    raw_name: RawJSON  # as the server encodes it
    template: RawJSON  # the whole definition, with PLACEHOLDER for the name

    # For tools only.
    is_read_only: bool = False
    app_uris: tuple[str, ...] = ()  # of its user interface
    is_visible_to_model: bool = True  # false if `_meta.ui.visibility` reserves it for an MCP App
    is_visible_to_app: bool = True
    wraps_output: bool = False  # its output need not be an object, which legacy hosts require
    has_boolean_schema: bool = False  # for a property, which legacy hosts reject
    param_headers: ParamHeaders = {}

    def serialize(self) -> RawJSON:
        """Return the definition under its upstream name."""
        return self.template.replace(PLACEHOLDER, self.raw_name)


def _get_nesting_depth(value: Any) -> int:
    """Return the number of levels of objects and arrays in `value`; 0 for a scalar."""
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_get_nesting_depth, get_children(value)), default=0)


def _get_tool_schemas(tool: Mapping[str, Any]) -> list[Any]:
    return [tool[key] for key in ("inputSchema", "outputSchema") if tool.get(key) is not None]


def validate_definition(kind: ListKind, raw: RawJSON, value: Any, requires_headers: bool) -> Definition:
    """Repair and parse a definition. Raises `ProxyError` if it would make a host reject the whole list.

    `value` is `raw` decoded. With `requires_headers`, an invalid `x-mcp-header` is an error too.
    """
    # The bracket count is an upper bound on the depth, and spares most definitions the traversal.
    may_be_deep = raw.count("{") + raw.count("[") > MAX_DEFINITION_DEPTH
    if may_be_deep and _get_nesting_depth(value) > MAX_DEFINITION_DEPTH:
        raise ProxyError(f"the definition is nested more than {MAX_DEFINITION_DEPTH} levels deep")
    if kind is TOOLS:
        repaired = repair_tool_schemas(raw, value)
        if repaired is not raw:
            raw = repaired
            value = decode_json(raw)
    raw = validate_and_strip_nulls(raw, value, MESSAGE_SCHEMAS[kind.result_key])
    if kind is TOOLS:
        for schema in _get_tool_schemas(value):
            validate_json_schema(schema)
        if requires_headers:
            get_param_headers(value["inputSchema"])
    return parse_definition(kind, raw, value)


def parse_definition(kind: ListKind, raw: RawJSON, value: Any) -> Definition:
    """Parse a definition that has been validated. `value` is `raw` decoded."""
    fields = split_object(raw)
    raw_name = fields["name"]
    fields["name"] = PLACEHOLDER
    template = join_object(fields)
    if kind is not TOOLS:
        return Definition(value["name"], value[kind.id_key], raw_name, template)

    schemas = _get_tool_schemas(value)
    properties = [child for schema in schemas for child in get_children(schema.get("properties"))]
    param_headers: ParamHeaders = {}
    # An invalid annotation is ignored here; `validate_definition` rejects it where headers are required.
    if "x-mcp-header" in raw:
        with contextlib.suppress(ProxyError):
            param_headers = get_param_headers(schemas[0])
    app_uris = []
    visibility = None
    if "_meta" in value:
        app_uris = [get_nested(value, *path) for path in APP_URI_PATHS]
        visibility = get_nested(value, "_meta", "ui", "visibility")
    if not isinstance(visibility, list):
        visibility = ["model", "app"]
    return Definition(
        value["name"],
        value["name"],
        raw_name,
        template,
        is_read_only=get_nested(value, "annotations", "readOnlyHint") is True,
        app_uris=tuple(uri for uri in app_uris if isinstance(uri, str)),
        is_visible_to_model="model" in visibility,
        is_visible_to_app="app" in visibility,
        wraps_output=len(schemas) > 1 and schemas[1].get("type") != "object",
        has_boolean_schema=bool in map(type, properties),
        param_headers=param_headers,
    )


# --- Names and tool filters -------------------------------------------------------------------------------------------
#
# A tool's public name is decided in three steps:
#
# 1. `build_route` joins the prefix and the upstream or overridden name: "db__query".
# 2. If that is not a valid tool name, `make_hashed_name` replaces it: "db__run.query" becomes "db__run_query_9ceb5b".
# 3. If an earlier tool has the name, `NameIndex` adds a hash: "db__query_230c1e".
#
# Filters and `confirm` are evaluated before step 3, so that they do not depend on other servers.


class Route(NamedTuple):
    """A definition that a host may use, and the server that owns it."""

    server_name: str
    definition: Definition
    public_name: str
    description: str | None = None  # replaces the definition's
    requires_confirmation: bool = False
    is_always_listed: bool = False
    hides_output_schema: bool = False  # because its results may be shortened

    def serialize(self) -> RawJSON:
        """Return the definition under its public name."""
        raw = self.definition.template.replace(PLACEHOLDER, encode_json_string(self.public_name))
        if self.description is not None:
            raw = join_object({**split_object(raw), "description": encode_json_string(self.description)})
        if self.hides_output_schema:
            raw = transform_raw(raw, ("outputSchema",), lambda _: None)
        return raw


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)


def make_hashed_name(prefix: str, name: str, salt: str = "") -> str:
    """Return a valid tool name for an invalid one. The prefix is shortened first, as it says less."""
    checksum = zlib.crc32(encode_json([prefix, name, salt]).encode()) & 0xFFFFFF
    stem = _sanitize_name(name)
    if prefix:
        prefix_length = max(MIN_HASHED_PREFIX_LENGTH, 40 - len(name))
        stem = f"{_sanitize_name(prefix)[:prefix_length]}__{stem}"
    if not stem[:1].isalpha():
        stem = "x" + stem
    # With the underscore and six digits, this is at most the 50 characters that `_is_valid_tool_name` accepts.
    return f"{stem[:43]}_{checksum:06x}"


def _rename_on_clash(route: Route) -> Route:
    """Return `route` under a hashed name. The name depends only on the route, so it is the same at every launch."""
    salt = route.server_name + route.definition.name
    return route._replace(public_name=make_hashed_name("", route.public_name, salt))


def may_own_name(config: ServerConfig, public_name: str) -> bool:
    """Return whether a public name could be this server's, judging by its prefix alone.

    This selects the servers to start or wait for when a name is not in the catalog. It may be true for several.
    """
    if not config.prefix:
        return True
    # These are the forms in which `make_hashed_name` can leave the prefix: sanitized, truncated, or after an "x".
    stem = _sanitize_name(config.prefix)
    if len(stem) < MIN_HASHED_PREFIX_LENGTH:
        stem += "__"
    else:
        stem = stem[:MIN_HASHED_PREFIX_LENGTH]
    return public_name.startswith((config.prefix + "__", stem, "x" + stem))


def build_route(config: ServerConfig, kind: ListKind, definition: Definition) -> Route:
    """Return the route to a definition, before filters and name clashes."""
    prefix = config.prefix and config.prefix + "__"
    if kind is not TOOLS:
        return Route(config.name, definition, prefix + definition.name)
    override = config.tool_overrides.get(definition.name, {})
    name = override.get("name", definition.name)
    public_name = prefix + name
    if not _is_valid_tool_name(public_name):
        public_name = make_hashed_name(config.prefix, name)
    is_always_listed = matches_any_glob(config.always_list, definition.name)
    route = Route(
        config.name,
        definition,
        public_name,
        override.get("description"),
        is_always_listed=is_always_listed,
        hides_output_schema=bool(config.max_result_chars),
    )
    if config.confirm and matches_any_tool_name(config.confirm, config, route):
        return route._replace(requires_confirmation=True)
    return route


def matches_any_tool_name(patterns: bool | Sequence[str], config: ServerConfig, route: Route) -> bool:
    """Return whether a restriction matches a tool under any name that a user can see for it.

    Those are its upstream name, its name in `toolOverrides`, either with the prefix, and its hashed names. The names
    that it had before each overlay count too.
    """
    if isinstance(patterns, bool):
        return patterns
    for naming in config.earlier_namings:
        earlier_config = ServerConfig(config.name, prefix=naming.prefix, tool_overrides=naming.tool_overrides)
        if matches_any_tool_name(patterns, earlier_config, build_route(earlier_config, TOOLS, route.definition)):
            return True
    upstream_name = route.definition.name
    bare_names = [upstream_name, config.tool_overrides.get(upstream_name, {}).get("name", upstream_name)]
    if any(matches_any_glob(patterns, name) for name in bare_names):
        return True
    if _rename_on_clash(route).public_name in patterns:  # only exactly, since most tools never get this name
        return True
    public_names = [route.public_name]
    if config.prefix:
        public_names += [f"{config.prefix}__{name}" for name in bare_names]
    # Only a glob with the separator is meant for public names: "git_*" must not match every "git__" tool.
    public_globs = [pattern for pattern in patterns if "__" in pattern or not config.prefix]
    return any(name in patterns or matches_any_glob(public_globs, name) for name in public_names)


def passes_filters(config: ServerConfig, route: Route) -> bool:
    """Return whether a tool passes `includeTools`, `excludeTools` and `readOnly`.

    `includeTools` is matched against the upstream name only, so that renaming a tool cannot include it.
    """
    tool = route.definition
    if config.read_only and not tool.is_read_only:
        return False
    if config.exclude_tools and matches_any_tool_name(config.exclude_tools, config, route):
        return False
    return all(matches_any_glob(globs, tool.name) for globs in (config.include_tools, *config.extra_include_tools))


# --- URIs and task ids ------------------------------------------------------------------------------------------------


def quote_server_name(server_name: str) -> str:
    """Return a server's name as it stands in URIs and task ids."""
    return re.sub(r"[^A-Za-z0-9._-]+", lambda m: "%" + m[0].encode(errors="replace").hex("%").upper(), server_name)


def qualify_task_id(server_name: str, task_id: RawJSON) -> RawJSON:
    """Return a task's public id: "7" of the server "db" becomes "db/7". An id that is not a string is unchanged."""
    if task_id[0] != '"':
        return task_id
    return f'"{quote_server_name(server_name)}/{task_id[1:]}'


def qualify_uri(server_name: str, uri: str) -> str:
    """Return a URI that names its server. Hosts recognize an app by its scheme, so that one is kept.

    For the server "db", "file:///a" becomes "mcproxy://db/file:///a", and "ui://chart" "ui://mcproxy/db/chart".
    `Catalog.find_uri_owners` reverses this.
    """
    if uri.startswith("ui://"):
        return f"ui://mcproxy/{quote_server_name(server_name)}/{uri.removeprefix('ui://')}"
    return f"mcproxy://{quote_server_name(server_name)}/{uri}"


def matches_uri_template(template: str, uri: str) -> bool:
    """Return whether an RFC 6570 template can expand to `uri`. All matches advance together, with no backtracking.

    The test is approximate: an expression matches nothing, or its operator and any text. That text ends at a slash
    unless the operator or a "*" allows one, so "file:///{+path}" matches "file:///a/b" and "file:///{path}" does not.
    A regular expression is avoided because a server's template could make it backtrack and block the event loop.
    """
    first_literal, *parts = re.split(r"(\{[^{}]*\})", template)
    if not uri.startswith(first_literal):
        return False
    end_offsets = [len(first_literal)]  # where the parts so far can end, ascending
    for expression, literal in zip(parts[::2], parts[1::2], strict=True):
        operator = expression[1] if expression[1] in "#./;?&" else ""
        crosses_slashes = expression[1] in "+#/?&" or "*" in expression
        reachable_offsets = set(end_offsets)  # an undefined variable expands to nothing
        stop = -1  # the end of the last range added; an offset within that range adds no more
        for offset in end_offsets:
            if offset > stop and uri.startswith(operator, offset):
                stop = uri.find("/", offset)
                if crosses_slashes or stop < 0:
                    stop = len(uri)
                reachable_offsets.update(range(offset, stop + 1))
        end_offsets = sorted(offset + len(literal) for offset in reachable_offsets if uri.startswith(literal, offset))
    return len(uri) in end_offsets


def paginate(elements: Iterable[RawJSON], max_bytes: int) -> list[RawJSON]:
    """Return as few arrays as `max_bytes` allows, since several hosts read only the first page.

    There is always at least one array. An element that exceeds `max_bytes` gets an array of its own.
    """
    pages: list[list[RawJSON]] = [[]]
    size = 0
    for element in elements:
        if size and size + len(element) > max_bytes:
            pages.append([])
            size = 0
        pages[-1].append(element)
        size += len(element) + 1
    return list(map(join_array, pages))


class BoundedDict(OrderedDict[K, T]):
    """A dict that evicts its least recently written key beyond `max_size`. Only `put` enforces the limit."""

    def __init__(self, max_size: int) -> None:
        super().__init__()
        self._max_size = max_size

    def put(self, key: K, value: T) -> None:
        """Set `key`, and make it the most recent."""
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._max_size:
            self.popitem(last=False)


class ResourceIndex:
    """The URIs and templates that servers list. The URI of a tool's app counts as listed.

    It is a snapshot, which `Catalog` discards when a list that it depends on changes.

    Attributes:
        owners: The names of the servers that list each URI or template. With more than one, it is listed qualified.
        app_servers: The servers that list a ui:// URI, whose tools an MCP App may call by their upstream names.
    """

    def __init__(self, resources: Iterable[Route], templates: Iterable[Route], tools: Iterable[Route]) -> None:
        self._templates = [(route.definition.key, route.server_name) for route in templates]
        self._template_prefixes = [template.partition("{")[0] for template, _ in self._templates]
        claims = [(route.definition.key, route.server_name) for route in resources]
        claims += self._templates
        claims += [(uri, route.server_name) for route in tools for uri in route.definition.app_uris]
        self.owners: dict[str, list[str]] = {}
        for uri, server_name in dict.fromkeys(claims):
            self.owners.setdefault(uri, []).append(server_name)
        self.app_servers = {server_name for uri, server_name in claims if uri.startswith("ui://")}

    def find_by_template(self, uri: str) -> list[str]:
        """Return the servers with a template that matches `uri`."""
        candidates = itertools.compress(self._templates, map(uri.startswith, self._template_prefixes))
        return list(dict.fromkeys(name for template, name in candidates if matches_uri_template(template, uri)))


class NameIndex:
    """All servers' tools, or prompts, by public name. In a clash the earlier server keeps the name.

    A change that involves no clash costs time in proportion to that server's list alone.

    Attributes:
        routes_by_name: Keyed by the public name as a JSON string, quotes included, so that a request's raw `name` can
            be looked up without decoding. It is changed in place, because `ToolHandler` keeps a reference to it.
    """

    def __init__(self, kind: ListKind) -> None:
        self.routes_by_name: dict[RawJSON, Route] = {}
        self.routes_by_server: dict[str, list[Route]] = {}  # in config order, after renaming
        self._kind = kind
        self._reserved_names: Iterable[str] = ()
        self._taken_keys: set[str] = set()
        self._clashing_keys: set[str] = set()  # every key that a clash involved, before or after renaming

    def reserve_names(self, names: Iterable[str]) -> None:
        """Keep these names from servers, from the next `rebuild`."""
        self._reserved_names = names

    def rebuild(self, routes_by_server: Mapping[str, Sequence[Route]]) -> None:
        """Index all servers again."""
        self.routes_by_name.clear()
        self._taken_keys = set(self._reserved_names)
        self._clashing_keys = set()
        self.routes_by_server = {name: list(map(self._add, routes)) for name, routes in routes_by_server.items()}

    def try_replace(self, server_name: str, routes: Sequence[Route]) -> bool:
        """Replace one server's routes. Return False, with nothing changed, if that needs `rebuild`."""
        old_routes = self.routes_by_server[server_name]
        old_keys = set(map(self._get_clash_key, old_routes))
        new_keys = set(map(self._get_clash_key, routes))
        # Removing a clashing name may free it for another server, and a taken name may belong to a later server.
        if old_keys & self._clashing_keys or (new_keys - old_keys) & self._taken_keys:
            return False
        self._taken_keys -= old_keys
        for route in old_routes:
            del self.routes_by_name[encode_json_string(route.public_name)]
        self.routes_by_server[server_name] = list(map(self._add, routes))
        return True

    def _add(self, route: Route) -> Route:
        """Index a route, renaming it until its name is free. Return it under its final name."""
        key = self._get_clash_key(route)
        while key in self._taken_keys:
            self._clashing_keys.add(key)
            route = _rename_on_clash(route)
            key = self._get_clash_key(route)
            self._clashing_keys.add(key)
        self._taken_keys.add(key)
        self.routes_by_name[encode_json_string(route.public_name)] = route
        return route

    def _get_clash_key(self, route: Route) -> str:
        """Return what two routes must not have in common."""
        if self._kind is TOOLS:  # some hosts read "-" in a tool's name as "_"
            return route.public_name.replace("-", "_")
        return route.public_name


class Catalog:
    """All servers' routes, merged in config order.

    `ListPublisher` fills it, and the request handlers read it. It holds only what tool policy allows.

    Each `Router` has its own, used only on the event loop. Besides the routes, it records which server each unlisted
    URI came from, so `to_public_uri`, `register_link` and `serialize_route` change its state.
    """

    def __init__(self) -> None:
        self._routes: dict[ListKind, dict[str, list[Route]]] = {kind: {} for kind in LIST_KINDS}
        self._name_indexes = {TOOLS: NameIndex(TOOLS), PROMPTS: NameIndex(PROMPTS)}
        self.tools_by_name = self._name_indexes[TOOLS].routes_by_name  # by JSON string; always the same dict
        self._resource_index: ResourceIndex | None = None  # built on demand
        self._link_owners = BoundedDict[str, str](MAX_TRACKED_URIS)  # the server of each URI sent unqualified

    def set_servers(self, server_names: Sequence[str], own_tool_names: Sequence[str] = ()) -> None:
        """Set which servers there are and their order, and the names of the tools that mcproxy implements.

        Servers that remain keep their routes. `set_routes` and `get_routes` raise `KeyError` for a name not given here.
        """
        self._name_indexes[TOOLS].reserve_names(own_tool_names)
        for kind, routes in self._routes.items():
            self._routes[kind] = {name: routes.get(name, []) for name in server_names}
        for kind, index in self._name_indexes.items():
            index.rebuild(self._routes[kind])
        self._resource_index = None

    def set_routes(self, server_name: str, kind: ListKind, routes: list[Route]) -> bool:
        """Replace one list of one server. Return whether that may change how other servers' items are listed."""
        old_routes = self._routes[kind][server_name]
        self._routes[kind][server_name] = routes
        index = self._name_indexes.get(kind)
        affects_uris = not index or any(route.definition.app_uris for route in (*old_routes, *routes))
        if affects_uris:
            self._resource_index = None
        if index and not index.try_replace(server_name, routes):
            index.rebuild(self._routes[kind])
            return True
        return affects_uris

    def get_routes(self, server_name: str, kind: ListKind) -> list[Route]:
        """Return one server's routes, under their final names."""
        if kind in self._name_indexes:
            return self._name_indexes[kind].routes_by_server[server_name]
        return self._routes[kind][server_name]

    def iter_routes(self, kind: ListKind) -> Iterator[Route]:
        """Yield all servers' routes, in config order."""
        for server_name in self._routes[kind]:
            yield from self.get_routes(server_name, kind)

    def find_route(self, kind: ListKind, public_name: str) -> Route | None:
        """Return the tool or prompt with this public name."""
        return self._name_indexes[kind].routes_by_name.get(encode_json_string(public_name))

    def find_app_tool(self, bare_name: str) -> Route | None:
        """Return the tool that an MCP App calls by its upstream name, if exactly one server with an app has it."""
        routes = [
            route
            for server_name in self.get_resource_index().app_servers
            for route in self.get_routes(server_name, TOOLS)
            if route.definition.name == bare_name and route.definition.is_visible_to_app
        ]
        return routes[0] if len(routes) == 1 else None

    def serialize_route(self, kind: ListKind, route: Route, context: ClientContext) -> RawJSON:
        """Return a definition as it is listed to a host."""
        raw = route.serialize()
        definition = route.definition
        if kind in (RESOURCES, TEMPLATES) and len(self.get_resource_index().owners[definition.key]) > 1:
            public_uri = encode_json_string(qualify_uri(route.server_name, definition.key))
            raw = transform_raw(raw, (kind.id_key,), lambda _: public_uri)
        elif kind is RESOURCES and self._link_owners.get(definition.key, route.server_name) != route.server_name:
            del self._link_owners[definition.key]  # the host now has this URI from two servers
        if definition.app_uris:
            transform = make_string_transform(functools.partial(self.to_public_uri, route.server_name))
            for path in APP_URI_PATHS:
                raw = transform_raw(raw, path, transform)
        if definition.wraps_output or definition.has_boolean_schema:
            return downgrade_tool_definition(raw, context, definition.wraps_output)
        return raw

    def get_resource_index(self) -> ResourceIndex:
        """Return the index of listed URIs."""
        if not self._resource_index:
            self._resource_index = ResourceIndex(*map(self.iter_routes, (RESOURCES, TEMPLATES, TOOLS)))
        return self._resource_index

    def find_uri_owners(self, uri: str) -> tuple[list[str], str]:
        """Return the servers with the best claim to a host's URI, and the URI as they know it.

        The first of these that matches decides:

        - The servers that list the URI. If one of them also sent it as a link, that one.
        - The server that a qualified URI names.
        - The server that sent the URI as a link in a result.
        - The servers with a template that matches the URI.

        The list is empty if none matches, and has several names if the URI is ambiguous.
        """
        link_owner = self._link_owners.get(uri)
        owners = self.get_resource_index().owners.get(uri)
        if owners and link_owner in owners:
            return [link_owner], uri
        if owners:
            return owners, uri
        qualified = _match_qualified_uri(uri)
        if qualified:
            scheme, quoted_name, remainder = qualified.groups("")
            owners = [name for name in self._routes[RESOURCES] if quote_server_name(name) == quoted_name]
            if owners:
                return owners, scheme + remainder
        if link_owner in self._routes[RESOURCES]:
            return [link_owner], uri
        return self.get_resource_index().find_by_template(uri), uri

    def to_public_uri(self, server_name: str, uri: str) -> str:
        """Return the form of a server's URI that leads back to that server.

        A URI that no server claims stays unchanged, and is recorded as this server's. One that `find_uri_owners` would
        resolve to another server, to several, or to a different URI is qualified.
        """
        if len(uri) > MAX_URI_LENGTH:
            return uri
        owners, upstream_uri = self.find_uri_owners(uri)
        if not owners:
            self._link_owners.put(uri, server_name)
            return uri
        if owners == [server_name] and upstream_uri == uri:
            return uri
        return qualify_uri(server_name, uri)

    def register_link(self, server_name: str, uri: str) -> str:
        """Like `to_public_uri`, for a link in a result, which must stay valid if other servers list it later."""
        if self.get_resource_index().owners.get(uri) == [server_name]:
            self._link_owners.put(uri, server_name)
        return self.to_public_uri(server_name, uri)


# ======================================================================================================================
# Search: tool ranking. No I/O.
#
# Tools are ranked by BM25F over their names, descriptions and parameters. Each word is indexed as written and by its
# stem. A tool also gains from the score of its whole server, which reflects the server's subject, and from the server's
# description and instructions.
# ======================================================================================================================

# Thai, Lao, kana, CJK ideographs and Hangul, in which spaces do not reliably delimit words.
UNSEGMENTED_SCRIPT_RANGES = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# English suffixes. An "s" after "s" or "u" is not a plural, as in "status".
SUFFIX_PATTERN = r"i[sz]ations?|i[sz](?:e[sd]?|ing)|ations?|at(?:e[sd]?|ing|or)|ions?|ings?|i?e[sd]|[ey]|(?<![su])s"
SYNONYM_GROUPS = (
    "create make generate new build",
    "get fetch retrieve obtain collect gather",
    "search find lookup query",
    "write save store",
    "delete remove",
    "update edit modify change",
    "image picture photo",
    "folder directory",
    "ppt pptx powerpoint presentation",
    "web website webpage site browser",
)
FIELD_WEIGHTS = {"name": 3, "server": 1, "description": 1, "parameters": 1}
SYNONYM_WEIGHT = 0.8  # of a synonym's score, relative to the query's own word
SERVER_WEIGHT = 0.5  # of the score of all of a server's tools as one document
SUMMARY_WEIGHT = 1.0  # of the score of a `ServerSummary`
MAX_UNDISCOUNTED_HITS = 4  # of one server
REPEATED_SERVER_WEIGHT = 0.5  # of a server's hits beyond `MAX_UNDISCOUNTED_HITS`
MAX_INDEXED_INSTRUCTIONS_LENGTH = 5000
EXACT_NAME_SCORE = 1000  # far above any sum of BM25F scores for one name
BM25_K1 = 1.5  # how slowly repeated occurrences of a term saturate
BM25_B = 0.75  # how strongly a field's length discounts its terms, from 0 to 1
MAX_QUERY_LENGTH = 2000
DEFAULT_HIT_COUNT = 5
DEFAULT_LISTING_COUNT = 500  # for a server with no query

InvertedIndex = dict[str, dict[int, float]]  # by term, the score of each document that has it
Document = dict[str, list[str]]  # the terms of each field


def _stem_word(word: str) -> str:
    """Return the stem with a marker, so that an exact match scores for both the word and its stem.

    "create", "creating" and "creation" all give "cre*", and "running" gives "run*". The first three characters are
    never taken for a suffix.
    """
    stem = re.sub(rf"(?<=\w{{3}})(?:{SUFFIX_PATTERN})$", "", word)
    return re.sub(r"([^aeiou\d])\1$", r"\1", stem) + "*"


@functools.lru_cache(maxsize=20_000)
def _tokenize_word(word: str) -> list[str]:
    """Return a word's parts and stems without case or accents; for unsegmented scripts, characters and their pairs.

    "listFiles" gives ["list", "list*", "files", "fil*", "listfiles", "listfil*"]. The list is cached: do not mutate it.
    """
    without_accents = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", word))
    word = unicodedata.normalize("NFC", without_accents)
    # Split camelCase. An acronym ends only before two lowercase letters: "HTTPServer" is split, "URLs" is not.
    parts = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", word)
    if parts != word and word.isalpha():  # "GitHub" also matches "github"
        parts += f" {word}"
    terms = []
    pattern = rf"([{UNSEGMENTED_SCRIPT_RANGES}]+)|([^\W_{UNSEGMENTED_SCRIPT_RANGES}]+)"
    for unsegmented, part in re.findall(pattern, parts.casefold()):
        if unsegmented:
            terms += [*unsegmented, *map("".join, itertools.pairwise(unsegmented))]
        else:
            terms += [part, _stem_word(part)]
    return terms


def _tokenize_text(text: str) -> list[str]:
    """Return the terms of `text`. Words end at whitespace and at ASCII punctuation."""
    words = re.findall(r"[^\s!-/:-@\[-`{-~]{1,200}", text)
    return list(itertools.chain.from_iterable(map(_tokenize_word, words)))


def _build_bm25f_index(documents: Sequence[Document]) -> InvertedIndex:
    """Return each term's BM25F score in each document.

    A term's frequency is normalized by each field's length and weighted by `FIELD_WEIGHTS` before it saturates. The
    scores are complete, so a query only adds them up.
    """
    index: InvertedIndex = {}
    for field, weight in FIELD_WEIGHTS.items():
        total_length = sum(len(document[field]) for document in documents)
        if not total_length:
            continue
        average_length = total_length / len(documents)
        for document_index, document in enumerate(documents):
            term_weight = weight / (1 - BM25_B + BM25_B * len(document[field]) / average_length)
            for term, count in Counter(document[field]).items():
                frequencies = index.setdefault(term, {})
                frequencies[document_index] = frequencies.get(document_index, 0) + count * term_weight
    for term, frequencies in index.items():
        idf = math.log(1 + (len(documents) - len(frequencies) + 0.5) / (len(frequencies) + 0.5))
        index[term] = {key: idf * frequency / (frequency + BM25_K1) for key, frequency in frequencies.items()}
    return index


def _extract_fields(route: Route) -> Document:
    """Return the terms of a tool, for each field of `FIELD_WEIGHTS`."""
    tool = decode_json(route.serialize())
    name = route.definition.name
    if not route.public_name.endswith(name):  # renamed
        name += " " + route.public_name.split("__", 1)[-1]
    properties = tool["inputSchema"].get("properties", {})
    parameters = [f"{key} {get_nested(schema, 'description') or ''}" for key, schema in properties.items()]
    texts = {
        "name": name,
        "server": route.server_name,
        "description": f"{tool.get('title', '')} {tool.get('description', '')}",
        "parameters": " ".join(parameters),
    }
    return {field: _tokenize_text(text) for field, text in texts.items()}


class ServerSummary(NamedTuple):
    """What is said about a server as a whole."""

    description: str  # by the user
    instructions: str  # by the server


def _extract_summary_fields(summary: ServerSummary) -> Document:
    """Return a server's summary as a document, in which the user's words outweigh the server's own."""
    document: Document = {field: [] for field in FIELD_WEIGHTS}
    document["name"] = _tokenize_text(summary.description)  # the field with the greatest weight
    document["description"] = _tokenize_text(summary.instructions[:MAX_INDEXED_INSTRUCTIONS_LENGTH])
    return document


class SearchIndex:
    """Ranks a fixed set of tools. Immutable, so it can be built on a thread."""

    def __init__(self, routes: Iterable[Route], summaries: Mapping[str, ServerSummary]) -> None:
        """`summaries` must have an entry, by name, for the server of every route."""
        self._routes = list(routes)
        self._indexes_by_name: dict[str, set[int]] = {}
        tool_documents = list(map(_extract_fields, self._routes))
        server_documents: dict[str, Document] = {}
        for index, (route, tool) in enumerate(zip(self._routes, tool_documents, strict=True)):
            for name in (route.public_name, route.definition.name):
                self._indexes_by_name.setdefault(name, set()).add(index)
            server = server_documents.setdefault(route.server_name, {field: [] for field in FIELD_WEIGHTS})
            # A server's document has one field, in which a tool's name occurs three times, as in `FIELD_WEIGHTS`.
            server["description"] += itertools.chain(*tool.values(), tool["name"], tool["name"])
        server_indexes = {name: index for index, name in enumerate(server_documents)}
        self._server_indexes = [server_indexes[route.server_name] for route in self._routes]  # by tool
        self._server_count = len(server_documents)
        self._server_scores = _build_bm25f_index(list(server_documents.values()))
        self._summary_scores = _build_bm25f_index(
            [_extract_summary_fields(summaries[name]) for name in server_documents]
        )
        self._tool_scores = _build_bm25f_index(tool_documents)
        groups = [list(map(_stem_word, group.split())) for group in SYNONYM_GROUPS]
        self._tool_scores.update({term: self._merge_synonym_scores(term, group) for group in groups for term in group})

    def search(self, query: str, server_name: str | None, limit: int) -> list[Route]:
        """Return the best `limit` tools, of one server if it is named. An empty query matches every tool.

        A tool's score is its own BM25F score plus weighted scores of its server and of that server's summary. A query
        that is exactly a tool's name puts that tool first.
        """
        tool_totals = [0.0 if query else 1.0] * len(self._routes)
        server_totals = [0.0] * self._server_count
        summary_totals = [0.0] * self._server_count
        for term in dict.fromkeys(_tokenize_text(query[:MAX_QUERY_LENGTH])):
            for index, score in self._tool_scores.get(term, {}).items():
                tool_totals[index] += score
            for index, score in self._server_scores.get(term, {}).items():
                server_totals[index] += score
            for index, score in self._summary_scores.get(term, {}).items():
                summary_totals[index] += score
        for index in self._indexes_by_name.get(query, ()):
            tool_totals[index] += EXACT_NAME_SCORE
        indexes: Iterable[int] = range(len(self._routes))
        if server_name is not None:
            indexes = [index for index in indexes if self._routes[index].server_name == server_name]
        server_indexes = self._server_indexes
        server_scores = [
            SUMMARY_WEIGHT * summary_total + SERVER_WEIGHT * server_total
            for summary_total, server_total in zip(summary_totals, server_totals, strict=True)
        ]
        # A match in the summary makes all of a server's tools hits; a match in another of its tools does not.
        scores = {
            index: tool_totals[index] + server_scores[server_indexes[index]]
            for index in indexes
            if tool_totals[index] or summary_totals[server_indexes[index]]
        }
        if query:
            scores = self._discount_repeated_servers(scores, limit)
        return [self._routes[index] for index in heapq.nlargest(limit, scores, key=scores.__getitem__)]

    def _discount_repeated_servers(self, scores: Mapping[int, float], limit: int) -> dict[int, float]:
        """Return the scores of the tools that can be among the best `limit`, lowered beyond a server's first few.

        This keeps one server's similar tools from filling the top hits. Their order among themselves is unchanged.
        """
        hit_counts: Counter[int] = Counter()
        new_scores = {}
        undiscounted_count = 0
        for index in sorted(scores, key=scores.__getitem__, reverse=True):
            hit_counts[self._server_indexes[index]] += 1
            if hit_counts[self._server_indexes[index]] > MAX_UNDISCOUNTED_HITS:
                new_scores[index] = scores[index] * REPEATED_SERVER_WEIGHT
                continue
            new_scores[index] = scores[index]
            undiscounted_count += 1
            if undiscounted_count == limit:
                break
        return new_scores

    def format_results(self, query: str, server_name: str | None, limit: object) -> list[str]:
        """Return one line for each hit. An invalid `limit` selects the default."""
        max_results = DEFAULT_HIT_COUNT if query else DEFAULT_LISTING_COUNT
        if isinstance(limit, NUMBER_TYPES) and 1 <= limit < 1e9:
            max_results = int(limit)
        hits = self.search(query, server_name, max_results + 1)  # the extra hit shows whether there are more
        lines = list(map(format_tool_summary, hits[:max_results]))
        if len(hits) > max_results and not query:
            lines.append("There are more; raise the limit, or give a query.")
        return lines

    def _merge_synonym_scores(self, term: str, synonyms: Iterable[str]) -> dict[int, float]:
        """Return, for each tool, the better of its score for `term` and its discounted score for a synonym."""
        scores = dict(self._tool_scores.get(term, {}))
        for synonym in synonyms:
            for index, score in self._tool_scores.get(synonym, {}).items():
                scores[index] = max(scores.get(index, 0), score * SYNONYM_WEIGHT)
        return scores


def _get_type_alternatives(schema: Any, depth: int) -> list[str]:
    """Return the members of a schema's union type, in a TypeScript-like notation."""
    if not isinstance(schema, dict) or depth > 2:
        return ["any"]
    values = schema.get("enum")
    if isinstance(values, list):
        literals = [json.dumps(value, ensure_ascii=False) for value in values[:8]]
        return [*literals, "..."] if len(values) > 8 else literals
    choices = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(choices, list):
        return list(dict.fromkeys(name for choice in choices for name in _get_type_alternatives(choice, depth)))
    schema_type = schema.get("type", "object" if "$ref" in schema else "any")
    if schema_type == "array":
        element_types = _get_type_alternatives(schema.get("items"), depth + 1)
        union = "|".join(element_types)
        return [f"({union})[]" if len(element_types) > 1 else f"{union}[]"]
    if schema_type == "object" and isinstance(schema.get("properties"), dict) and depth < 2:
        return [f"{{{_format_parameters(schema, depth + 1)}}}"]
    return list(schema_type) if isinstance(schema_type, list) else [str(schema_type)]


def format_schema_type(schema: Any, depth: int = 0) -> str:
    """Return a short notation for a JSON Schema.

    {"type": "array", "items": {"enum": ["a", "b"]}} gives ("a"|"b")[]. It is lossy, to save the model's context: deep
    levels become "object" or "any", an enum is cut after 8 values, and a `$ref` is not followed.
    """
    return "|".join(_get_type_alternatives(schema, depth))


def _format_parameters(schema: Mapping[str, Any], depth: int = 0) -> str:
    """Return an object schema's properties as "name: type, optional?: type"."""
    parameters = []
    for name, property_schema in (schema.get("properties") or {}).items():
        marker = "" if name in get_children(schema.get("required")) else "?"
        parameters.append(f"{name}{marker}: {format_schema_type(property_schema, depth)}")
    return ", ".join(parameters)


def format_tool_summary(route: Route) -> str:
    """Return a tool's signature and the start of its description, on one line.

    For example: db__query(sql: string, limit?: integer) [read-only] - Run a query.
    """
    tool = decode_json(route.serialize())
    signature = f"{route.public_name}({truncate(_format_parameters(tool['inputSchema']), 600)})"
    if route.definition.is_read_only:
        signature += " [read-only]"
    return f"{signature} - {truncate(tool.get('description', ''), 200)}"


def build_tool_definition(
    name: str, description: str, is_read_only: bool, properties: Mapping[str, object], required: Sequence[str] = ()
) -> RawJSON:
    """Return the definition of a tool that mcproxy implements."""
    schema = {"type": "object", "properties": properties, "required": required}
    annotations = {"readOnlyHint": is_read_only}
    return encode_json({"name": name, "description": description, "inputSchema": schema, "annotations": annotations})


def build_search_tool_definitions(server_directory: str) -> list[RawJSON]:
    """Return the four tools that replace all others under --search. `server_directory` names the servers."""
    search_description = (
        "Find tools by keywords; each hit has its signature. Give a server and no query to list all its tools. "
    )
    search_properties = {
        "query": {"type": "string", "description": "What you want to do"},
        "server": {"type": "string", "description": "Only this server's tools"},
        "limit": {"type": "integer", "description": f"The most hits to give; {DEFAULT_HIT_COUNT} if left out"},
    }
    name = {"type": "string", "description": "The tool's name, as search_tools gave it"}
    arguments = {"type": "object", "description": "The tool's arguments", "additionalProperties": True}
    call_properties = {"name": name, "arguments": arguments}
    return [
        build_tool_definition("search_tools", search_description + server_directory, True, search_properties),
        build_tool_definition("describe_tool", "A tool's full description and schema.", True, {"name": name}, ["name"]),
        build_tool_definition("call_tool", "Call a tool that search_tools found.", False, call_properties, ["name"]),
        build_tool_definition(
            "call_read_only_tool", "Call a tool marked [read-only].", True, call_properties, ["name"]
        ),
    ]


# ======================================================================================================================
# Transports: the event loop, flow control and pipes.
#
# A `Transport` carries lines to and from one peer, and reports to a `TransportListener`. All input enters through
# `Runtime.dispatch_input`, which afterwards flushes whatever that input caused to be sent, in one write to each pipe.
#
# Back-pressure: while the host is behind in reading, the reader whose input adds to the backlog is paused, so the
# server that writes too fast is the one that waits.
# ======================================================================================================================

WRITE_HIGH_WATER_BYTES = 1 << 18  # buffered for a peer; above this, the readers that feed it are paused
SHUTDOWN_GRACE_SECONDS = 2  # from closing a server's stdin to SIGTERM; SIGKILL follows a second later
EXIT_GUARD_TIMEOUT = 20  # seconds that exit waits for a token refresh or a state file
MAX_QUEUED_READS = 64  # from reader threads, for each input


class Backoff:
    """Exponentially growing delays: `initial_seconds`, then doubling up to `max_seconds`."""

    def __init__(self, initial_seconds: float, max_seconds: float) -> None:
        self.delay = 0.0  # the last one returned
        self._initial_seconds = initial_seconds
        self._max_seconds = max_seconds

    def next_delay(self) -> float:
        """Return the next delay in seconds."""
        self.delay = min(max(2 * self.delay, self._initial_seconds), self._max_seconds)
        return self.delay

    def reset(self) -> None:
        """Start again from the initial delay."""
        self.delay = 0.0


async def poll_until(condition: Callable[[], object], timeout: float = math.inf) -> None:
    """Wait for a condition that has no event of its own, or for `timeout` seconds.

    A timeout raises nothing, so a caller that must know the outcome tests `condition` again.
    """
    deadline = time.monotonic() + timeout
    backoff = Backoff(0.004, 0.1)
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(backoff.next_delay())


class MallocTuner:
    """Makes glibc keep freed memory while large messages pass, and return it afterwards.

    Page faults on fresh memory are otherwise half the cost of a large message. The thresholds are never lowered again:
    memory is returned by `malloc_trim`, `TRIM_DELAY` seconds after the call that armed the timer.
    """

    # Parameter numbers of `mallopt`, from glibc's malloc.h.
    M_TRIM_THRESHOLD = -1
    M_MMAP_THRESHOLD = -3
    MIN_MESSAGE_BYTES = 1 << 20  # above most tool lists, so that a launch does not pay for loading `ctypes`
    TRIM_DELAY = 5  # seconds
    COMPILED_RESIDENT_BYTES = 40_000_000

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._trim_timer: asyncio.TimerHandle | None = None

    def raise_thresholds(self, message_bytes: int) -> None:
        """Keep freed memory for the next few seconds, if a message of `message_bytes` is large enough to gain."""
        if message_bytes >= self.MIN_MESSAGE_BYTES and not self._trim_timer:
            self._call_libc("mallopt", self.M_MMAP_THRESHOLD, 32 << 20)
            self._call_libc("mallopt", self.M_TRIM_THRESHOLD, 64 << 20)
            self._trim_timer = self._loop.call_later(self.TRIM_DELAY, self._trim)

    def trim_after_launch(self) -> None:
        """Return the memory that compiling this file took. After a launch from bytecode, `ctypes` would cost more."""
        if sys.platform != "linux":
            return
        with contextlib.suppress(OSError):
            resident_pages = int(read_bytes("/proc/self/statm").split()[1])
            if resident_pages * os.sysconf("SC_PAGE_SIZE") > self.COMPILED_RESIDENT_BYTES:
                self._trim()

    def _trim(self) -> None:
        """Return freed memory to the system."""
        self._trim_timer = None
        self._call_libc("malloc_trim", 0)

    def _call_libc(self, function_name: str, *args: int) -> None:
        """Call a function of glibc. With any other C library, do nothing."""
        with contextlib.suppress(ImportError, OSError, AttributeError):
            if sys.platform == "linux":
                import ctypes

                getattr(ctypes.CDLL(None), function_name)(*args)


class ExitGuard:
    """Tracks work on threads that would lose data if the process exited. Any thread may call it."""

    def __init__(self) -> None:
        self._holders: set[object] = set()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Delay exit until the block ends."""
        holder = object()
        self._holders.add(holder)
        try:
            yield
        finally:
            self._holders.discard(holder)

    def is_released(self) -> bool:
        """Return whether no such work is in progress."""
        return not self._holders


class Runtime:
    """What every part of a running proxy shares: the event loop, the logger and the message size limit.

    It is also the one place that knows which input is being handled. A transport that becomes backlogged uses that to
    pause the reader that is feeding it, and writes are batched until the input has been handled.

    Other threads may use only `call_soon_threadsafe`, `exit_guard`, `logger` and `max_message_bytes`. Whoever creates
    the runtime runs `loop`, awaits `close` on it, and then closes the loop.
    """

    def __init__(self, logger: StderrLogger, max_message_bytes: int) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self.loop.set_exception_handler(self._on_loop_exception)
        self.logger = logger
        self.max_message_bytes = max_message_bytes
        self.malloc_tuner = MallocTuner(self.loop)
        self.exit_guard = ExitGuard()
        self.read_count = 0  # calls of `dispatch_input`
        self._tasks: set[asyncio.Task[Any]] = set()
        self._transports: set[Transport] = set()
        self._current_reader: FlowControl | None = None  # whose input is being handled
        self._paused_readers: set[FlowControl] = set()  # until the host has caught up
        self._pending_flushes: list[Callable[[], None]] = []

    def create_task(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that `close` cancels."""
        task = self.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def call_soon_threadsafe(self, callback: Callable[..., object], *args: object) -> None:
        """Schedule `callback(*args)` from another thread, which may outlive the loop."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback, *args)

    async def run_in_thread(self, function: Callable[[], T]) -> T:
        """Return `function()`, called on a thread. Unlike an executor's, a blocked one does not delay exit.

        An exception from `function` is raised here, and `ProxyError` if no thread can start. Cancelling the caller does
        not stop the thread; its outcome is discarded.
        """
        future: asyncio.Future[T] = self.loop.create_future()

        def set_outcome(setter: Callable[[Any], None], outcome: object) -> None:
            if not future.done():
                setter(outcome)

        def call_function() -> None:
            try:
                self.call_soon_threadsafe(set_outcome, future.set_result, function())
            except Exception as error:
                self.call_soon_threadsafe(set_outcome, future.set_exception, error)

        start_thread(call_function)
        return await future

    def to_proxy_error(self, error: object) -> ProxyError:
        """Convert any exception to one that can be shown, and log it if it is a bug."""
        if isinstance(error, ProxyError):
            return error
        if isinstance(error, RecursionError):
            return ProxyError("a message is nested too deeply; the limit is about 1,000 levels", INVALID_REQUEST)
        if isinstance(error, MemoryError):
            return ProxyError("a message is too large for the memory that mcproxy may use; request less data")
        lines = [f"internal error: {error!r}\n"]
        if self.logger.is_verbose:
            lines += traceback.format_tb(getattr(error, "__traceback__", None))
        self.logger.log_proxy_message("".join(lines).strip())
        return ProxyError(f"mcproxy: internal error ({type(error).__name__}); run with -v and report it")

    def dispatch_input(self, reader: FlowControl, callback: Callable[..., None], *args: object) -> None:
        """Handle one read by calling `callback(*args)`, then flush the writes that it caused.

        Until it returns, `reader` is the one that `pause_current_reader` and `throttle_current_reader` act on, so calls
        must not nest. An exception from `callback` goes to `to_proxy_error` and is not raised.
        """
        self._current_reader = reader
        self.read_count += 1
        try:
            callback(*args)
            self._flush()
        except Exception as error:
            self.to_proxy_error(error)
            self.loop.call_soon(self._flush)
        self._current_reader = None

    def schedule_flush(self, flush: Callable[[], None]) -> None:
        """Call `flush` when the current input has been handled, or in the loop's next iteration."""
        self._pending_flushes.append(flush)
        if not self._current_reader:
            self.loop.call_soon(self._flush)

    def pause_current_reader(self) -> None:
        """Stop reading the input that is being handled, until `resume_readers`.

        Output that a task or a timer produces has no current reader, and so pauses nothing.
        """
        reader = self._current_reader
        if reader and reader not in self._paused_readers:
            self._paused_readers.add(reader)
            reader.pause_reading()

    def throttle_current_reader(self, seconds: float) -> None:
        """Stop reading the input that is being handled, for `seconds`."""
        if self._current_reader:
            self._current_reader.throttle(seconds)

    def resume_readers(self) -> None:
        """Undo every `pause_current_reader`."""
        while self._paused_readers:
            self._paused_readers.pop().resume_reading()

    def is_reader_paused(self, reader: FlowControl) -> bool:
        """Return whether `reader` is waiting for the host to catch up."""
        return reader in self._paused_readers

    def add_transport(self, transport: Transport) -> None:
        """Have `close` close this transport."""
        self._transports.add(transport)

    def remove_transport(self, transport: Transport) -> None:
        """Forget a closed transport."""
        self._transports.discard(transport)

    def install_signal_handlers(self, stop: Callable[[], object]) -> None:
        """Call `stop` on the loop when a termination signal arrives."""
        for name in ("SIGTERM", "SIGINT", "SIGHUP"):
            if not IS_WINDOWS:
                self.loop.add_signal_handler(getattr(signal, name), stop)
            elif hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: self.call_soon_threadsafe(stop))

    async def close(self) -> None:
        """Cancel all tasks and close all transports.

        Tasks from `create_task` are cancelled first, so that none opens another transport. Any other task is cancelled
        only after the transports have closed and `exit_guard` is released or has timed out.
        """
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(transport.close() for transport in self._transports))
        await poll_until(self.exit_guard.is_released, EXIT_GUARD_TIMEOUT)
        remaining_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in remaining_tasks:
            task.cancel()
        await asyncio.gather(*remaining_tasks, return_exceptions=True)

    def _flush(self) -> None:
        """Run the callbacks from `schedule_flush`, including any that they schedule."""
        while self._pending_flushes:
            self._pending_flushes.pop()()

    def _on_loop_exception(self, loop: object, context: Mapping[str, Any]) -> None:
        self.to_proxy_error(context.get("exception") or context["message"])


class FlowControl:
    """Pauses and resumes one input, and hands input from reader threads to the loop.

    Pauses are counted, because back-pressure and throttling can pause an input at the same time.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pause_count = 0
        self._resumed = threading.Event()
        self._resumed.set()
        self._queued_calls: deque[tuple[Callable[..., None], Sequence[object]]] = deque()
        self._is_dispatch_scheduled = False
        self._free_slots: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, but implemented in C
        for _ in range(MAX_QUEUED_READS):
            self._free_slots.put(None)

    def pause_reading(self) -> None:
        """Stop reading until a matching `resume_reading`."""
        self._pause_count += 1
        self._set_reading(False)

    def resume_reading(self) -> None:
        """Undo one `pause_reading`."""
        self._pause_count -= 1
        self._set_reading(not self._pause_count)

    def throttle(self, seconds: float) -> None:
        """Stop reading for `seconds`."""
        self.pause_reading()
        self._runtime.loop.call_later(seconds, self.resume_reading)

    def submit_threadsafe(self, callback: Callable[..., None], *args: object) -> None:
        """Schedule `callback(*args)` on the loop from a reader thread. Blocks while paused or backlogged.

        Calls run in the order of submission, within `Runtime.dispatch_input`. Never call this on the loop: only the
        loop can unblock it.
        """
        if not self._resumed.is_set():
            self._resumed.wait()
        self._free_slots.get()
        self._queued_calls.append((callback, args))
        if not self._is_dispatch_scheduled:  # waking the loop is a system call, so it is done once for many calls
            self._is_dispatch_scheduled = True
            self._runtime.call_soon_threadsafe(self._runtime.dispatch_input, self, self._dispatch_queued)

    def _dispatch_queued(self) -> None:
        """Make the calls that threads have submitted so far, on the loop."""
        self._is_dispatch_scheduled = False  # first, so that a call which the count below misses schedules again
        for _ in range(len(self._queued_calls)):
            callback, args = self._queued_calls.popleft()
            self._free_slots.put(None)
            try:
                callback(*args)
            except Exception as error:  # one call must not affect those that follow
                self._runtime.to_proxy_error(error)

    def _set_reading(self, is_reading: bool) -> None:
        """Start or stop reading. The base class does that by blocking the threads in `submit_threadsafe`."""
        if is_reading:
            self._resumed.set()
        else:
            self._resumed.clear()


class TransportListener:
    """What a transport reports to. Every call is made on the loop, and by default does nothing.

    Attributes:
        accepts_batches: Whether the peer may send a JSON-RPC batch. The HTTP listener reads it to reject one with an
            HTTP status, before delivery.
    """

    accepts_batches = True

    def messages_received(
        self, lines: list[bytes], related_request_id: RawJSON | None = None, parsed: MessageOrBatch | None = None
    ) -> None:
        """Messages arrived, on the response stream of `related_request_id` if known. A single one may be `parsed`.

        A line has not been validated: it may be blank, a `TruncatedMessage`, or any text that a server printed.
        """

    def connection_lost(self, reason: str) -> None:
        """The peer is gone."""

    def process_restarted(self) -> None:
        """A shared server's process is being replaced on request, which ends this connection."""

    # Only HTTP transports report the rest.

    def request_failed(self, id: RawJSON, error: ProxyError) -> None:
        """A request will get no response."""

    def request_rejected(self, id: RawJSON, response: Message) -> None:
        """A request got `response` with a status that may mean that the session has ended. It may have run."""

    def session_expired(self, id: RawJSON | None) -> None:
        """The server signalled, as the specification defines, that it has no session and did not run this request."""

    def notifications_interrupted(self) -> None:
        """Notifications from the server may have been missed."""


class Transport:
    """A connection to one host or server.

    Its life is `open`, any number of `send` calls, then `close`. It reports a lost peer to its listener, and it is the
    listener that then closes it. Only the loop calls it.

    A subclass implements `send`, frees its resources in `_shutdown`, and reports a lost peer through
    `_notify_connection_lost`. It is not reopened: a reconnection uses a new instance.

    Attributes:
        is_closed: Whether `close` has been called. A lost connection is not reported after that, but messages may
            still arrive while the transport shuts down.
        write_buffer_size: The bytes that `send` has accepted and that the transport still holds.
        is_legacy_only: Whether the transport cannot carry the modern era, so that `server/discover` is not tried.
    """

    is_request_scoped = False  # each request travels alone, so none can break the connection
    is_legacy_only = False
    detected_type = ""  # the `type` of config, where it was found by trial
    stateless_host_key: Hashable = None  # identifies the host, if this transport carries only one of its requests

    def __init__(self, runtime: Runtime) -> None:
        self.is_closed = False
        self.write_buffer_size = 0  # bytes that the peer has yet to read
        self._runtime = runtime
        self._listener = TransportListener()
        self._close_task: asyncio.Task[None] | None = None

    def open(self, listener: TransportListener) -> None:
        """Start reporting to `listener`. Raises `ProxyError` if the peer cannot be reached."""
        self._listener = listener
        self._runtime.add_transport(self)

    def send(
        self,
        text: RawJSON,
        related_request_id: RawJSON | None = None,
        is_last: bool = False,
        id: RawJSON | None = None,
        method: str | None = None,
        params: RawObject | None = None,
    ) -> None:
        """Send a message without blocking.

        A failure to deliver it is never raised here, and may be known only later.

        Args:
            text: One serialized message, with no line break.
            related_request_id: The peer's request that the message belongs to, which selects an HTTP response stream.
            is_last: Whether that request ends here. `text` may then be empty, as for a cancelled request.
            id: With `method` and `params`, repeats that part of a request or notification, so that a transport need
                not parse `text`. All three are None for a response.
        """
        raise NotImplementedError

    def close(self) -> asyncio.Task[None]:
        """Start closing, once. `Runtime.close` waits for the returned task and does not cancel it."""
        if not self._close_task:
            self.is_closed = True
            self._close_task = self._runtime.loop.create_task(self._shutdown())
            self._close_task.add_done_callback(lambda _: self._runtime.remove_transport(self))
        return self._close_task

    # Hooks that only some transports implement.

    def set_protocol_version(self, protocol_version: str) -> None:
        """Record the version that a legacy handshake negotiated."""

    def set_param_headers(self, param_headers_by_tool: Mapping[RawJSON, ParamHeaders]) -> None:
        """Record which arguments to repeat in HTTP headers, by each tool's name on the server as JSON text."""

    def validate_headers(self, request: Message, param_headers: ParamHeaders) -> None:
        """Raise `ProxyError` if a host's request came with HTTP headers that do not match it."""

    def has_notification_channel(self) -> bool:
        """Return whether a legacy server can send notifications outside any request."""
        return True

    def get_fallback(self) -> Transport | None:
        """Return another transport to try, after the handshake has failed on this one."""
        return None

    def get_pid(self) -> int | None:
        """Return the id of a local server's process."""
        return None

    def request_restart(self) -> None:
        """End a process that would otherwise outlive this transport, which is about to close."""

    def get_stderr_tail(self) -> Sequence[str]:
        """Return a local server's last lines of stderr, redacted. The sequence is live."""
        return ()

    def peek_partial_line(self) -> bytes:
        """Return received bytes that no newline has ended yet."""
        return b""

    def _update_write_buffer_size(self, delta: int) -> None:
        """Add `delta` bytes, which is negative for those written. A subclass overrides this to apply back-pressure."""
        self.write_buffer_size += delta

    def _notify_connection_lost(self, reason: str) -> None:
        """Tell the listener that the peer is gone, unless this side has closed first."""
        if not self.is_closed:
            self._listener.connection_lost(reason)

    async def _shutdown(self) -> None:
        """Give the peer time to finish, and free all resources."""


class InMemoryTransport(Transport):
    """One end of a connection within this process, for the command line."""

    _peer: InMemoryTransport

    @classmethod
    def create_pair(cls, runtime: Runtime) -> tuple[Transport, Transport]:
        """Return two connected ends."""
        first = cls(runtime)
        second = cls(runtime)
        first._peer = second
        second._peer = first
        return first, second

    def send(self, text: RawJSON, *routing: object, **details: object) -> None:
        if text:
            self._runtime.loop.call_soon(self._peer._listener.messages_received, [text.encode(RAW_ENCODING)])


# --- Pipes ------------------------------------------------------------------------------------------------------------


def _is_pollable(file: IO[bytes]) -> bool:
    """Return whether the loop can watch `file`. Files, terminals and everything on Windows need a thread."""
    if IS_WINDOWS:
        return False
    mode = os.fstat(file.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _grow_pipe_buffer(file: IO[bytes]) -> None:
    """Enlarge a pipe that carries large messages. Others are left alone, as a user's pipes share a quota."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError, ValueError):
            fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, 1 << 20)


class PipeReader(FlowControl):
    """Reads lines from an unbuffered file. Reads are small, so that no peer holds the loop, unless a line is long.

    The loop watches a pipe or a socket. Any other file is read by a thread. Reading starts in the constructor, and the
    reader owns `file`. `on_lines` is always called on the loop; at the end of the file it gets the unterminated last
    line, which is usually empty.

    Attributes:
        eof: Completes when the file has ended or `close` has been called.
        decoder: Holds the unfinished line.
    """

    MIN_READ_BYTES = 1 << 14
    MAX_READ_BYTES = 1 << 20

    def __init__(self, runtime: Runtime, file: IO[bytes], max_bytes: int, on_lines: Callable[[list[bytes]], None]):
        super().__init__(runtime)
        self.eof: asyncio.Future[None] = runtime.loop.create_future()
        self.decoder = LineDecoder(max_bytes)
        self._file = file
        self._on_lines = on_lines
        self._is_pollable = _is_pollable(file)
        if self._is_pollable:
            self._set_reading(True)
        else:
            start_thread(self._read_loop)

    def close(self) -> None:
        """Stop reading, and complete `eof`. A thread's read cannot be interrupted, so it continues until EOF."""
        if self.eof.done():
            return
        if self._is_pollable:
            self._set_reading(False)
            self._file.close()
        self.eof.set_result(None)

    def _set_reading(self, is_reading: bool) -> None:
        if not self._is_pollable:
            super()._set_reading(is_reading)
        elif self.eof.done():
            return
        elif is_reading:
            self._runtime.loop.add_reader(self._file.fileno(), self._on_readable)
        else:
            self._runtime.loop.remove_reader(self._file.fileno())

    def _read(self) -> bytes | None:
        """Return the next bytes, b"" at the end, or None if a non-blocking file has none."""
        is_long_line = self.decoder.size >= self.MIN_READ_BYTES
        try:
            return self._file.read(self.MAX_READ_BYTES if is_long_line else self.MIN_READ_BYTES)
        except (OSError, ValueError):
            return b""

    def _on_readable(self) -> None:
        data = self._read()
        if data is not None:
            self._runtime.dispatch_input(self, self._data_received, data)

    def _read_loop(self) -> None:
        """Read a file that the loop cannot watch, on a thread."""
        with self._file:
            while data := self._read():
                self.submit_threadsafe(self._data_received, data)
        self.submit_threadsafe(self._data_received, b"")

    def _data_received(self, data: bytes) -> None:
        """Pass on the lines that `data` completes. Empty `data` is the end of the file."""
        if not data:
            self._on_lines(self.decoder.flush())
            self.close()
            return
        if CR in data:  # see `replace_newlines`
            data = data.replace(b"\r", b"\t")
        lines = self.decoder.feed(data)
        if lines:
            self._on_lines(lines)
        elif 4 * self.MIN_READ_BYTES < self.decoder.size <= self.decoder.max_bytes:
            # A long line is arriving and will be kept, so prepare the allocator and the pipe for the rest of it.
            self._runtime.malloc_tuner.raise_thresholds(self.decoder.size)
            _grow_pipe_buffer(self._file)


class PipeTransport(Transport):
    """Lines over a pair of unbuffered files. A write never blocks the loop.

    Lines are collected while one input is handled, and then written together. What a pipe does not accept at once is
    buffered until it is writable; a file that the loop cannot watch is written by a thread. A subclass calls `_attach`
    once it has its files.

    The write buffer has no limit here, so the sender must watch `write_buffer_size`. A write error completes
    `_write_closed`, after which output is discarded. A subclass decides whether that, or the reader's `eof`, means that
    the connection is lost.
    """

    def send(
        self,
        text: RawJSON,
        related_request_id: RawJSON | None = None,
        is_last: bool = False,
        id: RawJSON | None = None,
        method: str | None = None,
        params: RawObject | None = None,
    ) -> None:
        if not text:
            return
        if not self._unflushed_lines:
            self._runtime.schedule_flush(self._flush)
        if len(text) > WRITE_HIGH_WATER_BYTES:  # written at once, without the copy that joining would make
            # Lines that were sent earlier must precede it.
            self._flush()
            self._runtime.malloc_tuner.raise_thresholds(len(text))
            _grow_pipe_buffer(self._sink)
            for chunk in iter_byte_chunks(text):
                self._write(chunk)
            self._write(b"\n")
        else:
            self._unflushed_lines.append(text)

    def peek_partial_line(self) -> bytes:
        return self._reader.decoder.peek()

    def _attach(self, source: IO[bytes], sink: IO[bytes]) -> None:
        """Start reading from `source` and writing to `sink`."""
        self._sink = sink
        self._write_closed: asyncio.Future[None] = self._runtime.loop.create_future()
        self._unflushed_lines: list[RawJSON] = []
        self._unwritten_chunks: deque[memoryview] = deque()  # if the sink is pollable
        self._write_queue: queue.SimpleQueue[bytes] | None = None  # if it is not; b"" ends the thread
        self._reader = PipeReader(self._runtime, source, self._runtime.max_message_bytes, self._lines_received)
        if _is_pollable(sink):
            os.set_blocking(sink.fileno(), False)
        else:
            self._write_queue = queue.SimpleQueue()
            start_thread(self._write_loop, self._write_queue)

    def _lines_received(self, lines: list[bytes]) -> None:
        self._listener.messages_received(lines)

    def _flush(self) -> None:
        """Write the collected lines in one system call."""
        lines = self._unflushed_lines
        if lines:
            self._unflushed_lines = []
            lines.append("")
            self._write("\n".join(lines).encode(RAW_ENCODING))

    def _write(self, data: bytes) -> None:
        """Write as much of `data` as the sink accepts now, and buffer the rest behind any earlier data."""
        if self._write_closed.done():
            return
        written = 0
        if self._write_queue:
            self._write_queue.put(data)
        else:
            if not self._unwritten_chunks:
                written = self._try_write(data)
            if written == len(data) or self._write_closed.done():
                return
            self._unwritten_chunks.append(memoryview(data)[written:])
            self._runtime.loop.add_writer(self._sink.fileno(), self._on_writable)
        self._update_write_buffer_size(len(data) - written)

    def _try_write(self, data: bytes | memoryview) -> int:
        """Return the number of bytes written: 0 if the sink is full, or if it is broken, which closes it."""
        try:
            return self._sink.write(data) or 0
        except OSError:
            self._close_writer()
            return 0

    def _on_writable(self) -> None:
        """Write buffered data until the sink is full again."""
        chunks = self._unwritten_chunks
        while chunks:
            written = self._try_write(chunks[0])
            if not written:
                return
            remainder = chunks.popleft()[written:]
            if remainder:
                chunks.appendleft(remainder)
            self._update_write_buffer_size(-written)
        if not self._write_closed.done():
            self._runtime.loop.remove_writer(self._sink.fileno())

    def _write_loop(self, write_queue: queue.SimpleQueue[bytes]) -> None:
        """Write to a file that the loop cannot watch, on a thread."""
        try:
            with self._sink:
                while data := write_queue.get():
                    remaining = memoryview(data)
                    while remaining:
                        remaining = remaining[self._sink.write(remaining) :]
                    self._runtime.call_soon_threadsafe(self._update_write_buffer_size, -len(data))
        except OSError:
            self._runtime.call_soon_threadsafe(self._close_writer)

    def _close_writer(self) -> None:
        """Close the sink, once, and discard what is still buffered."""
        if self._write_closed.done():
            return
        self._write_closed.set_result(None)
        self._unwritten_chunks.clear()
        self._update_write_buffer_size(-self.write_buffer_size)
        if self._write_queue:
            self._write_queue.put(b"")
        else:
            self._runtime.loop.remove_writer(self._sink.fileno())
            os.set_blocking(self._sink.fileno(), True)  # other processes may share the host's pipe
            self._sink.close()

    async def _shutdown(self) -> None:
        """Give the peer `SHUTDOWN_GRACE_SECONDS` to read what is buffered."""
        self._flush()
        await poll_until(lambda: not self.write_buffer_size, SHUTDOWN_GRACE_SECONDS)
        self._close_writer()


class StdioTransport(PipeTransport):
    """This process's stdin and stdout, to the host that started it."""

    def open(self, listener: TransportListener) -> None:
        super().open(listener)
        if sys.platform == "win32":
            import msvcrt

            msvcrt.setmode(0, os.O_BINARY)
            msvcrt.setmode(1, os.O_BINARY)
        self._attach(open(0, "rb", buffering=0, closefd=False), open(1, "wb", buffering=0, closefd=False))
        for closed in (self._reader.eof, self._write_closed):
            closed.add_done_callback(lambda _: self._notify_connection_lost("the host has disconnected"))

    def _update_write_buffer_size(self, delta: int) -> None:
        """Apply back-pressure: while the host is behind, pause each input that produces more output for it."""
        super()._update_write_buffer_size(delta)
        if self.write_buffer_size > WRITE_HIGH_WATER_BYTES:
            self._runtime.pause_current_reader()
        else:
            self._runtime.resume_readers()


# ======================================================================================================================
# Processes: local servers.
#
# Each server leads a process group (a Job Object on Windows), which ends with mcproxy. A process that starts its own
# session, or breaks away from the job, has detached on purpose and is left alone.
#
# Some hosts end mcproxy with SIGKILL, so on POSIX the groups are signalled by a small shell that outlives it.
# ======================================================================================================================

# Reads "watch GROUP" and "end GROUP" lines. At EOF it waits $1 seconds and ends the groups that remain.
# Its stdin is a pipe from mcproxy, so EOF arrives however mcproxy exits. `groups` has a space on each side of every id,
# which lets "end" remove one by pattern. Ending a group is SIGTERM, then SIGKILL a second later.
CLEANUP_SCRIPT = r"""
trap '' HUP INT TERM PIPE
signal_groups() {
    name=$1 status=1; shift
    for group; do kill -$name -$group && status=0; done
    return $status
}
end_groups() { signal_groups TERM "$@" && sleep 1 && signal_groups KILL "$@"; }
groups=' '
while read -r command group; do
    case $command in
        watch) groups="$groups$group " ;;
        end) groups="${groups%% $group *} ${groups#* $group }"; end_groups $group & ;;
    esac
done
[ "$groups" = ' ' ] || { sleep $1; end_groups $groups; }
"""
MAX_STDERR_LINE_BYTES = 1 << 16
STDERR_TAIL_LINES = 8
PROGRAM_SOURCES = {"npx": "Node", "node": "Node", "uvx": "uv", "uv": "uv", "docker": "Docker"}


# Python compiles a script at every launch, but caches the bytecode of a module. This loads the script as a module.
BOOTSTRAP = (
    "import sys, importlib.machinery as m; __file__ = sys.argv.pop(1); "
    "exec(m.SourceFileLoader('mcproxy', __file__).get_code('mcproxy'))"
)


def build_launch_args(script_path: str) -> list[str]:
    """Return the interpreter arguments that run a script from bytecode, with only the standard library importable.

    Python caches the bytecode beside the script. If that directory is not writable, the user's cache directory is
    created and used instead.
    """
    options = ["-I", "-S"]
    if not os.access(os.path.dirname(script_path), os.W_OK):
        cache_directory = get_app_path("cache", "bytecode")
        with contextlib.suppress(OSError):
            make_private_directory(cache_directory)
        if os.access(cache_directory, os.W_OK):
            options += ["-X", f"pycache_prefix={cache_directory}"]
    return [*options, "-c", BOOTSTRAP, script_path]


def find_program(config: ServerConfig, environment: Mapping[str, str]) -> str:
    """Return the path of a server's program. Raises `ProxyError`.

    A bare name is looked up on the server's own PATH, and never in the working directory.
    """
    command = config.command
    is_path = bool(os.path.dirname(command))
    directories = environment.get("PATH", os.defpath).split(os.pathsep)
    if is_path:
        directories = [config.cwd or get_initial_cwd()]
    suffixes = [""]
    if IS_WINDOWS:
        executable_suffixes = environment.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").lower().split(";")
        if not command.lower().endswith(tuple(executable_suffixes)):
            suffixes = executable_suffixes
    # A relative or empty PATH entry would depend on the working directory, so it is skipped.
    for directory, suffix in itertools.product(filter(os.path.isabs, directories), suffixes):
        path = os.path.join(directory, command + suffix)
        if os.path.isfile(path) and (is_path or os.access(path, os.X_OK)):
            return path

    if " " in os.path.basename(command) or (" " in command and not os.path.isdir(os.path.dirname(command))):
        raise ProxyError('there is no program of that name; put only the program in "command", and the rest in "args"')
    if is_path:
        raise ProxyError(f'"{command}" does not exist; correct "command"')
    source = PROGRAM_SOURCES.get(command, "the program")
    raise ProxyError(f'"{command}" is not on PATH; install {source} or give its full path')


def build_cmd_command_line(argv: Sequence[str]) -> str:
    """Return the command line for a .cmd launcher, such that cmd.exe takes every argument as text."""
    quoted_args = []
    for arg in argv:
        if re.search(r"[\r\n]", arg):
            raise ProxyError("a .cmd launcher cannot take a line break in an argument; start its program directly")
        # Within quotes only " and % are special. The empty %cd:~,% after each % keeps two from naming a variable.
        # Each quote is doubled, as are the backslashes before a quote or the end, for the program's argument parser.
        escaped = re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", arg).replace("%", "%%cd:~,%")
        is_plain = re.fullmatch(r"[\w@./:+-]+", escaped, re.ASCII)
        quoted_args.append(escaped if is_plain else f'"{escaped}"')
    shell = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
    # /d skips AutoRun commands, /e:on enables the %cd:~,% syntax, /v:off makes ! literal, /s strips the outer quotes.
    return f'"{shell}" /d /e:on /v:off /s /c "{" ".join(quoted_args)}"'


def to_popen_args(argv: list[str]) -> str | list[str]:
    """Return what `subprocess` needs to run `argv`, whose first element is a path from `find_program`."""
    if IS_WINDOWS and argv[0].lower().endswith((".cmd", ".bat")):
        return build_cmd_command_line(argv)
    return argv


if sys.platform == "win32":

    def _spawn_in_job(argv: list[str], **options: Any) -> tuple[subprocess.Popen[bytes], Callable[[], None]]:
        """Start a process in a Job Object. Return it and a function that closes the job, which kills its processes."""
        import ctypes

        extended_limit_information = 9
        kill_on_job_close = 0x2000
        breakaway_ok = 0x800
        create_suspended = 0x4

        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = subprocess.Handle(kernel.CreateJobObjectW(None, None))
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION as 32-bit words: 144 bytes in a 64-bit process, and 112 in a 32-bit one.
        limits = (ctypes.c_uint32 * (36 if ctypes.sizeof(ctypes.c_void_p) == 8 else 28))()
        limits[4] = kill_on_job_close | breakaway_ok  # LimitFlags
        kernel.SetInformationJobObject(ctypes.c_void_p(job), extended_limit_information, limits, ctypes.sizeof(limits))
        # It starts suspended, so that even its first children are in the job.
        flags = subprocess.CREATE_NO_WINDOW | create_suspended
        process = subprocess.Popen(to_popen_args(argv), creationflags=flags, **options)
        process_handle = ctypes.c_void_p(process._handle)
        kernel.AssignProcessToJobObject(ctypes.c_void_p(job), process_handle)
        # `Popen` closes the handle of the main thread, which ResumeThread would need.
        ctypes.WinDLL("ntdll").NtResumeProcess(process_handle)
        return process, job.Close


class ChildProcess(NamedTuple):
    """A running server.

    Attributes:
        exit_status: Completes with `popen.returncode`, which on POSIX is negative for a signal.
        kill_group: Starts ending the process group or job, and does not wait. Call it once even if the server has
            exited, since its children may remain.
    """

    popen: subprocess.Popen[bytes]
    exit_status: asyncio.Future[int]
    kill_group: Callable[[], None]


class ProcessManager:
    """Starts servers, reports their exits, and ensures that their process groups end with mcproxy.

    Create only one, on the main thread: it installs the loop's SIGCHLD handler. Only the loop calls it.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._config_fingerprints = ""
        self._exit_futures: dict[subprocess.Popen[bytes], asyncio.Future[int]] = {}
        self._cleanup_process: subprocess.Popen[bytes] | None = None
        if sys.platform != "win32":
            runtime.loop.add_signal_handler(signal.SIGCHLD, self._reap_children)

    def set_config_fingerprints(self, fingerprints: Sequence[str]) -> None:
        """Set the fingerprints of this proxy's config and its ancestors', which servers are given; see `Config`."""
        self._config_fingerprints = " ".join(fingerprints)

    def build_environment(self, config: ServerConfig) -> dict[str, str]:
        """Return a server's environment, with the variable that detects a proxy which starts itself."""
        return {"MCPROXY_PARENTS": self._config_fingerprints, **build_environment(config)}

    def spawn(self, config: ServerConfig) -> ChildProcess:
        """Start a server with pipes for its standard streams. Raises `ProxyError`."""
        if config.cwd and not os.path.isdir(config.cwd):
            raise ProxyError(f'the directory {config.cwd} does not exist; correct "cwd"')
        environment = self.build_environment(config)
        argv = [find_program(config, environment), *config.args]
        options: dict[str, Any] = {"bufsize": 0, "cwd": config.cwd or None, "env": environment}
        options.update(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            if sys.platform == "win32":
                popen, kill_group = _spawn_in_job(argv, **options)
                start_thread(self._wait_in_thread, popen)
            else:
                self._start_cleanup_process()
                popen = subprocess.Popen(argv, start_new_session=True, **options)
                kill_group = functools.partial(self._kill_group, popen.pid)
                self._send_command(f"watch {popen.pid}")
        except (OSError, ValueError) as error:
            reason = format_exception_reason(error)
            raise ProxyError(f'"{config.command}": {reason}; check that the program runs from a shell') from None
        self._exit_futures[popen] = self._runtime.loop.create_future()
        return ChildProcess(popen, self._exit_futures[popen], kill_group)

    async def close(self) -> None:
        """Let the cleanup shell exit. Call this after all transports have closed."""
        shell = self._cleanup_process
        if shell and shell.stdin:
            shell.stdin.close()
            await poll_until(lambda: shell.poll() is not None, 0.1)

    def _wait_in_thread(self, popen: subprocess.Popen[bytes]) -> None:
        """Report a process's exit on Windows, which has no SIGCHLD."""
        popen.wait()
        self._runtime.call_soon_threadsafe(self._reap_children)

    def _reap_children(self) -> None:
        """Complete the future of each process that has exited. One SIGCHLD may stand for several exits."""
        for popen in list(self._exit_futures):
            if popen.poll() is not None:
                self._exit_futures.pop(popen).set_result(popen.returncode)

    def _kill_group(self, group_id: int) -> None:
        """End a process group: gracefully through the cleanup shell, or with SIGKILL if there is no shell."""
        if sys.platform != "win32" and not self._send_command(f"end {group_id}"):
            with contextlib.suppress(OSError):
                os.killpg(group_id, signal.SIGKILL)

    def _start_cleanup_process(self) -> None:
        """Start the shell that runs `CLEANUP_SCRIPT`, once. Its own session keeps it alive when mcproxy is killed."""
        if self._cleanup_process:
            return
        with contextlib.suppress(OSError):  # some containers have no shell
            self._cleanup_process = subprocess.Popen(
                ["sh", "-c", CLEANUP_SCRIPT, "mcproxy-reaper", str(SHUTDOWN_GRACE_SECONDS)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
                start_new_session=True,
            )

    def _send_command(self, command: str) -> bool:
        """Send a line to the cleanup shell, and return whether that succeeded."""
        if not self._cleanup_process or not self._cleanup_process.stdin:
            return False
        try:
            self._cleanup_process.stdin.write(command.encode() + b"\n")
        except (OSError, ValueError):
            return False
        return True


class SubprocessTransport(PipeTransport):
    """A local server: its process, its pipes and its stderr."""

    def __init__(self, runtime: Runtime, config: ServerConfig, process_manager: ProcessManager) -> None:
        super().__init__(runtime)
        self._config = config
        self._process_manager = process_manager
        self._stderr_tail: deque[str] = deque(maxlen=STDERR_TAIL_LINES)

    def open(self, listener: TransportListener) -> None:
        self._process = self._process_manager.spawn(self._config)
        popen = self._process.popen
        assert popen.stdin and popen.stdout and popen.stderr
        super().open(listener)
        self._attach(popen.stdout, popen.stdin)
        self._stderr_reader = PipeReader(self._runtime, popen.stderr, MAX_STDERR_LINE_BYTES, self._log_stderr)
        self._runtime.create_task(self._monitor_exit())

    def get_pid(self) -> int | None:
        return self._process.popen.pid

    def get_stderr_tail(self) -> Sequence[str]:
        return self._stderr_tail

    def _log_stderr(self, lines: list[bytes]) -> None:
        """Log the server's stderr, and keep its last lines for error messages."""
        logger = self._runtime.logger
        lines = [b"(a line of over 64 KB)" if isinstance(line, TruncatedMessage) else line.rstrip() for line in lines]
        text = logger.redact(b"\n".join(lines).decode(errors="replace"))
        if text:
            # The stack frames of Node.js follow its error message, and would push that out of the tail.
            last_lines = text.split("\n")[-10 * STDERR_TAIL_LINES :]
            self._stderr_tail.extend(line[:300] for line in last_lines if line and not re.match(r"\s+at \S", line))
            logger.log(self._config.name, text)
        if len(text) > 2000 or len(lines) > 200:  # a flood is read slowly enough not to delay other servers
            self._stderr_reader.throttle(0.002 + len(lines) / 500_000)

    async def _monitor_exit(self) -> None:
        """Report the connection as lost once the process exits or closes a pipe, after its last output is read."""
        exit_status = self._process.exit_status
        stdout_eof = self._reader.eof
        futures: list[asyncio.Future[Any]] = [exit_status, stdout_eof]
        await asyncio.wait([*futures, self._write_closed], return_when=asyncio.FIRST_COMPLETED)
        # Collect its last output. The timeout is for a child process that keeps the pipes open.
        await asyncio.wait([*futures, self._stderr_reader.eof], timeout=0.5)
        # While back-pressure pauses the reader, responses may remain in the pipe. Reporting now would fail them.
        while self._runtime.is_reader_paused(self._reader) and not stdout_eof.done():
            await asyncio.wait([stdout_eof], timeout=0.5)
        if not exit_status.done():
            reason = f"the process closed its {'stdout' if stdout_eof.done() else 'stdin'}"
        elif exit_status.result() < 0:
            reason = f"the process was killed by signal {-exit_status.result()}"
        else:
            reason = f"the process exited with status {exit_status.result()}"
        self._notify_connection_lost(reason)

    async def _shutdown(self) -> None:
        """Close stdin, which asks the server to exit. Then end its process group, to which its children belong."""
        self._flush()
        self._close_writer()
        await asyncio.wait([self._process.exit_status], timeout=SHUTDOWN_GRACE_SECONDS)
        self._process.kill_group()
        # This timeout covers the second between the cleanup shell's SIGTERM and SIGKILL.
        await asyncio.wait([self._process.exit_status], timeout=1.5)
        await asyncio.wait([self._stderr_reader.eof], timeout=0.1)
        self._reader.close()
        self._stderr_reader.close()


# ======================================================================================================================
# HTTP client: connections, TLS and forward proxies.
#
# `HTTPClient` wraps `http.client` for one server. Its methods block, so they run on worker threads. The caller passes
# an `HTTPRequestHandle`, through which the loop can abort the request and learn whether it may have run.
# ======================================================================================================================

CONNECT_TIMEOUT = 30  # seconds to connect, and for each response of an authorization server
MAX_IDLE_CONNECTION_SECONDS = 60  # NAT routers drop idle connections silently
MAX_REDIRECTS = 5
MAX_SMALL_BODY_BYTES = 1 << 20  # of an error response or an OAuth document
READ_CHUNK_BYTES = 1 << 18
TRUNCATED_ENCODING_MESSAGE = "the response ends before its Content-Encoding is complete; check the gateway"
SSE_CONTENT_TYPE = "text/event-stream"
DEFAULT_PORTS = {"http": 80, "https": 443}
HTTP_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
# A connection that the network has dropped is detected within about two minutes. macOS has the second name.
TCP_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 6}
HTTP_STATUS_HINTS = {
    401: 'check the credentials in "headers"',
    403: "check that your account may do this",
    404: 'check the "url"',
    407: "put the proxy's user and password in its URL",
    413: "send a smaller request",
    429: "retry later",
}


class URL(NamedTuple):
    """A parsed HTTP or WebSocket URL."""

    scheme: str  # "http" or "https"
    host: str
    port: int
    target: str  # the path and the query

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def parse(text: str) -> URL:
        """Parse an absolute URL. The host is IDNA-encoded, and any user, password or fragment is dropped.

        "wss://u:p@example.com/a b?x=1#f" gives URL("https", "example.com", 443, "/a%20b?x=1").

        Raises:
            ProxyError: The scheme, host or port is invalid. The message omits the URL, which may hold a secret.
        """
        try:
            parts = urllib.parse.urlsplit(text)
            if parts.scheme not in HTTP_SCHEMES:
                raise ProxyError(
                    f'unsupported scheme "{parts.scheme[:20]}" in a "url"; expected http, https, ws or wss'
                )
            scheme = HTTP_SCHEMES[parts.scheme]
            target = (parts.path or "/") + (parts.query and "?" + parts.query)
            # The codec rejects "..", so a missing host gets the same error as an invalid one.
            host = (parts.hostname or "..").encode("idna").decode()
            port = parts.port or DEFAULT_PORTS[scheme]
            return URL(scheme, host, port, urllib.parse.quote(target, safe="%/?:@!$&'()*+,;=[]"))
        except ValueError:
            raise ProxyError('invalid host or port in a "url"; expected the form https://host[:port]/path') from None

    @property
    def path(self) -> str:
        """The path, without a final slash."""
        return self.target.partition("?")[0].rstrip("/")

    @property
    def origin(self) -> str:
        """The scheme, the host and any port that is not the default."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        if self.port == DEFAULT_PORTS[self.scheme]:
            return f"{self.scheme}://{host}"
        return f"{self.scheme}://{host}:{self.port}"


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or has the form of a loopback address. No name is resolved."""
    # With an octet above 255, or one such as 08, the resolver would look `host` up as a name.
    return bool(re.fullmatch(r"localhost\.?|127(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}|::1", host))


def is_socket_readable(sock: socket.socket) -> bool:
    """Return whether a socket has data or EOF. On an idle HTTP connection, either means that it has ended."""
    if sys.platform == "win32":
        return bool(select.select([sock], [], [], 0)[0])
    poller = select.poll()  # select() cannot take descriptors above 1,023
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))


def build_basic_auth(user: str, password: str) -> str:
    """Return the value of an Authorization header for Basic authentication."""
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def get_url_auth_header(url: str, header_name: str) -> dict[str, str]:
    """Return the header for a user and password that are written in `url`, if there are any."""
    parts = urllib.parse.urlsplit(url)
    if not parts.username:
        return {}
    user = urllib.parse.unquote(parts.username)
    return {header_name: build_basic_auth(user, urllib.parse.unquote(parts.password or ""))}


def _matches_no_proxy(url: URL, no_proxy: str) -> bool:
    """Return whether `url` matches an address range or a glob in NO_PROXY. `urllib` handles only plain names."""
    for entry in re.split(r"[,\s]+", no_proxy.lower()):
        if "*" in entry and matches_any_glob([entry], url.host):
            return True
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(re.sub(r"[][]", "", entry), strict=False):
                return True
    return False


def _find_proxy_url(url: URL) -> str:
    """Return the forward proxy for `url`, or "" to connect directly. Raises `ProxyError` unless it is http://."""
    import urllib.request

    proxies = urllib.request.getproxies()
    proxy_url = proxies.get(url.scheme) or proxies.get("all", "")
    if not proxy_url or is_loopback(url.host) or _matches_no_proxy(url, proxies.get("no", "")):
        return ""
    if urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return ""
    if "://" in proxy_url and not proxy_url.startswith("http://"):
        raise ProxyError("only http:// proxies can be used; change the proxy variables, or add the host to NO_PROXY")
    return "http://" + proxy_url.removeprefix("http://")


@functools.cache
def _get_response_class() -> type[http.client.HTTPResponse]:
    """Return the class of responses. It is defined on first use, because `http.client` is slow to import."""
    import http.client

    class FinalResponse(http.client.HTTPResponse):
        """Skips every interim response. The base class skips only status 100."""

        def begin(self) -> None:
            super().begin()
            while 102 <= self.status < 200:
                self.headers = None  # type: ignore[assignment]  # or `begin` would not read on
                super().begin()

    return FinalResponse


class HTTPRequestHandle:
    """The progress of one request, which a worker thread makes. Any thread may abort it.

    Attributes:
        may_have_run: Whether the server may have acted on the request. It is set before the first byte is written, and
            cleared only by a response that says otherwise, such as a redirect.
        aborted: Set by `abort` and never cleared, so a later request with this handle is not sent. A worker thread
            waits on it between reconnections.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = timeout  # seconds for each read or write; None for no limit
        self.socket: socket.socket | None = None
        self.may_have_run = False
        self.is_answered = False
        self.aborted = threading.Event()

    def set_socket(self, sock: socket.socket | None) -> None:
        """Record the connection that carries the request, or None once it is over."""
        self.socket = sock

    def set_may_have_run(self, may_have_run: bool) -> None:
        """Record that the request was sent, or that the server has said that it did not run it."""
        self.may_have_run = may_have_run

    def mark_answered(self) -> None:
        """Record that the JSON-RPC response has arrived. The body's end is awaited only briefly, for reuse."""
        self.is_answered = True
        if self.socket:
            self.socket.settimeout(1)

    def abort(self) -> None:
        """Make the worker thread stop as soon as possible. A connection attempt in progress is not interrupted."""
        self.aborted.set()
        sock = self.socket
        if sock:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # the TLS wrapper's method is not thread-safe


class HTTPClient:
    """HTTP for one server, with kept-alive connections, cookies, verified TLS and the user's forward proxies.

    Several threads may use it at once. Each request has a connection to itself, which returns to the idle list only if
    its response was read to the end.
    """

    def __init__(self, ca_file: str) -> None:
        self._ca_file = ca_file
        self._is_closed = False
        # By origin and whether they are tunnelled, each with the time at which it became idle.
        self._idle_connections: dict[tuple[str, bool], list[tuple[http.client.HTTPConnection, float]]] = {}
        self._cookie_jars: dict[str, http.cookiejar.CookieJar] = {}  # by origin, since a jar ignores ports
        self._get_proxy_url = functools.cache(_find_proxy_url)

    @contextlib.contextmanager
    def request(
        self, method: str, address: str, headers: Mapping[str, str], body: bytes | None, handle: HTTPRequestHandle
    ) -> Iterator[http.client.HTTPResponse]:
        """Yield the response, after redirects within the origin. Raises `ProxyError`, also while the body is read.

        Args:
            address: An http, https, ws or wss URL.
            body: The whole request body, or None for no body.
            handle: Gives the read timeout, and records whether the server may have acted on the request.
        """
        import http.client

        url = URL.parse(address)
        # The other statuses allow or require a client to change the method to GET, which would drop the message.
        redirect_statuses = (301, 302, 303, 307, 308) if method == "GET" else (307, 308)
        for _ in range(MAX_REDIRECTS + 1):
            try:
                with self._send_request(method, url, headers, body, handle) as response:
                    if response.status not in redirect_statuses:
                        yield response
                        return
                    response.read(READ_CHUNK_BYTES)
            except (OSError, EOFError, http.client.HTTPException) as error:
                raise self._translate_error(error, url, handle) from None
            handle.set_may_have_run(False)
            url = self._resolve_redirect(url, response)
        raise HTTPError(response.status, f'more than {MAX_REDIRECTS} redirects; check the "url"')

    def fetch_json(
        self, url: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> tuple[int, dict[str, Any]]:
        """GET `url`, or POST `body` to it. Return the status and the response's object, or {} if it has none.

        An error status is returned like any other. Raises `ProxyError` if no response can be read, or its subclass
        `HTTPError` for a redirect that is not followed.
        """
        headers = {"Accept": "application/json", **(headers or {})}
        method = "POST" if body else "GET"
        with self.request(method, url, headers, body, HTTPRequestHandle(CONNECT_TIMEOUT)) as response:
            data = read_small_body(response)
        if re.match(rb"\w+=", data):  # some token endpoints ignore Accept and send a form
            return response.status, dict(urllib.parse.parse_qsl(data.decode(errors="replace").strip()))
        return response.status, parse_json_object(data)

    def close(self) -> None:
        """Close the idle connections, and the others as they finish."""
        self._is_closed = True
        for connections in list(self._idle_connections.values()):
            with contextlib.suppress(IndexError):  # other threads take from the list too
                while True:
                    connections.pop()[0].close()

    @functools.cached_property
    def _ssl_context(self) -> ssl.SSLContext:
        """The system's trusted certificates, with those of "caFile" and of the variables that Node and curl read."""
        import ssl

        context = ssl.create_default_context()
        # From Python 3.13 the default rejects a CA without the key usage extension, which curl and Node accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        # Lets an intermediate CA be a trust anchor, which is the default only from Python 3.13.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        for variable in ("NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE"):
            with contextlib.suppress(KeyError, OSError):
                context.load_verify_locations(os.environ[variable])
        try:
            if self._ca_file:
                context.load_verify_locations(self._ca_file)
        except OSError as error:
            reason = format_exception_reason(error)
            raise ProxyError(f'cannot use "caFile" {self._ca_file}: {reason}; give a PEM file') from None
        return context

    def _resolve_redirect(self, url: URL, response: http.client.HTTPResponse) -> URL:
        """Return a redirect's target.

        Raises `HTTPError` for an invalid URL, and for another origin, which must not get the credentials.
        """
        try:
            location = URL.parse(urllib.parse.urljoin(url.origin + url.target, response.getheader("Location", "")))
        except (ProxyError, ValueError):
            message = f"the Location header of a redirect (HTTP {response.status}) is not a valid HTTP URL"
            raise HTTPError(response.status, f'{message}; check the "url"') from None
        # An application behind a TLS terminator often names its own host with http://.
        is_own_host = url.scheme == "https" and location.scheme == "http" and location.host == url.host
        if location.origin == url.origin or (is_own_host and location.port in (url.port, 80)):
            return url._replace(target=location.target)
        message = f'the server redirects to another origin, {location.origin}; if you trust that, put it in "url"'
        raise HTTPError(response.status, message)

    @contextlib.contextmanager
    def _send_request(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None, handle: HTTPRequestHandle
    ) -> Iterator[http.client.HTTPResponse]:
        """Make one request. Its connection is reused if the response was read to the end."""
        # A forward proxy relays plain HTTP by its absolute URL. TLS and WebSocket need a CONNECT tunnel.
        is_tunnelled = url.scheme == "https" or "Upgrade" in headers
        proxy_url = self._get_proxy_url(url)
        target = url.target
        headers = {"User-Agent": f"mcproxy/{__version__}", **headers}
        if proxy_url and not is_tunnelled:
            target = url.origin + target
            headers.update(get_url_auth_header(proxy_url, "Proxy-Authorization"))
        self._add_cookies(url, headers)
        idle_connections = self._idle_connections.setdefault((url.origin, is_tunnelled), [])
        connection = self._take_idle_connection(idle_connections) or self._connect(url, proxy_url, is_tunnelled)
        is_reusable = False
        try:
            handle.set_socket(connection.sock)
            if connection.sock.gettimeout() != handle.timeout:
                connection.sock.settimeout(handle.timeout)
            # Tested after `set_socket`, so a concurrent `abort` is either seen here or finds the socket.
            if handle.aborted.is_set():
                raise ProxyError("the request was cancelled")
            handle.set_may_have_run(True)
            connection.request(method, target, body, headers)
            with connection.getresponse() as response:
                self._store_cookies(url, response)
                yield response
                is_reusable = (response.isclosed() or response.length == 0) and response.status != 101
        finally:
            handle.set_socket(None)
            if is_reusable and connection.sock and not (handle.aborted.is_set() or self._is_closed):
                idle_connections.append((connection, time.monotonic()))
            else:
                connection.close()

    def _take_idle_connection(
        self, idle_connections: list[tuple[http.client.HTTPConnection, float]]
    ) -> http.client.HTTPConnection | None:
        """Return the most recently used connection that is still open, and close the dead ones that it passes."""
        with contextlib.suppress(IndexError):
            while True:
                connection, idle_since = idle_connections.pop()
                is_recent = time.monotonic() - idle_since < MAX_IDLE_CONNECTION_SECONDS
                if is_recent and not is_socket_readable(connection.sock):
                    return connection
                connection.close()
        return None

    def _connect(self, url: URL, proxy_url: str, is_tunnelled: bool) -> http.client.HTTPConnection:
        """Open a connection to the server, or to the forward proxy, with TCP keep-alive enabled."""
        import http.client

        peer = URL.parse(proxy_url) if proxy_url else url
        connection: http.client.HTTPConnection
        if url.scheme == "https":
            context = self._ssl_context
            connection = http.client.HTTPSConnection(peer.host, peer.port, timeout=CONNECT_TIMEOUT, context=context)
        else:
            connection = http.client.HTTPConnection(peer.host, peer.port, timeout=CONNECT_TIMEOUT)
        connection.response_class = _get_response_class()
        if proxy_url and is_tunnelled:
            connection.set_tunnel(url.host, url.port, get_url_auth_header(proxy_url, "Proxy-Authorization"))
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in TCP_KEEPALIVE_OPTIONS.items():
            with contextlib.suppress(AttributeError, OSError):
                connection.sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return connection

    def _add_cookies(self, url: URL, headers: dict[str, str]) -> None:
        """Add the cookies that this origin has set to any that `headers` already has."""
        jar = self._cookie_jars.get(url.origin)
        if jar:
            import urllib.request

            request = urllib.request.Request(url.origin + url.target)
            jar.add_cookie_header(request)
            cookies = "; ".join(filter(None, (headers.get("Cookie"), request.get_header("Cookie"))))
            if cookies:
                headers["Cookie"] = cookies

    def _store_cookies(self, url: URL, response: http.client.HTTPResponse) -> None:
        """Keep the cookies in a response, on which load balancers rely to route a session."""
        if "Set-Cookie" in response.headers:
            import http.cookiejar
            import urllib.request

            jar = self._cookie_jars.setdefault(url.origin, http.cookiejar.CookieJar())
            jar.extract_cookies(response, urllib.request.Request(url.origin + url.target))

    def _translate_error(self, error: Exception, url: URL, handle: HTTPRequestHandle) -> ProxyError:
        """Return an error for the user. It names only the origin, since the rest of a URL may hold a secret."""
        import ssl

        if isinstance(error, ssl.SSLCertVerificationError):
            hint = self._format_certificate_hint(error)
            return ProxyError(f"the certificate of {url.origin} is invalid: {error.verify_message}; {hint}")
        action = "lost the connection to" if handle.may_have_run else "cannot reach"
        reason = "the response was cut off or is not HTTP"
        if isinstance(error, OSError):
            reason = format_exception_reason(error)
        proxy_url = self._get_proxy_url(url)
        via = f" through the proxy {URL.parse(proxy_url).origin}" if proxy_url else ""
        return ProxyError(f'{action} {url.origin}{via}: {reason}; check the "url" and that the server is up')

    def _format_certificate_hint(self, error: ssl.SSLCertVerificationError) -> str:
        """Return the likely fix for a certificate that failed verification."""
        import ssl

        if error.verify_code in (62, 64):  # OpenSSL's mismatches of a host name and of an address
            return 'put the name that the certificate was issued for in "url"'
        if error.verify_code in (9, 10):  # not yet valid, and expired
            return "check this machine's clock, or have the certificate renewed"
        if self._ca_file:
            return f'check that "caFile" {self._ca_file} holds the certificate authority that issued it'
        directory = ssl.get_default_verify_paths().capath  # is loaded on demand, and so is not in the statistics
        if not self._ssl_context.cert_store_stats()["x509"] and not (directory and os.listdir(directory)):
            fix = 'on macOS run "Install Certificates.command" of this Python; elsewhere set SSL_CERT_FILE'
            return f"this Python has no root certificates: {fix}"
        return 'if its certificate authority is a private one, name that in "caFile"'


def parse_json_object(data: bytes) -> dict[str, Any]:
    """Return the JSON object in `data`, or {} if it holds anything else."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(data)
        if isinstance(value, dict):
            return value
    return {}


def iter_response_chunks(response: http.client.HTTPResponse) -> Iterator[bytes]:
    """Yield a body as it arrives, decompressed. Some gateways compress whatever the request accepts.

    Raises:
        ProxyError: The Content-Encoding is unsupported or, during iteration, the data is invalid or truncated.
        EOFError: The body is shorter than its Content-Length. `HTTPClient.request` converts this to `ProxyError`.
    """
    chunks = _iter_encoded_chunks(response)
    for coding in reversed(re.findall(r"[\w-]+", response.getheader("Content-Encoding", "").lower())):
        if coding in ("gzip", "x-gzip", "deflate"):
            chunks = _inflate_chunks(chunks)
        elif coding == "zstd":
            chunks = _decompress_zstd_chunks(chunks)
        elif coding not in ("identity", "none", "utf-8"):
            raise ProxyError(
                f'the response has the unsupported Content-Encoding "{coding}"; turn it off at the gateway'
            )
    return chunks


def _iter_encoded_chunks(response: http.client.HTTPResponse) -> Iterator[bytes]:
    """Yield a body as it arrives. Raises `EOFError` if it ends before its Content-Length."""
    while chunk := response.read1(READ_CHUNK_BYTES):
        yield chunk
    if response.length:
        raise EOFError


def _inflate_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress gzip, zlib or raw deflate data, a bounded amount at a time. Raises `ProxyError`."""
    decompressor = None
    for chunk in chunks:
        while True:
            if chunk and (not decompressor or decompressor.eof):  # gzip may have several members
                # gzip starts with 0x1F, and zlib with compression method 8. Adding 32 to `wbits` accepts either header.
                has_header = chunk[0] == 0x1F or chunk[0] & 0x0F == 8
                decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)
            assert decompressor
            try:
                data = decompressor.decompress(chunk, READ_CHUNK_BYTES)
            except zlib.error:
                raise ProxyError("the response does not match its Content-Encoding; check the gateway") from None
            if data:
                yield data
            chunk = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            # After a full output chunk, zlib may hold more output although it has consumed all input.
            if not chunk and (decompressor.eof or len(data) < READ_CHUNK_BYTES):
                break
    if decompressor and not decompressor.eof:
        raise ProxyError(TRUNCATED_ENCODING_MESSAGE)


def _decompress_zstd_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress Zstandard frames, a bounded amount at a time. Raises `ProxyError`."""
    if sys.version_info < (3, 14):
        raise ProxyError('the Content-Encoding "zstd" needs Python 3.14; turn it off at the gateway')
    else:
        from compression import zstd

        decompressor = zstd.ZstdDecompressor()
        is_complete = True
        for chunk in chunks:
            while chunk or not (decompressor.needs_input or decompressor.eof):
                if decompressor.eof:
                    decompressor = zstd.ZstdDecompressor()
                try:
                    data = decompressor.decompress(chunk, READ_CHUNK_BYTES)
                except zstd.ZstdError:
                    raise ProxyError("the response does not match its Content-Encoding; check the gateway") from None
                chunk = decompressor.unused_data
                is_complete = decompressor.eof
                if data:
                    yield data
        if not is_complete:
            raise ProxyError(TRUNCATED_ENCODING_MESSAGE)


def read_small_body(response: http.client.HTTPResponse) -> bytes:
    """Return about the first megabyte of a body."""
    body = b""
    for chunk in iter_response_chunks(response):
        body += chunk
        if len(body) > MAX_SMALL_BODY_BYTES:
            break
    return body


def extract_error_detail(body: bytes) -> str:
    """Return the server's own explanation from the body of an HTTP error; "" for an HTML page."""
    document = parse_json_object(body)
    for keys in (("error", "message"), ("error_description",), ("detail",), ("message",), ("error",), ("title",)):
        detail = get_nested(document, *keys)
        if detail and isinstance(detail, str):
            return detail
    text = body[:100_000].decode(errors="replace").strip()
    return "" if text.startswith("<") else text


def make_http_error(status: int, detail: str = "", retry_after: str | None = None) -> HTTPError:
    """Return the error for an HTTP status. `detail` must already be redacted, because it is truncated here."""
    hint = HTTP_STATUS_HINTS.get(status, 'check the "url" and "type"')
    if status == 429 and retry_after and retry_after.isdigit():
        hint = f"retry in {retry_after} s"
    elif status >= 500:
        hint = "retry later, or see the server's log"
    elif detail and status not in HTTP_STATUS_HINTS:
        return HTTPError(status, f"HTTP {status} ({truncate(detail, 1000)})")
    if detail:
        return HTTPError(status, f"HTTP {status} ({truncate(detail, 1000)}); {hint}")
    return HTTPError(status, f"HTTP {status}; {hint}")


# --- Serving, for the OAuth redirect and for --listen -----------------------------------------------------------------

MAX_CONNECTIONS = 512
CONNECTION_IDLE_TIMEOUT = 60  # seconds for a client to send its next bytes, or to read some


def create_http_server(
    address: str,
    port: int,
    handle_request: Callable[[http.server.BaseHTTPRequestHandler], None],
    ssl_context: ssl.SSLContext | None = None,
) -> http.server.HTTPServer:
    """Return a bound server with a thread for each connection. Raises `UsageError` if it cannot bind.

    The caller runs `serve_forever`. A connection beyond `MAX_CONNECTIONS` is closed without a response.

    Args:
        port: 0 selects a free port, which `server_address` then holds.
        handle_request: Called on the connection's thread for each GET, POST and DELETE. It must send the response.
        ssl_context: Enables TLS. The handshake runs on the connection's thread, so a slow client delays no other.
    """
    import http.server
    import socketserver

    connection_slots = threading.Semaphore(MAX_CONNECTIONS)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        wbufsize = 1 << 16

        def do_GET(self) -> None:
            handle_request(self)

        do_POST = do_GET
        do_DELETE = do_GET

        def handle_expect_100(self) -> bool:
            super().handle_expect_100()
            # `wfile` is buffered, and the client waits for this response before it sends the body.
            self.wfile.flush()
            return True

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        request_queue_size = 128
        allow_reuse_address = not IS_WINDOWS  # where it would let another program take the port
        server_bind = socketserver.TCPServer.server_bind  # without the host name lookup, which can take seconds

        def verify_request(self, request: Any, client_address: Any) -> bool:
            return connection_slots.acquire(blocking=False)

        def finish_request(self, request: Any, client_address: Any) -> None:
            request.settimeout(CONNECTION_IDLE_TIMEOUT)
            try:
                with contextlib.suppress(OSError):
                    sock = ssl_context.wrap_socket(request, server_side=True) if ssl_context else request.dup()
                    with sock:
                        Handler(sock, client_address, self)
            finally:
                connection_slots.release()

    try:
        return Server((address, port), Handler)
    except (OSError, OverflowError) as error:
        reason = format_exception_reason(error)
        raise UsageError(f"cannot listen on {address}:{port}: {reason}; choose another address or port") from None


def send_http_response(
    request: http.server.BaseHTTPRequestHandler, status: int, body: RawJSON | None, headers: Mapping[str, str]
) -> None:
    """Send a response. If `body` is None, the caller writes it in chunks."""
    request.send_response_only(status)
    for name, value in headers.items():
        request.send_header(name, value)
    if body is None:
        request.send_header("Transfer-Encoding", "chunked")
    else:
        request.send_header("Content-Length", str(len(body)))
    request.end_headers()
    request.wfile.writelines(iter_byte_chunks(body or ""))
    request.wfile.flush()


# ======================================================================================================================
# OAuth: tokens and login.
#
# This follows the specification's authorization pages. `AuthorizationFlow` is the interactive `login` command, and
# `OAuthClient` supplies and refreshes tokens while serving. Both block.
#
# A login is one `StateFile`. Its "credentials" tie the tokens to their issuer, resource and client. They also keep the
# server's last challenge, so that `login` can request the scopes that a serving proxy was refused.
# ======================================================================================================================

TOKEN_FIELDS = ("access_token", "refresh_token")
LOGIN_MARKER_FILENAME = "last-login"  # serving proxies watch it; login and logout touch it, and a refresh does not
LOGIN_TIMEOUT = 600  # seconds for the user to finish in the browser
REFRESH_RETRY_SECONDS = 30  # after an early refresh has failed, while the token still works
TOKEN_RESERVE_BYTES = 1 << 16  # of disk space for new tokens, allocated before a refresh
TRANSIENT_OAUTH_CODES = ("", "temporarily_unavailable", "server_error", "slow_down")
RESERVED_AUTHORIZATION_PARAMS = (
    *("response_type", "client_id", "redirect_uri"),
    *("state", "code_challenge", "code_challenge_method"),
)

Challenge = dict[str, str]  # the parameters of a WWW-Authenticate header
# The keys of a stored login:
#   issuer, metadata             The authorization server's identifier and its metadata document.
#   resource                     The `resource` parameter of OAuth requests, or "" to omit it.
#   client                       "client_id"; after registration, also "client_secret" and "token_endpoint_auth_method".
#   scopes                       The scopes that were requested, which the provider may not all have granted.
#   challenge                    The last `Challenge`. Its "scope" accumulates until the next login.
#   access_token, refresh_token  Absent before a login, and after a refresh has failed with `invalid_grant`.
#   expires_at                   The Unix time at which to refresh: after 90% of the access token's lifetime, if stated.
# Before the first login there is at most "challenge".
Credentials = dict[str, Any]


def parse_www_authenticate(response: http.client.HTTPResponse) -> Challenge | None:
    """Return the response's challenge, or None if it has none.

    'Bearer error="insufficient_scope", Scope="a b"' gives {"error": "insufficient_scope", "scope": "a b"}. Schemes are
    ignored, so a bare "Bearer" gives {}, which callers must distinguish from None.
    """
    # AWS API Gateway renames the header.
    header = response.getheader("WWW-Authenticate") or response.getheader("x-amzn-Remapped-WWW-Authenticate")
    if not header:
        return None
    parameters = re.findall(r'([\w-]+)\s*=\s*(?:"([^"]*)"|([^\s,]*))', header[:8192])
    return {name.lower(): quoted or bare for name, quoted, bare in parameters}


def merge_scopes(*scope_sets: Any) -> list[str]:
    """Return the union of scopes, each given as a list, a space-separated string or None."""
    scopes: list[str] = []
    for scope_set in scope_sets:
        text = " ".join(scope_set) if is_string_list(scope_set) else str(scope_set or "")
        scopes += text.split()
    return list(dict.fromkeys(scopes))


def is_same_issuer(first: object, second: object) -> bool:
    """Return whether two issuers differ at most in letter case of the host, a default port or a final slash."""
    try:
        urls = [URL.parse(str(issuer)) for issuer in (first, second)]
    except ProxyError:
        return False
    return len({(url.origin, url.target.removesuffix("/")) for url in urls}) == 1


def _matches_issuer_template(template: object, issuer: object) -> bool:
    """Return whether `issuer` is the issuer `template`, with a tenant in place of any {tenantid} that Entra states."""
    pattern = re.escape(str(template)).replace(re.escape("{tenantid}"), "[^/]+")
    return bool(re.fullmatch(pattern, str(issuer)))


class OAuthDiscovery:
    """Finds and checks a server's authorization server.

    It stores nothing, and its requests carry no token and none of the configured "headers". Every URL in a challenge or
    in metadata is untrusted, so an endpoint must pass `require_secure_url` before it is used.
    """

    def __init__(self, config: ServerConfig, http_client: HTTPClient) -> None:
        self._server_url = URL.parse(config.url)
        self._options: dict[str, Any] = config.oauth or {}
        self._http_client = http_client

    def require_secure_url(self, address: object) -> str:
        """Return a URL that a server named, or raise `ProxyError` if it must not be sent secrets.

        It must be https, unless it is on loopback. A loopback URL is accepted only if the MCP server is on loopback
        too, so that a remote server cannot direct requests to this machine's services.
        """
        url = URL.parse(str(address))
        is_secure = is_loopback(self._server_url.host) if is_loopback(url.host) else url.scheme == "https"
        if not is_secure or not str(address).startswith("http"):
            raise ProxyError(
                f"the authorization server is at {url.origin}, which is not safe to use; it must use https"
            )
        return str(address)

    def discover(self, stored: Mapping[str, Any]) -> Credentials:
        """Return new credentials without tokens, given the `stored` ones. Raises `ProxyError`.

        The steps are the server's resource metadata, the issuer that it names, and that issuer's metadata. Scopes that
        were granted before are requested again, unless the issuer has changed.
        """
        challenge = stored.get("challenge", {})
        resource_metadata = self._discover_resource_metadata(challenge.get("resource_metadata"))
        if self._server_url.scheme != "https" and not is_loopback(self._server_url.host):
            raise ProxyError('the tokens would be sent in the clear; use https in "url"')
        issuers = resource_metadata.get("authorization_servers")
        # A server without resource metadata is its own issuer, as in protocol 2025-03-26.
        is_own_issuer = not issuers or not is_string_list(issuers)
        issuer = self.require_secure_url(
            self._server_url.origin if is_own_issuer else resource_metadata["authorization_servers"][0]
        )
        metadata = self._discover_issuer_metadata(issuer, is_own_issuer)

        client_id = self._options.get("clientId")
        has_moved = not is_same_issuer(stored.get("issuer", issuer), issuer)
        if has_moved and client_id and client_id == get_nested(stored, "client", "client_id"):
            raise ProxyError(
                f'the issuer is now {issuer}, which "clientId" was not made for; if that is right, log out'
            )
        requested_scopes = merge_scopes(self._options.get("scopes"), challenge.get("scope"))
        previous_scopes = None if has_moved else stored.get("scopes")
        return {
            "issuer": issuer,
            "resource": self._choose_resource(resource_metadata),
            "metadata": metadata,
            "challenge": challenge,
            "scopes": merge_scopes(requested_scopes or resource_metadata.get("scopes_supported"), previous_scopes),
            "client": {"client_id": client_id},
        }

    def _fetch_first_metadata(self, urls: Iterable[str]) -> dict[str, Any]:
        """Return the first document found, or {}. Raises `ProxyError` if there is none and a request failed.

        The exception keeps an outage from being taken for absent metadata, for which callers use default endpoints.
        """
        failure: ProxyError | None = None
        for url in dict.fromkeys(urls):
            try:
                status, document = self._http_client.fetch_json(url)
            except HTTPError:  # a redirect that is not followed, usually to a login page
                continue
            except ProxyError as error:
                failure = error
                continue
            if status == 200 and document:
                return document
            if status >= 500:
                failure = make_http_error(status, f"from the OAuth metadata of {URL.parse(url).origin}")
        if failure:
            raise failure
        return {}

    def _discover_resource_metadata(self, challenge_url: str | None) -> dict[str, Any]:
        """Return the server's own metadata (RFC 9728), or {}. `challenge_url` is tried before the well-known URLs.

        Raises `ProxyError` unless its "resource" is the server's URL, a parent of that URL, or "oauth.resource".
        Otherwise a server could obtain a token that is valid for another resource.
        """
        server = self._server_url
        urls = [f"{server.origin}/.well-known/oauth-protected-resource{path}" for path in (server.path, "")]
        if challenge_url:
            if URL.parse(challenge_url).origin != server.origin:
                self.require_secure_url(challenge_url)
            urls.insert(0, challenge_url)
        metadata = self._fetch_first_metadata(urls)
        stated_resource = metadata.get("resource", server.origin)
        resource = URL.parse(str(stated_resource))
        covers_server = resource.origin == server.origin and f"{server.path}/".startswith(f"{resource.path}/")
        if not covers_server and stated_resource != self._options.get("resource"):
            hint = 'check the "url"; if that resource is this server, set "oauth.resource" to it'
            raise ProxyError(f"the OAuth metadata is for another resource, {stated_resource}; {hint}")
        return metadata

    def _choose_resource(self, resource_metadata: Mapping[str, Any]) -> str:
        """Return the `resource` parameter of OAuth requests, or "" to omit it."""
        default = resource_metadata.get("resource", self._server_url.origin + self._server_url.path)
        return str(self._options.get("resource", default) or "")

    def _discover_issuer_metadata(self, issuer: str, is_own_issuer: bool) -> dict[str, Any]:
        """Return the authorization server's metadata (RFC 8414, or OpenID's), with the config's endpoints applied."""
        url = URL.parse(issuer)
        metadata = self._fetch_first_metadata(
            [
                f"{url.origin}/.well-known/oauth-authorization-server{url.path}",
                f"{url.origin}/.well-known/openid-configuration{url.path}",
                f"{url.origin}{url.path}/.well-known/openid-configuration",
            ]
        )
        if not metadata:
            if not is_own_issuer and "tokenUrl" not in self._options:
                hint = 'set "oauth.authorizationUrl" and "oauth.tokenUrl", or put the server\'s key in "headers"'
                raise ProxyError(f"{issuer} publishes no OAuth metadata; {hint}")
            metadata = {  # the defaults of protocol 2025-03-26, which requires PKCE
                "issuer": issuer,
                "authorization_endpoint": f"{url.origin}/authorize",
                "token_endpoint": f"{url.origin}/token",
                "registration_endpoint": f"{url.origin}/register",
                "code_challenge_methods_supported": ["S256"],
            }
        self._validate_issuer(issuer, metadata.get("issuer"))
        for option, key in (("authorizationUrl", "authorization_endpoint"), ("tokenUrl", "token_endpoint")):
            if option in self._options:
                metadata[key] = self._options[option]
        # A list member of another type is dropped, so that callers can use `in` on those that remain.
        list_keys = ("methods_supported", "scopes_supported")
        return {key: value for key, value in metadata.items() if is_string_list(value) or not key.endswith(list_keys)}

    def _validate_issuer(self, advertised: str, stated: object) -> None:
        """Raise `ProxyError` unless the metadata's `stated` issuer is the `advertised` one, or the configured one."""
        accepted = self._options.get("issuer", advertised)
        if is_same_issuer(stated, advertised) or is_same_issuer(stated, accepted):
            return
        if "issuer" in self._options and _matches_issuer_template(stated, accepted):
            return
        hint = 'if you trust that issuer, set "oauth.issuer" to it'
        raise ProxyError(f"the metadata of {advertised} names another issuer, {stated}; {hint}")


class OAuthClient:
    """One server's tokens. Worker threads may call it concurrently, and so may other proxies on the same file.

    A refresh token may be valid only once. So a refresh holds a file lock, reads the file again, reserves disk space
    for the new tokens before it requests them, and delays the process's exit until they are stored.

    Attributes:
        options: The server's "oauth" object, or {}.
        uses_client_credentials: Whether tokens are obtained without the user. That grant is repeated instead of
            refreshed, so it takes no file lock.
        token_file: Identified by the server's name and URL, so a change to either requires a new login.
    """

    def __init__(self, config: ServerConfig, http_client: HTTPClient, logger: StderrLogger, exit_guard: ExitGuard):
        """Raises `UsageError` if the server's "oauth" is invalid."""
        self.options: dict[str, Any] = config.oauth or {}
        self.uses_client_credentials = self.options.get("grant") == "client_credentials"
        self.token_file = StateFile.locate("logins", config.name, [config.name, config.url])
        self.discovery = OAuthDiscovery(config, http_client)
        self._config = config
        self._http_client = http_client
        self._logger = logger
        self._exit_guard = exit_guard
        self._refresh_lock = threading.Lock()
        self._credentials: Credentials = {}
        self._file_signature: FileSignature = None
        self._has_unsaved_tokens = False  # whether `_credentials` is newer than the file with `_file_signature`
        self._refresh_not_before = 0.0
        self._validate_options()

    def load(self) -> Credentials:
        """Return the stored credentials, or newer ones that could not be saved, until the file changes.

        Their tokens and client secret are registered for redaction. The result is shared, so copy it before modifying
        it. Raises `ProxyError` if the file is damaged or unreadable.
        """
        signature = get_file_signature(self.token_file.path)
        if signature != self._file_signature or (signature and not self._has_unsaved_tokens):
            self._credentials = self.token_file.load()
            self._file_signature = signature
            self._has_unsaved_tokens = False
        client_secret = get_nested(self._credentials, "client", "client_secret")
        self._logger.add_secrets([*map(self._credentials.get, TOKEN_FIELDS), client_secret])
        return self._credentials

    def get_access_token(self) -> str | None:
        """Return the token to send, refreshing it shortly before it expires.

        None means that the request is sent without a token, to obtain the server's challenge. A login or refresh by
        another process takes effect here. A failed refresh raises nothing, but a damaged file raises `ProxyError`.
        """
        if get_file_signature(self.token_file.path) != self._file_signature:
            self.load()
        if self._has_unsaved_tokens and not self.uses_client_credentials:
            self._retry_save()
        credentials = self._credentials
        token: str | None = credentials.get("access_token")
        is_due = credentials.get("expires_at", math.inf) < time.time() and self._refresh_not_before <= time.monotonic()
        if is_due and (self.uses_client_credentials or "refresh_token" in credentials):
            try:
                return self.refresh_access_token(token, {}) or token
            except ProxyError:  # the token may still be valid; if it is not, the server's 401 causes another attempt
                self._refresh_not_before = time.monotonic() + REFRESH_RETRY_SECONDS
        return token

    def refresh_access_token(self, stale_token: str | None, challenge: Challenge) -> str | None:
        """Return a token other than `stale_token`, or None if that needs the user. Raises `ProxyError`.

        Args:
            stale_token: The token that was refused or is about to expire, or None if none was sent. If the stored token
                differs, it is returned with no request, so concurrent callers cause one refresh.
            challenge: From the server's refusal, or {}. It is stored for `login`. For "insufficient_scope" the refresh
                token is not used, since a refresh cannot add scopes (RFC 6749, section 6).
        """
        file_lock = contextlib.nullcontext() if self.uses_client_credentials else self.token_file.lock()
        with self._refresh_lock, file_lock, self._exit_guard.hold():
            stored = self.load()  # another proxy may have refreshed, and a refresh token may work only once
            if stored.get("access_token") != stale_token:
                return stored.get("access_token")
            credentials = dict(stored)
            if challenge:
                scopes = merge_scopes(get_nested(stored, "challenge", "scope"), challenge.get("scope"))
                credentials["challenge"] = {**challenge, "scope": " ".join(scopes)}
            if self.uses_client_credentials:
                self._credentials = self.request_token(self.discovery.discover(credentials))
                self._has_unsaved_tokens = True
                with contextlib.suppress(ProxyError):
                    self.token_file.save(self._credentials)
            elif "refresh_token" in credentials and challenge.get("error") != "insufficient_scope":
                self._redeem_refresh_token(credentials)
            elif credentials != stored:
                self.token_file.save(credentials)
            token = self.load().get("access_token")
            return None if token == stale_token else token

    def request_token(self, credentials: Credentials, grant: Mapping[str, str] | None = None) -> Credentials:
        """Return a copy of `credentials` with new tokens. Nothing is stored.

        If the response has no refresh token, the previous one is kept.

        Args:
            grant: The form parameters of the grant, or None for client credentials.

        Raises:
            OAuthError: The response has no usable access token.
            ProxyError: The token endpoint is insecure or unreachable.
        """
        form = dict(grant or {"grant_type": "client_credentials", "scope": " ".join(credentials["scopes"])})
        form["resource"] = credentials["resource"]
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        self._authenticate_client(credentials, form, headers)
        body = urllib.parse.urlencode({key: value for key, value in form.items() if value}).encode()
        endpoint = self.discovery.require_secure_url(credentials["metadata"].get("token_endpoint"))
        status, response = self._http_client.fetch_json(endpoint, headers, body)
        access_token = response.get("access_token")
        # The token goes into a header, so only visible ASCII is accepted.
        if not isinstance(access_token, str) or not re.fullmatch("[!-~]+", access_token):
            raise self._make_token_error(status, response)
        updated = {key: value for key, value in credentials.items() if key != "expires_at"}
        updated.update(
            {key: response[key] for key in TOKEN_FIELDS if response.get(key) and isinstance(response[key], str)}
        )
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", str(response.get("expires_in"))):
            updated["expires_at"] = time.time() + 0.9 * float(response["expires_in"])
        return updated

    def _redeem_refresh_token(self, credentials: Credentials) -> None:
        """Refresh and store the tokens. Only `invalid_grant` discards them, so that a login survives an outage."""
        grant = {"grant_type": "refresh_token", "refresh_token": credentials["refresh_token"]}
        with contextlib.closing(AtomicWriter(self.token_file.path)) as writer:
            writer.reserve(len(self.token_file.serialize(credentials)) + TOKEN_RESERVE_BYTES)
            try:
                credentials = self.request_token(credentials, grant)
            except OAuthError as error:
                if error.oauth_code != "invalid_grant":
                    raise
                credentials = {key: value for key, value in credentials.items() if key not in TOKEN_FIELDS}
            self._credentials = credentials  # usable even if the commit fails
            self._has_unsaved_tokens = True
            writer.commit(self.token_file.serialize(credentials))

    def _retry_save(self) -> None:
        """Try to save the tokens of a failed commit, since other proxies would send the file's used refresh token."""
        with contextlib.suppress(ProxyError), self._refresh_lock, self.token_file.lock(), self._exit_guard.hold():
            credentials = self.load()
            if self._has_unsaved_tokens:
                self.token_file.save(credentials)
                self.load()

    def _authenticate_client(self, credentials: Credentials, form: dict[str, str], headers: dict[str, str]) -> None:
        """Add the client's id and secret to a token request."""
        client = credentials["client"]
        secret = client.get("client_secret")
        # A configured secret is never stored, so a change to "clientSecret" applies without a new login.
        if client["client_id"] == self.options.get("clientId"):
            secret = self.options.get("clientSecret")
        # The default is that of RFC 8414. A method that was fixed at registration overrides the list.
        methods = credentials["metadata"].get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        if client.get("token_endpoint_auth_method"):
            methods = [client["token_endpoint_auth_method"]]
        if secret and "client_secret_basic" in methods:
            # RFC 6749, section 2.3.1: the id and the secret are form-encoded before Basic encoding.
            quote = urllib.parse.quote_plus
            headers["Authorization"] = build_basic_auth(quote(client["client_id"]), quote(secret))
            return
        form["client_id"] = client["client_id"]
        if secret and "client_secret_post" in methods:
            form["client_secret"] = secret

    def _make_token_error(self, status: int, response: Mapping[str, Any]) -> OAuthError:
        """Return the error for a token response that has no access token, with the fix that its code implies."""
        oauth_code = str(response.get("error") or "")
        detail = self._logger.redact(f"{oauth_code or f'HTTP {status}'} {response.get('error_description', '')}")
        hint = f'check "oauth", then run: {self._config.format_cli_command("login")}'
        if oauth_code in TRANSIENT_OAUTH_CODES:
            hint = "retry later"
        elif oauth_code == "invalid_target":
            hint = OAUTH_RESOURCE_HINT
        return OAuthError(f"the authorization server issued no token ({truncate(detail, 200)}); {hint}", oauth_code)

    def _validate_options(self) -> None:
        """Raise `UsageError` for "oauth" values whose types are valid but that cannot be used."""
        options = self.options
        if "grant" in options and not (self.uses_client_credentials and options.get("clientId")):
            raise UsageError('"oauth.grant" can only be "client_credentials", which needs a "clientId"')
        if not str(options.get("callbackPort", 0)).isdigit():
            raise UsageError('"oauth.callbackPort" must be a number')
        if "clientMetadataUrl" in options and not re.match("https://[^/]+/.", options["clientMetadataUrl"]):
            raise UsageError('"oauth.clientMetadataUrl" must be an https URL with a path')
        for name in options.get("authorizationParams", ()):
            if name in RESERVED_AUTHORIZATION_PARAMS:
                raise UsageError(f'"oauth.authorizationParams" cannot set "{name}", which mcproxy sets; remove it')


OAUTH_RESOURCE_HINT = 'set "oauth.resource" to the value that the provider expects, or to false to omit it'


class RedirectListener:
    """Receives the browser's redirect: on a loopback port or, from another machine, as a URL pasted on stdin.

    Attributes:
        url: The `redirect_uri`: "oauth.redirectUri", else http://localhost:PORT/callback with "oauth.callbackPort",
            else /callback on a free port of 127.0.0.1.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        """Start listening, as the server's "oauth" `options` prescribe. Raises `UsageError`."""
        self._redirect_urls: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.url: str = options.get("redirectUri", "")
        address = "127.0.0.1"
        port = int(options.get("callbackPort", 0))
        if self.url:
            url = URL.parse(self.url) if self.url.startswith("http://") else None
            if not url or not is_loopback(url.host):
                raise UsageError(f'"oauth.redirectUri" is {self.url}; only http:// on a loopback address is supported')
            port = url.port
            if not url.host.startswith("localhost"):
                address = url.host
        self._server = create_http_server(address, port, self._on_request)
        if not self.url:
            self.url = f"http://{'localhost' if port else address}:{self._server.server_address[1]}/callback"
        start_thread(self._server.serve_forever, 0.05)

    def close(self) -> None:
        """Stop listening."""
        self._server.shutdown()
        self._server.server_close()

    def wait_for_redirect(self, authorization_url: str, state: str) -> dict[str, str]:
        """Send the user to `authorization_url`, and return the query of the redirect that has this `state`.

        The query has "code" or "error", and its issuer is not yet checked. Any other request to the port is ignored.
        Raises `ProxyError` if that redirect has not arrived within `LOGIN_TIMEOUT` seconds.
        """
        import webbrowser

        hint = "If the browser is on another machine, paste here the address that it ends at."
        print(f"Log in at:\n{escape_control_chars(authorization_url)}\n{hint}", file=sys.stderr, flush=True)
        start_thread(webbrowser.open, authorization_url)
        start_thread(self._read_stdin)
        deadline = time.monotonic() + LOGIN_TIMEOUT
        while True:
            try:
                redirect_url = self._redirect_urls.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise ProxyError(f"the login was not finished within {LOGIN_TIMEOUT:g} s; run it again") from None
            query = dict(urllib.parse.parse_qsl(redirect_url.partition("?")[2].partition("#")[0]))
            if query.get("state") == state and ("code" in query or "error" in query):
                return query
            if query:
                print("That is not the response to this login; still waiting.", file=sys.stderr, flush=True)

    def _on_request(self, request: http.server.BaseHTTPRequestHandler) -> None:
        """Answer the browser. `wait_for_redirect` decides whether the request belongs to this login."""
        body = "You can close this page and go back to mcproxy."
        send_http_response(request, 200, body, {"Content-Type": "text/plain"})
        self._redirect_urls.put(request.path)

    def _read_stdin(self) -> None:
        """Treat each line of stdin as a redirect URL, on a thread."""
        with contextlib.suppress(OSError):
            for line in open(0, "rb", buffering=0, closefd=False):
                self._redirect_urls.put(line.decode(errors="replace").strip())


class AuthorizationFlow:
    """The `login` command: obtains and stores tokens, through the user's browser unless the grant needs none."""

    def __init__(self, config: ServerConfig, http_client: HTTPClient, logger: StderrLogger) -> None:
        self._config = config
        self._http_client = http_client
        self._client = OAuthClient(config, self._http_client, logger, ExitGuard())
        self._options = self._client.options

    def run(self, headers: Mapping[str, str]) -> None:
        """Log in. `headers` are those of a request to the server. Raises `ProxyError`.

        The stored login is replaced only in the last step, so a failed attempt leaves it usable.
        """
        stored = self._client.load()
        old_challenge = stored.get("challenge", {})
        new_challenge = self._fetch_challenge(headers)
        scope = " ".join(merge_scopes(new_challenge.get("scope"), old_challenge.get("scope")))
        challenge = {**old_challenge, **new_challenge, "scope": scope}
        credentials = self._client.discovery.discover({**stored, "challenge": challenge})
        grant = None
        if not self._client.uses_client_credentials:
            self._require_pkce(credentials["metadata"])
            if credentials["scopes"] and "offline_access" in credentials["metadata"].get("scopes_supported", ()):
                credentials["scopes"] = merge_scopes(credentials["scopes"], "offline_access")
            # The listener starts first, because the registration must name its port.
            with contextlib.closing(RedirectListener(self._options)) as listener:
                if not credentials["client"]["client_id"]:
                    credentials["client"] = self._register_client(credentials, listener.url)
                grant = self._authorize(credentials, listener)
        credentials = self._client.request_token(credentials, grant)
        # The challenge's scopes are now in "scopes", so none is outstanding.
        credentials["challenge"] = {**challenge, "scope": ""}
        with self._client.token_file.lock():
            self._client.token_file.save(credentials)

    def _fetch_challenge(self, headers: Mapping[str, str]) -> Challenge:
        """Return the server's challenge to a request without a token."""
        headers = {**headers, "MCP-Protocol-Version": MODERN_VERSION, "Mcp-Method": "server/discover"}
        meta = ClientContext(MODERN_VERSION, "{}").request_meta
        body = serialize_request("0", "server/discover", f'{{"_meta":{{{meta}}}}}').encode()
        handle = HTTPRequestHandle(CONNECT_TIMEOUT)
        with self._http_client.request("POST", self._config.url, headers, body, handle) as response:
            challenge = parse_www_authenticate(response)
        if response.status in (404, 405):  # an HTTP+SSE server may protect only its GET
            with self._http_client.request("GET", self._config.url, headers, None, handle) as response:
                challenge = parse_www_authenticate(response)
        return challenge or {}

    def _require_pkce(self, metadata: Mapping[str, Any]) -> None:
        """Raise `ProxyError` unless the authorization server declares S256, or the user has vouched for it.

        The specification requires a client to refuse a provider that declares no method. "oauth.assumePkce" overrides
        only that case, and not a list that lacks S256.
        """
        methods = metadata.get("code_challenge_methods_supported")
        if methods and "S256" not in methods:
            raise ProxyError(
                "the authorization server does not support PKCE with S256, without which a login is unsafe"
            )
        if not methods and not self._options.get("assumePkce"):
            hint = 'if the provider supports S256, as Entra and Cognito do, set "oauth.assumePkce" to true'
            raise ProxyError(f"the authorization server does not declare PKCE with S256; {hint}")

    def _register_client(self, credentials: Credentials, redirect_url: str) -> dict[str, Any]:
        """Return a client from a client ID metadata document, or else from dynamic registration (RFC 7591)."""
        metadata = credentials["metadata"]
        if self._options.get("clientMetadataUrl") and metadata.get("client_id_metadata_document_supported"):
            return {"client_id": self._options["clientMetadataUrl"]}
        hint = 'create one there and set "oauth": {"clientId": ...}; if the server takes a key, put it in "headers"'
        if "registration_endpoint" not in metadata:
            raise ProxyError(f"the authorization server registers no clients; {hint}")
        supported_methods = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        preferred_methods = ("none", "client_secret_post", "client_secret_basic")
        request = {
            "client_name": "mcproxy",
            "application_type": "native",
            "redirect_uris": [redirect_url],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": next(
                (name for name in preferred_methods if name in supported_methods), "none"
            ),
        }
        if credentials["scopes"]:  # some providers allow a client only the scopes that it registered
            request["scope"] = " ".join(credentials["scopes"])
        endpoint = self._client.discovery.require_secure_url(metadata["registration_endpoint"])
        headers = {"Content-Type": "application/json"}
        status, client = self._http_client.fetch_json(endpoint, headers, encode_json(request).encode())
        if type(client.get("client_id")) is int:  # it is sent as text in any case
            client["client_id"] = str(client["client_id"])
        if not client.get("client_id"):
            reason = client.get("error_description") or client.get("error") or f"HTTP {status}"
            raise ProxyError(f"the authorization server would not register a client ({reason}); {hint}")
        stored_keys = ("client_id", "client_secret", "token_endpoint_auth_method")
        for key in stored_keys:
            if not isinstance(client.get(key), str | None):
                raise ProxyError(f'the authorization server registered a client whose "{key}" is not a string; {hint}')
        return {key: client.get(key, request.get(key)) for key in stored_keys}

    def _authorize(self, credentials: Credentials, listener: RedirectListener) -> dict[str, str]:
        """Have the user authorize the client, and return the grant for the token request."""
        verifier = generate_token()
        state = generate_token()
        verifier_hash = hashlib.sha256(verifier.encode()).digest()
        query = {
            "response_type": "code",
            "client_id": credentials["client"]["client_id"],
            "redirect_uri": listener.url,
            "state": state,
            "code_challenge": base64.urlsafe_b64encode(verifier_hash).decode().rstrip("="),
            "code_challenge_method": "S256",
            "resource": credentials["resource"],
            "scope": " ".join(credentials["scopes"]),
        }
        if "offline_access" in credentials["scopes"]:  # OpenID Connect requires this for a refresh token
            query["prompt"] = "consent"
        query.update(self._options.get("authorizationParams", {}))
        endpoint = self._client.discovery.require_secure_url(credentials["metadata"].get("authorization_endpoint"))
        separator = "&" if "?" in endpoint else "?"
        encoded_query = urllib.parse.urlencode({key: value for key, value in query.items() if value})
        response = listener.wait_for_redirect(endpoint + separator + encoded_query, state)
        self._validate_response(response, credentials["metadata"])
        return {
            "grant_type": "authorization_code",
            "code": response["code"],
            "redirect_uri": listener.url,
            "code_verifier": verifier,
        }

    def _validate_response(self, response: Mapping[str, str], metadata: Mapping[str, Any]) -> None:
        """Raise `ProxyError` unless the redirect has a code and comes from the issuer (RFC 9207)."""
        # The specification forbids normalizing "iss", so `is_same_issuer` must not be used here.
        expects_issuer = "iss" in response or metadata.get("authorization_response_iss_parameter_supported")
        if expects_issuer and not _matches_issuer_template(metadata["issuer"], response.get("iss")):
            raise ProxyError(f"the login response does not come from the issuer, {metadata['issuer']}; it was not used")
        if "code" not in response:
            reason = f"{response['error']} {response.get('error_description', '')}"
            hint = f"; {OAUTH_RESOURCE_HINT}" if response["error"] == "invalid_target" else ""
            raise ProxyError(f"the login was refused: {reason}{hint}")


# ======================================================================================================================
# Remote transports: Streamable HTTP, HTTP+SSE and WebSocket.
#
# The loop queues each message and builds its headers. A worker thread then makes the POST, reads the response, and
# posts what it read back to the loop; it changes no state of the transport.
#
# A request is resent only on a signal that means "not run": a 401 challenge, a 404 for a session id, or the codes for a
# header or version mismatch. Any other HTTP error is the request's outcome.
#
# A failed POST ends only its own request. How the listener is told depends on what the failure says about the session:
# `session_expired` (it has ended), `request_rejected` (it may have) or `request_failed` (nothing). `connection_lost` is
# for a failed `initialize`, and for the end of the one stream that HTTP+SSE and WebSocket depend on.
# ======================================================================================================================

MAX_CONCURRENT_REQUESTS = 1000  # to one server; more are queued
MAX_IDLE_THREADS = 32  # for one server
MAX_RESUME_ATTEMPTS = 5  # in a row that fail, for one response stream
STREAM_OPEN_TIMEOUT = 1  # seconds that requests wait for a new session's GET stream
SSE_FALLBACK_TIMEOUT = 5  # seconds for an `endpoint` event, when HTTP+SSE is only a guess
JSON_HEADERS = {"Accept": f"application/json, {SSE_CONTENT_TYPE}", "Content-Type": "application/json"}
SESSION_HEADER = "Mcp-Session-Id"
VERSION_HEADER = "MCP-Protocol-Version"
SUSPECT_SESSION_STATUSES = (400, 404, 410)  # which servers also send for a session that they do not know


def build_request_headers(config: ServerConfig) -> dict[str, str]:
    """Return the configured headers of every request. Raises `ProxyError` for an invalid header or URL."""
    URL.parse(config.url)
    headers = get_url_auth_header(config.url, "Authorization")
    for name, value in config.headers.items():
        # Tab is the only control character that a value may have; CR or LF would start another header.
        if not is_valid_header_name(name) or re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            shown_name = encode_json(name.partition(":")[0])  # a whole header may have been written as the name
            raise ProxyError(f'the header {shown_name} has a character that no header may have; correct "headers"')
        if name.lower() != VERSION_HEADER.lower():  # each request has its own
            # Title case lets a later header of the same name replace this one. `http.client` encodes values as Latin-1,
            # so this round trip puts their UTF-8 bytes on the wire.
            headers[name.title()] = value.encode().decode("latin-1")
    return headers


def uses_oauth(config: ServerConfig) -> bool:
    """Return whether requests carry a login's token. An Authorization header, or a user in the URL, turns that off."""
    return config.oauth is not False and "Authorization" not in build_request_headers(config)


def _parse_response_to(id: RawJSON | None, body: bytes) -> Message | None:
    """Return an HTTP error's `body` parsed, if it is a JSON-RPC response to `id`, quoted or not; otherwise None."""
    with contextlib.suppress(MalformedMessageError):
        message = parse_message(replace_newlines(body))
        if id and isinstance(message, Message) and not message.method and (message.id or "").strip('"') == id:
            return message
    return None


class SessionExpiredError(ProxyError):
    """The server has signalled that it did not run a request, and that a new handshake is needed."""


class RemoteTransport(Transport):
    """What the remote transports share: the server's headers and login."""

    def __init__(self, runtime: Runtime, config: ServerConfig) -> None:
        super().__init__(runtime)
        self._config = config
        self._flow_control = FlowControl(runtime)
        self._http_client = HTTPClient(config.ca_file)
        self._headers = build_request_headers(config)
        self._oauth_client = None
        if uses_oauth(config):
            self._oauth_client = OAuthClient(config, self._http_client, runtime.logger, runtime.exit_guard)

    @contextlib.contextmanager
    def _request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        handle: HTTPRequestHandle,
        id: RawJSON | None = None,
    ) -> Iterator[http.client.HTTPResponse]:
        """Make a request with the login's token, on a worker thread. If the token is refused, retry with a new one.

        Args:
            headers: Added to the configured headers, and replace those of the same name.
            id: That of the JSON-RPC request in `body`, if it has one.

        Yields:
            The response, with its body unread. Its status may be any but 401, or 403 with `insufficient_scope`.

        Raises:
            RejectedRequestError: A 401 without a challenge holds the JSON-RPC response to `id`. It is not retried,
                though the token is refreshed for the next request.
            HTTPError: The credentials were refused, and no new token is available or that was refused too.
            ProxyError: The connection or the token refresh failed, or `handle` was aborted.
        """
        oauth_client = self._oauth_client
        token = oauth_client.get_access_token() if oauth_client else None
        for is_last_attempt in (False, True):
            all_headers = {**self._headers, **headers}
            if token:
                all_headers["Authorization"] = f"Bearer {token}"
            with self._http_client.request(method, url, all_headers, body, handle) as response:
                challenge = parse_www_authenticate(response) if response.status in (401, 403) else None
                if response.status != 401 and get_nested(challenge, "error") != "insufficient_scope":
                    yield response
                    return
                error_body = read_small_body(response)
            # Without a challenge, a response to the request may be a tool's own 401, so the tool may have run.
            own_response = None if challenge is not None else _parse_response_to(id, error_body)
            handle.set_may_have_run(bool(own_response))
            if oauth_client and not is_last_attempt:
                token = oauth_client.refresh_access_token(token, challenge or {})
            if own_response and (token or not oauth_client):
                raise RejectedRequestError(response.status, own_response)
            if not token:
                break
        raise self._make_authorization_error(response.status, error_body)

    def _make_authorization_error(self, status: int, body: bytes) -> HTTPError:
        """Return the error for a 401 or 403. If the server uses OAuth, it names the `login` command to run."""
        detail = self._runtime.logger.redact(extract_error_detail(body))
        if not self._oauth_client:
            return make_http_error(status, detail)
        status_text = f"HTTP {status} ({truncate(detail, 200)})" if detail else f"HTTP {status}"
        need = "a login" if status == 401 else "a login with more permissions"
        return HTTPError(
            status, f"{status_text}: the server needs {need}; run: {self._config.format_cli_command('login')}"
        )


class RejectedRequestError(HTTPError):
    """An HTTP error whose body is the JSON-RPC `response` to the request."""

    def __init__(self, status: int, response: Message) -> None:
        super().__init__(status, f"HTTP {status} ({decode_json_string(response.fields.get('message'))})")
        self.response = response


class DaemonThreadPool:
    """Worker threads, started as needed. Only the loop calls it. Unlike an executor's, they do not delay exit.

    The pool has no size limit, because a job blocks for as long as its tool runs; the caller limits the jobs. Idle
    threads are counted by `submit` and `release`, not by the threads, so no lock is needed.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None ends a thread
        self._idle_count = 0
        self._max_idle_count = MAX_IDLE_THREADS

    def submit(self, job: Callable[[], None]) -> None:
        """Run `job` at once. Raises `ProxyError` if no thread can start. The caller must later call `release`."""
        if self._idle_count:
            self._idle_count -= 1
        else:
            start_thread(self._worker_loop)
        self._jobs.put(job)

    def release(self) -> None:
        """Record that a job has finished."""
        if self._idle_count < self._max_idle_count:
            self._idle_count += 1
        else:
            self._jobs.put(None)

    def close(self) -> None:
        """End each thread once it is idle."""
        for _ in range(self._idle_count):
            self._jobs.put(None)
        self._idle_count = 0
        self._max_idle_count = 0

    def _worker_loop(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it holds a request body, which must not stay in memory while the thread is idle


class OutgoingMessage(NamedTuple):
    """One message on its way to a server."""

    id: RawJSON | None  # if it is a request
    method: str | None  # None for a response
    params: RawObject
    body: bytes  # from which a modern request's Mcp-* headers are built
    handle: HTTPRequestHandle


class HTTPPostTransport(RemoteTransport):
    """Sends each message in a POST of its own. Subclasses say where to, and how responses come back.

    A message waits in a queue, is posted by a worker thread, and ends in `_finish_message`. A request stays in
    `_pending_requests` until its response arrives, on whichever stream, or until it fails or is cancelled. Whatever
    removes it from there reports its outcome, so there is exactly one.

    A subscriptions/listen request never ends by itself, so it is queued with the notifications and responses, and does
    not count towards `MAX_CONCURRENT_REQUESTS`.
    """

    is_request_scoped = True

    def __init__(self, runtime: Runtime, config: ServerConfig) -> None:
        super().__init__(runtime, config)
        self._thread_pool = DaemonThreadPool()
        self._session_headers: dict[str, str] = {}  # of a legacy session
        self._stream_handle = HTTPRequestHandle()  # of the GET
        self._is_session_opening = False  # meanwhile, nothing is dispatched
        self._pending_requests: dict[RawJSON, OutgoingMessage] = {}  # until their response, queued ones included
        self._queued_requests: OrderedDict[RawJSON, OutgoingMessage] = OrderedDict()
        self._queued_others: deque[OutgoingMessage] = deque()  # these bypass the limit, as requests may wait for them
        self._active_count = 0  # POSTs in progress that will end by themselves

    def set_protocol_version(self, protocol_version: str) -> None:
        # Only a legacy handshake calls this, so this class and its subclasses test for this header to learn the era.
        self._session_headers[VERSION_HEADER] = protocol_version

    def send(
        self,
        text: RawJSON,
        related_request_id: RawJSON | None = None,
        is_last: bool = False,
        id: RawJSON | None = None,
        method: str | None = None,
        params: RawObject | None = None,
    ) -> None:
        """Queue a message. A cancellation also stops its request here, and is sent only if the server needs it."""
        if not text or self.is_closed:
            return
        if method == NOTIFY_CANCELLED and params and not self._cancel_request(params["requestId"]):
            return
        message = OutgoingMessage(id, method, params or {}, text.encode(RAW_ENCODING), HTTPRequestHandle())
        self._update_write_buffer_size(len(message.body))
        if id:
            self._pending_requests[id] = message
        if id and method != LISTEN:
            self._queued_requests[id] = message
        else:
            self._queued_others.append(message)
        self._runtime.schedule_flush(self._dispatch_queued)  # so that a cancellation in the same read comes first

    def _cancel_request(self, id: RawJSON) -> bool:
        """Stop a request. Return whether the server must also be sent a notification."""
        message = self._pending_requests.pop(id, None)
        if message and self._queued_requests.pop(id, None):
            self._update_write_buffer_size(-len(message.body))
            return False
        if message:
            message.handle.abort()
        return VERSION_HEADER in self._session_headers  # in the modern era, closing the connection cancels

    def _dispatch_queued(self) -> None:
        """Start as many POSTs as the limit and the system allow."""
        while not (self._is_session_opening or self.is_closed):
            if self._queued_others:
                message = self._queued_others[0]
            elif self._queued_requests and self._active_count < MAX_CONCURRENT_REQUESTS:
                message = next(iter(self._queued_requests.values()))
            else:
                return
            try:
                job = functools.partial(self._post_in_thread, message, *self._build_request(message))
                self._thread_pool.submit(job)
            except ProxyError as error:  # no thread can be started
                if self._active_count:  # its thread will soon be free
                    return
                self._dequeue(message)
                self._finish_message(message, error)
                continue
            self._dequeue(message)
            self._active_count += message.method != LISTEN
            if message.method == NOTIFY_INITIALIZED:  # no request may overtake it
                self._is_session_opening = True

    def _dequeue(self, message: OutgoingMessage) -> None:
        """Remove a message from whichever queue holds it."""
        if self._queued_others and self._queued_others[0] is message:
            self._queued_others.popleft()
        else:
            del self._queued_requests[message.id or ""]

    def _set_session_opening(self, is_opening: bool) -> None:
        """Hold back or release the queued messages."""
        self._is_session_opening = is_opening
        self._dispatch_queued()

    def _post_in_thread(self, message: OutgoingMessage, url: str, headers: Mapping[str, str]) -> None:
        """Make one POST and read its response, on a worker thread. Always ends by posting `_on_post_done`."""
        error = None
        try:
            with self._request("POST", url, headers, message.body, message.handle, message.id) as response:
                if response.status >= 300:
                    raise self._read_error_response(response, message, SESSION_HEADER in headers)
                self._read_response(response, message, headers)
        except Exception as exception:
            error = exception
        self._flow_control.submit_threadsafe(self._on_post_done, message, error)

    def _read_error_response(
        self, response: http.client.HTTPResponse, message: OutgoingMessage, has_session: bool
    ) -> ProxyError:
        """Classify an HTTP error, on a worker thread. `has_session` is whether the POST carried a session id.

        Returns:
            `SessionExpiredError` if the request did not run and needs a new handshake; never for a handshake itself.
            `RejectedRequestError` if the body is the request's JSON-RPC response.
            `HTTPError` for anything else.
        """
        status = response.status
        body = read_small_body(response)
        code = get_nested(parse_json_object(body), "error", "code")
        own_response = _parse_response_to(message.id, body)
        if message.method not in HANDSHAKE_METHODS:
            is_mismatch = status == 400 and code in (HEADER_MISMATCH, UNSUPPORTED_VERSION)
            if is_mismatch or (status == 404 and has_session and not own_response):
                return SessionExpiredError(f"HTTP {status}")
        if not own_response and code in MODERN_ERROR_CODES:  # these may be sent before the id is read
            own_response = _parse_response_to(message.id, encode_json({**json.loads(body), "id": message.id}).encode())
        if own_response:
            return RejectedRequestError(status, own_response)
        if status in (403, 405, 406, 407, 411, 413, 415, 429):  # a gateway refused it
            message.handle.set_may_have_run(False)
        detail = self._runtime.logger.redact(extract_error_detail(body))
        return make_http_error(status, detail, response.getheader("Retry-After"))

    def _on_post_done(self, message: OutgoingMessage, error: Exception | None) -> None:
        """Free a worker thread, report how its POST ended, and start the next."""
        self._thread_pool.release()
        self._active_count -= message.method != LISTEN
        self._finish_message(message, error)
        self._dispatch_queued()

    def _finish_message(self, message: OutgoingMessage, error: Exception | None) -> None:
        """Report how a POST ended, unless its request has been answered or cancelled.

        `error` is None after a successful POST. Its request then stays pending if the response is to come on another
        stream.
        """
        self._update_write_buffer_size(-len(message.body))
        if not error or self.is_closed or (message.id and not self._pending_requests.pop(message.id, None)):
            return
        proxy_error = self._runtime.to_proxy_error(error)
        if isinstance(error, SessionExpiredError):
            self._listener.session_expired(message.id)
        elif not message.id:
            description = message.method or "a response"
            self._runtime.logger.log(self._config.name, f"{description} was not delivered: {proxy_error}")
        elif isinstance(error, RejectedRequestError):
            self._report_response(message.id, error.response, error.status)
        elif message.method == "initialize":
            self._notify_connection_lost(str(proxy_error))
        else:
            self._report_error(message, proxy_error)

    def _report_response(self, id: RawJSON, response: Message, status: int) -> None:
        """Deliver a JSON-RPC response that came with an HTTP error `status`."""
        if status in SUSPECT_SESSION_STATUSES and VERSION_HEADER in self._session_headers:
            self._listener.request_rejected(id, response)
        else:
            self._listener.messages_received([serialize_response(id, response).encode(RAW_ENCODING)], id)

    def _report_error(self, message: OutgoingMessage, error: ProxyError) -> None:
        """Fail a request that got no JSON-RPC response, and say so if it may have run."""
        assert message.id
        reason = self._runtime.logger.redact(str(error))
        if message.handle.may_have_run and message.method not in HANDSHAKE_METHODS:
            reason += "; the request was sent, so its outcome is unknown"
        upstream_error = UpstreamError(self._config.name, reason)
        status = error.status if isinstance(error, HTTPError) else None
        if status in SUSPECT_SESSION_STATUSES or (status == 401 and SESSION_HEADER in self._session_headers):
            self._listener.request_rejected(message.id, ErrorResponse(upstream_error))
        else:
            self._listener.request_failed(message.id, upstream_error)

    def _deliver(self, data: bytes, related_request_id: RawJSON | None = None) -> RawJSON | None:
        """Post a message to the loop, from a worker thread. Return its id, without quotes, if it is a response.

        `related_request_id` is the request in whose HTTP response `data` arrived. Raises `ProxyError`, which fails that
        request, if `data` has no id and is either oversized or an error.
        """
        # This reads only the two ends of `data`; the loop parses it in full.
        id, is_response = extract_message_id(data)
        if not id and related_request_id and isinstance(data, TruncatedMessage):
            raise ProxyError(format_size_error(self._runtime.max_message_bytes))
        if not id and related_request_id and (is_response or b'"method"' not in data[:200]):  # an unusual envelope
            envelope = parse_json_object(data)
            is_response = "method" not in envelope
            id = encode_json(envelope.get("id"))
            if id == "null" and "error" in envelope:
                raise ProxyError(f"the server sent an error: {extract_error_detail(data)}; see the server's log")
        response_id = id.strip('"') if id and is_response else None
        self._flow_control.submit_threadsafe(self._on_message, data, related_request_id, response_id)
        return response_id

    def _on_message(self, data: bytes, related_request_id: RawJSON | None, response_id: RawJSON | None) -> None:
        """Deliver a message that a worker thread has read. `response_id` is the request that it answers, if any."""
        self._pending_requests.pop(response_id or "", None)
        self._listener.messages_received([data], related_request_id)

    def _open_event_stream(
        self, decoder: SSEDecoder, session_headers: Mapping[str, str], handle: HTTPRequestHandle
    ) -> contextlib.AbstractContextManager[http.client.HTTPResponse]:
        """GET an event stream, resuming after the last event that `decoder` saw."""
        decoder.reset()
        headers = {**session_headers, "Accept": SSE_CONTENT_TYPE}
        if decoder.last_id:
            headers["Last-Event-ID"] = decoder.last_id.encode().decode("latin-1")
        return self._request("GET", self._config.url, headers, None, handle)

    def _delete_session(self, session_headers: Mapping[str, str]) -> None:
        """Tell a legacy server that the session has ended. This blocks."""
        handle = HTTPRequestHandle(SHUTDOWN_GRACE_SECONDS)
        with self._request("DELETE", self._config.url, session_headers, None, handle):
            pass

    async def _shutdown(self) -> None:
        """Abort every request and stream, and end the session."""
        self._stream_handle.abort()
        for message in self._pending_requests.values():
            message.handle.abort()
        self._thread_pool.close()
        if SESSION_HEADER in self._session_headers:
            with contextlib.suppress(ProxyError, TimeoutError):
                async with asyncio.timeout(SHUTDOWN_GRACE_SECONDS):
                    await self._runtime.run_in_thread(functools.partial(self._delete_session, self._session_headers))
        self._http_client.close()

    # For subclasses.

    def _build_request(self, message: OutgoingMessage) -> tuple[str, dict[str, str]]:
        """Return the URL and the headers of a message's POST.

        It is called on the loop when the message leaves the queue, so it sees a session id or an endpoint that arrived
        while the message waited. A worker thread reads the result, which must therefore be a copy.
        """
        raise NotImplementedError

    def _read_response(
        self, response: http.client.HTTPResponse, message: OutgoingMessage, headers: Mapping[str, str]
    ) -> None:
        """Read a successful response to a POST with these `headers`, on a worker thread."""
        response.read(READ_CHUNK_BYTES)


class StreamableHTTPTransport(HTTPPostTransport):
    """Streamable HTTP, in both eras. A response usually comes in the body of its request's POST.

    A legacy session also has a GET stream for what the server sends outside any request. That stream carries the
    response to a request that was answered with status 202.

    A legacy session opens in three steps: the response to `initialize` may carry a session id; the POST of
    notifications/initialized completes; the GET stream opens, is declined, or exceeds `STREAM_OPEN_TIMEOUT`. Messages
    stay queued during the last two. The modern era has no session, no GET stream and no resumption.
    """

    def __init__(self, runtime: Runtime, config: ServerConfig) -> None:
        super().__init__(runtime, config)
        self._param_headers_by_tool: Mapping[RawJSON, ParamHeaders] = {}
        self._is_stream_open = False
        self._accepted_ids: set[RawJSON] = set()  # of requests that got 202, whose responses come on the GET stream
        self._fallback_reason = ""  # why the server may speak only HTTP+SSE; "" if nothing suggests that
        self._needs_login = False

    def set_param_headers(self, param_headers_by_tool: Mapping[RawJSON, ParamHeaders]) -> None:
        self._param_headers_by_tool = param_headers_by_tool

    def has_notification_channel(self) -> bool:
        return self._is_stream_open

    def get_fallback(self) -> Transport | None:
        """Return an HTTP+SSE transport if `initialize` failed as it does on such a server, and no "type" is set."""
        if self._fallback_reason and not self._config.type and not self._needs_login:
            return SSETransport(self._runtime, self._config, self._fallback_reason)
        return None

    def _build_request(self, message: OutgoingMessage) -> tuple[str, dict[str, str]]:
        """Return the session's headers in the legacy era. A modern request repeats parts of its body instead."""
        if VERSION_HEADER in self._session_headers or message.method == "initialize":
            return self._config.url, {**JSON_HEADERS, **self._session_headers}
        param_headers: ParamHeaders = {}
        if message.method == "tools/call":
            param_headers = self._param_headers_by_tool.get(message.params.get("name", ""), {})
        headers = {**JSON_HEADERS, VERSION_HEADER: MODERN_VERSION}
        for name, value in get_expected_headers(message.method, message.params, param_headers).items():
            if value is not None:
                headers[name] = encode_header_value(value)
        return self._config.url, headers

    def _finish_message(self, message: OutgoingMessage, error: Exception | None) -> None:
        """Also advance the legacy handshake, and decide whether a request that got status 202 can still be answered."""
        if isinstance(error, HTTPError) and error.status == 401:  # the fallback's error would hide this one
            self._needs_login = True
        if message.method == "initialize" and error and self._may_be_sse_server(message, error):
            self._fallback_reason = self._runtime.logger.redact(str(error))
        if message.method == NOTIFY_INITIALIZED:
            self._start_event_stream()
        if not error and message.id in self._pending_requests:  # it got 202
            if VERSION_HEADER in self._session_headers and self._is_stream_open:
                self._accepted_ids.add(message.id)
            else:
                self._fallback_reason = "HTTP 202 with no response, and there is no event stream to carry one"
                error = ProxyError(self._fallback_reason)
        super()._finish_message(message, error)

    def _on_message(self, data: bytes, related_request_id: RawJSON | None, response_id: RawJSON | None) -> None:
        self._accepted_ids.discard(response_id or "")
        answered = self._pending_requests.get(response_id or "")
        if answered and response_id != related_request_id:  # its own stream has nothing more to bring
            answered.handle.abort()
        super()._on_message(data, related_request_id, response_id)

    def _cancel_request(self, id: RawJSON) -> bool:
        self._accepted_ids.discard(id)
        return super()._cancel_request(id)

    def _may_be_sse_server(self, message: OutgoingMessage, error: Exception) -> bool:
        """Return whether a failed `initialize` reached a server that may speak only HTTP+SSE."""
        if isinstance(error, HTTPError):
            # These statuses are about access, rate or address, and say nothing about the transport.
            return error.status not in (401, 407, 429, 307, 308)
        return message.handle.may_have_run

    # Reading the response to a POST, on a worker thread.

    def _read_response(
        self, response: http.client.HTTPResponse, message: OutgoingMessage, headers: Mapping[str, str]
    ) -> None:
        """Read a body of JSON or of events, and deliver its messages. Raises `ProxyError` if it has no response."""
        # These are for resuming the stream. They come from the POST, because the loop owns `_session_headers`.
        session_headers = {name: headers[name] for name in (SESSION_HEADER, VERSION_HEADER) if name in headers}
        session_id = response.getheader(SESSION_HEADER) if message.method == "initialize" else None
        if session_id:
            session_headers[SESSION_HEADER] = session_id
            self._flow_control.submit_threadsafe(self._session_headers.__setitem__, SESSION_HEADER, session_id)
        if not message.id:
            response.read(READ_CHUNK_BYTES)  # so that the connection can be reused
            return
        chunks = iter_response_chunks(response)
        first_chunk = next((chunk for chunk in chunks if not chunk.isspace()), b"").removeprefix(codecs.BOM_UTF8)
        chunks = self._read_until_answered(itertools.chain([first_chunk], chunks), message)
        content_type = response.headers.get_content_type()
        # Gateways mislabel bodies, so the first bytes decide.
        if first_chunk.lstrip().startswith((b"{", b"[")):
            documents = iter_json_documents(chunks, self._runtime.max_message_bytes)
            is_answered = self._deliver_until_answered(documents, message)
        elif content_type == SSE_CONTENT_TYPE or first_chunk.lstrip().startswith((b"data:", b"event:", b"id:", b":")):
            is_answered = self._read_response_stream(chunks, message, session_headers)
        elif response.status == 202:
            return
        else:
            hint = 'check that "url" is the server\'s MCP endpoint'
            raise ProxyError(f"HTTP {response.status} with {content_type}, which is not an MCP response; {hint}")
        if not is_answered and response.status != 202:
            raise ProxyError("the HTTP response ended without a JSON-RPC response; see the server's log")

    @staticmethod
    def _read_until_answered(chunks: Iterable[bytes], message: OutgoingMessage) -> Iterator[bytes]:
        """Stop at any data after the response, which a server may keep sending to hold the stream open."""
        return itertools.takewhile(lambda _: not message.handle.is_answered, chunks)

    def _deliver_until_answered(self, documents: Iterable[bytes], message: OutgoingMessage) -> bool:
        """Deliver messages, and return whether one of them was the response to `message`.

        Reading continues after the response, so that the connection can be reused. An error in that part, such as the
        timeout that `mark_answered` sets, is ignored.
        """
        try:
            for data in documents:
                if self._deliver(data, message.id) == message.id:
                    message.handle.mark_answered()
        except Exception:
            if not message.handle.is_answered:
                raise
        return message.handle.is_answered

    def _iter_event_data(self, chunks: Iterable[bytes], decoder: SSEDecoder) -> Iterator[bytes]:
        """Yield the data of each "message" event. Raises `ProxyError` if the stream is one of HTTP+SSE."""
        for chunk in chunks:
            for event_type, data in decoder.feed(chunk):
                if event_type == "message":
                    yield data
                elif event_type == "endpoint" and VERSION_HEADER not in self._session_headers:
                    raise ProxyError('the server speaks the older HTTP+SSE transport; set "type" to "sse"')

    def _read_response_stream(
        self, chunks: Iterable[bytes], message: OutgoingMessage, session_headers: Mapping[str, str]
    ) -> bool:
        """Read a POST's event stream. A legacy server may close it early, for the client to resume it with a GET.

        Resuming needs an event id from the server, and does not run the request again. It continues for as long as each
        GET returns an event stream, since a server may close the stream repeatedly to be polled.

        Returns:
            Whether the response arrived. False if the stream cannot be resumed, or the request was aborted.
        """
        decoder = SSEDecoder(self._runtime.max_message_bytes)
        is_legacy = session_headers.get(VERSION_HEADER) != MODERN_VERSION
        try:
            if self._deliver_until_answered(self._iter_event_data(chunks, decoder), message):
                return True
        except Exception:
            if not (is_legacy and decoder.last_id):
                raise
        failed_attempts = 0
        while is_legacy and decoder.last_id and failed_attempts < MAX_RESUME_ATTEMPTS:
            if message.handle.aborted.wait(max(decoder.retry_seconds, 0.05)):
                break
            failed_attempts += 1
            with contextlib.suppress(ProxyError):
                with self._open_event_stream(decoder, session_headers, message.handle) as response:
                    if response.headers.get_content_type() == SSE_CONTENT_TYPE:
                        failed_attempts = 0
                        events = self._iter_event_data(
                            self._read_until_answered(iter_response_chunks(response), message), decoder
                        )
                        if self._deliver_until_answered(events, message):
                            return True
                    elif response.status < 500:
                        failed_attempts = MAX_RESUME_ATTEMPTS
            message.handle.set_may_have_run(True)  # a refused GET clears this, but the POST was accepted
        return False

    # The GET stream of a legacy session, which carries what the server sends outside any request.

    def _start_event_stream(self) -> None:
        """Open the stream before any request, because the server drops what it sends until then."""
        self._runtime.loop.call_later(STREAM_OPEN_TIMEOUT, self._set_session_opening, False)
        with contextlib.suppress(ProxyError):
            start_thread(self._run_event_stream, dict(self._session_headers))

    def _run_event_stream(self, session_headers: Mapping[str, str]) -> None:
        """Keep the GET stream open, on its own thread, until the transport closes or the server declines it.

        Requests that got status 202 wait for `MAX_RESUME_ATTEMPTS` failed GETs in a row. The GETs continue after that.
        """
        submit = self._flow_control.submit_threadsafe
        decoder = SSEDecoder(self._runtime.max_message_bytes)
        backoff = Backoff(0.1, 30)
        delay = 0.0
        failed_attempts = 0
        was_ever_open = False
        is_offered = True
        while is_offered and not self._stream_handle.aborted.wait(delay):
            started_at = time.monotonic()
            failed_attempts += 1
            with contextlib.suppress(ProxyError):
                with self._open_event_stream(decoder, session_headers, self._stream_handle) as response:
                    if response.status == 200 and response.headers.get_content_type() == SSE_CONTENT_TYPE:
                        submit(self._on_stream_opened, was_ever_open and SESSION_HEADER not in session_headers)
                        was_ever_open = True
                        failed_attempts = 0
                        for data in self._iter_event_data(iter_response_chunks(response), decoder):
                            self._deliver(data)
                    # As after a 5xx, try again after 429, and after 409: the server may still count the previous stream
                    # as open.
                    elif response.status < 500 and response.status not in (409, 429):
                        is_offered = False
                        # On the first GET, such a status means only that the server offers no stream.
                        if was_ever_open and response.status in SUSPECT_SESSION_STATUSES:
                            submit(self._listener.session_expired, None)
            is_resumable = is_offered and bool(decoder.last_id) and failed_attempts < MAX_RESUME_ATTEMPTS
            submit(self._on_stream_closed, is_resumable)
            if time.monotonic() - started_at > 5:
                backoff.reset()
            delay = max(decoder.retry_seconds, backoff.next_delay())

    def _on_stream_opened(self, may_be_redeployed: bool) -> None:
        """Release the requests that waited for the stream."""
        self._is_stream_open = True
        self._set_session_opening(False)
        if may_be_redeployed:  # without a session, nothing else would reveal that
            self._listener.notifications_interrupted()

    def _on_stream_closed(self, is_resumable: bool) -> None:
        """Fail the requests whose responses were to come on the stream, unless it can be resumed."""
        self._is_stream_open = False
        self._set_session_opening(False)
        while self._accepted_ids and not is_resumable:
            message = self._pending_requests.pop(self._accepted_ids.pop(), None)
            if message and not self.is_closed:
                self._report_error(message, ProxyError("the event stream that was to carry the response has ended"))


class SSETransport(HTTPPostTransport):
    """The older HTTP+SSE. One event stream names the endpoint for POSTs, and carries all that the server sends.

    Messages stay queued until the `endpoint` event arrives. The stream is never reopened: its end is reported as a lost
    connection, and `UpstreamServer` makes a new transport on the server's next use.
    """

    is_legacy_only = True
    detected_type = "sse"

    def __init__(self, runtime: Runtime, config: ServerConfig, fallback_reason: str = "") -> None:
        """`fallback_reason` is why Streamable HTTP failed. It is the error to report if this fails too."""
        super().__init__(runtime, config)
        self._fallback_reason = fallback_reason
        self._endpoint = ""
        self._is_stream_open = False

    def open(self, listener: TransportListener) -> None:
        start_thread(self._run_event_stream)
        super().open(listener)
        self._is_session_opening = True
        timeout = SSE_FALLBACK_TIMEOUT if self._fallback_reason else CONNECT_TIMEOUT
        self._runtime.loop.call_later(timeout, self._on_endpoint_timeout)

    def _build_request(self, message: OutgoingMessage) -> tuple[str, dict[str, str]]:
        return self._endpoint, {**JSON_HEADERS, **self._session_headers}

    def _finish_message(self, message: OutgoingMessage, error: Exception | None) -> None:
        super()._finish_message(message, error)
        if message.method == NOTIFY_INITIALIZED:
            self._is_session_opening = False

    def _run_event_stream(self) -> None:
        """Read the stream, on its own thread. The session ends with it."""
        decoder = SSEDecoder(self._runtime.max_message_bytes)
        error = ProxyError('the event stream ended; check the "url" and "type", and that the server is up')
        try:
            with self._open_event_stream(decoder, {}, self._stream_handle) as response:
                if response.status != 200:
                    raise make_http_error(response.status)
                if response.headers.get_content_type() == SSE_CONTENT_TYPE:
                    self._flow_control.submit_threadsafe(self._on_stream_opened)
                for event_type, data in itertools.chain.from_iterable(
                    map(decoder.feed, iter_response_chunks(response))
                ):
                    if event_type == "message":
                        self._deliver(data)
                    elif event_type == "endpoint":
                        self._flow_control.submit_threadsafe(self._set_endpoint, data.decode(errors="replace").strip())
        except ProxyError as exception:
            error = exception
        self._flow_control.submit_threadsafe(self._on_stream_ended, error)

    def _on_stream_opened(self) -> None:
        self._is_stream_open = True

    def _set_endpoint(self, address: str) -> None:
        """Accept the first `endpoint` event, unless it would send the credentials to another host."""
        if self._endpoint:
            return
        self._fallback_reason = ""
        server_url = URL.parse(self._config.url)
        try:
            url = URL.parse(urllib.parse.urljoin(self._config.url, address))
        except (ProxyError, ValueError):
            self._notify_connection_lost("the endpoint event holds no valid URL; see the server's log")
            return
        # A server behind a reverse proxy often names its own address. Only the path of that is used.
        if url.host == server_url.host or is_loopback(url.host) or url.host in ("0.0.0.0", "::"):
            self._endpoint = server_url.origin + url.target
            self._set_session_opening(False)
        else:
            self._notify_connection_lost(f'the endpoint event names another origin, {url.origin}; check the "url"')

    def _on_endpoint_timeout(self) -> None:
        if not self._endpoint:
            self._notify_connection_lost(
                self._fallback_reason or 'the event stream names no endpoint; check the "type"'
            )

    def _on_stream_ended(self, error: ProxyError) -> None:
        """Report the lost connection. If HTTP+SSE was only a guess that failed, report the original error."""
        needs_login = isinstance(error, HTTPError) and error.status == 401
        if self._fallback_reason and not (needs_login or self._is_stream_open):
            self._notify_connection_lost(self._fallback_reason)
        else:
            self._notify_connection_lost(str(error))


class WebSocketTransport(RemoteTransport):
    """One message in each frame, with a thread to read and one to write.

    The reader makes the opening handshake and then starts the writer, so messages that are sent earlier wait in
    `_frames`. There is no reconnection: the end of the socket is reported as a lost connection.
    """

    ACCEPT_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # fixed by RFC 6455
    MAX_QUEUED_FRAMES_FOR_PONG = 1000  # beyond this, pings are ignored: the server is not reading

    def __init__(self, runtime: Runtime, config: ServerConfig) -> None:
        super().__init__(runtime, config)
        self._handle = HTTPRequestHandle()
        self._frames: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()

    def open(self, listener: TransportListener) -> None:
        super().open(listener)
        start_thread(self._read_loop)

    def send(self, text: RawJSON, *routing: object, **details: object) -> None:
        if text:
            self._enqueue_frame(WS_TEXT, text.encode(RAW_ENCODING))

    def _enqueue_frame(self, opcode: int, payload: bytes) -> None:
        self._update_write_buffer_size(len(payload))
        self._frames.put((opcode, payload))

    def _read_loop(self) -> None:
        """Perform the opening handshake and read frames until the connection ends, on a thread."""
        key = base64.b64encode(os.urandom(16))
        expected_accept = base64.b64encode(hashlib.sha1(key + self.ACCEPT_GUID).digest()).decode()
        headers = {
            "Upgrade": "websocket",
            "Connection": "Upgrade",
            "Sec-WebSocket-Key": key.decode(),
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Protocol": "mcp",
        }
        submit = self._flow_control.submit_threadsafe
        reason = "the server closed the connection"
        try:
            with self._request("GET", self._config.url, headers, None, self._handle) as response:
                if response.status != 101 or response.getheader("Sec-WebSocket-Accept") != expected_accept:
                    raise make_http_error(response.status, "no WebSocket handshake")
                start_thread(self._write_loop, self._handle.socket)
                for opcode, data in read_websocket_messages(response.fp.read, self._runtime.max_message_bytes):
                    if opcode == WS_CLOSE:
                        break
                    if opcode == WS_TEXT:
                        submit(self._listener.messages_received, [data])
                    elif opcode == WS_PING and self._frames.qsize() < self.MAX_QUEUED_FRAMES_FOR_PONG:
                        submit(self._enqueue_frame, WS_PONG, data)
        except (ProxyError, ValueError) as error:
            reason = str(error)
        submit(self._notify_connection_lost, reason)

    def _write_loop(self, sock: socket.socket) -> None:
        """Send the queued frames, on a thread. A close frame is the last."""
        opcode = WS_TEXT
        with contextlib.suppress(OSError):
            while opcode != WS_CLOSE:
                opcode, payload = self._frames.get()
                sock.sendall(encode_websocket_frame(opcode, payload))
                self._runtime.call_soon_threadsafe(self._update_write_buffer_size, -len(payload))
        self._handle.abort()  # unblocks the reader, which reports the lost connection

    async def _shutdown(self) -> None:
        """Send a close frame, and wait briefly for the server's."""
        normal_closure = 1000
        self._enqueue_frame(WS_CLOSE, normal_closure.to_bytes(2))
        await poll_until(lambda: not self._handle.socket, 0.5)
        self._handle.abort()
        self._http_client.close()


def create_transport(runtime: Runtime, process_manager: ProcessManager, config: ServerConfig) -> Transport:
    """Return an unopened transport to a server. Raises `ProxyError` if its config is invalid."""
    transport_type = config.get_transport_type()
    if transport_type == "stdio":
        return SubprocessTransport(runtime, config, process_manager)
    if transport_type == "ws":
        return WebSocketTransport(runtime, config)
    if transport_type == "sse":
        return SSETransport(runtime, config)
    return StreamableHTTPTransport(runtime, config)


# ======================================================================================================================
# HTTP listener: hosts that connect over HTTP.
#
# Each connection has a thread, on which `HTTPRequestHandler` checks access and reads the request into an
# `HTTPExchange`. On the loop, `HTTPListener` gives the exchange to its `HTTPServerTransport`: one for each legacy
# session, and one for each modern request. The thread then writes whatever the loop queues in the exchange.
# ======================================================================================================================

MAX_SESSIONS = 256
SESSION_IDLE_TIMEOUT = 1800  # seconds, for a legacy session with no connection
MAX_BUFFERED_MESSAGES = 100  # for a session whose GET stream is not open
DISCONNECT_POLL_SECONDS = 0.5
KEEPALIVE_POLL_COUNT = 30  # polls between comments on an idle event stream
# The modern era reports these errors in the HTTP status too.
HTTP_STATUS_BY_ERROR_CODE = {METHOD_NOT_FOUND: 404, **dict.fromkeys(MODERN_ERROR_CODES, 400)}


def _make_header_mismatch_error(header_name: str) -> HTTPError:
    return HTTPError(400, f"the {header_name} header is missing or does not match the body", HEADER_MISMATCH)


class HTTPExchange:
    """One HTTP request, and the queue through which the loop hands its response to the connection's thread.

    Attributes:
        message: The parsed body of a POST; None for a GET or a DELETE.
        request_ids: The ids of the requests in the body, whose responses it carries.
        refusal: The error to send instead of any message.
        is_aborted: Whether the host has fallen too far behind, so that the thread must close the connection.
    """

    def __init__(self, request: http.server.BaseHTTPRequestHandler, headers: Mapping[str, str], body: bytes) -> None:
        """Parse the body of a POST. `headers` are by lowercase name. Raises `MalformedMessageError`."""
        self.http_method = request.command
        self.headers = headers
        self.query = request.path.partition("?")[2]
        self.body = body
        self.message = parse_message(body) if self.http_method == "POST" else None
        messages: Sequence[object] = [self.message]
        if isinstance(self.message, list):
            messages = [parse_message(text.encode(RAW_ENCODING)) for text in self.message]
        self.request_ids = [each.request_id for each in messages if isinstance(each, Message) and each.request_id]

        self.keys: Sequence[RawJSON | None] = self.request_ids or (None,)  # None stands for the GET stream

        # The loop sets these before it queues anything.
        self.session_id = ""
        self.refusal: ProxyError | None = None
        self.is_aborted = False

        self._messages: queue.SimpleQueue[tuple[RawJSON, bool]] = queue.SimpleQueue()
        self._enqueued_size = 0  # written only by the loop
        self._dequeued_size = 0  # written only by the thread

    def accept(self, session_id: str) -> None:
        """Record the legacy session, or "" for a modern request."""
        self.session_id = session_id

    def refuse(self, error: ProxyError) -> None:
        """Respond with an HTTP error."""
        self.refusal = error
        self.enqueue("", is_last=True)

    def enqueue(self, text: RawJSON, is_last: bool, max_backlog: float = math.inf) -> None:
        """Queue a message. A host that is more than `max_backlog` bytes behind is disconnected instead."""
        if self._enqueued_size - self._dequeued_size > max_backlog:
            self.is_aborted = True
        else:
            self._enqueued_size += len(text)
            self._messages.put((text, is_last))

    def dequeue(self, timeout: float) -> tuple[RawJSON, bool]:
        """Return the next message and whether it is the last. Raises `queue.Empty`."""
        text, is_last = self._messages.get(timeout=timeout)
        self._dequeued_size += len(text)
        return text, is_last

    def has_queued_messages(self) -> bool:
        """Return whether `dequeue` would return at once."""
        return not self._messages.empty()


class HTTPServerTransport(Transport):
    """One host of the listener: a legacy session, or a single modern request."""

    def __init__(self, runtime: Runtime, on_close: Callable[[str], object], stateless_host_key: Hashable = None):
        """Without `stateless_host_key` it is a session. `on_close` is called with the session id."""
        super().__init__(runtime)
        self.stateless_host_key = stateless_host_key
        self.is_request_scoped = stateless_host_key is not None
        self.session_id = "" if self.is_request_scoped else generate_token()
        self.connection_count = 0
        self._on_close = on_close
        self._exchanges: dict[RawJSON | None, HTTPExchange] = {}  # by request id; the GET stream is under None
        self._buffered_messages: deque[RawJSON] = deque(maxlen=MAX_BUFFERED_MESSAGES)
        self._request_headers: Mapping[str, str] = {}
        self._idle_timer: asyncio.TimerHandle | None = None

    def send(
        self,
        text: RawJSON,
        related_request_id: RawJSON | None = None,
        is_last: bool = False,
        id: RawJSON | None = None,
        method: str | None = None,
        params: RawObject | None = None,
    ) -> None:
        """Queue a message on the exchange of `related_request_id`, or else on the GET stream.

        A response whose exchange has ended is dropped. Any other message is buffered until a GET stream opens.
        """
        exchange = self._exchanges.get(related_request_id)
        if not exchange and not is_last:
            exchange = self._exchanges.get(None)
        if not exchange:
            if not is_last and len(text) <= WRITE_HIGH_WATER_BYTES:
                self._buffered_messages.append(text)
            return
        # A slow host is disconnected, because pausing a server for it would delay other hosts.
        exchange.enqueue(text, is_last, self._runtime.max_message_bytes + WRITE_HIGH_WATER_BYTES)
        if is_last:
            for request_id in exchange.keys:
                self._exchanges.pop(request_id, None)

    def validate_headers(self, request: Message, param_headers: ParamHeaders) -> None:
        if self.is_request_scoped:
            validate_request_headers(self._request_headers, request, param_headers)

    def attach_connection(self, exchange: HTTPExchange) -> None:
        """Deliver an exchange's messages, or make it the GET stream. Raises `HTTPError`."""
        if isinstance(exchange.message, list) and not self._listener.accepts_batches:
            raise HTTPError(400, f"only protocol version {BATCH_VERSION} has batches", INVALID_REQUEST)
        if any(id in self._exchanges for id in exchange.request_ids):
            raise HTTPError(400, "a request with this id is still open in the session", INVALID_REQUEST)
        exchange.accept(self.session_id)
        self._request_headers = exchange.headers
        self.connection_count += 1
        if self._idle_timer:
            self._idle_timer.cancel()
        if not exchange.message:
            self._replace_event_stream(exchange)
            return
        self._exchanges.update(dict.fromkeys(exchange.request_ids, exchange))
        if not exchange.request_ids:
            exchange.enqueue("", is_last=True)
        self._listener.messages_received([exchange.body], None, exchange.message)

    def detach_connection(self, exchange: HTTPExchange) -> None:
        """End an exchange. If the host left before the response, its requests are cancelled."""
        self.connection_count -= 1
        for id in exchange.keys:
            if self._exchanges.get(id) is not exchange:
                continue
            del self._exchanges[id]
            if id and not self.is_closed:
                cancellation = serialize_request(None, NOTIFY_CANCELLED, join_object({"requestId": id}))
                self._listener.messages_received([cancellation.encode(RAW_ENCODING)])
        if self.is_request_scoped:
            self.close_session()
        elif not self.connection_count and not self.is_closed:
            self._idle_timer = self._runtime.loop.call_later(SESSION_IDLE_TIMEOUT, self.close_session)

    def close_session(self) -> None:
        """Disconnect the host. There is nothing to wait for, so unlike `close` this needs no task."""
        self._on_close(self.session_id)
        if self._idle_timer:
            self._idle_timer.cancel()
        self._notify_connection_lost("the host has disconnected")
        self.is_closed = True
        self._runtime.remove_transport(self)
        for id in list(self._exchanges):
            self.send("", id, is_last=True)

    def _replace_event_stream(self, exchange: HTTPExchange) -> None:
        """Make `exchange` the session's only GET stream, and send it what was buffered."""
        self.send("", None, is_last=True)
        self._exchanges[None] = exchange
        exchange.enqueue("", is_last=False)  # so that the response starts at once
        while self._buffered_messages:
            self.send(self._buffered_messages.popleft())


def validate_request_headers(headers: Mapping[str, str], request: Message, param_headers: ParamHeaders) -> None:
    """Raise `HTTPError` unless the Mcp-* `headers` of a modern request match its body."""
    for name, expected in get_expected_headers(request.method, request.fields, param_headers).items():
        if not header_matches(headers.get(name.lower()), expected):
            raise _make_header_mismatch_error(name)


class HTTPListener:
    """Streamable HTTP at /mcp, in both eras."""

    def __init__(self, runtime: Runtime, on_new_transport: Callable[[Transport], object], token: str) -> None:
        """`on_new_transport` must open the transport. With an empty `token`, none is required."""
        self._runtime = runtime
        self._on_new_transport = on_new_transport
        self._token = token
        self._flow_control = FlowControl(runtime)
        self._sessions: dict[str, HTTPServerTransport] = {}
        self._transports_by_exchange: dict[HTTPExchange, HTTPServerTransport] = {}

    def start(self, address: str, port: int, certificate_path: str | None) -> str:
        """Start serving, and return the URL. Raises `UsageError`."""
        ssl_context = self._load_certificate(certificate_path) if certificate_path else None
        policy = AccessPolicy(self._token, is_loopback(address), self._runtime.max_message_bytes)

        def handle_request(request: http.server.BaseHTTPRequestHandler) -> None:
            HTTPRequestHandler(request, policy).handle_request(self._open_exchange)

        server = create_http_server(address, port, handle_request, ssl_context)
        start_thread(server.serve_forever, 3600)
        host = socket.gethostname() if address in ("0.0.0.0", "::") else address
        return URL("https" if ssl_context else "http", host, server.server_address[1], "").origin + "/mcp"

    def _load_certificate(self, path: str) -> ssl.SSLContext:
        import ssl

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(path)
        except OSError as error:
            reason = format_exception_reason(error)
            raise UsageError(f"--tls-cert {path}: {reason}; give one PEM file with key and chain") from None
        return context

    @contextlib.contextmanager
    def _open_exchange(self, exchange: HTTPExchange) -> Iterator[None]:
        """Have the loop serve `exchange` while the block runs, on a connection's thread."""
        self._flow_control.submit_threadsafe(self._attach, exchange)
        try:
            yield
        finally:
            self._flow_control.submit_threadsafe(self._detach, exchange)

    def _attach(self, exchange: HTTPExchange) -> None:
        """Give an exchange to its transport, or refuse it. A DELETE ends its session."""
        try:
            transport = self._resolve_transport(exchange)
            if exchange.http_method == "DELETE":
                transport.close_session()
                exchange.enqueue("", is_last=True)
            else:
                transport.attach_connection(exchange)
                self._transports_by_exchange[exchange] = transport
        except Exception as error:
            exchange.refuse(self._runtime.to_proxy_error(error))

    def _detach(self, exchange: HTTPExchange) -> None:
        """Tell an exchange's transport that the connection's thread has finished with it."""
        transport = self._transports_by_exchange.pop(exchange, None)
        if transport:
            transport.detach_connection(exchange)

    def _resolve_transport(self, exchange: HTTPExchange) -> HTTPServerTransport:
        """Return the session's transport, or a new one for `initialize` or a modern request. Raises `ProxyError`."""
        request = exchange.message if isinstance(exchange.message, Message) and exchange.message.method else None
        meta = parse_request_meta(request.fields.get("_meta", "{}") if request else "{}")
        header_version = exchange.headers.get(VERSION_HEADER.lower(), "").strip()
        body_version = decode_json_string(meta.context_fields[0])
        if any(version and version not in LEGACY_VERSIONS for version in (header_version, body_version)):
            if body_version and body_version != header_version:
                raise _make_header_mismatch_error(VERSION_HEADER)
            parse_client_context(encode_json(header_version), "{}", None, None)  # rejects an unknown version
            return self._create_modern_transport(exchange, request, meta)
        if request and request.method == "initialize":
            self._evict_idle_session()
            return self._create_transport(None)
        session_id = exchange.headers.get(SESSION_HEADER.lower(), "")
        if session_id in self._sessions:
            return self._sessions[session_id]
        status = 400 if exchange.message else 405
        raise HTTPError(
            404 if session_id else status, "there is no such session; send initialize for one", INVALID_REQUEST
        )

    def _create_modern_transport(
        self, exchange: HTTPExchange, request: Message | None, meta: RequestMeta
    ) -> HTTPServerTransport:
        """Validate a modern request and its headers, and return a transport for it alone. Raises `ProxyError`."""
        if not request:
            message = f"protocol version {MODERN_VERSION} takes one request in each POST"
            raise HTTPError(400 if exchange.message else 405, message, INVALID_REQUEST)
        if request.id:
            parse_client_context(*meta.context_fields)
            validate_request_headers(exchange.headers, request, {})
        # A modern host has no session. Requests count as one host's if they agree in these three values.
        _, capabilities, client_info, _ = meta.context_fields
        return self._create_transport((client_info, exchange.query, "roots" in split_object(capabilities)))

    def _create_transport(self, stateless_host_key: Hashable) -> HTTPServerTransport:
        """Return an open transport: for one request of the host `stateless_host_key`, or with None for a session."""
        transport = HTTPServerTransport(self._runtime, self._forget_session, stateless_host_key)
        self._on_new_transport(transport)
        if transport.session_id:
            self._sessions[transport.session_id] = transport
        return transport

    def _forget_session(self, session_id: str) -> None:
        self._sessions.pop(session_id, None)

    def _evict_idle_session(self) -> None:
        """Make room for a session. Many clients leave without a DELETE, so the oldest unconnected one ends."""
        if len(self._sessions) < MAX_SESSIONS:
            return
        for transport in self._sessions.values():
            if not transport.connection_count:
                transport.close_session()
                return
        raise HTTPError(503, f"there are {MAX_SESSIONS} sessions in use; end one, or retry later", INVALID_REQUEST)


@memoize_short_input
def _is_loopback_origin(header: str) -> bool:
    """Return whether the value of a Host or Origin header names this machine."""
    return is_loopback(re.sub(r"^https?://|:[0-9]+$|[][]", "", header))


class AccessPolicy(NamedTuple):
    """What the listener requires of a request."""

    token: str
    is_loopback: bool
    max_body_bytes: int


class HTTPRequestHandler:
    """One HTTP request to the listener, on its connection's thread."""

    def __init__(self, request: http.server.BaseHTTPRequestHandler, policy: AccessPolicy) -> None:
        self._request = request
        # Each lookup in `request.headers` is a linear search. As there, the first of a repeated header counts.
        self._headers = {name.lower(): value for name, value in reversed(list(request.headers.raw_items()))}
        self._policy = policy

    def handle_request(self, open_exchange: Callable[[HTTPExchange], contextlib.AbstractContextManager[None]]) -> None:
        """Read the request, have it served within `open_exchange`, and write the response."""
        try:
            exchange = HTTPExchange(self._request, self._headers, self._read_body())
        except MalformedMessageError as error:
            self._send_error(error.id, error)
        except ProxyError as error:
            self._send_error(None, error)
        else:
            with open_exchange(exchange):
                self._write_response(exchange)

    def _check_access(self) -> None:
        """Raise `HTTPError` without the token, or for a web page, even one whose name resolves to loopback."""
        host = self._headers.get("host", "").strip().lower()
        origin = self._headers.get("origin", "").lower()
        if self._policy.is_loopback:
            is_allowed = _is_loopback_origin(host) and _is_loopback_origin(origin or host)
        else:
            is_allowed = not origin or origin.endswith(f"://{host}")
        if not is_allowed:
            raise HTTPError(403, "this Host or Origin is not allowed", INVALID_REQUEST)
        scheme, _, token = self._headers.get("authorization", "").strip().partition(" ")
        has_token = scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self._policy.token.encode())
        if self._policy.token and not has_token:
            raise HTTPError(401, "send mcproxy's token in the header Authorization: Bearer TOKEN", INVALID_REQUEST)

    def _read_body(self) -> bytes:
        """Check the request and return its body. If this raises, the connection closes, as input may be unread."""
        request = self._request
        will_close = request.close_connection
        request.close_connection = True
        self._check_access()
        if request.path.partition("?")[0].rstrip("/") != "/mcp":
            raise HTTPError(404, "the endpoint is /mcp", INVALID_REQUEST)
        is_post = request.command == "POST"
        transfer_coding = self._headers.get("transfer-encoding", "").strip().lower()
        length = self._headers.get("content-length", "" if is_post else "0").strip()
        is_chunked = transfer_coding == "chunked" and "content-length" not in self._headers
        if not is_chunked:
            if transfer_coding or not re.fullmatch("[0-9]{1,18}", length):
                raise HTTPError(411, "send the body either with a Content-Length or in chunks", INVALID_REQUEST)
            self._check_size(int(length))
        if is_post and request.headers.get_content_type() != "application/json":
            raise HTTPError(415, "send the body as application/json", INVALID_REQUEST)
        body = self._read_chunked_body() if is_chunked else request.rfile.read(int(length))
        request.close_connection = will_close
        return replace_newlines(body)

    def _check_size(self, size: int) -> None:
        if size > self._policy.max_body_bytes:
            raise HTTPError(413, format_size_error(self._policy.max_body_bytes), INVALID_REQUEST)

    def _read_chunked_body(self) -> bytes:
        """`http.server` cannot decode chunks, so the decoder of `http.client` reads the connection."""
        import http.client
        import types

        def read(size: int) -> bytes:
            if size < 0:  # the decoder accepts a negative chunk size, and -1 would read without a limit
                raise ValueError(size)
            return rfile.read(size)

        rfile = self._request.rfile
        unclosable: Any = types.SimpleNamespace(read=read, readline=rfile.readline, flush=bool, close=bool)
        sock: Any = types.SimpleNamespace(makefile=lambda mode: unclosable)
        decoder = http.client.HTTPResponse(sock)
        decoder.chunked = True
        decoder.chunk_left = None
        try:
            body = decoder.read(self._policy.max_body_bytes + 1)
        except (http.client.HTTPException, ValueError):
            raise HTTPError(400, "the chunked body is malformed", INVALID_REQUEST) from None
        self._check_size(len(body))
        return body

    def _send_error(self, id: RawJSON | None, error: ProxyError) -> None:
        """Respond with a JSON-RPC error, under the status of an `HTTPError` or else 400."""
        status = error.status if isinstance(error, HTTPError) else 400
        headers = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": "POST, GET, DELETE"}}.get(status, {})
        headers["Content-Type"] = "application/json"
        if self._request.close_connection:
            headers["Connection"] = "close"
        body = serialize_response(id, ErrorResponse(error))
        send_http_response(self._request, status, body, headers)
        if self._request.close_connection:
            self._drain_input()

    def _drain_input(self) -> None:
        """Closing with unread input would reset the connection before the client has read the error."""
        connection = self._request.connection
        connection.settimeout(1)
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline and connection.recv(READ_CHUNK_BYTES):
            pass

    def _write_response(self, exchange: HTTPExchange) -> None:
        """Write plain JSON if the first message is also the last, and otherwise an event stream."""
        messages = self._iter_messages(exchange)
        text, is_last = next(messages)
        headers = {SESSION_HEADER: exchange.session_id} if exchange.session_id else {}
        if exchange.refusal:
            # A 404 that has the request's id would be taken for the response to a request that has run.
            is_unknown_session = isinstance(exchange.refusal, HTTPError) and exchange.refusal.status == 404
            has_id = isinstance(exchange.message, Message) and not is_unknown_session
            self._send_error(exchange.request_ids[0] if has_id and exchange.request_ids else None, exchange.refusal)
        elif is_last and not exchange.request_ids:
            send_http_response(self._request, 202 if exchange.message else 200, "", {})
        elif is_last and text:
            status = 200
            is_error = text.startswith(f'{{"jsonrpc":"2.0","id":{exchange.request_ids[0]},"error"')
            if is_error and not exchange.session_id:
                status = HTTP_STATUS_BY_ERROR_CODE.get(decode_json(get_raw(text, "error", "code")), 200)
            headers["Content-Type"] = "application/json"
            send_http_response(self._request, status, text, headers)
        else:
            headers.update({"Content-Type": SSE_CONTENT_TYPE, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
            send_http_response(self._request, 200, None, headers)
            self._write_events(exchange, itertools.chain([(text, is_last)], messages))

    def _write_events(self, exchange: HTTPExchange, messages: Iterable[tuple[RawJSON, bool]]) -> None:
        """Write each message as one event in one chunk. An empty message becomes a comment."""
        wfile = self._request.wfile
        for text, is_last in messages:
            event = f"data: {text}\n\n".encode(RAW_ENCODING) if text else b":\n\n"
            wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            if is_last:
                break
            if not exchange.has_queued_messages():
                wfile.flush()
        wfile.write(b"0\r\n\r\n")
        wfile.flush()

    def _iter_messages(self, exchange: HTTPExchange) -> Iterator[tuple[RawJSON, bool]]:
        """Yield each message and whether it is the last, and an empty one at intervals to keep the stream alive."""
        idle_polls = 0
        while not exchange.is_aborted:
            try:
                yield exchange.dequeue(DISCONNECT_POLL_SECONDS)
            except queue.Empty:
                if is_socket_readable(self._request.connection):
                    break
                idle_polls += 1
                if idle_polls % KEEPALIVE_POLL_COUNT == 0:
                    yield "", False
        raise ConnectionAbortedError


# ======================================================================================================================
# JSON RPC: one connection, to either side.
#
# A request that passes through is one `PendingRequest`. The connection that received it (its origin) holds it under the
# sender's id, and the connection that it is sent on (its target) holds it under a new id. It ends exactly once:
# `set_response` calls its callback, which leads to the origin's `respond`; `cancel` ends it with no response.
# ======================================================================================================================

MAX_IN_FLIGHT = 10_000  # requests open at once on one connection, in each direction
MAX_DISCARDS_LOGGED = 100  # useless messages from one peer; after that, only each power of two is logged
RESPONSE_GROWTH_BYTES = 100_000  # by which a rewritten response may exceed the message limit


class RequestState(enum.Enum):
    """ROUTING -> SENT -> ROUTING (once the target has responded, or is to be asked again) -> DONE.

    It is SENT exactly while a target holds it in `outgoing_requests`. Any state can go straight to DONE, which is
    final.
    """

    ROUTING = enum.auto()
    SENT = enum.auto()
    DONE = enum.auto()


class PendingRequest:
    """A request in flight: a record that the connections and handlers on its path fill in.

    Its `origin` received it and must respond to it. Its `target` has been sent it under `target_id`. Ending it, by
    `set_response` or `cancel`, also stops its task and its timer, and cancels it at its target.

    Attributes:
        id: The sender's id. None for an internal request, and while a `HostRequest` is suspended.
        round_count: The input rounds that mcproxy has run for it; see `InputRoundDriver`.
        was_retried: Whether it has been routed again after a session expired, which happens at most once.
        timer: Its call timeout, or for a deferred input request the delay before it may be refused.
    """

    # Set by the origin.
    progress_token: RawJSON | None = None  # the sender's
    extra_meta: RawJSON = ""  # members of `_meta` to forward unchanged
    batch: BatchResponse | None = None

    # Set by the server's connection.
    round_count = 0  # of input requests from a modern server
    last_progress = -math.inf
    was_retried = False

    # Set by the tool handler: the input rounds must pass through mcproxy, even between modern peers.
    intercepts_input_requests = False

    timer: asyncio.TimerHandle | None = None
    task: asyncio.Task[None] | None = None  # if it needs more than to be forwarded

    def __init__(
        self,
        origin: JSONRPCConnection | None,
        message: Message,
        on_response: Callable[[Any, Message], object],
        host_id: int = 0,
    ) -> None:
        """Start in the state ROUTING.

        Args:
            origin: The connection that received it, or None for an internal request, which mcproxy makes itself.
            message: The request as it was received.
            on_response: Called once, with the request and its response, unless the request is cancelled.
            host_id: That of the sender's router; 0 for a request that no host made.
        """
        self.origin = origin
        self.message = message  # as it was received
        self.id = message.id
        self.method = message.method or ""
        self.params = message.fields  # as they will be sent; routing replaces them with a copy
        self.on_response = on_response
        self.started_at = time.monotonic()
        self.state = RequestState.ROUTING
        self.target: JSONRPCConnection | None = None  # while it is SENT
        self.target_id: RawJSON = ""  # the id under which it was last sent
        self.client_context = DEFAULT_CLIENT_CONTEXT  # of the host that it comes from or is for
        self.host_id = host_id

    @property
    def is_done(self) -> bool:
        """Whether it has been answered or cancelled."""
        return self.state is RequestState.DONE

    def set_response(self, response: Message) -> None:
        """End the request with `response`, unless it has already ended."""
        if self.state is RequestState.DONE:
            return
        if self.target or self.task or self.timer:
            self.cancel()
        self.state = RequestState.DONE
        try:
            self.on_response(self, response)
        except Exception as error:  # a rewrite has failed, and the request still needs a response
            if not self.origin:
                raise
            self.origin.respond(self, ErrorResponse(self.origin.runtime.to_proxy_error(error)))

    def set_error(self, error: ProxyError) -> None:
        """End the request with an error response, unless it has already ended."""
        self.set_response(ErrorResponse(error))

    def cancel(self, reason: RawJSON | None = None) -> None:
        """End the request and stop all work on it. `reason` is passed on to its target.

        `on_response` is not called, and the origin is not told. To end a request that has an origin, call that
        connection's `cancel_incoming`, or the request stays in its `incoming_requests`.
        """
        self.state = RequestState.DONE
        if self.target:
            self.target.cancel_outgoing(self, reason)
        if self.task:
            self.task.cancel()
        if self.timer:
            self.timer.cancel()

    def run_task(self, runtime: Runtime, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Continue in a task, which is cancelled when the request ends. An exception becomes the response.

        A coroutine that returns does not end the request: it must forward it or set its response. A later call replaces
        `task` without cancelling the earlier one.
        """

        def on_task_done(task: asyncio.Task[None]) -> None:
            if self.task is task:
                self.task = None  # an exception's traceback would otherwise keep the payload in a reference cycle
            if not task.cancelled() and task.exception():
                self.set_error(runtime.to_proxy_error(task.exception()))

        self.task = runtime.create_task(coroutine)
        self.task.add_done_callback(on_task_done)
        return self.task

    def set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        """Replace the timer that is cancelled when the request ends."""
        if self.timer:
            self.timer.cancel()
        self.timer = timer


def make_internal_request(
    method: str, params: RawObject, context: ClientContext, on_response: Callable[[Message], object]
) -> PendingRequest:
    """Return a request that mcproxy makes itself."""
    request = PendingRequest(None, make_notification(method, params), lambda _, response: on_response(response))
    request.client_context = context
    return request


async def send_and_wait(
    method: str, params: RawObject, context: ClientContext, send: Callable[[PendingRequest], None]
) -> Message:
    """Make an internal request through `send`, and return its response, which may be an error.

    `send` is called at once with the new request, and its exceptions propagate. There is no timeout: cancelling the
    caller, as `asyncio.timeout` does, cancels the request at its target.
    """
    future: asyncio.Future[Message] = asyncio.get_running_loop().create_future()

    def set_result(response: Message) -> None:
        if not future.done():
            future.set_result(response)

    request = make_internal_request(method, params, context, set_result)
    try:
        send(request)
        return await future
    finally:
        request.cancel()


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first exception cancels the other coroutines."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def gather_with_timeout(timeout: float, coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T | BaseException]:
    """Return each coroutine's result or exception, or a `TimeoutError` if it took more than `timeout` seconds."""

    async def run_with_timeout(task: asyncio.Task[T]) -> T:
        async with asyncio.timeout(timeout):
            return await task

    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*map(run_with_timeout, tasks), return_exceptions=True)
    finally:
        for task in tasks:
            task.cancel()


class BatchResponse:
    """Collects the responses to a JSON-RPC batch, which are sent together.

    Each member that needs a response reserves a slot. One more slot belongs to the reader of the batch, so that a
    member which is answered at once cannot complete the batch before the rest have been read.
    """

    def __init__(self) -> None:
        self.responses: list[RawJSON] = []
        self.size = 0
        self.related_request_id: RawJSON | None = None  # the first id; the HTTP listener finds the exchange by it
        self._pending_count = 1  # until the whole batch has been read

    def reserve_slot(self) -> BatchResponse:
        """Expect one more call of `add`."""
        self._pending_count += 1
        return self

    def add(self, id: RawJSON | None, text: RawJSON) -> bool:
        """Add a response, or "" for none. Return whether the batch is complete."""
        self._pending_count -= 1
        self.size += len(text)
        self.related_request_id = self.related_request_id or id
        if text:
            self.responses.append(text)
        return not self._pending_count


class JSONRPCConnection(TransportListener):
    """Maps ids, and gives each request exactly one exit. Subclasses define what requests and notifications mean.

    Each outgoing request gets a new id, so the ids of different hosts cannot collide at a server. Cancellations and
    progress notifications are mapped here too, in both directions.

    A subclass must implement `_on_request` and `_on_notification`, and must set its own attributes before it calls
    `__init__`, which opens the transport. Only the loop calls a connection.

    Attributes:
        outgoing_requests: Sent to the peer and not yet answered, in the order of sending.
        incoming_requests: Received from the peer and not yet answered, from `register_incoming` to `respond`.
    """

    def __init__(self, runtime: Runtime, name: str, transport: Transport) -> None:
        """Opens `transport`, which may raise `ProxyError`. `name` labels log lines."""
        self.runtime = runtime
        self.name = name
        self.transport = transport
        self.outgoing_requests: dict[RawJSON, PendingRequest] = {}  # by mcproxy's id
        self.incoming_requests: dict[RawJSON, PendingRequest] = {}  # by the peer's id
        self._last_request_id = 0
        self._cancelled_ids: deque[RawJSON | None] = deque(maxlen=100)  # whose responses may still arrive
        self._current_batch: BatchResponse | None = None  # while a batch is being read
        self._last_meta: RawJSON = "{}"  # see `scan_object`
        self._discarded_count = 0
        self._has_received_data = False  # `ServerConnection` clears it to start a liveness check
        self._send: Callable[..., None] = self._send_traced if runtime.logger.is_verbose else transport.send
        transport.open(self)

    # For subclasses.

    def _on_request(self, message: Message, related_request_id: RawJSON | None) -> None:
        """Handle a request whose id is not in use. To answer it, first pass it to `register_incoming`."""
        raise NotImplementedError

    def _on_notification(self, message: Message, related_request_id: RawJSON | None) -> None:
        """Handle a notification, other than progress or the cancellation of an open incoming request."""
        raise NotImplementedError

    def _on_response(self, request: PendingRequest, response: Message) -> None:
        """Handle the response to `request`, which has already left `outgoing_requests`."""
        request.set_response(response)

    def _on_unmatched_response(self, id: RawJSON | None, response: Message) -> None:
        """Discard a response to no open request. One to a cancelled request is expected, so it is not logged."""
        if id in self._cancelled_ids:
            self._record_discarded("")
        else:
            self._record_discarded(f"a response to no open request (id {truncate(from_raw(id or 'null'), 40)})")

    def _on_malformed(self, line: bytes, error: MalformedMessageError) -> None:
        """Handle a line that is invalid or over a limit, and that is not a response."""
        self._send_response(error.id, ErrorResponse(error), self._reserve_batch_slot())

    def _find_request_for_progress(self, message: Message) -> PendingRequest | None:
        return self.outgoing_requests.get(message.fields.get("progressToken", ""))

    # Receiving.

    def messages_received(
        self, lines: list[bytes], related_request_id: RawJSON | None = None, parsed: MessageOrBatch | None = None
    ) -> None:
        """Parse each line, and dispatch it as a response, a notification or a request."""
        self._has_received_data = True
        is_verbose = self.runtime.logger.is_verbose
        for line in lines:
            if is_verbose:
                self._trace("<-", line[:100_000].decode(RAW_ENCODING))
            try:
                message = parsed or parse_message(line, self._last_meta)
                if isinstance(message, list):
                    self._handle_batch(message, related_request_id)
                    continue
                meta = message.fields.get("_meta")
                if meta and meta is not self._last_meta and meta[0] == "{" and len(meta) < MAX_MEMOIZED_LENGTH:
                    self._last_meta = meta
                if message.method is None:
                    self._handle_response(message.id, message)
                elif message.id is None:
                    self._handle_notification(message, related_request_id)
                elif message.id in self.incoming_requests or len(self.incoming_requests) >= MAX_IN_FLIGHT:
                    self._handle_malformed(line, self._make_admission_error(message.id))
                else:
                    self._on_request(message, related_request_id)
            except MalformedMessageError as error:
                self._handle_malformed(line, error)
            except Exception as error:  # one message must not affect those that follow
                self._record_discarded(f"a message that could not be used: {self.runtime.to_proxy_error(error)}")

    def _make_admission_error(self, id: RawJSON) -> MalformedMessageError:
        """Return the error for a request whose `id` is in use, or that exceeds `MAX_IN_FLIGHT`."""
        if id in self.incoming_requests:  # an error with that id would pass for the response to the first request
            reason = f"a request whose id, {from_raw(id[:100])}, is still open"
            return MalformedMessageError(reason, INVALID_REQUEST, None, False)
        return MalformedMessageError(f"past the limit of {MAX_IN_FLIGHT} open requests", INVALID_REQUEST, id, False)

    def _pop_outgoing(self, id: RawJSON | None) -> PendingRequest | None:
        """Remove and return an outgoing request, without ending it or telling the peer. None if `id` is not open."""
        request = self.outgoing_requests.pop(id or "", None)
        if request:
            request.target = None
            if request.state is RequestState.SENT:
                request.state = RequestState.ROUTING
        return request

    def _handle_response(self, id: RawJSON | None, response: Message) -> None:
        """Match a response to its request. An exception from handling it becomes that request's error."""
        request = self._pop_outgoing(id)
        if not request and id:  # the official clients also accept an id that has changed its type
            request = self._pop_outgoing(id.strip('"').removesuffix(".0"))
        if not request:
            self._on_unmatched_response(id, response)
            return
        try:
            # Later steps treat `_meta` as an object, so one of another type is removed.
            if "_meta" in response.fields and response.fields["_meta"][0] != "{":
                response.set_field("_meta", None)
            self._on_response(request, response)
        except Exception as error:
            request.set_error(self.runtime.to_proxy_error(error))

    def _handle_batch(self, texts: list[RawJSON], related_request_id: RawJSON | None) -> None:
        """Handle each message of a batch. Their responses are sent together, once all are known."""
        if self._current_batch or not self.accepts_batches:
            reason = f"a batch, which only protocol version {BATCH_VERSION} has"
            raise MalformedMessageError(reason, INVALID_REQUEST, None, False)
        batch = BatchResponse()
        self._current_batch = batch
        self.messages_received([text.encode(RAW_ENCODING) for text in texts], related_request_id)
        self._current_batch = None
        self._send_response(None, None, batch)

    def _reserve_batch_slot(self) -> BatchResponse | None:
        """Return the batch that is being read, if any, with a slot reserved for one more response."""
        if self._current_batch:
            return self._current_batch.reserve_slot()
        return None

    def _handle_notification(self, message: Message, related_request_id: RawJSON | None) -> None:
        """Apply a cancellation or progress, and pass any other notification to the subclass."""
        cancelled_id = message.fields.get("requestId", "")
        if message.method == NOTIFY_CANCELLED and cancelled_id in self.incoming_requests:
            self.cancel_incoming(self.incoming_requests[cancelled_id], message.fields.get("reason"))
        elif message.method == NOTIFY_PROGRESS:
            self._forward_progress(message)
        else:
            self._on_notification(message, related_request_id)

    def _forward_progress(self, message: Message) -> None:
        """Send progress to the origin of its request, under the token that the origin chose."""
        request = self._find_request_for_progress(message)
        if not request:
            was_cancelled = message.fields.get("progressToken") in self._cancelled_ids
            self._record_discarded("" if was_cancelled else "progress of no open request")
        elif request.origin and request.progress_token and request.id:
            validate_params(message)
            message.set_field("progressToken", request.progress_token)
            progress = float(message.fields["progress"])
            # Progress must increase, but a modern server counts from the start in each input round.
            if progress > request.last_progress or not request.round_count:
                request.last_progress = progress
                request.origin.notify(message, request.id)

    def _handle_malformed(self, line: bytes, error: MalformedMessageError) -> None:
        """Fail the request that an invalid line was meant to answer, or else reject the line."""
        is_oversized = isinstance(line, TruncatedMessage)
        reason = format_size_error(self.runtime.max_message_bytes) if is_oversized else f"the message is {error}"
        # JavaScript serializes an undefined result as an envelope with no payload.
        is_empty_response = error.id in self.outgoing_requests and b'"jsonrpc"' in line and b'"method"' not in line
        if error.is_response or is_empty_response:
            failure = self.make_error(f"the request was handled, but its response cannot be forwarded: {reason}")
            self._handle_response(error.id, ErrorResponse(failure))
            if is_oversized and not error.id:  # the id was in the discarded part, so it may be any request's
                for request in list(self.outgoing_requests.values()):
                    request.set_error(failure)
        elif line.strip():
            self._on_malformed(line, MalformedMessageError(reason, error.code, error.id, False))
        else:
            self._record_discarded("")

    def make_error(self, reason: str) -> ProxyError:
        """Return an error that names the peer."""
        return ProxyError(f"{self.name}: {reason}")

    def _record_discarded(self, description: str) -> None:
        """Count a useless message, and log it if it has a `description`. A flood of them is read slowly."""
        self._discarded_count += 1
        count = self._discarded_count
        if description and (count <= MAX_DISCARDS_LOGGED or count.bit_count() == 1):
            self._log(f"skipped {description}")
        if count % 250 == 0:
            self.runtime.throttle_current_reader(0.02)

    def _log(self, text: str) -> None:
        """Write `text` about the peer to stderr."""
        self.runtime.logger.trace(self.name, text)

    # Sending.

    def send_request(
        self, request: PendingRequest, context_meta: RawJSON = "", related_request_id: RawJSON | None = None
    ) -> None:
        """Send a request under a new id, which is also its progress token if the sender asked for progress.

        The `_meta` in `request.params` is replaced by one made of `context_meta`, `request.extra_meta` and the token.

        Args:
            context_meta: JSON members without braces: the client context, for a modern server.
            related_request_id: The peer's request that caused this one. Over HTTP it selects the response stream.
        """
        self._last_request_id += 1
        id = str(self._last_request_id)
        request.state = RequestState.SENT
        request.target = self
        request.target_id = id
        self.outgoing_requests[id] = request
        params = request.params
        meta = context_meta
        if request.extra_meta or request.progress_token:
            token_member = request.progress_token and f'"progressToken":{id}'
            meta = ",".join(filter(None, (context_meta, request.extra_meta, token_member)))
        if meta:
            params["_meta"] = f"{{{meta}}}"
        elif "_meta" in params:
            del params["_meta"]
        method = request.method
        self._send(serialize_request(id, method, join_object(params)), related_request_id, False, id, method, params)

    def cancel_outgoing(self, request: PendingRequest, reason: RawJSON | None) -> None:
        """Tell the peer to stop working on a request. Only `PendingRequest.cancel` calls this."""
        self._pop_outgoing(request.target_id)
        self._cancelled_ids.append(request.target_id)
        # The specification forbids cancelling `initialize`, and the peer of server/discover may be a legacy server.
        if request.method in HANDSHAKE_METHODS:
            return
        params = {"requestId": request.target_id}
        if reason and reason[0] == '"':
            params["reason"] = reason
        self.notify(make_notification(NOTIFY_CANCELLED, params))

    def notify(self, message: Message, related_request_id: RawJSON | None = None) -> None:
        """Send a notification."""
        text = serialize_request(None, message.method or "", message.serialize_payload())
        self._send(text, related_request_id, False, None, message.method, message.fields)

    def register_incoming(self, request: PendingRequest) -> None:
        """Take on the duty to respond to a request."""
        self.incoming_requests[request.id or ""] = request
        if self._current_batch:
            request.batch = self._current_batch.reserve_slot()

    def respond(self, request: Any, response: Message | None) -> None:
        """End an incoming request, with no response if it was cancelled. Every one ends here."""
        if request.id in self.incoming_requests:
            self._send_response(request.id, response, request.batch)
            del self.incoming_requests[request.id]

    def cancel_incoming(self, request: PendingRequest, reason: RawJSON | None = None) -> None:
        """End an incoming request with no response."""
        request.cancel(reason)
        self.respond(request, None)

    def _send_response(self, id: RawJSON | None, response: Message | None, batch: BatchResponse | None = None) -> None:
        """Send a response, or add it to its `batch`. With None, only end the request's exchange.

        A response that rewriting has made too large is replaced by an error.
        """
        text = serialize_response(id, response) if response else ""
        size = len(text) + batch.size if batch else len(text)
        max_bytes = self.runtime.max_message_bytes
        if size > max_bytes + RESPONSE_GROWTH_BYTES:
            text = serialize_response(id, ErrorResponse(ProxyError(format_size_error(max_bytes))))
        if not batch:
            self._send(text, id, True)
        elif batch.add(id, text):
            self._send(join_array(batch.responses) if batch.responses else "", batch.related_request_id, True)

    def _fail_pending_requests(self, error: ProxyError) -> None:
        """Fail every outgoing request and cancel every incoming one, as the connection has ended."""
        # Removing these first means that no cancellation is sent for them. They fail last, so that a server's input
        # requests have ended by then and are not moved to another request.
        outgoing_requests = list(map(self._pop_outgoing, list(self.outgoing_requests)))
        for request in list(self.incoming_requests.values()):
            self.cancel_incoming(request)
        for outgoing_request in filter(None, outgoing_requests):
            outgoing_request.set_error(error)

    def _trace(self, direction: str, text: RawJSON) -> None:
        logger = self.runtime.logger
        logger.trace(self.name, f"{direction} {logger.redact(from_raw(text[:100_000]))[:2000]}")

    def _send_traced(self, text: RawJSON, *details: Any) -> None:
        if text:
            self._trace("->", text)
        self.transport.send(text, *details)


# ======================================================================================================================
# Servers: a server's protocol era, lists and lifecycle.
#
# `ServerConnection` is one connection to a server. It hides the server's era: requests go in, and responses come out,
# in the era of the host that made them. `UpstreamServer` outlives its connections: it starts the server when it is
# needed, restarts it after a failure, stops it when it is idle, and keeps its four lists in `ListState` objects.
# ======================================================================================================================

DISCOVER_TIMEOUT = 2  # seconds of silence after server/discover, before initialize is tried as well
HTTP_DISCOVER_TIMEOUT = 10  # the same over HTTP, where silence is rarely a sign of a legacy server
SESSION_PROBE_TIMEOUT = 5  # seconds to learn whether an HTTP session is still valid
ORPHAN_ERROR_DELAY = 5  # seconds before an error with no id, which followed a notification, fails a request
LIVENESS_TIMEOUT = 30  # seconds for a server to send anything after a cancellation
ROOTS_RESPONSE_TIMEOUT = 5  # seconds that a new process's first requests wait for the host's roots
ROOTS_SETTLE_SECONDS = 0.25  # that they then wait for the server to apply the roots, which it does not acknowledge
DEFERRED_INPUT_TIMEOUT = 2  # seconds after which an input request that may be blocking a server's start is refused
BACKOFF_RESET_SECONDS = 30  # of running, after which earlier failures no longer count
MIN_SESSION_AGE_SECONDS = 5  # a younger session that rejects an internal request is kept, to prevent a reconnect loop
UNRESPONSIVE_LIST_TIMEOUT = 3  # seconds to wait for a server that hung or failed last time
CACHE_REFRESH_SECONDS = 86400  # after which a lazy server is started to be listed again
DEFAULT_LIST_TTL = 1.0  # seconds that a list without ttlMs is fresh, unless the server answers a request meanwhile
MAX_INPUT_ROUNDS = 20  # in one request
MAX_PENDING_INPUT_REQUESTS = 100  # from one server
MAX_TRACKED_TASKS = 10_000
MAX_LIST_PAGES = 10_000
MAX_LIST_BYTES = 64_000_000  # in all pages of one list
# JSON-RPC codes with which some HTTP servers report an unknown session, under status 200.
SUSPECT_SESSION_CODES = (-32000, -32001, -32002, INVALID_REQUEST)

Topic = tuple[str, str]  # what can be subscribed to: a member of a listen filter, and a URI or a task id
RequestSender = Callable[[str, RawObject], Coroutine[Any, Any, Message]]  # takes a method and its params


class ServerInfo:
    """What a server declared in its handshake. Immutable.

    Attributes:
        fields: The raw values, in the form that `ListCache` stores.
        protocol_version: The negotiated version; "" if neither a handshake nor the cache has given one.
        capabilities: Decoded, by name. One that was declared as null is absent.
        has_tasks: Whether it declares tasks, by the legacy capability or by the modern extension.
    """

    def __init__(self, fields: RawObject) -> None:
        """`fields` may have "revision", "capabilities" and "instructions"; none if nothing is known yet."""
        self.fields = fields
        self.protocol_version = decode_json_string(fields.get("revision")) or ""
        self.instructions = decode_json_string(fields.get("instructions")) or ""
        declared = split_object(fields.get("capabilities"))
        self.capabilities = {key: decode_json(raw) for key, raw in declared.items() if raw != "null"}
        self.has_tasks = "tasks" in self.capabilities or TASKS_EXTENSION in split_object(declared.get("extensions"))

    def declares_list_changed(self, kind: ListKind) -> bool:
        """Return whether the server says that it announces changes to a list."""
        return bool(get_nested(self.capabilities, kind.capability, "listChanged"))

    def supports_completions(self) -> bool:
        """Return whether completion/complete may be sent."""
        is_implied = not has_feature(self.protocol_version, Feature.COMPLETIONS_CAPABILITY)
        return is_implied or "completions" in self.capabilities

    def has_bearer_task_ids(self) -> bool:
        """Return whether a task belongs to whoever knows its id, as in the modern era, which has no sessions."""
        return self.protocol_version == MODERN_VERSION


async def fetch_all_pages(send: RequestSender, method: str, result_key: str) -> tuple[list[RawJSON], float | None]:
    """Request every page of the list `method`.

    A cursor that repeats ends the list, as does an empty one from a legacy server.

    Returns:
        The `result_key` array of each page, unvalidated; and the shortest ttlMs in seconds, or None if no page has one.

    Raises:
        ProxyError: A page failed, with the server's error code; or the list exceeds `MAX_LIST_PAGES` or
            `MAX_LIST_BYTES`.
    """
    pages: list[RawJSON] = []
    ttls: list[float] = []
    seen_cursors: set[str] = set()
    params: RawObject = {}
    size = 0
    while len(pages) < MAX_LIST_PAGES and size < MAX_LIST_BYTES:
        response = await send(method, params)
        fields = response.raise_for_error().fields
        pages.append(fields.get(result_key, "[]"))
        size += len(pages[-1])
        ttl_ms = decode_json(fields.get("ttlMs"))
        if isinstance(ttl_ms, NUMBER_TYPES):
            ttls.append(min(max(ttl_ms, 0), 1e12) / 1000)
        cursor = decode_json_string(fields.get("nextCursor"))
        is_legacy_end = cursor == "" and "resultType" not in fields
        if cursor is None or is_legacy_end or cursor in seen_cursors:
            return pages, min(ttls, default=None)
        seen_cursors.add(cursor)
        params = {"cursor": fields["nextCursor"]}
    raise ProxyError(f"the list exceeds the limit of {MAX_LIST_PAGES:,} pages or {MAX_LIST_BYTES // 1_000_000} MB")


# --- Era negotiation --------------------------------------------------------------------------------------------------

Handshake = tuple[str, RawObject]  # the protocol version, and the server's result


class UnsupportedVersionError(ProxyError):
    """A server has named its protocol versions, and mcproxy has none of them."""


async def negotiate_protocol(send: RequestSender, context: ClientContext, discover_timeout: float | None) -> Handshake:
    """Try the handshakes of both eras; the first to succeed decides. Raises the most informative `ProxyError`.

    With a `discover_timeout`, server/discover goes first, and initialize follows an error or that many seconds of
    silence. Without one, initialize goes first, and server/discover follows an error.

    A silent first attempt stays open, so a modern server that is slow to start can still succeed. There is no overall
    timeout; the caller applies one.
    """
    handshakes = [functools.partial(_send_initialize, send, context), functools.partial(_send_discover, send)]
    if discover_timeout:
        handshakes.reverse()
    attempts = [asyncio.create_task(handshakes[0]())]
    errors = []
    try:
        await asyncio.wait(attempts, timeout=discover_timeout)
        if not attempts[0].done() or attempts[0].exception():
            attempts.append(asyncio.create_task(handshakes[1]()))
        for attempt in asyncio.as_completed(attempts):
            try:
                return await attempt
            except ProxyError as error:
                errors.append(error)
    finally:
        for task in attempts:
            if not task.cancel() and not task.cancelled():
                task.exception()  # marks it as retrieved
    # "Method not found" says only that the server is of the other era, so any other error ranks above it.
    raise max(errors, key=lambda error: (isinstance(error, UnsupportedVersionError), error.code != METHOD_NOT_FOUND))


async def _send_discover(send: RequestSender) -> Handshake:
    """Perform the modern handshake. Raises `UnsupportedVersionError`, or `ProxyError` for any other failure."""
    for _ in range(2):  # the specification has a client retry with a version that the error lists
        response = await send("server/discover", {})
        raw_versions = response.fields.get("supportedVersions") or get_raw(response.fields.get("data"), "supported")
        versions = decode_json(raw_versions)
        if not is_string_list(versions):
            response.raise_for_error()
            raise ProxyError("the result of server/discover names no versions", METHOD_NOT_FOUND)
        if MODERN_VERSION not in versions:
            message = f"the server speaks only protocol {', '.join(versions)}; upgrade the server or mcproxy"
            raise UnsupportedVersionError(message)
        if response.payload_key == "result":
            break
    return MODERN_VERSION, response.raise_for_error().fields


async def _send_initialize(send: RequestSender, context: ClientContext) -> Handshake:
    """Perform the legacy handshake. Raises `UnsupportedVersionError`, or `ProxyError` for any other failure."""
    response = await send("initialize", context.build_initialize_params())
    fields = response.raise_for_error().fields
    version = decode_json_string(fields.get("protocolVersion")) or ""
    if version not in (*LEGACY_VERSIONS, "2024-10-07"):  # early SDKs state the latter, which is the same on the wire
        message = f"the server speaks protocol {version}, which mcproxy does not know; upgrade one of them"
        raise UnsupportedVersionError(message)
    return version, fields


# --- One connection ---------------------------------------------------------------------------------------------------
#
# `ServerConnection` owns an `InputRoundDriver` and, after the handshake, an `UpstreamSubscriptions`, which has a
# `ListenStream` for each modern subscription. They send through `ServerConnection.forward`, and all end with the
# connection. What must survive a restart is kept by `UpstreamServer`.


class InputRoundDriver:
    """Runs the rounds of a request that a server answers with input requests: asks the host, then resends it.

    It is used when the host cannot run the rounds itself, being of the other era, or when mcproxy must see them.

    The host's request stays open throughout, and each resend has a new id at the server.

    Attributes:
        suspended_requests: The requests that are in a round. They are not in `outgoing_requests`, so the connection
            reads this to count them as work and to fail them when it closes. It is unrelated to `SuspendedRequests`.
    """

    def __init__(
        self,
        runtime: Runtime,
        server_name: str,
        ask_host: Callable[[PendingRequest, PendingRequest], None],
        resend: Callable[[PendingRequest], None],
        on_round_done: Callable[[], None],
    ) -> None:
        """`ask_host` takes an input request and the request that caused it."""
        self.suspended_requests: set[PendingRequest] = set()
        self._runtime = runtime
        self._server_name = server_name
        self._ask_host = ask_host
        self._resend = resend
        self._on_round_done = on_round_done

    def start_input_round(self, request: PendingRequest, result: Message) -> None:
        """Handle a modern server's input_required `result`."""
        self._suspend(request, self._run_input_round, result)

    def start_url_round(self, request: PendingRequest, error: Message) -> None:
        """Turn a legacy server's URL elicitation `error`, which the modern era lacks, into a round of input requests.

        `error` must hold at least one elicitation. Raises `ProxyError` with `MISSING_CAPABILITY` if the host has not
        declared the capability for the first.
        """
        first_elicitation = split_array(get_raw(error.fields["data"], "elicitations"))[0]
        missing = request.client_context.get_missing_capability(ELICIT, split_object(first_elicitation))
        if missing:
            message = f'server "{self._server_name}": {decode_json_string(error.fields["message"])}'
            data = {**decode_json(error.fields["data"]), "requiredCapabilities": missing}
            raise ProxyError(message, MISSING_CAPABILITY, data)
        self._suspend(request, self._run_url_round, error)

    def _suspend(
        self,
        request: PendingRequest,
        run_round: Callable[[PendingRequest, Message], Coroutine[Any, Any, None]],
        response: Message,
    ) -> None:
        """Run one round as the request's task. Raises `UpstreamError` beyond `MAX_INPUT_ROUNDS`."""

        def on_task_done(task: object) -> None:
            self.suspended_requests.discard(request)
            self._on_round_done()

        request.round_count += 1
        if request.round_count > MAX_INPUT_ROUNDS:
            reason = f"input is still required after {MAX_INPUT_ROUNDS} rounds, so the request was stopped"
            raise UpstreamError(self._server_name, reason)
        self.suspended_requests.add(request)
        request.run_task(self._runtime, run_round(request, response)).add_done_callback(on_task_done)

    async def _run_input_round(self, request: PendingRequest, result: Message) -> None:
        """Obtain the inputs that `result` asks for, and resend the request with them and with the server's state."""
        input_requests = split_object(result.fields.get("inputRequests"))
        responses = await self._request_inputs(request, map(split_object, input_requests.values()))
        if not input_requests:  # the server only wants to be polled
            await asyncio.sleep(min(0.05 * request.round_count, 0.25))
        params = {key: value for key, value in request.params.items() if key not in ("inputResponses", "requestState")}
        if responses:
            payloads = map(Message.serialize_payload, responses)
            params["inputResponses"] = join_object(dict(zip(input_requests, payloads, strict=True)))
        if "requestState" in result.fields:
            params["requestState"] = result.fields["requestState"]
        request.params = params
        self._resend(request)

    async def _run_url_round(self, request: PendingRequest, error: Message) -> None:
        """Have the user open each URL, and resend the request. If one is declined, the host gets `error`."""
        elicitations = split_array(get_raw(error.fields["data"], "elicitations"))
        input_requests = [{"method": encode_json(ELICIT), "params": params} for params in elicitations]
        responses = await self._request_inputs(request, input_requests)
        if all(response.fields.get("action") == '"accept"' for response in responses):
            self._resend(request)
        else:
            request.set_response(error)

    async def _request_inputs(self, request: PendingRequest, input_requests: Iterable[RawObject]) -> list[Message]:
        """Return the host's responses, in order. Raises `UpstreamError` as soon as one fails."""
        try:
            return await gather_or_cancel(self._request_input(request, each) for each in input_requests)
        except ProxyError as error:
            reason = self._runtime.logger.redact(f"the host did not provide the required input: {error}")
            raise UpstreamError(self._server_name, reason) from None

    async def _request_input(self, request: PendingRequest, input_request: RawObject) -> Message:
        method = decode_json_string(input_request.get("method")) or ""
        if method not in INPUT_REQUEST_CAPABILITIES:
            raise ProxyError(f"{method[:80]} is not an input request")
        params = split_object(input_request.get("params"))
        response = await send_and_wait(method, params, request.client_context, lambda new: self._ask_host(new, request))
        return response.raise_for_error()


class ListenStream:
    """One subscriptions/listen request to a modern server, reopened whenever it ends."""

    ACKNOWLEDGEMENT_TIMEOUT = 1  # seconds

    def __init__(self, runtime: Runtime, subscription_filter: Mapping[str, object], context: ClientContext) -> None:
        self.request: PendingRequest | None = None  # the current one
        self.is_acknowledged = False
        self._filter = encode_json(subscription_filter)
        self._context = context
        self._first_outcome: asyncio.Future[Message] = runtime.loop.create_future()

    async def run(self, forward: Callable[[PendingRequest], None]) -> None:
        """Keep the stream open until this is cancelled, or the server refuses the request itself."""

        def send(request: PendingRequest) -> None:
            self.request = request
            forward(request)

        backoff = Backoff(0.5, 30)
        while True:
            started_at = time.monotonic()
            response = make_result()
            try:
                response = await send_and_wait(LISTEN, {"notifications": self._filter}, self._context, send)
            finally:
                self.is_acknowledged = False
                self._set_first_outcome(response)
            if decode_json(response.fields.get("code")) in (METHOD_NOT_FOUND, INVALID_PARAMS):
                return
            if time.monotonic() - started_at > BACKOFF_RESET_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.next_delay())

    def acknowledge(self, notification: Message) -> None:
        """Record the server's acknowledgement."""
        self.is_acknowledged = True
        self._set_first_outcome(notification)

    async def wait_for_outcome(self) -> Message | None:
        """Return the first acknowledgement or the response that ended the stream; None if neither comes in time."""
        await asyncio.wait([self._first_outcome], timeout=self.ACKNOWLEDGEMENT_TIMEOUT)
        return self._first_outcome.result() if self._first_outcome.done() else None

    def _set_first_outcome(self, message: Message) -> None:
        if not self._first_outcome.done():
            self._first_outcome.set_result(message)


class UpstreamSubscriptions:
    """One connection's subscriptions: requests in the legacy era, and a listen stream for each in the modern one.

    The topic None stands for changes to the lists.
    """

    def __init__(
        self, runtime: Runtime, info: ServerInfo, context: ClientContext, forward: Callable[[PendingRequest], None]
    ) -> None:
        self._runtime = runtime
        self._info = info
        self._context = context
        self._forward = forward
        self._is_modern = info.protocol_version == MODERN_VERSION
        self._is_closed = False
        self._subscribe_tasks: dict[Topic | None, asyncio.Task[None]] = {}  # each ends when the server has agreed
        self._streams: dict[Topic | None, tuple[ListenStream, asyncio.Task[None]]] = {}

    async def subscribe(self, topic: Topic | None) -> None:
        """Subscribe, or raise `ProxyError`. Concurrent callers share one request, which none of them can cancel.

        It returns at once for a topic that is already subscribed, and tries again for one that failed. Subscribers are
        not counted here: one `unsubscribe` ends the subscription for all.
        """
        task = self._subscribe_tasks.get(topic)
        if not task or (task.done() and task.exception()):
            self._cancel_tasks(topic)
            task = self._runtime.create_task(self._open_subscription(topic))
            self._subscribe_tasks[topic] = task
        await asyncio.shield(task)

    def unsubscribe(self, topic: Topic) -> None:
        """End a subscription."""
        self._cancel_tasks(topic)
        if not self._is_modern and topic[0] == FILTER_RESOURCE_URIS:
            params = encode_fields(uri=topic[1])
            self._forward(make_internal_request("resources/unsubscribe", params, self._context, lambda response: None))

    def is_listening_to_lists(self) -> bool:
        """Return whether a modern server's stream for list changes is open."""
        return None in self._streams and self._streams[None][0].is_acknowledged

    def acknowledge(self, notification: Message) -> bool:
        """Apply an acknowledgement. Return False if it belongs to no stream that awaits one."""
        subscription_id = get_raw(notification.fields.get("_meta"), META_SUBSCRIPTION_ID)
        for stream, _ in reversed(self._streams.values()):
            if stream.request and stream.request.target_id == subscription_id and not stream.is_acknowledged:
                stream.acknowledge(notification)
                return True
        return False

    def close(self) -> None:
        """Stop reopening streams. Call this after the connection's requests have been failed."""
        self._is_closed = True
        for _, task in self._streams.values():
            self._runtime.loop.call_soon(task.cancel)  # after the task has passed that failure on

    async def _open_subscription(self, topic: Topic | None) -> None:
        """Subscribe in the server's era, and return once it has agreed. Raises `ProxyError` if it refuses.

        A modern server that does not acknowledge within `ACKNOWLEDGEMENT_TIMEOUT` is taken to have agreed. A legacy
        server sends list changes and task updates without being asked, so those topics need no request.
        """
        if self._is_closed:  # nothing would cancel a stream that is opened now
            raise ProxyError("the server stopped before the subscription was made; retry later")
        if not self._is_modern:
            if topic and topic[0] == FILTER_RESOURCE_URIS:
                params = encode_fields(uri=topic[1])
                response = await send_and_wait("resources/subscribe", params, self._context, self._forward)
                response.raise_for_error()
            return
        subscription_filter: dict[str, object] = {
            kind.filter_key: True for kind in LIST_KINDS if self._info.declares_list_changed(kind)
        }
        if topic:
            subscription_filter = {topic[0]: [topic[1]]}
        if not subscription_filter:
            return
        context = TASKS_CLIENT_CONTEXT if FILTER_TASK_IDS in subscription_filter else self._context
        stream = ListenStream(self._runtime, subscription_filter, context)
        self._streams[topic] = (stream, self._runtime.create_task(stream.run(self._forward)))
        outcome = await stream.wait_for_outcome()
        if topic and outcome:
            accepted = outcome.raise_for_error().fields.get("notifications")
            if not split_array(get_raw(accepted, topic[0])):
                raise ProxyError(f"the server does not offer updates for {topic[1]}", INVALID_PARAMS)

    def _cancel_tasks(self, topic: Topic | None) -> None:
        """Stop opening a subscription, and close its listen stream."""
        if topic in self._subscribe_tasks:
            self._subscribe_tasks.pop(topic).cancel()
        if topic in self._streams:
            self._streams.pop(topic)[1].cancel()


class ServerMessage(NamedTuple):
    """A notification or an input request from a server, with what is known of its cause."""

    connection: ServerConnection
    message: Message
    parent_request: PendingRequest | None  # the host's request that caused it, if the transport or the era tells


class ConnectionListener(Protocol):
    """What a `ServerConnection` reports to.

    Calls are synchronous, on the loop. A connection that has been replaced keeps reporting while it drains, so an
    implementation must check which one is calling before it changes the server's state.
    """

    def on_input_request(self, source: ServerMessage, input_request: PendingRequest) -> None:
        """The server needs input from a host. May raise `ProxyError`, which becomes the response."""

    def on_notification(self, source: ServerMessage) -> bool:
        """The server has sent a notification for hosts. Return whether any host received it."""

    def on_lists_changed(self, kinds: Iterable[ListKind], is_announced: bool) -> None:
        """These lists have changed or, unless `is_announced`, may have."""

    def on_activity(self) -> None:
        """A request or a task has ended, so the server may be idle."""

    def on_hold_released(self) -> None:
        """The connection accepts hosts' requests again."""

    def on_session_expired(self, connection: ServerConnection) -> None:
        """A remote server needs a new handshake."""

    def on_connection_lost(self, connection: ServerConnection, reason: str) -> None:
        """The server is gone."""

    def on_process_restarted(self, connection: ServerConnection) -> None:
        """Another proxy has restarted the shared process. The listener must end `connection`."""

    def on_connection_closing(self, close_task: asyncio.Task[None]) -> None:
        """A transport has started to close."""

    def retry_request(self, request: PendingRequest) -> None:
        """A host's request certainly did not run, and is to be routed again."""


class ServerConnection(JSONRPCConnection):
    """One connection to a server: its handshake, its era, and its timeouts.

    A response goes from `_on_response` to its request's callback, or to `InputRoundDriver` if the server needs input
    first. Anything that the server initiates goes to the `ConnectionListener`.

    Attributes:
        is_draining: Whether it has been replaced, and closes when its requests in flight have ended.
        disconnect_reason: Why the server is gone, or "" if it is not, or if mcproxy closed the connection.
        host_ids: Two are enough for `SharedServer`, which asks only whether exactly one host has used the connection.
        active_tasks: The server's unfinished tasks, by its own task id. They prevent an idle stop.
        open_task_requests: The hosts' requests that may have created a legacy task whose id is not known. One that is
            cancelled, or that fails without the server's response, stays here.
        roots: The last roots that the server was given; None if it has been given none.
        hold_timer: While it is set, `Forwarder` sends only list requests; see `_hold_requests`.
    """

    def __init__(
        self,
        runtime: Runtime,
        config: ServerConfig,
        transport: Transport,
        context: ClientContext,
        listener: ConnectionListener,
    ) -> None:
        self.info = ServerInfo({})  # until the handshake
        self.subscriptions: UpstreamSubscriptions | None = None  # likewise
        self.is_modern = False
        self.is_draining = False
        self.disconnect_reason = ""
        self.response_count = 0  # results for hosts' requests; each may have changed a list, see `ListState.is_stale`
        self.host_ids: set[int] = set()  # of the first two hosts that have sent more than list requests
        self.active_tasks = BoundedDict[RawJSON, PendingRequest](MAX_TRACKED_TASKS)  # with the request that made each
        self.open_task_requests = BoundedDict[PendingRequest, None](MAX_TRACKED_TASKS)
        self.roots: RawJSON | None = None  # that a legacy server was given
        self.hold_timer: asyncio.TimerHandle | None = None  # while hosts' requests must wait for roots
        self._config = config
        self._context = context.with_log_level(None)
        self._listener = listener
        self._log_level: str | None = None
        self._opened_at = time.monotonic()
        self._last_discarded_line = ""
        self._has_roots_response = False
        self._liveness_task: asyncio.Task[None] | None = None
        self._input_rounds = InputRoundDriver(
            runtime, config.name, self._ask_host, self.forward, self._on_request_ended
        )
        # See `_on_unmatched_response`.
        self._orphan_errors: list[Message] = []
        self._orphan_candidates: list[PendingRequest] = []
        self._last_response_id: RawJSON = "0"
        self._request_id_at_last_notification = -1
        super().__init__(runtime, config.name, transport)

    async def open(self, discovers_first: bool) -> None:
        """Perform the handshake. Raises `ProxyError`.

        With `discovers_first`, the modern handshake is tried before the legacy one. After a failure the connection is
        not closed; that is left to the caller.
        """
        discover_timeout = HTTP_DISCOVER_TIMEOUT if self.transport.is_request_scoped else DISCOVER_TIMEOUT
        version, result = await negotiate_protocol(
            self.request, self._context, discover_timeout if discovers_first else None
        )
        fields: RawObject = {key: result[key] for key in ("capabilities", "instructions") if key in result}
        self.info = ServerInfo({**fields, "revision": encode_json(version)})
        self.is_modern = version == MODERN_VERSION
        self.subscriptions = UpstreamSubscriptions(self.runtime, self.info, self._context, self.forward)
        self._opened_at = time.monotonic()
        if not self.is_modern:
            self.transport.set_protocol_version(version)
            self.notify(make_notification(NOTIFY_INITIALIZED))

    def set_config(self, config: ServerConfig) -> None:
        """Apply the keys that can change while the server runs."""
        self._config = config

    def announces_changes(self, kind: ListKind) -> bool:
        """Return whether a change to a list would be announced and received right now."""
        if not self.info.declares_list_changed(kind):
            return False
        if self.is_modern and self.subscriptions:
            return self.subscriptions.is_listening_to_lists()
        return self.transport.has_notification_channel()

    def iter_host_requests(self) -> Iterator[PendingRequest]:
        """Yield the hosts' unfinished requests: those at the server, oldest first, then those in an input round."""
        requests = itertools.chain(self.outgoing_requests.values(), self._input_rounds.suspended_requests)
        return (request for request in requests if request.origin)

    def describe_unparsed_output(self) -> str:
        """Return what the server last wrote that was not a message, as a suffix for an error; or ""."""
        partial_line = self.transport.peek_partial_line().decode(errors="replace")
        output = truncate(self.runtime.logger.redact(f"{self._last_discarded_line} {partial_line}"), 400)
        if not output:
            return ""
        return f"stdout must carry one JSON message on each line, ended by a newline, but had: {output}"

    def make_error(self, reason: str, stderr_tail: Sequence[str] = ()) -> UpstreamError:
        """Return an error that names this server, with secrets redacted."""
        return UpstreamError(self.name, self.runtime.logger.redact(reason), stderr_tail=stderr_tail)

    def _log(self, text: str) -> None:
        """Also write `text` to the server's history."""
        self.runtime.logger.log(self.name, text)

    # Requests to the server.

    async def request(self, method: str, params: RawObject) -> Message:
        """Make an internal request and return its response, which may be an error."""
        return await send_and_wait(method, params, self._context, self.forward)

    def forward(self, request: PendingRequest) -> None:
        """Send a request in the server's era, and start its timeout. Raises `ProxyError` if it cannot be translated.

        If the connection is closed or overloaded, the request ends with an error instead.

        Only a host's request is translated and gets "callTimeoutSeconds". The caller of an internal request sets its
        own timeout.
        """
        transport = self.transport
        is_backlogged = transport.write_buffer_size > 2 * self.runtime.max_message_bytes
        if transport.is_closed or is_backlogged or len(self.outgoing_requests) >= MAX_IN_FLIGHT:
            request.set_error(self.make_error(f"request not sent: {self._describe_overload()}; retry later"))
            return
        context = request.client_context
        if request.origin:
            if context.is_modern is not self.is_modern:
                self._translate_request(request)
            if request.host_id not in self.host_ids and len(self.host_ids) < 2 and request.method not in LIST_METHODS:
                self.host_ids.add(request.host_id)
            if "task" in request.params:
                self.open_task_requests.put(request, None)
            if self._config.call_timeout_seconds:
                self._reset_timeout(request)
        # server/discover is a modern request, and is sent before the era is known.
        if self.is_modern or request.method == "server/discover":
            self.send_request(request, context.request_meta)
        else:
            self.send_request(request)

    def set_log_level(self, log_level: str) -> None:
        """Set a legacy server's log level. A modern request carries its own."""
        if not self.is_modern and "logging" in self.info.capabilities and log_level != self._log_level:
            self._log_level = log_level
            params = encode_fields(level=log_level)
            self.forward(make_internal_request("logging/setLevel", params, self._context, lambda response: None))

    def forward_notification(self, message: Message) -> None:
        """Send a legacy host's notification. The modern era has none."""
        if not self.is_modern and self.transport.write_buffer_size < WRITE_HIGH_WATER_BYTES:
            self.notify(message)

    def notify(self, message: Message, related_request_id: RawJSON | None = None) -> None:
        self._request_id_at_last_notification = self._last_request_id
        super().notify(message, related_request_id)

    def cancel_outgoing(self, request: PendingRequest, reason: RawJSON | None) -> None:
        super().cancel_outgoing(request, reason)
        is_check_open = self._liveness_task and not self._has_received_data
        if request.origin and self._config.command and not is_check_open:
            self._start_liveness_check()
        self._on_request_ended()

    def _describe_overload(self) -> str:
        """Return which limit keeps `forward` from sending a request."""
        if self.transport.is_closed:
            return "the server has stopped"
        if len(self.outgoing_requests) >= MAX_IN_FLIGHT:
            return f"{len(self.outgoing_requests)} requests in flight (limit {MAX_IN_FLIGHT})"
        return f"the server has not read {self.transport.write_buffer_size} bytes of earlier requests"

    def _translate_request(self, request: PendingRequest) -> None:
        """Adapt a host's request to the other era."""
        if request.method.startswith("tasks/"):
            raise UpstreamError(self.name, "tasks do not cross between protocol eras", METHOD_NOT_FOUND)
        request.params.pop("task", None)
        if not self.is_modern and ("requestState" in request.params or "inputResponses" in request.params):
            raise make_request_state_error()
        log_level = request.client_context.log_level
        if log_level:
            # A legacy server has one level for all requests, so a request can only make it more verbose.
            self.set_log_level(min(log_level, self._log_level or log_level, key=LOG_LEVELS.index))

    # Timeouts.

    def _reset_timeout(self, request: PendingRequest) -> None:
        """Start a request's "callTimeoutSeconds" again, as when it is sent or makes progress."""
        seconds = self._config.call_timeout_seconds
        request.set_timer(self.runtime.loop.call_later(seconds, self._on_timeout, request) if seconds else None)

    def _on_timeout(self, request: PendingRequest) -> None:
        """Cancel a request that is still at this server, and fail it."""
        if request.target is not self:
            return
        if self.incoming_requests:  # the server is waiting for the user
            self._reset_timeout(request)
            return
        reason = f"no response within the timeout of {self._config.call_timeout_seconds:g} s"
        request.set_error(self.make_error(f'{reason}, so the request was cancelled; raise "callTimeoutSeconds"'))

    def _start_liveness_check(self) -> None:
        """Ping the server at once after a cancellation, which leaves some SDKs running but unresponsive.

        A server that handles one request at a time answers the ping before it starts on any later request. So only the
        requests already in flight can excuse its silence, and a host's retries do not postpone the restart.
        """
        if self._liveness_task:
            self._liveness_task.cancel()
        self._has_received_data = False
        earlier_requests = list(self.iter_host_requests())
        method = "server/discover" if self.is_modern else "ping"
        self.forward(make_internal_request(method, {}, self._context, lambda response: None))
        self._liveness_task = self.runtime.create_task(self._check_liveness(earlier_requests))

    async def _check_liveness(self, earlier_requests: list[PendingRequest]) -> None:
        """Report the connection as lost if the server stays silent, once no earlier request can be occupying it."""

        def is_decided() -> bool:
            return self._has_received_data or self.transport.is_closed

        await poll_until(is_decided, LIVENESS_TIMEOUT)
        await poll_until(lambda: is_decided() or all(request.is_done for request in earlier_requests))
        self._liveness_task = None
        if not self._has_received_data:
            self.connection_lost(
                f"the process has sent nothing for {LIVENESS_TIMEOUT:g} s since a request was cancelled"
            )

    def _hold_requests(self, seconds: float) -> None:
        """Keep a new process's first requests waiting, so that they do not run before its roots restrict it.

        A call replaces the delay of a hold that is in progress. A new hold starts only if no host has yet sent more
        than list requests. The hold ends after `seconds` even if the roots have not arrived.
        """

        def release() -> None:
            self.hold_timer = None
            self._listener.on_hold_released()

        if self.hold_timer:
            self.hold_timer.cancel()
        if self.hold_timer or not self.host_ids:
            self.hold_timer = self.runtime.loop.call_later(seconds, release)

    # Responses from the server.

    def _on_response(self, request: PendingRequest, response: Message) -> None:
        """End a request with the server's response, translated to the era of the host that made it."""
        self._last_response_id = request.target_id
        try:
            if not request.origin:
                request.set_response(response)
            elif response.payload_key == "error":
                self._on_error(request, response)
            elif self.is_modern:
                self._on_modern_result(request, response)
            else:
                self.response_count += 1
                if self.info.has_tasks:
                    # A new task is under "task". tasks/get has its fields at the top level, and tasks/result has the id
                    # only in its params.
                    self._track_task(
                        split_object(response.fields.get("task")) or request.params | response.fields, request
                    )
                if "resultType" in response.fields and request.client_context.is_modern:
                    response.set_field("resultType", None)
                request.set_response(response)
        finally:
            if self.open_task_requests and not isinstance(response, ErrorResponse):
                self.open_task_requests.pop(request, None)
            # Otherwise nothing waits for a request to end, and the usual call saves this step.
            if self._config.idle_seconds or self.is_draining or self._orphan_errors:
                self._on_request_ended()

    def _on_modern_result(self, request: PendingRequest, response: Message) -> None:
        """Deliver a modern server's result, or start an input round that the host cannot run itself."""
        self.response_count += 1
        result_type = response.fields.get("resultType", '"complete"')
        is_modern_host = request.client_context.is_modern
        if result_type == '"input_required"' and (request.intercepts_input_requests or not is_modern_host):
            self._input_rounds.start_input_round(request, response)
            return
        if self.info.has_tasks:
            self._track_task(response.fields, request)
        if not is_modern_host:
            if result_type != '"complete"':
                raise self.make_error(f"the result is of type {from_raw(result_type)}, which the host's protocol lacks")
            strip_modern_fields(response, request.method)
        request.set_response(response)

    def _on_error(self, request: PendingRequest, response: Message) -> None:
        """Deliver a server's error, first testing the session if the code may mean that it has ended."""
        code = decode_json(response.fields["code"])
        is_http_session = self.transport.is_request_scoped and not self.is_modern
        # For resources/read, -32002 is the ordinary `RESOURCE_NOT_FOUND`.
        if is_http_session and code in SUSPECT_SESSION_CODES and request.method != "resources/read":
            self._verify_session_then_respond(request, response)
        else:
            self._deliver_error(request, response)

    def _deliver_error(self, request: PendingRequest, response: Message) -> None:
        """Give an error the code that has its meaning in the host's era, and end the request with it."""
        code = decode_json(response.fields.get("code"))
        is_modern_host = request.client_context.is_modern
        if code == URL_ELICITATION_REQUIRED and is_modern_host and request.method in MULTI_ROUND_TRIP_METHODS:
            if split_array(get_raw(response.fields.get("data"), "elicitations")):
                self._input_rounds.start_url_round(request, response)
                return
        if code in (HEADER_MISMATCH, UNSUPPORTED_VERSION) or (code == MISSING_CAPABILITY and not self.is_modern):
            response.set_field("code", str(INTERNAL_ERROR))  # the host would take it to be about its own request
        elif code == INVALID_PARAMS and self.is_modern and not is_modern_host and request.method == "resources/read":
            response.set_field("code", str(RESOURCE_NOT_FOUND))
        request.set_response(response)

    def _on_unmatched_response(self, id: RawJSON | None, response: Message) -> None:
        """Some servers fail a request with "id": null. It goes to whichever requests are left unanswered.

        Such an error cannot be matched when it arrives, unless only one request is open. It is kept as an *orphan*,
        with the requests that were open as its candidates. Once the server has answered all but as many candidates as
        there are orphans, the two are paired in order.
        """
        if id or response.payload_key != "error":
            super()._on_unmatched_response(id, response)
            return
        self._record_discarded(f"an error with no id: {truncate(from_raw(response.fields['message']), 300)}")
        candidates = [each for each in self.outgoing_requests.values() if each.method != LISTEN]
        if int(self._last_response_id) <= self._request_id_at_last_notification:
            # It may be a wrong response to that notification, so the requests get time to be answered.
            self._request_id_at_last_notification = -1
            self.runtime.loop.call_later(ORPHAN_ERROR_DELAY, self._add_orphan_error, response, candidates)
        else:
            self._add_orphan_error(response, candidates)

    def _add_orphan_error(self, error: Message, candidates: list[PendingRequest]) -> None:
        """Keep an error with no id, which belongs to one of the `candidates`."""
        self._orphan_errors = [*self._orphan_errors[-MAX_DISCARDS_LOGGED:], error]
        self._orphan_candidates = candidates
        self._assign_orphan_errors()

    def _assign_orphan_errors(self) -> None:
        """Fail the unanswered candidates once there are no more of them than errors with no id."""
        unanswered = (request for request in self._orphan_candidates if request.target is self)
        requests = list(itertools.islice(unanswered, len(self._orphan_errors) + 1))
        if len(requests) <= len(self._orphan_errors):
            errors = self._orphan_errors
            self._orphan_errors = []
            self._orphan_candidates = []
            for request, error in zip(requests, errors, strict=False):
                self._handle_response(request.target_id, error)

    def _track_task(self, task: RawObject, request: PendingRequest | None) -> None:
        """Record whether a task is still active. `request` is the one whose response describes it."""
        if decode_json_string(task.get("status")) not in ("working", "input_required"):
            self.active_tasks.pop(task.get("taskId", ""), None)
        elif request and "taskId" in task and not request.method.startswith("tasks/"):
            self.active_tasks.put(task["taskId"], request)

    def _find_request_for_progress(self, message: Message) -> PendingRequest | None:
        """Also restart that request's timeout, and find the request that created a legacy task."""
        message.transform_field(RELATED_TASK_PATH, functools.partial(qualify_task_id, self.name))
        request = super()._find_request_for_progress(message)
        if request and request.timer:
            self._reset_timeout(request)
        if request or self.is_modern:
            return request
        token = message.fields.get("progressToken")  # a legacy token is valid for as long as its task
        return next((request for request in self.active_tasks.values() if request.target_id == token), None)

    # Failures of HTTP requests.

    def request_failed(self, id: RawJSON, error: ProxyError) -> None:
        request = self._pop_outgoing(id)
        if request:
            request.set_error(error)
            self._on_request_ended()

    def request_rejected(self, id: RawJSON, response: Message) -> None:
        """Test the session before a host gets the error. An internal list request is itself that test."""
        request = self._pop_outgoing(id)
        if request and request.origin:
            self._verify_session_then_respond(request, response)
        elif request:
            # Only a list request is certainly valid, so only its rejection says something about the session.
            is_list = request.method in LIST_METHODS
            if is_list and not self._is_young() and response.fields.get("code") != str(METHOD_NOT_FOUND):
                self._listener.on_session_expired(self)
            request.set_response(response)

    def session_expired(self, id: RawJSON | None) -> None:
        """Start a new session, and have a host's request routed again, at most once.

        `id` is None if the GET stream found the session gone. An internal request fails instead of being resent, and
        within `MIN_SESSION_AGE_SECONDS` of the handshake it does not start a new session either.
        """
        request = self._pop_outgoing(id)
        if not (request and not request.origin and self._is_young()):
            self._listener.on_session_expired(self)
        if request and request.origin and not request.was_retried:
            request.was_retried = True
            self._listener.retry_request(request)
        elif request:
            reason = "the session or the protocol's headers were refused again; see the server's log"
            request.set_error(self.make_error(reason))
        self._on_request_ended()

    def notifications_interrupted(self) -> None:
        self._listener.on_lists_changed(LIST_KINDS, is_announced=False)

    def _is_young(self) -> bool:
        return time.monotonic() - self._opened_at < MIN_SESSION_AGE_SECONDS

    def _verify_session_then_respond(self, request: PendingRequest, response: Message) -> None:
        """Deliver an error that may mean that the session has ended, once a harmless request has tested that.

        The request is not resent, as it may have run. If the session has ended, the next request gets a new one.
        """

        async def verify_session() -> None:
            method = "ping"
            if self.is_modern:
                method = "server/discover"
            elif TOOLS.capability in self.info.capabilities:
                method = TOOLS.method
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SESSION_PROBE_TIMEOUT):
                    probe = await self.request(method, {})
                if probe.payload_key == "error" and probe.fields["code"] != str(METHOD_NOT_FOUND):
                    self._listener.on_session_expired(self)
            self._deliver_error(request, response)
            self._on_request_ended()

        request.run_task(self.runtime, verify_session())

    # Requests and notifications from the server.

    def _on_request(self, message: Message, related_request_id: RawJSON | None) -> None:
        """Answer a legacy server's ping, and take any other request to a host."""
        if self.is_modern:
            self._record_discarded("a request, which a server of the modern era may not send")
            return
        if self.transport.is_closed or self.transport.write_buffer_size > self.runtime.max_message_bytes:
            self._record_discarded("a request, because the server is not reading responses")
            return
        request = PendingRequest(self, message, self.respond)
        self.register_incoming(request)
        try:
            if len(self.incoming_requests) > MAX_PENDING_INPUT_REQUESTS:
                self._record_discarded("")
                raise ProxyError(f"{MAX_PENDING_INPUT_REQUESTS} input requests are already open; wait for a response")
            if request.method == "ping":
                self._record_discarded("")
                request.set_response(make_result())
                return
            if request.method == LIST_ROOTS and not self._has_roots_response:
                self._hold_requests(ROOTS_RESPONSE_TIMEOUT)
            self._ask_host(request, self._find_parent_request(related_request_id))
        except Exception as error:
            request.set_error(self.runtime.to_proxy_error(error))

    def _find_parent_request(self, related_request_id: RawJSON | None) -> PendingRequest | None:
        """Return the host's request on whose HTTP response stream a message arrived, if any."""
        request = self.outgoing_requests.get(related_request_id or "")
        return request if request and request.origin else None

    def _ask_host(self, input_request: PendingRequest, parent_request: PendingRequest | None) -> None:
        """Validate an input request and pass it to the listener. Raises `ProxyError`."""
        validate_params(input_request.message)
        self._listener.on_input_request(ServerMessage(self, input_request.message, parent_request), input_request)

    def respond(self, request: Any, response: Message | None) -> None:
        """Send a host's response to an input request. The first one with roots starts the end of `_hold_requests`."""
        if response and request.method == SAMPLE:
            response = downgrade_sampling_result(response, self.info.protocol_version)
        if request.method == LIST_ROOTS:
            has_roots = response and "roots" in response.fields
            if response and has_roots:
                self.roots = response.fields["roots"]
            if not self._has_roots_response:  # or a server that polls for roots would never get a request
                self._has_roots_response = True
                self._hold_requests(ROOTS_SETTLE_SECONDS if has_roots else 0)
        super().respond(request, response)

    def _on_notification(self, message: Message, related_request_id: RawJSON | None) -> None:
        """Handle what concerns this connection's own subscriptions and lists, and pass on the rest."""
        if message.method == NOTIFY_SUBSCRIPTION_ACKNOWLEDGED:
            if self.subscriptions and self.subscriptions.acknowledge(message):
                accepted = split_object(message.fields.get("notifications"))
                kinds = [kind for kind in LIST_KINDS if kind.filter_key in accepted]
                self._listener.on_lists_changed(kinds, is_announced=False)  # while the stream was not open
        # A modern server may end a listen stream this way. `ListenStream.run` then reopens it.
        elif message.method == NOTIFY_CANCELLED:
            request = self.outgoing_requests.get(message.fields.get("requestId", ""))
            if request and request.method == LISTEN:
                self._handle_response(request.target_id, make_result())
        elif message.method in LIST_CHANGED_NOTIFICATIONS:
            self._record_discarded("")  # so that a flood is read slowly
            kinds = [kind for kind in LIST_KINDS if kind.changed_notification == message.method]
            self._listener.on_lists_changed(kinds, is_announced=True)
        else:
            self._forward_to_hosts(message, related_request_id)

    def _forward_to_hosts(self, message: Message, related_request_id: RawJSON | None) -> None:
        """Validate a notification and pass it to the listener. One that no host receives counts as discarded."""
        validate_params(message)
        message.transform_field(("_meta",), strip_modern_meta)
        if "taskId" in message.fields:
            self._track_task(message.fields, None)
            self._on_request_ended()
        if not self._listener.on_notification(
            ServerMessage(self, message, self._find_parent_request(related_request_id))
        ):
            self._record_discarded("")

    def _on_malformed(self, line: bytes, error: MalformedMessageError) -> None:
        """Log output that is not a message, and keep an excerpt for the error if the server then fails to start."""
        if error.id and not self.is_modern:
            super()._on_malformed(line, error)
        excerpt = "..."
        if self._discarded_count < MAX_DISCARDS_LOGGED and not isinstance(line, TruncatedMessage):
            excerpt = truncate(self.runtime.logger.redact(line[:100_000].decode(errors="replace")), 300)
            self._last_discarded_line = excerpt
        self._record_discarded(f"some of the server's output, as {error}: {excerpt}")

    # Closing.

    def drain(self) -> None:
        """Close once the hosts' requests in flight have ended.

        Internal requests, subscriptions and the server's tasks are not waited for. With no host's request in flight, it
        closes before this returns.
        """
        self.is_draining = True
        self._on_request_ended()

    def connection_lost(self, reason: str) -> None:
        """Tell the listener, which fails the server, and then fail the requests in flight. None is resent."""
        if self.transport.is_closed:
            return
        self.disconnect_reason = reason
        self._listener.on_connection_lost(self, reason)
        outcome = "the request may or may not have run, and the server will be restarted on its next use"
        self.close(self.make_error(f"{reason}; {outcome}", self.transport.get_stderr_tail()))

    def process_restarted(self) -> None:
        self._listener.on_process_restarted(self)

    def close(self, error: ProxyError) -> None:
        """Close now, and fail the requests in flight with `error`."""
        if self.transport.is_closed:
            return
        self._listener.on_connection_closing(self.transport.close())
        self._fail_pending_requests(error)
        for request in list(self._input_rounds.suspended_requests):
            request.set_error(error)
        if self.subscriptions:
            self.subscriptions.close()

    def _on_request_ended(self) -> None:
        """Do what waits for requests to end: assigning errors with no id, the idle timeout, and draining."""
        if self._orphan_errors:
            self._assign_orphan_errors()
        if not self.is_draining:
            self._listener.on_activity()
        elif not any(self.iter_host_requests()):
            self.close(self.make_error("the server was stopped"))


# --- Lists ------------------------------------------------------------------------------------------------------------
#
# A `ListState` holds one list in memory and decides when to fetch it again. A `ListCache` holds all four lists and the
# handshake on disk, for the next launch. They do not call each other: `UpstreamServer` copies between them.

# Files whose edits change what a server provides, unlike the data files that it writes.
SCRIPT_SUFFIXES = tuple(".py .js .mjs .cjs .ts .jar .rb .php .pl .sh .ps1 .cmd .bat .dll".split())
SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".env")


def _is_program_file(path: str) -> bool:
    """Return whether a server's argument names its code or its settings, as opposed to its data."""
    is_executable = not IS_WINDOWS and os.path.isfile(path) and os.access(path, os.X_OK)
    return is_executable or path.lower().endswith(SCRIPT_SUFFIXES + SETTINGS_SUFFIXES)


def get_server_fingerprint(config: ServerConfig) -> str:
    """Return a hash of all that decides what a server provides, apart from its name and its host.

    For a local server that is its command line, directory and environment, and the size and time of its program files.
    It keys the list cache, and decides which proxies may share a process.
    """
    # The sharing daemon uses the fingerprint that the connecting proxy computed.
    if config.fingerprint:
        return config.fingerprint
    if not config.command:
        return hash_json([__version__, config.url, config.type, config.headers, config.ca_file, config.oauth])
    directory = config.cwd or get_initial_cwd()
    environment = get_stable_environment(config)
    # An option can name a file too: "--config=app.toml" gives "app.toml".
    paths = [os.path.join(directory, re.sub(r"\A--?[\w-]+=", "", arg)) for arg in config.args]
    program_paths = list(filter(_is_program_file, paths))
    with contextlib.suppress(ProxyError):
        program_paths.append(find_program(config, environment))
    signatures = list(map(get_file_signature, program_paths))
    return hash_json([__version__, config.command, config.args, directory, environment, signatures])


class CacheEntry(NamedTuple):
    """What one server provided."""

    info_fields: RawObject  # see `ServerInfo`
    lists: Mapping[ListKind, list[Definition]]  # without those that the server did not provide in time


def _encode_definition(definition: Definition) -> RawJSON:
    """Return one line: the derived fields as a JSON array, the raw name and the template, separated by PLACEHOLDER."""
    name, key, raw_name, template, *tool_fields = definition
    return PLACEHOLDER.join((encode_json([name, key, *tool_fields]), raw_name, template))


def _decode_definition(line: RawJSON) -> Definition:
    """Undo `_encode_definition`. The template is not scanned, which makes a cached launch much faster."""
    derived_fields, raw_name, template = line.split(PLACEHOLDER, 2)
    name, key, is_read_only, app_uris, *flags, param_headers = decode_json(derived_fields)
    param_headers = {header: tuple(path) for header, path in param_headers.items()}
    return Definition._make((name, key, raw_name, template, is_read_only, tuple(app_uris), *flags, param_headers))


class ListCache:
    """What a server provided last time, so that a host need not wait for it. Any failure here only costs speed.

    An entry is one file. Its lines are a CRC-32 of the rest, a JSON object with the handshake and the length of each
    list, and the definitions. A secret is replaced by a placeholder that holds its hash, so an entry is a miss unless
    that secret is still configured.
    """

    MAX_AGE_DAYS = 30  # after which an entry that has not been saved again is removed
    SECRET_DELIMITER = "\1"  # around a secret's hash; JSON text never holds this character

    def __init__(self, config: ServerConfig, variant: object, logger: StderrLogger) -> None:
        """`variant` is a JSON value that tells apart the entries of one server."""
        key = hash_json([get_server_fingerprint(config), variant, Definition._fields])
        self.age_seconds = math.inf  # since it was last saved; infinite if it has not been loaded or saved
        # The prefix lets `evict_stale_files` find a server's entries without reading them.
        self._path = get_app_path("cache", self._get_name_prefix(config.name) + key[8:] + ".json")
        self._logger = logger
        self._checksum: int | None = None  # of the file, as it was last loaded or saved

    def load(self) -> CacheEntry | None:
        """Return the entry, or None on a miss."""
        with contextlib.suppress(OSError, RecursionError, TypeError, *JSON_SCAN_ERRORS):
            checksum, _, data = read_bytes(self._path).partition(b"\n")
            if int(checksum) != zlib.crc32(data):
                return None
            text = data.decode(RAW_ENCODING)
            if self.SECRET_DELIMITER in text:
                for secret in map(to_raw, self._logger.secrets):
                    text = text.replace(self._make_secret_placeholder(secret), secret)
            if self.SECRET_DELIMITER in text:
                return None
            entry = self._decode_entry(text)
            self._checksum = int(checksum)
            self.age_seconds = time.time() - os.stat(self._path).st_mtime
            return entry
        return None

    def save(self, entry: CacheEntry) -> None:
        """Store `entry`, without any secret that the server repeats in it."""
        text = self._encode_entry(entry)
        secrets = [secret for secret in map(to_raw, self._logger.secrets) if secret in text]
        if secrets:
            text = re.sub("|".join(map(re.escape, secrets)), lambda m: self._make_secret_placeholder(m[0]), text)
        data = text.encode(RAW_ENCODING)
        checksum = zlib.crc32(data)
        self.age_seconds = 0
        with contextlib.suppress(OSError, ProxyError):
            if checksum == self._checksum and os.path.exists(self._path):
                os.utime(self._path)  # the modification time is the entry's age
            else:
                write_file_atomically(self._path, b"%d\n%s" % (checksum, data), fsync=False)
                self._checksum = checksum

    @classmethod
    def evict_stale_files(cls, server_name: str | None = None) -> None:
        """Remove the entries that have long been unused, and all those of `server_name`."""
        with contextlib.suppress(OSError), os.scandir(get_app_path("cache")) as files:
            for file in files:
                if not re.match(r"[0-9a-f]{32}\.json", file.name):
                    continue
                is_stale = time.time() - file.stat().st_mtime > cls.MAX_AGE_DAYS * 86400
                if is_stale or (server_name and file.name.startswith(cls._get_name_prefix(server_name))):
                    os.remove(file.path)

    @staticmethod
    def _get_name_prefix(server_name: str) -> str:
        return hash_json(server_name)[:8]

    @classmethod
    def _make_secret_placeholder(cls, secret: RawJSON) -> str:
        return cls.SECRET_DELIMITER + hash_json(secret) + cls.SECRET_DELIMITER

    @staticmethod
    def _encode_entry(entry: CacheEntry) -> RawJSON:
        header = dict(entry.info_fields)
        lines: list[RawJSON] = []
        for kind in filter(entry.lists.__contains__, LIST_KINDS):
            header[kind.result_key] = str(len(entry.lists[kind]))
            lines += map(_encode_definition, entry.lists[kind])
        return "\n".join([join_object(header), *lines])

    @staticmethod
    def _decode_entry(text: RawJSON) -> CacheEntry:
        lines = iter(text.split("\n"))
        header = split_object(next(lines))
        lists = {}
        for kind in LIST_KINDS:
            if kind.result_key in header:
                line_count = int(header.pop(kind.result_key))
                lists[kind] = list(map(_decode_definition, itertools.islice(lines, line_count)))
        return CacheEntry(header, lists)


class ListState:
    """One list of one server, and the work of keeping it current.

    A list is fetched when its server connects or announces a change, and when a host needs it and it is stale. There is
    at most one fetch at a time; a change during one causes one more.

    Attributes:
        definitions: They survive a disconnection and a failed fetch, so they may be listed while out of date.
        is_live: Whether they were fetched on the current connection. A tool call waits for this, so that tool policy is
            never applied to a cached definition.
        is_current_config: Whether they may be saved to the cache; False while they are a previous config's.
        requested_at: The monotonic time from which `HostServers` measures how long to wait for an update.
    """

    RAPID_REPEAT_SECONDS = 0.5  # a change that is announced this soon after a fetch may have been caused by it
    FLAPPING_DELAY = 0.1  # once fetches are delayed by more, requests stop waiting for them

    def __init__(self, runtime: Runtime, kind: ListKind, on_update: Callable[[ListState, bool], None]) -> None:
        """`on_update` is called after each fetch, with whether the definitions changed."""
        self.kind = kind
        self.definitions: list[Definition] | None = None  # None until they are fetched or loaded
        self.validation_errors: list[str] = []  # why some definitions were dropped
        self.error = ""  # why the last fetch failed
        self.is_live = False  # the definitions came from the current connection
        self.is_current_config = False  # they came from the current config, live or cached
        self.decides_policy = False  # "pin" or "readOnly" judges each tool by its definition
        self.refresh_task: asyncio.Task[None] | None = None
        self.requested_at = -math.inf  # when waiting for the pending update began
        self._runtime = runtime
        self._on_update = on_update
        self._connection: ServerConnection | None = None
        self._config = ServerConfig("")
        self._content_hash: int | None = None
        self._dependencies: set[asyncio.Task[None]] = set()
        # Freshness.
        self._is_watched = False  # changes were being announced when it was fetched
        self._expires_at = 0.0
        self._valid_until_response_count = math.inf
        # Refreshing.
        self._needs_refetch = False
        self._is_change_announced = False
        self._is_flapping = False
        self._fetch_finished_at = -math.inf
        self._backoff = Backoff(0.01, 5)

    def is_stale(self) -> bool:
        """Return whether the server should be asked again before this list is used.

        A list stays fresh for the ttlMs that the server stated, if that is above 0. Otherwise it stays fresh if changes
        were being announced when it was fetched, and still are. Failing that, a ttlMs of 0 is stale at once, and a list
        without one is stale after `DEFAULT_LIST_TTL` or the next result for a host. With a fetch under way or no
        connection, this is False.
        """
        connection = self._connection
        if self.refresh_task or not connection:
            return False
        if self._is_watched and connection.announces_changes(self.kind):
            return False
        return self._expires_at <= time.monotonic() or self._valid_until_response_count < connection.response_count

    def is_pending(self) -> bool:
        """Return whether an update is under way that is worth waiting for."""
        return bool(self._dependencies) or (bool(self.refresh_task) and not self._is_flapping)

    def add_dependency(self, task: asyncio.Task[None]) -> None:
        """Count the list as pending until `task` ends.

        `ListPublisher` uses it to keep requests waiting while it writes pins.
        """

        def on_task_done(_: object) -> None:
            self._dependencies.discard(task)
            self._on_update(self, False)

        self.requested_at = time.monotonic()
        self._dependencies.add(task)
        task.add_done_callback(on_task_done)

    def set_config(self, config: ServerConfig) -> None:
        """Apply the keys that can change while the server runs."""
        self._config = config
        self.decides_policy = config.pin or config.read_only

    def load_cached(self, definitions: list[Definition] | None) -> None:
        """Start on a new config with its cached definitions, which are already validated.

        Without any, the previous config's stay listed until the first fetch, as its process may still be answering.
        """
        self.is_current_config = definitions is not None
        self._content_hash = None
        if definitions is not None:
            self.validation_errors = []
            self.definitions = definitions

    def connect(self, connection: ServerConnection) -> None:
        """Fetch the list from a new connection."""
        self._connection = connection
        self.refresh()

    def disconnect(self) -> None:
        """Stop fetching. The definitions remain."""
        if self.refresh_task:
            self.refresh_task.cancel()
        self.refresh_task = None
        self.is_live = False
        self._connection = None
        self._is_flapping = False
        self._fetch_finished_at = -math.inf

    def refresh(self, is_announced: bool = False) -> None:
        """Fetch the list, or fetch it once more if that is under way.

        `is_announced` means that the server has said that the list changed. Such fetches are delayed if they come in
        quick succession, and if one fails, "pin" and "readOnly" stop trusting the old definitions. Without a
        connection, nothing is fetched until `connect`.
        """
        self._needs_refetch = True
        self._is_change_announced = is_announced or (self._is_change_announced and bool(self.refresh_task))
        if self._connection and not self.refresh_task:
            if self.is_live or self.error:
                self.requested_at = time.monotonic()
            self.refresh_task = self._runtime.create_task(self._run_refresh(self._connection))

    async def _run_refresh(self, connection: ServerConnection) -> None:
        """Fetch the list once and report the outcome. Schedule another fetch if one was requested meanwhile."""
        # Some servers announce a change whenever they are listed, so fetches in quick succession slow down.
        if self._is_change_announced and time.monotonic() - self._fetch_finished_at < self.RAPID_REPEAT_SECONDS:
            await asyncio.sleep(self._backoff.next_delay())
        else:
            self._backoff.reset()
        self._needs_refetch = False
        try:
            has_changed = await self._fetch(connection)
        except Exception as error:  # of any type, or the requests that wait for this list would wait for ever
            self._record_failure(error)
            has_changed = False
        self._fetch_finished_at = time.monotonic()
        self._is_flapping = self._needs_refetch and self._backoff.delay > self.FLAPPING_DELAY
        self.refresh_task = None
        if self._needs_refetch:
            self.refresh_task = self._runtime.create_task(self._run_refresh(connection))
        self._on_update(self, has_changed)

    async def _fetch(self, connection: ServerConnection) -> bool:
        """Fetch the list, and return whether it has changed.

        A server that does not declare the capability, or lacks the method, has an empty list that never expires. Raises
        `ProxyError` or `TimeoutError`.
        """
        kind = self.kind
        # Both are read before the request, so that a result or a stream that comes during it cannot hide a change.
        response_count = connection.response_count
        is_watched = connection.announces_changes(kind)
        pages: list[RawJSON] = []
        ttl: float | None = math.inf
        if kind.capability in connection.info.capabilities:
            try:
                async with asyncio.timeout(self._config.start_timeout_seconds):
                    pages, ttl = await fetch_all_pages(connection.request, kind.method, kind.result_key)
            except ProxyError as error:
                if error.code != METHOD_NOT_FOUND:
                    raise
        has_changed = self._parse_pages(pages, connection.is_modern and connection.transport.is_request_scoped)
        self.is_live = True
        self.is_current_config = True
        self.error = ""
        self._is_watched = is_watched and not ttl  # a stated ttlMs holds, except for 0, which SDKs send by default
        self._expires_at = time.monotonic() + (DEFAULT_LIST_TTL if ttl is None else ttl)
        self._valid_until_response_count = response_count if ttl is None else math.inf
        return has_changed

    def _record_failure(self, error: Exception) -> None:
        """Keep the previous definitions, and mark them as stale so that the next use tries again."""
        if isinstance(error, TimeoutError):
            reason = 'no response within "startTimeoutSeconds"'
        else:
            reason = format_exception_reason(self._runtime.to_proxy_error(error))
        self.error = f"cannot list {self.kind.result_key}: {reason}"
        self._is_watched = False
        self._expires_at = 0
        if self._is_change_announced and self.decides_policy:  # the definitions are now known to be out of date
            self.is_live = False
        self._runtime.logger.log(self._config.name, self.error)

    def _parse_pages(self, pages: list[RawJSON], requires_headers: bool) -> bool:
        """Replace the definitions with the valid ones in `pages`. Return whether they have changed.

        Of two definitions with one key, the first is kept. With `requires_headers`, for a modern server over HTTP, a
        tool whose header annotations are invalid is dropped.
        """
        if self._content_hash is None and self.is_current_config:  # the cached list may equal the server's only page
            self._content_hash = hash((join_array(map(Definition.serialize, self.definitions or ())),))
        content_hash = hash(tuple(pages))
        if content_hash == self._content_hash:
            return False
        definitions: dict[str, Definition] = {}
        self.validation_errors = []
        for raw, value in itertools.chain.from_iterable(map(iter_decoded_elements, pages)):
            try:
                definition = validate_definition(self.kind, raw, value, requires_headers)
                definitions.setdefault(definition.key, definition)
            except (ProxyError, RecursionError) as error:
                name = truncate(self._runtime.logger.redact(from_raw(get_raw(raw, "name") or raw)), 80)
                self.validation_errors.append(f"dropped {name} from the {self.kind.result_key}: {error}")
                self._runtime.logger.log(self._config.name, self.validation_errors[-1])
        previous_definitions = self.definitions
        self.definitions = list(definitions.values())
        self._content_hash = content_hash
        return self.definitions != previous_definitions


# --- Lifecycle --------------------------------------------------------------------------------------------------------


class ServerState(enum.Enum):
    """The state of an `UpstreamServer`."""

    STOPPED = "stopped"  # not needed yet, idle, or about to restart
    STARTING = "starting"  # waiting out a back-off, connecting, or in its handshake
    RUNNING = "running"
    FAILED = "failed"  # its next use starts it again, unless its config is invalid


# `UpstreamServer._set_state` is the only setter, and starts the supervisor task of each state:
#
#     STOPPED   none                       -> STARTING on `start`
#     STARTING  `_start`                   -> RUNNING after the handshake; FAILED on an error or a timeout
#     RUNNING   `_stop_when_idle`          -> STOPPED when idle or on a restart; FAILED when the connection is lost
#     FAILED    `_restart_for_subscribers` -> STARTING on `start`, if at most MAX_START_DELAY of back-off remains
#
# A config change leads from any state to STOPPED, or to FAILED if the config is invalid.
SERVER_TRANSITIONS = {
    ServerState.STOPPED: {ServerState.STARTING, ServerState.STOPPED, ServerState.FAILED},
    ServerState.STARTING: {ServerState.RUNNING, ServerState.STOPPED, ServerState.FAILED},
    ServerState.RUNNING: {ServerState.STOPPED, ServerState.FAILED},
    ServerState.FAILED: {ServerState.STARTING, ServerState.STOPPED, ServerState.FAILED},
}
MAX_START_DELAY = 1  # seconds of back-off that a request waits out; with more, it fails at once


class ServerEventListener(Protocol):
    """What an `UpstreamServer` reports to.

    It is the `Router` of the one host that uses the server, or else a `SharedServer`. Calls are synchronous, on the
    loop. `on_server_changed` also comes with no change, and `changed_kind` None, to wake waiting requests.
    """

    def on_server_changed(self, server: UpstreamServer, changed_kind: ListKind | None) -> None:
        """The server's state has changed, or the definitions in one of its lists."""

    def on_input_request(self, server: UpstreamServer, source: ServerMessage, input_request: PendingRequest) -> None:
        """The server needs input from a host. May raise `ProxyError`, which becomes the response."""

    def on_server_notification(self, server: UpstreamServer, source: ServerMessage) -> bool:
        """The server has sent a notification. Return whether any host received it."""

    def retry_request(self, request: PendingRequest) -> None:
        """A host's request certainly did not run, and is to be routed again."""


class ServerStatistics:
    """What `status` counts for one server, across its restarts."""

    def __init__(self) -> None:
        self.start_count = 0
        self.call_count = 0  # of hosts' requests, which `Forwarder` counts
        self.error_count = 0
        self.last_error = ""

    def record_start(self) -> None:
        """Count an attempt to start."""
        self.start_count += 1

    def record_error(self, message: str) -> None:
        """Count a failed request, and keep `message` unless it is empty."""
        self.error_count += 1
        self.last_error = message[:10_000] or self.last_error

    def record_failure(self, reason: str) -> None:
        """Keep the reason why the server itself failed."""
        self.last_error = reason


TransportFactory = Callable[[ServerConfig], Transport]


class UpstreamServer:
    """Supervises one process, or one remote session, of a configured server.

    It starts when `start` is called: by `HostServers` at launch, or by a request that needs it. After a failure nothing
    restarts it but the next such call, or a subscriber. `SERVER_TRANSITIONS` has the states.

    Attributes:
        error: Why it last failed, redacted. It stays through STOPPED and STARTING, until a start succeeds or the config
            changes.
        ready_connection: The connection for new requests. Earlier connections may still be draining.
        started_at: The monotonic time of the last `start`; 0 if there has been none on this config.
        ready_at: Likewise, of the last entry to RUNNING.
        restart_not_before: The monotonic time at which the back-off ends.
        uncached_kinds: The lists that were missing from the cache entry when it was loaded; empty if there was no
            entry.
        lists: Its four lists, which stay available while it is not running.
        subscriber_counts: The hosts' subscriptions, which are made again on each new connection.
    """

    def __init__(
        self,
        runtime: Runtime,
        create_transport: TransportFactory,
        config: ServerConfig,
        context: ClientContext,
        listener: ServerEventListener,
        is_shared: bool = False,
    ) -> None:
        """`context` is what the server is told about its client. `is_shared` means that several hosts may use it."""
        self.name = config.name
        self.is_shared = is_shared
        self.state = ServerState.STOPPED
        self.ready_connection: ServerConnection | None = None  # while it is RUNNING
        self.info = ServerInfo({})  # from its last handshake, or from the cache
        self.lists = {kind: ListState(runtime, kind, self._on_list_updated) for kind in LIST_KINDS}
        self.tool_list = self.lists[TOOLS]
        self.subscriber_counts: Counter[Topic] = Counter()
        self.subscriber_host_ids: set[int] = set()  # the first two hosts that have subscribed
        self.statistics = ServerStatistics()
        self._runtime = runtime
        self._create_transport = create_transport
        self._listener = listener
        self._connection: ServerConnection | None = None  # while it is STARTING or RUNNING
        self._supervisor: asyncio.Task[None] | None = None
        self._close_tasks: list[asyncio.Task[None]] = []  # of earlier connections
        self._save_handle: asyncio.Handle | None = None
        self._activity = asyncio.Event()
        self._last_activity_at = 0.0
        self._backoff = Backoff(0.25, 30)
        self._log_level: str | None = None
        self._reset(config, context)

    def _reset(self, config: ServerConfig, context: ClientContext) -> None:
        """Start over on a config, with what the cache knows of it."""
        self.config = config
        self.error = config.config_error and f"invalid config: {config.config_error}"  # why it is FAILED
        self._failure_cause = self.error  # `error` without "cannot start", and not redacted
        self.stderr_tail: Sequence[str] = ()  # at that failure
        self.failure_count = 0  # since it last ran stably
        self.started_at = 0.0
        self.ready_at = 0.0
        self.restart_not_before = 0.0
        self.was_requested = False  # if not, a lazy server was started only to be listed
        self._context = context
        self._is_disabled = False
        self._backoff.reset()
        self._load_cache()
        self._set_state(ServerState.FAILED if self.error else ServerState.STOPPED)
        if self.error:
            self._runtime.logger.log(self.name, self.error)

    # Configuration.

    def reconfigure(self, config: ServerConfig, context: ClientContext | None = None) -> None:
        """Apply a new config, and a new client context if one is given. Stop the server if either requires that.

        It also undoes `disable`. It never starts the server, and requests in flight finish on the old connection.
        """
        if context or self._is_disabled or config.get_restart_key() != self.config.get_restart_key():
            self._reset(config, context or self._context)
        self.config = config
        for list_state in self.lists.values():
            list_state.set_config(config)
        if self._connection:
            self._connection.set_config(config)
        self.on_activity()

    def disable(self) -> None:
        """Stop once the requests in flight have ended, and do not start again until `reconfigure`."""
        self._is_disabled = True
        self._set_state(ServerState.STOPPED)

    def dedicate(self, listener: ServerEventListener) -> None:
        """Stop being shared, and report only to `listener`."""
        self.is_shared = False
        self._listener = listener

    def is_dedicated_to(self, listener: ServerEventListener) -> bool:
        """Return whether it reports only to `listener`."""
        return self._listener is listener

    def set_log_level(self, log_level: str) -> None:
        """Apply a host's log level. A shared server gets the most verbose one, and each host filters for itself."""
        if self.is_shared and self._log_level:
            log_level = min(log_level, self._log_level, key=LOG_LEVELS.index)
        self._log_level = log_level
        if self.ready_connection:
            self.ready_connection.set_log_level(log_level)

    # Queries.

    def has_tool_list(self) -> bool:
        """Return whether its tools are known, live or from the cache."""
        return self.tool_list.definitions is not None

    def needs_listing(self) -> bool:
        """Return whether it must be started even if it is lazy."""
        has_unknown_list = any(each.definitions is None and not each.error for each in self.lists.values())
        return has_unknown_list or not self.has_tool_list() or self._cache.age_seconds > CACHE_REFRESH_SECONDS

    def get_pending_lists(self, kinds: Sequence[ListKind]) -> list[ListState]:
        """Return those of these lists that it is about to provide."""
        is_starting = self.state is ServerState.STARTING
        return [self.lists[kind] for kind in kinds if is_starting or self.lists[kind].is_pending()]

    def make_error(self, reason: str, code: int = INTERNAL_ERROR) -> UpstreamError:
        """Return an error that names this server, with secrets redacted."""
        return UpstreamError(self.name, self._runtime.logger.redact(reason), code)

    def get_pid(self) -> int | None:
        """Return the id of its process, if it is local and up."""
        return self._connection.transport.get_pid() if self._connection else None

    def make_restart_error(self) -> UpstreamError:
        """Return the error for the requests in flight when the user restarts the server."""
        return self.make_error("the server was restarted by the user; the request may or may not have run")

    def make_unavailable_error(self, list_state: ListState | None = None) -> UpstreamError:
        """Return the reason why it cannot take a request, or provide `list_state`."""
        return self._make_failure_error(self.error or (list_state.error if list_state else ""))

    def make_start_error(self) -> UpstreamError:
        """Return the cause of a failed start, for a recipient that itself reports that the server cannot start."""
        return self._make_failure_error(self._failure_cause)

    def _make_failure_error(self, reason: str) -> UpstreamError:
        """Return an error with `reason`, the remaining back-off and the last lines of stderr."""
        reason = reason or "the server has stopped"
        if self._get_backoff_remaining() > MAX_START_DELAY:
            reason += f"; it will be tried again in {self._get_backoff_remaining():.0f} s"
        return UpstreamError(self.name, self._runtime.logger.redact(reason), stderr_tail=self.stderr_tail)

    def _get_backoff_remaining(self) -> float:
        return max(0, self.restart_not_before - time.monotonic())

    # State changes.

    def mark_requested(self) -> None:
        """Record that a host needs the server, so that it keeps running even if it is lazy."""
        self.was_requested = True

    def start(self) -> None:
        """Start the server, unless it is up, disabled, misconfigured or backing off.

        It returns at once, in STARTING; the outcome is reported through `on_server_changed`. A back-off of at most
        `MAX_START_DELAY` is waited out in that state. With a longer one, nothing is scheduled.
        """
        is_startable = not (self._is_disabled or self.config.config_error)
        is_down = self.state in (ServerState.STOPPED, ServerState.FAILED)
        if is_startable and is_down and self._get_backoff_remaining() <= MAX_START_DELAY:
            self.started_at = time.monotonic()
            self.statistics.record_start()
            self._set_state(ServerState.STARTING)

    def restart(self, error: ProxyError | None = None) -> None:
        """Replace the connection. Requests in flight fail with `error`; without one, they finish on the old one.

        The back-off is skipped. `error` marks a restart by the user, which also ends a process that is shared with
        other proxies. It does nothing if the config is invalid.
        """
        if self.config.config_error:
            return
        connection = self._connection
        if connection and error:
            self._runtime.logger.record_event(self.name, "restart requested")
            connection.transport.request_restart()
        self.restart_not_before = 0
        self._set_state(ServerState.STOPPED)
        if connection and error:
            connection.close(error)
        self.start()
        self._listener.on_server_changed(self, None)

    def _set_state(self, state: ServerState) -> None:
        """Enter `state`, and replace the supervisor task. STOPPED and FAILED also release the connection.

        The listener is not told; the caller does that once its other changes are complete. A supervisor that calls this
        is not cancelled, and must return without another `await`.
        """
        assert state in SERVER_TRANSITIONS[self.state], (self.state, state)
        if state is not self.state:
            pid = self.get_pid()
            self._runtime.logger.record_event(self.name, state.value + (f" (pid {pid})" if pid else ""))
        self.state = state
        self.ready_connection = self._connection if state is ServerState.RUNNING else None
        if self._supervisor and self._supervisor is not asyncio.current_task():
            self._supervisor.cancel()
        supervise = {
            ServerState.STARTING: self._start,
            ServerState.RUNNING: self._stop_when_idle,
            ServerState.FAILED: self._restart_for_subscribers,
        }.get(state)
        self._supervisor = self._runtime.create_task(supervise()) if supervise else None
        if state in (ServerState.STOPPED, ServerState.FAILED):
            self._release_connection()

    def _release_connection(self) -> None:
        """Stop using the connection. If the server is still there, its requests in flight may finish."""
        connection = self._connection
        self._connection = None
        for list_state in self.lists.values():
            list_state.disconnect()
        if connection and not connection.disconnect_reason:
            connection.drain()

    async def _start(self) -> None:
        """Supervise the STARTING state."""
        await self.wait_closed()
        if self._get_backoff_remaining():
            await asyncio.sleep(self._get_backoff_remaining())
        self._runtime.loop.call_later(UNRESPONSIVE_LIST_TIMEOUT, self._cache_unresponsive_start)
        reason = ""
        try:
            async with asyncio.timeout(self.config.start_timeout_seconds):
                connection = await self._connect()
        except TimeoutError:
            # An entry without lists tells the next launch not to wait long for this server; see `uncached_kinds`.
            self._save_cache()
            hint = self._connection and self._connection.describe_unparsed_output()
            hint = hint or 'run the server from a shell, or raise "startTimeoutSeconds"'
            reason = f"no response in {self.config.start_timeout_seconds:g} s; {hint}"
        except Exception as error:
            reason = format_exception_reason(self._runtime.to_proxy_error(error))
        # The exit says more than the handshake's error, which it caused.
        if self._connection and self._connection.disconnect_reason:
            reason = "; ".join(
                filter(None, (self._connection.disconnect_reason, self._connection.describe_unparsed_output()))
            )
        if reason:
            self._fail(reason)
            return

        self.error = ""
        self._failure_cause = ""
        self.stderr_tail = ()
        self.ready_at = time.monotonic()
        self._set_state(ServerState.RUNNING)
        if self._log_level:
            connection.set_log_level(self._log_level)
        for list_state in self.lists.values():
            list_state.connect(connection)
        self._listener.on_server_changed(self, None)

    async def _connect(self) -> ServerConnection:
        """Connect in the era that worked last time, else in the host's, and restore the subscriptions."""
        transport = self._create_transport(self.config)
        expected_version = self.info.protocol_version or self._context.protocol_version
        discovers_first = expected_version == MODERN_VERSION and not transport.is_legacy_only
        try:
            connection = await self._open_connection(transport, discovers_first)
        except ProxyError as error:
            # Servers on some older SDKs exit when they receive server/discover.
            exited_on_discover = discovers_first and transport.is_closed and not transport.is_request_scoped
            fallback = transport.get_fallback()
            if not (fallback or exited_on_discover):
                raise
            if self._connection:
                self._connection.close(error)
            await self.wait_closed()
            connection = await self._open_connection(fallback or self._create_transport(self.config), False)
        self.info = connection.info
        # This comes before the lists are fetched, so that no change is missed. A refusal does not fail the start.
        subscriptions = [self._subscribe_upstream(connection, topic) for topic in (None, *self.subscriber_counts)]
        await asyncio.gather(*subscriptions, return_exceptions=True)
        return connection

    async def _open_connection(self, transport: Transport, discovers_first: bool) -> ServerConnection:
        """Open `transport` and perform the handshake. Raises `ProxyError`."""
        connection = ServerConnection(self._runtime, self.config, transport, self._context, self)
        self._connection = connection
        await connection.open(discovers_first)
        return connection

    async def wait_closed(self) -> None:
        """Wait for earlier processes to end, as they may hold a lock or a port."""
        pending_tasks = [task for task in self._close_tasks if not task.done()]
        if pending_tasks:
            await asyncio.wait(pending_tasks)

    async def _stop_when_idle(self) -> None:
        """Supervise the RUNNING state."""
        while True:
            self._activity.clear()
            idle_timeout = self._get_idle_timeout()
            remaining = None
            if idle_timeout is not None and not self._is_busy():
                remaining = self._last_activity_at + idle_timeout - time.monotonic()
                if remaining <= 0:
                    break
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(remaining):
                    await self._activity.wait()
        self.was_requested = False
        self._set_state(ServerState.STOPPED)
        self._listener.on_server_changed(self, None)

    def _get_idle_timeout(self) -> float | None:
        """Return the idle seconds after which it stops: None for never, and 0 if it was started only to be listed."""
        if self.config.lazy and not self.was_requested:
            return 0
        return self.config.idle_seconds or None

    def _is_busy(self) -> bool:
        """Return whether stopping would interrupt a request, a task, a first listing or a subscription."""
        connection = self.ready_connection
        has_work = connection and (
            any(connection.iter_host_requests()) or connection.active_tasks or connection.hold_timer
        )
        is_listing = any(each.refresh_task and not each.is_live for each in self.lists.values())
        return bool(has_work or is_listing or self.subscriber_counts)

    async def _restart_for_subscribers(self) -> None:
        """Supervise the FAILED state. A subscription counts as a use, so it restarts the server."""
        if self.subscriber_counts:
            await asyncio.sleep(max(self._backoff.delay, 0.1))
            self.start()

    def _fail(self, cause: str) -> None:
        """Enter FAILED, and set the earliest time of the next start.

        The first failure after a stable run has no back-off, so one crash costs only the time to start again.
        """
        was_stable = self.ready_connection and time.monotonic() - self.ready_at > BACKOFF_RESET_SECONDS
        if was_stable:
            self.failure_count = 0
            self._backoff.reset()
        self.failure_count += 1
        delay = self._backoff.next_delay() if self.failure_count > 1 else 0
        # A request to a remote server never waits out the back-off, since connecting costs little.
        self.restart_not_before = time.monotonic() + (delay if self.config.command else 0)
        reason = f"cannot start: {cause}" if self.state is ServerState.STARTING else cause
        self.error = self._runtime.logger.redact(reason)
        self._failure_cause = cause
        self.stderr_tail = self._connection.transport.get_stderr_tail() if self._connection else ()
        self._runtime.logger.log(self.name, reason)
        self.statistics.record_failure(reason)
        self._set_state(ServerState.FAILED)
        self._listener.on_server_changed(self, None)

    # The cache.

    def _load_cache(self) -> None:
        """Take the handshake and the lists from the cache entry for this config and this kind of host."""
        context = self._context
        client_name = get_raw(context.client_info, "name")
        variant = [context.protocol_version, decode_json(context.capabilities), client_name]
        self._cache = ListCache(self.config, variant, self._runtime.logger)
        cached = None if self.error else self._cache.load()
        self.uncached_kinds = [kind for kind in LIST_KINDS if cached and kind not in cached.lists]
        fields, lists = cached or CacheEntry({}, {})
        for kind, list_state in self.lists.items():
            list_state.set_config(self.config)
            list_state.load_cached([] if self.error else lists.get(kind))
        # Without an entry the previous capabilities remain, as the previous process may still be answering.
        previous = {key: raw for key, raw in self.info.fields.items() if key == "capabilities"}
        self.info = ServerInfo(fields or previous)

    def _save_cache(self) -> None:
        """Store the handshake, and each list that came from the current config."""
        self._save_handle = None
        lists = {}
        has_roots = self._connection and self._connection.roots is not None
        for kind, list_state in self.lists.items():
            if has_roots and kind in (RESOURCES, TEMPLATES) and list_state.definitions:
                continue  # they may be one project's files
            if list_state.is_current_config:
                lists[kind] = list_state.definitions or []
            elif list_state.error and kind in self.uncached_kinds and kind is not TOOLS:
                lists[kind] = []  # it has failed twice, and is not worth a start at every launch
        self._cache.save(CacheEntry(self.info.fields if self.info.protocol_version else {}, lists))

    def _cache_unresponsive_start(self) -> None:
        """Record a slow handshake or first list now, because the host may exit before that times out."""
        if self._connection and not self.has_tool_list():
            self._save_cache()

    def _on_list_updated(self, list_state: ListState, has_changed: bool) -> None:
        """Apply a fetched list to the transport and the cache, and tell the listener."""
        if list_state is self.tool_list and self._connection:
            tools = list_state.definitions or ()
            headers = {tool.raw_name: tool.param_headers for tool in tools if tool.param_headers}
            self._connection.transport.set_param_headers(headers)
        is_worth_saving = (has_changed and list_state.definitions) or not self.get_pending_lists(LIST_KINDS)
        if self._connection and is_worth_saving and not self._save_handle:
            self._save_handle = self._runtime.loop.call_soon(self._save_cache)  # once for lists that arrive together
        self.on_activity()
        self._listener.on_server_changed(self, list_state.kind if has_changed else None)

    # Subscriptions, which outlive a restart.

    async def subscribe(self, topic: Topic, host_id: int) -> None:
        """Add a subscriber, or raise `ProxyError`. Before the handshake it is only counted, for `_connect`.

        Each call that returns needs one `unsubscribe`. After an exception, cancellation included, the subscriber has
        already been removed.
        """
        if len(self.subscriber_host_ids) < 2:
            self.subscriber_host_ids.add(host_id)
        self.subscriber_counts[topic] += 1
        connection = self._connection
        try:
            if self.state is ServerState.FAILED:
                raise self.make_unavailable_error()
            if connection:
                await self._subscribe_upstream(connection, topic)
        except BaseException as error:
            was_replaced = self.state is ServerState.STARTING and self._connection is not connection
            if not (was_replaced and isinstance(error, ProxyError)):  # otherwise the new connection subscribes
                self.unsubscribe(topic)
                raise

    def inherit_subscriber(self, topic: Topic) -> None:
        """Add a subscriber from another process of this server, before this one has started."""
        self.subscriber_counts[topic] += 1

    def unsubscribe(self, topic: Topic) -> None:
        """Remove a subscriber."""
        self.subscriber_counts[topic] -= 1
        if self.subscriber_counts[topic]:
            return
        del self.subscriber_counts[topic]
        if self._connection and self._connection.subscriptions:
            self._connection.subscriptions.unsubscribe(topic)
        self.on_activity()

    async def _subscribe_upstream(self, connection: ServerConnection, topic: Topic | None) -> None:
        """Subscribe on one connection, unless that is no longer needed. The topic None is list changes."""
        is_needed = topic is None or topic in self.subscriber_counts  # its last subscriber may just have left
        if is_needed and connection.subscriptions:
            await connection.subscriptions.subscribe(topic)

    # `ConnectionListener`

    def on_input_request(self, source: ServerMessage, input_request: PendingRequest) -> None:
        self._listener.on_input_request(self, source, input_request)

    def on_notification(self, source: ServerMessage) -> bool:
        return self._listener.on_server_notification(self, source)

    def on_lists_changed(self, kinds: Iterable[ListKind], is_announced: bool) -> None:
        for kind in kinds:
            self.lists[kind].refresh(is_announced)

    def on_activity(self) -> None:
        self._last_activity_at = time.monotonic()
        self._activity.set()

    def on_hold_released(self) -> None:
        self.on_activity()
        self._listener.on_server_changed(self, None)

    def on_session_expired(self, connection: ServerConnection) -> None:
        """Reconnect. A server that rejects a session before it has listed anything fails, to end the cycle."""
        if connection is not self._connection:
            return
        if self.tool_list.is_live or self.tool_list.error:
            self.restart()
        else:
            reason = f"{SESSION_HEADER} was rejected before the first tools/list completed; see the server's log"
            connection.connection_lost(reason)

    def on_connection_lost(self, connection: ServerConnection, reason: str) -> None:
        if connection is self.ready_connection:  # while it is STARTING, `_start` reports the failure
            self._fail(reason)

    def on_process_restarted(self, connection: ServerConnection) -> None:
        """Stop with no failure or back-off. The next use, or a subscriber, connects to the new process."""
        if connection is not self.ready_connection:
            connection.connection_lost("the shared process was restarted")
            return
        self._set_state(ServerState.STOPPED)
        connection.close(self.make_restart_error())
        if self.subscriber_counts:
            self.start()
        self._listener.on_server_changed(self, None)

    def on_connection_closing(self, close_task: asyncio.Task[None]) -> None:
        self._close_tasks = [task for task in (*self._close_tasks, close_task) if not task.done()]

    def retry_request(self, request: PendingRequest) -> None:
        self._listener.retry_request(request)


# ======================================================================================================================
# Hosts: a host's protocol era and suspended requests.
#
# `HostConnection` hides the host's era from routing. Both eras may be in use on one connection, so each request carries
# its own `ClientContext`.
#
# A modern host cannot be sent a request. An input request reaches it as an input_required result to one of its own
# requests, which is then *suspended*: it stays open at its server, and the host's retry resumes it instead of running
# it again.
# ======================================================================================================================

INPUT_RESPONSE_TIMEOUT = 600  # seconds for a modern host to retry with its input responses
MAX_NOTIFICATIONS_BEFORE_INITIALIZED = 100


class HostRequest(PendingRequest):
    """A request from a host.

    Attributes:
        origin: For a resumed request, the connection of its latest retry, whose id it also has.
        server: The server that routing chose; None until then, and for a request that needs no single server.
    """

    origin: HostConnection
    size: int  # of its params as received, in bytes

    # Set by routing.
    server: UpstreamServer | None = None
    route: Route | None = None
    requested_name = ""  # of a tool or prompt that was not found at once
    confirmed_tool: tuple[str, str] | None = None  # the server and the tool that the user has allowed it to run

    # Set by `SuspendedRequests`.
    input_requests: Mapping[str, PendingRequest] = {}  # attached to it, by their key in inputRequests
    is_suspended = False  # it then has no id
    buffered_response: Message | None = None  # if that arrived while it was suspended

    def supports_input_request(self, input_request: PendingRequest) -> bool:
        """Return whether the host can be sent `input_request` in the course of this request."""
        context = self.client_context
        if context.is_modern and self.method not in MULTI_ROUND_TRIP_METHODS:
            return False
        return not context.get_missing_capability(input_request.method, input_request.params)

    async def request_input(self, method: str, params: RawObject) -> Message:
        """Send the host an input request in the course of this one. Raises `ProxyError` if it lacks the capability."""

        def send(input_request: PendingRequest) -> None:
            self.origin.forward_input_request(input_request, self)

        return await send_and_wait(method, params, self.client_context, send)


class SuspendedRequests:
    """The requests that wait for a modern host's retry. Over HTTP, the retry arrives on another connection.

    A request is suspended by answering its id with an input_required result, whose requestState is a random token. A
    retry with that token and the same name and arguments gives the request a new id, on the retry's connection.

    `Proxy` has one instance for all of its hosts. A token works once, and each further round gets a new one. A
    requestState that is not in `requests` may be a modern server's own, so that request is routed like any other.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.requests: dict[RawJSON, HostRequest] = {}  # by requestState
        self._loop = loop
        self._expiry_timers: dict[RawJSON, asyncio.TimerHandle] = {}

    def attach(self, request: HostRequest, input_request: PendingRequest) -> None:
        """Suspend `request` to carry `input_request`, together with any others that arrive in this loop iteration."""
        if len(self.requests) >= MAX_IN_FLIGHT:
            raise ProxyError(f"{MAX_IN_FLIGHT} requests are already waiting for the host's input responses")
        request.input_requests = {**request.input_requests, generate_token()[:8]: input_request}
        self._loop.call_soon(self._suspend, request)

    def resume(self, retry: HostRequest, on_resumed: Callable[[HostRequest], None]) -> None:
        """Put the suspended request in the place of its `retry`. Raises `ProxyError`, and then it stays suspended.

        The requestState of `retry` must be in `requests`. `retry` itself is discarded, so the server never sees its
        params. `on_resumed` may attach further input requests. Those, and any that `retry` leaves unanswered, suspend
        the request again.
        """
        state = retry.params["requestState"]
        responses = split_object(retry.params.get("inputResponses"))
        self._validate_retry(self.requests[state], retry, responses)
        request = self.requests.pop(state)
        self._expiry_timers.pop(state).cancel()
        request.origin = retry.origin
        request.id = retry.id
        request.progress_token = retry.progress_token
        request.client_context = retry.client_context
        request.origin.register_incoming(request)
        for key, input_request in request.input_requests.items():
            if key in responses:
                input_request.set_response(Message(None, None, "result", split_object(responses[key]), responses[key]))
            elif not request.supports_input_request(input_request):
                input_request.set_error(ProxyError("the host no longer declares the capability", METHOD_NOT_FOUND))
        request.is_suspended = False  # only now, so that a response caused by the above has been buffered
        if request.buffered_response:
            request.origin.respond(request, request.buffered_response)
        else:
            on_resumed(request)
            self._suspend(request)

    def cancel_all(self, host: HostConnection) -> None:
        """Cancel the requests of a host that can no longer retry them."""
        for state, request in list(self.requests.items()):
            if request.origin is host:
                self._expiry_timers[state].cancel()
                self._expire(state)

    def _suspend(self, request: HostRequest) -> None:
        """Send the host a request's open input requests, if it has any, and wait for the retry."""
        request.input_requests = {key: each for key, each in request.input_requests.items() if not each.is_done}
        if not request.input_requests or request.is_done or request.is_suspended:
            return
        state = encode_json(generate_token())
        input_requests = {key: self._serialize_input_request(each) for key, each in request.input_requests.items()}
        result = {
            "resultType": '"input_required"',
            "inputRequests": join_object(input_requests),
            "requestState": state,
            "_meta": SERVER_INFO_META,
        }
        request.origin.send_interim_result(request, make_result(result))
        request.id = None
        request.is_suspended = True
        self.requests[state] = request
        self._expiry_timers[state] = self._loop.call_later(INPUT_RESPONSE_TIMEOUT, self._expire, state)

    def _expire(self, state: RawJSON) -> None:
        """Cancel a suspended request that was not retried."""
        del self._expiry_timers[state]
        request = self.requests.pop(state)
        request.is_suspended = False
        request.origin.cancel_incoming(request, encode_json("the host did not retry with its input responses"))

    @staticmethod
    def _serialize_input_request(input_request: PendingRequest) -> RawJSON:
        """Return an input request as a member of inputRequests, which has no id, task or progress token."""
        params = {key: value for key, value in input_request.params.items() if key not in ("task", "_meta")}
        if input_request.extra_meta:
            params["_meta"] = f"{{{input_request.extra_meta}}}"
        return join_object({"method": encode_json(input_request.method), "params": join_object(params)})

    @staticmethod
    def _validate_retry(request: HostRequest, retry: HostRequest, responses: RawObject) -> None:
        """Raise `ProxyError` unless `retry` repeats `request`, so that a confirmation covers no other call."""

        def get_request_key(message: Message) -> object:
            return message.method, [
                decode_json(message.fields.get(key)) or None for key in ("name", "uri", "arguments")
            ]

        if get_request_key(retry.message) != get_request_key(request.message):
            raise make_request_state_error()
        route = request.route
        if route and route.public_name == decode_json_string(retry.params.get("name")):
            retry.origin.transport.validate_headers(retry.message, route.definition.param_headers)
        if any(key in responses and responses[key][0] != "{" for key in request.input_requests):
            raise ProxyError("each member of inputResponses must be an object", INVALID_PARAMS)


class HostEventListener(Protocol):
    """What a `HostConnection` reports to.

    `Router` implements it. Every request that is given to `route_request` must be ended, now or later, so that method
    must turn its own exceptions into the request's error.
    """

    host_id: int
    logs_calls: bool  # if so, `on_request_finished` is called for every request

    def route_request(self, request: HostRequest) -> None:
        """Handle a new request."""

    def deliver_response(self, request: HostRequest, response: Message) -> None:
        """Rewrite a response, and pass it to `HostConnection.respond`."""

    def on_request_resumed(self, request: HostRequest) -> None:
        """A suspended request can carry input requests again."""

    def on_request_finished(self, request: HostRequest, response: Message | None) -> None:
        """A request that had input requests attached, or that is logged, has ended."""

    def on_host_initialized(self, host: HostConnection) -> None:
        """The host has sent `initialize`."""

    def on_host_notification(self, message: Message) -> None:
        """A legacy host has sent a notification for servers."""


class HostConnection(JSONRPCConnection):
    """One connection from a host.

    It lasts for the process on stdio, for a session with a legacy HTTP host, and for one request with a modern HTTP
    host.

    Attributes:
        disconnected: Resolved when the transport reports that the host has gone. That ends no request: the owner calls
            `abandon_requests`, or waits for `is_drained` and calls `fail_requests`.
    """

    accepts_batches = False  # until `initialize` selects `BATCH_VERSION`

    def __init__(
        self, runtime: Runtime, transport: Transport, listener: HostEventListener, suspended: SuspendedRequests
    ) -> None:
        self.client_context: ClientContext | None = None  # of its legacy session, if it has one
        self.disconnected: asyncio.Future[None] = runtime.loop.create_future()
        self._listener = listener
        self._suspended = suspended
        self._is_initialized = False  # until then, a legacy host is sent only responses
        self._context_by_meta: dict[RawJSON | None, ClientContext] = {}  # of the last call; see `_on_request`
        self._early_notifications: list[Message] = []
        self._early_input_requests: dict[PendingRequest, RawJSON | None] = {}  # each with its related request's id
        super().__init__(runtime, "host", transport)

    # Requests and notifications from the host.

    def _on_request(self, message: Message, related_request_id: RawJSON | None) -> None:
        """Give a request its client context and route it, or resume the suspended request that it retries."""
        listener = self._listener
        request = HostRequest(self, message, listener.deliver_response, listener.host_id)
        request.size = len(message.raw_payload)
        message.raw_payload = ""  # the params will be joined anew, so this copy would only take memory
        self.register_incoming(request)
        fields = message.fields
        # A host repeats its `_meta`, or the lack of one, in call after call, so the last one is not resolved again.
        context = self._context_by_meta.get(fields.get("_meta"))
        if context and message.method == "tools/call" and "requestState" not in fields:
            request.client_context = context
        else:
            try:
                self._resolve_client_context(request, fields.get("_meta"))
                if request.client_context.is_modern and fields.get("requestState") in self._suspended.requests:
                    self._suspended.resume(request, listener.on_request_resumed)
                    return
            except Exception as error:
                request.client_context = self.client_context or DEFAULT_CLIENT_CONTEXT
                request.set_error(self.runtime.to_proxy_error(error))
                return
        listener.route_request(request)

    def _resolve_client_context(self, request: HostRequest, meta: RawJSON | None) -> None:
        """Decide a request's era, and fill in what its `_meta` holds. Raises `ProxyError`.

        `initialize` starts a legacy session, or replaces it. A request is modern if it states a version that is not a
        legacy one, if it is server/discover, or if there is no session; in the last case, a missing version is an
        error. The exception is `ping`, which a legacy host may send before `initialize`.
        """
        context_fields, request.progress_token, request.extra_meta = parse_request_meta(meta or "{}")
        method = request.method
        states_modern_version = context_fields[0] and context_fields[0] not in LEGACY_VERSIONS_JSON
        if method == "initialize" and not self.transport.is_request_scoped:
            context = self._initialize(request.params)
        elif states_modern_version or method == "server/discover" or not (self.client_context or method == "ping"):
            context = parse_client_context(*context_fields)
        else:
            context = self.client_context or DEFAULT_CLIENT_CONTEXT
            if not self._is_initialized and method != "ping":  # some hosts omit notifications/initialized
                self._mark_initialized()
        request.client_context = context
        if method in (LEGACY_ONLY_METHODS if context.is_modern else MODERN_ONLY_METHODS):
            raise ProxyError(f"protocol version {context.protocol_version} has no method {method}", METHOD_NOT_FOUND)
        holds_only_context = not request.progress_token and not request.extra_meta
        if method == "tools/call" and holds_only_context and (context.is_modern or self._is_initialized):
            self._context_by_meta = {meta: context}

    def _initialize(self, params: RawObject) -> ClientContext:
        """Start the legacy session. A host that asks for an unknown version is offered the newest legacy one."""
        version = decode_json_string(params.get("protocolVersion"))
        if version is None:
            raise ProxyError("initialize needs a protocolVersion", INVALID_PARAMS)
        if version not in LEGACY_VERSIONS:
            version = LEGACY_VERSIONS[0]
        client_info = params.get("clientInfo", "null")
        if violates_schema(client_info, IMPLEMENTATION_SCHEMA):
            client_info = IMPLEMENTATION_INFO
        capabilities = join_object(split_object(params.get("capabilities")))
        self.client_context = ClientContext(version, capabilities, client_info)
        self._context_by_meta = {}
        self.accepts_batches = version == BATCH_VERSION
        self._listener.on_host_initialized(self)
        return self.client_context

    def _mark_initialized(self, _: object = None) -> None:
        """End the legacy handshake, and send what was waiting for that."""
        for request in self.incoming_requests.values():
            if request.method == "initialize" and request.task and not request.task.done():
                request.task.add_done_callback(self._mark_initialized)  # the host has not waited for the result
                return
        if self.client_context and not self._is_initialized:
            self._is_initialized = True
            for message in self._early_notifications:
                self.notify(message)
            for input_request, related_request_id in self._early_input_requests.items():
                self._send_input_request(input_request, related_request_id)
            self._early_notifications.clear()
            self._early_input_requests.clear()

    def set_log_level(self, log_level: str) -> None:
        """Set the log level of the legacy session."""
        if self.client_context:
            self.client_context = self.client_context.with_log_level(log_level)
            self._context_by_meta = {}

    def _on_notification(self, message: Message, related_request_id: RawJSON | None) -> None:
        if message.method == NOTIFY_INITIALIZED:
            self._mark_initialized()
        elif message.method != NOTIFY_CANCELLED and self.client_context:
            self._listener.on_host_notification(message)

    def _on_malformed(self, line: bytes, error: MalformedMessageError) -> None:
        """Respond with the error. Older versions require an id, so they get null if there is none."""
        id = error.id
        context = self.client_context
        if not id and context and not has_feature(context.protocol_version, Feature.ERRORS_WITHOUT_ID):
            id = "null"
        self._send_response(id, ErrorResponse(error), self._reserve_batch_slot())

    # Messages to the host.

    def respond(self, request: HostRequest, response: Message | None) -> None:
        """Translate a response to the host's version and send it. A suspended request keeps it for its retry."""
        if request.is_suspended:
            request.buffered_response = response
            return
        context = request.client_context
        if response is None:
            pass
        elif response.payload_key == "error":
            translate_error_code(response, context.is_modern)
        elif context.is_modern:
            add_modern_fields(response, request.method)
        # Most results need no change, and this test saves looking inside them.
        elif "structuredContent" in response.fields or not context.has_structured_content:
            wraps_output = bool(request.route and request.route.definition.wraps_output)
            downgrade_result(response, request.method, context.protocol_version, wraps_output)
        super().respond(request, response)
        if request.input_requests or self._listener.logs_calls:
            self._listener.on_request_finished(request, response)

    def send_interim_result(self, request: HostRequest, result: Message) -> None:
        """Answer the host's id without ending the request, which is being suspended."""
        super().respond(request, result)

    def notify(self, message: Message, related_request_id: RawJSON | None = None) -> None:
        """Send a notification. One that belongs to no request waits until the legacy handshake has ended."""
        if related_request_id or self._is_initialized:
            super().notify(message, related_request_id)
        elif len(self._early_notifications) < MAX_NOTIFICATIONS_BEFORE_INITIALIZED:
            self._early_notifications.append(message)

    def forward_input_request(self, input_request: PendingRequest, parent_request: HostRequest | None) -> None:
        """Send an input request: to a legacy host directly, to a modern one by suspending `parent_request`.

        The host's response arrives through the callback of `input_request`.

        Args:
            parent_request: The host's request that is to carry it. Only a legacy session can do without one.

        Raises:
            ProxyError: The host lacks the capability or a way to receive it, or a limit is exceeded. Nothing was sent,
                and the caller must end `input_request`.
        """
        context = self.client_context or DEFAULT_CLIENT_CONTEXT
        if parent_request:
            context = parent_request.client_context
        method = input_request.method
        missing = context.get_missing_capability(method, input_request.params)
        if missing:
            raise ProxyError(f"the host has not declared the capability {encode_json(missing)}", METHOD_NOT_FOUND)
        input_request.params = translate_input_request(method, input_request.params, context.protocol_version)
        meta = parse_request_meta(input_request.params.get("_meta", "{}"))
        input_request.progress_token = meta.progress_token
        input_request.extra_meta = meta.extra_meta
        if sum(map(len, input_request.params.values())) > self.runtime.max_message_bytes:
            raise ProxyError(format_size_error(self.runtime.max_message_bytes))

        if not context.is_modern:
            related_request_id = parent_request.id if parent_request and not parent_request.is_done else None
            self._send_input_request(input_request, related_request_id)
        elif (
            parent_request
            and parent_request.method in MULTI_ROUND_TRIP_METHODS
            and method in INPUT_REQUEST_CAPABILITIES
        ):
            self._suspended.attach(parent_request, input_request)
        else:
            raise ProxyError(f"the host's protocol version has no way to be sent {method}", METHOD_NOT_FOUND)

    def _send_input_request(self, input_request: PendingRequest, related_request_id: RawJSON | None) -> None:
        """Send a legacy host an input request, once its handshake has ended."""
        if not self._is_initialized:
            # Only open ones are kept, so `MAX_PENDING_INPUT_REQUESTS` limits each server's share.
            open_requests = {each: id for each, id in self._early_input_requests.items() if not each.is_done}
            self._early_input_requests = {**open_requests, input_request: related_request_id}
        elif self.disconnected.done():
            input_request.set_error(ProxyError("the host has disconnected"))
        elif not input_request.is_done:
            self.send_request(input_request, "", related_request_id)

    # Closing.

    def connection_lost(self, reason: str) -> None:
        if not self.disconnected.done():
            self.disconnected.set_result(None)

    def is_drained(self) -> bool:
        """Return whether only listen streams are still open."""
        return all(request.method == LISTEN for request in self.incoming_requests.values())

    def abandon_requests(self) -> None:
        """Cancel the requests of a host that has disconnected."""
        self._fail_pending_requests(ProxyError("the host has disconnected"))

    def fail_requests(self, error: ProxyError) -> None:
        """Answer every open request with `error`, except that a listen stream ends normally."""
        for id, request in list(self.incoming_requests.items()):
            if request.method == LISTEN:
                request.set_response(make_result({"_meta": join_object({META_SUBSCRIPTION_ID: id})}))
            else:
                request.set_error(error)


# ======================================================================================================================
# Stores: pins and the call log.
#
# These are the files that routing writes. Neither holds arguments or results.
# ======================================================================================================================

PinnedDefinitions = dict[str, list[str]]  # by tool name, as canonical JSON


class PinStore:
    """The definitions of a server's tools that the user has approved, and those that hosts have seen since.

    A tool has a list of them, because a server may define it differently for different hosts. The file is keyed by the
    server's name alone, so that an upgrade or a new command does not approve everything again. The methods that write
    block on a lock and on the disk. All raise `ProxyError`.

    The first list that is seen is approved without asking. An instance holds one snapshot of a server's tools, and
    caches nothing from the file, which other processes also write.
    """

    def __init__(self, server_name: str, tools: Iterable[Definition]) -> None:
        """`tools` are the server's current definitions."""
        self._file = StateFile.locate("pins", server_name, server_name)
        self._current: PinnedDefinitions = {
            tool.name: [json.dumps(decode_json(tool.serialize()), sort_keys=True)] for tool in tools
        }

    def load(self) -> dict[str, PinnedDefinitions]:
        """Return the "approved" and "pending" definitions, or {} if the server has never been seen."""
        state = self._file.load()
        if state and not all(is_dict_of(state.get(key), is_string_list) for key in ("approved", "pending")):
            raise ProxyError(f"cannot read {self._file.path}: the file is damaged; repair or delete it")
        return state

    def find_unapproved(self, state: Mapping[str, PinnedDefinitions]) -> PinnedDefinitions:
        """Return the current definitions that `state` does not approve."""
        approved = state["approved"]
        return {name: texts for name, texts in self._current.items() if texts[0] not in approved.get(name, ())}

    def create(self) -> None:
        """Approve the current definitions, unless the server has been seen before."""
        with self._file.lock():
            if not self.load():
                self._file.save({"approved": self._current, "pending": {}})

    def record_pending(self, definitions: PinnedDefinitions) -> None:
        """Keep definitions that a host was not shown, for `approve`, whose own connection may see other ones."""
        with self._file.lock():
            state = self.load()
            if state:
                self._file.save({**state, "pending": {**state["pending"], **definitions}})

    def iter_changes(self) -> Iterator[tuple[str, list[str], list[str]]]:
        """Yield the name of each new or changed tool, its approved definitions, and those that approval would store.

        Approving a changed tool revokes its earlier definitions. Only if the current definition is approved already are
        they kept, beside the pending one.
        """
        state = self.load()
        for name in {**self._current, **state.get("pending", {})}:
            approved = get_nested(state, "approved", name) or []
            current = self._current.get(name, [])
            proposed = current + (get_nested(state, "pending", name) or [])
            if current and current[0] in approved:  # what is pending is then for another host
                proposed += approved
            if not set(proposed) <= set(approved):
                yield name, approved, list(dict.fromkeys(proposed))

    def approve(self, definitions: PinnedDefinitions) -> None:
        """Replace the approved definitions of these tools, keep those of the others, and clear all pending ones."""
        with self._file.lock():
            self._file.save({"approved": {**self.load().get("approved", {}), **definitions}, "pending": {}})


class CallLog:
    """The --log file: one JSON line for each tool call, prompt or resource read.

    All routers share one instance, on the loop. A line's "time" is that of the `flush` that wrote it, and `flush` must
    be called once more before the process exits.
    """

    FLUSH_DELAY = 0.05  # seconds for which lines are collected

    def __init__(self, runtime: Runtime, path: str) -> None:
        """Raises `UsageError` if the file cannot be opened."""
        self._runtime = runtime
        self._path = expand_path(path)
        self._lines: list[str] = []
        try:
            self._fd = open_private(self._path, os.O_WRONLY | os.O_APPEND)
        except OSError as error:
            reason = format_exception_reason(error)
            raise UsageError(f"--log {path}: {reason}; name a file that can be written") from None

    def record(self, request: HostRequest, response: Message | None) -> None:
        """Add a line for a request that has ended; `response` is None if it was cancelled."""
        if request.route:
            server_name = encode_json_string(request.route.server_name)
            name = request.route.public_name
        else:
            # Without a route the name is the host's own text, which may be of any length and may hold a secret.
            server_name = encode_json(request.server and request.server.name)
            raw_name = request.params.get("name") or request.params.get("uri")
            name = request.requested_name or decode_json_string(raw_name) or ""
            name = re.sub("(?s)(?<=://)[^/?#]*@|[?#].*", "", name[:2000])  # a URI's login and query are arguments
            name = self._runtime.logger.redact(name)
        if not self._lines:
            self._runtime.loop.call_later(self.FLUSH_DELAY, self.flush)
        response_size = len(response.serialize_payload()) if response else 0
        self._lines.append(
            f'"server":{server_name},"method":"{request.method}","name":{encode_json_string(name)},'
            f'"ms":{(time.monotonic() - request.started_at) * 1000:.2f},'
            f'"requestBytes":{request.size},"responseBytes":{response_size},'
            f'"outcome":"{self._classify_outcome(request, response)}"}}\n'
        )

    def flush(self) -> None:
        """Write the collected lines. A failure is logged, and does not affect any request."""
        if not self._lines:
            return
        line_start = time.strftime('{"time":"%Y-%m-%dT%H:%M:%SZ",', time.gmtime())
        text = line_start + line_start.join(self._lines)
        self._lines = []
        try:
            self._reopen_if_renamed()
            write_all(self._fd, text.encode())
        except OSError as error:
            self._runtime.logger.log_proxy_message(f"--log: a call was not recorded: {format_exception_reason(error)}")

    def _reopen_if_renamed(self) -> None:
        """Follow a log rotation. If the new file cannot be opened, the old one stays in use."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._fd)):
                return
        with contextlib.suppress(OSError):
            old_fd = self._fd
            self._fd = open_private(self._path, os.O_WRONLY | os.O_APPEND)
            os.close(old_fd)

    @staticmethod
    def _classify_outcome(request: HostRequest, response: Message | None) -> str:
        """Return a line's "outcome". A tool result that no server produced is mcproxy's refusal."""
        if not response:
            return "cancelled"
        if response.payload_key == "error":
            return "error"
        if response.fields.get("isError") == "true":
            was_sent = bool(request.target_id)
            return "refused" if request.route and not was_sent else "tool_error"
        if response.fields.get("resultType") == '"input_required"':
            return "input_required"
        return "ok"


# ======================================================================================================================
# Large results: storing, shortening, paging and searching them.
#
# With `maxResultChars`, a longer tool result is stored whole, and the model gets its beginning and an id for the
# `read_result` tool. A shortened result cannot satisfy the tool's output schema, so such a server's tools are listed
# without one.
#
# All results share one unnamed temporary file, used as a ring. It is therefore private, bounded, outside resident
# memory, and gone when the process ends in any way.
# ======================================================================================================================

MAX_RESULT_STORE_BYTES = 512_000_000
MAX_STORED_RESULTS = 10_000
RESULT_CHUNK_CHARS = 1 << 16  # the granularity at which character offsets are mapped to bytes
PAGE_NOTICE_CHARS = 100  # of a page's limit, kept for the line that says where to continue
MAX_MATCH_CHARS = 500  # shown of one matching line
PATTERN_TIMEOUT = 2  # seconds for a regular expression
MAX_PATTERN_MATCHES = 10_000  # lines in one response

# A regular expression can backtrack for hours and cannot be interrupted, so it runs in a process of its own. That
# reads the pattern as a line of JSON, then the text, and prints the offset of the first match in each line.
# Its alarm ends it even if the proxy has been killed meanwhile.
REGEX_SEARCH_SCRIPT = """
import json, re, signal, sys, warnings
warnings.simplefilter("ignore")
pattern, offset, max_matches, timeout = json.loads(sys.stdin.buffer.readline())
if hasattr(signal, "alarm"):
    signal.alarm(int(timeout) + 2)
text = sys.stdin.buffer.read().decode(errors="surrogatepass")
search = re.compile(pattern, re.MULTILINE).search
for _ in range(max_matches):
    match = search(text, offset)
    if not match:
        break
    print(match.start())
    offset = text.find("\\n", match.start()) + 1
    if not offset:
        break
"""

READ_RESULT_TOOL_NAME = "read_result"
READ_RESULT_PROPERTIES = {
    "id": {"type": "string", "description": "The result_id of a shortened result"},
    "offset": {"type": "integer", "description": "The character to start at; 0 if left out"},
    "limit": {"type": "integer", "description": "The most characters to give"},
    "pattern": {"type": "string", "description": "Give only the lines with this text or regular expression"},
}
READ_RESULT_DESCRIPTION = "Read on in a tool result that was shortened, or search it for lines, with their offsets."


class StoredResult(NamedTuple):
    """The location of a text in a `ResultStore`. It is valid only until the next `add`, which may overwrite it."""

    host_id: int
    char_count: int
    max_chars: int  # of a page
    chunk_offsets: Sequence[int]  # in the file: one for every RESULT_CHUNK_CHARS characters, and then the end


class ResultStore:
    """The texts of shortened results, for all hosts. The oldest are evicted as the ring fills.

    Texts are written consecutively as UTF-8, with "surrogatepass" because a JSON string may hold a lone surrogate. One
    that would pass `MAX_RESULT_STORE_BYTES` starts at offset 0 instead, so each is contiguous. Reads and writes share
    the file position, so only the loop may call the methods.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._write_offset = 0
        self._results: OrderedDict[str, StoredResult] = OrderedDict()  # oldest first

    def add(self, text: str, host_id: int, max_chars: int) -> str:
        """Store a text and return its random id.

        Args:
            host_id: The only host that may read it.
            max_chars: The server's "maxResultChars", which also limits each response of read_result for this text.

        Raises:
            OSError: The file cannot be created or written. Older results may have been evicted nonetheless.
        """
        starts = range(0, len(text), RESULT_CHUNK_CHARS)
        chunks = [text[start : start + RESULT_CHUNK_CHARS].encode(errors="surrogatepass") for start in starts]
        self._make_room(sum(map(len, chunks)))
        file = self._file or self._open_file()
        file.seek(self._write_offset)
        for chunk in chunks:
            write_all(file.fileno(), chunk)
        chunk_offsets = list(itertools.accumulate(map(len, chunks), initial=self._write_offset))
        self._write_offset = chunk_offsets[-1]
        result_id = generate_token()[:24]
        self._results[result_id] = StoredResult(host_id, len(text), max_chars, chunk_offsets)
        return result_id

    def get(self, result_id: str, host_id: int) -> StoredResult:
        """Return a host's result. Raises the same `ProxyError` for an unknown id, an evicted one and another host's."""
        result = self._results.get(result_id)
        if not result or result.host_id != host_id:
            reason = "it was evicted to make room for newer results, or the id is unknown"
            raise ProxyError(f'there is no result "{result_id[:50]}": {reason}; call the tool again', INVALID_PARAMS)
        return result

    def read_bytes(self, result: StoredResult, first_chunk: int = 0, chunk_count: int = sys.maxsize) -> bytes:
        """Return consecutive chunks of a result, by default all, as UTF-8. A chunk never ends within a character."""
        assert self._file
        offsets = result.chunk_offsets[first_chunk:][: chunk_count + 1]
        self._file.seek(offsets[0])
        return self._file.read(offsets[-1] - offsets[0])

    def read_page(self, result: StoredResult, offset: int, limit: int) -> str:
        """Return up to `limit` characters from `offset`."""
        first_chunk, skipped_chars = divmod(offset, RESULT_CHUNK_CHARS)
        chunk_count = math.ceil((skipped_chars + limit) / RESULT_CHUNK_CHARS)
        text = self.read_bytes(result, first_chunk, chunk_count).decode(errors="surrogatepass")
        return text[skipped_chars : skipped_chars + limit]

    def close(self) -> None:
        """Delete all results."""
        if self._file:
            self._file.close()

    def _open_file(self) -> IO[bytes]:
        """Create the temporary file, on first use. Raises `OSError`."""
        import tempfile

        directory = get_app_path("cache")  # rather than /tmp, which is often in memory
        try:
            make_private_directory(directory)
            self._file = tempfile.TemporaryFile(buffering=0, dir=directory)
        except OSError:
            self._file = tempfile.TemporaryFile(buffering=0)
        return self._file

    def _make_room(self, size: int) -> None:
        """Evict what the next `size` bytes will overwrite. The oldest results are those just after the write offset."""
        if self._write_offset + size > MAX_RESULT_STORE_BYTES:
            self._evict_until(math.inf)
            self._write_offset = 0
        self._evict_until(self._write_offset + size)
        if len(self._results) >= MAX_STORED_RESULTS:
            self._results.popitem(last=False)

    def _evict_until(self, end_offset: float) -> None:
        """Evict the results that start between the write offset and `end_offset`."""
        while self._results and self._write_offset <= next(iter(self._results.values())).chunk_offsets[0] < end_offset:
            self._results.popitem(last=False)


def _get_block_text(block: Any) -> str | None:
    """Return the text of a text block or an embedded text resource."""
    text = get_nested(block, "resource", "text") or get_nested(block, "text")
    return text if isinstance(text, str) else None


def _repeats_text(structured: RawJSON, text: str) -> bool:
    """Return whether structured content only repeats `text`, as when an SDK derives one from the other.

    That is so if the value, or its only member as in {"result": ...}, equals `text` or the JSON value in `text`.
    """
    value = decode_json(structured)
    values = [value]
    if isinstance(value, dict) and len(value) == 1:
        values += value.values()
    if text in values:
        return True
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text) in values
    return False


def shorten_result(result: Message, store_text: Callable[[str], str], max_chars: int) -> None:
    """Shorten a tool result in place, if its text and structured content together exceed `max_chars` characters.

    The text blocks, the embedded text resources and the structured content are joined and stored. The result then has
    one text block, with the beginning of that text and its id, followed by the other blocks, such as images, which do
    not count towards the limit. `structuredContent` is removed.

    Args:
        store_text: Stores the whole text and returns its id. If it raises, `result` is unchanged.
    """
    content = result.fields.get("content", "[]")
    structured = result.fields.get("structuredContent", "null")
    if structured == "null":
        structured = ""
    if len(content) + len(structured) <= max_chars:  # no text has more characters than its JSON has bytes
        return
    texts = []
    other_blocks = []
    for raw, block in iter_decoded_elements(content):
        block_text = _get_block_text(block)
        if block_text is None:
            other_blocks.append(raw)
        else:
            texts.append(block_text)
    text = "\n".join(texts)
    char_count = sum(map(len, texts))
    if char_count <= max_chars and char_count + len(from_raw(structured)) <= max_chars:
        return

    if structured and not (text and _repeats_text(structured, text)):
        structured_text = _unescape_unicode(from_raw(structured))
        text = f"{text}\n{structured_text}" if text else structured_text
    result_id = store_text(text)

    def format_notice(shown_count: int) -> str:
        notice = (
            f"[Shown: {shown_count} of {len(text)} characters. For more, call read_result with an offset or a pattern.]"
        )
        return f"\n{notice}\nresult_id: {result_id}"

    # The notice counts towards `max_chars`. Its length depends on that of the head, so its longest form is reserved.
    head = text[: max_chars - len(format_notice(max_chars))]
    result.set_field("content", join_array([make_text_content(head + format_notice(len(head))), *other_blocks]))
    result.set_field("structuredContent", None)


def _unescape_unicode(json_text: str) -> str:
    """Return JSON with its Unicode escapes replaced by characters, so that a search pattern can match them."""
    if "\\u" not in json_text:
        return json_text
    return re.sub(JSON_STRING_PATTERN, lambda match: json.dumps(json.loads(match[0]), ensure_ascii=False), json_text)


def find_matching_lines(data: bytes, pattern: str, offset: int, max_chars: int) -> str:
    """Return the lines of a UTF-8 text that match `pattern`, each after its offset. This blocks. Raises `ProxyError`.

    The pattern is tried as plain text and, if that finds nothing, as a regular expression. Offsets count characters, so
    they are valid as the "offset" of read_result:

        find_matching_lines(b"one\\ntwo\\ntwenty", "tw", 0, 1000) == "4: two\\n8: twenty"

    Args:
        offset: Where the search starts.
        max_chars: The limit of the output. If more lines match than fit, or than `MAX_PATTERN_MATCHES`, the last line
            gives the offset to continue from.
    """
    text = data.decode(errors="surrogatepass")
    match_offsets: Iterable[int] = _iter_literal_matches(text, pattern, offset)
    # Without a metacharacter the regular expression would find nothing either, so no process is started for it.
    if re.search(r"[][\\.^$*+?{}|()]", pattern) and text.find(pattern, offset) < 0:
        match_offsets = _search_regex(data, pattern, offset)
    lines: list[str] = []
    remaining_chars = max_chars - PAGE_NOTICE_CHARS
    width = max(1, min(MAX_MATCH_CHARS, remaining_chars - 20))
    for match_offset in match_offsets:
        start = text.rfind("\n", 0, match_offset) + 1
        is_long_line = len(text[start : start + width + 1].partition("\n")[0]) > width
        if is_long_line and match_offset - start > width // 2:
            start = match_offset - width // 2  # a long line is shown around the match
        line = f"{start}: " + text[start : start + width].partition("\n")[0].removesuffix("\r")
        remaining_chars -= len(line) + 1
        if (remaining_chars < 0 and lines) or len(lines) == MAX_PATTERN_MATCHES:
            lines.append(f"[There are more matches. Continue with offset={start}.]")
            break
        lines.append(line)
    return "\n".join(lines) or "No line matches."


def _iter_literal_matches(text: str, pattern: str, offset: int) -> Iterator[int]:
    """Yield the offset of the first occurrence in each line."""
    match_offset = text.find(pattern, offset)
    while match_offset >= 0:
        yield match_offset
        line_end = text.find("\n", match_offset)
        if line_end < 0:
            return
        match_offset = text.find(pattern, line_end + 1)


def _search_regex(data: bytes, pattern: str, offset: int) -> list[int]:
    """Return the offset of the first match in each line, from `REGEX_SEARCH_SCRIPT`. Raises `ProxyError`."""
    max_matches = MAX_PATTERN_MATCHES + 1  # the last one is where the next search continues
    header = encode_json([pattern, offset, max_matches, PATTERN_TIMEOUT]).encode() + b"\n"
    argv = [sys.executable, "-I", "-S", "-c", REGEX_SEARCH_SCRIPT]
    flags = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    try:
        search = subprocess.run(
            argv, input=header + data, capture_output=True, timeout=PATTERN_TIMEOUT, creationflags=flags
        )
    except subprocess.TimeoutExpired:
        raise ProxyError(
            f"the pattern took more than {PATTERN_TIMEOUT:g} s; use a simpler one", INVALID_PARAMS
        ) from None
    except OSError as error:
        raise ProxyError(f"cannot run a regular expression: {format_exception_reason(error)}", INVALID_PARAMS) from None
    if search.returncode:
        # The last line of the script's traceback is "ExceptionType: reason".
        reason = search.stderr.decode(errors="replace").strip().rpartition("\n")[2].rpartition(": ")[2]
        message = f"no line has this text, and it is not a valid regular expression: {truncate(reason, 100)}"
        raise ProxyError(message, INVALID_PARAMS)
    return list(map(int, search.stdout.split()))


# ======================================================================================================================
# Server pool: which process serves which host.
#
# With one host, every server is *dedicated* to it. With several, a process is *shared* only while it cannot tell them
# apart. A legacy server keeps one client's roots, and over stdio its input requests and logs name no request. So once
# such a server sends an input request, each host gets a process of its own, and the cache remembers that.
#
# `HostServers` is one host's view: a process for each configured name, whether shared or dedicated.
# ======================================================================================================================

# Seconds that a response waits for a server's lists, counted from that server's start or from the request to refresh.
CACHED_LIST_TIMEOUT = 0.5
HANDSHAKE_TIMEOUT = 2
LIST_TIMEOUT = 15
FAILED_LIST_RETRY_SECONDS = 2  # between attempts to start a server that has never been listed

# A shared server is offered every kind of input, so that it reveals whether it uses any.
SHARED_CAPABILITIES = {
    "roots": {"listChanged": True},
    "sampling": {},
    "elicitation": {"form": {}, "url": {}},
    "extensions": {APPS_EXTENSION: {"mimeTypes": ["text/html;profile=mcp-app"]}, TASKS_EXTENSION: {}},
}


class ProxyOptions(NamedTuple):
    """The settings that all routers of a `Proxy` have in common.

    Attributes:
        search_enabled: --search: tools/list has the search tools in place of the servers' tools.
        has_many_hosts: The process outlives each host, so a disconnect cancels that host's requests and closes its
            router. True under --listen and in the sharing daemon.
        wait_for_live_lists: A host's first request starts no server by itself, and a wait for a list has no deadline
            and is not ended by the cache. True for the command line and in the sharing daemon.
    """

    search_enabled: bool = False
    has_many_hosts: bool = False
    wait_for_live_lists: bool = False
    shortens_results: bool = True  # False for the command line, where a result id would expire at once


class HostListener(ServerEventListener, Protocol):
    """One host's router, as the pool sees it."""

    host_id: int

    def on_pool_changed(self) -> None:
        """The configs have changed, or a server has stopped being shared.

        The host must look up each of its servers again, stop those that are no longer configured, and republish their
        lists. This is also called when pins change, and may be called when nothing has.
        """


class SharedServer:
    """A process that several hosts use. It passes a message to a host only if that is certainly its recipient.

    It is the `ServerEventListener` of `server`, in the position that a `Router` has for a dedicated server. To *split*
    is to stop sharing for good: the pool drops this object, and each host gets a dedicated server.
    """

    def __init__(
        self,
        logger: StderrLogger,
        create_server: Callable[[SharedServer], UpstreamServer],
        on_split: Callable[[], None],
    ) -> None:
        """`create_server` is called at once, with this object as the listener. `on_split` is called after a split."""
        self._logger = logger
        self._on_split = on_split
        self._hosts: dict[int, HostListener] = {}
        self.server = create_server(self)

    def add_host(self, host: HostListener) -> None:
        """Start reporting to a host."""
        self._hosts[host.host_id] = host

    def remove_host(self, host: HostListener) -> None:
        """Stop reporting to a host."""
        self._hosts.pop(host.host_id, None)

    def _get_served_host_ids(self, connection: ServerConnection) -> set[int]:
        """Return the hosts whose data the process may hold. Lists do not count. Exact only for fewer than two hosts."""
        return connection.host_ids | self.server.subscriber_host_ids

    def _find_recipient(self, source: ServerMessage) -> HostListener | None:
        """Return the host that caused a message: by its request, by its task, or as the only one ever served."""
        connection = source.connection
        task_id = get_raw(source.message.fields.get("_meta"), *RELATED_TASK_PATH[1:])
        request = source.parent_request or connection.active_tasks.get(task_id or "")
        host_ids = {request.host_id} if request else self._get_served_host_ids(connection)
        if len(host_ids) != 1:
            return None
        return self._hosts.get(next(iter(host_ids)))

    def _split(self, source: ServerMessage) -> HostListener | None:
        """Stop sharing. Return the host that keeps this process, which is possible if it has served no other.

        A process that has served no host goes to the one that was added first. One that has served several stops: at
        once if it asked for roots, and otherwise when its requests in flight have ended.
        """
        host_ids = self._get_served_host_ids(source.connection) or set(itertools.islice(self._hosts, 1))
        owner = self._hosts.get(next(iter(host_ids))) if len(host_ids) == 1 else None
        if owner:
            self.server.dedicate(owner)
        else:
            if source.message.method == LIST_ROOTS:  # without roots it might fall back to wider access
                reason = "the shared process asked for roots, so it was stopped; the request may or may not have run"
                source.connection.close(self.server.make_error(f"{reason}, and each host now gets its own process"))
            self.server.disable()
        self._on_split()
        return owner

    # `ServerEventListener`

    def on_server_changed(self, server: UpstreamServer, changed_kind: ListKind | None) -> None:
        for host in list(self._hosts.values()):
            host.on_server_changed(server, changed_kind)

    def on_input_request(self, server: UpstreamServer, source: ServerMessage, input_request: PendingRequest) -> None:
        """Take an input request to the host that caused it. If that is uncertain, stop sharing the server.

        Raises `ProxyError` if the request cannot safely go to any host.
        """
        recipient = self._find_recipient(source)
        # Roots are state of a legacy session, even when the request that needs them is known.
        is_stateless = source.connection.is_modern or input_request.method != LIST_ROOTS
        is_input = input_request.method in INPUT_REQUEST_CAPABILITIES
        if is_input and not (source.parent_request and is_stateless):
            # A draining process has been replaced already, so it causes no further split.
            owner = None if source.connection.is_draining else self._split(source)
            recipient = owner or (recipient if is_stateless else None)
        if not recipient:
            raise ProxyError("mcproxy cannot tell which host this is for; from now on each host has its own process")
        recipient.on_input_request(server, source, input_request)

    def on_server_notification(self, server: UpstreamServer, source: ServerMessage) -> bool:
        """Pass a notification to the hosts that it concerns. A log message that concerns none goes to stderr."""
        message = source.message
        if message.method in SUBSCRIPTION_NOTIFICATIONS or message.method in OWNER_SCOPED_NOTIFICATIONS:
            deliveries = []
            for host in self._hosts.values():  # each checks its own subscriptions and objects, and may edit its copy
                copy = make_notification(message.method, dict(message.fields))
                deliveries.append(host.on_server_notification(server, source._replace(message=copy)))
            return any(deliveries)
        recipient = self._find_recipient(source)
        if recipient:
            return recipient.on_server_notification(server, source)
        if message.method == NOTIFY_LOG_MESSAGE:
            text = self._logger.redact(from_raw(message.fields["data"][:100_000]))
            self._logger.log(server.name, f"{decode_json(message.fields['level'])}: {truncate(text, 2000)}")
        return False

    def retry_request(self, request: PendingRequest) -> None:
        if request.host_id in self._hosts:
            self._hosts[request.host_id].retry_request(request)
        else:
            request.set_error(ProxyError("the host has disconnected"))


class ServerPool:
    """The configured servers, and the processes that hosts share.

    A `Proxy` has one pool. The pool owns the shared servers, which keep running when a host leaves. A dedicated server
    is only created here, and belongs to the `HostServers` that asked for it.

    Attributes:
        configs: The configs in effect, by name and in config order. `set_configs` replaces the dict, and never
            modifies it.
    """

    def __init__(
        self, runtime: Runtime, create_transport: TransportFactory, configs: dict[str, ServerConfig], is_shared: bool
    ) -> None:
        """`is_shared` lets this proxy's hosts share servers. Sharing between proxies is up to `create_transport`."""
        self.configs: dict[str, ServerConfig] = {}  # disabled ones included
        self._runtime = runtime
        self._create_transport = create_transport
        self._is_shared = is_shared
        self._hosts: dict[int, HostListener] = {}
        self._shared_servers: dict[str, SharedServer] = {}
        self._per_host_names: set[str] = set()  # of the servers that have been split, now or at an earlier launch
        self.set_configs(configs)

    def add_host(self, host: HostListener) -> None:
        """Start reporting changes to a host."""
        self._hosts[host.host_id] = host

    def remove_host(self, host: HostListener) -> None:
        """Forget a host. It must stop its dedicated servers itself."""
        del self._hosts[host.host_id]
        for shared in self._shared_servers.values():
            shared.remove_host(host)

    def set_configs(self, configs: dict[str, ServerConfig]) -> None:
        """Apply newly loaded configs. A server whose entry has become invalid keeps running on its last valid one."""
        self._runtime.logger.add_secrets(secret for config in configs.values() for secret in config.secrets)
        self.configs = {name: self._choose_config(config) for name, config in configs.items()}
        for name, shared in self._shared_servers.items():
            config = self.configs.get(name)
            if config and not config.disabled and config.shared is not False:
                shared.server.reconfigure(config)
            else:
                shared.server.disable()
        self.notify_hosts()

    def withhold_all_tools(self, reason: str) -> None:
        """Make every tool unavailable until the next `set_configs`."""
        self.set_configs({name: config._replace(policy_error=reason) for name, config in self.configs.items()})

    def notify_hosts(self) -> None:
        """Have every host bring its servers and lists in line with the pool."""
        for host in list(self._hosts.values()):
            host.on_pool_changed()

    def find_shared_server(self, name: str, context: ClientContext, host: HostListener) -> UpstreamServer | None:
        """Return the process of a server that `host` is to share, or None if it needs its own.

        `host` receives the server's events from then on. The first call for a name creates the server, stopped, and
        only that call uses `context`.
        """
        if not self._is_shared or name in self._per_host_names or self.configs[name].shared is False:
            return None
        if name not in self._shared_servers:
            marker = self._get_per_host_marker(name)
            if marker.load() is not None:
                self._remember_per_host(name)
                return None
            self._shared_servers[name] = self._create_shared_server(name, context)
        self._shared_servers[name].add_host(host)
        return self._shared_servers[name].server

    def iter_shared_servers(self) -> Iterator[UpstreamServer]:
        """Yield the shared servers that are enabled, even if no host is connected."""
        for name, shared in self._shared_servers.items():
            if name in self.configs and not self.configs[name].disabled and self.configs[name].shared is not False:
                yield shared.server

    def create_dedicated_server(self, name: str, context: ClientContext, host: HostListener) -> UpstreamServer:
        """Return a new, stopped server that only `host` uses."""
        return UpstreamServer(self._runtime, self._create_transport, self.configs[name], context, host)

    def _choose_config(self, config: ServerConfig) -> ServerConfig:
        """Return `config`, or the server's previous one if `config` is invalid and that was in use."""
        previous = self.configs.get(config.name)
        if not config.config_error or not previous or previous.config_error or previous.disabled:
            return config
        message = f"invalid config: {config.config_error}"
        self._runtime.logger.log(config.name, f"{message}; the server keeps its last good config")
        # The edit may also have been meant to restrict tools, and tool policy fails closed.
        return previous._replace(policy_error="" if config.policy_hash == previous.policy_hash else message)

    def _create_shared_server(self, name: str, context: ClientContext) -> SharedServer:
        """Return a stopped server for several hosts, which is told of none of them."""

        def create_server(listener: SharedServer) -> UpstreamServer:
            config = self.configs[name]
            shared_context = context.with_shared_capabilities(encode_json(SHARED_CAPABILITIES))
            return UpstreamServer(self._runtime, self._create_transport, config, shared_context, listener, True)

        def on_split() -> None:
            self._shared_servers.pop(name, None)
            self._remember_per_host(name)
            self.notify_hosts()

        return SharedServer(self._runtime.logger, create_server, on_split)

    def _get_per_host_marker(self, name: str) -> ListCache:
        """Return the cache entry whose existence records a split. A new server fingerprint has none."""
        return ListCache(self.configs[name], "per host", self._runtime.logger)

    def _remember_per_host(self, name: str) -> None:
        """Give each host its own process of a server from now on, and at later launches."""
        self._per_host_names.add(name)
        if name in self.configs:
            self._get_per_host_marker(name).save(CacheEntry({}, {}))


class HostServers:
    """The servers of one host: started together, and waited for together.

    The host's `Router` owns it. It is empty until `reconcile`, which needs the host's first request. A config edit or a
    split can replace or remove a server during any await, so callers look the server up by name again afterwards.

    Attributes:
        by_name: The enabled servers. Handlers keep a reference to this dict.
        is_started: Whether `start` has been called without `only_unlisted`.
    """

    def __init__(self, runtime: Runtime, pool: ServerPool, options: ProxyOptions) -> None:
        self.by_name: dict[str, UpstreamServer] = {}  # in config order; always the same dict
        self.client_context: ClientContext | None = None  # from the host's first request
        self.is_started = False
        self._runtime = runtime
        self._pool = pool
        self._waits_for_live_lists = options.wait_for_live_lists
        self._removed: dict[str, UpstreamServer] = {}  # gone from the config; their subscribers wait for their return
        self._state_changed: asyncio.Future[None] = runtime.loop.create_future()

    def __iter__(self) -> Iterator[UpstreamServer]:
        return iter(list(self.by_name.values()))

    def reconcile(self, host: HostListener, context: ClientContext) -> list[tuple[UpstreamServer, UpstreamServer]]:
        """Make `by_name` match the pool's configs, and stop the dedicated servers that are gone. This starts none.

        Args:
            context: What dedicated servers are told about their client. If it is not the object of the previous call,
                they are stopped, because they need a new handshake.

        Returns:
            Each shared server that was replaced, with its successor, to which the caller must move the subscriptions.
        """
        new_context = None if context is self.client_context else context
        self.client_context = context
        previous = {**self._removed, **self.by_name}
        replacements = []
        self.by_name.clear()
        for name, config in self._pool.configs.items():
            if config.disabled:
                continue
            old_server = previous.pop(name, None)
            if old_server and old_server.is_dedicated_to(host):
                old_server.reconfigure(config, new_context)
                self.by_name[name] = old_server
                continue
            server = self._pool.find_shared_server(name, context, host)
            server = server or self._pool.create_dedicated_server(name, context, host)
            self.by_name[name] = server
            if old_server and old_server is not server:
                replacements.append((old_server, server))
        self._removed = previous
        self._disable_dedicated(host, previous.values())
        return replacements

    def close(self, host: HostListener) -> None:
        """Stop the servers that only this host uses."""
        self._disable_dedicated(host, self)

    def find_disabled_owner(self, public_name: str) -> str | None:
        """Return the disabled server whose prefix a tool's or prompt's name has, if any."""
        for config in self._pool.configs.values():
            if config.disabled and config.prefix and public_name.startswith(config.prefix + "__"):
                return config.name
        return None

    def start(self, only_unlisted: bool = False) -> None:
        """Start the servers that are not lazy, and those whose lists are unknown.

        This does not wait, and leaves a FAILED server alone. With `only_unlisted`, every server is treated as lazy.
        """
        self.is_started = self.is_started or not only_unlisted
        for server in self:
            # One that has been ready before was stopped for being idle.
            is_eager = not (server.config.lazy or only_unlisted or server.ready_at)
            is_needed = is_eager or server.subscriber_counts or self._waits_for_live_lists
            if server.state is ServerState.STOPPED and (is_needed or server.needs_listing()):
                server.start()

    def refresh_remote_lists(self) -> None:
        """React to a login or logout, which may let a server start or change what it lists."""
        for server in self:
            if server.config.url:
                server.start()
                server.on_lists_changed(LIST_KINDS, is_announced=False)

    def notify_changed(self) -> None:
        """Wake all that wait in `wait_for_change`."""
        self._state_changed.set_result(None)
        self._state_changed = self._runtime.loop.create_future()

    async def wait_for_change(self, timeout: float | None = None) -> None:
        """Wait until any server's state or lists change, or for `timeout` seconds."""
        await asyncio.wait([self._state_changed], timeout=timeout)

    def get_pending_names(self, kinds: Sequence[ListKind]) -> list[str]:
        """Return the servers that have yet to provide some of these lists."""
        return [server.name for server in self if server.get_pending_lists(kinds)]

    async def refresh_stale_lists(self, kind: ListKind, needed_names: Iterable[str] | None = None) -> None:
        """Fetch the stale lists of one kind and retry failed servers. Wait for those named, by default all."""
        self.start()
        for server in self:
            retry_at = server.restart_not_before + FAILED_LIST_RETRY_SECONDS
            # A local server whose tools are known stays in the catalog, and the next call to it restarts it.
            is_retry_due = server.config.url or (not server.has_tool_list() and retry_at < time.monotonic())
            if server.state is ServerState.FAILED and is_retry_due and not self._waits_for_live_lists:
                server.start()
            if server.lists[kind].is_stale():
                server.lists[kind].refresh()
        await self.wait_for_lists([kind], LIST_TIMEOUT, needed_names)

    async def wait_for_lists(
        self, kinds: Sequence[ListKind], timeout: float, names: Iterable[str] | None = None
    ) -> None:
        """Wait for the lists of the servers named, by default all. Each has its own deadline, so the waits overlap.

        A timeout or a failed server raises nothing: the caller proceeds with the definitions that are known.

        Args:
            timeout: Seconds from the server's start or the request to refresh, and not from this call. So a hung server
                does not delay every request anew. `_get_list_deadline` may substitute another limit.
        """
        for name in list(self.by_name if names is None else names):
            while name in self.by_name:
                remaining = self._get_list_deadline(self.by_name[name], kinds, timeout) - time.monotonic()
                if remaining <= 0:
                    break
                await self.wait_for_change(None if remaining == math.inf else remaining)

    def _get_list_deadline(self, server: UpstreamServer, kinds: Sequence[ListKind], timeout: float) -> float:
        """Return the monotonic time until which a response waits for these lists of `server`.

        The wait is short if the cache can answer instead, or if the server hung or failed last time.
        """
        pending_lists = server.get_pending_lists(kinds)
        if not pending_lists:
            return 0
        if self._waits_for_live_lists:
            return math.inf
        has_cached_tools = TOOLS in kinds and server.tool_list.definitions and not server.tool_list.is_live
        if has_cached_tools or all(each.definitions is not None for each in pending_lists):
            timeout = CACHED_LIST_TIMEOUT
        elif TOOLS in server.uncached_kinds or server.failure_count:
            timeout = min(timeout, UNRESPONSIVE_LIST_TIMEOUT)
        return max(server.started_at, *(each.requested_at for each in pending_lists)) + timeout

    @staticmethod
    def _disable_dedicated(host: HostListener, servers: Iterable[UpstreamServer]) -> None:
        for server in servers:
            if server.is_dedicated_to(host):
                server.disable()


# ======================================================================================================================
# Routing: request handlers.
#
# Each host has a `Router`, which builds one handler for each family of methods and gives it the collaborators that it
# needs. `Proxy` holds the routers and what they have in common.
#
# A request whose server is ready is forwarded at once, with no task. Any other continues in a coroutine, which the
# `RequestQueue` runs in arrival order. After every wait, that coroutine resolves and authorizes the request again,
# because a list or the config may have changed meanwhile.
#
# Handlers do not translate between eras, since `HostConnection` and `ServerConnection` do that at the edges.
#
# A handler runs on the loop. It must forward its request, end it with `set_response`, or raise `ProxyError`, which
# becomes the response. Its task, if it has one, is cancelled when the request ends in any way, so a handler does not
# check for cancellation.
# ======================================================================================================================

CONFIG_POLL_INTERVAL = 1  # seconds
CONFIG_READ_TIMEOUT = 10  # seconds, for a named pipe that has no writer
CACHE_EVICTION_DELAY = 10  # seconds after launch
LIST_CHANGED_DEBOUNCE = 0.05  # seconds, so that a burst of changes is announced once
TASK_LIST_TIMEOUT = 3  # seconds for each server's tasks/list
QUEUE_EXEMPT_LENGTH = 4096  # a request this small may wait for a server, however much is waiting already
MAX_INSTRUCTIONS_LENGTH = 100_000  # from one server, so that the handshake stays below the message limit
CONFIRMATION_SCHEMA = {  # with a required field, because some hosts accept an empty form without asking
    "type": "object",
    "properties": {"confirm": {"type": "boolean", "title": "Run this tool"}},
    "required": ["confirm"],
}

RequestHandler = Callable[[HostRequest], Coroutine[Any, Any, None] | None]  # a coroutine becomes the request's task


def _make_cursor_error() -> ProxyError:
    return ProxyError("this cursor is unknown; list again from the start", INVALID_PARAMS)


# --- Waiting and forwarding -------------------------------------------------------------------------------------------
#
# `Forwarder` decides whether a request can be sent now. If not, the request waits in the `RequestQueue` under a
# `Ticket`, until the `Router` reports a change in one of the host's servers. `InputRequestBroker` serves the opposite
# direction. The two meet where a server's input request must be answered before the host's request may be forwarded.


class Ticket:
    """A request's position in the `RequestQueue`, and what it has already tried.

    It lives as long as the request's task.
    """

    def __init__(self, request: HostRequest, sequence_number: int) -> None:
        self.request = request
        self.sequence_number = sequence_number
        self.started_servers: set[UpstreamServer] = set()  # it starts each server at most once
        self.host_roots: Message | None = None  # the host's response to roots/list, once it has been asked


class RequestQueue:
    """Runs the requests that cannot be forwarded at once, so that none overtakes an earlier one that could go.

    A ticket is *runnable* from its arrival or its wake-up until it waits or ends, and only the first runnable one runs.
    A waiting ticket delays no other.

    Each host has one queue. A handler that forwards without a ticket must first check that `runnable` is empty.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runnable: OrderedDict[Ticket, None] = OrderedDict()  # while it is not empty, new requests must queue too
        self._runtime = runtime
        self._sequence_numbers = itertools.count()
        self._blocked: dict[Ticket, asyncio.Future[None]] = {}
        self._queued_size_by_server: Counter[str] = Counter()

    def run(self, request: HostRequest, handle: Callable[[Ticket], Coroutine[Any, Any, None]]) -> None:
        """Continue a request in `handle`, which may await only through this queue.

        `handle` must be runnable whenever it awaits `wait_for_change` or `wait_for`. If it awaited anything else, its
        ticket would stay first, and all later requests of the host would busy-wait in `_wait_for_turn`.
        """

        async def run_in_turn() -> None:
            try:
                await self._wait_for_turn(ticket)
                await handle(ticket)
            finally:
                self.runnable.pop(ticket, None)

        ticket = Ticket(request, next(self._sequence_numbers))
        self.runnable[ticket] = None
        task = request.run_task(self._runtime, run_in_turn())
        task.add_done_callback(lambda _: self.runnable.pop(ticket, None))  # it may be cancelled before it starts

    async def wait_for_change(self, ticket: Ticket, servers: Sequence[UpstreamServer]) -> None:
        """Wait for the next `wake_all`, and then for the ticket's turn.

        A change in any of the host's servers ends the wait, so the caller must test its condition again.

        Args:
            servers: Those against whose limit the request's size counts while it waits.

        Raises:
            ProxyError: More than twice the message limit is already waiting for one of `servers`.
        """
        size = ticket.request.size
        for server in servers:
            is_full = self._queued_size_by_server[server.name] > 2 * self._runtime.max_message_bytes
            if is_full and size > QUEUE_EXEMPT_LENGTH:
                raise server.make_error(
                    "request not sent: too much data is waiting for the server to start; retry later"
                )
        sizes = {server.name: size for server in servers}
        self._queued_size_by_server.update(sizes)
        del self.runnable[ticket]
        future = self._runtime.loop.create_future()
        self._blocked[ticket] = future
        try:
            await future
        finally:
            self._blocked.pop(ticket, None)
            self._queued_size_by_server.subtract(sizes)
        await self._wait_for_turn(ticket)

    async def wait_for(self, ticket: Ticket, awaitable: Awaitable[T]) -> T:
        """Return the result of `awaitable`, letting other requests run meanwhile.

        The ticket resumes behind those that are runnable by then. If `awaitable` raises, the ticket does not resume,
        and the handler must end the request.
        """
        del self.runnable[ticket]
        result = await awaitable
        self.runnable[ticket] = None
        await self._wait_for_turn(ticket)
        return result

    def wake_all(self) -> None:
        """Make every ticket in `wait_for_change` runnable, in arrival order."""
        woken = {ticket: future for ticket, future in self._blocked.items() if not future.done()}
        if not woken:
            return
        self._blocked.clear()
        tickets = sorted([*self.runnable, *woken], key=lambda ticket: ticket.sequence_number)
        self.runnable.clear()
        for ticket in tickets:
            self.runnable[ticket] = None
            if ticket in woken:
                woken[ticket].set_result(None)

    async def _wait_for_turn(self, ticket: Ticket) -> None:
        """Yield to the loop until `ticket` is first. Those before it are runnable, so this is brief."""
        while next(iter(self.runnable)) is not ticket:
            await asyncio.sleep(0)


class ObjectOwnership:
    """The tasks and URL elicitations of each server that belong to this host.

    On a shared server, this keeps one host from using or observing another's objects. Beyond `MAX_TRACKED_TASKS` the
    oldest claim is evicted, and that object then belongs to no host. An `object_type` is one of:

        "task"         A task that the server runs for a request of this host.
        "input task"   A task that this host runs for an input request of the server.
        "elicitation"  A URL elicitation, whose completion the server announces later.

    A claim outlives a restart, since a server may persist its objects. But a server may also reuse their ids, so a new
    claim revokes those of other hosts.
    """

    def __init__(self, iter_all_hosts: Callable[[], Iterable[ObjectOwnership]]) -> None:
        """`iter_all_hosts` yields the instance of every host."""
        self._iter_all_hosts = iter_all_hosts
        # Each value is the server's `ready_at`, which identifies the connection on which the claim was made.
        self._objects = BoundedDict[tuple[str, str, str | None], float](MAX_TRACKED_TASKS)

    def claim(self, server: UpstreamServer, object_type: str, id: RawJSON | None) -> None:
        """Record that an object belongs to this host, and to no other."""
        if not id:
            return
        key = (server.name, object_type, decode_json_string(id))
        if server.is_shared and object_type != "input task":  # hosts choose those ids, so two may have the same
            for ownership in self._iter_all_hosts():
                ownership._objects.pop(key, None)
        self._objects.put(key, server.ready_at)

    def claim_created_task(self, server: UpstreamServer, request: HostRequest, id: RawJSON | None) -> None:
        """Claim the task in the response to `request`, unless that came from a connection that has been replaced.

        On the current connection, the same id may be another host's.
        """
        if server.ready_connection and request in server.ready_connection.open_task_requests:
            self.claim(server, "task", id)

    def has_claimed(self, server: UpstreamServer, object_type: str, id: RawJSON | None) -> bool:
        """Return whether this host has a claim of an object."""
        return (server.name, object_type, decode_json_string(id)) in self._objects

    def owns(self, server: UpstreamServer, object_type: str, id: RawJSON | None) -> bool:
        """Return whether an object belongs to this host, as all those of a dedicated server do."""
        if not server.is_shared:
            return True
        claim_ready_at = self._objects.get((server.name, object_type, decode_json_string(id)))
        if object_type == "task" and server.ready_connection and server.ready_connection.open_task_requests:
            # The id in an earlier connection's claim may by now be that of a task which has yet to be claimed.
            return claim_ready_at == server.ready_at
        return claim_ready_at is not None


def qualify_task_ids(server_name: str, message: Message, path: KeyPath = ("taskId",)) -> None:
    """Give the task id at `path` in a server's message, and that of its related task, their public form."""
    for id_path in (RELATED_TASK_PATH, path):
        message.transform_field(id_path, functools.partial(qualify_task_id, server_name))


class InputRequestBroker:
    """Takes servers' input requests to the host, and the responses back.

    A modern host can be asked only in the course of one of its requests. If the server has none open, the input request
    is *deferred*, and the host's next request to that server carries it.

    An input request's `origin` is the legacy server's connection. It is None if `InputRoundDriver` made the request
    from a server's response.
    """

    def __init__(self, runtime: Runtime, servers: HostServers, ownership: ObjectOwnership) -> None:
        self.deferred: dict[UpstreamServer, list[PendingRequest]] = {}  # some may have ended since
        self._runtime = runtime
        self._servers = servers
        self._ownership = ownership
        self._host: HostConnection | None = None  # None for a stateless host, whose requests each have a connection

    def set_host(self, host: HostConnection) -> None:
        """Set the connection that carries all of the host's requests."""
        self._host = host

    def accept(self, server: UpstreamServer, source: ServerMessage, input_request: PendingRequest) -> None:
        """Take a new input request to the host. Raises `ProxyError` if that is impossible."""
        message = input_request.message
        method = input_request.method
        # The host runs tasks for all of its servers, and each may ask only about those that it caused.
        if method.startswith("tasks/"):
            if not self._ownership.has_claimed(server, "input task", message.fields.get("taskId")):
                raise ProxyError("the host has no such task for this server", INVALID_PARAMS)
        elif server.info.has_tasks and input_request.origin:
            qualify_task_ids(server.name, message)
        message.set_payload(self.label_params(server, method, message.serialize_payload()))
        input_request.params = message.fields
        if input_request.origin and (server.info.has_tasks or "task" in message.fields):
            input_request.on_response = functools.partial(self._route_input_response, server)
        self._ownership.claim(server, "elicitation", message.fields.get("elicitationId"))
        self._dispatch(server, input_request, source.parent_request)

    def label_params(self, server: UpstreamServer, method: str | None, params: RawJSON) -> RawJSON:
        """Return an input request's params, changed where the host would take mcproxy for the sender.

        For the server "db", the elicitation message "Proceed?" becomes "[db] Proceed?". With only one server the sender
        is unambiguous, and nothing changes.
        """
        if len(self._servers.by_name) < 2:
            return params
        if method == ELICIT:
            return transform_raw(params, ("message",), make_string_transform(lambda text: f"[{server.name}] {text}"))
        if method == SAMPLE:  # to the host, "thisServer" would mean every server behind mcproxy
            restrict = make_string_transform(lambda scope: "none" if scope == "thisServer" else scope)
            return transform_raw(params, ("includeContext",), restrict)
        return params

    def label_embedded_requests(self, server: UpstreamServer, message: Message) -> None:
        """Apply `label_params` to the input requests that a server's result or notification passes to the host."""

        def label_request(raw: RawJSON) -> RawJSON:
            method = decode_json_string(get_raw(raw, "method"))
            return transform_raw(raw, ("params",), functools.partial(self.label_params, server, method))

        message.transform_field(("inputRequests", "*"), label_request)

    def on_url_elicitation_error(self, server: UpstreamServer, error: Message) -> None:
        """Claim and label the elicitations in a legacy server's error that asks for URLs to be opened."""
        for elicitation in split_array(get_raw(error.fields.get("data"), "elicitations")):
            self._ownership.claim(server, "elicitation", get_raw(elicitation, "elicitationId"))
        error.transform_field(("data", "elicitations", "*"), functools.partial(self.label_params, server, ELICIT))

    def get_deferred(self, server: UpstreamServer) -> list[PendingRequest]:
        """Return a server's deferred input requests that are still open.

        The list is the stored one, so removing an element ends its deferral. An empty list is dropped from `deferred`,
        which lets `Forwarder.try_forward` skip this call.
        """
        input_requests = [each for each in self.deferred.pop(server, ()) if not each.is_done]
        if input_requests:
            self.deferred[server] = input_requests
        return input_requests

    async def flush_deferred(self, ticket: Ticket, server: UpstreamServer) -> None:
        """Have a request carry a server's deferred input requests to the host, before it is forwarded.

        This returns when all are answered. If the request is cancelled first, the unanswered ones are deferred again.
        """

        async def carry(input_request: PendingRequest) -> None:
            try:
                if input_request.method == LIST_ROOTS:
                    input_request.set_response(await self.get_host_roots(ticket))
                else:
                    input_request.set_response(
                        await ticket.request.request_input(input_request.method, input_request.params)
                    )
            except ProxyError as error:
                input_request.set_error(error)

        input_requests = list(self.get_deferred(server))
        # A request for roots stays deferred until it is answered, so that no other request runs before it.
        self.deferred[server] = [each for each in input_requests if each.method == LIST_ROOTS]
        try:
            await gather_or_cancel(map(carry, input_requests))
        finally:
            unanswered = [each for each in input_requests if each.method != LIST_ROOTS and not each.is_done]
            self.deferred.setdefault(server, []).extend(unanswered)

    async def get_host_roots(self, ticket: Ticket) -> Message:
        """Return the host's response to roots/list, which it is asked once for each request.

        If the host cannot be asked, the result is an error response. Nothing is raised.
        """
        if not ticket.host_roots:
            try:
                ticket.host_roots = await ticket.request.request_input(LIST_ROOTS, {})
            except ProxyError as error:
                ticket.host_roots = ErrorResponse(error)
        return ticket.host_roots

    def on_request_resumed(self, request: HostRequest) -> None:
        """Attach the input requests that arrived while all of a server's requests were suspended."""
        if not request.server or request.is_done:
            return
        deferred = self.get_deferred(request.server)
        for input_request in list(filter(request.supports_input_request, deferred)):
            deferred.remove(input_request)
            request.origin.forward_input_request(input_request, request)

    def on_request_finished(self, request: HostRequest, response: Message | None) -> None:
        """Dispose of the unanswered input requests that were attached to a request.

        If the request was cancelled (`response` is None), they fail. If it has a response, it was only their carrier,
        so those that a legacy server still awaits are dispatched again.
        """
        for input_request in request.input_requests.values():
            try:
                if response is None or not request.server:
                    input_request.set_error(ProxyError("the host did not answer"))
                elif input_request.origin and not input_request.is_done:  # so another request caused it
                    self._dispatch(request.server, input_request, None)
            except ProxyError as error:
                input_request.set_error(error)

    def _dispatch(self, server: UpstreamServer, input_request: PendingRequest, parent: PendingRequest | None) -> None:
        """Send an input request in the course of the most suitable open request, or in the session, or defer it."""
        candidates = get_candidate_requests(input_request.origin, parent)
        # Over stdio the request that caused it is unknown, but any that is not suspended can carry it.
        available = [request for request in reversed(candidates) if not request.is_suspended]
        # Prefer one that declares the capability, then one that carries nothing yet, then the newest.
        available.sort(key=lambda each: (not each.supports_input_request(input_request), bool(each.input_requests)))
        has_session = self._host and self._host.client_context
        has_carrier = any(request.method in MULTI_ROUND_TRIP_METHODS for request in available)
        if not has_session and not has_carrier and input_request.method in INPUT_REQUEST_CAPABILITIES:
            self._defer(server, input_request)
            return
        carrier = next(iter(available or candidates), None)
        host = carrier.origin if carrier else self._host
        if not host:
            raise ProxyError(f"the host cannot be sent {input_request.method}", METHOD_NOT_FOUND)
        host.forward_input_request(input_request, carrier)

    def _defer(self, server: UpstreamServer, input_request: PendingRequest) -> None:
        """Keep an input request for the host's next request to `server`."""

        def refuse_if_blocking() -> None:
            if not server.tool_list.is_live:  # it may be waiting for this, and no request can come until it has listed
                input_request.set_error(ProxyError("the host can be asked only during a request"))

        self.deferred[server] = [*self.get_deferred(server), input_request]
        input_request.set_timer(self._runtime.loop.call_later(DEFERRED_INPUT_TIMEOUT, refuse_if_blocking))

    def _route_input_response(self, server: UpstreamServer, input_request: PendingRequest, response: Message) -> None:
        """The host's response may name the server's task, or a task that the host has made of the input request."""
        assert input_request.origin
        self._ownership.claim(server, "input task", get_raw(response.fields.get("task"), "taskId"))
        prefix = f'"{quote_server_name(server.name)}/'
        response.transform_field(RELATED_TASK_PATH, lambda task_id: task_id.replace(prefix, '"', 1))
        input_request.origin.respond(input_request, response)


def get_candidate_requests(connection: object, parent_request: PendingRequest | None) -> list[HostRequest]:
    """Return the hosts' requests that may have caused a server's message, oldest first."""
    requests: Iterable[PendingRequest] = ()
    if parent_request:
        requests = [parent_request]
    elif isinstance(connection, ServerConnection):
        requests = connection.iter_host_requests()
    return [request for request in requests if isinstance(request, HostRequest)]


class Forwarder:
    """Sends a host's request to a server, first starting the server and answering its input requests if need be.

    `try_forward` is synchronous, so a request to a ready server needs no task. If it returns False, the handler moves
    to the `RequestQueue`, and alternates between `prepare` and resolving the request again.
    """

    def __init__(self, queue: RequestQueue, broker: InputRequestBroker) -> None:
        self._queue = queue
        self._broker = broker

    def try_forward(
        self, request: HostRequest, server: UpstreamServer, params: RawObject, ticket: Ticket | None = None
    ) -> bool:
        """Forward a request, unless it needs `prepare` first. Either way, set `request.server`.

        Args:
            params: The params as the server is to receive them. `request.message` keeps the host's own.
            ticket: None if the request has not had to wait.

        Returns:
            True if the connection has taken the request, which it may have failed at once if it is overloaded. False if
            nothing was sent: the server is not running, is waiting for roots or other input, or may have other roots.

        Raises:
            ProxyError: The request cannot be translated to the server's era.
        """
        request.server = server
        connection = server.ready_connection
        # A proxy lists during its host's handshake, before that host can be asked for roots.
        if not connection or (connection.hold_timer and request.method not in LIST_METHODS):
            return False
        if self._broker.deferred and self._has_deferred_input(request, server):
            return False
        if connection.roots is not None and self._needs_roots_check(request, connection, ticket):
            return False
        if not server.was_requested:
            server.mark_requested()
        server.statistics.call_count += 1
        request.params = params
        connection.forward(request)
        return True

    async def prepare(self, ticket: Ticket, server: UpstreamServer) -> None:
        """Wait for the next thing that keeps `try_forward` from succeeding. Raises `ProxyError` if it never will."""
        connection = server.ready_connection
        if not self.request_readiness(ticket, server) or not connection:
            await self._queue.wait_for_change(ticket, [server])
        elif self._has_deferred_input(ticket.request, server):
            # This comes before `hold_timer`, since the hold may be waiting for a deferred roots/list.
            await self._queue.wait_for(ticket, self._broker.flush_deferred(ticket, server))
        elif connection.hold_timer:
            await self._queue.wait_for_change(ticket, [server])
        elif not ticket.host_roots:
            await self._queue.wait_for(ticket, self._broker.get_host_roots(ticket))
        else:  # the process has another window's roots
            server.restart()

    async def forward(self, ticket: Ticket, resolve: Callable[[], Awaitable[tuple[UpstreamServer, RawObject]]]) -> None:
        """Forward a request to the server, and with the params, that `resolve` returns after the last wait."""
        server, params = await resolve()
        while not self.try_forward(ticket.request, server, params, ticket):
            await self.prepare(ticket, server)
            server, params = await resolve()

    def request_readiness(self, ticket: Ticket, server: UpstreamServer, list_state: ListState | None = None) -> bool:
        """Return whether a server is running, with `list_state` live. If not, start it; the caller must then wait.

        Raises `ProxyError` if the server is backing off, or has failed since this request started it.
        """
        server.mark_requested()
        if server.ready_connection and (not list_state or (list_state.is_live and not list_state.is_pending())):
            return True
        # STOPPED is no failure: a config edit or the idle timeout leads there, so the request may start it again.
        if server not in ticket.started_servers or server.state is ServerState.STOPPED:
            ticket.started_servers.add(server)
            server.start()
            if list_state and not list_state.refresh_task and not list_state.is_live:
                list_state.refresh()
        if server.state is not ServerState.STARTING and not (list_state and list_state.is_pending()):
            raise server.make_unavailable_error(list_state)
        return False

    def _has_deferred_input(self, request: HostRequest, server: UpstreamServer) -> bool:
        return request.method in MULTI_ROUND_TRIP_METHODS and bool(self._broker.get_deferred(server))

    @staticmethod
    def _needs_roots_check(request: HostRequest, connection: ServerConnection, ticket: Ticket | None) -> bool:
        """Windows of one stateless host look alike, so each request must show that the process has its roots."""
        if request.origin.transport.stateless_host_key is None or request.method not in MULTI_ROUND_TRIP_METHODS:
            return False
        if not ticket or not ticket.host_roots:
            return True
        return bool(decode_json(ticket.host_roots.fields.get("roots")) != decode_json(connection.roots))


# --- Subscriptions and lists ------------------------------------------------------------------------------------------
#
# A list travels from a server's `ListState` through `ListPublisher` into the host's `Catalog`. `ListHandler` answers
# from the catalog, and never forwards a host's list request. `ListPublisher` compares hashes of the merged lists, so a
# `Subscriber` is notified only of a change that the host can see, and not of one in a filtered tool.


class Subscriber:
    """What a host wants to be notified of: in its whole legacy session, or on one listen stream.

    Each key of `public_names` holds one count in that server's `subscriber_counts`. The caller of `add` has acquired
    the count, and `remove` releases it.

    Attributes:
        stream_id: The id of the subscriptions/listen request, or None for a legacy session.
        list_notifications: The methods of the list_changed notifications to send.
    """

    def __init__(self, host: HostConnection, stream_id: RawJSON | None, list_notifications: Iterable[str]) -> None:
        self.stream_id = stream_id
        self.list_notifications = set(list_notifications)
        self.public_names: dict[tuple[UpstreamServer, Topic], str] = {}  # the URI or task id that the host used
        self._host = host
        self._subscriptions_by_name: dict[Topic, tuple[UpstreamServer, Topic]] = {}  # the reverse

    def send(self, method: str, fields: RawObject | None = None) -> None:
        """Send a notification."""
        fields = dict(fields or {})
        if self.stream_id:
            fields["_meta"] = join_object({**split_object(fields.get("_meta")), META_SUBSCRIPTION_ID: self.stream_id})
        self._host.notify(make_notification(method, fields), self.stream_id)

    def add(self, server: UpstreamServer, topic: Topic, public_name: str) -> None:
        """Record a subscription that `server` has counted, in place of any to that topic or by that name."""
        self.remove(server, topic)
        self.remove_by_name((topic[0], public_name))
        self.public_names[server, topic] = public_name
        self._subscriptions_by_name[topic[0], public_name] = (server, topic)

    def remove(self, server: UpstreamServer, topic: Topic) -> None:
        """End a subscription, if it exists."""
        if (server, topic) in self.public_names:
            public_name = self.public_names.pop((server, topic))
            del self._subscriptions_by_name[topic[0], public_name]
            server.unsubscribe(topic)

    def remove_by_name(self, public_topic: Topic) -> None:
        """End the subscription that the host made under this name, if it exists."""
        if public_topic in self._subscriptions_by_name:
            self.remove(*self._subscriptions_by_name[public_topic])

    def clear(self) -> None:
        """End all subscriptions."""
        for server, topic in list(self.public_names):
            self.remove(server, topic)


class ListPublisher:
    """The only way into the catalog, and so the only place where filters and pins apply. It also announces changes."""

    def __init__(
        self,
        runtime: Runtime,
        catalog: Catalog,
        servers: HostServers,
        options: ProxyOptions,
        on_list_changed: Callable[[str], None],
    ) -> None:
        """`on_list_changed` is called with the method of each notification that the host should get."""
        self.own_tool_names: list[str] = []  # of the tools that mcproxy implements
        self.warnings: dict[str, str] = {}  # by server: why some of its tools are withheld
        self._runtime = runtime
        self._catalog = catalog
        self._servers = servers
        self._options = options
        self._on_list_changed = on_list_changed
        self._published: set[tuple[str, ListKind]] = set()
        self._pages: dict[tuple[ListKind, str], list[RawJSON]] = {}  # cached, by protocol version
        self._server_hashes: dict[tuple[ListKind, str], int] = {}  # cached, by server
        self._notified_hashes: dict[ListKind, int] = {}  # of each list as the host knows it
        self._debounce_timer: asyncio.TimerHandle | None = None

    def publish_all(self) -> None:
        """Rebuild the catalog, after the servers or their configs have changed."""
        own_definitions = self.get_own_definitions(TOOLS)
        self.own_tool_names = [get_required_string(split_object(each), "name") for each in own_definitions]
        self._catalog.set_servers(list(self._servers.by_name), self.own_tool_names)
        self._server_hashes.clear()
        self._on_catalog_changed()
        for server in self._servers:
            for kind in LIST_KINDS:
                self.publish(server, kind)

    def publish(self, server: UpstreamServer, kind: ListKind) -> None:
        """Put one list in the catalog. If anything fails, that list is empty, so tool policy fails closed.

        A list that is still unknown is skipped. So are the tools of a pinned server that has no pins yet: they are
        published when the pins have been written.
        """
        definitions = server.lists[kind].definitions
        if definitions is None:
            return
        try:
            if kind not in self._notified_hashes and (server.name, kind) in self._published:
                self._notified_hashes[kind] = self._hash_list(kind)  # a change, even if the host has never listed
            routes = [build_route(server.config, kind, definition) for definition in definitions]
            allowed_routes = self._apply_tool_policy(server, routes) if kind is TOOLS else routes
            if allowed_routes is not None:
                self._set_routes(server, kind, allowed_routes)
        except Exception as error:
            self._withhold(server, kind, error)

    def get_pages(self, kind: ListKind, context: ClientContext) -> list[RawJSON]:
        """Return a merged list as JSON arrays that each fit in a message: at least one, which may be empty.

        mcproxy's own tools come first, then each server's items in config order, in the form for `context`'s version.
        """
        key = (kind, context.protocol_version)
        if key not in self._pages:
            definitions = self.get_own_definitions(kind)
            for name in self._servers.by_name:
                routes = self._get_listed_routes(name, kind)
                definitions += [self._catalog.serialize_route(kind, route, context) for route in routes]
            self._pages[key] = paginate(definitions, self._runtime.max_message_bytes - 1000)  # room for the envelope
        return self._pages[key]

    def on_listed(self, kind: ListKind, is_only_reader: bool) -> None:
        """Record that the host has been given a list. A stateless host may be several windows, each with its own.

        Args:
            is_only_reader: False for a stateless host. A change is then still announced after one window has listed.
        """
        if is_only_reader or kind not in self._notified_hashes:
            self._notified_hashes[kind] = self._hash_list(kind)
        elif self._debounce_timer:  # if the change were undone before the timer, this window would not be told
            self._debounce_timer.cancel()
            self._notify_list_changed()

    def _apply_tool_policy(self, server: UpstreamServer, routes: list[Route]) -> list[Route] | None:
        """Return the routes that pass filters and pins, or None if the pins are still being created."""
        config = server.config
        if config.policy_error:
            raise ProxyError(config.policy_error)
        # Pins cover filtered tools too, so relaxing a filter needs no approval unless the tool has changed.
        tools = [route.definition for route in routes]
        routes = [route for route in routes if passes_filters(config, route)]
        unapproved: PinnedDefinitions = {}
        # An empty list that is not live may be a placeholder. Pinning it would make every real tool count as new.
        if config.pin and (tools or server.tool_list.is_live):
            store = PinStore(server.name, tools)
            state = store.load()
            if not state:
                # The dependency keeps the list pending, so that requests wait instead of finding no tools.
                server.tool_list.add_dependency(self._runtime.create_task(self._create_pins(server, store)))
                return None
            unapproved = store.find_unapproved(state)
            is_recorded = all(state["pending"].get(name) == texts for name, texts in unapproved.items())
            if not is_recorded and not self._options.wait_for_live_lists:
                server.tool_list.add_dependency(self._runtime.create_task(self._record_pending(store, unapproved)))
        approved_routes = [route for route in routes if route.definition.name not in unapproved]
        warning = ""
        if len(approved_routes) < len(routes):
            command = config.format_cli_command("approve")
            warning = f"{len(routes) - len(approved_routes)} new or changed tools are withheld; run: {command}"
        self._set_warning(server, warning)
        return approved_routes

    async def _create_pins(self, server: UpstreamServer, store: PinStore) -> None:
        """Approve the tools of a pinned server that is seen for the first time, and then publish them."""
        try:
            await self._write_pins(store.create)
        except Exception as error:
            if self._servers.by_name.get(server.name) is server:
                self._withhold(server, TOOLS, error)
        else:
            if self._servers.by_name.get(server.name) is server:
                self.publish(server, TOOLS)

    async def _record_pending(self, store: PinStore, definitions: PinnedDefinitions) -> None:
        """Store the withheld definitions, so that `approve` shows what this host was offered."""
        with contextlib.suppress(ProxyError):  # they are withheld in any case
            await self._write_pins(functools.partial(store.record_pending, definitions))

    async def _write_pins(self, write: Callable[[], None]) -> None:
        """Call `write` on a thread, and delay the process's exit until it has finished."""

        def write_before_exit() -> None:
            with self._runtime.exit_guard.hold():
                write()

        await self._runtime.run_in_thread(write_before_exit)

    def _withhold(self, server: UpstreamServer, kind: ListKind, error: Exception) -> None:
        """Empty one list of a server, with `error` as the reason."""
        self._set_routes(server, kind, [])
        self._set_warning(server, f"all {kind.result_key} are withheld: {self._runtime.to_proxy_error(error)}")

    def _set_warning(self, server: UpstreamServer, warning: str) -> None:
        """Record why a server's tools are withheld, or "" if none is. A new reason is logged."""
        if warning and warning != self.warnings.get(server.name):
            self._runtime.logger.log(server.name, warning)
        self.warnings[server.name] = self._runtime.logger.redact(warning)

    def _set_routes(self, server: UpstreamServer, kind: ListKind, routes: list[Route]) -> None:
        """Replace one list of a server in the catalog, and discard what was derived from it."""
        self._published.add((server.name, kind))
        self._server_hashes.pop((kind, server.name), None)
        if self._catalog.set_routes(server.name, kind, routes):
            self._server_hashes.clear()
        self._on_catalog_changed()

    def _on_catalog_changed(self) -> None:
        """Discard the cached pages, and schedule `_notify_list_changed`."""
        self._pages.clear()
        if not self._debounce_timer:
            self._debounce_timer = self._runtime.loop.call_later(LIST_CHANGED_DEBOUNCE, self._notify_list_changed)

    def _notify_list_changed(self) -> None:
        """Announce each merged list that differs from the one that the host knows."""
        self._debounce_timer = None
        old_hashes = self._notified_hashes
        self._notified_hashes = {kind: self._hash_list(kind) for kind in old_hashes}
        changed_kinds = [kind for kind in old_hashes if old_hashes[kind] != self._notified_hashes[kind]]
        # A set, because resources and templates have the same notification.
        for method in {kind.changed_notification for kind in changed_kinds}:
            self._on_list_changed(method)

    def get_own_definitions(self, kind: ListKind) -> list[RawJSON]:
        """Return the tools that mcproxy implements itself."""
        definitions = []
        if kind is TOOLS and self._options.search_enabled:
            definitions += build_search_tool_definitions(format_server_directory(self._servers))
        if kind is TOOLS and any(server.config.max_result_chars for server in self._servers):
            definitions.append(
                build_tool_definition(
                    READ_RESULT_TOOL_NAME, READ_RESULT_DESCRIPTION, True, READ_RESULT_PROPERTIES, ["id"]
                )
            )
        return definitions

    def _get_listed_routes(self, server_name: str, kind: ListKind) -> list[Route]:
        """Return the routes that a list shows. Under --search, those are only the tools in "alwaysList"."""
        routes = self._catalog.get_routes(server_name, kind)
        if kind is TOOLS and self._options.search_enabled:
            return [route for route in routes if route.is_always_listed]
        return routes

    def _hash_list(self, kind: ListKind) -> int:
        """Return a hash of a merged list. Only the servers whose part has changed are hashed again."""
        hashes = []
        for name in self._servers.by_name:
            if (kind, name) not in self._server_hashes:
                routes = self._get_listed_routes(name, kind)
                self._server_hashes[kind, name] = hash(tuple(self._get_route_key(kind, route) for route in routes))
            # Empty parts are left out, so that adding or removing a server with no such items is no change.
            if self._server_hashes[kind, name] != hash(()):
                hashes.append(self._server_hashes[kind, name])
        return hash((*self.get_own_definitions(kind), *hashes))

    def _get_route_key(self, kind: ListKind, route: Route) -> Hashable:
        """Return a value that changes whenever the listed form of `route` does."""
        has_uris = kind in (RESOURCES, TEMPLATES) or route.definition.app_uris  # whose form depends on other servers
        if has_uris:
            return self._catalog.serialize_route(kind, route, DEFAULT_CLIENT_CONTEXT)
        return route.public_name, route.description, route.hides_output_schema, route.definition.template


def format_server_directory(servers: Iterable[UpstreamServer], notes: Mapping[str, str] | None = None) -> str:
    """Return a sentence that names the servers for the model, each with its description and its entry in `notes`.

    For example: "Servers: db (Orders and customers; cannot start: no response), files."
    """
    entries = []
    for server in servers:
        details = [server.config.description, (notes or {}).get(server.name, "")]
        detail = "; ".join(truncate(text, 250) for text in details if text)
        entries.append(f"{server.name} ({detail})" if detail else server.name)
    return f"Servers: {', '.join(entries) or 'none'}."


class ListHandler:
    """Answers the handshake and the four list methods."""

    def __init__(self, logger: StderrLogger, servers: HostServers, publisher: ListPublisher, options: ProxyOptions):
        self._logger = logger
        self._servers = servers
        self._publisher = publisher
        self._options = options

    async def handle_handshake(self, request: HostRequest) -> None:
        """Answer initialize or server/discover.

        A server that is still starting at the deadline contributes its cached capabilities and instructions, if any.
        """
        await self._servers.wait_for_lists(LIST_KINDS, HANDSHAKE_TIMEOUT)
        context = request.client_context
        request.set_response(
            build_handshake_result(context, self._merge_capabilities(context), self._merge_instructions())
        )

    async def handle_list(self, kind: ListKind, request: HostRequest) -> None:
        """Answer a request for one page of a merged list. A cursor is a page's index.

        Only a request for the first page refreshes the lists. A cursor refers to the current catalog, not a snapshot.
        """
        cursor = decode_json(request.params.get("cursor"))
        if cursor in (None, ""):
            cursor = "0"
            needed_names = None
            if kind is TOOLS and self._options.search_enabled:  # no other server's tools are in that list
                needed_names = [server.name for server in self._servers if server.config.always_list]
            await self._servers.refresh_stale_lists(kind, needed_names)
        transport = request.origin.transport
        # A page can be as large as a message, so none is added while the host is not reading.
        await poll_until(lambda: transport.write_buffer_size <= WRITE_HIGH_WATER_BYTES)
        pages = self._publisher.get_pages(kind, request.client_context)
        if cursor not in map(str, range(len(pages))):
            raise _make_cursor_error()
        index = int(cursor)
        if index == 0:
            self._publisher.on_listed(kind, is_only_reader=transport.stateless_host_key is None)
        fields = {kind.result_key: pages[index]}
        if index + 1 < len(pages):
            fields["nextCursor"] = encode_json(str(index + 1))
        request.set_response(make_result(fields))

    def _merge_capabilities(self, context: ClientContext) -> dict[str, Any]:
        """Declare whatever a server may have, since one can start late; but tasks and apps only if one has them."""
        capabilities: dict[str, Any] = {
            "tools": {"listChanged": True},
            "prompts": {"listChanged": True},
            "resources": {"listChanged": True, "subscribe": True},
            "logging": {},
            "completions": {},
        }
        for server in self._servers:
            usable = context.filter_server_capabilities(server.info.protocol_version, server.info.capabilities)
            for key, value in usable.items():
                capabilities[key] = {**value, **capabilities.get(key, {})}
        return capabilities

    def _merge_instructions(self) -> str:
        """Join the servers' instructions. Hosts truncate them at about 2 KB, so the directory comes first."""
        notes = {}
        sections = []
        for server in self._servers:
            note = server.error or server.tool_list.error or self._publisher.warnings.get(server.name, "")
            notes[server.name] = self._logger.redact(note)
            if server.info.instructions:
                prefix = server.config.prefix
                naming = f"its names start with {prefix}__" if prefix else "no prefix"
                sections.append(f"## {server.name} ({naming})\n{server.info.instructions[:MAX_INSTRUCTIONS_LENGTH]}")
        directory = format_server_directory(self._servers, notes)
        if self._options.search_enabled:
            directory += " Find their tools with search_tools."
        return "\n\n".join([directory, *sections])


# --- Tools and prompts ------------------------------------------------------------------------------------------------


class NameResolver:
    """Finds a tool or prompt by name, asking the servers that could own the name if the catalog lacks it."""

    def __init__(
        self,
        catalog: Catalog,
        servers: HostServers,
        publisher: ListPublisher,
        queue: RequestQueue,
        forwarder: Forwarder,
    ) -> None:
        self._catalog = catalog
        self._servers = servers
        self._publisher = publisher
        self._queue = queue
        self._forwarder = forwarder

    async def resolve(self, ticket: Ticket, kind: ListKind, name: str, is_from_model: bool = False) -> Route:
        """Return the route of the public name `name`. This may start servers, and wait for their lists.

        The route may come from a cached list, so a tool call must still pass `ToolHandler._authorize_and_forward`.

        Args:
            kind: `TOOLS` or `PROMPTS`.
            is_from_model: Excludes the tools that only an MCP App may call.

        Raises:
            ProxyError: `INVALID_PARAMS` if the name is unknown or hidden by tool policy; or the error of the server
                whose prefix the name has, if that cannot provide its list.
        """
        ticket.request.requested_name = name
        while True:
            route = self._catalog.find_route(kind, name)
            if not route and kind is TOOLS and not is_from_model:
                route = self._catalog.find_app_tool(name)
            if route and (route.definition.is_visible_to_model or not is_from_model):
                return route
            notes: list[str] = []
            candidates = [server for server in self._servers if may_own_name(server.config, name)]
            pending = [server for server in candidates if self._request_list(ticket, server, kind, name, notes)]
            if not pending:
                ticket.request.server = None
                raise self._make_unknown_name_error(kind, name, notes)
            await self._queue.wait_for_change(ticket, pending)

    def _request_list(
        self, ticket: Ticket, server: UpstreamServer, kind: ListKind, name: str, notes: list[str]
    ) -> bool:
        """Request a server's current list, and return whether to wait for it. Problems are added to `notes`."""
        list_state = server.lists[kind]
        is_owner = name.startswith(f"{server.config.prefix}__")
        if is_owner:
            ticket.request.server = server  # for the call log
        if self._is_settled(server, list_state, name):
            is_ready = True
        else:
            if list_state.is_stale() and server not in ticket.started_servers:
                list_state.refresh()
            try:
                is_ready = self._forwarder.request_readiness(ticket, server, list_state)
            except ProxyError as error:
                if is_owner:
                    raise
                notes.append(str(error))
                return False
        warning = self._publisher.warnings.get(server.name)
        if is_ready and warning:
            notes.append(f'server "{server.name}": {warning}')
        return not is_ready

    @staticmethod
    def _is_settled(server: UpstreamServer, list_state: ListState, name: str) -> bool:
        """Return whether a stopped server is known to have the name, which tool policy must then be hiding."""
        if server.state is not ServerState.STOPPED or list_state.is_pending():
            return False
        routes = (build_route(server.config, list_state.kind, each) for each in list_state.definitions or ())
        return any(route.public_name == name for route in routes)

    def _make_unknown_name_error(self, kind: ListKind, name: str, notes: Sequence[str]) -> ProxyError:
        """Return the error for a name with no route. It is the same for a filtered tool as for a missing one."""
        noun = "tool" if kind is TOOLS else "prompt"
        disabled_owner = self._servers.find_disabled_owner(name)
        if disabled_owner:
            message = (
                f'{noun} "{name[:200]}" is unavailable: server "{disabled_owner}" is disabled; enable it in the config'
            )
        else:
            routes = (route for route in self._catalog.iter_routes(kind) if route.definition.is_visible_to_model)
            message = f'unknown {noun} "{name[:200]}"{format_suggestion(name, (route.public_name for route in routes))}'
        return ProxyError("\n".join([message, *notes]), INVALID_PARAMS)


class CallMode(enum.Enum):
    """How a tool call arrived."""

    DIRECT = enum.auto()
    WRAPPED = enum.auto()  # in call_tool, whose caller is the model
    WRAPPED_READ_ONLY = enum.auto()  # in call_read_only_tool


class Blocker(enum.Enum):
    """What a tool call must wait for."""

    TOOL_LIST = enum.auto()
    CONFIRMATION = enum.auto()
    SERVER = enum.auto()


class ToolHandler:
    """Answers tools/call and prompts/get. Every tool call passes through `_authorize_and_forward`."""

    def __init__(
        self, catalog: Catalog, servers: HostServers, resolver: NameResolver, queue: RequestQueue, forwarder: Forwarder
    ) -> None:
        self._tools_by_name = catalog.tools_by_name
        self._servers_by_name = servers.by_name
        self._resolver = resolver
        self._queue = queue
        self._forwarder = forwarder

    def call_tool(
        self, request: HostRequest, params: RawObject | None = None, mode: CallMode = CallMode.DIRECT
    ) -> None:
        """Forward a tool call, at once if nothing blocks it. `params` replace the request's own.

        Args:
            mode: For a wrapped call, an unknown name is reported in a tool result, and app-only tools are unknown.
        """
        params = params or request.message.fields
        # The key is the name's JSON text. A name that is escaped differently misses here, and `NameResolver` finds it.
        route = self._tools_by_name.get(params.get("name", ""))
        if route is not None and route.definition.is_visible_to_model and not self._queue.runnable:
            if not self._authorize_and_forward(request, route, params, mode, None):
                return
        self._queue.run(request, functools.partial(self._call_tool_after_waiting, params, mode))

    def get_prompt(self, request: HostRequest) -> None:
        """Forward a prompts/get request."""

        async def resolve(ticket: Ticket) -> tuple[UpstreamServer, RawObject]:
            route = await self._resolver.resolve(ticket, PROMPTS, get_required_string(params, "name"))
            request.route = route
            return self._servers_by_name[route.server_name], {**params, "name": route.definition.raw_name}

        params = request.message.fields
        self._queue.run(request, lambda ticket: self._forwarder.forward(ticket, functools.partial(resolve, ticket)))

    def _authorize_and_forward(
        self, request: HostRequest, route: Route, params: RawObject, mode: CallMode, ticket: Ticket | None
    ) -> Blocker | None:
        """Apply tool policy, then forward or refuse the call.

        Args:
            route: The tool, which has passed the filters and pins, or it would have no route.
            params: The call's params, with the tool's public name.
            ticket: The request's position in the queue, or None if it has not had to wait.

        Returns:
            None if the call was forwarded or refused; otherwise what it must wait for.
        """
        request.route = route
        tool = route.definition
        server = self._servers_by_name[route.server_name]
        # Policy is decided by the live list. Pins and readOnly must also not rely on one that is being replaced.
        tool_list = server.tool_list
        if not tool_list.is_live or (tool_list.decides_policy and tool_list.is_pending()):
            return Blocker.TOOL_LIST
        if mode is CallMode.DIRECT:
            # The HTTP headers of a wrapped call describe the wrapper's arguments, so only a direct call has these.
            if tool.param_headers:
                request.origin.transport.validate_headers(request.message, tool.param_headers)
        elif mode is CallMode.WRAPPED_READ_ONLY and not tool.is_read_only:
            message = f"{route.public_name} does not declare itself read-only; use call_tool"
            request.set_response(make_tool_result(message, is_error=True))
            return None
        if route.requires_confirmation and request.confirmed_tool != (route.server_name, tool.name):
            return Blocker.CONFIRMATION
        if self._forwarder.try_forward(request, server, {**params, "name": tool.raw_name}, ticket):
            return None
        return Blocker.SERVER

    async def _call_tool_after_waiting(self, params: RawObject, mode: CallMode, ticket: Ticket) -> None:
        """Resolve and authorize a call, wait for whatever blocks it, and repeat until it is forwarded or refused."""
        request = ticket.request
        is_wrapped = mode is not CallMode.DIRECT
        while not request.is_done:
            with report_mistakes_to_model(request, is_wrapped):
                route = await self._resolver.resolve(ticket, TOOLS, get_required_string(params, "name"), is_wrapped)
                server = self._servers_by_name[route.server_name]
                blocker = self._authorize_and_forward(request, route, params, mode, ticket)
                if blocker is Blocker.TOOL_LIST:
                    if not self._forwarder.request_readiness(ticket, server, server.tool_list):
                        await self._queue.wait_for_change(ticket, [server])
                elif blocker is Blocker.CONFIRMATION:
                    await self._queue.wait_for(ticket, self._request_confirmation(request, route, params))
                    ticket.started_servers.clear()  # the server may have failed while the user was deciding
                elif blocker is Blocker.SERVER:
                    await self._forwarder.prepare(ticket, server)
                else:
                    return

    async def _request_confirmation(self, request: HostRequest, route: Route, params: RawObject) -> None:
        """Ask the user. Either record the confirmation on the request, or answer it with the refusal."""
        if "requestState" in params:  # every state of such a call is mcproxy's, and this one matched none
            raise make_request_state_error()
        not_run = f'server "{route.server_name}": {route.public_name} was not run'
        hint = "use a host with elicitation, or a terminal"
        context = request.client_context
        missing_capability = context.get_missing_capability(ELICIT, {})
        context.require_capability(missing_capability, f'{not_run}: "confirm" is set for it; {hint}')

        title = f"Run the tool {encode_json(route.definition.name)} of the server {route.server_name}?"
        message = escape_control_chars("\n".join([title, *_format_arguments(params.get("arguments", "{}"))]))
        try:
            response = await request.request_input(
                ELICIT, encode_fields(message=message, requestedSchema=CONFIRMATION_SCHEMA)
            )
            fields = response.raise_for_error().fields
        except ProxyError as error:
            reason = f'"confirm" is set for it, and the user could not be asked ({error}); {hint}'
        else:
            is_accepted = decode_json_string(fields.get("action")) == "accept"
            if is_accepted and get_raw(fields.get("content"), "confirm") == "true":
                request.confirmed_tool = (route.server_name, route.definition.name)
                # If the server's input_required result reached the host, the retry would be a new, unconfirmed call.
                request.intercepts_input_requests = True
                return
            reason = 'the user did not set "confirm" to true' if is_accepted else "the user declined it"
        request.set_response(make_tool_result(f"{not_run}: {reason}", is_error=True))


@contextlib.contextmanager
def report_mistakes_to_model(request: HostRequest, is_enabled: bool = True) -> Iterator[None]:
    """Answer an invalid-params error with a tool result, which the model sees, unlike a protocol error."""
    try:
        yield
    except ProxyError as error:
        if not is_enabled or error.code != INVALID_PARAMS:
            raise
        request.set_response(make_tool_result(str(error), is_error=True))


def _format_arguments(arguments: RawJSON) -> Iterator[str]:
    """Yield one line for each argument, for a person to read.

    '{"path":"a.txt","force":true}' yields 'path: "a.txt"' and 'force: true'. A string stays quoted and escaped, so a
    newline in it cannot imitate another argument.
    """
    fields = split_object(arguments)
    has_duplicate_keys = fields and len(fields) != skip_value(arguments, 0)[0]
    if not fields or has_duplicate_keys:  # a server may use either duplicate, so all of the text is shown
        fields = {"arguments": arguments}
    for key, raw in fields.items():
        text = decode_json_string(raw)
        value = from_raw(raw) if text is None else json.dumps(text, ensure_ascii=False)
        yield f"{from_raw(key)}: {value}"


class SearchHandler:
    """Implements the four tools of --search.

    search_tools and describe_tool are answered from the catalog, so they show only what has passed tool policy.
    call_tool and call_read_only_tool are unwrapped and passed to `ToolHandler`, like a direct call.
    """

    def __init__(
        self,
        runtime: Runtime,
        catalog: Catalog,
        servers: HostServers,
        resolver: NameResolver,
        queue: RequestQueue,
        tools: ToolHandler,
        read_result: RequestHandler,
    ) -> None:
        self._runtime = runtime
        self._catalog = catalog
        self._servers = servers
        self._resolver = resolver
        self._queue = queue
        self._tools = tools
        self._read_result = read_result
        self._index_task: asyncio.Task[SearchIndex] | None = None
        self._index_inputs: object = None

    def search_tools(self, request: HostRequest) -> Coroutine[Any, Any, None]:
        """Handle search_tools."""
        return self._search(request, decode_json(join_object(split_object(request.params.get("arguments")))))

    def describe_tool(self, request: HostRequest) -> None:
        """Handle describe_tool."""

        async def describe(ticket: Ticket) -> None:
            with report_mistakes_to_model(request):
                name = get_required_string(split_object(request.params.get("arguments")), "name")
                route = await self._resolver.resolve(ticket, TOOLS, name, is_from_model=True)
                request.set_response(make_tool_result(from_raw(route.serialize())))

        self._queue.run(request, describe)

    def call_wrapped_tool(self, mode: CallMode, request: HostRequest) -> Coroutine[Any, Any, None] | None:
        """Handle call_tool or call_read_only_tool.

        The arguments are {"name": PUBLIC_NAME, "arguments": {...}}. The result is a coroutine, which the caller must
        run, only if the name is read_result.
        """
        fields = request.message.fields
        wrapper = split_object(fields.get("arguments"))
        arguments = wrapper.get("arguments", "null")
        if arguments == "null":
            arguments = "{}"
        elif arguments[0] == '"':  # small models put the object in a string
            with contextlib.suppress(ValueError):
                arguments = normalize_json_object(decode_json_string(arguments) or "")
        if arguments[0] != "{" or not wrapper.keys() <= {"name", "arguments"}:
            message = 'give only "name" and "arguments", an object with the tool\'s own arguments'
            request.set_response(make_tool_result(message, is_error=True))
            return None
        params = {**fields, "name": wrapper.get("name", "null"), "arguments": arguments}
        names_read_result = params["name"] == f'"{READ_RESULT_TOOL_NAME}"'  # a model may call every tool this way
        if names_read_result and any(server.config.max_result_chars for server in self._servers):
            request.params = params
            return self._read_result(request)
        self._tools.call_tool(request, params, mode)
        return None

    async def _search(self, request: HostRequest, arguments: Mapping[str, Any]) -> None:
        """Answer search_tools, once the servers that are likely to respond have been listed."""
        server_name = arguments.get("server") or None
        query = arguments.get("query") or ""
        needed_names = [each.name for each in self._servers if each.name == server_name or not each.failure_count]
        await self._servers.refresh_stale_lists(TOOLS, needed_names)
        directory = format_server_directory(self._servers)
        with report_mistakes_to_model(request):
            if server_name not in (None, *self._servers.by_name):
                raise ProxyError(f'There is no server "{server_name}". {directory}', INVALID_PARAMS)
            if not isinstance(query, str) or not (query.strip() or server_name):
                raise ProxyError(f'Give a "query", a "server" or both. {directory}', INVALID_PARAMS)
            index = await self._get_index()
            lines = index.format_results(query.strip(), server_name, arguments.get("limit"))
            server = self._servers.by_name.get(server_name or "")
            if server and server.error:
                lines.append(str(server.make_unavailable_error()))
            no_match = f'No tool matches. Try other words, or a "server" alone. {directory}'
            request.set_response(make_tool_result("\n".join(lines) or no_match))

    async def _get_index(self) -> SearchIndex:
        """Return the current index. It is built on a thread, as thousands of tools take half a second."""
        routes_by_server = [self._catalog.get_routes(name, TOOLS) for name in self._servers.by_name]
        summaries = {
            each.name: ServerSummary(each.config.description, each.info.instructions) for each in self._servers
        }
        task = self._index_task
        if not task or (routes_by_server, summaries) != self._index_inputs or (task.done() and task.exception()):
            routes = [route for routes in routes_by_server for route in routes if route.definition.is_visible_to_model]
            task = self._runtime.create_task(
                self._runtime.run_in_thread(functools.partial(SearchIndex, routes, summaries))
            )
            self._index_task = task
            self._index_inputs = (routes_by_server, summaries)
        # Concurrent searches share the task, so cancelling one of them must not cancel it.
        return await asyncio.shield(task)


class ResultHandler:
    """Shortens one host's large tool results, and implements read_result."""

    def __init__(self, runtime: Runtime, store: ResultStore, host_id: int) -> None:
        self._runtime = runtime
        self._store = store
        self._host_id = host_id
        self._search_lock = asyncio.Lock()  # each search holds a whole result in memory

    def shorten(self, method: str, message: Message, max_chars: int) -> None:
        """Shorten the tool result in a response to `method`, or in a task's notification.

        `message` is changed in place. It is left whole for any other method, and if the text cannot be stored.
        """
        store_text = functools.partial(self._store.add, host_id=self._host_id, max_chars=max_chars)

        def shorten_nested(raw: RawJSON) -> RawJSON:
            result = Message(None, None, "result", split_object(raw), raw)
            shorten_result(result, store_text, max_chars)
            return result.serialize_payload()

        try:
            if method in ("tools/call", "tasks/result"):
                shorten_result(message, store_text, max_chars)
            elif method in ("tasks/get", "notifications/tasks"):
                message.transform_field(("result",), shorten_nested)
        except OSError as error:  # nothing may be lost
            reason = format_exception_reason(error)
            self._runtime.logger.log_proxy_message(
                f"a large result cannot be stored ({reason}), so it is passed on whole"
            )

    async def read_result(self, request: HostRequest) -> None:
        """Handle read_result."""
        arguments = split_object(request.params.get("arguments"))
        with report_mistakes_to_model(request):
            result_id = get_required_string(arguments, "id").strip()
            result = self._store.get(result_id, self._host_id)
            offset = self._get_integer(arguments, "offset", minimum=0) or 0
            limit = self._get_integer(arguments, "limit", minimum=1)
            if offset > result.char_count:
                raise ProxyError(
                    f'"offset" is {offset}, but the result has {result.char_count} characters', INVALID_PARAMS
                )
            if arguments.get("pattern", "null") in ("null", '""'):
                request.set_response(self._read_page(result, offset, limit))
                return
            pattern = get_required_string(arguments, "pattern")
            max_chars = min(result.max_chars, (limit or result.max_chars) + PAGE_NOTICE_CHARS)
            async with self._search_lock:
                # The result is looked up again, because it may have been evicted during the wait for the lock.
                data = self._store.read_bytes(self._store.get(result_id, self._host_id))
                search = functools.partial(find_matching_lines, data, pattern, offset, max_chars)
                request.set_response(make_tool_result(await self._runtime.run_in_thread(search)))

    def _read_page(self, result: StoredResult, offset: int, limit: int | None) -> Message:
        """Return the page's exact text as one block, and where to continue as another."""
        limit = min(limit or result.max_chars, result.max_chars - PAGE_NOTICE_CHARS)
        page = self._store.read_page(result, offset, limit)
        end = offset + len(page)
        position = f"Characters {offset} to {end} of {result.char_count}."
        notice = (
            f"[{position} Continue with offset={end}.]" if end < result.char_count else f"[{position} This is the end.]"
        )
        return make_result({"content": join_array(map(make_text_content, (page, notice)))})

    @staticmethod
    def _get_integer(arguments: RawObject, key: str, minimum: int) -> int | None:
        """Return an optional integer argument. Raises `ProxyError` if it is invalid or below `minimum`."""
        raw = arguments.get(key, "null")
        if raw == "null":
            return None
        digits = re.fullmatch(r'"?([0-9]{1,18})(\.0+)?"?', raw)  # small models put numbers in strings
        if not digits or int(digits[1]) < minimum:
            raise ProxyError(
                f'"{key}" must be an integer of at least {minimum}, got {from_raw(raw[:50])}', INVALID_PARAMS
            )
        return int(digits[1])


# --- Resources, completions and tasks ---------------------------------------------------------------------------------
#
# These requests identify their server by a URI or a task id. A URI is left unchanged where that leads back to its
# server, and is otherwise qualified as by `qualify_uri`. A task id is always qualified, as "SERVER/ID".


class ResourceHandler:
    """Finds the server that a URI belongs to, and rewrites the URIs in results. It never guesses or broadcasts."""

    def __init__(
        self, catalog: Catalog, servers: HostServers, queue: RequestQueue, forwarder: Forwarder, options: ProxyOptions
    ) -> None:
        self._catalog = catalog
        self._servers = servers
        self._queue = queue
        self._forwarder = forwarder
        self._waits_for_live_lists = options.wait_for_live_lists
        # Links from servers that declare no resources. They are used only if nothing else claims the URI.
        self._fallback_link_owners = BoundedDict[str, str](MAX_TRACKED_URIS)

    def read_resource(self, request: HostRequest) -> None:
        """Forward a resources/read request."""

        def resolve() -> tuple[UpstreamServer, RawObject]:
            server, upstream_uri = self.resolve_uri(uri)
            return server, {**request.message.fields, "uri": encode_json_string(upstream_uri)}

        async def resolve_async() -> tuple[UpstreamServer, RawObject]:
            return resolve()

        async def read_after_waiting(ticket: Ticket) -> None:
            await self.wait_for_owner(ticket, uri)
            await self._forwarder.forward(ticket, resolve_async)

        uri = get_required_string(request.message.fields, "uri")
        if self._queue.runnable or self._may_gain_owner(uri) or not self._forwarder.try_forward(request, *resolve()):
            self._queue.run(request, read_after_waiting)

    async def wait_for_owner(self, ticket: Ticket, uri: str) -> None:
        """Like `wait_for_resource_lists`, for a request in the queue."""
        if self._may_gain_owner(uri):
            await self._queue.wait_for(ticket, self.wait_for_resource_lists(uri))

    async def wait_for_resource_lists(self, uri: str) -> None:
        """Give the servers whose resources are not known for certain the chance to claim `uri`.

        Stopped servers are started only if no known list has the URI. A timeout raises nothing.
        """
        kinds = [RESOURCES, TEMPLATES]
        if self._waits_for_live_lists:
            self._servers.start()
        await self._servers.wait_for_lists(kinds, HANDSHAKE_TIMEOUT)
        if self._catalog.find_uri_owners(uri)[0]:
            return
        stopped_servers = self._get_stopped_resource_servers()
        for server in stopped_servers:
            server.start()
        await self._servers.wait_for_lists(kinds, LIST_TIMEOUT)
        # `wait_for_lists` waits only briefly for a cached list, and these servers' cached lists are the ones in doubt.
        await poll_until(lambda: not any(server.get_pending_lists(kinds) for server in stopped_servers), LIST_TIMEOUT)

    def resolve_uri(self, uri: str) -> tuple[UpstreamServer, str]:
        """Return the server that owns a host's URI, and the URI as that server knows it.

        This uses only the lists that are known; await `wait_for_owner` first. A URI that `Catalog.find_uri_owners` does
        not find goes to the only server that declares resources, or else to the server that sent it as a link.

        Raises:
            ProxyError: `INVALID_PARAMS` if several servers own the URI, and `RESOURCE_NOT_FOUND` if none does.
        """
        servers = self._servers.by_name
        owners, upstream_uri = self._catalog.find_uri_owners(uri)
        candidates = owners or [server.name for server in self._servers if "resources" in server.info.capabilities]
        if len(candidates) == 1:
            return servers[candidates[0]], upstream_uri
        choices = " or ".join(qualify_uri(name, upstream_uri[:500]) for name in candidates[:20])
        hint = choices and f"; name one with {choices}"
        if owners:
            raise ProxyError(f"several servers have the resource {uri[:500]}{hint}", INVALID_PARAMS, {"uri": uri})
        if self._fallback_link_owners.get(uri) in servers:
            return servers[self._fallback_link_owners[uri]], uri
        raise ProxyError(f"no server lists the resource {uri[:500]}{hint}", RESOURCE_NOT_FOUND, {"uri": uri})

    def rewrite_result_uris(self, request: HostRequest, server: UpstreamServer, response: Message) -> None:
        """Make the URIs in a result lead back to its server. Most already do, so the result is first only read.

        `request.method` must be in `CONTENT_PATHS`, and `response` must have the member that is named there.
        """
        blocks_path = CONTENT_PATHS[request.method]
        blocks = {blocks_path[0]: decode_json(response.fields[blocks_path[0]])}
        for path in ((*blocks_path, "uri"), (*blocks_path, "resource", "uri")):
            uris = [uri for uri in find_nested(blocks, *path) if isinstance(uri, str)]
            public_uris = {uri: self._to_public_uri(request, server, uri) for uri in uris}
            if list(public_uris) != list(public_uris.values()):
                response.transform_field(path, make_string_transform(public_uris.__getitem__))

    def _may_gain_owner(self, uri: str) -> bool:
        """Return whether a list that is still to be fetched could change which server `uri` belongs to."""
        if self._waits_for_live_lists:
            return True
        if uri in self._catalog.get_resource_index().owners:
            return False
        if self._servers.get_pending_names([RESOURCES, TEMPLATES]):
            return True
        return bool(self._get_stopped_resource_servers()) and not self._catalog.find_uri_owners(uri)[0]

    def _get_stopped_resource_servers(self) -> list[UpstreamServer]:
        """Return the servers whose cached resources may be out of date, if there is a choice among servers."""
        servers = [server for server in self._servers if "resources" in server.info.capabilities]
        if len(servers) < 2:
            return []
        return [server for server in servers if server.state is ServerState.STOPPED]

    def _to_public_uri(self, request: HostRequest, server: UpstreamServer, uri: str) -> str:
        """Return the form of a URI in a result for the host. A resource that was read keeps the URI that was used."""
        if "resources" not in server.info.capabilities:  # its links most likely lead to another server, or to the web
            if len(uri) <= MAX_URI_LENGTH:
                self._fallback_link_owners.put(uri, server.name)
            return uri
        if request.method == "resources/read" and uri == decode_json_string(request.params["uri"]):
            return get_required_string(request.message.fields, "uri")
        return self._catalog.register_link(server.name, uri)


class CompletionHandler:
    """Answers completion/complete, for a prompt or a resource template."""

    def __init__(
        self,
        servers: HostServers,
        resolver: NameResolver,
        resources: ResourceHandler,
        queue: RequestQueue,
        forwarder: Forwarder,
    ) -> None:
        self._servers = servers
        self._resolver = resolver
        self._resources = resources
        self._queue = queue
        self._forwarder = forwarder

    def complete(self, request: HostRequest) -> None:
        """Forward a completion request."""
        self._queue.run(request, self._complete)

    async def _complete(self, ticket: Ticket) -> None:
        """Resolve the reference and forward the request. A server without completions yields no values."""
        request = ticket.request
        reference = split_object(request.message.fields.get("ref"))
        is_prompt = decode_json_string(reference.get("type")) == "ref/prompt"
        if not is_prompt:
            await self._resources.wait_for_owner(ticket, get_required_string(reference, "uri"))
        while True:
            if is_prompt:
                route = await self._resolver.resolve(ticket, PROMPTS, get_required_string(reference, "name"))
                server = self._servers.by_name[route.server_name]
                upstream_reference = {**reference, "name": route.definition.raw_name}
            else:
                server, uri = self._resources.resolve_uri(get_required_string(reference, "uri"))
                upstream_reference = {**reference, "uri": encode_json_string(uri)}
            if server.ready_connection and not server.info.supports_completions():
                request.set_response(make_result(encode_fields(completion={"values": []})))  # mcproxy declared them
                return
            params = {**request.message.fields, "ref": join_object(upstream_reference)}
            if self._forwarder.try_forward(request, server, params, ticket):
                return
            await self._forwarder.prepare(ticket, server)


class TaskHandler:
    """Answers tasks/*. A task's public id contains its server's name, so it stays valid if mcproxy restarts."""

    def __init__(
        self, servers: HostServers, ownership: ObjectOwnership, queue: RequestQueue, forwarder: Forwarder
    ) -> None:
        self._servers = servers
        self._ownership = ownership
        self._queue = queue
        self._forwarder = forwarder

    def resolve_task_id(self, public_id: str) -> tuple[UpstreamServer, str]:
        """Return a task's server and its id there. Raises `ProxyError` unless this host may use the task.

        The public id "db/42" is the task "42" of the server "db". Another host's task gets the error of an unknown one.
        """
        quoted_name, _, task_id = public_id.partition("/")
        for server in self._servers:
            is_allowed = server.info.has_bearer_task_ids() or self._ownership.owns(server, "task", encode_json(task_id))
            if quote_server_name(server.name) == quoted_name and is_allowed:
                return server, task_id
        raise ProxyError(f"there is no task {public_id[:200]}", INVALID_PARAMS)

    def forward_task_request(self, request: HostRequest) -> None:
        """Forward a request about one task."""

        async def resolve() -> tuple[UpstreamServer, RawObject]:
            server, task_id = self.resolve_task_id(get_required_string(request.message.fields, "taskId"))
            return server, {**request.message.fields, "taskId": encode_json(task_id)}

        request.client_context.require_tasks()
        self._queue.run(request, lambda ticket: self._forwarder.forward(ticket, resolve))

    def rewrite_result_task_ids(self, request: HostRequest, server: UpstreamServer, response: Message) -> None:
        """Give the task ids in a result their public form, and claim a task that the request has created."""
        # A legacy server returns a new task under "task". A modern one's id is at the top level, and needs no claim.
        if request.method.startswith("tasks/") or response.fields.get("resultType") == '"task"':
            qualify_task_ids(server.name, response)
        elif "task" in request.params:
            self._ownership.claim_created_task(server, request, get_raw(response.fields.get("task"), "taskId"))
            qualify_task_ids(server.name, response, ("task", "taskId"))
        else:
            response.transform_field(RELATED_TASK_PATH, functools.partial(qualify_task_id, server.name))

    async def list_tasks(self, request: HostRequest) -> None:
        """Answer tasks/list with this host's tasks from every server that responds in time."""
        if decode_json(request.params.get("cursor")):
            raise _make_cursor_error()
        outcomes = await gather_with_timeout(TASK_LIST_TIMEOUT, map(self._fetch_tasks, self._servers))
        tasks = [task for outcome in outcomes if isinstance(outcome, list) for task in outcome]
        request.set_response(make_result({"tasks": join_array(tasks)}))

    async def _fetch_tasks(self, server: UpstreamServer) -> list[RawJSON]:
        """Return this host's tasks at a running server, under their public ids."""
        if not server.ready_connection or get_nested(server.info.capabilities, "tasks", "list") is None:
            return []
        pages, _ = await fetch_all_pages(server.ready_connection.request, "tasks/list", "tasks")
        return [
            transform_raw(task, ("taskId",), functools.partial(qualify_task_id, server.name))
            for task in itertools.chain.from_iterable(map(split_array, pages))
            if self._ownership.owns(server, "task", get_raw(task, "taskId"))
        ]


class SubscriptionManager:
    """Owns the host's subscriptions: to resources, to tasks and to list changes.

    A legacy host has one `Subscriber` for its session, and a modern host one for each listen stream. `UpstreamServer`
    counts the subscribers of all hosts, subscribes once for each topic, and does so again after a restart.
    """

    def __init__(self, catalog: Catalog, servers: HostServers, resources: ResourceHandler, tasks: TaskHandler) -> None:
        self._catalog = catalog
        self._servers = servers
        self._resources = resources
        self._tasks = tasks
        self._session_subscriber: Subscriber | None = None  # of a legacy session
        self._subscribers: set[Subscriber] = set()
        self._unacknowledged: set[Subscriber] = set()  # streams that are still subscribing, and get no notifications

    def open_session(self, host: HostConnection) -> None:
        """Start sending list changes to a legacy host."""
        if not self._session_subscriber:
            self._session_subscriber = Subscriber(host, None, LIST_CHANGED_NOTIFICATIONS)
            self._subscribers.add(self._session_subscriber)

    def close(self) -> None:
        """End all subscriptions."""
        while self._subscribers:
            self._subscribers.pop().clear()

    def move_subscriptions(self, old_server: UpstreamServer, new_server: UpstreamServer) -> None:
        """Transfer subscriptions to the process that replaces a shared one."""
        for subscriber in self._subscribers | self._unacknowledged:
            for (server, topic), public_name in list(subscriber.public_names.items()):
                if server is old_server:
                    new_server.inherit_subscriber(topic)
                    subscriber.add(new_server, topic, public_name)

    # Requests.

    async def subscribe(self, request: HostRequest) -> None:
        """Answer resources/subscribe."""
        assert self._session_subscriber
        uri = get_required_string(request.params, "uri")
        await self._add_subscription(self._session_subscriber, request.host_id, FILTER_RESOURCE_URIS, uri)
        request.set_response(make_result())

    def unsubscribe(self, request: HostRequest) -> None:
        """Answer resources/unsubscribe."""
        assert self._session_subscriber
        uri = get_required_string(request.params, "uri")
        for other in list(request.origin.incoming_requests.values()):  # a subscribe that is still in progress
            if other.method == "resources/subscribe" and decode_json_string(other.params.get("uri")) == uri:
                other.set_response(make_result())
        self._session_subscriber.remove_by_name((FILTER_RESOURCE_URIS, uri))
        owners, upstream_uri = self._catalog.find_uri_owners(uri)
        if len(owners) == 1:  # the host may have subscribed with the other form of the URI
            self._session_subscriber.remove(self._servers.by_name[owners[0]], (FILTER_RESOURCE_URIS, upstream_uri))
        request.set_response(make_result())

    async def listen(self, request: HostRequest) -> None:
        """Serve a subscriptions/listen stream until it is cancelled.

        A URI or task id that cannot be subscribed to in time does not fail the request. It is only absent from the
        acknowledgement, which is the first notification on the stream.
        """
        methods_by_flag = {kind.filter_key: kind.changed_notification for kind in LIST_KINDS}
        raw_filter = request.params.get("notifications", "null")
        schema = {**dict.fromkeys(methods_by_flag, bool), FILTER_RESOURCE_URIS: [str], FILTER_TASK_IDS: [str]}
        if violates_schema(raw_filter, schema):
            raise ProxyError('"notifications" is missing, or is not a subscription filter', INVALID_PARAMS)
        requested = decode_json(raw_filter)
        if requested.get(FILTER_TASK_IDS):
            request.client_context.require_tasks()
        accepted: dict[str, Any] = {flag: True for flag in methods_by_flag if requested.get(flag)}
        subscriber = Subscriber(request.origin, request.id, [methods_by_flag[flag] for flag in accepted])
        self._unacknowledged.add(subscriber)
        try:
            for filter_key in (FILTER_RESOURCE_URIS, FILTER_TASK_IDS):
                names = list(dict.fromkeys(requested.get(filter_key) or ()))[:MAX_IN_FLIGHT]
                attempts = (self._add_subscription(subscriber, request.host_id, filter_key, name) for name in names)
                errors = await gather_with_timeout(LIST_TIMEOUT, attempts)
                accepted_names = [name for name, error in zip(names, errors, strict=True) if not error]
                if accepted_names:
                    accepted[filter_key] = accepted_names
            subscriber.send(NOTIFY_SUBSCRIPTION_ACKNOWLEDGED, encode_fields(notifications=accepted))
            self._unacknowledged.remove(subscriber)
            self._subscribers.add(subscriber)
            await asyncio.Event().wait()
        finally:
            self._unacknowledged.discard(subscriber)
            self._subscribers.discard(subscriber)
            subscriber.clear()

    async def _add_subscription(self, subscriber: Subscriber, host_id: int, filter_key: str, public_name: str) -> None:
        """Subscribe to the resource or task `public_name`, starting its server if need be. Raises `ProxyError`."""
        is_resource = filter_key == FILTER_RESOURCE_URIS
        if is_resource:
            await self._resources.wait_for_resource_lists(public_name)
            server, upstream_name = self._resources.resolve_uri(public_name)
        else:
            server, upstream_name = self._tasks.resolve_task_id(public_name)
        server.mark_requested()
        server.start()
        timeout = HANDSHAKE_TIMEOUT if subscriber.stream_id else LIST_TIMEOUT
        await self._servers.wait_for_lists([RESOURCES], timeout, [server.name])
        server = self._servers.by_name.get(server.name, server)  # it may have stopped being shared meanwhile
        is_unsupported = server.has_tool_list() and not get_nested(server.info.capabilities, "resources", "subscribe")
        if is_resource and is_unsupported and subscriber.stream_id:  # a legacy host gets the server's own response
            raise server.make_error("resource subscriptions are not supported")
        topic = (filter_key, upstream_name)
        await server.subscribe(topic, host_id)
        while self._servers.by_name.get(server.name, server) is not server:  # it has just stopped being shared
            server.unsubscribe(topic)
            server = self._servers.by_name[server.name]
            await server.subscribe(topic, host_id)
        subscriber.add(server, topic, public_name)
        server.start()  # it may have been stopped or replaced during the waits above

    # Notifications.

    def notify_list_changed(self, method: str) -> None:
        """Send a list_changed notification to the subscribers that want it."""
        for subscriber in self._subscribers:
            if method in subscriber.list_notifications:
                subscriber.send(method)

    def notify_subscribers(self, server: UpstreamServer, message: Message) -> bool:
        """Send an update to each subscriber, under the name that it used. Return whether there was any."""
        method = message.method or ""
        filter_key, name_key = SUBSCRIPTION_NOTIFICATIONS[method]
        upstream_name = decode_json_string(message.fields.get(name_key)) or ""
        is_delivered = False
        for subscriber in self._subscribers:
            public_name = subscriber.public_names.get((server, (filter_key, upstream_name)))
            if public_name is None and filter_key == FILTER_RESOURCE_URIS:
                if self._accepts_related_uri(subscriber, server, upstream_name):
                    public_name = self._catalog.to_public_uri(server.name, upstream_name)
            if public_name is not None:
                subscriber.send(method, {**message.fields, name_key: encode_json(public_name)})
                is_delivered = True
        return is_delivered

    def _accepts_related_uri(self, subscriber: Subscriber, server: UpstreamServer, uri: str) -> bool:
        """An update may name a part of a subscribed resource. A dedicated server may tell a session of any."""
        if subscriber is self._session_subscriber and not server.is_shared:
            return True
        parents = (topic[1] for owner, topic in subscriber.public_names if owner is server)
        return any(uri.startswith(parent.rstrip("/") + "/") for parent in parents)


class RelayClient(NamedTuple):
    """The proxy that a `RelayHandler` serves."""

    server_name: str  # in that proxy's config; the daemon uses the name in its first user's
    on_server_changed: Callable[[UpstreamServer], None]  # called whenever the server's state may have changed


class RelayHandler:
    """Serves a proxy that shares one server, and so must see that server's own names, lists and capabilities.

    It runs in the sharing daemon, where `Router.enable_relay` substitutes it for most of the other handlers. No tool
    policy applies here: the proxy at the other end of the socket applies its own.
    """

    def __init__(
        self,
        servers: HostServers,
        queue: RequestQueue,
        forwarder: Forwarder,
        subscriptions: SubscriptionManager,
        client: RelayClient,
    ) -> None:
        self._servers = servers
        self._queue = queue
        self._forwarder = forwarder
        self._subscriptions = subscriptions
        self._client = client

    async def handle_handshake(self, request: HostRequest) -> None:
        """Answer once the server has listed, by which time it has had the chance to ask for roots."""
        self._get_server().start()
        await self._servers.wait_for_lists(LIST_KINDS, math.inf)
        server = self._get_server()
        if not server.ready_connection:
            error = server.make_start_error()  # which the proxy reports as its own, under its name for the server
            raise ProxyError("\n".join([error.reason, *error.stderr_tail]))
        self._client.on_server_changed(server)
        context = request.client_context
        info = server.info
        capabilities = {key: value for key, value in info.capabilities.items() if key not in ("tasks", "extensions")}
        capabilities.update(context.filter_server_capabilities(info.protocol_version, info.capabilities))
        if info.supports_completions():
            capabilities["completions"] = {}
        request.set_response(build_handshake_result(context, capabilities, info.instructions or None))

    def forward(self, request: HostRequest) -> None:
        """Forward a request with its params unchanged."""

        async def resolve() -> tuple[UpstreamServer, RawObject]:
            return self._get_server(), params

        params = dict(request.message.fields)
        if self._queue.runnable or not self._forwarder.try_forward(request, self._get_server(), params):
            self._queue.run(request, lambda ticket: self._forwarder.forward(ticket, resolve))

    def rename_server(self, response: Message) -> None:
        """Make an error that mcproxy has made about the server name it as the proxy's config does."""
        if isinstance(response, ErrorResponse) and isinstance(response.error, UpstreamError):
            response.set_field("message", encode_json(response.error.format_message(self._client.server_name)))

    def on_server_changed(self, server: UpstreamServer, changed_kind: ListKind | None) -> None:
        """Pass on a change of the server's state or lists."""
        self._client.on_server_changed(server)
        if changed_kind:
            self._subscriptions.notify_list_changed(changed_kind.changed_notification)

    def _get_server(self) -> UpstreamServer:
        return next(iter(self._servers.by_name.values()))


# --- The router and the proxy -----------------------------------------------------------------------------------------


class Router:
    """Connects one host to its servers: dispatches its requests, and rewrites what comes back.

    It builds the handlers and holds no logic of a method itself. It is the listener of the host's connection
    (`HostEventListener`) and of the host's servers (`HostListener`), and passes each event to the part that it
    concerns.

    `Proxy` creates one for each host. It registers with the pool at once, and stays registered until `close`.

    Attributes:
        host_id: Unique within the `Proxy`, and never 0. Requests, stored results and shared servers identify the host
            by it.
    """

    def __init__(
        self,
        runtime: Runtime,
        pool: ServerPool,
        options: ProxyOptions,
        call_log: CallLog | None,
        result_store: ResultStore,
        ownership: ObjectOwnership,
        host_id: int,
    ) -> None:
        self.host_id = host_id
        self.ownership = ownership
        self.logs_calls = bool(call_log)
        self.catalog = catalog = Catalog()
        self.servers = servers = HostServers(runtime, pool, options)
        self._runtime = runtime
        self._pool = pool
        self._options = options
        self._call_log = call_log
        self._host: HostConnection | None = None  # None for a stateless host
        self._log_level: str | None = None

        self._queue = queue = RequestQueue(runtime)
        self._broker = InputRequestBroker(runtime, servers, ownership)
        self._forwarder = forwarder = Forwarder(queue, self._broker)
        self._relay: RelayHandler | None = None
        self._resources = ResourceHandler(catalog, servers, queue, forwarder, options)
        self._tasks = TaskHandler(servers, ownership, queue, forwarder)
        self._subscriptions = SubscriptionManager(catalog, servers, self._resources, self._tasks)
        self.publisher = ListPublisher(runtime, catalog, servers, options, self._subscriptions.notify_list_changed)
        resolver = NameResolver(catalog, servers, self.publisher, queue, forwarder)
        self._tools = ToolHandler(catalog, servers, resolver, queue, forwarder)
        lists = ListHandler(runtime.logger, servers, self.publisher, options)
        completions = CompletionHandler(servers, resolver, self._resources, queue, forwarder)
        self._results = ResultHandler(runtime, result_store, host_id)
        search = SearchHandler(runtime, catalog, servers, resolver, queue, self._tools, self._results.read_result)

        self._own_tools: dict[str, RequestHandler] = {  # in effect while they are listed
            READ_RESULT_TOOL_NAME: self._results.read_result,
            "search_tools": search.search_tools,
            "describe_tool": search.describe_tool,
            "call_tool": functools.partial(search.call_wrapped_tool, CallMode.WRAPPED),
            "call_read_only_tool": functools.partial(search.call_wrapped_tool, CallMode.WRAPPED_READ_ONLY),
        }
        self._handlers: dict[str, RequestHandler] = {
            **dict.fromkeys(HANDSHAKE_METHODS, lists.handle_handshake),
            **{kind.method: functools.partial(lists.handle_list, kind) for kind in LIST_KINDS},
            "tools/call": self._dispatch_tool_call,
            "prompts/get": self._tools.get_prompt,
            "resources/read": self._resources.read_resource,
            "completion/complete": completions.complete,
            "resources/subscribe": self._subscriptions.subscribe,
            "resources/unsubscribe": self._subscriptions.unsubscribe,
            LISTEN: self._subscriptions.listen,
            **dict.fromkeys(
                ("tasks/get", "tasks/result", "tasks/update", "tasks/cancel"), self._tasks.forward_task_request
            ),
            "tasks/list": self._tasks.list_tasks,
            "logging/setLevel": self._set_log_level,
            "ping": lambda request: request.set_response(make_result()),
        }
        pool.add_host(self)

    def set_host(self, host: HostConnection) -> None:
        """Set the connection that carries all of the host's requests. A stateless host has none."""
        self._host = host
        self._broker.set_host(host)

    def enable_relay(self, client: RelayClient) -> None:
        """Present the only server as it is, with no catalog. Call this before the host's first request."""
        relay = RelayHandler(self.servers, self._queue, self._forwarder, self._subscriptions, client)
        self._relay = relay
        self._handlers.update(dict.fromkeys(HANDSHAKE_METHODS, relay.handle_handshake))
        self._handlers.update(dict.fromkeys((*LIST_METHODS, *MULTI_ROUND_TRIP_METHODS), relay.forward))
        self._handlers["completion/complete"] = relay.forward

    def close(self) -> None:
        """Release what the host used, after it has disconnected."""
        self._subscriptions.close()
        self._pool.remove_host(self)
        self.servers.close(self)

    def _ensure_started(self, request: HostRequest) -> None:
        """Set the servers up. They need the host's capabilities, so this waits for its first request.

        It runs for each request until `servers.is_started`, because a host may send server/discover and then fall back
        to initialize with another version or other capabilities.
        """
        context = request.client_context
        known = self.servers.client_context
        has_same_version = known and known.protocol_version == context.protocol_version
        if not (known and has_same_version) or known.capabilities != context.capabilities:
            self._reconcile(context)
        if not self._options.wait_for_live_lists:
            # Some hosts send server/discover to a throwaway copy of mcproxy, so the cache answers it if it can.
            self.servers.start(only_unlisted=request.method == "server/discover")

    def _reconcile(self, context: ClientContext) -> None:
        """Bring this host's servers, subscriptions and catalog in line with the pool."""
        for old_server, new_server in self.servers.reconcile(self, context):
            self._subscriptions.move_subscriptions(old_server, new_server)
            if self._relay:  # the proxy's tool policy must see the new process's lists
                for method in LIST_CHANGED_NOTIFICATIONS:
                    self._subscriptions.notify_list_changed(method)
        if self._log_level:
            for server in self.servers:
                server.set_log_level(self._log_level)
        if self._relay:
            self.catalog.set_servers(list(self.servers.by_name))
        else:
            self.publisher.publish_all()

    def _wake_waiters(self) -> None:
        """Let every waiting request check again whether it can proceed."""
        self.servers.notify_changed()
        self._queue.wake_all()

    def _dispatch_tool_call(self, request: HostRequest) -> Coroutine[Any, Any, None] | None:
        """Handle tools/call: with one of mcproxy's own tools if that is listed, and otherwise with `ToolHandler`."""
        if self.publisher.own_tool_names and request.message.fields.get("name") not in self.catalog.tools_by_name:
            name = decode_json_string(request.message.fields.get("name")) or ""
            if name in self.publisher.own_tool_names:
                return self._own_tools[name](request)
        self._tools.call_tool(request)
        return None

    def _set_log_level(self, request: HostRequest) -> None:
        """Answer logging/setLevel, and apply the level to every server, including those that start later."""
        self._log_level = parse_log_level(request.params.get("level"))
        request.origin.set_log_level(self._log_level)
        for server in self.servers:
            server.set_log_level(self._log_level)
        request.set_response(make_result())

    # `HostEventListener`

    def route_request(self, request: HostRequest) -> None:
        """Pass a request to the handler of its method. The host's first request also starts the servers."""
        try:
            if not self.servers.is_started and request.method != "ping":
                self._ensure_started(request)
            handler = self._handlers.get(request.method)
            if not handler:
                raise ProxyError(f"there is no method {request.method[:100]}", METHOD_NOT_FOUND)
            coroutine = handler(request)
            if coroutine:
                request.run_task(self._runtime, coroutine)
        except Exception as error:
            request.set_error(self._runtime.to_proxy_error(error))

    def deliver_response(self, request: HostRequest, response: Message) -> None:
        """Rewrite the URIs, task ids and input requests in a server's response, shorten it if need be, and send it.

        A response that mcproxy made itself, for a request that was never sent, needs none of that.
        """
        server = request.server
        fields = response.fields
        if server and request.target_id and response.payload_key == "result":
            content_path = CONTENT_PATHS.get(request.method)
            if content_path and may_contain_uri(fields.get(content_path[0], "")) and not self._relay:
                self._resources.rewrite_result_uris(request, server, response)
            if server.info.has_tasks:
                self._tasks.rewrite_result_task_ids(request, server, response)
            if "inputRequests" in fields:
                self._broker.label_embedded_requests(server, response)
            max_chars = server.config.max_result_chars
            if max_chars and sum(map(len, fields.values())) > max_chars and self._options.shortens_results:
                self._results.shorten(request.method, response, max_chars)
            if "isError" in fields and fields["isError"] == "true":
                server.statistics.record_error("")  # its text is user data
        elif response.payload_key == "error":
            if self._relay:
                self._relay.rename_server(response)
            if server:
                server.statistics.record_error(decode_json_string(fields["message"]) or "")
                if fields["code"] == str(URL_ELICITATION_REQUIRED):
                    self._broker.on_url_elicitation_error(server, response)
        request.origin.respond(request, response)

    def on_request_resumed(self, request: HostRequest) -> None:
        self._broker.on_request_resumed(request)

    def on_request_finished(self, request: HostRequest, response: Message | None) -> None:
        if self._call_log and request.method in MULTI_ROUND_TRIP_METHODS:
            self._call_log.record(request, response)
        if request.input_requests:
            self._broker.on_request_finished(request, response)

    def on_host_initialized(self, host: HostConnection) -> None:
        self._subscriptions.open_session(host)

    def on_host_notification(self, message: Message) -> None:
        """Pass a notification to the server whose task it names, and otherwise to every dedicated server."""
        task_id = message.fields.get("taskId")
        for server in self.servers:
            if task_id:
                is_recipient = self.ownership.has_claimed(server, "input task", task_id)
            else:  # a shared server that uses roots reveals that by asking for them
                is_recipient = not server.is_shared or message.method == NOTIFY_ROOTS_CHANGED
            if is_recipient and server.ready_connection:
                server.ready_connection.forward_notification(message)

    # `HostListener`

    def on_pool_changed(self) -> None:
        if self.servers.client_context:
            self._reconcile(self.servers.client_context)
            self.servers.start(only_unlisted=not self.servers.is_started)
            self._wake_waiters()

    def on_server_changed(self, server: UpstreamServer, changed_kind: ListKind | None) -> None:
        """Publish a changed list, unless `server` has been replaced, and wake the requests that wait."""
        try:
            if self.servers.by_name.get(server.name) is not server:
                return
            if self._relay:
                self._relay.on_server_changed(server, changed_kind)
            elif changed_kind:
                self.publisher.publish(server, changed_kind)
        finally:
            self._wake_waiters()

    def on_input_request(self, server: UpstreamServer, source: ServerMessage, input_request: PendingRequest) -> None:
        self._broker.accept(server, source, input_request)

    def on_server_notification(self, server: UpstreamServer, source: ServerMessage) -> bool:
        """Send a notification to its subscribers, to the owner of its object, or with the request that caused it."""
        message = source.message
        if message.method in SUBSCRIPTION_NOTIFICATIONS:
            self._broker.label_embedded_requests(server, message)
            if server.config.max_result_chars and self._options.shortens_results:
                self._results.shorten(message.method, message, server.config.max_result_chars)
            return not source.connection.is_draining and self._subscriptions.notify_subscribers(server, message)
        object_type = OWNER_SCOPED_NOTIFICATIONS.get(message.method or "")
        if object_type and not self.ownership.owns(server, object_type, message.fields.get(object_type + "Id")):
            return False
        if server.info.has_tasks:
            qualify_task_ids(server.name, message)
        return self._forward_notification(source, is_about_request=not object_type)

    def retry_request(self, request: PendingRequest) -> None:
        assert isinstance(request, HostRequest)
        self.route_request(request)

    def _forward_notification(self, source: ServerMessage, is_about_request: bool) -> bool:
        """Send a notification with an open request that accepts it, or else in the legacy session."""
        message = source.message
        candidates = [source.parent_request] if source.parent_request else source.connection.iter_host_requests()
        for request in candidates if is_about_request else ():
            is_open = request.origin and request.id and request.host_id == self.host_id
            if request.origin and is_open and request.client_context.accepts_notification(message):
                request.origin.notify(message, request.id)
                return True
        host = self._host
        if host and host.client_context and host.client_context.accepts_notification(message):
            host.notify(message)
            return True
        return False


class Proxy:
    """The routers of all hosts, on one pool of servers.

    A host with a session (stdio, legacy HTTP or a socket of the daemon) has one connection and one router.

    A *stateless* host, which is a modern one over HTTP, has a connection for each request. Connections with the same
    `stateless_host_key` share one router, which a `StatelessHost` keeps. Several instances of one application, called
    *windows* in this section, can have the same key, and then count as one host.
    """

    def __init__(self, runtime: Runtime, pool: ServerPool, options: ProxyOptions, call_log: CallLog | None) -> None:
        self.routers: dict[int, Router] = {}  # by host id
        self._runtime = runtime
        self._pool = pool
        self._options = options
        self._call_log = call_log
        self._result_store = ResultStore()
        self._host_ids = itertools.count(1)
        self._connections: set[HostConnection] = set()
        self._suspended = SuspendedRequests(runtime.loop)
        self._stateless_hosts: OrderedDict[Hashable, StatelessHost] = OrderedDict()  # least recently used first

    def add_host(self, transport: Transport, relay_client: RelayClient | None = None) -> HostConnection:
        """Open a transport from a host, and serve it. With `relay_client`, serve it through a `RelayHandler`.

        Raises:
            HTTPError: The transport is from a new stateless host, and `MAX_SESSIONS` others all have open requests.
        """
        release: Callable[[], None]
        if transport.stateless_host_key is None:
            router = self._create_router()
            if relay_client:
                router.enable_relay(relay_client)
            release = functools.partial(self._close_router, router)
        else:
            stateless_host = self._get_stateless_host(transport.stateless_host_key)
            stateless_host.acquire()
            router = stateless_host.router
            release = stateless_host.release
        connection = HostConnection(self._runtime, transport, router, self._suspended)
        if transport.stateless_host_key is None:
            router.set_host(connection)
        self._connections.add(connection)

        def on_disconnected(_: object) -> None:
            self._connections.discard(connection)
            connection.abandon_requests()
            if transport.stateless_host_key is None:
                self._suspended.cancel_all(connection)
            release()

        if self._options.has_many_hosts:  # an only host's requests may still finish
            connection.disconnected.add_done_callback(on_disconnected)
        return connection

    def close(self) -> None:
        """Answer every open request, before the process exits."""
        error = ProxyError("mcproxy is stopping, as its stdin closed or it was told to; the request may have run")
        for connection in list(self._connections):
            connection.fail_requests(error)
        self._result_store.close()
        if self._call_log:
            for request in self._suspended.requests.values():
                self._call_log.record(request, None)
            self._call_log.flush()

    def get_host_servers(self) -> list[HostServers]:
        """Return each host's servers."""
        return [router.servers for router in self.routers.values()]

    def refresh_remote_lists(self) -> None:
        """React to a login or logout."""
        for router in self.routers.values():
            router.servers.refresh_remote_lists()

    def _create_router(self) -> Router:
        ownership = ObjectOwnership(lambda: (each.ownership for each in self.routers.values()))
        host_id = next(self._host_ids)
        router = Router(
            self._runtime, self._pool, self._options, self._call_log, self._result_store, ownership, host_id
        )
        self.routers[router.host_id] = router
        return router

    def _close_router(self, router: Router) -> None:
        del self.routers[router.host_id]
        router.close()

    def _get_stateless_host(self, key: Hashable) -> StatelessHost:
        """Return the modern HTTP host that `key` identifies, creating its router at its first request."""

        def expire() -> None:
            self._close_router(self._stateless_hosts.pop(key).router)

        if key not in self._stateless_hosts:
            if len(self._stateless_hosts) >= MAX_SESSIONS:
                self._evict_stateless_host()
            self._stateless_hosts[key] = StatelessHost(self._runtime.loop, self._create_router(), expire)
        self._stateless_hosts.move_to_end(key)
        return self._stateless_hosts[key]

    def _evict_stateless_host(self) -> None:
        """Expire the least recently used host that has no open request. Raises `HTTPError` if there is none."""
        for stateless_host in self._stateless_hosts.values():
            if stateless_host.expire_if_unused():
                return
        raise HTTPError(503, f"there are {MAX_SESSIONS} modern hosts with open requests; retry later", INVALID_REQUEST)


class StatelessHost:
    """Keeps the router of a modern HTTP host between its requests, until it has been unused for a while.

    Requests only update `_last_used_at`; the one timer checks that when it fires. `on_expired` is called at most once,
    and never while a request is open.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, router: Router, on_expired: Callable[[], None]) -> None:
        self.router = router
        self._loop = loop
        self._on_expired = on_expired
        self._request_count = 0
        self._last_used_at = time.monotonic()
        self._timer = loop.call_later(SESSION_IDLE_TIMEOUT, self._on_timer)

    def acquire(self) -> None:
        """Count an open request."""
        self._request_count += 1

    def release(self) -> None:
        """Undo `acquire`."""
        self._request_count -= 1
        self._last_used_at = time.monotonic()

    def expire_if_unused(self) -> bool:
        """Expire now unless a request is open, and return whether it did."""
        if self._request_count:
            return False
        self._timer.cancel()
        self._on_expired()
        return True

    def _on_timer(self) -> None:
        """Expire, or wait for the rest of `SESSION_IDLE_TIMEOUT` since the last use."""
        remaining = self._last_used_at + SESSION_IDLE_TIMEOUT - time.monotonic()
        if remaining > 0 or not self.expire_if_unused():
            self._timer = self._loop.call_later(remaining if remaining > 0 else SESSION_IDLE_TIMEOUT, self._on_timer)


class FileWatcher:
    """Applies edits to the config, approvals and logins while the proxy serves.

    `approve`, `login` and `logout` run in other processes, and reach a serving proxy only through the files that they
    write. `on_login` is called after a login or a logout, for any server.
    """

    def __init__(self, runtime: Runtime, config: Config, pool: ServerPool, on_login: Callable[[], None]) -> None:
        self._runtime = runtime
        self._config = config
        self._pool = pool
        self._on_login = on_login
        self._signatures: dict[str, FileSignature] = {}

    async def run(self) -> None:
        """Poll until cancelled."""
        # A directory: its modification time changes whenever a pin file in it is created, replaced or removed.
        pins_path = get_app_path("state", "pins")
        login_path = get_app_path("state", LOGIN_MARKER_FILENAME)
        self._signatures = {path: get_file_signature(path) for path in (pins_path, login_path)}
        while True:
            await asyncio.sleep(CONFIG_POLL_INTERVAL)
            try:
                if self._config.poll_changes():
                    await self._reload_config()
                if self._has_changed(pins_path):
                    self._pool.notify_hosts()
                if self._has_changed(login_path):
                    self._on_login()
            except Exception as error:  # watching must go on
                self._runtime.logger.log_proxy_message(f"cannot reload: {self._runtime.to_proxy_error(error)}")

    def _has_changed(self, path: str) -> bool:
        """Return whether `path` has changed since the last call for it."""
        previous = self._signatures[path]
        self._signatures[path] = get_file_signature(path)
        return self._signatures[path] != previous

    async def _reload_config(self) -> None:
        """Apply the edited config. If it cannot be loaded and may have tightened tool policy, withhold all tools."""
        try:
            async with asyncio.timeout(CONFIG_READ_TIMEOUT):
                configs = await self._runtime.run_in_thread(self._config.load)
        except Exception as error:
            if isinstance(error, TimeoutError):
                reason = f"a file that the config names could not be read within {CONFIG_READ_TIMEOUT:g} s"
            else:
                reason = str(self._runtime.to_proxy_error(error))
            self._runtime.logger.log_proxy_message(f"{reason}; the servers keep their last good config")
            if not isinstance(error, InvalidConfigError) or error.may_restrict:
                self._pool.withhold_all_tools(f"invalid config: {reason}")
        else:
            self._pool.set_configs(configs)


# ======================================================================================================================
# Sharing: one copy of a server for all of a user's proxies.
#
#     host -> proxy -> SharedServerTransport -> socket -> SharingDaemon -> Router -> server
#
# To a proxy, the daemon looks like the server itself, so names, tool policy and the call log stay with each proxy. The
# daemon keeps one `Proxy` for each server fingerprint and treats each socket as a host, so the server pool's isolation
# applies. When a server's process ends, the daemon closes its sockets, just as the process's own pipes would close.
#
# A private file holds the daemon's address and two tokens, with which each side proves that it can read that file. The
# server's command and environment are sent only after that. The handshake is four frames:
#
#     proxy  -> {"token": proxyToken}
#     daemon -> {"token": daemonToken}
#     proxy  -> the *registration*: the fields of `ServerConfig` that the daemon needs to run the server
#     daemon -> {}, unless it is exiting
#
# JSON-RPC lines follow, mixed with control lines, which are `CONTROL_PREFIX` and one of these objects:
#
#     daemon -> {"pid": PID}         the process that serves this socket
#     daemon -> {"reason": TEXT}     the daemon is about to close the socket, because of this failure
#     daemon -> {"restarted": true}  likewise, because the process is being restarted on request
#     proxy  -> {"restart": PID}     the user wants this process restarted
# ======================================================================================================================

SHARED_LINGER_SECONDS = 3  # that a server outlives its last user, and the daemon its last server
DAEMON_CONNECT_TIMEOUT = 20  # seconds for the daemon to start, or to accept a connection
MAX_SOCKET_PATH_BYTES = 100  # the limit of macOS, less a margin
MAX_FRAME_BYTES = 10_000_000
CONTROL_PREFIX = b"#"  # starts a line that is for the transport; a JSON-RPC message cannot start with it


def _send_frame(sock: socket.socket, value: Mapping[str, object]) -> None:
    """Send a JSON object after its length in four bytes. Frames are used only until the handshake ends."""
    data = encode_json(value).encode()
    sock.sendall(len(data).to_bytes(4) + data)


def _receive_frame(sock: socket.socket) -> dict[str, Any]:
    """Return the next length-prefixed object, or {} if it is not one. Raises `OSError`.

    It reads nothing beyond the frame, because a `SocketTransport` takes over the socket after the last one.
    """

    def receive_exactly(size: int) -> bytes:
        data = b""
        while len(data) < size:
            chunk = sock.recv(size - len(data))
            if not chunk:
                raise ConnectionResetError("the connection was closed")
            data += chunk
        return data

    return parse_json_object(receive_exactly(min(int.from_bytes(receive_exactly(4)), MAX_FRAME_BYTES)))


def _has_token(frame: Mapping[str, object], token: str) -> bool:
    return hmac.compare_digest(encode_json(frame.get("token")), encode_json(token))


class DaemonEndpoint:
    """Where the daemon for this version and message limit is found. Its methods block.

    A proxy calls `connect` on a thread; the daemon calls `listen` and, at its end, `close`. Proxies that differ in
    version or message limit use different endpoint files, and so different daemons.
    """

    def __init__(self, max_message_bytes: int) -> None:
        self._max_message_bytes = max_message_bytes
        self._file = StateFile.locate("shared", __version__, max_message_bytes)
        self._socket_path = ""
        self._daemon_token = ""

    # For a proxy.

    def connect(self, registration: Mapping[str, object]) -> socket.socket:
        """Return a connection for the server in `registration`, starting the daemon if need be. Raises `ProxyError`."""
        try:
            sock = self._try_connect(registration)
            if sock:
                return sock
            with self._file.lock():  # so that proxies which start together start one daemon
                return self._try_connect(registration) or self._start_daemon(registration)
        except OSError as error:
            if isinstance(error, TimeoutError):  # the daemon is frozen, or another program now has its port
                remove_file(self._file.path)
            raise ProxyError(format_exception_reason(error)) from None

    def _load(self) -> dict[str, Any]:
        """Return the endpoint file's object, or {} if it is missing or damaged."""
        try:
            return self._file.load()
        except ProxyError:
            return {}

    def _try_connect(self, registration: Mapping[str, object]) -> socket.socket | None:
        """Return a socket that has completed the handshake. Raises `OSError`, as for a timeout.

        The result is None if no daemon is running, if it is exiting, or if the peer does not know the daemon's token.
        """
        endpoint = self._load()
        if "address" not in endpoint:
            return None
        address = endpoint["address"]
        sock = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        with contextlib.ExitStack() as cleanup, contextlib.suppress(ConnectionError, FileNotFoundError):
            cleanup.enter_context(sock)
            sock.settimeout(DAEMON_CONNECT_TIMEOUT)
            sock.connect(address if isinstance(address, str) else tuple(address))
            _send_frame(sock, {"token": endpoint["proxyToken"]})
            if _has_token(_receive_frame(sock), endpoint["daemonToken"]):
                _send_frame(sock, registration)
                _receive_frame(sock)
                cleanup.pop_all()
                return sock
        return None

    def _start_daemon(self, registration: Mapping[str, object]) -> socket.socket:
        """Start a daemon and poll until it accepts a connection. The caller holds the file's lock."""
        process = self._spawn_daemon()
        # This reaps the daemon when it exits, and sets the `returncode` that the loop below tests.
        start_thread(process.wait)
        deadline = time.monotonic() + DAEMON_CONNECT_TIMEOUT
        while process.returncode is None:
            sock = self._try_connect(registration)
            if sock:
                return sock
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(0.01)
        raise ProxyError(f"the background process exited with status {process.returncode}")

    def _spawn_daemon(self) -> subprocess.Popen[bytes]:
        """Start the daemon detached, without the secrets in this process's environment."""
        launch_args = build_launch_args(os.path.abspath(__file__))
        argv = [sys.executable, *launch_args, "share", f"--max-message-bytes={self._max_message_bytes}"]
        environment = {name: value for name, value in os.environ.items() if is_default_env_name(name)}
        options: dict[str, Any] = {"env": environment, "cwd": os.path.abspath(os.sep)}
        options.update(stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        if sys.platform == "win32":
            flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
            with contextlib.suppress(OSError):  # the host's job may not allow this
                return subprocess.Popen(argv, creationflags=flags | subprocess.CREATE_BREAKAWAY_FROM_JOB, **options)
            return subprocess.Popen(argv, creationflags=flags, **options)
        return subprocess.Popen(argv, start_new_session=True, **options)

    # For the daemon.

    def listen(self, on_connection: Callable[[socket.socket, dict[str, Any]], None]) -> None:
        """Start accepting proxies. `on_connection` is called on a thread with each socket and its registration.

        Only authenticated sockets are passed on. The callee owns the socket, and must send the handshake's last frame
        or close it. The accepting thread runs until the process exits.
        """
        if IS_WINDOWS:  # where Python has no Unix sockets
            listener = socket.create_server(("127.0.0.1", 0))
        else:
            self._socket_path = self._choose_socket_path()
            remove_file(self._socket_path)
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(self._socket_path)
            os.chmod(self._socket_path, 0o600)
        listener.listen(socket.SOMAXCONN)
        self._daemon_token = generate_token()
        address = listener.getsockname()
        endpoint = {"address": address, "proxyToken": generate_token(), "daemonToken": self._daemon_token}
        write_file_atomically(self._file.path, self._file.serialize(endpoint), fsync=False)

        def authenticate(sock: socket.socket) -> None:
            with sock, contextlib.suppress(OSError):
                sock.settimeout(DAEMON_CONNECT_TIMEOUT)
                if _has_token(_receive_frame(sock), endpoint["proxyToken"]):
                    _send_frame(sock, {"token": endpoint["daemonToken"]})
                    registration = _receive_frame(sock)
                    on_connection(sock.dup(), registration)

        def accept_connections() -> None:
            while True:
                try:
                    start_thread(authenticate, listener.accept()[0])
                except (OSError, ProxyError):  # out of descriptors or threads
                    time.sleep(0.1)

        start_thread(accept_connections)

    def close(self) -> None:
        """Make the next proxy start another daemon."""
        if self._load().get("daemonToken") == self._daemon_token:  # otherwise the paths are another daemon's now
            remove_file(self._file.path)
            remove_file(self._socket_path)
        # A socket outside the state directory is in this daemon's own temporary directory.
        if self._socket_path and not self._socket_path.startswith(os.path.dirname(self._file.path)):
            remove_file(self._socket_path)
            with contextlib.suppress(OSError):
                os.rmdir(os.path.dirname(self._socket_path))

    def _choose_socket_path(self) -> str:
        """Return a path in a private directory that is short enough for a Unix socket."""
        path = self._file.path.removesuffix(".json") + ".sock"
        if len(os.fsencode(path)) <= MAX_SOCKET_PATH_BYTES:
            make_private_directory(os.path.dirname(path))
            return path
        import tempfile

        return os.path.join(tempfile.mkdtemp(prefix="mcproxy-", dir="/tmp"), "socket")


class SocketTransport(PipeTransport):
    """Lines over a socket between a proxy and the daemon, mixed with control lines for the transports themselves."""

    def __init__(self, runtime: Runtime, on_control: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(runtime)
        self._on_control = on_control
        self._socket: socket.socket | None = None
        self._disconnect_reason = "the background process that shares it has ended"

    def attach_socket(self, sock: socket.socket) -> None:
        """Start using a connected socket."""
        self._socket = sock
        sock.settimeout(None)
        if sock.family == socket.AF_INET:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        source: Any = sock.makefile("rb", buffering=0)
        sink: Any = sock.makefile("wb", buffering=0)
        self._attach(source, sink)
        self._reader.eof.add_done_callback(lambda _: self._notify_connection_lost(self._disconnect_reason))

    def send_control(self, **members: object) -> None:
        """Send an object to the other transport."""
        if self._socket:
            self.send(CONTROL_PREFIX.decode() + encode_json(members))

    def _lines_received(self, lines: list[bytes]) -> None:
        """Deliver the messages, and then the control lines, which may end the connection."""
        messages = [line for line in lines if not line.startswith(CONTROL_PREFIX)]
        self._listener.messages_received(messages)
        if len(messages) < len(lines):
            for line in lines:
                if line.startswith(CONTROL_PREFIX):
                    self._on_control(parse_json_object(line[1:]))

    async def _shutdown(self) -> None:
        """Half-close the socket, and wait for the peer to close its side."""
        if not self._socket:
            return
        await super()._shutdown()
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            await asyncio.wait([self._reader.eof], timeout=SHUTDOWN_GRACE_SECONDS)  # so the peer has read everything
            self._socket.shutdown(socket.SHUT_RD)
        self._reader.close()


class SharedServerTransport(SocketTransport):
    """A proxy's connection to a shared server. If the daemon cannot start, its fallback runs the server directly.

    `open` returns before the socket is connected, and messages are kept until it is. Closing the transport does not
    stop the server: the daemon does that when no proxy has used it for `SHARED_LINGER_SECONDS`.
    """

    def __init__(self, runtime: Runtime, config: ServerConfig, process_manager: ProcessManager) -> None:
        super().__init__(runtime, self._apply_control)
        self._config = config
        self._process_manager = process_manager
        self._early_messages: list[RawJSON] = []  # of the handshake, until the socket is connected
        self._pid: int | None = None
        self._has_daemon_failed = False

    def open(self, listener: TransportListener) -> None:
        super().open(listener)
        self._runtime.create_task(self._connect())

    def send(self, text: RawJSON, *routing: object, **details: object) -> None:
        if self._socket:
            super().send(text)
        else:
            self._early_messages.append(text)

    def peek_partial_line(self) -> bytes:
        return b""

    def get_pid(self) -> int | None:
        return self._pid

    def get_fallback(self) -> Transport | None:
        if self._has_daemon_failed:
            return SubprocessTransport(self._runtime, self._config, self._process_manager)
        return None

    def request_restart(self) -> None:
        self.send_control(restart=self._pid)

    async def _connect(self) -> None:
        """Register the server with the daemon, and send the messages that were waiting for that."""
        config = self._config
        registration = {
            "name": config.name,
            "fingerprint": get_server_fingerprint(config),
            "command": config.command,
            "args": config.args,
            "cwd": config.cwd,
            "env": self._process_manager.build_environment(config),
            "secrets": config.secrets,
            "start_timeout_seconds": config.start_timeout_seconds,
        }
        endpoint = DaemonEndpoint(self._runtime.max_message_bytes)
        try:
            sock = await self._runtime.run_in_thread(functools.partial(endpoint.connect, registration))
        except Exception as error:
            reason = f"cannot share the server: {self._runtime.to_proxy_error(error)}"
            self._runtime.logger.log(config.name, f"{reason}; this proxy runs its own copy")
            self._has_daemon_failed = True
            self._notify_connection_lost(reason)
            return
        if self.is_closed:
            sock.close()
            return
        self.attach_socket(sock)
        for text in self._early_messages:
            self.send(text)

    def _apply_control(self, control: Mapping[str, Any]) -> None:
        """Record the shared process's pid, or disconnect for the reason that the daemon gives."""
        self._pid = control.get("pid", self._pid)
        if "reason" in control:  # at once, so that a host's next request is not sent on this socket
            self._notify_connection_lost(control["reason"])
        elif "restarted" in control and not self.is_closed:
            self._listener.process_restarted()


class DaemonSideTransport(SocketTransport):
    """The daemon's connection to one proxy."""

    def _update_write_buffer_size(self, delta: int) -> None:
        super()._update_write_buffer_size(delta)
        # A slow proxy is disconnected, because pausing a server for it would delay the others.
        if self.write_buffer_size > 4 * self._runtime.max_message_bytes:
            self._runtime.loop.call_soon(self._notify_connection_lost, "the proxy is not reading")


class DaemonSession:
    """Ties one proxy's socket to the life of the process that serves it.

    A socket serves one process of the server, with one exception: after a split, the session may move to a new
    dedicated server, and then reports the new pid. `host` is the socket's connection to the daemon's `Proxy`.
    """

    def __init__(
        self, runtime: Runtime, sock: socket.socket, add_host: Callable[..., HostConnection], server_name: str
    ) -> None:
        """`server_name` is the server's name in this proxy's config."""
        self._runtime = runtime
        self._transport = DaemonSideTransport(runtime, self._apply_control)
        self._server: UpstreamServer | None = None
        self._connection: ServerConnection | None = None
        self._transport.attach_socket(sock)
        self.host = add_host(self._transport, RelayClient(server_name, self._on_server_changed))
        self.host.disconnected.add_done_callback(lambda _: self._transport.close())

    def _on_server_changed(self, server: UpstreamServer) -> None:
        """Tell the proxy which process serves it, and disconnect the proxy when that process ends."""
        if server is self._server and server.ready_connection is not self._connection:
            # The proxy must list the next process's tools before it calls one, so it has to connect again.
            control = {"reason": server.error} if server.error else {"restarted": True}
            self._runtime.loop.call_soon(self._disconnect, control)  # after its open requests have failed
        elif server is not self._server and server.ready_connection:
            self._server = server
            self._connection = server.ready_connection
            self._transport.send_control(pid=server.get_pid())

    def _disconnect(self, control: Mapping[str, object]) -> None:
        if not self._transport.is_closed:
            self._transport.send_control(**control)
            self.host.connection_lost("")

    def _apply_control(self, control: Mapping[str, Any]) -> None:
        """Restart the server if the proxy asks for that and names its current pid."""
        server = self._server
        # Every proxy may be told to restart it, and only the first finds the old process.
        if server and control.get("restart") and control["restart"] == server.get_pid():
            server.restart(server.make_restart_error())


class SharingDaemon:
    """The background process that runs shared servers.

    A *user* is one proxy's socket for one server. The first user's registration is the server's config until the last
    user has left, so the name and the start timeout of a later registration have no effect on the process.
    """

    def __init__(self, runtime: Runtime, create_transport: TransportFactory) -> None:
        self._runtime = runtime
        self._create_transport = create_transport
        self._proxies: dict[str, tuple[Proxy, ServerPool]] = {}  # by server fingerprint
        self._user_counts: Counter[str] = Counter()  # a user counts until SHARED_LINGER_SECONDS after it has left
        self._has_no_users = asyncio.Event()

    async def run(self) -> None:
        """Serve until no proxy has used any server for a while."""

        def on_connection(sock: socket.socket, registration: dict[str, Any]) -> None:
            self._runtime.call_soon_threadsafe(self._add_user, sock, registration)

        endpoint = DaemonEndpoint(self._runtime.max_message_bytes)
        endpoint.listen(on_connection)
        # The proxy that started the daemon may never connect.
        self._runtime.loop.call_later(SHARED_LINGER_SECONDS, self._exit_if_unused)
        try:
            await self._has_no_users.wait()
        finally:
            self._has_no_users.set()
            endpoint.close()

    def _add_user(self, sock: socket.socket, registration: dict[str, Any]) -> None:
        """Serve an authenticated proxy. `registration` holds the fields of its server's `ServerConfig`."""
        try:
            if self._has_no_users.is_set():
                raise ConnectionRefusedError  # the proxy then starts another daemon
            _send_frame(sock, {})
        except OSError:
            sock.close()
            return
        # The server gets the proxy's environment, and none of the daemon's.
        config = ServerConfig(**{**registration, "env": {**dict.fromkeys(os.environ), **registration["env"]}})
        fingerprint = config.fingerprint
        if fingerprint not in self._proxies:
            pool = ServerPool(self._runtime, self._create_transport, {}, is_shared=True)
            options = ProxyOptions(has_many_hosts=True, wait_for_live_lists=True)
            self._proxies[fingerprint] = (Proxy(self._runtime, pool, options, None), pool)
        proxy, pool = self._proxies[fingerprint]
        if not self._user_counts[fingerprint]:
            pool.set_configs({config.name: config})
        self._user_counts[fingerprint] += 1
        session = DaemonSession(self._runtime, sock, proxy.add_host, config.name)
        loop = self._runtime.loop
        session.host.disconnected.add_done_callback(
            lambda _: loop.call_later(SHARED_LINGER_SECONDS, self._remove_user, fingerprint)
        )

    def _remove_user(self, fingerprint: str) -> None:
        """Stop a server if that was its last user, and exit if that was the last server."""
        self._user_counts[fingerprint] -= 1
        if not self._user_counts[fingerprint]:
            _, pool = self._proxies[fingerprint]
            servers = list(pool.iter_shared_servers())
            pool.set_configs({})
            self._runtime.create_task(self._remove_proxy(fingerprint, servers))
            self._exit_if_unused()

    async def _remove_proxy(self, fingerprint: str, servers: Iterable[UpstreamServer]) -> None:
        """Delete an unused `Proxy` once its `servers` have exited. Until then, it makes a new user's process wait."""
        for server in servers:
            await server.wait_closed()
        if fingerprint in self._proxies and not self._user_counts[fingerprint]:
            del self._user_counts[fingerprint]
            proxy, _ = self._proxies.pop(fingerprint)
            proxy.close()

    def _exit_if_unused(self) -> None:
        if not self._user_counts.total():
            self._has_no_users.set()


# ======================================================================================================================
# Management: the status of running proxies, server logs and restart requests.
#
# The command line reaches a running proxy through private files in the state directory, so no port is open:
#
#     run/ID.lock           locked for as long as the proxy lives, which is how a dead one is recognized
#     run/ID.json           its status, rewritten only when that has changed
#     run/ID.TOKEN.request  a restart request; the proxy replaces it with run/ID.TOKEN.result
#     logs/NAME.log         a server's stderr and lifecycle events, from all proxies
#
# The proxy does this work once a second, away from the path of requests. If the directory cannot be written, it serves
# as usual and is not visible to these commands.
# ======================================================================================================================

STATUS_INTERVAL = 1  # seconds
MAX_SERVER_LOG_BYTES = 256_000  # in each of a server's two log files
RESTART_PICKUP_TIMEOUT = 10  # seconds for a proxy to notice a restart request


class ServerLogs:
    """Appends what is logged about each server to its file. Lines are collected, and written by `flush`.

    All proxies append to the same files without a lock. When the current file would exceed `MAX_SERVER_LOG_BYTES` it
    replaces the older one. If more than that is logged between two flushes, the oldest lines are dropped.
    """

    def __init__(self) -> None:
        self._unwritten: dict[str, bytearray] = {}
        self._lock = threading.Lock()

    @staticmethod
    def get_paths(server_name: str) -> tuple[str, str]:
        """Return the paths of a server's older and current log files."""
        path = get_app_path("state", "logs", make_file_name(server_name, server_name) + ".log")
        return path + ".1", path

    def append(self, server_name: str, text: str) -> None:
        """Add redacted lines. Any thread may call this."""
        line_start = time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime())
        data = (line_start + text.replace("\n", "\n" + line_start) + "\n").encode()
        with self._lock:
            buffer = self._unwritten.setdefault(server_name, bytearray())
            buffer += data
            if len(buffer) > MAX_SERVER_LOG_BYTES:
                del buffer[: buffer.index(b"\n", -MAX_SERVER_LOG_BYTES) + 1]

    def flush(self) -> None:
        """Write the collected lines, if that is possible."""
        with self._lock:
            unwritten = self._unwritten
            self._unwritten = {}
        for server_name, data in unwritten.items():
            older_path, path = self.get_paths(server_name)
            with contextlib.suppress(OSError):
                if os.path.getsize(path) + len(data) > MAX_SERVER_LOG_BYTES:
                    os.replace(path, older_path)
            with contextlib.suppress(OSError), open(open_private(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(data)

    async def run(self) -> None:
        """Flush at intervals, until cancelled."""
        while True:
            await asyncio.sleep(STATUS_INTERVAL)
            self.flush()


class RunFiles:
    """The files of one running proxy.

    `stem` is the path run/ID, where ID is the proxy's pid and a random suffix, since pids are reused. The proxy takes
    its lock before it first writes its status, so a status file whose lock is free was left by a dead proxy.
    """

    def __init__(self, stem: str) -> None:
        self.stem = stem
        self.lock_path = stem + ".lock"
        self.status_path = stem + ".json"

    @classmethod
    def find_live(cls) -> list[RunFiles]:
        """Return those of every running proxy of this user, and remove those of dead ones."""
        live_proxies = []
        for status_file in StateFile.find_all("run"):
            files = cls(status_file.path.removesuffix(".json"))
            if files.is_alive():
                live_proxies.append(files)
            else:
                files.remove()
        return live_proxies

    def is_alive(self) -> bool:
        """Return whether the proxy still holds its lock."""
        with contextlib.suppress(FileNotFoundError), open(self.lock_path, "rb") as file:
            try:
                lock_file(file, wait=False)
            except OSError:
                return True
        return False

    def find_paths(self, suffix: str) -> list[str]:
        """Return the proxy's files that end with `suffix`."""
        directory, name = os.path.split(self.stem)
        with contextlib.suppress(OSError):
            names = [each for each in os.listdir(directory) if each.startswith(name + ".") and each.endswith(suffix)]
            return [os.path.join(directory, each) for each in names]
        return []

    def remove(self) -> None:
        """Remove all of the proxy's files."""
        for path in self.find_paths(""):
            remove_file(path)

    def read_status(self) -> dict[str, Any]:
        """Return the proxy's status, or {} if it has just exited."""
        return read_json_object(self.status_path)


def read_json_object(path: str) -> dict[str, Any]:
    """Return the object in a file that mcproxy wrote, or {} if there is none."""
    try:
        return parse_json_object(read_bytes(path))
    except OSError:
        return {}


class StatusPublisher:
    """Keeps a serving proxy's status file current, and carries out the restart requests addressed to it."""

    def __init__(
        self,
        runtime: Runtime,
        config_paths: Sequence[str],
        pool: ServerPool,
        get_host_servers: Callable[[], Iterable[HostServers]],
    ) -> None:
        self._runtime = runtime
        self._config_paths = list(map(os.path.abspath, config_paths))
        self._pool = pool
        self._get_host_servers = get_host_servers
        self._files = RunFiles(get_app_path("state", "run", f"{os.getpid()}-{generate_token()[:8]}"))
        self._started_at = time.monotonic()
        self._clock_offset = time.time() - time.monotonic()  # stored, so that an idle proxy's status is constant
        self._written_status: object = None  # compared to avoid writing the file
        self._written_activity: object = None  # compared to avoid even building the status

    async def run(self) -> None:
        """Publish until cancelled, and then remove the files."""
        await asyncio.sleep(STATUS_INTERVAL / 4)  # after the launch, which must not wait for it
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._files.remove)
            lock = cleanup.enter_context(open(open_private(self._files.lock_path, os.O_RDWR), "rb"))
            lock_file(lock, wait=False)
            RunFiles.find_live()  # which removes what killed proxies have left
            while True:
                self._write_status()
                for path in self._files.find_paths(".request"):
                    request = read_json_object(path)
                    remove_file(path)
                    self._runtime.create_task(self._restart(request, path.removesuffix(".request") + ".result"))
                await asyncio.sleep(STATUS_INTERVAL)

    def _write_status(self) -> None:
        """Replace the status file, if the status has changed."""
        clock_offset = time.time() - time.monotonic()
        if abs(clock_offset - self._clock_offset) > 1:  # the system was suspended, or its clock was set
            self._clock_offset = clock_offset
        activity = self._summarize_activity()
        if activity == self._written_activity:
            return
        servers_by_name = self._group_servers()
        server_statuses = []
        for name, config in self._pool.configs.items():
            idle_status: dict[str, object] = {
                "name": name,
                "state": "disabled" if config.disabled else ServerState.STOPPED.value,
            }
            server_statuses += list(map(self._get_server_status, servers_by_name.get(name, ()))) or [idle_status]
        contexts = [servers.client_context for servers in self._get_host_servers()]
        host_names = [decode_json_string(get_raw(each.client_info, "name")) for each in contexts if each]
        status = {
            "pid": os.getpid(),
            "host": ", ".join(dict.fromkeys(truncate(name or "", 60) for name in host_names)) or None,
            "config": self._config_paths,
            "startedAt": self._to_wall_clock(self._started_at),
            "servers": server_statuses,
        }
        with contextlib.suppress(ProxyError):
            if status != self._written_status:
                write_file_atomically(self._files.status_path, encode_json(status).encode(), fsync=False)
            self._written_status = status
            self._written_activity = activity

    def _summarize_activity(self) -> object:
        """Return a value that is cheap to compute, and that changes whenever the status may have.

        Building the status every second would double the idle CPU use with 200 servers. This value also changes when
        the status does not, as on a ping, so it cannot decide whether to write the file.
        """
        states = [
            (each.state, each.statistics.start_count, each.statistics.error_count) for each in self._iter_servers()
        ]
        return self._runtime.read_count, self._pool.configs, self._clock_offset, states

    def _iter_servers(self) -> Iterator[UpstreamServer]:
        """Yield the shared servers, then each host's, which may repeat them."""
        return itertools.chain(self._pool.iter_shared_servers(), *self._get_host_servers())

    def _group_servers(self) -> dict[str, list[UpstreamServer]]:
        """Return every process of each configured server."""
        servers_by_name: dict[str, list[UpstreamServer]] = {}
        for server in dict.fromkeys(self._iter_servers()):
            servers_by_name.setdefault(server.name, []).append(server)
        return servers_by_name

    def _get_server_status(self, server: UpstreamServer) -> dict[str, object]:
        """Return one process's part of the status. It holds no arguments or results, and is redacted."""
        connection = server.ready_connection
        oldest_request = next(connection.iter_host_requests(), None) if connection else None
        statistics = server.statistics
        return {
            "name": server.name,
            "state": server.state.value,
            "pid": server.get_pid(),
            "startedAt": connection and self._to_wall_clock(server.ready_at),
            "restarts": max(0, statistics.start_count - 1),
            "calls": statistics.call_count,
            "errors": statistics.error_count,
            "oldestRequestAt": oldest_request and self._to_wall_clock(oldest_request.started_at),
            "lastError": truncate(self._runtime.logger.redact(server.error or statistics.last_error), 300) or None,
        }

    def _to_wall_clock(self, monotonic_time: float) -> float:
        return round(monotonic_time + self._clock_offset, 3)

    async def _restart(self, request: Mapping[str, Any], result_path: str) -> None:
        """Restart the processes that the user saw, unless they have been replaced since, and write the outcome.

        Args:
            request: {"server": NAME, "pids": [...]}, from `restart_server`. The pids keep a process that several
                proxies share from being restarted once by each.
            result_path: Written when every process has listed its tools or has failed.
        """
        name = request.get("server", "")
        for server in self._group_servers().get(name, ()):
            server.mark_requested()
            if not server.ready_connection or server.get_pid() in request.get("pids", ()):
                server.restart(server.make_restart_error())

        def is_finished() -> bool:
            return not any(server.get_pending_lists([TOOLS]) for server in self._group_servers().get(name, ()))

        await poll_until(is_finished)
        self._write_status()
        servers = self._group_servers().get(name, ())
        result = {"servers": [{**self._get_server_status(each), "stderr": list(each.stderr_tail)} for each in servers]}
        with contextlib.suppress(ProxyError):
            write_file_atomically(result_path, encode_json(result).encode(), fsync=False)


def restart_server(proxies: Sequence[RunFiles], server_name: str) -> Iterator[tuple[int, list[dict[str, Any]] | None]]:
    """Have every proxy that runs a server restart it. This blocks.

    All requests are written before the first wait, so the proxies restart concurrently. `RESTART_PICKUP_TIMEOUT` limits
    only the time until a proxy takes its request; the restart itself is awaited for as long as the proxy lives.

    Yields:
        Each such proxy's pid with the status of its processes afterwards, or with None if it did not respond.

    Raises:
        ProxyError: A request file cannot be written.
    """
    requests = []
    for files in proxies:
        status = files.read_status()
        servers = [
            each for each in status.get("servers", ()) if each["name"] == server_name and each["state"] != "disabled"
        ]
        if servers:
            stem = f"{files.stem}.{generate_token()[:8]}"
            request = {"server": server_name, "pids": [server.get("pid") for server in servers]}
            write_file_atomically(stem + ".request", encode_json(request).encode(), fsync=False)
            requests.append((status["pid"], files, stem))
    deadline = time.monotonic() + RESTART_PICKUP_TIMEOUT
    for pid, files, stem in requests:
        while not os.path.exists(stem + ".result") and files.is_alive():
            if time.monotonic() > deadline and os.path.exists(stem + ".request"):
                break
            time.sleep(0.05)
        result = read_json_object(stem + ".result")
        remove_file(stem + ".request")
        remove_file(stem + ".result")
        yield pid, result.get("servers")


# ======================================================================================================================
# Install: moving a host's servers behind mcproxy, and back.
#
# Behind mcproxy a server has another name, so whatever the host applies to it by name stops applying. `Installer`
# therefore moves a server only after `MigrationCheck` has shown that it will start as before and that nothing in the
# host's files could apply to it. `ConfigEditor` changes only the bytes of the entries concerned, and `InstallState`
# records enough for `Uninstaller` to restore them.
# ======================================================================================================================

ENTRY_NAME = "mcproxy"
PROJECT_ENTRY_NAME = "mcpproj"  # of two entries with one name, a host starts only the project's
EMPTY_CONFIG = '{\n  "mcpServers": {}\n}\n'


# --- Editing a file in place ------------------------------------------------------------------------------------------

# The functions here map text to text. They take offsets from `strip_jsonc`, which preserves them, and apply them to the
# original, so that comments survive. They assume valid input and common layouts; `ConfigEditor` verifies each result.


class MemberSpan(NamedTuple):
    """The offsets of an object's member in a JSON text."""

    start: int
    value_start: int
    end: int


def find_member_span(plain_json: str, keys: Sequence[str]) -> MemberSpan:
    """Return where the member at `keys` is in a text from `strip_jsonc`. With no keys, that is the whole document.

    The member must exist: a missing key is skipped without an error. Of duplicate keys the last counts, as in `json`.
    For ["a", "b"] in `{"a": {"b": 1}}`, `start` is the offset of `"b"`, `value_start` that of `1`, and `end` one more.
    """
    decoder = json.JSONDecoder()
    match_key = re.compile(rf"\s*[{{,]\s*({JSON_STRING_PATTERN})\s*:\s*").match
    span = MemberSpan(0, len(plain_json) - len(plain_json.lstrip()), len(plain_json))
    for key in keys:
        match = match_key(plain_json, span.value_start)
        while match:
            end = decoder.raw_decode(plain_json, match.end())[1]
            if json.loads(match[1]) == key:
                span = MemberSpan(match.start(1), match.end(), end)
            match = match_key(plain_json, end)
    return span


def remove_json_member(text: str, keys: Sequence[str]) -> tuple[str, str]:
    """Return `text` without the member at `keys` and its comma, and that member's text. Comments around it remain."""
    start, _, end = find_member_span(strip_jsonc(text), keys)
    plain = strip_jsonc(text, keep_commas=True)
    next_offset = len(plain) - len(plain[end:].lstrip())
    previous_offset = len(plain[:start].rstrip()) - 1
    head = text[:start]
    tail = text[end:]
    if plain[next_offset] == ",":
        tail = text[end:next_offset] + text[next_offset + 1 :]
    elif plain[previous_offset] == ",":
        head = text[:previous_offset] + text[previous_offset + 1 : start]
    line_end = re.match(r"[ \t]*(\r*\n|\r)", tail)
    if line_end and head.rstrip(" \t").endswith(("\n", "\r")):  # the member had its lines to itself
        head = head.rstrip(" \t")
        tail = tail[line_end.end() :]
    return head + tail, text[start:end]


def insert_json_member(
    text: str, keys: Sequence[str], value: object, member_text: str, newline: str, is_last: bool = False
) -> str:
    """Return `text` with a member at `keys`, first or last in its object, indented like the rest of the file.

    The parent object must exist and lack the key. A non-empty `member_text`, from `remove_json_member`, is inserted
    verbatim instead of `value`.
    """
    plain = strip_jsonc(text)
    parent_span = find_member_span(plain.rstrip(), keys[:-1])
    after_brace = parent_span.value_start + 1
    first_indent = re.search(r'[\r\n]([ \t]+)"', text)
    indent_unit = first_indent[1] if first_indent else "  "
    indent = newline + indent_unit * len(keys)
    if not member_text:
        member_text = json.dumps({keys[-1]: value}, indent=indent_unit, ensure_ascii=False)[1:-1].strip()
        member_text = member_text.replace("\n" + indent_unit, indent)
    last_value_end = len(plain[: parent_span.end - 1].rstrip())
    if is_last and last_value_end > after_brace:
        content_end = len(text[: parent_span.end - 1].rstrip())  # after any comments and trailing comma
        has_trailing_comma = "," in strip_jsonc(text, keep_commas=True)[last_value_end:content_end]
        between = text[last_value_end:content_end]
        if has_trailing_comma:
            return f"{text[:content_end]}{indent}{member_text},{text[content_end:]}"
        return f"{text[:last_value_end]},{between}{indent}{member_text}{text[content_end:]}"
    separator = ","
    if text.startswith("}", after_brace):
        separator = newline + indent_unit * (len(keys) - 1)
    elif plain[after_brace:].lstrip().startswith("}"):
        separator = ""
    return text[:after_brace] + indent + member_text + separator + text[after_brace:]


def set_json_flag(text: str, keys: Sequence[str], value: bool, exists: bool, may_remove: bool) -> str:
    """Return `text` with the boolean at `keys` set to `value`.

    A member that this function inserts is marked by a space and a tab after its value, which neither a person nor a
    formatter writes; strict JSON has no comments. With `may_remove`, a marked member is removed instead of set, which
    restores the original text. `exists` is whether the object has the key now.
    """
    marker = " \t"
    plain = strip_jsonc(text)
    if exists:
        span = find_member_span(plain, keys)
        suffix = re.compile(marker + r"(,\s*|(?=\}))").match(text, span.end)
        is_first = plain[: span.start].rstrip().endswith("{")
        if may_remove and suffix and is_first:
            return text[: span.start] + text[suffix.end() :]
        return text[: span.value_start] + json.dumps(value) + text[span.end :]
    member = f"{json.dumps(keys[-1])}: {json.dumps(value)}{marker}"
    after_brace = find_member_span(plain, keys[:-1]).value_start + 1
    offset = len(plain) - len(plain[after_brace:].lstrip())
    if plain[offset] != "}":
        indent = re.search(r"(?:\r*\n|\r)?[ \t]*\Z", text[after_brace:offset])
        member += "," + (indent[0] if indent else "")
    return text[:offset] + member + text[offset:]


# A string, a comment, a bracket, a line end or the end of the text. Strings and comments are matched only so that the
# brackets and line ends inside them are skipped. A multi-line string may end with up to two quotes of its own.
TOML_TOKEN_PATTERN = (
    r"""(?s)"{3}(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|#[^\r\n]*|[][{}]|\r*\n|\r|\Z"""
)


def iter_toml_statements(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each statement of valid TOML with its full key, which is empty for a comment or a blank line.

    A statement is a table header or a key-value pair, with its line end; joined, they equal `text`. Under `[a.b]`,
    `x = 1` has the key ["a", "b", "x"]. An inline table with one member extends it: `y = {z = 1}` ends in "y", "z".
    """
    table_keys: list[str] = []
    start = 0
    depth = 0
    for token in re.finditer(TOML_TOKEN_PATTERN, text):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        # A statement ends at a line end or the end of the text, and only outside all brackets.
        if depth or token[0].strip():
            continue
        statement = text[start : token.end()]
        start = token.end()
        keys = []
        value = parse_toml(statement, "")
        while isinstance(value, dict) and len(value) == 1:
            keys.append(next(iter(value)))
            value = value[keys[-1]]
        if statement.lstrip().startswith("["):
            table_keys = keys
        elif keys:
            keys = table_keys + keys
        yield statement, keys


def remove_toml_table(text: str, keys: Sequence[str]) -> tuple[str, str]:
    """Return `text` without the table at `keys`, and that table's text if it can be appended to a file again.

    Subtables are removed too. Comments between removed statements go with them, and those before and after remain.
    The table's text is "" if it does not start with a header, since its keys would then join the file's last table.
    """
    kept: list[str] = []
    removed: list[str] = []
    comments: list[str] = []  # since the last statement
    was_removing = False
    for statement, statement_keys in iter_toml_statements(text):
        if not statement_keys:
            comments.append(statement)
            continue
        is_removing = statement_keys[: len(keys)] == list(keys)
        if is_removing and was_removing:
            removed += [*comments, statement]
        elif is_removing:
            kept += comments
            removed.append(statement)
        else:
            kept += [*comments, statement]
        comments = []
        was_removing = is_removing
    table_text = "".join(removed)
    has_header = table_text.lstrip().startswith("[")
    return "".join(kept + comments), table_text if has_header else ""


def set_toml_flag(text: str, keys: Sequence[str], value: bool, newline: str, may_remove: bool) -> str:
    """Like `set_json_flag`, in a TOML table. A comment marks a line that this function inserts."""
    marker = "  # set by mcproxy"
    statements = list(iter_toml_statements(text))
    exists = any(statement_keys == list(keys) for _, statement_keys in statements)
    parts = []
    for statement, statement_keys in statements:
        if statement_keys != list(keys):
            parts.append(statement)
        elif not (may_remove and marker in statement):
            parts.append(re.sub(r"(=\s*)\w+", rf"\g<1>{json.dumps(value)}", statement, count=1))
        if not exists and statement_keys == list(keys[:-1]):
            parts.append(_format_toml_pair(keys[-1], value) + marker + newline)
    return "".join(parts)


def format_toml_value(value: object) -> str:
    """Return a JSON value as TOML, on one line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(itertools.starmap(_format_toml_pair, value.items())) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_toml_value, value)) + "]"
    # JSON's string escapes are valid in TOML, which also forbids a literal DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def _format_toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else format_toml_value(key)


def _format_toml_pair(key: str, value: object) -> str:
    return f"{_format_toml_key(key)} = {format_toml_value(value)}"


def append_toml_table(text: str, keys: Sequence[str], value: Any, table_text: str, newline: str) -> str:
    """Return `text` with a table at `keys`, after a blank line at the end.

    A non-empty `table_text`, from `remove_toml_table`, is appended verbatim instead of `value`.
    """
    while text and not text.endswith(newline * 2):
        text += newline
    if table_text:
        return text + table_text
    lines = [f"[{'.'.join(map(_format_toml_key, keys))}]", *itertools.starmap(_format_toml_pair, value.items())]
    return text + newline.join(lines) + newline


class ConfigEditor:
    """Edits a config file and leaves its other bytes unchanged. Each edit is parsed and compared before it counts.

    Its methods raise `ProxyError`.

    An edit changes `document` and `text` separately. The new text is accepted only if it parses to the edited document,
    so an unusual layout causes an error instead of a damaged file. Nothing is written until `save`.
    After an error the two may disagree, so the editor must be discarded.

    Attributes:
        text: The text with all edits so far.
        document: `text`, parsed. Each edit replaces it, so references into it become stale.
        original_text: The text when the file was opened; "" if it was missing.
        original_bytes: The same, undecoded. `save` takes the encoding from it, and detects other writers with it.
    """

    def __init__(self, path: str, empty_text: str | None = None) -> None:
        """`empty_text` stands in for a file that is missing or blank."""
        self.path = path
        with translate_read_errors(path):
            self.original_bytes = self._read_current_bytes()
            self.original_text = decode_text(self.original_bytes)
        self.text = self.original_text
        if empty_text is not None and not self.text.strip():
            self.text = empty_text
        self.document = parse_document(self.text, path)
        first_newline = re.search(r"\r*\n|\r", self.text)
        self._newline = first_newline[0] if first_newline else "\n"

    def remove_member(self, keys: Sequence[str]) -> str:
        """Remove the member at `keys`, which must exist. Return its text for `set_member`, or "" if not reusable."""
        remove = remove_toml_table if is_toml(self.path) else remove_json_member
        text, member_text = remove(self.text, keys)
        del get_nested(self.document, *keys[:-1])[keys[-1]]
        self._verify_and_apply(text)
        return member_text

    def set_member(self, keys: Sequence[str], value: object, member_text: str = "", is_last: bool = False) -> None:
        """Add or replace the member at `keys`. `member_text` is its text, if it is to be restored as it was.

        In JSON it goes first in its object unless `is_last`; a TOML table always goes last.
        """
        parent = get_nested(self.document, *keys[:-1])
        if parent is not None and not isinstance(parent, dict):
            raise UsageError(f'{self.path}: "{keys[-2]}" must be an object, from server names to entries')
        if parent is None and not is_toml(self.path):
            self.set_member(keys[:-1], {})
        if parent and keys[-1] in parent:
            self.remove_member(keys)
        if is_toml(self.path):
            text = append_toml_table(self.text, keys, value, member_text, self._newline)
        else:
            text = insert_json_member(self.text, keys, value, member_text, self._newline, is_last)
        table = self.document
        for key in keys[:-1]:
            table = table.setdefault(key, {})
        table[keys[-1]] = value
        self._verify_and_apply(text)

    def set_flag(self, keys: Sequence[str], value: bool, may_remove: bool) -> None:
        """Set a boolean in an existing object.

        With `may_remove`, a member that an earlier call inserted is removed instead, which restores the file byte for
        byte. The caller must then verify that the member's absence means `value`.
        """
        parent = get_nested(self.document, *keys[:-1])
        if parent.get(keys[-1]) is value:
            return
        if is_toml(self.path):
            text = set_toml_flag(self.text, keys, value, self._newline, may_remove)
        else:
            text = set_json_flag(self.text, keys, value, exists=keys[-1] in parent, may_remove=may_remove)
        parent[keys[-1]] = value
        # If the member was one that an earlier call had inserted, it has now been removed instead of set.
        if keys[-1] not in get_nested(parse_document(text, self.path), *keys[:-1]):
            del parent[keys[-1]]
        self._verify_and_apply(text)

    def replace_text(self, text: str) -> None:
        """Replace the whole file's text."""
        self.document = parse_document(text, self.path)
        self.text = text

    def save(self) -> None:
        """Write the file atomically, in its own encoding.

        Raises `ProxyError` if the file has changed since it was opened, even if by an earlier `save`.
        """
        if self._read_current_bytes() != self.original_bytes:
            raise ProxyError(f"{self.path} has just been changed by another program; close the host and run this again")
        if self.text == self.original_text:
            return
        if self.original_bytes.startswith(codecs.BOM_UTF16_BE):  # "utf-16" would use this machine's byte order
            data = codecs.BOM_UTF16_BE + self.text.encode("utf-16-be")
        else:
            data = self.text.encode(json.detect_encoding(self.original_bytes), "surrogateescape")
        write_file_atomically(self.path, data)

    def _read_current_bytes(self) -> bytes:
        return read_bytes(self.path) if os.path.exists(self.path) else b""

    def _verify_and_apply(self, text: str) -> None:
        """Accept `text` if it parses to the document as edited."""

        def canonicalize(document: Mapping[str, Any]) -> str:
            members = {key: value for key, value in document.items() if value != {}}  # TOML leaves no empty table
            return json.dumps(members, sort_keys=True, default=str)

        with contextlib.suppress(UsageError):
            document = parse_document(text, self.path)
            if canonicalize(document) == canonicalize(self.document):
                self.text = text
                self.document = document
                return
        raise UsageError(
            f"{self.path} cannot be edited safely as it is laid out, so nothing was changed; edit it by hand"
        )


# --- Searching a host's files for rules -------------------------------------------------------------------------------

# `iter_policy_rules` reduces any of a host's files to `PolicyRule` tuples, and `HostScopes` finds those files. A false
# match only keeps a server in the host, while a missed rule widens access, so the search prefers false matches.
#
# These patterns are matched against a key after `normalize_key`:
#
#     POLICY_KEY_PATTERN        its value may hold globs on tool names, as "deny" does
#     SERVER_NAMES_KEY_PATTERN  its value names servers, as "disabledMcpServers" does
#     GRANT_KEY_PATTERN         its value only allows or auto-approves
#     ALL_SERVERS_KEY_PATTERN   it restricts every server: an allow list, or policies in files that are not searched
#     TOOL_HOOK_KEY_PATTERN     a hook event that MCP traffic can trigger, such as "PreToolUse"
#     RULE_SUBJECT_KEY_PATTERN  in a rule that is an object, the member that says what the rule applies to
POLICY_KEY_PATTERN = (
    r"tool|permission|polic|mcp|denied|confirmation|^(rules?|deny|ask|excluded?|disabled|blocked|server)$"
)
SERVER_NAMES_KEY_PATTERN = r"(^|mcp|context|mcpjson)servers?$|^(mcp|server)name$|^(mcp|excluded)$"
GRANT_KEY_PATTERN = r"^(allow|allowed|allowedtools|alwaysallow|enabledmcpjsonservers)$|(allowlist|autoapprove)$"
ALL_SERVERS_KEY_PATTERN = r"allowed(mcp)?servers$|allowmanagedmcpserversonly|policypaths$"
TOOL_HOOK_KEY_PATTERN = r"^(pre|post|before|after).*(tool|mcp)|^permission(request|denied)$|^elicitation"
RULE_SUBJECT_KEY_PATTERN = r"^(toolname|tools?|match|action|server(command|url))$"
MAX_POLICY_FILE_BYTES = 10_000_000


class PatternSyntax(enum.Enum):
    """How a host interprets the pattern of a rule."""

    SERVER_NAME = enum.auto()  # a whole name, or a glob
    GLOB = enum.auto()  # on the name of a tool, which starts with that of its server; or on a command or URL
    REGEX = enum.auto()  # the same, unanchored


class PolicyRule(NamedTuple):
    """Something in a host's file that selects servers or tools."""

    key: str  # under which it stands
    pattern: str
    syntax: PatternSyntax = PatternSyntax.GLOB
    is_grant: bool = False  # it only allows, so a server that it no longer matches gains no access

    def may_match(self, server_name: str, addresses: Sequence[str] = ()) -> bool:
        """Return whether the rule could apply to a server. `addresses` are its command or its URL.

        This errs towards True, which only keeps a server in the host.
        """
        if self.syntax is not PatternSyntax.REGEX:
            pattern = self.pattern.lower()
            # A pattern that is a URL also covers every URL that starts with it.
            if any(fnmatch.fnmatchcase(address.lower(), pattern + "*" * ("://" in pattern)) for address in addresses):
                return True
            return self._may_match_name(self.pattern, "*?[{$", server_name)
        try:
            re.compile(self.pattern)
        except re.error:
            # The host's regex dialect may accept what Python's does not.
            return True
        group = re.fullmatch(r"([^(|,\\[]*)\((?:\?:)?([\w|-]+)\)(?![?*+{])([^(|,]*)", self.pattern)
        if group:  # one group of literal alternatives, as in mcp__(a|b)__drop
            rules = [self._replace(pattern=group[1] + literal + group[3]) for literal in group[2].split("|")]
            return any(rule.may_match(server_name) for rule in rules)
        # Remove anchors and groups before each alternative, and a character that a quantifier makes optional.
        alternatives = [re.sub(r"^(\s|\^|\(\?[:i]\)?|\((?!\?))*", "", part) for part in re.split("[|,]", self.pattern)]
        alternatives = [re.sub(r"\w(?=[?*{])", "", part) or "*" for part in alternatives]
        return any(self._may_match_name(part, "*?[{.(\\+", server_name) for part in alternatives)

    def _may_match_name(self, pattern: str, wildcards: str, server_name: str) -> bool:
        """Compare the literal start of `pattern` with the ways in which hosts start a tool's name.

        `wildcards` are the characters that end the literal start. Case and the choice of separator are ignored, so for
        a server "db", `mcp__db__drop`, `db/query` and `d*` match, and `mcp__dbx__drop` does not.
        """

        def normalize(text: str) -> str:
            return re.sub(r"[\W_]+", "_", text.lower()).lstrip("_")

        literal = re.split(f"[{re.escape(wildcards)}]", pattern)[0]
        has_wildcard = literal != pattern
        name = normalize(server_name + "_")
        delimited_name = re.match(r"mcp__(.+?)__", literal)
        if delimited_name:
            return normalize(delimited_name[1] + "_") == name
        if self.syntax is PatternSyntax.SERVER_NAME and not has_wildcard:
            return normalize(literal + "_") == name
        for tool_prefix in (name, f"mcp_{name}"):
            # An unanchored regex such as "mcp" matches every name that it is a prefix of.
            is_open_ended = has_wildcard or (self.syntax is PatternSyntax.REGEX and tool_prefix != name)
            if normalize(literal + "_").startswith(tool_prefix):
                return True
            if is_open_ended and tool_prefix.startswith(normalize(literal)):
                return True
        return False


def iter_policy_rules(value: Any, key: str = "") -> Iterator[PolicyRule]:
    """Yield the rules in a parsed file of any host. They are recognized by their keys, not by a host's own schema.

    `key` is the key whose value is `value`, and "" for the root or an array element. Much of the output matches no
    server: `{"permissions": {"deny": ["mcp__db__drop"]}}` yields the pattern "deny" as well as "mcp__db__drop".
    """
    normalized_key = normalize_key(key)
    if value is None:
        return
    if "." in key and not re.search("chat|mcp|agent", normalized_key):  # an unrelated setting of an editor
        return
    if re.search(ALL_SERVERS_KEY_PATTERN, normalized_key):
        # An empty allow list still restricts: it allows nothing.
        if value is not False and (value or "allowed" in normalized_key):
            yield PolicyRule(key, "*")
    elif re.search(TOOL_HOOK_KEY_PATTERN, normalized_key) and isinstance(value, list):
        for hook in value:  # one without a matcher runs for every tool, and may test the name itself
            yield PolicyRule(key, str(get_nested(hook, "matcher") or "*"), PatternSyntax.REGEX)
            yield from iter_policy_rules(get_nested(hook, "hooks"))
    elif re.search(GRANT_KEY_PATTERN, normalized_key):
        yield from (rule._replace(is_grant=True) for rule in _iter_patterns(value, key, PatternSyntax.GLOB))
    elif re.search(SERVER_NAMES_KEY_PATTERN, normalized_key):
        yield from _iter_patterns(value, key, PatternSyntax.SERVER_NAME)
        for nested_key in ("servers", "allowed", "excluded"):
            yield from iter_policy_rules(get_nested(value, nested_key), nested_key)
    else:
        if re.search(POLICY_KEY_PATTERN, normalized_key):
            yield from _iter_patterns(value, key, PatternSyntax.GLOB)
        elif isinstance(value, list):
            for element in value:
                yield from iter_policy_rules(element)
        if isinstance(value, dict):
            for child_key, child in value.items():
                yield from iter_policy_rules(child, child_key)


def _iter_patterns(value: Any, key: str, syntax: PatternSyntax) -> Iterator[PolicyRule]:
    """Yield the rules that stand directly under a policy key."""
    if isinstance(value, str):
        is_file_glob = re.match(r"\*\*/|\*\.\w+$", value)
        is_every_tool = key == "tools" and value == "*"  # an agent's default, which holds behind mcproxy too
        if not is_file_glob and not is_every_tool:
            yield PolicyRule(key, value, syntax)
    elif isinstance(value, dict):
        for pattern, decision in value.items():
            yield PolicyRule(key, pattern, syntax, is_grant=decision is True or decision == "allow")
    elif isinstance(value, list):
        for element in value:
            if isinstance(element, dict):
                yield from _iter_rule_object(element, key, syntax)
            else:
                yield from _iter_patterns(element, key, syntax)


def _iter_rule_object(rule: Mapping[str, Any], key: str, syntax: PatternSyntax) -> Iterator[PolicyRule]:
    """Yield the subjects of a rule that is an object. A server's name, if it has one, limits all the others."""
    decision = rule.get("decision") or rule.get("effect")
    subjects = [(rule[name], PatternSyntax.SERVER_NAME) for name in ("mcpName", "serverName") if name in rule]
    if not subjects:
        names = [name for name in rule if re.search(RULE_SUBJECT_KEY_PATTERN, normalize_key(name))]
        subjects = [(rule[name], PatternSyntax.GLOB) for name in names]
    if not subjects:
        # A decision without a recognized subject may apply to anything. Otherwise the object's keys are the patterns.
        subjects = [("*" if decision or "denied" in key.lower() else list(rule), syntax)]
    for subject, subject_syntax in subjects:
        for policy_rule in _iter_patterns(subject, key, subject_syntax):
            yield policy_rule._replace(is_grant=decision == "allow")


def _outline_yaml(text: str) -> list[dict[str, Any]]:
    """Return each key of a YAML text with the scalars beneath it, which is all that `iter_policy_rules` needs.

    The standard library has no YAML parser, so this is an approximation. A nested key gets an element of its own:
    `tools: [db/*, Read]` gives `[{"tools": ["db/*", "Read"]}]` at any depth.
    """
    outline: list[dict[str, Any]] = []
    # The groups are the indent, the key and its block. The block is in a lookahead, so that its keys are matched too.
    for match in re.finditer(r"(?m)^([ \t]*)(?:- )?([\w.-]+):(?=(.*(?:\n(?:\1[ \t-].*|(?=\n)))*))", text):
        key = match[2]
        block = match[3]
        if re.search(TOOL_HOOK_KEY_PATTERN, normalize_key(key)):
            matchers = re.findall(r"matcher:(.*)", block) or [""]
            outline.append({key: [{"matcher": matcher.strip("\"' ")} for matcher in matchers]})
        else:
            # Drop comments, and lines that only grant.
            block = re.sub(r"(?m)^.*: *(allow|true) *$|(?<!\S)#.*", "", block)
            scalars = [part.strip("-[]{}\"' \t") for part in re.split(r"[\n,]|:(?=\s|$)", block)]
            outline.append({key: list(filter(None, scalars))})
    return outline


def read_policy_file(path: str) -> object:
    """Return a value for `iter_policy_rules` from a file of any format. Raises `UsageError` if it is unreadable.

    None means that the file is absent or has no rules. Of a Markdown file, only the front matter is read. A file of an
    unknown type is taken for a program: if its name or text mentions a tool hook, it counts as a hook on every tool.
    """
    if not os.path.isfile(path):
        return None
    if os.path.getsize(path) > MAX_POLICY_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_POLICY_FILE_BYTES // 1_000_000} MB")
    text = read_text(path).replace("\r\n", "\n")
    if path.lower().endswith((".json", ".jsonc", ".toml", ".hook")):
        return parse_toml(text, path) if is_toml(path) else parse_jsonc(text, path)
    if path.lower().endswith(".md"):
        front_matter = re.match(r"(?s)\s*---(.*?)\n---", text)
        return _outline_yaml(front_matter[1]) if front_matter else None
    if path.lower().endswith((".yaml", ".yml", "modes")):
        return _outline_yaml(text)
    is_tool_hook = re.search(r"(?i)(pre|post).?tool.?use|tool\.execute\.", os.path.basename(path) + text)
    return {"PreToolUse": [{}]} if is_tool_hook else None  # a program


def find_host_config(host: str) -> str | None:
    """Return the path of a host's user-level config, if it has one."""
    for pattern in HOST_PROFILES[host].user_config_paths:
        for path in find_files(pattern):
            if path.endswith((".json", ".jsonc", ".toml")):
                return path
    return None


def read_host_state(path: str, key: str) -> list[Any]:
    """Return what a JSON file has under `key`, or the rows of VS Code's SQLite store that match `key` as a glob."""
    if not path.endswith(".vscdb"):
        return [parse_document(read_text(path), path).get(key)]
    try:
        import pathlib
        import sqlite3

        with contextlib.closing(sqlite3.connect(pathlib.Path(path).as_uri() + "?mode=ro", uri=True)) as database:
            rows = database.execute("SELECT value FROM ItemTable WHERE key GLOB ?", [key])
            return [json.loads(text) for (text,) in rows]
    except Exception as error:  # sqlite3's own, or this Python has no sqlite3
        raise UsageError(f"cannot read the host's settings in {path}: {format_exception_reason(error)}") from None


class HostScopes:
    """What a host applies to a server by its name: in the user's files, this project's and every known project's.

    Its methods raise `UsageError` for a file that cannot be read. Each `find_*` method returns None if nothing applies.
    Results are cached from first use and come from the files on disk, so a `ConfigEditor`'s edits do not affect them.
    """

    def __init__(self, file: ConfigFile, user_config_path: str | None) -> None:
        """`file` is the one being edited. `user_config_path` is the host's user-level config, which may be the same."""
        self._file = file
        self._user_config_path = user_config_path

    def find_disabling_source(self, server_name: str) -> str | None:
        """Return where a server, or some of its tools, are disabled outside its entry."""
        if any(settings.is_server_disabled(server_name) for settings in self._settings):
            return "the host's settings"
        name_pattern = r"[\W_]*".join(re.findall(r"[^\W_]+", server_name))
        # The name as a whole part of an id, unless the id is paired with true. A false match is harmless.
        mention = re.compile(rf'(?i)(?<![a-z0-9]){name_pattern}(?:"(?!:|, true)|[|:)]|__|_?\.[*+])')
        return next((path for path, text in self._state_entries if mention.search(text)), None)

    def get_tool_restrictions(self, server_name: str) -> set[tuple[HostSettings, tuple[str, str]]]:
        """Return the deny and ask rules on a server's tools that mcproxy can interpret, each with its scope."""
        return {(scope, rule) for scope in self._settings for rule in scope.iter_tool_restrictions(server_name)}

    def find_allow_list(self) -> str | None:
        """Return a file that lists the only servers that may run."""
        for settings in self._settings:
            for source in self._file.profile.allow_list_sources:
                if any(settings.iter_values([source])):
                    return settings.find_paths(source.path)[0]
        return None

    def find_name_conflict(self, server_name: str) -> str | None:
        """Return a file in which another scope has a server of this name.

        A host runs only one of two servers with the same name. Moving that one would make it start the other as well.
        """
        for settings in self._settings:
            file = settings.file
            for dotted_key in file.profile.server_key_paths:
                is_other_scope = "<project>" in dotted_key or file is not self._file
                if is_other_scope and server_name in file.get_section(
                    split_key_path(dotted_key, settings.project_directory)
                ):
                    return file.path
        return None

    def is_approved(self, server_name: str) -> bool:
        """Return whether the user has approved a project's server, where the host records that."""
        sources = self._file.profile.approval_sources
        trust_sources = _make_sources(CLAUDE_CONFIG_PATHS, "projects.<project>.hasTrustDialogAccepted")
        if sources and not any(value for _, value in self._settings[0].iter_values(trust_sources)):
            # A cloned repository must not approve its own servers.
            sources = tuple(source for source in sources if source.path != "<project>/.claude/settings.json")
        approvals = [value for _, value in self._settings[0].iter_values(sources)]
        return not sources or any(value is True or server_name in get_children(value) for value in approvals)

    @functools.cached_property
    def policy_rules(self) -> list[tuple[str, PolicyRule]]:
        """Every rule in the host's files, with the file's path."""
        paths = [
            path
            for each in self._settings
            for glob in self._file.profile.policy_paths
            for path in each.find_paths(glob)
        ]
        rules = []
        for path in dict.fromkeys(map(os.path.realpath, paths)):
            document = read_policy_file(path)
            if path == os.path.realpath(self._file.path):  # its own entries are not rules
                for keys in self._file.get_section_keys():
                    (get_nested(document, *keys) or {}).clear()
            rules += [(path, rule) for rule in iter_policy_rules(document)]
        return rules

    @functools.cached_property
    def _settings(self) -> list[HostSettings]:
        """This file as each project sees it, the current one first; then the other scopes' files."""
        file = self._file
        project_directories = [file.project_directory, *file.get_projects()]
        all_settings = [HostSettings(file, directory) for directory in project_directories]
        patterns = ["<project>" + suffix for suffix in file.profile.project_config_paths]
        paths = [path for directory in project_directories for glob in patterns for path in find_files(glob, directory)]
        for path in filter(None, (*paths, self._user_config_path)):
            if os.path.samefile(path, file.path):
                continue
            try:
                other_file = ConfigFile(path, file.host)
            except UsageError:
                if is_toml(path):  # the host may know a later version of TOML
                    raise
                continue  # the host cannot read damaged JSON either
            all_settings.append(HostSettings(other_file, other_file.project_directory))
        return all_settings

    @functools.cached_property
    def _state_entries(self) -> list[tuple[str, str]]:
        """The host's UI state as JSON texts, each with its file."""
        entries = []
        for source in self._file.profile.opaque_state_sources:
            paths = {path for settings in self._settings for path in settings.find_paths(source.path)}
            for path in filter(os.path.getsize, paths):
                for value in read_host_state(path, source.key):
                    inner_value = get_nested(value, *split_key_path(source.inner_key))
                    entries.append((path, json.dumps(inner_value, ensure_ascii=False)))
        return entries


# --- Moving servers ---------------------------------------------------------------------------------------------------

AUTO_APPROVE_KEYS = ("trust", "autoApprove", "alwaysAllow")  # never given to the proxy's entry
DESCRIPTIVE_KEYS = ("name", "title", "icon", "version", "gallery", "metadata", "comment", "$schema")
# Members that are harmless with exactly this value.
NEUTRAL_MEMBERS = (("transport", "stdio"), ("remoteConfigured", False), ("filterMapping", "none"))
LOGIN_KEYS = ("oauth", "auth", "oauthClientId")


def is_auto_approved(raw_entry: Mapping[str, Any]) -> bool:
    """Return whether an entry lets any of its tools run without the host asking."""
    return any(map(raw_entry.get, AUTO_APPROVE_KEYS)) or raw_entry.get("default_tools_approval_mode") == "approve"


class InstallState:
    """One host file, and the record of the servers that were moved out of it.

    The record's keys are a stored format:

        file     The host's file.
        config   mcproxy's config.
        own      Whether `install` chose that config, so that it belongs to this file alone and `uninstall` may edit it.
        entry    The name of mcproxy's entry in the host's file.
        before   The text of the host's file before the first `install`.
        after    A hash of its text after the last one; "" once "before" must not be restored.
        servers  By name: the server's section ("keys"), its raw entry ("written"), that entry's "text", and the entry
                 that was written for it in mcproxy's config ("spec").

    Attributes:
        file: The host's file as it was read, which decisions are based on.
        editor: The same file, with the pending edits.
        record: The record as it was loaded; {} if this file is not installed.
        sections: The key paths from which servers may move. The first receives new entries.
        entry_keys: The key path of mcproxy's entry, or where it will be added.
    """

    def __init__(self, host: str, path: str | None, logger: StderrLogger) -> None:
        """Without `path`, the host's user-level config is used. Raises `ProxyError`."""
        user_config_path = find_host_config(host)
        path = os.path.expanduser(path) if path else user_config_path
        self.host = host
        self.profile = HOST_PROFILES[host]
        if not path:
            raise UsageError(f"{host} has no config at {self.profile.user_config_paths[-1]}; name its file with --file")
        self.editor = ConfigEditor(os.path.abspath(path))
        self.file = ConfigFile(path, host, text=self.editor.text or None)  # with None, a missing file is an error
        self.scopes = HostScopes(self.file, user_config_path)
        self.record_file = StateFile.locate("installs", host, os.path.realpath(path))
        self.record = self.record_file.load()
        is_user_file = bool(user_config_path) and os.path.samefile(user_config_path or "", path)
        has_project_path = self.file.path.replace("\\", "/").endswith(self.profile.project_config_paths)
        self.is_project_file = has_project_path and not is_user_file
        default_name = PROJECT_ENTRY_NAME if user_config_path and not is_user_file else ENTRY_NAME
        self.entry_name: str = self.record.get("entry", default_name)
        # Servers in any other section are not the host's, or are one project's and would become every project's.
        self.sections = [split_key_path(key) for key in self.profile.server_key_paths if "<project>" not in key]
        locations = [[*keys, self.entry_name] for keys in self.sections]
        self.entry_keys = next((keys for keys in locations if get_nested(self.editor.document, *keys)), locations[0])
        self._logger = logger

    def get_proxy_entry(self) -> dict[str, Any]:
        """Return the host's entry for mcproxy, or {} if it has none. Raises `UsageError`."""
        return get_object(self.editor.document, self.entry_keys, self.file.path)

    def print_status(self, text: str) -> None:
        """Print a line for the user, with secrets redacted."""
        print(self._logger.redact(text), flush=True)


class MigrationCheck:
    """Decides whether a server can move behind mcproxy without breaking, and without access widening.

    Each `_iter_*_blockers` method yields reasons for the user, in which "it" is the server. Only the first reason is
    consumed, so a later check can rely on the earlier ones having passed.
    """

    def __init__(self, state: InstallState, target: ConfigEditor, logger: StderrLogger) -> None:
        """`target` is mcproxy's config."""
        self._state = state
        self._target = target
        self._logger = logger

    def prepare_entry(self, entry: RawEntry) -> Settings:
        """Return the entry in mcproxy's format. Raises `ProxyError` with the reason if it must stay in the host.

        The checks go from the entry itself, to the host's settings for its name, to every rule in the host's files.
        Whatever is not understood keeps the server in the host.
        """
        state = self._state
        name = entry.keys[-1]
        if entry.keys[0] == "projects":
            raise UsageError("it belongs to one project")
        if entry.keys[:-1] not in state.sections:
            raise UsageError(f'it is not under "{state.sections[0][-1]}", where {state.host} keeps its servers')
        settings = state.file.normalize_entry(name, entry)
        require_command_or_url(settings)
        self._logger.add_secrets(extract_secrets(settings, {}))
        members = flatten_entry(entry.value, name)
        for reason in itertools.chain(
            self._iter_entry_blockers(name, members, settings), self._iter_scope_blockers(name)
        ):
            raise UsageError(reason)
        for reason in self._iter_rule_blockers(name, self._resolve(name, settings)):
            raise UsageError(reason)
        return settings

    def _resolve(self, name: str, settings: Settings) -> ServerConfig:
        """Return the server's config as the proxy will load it. Raises `ProxyError` if it could not start."""
        # The host prompts for ${input:ID} at launch. Until then, the id is a placeholder for the value.
        variables = VARIABLE_RE.findall(encode_json(settings))
        inputs = {get_input_env_name(input_id): input_id for source, input_id, _ in variables if source == "input"}
        config = build_server_config(name, settings, self._state.file, **inputs)
        self._logger.add_secrets(config.secrets)
        # Each branch is run only for the errors that it raises.
        if config.url:
            build_request_headers(config)
        elif config.command:
            find_program(
                config._replace(cwd=config.cwd or self._state.file.project_directory), build_environment(config)
            )
        return config

    def _iter_entry_blockers(self, name: str, members: Mapping[str, Any], settings: Settings) -> Iterator[str]:
        """Yield what the entry itself needs from the host."""
        state = self._state
        for pattern in extract_approval_rules(members):
            key = "default_tools_approval_mode" if pattern == "*" else f"tools.{pattern}.approval_mode"
            yield f'"{key}" makes the host ask before its tools run, which would not follow it'
        for key, value in members.items():
            if not self._is_understood(key, value):
                yield f'mcproxy does not know what "{key}" does in {state.host}; if it does nothing, remove it'
            elif self._is_applied_only_by_proxy(key, value):
                yield f'{state.host} ignores "{key}", but mcproxy would apply it; remove it'
        for variable in settings.get("env", ()):
            if matches_any_glob(state.profile.dropped_env_names, variable.upper()):
                yield f"{state.host} withholds {variable} from its servers, but mcproxy would pass it on"
        if self._may_have_host_login(members, settings):
            yield 'the host may hold a login for it, which would not follow it; if it has none, add "oauth": false'
        for source, variable, _ in VARIABLE_RE.findall(encode_json(settings)):
            if not source and ":" in variable:
                yield f"only the host can expand ${{{variable}}}"
        args = settings.get("args", ())
        if is_mcproxy_command([settings.get("command", ""), *args]) and self._target.path in args:
            yield "it is this proxy"
        # An existing entry may be overwritten if it is equivalent, or if `install` wrote it and it is unedited.
        existing = get_nested(self._target.document, "mcpServers", name)
        recorded = get_nested(state.record, "servers", name, "spec") if state.get_proxy_entry() else None
        is_equivalent = isinstance(existing, dict) and remove_noop_filters(existing) == settings
        if existing not in (None, recorded) and not is_equivalent:
            yield f"{self._target.path} has another server of that name; rename one"

    def _is_applied_only_by_proxy(self, key: str, value: object) -> bool:
        """Return whether a member is another host's, which this host ignores, and changes the tools or variables."""
        profile = self._state.profile
        if key == "tools" or key in (*profile.key_aliases.values(), *profile.extra_keys):
            return False
        canonical_key = CANONICAL_KEYS.get(key, key)
        if canonical_key == "disabled":
            return value is (key == "disabled")
        if canonical_key == "includeTools":
            return value != ["*"]
        return canonical_key in ("excludeTools", "envFile") and bool(value)

    def _is_understood(self, key: str, value: object) -> bool:
        """Return whether a member of an entry is translated, or known to have no effect on access."""
        profile = self._state.profile
        if key == "tools" and self._state.host == "codex":
            return is_dict_of(value, lambda tool: isinstance(tool, dict) and tool.keys() <= {"approval_mode"})
        if key == "env_vars":
            return all(get_nested(variable, "source") in (None, "local") for variable in get_children(value))
        if key == "auth":
            return isinstance(value, dict)
        is_translated = CANONICAL_KEYS.get(key, key) in KEY_VALIDATORS or key in HOST_KEY_VALIDATORS
        is_comment = key.startswith(("_", "//"))
        # A host without a timeout key ignores one, and an unsupported feature that is turned on is refused earlier.
        harmless_keys = (*profile.extra_keys, *AUTO_APPROVE_KEYS, *DESCRIPTIVE_KEYS, *UNSUPPORTED_HOST_KEYS, "timeout")
        return is_translated or is_comment or (key, value) in NEUTRAL_MEMBERS or key in harmless_keys

    @staticmethod
    def _may_have_host_login(members: Mapping[str, Any], settings: Settings) -> bool:
        """Return whether a remote server may rely on the host's OAuth tokens, which mcproxy cannot read."""
        url = settings.get("url", "")
        if not url:
            return False
        # A credential in a header or the query, or a loopback address, suggests that the server needs no login.
        names = [*settings.get("headers", ()), url.partition("?")[2]]
        has_key = settings.get("oauth") is False or any(map(SECRET_NAME_RE.search, names))
        is_local = re.match(r"\w+://(localhost|127(\.[0-9]+){3}|\[::1\])(:|/|$)", url)
        return any(map(members.get, LOGIN_KEYS)) or not (has_key or is_local)

    def _iter_scope_blockers(self, name: str) -> Iterator[str]:
        """Yield the settings outside the entry that mcproxy can interpret, and that apply by name."""
        state = self._state
        scopes = state.scopes
        conflicting_path = scopes.find_name_conflict(name)
        if conflicting_path:
            yield f"{conflicting_path} has another scope's server of that name, and both would then run"
        disabling_source = scopes.find_disabling_source(name)
        if disabling_source:
            yield f"it or some of its tools are disabled in {disabling_source}, which would not follow it"
        if HostSettings(state.file, state.file.project_directory).is_server_disabled(state.entry_name):
            yield f'the host\'s settings do not allow a server "{state.entry_name}"; allow it there first'
        allow_list_path = scopes.find_allow_list()
        if allow_list_path:
            yield f"{allow_list_path} lists the servers that may run, which would not follow it"
        if state.is_project_file and not scopes.is_approved(name):
            yield f"it has not been approved for this project; approve it in {state.host} first"
        proxy_entry = state.get_proxy_entry()
        trusts_all = proxy_entry.get("trust") or proxy_entry.get("default_tools_approval_mode") == "approve"
        if trusts_all or any("*" in get_children(proxy_entry.get(key)) for key in AUTO_APPROVE_KEYS):
            yield f'the host trusts all tools of "{state.entry_name}", so this server\'s would run without asking'

    def _iter_rule_blockers(self, name: str, config: ServerConfig) -> Iterator[str]:
        """Yield every other rule that could apply to the server now, or would grant it access after the move."""
        addresses = list(filter(None, (config.url, config.command, os.path.basename(config.command))))
        entry_name = self._state.entry_name
        for path, rule in self._state.scopes.policy_rules:
            applies = rule.may_match(name, addresses)
            description = f'"{truncate(rule.pattern, 80)}" under "{rule.key}" in {path}'
            if applies and not rule.is_grant:
                yield f"the rule {description} could apply to it, and would not follow it"
            # A grant on mcproxy's whole entry would extend to this server. A list of servers that may run does not
            # count, since it approves no tool call.
            covers_proxy = re.fullmatch(rf"(?i)(mcp[\W_]*)?{entry_name}[\W_]*", rule.pattern)
            if (
                rule.is_grant
                and covers_proxy
                and not applies
                and "servers" not in rule.key.lower()
                and rule.key != "allowed"
            ):
                yield f"the rule {description} would let its tools run without asking"
        if self._state.scopes.get_tool_restrictions(name):
            yield "the host has deny or ask rules for its tools, which would not follow it"


def mask_values(value: Any, key: str = "") -> Any:
    """Return an entry's structure and names, with *** for every value that could be a secret.

    `key` is the key whose value is `value`. For example, `{"command": "npx", "args": ["--key=k", "pkg"]}` becomes
    `{"command": "npx", "args": ["--key=***", "***"]}`.
    """
    if isinstance(value, dict):
        # The user chooses the keys of these objects, so one named "command" or "timeout" must not exempt its value.
        is_user_data = key in ("env", "environment", "headers", "http_headers", "oauth", "auth")
        return {name: mask_values(child, "" if is_user_data else name) for name, child in value.items()}
    if isinstance(value, list):
        # In a command that is an array, only the first element is the program.
        element_keys = [key, *["args"] * len(value)] if key == "command" else [key] * len(value)
        return [mask_values(element, element_key) for element, element_key in zip(value, element_keys, strict=False)]
    if isinstance(value, bool) or value is None:
        return value
    holds_names = CANONICAL_KEYS.get(key, key) in ("command", "type", "inheritEnv", "includeTools", "excludeTools")
    if holds_names or "timeout" in key.lower():
        return value
    text = str(value)
    if re.fullmatch(r"(Bearer )?\$?\{(\w+:)?[\w-]+(:-)?\}", text):  # a variable's name
        return text
    flag = re.fullmatch(r"(-[A-Za-z]|--[a-z][a-z-]*)(=.*)?", text) if key == "args" else None
    if flag:
        return f"{flag[1]}=***" if flag[2] else flag[1]
    scheme = re.match(r"(https?|wss?)://", text)
    return f"{scheme[0]}***" if scheme else "***"


class Installer:
    """The `install` command.

    All edits are made in two `ConfigEditor` objects, the host's and the `target` for mcproxy's config, and only `_save`
    writes. On a file that already has mcproxy's entry, a run moves any new servers and updates the entry's command.
    """

    def __init__(self, state: InstallState, logger: StderrLogger, confirm: Callable[[str], bool]) -> None:
        """`confirm` asks the user a yes-or-no question."""
        self._state = state
        self._logger = logger
        self._confirm = confirm
        self._is_rerun = bool(state.get_proxy_entry())
        self._migrated_servers: dict[str, dict[str, Any]] = {}
        if self._is_rerun:
            self._migrated_servers.update(state.record.get("servers", {}))

    def run(self, config_path: str | None, serve_flags: Sequence[str], is_dry_run: bool) -> None:
        """Move the servers into `config_path`, by default a file of their own. Raises `ProxyError`.

        Args:
            config_path: mcproxy's config, which is created if it does not exist.
            serve_flags: Flags to add to the host's entry for mcproxy.
            is_dry_run: Whether only to print the changes.
        """
        state = self._state
        target = self._open_target_config(config_path)
        if self._is_rerun and not state.record:
            raise UsageError(
                f'{state.file.path} has an entry "{state.entry_name}" that install did not make; rename or remove it'
            )
        moving = self._move_servers(target)
        if self._is_rerun or moving:
            proxy_entry = self._build_proxy_entry(target, serve_flags)
            if proxy_entry != state.get_proxy_entry():
                state.editor.set_member(state.entry_keys, proxy_entry)
        if state.editor.text == state.editor.original_text:
            state.print_status(f"Nothing to move in {state.file.path}.")
        elif is_dry_run:
            self._print_plan(target, moving)
        else:
            self._confirm_unreadable_settings(target, moving)
            self._save(target, is_own_config=not config_path)

    def _open_target_config(self, config_path: str | None) -> ConfigEditor:
        """Open mcproxy's config. Two files of one host, such as a user's and a project's, never share a default one."""
        state = self._state
        path = expand_path(config_path) if config_path else str(state.record.get("config", ""))
        if state.record.get("servers") and path != state.record["config"]:
            raise UsageError(f"{state.host}'s servers are in {state.record['config']} already; uninstall first")
        if not path:
            path = get_app_path("config", f"{state.host}.json")
            if os.path.exists(path):
                path = get_app_path("config", f"{state.host}-{hash_json(state.file.path)[:8]}.json")
        if os.path.realpath(path) == os.path.realpath(state.file.path) or is_toml(path):
            raise UsageError("--config must name a JSON file of mcproxy's own")
        return ConfigEditor(path, EMPTY_CONFIG)

    def _move_servers(self, target: ConfigEditor) -> dict[str, dict[str, Any]]:
        """Move, in the two editors, the servers that can move. Return their records."""
        state = self._state
        check = MigrationCheck(state, target, self._logger)
        moving: dict[str, dict[str, Any]] = {}
        for name, entry in state.file.get_entries().items():
            if name == state.entry_name:
                continue
            try:
                settings = check.prepare_entry(entry)
            except ProxyError as reason:
                state.print_status(f"{name}: stays in the host: {reason}")
                continue
            moving[entry.keys[-1]] = {"keys": entry.keys[:-1], "written": entry.value, "spec": settings}
            note = "; its tools will need approving again in the host" if is_auto_approved(entry.value) else ""
            state.print_status(f"{name}: moves behind mcproxy{note}")
        # `set_member` inserts at the start of an object, so reverse order preserves the host's order.
        for name, record in reversed(moving.items()):
            target.set_member(["mcpServers", name], record["spec"])
            record["text"] = state.editor.remove_member([*record["keys"], name])
        self._migrated_servers.update(moving)
        return moving

    def _describe_unreadable_settings(self, target: ConfigEditor) -> str:
        """Return a warning if the host keeps restrictions where mcproxy cannot read them, and otherwise ""."""
        state = self._state
        if state.profile.has_unreadable_state:
            fix = f'set "disabled" or "excludeTools" for it in {target.path}'
            return f"What is disabled in {state.host}'s own settings cannot be seen from here, and would run; {fix}."
        if state.profile.has_unreadable_approvals and state.is_project_file:
            return f"Which of these servers you have approved in {state.host} cannot be seen from here; all would run."
        return ""

    def _confirm_unreadable_settings(self, target: ConfigEditor, moving: Mapping[str, object]) -> None:
        """Ask the user before moving servers that such restrictions may apply to. Raises `ProxyError` on a refusal."""
        description = self._describe_unreadable_settings(target)
        if description and moving:
            self._state.print_status(description)
            if not self._confirm(f"Move {', '.join(moving)}?"):
                raise ProxyError("nothing was changed; answer y to move these servers")

    def _print_plan(self, target: ConfigEditor, moving: Mapping[str, Mapping[str, Any]]) -> None:
        """Print the entries that would be removed and added, with their values masked."""

        def format_entry(sign: str, name: str, entry: object) -> str:
            return (
                f"{sign} {json.dumps(name, ensure_ascii=False)}: {json.dumps(entry, ensure_ascii=False, default=str)}"
            )

        state = self._state
        proxy_entry = state.get_proxy_entry()
        launch = state.profile.format_command(sys.executable, self._build_launch_command(["--config", target.path]))
        lines = [self._describe_unreadable_settings(target), f"In {state.file.path}:"]
        lines += [format_entry("-", name, mask_values(record["written"])) for name, record in moving.items()]
        lines.append(format_entry("+", state.entry_name, {**mask_values(proxy_entry), **launch}))
        lines.append(f"In {target.path}:")
        lines += [format_entry("+", name, mask_values(record["spec"])) for name, record in moving.items()]
        state.print_status("\n".join(filter(None, [*lines, "Dry run: nothing was written."])))

    def _save(self, target: ConfigEditor, is_own_config: bool) -> None:
        """Write the backup, the record, mcproxy's config and the host's file.

        In that order, an interruption at any point leaves every server in at least one config.
        """
        state = self._state
        editor = state.editor
        stem = state.record_file.path.removesuffix(".json")
        backup_path = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{generate_token()[:4]}.backup"
        write_file_atomically(backup_path, editor.original_bytes)
        record = {
            "file": state.file.path,
            "config": target.path,
            "own": state.record.get("own", is_own_config) and target.path == state.record.get("config", target.path),
            "entry": state.entry_name,
            "servers": self._migrated_servers,
            "before": editor.original_text,
            "after": hash_json(editor.text),
        }
        if self._is_rerun:
            record["before"] = state.record["before"]
            if hash_json(editor.original_text) != state.record["after"]:
                record["after"] = ""  # the user has edited the file since, so "before" must never be restored
        state.record_file.save(record)
        target.save()
        editor.save()
        with contextlib.suppress(OSError):  # this compiles the bytecode, so that even the first launch is fast
            subprocess.run([sys.executable, *self._build_launch_command(["--version"])], capture_output=True)
        state.print_status(
            f"Wrote {target.path} and {state.file.path}; the backup is {backup_path}. Restart {state.host}."
        )

    # The host's entry for mcproxy.

    @staticmethod
    def _build_launch_command(flags: Sequence[str]) -> list[str]:
        return [*build_launch_args(os.path.abspath(__file__)), *flags]

    def _build_proxy_entry(self, target: ConfigEditor, serve_flags: Sequence[str]) -> dict[str, Any]:
        """Return the entry. Whatever the user has added to an earlier one is kept."""
        state = self._state
        profile = state.profile
        old_entry = state.get_proxy_entry()
        entry = {**profile.required_stdio_fields, **old_entry}
        target_entries = get_object(target.document, ["mcpServers"], target.path)
        all_settings = [each for each in target_entries.values() if isinstance(each, dict)]

        old_args = normalize_keys(old_entry, state.host, state.entry_name).get("args", [])
        flags = extract_proxy_args(old_args, target.path) or ["--config", target.path]
        flags += [flag for flag in serve_flags if flag not in flags]
        entry.update(profile.format_command(sys.executable, self._build_launch_command(flags)))

        env, forwarded_names = self._collect_forwarded_env(all_settings)
        env_key = profile.key_aliases.get("env", "env")
        if env:
            entry[env_key] = {**env, **old_entry.get(env_key, {})}
        if "MCPROXY_WITHHELD" in env:
            entry[env_key]["MCPROXY_WITHHELD"] = env["MCPROXY_WITHHELD"]
        if forwarded_names:
            key = profile.key_aliases["inheritEnv"]
            old_names = old_entry.get(key, [])
            entry[key] = [*old_names, *(name for name in forwarded_names if name not in old_names)]
        for key, timeout in self._iter_timeouts(all_settings):
            entry[key] = (
                max(timeout, old_entry.get(key, 0)) if isinstance(old_entry.get(key, 0), NUMBER_TYPES) else timeout
            )
        if any(record["written"].get("required") is True for record in self._migrated_servers.values()):
            entry["required"] = True
        return entry

    def _iter_timeouts(self, all_settings: Sequence[Settings]) -> Iterator[tuple[str, float]]:
        """Yield the longest timeouts, in the host's keys and units. A server without one had the host's default.

        The host now applies one timeout to all servers, and it must not expire before any server's own.
        """

        def collect_timeouts(key: str) -> list[float]:
            return [settings[key] for settings in all_settings if isinstance(settings.get(key), NUMBER_TYPES)]

        profile = self._state.profile
        timeout = profile.timeout
        call_timeouts = collect_timeouts("callTimeoutSeconds")
        if timeout.key and call_timeouts:
            if len(call_timeouts) < len(all_settings):
                global_timeout = get_nested(self._state.file.document, *timeout.global_key.split("."))
                has_global = isinstance(global_timeout, NUMBER_TYPES)
                call_timeouts.append(
                    global_timeout / timeout.units_per_second if has_global else timeout.default_seconds
                )
            yield timeout.key, math.ceil(max(call_timeouts) * timeout.units_per_second)
        start_timeouts = collect_timeouts("startTimeoutSeconds")
        if start_timeouts and "startTimeoutSeconds" in profile.key_aliases:
            yield profile.key_aliases["startTimeoutSeconds"], max(*start_timeouts, 2 * LIST_TIMEOUT)

    def _collect_forwarded_env(self, all_settings: Sequence[Settings]) -> tuple[dict[str, str], list[str]]:
        """Return the `env` of mcproxy's entry, and the names that the host must forward, so variables still resolve.

        Nothing forwarded for one server may reach another. It goes under the prefix MCPROXY_VAR_, which no server
        inherits; where that is impossible, MCPROXY_WITHHELD names it.
        """
        profile = self._state.profile
        file = self._state.file
        env = {}
        if not profile.inherited_env:  # without these, logins would not be found
            env = {name: os.environ[name] for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME") if name in os.environ}
        withheld_names = list(env)
        names = []
        for source, name, _ in VARIABLE_RE.findall(encode_json(all_settings)):
            if source == "input":
                env[get_input_env_name(name)] = f"${{input:{name}}}"
            elif source == "env" or not (source or name in BUILTIN_VARIABLE_NAMES):
                names.append(name)
            elif name.startswith("workspaceFolder"):
                workspace = "${workspaceFolder}" if profile.builtin_variables else file.detect_project_directory()
                if workspace:
                    env["MCPROXY_WORKSPACE"] = workspace

        forwarded_names = []
        if "inheritEnv" in profile.key_aliases:
            inherited = [name for each in all_settings for name in get_children(each.get("inheritEnv"))]
            forwarded_names = list(dict.fromkeys([*filter(str.isidentifier, inherited), *names]))
            for name in forwarded_names:
                is_inherited_by_default = is_default_env_name(name) or is_package_manager_env_name(name)
                if is_inherited_by_default and name not in profile.default_env_names:
                    withheld_names.append(name)
        elif profile.inherited_env is not True and profile.variable_syntax:
            env.update({f"MCPROXY_VAR_{name}": profile.variable_syntax % name for name in names})
        if withheld_names:
            env["MCPROXY_WITHHELD"] = " ".join(withheld_names)
        return env, forwarded_names


def extract_proxy_args(args: Sequence[str], config_path: str) -> list[str]:
    """Return mcproxy's own among the arguments of an entry that names `config_path`: those after its script.

    `["-I", "mcproxy.py", "--config", "c.json", "--lazy"]` gives the last three. The result is [] if `config_path` is
    not among `args`.
    """
    if config_path not in args:
        return []
    leading_args = args[: args.index(config_path)]
    if BOOTSTRAP in leading_args:
        return list(args[leading_args.index(BOOTSTRAP) + 2 :])
    script_indexes = [
        index for index, arg in enumerate(leading_args) if is_mcproxy_command([arg]) or arg.endswith(".py")
    ]
    if script_indexes:
        return list(args[script_indexes[-1] + 1 :])
    return list(itertools.dropwhile(lambda arg: not arg.startswith("-"), args))


class Uninstaller:
    """The `uninstall` command.

    If neither file was edited since `install`, the host's original text is restored. Otherwise each server is put back
    separately. One whose settings the host cannot express stays behind mcproxy, with mcproxy's entry and a reduced
    record, so that the command can be run again. A config that the user named with --config is never written.
    """

    def __init__(self, state: InstallState) -> None:
        self._state = state
        self._migrated_servers: dict[str, dict[str, Any]] = state.record.get("servers", {})

    def run(self) -> None:
        """Return the servers to the host, with any edits made since. Raises `ProxyError`."""
        state = self._state
        record = state.record
        if not record:
            raise UsageError(f"install has not been run on {state.file.path}, so there is nothing to put back")
        for setting in self._iter_custom_settings():
            raise UsageError(
                f'"{state.entry_name}" has {setting}, which would not follow its servers; move or remove that first'
            )
        recorded_entries = {name: server["spec"] for name, server in self._migrated_servers.items()}
        # If mcproxy's config is missing or blank, the recorded entries replace it.
        target = ConfigEditor(record["config"], encode_json({"mcpServers": recorded_entries}))
        entries = {
            name: entry
            for name, entry in get_object(target.document, ["mcpServers"], target.path).items()
            if name in self._migrated_servers or record["own"]
        }
        # A host has no equivalent of "defaults", so any other key there keeps every server behind mcproxy.
        defaults = get_object(target.document, ["defaults"], target.path)
        default_keys = set(defaults) - PROXY_ONLY_KEYS - {"startTimeoutSeconds"}
        skipped: dict[str, str] = {}
        if hash_json(state.editor.text) == record["after"] and entries == recorded_entries and not default_keys:
            state.editor.replace_text(record["before"])
        else:
            skipped = self._restore_servers(entries, sorted(default_keys))
        # The host's file is written first, so that an interruption leaves every server in at least one config.
        state.editor.save()

        for name in entries:
            state.print_status(f"{name}: {skipped.get(name, 'is back in the host')}")
            if name not in skipped:
                target.remove_member(["mcpServers", name])
        if record["own"] and target.original_text:
            self._save_or_remove(target)
        if skipped and state.get_proxy_entry():
            servers = {name: server for name, server in self._migrated_servers.items() if name in skipped}
            state.record_file.save({**record, "servers": servers, "after": ""})
        else:
            state.record_file.delete()
        state.print_status(f"Wrote {state.file.path}. Restart {state.host}.")

    @staticmethod
    def _save_or_remove(target: ConfigEditor) -> None:
        """Save mcproxy's config, or remove it if it has become empty."""
        if "".join(target.text.split()) == "".join(EMPTY_CONFIG.split()):
            os.remove(target.path)  # not even a comment is left
        else:
            target.save()

    def _iter_custom_settings(self) -> Iterator[str]:
        """Yield what the user has given mcproxy's entry, in it or by its name, that would be lost."""
        state = self._state
        name = state.entry_name
        settings = remove_noop_filters(normalize_keys(state.get_proxy_entry(), state.host, name))
        if not settings:
            return
        if settings.get("disabled") or "excludeTools" in settings or "includeTools" in settings:
            yield "a disable setting or a filter"
        disabling_source = state.scopes.find_disabling_source(name)
        if disabling_source:
            yield f"a disable setting in {disabling_source}"
        # A rule that also matches a random name applies to all servers, and will cover the restored ones too.
        if state.scopes.get_tool_restrictions(name) - state.scopes.get_tool_restrictions(generate_token()):
            yield "a rule in the host's settings"
        for path, rule in state.scopes.policy_rules:
            is_specific = rule.may_match(name) and not rule.may_match(generate_token())
            if is_specific and not rule.is_grant and rule.syntax is not PatternSyntax.SERVER_NAME:
                yield f"a rule in {path}"
        if "envFile" in settings:
            yield 'an "envFile"'
        flags = [arg.partition("=")[0] for arg in settings.get("args", ())]
        if "--only" in flags or flags.count("--config") > 1:
            yield "--only or a second --config"
        for variable, value in settings.get("env", {}).items():
            is_forwarded = value == state.profile.variable_syntax.replace("%s", variable)
            if not variable.startswith(("MCPROXY_", "XDG_")) and not is_forwarded:
                yield f"the variable {variable}"

    def _restore_servers(self, entries: Mapping[str, Any], default_keys: Sequence[str]) -> dict[str, str]:
        """Put these entries back in the host's editor. Return, by name, why any of them was skipped.

        mcproxy's entry is removed unless a server has to stay behind it.
        """
        state = self._state
        editor = state.editor
        skipped = {}
        is_proxy_needed = False
        # A TOML table is added at the end, and a JSON member at the start.
        for name in list(entries) if is_toml(editor.path) else reversed(list(entries)):
            server = self._migrated_servers.get(name, {"keys": state.sections[0], "written": {}, "spec": None})
            keys = [*server["keys"], name]
            if name in (get_nested(editor.document, *server["keys"]) or ()):
                skipped[name] = (
                    f"the host has its own entry again, which is kept; mcproxy's is still in {state.record['config']}"
                )
                continue
            try:
                if default_keys:
                    raise _make_export_error([f"defaults.{key}" for key in default_keys])
                if entries[name] == server["spec"]:
                    raw_entry = server["written"]
                else:
                    raw_entry = export_entry(state.file, name, entries[name], server)
            except UsageError as reason:
                skipped[name] = f"stays behind mcproxy: {reason}"
                is_proxy_needed = True
            else:
                editor.set_member(keys, raw_entry, server["text"] if raw_entry is server["written"] else "")
        if state.get_proxy_entry() and not is_proxy_needed:
            editor.remove_member(state.entry_keys)
        return skipped


def _make_export_error(keys: Iterable[str]) -> UsageError:
    names = ", ".join(f'"{key}"' for key in keys)
    return UsageError(f"the host cannot take {names} as set; remove that and run this again")


def export_entry(file: ConfigFile, name: str, entry: Any, server_record: Mapping[str, Any]) -> dict[str, Any]:
    """Return in the host's format an entry that was edited or added in mcproxy's config. Raises `UsageError`.

    The result is read back and compared, which proves that the host will apply the same settings. Changes to
    `PROXY_ONLY_KEYS` are dropped; any other change that the host cannot express is an error that names the keys.

    Args:
        file: The host's file, which determines the format.
        name: The server's name.
        entry: The entry as it is now, in mcproxy's format.
        server_record: Its element of "servers" in the `InstallState` record. Only the keys that differ from "spec" are
            changed in "written". For a new server, those two are None and {}.
    """

    def canonicalize(value: object) -> object:
        return map_strings(value or None, lambda text: text.replace("${env:", "${").replace(":-}", "}"))

    profile = file.profile
    old_settings = remove_noop_filters(server_record["spec"] or {})
    new_settings = remove_noop_filters(normalize_keys(entry, "mcproxy", name))
    require_command_or_url(new_settings)
    changed_keys = [key for key in {**old_settings, **new_settings} if old_settings.get(key) != new_settings.get(key)]
    changed_keys = [key for key in changed_keys if key not in PROXY_ONLY_KEYS]
    if new_settings.get("inheritEnv") == profile.inherited_env and "inheritEnv" in changed_keys:
        changed_keys.remove("inheritEnv")  # the host does that by itself
    raw_entry = _apply_entry_changes(profile, server_record["written"], new_settings, changed_keys)

    read_back = file.normalize_entry(name, RawEntry([name], raw_entry))
    original_text = encode_json(server_record["written"])
    unsupported_keys = []
    for key in changed_keys:
        value = new_settings.get(key)
        variables = VARIABLE_RE.finditer(encode_json(map_strings(value, profile.export_variables)))
        has_unknown_variable = any(
            not profile.supports_variable(each) and each[0] not in original_text for each in variables
        )
        # `canonicalize` equates [] with a missing key, but an empty "includeTools" allows no tool.
        is_same = canonicalize(read_back.get(key)) == canonicalize(value) and (
            value != [] or key != "includeTools" or key in read_back
        )
        if has_unknown_variable or not (is_same or key in ("inheritEnv", "type")):
            unsupported_keys.append(key)
    if unsupported_keys:
        raise _make_export_error(unsupported_keys)
    return raw_entry


def _apply_entry_changes(
    profile: HostProfile, original_entry: Mapping[str, Any], settings: Settings, changed_keys: Sequence[str]
) -> dict[str, Any]:
    """Return a host's `original_entry` with the values that `settings` has for `changed_keys`."""
    entry = dict(original_entry)
    unsupported_keys = []
    for key in changed_keys:
        exported = profile.export_setting(key, settings.get(key))
        if not exported:
            unsupported_keys.append(key)
            continue
        host_key, value = exported
        entry = {name: old for name, old in entry.items() if name != host_key and CANONICAL_KEYS.get(name, name) != key}
        if value is not None:
            entry[host_key] = value
    if unsupported_keys:
        raise _make_export_error(unsupported_keys)
    if "command" in settings and profile.command_is_array:
        entry.pop("args", None)
        command = profile.format_command(settings["command"], settings.get("args", []))
        entry.update(map_strings(command, profile.export_variables))
    # Only a new entry lacks the members, such as "type", that some hosts require.
    if original_entry or not profile.required_stdio_fields:
        return entry
    if "command" in settings:
        return {**profile.required_stdio_fields, **entry}
    return {**entry, "type": "remote" if profile.command_is_array else settings.get("type", "http")}


# ======================================================================================================================
# Pack: a directory that runs a config with no network.
#
#     DIRECTORY/mcproxy.py
#     DIRECTORY/config.json      each launcher's entry rewritten to run its entry point, relative to ${configDir}
#     DIRECTORY/manifest.json    versions, runtimes and file hashes, which `check` verifies
#     DIRECTORY/servers/NAME/    one server's packages, so that servers may need different versions of one package
#
# `parse_launcher` reads an entry's command line into a `PackageSpec`, and `install_npm_packages` or
# `install_python_packages` installs it. `Packer` builds everything in a temporary directory, starts each packed server
# there, and only then renames it.
# ======================================================================================================================

MANIFEST_FILENAME = "manifest.json"
MANIFEST_GENERATOR = "mcproxy pack"
PACK_CONFIG_FILENAME = "config.json"

# Runs a Python entry point with only its own packages importable. It is formatted with the module, attribute and name.
PYTHON_LAUNCHER_TEMPLATE = """import importlib, operator, os, site, sys

site.addsitedir(os.path.join(os.path.dirname(os.path.abspath(__file__)), "packages"))
site.setquit()
if __name__ == "__main__":
    sys.argv[0] = {name!r}
    sys.exit(operator.attrgetter({attribute!r})(importlib.import_module({module!r}))())
"""


# --- Reading a launcher's command line --------------------------------------------------------------------------------


class LauncherSyntax(NamedTuple):
    """The command line of one ecosystem's launchers. Each field but the first is a space-separated list of flags."""

    commands: tuple[str, ...]
    package_flags: str  # whose value replaces the package that the executable's name implies
    extra_package_flags: str  # whose value is another package
    python_flags: str
    installer_flags: str  # with a value, passed on to the installer
    ignored_flags: str  # with no value


LAUNCHER_SYNTAXES = {
    "npm": LauncherSyntax(
        commands=("npx", "pnpx", "bunx", "bun x", "pnpm dlx", "yarn dlx", "npm exec", "npm x"),
        package_flags="--package -p",
        extra_package_flags="",
        python_flags="",
        installer_flags="--registry --loglevel --before",
        ignored_flags="-y --yes -q --quiet -s --silent --no --no-install --bun "
        "--prefer-offline --prefer-online --offline",
    ),
    "pypi": LauncherSyntax(
        commands=("uvx", "uv tool run", "pipx run"),
        package_flags="--from --spec",
        extra_package_flags="--with -w",
        python_flags="--python -p",
        installer_flags="--index --default-index --index-url -i --extra-index-url --find-links -f --index-strategy "
        "--prerelease --exclude-newer --constraints -c --overrides --refresh-package",
        ignored_flags="-q --quiet -v --verbose --isolated --refresh --offline --native-tls -n --no-cache --no-progress",
    ),
}


class PackageSpec(NamedTuple):
    """What a launcher would install and run."""

    ecosystem: str  # a key of LAUNCHER_SYNTAXES
    packages: list[str]  # the main one first
    executable: str  # "" for an npm package's default
    args: list[str]  # of the server
    python_version: str = ""
    installer_args: Sequence[str] = ()


def parse_launcher(argv: Sequence[str]) -> PackageSpec | None:
    """Return what a command line runs, or None if it is not a launcher's. Raises `UsageError` for an unknown flag.

    A launcher is a command in `LAUNCHER_SYNTAXES`, which downloads a package and runs it. For example:

        command line                packages           executable  args
        npx -y pkg@1.2 /data        ["pkg@1.2"]        ""          ["/data"]
        uvx --with a pkg@1.2 -v     ["pkg==1.2", "a"]  "pkg"       ["-v"]
    """
    words = [get_program_name(argv[0]), *argv[1:]]
    if words[0] == "cmd" and "/c" in map(str.lower, words[:-1]):
        inner_argv = words[list(map(str.lower, words)).index("/c") + 1 :]
        return parse_launcher(inner_argv[0].split() if len(inner_argv) == 1 else inner_argv)
    for ecosystem, syntax in LAUNCHER_SYNTAXES.items():
        for command in map(str.split, syntax.commands):
            if words[: len(command)] == command:
                return _parse_launcher_args(ecosystem, words[len(command) :], has_late_separator=command[0] == "npm")
    return None


def _parse_launcher_args(ecosystem: str, args: list[str], has_late_separator: bool) -> PackageSpec:
    """With `has_late_separator`, a "--" may follow the package, as in `npm exec PACKAGE -- ARGS`."""
    syntax = LAUNCHER_SYNTAXES[ecosystem]
    # This relies on the order of the fields of `LauncherSyntax`.
    flags_with_value = " ".join(syntax[1:-1]).split()
    options: list[tuple[str, str]] = []
    while args and args[0].startswith("-"):
        flag, equals, value = args.pop(0).partition("=")
        if flag == "--":
            break
        if flag in flags_with_value:
            options.append((flag, value if equals or not args else args.pop(0)))
        elif flag not in syntax.ignored_flags.split():
            raise UsageError(f"pack does not know the launcher's flag {flag}")
    if not args:
        raise UsageError("the launcher's arguments name no package")

    def get_values(flags: str) -> list[str]:
        return [value for flag, value in options if flag in flags.split()]

    target = args.pop(0)
    if has_late_separator and args[:1] == ["--"]:
        del args[0]
    packages = get_values(syntax.package_flags)
    executable = target
    if ecosystem == "pypi":
        executable = re.split(r"[^\w.-]", target)[0]
        requirements = [*(packages or [target]), *get_values(syntax.extra_package_flags)]
        # uvx's NAME@VERSION becomes a requirement, NAME==VERSION.
        packages = [re.sub(r"^([\w.\[\],-]+)@(?=\d)", r"\1==", each).removesuffix("@latest") for each in requirements]
        # --with takes a comma-separated list, but the commas in "a>=1,<2" and "b[x,y]" do not separate packages.
        packages[1:] = [part for each in packages[1:] for part in re.split(r",(?=\s*[A-Za-z])(?![^[]*\])", each)]
    elif not packages:
        packages = [target]
        executable = ""
    python_version = "".join(get_values(syntax.python_flags)[-1:])
    installer_args = [part for option in options if option[0] in syntax.installer_flags.split() for part in option]
    return PackageSpec(ecosystem, packages, executable, args, python_version, installer_args)


# --- Installing packages ----------------------------------------------------------------------------------------------


class InstalledServer(NamedTuple):
    """A server whose packages are in its directory."""

    runtime_argv: list[str]  # the runtime and its flags; empty for a native program
    entry_point: str  # an absolute path
    versions: dict[str, str]  # by package
    runtime: dict[str, str]  # its "name", its "command", its "version" when packed, and the version "required"


def run_subprocess(argv: list[str], environment: Mapping[str, str]) -> subprocess.CompletedProcess[bytes]:
    """Like `subprocess.run`, but an interrupt lets the process clean up, and waits until it has stopped writing."""
    with subprocess.Popen(
        to_popen_args(argv), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        try:
            stdout, stderr = process.communicate()
        except BaseException:
            process.terminate()
            process.wait()
            raise
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


def run_program(argv: Sequence[str], environment: Mapping[str, str | None]) -> str:
    """Run a program to its end and return its stdout. Raises `ProxyError` with its output if it fails.

    `environment` is applied on top of this process's, and a value of None removes a variable. There is no timeout.
    """
    full_environment = {name: value for name, value in {**os.environ, **environment}.items() if value is not None}
    program = find_program(ServerConfig("", command=argv[0]), full_environment)
    try:
        process = run_subprocess([program, *argv[1:]], full_environment)
    except OSError as error:
        raise ProxyError(f"cannot run {argv[0]}: {format_exception_reason(error)}") from None
    if process.returncode:
        output = (process.stdout + process.stderr).decode(errors="replace").strip()
        last_lines = re.sub(r"(?<=://)[^/\s]+@", "***@", output).splitlines()[-30:]
        raise ProxyError(
            "\n".join([f"{os.path.basename(argv[0])} exited with status {process.returncode}:", *last_lines])
        )
    return process.stdout.decode(errors="replace")


def find_paths(directory: str, pattern: str) -> list[str]:
    """Return the paths in `directory` that match a glob."""
    return sorted(glob.glob(os.path.join(glob.escape(directory), pattern), recursive=True))


def install_npm_packages(spec: PackageSpec, directory: str, environment: Mapping[str, str | None]) -> InstalledServer:
    """Install with npm into `directory`. Raises `ProxyError`.

    The required Node.js version is the highest of the minimum major versions in the requested packages' "engines", or
    else this machine's major version.
    """
    # npm records each requested package here under its real name, which a path, URL or alias does not show.
    root_path = os.path.join(directory, "package.json")
    write_file_atomically(root_path, b"{}", fsync=False)
    flags = ["--prefix", directory, "--no-audit", "--no-fund", "--install-links", "--save", *spec.installer_args]
    run_program(["npm", "install", *flags, *spec.packages], environment)
    requested_names = list(read_json_object(root_path).get("dependencies", ()))
    # These record the addresses of this machine's mirrors and files.
    for name in ("package.json", "package-lock.json", "node_modules/.package-lock.json"):
        remove_file(os.path.join(directory, name))

    modules_directory = os.path.join(directory, "node_modules")
    manifest_paths = find_paths(modules_directory, "*/package.json") + find_paths(
        modules_directory, "@*/*/package.json"
    )
    packages = {
        os.path.relpath(os.path.dirname(path), modules_directory).replace(os.sep, "/"): read_json_object(path)
        for path in manifest_paths
    }
    name, relative_path = _find_npm_executable(spec.executable, requested_names, packages)
    entry_point = os.path.normpath(os.path.join(modules_directory, name, relative_path))
    with open(entry_point, "rb") as file:
        first_line = file.readline(200)
    is_script = entry_point.endswith((".js", ".mjs", ".cjs")) or (
        first_line.startswith(b"#!") and b"node" in first_line
    )

    version = run_program(["node", "--version"], environment).strip().lstrip("v")
    engines = [str(get_nested(packages[each], "engines", "node")) for each in requested_names if each in packages]
    minimum_majors = [min(map(int, re.findall(r"(?<![\d.])\d+", engine)), default=0) for engine in engines]
    required = f">={max(minimum_majors, default=0) or version.partition('.')[0]}"
    if find_paths(modules_directory, "**/build/Release/*.node"):  # compiled for this major version
        required = f"=={version.partition('.')[0]}"
    runtime = {"name": "Node", "command": "node", "version": version, "required": required}
    versions = {name: str(package.get("version")) for name, package in packages.items()}
    return InstalledServer(["node"] if is_script else [], entry_point, versions, runtime)


def _find_npm_executable(
    executable: str, requested_names: Sequence[str], packages: Mapping[str, Any]
) -> tuple[str, str]:
    """Return the package and the relative path of an executable, chosen as npx chooses it.

    `executable` is "" for the default: a package's only executable, or else the one named like the package.
    `packages` has the package.json of everything at the top level of node_modules, by name.
    """
    names = [*requested_names, *packages] if executable else requested_names
    for name in names:
        unscoped_name = str(get_nested(packages, name, "name") or name).rpartition("/")[2]
        executables = get_nested(packages, name, "bin") or {}
        if isinstance(executables, str):
            executables = {unscoped_name: executables}
        if not executable and len(set(executables.values())) == 1:
            return name, next(iter(executables.values()))
        if (executable or unscoped_name) in executables:
            return name, executables[executable or unscoped_name]
    description = f'named "{executable}"' if executable else "to run by default"
    raise ProxyError(f"{', '.join(requested_names)} has no executable {description}; name one with --package")


def _is_on_path(program: str) -> bool:
    try:
        find_program(ServerConfig("", command=program), os.environ)
    except ProxyError:
        return False
    return True


def _find_python(requested_version: str, environment: Mapping[str, str | None]) -> str:
    """Return the interpreter that a launcher's --python names, by default this one."""
    version = requested_version.removeprefix("python")
    if not version or f"{sys.version.split()[0]}.".startswith(f"{version}."):
        return sys.executable
    if _is_on_path("uv"):
        return run_program(["uv", "python", "find", "--no-project", requested_version], environment).strip()
    return requested_version if os.path.dirname(requested_version) else f"python{version}"


def install_python_packages(
    spec: PackageSpec, directory: str, environment: Mapping[str, str | None]
) -> InstalledServer:
    """Install with uv, or else pip, into `directory`. Raises `ProxyError`.

    The packages go in `directory`/packages, because a virtual environment holds absolute paths and cannot be moved.
    The entry point is a generated run.py for a console script, and otherwise a program from the packages' bin/.
    """
    import importlib.metadata

    packages_directory = os.path.join(directory, "packages")
    python = _find_python(spec.python_version, environment)
    if _is_on_path("uv"):
        installer = ["uv", "pip", "install", "--python", python, "--link-mode", "copy", *spec.installer_args]
    else:
        pip_flags = {"--default-index": "--index-url", "--index": "--extra-index-url", "--constraints": "--constraint"}
        installer = [python, "-m", "pip", "install", "--no-compile", "--disable-pip-version-check"]
        installer += [pip_flags.get(arg, arg) for arg in spec.installer_args]
    run_program([*installer, "--target", packages_directory, *spec.packages], environment)

    distributions = list(importlib.metadata.distributions(path=[packages_directory]))
    scripts = {
        script.name: script for each in distributions for script in each.entry_points if "scripts" in script.group
    }
    _remove_absolute_paths(packages_directory, scripts)
    # Unchecked bytecode stays valid after a copy, and spares each import a read of its source. `check` verifies both.
    compile_flags = ["-qq", "-f", "-j0", "--invalidation-mode", "unchecked-hash", "-s", directory]
    with contextlib.suppress(ProxyError):  # some packages hold files that do not compile
        run_program([python, "-I", "-m", "compileall", *compile_flags, packages_directory], environment)

    version = run_program([python, "--version"], environment).split()[-1]
    minor_version = ".".join(version.split(".")[:2])
    # ${python} is whichever interpreter runs mcproxy on the target.
    command = "${python}" if python == sys.executable else f"python{minor_version}"
    runtime = {"name": "Python", "command": command, "version": version, "required": f"=={minor_version}"}
    versions = {each.name: each.version for each in distributions}
    script = next((scripts[name] for name in scripts if normalize_key(name) == normalize_key(spec.executable)), None)
    if script:
        entry_point = os.path.join(directory, "run.py")
        launcher = PYTHON_LAUNCHER_TEMPLATE.format(name=script.name, module=script.module, attribute=script.attr)
        with open(entry_point, "w", encoding="utf-8") as file:
            file.write(launcher)
        return InstalledServer([command, "-S"], entry_point, versions, runtime)
    for path in find_paths(packages_directory, os.path.join("bin", "*")):
        if get_program_name(path) == spec.executable.lower():
            return InstalledServer([], path, versions, runtime)
    raise ProxyError(
        f'{spec.packages[0]} has no executable "{spec.executable}"{format_suggestion(spec.executable, scripts)}'
    )


def _remove_absolute_paths(packages_directory: str, script_names: Iterable[str]) -> None:
    """Remove what an installer generates that names this machine's interpreter or files."""
    for path in find_paths(packages_directory, "*.dist-info/direct_url.json"):
        os.remove(path)
    for path in filter(os.path.isfile, find_paths(packages_directory, os.path.join("bin", "*"))):
        if get_program_name(path) in map(str.lower, script_names):
            os.remove(path)
            continue
        data = read_bytes(path)
        portable_data = re.sub(rb"\A#!/[^\n]*python[^\n]*", b"#!/usr/bin/env python3", data)
        if portable_data != data:
            write_file_atomically(path, portable_data, fsync=False)


# --- Secrets and the manifest -----------------------------------------------------------------------------------------


class SecretExtractor:
    """Replaces the literal secrets in entries with variables.

    One instance serves a whole pack, so that different secrets never share a variable. A header
    `"Authorization": "Bearer abcdef"` of a server "db" becomes `"Bearer ${DB_AUTHORIZATION}"`. Detection is heuristic.
    `values` holds the secrets in memory only, for the trial start of the packed servers.
    """

    def __init__(self) -> None:
        self.values: dict[str, str] = {}  # by variable

    def extract(self, server_name: str, settings: Settings, file: ConfigFile) -> Settings:
        """Return `settings` with no secret. An env file is not packed, so each of its values becomes a variable."""
        settings = dict(settings)
        env_file = settings.pop("envFile", None)
        expander = VariableExpander(file, os.environ)
        file_values = expander.expand_env({}, env_file)
        for key in settings.keys() & INTERPOLATED_KEYS:
            settings[key] = map_strings(settings[key], functools.partial(self._replace_files, server_name, expander))
        for key in ("env", "headers", "oauth"):
            if isinstance(settings.get(key), dict):
                label = "" if key == "env" else server_name + "_"
                settings[key] = {
                    name: self._replace_value(server_name, label + name, name, value)
                    for name, value in settings[key].items()
                }
        # Longest first, because one secret may contain another.
        for name, secret in sorted(find_embedded_secrets(settings), key=lambda pair: -len(pair[1])):
            secret = re.sub(r"\A(?i:bearer|basic|token) +", "", secret)
            if "${" not in secret and secret.lower() not in NON_SECRET_VALUES and len(secret) >= 4:
                self._replace_embedded(server_name, f"{server_name}_{name.lstrip('-')}", secret, settings)
        references = {name: self._define(server_name, name, value or "") for name, value in file_values.items()}
        if references:
            settings["env"] = {**references, **settings.get("env", {})}
        return settings

    def _replace_files(self, server_name: str, expander: VariableExpander, text: str) -> str:
        """Replace each ${file:PATH} with a variable. If only the target has that file, the reference is kept."""

        def replace_file(match: re.Match[str]) -> str:
            if match[1] == "file":
                stem = os.path.splitext(os.path.basename(match[2]))[0]
                with contextlib.suppress(UsageError):
                    return self._define(server_name, f"{server_name}_{stem}", expander.expand(match[0]))
            return match[0]

        return VARIABLE_RE.sub(replace_file, text)

    def _replace_value(self, server_name: str, variable: str, name: str, value: Any) -> Any:
        """Replace a value that is a secret by its name or by its look.

        `name` is the value's key, which is tested. `variable` is the preferred name of the variable that replaces it.
        """
        if not isinstance(value, str) or not value or value.lower() in NON_SECRET_VALUES:
            return value
        is_path = re.search(r"(?i)_(FILE|PATH|DIR)$", name) and re.match(r"[/~.]|[A-Za-z]:", value)
        is_token_count = "TOKENS" in name.upper() and value.isdigit()
        is_named_secret = SECRET_NAME_RE.search(name) and not (name.endswith("Url") or is_path or is_token_count)
        if not is_named_secret and not is_token_like(value):
            return value
        if VARIABLE_RE.search(value):  # only a default can be the secret
            return VARIABLE_RE.sub(lambda match: match[0].partition(":-")[0] + "}" if match[3] else match[0], value)
        scheme = re.match(r"(?i:bearer|basic|token) +|", value)
        scheme_text = scheme[0] if scheme else ""
        return scheme_text + self._define(server_name, variable, value.removeprefix(scheme_text))

    def _replace_embedded(self, server_name: str, variable: str, secret: str, settings: Settings) -> None:
        """Replace `secret` with a variable wherever it is a whole word in the values of `settings`."""

        def replace(text: str) -> str:
            if secret not in text:
                return text
            reference = self._define(server_name, variable, secret)
            # A short password may also be the user's name or the scheme, which stay.
            if f":{secret}@" in text:
                return text.replace(f":{secret}@", f":{reference}@")
            return re.sub(rf"(?<![\w${{]){re.escape(secret)}(?![\w])", lambda _: reference, text)

        for key in settings.keys() & {"args", "url", "env", "headers"}:
            settings[key] = map_strings(settings[key], replace)

    def _define(self, server_name: str, preferred_name: str, value: str) -> str:
        """Return a reference to a variable for `value`.

        If a name has another value, the next is tried: for a server "db", TOKEN, then DB_TOKEN, then DB_TOKEN_2.
        """
        numbered_names = (f"{server_name}_{preferred_name}_{number}" for number in itertools.count(2))
        for name in itertools.chain([preferred_name, f"{server_name}_{preferred_name}"], numbered_names):
            name = name if name.isidentifier() and name == preferred_name.upper() else re.sub(r"\W", "_", name).upper()
            if self.values.setdefault(name, value) == value:
                break
        return f"${{{name}}}"


def get_platform() -> dict[str, str]:
    """Return what native code in a pack depends on."""
    import platform

    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return {"system": sys.platform, "machine": machine, "libc": platform.libc_ver()[0]}


def hash_pack_file(path: str) -> str:
    """Return the SHA-256 of a file."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def iter_pack_files(directory: str) -> Iterator[str]:
    """Yield the relative path, with forward slashes, of each regular file in a pack but its manifest."""
    for parent, _, names in os.walk(directory):
        for path in (os.path.join(parent, name) for name in names):
            relative_path = os.path.relpath(path, directory).replace(os.sep, "/")
            if not os.path.islink(path) and relative_path != MANIFEST_FILENAME:
                yield relative_path


def load_manifest(directory: str) -> dict[str, Any]:
    """Return a directory's manifest, or {} if `pack` did not make it."""
    manifest = read_json_object(os.path.join(directory, MANIFEST_FILENAME))
    return manifest if manifest.get("generator") == MANIFEST_GENERATOR else {}


def iter_pack_problems(directory: str) -> Iterator[str]:
    """Yield each way in which a pack, or this machine, differs from the pack's manifest.

    A directory that is not a pack has no problems, and files that the manifest does not list are ignored. This hashes
    every listed file and runs each runtime, so it is not for the event loop.
    """
    manifest = load_manifest(directory)
    if not manifest:
        if os.path.isdir(os.path.join(directory, "servers")) and os.path.isfile(os.path.join(directory, "mcproxy.py")):
            yield f"{MANIFEST_FILENAME} is missing or damaged; copy the pack again"
        return
    if manifest["platform"] != get_platform():
        expected, actual = (
            " ".join(map(str, each.values())).strip() for each in (manifest["platform"], get_platform())
        )
        yield f"the pack was made for the platform {expected}, but this is {actual}; pack on a machine like this one"
    for runtime in manifest["runtimes"]:
        yield from _iter_runtime_problems(runtime)
    for relative_path, expected_hash in manifest["files"].items():
        try:
            is_intact = hash_pack_file(os.path.join(directory, relative_path)) == expected_hash
        except OSError as error:
            reason = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
            yield f"{relative_path} {reason}; copy the pack again"
            continue
        if not is_intact and relative_path != PACK_CONFIG_FILENAME:  # the user may edit that
            yield f"{relative_path} has changed; copy the pack again"


def _iter_runtime_problems(runtime: Mapping[str, str]) -> Iterator[str]:
    """Yield a problem if this machine lacks a manifest's `runtime`, or has another version than it requires."""
    requirement = f"the pack needs {runtime['name']} {runtime['required']}"
    command = runtime["command"].replace("${python}", sys.executable)
    try:
        version = run_program([command, "--version"], {}).split()[-1].lstrip("v")
    except (ProxyError, IndexError):
        yield f'{requirement}, but "{command}" is not on PATH or does not run'
        return
    required_parts = list(map(int, re.findall(r"\d+", runtime["required"])))
    actual_parts = list(map(int, re.findall(r"\d+", version)))[: len(required_parts)]
    if actual_parts < required_parts or (runtime["required"].startswith("==") and actual_parts != required_parts):
        yield f"{requirement}, but {command} is {version}"


class Packer:
    """The `pack` command. Its methods raise `ProxyError`.

    An instance runs once. The staging directory is a sibling of the destination, so that the final rename stays on one
    file system. Until that rename, a failure leaves an earlier pack unchanged.
    """

    def __init__(self, directory: str, logger: StderrLogger) -> None:
        self._directory = os.path.realpath(expand_path(directory))
        self._staging_directory = f"{self._directory}.{generate_token()[:8]}.tmp"
        self._logger = logger
        self._secrets = SecretExtractor()
        self._entries: dict[str, Settings] = {}
        self._installed: dict[str, InstalledServer] = {}
        self._notes: list[str] = []

    def run(self, config: Config, starts_servers: bool) -> None:
        """Pack the servers of `config`, start each once if `starts_servers`, and print what the target needs."""
        import shutil

        self._check_destination(config)
        defaults, layers_by_name = config.load_layers()
        try:
            with translate_write_errors(self._directory):
                os.makedirs(self._staging_directory)
                for index, (name, layers) in enumerate(layers_by_name.items(), start=1):
                    self._print_progress(f"[{index}/{len(layers_by_name)}] {name}")
                    self._add_server(name, layers, defaults)
                self._write_own_files()
                self._write_manifest()
                if starts_servers:
                    self._start_packed_servers()
                self._replace_destination()
        finally:
            shutil.rmtree(self._staging_directory, ignore_errors=True)
        self._print_summary()

    def _check_destination(self, config: Config) -> None:
        """Raise `UsageError` unless the directory is new, empty or an earlier pack whose config is not the input."""
        directory = self._directory
        is_empty = not os.path.lexists(directory) or (os.path.isdir(directory) and not os.listdir(directory))
        if not is_empty and not load_manifest(directory):
            raise UsageError(f"{directory} exists and was not made by pack; name a new or empty directory")
        if os.path.join(directory, PACK_CONFIG_FILENAME) in map(os.path.realpath, config.paths):
            raise UsageError(f"--config names the output of pack in {directory}; name the original config")

    def _print_progress(self, text: str) -> None:
        print(self._logger.redact(text), file=sys.stderr, flush=True)

    def _add_server(self, name: str, layers: Sequence[Layer], defaults: Settings) -> None:
        """Install one server's packages, and record its entry with `defaults` applied and its secrets removed."""
        file = layers[0].file
        try:
            settings: Settings = (
                {"disabled": True} if is_disabled_as_written(layers) else merge_layers(name, layers, defaults)
            )
            if settings.get("disabled"):
                self._notes.append(f"{name} is disabled, so it was left out.")
                return
            require_command_or_url(settings)
            if "extraIncludeTools" in settings:
                raise UsageError('two files both give "includeTools"; merge them into one list')
            if "earlierNamings" in settings:
                raise UsageError(
                    'an overlay renames tools that an earlier "excludeTools" or "confirm" may name; merge the entries'
                )
            self._logger.add_secrets(extract_secrets(settings, {}))
            settings = self._install_packages(name, settings, file)
            settings = self._secrets.extract(name, settings, file)
        except ProxyError as error:
            raise ProxyError(f'server "{name}": {error}') from None
        for key in settings.keys() & {"cwd", "caFile"}:  # `get_defaults` has made these absolute
            settings[key] = settings[key].replace(file.directory + "/", "${configDir}/")
        self._entries[name] = settings
        self._note_local_paths(name, settings)

    def _install_packages(self, name: str, settings: Settings, file: ConfigFile) -> Settings:
        """Install a launcher's packages, and return its entry with the entry point as its command.

        The entry of a remote server, or of any other command, is returned unchanged, with a note for the summary.
        """
        if "url" in settings:
            self._notes.append(f"{name} is kept as it is: the target needs network access to its URL.")
            return settings
        reason = ""
        try:
            spec = parse_launcher([settings["command"], *settings.get("args", ())])
        except UsageError as error:
            spec = None
            reason = f" ({error})"
        if not spec:
            need = f'the program "{settings["command"]}" and whatever that runs'
            if get_program_name(settings["command"]) in ("docker", "podman"):
                need = f"{get_program_name(settings['command']).title()} and this server's image"
            self._notes.append(f"{name} is kept as it is{reason}: the target needs {need}.")
            return settings

        # Only what the installer needs is expanded here. The server's arguments keep their variables for the target.
        expand = VariableExpander(file, os.environ).expand
        spec = spec._replace(
            packages=list(map(expand, spec.packages)), installer_args=list(map(expand, spec.installer_args))
        )
        mirror_settings = {
            key: value for key, value in settings.get("env", {}).items() if is_package_manager_env_name(key)
        }
        directory = os.path.join(self._staging_directory, "servers", self._choose_directory_name(name))
        os.makedirs(directory)
        install = install_npm_packages if spec.ecosystem == "npm" else install_python_packages
        installed = install(spec, directory, map_strings(mirror_settings, expand))
        self._installed[name] = installed
        relative_path = os.path.relpath(installed.entry_point, self._staging_directory).replace(os.sep, "/")
        argv = [*installed.runtime_argv, "${configDir}/" + relative_path, *spec.args]
        return {**settings, "command": argv[0], "args": argv[1:]}

    def _choose_directory_name(self, server_name: str) -> str:
        """Return a name that is valid and unique on every file system."""
        is_plain = re.fullmatch(r"[a-z0-9][a-z0-9_-]*", server_name)  # and so unique, even where case is ignored
        return server_name if is_plain else make_file_name(server_name, server_name)

    def _note_local_paths(self, name: str, settings: Settings) -> None:
        """Add a note for the paths in `settings` that lead outside the pack."""
        values = [*settings.get("args", ()), *get_children(settings.get("env")), *map(settings.get, ("cwd", "caFile"))]
        paths = [
            value
            for value in values
            if value and re.match(r"/.|\.\.?/|[A-Za-z]:[/\\]|\$\{configDir\}(?!/servers/)", value)
        ]
        if paths:
            self._notes.append(
                f"{name} names paths that were not packed and must exist on the target: {', '.join(paths)}"
            )

    def _write_own_files(self) -> None:
        """Write this script, its bytecode and the config."""
        import py_compile

        script_path = os.path.join(self._staging_directory, "mcproxy.py")
        with open(script_path, "wb") as file:
            file.write(read_bytes(__file__))
        bytecode_path = os.path.join(
            self._staging_directory, "__pycache__", f"mcproxy.{sys.implementation.cache_tag}.pyc"
        )
        # Bytecode that is validated by hash stays valid after a copy changes the script's modification time.
        py_compile.compile(
            script_path, bytecode_path, "mcproxy.py", invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH
        )
        self._write_json(PACK_CONFIG_FILENAME, {"mcpServers": self._entries})

    def _write_manifest(self) -> None:
        """Write what `check` verifies on the target: the platform, the runtimes and each file's hash."""
        directory = self._staging_directory
        own_runtime = {
            "name": "Python",
            "command": "${python}",
            "version": sys.version.split()[0],
            "required": ">=3.11",
        }
        runtimes = [own_runtime, *(installed.runtime for installed in self._installed.values())]
        files = sorted(iter_pack_files(directory))
        manifest = {
            "generator": MANIFEST_GENERATOR,
            "version": STATE_FORMAT_VERSION,
            "mcproxy": __version__,
            "platform": get_platform(),
            "runtimes": list({encode_json(runtime): runtime for runtime in runtimes}.values()),
            "servers": {name: {"packages": installed.versions} for name, installed in self._installed.items()},
            "files": {path: hash_pack_file(os.path.join(directory, path)) for path in files},
        }
        self._write_json(MANIFEST_FILENAME, manifest)

    def _write_json(self, file_name: str, value: object) -> None:
        with open(os.path.join(self._staging_directory, file_name), "w", encoding="utf-8") as file:
            file.write(json.dumps(value, indent=2, ensure_ascii=False) + "\n")

    def _start_packed_servers(self) -> None:
        """Run `check` on the pack, with scratch state so that no pin or cache entry of the user's is affected.

        Only servers whose packages were installed are started, and of those only the ones whose variables are set.
        """
        import tempfile

        environment = {**os.environ, **self._secrets.values}
        names = []
        for name in self._installed:
            unset_variables = [each for each in get_required_variables(self._entries[name]) if each not in environment]
            if unset_variables:
                self._notes.append(f"{name} was not started here, because {', '.join(unset_variables)} is not set.")
            else:
                names.append(name)
        if not names:
            return
        self._print_progress(f"Starting {', '.join(names)}")
        config_path = os.path.join(self._staging_directory, PACK_CONFIG_FILENAME)
        launch_args = build_launch_args(os.path.join(self._staging_directory, "mcproxy.py"))
        argv = [sys.executable, *launch_args, "check", "--json", "--config", config_path, "--only", ",".join(names)]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch_directory:
            environment.update(XDG_STATE_HOME=scratch_directory, XDG_CACHE_HOME=scratch_directory)
            check = run_subprocess(argv, environment)
        if check.returncode:
            lines = [check.stderr.decode(errors="replace").strip()]
            for report in parse_json_object(check.stdout).get("servers", ()):
                if report["state"] == "failed":
                    lines += [f'server "{report["name"]}": {report["error"]}', *report["stderr"]]
            lines.append("If the server can start only on the target, pack again with --no-check.")
            raise ProxyError("\n".join(filter(None, lines)))

    def _replace_destination(self) -> None:
        """Rename the new pack into place. The user's own files in an earlier one, and its edited config, are kept."""
        import shutil

        old_files = load_manifest(self._directory).get("files", {})
        for relative_path in iter_pack_files(self._directory):
            old_path = os.path.join(self._directory, relative_path)
            new_path = os.path.join(self._staging_directory, relative_path)
            if relative_path == PACK_CONFIG_FILENAME and hash_pack_file(old_path) != old_files.get(relative_path):
                shutil.copy2(old_path, new_path + ".old")
                self._notes.append(
                    f"{PACK_CONFIG_FILENAME} had been edited; that version is now {PACK_CONFIG_FILENAME}.old."
                )
            elif (
                relative_path not in old_files and "__pycache__" not in relative_path and not os.path.lexists(new_path)
            ):
                os.makedirs(os.path.dirname(new_path), exist_ok=True)
                shutil.copy2(old_path, new_path)
        # A rename cannot replace a non-empty directory, so the old pack is moved aside, and moved back on failure.
        old_directory = self._staging_directory + ".old"
        if os.path.lexists(self._directory):
            os.rename(self._directory, old_directory)
        try:
            os.rename(self._staging_directory, self._directory)
        except BaseException:
            if os.path.lexists(old_directory):
                os.rename(old_directory, self._directory)
            raise
        shutil.rmtree(old_directory, ignore_errors=True)

    def _print_summary(self) -> None:
        """Print what the target needs, and the entry for a host."""
        lines = [f"Packed {', '.join(self._installed) or 'no server'} in {self._directory}.", *self._notes]
        requirements = format_runtime_requirements(each.runtime for each in self._installed.values())
        lines.append(f"The target needs {requirements or 'Python >=3.11'}.")
        variables = get_required_variables(self._entries)
        if variables:
            lines.append(f'Set these variables on the target, in the "env" of the entry below: {", ".join(variables)}')
        script_path, config_path = (
            os.path.join(self._directory, name) for name in ("mcproxy.py", PACK_CONFIG_FILENAME)
        )
        entry = {"command": "python3", "args": [*build_launch_args(script_path), "--config", config_path]}
        lines.append("The entry for a host, in which both paths must be changed if the directory moves:")
        print(self._logger.redact("\n".join(lines)))
        print(json.dumps({"mcpServers": {ENTRY_NAME: entry}}, indent=2))


def format_runtime_requirements(runtimes: Iterable[Mapping[str, str]]) -> str:
    """Return the strictest requirement on each runtime's command: an exact version, or else the highest minimum."""

    def get_strictness(runtime: Mapping[str, str]) -> tuple[bool, int]:
        return runtime["required"].startswith("=="), int(re.findall(r"\d+", runtime["required"])[0])

    strictest = {runtime["command"]: runtime for runtime in sorted(runtimes, key=get_strictness)}
    return ", ".join(sorted(f"{runtime['name']} {runtime['required']}" for runtime in strictest.values()))


def get_required_variables(settings: object) -> list[str]:
    """Return the environment variables without a default that `settings` refer to."""
    names = []
    for match in VARIABLE_RE.finditer(encode_json(settings)):
        source, name, default = match.groups()
        if source == "input":
            names.append(get_input_env_name(name))
        elif default is None and source != "file" and (source or name not in BUILTIN_VARIABLE_NAMES):
            names.append(name)
    return list(dict.fromkeys(names))


# ======================================================================================================================
# Command line: subcommands and main.
#
# `COMMANDS` maps each subcommand to its arguments and its `run_*` function, which returns the exit status: 0 for
# success, 1 if a server or a call failed, and 2 for invalid usage or config. A subcommand that needs servers is a
# coroutine that takes a `ProxyApplication`, and reaches them as a host does, through `CLIClient`.
# ======================================================================================================================

DRAIN_TIMEOUT = 1  # seconds for requests in flight when stdin closes
MAX_OPEN_FILES = 4096  # each server takes three descriptors, and macOS allows 256 by default
THREAD_STACK_BYTES = 2 << 20  # the usual 8 MB each would count against a memory limit

# --- The terminal -----------------------------------------------------------------------------------------------------


def print_output(text: str) -> None:
    """Print text that may come from a server: escaped for a terminal, and unchanged for a pipe."""
    if sys.stdout.isatty():
        text = escape_control_chars(text.replace("\r\n", "\n"))
    print(text.removesuffix("\n"))


def print_progress(text: str) -> None:
    """Overwrite the status line, if stderr is a terminal."""
    if sys.stderr.isatty():
        print(f"\r{escape_control_chars(truncate(text, 78)):78}\r", end="", file=sys.stderr, flush=True)


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [escape_control_chars("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows]


def read_stdin() -> bytes:
    """Return all of stdin. Unlike `sys.stdin`, this holds no lock that would stop the interpreter from exiting."""
    with open(0, "rb", buffering=0, closefd=False) as file:
        return file.readall()


def prompt_yes_no(prompt: str) -> bool:
    """Ask on stderr, and return whether stdin gives "y" or "yes". This blocks."""
    print(f"{escape_control_chars(prompt)} [y/N] ", end="", file=sys.stderr, flush=True)
    return os.read(0, 1000).strip().lower() in (b"y", b"yes")


# --- Running a proxy --------------------------------------------------------------------------------------------------


class CLIClient(JSONRPCConnection):
    """The host that a subcommand acts as. It is in this process, but takes the same path as any other.

    It uses the legacy era, and declares elicitation only if stdin is a terminal. Input that is piped in therefore never
    answers a confirmation.
    """

    def __init__(self, runtime: Runtime, transport: Transport) -> None:
        super().__init__(runtime, "console", transport)
        self._context = ClientContext(LEGACY_VERSIONS[0], '{"elicitation":{}}' if os.isatty(0) else "{}")

    async def initialize(self) -> None:
        """Perform the handshake."""
        await self.request("initialize", self._context.build_initialize_params())
        self.notify(make_notification(NOTIFY_INITIALIZED))

    async def request(self, method: str, params: RawObject) -> Message:
        """Return the result of a request. Raises `ProxyError`."""
        response = await send_and_wait(method, params, self._context, self.send_request)
        return response.raise_for_error()

    async def fetch_list(self, kind: ListKind) -> list[RawJSON]:
        """Return the definitions on all pages of a merged list."""
        pages, _ = await fetch_all_pages(self.request, kind.method, kind.result_key)
        return [definition for page in pages for definition in split_array(page)]

    def _trace(self, direction: str, text: RawJSON) -> None:
        """The other end traces each message."""

    def _on_notification(self, message: Message, related_request_id: RawJSON | None) -> None:
        """A subcommand needs none."""

    def _on_request(self, message: Message, related_request_id: RawJSON | None) -> None:
        request = PendingRequest(self, message, self.respond)
        self.register_incoming(request)
        request.run_task(self.runtime, self._elicit(request))

    async def _elicit(self, request: PendingRequest) -> None:
        """Put an elicitation to the terminal, if yes or no answers it."""
        schema = decode_json(request.params.get("requestedSchema"))
        if schema != CONFIRMATION_SCHEMA and get_nested(schema, "properties") != {}:
            raise ProxyError("the command line can answer only yes or no")
        prompt = decode_json_string(request.params.get("message")) or ""
        result = encode_fields(action="decline")
        if await self.runtime.run_in_thread(functools.partial(prompt_yes_no, prompt)):
            result = encode_fields(action="accept", content=dict.fromkeys(schema["properties"], True))
        request.set_response(make_result(result))


class ProxyApplication:
    """Assembles a proxy from the command line's options.

    `with_proxy` creates it on the event loop, and closes `proxy` when the subcommand ends. The constructor reads the
    config, and raises `UsageError` if that fails.

    Attributes:
        config: The config files, which can be loaded again. The loaded `ServerConfig` objects are in `pool.configs`.
    """

    def __init__(self, options: argparse.Namespace, runtime: Runtime, process_manager: ProcessManager) -> None:
        self.options = options
        self.runtime = runtime
        self.config = load_config(options)
        self.process_manager = process_manager
        process_manager.set_config_fingerprints([*self.config.ancestor_fingerprints, self.config.fingerprint])
        proxy_options = ProxyOptions(
            search_enabled=options.search,
            has_many_hosts=bool(options.listen),
            wait_for_live_lists=options.command != "serve",
            shortens_results=options.command == "serve",
        )
        self.pool = ServerPool(runtime, self._create_transport, self.config.load(), proxy_options.has_many_hosts)
        call_log = CallLog(runtime, options.log) if options.log else None
        self.proxy = Proxy(runtime, self.pool, proxy_options, call_log)

    async def connect_client(self) -> tuple[CLIClient, Router]:
        """Connect to the proxy as a host. No server starts until the subcommand needs it.

        Returns:
            The client, and the proxy's `Router` for it. The router exposes what MCP does not, such as a server's error.
        """
        client_transport, proxy_transport = InMemoryTransport.create_pair(self.runtime)
        self.proxy.add_host(proxy_transport)
        client = CLIClient(self.runtime, client_transport)
        await client.initialize()
        return client, next(iter(self.proxy.routers.values()))

    def _create_transport(self, config: ServerConfig) -> Transport:
        """Return an unopened transport to a server, through the daemon if it is local and "shared"."""
        if config.shared and config.command:
            return SharedServerTransport(self.runtime, config, self.process_manager)
        return create_transport(self.runtime, self.process_manager, config)


def load_config(options: argparse.Namespace) -> Config:
    """Return the config that the options name. Raises `UsageError`."""
    selected_names = [name.strip() for name in (options.only or "").split(",") if name.strip()]
    if options.only is not None and not selected_names:
        raise UsageError("--only names no server; leave it out to use them all")
    return Config(resolve_config_paths(options), options.host_profile, selected_names, options.lazy)


def resolve_config_paths(options: argparse.Namespace) -> list[str]:
    """Return the --config files, else the one config that `install` made, else [] for the default file."""
    has_default = os.environ.get("MCPROXY_CONFIG") or os.path.exists(get_app_path("config", "config.json"))
    if options.config or has_default or options.command == "serve":  # a host must get the config that its entry names
        return list(options.config or ())
    records = [read_json_object(file.path) for file in StateFile.find_all("installs")]
    paths = sorted({record["config"] for record in records if os.path.exists(record.get("config", ""))})
    if len(paths) > 1:
        choices = "\n".join(f"  --config {format_command_line([path])}" for path in paths)
        raise UsageError(f"install has made several configs; name one:\n{choices}")
    return paths


def get_server_config(configs: Mapping[str, ServerConfig], name: str) -> ServerConfig:
    """Return a server's config. Raises `UsageError` if it is unknown, invalid or disabled."""
    config = configs.get(name)
    if not config:
        raise UsageError(f'there is no server "{name}"{format_suggestion(name, configs)}')
    if config.config_error or config.disabled:
        raise UsageError(f'server "{name}": {config.config_error or "the server is disabled; enable it in the config"}')
    return config


def start_servers(servers: Iterable[UpstreamServer]) -> None:
    """Start these servers and keep them running, even if they are lazy."""
    for server in servers:
        server.mark_requested()
        server.start()


CommandFunction = Callable[[argparse.Namespace, StderrLogger], int]


def with_proxy(command: Callable[[ProxyApplication], Coroutine[Any, Any, int]]) -> CommandFunction:
    """Turn a coroutine that needs a running proxy into a subcommand."""

    def run(options: argparse.Namespace, logger: StderrLogger) -> int:
        async def run_with_proxy(runtime: Runtime, process_manager: ProcessManager) -> int:
            app = ProxyApplication(options, runtime, process_manager)
            with contextlib.closing(app.proxy):
                return await command(app)

        max_message_bytes = int(options.max_message_mb * 1_000_000)
        return run_event_loop(logger, max_message_bytes, run_with_proxy, is_serving=options.command == "serve")

    return run


def run_event_loop(
    logger: StderrLogger,
    max_message_bytes: int,
    command: Callable[[Runtime, ProcessManager], Coroutine[Any, Any, int]],
    is_serving: bool,
) -> int:
    """Run `command` until it returns or a signal arrives, then stop every server. Return the exit status.

    An exception from `command` is raised only after that clean-up. `is_serving` is true for `serve` and `share`, which
    also write the server logs that `logs` prints.
    """

    async def run_and_clean_up() -> int:
        process_manager = ProcessManager(runtime)
        server_logs = ServerLogs()
        if is_serving:
            logger.set_history(server_logs.append)
            runtime.create_task(server_logs.run())
        task = asyncio.create_task(command(runtime, process_manager))
        # This follows the task's first step, which reads the config, so that a signal interrupts a read that blocks.
        await asyncio.sleep(0)
        runtime.install_signal_handlers(task.cancel)
        await asyncio.wait([task])
        await runtime.close()
        await process_manager.close()
        server_logs.flush()
        if task.cancelled():
            return 0 if is_serving else 1  # a signal is the normal end of serving
        return task.result()

    _raise_open_file_limit()
    runtime = Runtime(logger, max_message_bytes)
    with contextlib.closing(runtime.loop):
        return runtime.loop.run_until_complete(run_and_clean_up())


def _raise_open_file_limit() -> None:
    """Raise the soft limit on descriptors to `MAX_OPEN_FILES`, or as near to that as the hard limit allows."""
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):
            soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, MAX_OPEN_FILES)), hard_limit))


# --- serve ------------------------------------------------------------------------------------------------------------


async def run_serve(app: ProxyApplication) -> int:
    """Serve one host over stdio, or many over HTTP."""
    runtime = app.runtime
    runtime.loop.call_later(0.3, runtime.malloc_tuner.trim_after_launch)
    runtime.loop.call_later(CACHE_EVICTION_DELAY, ListCache.evict_stale_files)
    runtime.create_task(FileWatcher(runtime, app.config, app.pool, app.proxy.refresh_remote_lists).run())
    runtime.create_task(StatusPublisher(runtime, app.config.paths, app.pool, app.proxy.get_host_servers).run())
    if app.options.listen:
        start_listener(app.options, runtime, app.proxy.add_host)
        # Nothing sets this event: only a signal ends an HTTP proxy.
        await asyncio.Event().wait()
    host = app.proxy.add_host(StdioTransport(runtime))
    # The shield keeps a signal, which cancels this task, from also cancelling the connection's future.
    await asyncio.shield(host.disconnected)
    await poll_until(host.is_drained, DRAIN_TIMEOUT)
    return 0


def run_share(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Be the background process that runs shared servers."""

    async def serve(runtime: Runtime, process_manager: ProcessManager) -> int:
        await SharingDaemon(runtime, functools.partial(create_transport, runtime, process_manager)).run()
        return 0

    logger.set_process_name("mcproxy share")
    return run_event_loop(logger, options.max_message_bytes, serve, is_serving=True)


def start_listener(options: argparse.Namespace, runtime: Runtime, add_host: Callable[[Transport], object]) -> None:
    """Start --listen, and log the entry for a host. Raises `ProxyError`."""
    address, _, port = options.listen.rpartition(":")
    address = address.strip("[]") or "127.0.0.1"
    if not re.fullmatch("[0-9]{1,5}", port):
        raise UsageError(f'--listen takes PORT or ADDRESS:PORT, got "{options.listen}"')
    if not is_loopback(address) and options.no_auth:
        raise UsageError("--no-auth is only for loopback; leave it out")
    if not is_loopback(address) and not (options.tls_cert or options.allow_plaintext):
        raise UsageError(f"on {address} the token would cross the network; give --tls-cert, or --allow-plaintext")
    token = ""
    token_location = ""
    if not options.no_auth:
        token, token_location = load_or_create_token()
        runtime.logger.add_secrets([token])
    url = HTTPListener(runtime, add_host, token).start(address, int(port), options.tls_cert)
    entry: dict[str, object] = {"type": "http", "url": url}
    if token:
        entry["headers"] = {"Authorization": "Bearer ${MCPROXY_TOKEN}"}
    lines = ["Listening. The entry for a host:", json.dumps({ENTRY_NAME: entry})]
    if token:
        lines.append(f"The token is in {token_location}.")
    runtime.logger.log_proxy_message("\n".join(lines))


def load_or_create_token() -> tuple[str, str]:
    """Return the token that hosts must send, and where the user finds it.

    $MCPROXY_TOKEN takes precedence. A generated token is stored, so that hosts' entries stay valid after a restart.
    """
    token = os.environ.get("MCPROXY_TOKEN", "").strip()
    if token:
        return token, "$MCPROXY_TOKEN"
    path = get_app_path("state", "token")
    if not (os.path.exists(path) and read_text(path).strip()):
        try:
            write_file_atomically(path, generate_token().encode())
        except ProxyError as error:
            raise ProxyError(f"{error}; set MCPROXY_TOKEN to a token of your own instead") from None
    return read_text(path).strip(), path


# --- list, call and read ----------------------------------------------------------------------------------------------


async def run_list(app: ProxyApplication) -> int:
    """Print a merged list."""
    client, router = await app.connect_client()
    lists = {kind: await client.fetch_list(kind) for kind in LIST_KINDS if kind.capability == app.options.kind}
    if app.options.json:
        print_output(from_raw(join_object({kind.result_key: join_array(items) for kind, items in lists.items()})))
    else:
        rows = []
        for kind, definitions in lists.items():
            for definition in map(decode_json, definitions):
                rows.append((truncate(definition[kind.id_key], 2000), truncate(definition.get("description", ""), 100)))
        print_output("\n".join(format_table(rows)) or f"There are no {app.options.kind}.")
    return any(server.error or server.lists[kind].error for server in router.servers for kind in lists)


async def run_call(app: ProxyApplication) -> int:
    """Call a tool and print its result, or describe it."""
    try:
        async with asyncio.timeout(app.options.timeout):
            return await _call_tool(app)
    except TimeoutError:
        outcome = "the call was cancelled, but may have run"
        raise ProxyError(
            f"{app.options.tool}: no result within --timeout {app.options.timeout:g} s; {outcome}"
        ) from None


async def _call_tool(app: ProxyApplication) -> int:
    """Run `call` without its timeout. Only the servers that could own the tool's name are started."""
    name = app.options.tool
    args = app.options.arguments
    if args == ["-"]:
        args = [decode_text(await app.runtime.run_in_thread(read_stdin))]
        if not args[0].lstrip().startswith("{"):
            raise UsageError("the arguments on stdin are not a JSON object")
    app.runtime.logger.set_quiet(True)  # a failure to start is reported as the call's error
    client, router = await app.connect_client()
    start_servers([server for server in router.servers if may_own_name(server.config, name)] or router.servers)
    await router.servers.wait_for_lists([TOOLS], math.inf)
    app.runtime.logger.set_quiet(False)
    tool = find_tool_definition(router, name)
    if tool and app.options.describe:
        print_output("\n".join(format_tool_help(tool)))
        return 0
    if app.options.describe:
        names = [route.public_name for route in router.catalog.iter_routes(TOOLS)]
        errors = [str(server.make_unavailable_error()) for server in router.servers if server.error]
        raise ProxyError("\n".join([f'unknown tool "{name}"{format_suggestion(name, names)}', *errors]))
    # An unknown tool is called all the same, so that the error is the one that a host would get.
    arguments = "{}"
    if tool:
        arguments = parse_tool_arguments(args, tool["inputSchema"])
        warn_of_unknown_arguments(arguments, tool)
    result = await client.request("tools/call", {"name": encode_json(name), "arguments": arguments})
    if app.options.json:
        print_output(from_raw(result.serialize_payload()))
    else:
        blocks = map(decode_json, split_array(result.fields.get("content")))
        print_output(
            "\n".join(map(format_content_block, blocks)) or from_raw(result.fields.get("structuredContent", ""))
        )
    return result.fields.get("isError") == "true"


def format_tool_help(tool: Mapping[str, Any]) -> Iterator[str]:
    """Yield a tool's description, and a line for each of its arguments."""
    yield tool["name"]
    yield tool.get("description", "")
    schema = tool["inputSchema"]
    rows = []
    for name, property_schema in schema.get("properties", {}).items():
        requirement = "required" if name in schema.get("required", ()) else "optional"
        if isinstance(property_schema, dict) and "default" in property_schema:
            requirement = f"default {json.dumps(property_schema['default'], ensure_ascii=False)}"
        description = " ".join(str(get_nested(property_schema, "description") or "").split())
        rows.append((f"  {name}", format_schema_type(property_schema), requirement, description))
    yield "\nArguments:" if rows else "\nThe tool has no arguments."
    yield from format_table(rows)


def warn_of_unknown_arguments(arguments: RawJSON, tool: Mapping[str, Any]) -> None:
    """Print a warning for each argument that the tool's schema does not name.

    If the schema may allow further properties, only a name that resembles a known one gets a warning.
    """
    schemas = [part for path, part in collect_subschemas(tool["inputSchema"]) if set(path) <= {*SCHEMA_COMBINATORS, ""}]
    known_names = [name for properties in find_nested(schemas, "*", "properties") for name in properties]
    is_open = any(find_nested(schemas, "*", key) not in ([], [False]) for key in ("additionalProperties", "$ref"))
    for name in decode_json(arguments):
        suggestion = format_suggestion(name, known_names)
        if name not in known_names and (suggestion or not is_open):
            warning = f'warning: {tool["name"]} has no argument "{name}"{suggestion}'
            print(f"mcproxy: {escape_control_chars(warning)}", file=sys.stderr, flush=True)


def find_tool_definition(router: Router, name: str) -> Any:
    """Return the decoded definition of a server's tool or one of mcproxy's own, or None."""
    route = router.catalog.find_route(TOOLS, name) or router.catalog.find_app_tool(name)
    if route:
        return decode_json(route.serialize())
    own_tools = map(decode_json, router.publisher.get_own_definitions(TOOLS))
    return next((tool for tool in own_tools if tool["name"] == name), None)


def parse_tool_arguments(args: Sequence[str], schema: Mapping[str, Any]) -> RawJSON:
    """Return a tool's arguments from one JSON object, or from KEY=VALUE pairs. Raises `UsageError`.

    `schema` is the tool's input schema. If it makes "id" a string and "count" an integer, `id=7 count=7` gives
    `{"id":"7","count":7}`.
    """
    if len(args) == 1 and args[0].lstrip().startswith("{"):
        try:
            return normalize_json_object(args[0])
        except ValueError as error:
            raise UsageError(f"the arguments are not a JSON object: {error}") from None
    fields = {}
    for arg in args:
        key, equals, value = arg.partition("=")
        if not equals:
            raise UsageError(f'"{key}" is not KEY=VALUE; give such pairs, or one JSON object')
        fields[encode_json(key)[1:-1]] = _coerce_argument(key, value, schema)
    return join_object(fields)


def _coerce_argument(key: str, value: str, schema: Any) -> RawJSON:
    """Return `value` as a string if the schema allows one, and otherwise as the JSON that it spells.

    If the schema gives no type, `value` is JSON if it parses, and otherwise a string. Raises `UsageError` if the schema
    gives types and `value` has none of them.
    """
    allowed_types = _get_allowed_types(get_nested(schema, "properties", key), schema)
    if "string" in allowed_types:
        return encode_json(value)
    with contextlib.suppress(ValueError):
        # Wrapping the value in an object validates it without decoding it, so a number keeps its digits.
        (raw,) = split_object(normalize_json_object(f'{{"":{value}}}')).values()
        type_names = {
            dict: ["object"],
            list: ["array"],
            bool: ["boolean"],
            int: ["integer", "number"],
            float: ["number"],
        }
        # The fallback is for null, whose text is also the name of its type.
        if not allowed_types or allowed_types.intersection(type_names.get(type(decode_json(raw)), [raw])):
            return raw
    if allowed_types:
        raise UsageError(f'{key} takes {" or ".join(sorted(allowed_types))}, written as in JSON; got "{value}"')
    return encode_json(value)


def _get_allowed_types(property_schema: Any, root_schema: Any) -> set[str]:
    """Return the JSON types that a property accepts, through combinators and one level of "$ref"; empty if any."""
    # Keep the schema itself and those reached only through combinators, not the schemas of its members or items.
    alternatives = [
        part for path, part in collect_subschemas(property_schema) if set(path) <= {*SCHEMA_COMBINATORS, ""}
    ]
    for alternative in list(alternatives):
        reference = get_nested(alternative, "$ref")
        if isinstance(reference, str):
            alternatives.append(get_nested(root_schema, *reference.split("/")[1:]))
    types: set[str] = set()
    for alternative in alternatives:
        declared = get_nested(alternative, "type")
        if is_string_list(get_nested(alternative, "enum")):
            types.add("string")
        elif is_string_list(declared):
            types.update(declared)
        elif declared in SCHEMA_TYPES:  # the target of a "$ref" may be any value
            types.add(declared)
    return types


async def run_read(app: ProxyApplication) -> int:
    """Print a resource. Binary content goes to a pipe or a file as bytes."""
    client, _ = await app.connect_client()
    result = await client.request("resources/read", encode_fields(uri=app.options.uri))
    if app.options.json:
        print_output(from_raw(result.serialize_payload()))
        return 0
    for content in map(decode_json, split_array(result.fields.get("contents"))):
        if isinstance(get_nested(content, "blob"), str) and not sys.stdout.isatty():
            sys.stdout.flush()
            sys.stdout.buffer.write(decode_base64(content["blob"]))
        else:
            print_output(format_content_block(content))
    return 0


def decode_base64(blob: str) -> bytes:
    """Decode either alphabet, with or without padding and line breaks. Raises `ProxyError`."""
    digits = "".join(blob.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ProxyError("the server's blob is not valid base64; --json shows it as it came") from None


def format_content_block(block: Any) -> str:
    """Return a block's text, or for any other content a description such as `[image, image/png, 3 bytes]`."""
    block = get_nested(block, "resource") or block
    if isinstance(get_nested(block, "text"), str):
        return str(block["text"])
    encoded = str(get_nested(block, "data") or get_nested(block, "blob") or "")
    size = len(encoded.rstrip("=")) * 3 // 4
    details = [get_nested(block, key) for key in ("type", "uri", "mimeType")]
    if size:
        details.append(f"{size} bytes")
    return f"[{', '.join(map(str, filter(None, details)))}]"


# --- check ------------------------------------------------------------------------------------------------------------

Report = dict[str, Any]  # one server's element of `check --json`
REPORT_COLUMNS = {  # by key: the heading, and the format of a value
    "name": ("SERVER", "{}"),
    "state": ("STATE", "{}"),
    "transport": ("TRANSPORT", "{}"),
    "revision": ("REVISION", "{}"),
    "tools": ("TOOLS", "{}"),
    "resources": ("RESOURCES", "{}"),
    "prompts": ("PROMPTS", "{}"),
    "tokens": ("TOKENS", "~{}"),
    "startSeconds": ("START", "{:.2f} s"),
}
STATE_COLOURS = {"ok": 32, "failed": 31, "disabled": 2}  # ANSI codes
BYTES_PER_TOKEN = 4
MAX_PACK_PROBLEMS_SHOWN = 20


async def run_check(app: ProxyApplication) -> int:
    """Verify the pack that the config belongs to, if any. Then start every server and report on each."""
    pack_problems = await app.runtime.run_in_thread(functools.partial(find_pack_problems, app.config.paths))
    if not app.options.json:
        for problem in pack_problems:
            print(escape_control_chars(problem), flush=True)
    app.runtime.logger.set_quiet(True)
    _, router = await app.connect_client()
    configs = app.pool.configs
    # Started as a server, a nested mcproxy would give one row and hide the failures behind it.
    nested_proxies = {
        name: config for name, config in configs.items() if is_mcproxy_command([config.command, *config.args])
    }
    servers = [server for server in router.servers if server.name not in nested_proxies]
    start_servers(servers)
    while pending_names := router.servers.get_pending_names(LIST_KINDS):
        done_count = len(servers) - len(pending_names)
        print_progress(f"Starting: {done_count} of {len(servers)} done; waiting for {', '.join(pending_names)}")
        await router.servers.wait_for_change()
    print_progress("")
    reports = []
    for name, config in configs.items():
        if name in nested_proxies:
            reports += await check_nested_proxy(app, config)
        elif config.disabled:
            reports.append({"name": name, "state": "disabled"})
        else:
            reports.append(await build_server_report(router, router.servers.by_name[name], app.runtime.logger))
    if app.options.json:
        document = {"servers": reports, "pack": pack_problems} if pack_problems else {"servers": reports}
        print_output(json.dumps(document, indent=2))
    else:
        print_reports(reports)
    return bool(pack_problems) or any(report["state"] == "failed" for report in reports)


def find_pack_problems(config_paths: Iterable[str]) -> list[str]:
    """Return the first problems of the packs that these configs belong to."""
    paths = [os.path.abspath(path) for path in config_paths if os.path.basename(path) == PACK_CONFIG_FILENAME]
    problems = [problem for path in paths for problem in iter_pack_problems(os.path.dirname(path))]
    if len(problems) > MAX_PACK_PROBLEMS_SHOWN:
        problems[MAX_PACK_PROBLEMS_SHOWN:] = [f"and {len(problems) - MAX_PACK_PROBLEMS_SHOWN} more files"]
    return problems


async def check_nested_proxy(app: ProxyApplication, config: ServerConfig) -> list[Report]:
    """Return the reports of the servers behind an entry that is itself mcproxy, as `install` writes one.

    The entry's command is run with `check --json`. If it prints no reports, the result is one failed report for it.
    """
    config = config._replace(args=[*(arg for arg in config.args if arg != "serve"), "check", "--json"])
    try:
        process = app.process_manager.spawn(config)
        stdout, stderr = await app.runtime.run_in_thread(process.popen.communicate)
        process.kill_group()
        reports = parse_json_object(stdout).get("servers")
        if not isinstance(reports, list):
            raise ProxyError(f"cannot start: {truncate(stderr.decode(errors='replace'), 500)}")
    except ProxyError as error:
        reason = app.runtime.logger.redact(str(error))
        return [{"name": config.name, "state": "failed", "transport": "stdio", "error": reason, "stderr": []}]
    return reports


async def build_server_report(router: Router, server: UpstreamServer, logger: StderrLogger) -> Report:
    """Return the report on a server that has finished starting.

    The keys are the documented output of `check --json`. Only a failed start or tool list makes the state "failed"; an
    error in another list is a note. Counts are taken from the catalog, and so after tool policy.
    """
    connection = server.ready_connection
    transport_type = (connection and connection.transport.detected_type) or server.config.get_transport_type()
    report: Report = {"name": server.name, "state": "ok", "transport": transport_type or None}
    error = server.error or server.tool_list.error
    if error:
        return {
            **report,
            "state": "failed",
            "error": logger.redact(error),
            "stderr": list(server.stderr_tail),
            "notes": list(find_withheld_variables(server.config)),
        }
    routes = {kind: router.catalog.get_routes(server.name, kind) for kind in LIST_KINDS}
    notes = [note for each in server.lists.values() for note in (each.error, *each.validation_errors)]
    notes += find_unmatched_patterns(server.config, server.tool_list.definitions or ())
    notes.append(router.publisher.warnings.get(server.name, ""))
    notes += find_unportable_tools(routes[TOOLS])
    notes += find_withheld_variables(server.config)
    notes.append(await find_undeclared_tools(server))
    return {
        **report,
        "revision": server.info.protocol_version,
        "tools": len(routes[TOOLS]),
        "resources": len(routes[RESOURCES]) + len(routes[TEMPLATES]),
        "prompts": len(routes[PROMPTS]),
        "tokens": sum(len(route.serialize()) for route in routes[TOOLS]) // BYTES_PER_TOKEN,
        "startSeconds": round(server.ready_at - server.started_at, 2),
        "notes": list(map(logger.redact, filter(None, notes))),
    }


def find_unmatched_patterns(config: ServerConfig, tools: Sequence[Definition]) -> Iterator[str]:
    """Yield a note for each pattern in the tool policy that matches no tool."""
    names = [tool.name for tool in tools]
    routes = [build_route(config, TOOLS, tool) for tool in tools]

    def matches_upstream_name(pattern: str) -> bool:
        return any(matches_any_glob([pattern], name) for name in names)

    def matches_any_name(pattern: str) -> bool:
        return any(matches_any_tool_name([pattern], config, route) for route in routes)

    # Each key is tested against the names that the proxy matches it with: the server's own, or also the public ones.
    checks: list[tuple[str, object, Callable[[str], bool]]] = [
        ("includeTools", config.include_tools, matches_upstream_name),
        ("excludeTools", config.exclude_tools, matches_any_name),
        ("confirm", config.confirm, matches_any_name),
        ("alwaysList", config.always_list, matches_upstream_name),
        ("toolOverrides", list(config.tool_overrides), names.__contains__),
    ]
    for key, patterns, is_matched in checks:
        for pattern in dict.fromkeys(get_children(patterns)):
            if not is_matched(pattern):
                yield f'"{pattern}" in {key} matches no tool{format_suggestion(pattern, names)}'


def find_unportable_tools(routes: Iterable[Route]) -> Iterator[str]:
    """Yield a note for each tool whose valid schema some model APIs reject."""
    for route in routes:
        warnings = list(iter_portability_warnings(decode_json(route.serialize())["inputSchema"]))
        if warnings:
            consequence = 'some model APIs then reject every request; if yours does, put the tool in "excludeTools"'
            yield f'the schema of "{route.definition.name}" has {" and ".join(warnings[:3])}: {consequence}'


def find_withheld_variables(config: ServerConfig) -> Iterator[str]:
    """Yield a note for each package manager setting that a local server does not inherit because of a credential."""
    if not config.command:
        return
    environment = build_environment(config)
    for name, value in os.environ.items():
        if is_package_manager_env_name(name) and holds_credential(name, value) and name not in environment:
            yield f'{name} is withheld because it holds a credential; if this server needs it, add it to "inheritEnv"'


async def find_undeclared_tools(server: UpstreamServer) -> str:
    """Return a note if a server declares no tools capability, but lists tools when asked."""
    if not server.ready_connection or TOOLS.capability in server.info.capabilities:
        return ""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(UNRESPONSIVE_LIST_TIMEOUT):
            response = await server.ready_connection.request(TOOLS.method, {})
        tool_count = len(split_array(response.fields.get(TOOLS.result_key)))
        if tool_count:
            declared = from_raw(server.info.fields.get("capabilities", "nothing"))
            reason = f'its handshake declares no "tools" capability (it sent {truncate(declared, 200)})'
            return f"the server has {tool_count} tools, but none is listed because {reason}; fix the server"
    return ""


def print_reports(reports: Sequence[Report]) -> None:
    """Print one row for each server, with its errors and notes beneath."""
    if not reports:
        print("The config has no servers; if it is a host's own file, name the host with --from.")
        return
    rows = [[heading for heading, _ in REPORT_COLUMNS.values()]]
    for report in reports:
        rows.append(
            ["-" if report.get(key) is None else form.format(report[key]) for key, (_, form) in REPORT_COLUMNS.items()]
        )
    heading_line, *lines = format_table(rows)
    supports_colour = os.environ.get("TERM") != "dumb" and (not IS_WINDOWS or "WT_SESSION" in os.environ)
    uses_colour = supports_colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(heading_line)
    for report, line in zip(reports, lines, strict=True):
        print(f"\x1b[{STATE_COLOURS[report['state']]}m{line}\x1b[0m" if uses_colour else line)
        stderr_lines = [f"| {text}" for text in report.get("stderr", ())]
        for note in filter(None, [report.get("error"), *stderr_lines, *report.get("notes", ())]):
            print("    " + escape_control_chars(note))


# --- approve, login and logout ----------------------------------------------------------------------------------------


async def run_approve(app: ProxyApplication) -> int:
    """Show a pinned server's new and changed tools, and approve them if the user agrees."""
    config = get_server_config(app.pool.configs, app.options.server)
    if not config.pin:
        raise UsageError(f'server "{config.name}" is not pinned; set "pin": true in its entry')
    logger = app.runtime.logger
    logger.set_quiet(True)
    _, router = await app.connect_client()
    server = router.servers.by_name[config.name]
    start_servers([server])
    await router.servers.wait_for_lists([TOOLS], math.inf, [config.name])
    if not server.tool_list.is_live:
        raise server.make_unavailable_error(server.tool_list)
    store = PinStore(config.name, server.tool_list.definitions or ())
    changes = list(store.iter_changes())
    for change in changes:
        print(logger.redact("\n".join(diff_tool_definitions(*change))), flush=True)
    if changes and not await app.runtime.run_in_thread(functools.partial(prompt_yes_no, "Approve?")):
        return 1
    await app.runtime.run_in_thread(functools.partial(store.approve, {name: new for name, _, new in changes}))
    outcome = f"approved {len(changes)} new or changed tools" if changes else "nothing has changed"
    print_output(f"{config.name}: {outcome}.")
    return 0


def diff_tool_definitions(name: str, approved: Sequence[str], proposed: Sequence[str]) -> Iterator[str]:
    """Yield a unified diff from a tool's approved definition to each one that is new.

    The arguments are an element of `PinStore.iter_changes`. A tool can have several definitions, each a JSON text; the
    first approved one is the base of every diff.
    """

    def format_lines(definition: str) -> list[str]:
        return json.dumps(json.loads(definition), indent=2, ensure_ascii=False).split("\n")

    old_lines = format_lines(approved[0]) if approved else []
    new_title = f"{name} (changed)" if approved else f"{name} (new)"
    for definition in proposed:
        if definition not in approved:
            yield from difflib.unified_diff(
                old_lines, format_lines(definition), f"{name} (approved)", new_title, lineterm=""
            )


def run_login(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Log in to a remote server."""
    config = get_server_config(load_config(options).load(), options.server)
    logger.add_secrets(config.secrets)
    if not config.url:
        raise UsageError(f'server "{config.name}" is a local server, which has no login; its secrets go in "env"')
    if not uses_oauth(config):
        reason = 'has "oauth": false or an Authorization header, so it would not use a login'
        raise UsageError(f'server "{config.name}" {reason}; remove that')
    try:
        with contextlib.closing(HTTPClient(config.ca_file)) as http_client:
            AuthorizationFlow(config, http_client, logger).run({**build_request_headers(config), **JSON_HEADERS})
    except ProxyError as error:
        error_type = UsageError if isinstance(error, UsageError) else ProxyError
        raise error_type(f'server "{config.name}": {error}') from None
    _announce_login_change(config.name)
    print_output(f"{config.name}: logged in.")
    return 0


def run_logout(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Delete a server's tokens. They can be deleted even after its entry has been changed, disabled or removed."""
    name = options.server
    configs = load_config(options).load()
    config = configs.get(name)
    token_files = [StateFile.locate("logins", name, [name, config.url])] if config and config.url else []
    # Tokens are stored by name and URL. If the current URL has none, delete those for any URL under this name.
    if not any(os.path.exists(file.path) for file in token_files):
        token_files += StateFile.find_all("logins", name)
    if not token_files:
        # This raises a more specific error for an unknown, invalid or disabled server.
        get_server_config(configs, name)
        raise UsageError(f'server "{name}" is a local server, which has no login; its secrets go in "env"')
    for token_file in token_files:
        with token_file.lock():
            token_file.delete()
    _announce_login_change(name)
    print_output(f"{name}: logged out.")
    return 0


def _announce_login_change(server_name: str) -> None:
    """Make running proxies list a server again after a login or logout."""
    ListCache.evict_stale_files(server_name)  # what one account was shown is not for the next
    write_file_atomically(get_app_path("state", LOGIN_MARKER_FILENAME), b"")


# --- status, logs and restart -----------------------------------------------------------------------------------------

# These subcommands read no config and start no proxy. They use only the files of the Management section.

SERVER_STATUS_DEFAULTS = {"pid": None, "restarts": 0, "calls": 0, "errors": 0, "lastError": None}
STATUS_COLUMNS = {
    "name": "SERVER",
    "state": "STATE",
    "pid": "PID",
    "uptimeSeconds": "UPTIME",
    "restarts": "RESTARTS",
    "calls": "CALLS",
    "errors": "ERRORS",
    "oldestRequestSeconds": "OLDEST REQUEST",
}


def run_status(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Print every running proxy of this user, and each of its servers."""

    def pop_age(status: dict[str, Any], key: str) -> float | None:
        timestamp = status.pop(key, None)
        return timestamp and round(max(0, time.time() - timestamp), 1)

    proxies = list(filter(None, (files.read_status() for files in RunFiles.find_live())))
    proxies.sort(key=lambda proxy: proxy["startedAt"])
    for proxy in proxies:
        proxy["uptimeSeconds"] = pop_age(proxy, "startedAt")
        for server in proxy["servers"]:
            server.update({**SERVER_STATUS_DEFAULTS, **server})
            server["uptimeSeconds"] = pop_age(server, "startedAt")
            server["oldestRequestSeconds"] = pop_age(server, "oldestRequestAt")
    if options.json:
        print_output(json.dumps({"proxies": proxies}))
    elif proxies:
        print_output("\n\n".join("\n".join(format_proxy_status(proxy)) for proxy in proxies))
    else:
        print_output(f"No proxy is running{_format_state_directory_hint()}.")
    return 0


def _format_state_directory_hint() -> str:
    """Return a suffix for an error message if the state directory is unusable, and otherwise ""."""
    directory = get_app_path("state")
    while not os.path.exists(directory):
        directory = os.path.dirname(directory)
    if os.path.isdir(directory) and os.access(directory, os.W_OK):
        return ""
    return ", or none can be seen: the state directory in your home directory is missing or read-only"


def format_duration(seconds: float) -> str:
    """Return a duration in its largest unit that gives at least two."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_proxy_status(proxy: Mapping[str, Any]) -> Iterator[str]:
    """Yield a heading for a proxy, and a table of its servers."""

    def format_cell(key: str, value: Any) -> str:
        if value is None:
            return "-"
        return format_duration(value) if key.endswith("Seconds") else str(value)

    uptime = format_duration(proxy["uptimeSeconds"])
    config = ", ".join(proxy["config"])
    yield escape_control_chars(f"Proxy {proxy['pid']}, host {proxy['host'] or '-'}, up {uptime}, config {config}")
    rows = [[format_cell(key, server[key]) for key in STATUS_COLUMNS] for server in proxy["servers"]]
    heading_line, *lines = format_table([list(STATUS_COLUMNS.values()), *rows])
    yield heading_line
    for server, line in zip(proxy["servers"], lines, strict=True):
        yield line
        if server["lastError"]:
            yield f"    last error: {escape_control_chars(server['lastError'])}"


def run_logs(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Print a server's recent stderr and lifecycle events."""
    paths = list(filter(os.path.exists, ServerLogs.get_paths(options.server)))
    if not paths:
        file_names = glob.glob("*.log", root_dir=get_app_path("state", "logs"))
        hint = format_suggestion(options.server, (name.rpartition("-")[0] for name in file_names))
        raise ProxyError(f'no log of a server "{options.server}" exists{hint or _format_state_directory_hint()}')
    print_output(b"".join(map(read_bytes, paths)).decode(errors="replace"))
    return 0


def run_restart(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Restart a server in every running proxy that has it, and print each result."""
    name = options.server
    proxies = RunFiles.find_live()
    outcomes = []
    for proxy_pid, servers in restart_server(proxies, name):
        if servers is None:
            outcomes.append(False)
            print_output(f"{name}: proxy {proxy_pid} did not respond; restart its host")
        elif not servers:
            outcomes.append(True)
            print_output(f"{name}: proxy {proxy_pid} has not started it yet, as its host has sent no request")
        for server in servers or ():
            outcomes.append(server["state"] != ServerState.FAILED.value)
            process = f" as pid {server['pid']}" if server["pid"] else ""
            outcome = f"restarted{process}" if outcomes[-1] else f"failed: {server['lastError']}"
            print_output(f"{name} in proxy {proxy_pid}: {outcome}")
            for line in server["stderr"]:
                print_output(f"    | {line}")
    if not outcomes:
        names = {server["name"] for files in proxies for server in files.read_status().get("servers", ())}
        hint = "; it is disabled" if name in names else format_suggestion(name, names)
        raise ProxyError(f'no running proxy has a server "{name}"{hint or _format_state_directory_hint()}')
    return not all(outcomes)


# --- add, remove, enable and disable ----------------------------------------------------------------------------------

# Matches, for example: <token>, ${input:key}, {{key}}, /path/to/repo, /Users/you, sk-***, sk-..., YOUR_KEY, changeme.
PLACEHOLDER_PATTERN = (
    r"(?i)<[\w .:/-]+>|\$\{input:[^}]*\}|\{\{[\w -]+\}\}|/?\bpath/to\b\S*|/Users/(?:username|you)\b"
    r"|[\w-]+(?:\*{3,}|\.\.\.$)"
    r"|[\w-]*(?:\byour[_ -]|[_-]your[_-]|[_-]here\b|replace[_-]?me|change[_-]?me|xxxx)[\w-]*"
)


@contextlib.contextmanager
def lock_config_edits() -> Iterator[None]:
    """Keep concurrent subcommands from overwriting each other's edits, if the state directory is writable.

    It is also used as a decorator. It blocks until the lock is free, and is not reentrant.
    """
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(ProxyError, OSError):
            cleanup.enter_context(StateFile(get_app_path("state", "edit")).lock())
        yield


@lock_config_edits()
def add_entries(new_entries: Mapping[str, Settings], paths: Sequence[str], host: str | None) -> str:
    """Add entries to the last config in `paths`, in the format of `host`, and return its path. Raises `ProxyError`.

    `host` is None to detect each file's format. The other `paths` are read only to reject a duplicate name. Either all
    entries are written or none.
    """
    editor = ConfigEditor(os.path.expanduser(paths[-1]), "" if is_toml(paths[-1]) else EMPTY_CONFIG)
    target = ConfigFile(editor.path, host, text=editor.text)
    for file in [*(ConfigFile(os.path.expanduser(path), host) for path in paths[:-1]), target]:
        for name in new_entries.keys() & file.get_entries().keys():
            raise UsageError(
                f'{file.path} already has a server "{name}"; choose another name, or remove that one first'
            )
    # Use the first section that has servers, but never one project's section in a user's file.
    sections = [keys for keys in target.get_section_keys() if keys[:1] != ["projects"]]
    section = next(filter(target.get_section, sections), sections[0])
    for name, settings in new_entries.items():
        entry = settings
        if target.host != "mcproxy":
            entry = export_entry(target, name, settings, {"written": {}, "spec": None})
        editor.set_member([*section, name], entry, is_last=True)
    editor.save()
    return editor.path


def run_add(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Add servers to the config, which is created if need be, and check them."""
    new_entries = read_new_entries(options)
    paths = resolve_config_paths(options) or [get_default_config_path(must_exist=False)]
    edited_path = add_entries(new_entries, paths, options.host_profile)
    for name, settings in new_entries.items():
        print_output(f"{name}: added to {edited_path}.")
        for placeholder in dict.fromkeys(find_placeholders(settings)):
            print_output(f"{name}: {placeholder} looks like a placeholder; put the real value in that file.")
    if options.no_check:
        return 0
    check_options = {**vars(options), "config": paths, "only": ",".join(new_entries), "json": False}
    return with_proxy(run_check)(argparse.Namespace(**check_options), logger)


def find_placeholders(settings: Settings) -> list[str]:
    """Return the parts of an entry's values that a README expects its reader to replace."""
    values = [settings.get("command"), settings.get("url"), settings.get("cwd")]
    values += [value for key in ("args", "env", "headers", "oauth") for value in get_children(settings.get(key))]
    return [placeholder for value in values for placeholder in re.findall(PLACEHOLDER_PATTERN, str(value or ""))]


def read_new_entries(options: argparse.Namespace) -> dict[str, Settings]:
    """Return the validated entries that the arguments of `add` state, by name. Raises `UsageError`."""
    operands = options.operands
    if operands[-1:] == ["-"] and len(operands) <= 2 and not options.server_command:
        entries = parse_snippet(decode_text(read_stdin()), operands[0] if len(operands) == 2 else None)
    elif len(operands) == 1 and options.server_command:
        entries = {operands[0]: _build_command_entry(options.server_command)}
    elif len(operands) == 2 and "://" in operands[1] and not options.server_command:
        entries = {operands[0]: {"url": operands[1]}}
    else:
        raise UsageError(
            "expected one of: add NAME -- COMMAND [ARG...]; add NAME URL; add [NAME] - (a snippet on stdin)"
        )
    env = _parse_pairs("--env", options.env, "=", "NAME=VALUE")
    headers = _parse_pairs("--header", options.header, ":", '"Name: value"')
    validated_entries = {}
    for name, entry in entries.items():
        # A comma would make the name unusable in --only.
        if not name or name != name.strip() or "," in name or not name.isprintable() or name == "defaults":
            raise UsageError(f'"{name}" cannot be the name of a server; use letters, digits, "-" and "_"')
        if (env and "url" in entry) or (headers and "command" in entry):
            raise UsageError("--env is for a command, and --header for a URL")
        settings = normalize_keys(merge_settings(entry, {"env": env, "headers": headers}), "mcproxy", name)
        require_command_or_url(settings)
        if "url" in settings:
            _validate_remote_settings(name, settings)
        else:
            _reject_unsplit_command(name, settings["command"])
        if options.lazy:
            settings["lazy"] = True
        validated_entries[name] = settings
    return validated_entries


def _build_command_entry(argv: Sequence[str]) -> Settings:
    """Return the entry for a command line. One that names a relative path keeps the current directory."""
    entry: Settings = {"command": argv[0], "args": list(argv[1:])}
    relative_paths = [arg for arg in argv if re.search(r"[./\\]", arg) and not os.path.isabs(arg)]
    if any(map(os.path.exists, relative_paths)):
        entry["cwd"] = get_initial_cwd()
    return entry


def _reject_unsplit_command(name: str, command: str) -> None:
    """Raise `UsageError` if `command` is a whole command line instead of a program."""
    if " " in command and "${" not in command:
        try:
            find_program(ServerConfig(name, command=command), os.environ)
        except ProxyError as error:
            raise UsageError(f'server "{name}": {error}') from None


def _parse_pairs(flag: str, texts: Sequence[str] | None, separator: str, expected_form: str) -> dict[str, str]:
    """Return the names and values in the `texts` of a repeated `flag`. An error does not repeat a value."""
    pairs = {}
    for text in texts or ():
        name, found, value = text.partition(separator)
        if not found or not name.strip():
            raise UsageError(f"{flag} takes {expected_form}")
        pairs[name.strip()] = value.strip() if separator == ":" else value
    return pairs


def _validate_remote_settings(name: str, settings: Settings) -> None:
    """Raise `UsageError` for an invalid URL or header. A URL with a variable or a placeholder is not checked."""
    has_unknown_url = VARIABLE_RE.search(settings["url"]) or re.search(PLACEHOLDER_PATTERN, settings["url"])
    url = "https://localhost/" if has_unknown_url else settings["url"]
    headers = {header: value for header, value in settings.get("headers", {}).items() if value is not None}
    try:
        build_request_headers(ServerConfig(name, url=url, headers=headers))
    except ProxyError as error:
        raise UsageError(f'server "{name}": {error}') from None


def parse_snippet(text: str, name: str | None) -> dict[str, Settings]:
    """Return the entries in a vendor's JSON or TOML snippet, in any host's format. `name` renames the only one.

    The entries are in mcproxy's format. The snippet may be a whole config, a single entry, or members without their
    braces, such as `"time": {"command": "uvx"}`, and may be in a Markdown code fence. Raises `UsageError`.
    """
    text = re.sub(r"(?m)^[ \t]*```.*$", "", text).strip()
    text = re.sub(r'"\w+\.mcpServers"', '"mcpServers"', text)  # as in the settings of Amp
    is_toml_text = re.match(r"(?:\s*#.*\n)*\s*(?:\[[\w\"']|[\w-]+\s*=)", text)
    if not is_toml_text and strip_jsonc(text).lstrip().startswith('"'):  # members without their enclosing braces
        text = f"{{{text}\n}}"
    # No file is read: the suffix selects the parser, and the name appears in errors.
    path = "stdin.toml" if is_toml_text else "stdin"
    try:
        document = parse_document(text, path)
    except UsageError as error:
        raise UsageError(f"{error}; expected a JSON or TOML snippet") from None
    if is_server_entry(document):
        name = name or document.get("name")
        if not isinstance(name, str):
            raise UsageError("the snippet has no server name; give one: add NAME -")
        entries = {name: normalize_keys(document, "codex" if is_toml_text else "mcproxy", name)}
    else:
        file = ConfigFile(path, text=text)
        entries = {}
        for key, entry in file.get_entries().items():
            entries[key] = file.normalize_entry(key, entry)
            if entries[key].get("inheritEnv") is file.profile.inherited_env:  # that host's habit, not the snippet's
                del entries[key]["inheritEnv"]
    if not entries or (name and len(entries) > 1):
        raise UsageError(f"the snippet has {len(entries)} servers; expected {'one' if name else 'at least one'}")
    return {name or key: settings for key, settings in entries.items()}


def find_server_entries(options: argparse.Namespace) -> list[tuple[ConfigFile, RawEntry]]:
    """Return the entries of the server that `options` name, lowest precedence first. Raises `UsageError` if none."""
    paths = resolve_config_paths(options) or [get_default_config_path()]
    files = [ConfigFile(os.path.expanduser(path), options.host_profile) for path in paths]
    matches = [(file, entry) for file in files for name, entry in file.get_entries().items() if name == options.server]
    if not matches:
        names = [name for file in files for name in file.get_entries()]
        raise UsageError(f'there is no server "{options.server}"{format_suggestion(options.server, names)}')
    for _, entry in matches:
        if entry.error:
            raise UsageError(entry.error)
    return matches


@lock_config_edits()
def run_remove(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Remove a server from every config file that has it."""
    # Every file is edited before any is saved, so that one which cannot be edited leaves all unchanged.
    editors = []
    for file, entry in find_server_entries(options):
        editors.append(ConfigEditor(file.path))
        editors[-1].remove_member(entry.keys)
    for editor in editors:
        editor.save()
        print_output(f"{options.server}: removed from {editor.path}.")
    return 0


@lock_config_edits()
def run_set_disabled(is_disabled: bool, options: argparse.Namespace, logger: StderrLogger) -> int:
    """Disable or enable a server, in the config file that has the last word on it.

    An edit is saved only if the merged config then has the requested state.
    """
    config = Config(resolve_config_paths(options), options.host_profile)
    file, entry = find_server_entries(options)[-1]
    outcome = "disabled" if is_disabled else "enabled"
    if not isinstance(entry.value, dict):
        raise UsageError(f'{file.path}: the entry of "{options.server}" is not an object')
    if config.is_server_disabled(options.server, {}) == is_disabled:
        print_output(f"{options.server}: already {outcome}.")
        return 0
    if HostSettings(file, file.project_directory).is_server_disabled(options.server):
        raise UsageError(f'server "{options.server}" is disabled in the settings of {file.host}; enable it there')
    # Set whichever of the two keys the entry has, so that they cannot contradict each other; else the host's own key.
    keys = [key for key in ("disabled", "enabled") if key in entry.value]
    # Removing a member that an earlier run inserted has no effect if `defaults` or an earlier file has the same value.
    for may_remove in (True, False):
        editor = ConfigEditor(file.path)
        for key in keys or [file.profile.key_aliases.get("disabled", "disabled")]:
            editor.set_flag([*entry.keys, key], is_disabled if key == "disabled" else not is_disabled, may_remove)
        if config.is_server_disabled(options.server, {file.path: editor.text}) == is_disabled:
            editor.save()
            print_output(f"{options.server}: {outcome} in {file.path}.")
            return 0
    raise UsageError(f'server "{options.server}" cannot be {outcome} in {file.path}, so nothing was changed')


# --- install, uninstall and pack --------------------------------------------------------------------------------------


def _reject_serve_flags(options: argparse.Namespace) -> None:
    """Raise `UsageError` for a flag that `install` or `uninstall` would otherwise ignore."""
    has_entry_flags = options.command == "uninstall" and (options.lazy or options.search)
    if has_entry_flags or options.only or options.log or len(options.config or ()) > 1:
        raise UsageError(
            f"{options.command} takes one --config and no flags for serving; add those to the host's entry"
        )


def run_install(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Move a host's servers behind mcproxy; without a host, list those that are found."""
    _reject_serve_flags(options)
    if not options.host:
        rows = list(iter_host_rows())
        print_output(
            "\n".join(format_table(rows)) or "No host's config was found; name one with: install HOST --file FILE"
        )
        return 0
    serve_flags = [flag for flag, is_set in (("--lazy", options.lazy), ("--search", options.search)) if is_set]
    installer = Installer(InstallState(options.host, options.file, logger), logger, prompt_yes_no)
    installer.run(options.config and options.config[0], serve_flags, options.dry_run)
    return 0


def iter_host_rows() -> Iterator[tuple[str, str, str]]:
    """Yield the host, the path and the state of each user-level config, and of each other file that is installed."""
    for host in HOST_NAMES:
        records = [read_json_object(file.path) for file in StateFile.find_all("installs", host)]
        states = {record["file"]: f"installed, with its servers in {record['config']}" for record in records if record}
        user_path = find_host_config(host)
        if user_path and os.path.realpath(user_path) not in map(os.path.realpath, states):
            yield host, user_path, "not installed"
        for path, state in states.items():
            yield host, path, state


def run_uninstall(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Return a host's servers to its own config."""
    _reject_serve_flags(options)
    Uninstaller(InstallState(options.host, options.file, logger)).run()
    return 0


def run_pack(options: argparse.Namespace, logger: StderrLogger) -> int:
    """Make a directory for a machine with no network."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the temporary directory is removed
    Packer(options.directory, logger).run(load_config(options), starts_servers=not options.no_check)
    return 0


# --- Arguments and main -----------------------------------------------------------------------------------------------


def _parse_megabytes(text: str) -> float:
    if not 0.001 <= float(text) <= 2000:
        raise argparse.ArgumentTypeError("give a number from 0.001 to 2000")
    return float(text)


def _parse_seconds(text: str) -> float:
    if not SECONDS.is_valid(float(text)):
        raise argparse.ArgumentTypeError(f"give {SECONDS.description}")
    return float(text)


HOST_NAMES = [name for name in HOST_PROFILES if name != "mcproxy"]
STORE_TRUE: dict[str, Any] = {"action": "store_true"}
HOST_ARGUMENT: dict[str, Any] = {"choices": HOST_NAMES, "metavar": "HOST", "help": ", ".join(HOST_NAMES)}

# The keyword arguments of `add_argument`, by name. A name in brackets is optional. Every subcommand accepts
# COMMON_ARGUMENTS. A flag that takes a value must have a "metavar", by which `_find_command_index` recognizes it.
COMMON_ARGUMENTS: dict[str, dict[str, Any]] = {
    "--config": {"action": "append", "metavar": "FILE", "help": "the servers; a later file wins"},
    "--only": {"metavar": "A,B", "help": "use only these servers"},
    "--lazy": {**STORE_TRUE, "help": "start each server on its first use"},
    "--search": {**STORE_TRUE, "help": "list four tools that search and call the others"},
    "--from": {**HOST_ARGUMENT, "dest": "host_profile", "help": "read the config as this host's"},
    "--log": {"metavar": "FILE", "help": "record each call, without arguments or results"},
    "--max-message-mb": {"type": _parse_megabytes, "default": 10, "metavar": "N", "help": "the largest message (10)"},
    "-v": {**STORE_TRUE, "dest": "verbose", "help": "trace the traffic on stderr"},
}
ARGUMENTS: dict[str, dict[str, Any]] = {
    **COMMON_ARGUMENTS,
    "--listen": {"metavar": "[ADDRESS:]PORT", "help": "serve over HTTP instead of stdio"},
    "--no-auth": {**STORE_TRUE, "help": "ask for no token (loopback only)"},
    "--tls-cert": {"metavar": "FILE", "help": "a PEM file with the key and the certificate chain"},
    "--allow-plaintext": {**STORE_TRUE, "help": "listen beyond loopback without TLS"},
    "--max-message-bytes": {"type": int, "required": True, "metavar": "N", "help": "the proxies' message limit"},
    "--json": {**STORE_TRUE, "help": "print JSON"},
    "--file": {"metavar": "HOSTFILE", "help": "the host's config, if it is not the usual one"},
    "--dry-run": {**STORE_TRUE, "help": "show the changes and write nothing"},
    "kind": {"nargs": "?", "default": "tools", "choices": ("tools", "resources", "prompts")},
    "arguments": {"nargs": "*", "metavar": "KEY=VALUE", "help": "typed by the schema; or JSON; or - for stdin"},
    "--timeout": {"type": _parse_seconds, "metavar": "SECONDS", "help": "cancel the call after this long"},
    "operands": {"nargs": "*", "metavar": "NAME", "help": "the server's name, and its URL or -"},
    "--env": {"action": "append", "metavar": "NAME=VALUE", "help": "a variable of a local server"},
    "--header": {"action": "append", "metavar": '"NAME: VALUE"', "help": "a header of a remote server"},
    "--no-check": {**STORE_TRUE, "help": "do not start the servers to check them"},
    "host": HOST_ARGUMENT,
    "[host]": {**HOST_ARGUMENT, "nargs": "?"},
    "directory": {"metavar": "DIRECTORY"},
    "tool": {"metavar": "TOOL"},
    "uri": {"metavar": "URI"},
    "server": {"metavar": "SERVER"},
}


class Command(NamedTuple):
    """A subcommand."""

    run: CommandFunction
    summary: str
    argument_names: str  # keys of ARGUMENTS, separated by spaces


COMMANDS = {
    "serve": Command(
        with_proxy(run_serve),
        "be one MCP server for a host (the default)",
        "--listen --no-auth --tls-cert --allow-plaintext",
    ),
    "check": Command(with_proxy(run_check), "start every server and report on it", "--json"),
    "list": Command(with_proxy(run_list), "list tools, resources or prompts", "kind --json"),
    "call": Command(
        with_proxy(run_call), "call a tool; call TOOL --help describes it", "tool arguments --json --timeout"
    ),
    "read": Command(with_proxy(run_read), "read a resource", "uri --json"),
    "status": Command(run_status, "show the running proxies and their servers", "--json"),
    "logs": Command(run_logs, "show a server's recent stderr and lifecycle events", "server"),
    "restart": Command(run_restart, "restart a server in every running proxy", "server"),
    "add": Command(
        run_add,
        "add a server: NAME -- COMMAND [ARG...], NAME URL, or [NAME] - for a snippet on stdin",
        "operands --env --header --no-check",
    ),
    "remove": Command(run_remove, "remove a server from the config", "server"),
    "enable": Command(functools.partial(run_set_disabled, False), "enable a server in the config", "server"),
    "disable": Command(functools.partial(run_set_disabled, True), "disable a server in the config", "server"),
    "install": Command(
        run_install, "move a host's servers behind mcproxy; alone, list the hosts found", "[host] --file --dry-run"
    ),
    "uninstall": Command(run_uninstall, "put them back", "host --file"),
    "pack": Command(run_pack, "make a directory that runs the config with no network", "directory --no-check"),
    "login": Command(run_login, "log in to a remote server", "server"),
    "logout": Command(run_logout, "forget that login", "server"),
    "share": Command(
        run_share, "run shared servers in the background; proxies start it themselves", "--max-message-bytes"
    ),
    "approve": Command(with_proxy(run_approve), "show and accept a pinned server's new and changed tools", "server"),
}


def _find_command_index(args: Sequence[str]) -> int | None:
    """Return the index of the first argument that is neither a flag nor a flag's value."""
    flags_with_value = [name for name, details in ARGUMENTS.items() if name.startswith("-") and "metavar" in details]
    for index, (previous, arg) in enumerate(itertools.pairwise(["", *args])):
        if not arg.startswith("-") and previous not in flags_with_value:
            return index
    return None


def parse_arguments(args: Sequence[str]) -> argparse.Namespace:
    """Parse the command line, in which flags may come before the subcommand. Only that subcommand's parser is built.

    Besides the subcommand's arguments, the result always has `command`, its name; `listen`; `server_command`, what
    follows "--" in `add`; and `describe`, which is true for `call TOOL --help`.

    Raises:
        UsageError: The subcommand is unknown.
        SystemExit: From `argparse`, for any other invalid argument, --help or --version.
    """
    args = list(args)
    command_index = _find_command_index(args)
    if command_index is None:
        name = "serve"
        program = "mcproxy [COMMAND]"
        overview = "\n".join(f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
        description = f"Many MCP servers behind one connection.\n\ncommands:\n{overview}"
    else:
        name = args.pop(command_index)
        if name not in COMMANDS:
            raise UsageError(f'there is no command "{name}"{format_suggestion(name, COMMANDS) or "; see --help"}')
        program = f"mcproxy {name}"
        description = COMMANDS[name].summary
    formatter = functools.partial(argparse.RawDescriptionHelpFormatter, width=100)  # without a width, it imports shutil
    parser = argparse.ArgumentParser(program, description=description, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"mcproxy {__version__}")
    for argument_name in (*COMMANDS[name].argument_names.split(), *COMMON_ARGUMENTS):
        parser.add_argument(argument_name.strip("[]"), **ARGUMENTS[argument_name])
    # Two forms that argparse cannot express: a server's own command line after "--", and help on a tool.
    server_command = []
    if name == "add" and "--" in args:
        server_command = args[args.index("--") + 1 :]
        del args[args.index("--") :]
    describes_tool = name == "call" and _find_command_index(args) is not None and bool({"-h", "--help"} & set(args))
    if describes_tool:
        args = [arg for arg in args if arg not in ("-h", "--help")]
    parser.set_defaults(command=name, listen=None, server_command=server_command, describe=describes_tool)
    return parser.parse_intermixed_args(args)


def run_command(args: Sequence[str], logger: StderrLogger) -> int:
    """Run the subcommand that `args` name, and return its exit status."""
    options = parse_arguments(args)
    logger.set_verbose(options.verbose)
    try:
        get_initial_cwd()
    except OSError:  # as in a work tree that has been removed
        os.chdir(os.sep)
    status = COMMANDS[options.command].run(options, logger)
    sys.stdout.flush()
    # Some subcommands return a bool that is true on failure.
    return int(status)


def main() -> int:
    """Run mcproxy with `sys.argv`, and return the exit status."""
    gc.freeze()  # so that collections skip the loaded modules
    threading.stack_size(THREAD_STACK_BYTES)
    # A pipe gets UTF-8 whatever the locale, and a character that cannot be encoded is escaped instead of raising.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    logger = StderrLogger()
    try:
        return run_command(sys.argv[1:], logger)
    except ProxyError as error:
        # Queued log lines must precede the error.
        logger.flush()
        print(f"mcproxy: {logger.redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # as under `| head`
            print(f"mcproxy: {logger.redact(str(error))}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or flushing at exit would fail again
        return 1
    except KeyboardInterrupt:
        return 1
    finally:
        logger.flush()


if __name__ == "__main__":
    sys.exit(main())
