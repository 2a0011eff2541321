"""Tests of discovering, decoding and preprocessing image files."""

import pickle
import struct
import zlib
from itertools import accumulate

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base

from rocflow.config.schema import ArrayConfig
from rocflow.hashing import hash_file
from rocflow.io import images as images_module
from rocflow.io.pixels import infer_image_axes, to_array
from rocflow.io.sources import open_rows

GREY_PHOTOMETRIC = 1
RGB_PHOTOMETRIC = 2
RNG = np.random.default_rng(0)
RGB_PIXELS = RNG.integers(256, size=(21, 34, 3), dtype=np.uint8)
PIXELS_16_BIT = RNG.integers(2**16, size=(21, 34), dtype=np.uint16)


@pytest.fixture
def save_images(tmp_path):
    def save_image_files(*names, image=None, **options):
        for name in names:
            (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            (image or Image.fromarray(RGB_PIXELS)).save(tmp_path / "images" / name, **options)
        return ArrayConfig(images=tmp_path / "images")

    return save_image_files


def decode_first_image(spec):
    return open_rows(spec).take_rows(np.array([0]))[0]


def encode_png(width, height, bit_depth, colour_type, data):
    def encode_chunk(chunk_type, body):
        return (
            struct.pack(">I", len(body))
            + chunk_type
            + body
            + struct.pack(">I", zlib.crc32(chunk_type + body))
        )

    header = struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0)
    body = (
        encode_chunk(b"IHDR", header)
        + encode_chunk(b"IDAT", zlib.compress(data))
        + encode_chunk(b"IEND", b"")
    )
    return b"\x89PNG\r\n\x1a\n" + body


def test_directory_scan_uses_natural_order_and_skips_hidden_files(save_images):
    names = ["c2/2.png", "c2/10.JPG", "c2/deep/1.tif", "c10/a9.png", "c10/a10.jpeg"]
    spec = save_images(*names[::-1], "c2/._2.png", ".cache/1.png", "__MACOSX/c2/2.png")
    (spec.images / "c2" / "notes.txt").write_text("no image")
    x = pickle.loads(pickle.dumps(open_rows(spec)))
    assert x.get_file_names(np.arange(len(x))) == names
    assert x.get_directory_labels().values.tolist() == ["c2"] * 3 + ["c10"] * 2
    assert list(x.files) == [spec.images / name for name in names]
    assert {path.name for path in x.scanned_directories} == {"images", "c2", "deep", "c10"}


def test_integer_subdirectory_names_become_integer_labels(save_images, assert_input_error):
    assert open_rows(save_images("10/a.png", "9/a.png")).get_directory_labels().values.tolist() == [
        9,
        10,
    ]
    assert_input_error(
        ["loose.png", "not in a class subdirectory"],
        open_rows(save_images("loose.png")).get_directory_labels,
    )


def test_only_active_listed_files_must_exist(save_images, save_source, assert_input_error):
    images = save_images("b/007.png", "a.png").images
    spec = save_source(
        "path,y\nb/007.png,1\ngone.png,0\na.png,1\n,0\n", column="path", images=images
    )
    x = open_rows(spec).require_files(np.array([0, 2]))
    assert (len(x), list(x.files)) == (4, [images / "b/007.png", images / "a.png"])
    assert_input_error(["gone.png", "row 1 (line 3)"], open_rows(spec).require_files, np.arange(3))
    assert_input_error(["missing value", "row 3"], open_rows(spec).require_files)


def test_digest_changes_with_file_content(save_images):
    def compute_digest(spec):
        x = open_rows(spec)
        return x.compute_digest({file: hash_file(file) for file in x.files})

    original_digest = compute_digest(save_images("a/1.png", "a/2.png"))
    assert compute_digest(save_images("a/2.png")) == original_digest
    assert (
        compute_digest(save_images("a/2.png", image=Image.fromarray(RGB_PIXELS[::-1])))
        != original_digest
    )


