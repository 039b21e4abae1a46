"""What a JPEG's header segments allow without decoding it."""

import re
from collections.abc import Iterator

SEQUENTIAL, PROGRESSIVE = {0xC0, 0xC1}, 0xC2  # frame headers
START_OF_SCAN = 0xDA
END_OR_METADATA = re.compile(rb"\xff[\xd9\xe0-\xef\xfe]")  # compressed data never holds these
# Tables, then JFIF and Adobe, which say how the colours are coded.
NEEDED = SEQUENTIAL | {PROGRESSIVE, 0xC4, 0xDB, 0xDD, 0xE0, 0xEE}
METADATA = {*range(0xE0, 0xF0), 0xFE} - NEEDED


def can_scale(data: bytes) -> bool:
    """Whether it can be decoded smaller. Asked to scale a lossless JPEG, simplejpeg overruns its buffer."""
    return any(marker in SEQUENTIAL or marker == PROGRESSIVE for marker, _, _ in _segments(data))


def without_metadata(data: bytes) -> bytes | None:
    """The same picture with no EXIF, XMP, IPTC or comment; None unless the file is a plain one.

    Plain means sequential, with nothing after the compressed data: phones append further pictures and
    clips, each with a location of its own.
    """
    kept = [data[:2]]
    for marker, start, end in _segments(data):
        if marker == PROGRESSIVE:
            break
        if marker == START_OF_SCAN:
            found = END_OR_METADATA.search(data, start)
            return b"".join([*kept, data[start:]]) if found and found.end() == len(data) else None
        if marker in NEEDED:
            kept.append(data[start:end])
    return None


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and end, up to the first scan or anything unusual."""
    start = 2
    while start + 4 <= len(data) and data[start] == 0xFF:
        marker, end = data[start + 1], start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if marker == START_OF_SCAN:
            yield marker, start, end
        if marker not in NEEDED and marker not in METADATA:
            return
        yield marker, start, end
        start = end
