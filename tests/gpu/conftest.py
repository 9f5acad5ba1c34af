"""Tests for a card. They borrow the bodies of other tests, and give them its kernels and its shapes."""

import logging

import jax
import pytest


@pytest.fixture(scope="session")
def interpret(pytestconfig):
    return pytestconfig.getoption("gpu_on_cpu")


@pytest.fixture
def needs_cards():
    def needs(count):
        if len(jax.devices()) < count:
            pytest.skip(f"needs {count} cards")

    return needs


@pytest.fixture
def without_fallback(caplog):
    """An engine whose kernels or graphs fail goes on without them, so the test itself would pass."""
    yield
    records = [*caplog.get_records("setup"), *caplog.get_records("call")]
    warnings = [each.getMessage() for each in records if each.levelno >= logging.WARNING]
    assert [text for text in warnings if any(sign in text for sign in ("slow path", "check", "graph"))] == []
