"""Shared fixtures, and the markers that follow from using them. CONTRIBUTING.md describes the markers."""

import gc
import os
import pickle
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

# Fixtures import `detection` in their bodies, so that tests of `splits` alone do not pay for importing torch.

FIXTURE_MARKERS = {"real_data": "data", "trained_run": "slow", "yolov2_run": "slow"}
MINIMAL_OPTIONS = {"img_size": 64, "batch_size": 4, "epochs": 1, "device": "cpu"}


def pytest_configure():
    """Collect garbage as rarely as the command line does. Importing torch and tracing allocate millions of objects."""
    gc.set_threshold(100_000)


def pytest_collection_finish():
    """Exclude the imported modules and the test items from all later garbage collections."""
    gc.freeze()


def pytest_unconfigure():
    """Let the last collection free the frozen objects, or Triton's bindings report them as leaks."""
    gc.unfreeze()


def pytest_itemcollected(item):
    """Mark a test by the fixtures that it uses, directly or through other fixtures."""
    for fixture_name, marker in FIXTURE_MARKERS.items():
        if fixture_name in item.fixturenames:
            item.add_marker(marker)


def pytest_runtest_setup(item):
    """Skip the tests marked `gpu` if there is no CUDA device."""
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("requires a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of public datasets, which are not in the repository. Skip the test if there is none."""
    directory = os.environ.get("STRATADET_TEST_DATA")
    if not directory:
        pytest.skip("STRATADET_TEST_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function `(name, build)` that calls `build(directory)` in only one of the xdist workers.

    Each worker gets a copy of the result, which must be picklable.
    """
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent

    def load_or_build(name, build):
        result_path = base_directory / f"{name}.pickle"
        with FileLock(base_directory / f"{name}.lock"):
            if not result_path.exists():
                result_path.write_bytes(pickle.dumps(build(tmp_path_factory.mktemp(name))))
            return pickle.loads(result_path.read_bytes())

    return load_or_build


@pytest.fixture(scope="session")
def shapes(build_once):
    """Return the directory of a VOC dataset of 40 synthetic images: 32 in trainval and 8 in test. Do not modify it."""
    from detection.data.synthetic import write_shapes

    def write_dataset(directory):
        write_shapes(directory / "shapes", 40)
        return directory / "shapes"

    return build_once("data", write_dataset)


@pytest.fixture
def file_server(tmp_path):
    """Serve the files in `file_server.directory` over HTTP at the loopback address `file_server.url`."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield SimpleNamespace(directory=directory, url=f"http://127.0.0.1:{http_server.server_port}")
        http_server.shutdown()


@pytest.fixture
def unreachable_url():
    """Return the URL of a loopback port that is bound but not listening, so connections to it are refused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.fixture
def stratadet(capsys):
    """Return a function that runs a command in this process, checks its exit status and returns stdout and stderr."""
    from detection.cli import main

    def run_command(*arguments, status=0):
        actual_status = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert actual_status == status, output
        return output

    return run_command


@pytest.fixture
def minimal_options():
    """Return options of `detection.train` that train the default detector for about a second."""
    return {"config": "demo", **MINIMAL_OPTIONS}


@pytest.fixture
def yolov2_options():
    """Return options of `detection.train` that train YOLOv2 for about a second."""
    return {"config": "yolov2-demo", **MINIMAL_OPTIONS}


def train_on_shapes(shapes, recipe, parent_directory, epoch_repeats):
    """Train for five epochs: a few seconds, which reach a validation mAP50 of about 0.6 to 0.7."""
    import detection

    options = MINIMAL_OPTIONS | {"epochs": 5, "epoch_repeats": epoch_repeats}
    return detection.train(shapes, recipe, parent_directory / "run", **options)


@pytest.fixture(scope="session")
def trained_run(shapes, build_once):
    """Return a run of the default detector, trained on `shapes`. Do not modify its files."""
    return build_once("trained", partial(train_on_shapes, shapes, "demo", epoch_repeats=2))


@pytest.fixture(scope="session")
def yolov2_run(shapes, build_once):
    """Return a run of YOLOv2, trained on `shapes`. Do not modify its files."""
    return build_once("yolov2", partial(train_on_shapes, shapes, "yolov2-demo", epoch_repeats=5))


@pytest.fixture
def isolated_registry():
    """Restore the detector registry after a test that registers detectors."""
    from detection.config import DETECTORS

    original_detectors = dict(DETECTORS)
    yield
    DETECTORS.clear()
    DETECTORS.update(original_detectors)
