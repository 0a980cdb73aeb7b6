// One thread for each 8 x 8 block: decodes it through all its scans, and writes its samples.
// structs.py describes an image's index, and defines the constants in capitals.
//
// The host has walked every symbol that is read here. So each code is valid, and each coefficient
// lies within its band and fits 16 bits.

// One image. Python fills it from the header, and the walk and the kernel fill the last three fields.
struct Frame {
  unsigned long long first_word, first_block;  // in the arrays of the batch
  int width, height;
  int component_list;      // its offset in the file
  int mcus_x, mcus_y;
  int luma_x, luma_y;      // blocks in an MCU, across and down
  int chroma_x, chroma_y;  // the same for each of the other two components, or 0 for grey
  int spare_words;         // the room that is left for the scans' tables, ends and starts
  int used_words;
  int scans;               // 0 if the walk has given the file up
  int is_out_of_range;
};

struct Scan {
  int components;     // a bit for each
  int first, last;    // the band, in zigzag order
  int shift;          // the lowest bit of a coefficient that it gives
  int refines;        // whether an earlier scan gave the higher bits
  int columns, rows;  // its MCUs, which for a lone component are blocks
  int interval;       // the MCUs between restarts
  int tables, ends, starts, stream;  // words of the index
};

// The kernel's parameter. blockIdx.y is the image.
struct Batch {
  Frame* frames;
  const Scan* scans;  // MAX_SCANS for each image
  const unsigned* words;
  unsigned char* planes;
};

// Reads a stream of bytes, most significant bit first.
struct Bits {
  const unsigned* next;
  unsigned high, low, used;

  __device__ Bits(const unsigned* stream, unsigned position) : next(stream + position / 32), used(position % 32) {
    high = load(), low = load();
  }
  __device__ unsigned load() { return __byte_perm(*next++, 0, 0x0123); }
  __device__ unsigned window() const { return __funnelshift_l(low, high, used); }
  // Takes up to 31 bits.
  __device__ unsigned take(unsigned count) {
    const unsigned bits = window() >> 1 >> (31 - count);
    used += count;
    if (used >= 32) used -= 32, high = low, low = load();
    return bits;
  }
};

// A Huffman symbol with its extra bits.
struct Step {
  bool ends_band;
  int zeros, value;

  __device__ Step(const unsigned* table, Bits& bits) {
    const unsigned start = bits.window() >> 16;
    unsigned entry = table[start >> (16 - LOOKUP_BITS)];
    if (!entry) {
      int length = LOOKUP_BITS + 1;
      while (length < 16 && start >= table[LIMITS + length]) length++;
      entry = table[ENTRIES + (start >> (16 - length)) + table[OFFSETS + length]];
    }
    const int ones = (1 << (entry >> EXTRA_AT & 15)) - 1;
    const int extra = bits.take(entry >> BITS_AT & 31) & ones;
    ends_band = !(entry & 0xFFFF), zeros = entry >> ZEROS_AT;
    value = 2 * extra > ones ? extra : extra - ones;
  }
};

__device__ inline void read_first(const Scan& scan, const unsigned* table, Bits bits, Coefficients& block, int t) {
  for (int k = scan.first; k <= scan.last; k++) {
    const Step step(table, bits);
    if (step.ends_band) return;
    k += step.zeros;
    if (step.value) block.at(t, k) = (short)(step.value * (1 << scan.shift));
  }
}

// It goes by coefficients and not by symbols, which keeps the threads of a warp together.
__device__ inline void refine(const Scan& scan, const unsigned* table, Bits bits, bool is_in_run,
                              Coefficients& block, int t) {
  constexpr int NEVER = 64;
  const int one = 1 << scan.shift;
  int zeros = is_in_run ? NEVER : -1, value = 0;  // the zeros that are left before `value` is due
  for (int k = scan.first; k <= scan.last; k++) {
    if (zeros < 0) {
      const Step step(table, bits);
      zeros = step.ends_band ? NEVER : step.zeros, value = step.value * one;
    }
    short& coefficient = block.at(t, k);
    if (coefficient) coefficient += (short)(bits.take(1) * (coefficient > 0 ? one : -one));
    else if (!zeros--) coefficient = (short)value;
  }
}

// blockIdx.x is a tile.
extern "C" __global__ void __launch_bounds__(TILE_BLOCKS) decode_scans(const Batch batch) {
  Frame& frame = batch.frames[blockIdx.y];
  Tile tile;
  if (!tile.find(frame)) return;

  __shared__ Coefficients coefficients;
  each_thread([&](int t) {
    if (tile.first + t >= tile.blocks()) return;
    const int y = (tile.first + t) / tile.columns, x = tile.first + t - y * tile.columns;
    unsigned char* corner = tile.corner(batch.planes + 64 * frame.first_block, x, y);
    const int scans = frame.scans;
    if (!scans) return clear_samples(corner, tile.pitch());
    const unsigned* __restrict__ index = batch.words + frame.first_word;
#pragma unroll
    for (int i = 0; i < 32; i++) coefficients.pairs[i][t] = {};

    for (int number = 0; number < scans; number++) {
      const Scan scan = batch.scans[blockIdx.y * MAX_SCANS + number];
      if (!scan.first || scan.components != 1 << tile.component) continue;
      if (x >= scan.columns || y >= scan.rows) return clear_samples(corner, tile.pitch());  // it only fills an MCU
      const unsigned start = index[scan.starts + y * scan.columns + x];
      const Bits bits(index + scan.stream, start & ~IN_RUN);
      if (scan.refines) refine(scan, index + scan.tables, bits, start & IN_RUN, coefficients, t);
      else if (!(start & IN_RUN)) read_first(scan, index + scan.tables, bits, coefficients, t);
    }
    // A DC value wraps at 16 bits, as libjpeg's does.
    coefficients.at(t, 0) = (short)index[DC_VALUES + tile.earlier_blocks() + tile.first + t];

    unsigned spread = 0;
#pragma unroll
    for (int k = 0; k < 64; k++) {
      const int value = coefficients.at(t, k) * (int)index[64 * tile.component + k];
      spread |= (unsigned)value + VALUE_LIMIT;
      coefficients.at(t, k) = (short)value;
    }
    if (spread < 2 * VALUE_LIMIT && write_samples(coefficients, t, corner, tile.pitch())) return;
    atomicOr((unsigned*)&frame.is_out_of_range, 1);
    clear_samples(corner, tile.pitch());
  });
}
