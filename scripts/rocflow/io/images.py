"""Image files as a row source: discovery, validation, decoding and EXIF orientation.

The files are either found in one subdirectory per class, or listed in a column of a table.
"""

import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from rocflow.errors import InputError
from rocflow.formatting import quote_value
from rocflow.hashing import hash_json
from rocflow.io.array import InputArray
from rocflow.io.directories import walk_directory
from rocflow.io.files import check_input_file, translate_parse_errors
from rocflow.io.pixels import MAX_PIXELS, has_high_bit_depth
from rocflow.io.rows import RowSource, validate_row_indices
from rocflow.parallel import make_chunks, map_parallel
from rocflow.records import IntArray

MAX_IMAGE_FILES = 2_000_000
PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm"),
    # These cannot be decoded. They are listed so that they raise an error and are not skipped.
    *(".heic", ".avif", ".jp2", ".dcm"),
)
_DIGITS_PATTERN = re.compile(r"([0-9]+)")
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PLANAR_CONFIGURATION_SEPARATE = 2  # a TIFF file that stores each band separately
_TRANSPOSING_ORIENTATIONS = range(2, 9)
_FILES_PER_TASK = 4  # amortises the cost of dispatching a task to a thread


class ImageRows(RowSource):
    """A row source of image files, each decoded to a Pillow image in its stored mode and size.

    `row_metadata.values` holds the file paths, relative to `directory`. Only the files at
    `active_indices` (by default all) are part of the dataset and of its digest.
    """

    def __init__(
        self,
        directory: Path,
        row_metadata: InputArray,
        scanned_directories: Sequence[Path] = (),
        active_indices: IntArray | None = None,
    ) -> None:
        self.directory = directory
        self.row_metadata = row_metadata
        self.scanned_directories = tuple(scanned_directories)
        self._active_indices = active_indices
        self.name = row_metadata.name
        self.shape = (len(row_metadata),)
        self.header = None
        self.dtype = np.dtype(object)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageRows, (
            self.directory,
            self.row_metadata,
            self.scanned_directories,
            self._active_indices,
        )

    @property
    def active_indices(self) -> IntArray:
        """The indices of the rows whose image files the dataset uses; by default all rows."""
        return np.arange(len(self)) if self._active_indices is None else self._active_indices

    def get_file_names(self, row_indices: IntArray) -> list[str]:
        """Return the image path of each row at `row_indices`, not joined to `self.directory`."""
        return list(self.row_metadata.values[validate_row_indices(row_indices, len(self))])

    def get_file_paths(self, row_indices: IntArray) -> list[str]:
        """Return the image path of each row at `row_indices`.

        `self.directory` is prepended to each relative path.
        """
        prefix = os.path.join(self.directory, "")  # noqa: PTH118 (a Path for each row is slow)
        file_names = self.get_file_names(row_indices)
        return [name if name.startswith("/") else prefix + name for name in file_names]

    @cached_property
    def files(self) -> tuple[Path, ...]:
        """The paths of the image files that the dataset uses, one for each of `active_indices`."""
        return tuple(map(Path, self.get_file_paths(self.active_indices)))

    def compute_digest(self, file_digests: Mapping[Path, str]) -> str:
        """Return one hash of `self.active_indices` and the names and contents of those rows' files.

        `file_digests` maps each path in `self.files` to the hash of that file's content. The names
        are hashed because they may determine the labels, or be passed to a user's scoring function.
        Of an absolute path, only the last component is hashed.
        """
        file_names = [
            name.rpartition("/")[2] if name[0] == "/" else name
            for name in self.get_file_names(self.active_indices)
        ]
        content_digests = [file_digests[path] for path in self.files]
        return hash_json([self.active_indices.tolist(), file_names, content_digests])

    def take_rows(self, row_indices: IntArray) -> NDArray[Any]:
        """Return the decoded images at `row_indices` as an object array."""
        images = self.map_images(lambda image: image, row_indices)
        return np.fromiter(images, object, len(row_indices))

    def map_images[T](
        self, transform: Callable[[Image.Image], T], row_indices: IntArray
    ) -> Iterator[T]:
        """Decode the images at `row_indices` in parallel, and yield `transform(image)` in order.

        `transform` runs on the decoding thread, so that few full-size images are in memory at once.
        """
        paths = self.get_file_paths(row_indices)

        def process_chunk(chunk: slice) -> list[T]:
            return [transform(decode_image(path)) for path in paths[chunk]]

        return chain.from_iterable(
            map_parallel(process_chunk, make_chunks(len(paths), _FILES_PER_TASK))
        )

    def select_rows(self, row_indices: IntArray) -> ImageRows:
        """Return a new `ImageRows` that has only the files at `row_indices`, in that order."""
        row_metadata = self.row_metadata.take_rows(row_indices)
        return ImageRows(
            self.directory, row_metadata, self.scanned_directories, self._active_indices
        )

    def require_files(self, active_indices: IntArray | None = None) -> ImageRows:
        """Check that the files of the rows at `active_indices` exist, and return an updated copy.

        The copy keeps every row, but only the rows at `active_indices` contribute to its `files`
        and its digest. If `active_indices` is None, all rows are checked. Raises InputError if a
        checked path is empty or does not exist, or if more than `MAX_IMAGE_FILES` rows are to be
        checked.
        """
        metadata = self.row_metadata
        images = ImageRows(self.directory, metadata, self.scanned_directories, active_indices)
        row_indices = images.active_indices
        _check_file_count(self.name, len(row_indices))
        blank_mask = metadata.values[row_indices] == ""
        if blank_mask.any():
            raise metadata.build_missing_value_error(row_indices[blank_mask.argmax()])
        exists_mask = np.fromiter(map(os.path.isfile, self.get_file_paths(row_indices)), bool)
        if not exists_mask.all():
            row_index = row_indices[exists_mask.argmin()]
            raise InputError(
                f"{self.directory / metadata.values[row_index]} does not exist. {self.name} lists"
                f" this file in {metadata.format_row(row_index)}, and"
                f" {np.count_nonzero(~exists_mask):,} of its {len(row_indices):,} files are"
                f" missing.\nWrite each path relative to {quote_value(self.directory)}, including"
                " the file extension."
            )
        return images

    def get_directory_labels(self) -> InputArray:
        """Return one label per image: the first directory in the image's relative path.

        For example, cat/a/1.png has the label "cat". The labels are converted to integers if all of
        them are integers without leading zeros. Raises InputError for an image that is not in a
        subdirectory.
        """
        file_names = self.row_metadata.values
        unlabelled_name = next((name for name in file_names if "/" not in name), None)
        if unlabelled_name is not None:
            raise InputError(
                f"{self.directory / unlabelled_name} is not in a class subdirectory, so it has no"
                " label.\nMove it into the subdirectory of its class, or set `y` to the labels."
            )
        class_names = [name.partition("/")[0] for name in file_names]
        labels = np.array(class_names, object)
        if all(map(_INTEGER_PATTERN.fullmatch, set(class_names))):
            labels = labels.astype(int)
        return InputArray(f"the subdirectories of {self.directory}", labels)


