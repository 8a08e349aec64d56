"""Converts a Matplotlib figure to an inline SVG element that uses the page's fonts and colors."""

import io
import re
import warnings
from typing import Any
from xml.etree import ElementTree

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from jaxls.report.charts import COLORS

# Figures for a page must be both created and rendered in this style.
PAGE_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # keeps text as text, which the browser can draw in any script
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.titley": 1,  # skips the slow automatic placement
    "axes.titlepad": 5,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), COLORS["muted"]),
    **dict.fromkeys(("xtick.bottom", "ytick.left"), False),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
}
_CSS_COLORS = {value: f"var(--{name})" for name, value in COLORS.items()}


def render_svg(figure: Figure, description: str, figure_index: int) -> Markup:
    """Returns `figure` as an `<svg>` element, in which all text is escaped.

    Args:
        figure: A figure in `PAGE_STYLE`.
        description: The text for screen readers.
        figure_index: A number that is unique in the page, which makes the element's IDs unique and deterministic.
    """
    buffer = io.StringIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.hashsalt": str(figure_index)}):
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the font only measures the text
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    root = ElementTree.fromstring(buffer.getvalue())
    _minify_element(root)
    view_box = root.attrib["viewBox"]
    root.attrib = {"viewBox": view_box, "width": view_box.split()[2], "role": "img", "aria-label": description}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _minify_element(element: ElementTree.Element) -> None:
    """Removes namespaces, plain groups, indentation and the global style sheet, in place."""
    element.tag, element.tail = element.tag.rpartition("}")[2], None
    element.text = element.text if element.tag == "text" else None
    element.attrib = {name.rpartition("}")[2]: _minify_attribute(name, value) for name, value in element.items()}
    if element.tag == "g":
        element.attrib.pop("id", None)
    if element.get("transform", "").startswith(("rotate(0 ", "rotate(-0 ")):
        del element.attrib["transform"]
    children = []
    for child in element:
        _minify_element(child)
        if child.tag != "style":
            children += list(child) if child.tag == "g" and not child.attrib else [child]
    element[:] = children
    # The markers of a scatter plot all have one style, which they can inherit.
    if (
        element.tag == "g"
        and len(styles := {child.get("style") for child in children}) == 1
        and (style := styles.pop())
    ):
        element.set("style", style)
        for child in children:
            del child.attrib["style"]


def _minify_attribute(name: str, value: str) -> str:
    if name == "style":
        value = re.sub(r"font-family: [^;]*;?", "", value)
        value = re.sub(r"#[0-9a-f]{6}", lambda match: _CSS_COLORS.get(match[0], match[0]), value)
        return re.sub(r"([:;]) +", r"\1", value)
    if name in ("d", "x", "y"):
        return " ".join(re.sub(r"(\.\d\d)\d+", r"\1", value).split())
    return value
