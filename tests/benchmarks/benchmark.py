"""The state of one run: a scratch directory, the processes under test, and the tables of samples."""

import contextlib
import itertools
import json
import operator
import os
import random
import shutil
import signal
import sys
import venv
from pathlib import Path
from statistics import geometric_mean, median

from hosts import TOKEN, HTTPHost, StdioHost
from process import SERVER_MARKER, BenchmarkError, Process, kill_new_children, list_children
from report import Row, Table
from support import toolchains

PROGRAMS = Path(__file__).resolve().parent / "programs"
DEFAULT_TIMEOUT = 60
FASTMCP_ENV = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_TELEMETRY_MODE": "off", "FASTMCP_LOG_LEVEL": "ERROR"}
CALL_TOOL_WRAPPER = ("call_tool", "name", "arguments")


def make_server_entry(*command, **env):
    args = [str(arg) for arg in command]
    return {"command": args[0], "args": args[1:], "env": {SERVER_MARKER: "1", **env}}


def get_command(entry):
    return [entry["command"], *entry["args"]]


def make_test_server(program="server.py", **options):
    return make_server_entry(sys.executable, "-S", PROGRAMS / program, json.dumps(options))


def make_three_servers(**options):
    """Return entries with 1,000 tools in total. Hosts call server "c" by default."""
    tool_counts = {"a": 333, "b": 333, "c": 334}
    return {name: make_test_server(tool_count=count, **options) for name, count in tool_counts.items()}


def reset_timeout(seconds=DEFAULT_TIMEOUT):
    """Raise BenchmarkError after `seconds`, unless this is called again first. 0 disables the timeout."""

    def raise_timeout(signal_number, frame):
        raise BenchmarkError(f"no response within {seconds} s")

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(seconds)


