"""A test's temporary directory, with a home and a config, and the proxies that the test starts there."""

import compileall
import json
import os
import subprocess
import sys
from pathlib import Path

from support.fake_server import FakeServer
from support.host import Host, find_internal_error
from support.polling import DEFAULT_TIMEOUT
from support.protocol import LEGACY
from support.toolchains import ROOT

PROXY = ROOT / "mcproxy.py"
INHERITED_VARIABLES = ("PATH", "PATHEXT", "SYSTEMROOT", "WINDIR", "COMSPEC", "TEMP", "TMP", "TMPDIR", "LANG")
HOME_DIRECTORIES = {
    "HOME": "",
    "USERPROFILE": "",
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_STATE_HOME": ".local/state",
    "XDG_DATA_HOME": ".local/share",
    "APPDATA": "AppData/Roaming",
    "LOCALAPPDATA": "AppData/Local",
    "MCPROXY_ROOT": "root",
}


def build_import_code(constants):
    """Return code that imports the proxy, replaces `constants` and runs it. An unknown name raises AttributeError."""
    assignments = "".join(f"mcproxy.{name}; mcproxy.{name} = {value!r}; " for name, value in constants.items())
    return f"import mcproxy; {assignments}sys.exit(mcproxy.main())"


class ProxyEnvironment:
    """A temporary directory with a home and a config, and the processes started on them.

    `config`      the config, saved to `config_file` at each launch. Set it to None to write that file yourself.
    `env`         the proxy's environment
    `constants`   None, or module constants to replace in every launch
    `setup_code`  Python code that every proxy runs first
    `clock`       None, or the `FakeClock` that every proxy follows
    `python`      the interpreter's command line, such as ["python3.11"]; servers use its last item
    """

    def __init__(self, directory, python=None):
        self.directory = Path(directory)
        self.home = self.directory / "home"
        self.home.mkdir(parents=True, exist_ok=True)
        self.python = python or [sys.executable]
        self.config = {"mcpServers": {}}
        self.config_file = self.directory / "config.json"
        self.constants = None
        self.setup_code = ""
        self.clock = None
        self.hosts = []
        self.env = {
            name: value for name, value in os.environ.items() if name in INHERITED_VARIABLES or name.startswith("WINE")
        }
        self.env.update({name: str(self.home / path) for name, path in HOME_DIRECTORIES.items()})

    def add_server(self, name, revision=LEGACY, *, entry=None, **spec):
        """Add a `FakeServer` to the config. `revision` may be a list; `entry` holds more config keys."""
        index = len(list(self.directory.glob("server*.spec")))
        server = FakeServer(self.directory / f"server{index}", self.python[-1])
        server.write(name=name, revisions=[revision] if isinstance(revision, str) else revision, **spec)
        server.entry.update(entry or {})
        self.config["mcpServers"][name] = server.entry
        return server

    def save(self):
        self.config_file.write_text(json.dumps(self.config), encoding="utf-8")

    def build_command(self, *args, constants=None, config=True, setup_code="", script=False):
        """Return the command line that runs the proxy with `args`, and with `--config` unless `config` is false.

        The proxy runs by the entry that `install` writes, with warnings as errors. It is imported instead if there are
        `constants` to replace or if the setup code imports it. With `script`, it runs as `python mcproxy.py`.
        """
        if self.config is not None:
            self.save()
        program = (
            [str(PROXY)] if script else self._build_program({**(self.constants or {}), **(constants or {})}, setup_code)
        )
        config_args = ["--config", str(self.config_file)] if config else []
        return [*self.python, "-W", "error", *program, *map(str, args), *config_args]

    def _build_program(self, constants, setup_code):
        from mcproxy import BOOTSTRAP, LAUNCH_OPTIONS

        compileall.compile_file(PROXY, quiet=2)  # a proxy that runs with -B would compile it at every launch
        statements = [*self._iter_site_hooks(), self.clock and self.clock.setup_code, self.setup_code, setup_code]
        code = "".join(f"{statement}\n" for statement in statements if statement)
        # -B: setup code may set a file size limit, which would truncate the shared bytecode.
        options = [*LAUNCH_OPTIONS, "-B", "-c"] if code else [*LAUNCH_OPTIONS, "-c"]
        if constants or "import mcproxy" in code:
            return [*options, f"import sys; sys.path.append({str(ROOT)!r})\n{code}{build_import_code(constants)}"]
        return [*options, code + BOOTSTRAP, str(PROXY)]

    def _iter_site_hooks(self):
        """Yield code that runs each sitecustomize.py on `PYTHONPATH`, which an isolated interpreter would skip."""
        for directory in filter(None, self.env.get("PYTHONPATH", "").split(os.pathsep)):
            path = Path(directory, "sitecustomize.py")
            if path.exists():
                yield f"import runpy; runpy.run_path({str(path)!r})"

    def run(self, *args, constants=None, config=True, script=False, **options):
        """Run a subcommand to completion and return its `CompletedProcess`, with text. Stdin is empty by default."""
        command = self.build_command(*args, constants=constants, config=config, script=script)
        return self.run_command(command, **options)

    def run_command(self, command, **options):
        """As `run`, for any command line. `options` go to `subprocess.run`."""
        if "stdin" not in options:
            options.setdefault("input", "")
        options = {"env": self.env, "cwd": self.directory, "timeout": DEFAULT_TIMEOUT, **options}
        completed = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
        assert "Traceback" not in completed.stderr and not find_internal_error(completed.stderr), completed.stderr
        return completed

    def start_host(self, revision=LEGACY, *args, constants=None, config=True, script=False, **options):
        """Launch the proxy with the flags in `args`. `options` go to `connect`."""
        command = self.build_command(*args, constants=constants, config=config, script=script)
        return self.connect(command, revision, **options)

    def connect(self, command, revision=LEGACY, capabilities=None, *, handshake=True, **popen):
        """Start any command as a host would, and perform the handshake. `popen` goes to `subprocess.Popen`."""
        host = Host(command, revision, capabilities, **{"env": self.env, "cwd": self.directory, **popen})
        self.hosts.append(host)
        if handshake:
            host.handshake()
        return host

    def close(self):
        for host in self.hosts:
            host.stop()
        for host in self.hosts:
            host.assert_no_protocol_errors()
