"""The bytes of image files that Pillow cannot write."""

import io
import struct
import zlib

import tifffile


def png(width, height, depth, colour_type, rows, *extra):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [header, *extra, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(*pages, zero_is_white=False, planes=False, **options):
    """Each page is (height, width, channels), in the array's own type and byte order."""
    file, colour = io.BytesIO(), pages[0].shape[2] in (3, 4)
    options.setdefault("photometric", "rgb" if colour else "miniswhite" if zero_is_white else "minisblack")
    with tifffile.TiffWriter(file, byteorder=pages[0].dtype.byteorder) as writer:
        for page in pages:
            layout = None if page.shape[2] == 1 else "separate" if planes else "contig"
            pixels = page.transpose(2, 0, 1) if planes else page if layout else page[..., 0]
            writer.write(pixels, planarconfig=layout, metadata=None, **options)
    return file.getvalue()
