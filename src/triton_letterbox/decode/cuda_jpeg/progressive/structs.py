"""What the walk writes and the kernel reads. scans.cu declares the same structs.

Each image has an *index*, an array of 32-bit words that is filled in pinned memory and uploaded:

    quantisers   64 for each of three components, in zigzag order
    DC values    one for each block, in the order of the planes
    for each scan:
        tables   its Huffman tables
        ends     the bit at which each restart interval ends
        starts   in an AC scan, the bit at which each block starts
        stream   its coded data, without stuffed zeros and restart markers
"""

from triton_letterbox.gpu.structs import INT, POINTER, UINT64, CudaStruct

MAX_SCANS = 64  # libjpeg, mozjpeg and jpegli write up to 18
DC_VALUES = 3 * 64  # the word of an index at which they start
IN_RUN = 1 << 31  # in a block's start: an end-of-band run covers it, so it has no symbols

# A Huffman table has the entry for the first LOOKUP_BITS of a code, or 0 if the code is longer.
# Then, for each length from LOOKUP_BITS to 16, it has the first 16-bit window that starts with a
# longer code, and what to add to a code to get its place in the list of all entries that follows.
LOOKUP_BITS = 10
LIMITS = 1 << LOOKUP_BITS
OFFSETS = LIMITS + 17
ENTRIES = OFFSETS + 17
TABLE_WORDS = ENTRIES + 256

# An entry describes a symbol. Its low 16 bits are 1 << zeros, or 0 if it ends the band. The other
# fields start at these bits. The *extra* bits follow the code: a value, a sign or a run's length.
BITS_AT = 16  # the bits of the code and the extra ones together
HAS_VALUE_AT = 22
EXTRA_AT = 23
ZEROS_AT = 27  # the zero coefficients to pass over before the symbol's own

FRAME = CudaStruct(
    "Frame",
    first_word=UINT64,
    first_block=UINT64,
    width=INT,
    height=INT,
    component_list=INT,
    mcus_x=INT,
    mcus_y=INT,
    luma_x=INT,
    luma_y=INT,
    chroma_x=INT,
    chroma_y=INT,
    spare_words=INT,
    used_words=INT,
    scans=INT,
    is_out_of_range=INT,
)
SCAN = CudaStruct(
    "Scan",
    components=INT,
    first=INT,
    last=INT,
    shift=INT,
    refines=INT,
    columns=INT,
    rows=INT,
    interval=INT,
    tables=INT,
    ends=INT,
    starts=INT,
    stream=INT,
)
BATCH = CudaStruct("Batch", frames=POINTER, scans=POINTER, words=POINTER, planes=POINTER)

# The walk also needs 64-bit words of scratch: these for its notes, and then one for each block.
NOTES = 256

# The parts of the walk: the segments, the DC scans, and the AC scans of each component. Once the
# first is done, the others may run side by side.
SEGMENTS, DC, Y_AC, CB_AC, CR_AC = 1, 2, 4, 8, 16
