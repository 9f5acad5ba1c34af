"""Pallas kernels for H100 and H200 cards. docs/gpu.md says how far they have been checked."""

from unweight.hopper.backend import Hopper, unsupported
from unweight.hopper.choices import Choice, Expand, LargeBatch, SmallBatch, bucket, candidates

__all__ = ["Choice", "Expand", "Hopper", "LargeBatch", "SmallBatch", "bucket", "candidates", "unsupported"]
