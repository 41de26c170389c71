"""HTML and SVG as trees. Nothing is ever pasted into markup, so an agent's text can only be text."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

from killcord.records.payloads import printable

Child = Element | str | None


def tag(name: str, /, *children: Child | Iterable[Child], **attributes: str | float | None) -> Element:
    """An underscore in an attribute's name is a hyphen, unless it ends the name.

    >>> html_of(tag("p", "<b>", tag("br"), "\\x1b", class_="note", aria_label='"'))
    '<p class="note" aria-label="&quot;">&lt;b&gt;<br>\\\\x1b</p>'
    """
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            text = printable(value) if isinstance(value, str) else f"{round(value, 1):g}"
            element.set(key.rstrip("_").replace("_", "-"), text)
    for group in children:
        for child in [group] if group is None or isinstance(group, Element | str) else group:
            _append(element, child)
    return element


def style(css: str) -> Element:
    """For the product's own style sheets only: HTML escapes nothing inside this element."""
    element = Element("style")
    element.text = css
    return element


def html_of(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")


def _append(parent: Element, child: Child) -> None:
    if isinstance(child, Element):
        parent.append(child)
    elif child and len(parent):
        parent[-1].tail = (parent[-1].tail or "") + printable(child)
    elif child:
        parent.text = (parent.text or "") + printable(child)
