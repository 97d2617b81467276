"""Record the properties of an XMP packet, independently of how its RDF is serialized."""

import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser

from nearshot.media.inventory import fields
from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.spans import Budget, ParseError, Span
from nearshot.media.inventory.technical import (
    WRITER_KEYS,
    is_technical_event_member,
    is_technical_field,
)

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_WRAPPER_TAGS = ("{adobe:ns:meta/}xmpmeta", "{adobe:ns:meta/}xapmeta")
_TOOLKIT_ATTRIBUTES = {"{adobe:ns:meta/}xmptk", "{adobe:ns:meta/}xaptk"}
_ARRAY_KINDS = {f"{_RDF}Bag": "bag", f"{_RDF}Seq": "seq", f"{_RDF}Alt": "alt"}
_SYNTAX_ATTRIBUTES = frozenset({f"{_RDF}about", "about", f"{_RDF}parseType", _LANGUAGE})
# A packet can bind any prefix to a namespace, so only these namespaces get a short key.
_PREFIXES = {
    "http://purl.org/dc/elements/1.1/": "dc",
    "http://ns.adobe.com/xap/1.0/": "xmp",
    "http://ns.adobe.com/xap/1.0/mm/": "xmpMM",
    "http://ns.adobe.com/xmp/note/": "xmpNote",
    "http://ns.adobe.com/photoshop/1.0/": "photoshop",
    "http://ns.adobe.com/tiff/1.0/": "tiff",
    "http://ns.adobe.com/exif/1.0/": "exif",
    "http://ns.adobe.com/exif/1.0/aux/": "aux",
    "http://cipa.jp/exif/1.0/": "exifEX",
    "http://www.gimp.org/xmp/": "GIMP",
}
_EXIF_MIRROR_PREFIXES = ("exif:", "exifEX:", "tiff:", "aux:", "xmp:Rating")
# The bit position of each member of exif:Flash in the EXIF tag.
_FLASH_SHIFTS = {"Fired": 0, "Return": 1, "Mode": 3, "Function": 5, "RedEyeMode": 6}
_FLASH_BOOLEANS = {"false": 0, "true": 1}
_MAX_DEPTH = 48
_MAX_NODE_COUNT = 100_000
_MAX_NAME_LENGTH = 512
_MAX_PATH_LENGTH = 1024
_LONG_NAMESPACE = re.compile(rb"""\sxmlns[^=\s]*+\s*+=\s*+("[^"]{257}|'[^']{257})""")


@dataclass(frozen=True, order=True)
class _XmpNode:
    """A value of the XMP data model."""

    name: str  # "{namespace}name", or "" for an array item
    kind: str  # "text", "struct", "bag", "seq" or "alt"
    text: str = ""
    language: str = ""
    children: tuple["_XmpNode", ...] = ()  # sorted, unless `kind` is "seq"


class _PacketBuilder(TreeBuilder):
    """Builds the element tree within limits, and collects prefixes and comments."""

    def __init__(self) -> None:
        super().__init__()
        self.prefixes: dict[str, str] = {}
        self.comments: list[str] = []
        self._depth = 0

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        if max(map(len, [tag, attributes.get(_LANGUAGE, ""), *attributes])) > _MAX_NAME_LENGTH:
            raise ParseError(f"an XMP name is longer than {_MAX_NAME_LENGTH} characters")
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ParseError(f"XMP is nested more than {_MAX_DEPTH} deep")
        return super().start(tag, attributes)

    def end(self, tag: str, /) -> Element:
        self._depth -= 1
        return super().end(tag)

    def start_ns(self, prefix: str, namespace: str) -> None:
        self.prefixes[namespace] = prefix

    def comment(self, text: str | None, /) -> None:  # type: ignore[override]
        self.comments.append(text or "")

    def pi(self, target: str, text: str | None = None, /) -> None:  # type: ignore[override]
        if target not in ("xpacket", "adobe-xap-filters"):
            self.comment(f"{target} {text}")


def add_xmp(builder: InventoryBuilder, packet: Span) -> None:
    """Record every property of `packet`. Unordered arrays compare as sets."""
    with builder.fall_back_to_payload("XMP data", packet):
        data = packet.read().strip(b"\0 \t\r\n")
        if not data:
            return
        _check_limits(data, packet.budget)
        packet_builder = _PacketBuilder()
        parser = XMLParser(target=packet_builder)
        parser.feed(data.decode())
        for description in _find_descriptions(parser.close()):
            for node in _parse_members(description):
                _add_property(builder, node, packet_builder.prefixes)
        for comment in packet_builder.comments:
            fields.add_text(builder, "a comment in its XMP data", "comment", comment)


def _check_limits(data: bytes, budget: Budget) -> None:
    """Reject what would exhaust memory inside the XML parser, where no callback can stop it."""
    node_count = data.count(b"<") + data.count(b"=")
    if node_count > _MAX_NODE_COUNT or b"<!DOCTYPE" in data or _LONG_NAMESPACE.search(data):
        raise ParseError("XMP has too many nodes, a document type or an overlong namespace")
    budget.charge(operation_count=2 * node_count)


