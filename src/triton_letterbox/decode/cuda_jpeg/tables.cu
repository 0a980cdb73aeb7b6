// Finds each component's tables in the file's header, and builds its lookup table.

// More segments, tables and stray bytes than this are left to the CPU, which reads them faster.
constexpr int MAX_HEADER_STEPS = 4096;

// Where the tables of one component are. A later definition replaces an earlier one.
struct TableFinder {
  int huffman_ids[2], quantiser_id;
  const unsigned char *huffman[2], *quantiser;  // each at the byte with its id
  int steps;

  __device__ bool read_huffman(const unsigned char* at, const unsigned char* end) {
    while (end - at > 16 && steps++ < MAX_HEADER_STEPS) {
      int symbols = 0;
      for (int i = 1; i <= 16; i++) symbols += at[i];
      if (*at & ~0x13 || symbols > 256 || 17 + symbols > end - at) return false;
      if (*at == huffman_ids[0]) huffman[0] = at;
      if (*at == huffman_ids[1]) huffman[1] = at;
      at += 17 + symbols;
    }
    return at == end;
  }

  __device__ bool read_quantisers(const unsigned char* at, const unsigned char* end) {
    while (at < end && steps++ < MAX_HEADER_STEPS) {
      const int size = *at >> 4 ? 129 : 65;
      if (*at & ~0x13 || size > end - at) return false;
      if ((*at & 15) == quantiser_id) quantiser = at;
      at += size;
    }
    return at == end;
  }

  // Reads the segments from `at`, which must lead to the scan header at `end`.
  __device__ bool read_segments(const unsigned char* at, const unsigned char* end) {
    while (at < end && steps++ < MAX_HEADER_STEPS) {
      const int marker = at[1], size = at[2] << 8 | at[3];
      if (at[0] != 0xFF || marker == 0xFF || marker == 0) {
        at++;
        continue;
      }
      if (size < 2 || 2 + size > end - at) return false;
      const unsigned char* next = at + 2 + size;
      const bool known = marker == 0xC4   ? read_huffman(at + 4, next)
                         : marker == 0xDB ? read_quantisers(at + 4, next)
                         : marker == 0xDD ? size == 4
                                          : marker >> 1 == 0xC0 >> 1 || marker >> 4 == 0xE || marker == 0xFE;
      if (!known) return false;
      at = next;
    }
    return at == end;
  }
};

// Finds one component's tables, and returns whether the header has them all and is well formed.
__device__ inline bool find_tables(const Batch& batch, int component, TableFinder& found) {
  const File& file = batch.file();
  const unsigned char* bytes = batch.bytes + file.offset;
  const unsigned char* scan_header = bytes + file.scan - 8 - 2 * file.components();
  const unsigned char* in_frame = bytes + file.frame + 3 * component;
  const unsigned char* in_scan = scan_header + 5 + 2 * component;
  if (bytes[2] != 0xFF) return false;  // OpenCV and Pillow do not take that for a JPEG
  if (scan_header[4] != file.components() || in_scan[0] != in_frame[0] || in_scan[1] & ~0x33) return false;
  found = {{in_scan[1] >> 4, 0x10 | (in_scan[1] & 15)}, in_frame[2], {}, nullptr, 0};
  // A frame of Motion JPEG leaves the standard tables out.
  return found.read_huffman(batch.standard_tables, batch.standard_tables + STANDARD_BYTES) &&
         found.read_segments(bytes + 2, scan_header) &&
         found.huffman[0] && found.huffman[1] && found.quantiser;
}

// Fills `code` from a table's 16 counts. Returns false for a table that libjpeg refuses: one with too
// many codes of some length, or with a code of all ones.
__device__ inline bool assign_codes(const unsigned char* counts, Code& code, int& symbols) {
  unsigned next = 0;
  symbols = 0;
  for (int i = 0; i < 16; i++, next *= 2) {
    code.to_symbol[i] = symbols - (int)next;
    symbols += counts[i];
    next += counts[i];
    if (next >= 2u << i) return false;
    code.limit[i] = next << (15 - i);
  }
  return true;
}

// Returns the symbol at the start of a 16-bit window, if its code has at most `longest` bits.
__device__ inline Symbol search(const Code& code, unsigned window, bool is_dc, int longest = 16) {
  int i = 0;
  for (int step = 8; step; step /= 2) i += window >= code.limit[i + step - 1] ? step : 0;
  if (i >= longest || window >= code.limit[i]) return longest == 16 ? Symbol::invalid() : Symbol{0};
  const int symbol = code.symbols[(int)(window >> (15 - i)) + code.to_symbol[i]];
  const int zeros = symbol >> 4, value_bits = symbol & 15;
  const bool ends_block = !is_dc && !value_bits && zeros != 15;
  return Symbol::of(i + 1 + value_bits, value_bits, ends_block ? 64 : zeros + 1);
}

// One block of threads builds one component's part of `Image`, or marks the image BAD_TABLES.
__device__ inline void build_tables(const Batch& batch, int component) {
  if (component >= batch.file().components()) return;
  __shared__ TableFinder found;
  __shared__ Code codes[2];
  __shared__ int symbols[2];
  __shared__ bool usable;
  const auto refuse = [&] {
    atomicOr(&batch.status().faults, BAD_TABLES);
    atomicOr(&batch.status().skip, REFUSED);
  };

  each_thread([&](int t) {
    if (t) return;
    TableFinder finder;
    usable = find_tables(batch, component, finder) &&
             assign_codes(finder.huffman[0] + 1, codes[0], symbols[0]) &&
             assign_codes(finder.huffman[1] + 1, codes[1], symbols[1]);
    if (usable) found = finder;
    else refuse();
  });
  if (!usable) return;

  each_thread([&](int t) {
    for (int i = t; i < 256; i += blockDim.x) {
      for (int ac = 0; ac < 2; ac++) codes[ac].symbols[i] = i < symbols[ac] ? found.huffman[ac][17 + i] : 0;
      if (codes[0].symbols[i] > 15) refuse();
    }
  });
  each_thread([&](int t) {
    Image& image = batch.image();
    for (int i = t; i < LOOKUP_SIZE; i += blockDim.x)
      image.lookups[component].symbols[i] =
          i < LONG_AC    ? search(codes[1], i << 6, false, 10).packed
          : i < SHORT_DC ? search(codes[1], 0xFC00 + i - LONG_AC, false).packed
                         : search(codes[0], (i - SHORT_DC) << 6, true, 10).packed;
    for (int i = t; i < (int)sizeof codes / 4; i += blockDim.x)
      ((unsigned*)image.codes[component])[i] = ((const unsigned*)codes)[i];
    const unsigned char* values = found.quantiser + 1;
    if (t < 64)
      image.quantisers[component][t] = values[-1] >> 4 ? values[2 * t] << 8 | values[2 * t + 1] : values[t];
  });
}
