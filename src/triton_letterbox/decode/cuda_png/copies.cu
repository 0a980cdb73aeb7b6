// Carries out the copies, in a time that does not depend on how long their chains are.
//
// The raw bytes are cut into *tiles*. First all tiles at once follow their own chains, by pointer
// jumping, until each entry is a literal or refers to a byte before its tile. Then one block of threads
// takes an image's tiles in order, and keeps the last bytes in a ring.

constexpr unsigned TILE_GROUPS = TILE_BYTES / GROUP, RING_BYTES = FARTHEST_COPY + TILE_BYTES;
// An entry is a literal byte, IN_RING plus a place in the ring, or IN_TILE plus a place in its tile.
constexpr unsigned IN_RING = 256, IN_TILE = 0xC000;
static_assert(IN_RING + RING_BYTES <= IN_TILE && IN_TILE + TILE_BYTES <= 0x10000, "entries have 16 bits");
static_assert(RING_BYTES % TILE_BYTES == 0, "no tile wraps around the ring");

__device__ inline bool refers_to_tile(const Group& group) {
  unsigned both = 0;
#pragma unroll
  for (unsigned pair : group.pairs) both |= pair & pair << 1;
  return both & 0x80008000;
}

// Turns the tokens from place `first` of a tile into entries. Those past the last raw byte are zeros.
__device__ inline Group entries_of(const Group tokens, unsigned tile_start, unsigned first, unsigned raw_bytes) {
  Group entries;
  const int in_ring = tile_start % RING_BYTES;
  unsigned token = FIRST_LITERAL;
#pragma unroll
  for (unsigned i = 0; i < GROUP; i++) {
    token = tile_start + first + i >= raw_bytes ? FIRST_LITERAL : tokens[i] ? tokens[i] : token;
    const int source = (int)(first + i + LAST_LITERAL - token);
    const unsigned before = in_ring + source + (in_ring + source < 0 ? RING_BYTES : 0);
    entries.put(i, token <= LAST_LITERAL ? token - FIRST_LITERAL : source < 0 ? IN_RING + before : IN_TILE + source);
  }
  return entries;
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_within_tiles(const Batch batch) {
  const File& file = batch.file();
  if (batch.status().stream_faults || blockIdx.x >= file.tiles()) return;
  __shared__ Group tiles[2][TILE_GROUPS];  // each round reads one and writes the other
  Group* stored = (Group*)file.area + (size_t)blockIdx.x * TILE_GROUPS;
  const unsigned raw_bytes = file.raw_bytes;

  bool is_open = any_thread([&](int t) {
    bool refers = false;
#pragma unroll
    for (unsigned step = 0; step < TILE_GROUPS / THREADS; step++) {
      const unsigned g = step * THREADS + t;
      const Group entries = entries_of(stored[g], blockIdx.x * TILE_BYTES, g * GROUP, raw_bytes);
      refers |= refers_to_tile(tiles[0][g] = entries);
    }
    return refers;
  });
  unsigned round = 0;
  for (; is_open; round++)
    is_open = any_thread([&](int t) {
      const unsigned short* entries = (const unsigned short*)tiles[round & 1];
      bool refers = false;
      for (unsigned g = t; g < TILE_GROUPS; g += THREADS) {
        const Group group = tiles[round & 1][g];
        Group jumped = group;
        if (refers_to_tile(group)) {
#pragma unroll
          for (unsigned i = 0; i < GROUP; i++) jumped.put(i, group[i] >= IN_TILE ? entries[group[i] - IN_TILE] : group[i]);
          refers |= refers_to_tile(jumped);
        }
        tiles[~round & 1][g] = jumped;
      }
      return refers;
    });
  each_thread([&](int t) { copy_share(t, stored, tiles[round & 1], TILE_GROUPS); });
}

struct alignas(8) GroupBytes { unsigned halves[2]; };

// One thread's part of the two sums of Adler-32.
struct AdlerSums {
  static constexpr unsigned MODULUS = 65521;
  unsigned long long plain, weighted;
};

// Writes the raw bytes over the entries that have been read, and checks their Adler-32.
extern "C" __global__ void __launch_bounds__(TILE_GROUPS) copy_across_tiles(const Batch batch) {
  const File file = batch.file();
  if (batch.status().stream_faults) return;
  // The ring follows a table of all 256 literals, so that any entry is an index of its byte.
  __shared__ GroupBytes table[(IN_RING + RING_BYTES) / GROUP];
  __shared__ unsigned totals[2];
  unsigned char* bytes = (unsigned char*)table;
  const Group* stored = (const Group*)file.area;
  const unsigned tiles = file.tiles();
  constexpr unsigned AHEAD = 4;  // tiles that are being loaded, which hides the latency of memory
  PerThread<Group> ahead[AHEAD];
  PerThread<AdlerSums> sums;

  each_thread([&](int t) {
    for (unsigned i = t; i < IN_RING + RING_BYTES; i += TILE_GROUPS) bytes[i] = i;
    if (t < 2) totals[t] = 0;
    sums[t] = {};
#pragma unroll
    for (unsigned tile = 0; tile < AHEAD; tile++) ahead[tile][t] = tile < tiles ? stored[tile * TILE_GROUPS + t] : Group{};
  });
  for (unsigned first = 0; first < tiles; first += AHEAD)
#pragma unroll
    for (unsigned slot = 0; slot < AHEAD; slot++) {
      const unsigned tile = first + slot;
      if (tile >= tiles) break;
      each_thread([&](int t) {
        const Group entries = ahead[slot][t];
        const unsigned group = tile * TILE_GROUPS + t;
        if (tile + AHEAD < tiles) ahead[slot][t] = stored[group + AHEAD * TILE_GROUPS];
        GroupBytes raw = {};
        unsigned plain = 0, by_place = 0;
#pragma unroll
        for (unsigned i = 0; i < GROUP; i++) {
          const unsigned byte = bytes[entries[i]];
          raw.halves[i / 4] |= byte << i % 4 * 8;
          plain += byte, by_place += i * byte;
        }
        table[(IN_RING + tile * TILE_BYTES % RING_BYTES) / GROUP + t] = ((GroupBytes*)file.area)[group] = raw;
        // A byte counts toward the second sum once for itself, and once for each that follows it.
        sums[t].plain += plain;
        sums[t].weighted += (unsigned long long)(file.raw_bytes - group * GROUP) * plain - by_place;
      });
    }

  each_thread([&](int t) {
    atomicAdd(&totals[0], unsigned(sums[t].plain % AdlerSums::MODULUS));
    atomicAdd(&totals[1], unsigned(sums[t].weighted % AdlerSums::MODULUS));
  });
  each_thread([&](int t) {
    if (t) return;
    const unsigned adler = (totals[1] + file.raw_bytes) % AdlerSums::MODULUS << 16 | (totals[0] + 1) % AdlerSums::MODULUS;
    if (adler != big_endian(file.stream() + file.stream_bytes - ADLER_BYTES))
      atomicOr(&batch.status().pixel_faults, WRONG_ADLER);
  });
}
