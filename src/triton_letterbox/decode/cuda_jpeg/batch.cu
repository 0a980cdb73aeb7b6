// The structs that the JPEG kernels share. kernels.py defines the constants in capitals that are not
// defined here. Python fills `File` and `Batch` in layout.py, and reads `Status` in statuses.py.
//
// A scan is cut into *spans*, one for each thread block, and a span into *stretches*, one for each
// thread. An *interval* is the data up to a restart marker or the end of the scan. In every launch,
// blockIdx.y is the image.

constexpr int SPAN_BITS = 8 * SPAN_BYTES;
constexpr int SPAN_WORDS = SPAN_BYTES / 4;
constexpr int STRETCH_BITS = SPAN_BITS / STRETCHES;

// What the host has read from a file's header. No index depends on the file but through these.
struct File {
  unsigned long long offset;    // of its first byte in Batch::bytes
  unsigned length;
  unsigned frame, scan;         // where the list of components and the coded data start
  int mcus_x, mcus_y;
  int luma_x, luma_y;           // blocks in an MCU, across and down
  int chroma_x, chroma_y;       // the same for each of the other two components, or 0 for grey
  int interval_mcus, intervals;
  unsigned first_span, first_block, first_interval;  // in the arrays of the batch

  __device__ int components() const { return chroma_x ? 3 : 1; }
  __device__ int mcu_blocks() const { return luma_x * luma_y + 2 * chroma_x * chroma_y; }
  __device__ unsigned blocks() const { return (unsigned)mcus_x * mcus_y * mcu_blocks(); }
  // The scan's spans, with room for an end marker that the file may lack, and to read ahead.
  __device__ unsigned spans() const { return (length - scan + SPARE_BYTES) / SPAN_BYTES + 1; }
};

// What the host reads back about one image. It starts as zeros, and the flags are in statuses.py.
// No kernel branches on a field that it also writes.
struct Status {
  unsigned faults;
  unsigned walk_flags;    // from `index_blocks`, and void if that has to run again
  unsigned blocks_found;  // complete ones, each counted once
  unsigned skip;          // why there is nothing more to decode, or 0
  // The rest stays 0 if an end marker follows the scan.
  unsigned scan_end;      // the byte of the file where another marker starts, or else its length
  unsigned spare_bytes;   // of the unstuffed stream, after the one in which the last block ends
  unsigned ending_flags;
};
// The reasons to skip an image: its tables are unusable, or recovery has nothing to do for it.
constexpr unsigned REFUSED = 1, FINISHED = 2;

// Where a decoder stands as it enters a stretch.
struct alignas(4) State {
  unsigned short overshoot;  // bits of this stretch that the last symbol has used
  unsigned char block;       // within the MCU
  unsigned char zigzag;      // 0 before a block's DC symbol

  __device__ bool operator==(State other) const {
    return overshoot == other.overshoot && block == other.block && zigzag == other.zigzag;
  }
};

// The number of blocks that were finished since the start of some data, or its last restart.
struct BlockCount {
  unsigned blocks : 31, restarted : 1;

  __device__ BlockCount operator+(BlockCount later) const {
    if (later.restarted) return later;
    return {unsigned(blocks + later.blocks), restarted};
  }
};

// The sums of each component's DC differences over the same range. They wrap at 16 bits, as libjpeg's do.
struct alignas(8) DcSums {
  short dc[3], restarted;

  __device__ DcSums operator+(DcSums later) const {
    if (later.restarted) return later;
    return {{short(dc[0] + later.dc[0]), short(dc[1] + later.dc[1]), short(dc[2] + later.dc[2])},
            restarted};
  }
};

// The numbers of data bytes and of restart markers, up to the first marker of any other kind.
struct ByteCounts {
  unsigned bytes, restarts : 31, ended : 1;

  __device__ ByteCounts operator+(ByteCounts later) const {
    if (ended) return *this;
    later.bytes += bytes;
    later.restarts += restarts;
    return later;
  }
};

// What is known about one span of a scan.
struct Span {
  ByteCounts byte_counts;  // of the file's bytes; all else is of the unstuffed stream
  DcSums dc_sums;
  BlockCount block_count;
  State entry, exit;  // as last walked
  State wanted;       // a better guess at the entry
  State trial_entries[TRIALS], trial_exits[TRIALS];
};

// What is known about one stretch of a span.
struct Stretch {
  State entry;
  BlockCount block_count;
  DcSums dc_sums;  // of all that comes before it
};

// The index entry of one 8 x 8 block, from which a thread can decode it alone.
struct alignas(8) Block {
  unsigned position;  // of its first bit
  unsigned packed;

  __device__ int dc() const { return packed & 0xFFFF; }
  __device__ int dc_bits() const { return packed >> 16 & 0xFF; }  // up to the first AC symbol
  __device__ bool restarted() const { return packed >> 24; }  // or `dc` counts from its stretch's start
};

// A Huffman symbol with its value bits, as the step that it makes. 0 is none.
struct Symbol {
  unsigned packed;  // in 16 bits

  __device__ static Symbol of(int bits, int value_bits, int advance) {
    return {(unsigned)(bits | value_bits << 5 | advance << 9)};
  }
  __device__ static Symbol invalid() { return of(16, 15, 64); }
  __device__ int bits() const { return packed & 31; }
  __device__ int value_bits() const { return packed >> 5 & 15; }
  __device__ int advance() const { return packed >> 9; }  // in zigzag order; 64 ends the block
};

// A Huffman table in canonical form, by code length less one.
struct Code {
  unsigned limit[16];  // the first 16-bit window that starts with a longer code
  int to_symbol[16];   // what to add to a code to get its place in `symbols`
  unsigned char symbols[256];
};

// A table that gives nearly every symbol in one read. It has AC codes by their first 10 bits,
// from LONG_AC those that start with six ones by their next 10, and from SHORT_DC the DC codes by
// their first 10.
constexpr int LONG_AC = 0xFC00 >> 6, SHORT_DC = LONG_AC + 1024, LOOKUP_SIZE = SHORT_DC + 1024;
struct alignas(16) Lookup {
  unsigned short symbols[LOOKUP_SIZE];
};

// The tables and facts that the kernels find in one image's file.
struct Image {
  Lookup lookups[3];
  Code codes[3][2];                 // DC, AC
  unsigned short quantisers[3][64]; // in zigzag order
  int intervals;                    // those that the scan has, of File::intervals
};

// The parameter of every kernel: the arrays of one sub-batch.
struct Batch {
  const File* files;
  Status* statuses;
  const unsigned char* bytes;
  const unsigned char* standard_tables;  // STANDARD_BYTES of Huffman tables, as in a DHT segment
  Image* images;
  Span* spans;
  Stretch* stretches;
  unsigned* words;          // the unstuffed streams, most significant bit first
  unsigned* interval_ends;  // in bits
  Block* blocks;
  unsigned char* planes;

  __device__ const File& file() const { return files[blockIdx.y]; }
  __device__ Status& status() const { return statuses[blockIdx.y]; }
  __device__ Image& image() const { return images[blockIdx.y]; }
  __device__ Span* image_spans() const { return spans + file().first_span; }
  __device__ Stretch* image_stretches() const {
    return stretches + (size_t)file().first_span * STRETCHES;
  }
  __device__ unsigned* image_words() const {
    return words + (size_t)file().first_span * SPAN_WORDS;
  }
};
