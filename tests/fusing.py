"""The path that layers take between Hopper's fused kernels, on the CPU's kernels and several devices."""

import contextlib
import dataclasses
from unittest import mock

import unweight


@contextlib.contextmanager
def fusing():
    """An engine that starts in this block leaves its sums as terms, and sends them in bfloat16."""
    usual = unweight.backend_for

    def fused(*arguments):
        return dataclasses.replace(usual(*arguments), fused=True)

    with mock.patch.object(unweight, "backend_for", fused):
        yield
