"""Pieces of a self-contained HTML page. Everything that is not marked as `Html` is escaped."""

import base64
import html
import io
from collections.abc import Iterable, Sequence

import numpy as np
import soundfile
from PIL import Image

from speech_datamodule.storage.outputs import Kind, starts_with

_START = '<!doctype html><meta charset="utf-8">'
_STYLE = """
body{font:14px/1.45 system-ui,sans-serif;color:#1c2430;max-width:1100px;margin:24px auto;padding:0 16px}
h1{font-size:22px}h2{font-size:16px;margin:20px 0 6px}main{display:flex;flex-wrap:wrap;column-gap:40px}
table{border-collapse:collapse}th{color:#5b6675;font-weight:500}td{overflow-wrap:anywhere;max-width:420px}
td,th{text-align:left;padding:3px 14px 3px 0;border-bottom:1px solid #e3e7ec}
rect{fill:#2f6fb5}text{font-size:11px;fill:#5b6675}img{width:300px;height:64px;display:block}audio{height:32px;width:220px}
"""
_COLOURS = np.array([[12, 16, 48], [47, 111, 181], [120, 200, 170], [253, 240, 160]])
_BINS, _WIDTH, _HEIGHT = 40, 320, 90


class Html(str):
    pass


def tag(name: str, *children: object) -> Html:
    inside = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}>{inside}</{name}>")


def section(title: str, *children: object) -> Html:
    return tag("section", tag("h2", title), *children)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    return tag(
        "table",
        tag("tr", *(tag("th", name) for name in header)),
        *(tag("tr", *(tag("td", c) for c in row)) for row in rows),
    )


def histogram(values: np.ndarray) -> Html:
    counts, edges = np.histogram(values, _BINS)
    step, heights = _WIDTH / _BINS, counts / max(counts.max(), 1) * _HEIGHT
    bars = "".join(
        f'<rect x="{n * step}" y="{_HEIGHT - height:.1f}" width="{step - 1}" height="{height:.1f}">'
        f"<title>{count}</title></rect>"
        for n, (height, count) in enumerate(zip(heights, counts, strict=True))
    )
    ends = f'<text y="{_HEIGHT + 13}">{edges[0]:.3g}</text>'
    ends += f'<text x="{_WIDTH}" y="{_HEIGHT + 13}" text-anchor="end">{edges[-1]:.3g}</text>'
    return Html(f'<svg width="{_WIDTH}" height="{_HEIGHT + 16}">{bars}{ends}</svg>')


def picture(features: np.ndarray) -> Html:
    """Draws (frames, bins) as a PNG, with time across and low bins at the bottom."""
    low, high = np.percentile(features, [1, 99.5])
    levels = np.clip((features.T[::-1] - low) / max(high - low, 1e-9), 0, 1) * (len(_COLOURS) - 1)
    pixels = np.stack([np.interp(levels, range(len(_COLOURS)), channel) for channel in _COLOURS.T], axis=-1).astype(
        np.uint8
    )
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return Html(f'<img alt="spectrogram" src="data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}">')


def player(samples: np.ndarray, sample_rate: int) -> Html:
    soundfile.write(content := io.BytesIO(), samples.clip(-1, 1), sample_rate, format="WAV")
    return Html(f'<audio controls src="data:audio/wav;base64,{base64.b64encode(content.getvalue()).decode()}"></audio>')


def kind(command: str, title_start: str) -> Kind:
    return Kind(f"a page that {command} wrote", starts_with(f"{_START}<title>{title_start}".encode()))


def document(title: str, sections: Iterable[Html]) -> str:
    head = f"{_START}{tag('title', title)}<style>{_STYLE}</style>"
    return head + tag("body", tag("h1", title), tag("main", *sections))
