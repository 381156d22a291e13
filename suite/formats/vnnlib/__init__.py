"""VNN-LIB 1.0 properties: any and/or of linear comparisons of outputs, over a union of boxes."""

from ibpbench.suite.formats.vnnlib.meaning import Comparison, Interval, Property, Region
from ibpbench.suite.formats.vnnlib.reader import parse_property, read_property

__all__ = ["Comparison", "Interval", "Property", "Region", "parse_property", "read_property"]
