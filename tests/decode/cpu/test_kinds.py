"""Depths, layouts and colour models, each against the samples that were written."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.decode.cpu import files
from tests.decode.cpu.files import GREY, RGB, as_rgb, assert_close, deepened, pnm, refusal, tiff
from tests.formats import heif_files
from tests.formats.trailers import TRAILERS
from tests.support import decoded, encode, noise, peek, upright

PALETTE = noise(256, 1)[0]
PLAIN = pytest.mark.parametrize("samples", [GREY, RGB], ids=["grey", "rgb"])


def shown(samples):
    return samples if samples.ndim == 3 else as_rgb(samples)


@PLAIN
def test_12_bit_jpeg(samples):
    file = files.jpeg_of_depth(deepened(samples, 12), 12)
    stored = imagecodecs.jpeg8_decode(file)
    assert_close(decoded(file), shown(stored >> 4))
    assert np.abs(decoded(file).astype(int) - shown(samples)).mean() < 6


@PLAIN
@pytest.mark.parametrize("bits", [4, 8, 10, 12, 16])
def test_lossless_jpeg(samples, bits):
    stored = samples >> 4 if bits == 4 else samples if bits == 8 else deepened(samples, bits)
    expected = stored * 17 if bits == 4 else samples
    assert_close(decoded(files.jpeg_of_depth(stored, bits, lossless=True)), shown(expected))


@PLAIN
@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("maxval", [1, 15, 100, 255, 1000, 1023, 65535])
def test_pnm_is_scaled_by_its_maxval(samples, maxval, text):
    stored = np.rint(samples * (maxval / 255))
    stored[:2] = maxval
    pixels = decoded(pnm(stored.astype(int), maxval, text))
    assert_close(pixels, shown(np.rint(stored * 255 / maxval)), maxval > 15 and maxval != 255)
    assert (pixels[:2] == 255).all()


def test_pnm_text_with_comments_and_of_any_length():
    large = noise(300, 200)
    assert_close(decoded(pnm(large, 255, text=True)), large)
    assert decoded(b"P1 3 2\n10# 111\n1 0\n0 1")[..., 0].tolist() == [[0, 255, 0], [255, 255, 0]]


def test_a_binary_bitmap_has_whole_bytes_in_a_row():
    assert_close(decoded(encode(Image.fromarray(GREY > 128), "PPM")), as_rgb((GREY > 128) * 255))


@pytest.mark.parametrize("file", [b"P5 2 1 15\n\3\20", b"P2 2 1 15\n3 16\n", b"P2 2 1 15\n3 -1\n"])
def test_a_pnm_sample_out_of_range_is_corrupt(file):
    assert decoded(file) == "corrupt"


@PLAIN
@pytest.mark.parametrize("codec", ["jp2", "j2k"])
@pytest.mark.parametrize("bits", [4, 10, 12, 16])
def test_jpeg_2000_depths(samples, bits, codec):
    stored = samples >> 4 if bits == 4 else deepened(samples, bits)
    expected = stored * 17 if bits == 4 else samples
    assert_close(decoded(files.jpeg2000(stored, bits, codec)), shown(expected))


def test_jpeg_2000_colour_boxes():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    assert_close(decoded(files.jp2(RGB, swapped)), RGB)
    assert_close(decoded(files.jp2(np.dstack([255 - RGB, 0 * GREY]), 12)), RGB)
    backwards = files.cdef((0, 0, 3), (1, 0, 2), (2, 0, 1))
    assert_close(decoded(files.jp2(RGB[..., ::-1].copy(), cdef=backwards)), RGB)
    pclr = b"\1\0\3\7\7\7" + PALETTE.tobytes()
    cmap = b"".join(bytes([0, 0, 1, n]) for n in range(3))
    assert_close(decoded(files.jp2(GREY, pclr=pclr, cmap=cmap)), PALETTE[GREY])
    assert decoded(files.jp2(RGB, 14)) == "unsupported"  # Lab


DEEP = deepened(RGB, 16)
INK = np.dstack([255 - RGB, 0 * GREY])
TIFFS = {
    "16-bit planes": (tiff(DEEP, planar=True, compression="zlib"), RGB),
    "16-bit planes, uncompressed": (tiff(DEEP, planar=True), RGB),
    "8-bit planes": (tiff(RGB, planar=True), RGB),
    "big-endian": (tiff(DEEP, byteorder=">"), RGB),
    "predictor": (tiff(DEEP, compression="lzw", predictor=True, rowsperstrip=5), RGB),
    "tiles": (tiff(RGB, compression="zstd", tile=(16, 32)), RGB),
    "32-bit": (tiff(deepened(GREY, 32), "minisblack"), GREY),
    "16-bit from white": (tiff(~deepened(GREY, 16), "miniswhite"), GREY),
    "1-bit from white": (tiff(GREY > 128, "miniswhite"), (GREY <= 128) * 255),
    "16-bit CMYK": (tiff(deepened(INK, 16), "separated"), RGB),
    "palette": (tiff(GREY, "palette", colormap=deepened(PALETTE.T, 16)), PALETTE[GREY]),
    "8-bit palette": (tiff(GREY, "palette", colormap=PALETTE.T.astype("u2")), PALETTE[GREY]),
    "five samples": (tiff(np.dstack([RGB, GREY, GREY]), extrasamples=[0, 0]), RGB),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_tiff(kind):
    file, expected = TIFFS[kind]
    assert_close(decoded(file), shown(expected))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_tiff_kinds_that_libtiff_reads_are_turned_once(orientation):
    ycbcr = Image.fromarray(RGB).convert("YCbCr")
    for image, compression in (ycbcr, "tiff_lzw"), (ycbcr, "jpeg"), (ycbcr.convert("1"), "group4"):
        stored = decoded(encode(image, "TIFF", compression=compression))
        assert np.abs(stored.astype(int) - np.asarray(image.convert("RGB"))).mean() < 6
        turned = decoded(encode(image, "TIFF", orientation, compression=compression))
        assert_close(turned, upright(stored, orientation))


@pytest.mark.parametrize("photometric", ["rgb", "ycbcr"])
def test_a_damaged_tiff_strip_is_corrupt(photometric):
    options = {"subsampling": (1, 1)} if photometric == "ycbcr" else {}
    file = tiff(RGB, photometric, compression="zlib", rowsperstrip=8, **options)
    assert decoded(file).shape == RGB.shape
    assert decoded(file[:-500] + b"\xff" * 20 + file[-480:]) == "corrupt"


def test_zeros_do_not_pass_for_the_end_of_a_tiff():
    turned = encode(GREY, "TIFF", 3, compression="tiff_lzw")
    directory_last = turned[: turned.rindex(struct.pack("<HH", 284, 3))]
    strips_last = tiff(RGB, compression="lzw")[:-1000]
    assert [decoded(cut + bytes(2000)) for cut in (directory_last, strips_last)] == [
        "truncated"
    ] * 2


def test_pillows_own_size_limit_does_not_apply():
    file = encode(Image.new("1", (13_400, 13_400), 1), "TIFF", compression="group4")
    assert_close(decoded(file, canvas=(8, 8)), np.full((8, 8, 3), 255))


@pytest.mark.parametrize("compression", ["jpeg2000", "png", "webp", "jpegxl"])
def test_a_tiff_does_not_lead_to_other_codecs(compression):
    assert decoded(tiff(RGB, compression=compression)) == "unsupported"


def test_a_gif_frame_lies_on_the_screens_background():
    image = Image.fromarray(GREY)
    image.putpalette(PALETTE.tobytes())
    file = bytearray(encode(image, "GIF", optimize=False))
    struct.pack_into("<HH", file, 6, 80, 50)
    file[11] = 9
    struct.pack_into("<HH", file, file.index(b",", 13 + 768) + 1, 5, 3)
    for background, around in (None, PALETTE[9]), ((1, 2, 3), (1, 2, 3)):
        expected = np.full((50, 80, 3), around)
        expected[3:46, 5:66] = PALETTE[GREY]
        assert_close(decoded(bytes(file), background), expected)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF", "AVIF"])
def test_the_first_of_several_pictures(format):
    first, second = (Image.new("RGB", (40, 30), colour) for colour in ("red", "blue"))
    file = encode(first, format, save_all=True, append_images=[second])
    assert_close(decoded(file), np.asarray(first), 3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_is_turned_by_its_boxes_and_not_by_exif(orientation):
    exif = Image.Exif()
    exif[271], exif[274], exif[296] = "maker", orientation, 3
    file = encode(RGB, "AVIF", exif=exif)
    # The resolution unit becomes an orientation of 3.
    contradicted = file.replace(b"\x01\x28\0\3", b"\x01\x12\0\3")
    assert contradicted != file
    expected = upright(decoded(encode(RGB, "AVIF")), orientation)
    assert_close(decoded(file), expected)
    assert_close(decoded(contradicted), expected)


def test_avif_is_cropped():
    crop = struct.pack(">IIIIiIiI", 21, 1, 11, 1, -15, 1, 4, 1)
    # An ICC profile of the right length keeps the place, so that no offset changes.
    file = encode(RGB, "AVIF", icc_profile=bytes(28))
    cropped = bytearray(file.replace(b"colrprof" + bytes(28), b"clap" + crop))
    at = cropped.index(b"ipma") + 15
    for place in range(at, at + cropped[at - 1]):  # a crop has to be marked as essential
        cropped[place] |= 0x80
    whole = np.asarray(Image.open(io.BytesIO(file)))
    assert_close(decoded(bytes(cropped)), whole[20:31, 5:26])


@PLAIN
@pytest.mark.parametrize("bits", [10, 12])
def test_deep_avif(samples, bits):
    file = imagecodecs.avif_encode(deepened(samples, bits), 100, bitspersample=bits, speed=10)
    assert_close(decoded(bytes(file)), shown(samples), 1)


def test_heic_is_turned_once():
    assert_close(decoded(files.heic("orientation-7")), upright(files.HEIC_RGBA[..., :3], 7))


@pytest.mark.parametrize("name", ["grey", "grey-10-bit"])
def test_grey_heic(name):
    assert_close(decoded(files.heic(name)), as_rgb(files.HEIC_RGBA[..., 0]))


def test_uncompressed_ycbcr_tiff():
    assert_close(decoded(encode(Image.fromarray(RGB).convert("YCbCr"), "TIFF")), RGB, 3)


@pytest.mark.parametrize("place", [1, 6], ids=["before the tables", "last"])
@pytest.mark.parametrize("format", ["AVIF", "HEIC"])
def test_a_picture_in_the_idat_box(format, place):
    original = encode(RGB, "AVIF") if format == "AVIF" else files.heic("grey")
    expected = decoded(original)
    item = heif_files.only_item(original)
    file = heif_files.heif(item, brands=original[8:24], idat=place)
    for trailer in b"", bytes(999), heif_files.box(b"mdat"), TRAILERS["text"], TRAILERS["MP4"]:
        assert_close(decoded(file + trailer), expected)
    for padding in b"", bytes(9999):
        assert {decoded(file[:cut] + padding) for cut in range(24, len(file))} == {"truncated"}


@pytest.mark.parametrize(
    ("bands", "space"), [(7, None), (5, 0), (3, 17), (4, 17), (7, 17), (3, b"GRAY")], ids=str
)
def test_jpeg_2000_bands_are_not_taken_for_grey_or_rgb(bands, space):
    samples = np.dstack([GREY] * bands)
    colr = bytes(16) + space + bytes(108) if isinstance(space, bytes) else space
    file = files.jpeg2000(samples, codec="j2k") if space is None else files.jp2(samples, colr)
    error = refusal(file)
    assert (error.code, f"{bands} bands" in error.message) == ("unsupported", True)
    assert not peek(file).ordinary


def test_jpeg_2000_in_srgb_may_have_further_components():
    assert_close(decoded(files.jp2(np.dstack([RGB, RGB]))), RGB)
