"""Writes, checks and unpacks bundles. Loading one is `infire_jax.checkpoint`'s job."""

from infire_jax.bundle.compression import compress
from infire_jax.bundle.extraction import export
from infire_jax.bundle.inspection import Inspection, TensorReport, inspect
from infire_jax.bundle.summary import BundleSummary
from infire_jax.bundle.verification import verify

__all__ = ["BundleSummary", "Inspection", "TensorReport", "compress", "export", "inspect", "verify"]
