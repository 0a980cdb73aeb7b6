// The structs that the PNG kernels share. kernels.py defines the constants in capitals that are not
// defined here. Python fills `File` and `Batch` in layout.py, and reads `Status` in statuses.py.
//
// The *stream* is the zlib data of all the IDAT chunks, and it inflates to the *raw* bytes: rows that
// each start with a filter type. A *section* is a dynamic deflate block, with any stored and fixed
// blocks that follow it. A Huffman-coded block is read in *windows*, each of which has one *stretch*
// for each thread. In every launch, blockIdx.y is the image.

constexpr unsigned WINDOW_BITS = STRETCHES * STRETCH_BITS;
constexpr unsigned LITERAL_CODES = 288, DISTANCE_CODES = 32, ALL_CODES = LITERAL_CODES + DISTANCE_CODES;
constexpr unsigned END_OF_BLOCK = 256, FARTHEST_COPY = 32768;
enum BlockType : unsigned { STORED, FIXED, DYNAMIC };

// The place where a dynamic block may start, and what follows if it does. Section 0 is the start of
// the stream, and has no dynamic block.
struct Section {
  unsigned char lengths[ALL_CODES];  // of the dynamic block's codes
  unsigned position;                 // of its first symbol, in bits
  unsigned size;                     // in raw bytes
  unsigned next;                     // the section that follows, or 0 at the end of the stream
  unsigned faults;
  unsigned offset;  // among the raw bytes, or UNREACHED if the stream does not lead here
};
constexpr unsigned UNREACHED = ~0u;

// A stored block, or one window of a Huffman-coded block. It can be decoded by itself.
struct Piece {
  unsigned section;
  BlockType type;
  unsigned position;  // in bits
  unsigned offset;    // among its section's raw bytes
  unsigned count;     // of stored bytes, or of stretches
  unsigned first_stretch;
};

// Where the first symbol of a stretch starts, and where its bytes go among those of its window.
struct Stretch {
  unsigned entry : 6, offset : 26;
};
static_assert(WINDOW_BITS / 2 * 258 < 1 << 26, "two bits can stand for 258 bytes");

// Each raw byte starts as a 16-bit token. 0 continues the copy before it, 1 to 256 is a literal byte
// plus 1, and a larger value starts a copy from that many bytes back, less 256. The first token of a
// group is never a continuation.
constexpr unsigned FIRST_LITERAL = 1, LAST_LITERAL = 256, GROUP = 8;
struct alignas(16) Group {
  unsigned pairs[GROUP / 2];

  __device__ unsigned operator[](int i) const { return i & 1 ? pairs[i / 2] >> 16 : pairs[i / 2] & 0xFFFF; }
  __device__ void put(int i, unsigned value) { pairs[i / 2] = i & 1 ? pairs[i / 2] | value << 16 : value; }
};

// What the host has read from a file's header, and the image's arrays. No index depends on the file
// without being checked against these.
struct File {
  const unsigned char* chunks;             // the IDAT chunks, whole and one after another
  const unsigned long long* chunk_starts;  // their offsets in the file, and the end of the last
  unsigned* checksums;                     // one for each of them, which starts as 0
  const unsigned char *palette, *transparency;  // the data of PLTE and tRNS
  unsigned* words;                              // the stream, and then SPARE_BYTES of zeros or more
  unsigned* section_starts;                     // in bits, in no order
  Section* sections;
  Piece* pieces;
  Stretch* stretches;
  // This holds the tokens. Later the raw bytes take their first half, and the planes follow those.
  unsigned char* area;
  unsigned long long area_bytes;
  // A plane has one byte of every pixel, such as red, or the low byte of green.
  unsigned char* planes;
  unsigned char* pixels;  // packed RGB, or null if the planes are the picture
  unsigned chunk_count, stream_bytes, raw_bytes;
  unsigned max_sections, max_pieces, max_stretches;
  unsigned width, height, bits, channels;
  unsigned plane_count, plane_step, pitch;  // plane n has byte n * plane_step of each pixel
  unsigned palette_bytes, transparency_bytes;

  __device__ unsigned stream_bits() const { return 8 * stream_bytes; }
  __device__ unsigned stream_words() const { return (stream_bytes + SPARE_BYTES + 3) / 4; }
  __device__ const unsigned char* stream() const { return (const unsigned char*)words; }
  __device__ unsigned row_bytes() const { return (width * channels * bits + 7) / 8; }
  __device__ unsigned pixel_bytes() const { return (channels * bits + 7) / 8; }
  __device__ unsigned tiles() const { return (raw_bytes - 1) / TILE_BYTES + 1; }
  __device__ unsigned char* plane(unsigned n) const { return planes + (size_t)n * pitch * height; }
};

// What the kernels count and find for one image. It starts as zeros, and the flags are in statuses.py.
// The counts may pass their limits. No kernel branches on a flag that it also writes.
struct Status {
  unsigned stream_faults;  // with any of these, nothing is inflated
  unsigned pixel_faults;
  unsigned sections;  // without section 0
  unsigned pieces, stretches, work;
};

// The parameter of every kernel.
struct Batch {
  const File* files;
  Status* statuses;
  int background;  // as 0xBBGGRR, or -1 to drop transparency

  __device__ const File& file() const { return files[blockIdx.y]; }
  __device__ Status& status() const { return statuses[blockIdx.y]; }
};

// Returns the 32 bits that start at a position, with the first as the lowest.
__device__ inline unsigned bits_at(const unsigned* words, unsigned position) {
  return __funnelshift_r(words[position / 32], words[position / 32 + 1], position);
}

__device__ inline unsigned big_endian(const unsigned char* bytes) {
  return (unsigned)bytes[0] << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
}
