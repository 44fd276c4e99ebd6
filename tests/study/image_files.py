"""The bytes of image files that Pillow cannot write."""

import struct
import zlib


def png(width, height, depth, colour_type, rows, *extra):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [header, *extra, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(pixels, *, zero_is_white=False, planes=False, deflate=False):
    """(height, width, 1 or 3), in the array's own type and byte order."""
    height, width, channels = pixels.shape
    order = ">" if pixels.dtype.byteorder == ">" else "<"
    strips = [part.tobytes() for part in (pixels.transpose(2, 0, 1) if planes else [pixels])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = [len(strip) for strip in strips]
    tags = {
        256: [width],
        257: [height],
        258: [8 * pixels.itemsize] * channels,
        259: [8 if deflate else 1],
        262: [2 if channels == 3 else 1 - zero_is_white],
        273: [8 + sum(sizes[:index]) for index in range(len(strips))],
        277: [channels],
        279: sizes,
        284: [1 + planes],
        339: [1 + "uif".index(pixels.dtype.kind)] * channels,
    }
    body, entries = b"".join(strips), b""
    for tag, values in tags.items():
        packed = struct.pack(f"{order}{len(values)}H", *values).ljust(4, b"\0")
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(f"{order}I", 8 + len(body))
        entries += struct.pack(f"{order}HHI", tag, 3, len(values)) + packed
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)
