// Measures every section, and finds which of them are really the stream's.

// Work is counted, so that no stream can take long. A block's header costs 1 and a round 4, which is a
// few microseconds. A section's allowance grows with the raw bytes that it has given, so it is stopped
// once it is clearly slower than a CPU. The sections run side by side, false ones too, and have a
// larger allowance together.
constexpr unsigned HEADER_WORK = 1, ROUND_WORK = 4, SECTIONS_AT_ONCE = 32;
__device__ inline unsigned allowance(unsigned raw_bytes) { return 8192 + min(raw_bytes / 128, 1u << 19); }
__device__ inline unsigned image_allowance(const File& file) { return SECTIONS_AT_ONCE * allowance(file.raw_bytes); }

constexpr unsigned ZLIB_HEADER_BITS = 16, ADLER_BYTES = 4;

// Where the reading of one section stands. One thread changes it, and all read it.
struct SectionReader {
  unsigned section, position, size, work, faults;
  BlockType type;    // of the block at `position`
  bool is_final;     // that block is the stream's last
  bool is_in_block;  // or else a header comes next
  bool is_done;

  __device__ void fail(unsigned fault) { faults |= fault, is_done = true; }

  __device__ void spend(const File& file, Status& status, unsigned amount) {
    const bool image_is_over = atomicAdd(&status.work, amount) > image_allowance(file);
    if ((work += amount) > allowance(size) || image_is_over) fail(TOO_SLOW);
  }

  __device__ void add_piece(const File& file, Status& status, unsigned count, unsigned first_stretch, unsigned bytes) {
    if (!bytes) return;
    const unsigned index = atomicAdd(&status.pieces, 1);
    if (index >= file.max_pieces) return fail(TOO_SLOW);
    file.pieces[index] = {section, type, position, size, count, first_stretch};
    if ((size += bytes) > file.raw_bytes) fail(SPARE_DATA);
  }

  // Reads headers and passes stored blocks, up to a fixed block's symbols or the end of the section.
  __device__ void read_headers(const File& file, Status& status) {
    while (!is_done && !is_in_block) {
      if (position + 3 > file.stream_bits()) return fail(CUT_SHORT);
      if (is_final) {
        const unsigned end = (position + 7) / 8 + ADLER_BYTES;
        return fail(end > file.stream_bytes ? CUT_SHORT : end < file.stream_bytes ? SPARE_DATA : 0);
      }
      const unsigned header = bits_at(file.words, position);
      type = BlockType(header >> 1 & 3);
      if (type >= DYNAMIC) return fail(type == DYNAMIC ? 0 : INVALID_DATA);
      is_final = header & 1, is_in_block = type == FIXED;
      position += 3;
      spend(file, status, HEADER_WORK);
      if (type == STORED) pass_stored_block(file, status);
    }
  }

  __device__ void pass_stored_block(const File& file, Status& status) {
    position = (position + 7) / 8 * 8 + 32;
    if (position > file.stream_bits()) return fail(CUT_SHORT);
    const unsigned lengths = bits_at(file.words, position - 32), count = lengths & 0xFFFF;
    if (count != ~lengths >> 16) return fail(INVALID_DATA);
    if (position + 8 * count > file.stream_bits()) return fail(CUT_SHORT);
    add_piece(file, status, count, 0, count);
    position += 8 * count;
  }
};

// Settles the window at the reader's position, records it as a piece, and moves the reader past it.
// Returns the rounds that it took.
__device__ inline unsigned read_window(const File& file, Status& status, const Codes& codes, SectionReader& reader,
                                       unsigned patience) {
  __shared__ Synchroniser found;
  __shared__ unsigned first_stretch;
  const unsigned rounds = found.settle(file, codes, reader.position, patience), last = found.last;
  running_totals(found.sizes);
  each_thread([&](int t) {
    if (t) return;
    const unsigned stop = found.stops[last];
    first_stretch = atomicAdd(&status.stretches, last + 1);
    if (first_stretch + last >= file.max_stretches) reader.fail(TOO_SLOW);
    reader.add_piece(file, status, last + 1, first_stretch, found.sizes[last]);
    reader.spend(file, status, rounds * ROUND_WORK);
    reader.is_in_block = !stop;
    reader.position = reader.position / 32 * 32 + last * STRETCH_BITS;
    reader.position += stop ? stop & ~Measurer::INVALID : STRETCH_BITS + found.exits[last];
    if (reader.position >= file.stream_bits()) reader.fail(CUT_SHORT);
    else if (stop & Measurer::INVALID) reader.fail(INVALID_DATA);
  });
  each_thread([&](int t) {
    if (t <= (int)last && first_stretch + t < file.max_stretches)
      file.stretches[first_stretch + t] = {found.entries[t], t ? found.sizes[t - 1] : 0};
  });
  return rounds;
}

