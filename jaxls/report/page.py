"""Renders self-contained HTML pages, which have no scripts and fetch nothing."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style

from jaxls.report import charts, page_figures
from jaxls.report.svg import PAGE_STYLE, render_svg


def render_page(template_name: str, context: Mapping[str, Any], template_directory: Path | None = None) -> str:
    """Renders a template. It can call the functions of `page_figures`, and embed a figure with the `svg` filter.

    Args:
        template_name: The template's file name.
        context: The template's variables.
        template_directory: A directory of further templates, which may extend and import the package's.

    Returns:
        The HTML.
    """
    directories = [Path(__file__).with_name("templates"), *([template_directory] if template_directory else [])]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(directories), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    figure_indices = itertools.count()
    environment.filters["svg"] = lambda figure, description: render_svg(figure, description, next(figure_indices))
    environment.globals |= {"charts": charts, "page_figures": page_figures}
    with matplotlib.style.context(PAGE_STYLE, after_reset=True):
        return environment.get_template(template_name).render(context)
