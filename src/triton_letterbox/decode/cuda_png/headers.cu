// Finds every place where a dynamic block may start.
//
// A deflate stream has no index, but a dynamic block's header describes three complete Huffman codes,
// which other bits hardly ever do. A quick test of every position leaves about one in 115 bytes,
// and those are read in full. The rules are zlib's, which are the strictest of the CPU's libraries.

constexpr unsigned COUNTS_BITS = 17, LENGTH_CODES = 19, LONGEST_LENGTH_CODE = 7, LONGEST_CODE = 15;
constexpr unsigned MAX_QUEUED = 512;
typedef unsigned long long Bits64;

// Returns the 3-bit lengths of the code-length code, in the order of the header at `position`.
__device__ inline Bits64 length_code_at(const unsigned* words, unsigned position) {
  const unsigned count = (bits_at(words, position) >> 13 & 15) + 4;
  position += COUNTS_BITS;
  return (bits_at(words, position) | (Bits64)bits_at(words, position + 32) << 32) & ((1ull << 3 * count) - 1);
}

// The complete code in which a header gives the lengths of the other two.
struct LengthCode {
  unsigned limits[LONGEST_LENGTH_CODE + 1];  // the first 7-bit window that starts with a longer code
  unsigned char entries[LENGTH_CODES];       // a symbol times 8, plus its length, in the codes' order

  __device__ LengthCode(Bits64 stored) {
    Bits64 lengths = 0;
    constexpr int ORDER[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
#pragma unroll
    for (unsigned i = 0; i < LENGTH_CODES; i++) lengths |= (stored >> 3 * i & 7) << 3 * ORDER[i];
    unsigned count = limits[0] = 0;
#pragma unroll
    for (unsigned length = 1; length <= LONGEST_LENGTH_CODE; length++) {
      constexpr Bits64 ONES = 0x49249249249249;  // the lowest bit of each length
      const Bits64 differences = lengths ^ length * ONES;
      Bits64 equal = ~(differences | differences >> 1 | differences >> 2) & ONES;
      limits[length] = limits[length - 1] + (__popcll(equal) << (LONGEST_LENGTH_CODE - length));
      for (; equal; equal &= equal - 1) entries[count++] = (__ffsll(equal) - 1) / 3 * 8 + length;
    }
  }

  __device__ unsigned entry_at(unsigned bits) const {
    const unsigned window = __brev(bits) >> (32 - LONGEST_LENGTH_CODE);
    unsigned earlier = 0;
#pragma unroll
    for (unsigned length = 1; length <= LONGEST_LENGTH_CODE; length++)
      earlier += (min(max(window, limits[length - 1]), limits[length]) - limits[length - 1]) >>
                 (LONGEST_LENGTH_CODE - length);
    return entries[earlier];
  }
};

// The share of all bit patterns that a code's lengths cover so far.
struct Coverage {
  static constexpr unsigned WHOLE = 1 << LONGEST_CODE;
  unsigned share = 0, codes = 0;

