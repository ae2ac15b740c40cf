"""The dashboard: one page that renders `GET /status`, and may load nothing else."""

import base64
import hashlib
from functools import cache
from importlib import resources
from string import Template


@cache
def render_dashboard() -> str:
    """Return the page's HTML, with its style and script inlined."""
    style = read_templates("theme.css", "dashboard.css")
    script = read_templates("dashboard_elements.js", "dashboard.js")
    sources = f"style-src {_compute_source_hash(style)}; script-src {_compute_source_hash(script)}"
    content_security_policy = f"default-src 'none'; connect-src 'self'; img-src data:; {sources}"
    page = Template(read_templates("dashboard.html"))
    return page.substitute(content_security_policy=content_security_policy, style=style, script=script)


def read_templates(*names: str) -> str:
    """Return the concatenated text of the files `names` in the templates directory."""
    directory = resources.files("stream_app.reporting.templates")
    return "\n".join((directory / name).read_text("utf-8") for name in names)


def _compute_source_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
