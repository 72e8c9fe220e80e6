"""Pages and notebook cells. They hold no script and fetch nothing, and Jinja escapes every value."""

import io
from base64 import b64encode
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from vlm_data.visible import visible

_LOSSLESS_PIXELS = 1 << 16


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("vlm_data.view"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
    )
    environment.filters |= {"url": _data_url, "count": "{:,.0f}".format, "share": "{:.1%}".format}
    environment.filters["css"] = "{:.3%}".format
    return environment


def _data_url(image: Image.Image) -> str:
    kind = "png" if image.width * image.height <= _LOSSLESS_PIXELS else "jpeg"
    image.save(file := io.BytesIO(), kind, quality=92, subsampling=0)
    return f"data:image/{kind};base64,{b64encode(file.getvalue()).decode()}"