// A block of threads reads a section from end to end, as if the stream led to it.
extern "C" __global__ void __launch_bounds__(STRETCHES) measure_sections(const Batch batch) {
  const File& file = batch.file();
  Status& status = batch.status();
  const unsigned count = status.sections + 1;
  if (count > file.max_sections) return;
  __shared__ Codes codes;
  __shared__ SectionReader reader;

  for (unsigned index = blockIdx.x; index < count; index += gridDim.x) {
    Section& section = file.sections[index];
    each_thread([&](int t) {
      if (t) return;
      const bool is_final = index && bits_at(file.words, file.section_starts[index]) & 1;
      reader = {index, index ? section.position : ZLIB_HEADER_BITS, 0, 0, 0, DYNAMIC, is_final, index != 0, false};
      if (reader.position >= file.stream_bits()) reader.fail(CUT_SHORT);
      reader.read_headers(file, status);
    });
    unsigned rounds = 0;
    for (BlockType built = STORED; !reader.is_done;) {
      if (reader.type != built) codes.build(section, built = reader.type);
      rounds = read_window(file, status, codes, reader, rounds > TRIALS ? IMPATIENT_ROUNDS : PATIENT_ROUNDS);
      each_thread([&](int t) {
        if (t == 0) reader.read_headers(file, status);
      });
    }

    const bool has_next = !reader.faults && !reader.is_final;
    const bool found_next = has_next && any_thread([&](int t) {
      for (unsigned other = 1 + t; other < count; other += STRETCHES)
        if (file.section_starts[other] == reader.position) return section.next = other, true;
      return false;
    });
    each_thread([&](int t) {
      if (t) return;
      if (!found_next) section.next = 0;
      section.faults = has_next && !found_next ? INVALID_DATA : reader.faults;
      section.size = reader.size, section.offset = UNREACHED;
    });
  }
}

// Gives the sections that the stream leads through their offsets, and returns what is wrong with it.
__device__ inline unsigned follow_sections(const File& file, const Status& status) {
  const unsigned header = file.stream()[0] << 8 | file.stream()[1];
  // Deflate, with a window of at most 32 KiB, no preset dictionary, and the right check bits.
  if ((header & 0x8F20) != 0x0800 || header % 31) return INVALID_DATA;
  if (status.sections >= file.max_sections || status.pieces > file.max_pieces ||
      status.stretches > file.max_stretches || status.work > image_allowance(file))
    return TOO_SLOW;
  for (unsigned index = 0, offset = 0;;) {
    Section& section = file.sections[index];
    const unsigned faults = section.faults, size = section.size;
    index = section.next;
    if (faults) return faults;
    if (size > file.raw_bytes - offset) return SPARE_DATA;
    section.offset = offset;
    offset += size;
    if (!index) return offset < file.raw_bytes ? CUT_SHORT : 0;
  }
}

// One block for each image checks its chunks, and follows its stream from section to section. A header
// that lies inside another block, by chance or because that stores a stream, is never reached.
extern "C" __global__ void __launch_bounds__(THREADS) link_sections(const Batch batch) {
  const File& file = batch.file();
  const bool is_damaged = any_thread([&](int t) {
    for (unsigned chunk = t; chunk < file.chunk_count; chunk += THREADS)
      if (!is_intact(file, chunk)) return true;
    return false;
  });
  each_thread([&](int t) {
    if (t == 0) batch.status().stream_faults = is_damaged ? WRONG_CRC : follow_sections(file, batch.status());
  });
}
