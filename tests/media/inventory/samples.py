"""Build image files in memory, and add metadata and payloads to them byte by byte."""

import random
import string
import struct
import zlib
from io import BytesIO

import pillow_heif
import pillow_jxl  # noqa: F401  # registers the JXL format
from PIL import Image
from PIL.ExifTags import IFD

from nearshot.media.inventory.comparison import find_unique_content
from nearshot.media.inventory.reading import parse_inventory

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "JXL", "GIF", "BMP")
EXIF_FORMATS = FORMATS[:7]
NAMESPACES = {
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpMM": "http://ns.adobe.com/xap/1.0/mm/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "app": "https://example.org/app/",
}
SRGB_COLORANTS = ((0.436, 0.222, 0.014), (0.385, 0.717, 0.097), (0.143, 0.061, 0.714))
P3_COLORANTS = ((0.515, 0.241, -0.001), (0.292, 0.692, 0.042), (0.157, 0.067, 0.784))


def make_image(size=(64, 48), mode="RGB"):
    gradient = Image.linear_gradient("L").resize(size)
    return Image.merge("RGB", [gradient, gradient.rotate(90), gradient.rotate(180)]).convert(mode)


def encode_file(image_format="JPEG", image=None, *, xmp=None, **options):
    """Return the bytes of a file. `xmp` is stored in the way that the format requires."""
    image = image or make_image()
    if image_format == "TIFF" and xmp:
        exif = Image.Exif()
        exif.load(options.get("exif", b""))
        exif[700] = xmp
        options["exif"] = exif.tobytes()
    elif xmp and image_format != "PNG":
        options["xmp"] = xmp
    stream = BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(stream, enc_params={"preset": "ultrafast"}, **options)
    else:
        if image_format == "JXL":
            options.setdefault("lossless", True)
        image.save(stream, image_format, **options)
    if xmp and image_format == "PNG":
        return insert_png_chunk(stream.getvalue(), b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp)
    return stream.getvalue()


def parse_file(data):
    return parse_inventory(BytesIO(data))


def get_protection_reason(candidate, keeper=None):
    """Return the reason that protects `candidate`, by default against a plain JPEG."""
    return find_unique_content(parse_file(candidate), parse_file(keeper or encode_file()))


def make_exif(main=None, exif=None, gps=None):
    tags = Image.Exif()
    tags.update(main or {})
    for pointer, values in ((IFD.Exif, exif), (IFD.GPSInfo, gps)):
        if values:
            tags.get_ifd(pointer).update(values)
    return tags.tobytes()


def make_xmp(elements="", attributes=""):
    declarations = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    return (
        '<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>'
        '<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="Toolkit 1.0">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description rdf:about="" {declarations} {attributes}>{elements}</rdf:Description>'
        '</rdf:RDF></x:xmpmeta>  <?xpacket end="w"?>'
    ).encode()


def make_xmp_array(name, kind, *items):
    elements = "".join(f"<rdf:li>{item}</rdf:li>" for item in items)
    return f"<{name}><rdf:{kind}>{elements}</rdf:{kind}></{name}>"


def make_iptc(*datasets):
    """`datasets` are (number, text) pairs of the application record."""
    parts = [struct.pack(">BBBH", 28, 2, number, len(text)) + text for number, text in datasets]
    return b"".join(parts)


def make_icc_profile(colorants, description=b""):
    """Return a profile with only the tags that determine its gamut."""
    bodies = []
    for xyz in colorants:
        fixed_point_xyz = [round(value * 65536) for value in xyz]
        bodies.append(struct.pack(">4s4x3i", b"XYZ ", *fixed_point_xyz))
    bodies.append(description.ljust(20, b"\0"))
    table = b""
    for index, signature in enumerate((b"rXYZ", b"gXYZ", b"bXYZ", b"desc")):
        table += struct.pack(">4sII", signature, 180 + 20 * index, 20)
    header = struct.pack(">I8x4s4s4s12x4s88xI", 260, b"mntr", b"RGB ", b"XYZ ", b"acsp", 4)
    return header + table + b"".join(bodies)


def insert_jpeg_segment(data, marker, body):
    return data[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + data[2:]


def insert_photoshop_resource(data, resource_id, body):
    resource = struct.pack(">4sH2xI", b"8BIM", resource_id, len(body)) + body + bytes(len(body) % 2)
    return insert_jpeg_segment(data, 0xED, b"Photoshop 3.0\0" + resource)


def insert_png_chunk(data, chunk_type, body):
    checksum = zlib.crc32(chunk_type + body)
    chunk = struct.pack(">I4s", len(body), chunk_type) + body + struct.pack(">I", checksum)
    return data[:-12] + chunk + data[-12:]


def append_webp_chunk(data, chunk_type, body):
    data += struct.pack("<4sI", chunk_type, len(body)) + body + bytes(len(body) % 2)
    return data[:4] + struct.pack("<I", len(data) - 8) + data[8:]


def append_box(data, box_type, body):
    return data + struct.pack(">I4s", len(body) + 8, box_type) + body


def insert_gif_extension(data, label, body):
    return data[:-1] + bytes([0x21, label, len(body)]) + body + b"\0;"


def list_addition_kinds(image_format):
    """Return the kinds of unknown content that `encode_with_addition` can add to a format."""
    kinds = ["trailer"]
    if image_format in EXIF_FORMATS:
        kinds += ["exif", "xmp"]
    if image_format not in ("TIFF", "BMP", "JXL"):
        kinds.append("block")
    if image_format in ("JPEG", "PNG", "GIF"):
        kinds.append("text")
    if image_format == "JPEG":
        kinds += ["iptc", "photoshop"]
    return kinds


def encode_with_addition(rng: random.Random, kind, image_format, image=None, **options):
    """Encode a file that has one random field or payload of the given `kind`."""
    name = "".join(rng.choices(string.ascii_lowercase, k=8))
    content = rng.randbytes(rng.randint(1, 200))
    if kind == "exif":
        tags = {rng.randrange(0xD000, 0xEA00): rng.choice([name, content, rng.randrange(2**16)])}
        options["exif"] = make_exif(**{rng.choice(["main", "exif", "gps"]): tags})
    elif kind == "xmp":
        options["xmp"] = make_xmp(attributes=f'{rng.choice(list(NAMESPACES))}:{name}="{name}"')
    data = encode_file(image_format, image, **options)
    if kind == "trailer":
        return data + content
    if kind == "iptc":
        return insert_photoshop_resource(data, 0x404, make_iptc((rng.randrange(200, 256), content)))
    if kind == "photoshop":
        return insert_photoshop_resource(data, rng.randrange(4000, 5000), content)
    if kind == "block":
        return _add_unknown_block(rng, data, image_format, name[:4].encode(), content)
    if kind == "text":
        return add_comment(data, image_format, name.encode())
    return data


def add_comment(data, image_format, text):
    if image_format == "JPEG":
        return insert_jpeg_segment(data, 0xFE, text)
    if image_format == "PNG":
        return insert_png_chunk(data, b"tEXt", b"Comment\0" + text)
    return insert_gif_extension(data, 0xFE, text)


def _add_unknown_block(rng, data, image_format, block_type, content):
    if image_format == "JPEG":
        return insert_jpeg_segment(data, rng.randrange(0xE0, 0xF0), block_type + content)
    if image_format == "PNG":
        return insert_png_chunk(data, block_type[:2] + block_type[2:].title(), content)
    if image_format == "WEBP":
        return append_webp_chunk(data, block_type, content)
    if image_format == "GIF":
        return insert_gif_extension(data, 0xFF, block_type + content)
    return append_box(data, block_type, content)
