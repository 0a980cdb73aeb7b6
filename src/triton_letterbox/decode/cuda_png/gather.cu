// Joins the data of the IDAT chunks into one stream, and computes each chunk's CRC-32.
//
// A CRC is the remainder of a polynomial division. So each thread takes the remainder of a slice,
// multiplies it by x to the power of the bits that follow in its chunk, and adds it to the chunk's.

constexpr unsigned SLICE_BYTES = GATHER_BYTES / THREADS;
constexpr unsigned CHUNK_FRAMING = 12, CHUNK_HEAD = 8;  // length and type, and after the data the CRC

// Polynomials are written as CRC-32 does, with the highest bit for x to the power of 0.
__device__ constexpr unsigned times_x(unsigned value) { return value >> 1 ^ (value & 1 ? 0xEDB88320 : 0); }

__device__ constexpr unsigned product(unsigned a, unsigned b) {
  unsigned sum = 0;
  for (int bit = 31; bit >= 0; bit--, b = times_x(b)) sum ^= a >> bit & 1 ? b : 0;
  return sum;
}

struct CrcTables {
  unsigned of_byte[256] = {};
  unsigned shifts[4][256] = {};  // the factor that appends [digit][value] bytes, in base 256
  unsigned after_type = ~0u;     // the remainder of "IDAT"

  __device__ constexpr CrcTables() {
    const unsigned one = 1u << 31, one_byte = one >> 8;
    for (unsigned i = 0; i < 256; i++) of_byte[i] = product(i, one_byte);
    for (unsigned digit = 0, factor = one_byte; digit < 4; digit++) {
      unsigned power = one;
      for (int i = 0; i < 256; i++, power = product(power, factor)) shifts[digit][i] = power;
      factor = power;
    }
    for (int i = 0; i < 4; i++) after_type = of_byte[(after_type ^ "IDAT"[i]) & 255] ^ after_type >> 8;
  }
};
__device__ constexpr CrcTables CRC;

// Returns the place in the stream of a chunk's first byte.
__device__ inline unsigned data_start(const File& file, unsigned chunk) {
  return file.chunk_starts[chunk] - file.chunk_starts[0] - CHUNK_FRAMING * chunk;
}

// Follows a place that moves forwards through the stream.
struct ChunkCursor {
  unsigned chunk = 0, end = 0;

  __device__ void move_to(const File& file, unsigned at) {
    if (at < end) return;
    for (unsigned last = file.chunk_count - 1, probe = min(chunk + 1, last); chunk < last; probe = (chunk + last) / 2)
      if (data_start(file, probe + 1) > at) last = probe;
      else chunk = probe + 1;
    end = data_start(file, chunk + 1);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) gather_chunks(const Batch batch) {
  const File file = batch.file();
  const unsigned first = blockIdx.x * GATHER_BYTES, padded_bytes = 4 * file.stream_words();
  if (first >= padded_bytes) return;
  __shared__ unsigned char slices[THREADS][SLICE_BYTES + 4];  // the gap spreads them over the banks
  __shared__ unsigned of_byte[256];

  each_thread([&](int t) {
    static_assert(THREADS == 256, "each thread copies one entry");
    of_byte[t] = CRC.of_byte[t];
    ChunkCursor cursor;
    for (unsigned i = 4 * t; i < GATHER_BYTES && first + i < padded_bytes; i += 4 * THREADS) {
      unsigned word = 0;
      if (first + i + 4 <= cursor.end) {
        const unsigned char* bytes = file.chunks + (size_t)CHUNK_FRAMING * cursor.chunk + CHUNK_HEAD + first + i;
        word = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (unsigned)bytes[3] << 24;
      } else {
        for (unsigned at = first + i; at < min(first + i + 4, file.stream_bytes); at++) {
          cursor.move_to(file, at);
          word |= (unsigned)file.chunks[(size_t)CHUNK_FRAMING * cursor.chunk + CHUNK_HEAD + at] << at % 4 * 8;
        }
      }
      file.words[(first + i) / 4] = *(unsigned*)&slices[i / SLICE_BYTES][i % SLICE_BYTES] = word;
    }
  });
  each_thread([&](int t) {
    const unsigned start = first + t * SLICE_BYTES, end = min(start + SLICE_BYTES, file.stream_bytes);
    ChunkCursor cursor;
    for (unsigned at = start; at < end;) {
      cursor.move_to(file, at);
      unsigned remainder = at == data_start(file, cursor.chunk) ? CRC.after_type : 0;
      for (const unsigned stop = min(end, cursor.end); at < stop; at++)
        remainder = of_byte[(remainder ^ slices[t][at - start]) & 255] ^ remainder >> 8;
      for (unsigned digit = 0, left = cursor.end - at; left; digit++, left >>= 8)
        remainder = product(remainder, CRC.shifts[digit][left & 255]);
      atomicXor(&file.checksums[cursor.chunk], remainder);
    }
  });
}

// Returns whether a chunk has the CRC that `gather_chunks` has computed.
__device__ inline bool is_intact(const File& file, unsigned chunk) {
  const bool is_empty = data_start(file, chunk) == data_start(file, chunk + 1);
  const unsigned end = file.chunk_starts[chunk + 1] - file.chunk_starts[0];
  return ~(is_empty ? CRC.after_type : file.checksums[chunk]) == big_endian(file.chunks + end - 4);
}