class Benchmark:
    def __init__(self, options, scratch_directory):
        self.options = options
        self.scratch_directory = scratch_directory
        self.tables = []
        self.peer_python = None if options.no_peers else toolchains.install_venv("bench")
        self._path_counter = itertools.count()
        self._exit_stack = None
        # An empty environment, so that the startup hooks of unrelated site packages are not attributed to mcproxy.
        venv.create(scratch_directory / "python", symlinks=True)
        self.python = scratch_directory / "python/bin/python"
        self.search_path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        self.launchers = {}
        with self.process_scope():
            self.launchers["script"] = [self.python, self._copy_script(options.proxy)]
            self.launchers["entry"] = self._install_entry(options.proxy)
            if options.previous:
                self.launchers["previous"] = self._install_entry(options.previous)

    def _copy_script(self, script):
        return shutil.copy(script, self.make_directory("bin") / "mcproxy.py")

    def _install_entry(self, script):
        """Run `install` on a scratch host config, and return the command that it writes, without `--config`."""
        home = self.make_directory("home")
        host_file = home / ".cursor/mcp.json"
        host_file.parent.mkdir()
        host_file.write_text(json.dumps({"mcpServers": {"a": make_test_server()}}))
        self.start_process([self.python, self._copy_script(script), "install", "cursor"], home).wait_for_output()
        command = get_command(json.loads(host_file.read_text())["mcpServers"]["mcproxy"])
        command = command[: command.index("--config")]
        self.start_process([*command, "--version"], home).wait_for_output()  # writes the bytecode cache
        return command

    # Files

    def make_path(self, name):
        return self.scratch_directory / f"{next(self._path_counter)}-{name}"

    def make_directory(self, name):
        directory = self.make_path(name)
        directory.mkdir()
        return directory

    def write_config(self, servers, **defaults):
        document = {"mcpServers": servers}
        if defaults:
            document["defaults"] = defaults
        path = self.make_path("config.json")
        path.write_text(json.dumps(document))
        return path

    # Processes

    @contextlib.contextmanager
    def process_scope(self):
        """On exit, stop every process that was started in the block, including detached descendants."""
        outer_stack = self._exit_stack
        existing_pids = list_children(os.getpid())
        try:
            with contextlib.ExitStack() as self._exit_stack:
                yield
        finally:
            self._exit_stack = outer_stack
            kill_new_children(existing_pids)

    def start_process(self, command, home=None, env=None, **options):
        """Start `command` in the current scope. Without `home` it gets a new one, and therefore an empty cache."""
        home = home or self.make_directory("home")
        env = {"PATH": self.search_path, "LANG": "C.UTF-8", "HOME": str(home), **(env or {})}
        process = Process(command, self.make_path("stderr"), env=env, cwd=self.scratch_directory, **options)
        return self._exit_stack.enter_context(process)

    def start_mcproxy(self, *args, launcher="entry", **options):
        """`launcher` is "entry" (as `install` writes it), "script" (`python mcproxy.py`) or "previous"."""
        return self.start_process([*self.launchers[launcher], *args], **options)

    def start_listener(self, config, *flags, **options):
        return self.start_mcproxy("--config", config, "--listen", "0", *flags, env={"MCPROXY_TOKEN": TOKEN}, **options)

    def start_fastmcp(self, config, transport, modern=False):
        era = "modern" if modern else "legacy"
        command = [self.peer_python, PROGRAMS / "fastmcp_proxy.py", config, era, transport]
        return self.start_process(command, env=FASTMCP_ENV)

    # Hosts. Each method starts a process and returns a host for it that has not sent anything.

    def connect_direct(self, entry, **host_options):
        return StdioHost(self.start_process(get_command(entry), env=entry["env"]), **host_options)

    def connect_baseline(self, entry, **host_options):
        command = ["sh", "-c", 'cat | "$@" | cat', "sh", *get_command(entry)]
        return StdioHost(self.start_process(command), **host_options)

    def connect_proxy(self, config, *flags, home=None, env=None, launcher="entry", prefix="c__", **host_options):
        process = self.start_mcproxy("--config", config, *flags, home=home, env=env, launcher=launcher)
        return StdioHost(process, prefix=prefix, **host_options)

    def connect_listener(self, config, *flags, prefix="c__", **host_options):
        return HTTPHost(self.start_listener(config, *flags), prefix=prefix, **host_options)

    def connect_fastmcp(self, config, modern=False):
        return StdioHost(self.start_fastmcp(config, "stdio", modern), modern=modern, prefix="c_", byte_exact=False)

    def connect_compressor(self, config):
        process = self.start_process([self.peer_python.with_name("mcp-compressor"), "-c", "low", "--config", config])
        return StdioHost(process, wrapper=("c_invoke_tool", "tool_name", "tool_input"), byte_exact=False)

    def warm_cache(self, config, tool_count):
        """Return a home directory whose cache holds every list of the servers in `config`."""
        home = self.make_directory("home")
        with self.process_scope():
            host = self.connect_proxy(config, home=home).initialize()
            host.wait_for_tools(tool_count)
            for kind in ("resources", "resources/templates", "prompts"):
                host.send_request(f"{kind}/list")
        return home

    # Samples

    def choose_size(self, full, quick):
        return quick if self.options.quick else full

    def add_table(self, title, description):
        self.tables.append(Table(title, description))

    def is_selected(self, *names):
        return any(self.options.keyword.lower() in name.lower() for name in names)

    def add_row(self, name, unit, values, *targets, summary=None):
        """Add a row to the current table. A row with a `summary` label also appears in performance.md."""
        if self.is_selected(name):
            self.tables[-1].rows.append(Row(name, unit, values, targets, summary))

    def collect_samples(self, subjects, measure, rounds, warm_up=True):
        """Return each subject's results of `measure(subject)`. Rounds are shuffled, so drift affects all equally."""
        names = list(subjects)
        samples = {name: [] for name in names}
        for _ in range(warm_up + self.choose_size(rounds, max(1, rounds // 3))):
            for name in random.sample(names, len(names)):
                reset_timeout()
                try:
                    samples[name].append(measure(subjects[name]))
                except (BenchmarkError, OSError) as error:
                    raise BenchmarkError(f"{name}: {error}") from error
        return {name: values[warm_up:] for name, values in samples.items()}

    def collect_medians(self, subjects, measure, rounds, warm_up=True):
        """Return each subject's median, corrected for changes in the machine's speed between rounds.

        That speed can alternate between two levels, and plain medians may then fall on different ones. So each sample
        is taken relative to its round's geometric mean, and scaled by the median of those means.
        """
        samples = self.collect_samples(subjects, measure, rounds, warm_up)
        round_means = list(map(geometric_mean, zip(*samples.values(), strict=True)))
        return {
            name: median(map(operator.truediv, values, round_means)) * median(round_means)
            for name, values in samples.items()
        }

    def compare_subjects(self, name, unit, subjects, measure, *targets, rounds=9, warm_up=True, summary=None):
        """Add a row with each subject's median of `measure(subject)`."""
        if not self.is_selected(name):
            return
        try:
            values = self.collect_medians(subjects, measure, rounds, warm_up)
        except BenchmarkError as error:
            raise BenchmarkError(f"{name}: {error}") from error
        self.add_row(name, unit, values, *targets, summary=summary)
