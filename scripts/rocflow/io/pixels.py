"""Conversion of images to arrays (colour, resize, crop), and inference of an array's image axes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rocflow.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSize = int | Sequence[int]  # one side, or (height, width)

MAX_PIXELS = 80_000_000  # of one image
MIN_SIDE_PIXELS = 4
MAX_ASPECT_RATIO = 8  # a more elongated array is more likely a signal or a table of features
_COMMON_CHANNEL_COUNTS = (1, 3, 4)


class ImageAxes(NamedTuple):
    """The indices of the height, width and channel axes in the shape of one image."""

    height: int
    width: int
    channels: int | None


def infer_image_axes(shape: Sequence[int]) -> ImageAxes | None:
    """Guess which axes of `shape` are an image's height, width and channels.

    `shape` is the shape of one model input, without the batch axis. Returns None if the input is
    probably not an image: `shape` does not have 2 or 3 axes, the height or the width is below
    `MIN_SIDE_PIXELS`, or the aspect ratio is above `MAX_ASPECT_RATIO`.
    """
    if len(shape) == 2:
        axes = ImageAxes(0, 1, None)
    elif len(shape) == 3:
        axes = ImageAxes(1, 2, 0) if _is_channels_first(shape) else ImageAxes(0, 1, 2)
    else:
        return None
    short_side, long_side = sorted((shape[axes.height], shape[axes.width]))
    if short_side < max(MIN_SIDE_PIXELS, long_side / MAX_ASPECT_RATIO):
        return None
    return axes


def _is_channels_first(shape: Sequence[int]) -> bool:
    """Return whether the three-axis `shape` is probably (channels, height, width).

    False means that (height, width, channels) is more likely.
    """
    first_length, middle_length, last_length = shape
    if last_length in _COMMON_CHANNEL_COUNTS:
        return first_length < MIN_SIDE_PIXELS
    if first_length in _COMMON_CHANNEL_COUNTS:
        return True
    if first_length == middle_length:
        return False
    return middle_length == last_length or first_length < last_length


def has_high_bit_depth(image: Image) -> bool:
    """Return whether `image` is greyscale with more than 8 bits per pixel.

    Pillow's `Image.convert` would clip the values of such an image to 255.
    """
    return image.mode.startswith(("I", "F"))


def _convert_mode(image: Image, mode: str) -> Image:
    """Return `image` converted to the Pillow colour `mode`, such as "RGB" or "L".

    A greyscale image with more than 8 bits per pixel is returned unchanged.
    """
    if image.mode == mode or has_high_bit_depth(image):
        return image
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns about a direct conversion
    return image.convert(mode)


def compute_histogram(image: Image) -> NDArray[Any]:
    """Return a (3, 256) array that counts the pixels of `image` by RGB channel and intensity.

    For a greyscale image with more than 8 bits per pixel, the result instead has one row, with one
    count for each distinct intensity that occurs.
    """
    if has_high_bit_depth(image):
        return np.unique(np.asarray(image), return_counts=True)[1][None]
    return np.reshape(_convert_mode(image, "RGB").histogram(), (3, -1))


def to_array(
    image: Image,
    color: str | None = "rgb",
    resize: ImageSize | None = None,
    interpolation: str | None = "bilinear",
    crop: ImageSize | None = None,
) -> NDArray[Any]:
    """Convert the colours of `image`, resize it, crop it, and return the pixel values unscaled.

    `color` is "rgb", "bgr" or "grey"; None means "rgb". The result has the shape (height, width,
    3), or (height, width) for "grey".

    `resize` and `crop` are in pixels, and work like torchvision's `Resize` and `CenterCrop`. Each
    is (height, width), None to skip the step, or one number: the shorter side for `resize`, and the
    side of a square for `crop`. `interpolation` names a Pillow resampling filter; None means
    "bilinear". Raises InputError if a step would produce more than `MAX_PIXELS` pixels.
    """
    from PIL.Image import Resampling

    image = _convert_mode(image, "L" if color == "grey" else "RGB")
    if resize is not None:
        resampling = Resampling[(interpolation or "bilinear").upper()]
        size = _compute_resized_size(image, resize)
        _check_pixel_count(*size)
        image = image.resize(size, resampling)
    if crop is not None:
        width, height = _to_width_and_height(crop)
        _check_pixel_count(width, height)
        left = _compute_crop_offset(image.width, width)
        top = _compute_crop_offset(image.height, height)
        image = image.crop((left, top, left + width, top + height))
    pixels = np.asarray(image)
    if color != "grey" and pixels.ndim == 2:
        return np.repeat(pixels[..., None], 3, axis=2)
    return pixels[..., ::-1] if color == "bgr" else pixels


def _to_width_and_height(size: ImageSize) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-1], size[0])


def _compute_resized_size(image: Image, size: ImageSize) -> tuple[int, int]:
    """Return the (width, height) in pixels to which `image` is to be resized.

    `size` is either (height, width) or a single number. A single number is the new length of the
    shorter side, and the aspect ratio is then preserved.
    """
    width, height = _to_width_and_height(size)
    if not isinstance(size, int) and len(size) == 2:
        return width, height
    if image.width <= image.height:
        return width, int(width * image.height / image.width)
    return int(height * image.width / image.height), height


def _compute_crop_offset(image_length: int, crop_length: int) -> int:
    """Return the pixel coordinate at which a centred crop starts along one axis of an image.

    `image_length` and `crop_length` are the sizes along that axis, in pixels. If the crop is larger
    than the image, the result can be negative, and Pillow pads the crop with black.
    """
    if image_length >= crop_length:
        return round((image_length - crop_length) / 2)
    return -((crop_length - image_length) // 2)


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(
            f"`preprocess` would produce an image of {width:,} by {height:,} pixels; the limit is"
            f" {MAX_PIXELS:,}.\nSet a smaller `resize` or `crop`, as [height, width]."
        )