  __device__ void add(unsigned length, unsigned count) { share += count * (WHOLE >> length), codes += count; }
  __device__ bool is_allowed() const { return share == WHOLE || !codes || (codes == 1 && share == WHOLE / 2); }
};

// Reads a header that has passed the quick test. Returns the position after it, or 0 if it is none.
// It calls `note(symbol, count, length)` for each run of codes.
template <class Note>
__device__ inline unsigned read_header(const File& file, unsigned position, Note note) {
  const unsigned counts = bits_at(file.words, position);
  const unsigned literal_codes = (counts >> 3 & 31) + 257, all_codes = literal_codes + (counts >> 8 & 31) + 1;
  const LengthCode code(length_code_at(file.words, position));
  position += COUNTS_BITS + 3 * ((counts >> 13 & 15) + 4);

  Coverage literals, distances;
  bool can_end = false;
  for (unsigned symbol = 0, length = 0; symbol < all_codes;) {
    if (position >= file.stream_bits()) return 0;
    const unsigned bits = bits_at(file.words, position), entry = code.entry_at(bits), value = entry >> 3;
    // 16 repeats the last length, and 17 and 18 give runs of zeros.
    const unsigned extra_bits = value < 16 ? 0 : value == 18 ? 7 : value - 14;
    const unsigned count = (value < 16 ? 1 : value == 18 ? 11 : 3) + (bits >> (entry & 7) & ((1 << extra_bits) - 1));
    position += (entry & 7) + extra_bits;
    if ((value == 16 && !symbol) || symbol + count > all_codes) return 0;
    length = value < 16 ? value : value == 16 ? length : 0;
    if (length) {
      const unsigned of_literals = min(count, max(literal_codes, symbol) - symbol);
      literals.add(length, of_literals);
      distances.add(length, count - of_literals);
      if (max(literals.share, distances.share) > Coverage::WHOLE) return 0;
      can_end |= END_OF_BLOCK - symbol < count;
      note(symbol, of_literals, length);
      note(LITERAL_CODES + symbol + of_literals - literal_codes, count - of_literals, length);
    }
    symbol += count;
  }
  return can_end && literals.is_allowed() && distances.is_allowed() ? position : 0;
}

// Adds a section if a header starts at this position.
__device__ __noinline__ void try_header(const File& file, Status& status, unsigned position) {
  if (!read_header(file, position, [](unsigned, unsigned, unsigned) {})) return;
  const unsigned index = atomicAdd(&status.sections, 1) + 1;
  if (index >= file.max_sections) return;
  Section& section = file.sections[index];
  for (unsigned i = 0; i < ALL_CODES / 4; i++) ((unsigned*)section.lengths)[i] = 0;
  file.section_starts[index] = position;
  section.position = read_header(file, position, [&](unsigned symbol, unsigned count, unsigned length) {
    while (count--) section.lengths[symbol++] = length;
  });
}

// Returns which of a word's 32 positions start with the type and the counts of a dynamic block.
__device__ inline unsigned possible_starts(const unsigned* word) {
  const Bits64 bits = word[0] | (Bits64)word[1] << 32;
  const Bits64 four_ones = bits & bits >> 1 & bits >> 2 & bits >> 3;  // the top of a count of 30 or 31
  return ~(bits >> 1) & bits >> 2 & ~(four_ones >> 4) & ~(four_ones >> 9);
}

extern "C" __global__ void __launch_bounds__(THREADS) find_headers(const Batch batch) {
  const File& file = batch.file();
  const unsigned first = blockIdx.x * (SEARCH_BYTES / 4), end = min(first + SEARCH_BYTES / 4, file.stream_bytes / 4);
  if (first >= end) return;
  constexpr unsigned WHOLE = 1 << LONGEST_LENGTH_CODE;
  __shared__ unsigned char coverage[512];  // of any three lengths of the code-length code
  __shared__ unsigned queue[MAX_QUEUED], queued;

  each_thread([&](int t) {
    for (unsigned lengths = t; lengths < 512; lengths += THREADS) {
      unsigned share = 0;
      for (unsigned left = lengths; left; left >>= 3) share += left & 7 ? WHOLE >> (left & 7) : 0;
      coverage[lengths] = share;
    }
    if (t == 0) queued = 0;
  });
  each_thread([&](int t) {
    const unsigned* words = file.words;
    for (unsigned word = first + t; word < end; word += THREADS) {
      const unsigned near[4] = {words[word], words[word + 1], words[word + 2], words[word + 3]};
      for (unsigned left = possible_starts(near); left; left &= left - 1) {
        const unsigned bit = __ffs(left) - 1;
        const unsigned header[3] = {__funnelshift_r(near[0], near[1], bit), __funnelshift_r(near[1], near[2], bit),
                                    __funnelshift_r(near[2], near[3], bit)};
        const Bits64 lengths = length_code_at(header, 0);
        unsigned share = 0;
#pragma unroll
        for (unsigned shift = 0; shift < 3 * LENGTH_CODES; shift += 9) share += coverage[lengths >> shift & 511];
        if (share != WHOLE) continue;
        // Reading the survivors together keeps whole warps busy.
        const unsigned place = atomicAdd(&queued, 1);
        if (place < MAX_QUEUED) queue[place] = 32 * word + bit;
        else try_header(file, batch.status(), 32 * word + bit);
      }
    }
  });
  each_thread([&](int t) {
    for (unsigned i = t; i < min(queued, MAX_QUEUED); i += THREADS) try_header(file, batch.status(), queue[i]);
  });
}
