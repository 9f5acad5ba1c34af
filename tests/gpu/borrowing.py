"""Collects another module's tests again, with the fixtures and markers of the module that borrows them."""

import functools
import inspect


def borrow(namespace, *tests):
    """The tests keep their parameters, but not their need of the interpreter."""
    for test in tests:
        copy = functools.wraps(test)(lambda *, _test=test, **fixtures: _test(**fixtures))
        copy.pytestmark = [mark for mark in getattr(test, "pytestmark", ()) if mark.name != "pallas"]
        assert namespace.setdefault(test.__name__, copy) is copy, f"two tests are named {test.__name__}"


def steered(kernel, interpret):
    """The kernel, on the card or in the interpreter whatever its caller asks for."""
    return lambda *given, **named: kernel(*given, **named | {"interpret": interpret})


def all_that_take(fixture, module):
    tests = [value for name, value in vars(module).items() if name.startswith("test_")]
    return [test for test in tests if fixture in inspect.signature(test).parameters]
