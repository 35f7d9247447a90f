"""An XMP packet as an RDF/XML tree. Editing keeps every other node, comment and prefix.

RDF allows a field as an attribute or as an element, and a structure with or without an inner
`rdf:Description`. Photo managers use all of these forms.
"""

from collections.abc import Iterator
from typing import Any

from lxml import etree

from serving.errors import UserError
from serving.limits import MAX_METADATA_BYTES

type Element = Any

_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "MPRI": "http://ns.microsoft.com/photo/1.2/t/RegionInfo#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
    "facecli": "urn:facecli:xmp:1.0/",
}
_EMPTY_PACKET = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}"/></x:xmpmeta>
<?xpacket end="w"?>""".encode()


class XmpError(UserError):
    """Metadata cannot be read. The message gives the reason, without the image's name."""


class XmpPacket:
    """Property and field names are `prefix:name`, with the standard prefix of the namespace."""

    def __init__(self, content: bytes = b"") -> None:
        if len(content) > MAX_METADATA_BYTES:
            raise XmpError(f"the XMP packet exceeds the limit of {MAX_METADATA_BYTES >> 20} MiB")
        self._is_new = not content.strip()
        parser = etree.XMLParser(resolve_entities=False)
        try:
            root = etree.fromstring(_EMPTY_PACKET if self._is_new else content.lstrip(), parser)
        except etree.XMLSyntaxError as error:
            raise XmpError(f"invalid XML: {error.msg}") from error
        self._tree = root.getroottree()
        self._rdf: Element = next(root.iter(_qualify("rdf:RDF")), None)
        if self._rdf is None or self._tree.docinfo.doctype:
            raise XmpError("not XMP: expected an rdf:RDF element and no DOCTYPE")

    def find_property(self, name: str) -> Element | None:
        return find_field(self._rdf, name)

    def get_text(self, name: str) -> str:
        return get_field_text(self._rdf, name)

    def get_strings(self, name: str) -> list[str]:
        """Return the items of an array. Some programs write a single item as plain text."""
        items = [item.text or "" for item in get_items(self.find_property(name))]
        return list(filter(None, map(str.strip, items or [self.get_text(name)])))

    def set_strings(self, name: str, values: list[str]) -> None:
        """Make the array hold `values`. Items that it already has keep their nodes."""
        if (element := self.find_property(name)) is None:
            element = self.add_property(name)
        if not get_items(element):
            element.text = None
            for description in _iterate_field_holders(self._rdf):
                description.attrib.pop(_qualify(name), None)
        array = get_or_add_array(element)
        missing_values = dict.fromkeys(values)
        for item in get_items(element):
            text = (item.text or "").strip()
            missing_values.pop(text, None)
            if text not in values:
                array.remove(item)
        for value in missing_values:
            add_field(array, "rdf:li", value)

    def add_property(self, name: str) -> Element:
        """Add an empty property, in a description of its own that declares its namespaces."""
        about = _qualify("rdf:about")
        subject = next((node.get(about) for node in self._rdf if node.get(about)), "")
        prefixes = [name.partition(":")[0]]
        prefixes += ["stArea", "stDim", "facecli"] if name == "mwg-rs:Regions" else []
        namespaces = {prefix: _NAMESPACES[prefix] for prefix in prefixes}
        tag = _qualify("rdf:Description")
        return add_field(etree.SubElement(self._rdf, tag, {about: subject}, namespaces), name)

    def serialize(self) -> bytes:
        if self._is_new:
            etree.indent(self._tree, " ")
        return etree.tostring(self._tree, encoding="utf-8") + b"\n"


def find_field(struct: Element | None, name: str) -> Element | None:
    fields = (holder.find(_qualify(name)) for holder in _iterate_field_holders(struct))
    return next((field for field in fields if field is not None), None)


def get_field_text(struct: Element | None, name: str) -> str:
    """Return a simple field's value, or an empty string if it is absent."""
    tag = _qualify(name)
    values = (node.get(tag) or node.findtext(tag) for node in _iterate_field_holders(struct))
    return next(filter(None, values), "").strip()


def add_field(parent: Element, name: str, text: str | None = None) -> Element:
    prefix = name.partition(":")[0]
    parent = next(parent.iterchildren(_qualify("rdf:Description")), parent)
    field = etree.SubElement(parent, _qualify(name), nsmap={prefix: _NAMESPACES[prefix]})
    field.text = text
    return field


def add_struct(parent: Element, name: str, fields: dict[str, str]) -> Element:
    struct = add_field(parent, name)
    mark_struct(struct)
    for field_name, text in fields.items():
        add_field(struct, field_name, text)
    return struct


def mark_struct(element: Element) -> None:
    """Declare an element without fields a structure, so that fields can be added to it."""
    if not len(element):
        element.set(_qualify("rdf:parseType"), "Resource")


def get_items(array_property: Element | None) -> list[Element]:
    return [] if array_property is None else array_property.findall(f"*/{_qualify('rdf:li')}")


def get_or_add_array(array_property: Element) -> Element:
    array = array_property.find("*")
    return add_field(array_property, "rdf:Bag") if array is None else array


def _iterate_field_holders(struct: Element | None) -> Iterator[Element]:
    if struct is not None:
        yield struct
        yield from struct.iterchildren(_qualify("rdf:Description"))


def _qualify(name: str) -> str:
    prefix, _, local_name = name.partition(":")
    return f"{{{_NAMESPACES[prefix]}}}{local_name}"
