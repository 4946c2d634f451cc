"""Child processes that do not pay for importing torch. Use `subprocess` to test what a process imports."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

EXIT_TIMEOUT_SECONDS = 300


def get_forkserver_context():
    """Return a multiprocessing context whose processes start with the modules of preload.py imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    return context


def run_script(script_path, *arguments, working_directory=".", environment=None):
    """Run `python SCRIPT_PATH ARGUMENTS` in a new process, with `environment` added, and assert that it succeeds."""
    argv = [str(argument) for argument in (script_path, *arguments)]
    process = get_forkserver_context().Process(
        target=_run_as_main, args=(argv, working_directory, dict(os.environ) | (environment or {}))
    )
    process.start()
    try:
        process.join(EXIT_TIMEOUT_SECONDS)
        assert process.exitcode == 0, f"{argv} has exit status {process.exitcode}"
    finally:
        process.terminate()


def _run_as_main(argv, working_directory, environment):
    multiprocessing.set_start_method(None, force=True)  # as in a new interpreter
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    runpy.run_path(argv[0], run_name="__main__")
