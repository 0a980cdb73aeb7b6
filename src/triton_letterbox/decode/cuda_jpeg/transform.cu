// From the coefficients of 8 x 8 blocks to the samples of an image's planes, for sequential and
// progressive files alike. The planes follow one another, each a whole number of MCUs wide and high.

// libjpeg-turbo's SIMD code adds pairs of values in 16 bits. Real pictures stay far below this
// limit, and past it the result depends on the processor, so the CPU is left to decide.
constexpr int VALUE_LIMIT = 1 << 14;

// The 8-point inverse DCT, in place. The weights are those that libjpeg's accurate integer method
// comes to with its 13-bit constants, so the result is the same to the bit.
template <int STRIDE, int SHIFT>
__device__ __forceinline__ void inverse_dct(int* v) {
  const int f0 = v[0], f1 = v[STRIDE], f2 = v[2 * STRIDE], f3 = v[3 * STRIDE];
  const int f4 = v[4 * STRIDE], f5 = v[5 * STRIDE], f6 = v[6 * STRIDE], f7 = v[7 * STRIDE];
  const int half = 1 << (SHIFT - 1);
  const int sum = (f0 + f4) * 8192 + half, difference = (f0 - f4) * 8192 + half;
  const int outer = 10703 * f2 + 4433 * f6, inner = 4433 * f2 - 10704 * f6;
  const int even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
  const int odd[4] = {11363 * f1 + 9633 * f3 + 6437 * f5 + 2260 * f7,
                      9633 * f1 - 2259 * f3 - 11362 * f5 - 6436 * f7,
                      6437 * f1 - 11362 * f3 + 2261 * f5 + 9633 * f7,
                      2260 * f1 - 6436 * f3 + 9633 * f5 - 11363 * f7};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    v[i * STRIDE] = (even[i] + odd[i]) >> SHIFT;
    v[(7 - i) * STRIDE] = (even[i] - odd[i]) >> SHIFT;
  }
}

// Returns a position's place in zigzag order, which runs back and forth along the diagonals.
__device__ __forceinline__ constexpr int zigzag_of(int x, int y) {
  const bool late = x + y > 7;  // the second half mirrors the first
  if (late) x = 7 - x, y = 7 - y;
  const int place = (x + y) * (x + y + 1) / 2 + ((x + y) & 1 ? y : x);
  return late ? 63 - place : place;
}

// The coefficients of a tile's blocks in zigzag order. Each thread keeps to a bank of its own.
struct Coefficients {
  struct alignas(4) Pair { short values[2]; } pairs[32][TILE_BLOCKS];

  __device__ short& at(int t, int zigzag) { return pairs[zigzag >> 1][t].values[zigzag & 1]; }
};

struct alignas(8) Row { unsigned halves[2]; };

// Planes are rendered before their status is read, and so must never show an earlier picture.
__device__ inline void clear_samples(unsigned char* corner, int pitch) {
  for (int y = 0; y < 8; y++) *(Row*)(corner + (size_t)y * pitch) = {};
}

// Transforms thread t's block and writes its 64 samples. Returns false if a value is over the limit.
__device__ __forceinline__ bool write_samples(const Coefficients& coefficients, int t, unsigned char* corner,
                                              int pitch) {
  Coefficients::Pair pairs[32];
  int v[64];
#pragma unroll
  for (int i = 0; i < 32; i++) pairs[i] = coefficients.pairs[i][t];
#pragma unroll
  for (int i = 0; i < 64; i++) v[i] = pairs[zigzag_of(i % 8, i / 8) >> 1].values[zigzag_of(i % 8, i / 8) & 1];
#pragma unroll
  for (int x = 0; x < 8; x++) inverse_dct<8, 11>(v + x);
  unsigned spread = 0;
#pragma unroll
  for (int i = 0; i < 64; i++) spread |= v[i] + VALUE_LIMIT;
  if (spread >= 2 * VALUE_LIMIT) return false;
#pragma unroll
  for (int y = 0; y < 8; y++) {
    int* row = v + 8 * y;
    row[0] += 128 << 5;  // comes out as 128 in every sample
    inverse_dct<1, 18>(row);
    Row samples = {};
#pragma unroll
    for (int x = 0; x < 8; x++) samples.halves[x / 4] |= (unsigned)min(max(row[x], 0), 255) << x % 4 * 8;
    *(Row*)(corner + (size_t)y * pitch) = samples;
  }
  return true;
}

// The work of one block of threads: TILE_BLOCKS blocks of one plane, in the order of its rows.
struct Tile {
  int component = 0;
  int across, down;      // the plane's blocks in an MCU, each 1 or 2
  int first_in_mcu = 0;  // the blocks that the earlier planes have in an MCU
  int first, mcus;       // `first` is its first block in the plane
  unsigned columns;

  // Finds the tile blockIdx.x of an image with these MCUs. Returns false if it has too few.
  template <class Grid>
  __device__ bool find(const Grid& grid) {
    across = grid.luma_x, down = grid.luma_y;
    first = blockIdx.x * TILE_BLOCKS, mcus = grid.mcus_x * grid.mcus_y;
    while (first >= blocks()) {
      if (++component == (grid.chroma_x ? 3 : 1)) return false;
      first -= (blocks() + TILE_BLOCKS - 1) / TILE_BLOCKS * TILE_BLOCKS;
      first_in_mcu += across * down;
      across = grid.chroma_x, down = grid.chroma_y;
    }
    columns = grid.mcus_x * across;
    return true;
  }
  __device__ int blocks() const { return mcus * across * down; }
  __device__ size_t earlier_blocks() const { return (size_t)mcus * first_in_mcu; }
  __device__ int pitch() const { return 8 * columns; }
  // Returns the top left sample of a block, given the start of the image's planes.
  __device__ unsigned char* corner(unsigned char* planes, unsigned x, unsigned y) const {
    return planes + 64 * earlier_blocks() + 8 * (8ull * y * columns + x);
  }
};
