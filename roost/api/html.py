"""HTML for Jupyter. Every string is escaped, unless it is `Html` that this module built."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import cycle

from fit.units import format_size

HUES = ("#2f74d0", "#d2622a", "#1f8f72", "#8a56cf", "#c9407a", "#96790f", "#1787a3", "#5d8a27")
GREYS = {"other programs": "#8b909a", "headroom": "#8b909a66", "free": "#8b909a22"}
LABEL_SHARE = 0.08
"""A narrower segment is named only in the legend."""
UNBROKEN_CHARACTERS = 20

Share = tuple[str, float, str]
"""A label, its bytes and its CSS background."""


class Html(str):
    __slots__ = ()


def tag(name: str, *children: object, style: str = "") -> Html:
    inner = "".join(c if isinstance(c, Html) else escape(str(c)) for c in children)
    styled = f' style="{escape(style)}"' if style else ""
    return Html(f"<{name}{styled}>{inner}</{name}>")


def card(*children: object) -> str:
    """The classes keep Jupyter from reading dollar signs in a name as mathematics."""
    inner = tag("div", *children, style="max-width:860px;line-height:1.5")
    return f'<div class="tex2jax_ignore mathjax_ignore">{inner}</div>'


def headline(title: str, text: str, colour: str = "inherit") -> Html:
    return tag("p", tag("b", title, style=f"color:{colour}"), " ", text, style="margin:4px 0")


def note(text: str) -> Html:
    return tag("div", text, style="opacity:.75;font-size:90%")


def folded(title: str, *children: object) -> Html:
    return tag("details", tag("summary", title, style="cursor:pointer"), *children)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    def line(kind: str, cells: Sequence[object]) -> Html:
        wraps = ("normal" if len(str(cell)) > UNBROKEN_CHARACTERS else "nowrap" for cell in cells)
        styles = (f"text-align:left;white-space:{wrap}" for wrap in wraps)
        return tag("tr", *(tag(kind, c, style=s) for c, s in zip(cells, styles, strict=True)))

    body = [line("td", row) for row in rows]
    if not body:
        return Html()
    return tag("table", tag("thead", line("th", heads)), tag("tbody", *body), style="margin:8px 0")


def hues(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(HUES)))


def model_share(name: str, size_bytes: float, hue: str, parked: bool) -> Share:
    """A model's segment of a bar, which is paler if the model is parked."""
    return (f"{name} (parked)", size_bytes, f"{hue}66") if parked else (name, size_bytes, hue)


def bar(title: str, shares: Sequence[Share]) -> Html:
    shares = [share for share in shares if share[1] > 0]
    total = sum(size for _, size, _ in shares)
    blocks, legend = [], []
    for label, size, paint in shares:
        named = size / total >= LABEL_SHARE and paint in HUES
        style = f"width:{size / total:.2%};background-color:{paint};overflow:hidden;color:#fff"
        blocks.append(tag("div", label if named else "", style=style))
        swatch = tag("span", "■ ", style=f"color:{paint}")
        legend.append(tag("span", swatch, f"{label} {format_size(size)}", style="margin-right:1em"))
    strip = "display:flex;height:24px;line-height:24px;white-space:nowrap;text-align:center"
    return tag(
        "div",
        tag("div", title),
        tag("div", *blocks, style=f"{strip};font-size:12px;border-radius:5px;overflow:hidden"),
        tag("div", *legend, style="font-size:85%"),
        style="margin:8px 0",
    )