def decode_image(path: str) -> Image.Image:
    """Decode the file at `path`, and return a Pillow image with the file's colour mode and size.

    A 16-bit greyscale image is converted to little-endian byte order. Raises InputError if the file
    is unreadable, corrupt or in an unsupported format, if the image has more than `MAX_PIXELS`
    pixels, or if Pillow would silently drop some of the image's bits, bands or pages.
    """
    with translate_parse_errors(path, "a JPEG, PNG, TIFF, BMP, WebP, GIF or PPM image"):
        try:
            with Image.open(path, formats=PILLOW_FORMATS) as image:
                _check_image_header(path, image)
                image.load()
        except Image.DecompressionBombError:
            raise _build_pixel_limit_error(path) from None
        except OSError:
            check_input_file(Path(path))
            raise
    if image.mode.startswith("I;16") and image.mode != "I;16":
        # Pillow can resize 16-bit images only in little-endian byte order.
        return Image.fromarray(np.asarray(image).astype(np.uint16))
    return image


def has_exif_orientation(image: Image.Image) -> bool:
    """Return whether the EXIF data of `image` specifies a rotation or a flip."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
    except SyntaxError, struct.error:  # the pixels are valid even if the EXIF data is corrupt
        return False


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Return `image` rotated and flipped as its EXIF orientation specifies.

    Returns `image` itself if there is no orientation to apply. This includes a decoded TIFF image,
    because Pillow applies a TIFF file's orientation during decoding.
    """
    return ImageOps.exif_transpose(image) if has_exif_orientation(image) else image


