// Measures every section, and finds which of them are really the stream's.
//
// A Huffman decoder that starts at a wrong bit soon falls into step by itself. So every stretch of a
// window is walked from a guess, and again whenever the one before it ends elsewhere. Each round
// settles at least one more stretch.

// Work is counted, so that no stream can take long. A block's header costs 1, and a round 4, which is
// about 5 microseconds. One section may take a few times what the CPU needs for the whole picture. All of
// them run side by side, false ones too, and have a larger allowance together.
constexpr unsigned HEADER_WORK = 1, ROUND_WORK = 4, SECTIONS_AT_ONCE = 32;
__device__ inline unsigned section_allowance(const File& file) { return 8192 + file.raw_bytes / 256; }
__device__ inline unsigned image_allowance(const File& file) { return SECTIONS_AT_ONCE * section_allowance(file); }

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
    if ((work += amount) > section_allowance(file) || image_is_over) fail(TOO_SLOW);
  }

  __device__ void add_piece(const File& file, Status& status, unsigned count, unsigned first_stretch, unsigned bytes) {
    if (!bytes) return;
    const unsigned index = atomicAdd(&status.pieces, 1);
    if (index < file.max_pieces) file.pieces[index] = {section, type, position, size, count, first_stretch};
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

// The visitor that counts a stretch's raw bytes, up to its first stop. It walks on from there, since
// the stop may come from being out of step, and its exit is then still a good guess.
struct Measurer {
  static constexpr unsigned INVALID = 1 << 15;
  unsigned size = 0, size_at_stop = 0;
  unsigned first_stop = 0;  // the position after it, plus INVALID if it is no end of a block

  __device__ void output(unsigned, unsigned count) { size += count; }
  __device__ bool stop(Symbol symbol, unsigned position) {
    if (!first_stop) size_at_stop = size, first_stop = position | (symbol.is_invalid() ? INVALID : 0);
    return false;
  }
};

// Settles the window at the reader's position, records it as a piece, and moves the reader past it.
__device__ inline void read_window(const File& file, Status& status, const Codes& codes, SectionReader& reader) {
  __shared__ Window window;
  __shared__ unsigned char entries[STRETCHES], exits[STRETCHES];
  __shared__ unsigned short stops[STRETCHES];
  __shared__ unsigned sizes[STRETCHES];
  // The stretches to walk in this round. They go to the first threads, so that whole warps rest.
  __shared__ struct { unsigned char stretch, entry; } queue[STRETCHES];
  __shared__ unsigned queued[2], first_stale, first_stop, first_stretch;
  static_assert(STRETCHES <= 256, "a stretch's number fits a byte");

  const unsigned origin = reader.position / 32 * 32;
  const unsigned stretches = min((file.stream_bits() - origin - 1) / STRETCH_BITS + 1, (unsigned)STRETCHES);
  window.load(file, origin, stretches);
  each_thread([&](int t) {
    queue[t] = {(unsigned char)t, (unsigned char)(t ? 0 : reader.position - origin)};
    sizes[t] = 0;
    if (t == 0) queued[0] = stretches;
  });
  unsigned rounds = 0;
  do {
    each_thread([&](int t) {
      if (t == 0) queued[~rounds & 1] = 0, first_stale = stretches, first_stop = stretches - 1;
      if (t >= (int)queued[rounds & 1]) return;
      const unsigned stretch = queue[t].stretch;
      Measurer measurer;
      entries[stretch] = queue[t].entry;
      exits[stretch] = window.walk(codes, stretch, queue[t].entry, measurer);
      stops[stretch] = measurer.first_stop;
      sizes[stretch] = measurer.first_stop ? measurer.size_at_stop : measurer.size;
    });
    rounds++;
    each_thread([&](int t) {
      if (t >= (int)stretches) return;
      if (stops[t]) atomicMin(&first_stop, t);
      if (!t || entries[t] == exits[t - 1]) return;
      atomicMin(&first_stale, t);
      queue[atomicAdd(&queued[rounds & 1], 1)] = {(unsigned char)t, exits[t - 1]};
    });
  } while (first_stale <= first_stop);

  const unsigned last = first_stop;
  running_totals(sizes);
  each_thread([&](int t) {
    if (t) return;
    first_stretch = atomicAdd(&status.stretches, last + 1);
    reader.add_piece(file, status, last + 1, first_stretch, sizes[last]);
    reader.spend(file, status, rounds * ROUND_WORK);
    reader.is_in_block = !stops[last];
    reader.position = origin + last * STRETCH_BITS;
    reader.position += stops[last] ? stops[last] & ~Measurer::INVALID : STRETCH_BITS + exits[last];
    if (reader.position >= file.stream_bits()) reader.fail(CUT_SHORT);
    else if (stops[last] & Measurer::INVALID) reader.fail(INVALID_DATA);
  });
  each_thread([&](int t) {
    if (t <= (int)last && first_stretch + t < file.max_stretches)
      file.stretches[first_stretch + t] = {entries[t], t ? sizes[t - 1] : 0};
  });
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
    for (BlockType built = STORED; !reader.is_done;) {
      if (reader.type != built) codes.build(section, built = reader.type);
      read_window(file, status, codes, reader);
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
