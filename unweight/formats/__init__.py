"""The weight formats, one to a file. docs/contributing.md says how to add one."""

from unweight.formats.base import Part, WeightFormat
from unweight.formats.floats import CODED, DENSE
from unweight.formats.fp8 import FP8, Fp8
from unweight.formats.int4 import INT4
from unweight.formats.mxfp4 import MXFP4, Mxfp4

__all__ = ["CODED", "DENSE", "FP8", "INT4", "MXFP4", "WEIGHTS", "Fp8", "Mxfp4", "Part", "WeightFormat"]

WEIGHTS: dict[str, WeightFormat] = {"unweight": CODED, "dense": DENSE}  # the choices of `--weights`
