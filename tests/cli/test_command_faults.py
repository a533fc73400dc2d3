"""What signals, closed pipes and lost terminals do to the `graphc` command."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from charlm_helpers import TINY, rows, write
from fault_cases import TIME_LIMIT
from graphc.charlm import run

MODULE = [sys.executable, "-m", "graphc"]
SCRIPT = [str(Path(sys.executable).with_name("graphc"))]


@contextmanager
def started(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **{"stderr": subprocess.PIPE, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def training(out):
    options = [f"--{key}={value}" for key, value in TINY.items()]
    file = write(out.with_suffix(".txt"))
    return [*MODULE, "charlm", "train", file, "--out", out, f"--steps={10**9}", "--backend=numpy", *options]


def saved_step(out):
    return run.Checkpoint.find(out, "last").facts["step"] if run.exists(out) else 0


def wait_for_step(process, out, step):
    while saved_step(out) < step:
        assert process.poll() is None
        time.sleep(0.01)


def assert_stops_and_saves(process, out):
    assert not process.communicate(timeout=TIME_LIMIT)[1]
    assert process.returncode == 130
    assert rows(out)[-1]["step"] == saved_step(out) > 0


def test_a_closed_pipe_saves(tmp_path):
    with started(training(out := tmp_path / "run"), stdout=subprocess.PIPE) as process:
        wait_for_step(process, out, 1)
        process.stdout.close()
        assert_stops_and_saves(process, out)


def test_a_hang_up_saves_although_the_terminal_is_gone(tmp_path):
    out, (terminal, device) = tmp_path / "run", pty.openpty()
    options = {"stdout": device, "stderr": device, "env": os.environ | {"TERM": "xterm"}}
    with started(training(out), preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL), **options) as process:
        os.close(device)
        wait_for_step(process, out, 1)
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        assert_stops_and_saves(process, out)


def test_under_nohup_a_hang_up_is_ignored(tmp_path):
    with started(["nohup", *training(out := tmp_path / "run")], stdout=subprocess.DEVNULL) as process:
        wait_for_step(process, out, 1)
        process.send_signal(signal.SIGHUP)
        wait_for_step(process, out, saved_step(out) + 50)
        process.terminate()
        assert_stops_and_saves(process, out)


def test_output_to_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with started([*MODULE, "charlm"], stdout=writer) as process:
        os.close(writer)
        assert (process.communicate(timeout=TIME_LIMIT)[1], process.returncode) == (b"", 1)


def interrupted_in(module, command, folder):
    """The result of a command that gets Ctrl-C as it imports `module`."""
    write(folder / f"{module}.py", "import signal; signal.raise_signal(signal.SIGINT)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    return subprocess.run(command, capture_output=True, env=environment, cwd=folder)


@pytest.mark.parametrize("module", ["numpy", "typer", "rich"])
@pytest.mark.parametrize("command", [MODULE, SCRIPT], ids=["module", "script"])
def test_ctrl_c_during_start_up_ends_quietly(tmp_path, command, module):
    result = interrupted_in(module, [*command, "charlm", "train", "--out", "run"], tmp_path)
    assert (result.returncode, result.stderr) == (130, b"")


@pytest.mark.parametrize("arguments", [["-c", "import graphc"], ["-m", "program", "graphc"]])
def test_other_programs_keep_their_keyboard_interrupt(tmp_path, arguments):
    (tmp_path / "program").mkdir()
    write(tmp_path / "program" / "__init__.py", "import graphc")
    assert b"KeyboardInterrupt" in interrupted_in("numpy", [sys.executable, *arguments], tmp_path).stderr


def test_ctrl_c_ends_a_benchmark_and_its_workers_quietly(tmp_path):
    command, environment = [*MODULE, "bench", "numpy", "--rounds=10000"], os.environ | {"TMPDIR": str(tmp_path)}
    with started(command, env=environment, process_group=0) as process:
        while not any(tmp_path.glob("graphc-*")):
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(0.1)  # the workers are importing
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.communicate(timeout=TIME_LIMIT)[1] == b"timing hidden size 32\n"
    assert process.returncode == 130 and not any(tmp_path.iterdir())
