"""Each command under a signal, a full disk and a closed pipe.

By default each fault meets one command. With --all-cases it meets them all.
"""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from faults import contents
from small_checkpoints import write

from narrowfloat.checkpoints import quantize_checkpoint

COMMANDS = {
    "quantize": "quantize ../plain --scheme mxfp4 -o out",
    "convert": "convert ../packed --to modelopt -o out",
    "gguf": "convert ../packed --to gguf --for narrowfloat -o out",
    "plot": "compare ../plain ../packed --plot old.svg",
    "json": "compare ../plain ../packed --json",
    "inspect": "inspect ../packed",
    "info": "info",
    "help": "--help",
    "generate": "generate ../model Hello --max-tokens 5",
}
WRITERS = ["quantize", "convert", "gguf", "plot"]


def cases(*by_default, among=COMMANDS):
    def mark(test):
        test.names = by_default, among
        return test

    return mark


def pytest_generate_tests(metafunc):
    is_all = metafunc.config.getoption("all_cases")
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", metafunc.function.names[is_all])
    if "number" in metafunc.fixturenames:
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGKILL][: 3 if is_all else 1]
        metafunc.parametrize("number", numbers, ids=lambda number: number.name)


@pytest.fixture
def folder(tmp_path, request):
    quantize_checkpoint(write(tmp_path / "plain"), "mxfp4", tmp_path / "packed")
    if "generate" in request.node.name:
        import tiny_models
        from decoding_support import make_tokenizer

        tiny_models.save(tmp_path / "model", "llama")
        make_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "old.svg").write_text("an earlier chart")
    return tmp_path / "work"


def run(name, folder, prelude="", **options):
    """The exit status, and the lines of standard error that are not about progress."""
    prelude = f"import os, signal, sys\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n{prelude}"
    prelude += "\nsys.modules['torchao'] = None"  # transformers would import it, and it logs as it starts
    command = [sys.executable, "-c", f"{prelude}\nimport narrowfloat.__main__", *COMMANDS[name].split()]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "env": environment, **options}
    result = subprocess.run(command, cwd=folder, text=True, **options)
    return result.returncode, [line for line in (result.stderr or "").splitlines() if "% of" not in line]


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@cases("inspect", "info")
def test_a_closed_pipe_is_silent(name, folder, closed_pipe):
    assert run(name, folder, stdout=closed_pipe) == (141, [])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
@cases("json")
def test_a_full_standard_output_is_one_message(name, folder):
    with Path("/dev/full").open("w") as full:
        message = "error: could not write to standard output: No space left on device"
        assert run(name, folder, stdout=full) == (1, [message])


@cases("quantize", among=WRITERS)
def test_a_job_outlives_its_log(name, folder, closed_pipe):
    assert run(name, folder, stderr=closed_pipe, preexec_fn=lambda: os.close(1)) == (0, [])
    (other := folder.with_name("other")).mkdir()
    (other / "old.svg").write_text("an earlier chart")
    assert run(name, other) == (0, []) and contents(folder) == contents(other)


@cases("quantize", "plot", among=WRITERS)
def test_a_full_disk_changes_nothing(name, folder):
    import matplotlib.font_manager  # noqa: F401  (which writes its cache the first time)

    before = contents(folder)
    prelude = "sys.dont_write_bytecode = True"  # or Python would cache truncated modules, and break later imports
    status, (message,) = run(
        name, folder, prelude, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    assert status == 1 and "could not write o" in message and "File too large" in message
    assert contents(folder) == before


def at_first_output(action):
    """Does `action` when a file is first flushed to disk, or anything is first printed."""
    return f"""
def watch(frame, event, function):
    if event == "c_call" and (function is os.fsync or function == sys.__stdout__.write):
        sys.setprofile(None)
        {action}
import narrowfloat.cli
sys.setprofile(watch)
"""


@cases("gguf")
def test_a_signal_changes_nothing(name, folder, number):
    before = contents(folder)
    ending = run(name, folder, at_first_output(f"signal.raise_signal({number.value})"))
    if number == signal.SIGKILL:
        assert ending == (-number, []) and contents(folder, hidden=False) == before
        assert run(name, folder) == (0, []) and contents(folder) == contents(folder, hidden=False)
    else:
        assert ending == (128 + number, [f"error: stopped by {number.name}"]) and contents(folder) == before


def test_a_signal_that_an_import_turns_into_another_error_is_still_one_message(folder):
    prelude = """
import narrowfloat
def importing():
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        raise ImportError("the extension failed to start")
narrowfloat.backends_available = importing
"""
    assert run("info", folder, prelude) == (130, ["error: stopped by SIGINT"])


def test_a_source_that_is_cut_short_inside_a_kernel_is_one_message(folder):
    prelude = """
from narrowfloat.checkpoints.pipeline import quantizer
def quantize(*arguments, original=quantizer.quantize, **options):
    os.truncate("../plain/model.safetensors", 0)
    return original(*arguments, **options)
quantizer.quantize = quantize
"""
    status, (message,) = run("quantize", folder, prelude)
    assert status == 1 and "was cut short" in message and not (folder / "out").exists()