def _find_descriptions(root: Element) -> list[Element]:
    _require_no_text(root)
    descriptions: list[Element] = []
    for rdf in list(root) if root.tag in _WRAPPER_TAGS else [root]:
        _require_no_text(rdf)
        if {*root.keys(), *rdf.keys()} - _TOOLKIT_ATTRIBUTES:
            raise ParseError("XMP has attributes outside rdf:Description")
        if rdf.tag != f"{_RDF}RDF" or any(child.tag != f"{_RDF}Description" for child in rdf):
            raise ParseError("XMP has elements outside rdf:Description")
        descriptions.extend(rdf)
    return descriptions


def _require_no_text(element: Element) -> None:
    for text in (element.text, *(child.tail for child in element)):
        if text and text.strip():
            raise ParseError("XMP has text between its elements")


def _parse_attributes(element: Element) -> list[_XmpNode]:
    members = []
    for name, text in element.items():
        if name not in _SYNTAX_ATTRIBUTES:
            members.append(_XmpNode(name, "text", fields.normalize_text(text)))
    return members


def _parse_members(element: Element) -> list[_XmpNode]:
    _require_no_text(element)
    return _parse_attributes(element) + [_parse_value(child) for child in element]


def _parse_value(element: Element) -> _XmpNode:
    name = "" if element.tag == f"{_RDF}li" else element.tag
    language = element.get(_LANGUAGE, "").lower().removeprefix("x-default")
    attributes = _parse_attributes(element)
    if len(element) == 0 and not attributes:
        return _XmpNode(name, "text", fields.normalize_text(element.text or ""), language)
    if len(element) == 1 and not attributes:
        child = element[0]
        if child.tag == f"{_RDF}Description":
            _require_no_text(element)
            element = child
        elif child.tag in _ARRAY_KINDS:
            _require_no_text(element)
            kind, items = _ARRAY_KINDS[child.tag], _parse_members(child)
            return _XmpNode(
                name, kind, "", language, tuple(items if kind == "seq" else sorted(items))
            )
    return _XmpNode(name, "struct", "", language, tuple(sorted(_parse_members(element))))


def _add_property(builder: InventoryBuilder, node: _XmpNode, prefixes: dict[str, str]) -> None:
    namespace, _, local_name = node.name.removeprefix("{").rpartition("}")
    has_standard_namespace = namespace in _PREFIXES
    prefix = _PREFIXES.get(namespace) or prefixes.get(namespace, "")
    label = f"XMP {prefix}:{local_name}"
    name = f"{prefix}:{local_name}" if has_standard_namespace else f"xml:{node.name}"
    key = fields.get_canonical_key(name)
    if key in WRITER_KEYS:
        builder.add_writer(node.text)
    elif key == "xmpMM:History":
        _add_history(builder, label, key, node)
    if is_technical_field(key):
        return
    if name == "exif:Flash" and node.kind == "struct":
        fields.add_numbers(builder, label, name, [_pack_flash(node)])
    elif not has_standard_namespace and not node.text and not node.children:
        builder.add_field(label, name, "")  # an unknown property counts even if it is blank
    else:
        _add_value(builder, label, name, node)


def _add_history(builder: InventoryBuilder, label: str, key: str, history: _XmpNode) -> None:
    """Record each event's program, and the members that describe more than a save."""
    for event in history.children:
        for member in event.children:
            member_name = member.name.rpartition("}")[2]
            if member_name == "softwareAgent":
                builder.add_writer(member.text)
            if member.children or not is_technical_event_member(member_name, member.text):
                builder.add_field(label, key, repr(member))


def _add_value(builder: InventoryBuilder, label: str, name: str, node: _XmpNode) -> None:
    is_mirror = name.startswith(_EXIF_MIRROR_PREFIXES)
    if node.language:
        name = f"{name}[{node.language}]"
    if len(name) > _MAX_PATH_LENGTH:
        raise ParseError(f"the path of an XMP member is longer than {_MAX_PATH_LENGTH} characters")
    if node.kind == "text":
        add_text = fields.add_exif_mirror if is_mirror else fields.add_text
        add_text(builder, label, name, node.text)
    elif node.kind == "struct":
        for member in node.children:
            _add_value(builder, label, f"{name}/{member.name}", member)
    elif node.kind == "seq" and len(node.children) > 1 and not _is_keyword_list(name):
        if is_mirror and all(_is_plain_text(item) for item in node.children):
            text = "; ".join(item.text for item in node.children)
            fields.add_exif_mirror(builder, label, name, text)
        else:
            builder.add_field(label, name, repr(node.children))
    else:
        for item in node.children:
            if item.kind == "text" and not item.name:
                _add_value(builder, label, name, item)
            else:  # the members of an item belong together, such as a face's name and area
                builder.add_field(label, name, repr(item))


def _is_keyword_list(name: str) -> bool:
    """digiKam writes its tags as an ordered array, although their order means nothing."""
    return name == "dc:subject" or name.endswith("}TagsList")


def _is_plain_text(item: _XmpNode) -> bool:
    return item == _XmpNode("", "text", item.text)


def _pack_flash(node: _XmpNode) -> int:
    """Convert the XMP structure exif:Flash to the bit field of the EXIF tag."""
    code = 0
    for member in node.children:
        text = member.text.lower()
        value = _FLASH_BOOLEANS[text] if text in _FLASH_BOOLEANS else int(text)
        code |= value << _FLASH_SHIFTS[member.name.rpartition("}")[2]]
    return code
