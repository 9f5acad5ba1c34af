import contextlib

import pytest

from tests.entry_points import local_server


@pytest.fixture
def serving(served_llm):
    """Starts a server with these options, and counts of its own, in front of the shared engine."""
    with contextlib.ExitStack() as stack:

        def start(**options):
            server = stack.enter_context(local_server(**options))
            server.serve(served_llm._text_engine)
            return server

        yield start