def test_take_rows_preserves_requested_order(save_images):
    for index in range(23):
        spec = save_images(f"a/{index}.png", image=Image.new("L", (index + 1, 3)))
    row_indices = RNG.permutation(23)
    assert [
        image.width - 1 for image in open_rows(spec).take_rows(row_indices)
    ] == row_indices.tolist()


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *((mode, "a/1.png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *((mode, "a/1.jpg") for mode in ("L", "RGB", "CMYK")),
        ("RGB", "a/1.tiff"),
    ],
)
def test_every_mode_converts_to_rgb_or_grey(save_images, mode, name):
    spec = save_images(name, image=Image.fromarray(RGB_PIXELS).convert(mode))
    with Image.open(spec.images / name) as stored_image:
        np.testing.assert_array_equal(
            to_array(decode_first_image(spec)), stored_image.convert("RGB"), strict=False
        )
        np.testing.assert_array_equal(
            to_array(decode_first_image(spec), "grey"), stored_image.convert("L")
        )
    np.testing.assert_array_equal(
        to_array(decode_first_image(spec), "bgr"), to_array(decode_first_image(spec))[..., ::-1]
    )


@pytest.mark.filterwarnings("error")
def test_transparent_palette_converts_without_warning(save_images):
    image = Image.fromarray(RGB_PIXELS).convert("P")
    spec = save_images("a/1.png", image=image, transparency=bytes(range(256)))
    np.testing.assert_array_equal(to_array(decode_first_image(spec)), image.convert("RGB"))


@pytest.mark.parametrize(
    ("name", "byte_order"), [("a/1.png", "<"), ("a/1.tif", "<"), ("a/1.tif", ">")]
)
def test_16_bit_images_keep_their_value_range(save_images, name, byte_order):
    image = decode_first_image(
        save_images(name, image=Image.fromarray(PIXELS_16_BIT.astype(f"{byte_order}u2")))
    )
    np.testing.assert_array_equal(to_array(image, "grey"), PIXELS_16_BIT, strict=True)
    np.testing.assert_array_equal(to_array(image), np.dstack([PIXELS_16_BIT] * 3), strict=True)
    expected = Image.fromarray(PIXELS_16_BIT.astype(np.float32)).resize(
        (16, 10), Image.Resampling.BILINEAR
    )
    np.testing.assert_allclose(to_array(image, "grey", resize=10), expected, atol=1)


@pytest.mark.parametrize(
    ("resize", "interpolation", "crop", "wide_checksum", "tall_checksum"),
    [
        (16, "bilinear", 14, 2606330293, 3237983817),
        (16, "bicubic", (13, 20), 864858188, 3029907792),
        ((9, 30), "nearest", 12, 470490840, 3580007735),
        (50, "lanczos", 45, 3167139147, 1924586254),
    ],
)
def test_resize_and_crop_match_torchvision(
    resize, interpolation, crop, wide_checksum, tall_checksum
):
    """The checksums are the CRC-32 of `resize` and `center_crop` outputs from torchvision 0.29."""
    image = Image.fromarray((np.arange(21 * 34 * 3) * 37 % 251).astype(np.uint8).reshape(21, 34, 3))
    for oriented_image, expected in (
        (image, wide_checksum),
        (image.transpose(Image.Transpose.TRANSPOSE), tall_checksum),
    ):
        assert (
            zlib.crc32(to_array(oriented_image, "rgb", resize, interpolation, crop).tobytes())
            == expected
        )


def test_resize_beyond_pixel_limit_is_rejected(assert_input_error):
    assert_input_error("limit is 80,000,000", to_array, Image.new("L", (1, 9000)), resize=256)


