"""The gallery of a model's most confident misclassifications, as thumbnails or text excerpts."""

import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rocflow.io.images import ImageRows
from rocflow.io.pixels import infer_image_axes, to_array
from rocflow.io.rows import RowSource
from rocflow.store.version import Version

_THUMBNAIL_PIXELS = 112
_MAX_PNG_PIXELS = 40  # a thumbnail with a longer side is a JPEG
_MAX_EXCERPT_LENGTH = 240  # characters


@dataclass(frozen=True)
class MisclassifiedExample:
    """A misclassified row, with a thumbnail or a text excerpt of its input."""

    row_index: int  # in the dataset
    actual: str
    predicted: str
    score: float
    image: bytes = b""
    image_format: str = ""  # "png" or "jpeg"
    file_name: str = ""
    text: str = ""  # the excerpt, if the input is text


def _is_image_array(x: RowSource) -> bool:
    """Return whether each row of `x` is a numeric array shaped like a grey, RGB or RGBA image."""
    if x.dtype.kind not in "biuf" or x.header is not None:
        return False
    axes = infer_image_axes(x.shape[1:])
    return axes is not None and (axes.channels is None or x.shape[1 + axes.channels] in (1, 3, 4))


def _attach_thumbnail(example: MisclassifiedExample, pixels: NDArray[Any]) -> MisclassifiedExample:
    """Return a copy of `example` with a thumbnail of the image `pixels`.

    `pixels` has the shape (height, width) or (height, width, channels). Any alpha channel is
    dropped, and the values are min-max scaled to the range 0 to 255. The thumbnail is a PNG if
    neither of its sides exceeds `_MAX_PNG_PIXELS` pixels, and otherwise a JPEG.
    """
    pixels = np.atleast_3d(pixels)[..., :3].astype(np.float32)
    finite_values = pixels[np.isfinite(pixels)]
    min_value = finite_values.min() if finite_values.size else 0
    value_range = finite_values.max() - min_value if finite_values.size else 0
    # Rescale to 0-1, because the maximum may be 1, 16, 255 or 65,535, or the data standardised.
    intensities = np.clip(np.nan_to_num(pixels - min_value), 0, value_range) / (value_range or 1)
    if intensities.shape[2] == 1:
        intensities = intensities[..., 0]
    image = Image.fromarray((255 * intensities).round().astype(np.uint8))
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    image_format = "png" if max(image.size) <= _MAX_PNG_PIXELS else "jpeg"
    file = io.BytesIO()
    image.save(file, image_format, quality=80, optimize=True)
    return replace(example, image=file.getvalue(), image_format=image_format)


def _attach_input(example: MisclassifiedExample, x: RowSource) -> MisclassifiedExample:
    """Return a copy of `example` with a preview of the row `example.row_index` of the inputs `x`.

    For an image file, the preview is a thumbnail and the file name. For an image array, it is a
    thumbnail. For a text, it is the first `_MAX_EXCERPT_LENGTH` characters.
    """
    row_indices = np.array([example.row_index])
    (content,) = x.take_rows(row_indices)
    if isinstance(x, ImageRows):
        pixels = to_array(content, resize=min(_THUMBNAIL_PIXELS, *content.size))
        file_name = x.get_file_names(row_indices)[0]
        return _attach_thumbnail(replace(example, file_name=file_name), pixels)
    if len(x.shape) == 1:
        text = str(content)
        if len(text) > _MAX_EXCERPT_LENGTH:
            text = text[:_MAX_EXCERPT_LENGTH] + "…"
        return replace(example, text=text)
    axes = infer_image_axes(content.shape)
    if axes is not None and axes.channels is not None:
        content = np.moveaxis(content, axes.channels, -1)
    return _attach_thumbnail(example, content)


def _find_misclassifications(version: Version, max_count: int) -> list[MisclassifiedExample]:
    """Return up to `max_count` misclassified rows of `version`, most confident prediction first.

    All parts are searched. Plain scores are not comparable between parts, so those are ordered by
    their rank within each part. A row that several parts misclassify appears only once, at its
    first position in the order. The returned examples have no thumbnail or text excerpt.
    """
    from rocflow.stats.misclassifications import find_confident_misclassifications

    keyed_examples = []
    for part in version.load_parts():
        table = find_confident_misclassifications(part, max_count)
        row_indices = table["position"] if part.rows is None else part.rows[table["position"]]
        table_rows = zip(
            row_indices.tolist(), table["actual"], table["predicted"], table["score"], strict=True
        )
        # Raw scores are not comparable between parts, so those are interleaved by rank.
        for rank, (row_index, actual, predicted, score) in enumerate(table_rows):
            sort_key = rank if part.layout.output == "scores" else -score
            keyed_examples.append(
                (sort_key, MisclassifiedExample(row_index, actual, predicted, float(score)))
            )
    examples_by_row: dict[int, MisclassifiedExample] = {}
    for _, example in sorted(keyed_examples, key=lambda pair: pair[0]):
        examples_by_row.setdefault(example.row_index, example)
    return list(examples_by_row.values())[:max_count]


def build_gallery(version: Version, x: RowSource, max_count: int) -> list[MisclassifiedExample]:
    """Return up to `max_count` misclassified rows of `version`, most confident prediction first.

    `x` holds the model inputs of the whole dataset. Each returned example has a thumbnail or a text
    excerpt of its row of `x`. The list is empty if `x` holds neither images nor texts.
    """
    has_files_or_texts = len(x.shape) == 1 and x.dtype.kind in "OU"
    if not max_count or not (has_files_or_texts or _is_image_array(x)):
        return []
    return [_attach_input(example, x) for example in _find_misclassifications(version, max_count)]
