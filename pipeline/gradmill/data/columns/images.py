"""Images, whether files in class folders, or paths or bytes in a column."""

import io
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradmill import uris
from gradmill.data.files import IMAGE_SUFFIXES, DataFile
from gradmill.targets import require

_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM", b"II*\x00", b"MM\x00*", b"P5", b"P6")


def is_image(value: Any) -> bool:
    return hasattr(value, "getbands")


def refers_to_image(cell: Any, paths: bool) -> bool:
    if isinstance(cell, Mapping):
        return set(cell) == {"bytes", "path"}  # as Hugging Face datasets store them
    if isinstance(cell, bytes):
        return cell.startswith(_SIGNATURES) or cell[8:12] == b"WEBP"
    return isinstance(cell, DataFile) or (paths and isinstance(cell, str) and cell.lower().endswith(IMAGE_SUFFIXES))


def decode(cell: Any, table: DataFile | None) -> Any:
    """The upright PIL image in a cell. A relative path starts beside its table, else in the working directory."""
    pillow, operations = require("PIL.Image", "Reading images"), require("PIL.ImageOps", "Reading images")
    if isinstance(cell, Mapping):
        cell = cell["bytes"] or cell["path"]
    if is_image(cell):
        return cell
    if not cell:
        raise ValueError("the cell is empty")
    if not isinstance(cell, bytes):
        with (cell if isinstance(cell, DataFile) else _find(cell.strip(), table)).open() as handle:
            cell = handle.read()
    try:
        image = pillow.open(io.BytesIO(cell))
        image.load()
        return operations.exif_transpose(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        reason = "its format is unknown" if isinstance(error, pillow.UnidentifiedImageError) else error
        raise ValueError(f"the image is corrupt: {reason}") from None


def pixels(image: Any, channels: int | None) -> np.ndarray:
    """Channels, height and width, from 0 to 1."""
    if image.mode.startswith("I") or image.mode == "F":
        grey = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
        return np.repeat(grey[None], channels or 1, axis=0)
    own = "L" if image.mode in ("1", "L", "LA") else "RGB"
    array = np.asarray(image.convert({1: "L", 3: "RGB", 4: "RGBA"}.get(channels or 0, own)), np.float32) / 255
    return np.ascontiguousarray(np.atleast_3d(array).transpose(2, 0, 1))


def _find(path: str, table: DataFile | None) -> DataFile:
    candidates = []
    if table is not None and not uris.is_uri(path) and not path.startswith(("/", "~")):
        candidates.append((table.filesystem, posixpath.join(posixpath.dirname(table.path), path.replace("\\", "/"))))
    for filesystem, place in [*candidates, uris.resolve(path)]:
        try:
            return DataFile(filesystem, *posixpath.split(posixpath.normpath(place))).inspected()
        except FileNotFoundError:
            continue
    raise ValueError(f"there is no image at {uris.redact(path)}")