def _build_pixel_limit_error(path: str) -> InputError:
    return InputError(
        f"{path} has more pixels than the limit of {MAX_PIXELS:,}.\n"
        "Downscale the image, or split it into tiles."
    )


def _check_image_header(path: str, image: Any) -> None:
    """Raise InputError if the opened Pillow `image` is too large or would be decoded incompletely.

    The size limit is `MAX_PIXELS` pixels. Decoding is incomplete for a 16-bit colour image, for a
    TIFF file with more bands than Pillow reads, and for a TIFF file whose second page has the size
    of the first page. `path` identifies the file in the error message.
    """
    size = image.size
    if size[0] * size[1] > MAX_PIXELS:
        raise _build_pixel_limit_error(path)
    if not has_high_bit_depth(image) and _has_16_bit_samples(image):
        raise InputError(
            f"{path} has several channels of 16 bits, of which Pillow reads only 8 bits.\nSave it"
            " as 16-bit greyscale or 8-bit colour, or save the pixels of all images as .npy."
        )
    if image.format != "TIFF":
        return
    _check_tiff_bands(path, image)
    if image.is_animated:
        image.seek(1)
        if image.size == size:  # a second page of another size is a thumbnail
            raise InputError(
                f"{path} is a stack of {image.n_frames} images; expected one image per file.\n"
                "Save each image to a separate file, or save the stacks as .npy."
            )
        image.seek(0)


def _has_16_bit_samples(image: Any) -> bool:
    """Return whether the file behind the Pillow `image` stores 16 bits per channel.

    `image` must be opened but not yet decoded, because Pillow discards this information on
    decoding.
    """
    return any(re.search(";16[BLN]", str(tile[3])) for tile in image.tile)


def _check_tiff_bands(path: str, image: Any) -> None:
    """Raise InputError if the TIFF `image` stores more bands (channels) than Pillow decodes.

    Extra bands are tolerated in a colour image with interleaved bands, because they are usually
    padding or alpha. `path` identifies the file in the error message.
    """
    stored_count = image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1)
    decoded_count = len(image.getbands())
    planar_configuration = image.tag_v2.get(ExifTags.Base.PlanarConfiguration)
    is_planar = planar_configuration == _PLANAR_CONFIGURATION_SEPARATE
    # In interleaved colour pixels, an extra sample is usually padding or alpha.
    if stored_count > decoded_count and (is_planar or decoded_count < 3):
        raise InputError(
            f"{path} has {stored_count} bands, of which Pillow reads only {decoded_count}.\nSave"
            " the bands that the model uses as greyscale or 8-bit RGB, or save the pixels of all"
            " images as .npy."
        )


def _get_natural_sort_key(name: str) -> tuple[list[Any], str]:
    """Return a sort key that compares digits in `name` numerically: 2.png precedes 10.png.

    The trailing "/" of a directory name is ignored.
    """
    name = name.removesuffix("/")
    tokens: list[Any] = _DIGITS_PATTERN.split(name)
    tokens[1::2] = map(int, tokens[1::2])
    return tokens, name


