import json

import pytest

from tests.release.record import RECORDED


@pytest.fixture(params=sorted(RECORDED.glob("*/")), ids=lambda path: path.name)
def release(request):
    """The folder of what one release wrote."""
    return request.param


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_bytes())
