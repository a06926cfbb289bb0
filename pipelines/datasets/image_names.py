"""Which files count as images, by name. Folders and archives follow the same rules."""

from cpns.pipelines.decode import FOREIGN_SUFFIXES

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".avif", ".jp2"),
    *(".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES + FOREIGN_SUFFIXES)


def is_hidden(name: str) -> bool:
    # iCloud leaves a hidden placeholder for a file that it has taken off the disk.
    return (name.startswith(".") and not name.endswith(".icloud")) or name in _SYSTEM_FOLDERS
