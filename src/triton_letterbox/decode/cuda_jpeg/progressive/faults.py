"""Why the walk or the kernel gives a file up, and what the next decoder or the user is told."""

from triton_letterbox.decode.images import Declined, EncodedImage, for_the_cpu
from triton_letterbox.formats.jpeg_scans import truncated, why_not_ended

# What the walk returns. 0 is no fault.
CUT, INVALID_CODE, WRONG_RESTART, BAD_TABLES, ODD_STREAM = 1, 2, 3, 4, 5
ODD_SCANS, TOO_MANY_SCANS = 6, 7


_DECLINED = {
    INVALID_CODE: Declined("corrupt", "the JPEG's data has an invalid code"),
    WRONG_RESTART: Declined("corrupt", "the JPEG's restart markers are out of sequence"),
    BAD_TABLES: for_the_cpu("JPEG", "its tables are missing, damaged or unusual", "tables"),
    ODD_STREAM: for_the_cpu("JPEG", "it has a stray marker or stray bytes", "marker"),
    ODD_SCANS: for_the_cpu("JPEG", "its scans are incomplete or irregular", "scans"),
    TOO_MANY_SCANS: for_the_cpu("JPEG", "it has too many scans for their index", "scans"),
}
OUT_OF_RANGE = for_the_cpu("JPEG", "its coefficients are larger than any picture's", "range")


def declined(fault: int, image: EncodedImage, has_cpu: bool) -> Declined:
    """Return the status of an image with this fault. The CPU, if it is there, has the last word."""
    # Without the CPU the error is final, and so is worth a search of the file.
    if not has_cpu and (error := why_not_ended(image.data)):
        return Declined(*error.args)
    return Declined(*truncated(image.data).args) if fault == CUT else _DECLINED[fault]
