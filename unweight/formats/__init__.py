"""The weight formats, one to a file. docs/contributing.md says how to add one."""

from unweight.formats.base import Part, WeightFormat
from unweight.formats.floats import CODED, DENSE
from unweight.formats.int4 import INT4

__all__ = ["CODED", "DENSE", "INT4", "WEIGHTS", "Part", "WeightFormat"]

WEIGHTS: dict[str, WeightFormat] = {"unweight": CODED, "dense": DENSE}  # the choices of `--weights`
