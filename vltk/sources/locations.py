"""Whether a text is the URL or the file name of an image, or of a video."""

import re

IMAGE_EXTENSIONS = "jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|p[bgp]m"
IMAGE_NAME = re.compile(rf"\.(?:{IMAGE_EXTENSIONS})(?:#\d+)?$", re.IGNORECASE)  # Flickr adds `#0`
VIDEO_EXTENSIONS = "mp4|m4v|mov|webm|mkv|avi|flv|mpe?g|ogv|wmv|3gp|m2ts|m?ts"
VIDEO_NAME = re.compile(rf"\.(?:{VIDEO_EXTENSIONS})$", re.IGNORECASE)
MEDIA_NAME = re.compile(f"{IMAGE_NAME.pattern}|{VIDEO_NAME.pattern}", re.IGNORECASE)
URL = re.compile(r"https?://", re.IGNORECASE)
# Pages that are known to hold a video, which yt-dlp finds.
SITE = re.compile(
    r"https?://((www|m|player)\.)?(youtube\.com/(watch|shorts/|embed/|v/)|youtu\.be/|vimeo\.com/(video/)?\d"
    r"|dailymotion\.com/video/|bilibili\.com/video/|tiktok\.com/@[^/]+/video/)",
    re.IGNORECASE,
)


def is_location(cell: str, ending: re.Pattern[str] = MEDIA_NAME) -> bool:
    cell = cell.strip()
    return "\t" not in cell and bool(URL.match(cell) or (ending.search(cell) and "://" not in cell))


def names_video(cell: str) -> bool:
    return bool(SITE.match(cell) or VIDEO_NAME.search(_without_query(cell)))


def names_image(cell: str) -> bool:
    return bool(IMAGE_NAME.search(_without_query(cell)))


def _without_query(cell: str) -> str:
    return re.split("[?#]", cell, maxsplit=1)[0] if URL.match(cell) else cell
