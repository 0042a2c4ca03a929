"""Render the Jinja templates of the HTML pages."""

import jinja2


def render_template(template: str, **content: object) -> str:
    """Return the template file `template` of this package, rendered with escaped `content`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuvae.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**content)
