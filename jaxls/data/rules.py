"""The rules by which data is read and split. A run stores them, so a later release gives it the same data."""

import dataclasses
from typing import Literal

type ColorSpace = Literal["file", "srgb"]


@dataclasses.dataclass(frozen=True)
class DataRules:
    """Holds one value for each rule that has changed between releases. The defaults are those of a new run.

    Field names and values are stored in run.json and comparison.json.

    Attributes:
        grouping: Which examples share a split. "identical" means exact copies. "related" adds the members of a group,
            resized or recompressed photos, and rows that repeat far above chance.
        color_space: "srgb" converts an image by its ICC profile, and "file" keeps the values in its file.
        table_version: How tables and arrays of vectors are read and encoded. 1 is the version of release 0.5.0.
    """

    grouping: Literal["identical", "related"] = "related"
    color_space: ColorSpace = "srgb"
    table_version: Literal[1, 2] = 2


CURRENT_RULES = DataRules()
FORMAT_2_RULES = DataRules(grouping="identical", color_space="file", table_version=1)  # format 1 has them too
