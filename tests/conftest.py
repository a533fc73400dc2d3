import pytest

import graphc as gx
from graphc.runtime.backend import BUILT_IN


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_seed():
    gx.seed(0)


@pytest.fixture(params=BUILT_IN)
def backend(request):
    return request.param