def test_decode_error_names_the_file(save_images, assert_input_error):
    spec = save_images("a/1.png")
    x = open_rows(spec)
    file = spec.images / "a/1.png"
    for expected_text, content in [
        ("truncated", file.read_bytes()[:500]),
        ("not a JPEG", b"<html>Not found</html>"),
        ("is empty", b""),
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\n"),
        ("limit of 80,000,000", encode_png(9000, 9000, 8, 0, b"")),
        ("limit of 80,000,000", encode_png(10**5, 10**5, 8, 0, b"")),
        ("channels of 16 bits", encode_png(1, 1, 16, 2, bytes(7))),
    ]:
        file.write_bytes(content)
        assert_input_error([expected_text, str(file)], x.take_rows, np.array([0]))
    file.unlink()
    assert_input_error(["does not exist", str(file)], x.take_rows, np.array([0]))
    stack = save_images("a/1.tif", save_all=True, append_images=[Image.fromarray(RGB_PIXELS)])
    assert_input_error(["stack of 2", "1.tif"], decode_first_image, stack)


def test_invalid_image_directory_is_rejected(
    save_images, assert_input_error, tmp_path, monkeypatch
):
    assert_input_error("contains no image files", open_rows, ArrayConfig(images=tmp_path))
    assert_input_error("does not exist", open_rows, ArrayConfig(images=tmp_path / "none"))
    spec = save_images("a/1.png", "a/2.png")
    (spec.images / "a" / "up").symlink_to(spec.images)
    assert_input_error("link to a directory that contains it", open_rows, spec)
    monkeypatch.setattr(images_module, "MAX_IMAGE_FILES", 1)
    assert_input_error("limit of 1", open_rows, spec)


@pytest.mark.parametrize(
    ("shape", "expected_axes"),
    [
        ((28, 28), (0, 1, None)),
        ((28, 20, 3), (0, 1, 2)),
        ((1, 28, 20), (1, 2, 0)),
        ((3, 4, 4), (1, 2, 0)),
        ((13, 64, 64), (1, 2, 0)),
        ((64, 64, 13), (0, 1, 2)),
        ((64,), None),
        ((12, 5000), None),
        ((500, 3), None),
    ],
)
def test_image_axes_are_inferred_from_shape(shape, expected_axes):
    assert infer_image_axes(shape) == expected_axes


def encode_planar_tiff(bands, photometric):
    """Return a Deflate-compressed TIFF file with a strip for each of the 8-bit `bands`."""
    band_count, height, width = bands.shape
    strips = [zlib.compress(band.tobytes()) for band in bands]
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[Base.ImageWidth] = width
    tags[Base.ImageLength] = height
    tags[Base.RowsPerStrip] = height
    tags[Base.SamplesPerPixel] = band_count
    tags[Base.BitsPerSample] = (8,) * band_count
    tags[Base.Compression] = 8
    tags[Base.PlanarConfiguration] = 2
    tags[Base.PhotometricInterpretation] = photometric
    if extra_count := band_count - (3 if photometric == RGB_PHOTOMETRIC else 1):
        tags[Base.ExtraSamples] = (0,) * extra_count
    tags[Base.StripByteCounts] = tuple(map(len, strips))
    # Pillow adds the end of the directory to these offsets as it writes them.
    tags[Base.StripOffsets] = tuple(accumulate(map(len, strips[:-1]), initial=0))
    return b"II*\0" + struct.pack("<I", 8) + tags.tobytes(8) + b"".join(strips)


def test_planar_tiff_with_undecodable_bands_is_rejected(save_images, assert_input_error):
    spec = save_images("a/1.tif")
    bands = np.moveaxis(RGB_PIXELS, -1, 0)
    file = spec.images / "a/1.tif"
    file.write_bytes(encode_planar_tiff(bands, RGB_PHOTOMETRIC))
    np.testing.assert_array_equal(to_array(decode_first_image(spec)), RGB_PIXELS)
    file.write_bytes(encode_planar_tiff(bands, GREY_PHOTOMETRIC))
    assert_input_error(["1.tif has 3 bands", "only 1", ".npy"], decode_first_image, spec)
    file.write_bytes(encode_planar_tiff(bands[[0, 1, 2, 0]], RGB_PHOTOMETRIC))
    assert_input_error(["1.tif has 4 bands", "only 3"], decode_first_image, spec)