def _is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _raise_link_cycle_error(link: Path) -> None:
    raise InputError(
        f"{link} is a symbolic link to a directory that contains it.\nRemove the link."
    )


def _list_image_entries(directory: Path) -> dict[Path, list[str]]:
    """Return the names of the image files and subdirectories in each directory of a tree.

    The keys are `directory` and every directory below it. The name of a subdirectory ends with "/".
    Names that start with a dot, and `__MACOSX`, are skipped. Raises InputError for a cycle of
    symbolic links, or for more than `MAX_IMAGE_FILES` images.
    """
    entries_by_directory: dict[Path, list[str]] = {}
    file_count = 0
    for subdirectory, names in walk_directory(directory, _is_ignored_name, _raise_link_cycle_error):
        image_names = [name for name in names if name.lower().endswith(_IMAGE_SUFFIXES)]
        file_count += len(image_names)
        _check_file_count(directory, file_count)
        entries_by_directory[subdirectory] = image_names
        if subdirectory != directory:
            entries_by_directory[subdirectory.parent].append(f"{subdirectory.name}/")
    return entries_by_directory


def _iter_sorted_paths(
    directory: Path, prefix: str, entries_by_directory: Mapping[Path, list[str]]
) -> Iterator[str]:
    """Yield the path of each image under `directory`, recursively, with 2.png before 10.png.

    Each path is relative to `directory`, and has the string `prefix` prepended.
    `entries_by_directory` is the directory listing that `_list_image_entries` returns.
    """
    for name in sorted(entries_by_directory[directory], key=_get_natural_sort_key):
        if name.endswith("/"):
            yield from _iter_sorted_paths(directory / name, prefix + name, entries_by_directory)
        else:
            yield prefix + name


def _check_image_directory(directory: Path) -> None:
    if not directory.is_dir():
        cause = "is not a directory" if directory.exists() else "does not exist"
        raise InputError(
            f"{directory} {cause}.\nSet `images` to the directory of the image files. Relative"
            f" paths are resolved against {Path.cwd()}."
        )


def _check_file_count(name: object, file_count: int) -> None:
    if file_count > MAX_IMAGE_FILES:
        raise InputError(
            f"{name} has more image files than the limit of {MAX_IMAGE_FILES:,}.\n"
            "List a subset of the files in a table, or move a subset to another directory."
        )


def scan_image_directory(directory: Path) -> ImageRows:
    """Find the image files under `directory`, recursively, and return them as an `ImageRows`.

    The files are sorted by path, with digits compared numerically, so 2.png precedes 10.png. Hidden
    files and directories are skipped. Raises InputError if `directory` is not a directory, contains
    no images, contains more than `MAX_IMAGE_FILES` images, or contains a cycle of symbolic links.
    """
    _check_image_directory(directory)
    entries_by_directory = _list_image_entries(directory)
    relative_paths = list(_iter_sorted_paths(directory, "", entries_by_directory))
    if not relative_paths:
        raise InputError(
            f"{directory} contains no image files.\nSet `images` to a directory with one"
            " subdirectory of JPEG, PNG or TIFF files per class."
        )
    row_metadata = InputArray(str(directory), np.array(relative_paths, object))
    return ImageRows(directory, row_metadata, sorted(entries_by_directory))


def open_listed_images(directory: Path, file_names: InputArray) -> ImageRows:
    """Return an `ImageRows` with one row for each image path in `file_names`.

    A relative path is resolved against `directory`, and backslashes are read as path separators.
    Raises InputError if `directory` is not a directory. To check that the files exist, call
    `ImageRows.require_files` on the result.
    """
    _check_image_directory(directory)
    posix_names = [name.replace("\\", "/") for name in file_names.values]
    return ImageRows(directory, replace(file_names, values=np.array(posix_names, object)))
