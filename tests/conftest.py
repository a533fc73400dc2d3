import functools
import shutil
import sys

import pytest

import graphc as gx
from emulator import Emulator
from graphc.runtime.backend import BUILT_IN
from graphc_backends.cupy import discovery

REAL_DEVICE = discovery.device


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        choices=["auto", "real", "emulator"],
        default="auto",
        help="where the cupy backend runs: by default on a GPU if there is one, and on the emulator otherwise",
    )


@functools.cache
def uses_real_gpu(config):
    if config.getoption("gpu") == "emulator":
        return False
    try:
        REAL_DEVICE()
    except gx.GraphcError as error:
        if config.getoption("gpu") == "real":
            raise pytest.UsageError(str(error)) from None
        return False
    return True


def pytest_report_header(config):
    return f"cupy backend: on {REAL_DEVICE().name if uses_real_gpu(config) else 'the emulator'}"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_seed():
    gx.seed(0)


@pytest.fixture
def quick_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.fixture
def emulate(monkeypatch):
    """A function that puts the cupy backend on a new emulator, and returns that."""
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")

    def install(*arguments, **options):
        device = Emulator(*arguments, **options)
        monkeypatch.setattr(discovery, "device", lambda: device)
        return device

    return install


@pytest.fixture
def gpu(request):
    """The device that the cupy backend runs on in this test."""
    return REAL_DEVICE() if uses_real_gpu(request.config) else request.getfixturevalue("emulate")()


def _backend(name):
    """A rejected persistent kernel still gives right results, so only its warning can fail a test."""
    marks = [pytest.mark.gpu, pytest.mark.filterwarnings("error:the persistent kernel")]
    return pytest.param(name, marks=marks if name == "cupy" else [])


@pytest.fixture(params=[_backend(name) for name in BUILT_IN])
def backend(request):
    if request.param == "cupy":
        request.getfixturevalue("gpu")
    return request.param
