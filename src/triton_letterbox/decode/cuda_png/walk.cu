// Following a Huffman-coded block from symbol to symbol, from a position that may be a guess.

// A Huffman symbol with its extra bits. Its value is a token, or the length of a copy. 0 is none.
struct Symbol {
  static constexpr unsigned IS_LENGTH = 1 << 9, ENDS_BLOCK = 1 << 10, IS_INVALID = 1 << 11;
  unsigned packed;

  __device__ static Symbol of(unsigned code_bits, unsigned extra_bits, unsigned base, unsigned flags = 0) {
    return {(code_bits + extra_bits) | code_bits << 5 | flags | base << 16};
  }
  __device__ static Symbol invalid() { return of(1, 0, 0, IS_INVALID); }

  __device__ static Symbol literal_or_length(unsigned code_bits, unsigned symbol) {
    if (symbol < END_OF_BLOCK) return of(code_bits, 0, FIRST_LITERAL + symbol);
    if (symbol == END_OF_BLOCK) return of(code_bits, 0, 0, ENDS_BLOCK);
    if (symbol >= 285) return symbol == 285 ? of(code_bits, 0, 258, IS_LENGTH) : invalid();
    const unsigned rank = symbol - 257, extra_bits = max(rank / 4, 1u) - 1;  // four share a count of bits
    return of(code_bits, extra_bits, 3 + ((rank - 4 * extra_bits) << extra_bits), IS_LENGTH);
  }
  __device__ static Symbol distance(unsigned code_bits, unsigned symbol) {
    if (symbol >= 30) return invalid();
    const unsigned extra_bits = max(symbol / 2, 1u) - 1;  // two share a count of bits
    return of(code_bits, extra_bits, LAST_LITERAL + 1 + ((symbol - 2 * extra_bits) << extra_bits));
  }

  __device__ unsigned bits() const { return packed & 31; }
  __device__ bool is_length() const { return packed & IS_LENGTH; }
  __device__ bool is_invalid() const { return packed & IS_INVALID; }
  __device__ bool stops() const { return packed & (ENDS_BLOCK | IS_INVALID); }
  __device__ unsigned value(unsigned window) const {
    return (packed >> 16) + ((window & ((1u << bits()) - 1)) >> (packed >> 5 & 15));
  }
};

// A block's two Huffman codes. Index 0 is that of literals and lengths, and 1 that of distances.
struct Codes {
  static constexpr unsigned LITERAL_LOOKUP = 1 << 11, DISTANCE_LOOKUP = 1 << 9;
  Symbol lookup[LITERAL_LOOKUP + DISTANCE_LOOKUP];  // by the next bits, or none for a longer code
  unsigned limits[2][LONGEST_CODE + 1];  // the first 15-bit window that starts with a longer code
  unsigned firsts[2][LONGEST_CODE + 1];  // the place in `symbols` of the first code of each length
  unsigned counts[2][LONGEST_CODE + 1];
  unsigned short symbols[ALL_CODES];
  unsigned char lengths[ALL_CODES];

  __device__ Symbol search(unsigned bits, bool is_distance) const {
    const unsigned window = __brev(bits) >> (32 - LONGEST_CODE), *limit = limits[is_distance];
    unsigned shorter = 0;
#pragma unroll
    for (unsigned step = 8; step; step /= 2) shorter += window >= limit[shorter + step] ? step : 0;
    if (shorter == LONGEST_CODE) return Symbol::invalid();
    const unsigned length = shorter + 1;
    const unsigned symbol = symbols[firsts[is_distance][length] + ((window - limit[shorter]) >> (LONGEST_CODE - length))];
    return is_distance ? Symbol::distance(length, symbol) : Symbol::literal_or_length(length, symbol);
  }

  __device__ Symbol symbol_at(unsigned bits, bool is_distance) const {
    const Symbol symbol = lookup[is_distance ? LITERAL_LOOKUP + bits % DISTANCE_LOOKUP : bits % LITERAL_LOOKUP];
    return symbol.packed ? symbol : search(bits, is_distance);
  }

  // The whole block of threads builds a section's dynamic codes, or deflate's fixed ones.
  __device__ void build(const Section& section, BlockType type) {
    each_thread([&](int t) {
      for (unsigned i = t; i < ALL_CODES; i += STRETCHES)
        lengths[i] = type == DYNAMIC ? section.lengths[i] : i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < 288 ? 8 : 5;
      if (t < 32) counts[t / 16][t % 16] = 0;
    });
    each_thread([&](int t) {
      for (unsigned i = t; i < ALL_CODES; i += STRETCHES)
        if (lengths[i]) atomicAdd(&counts[i >= LITERAL_CODES][lengths[i]], 1);
    });
    each_thread([&](int t) {
      if (t >= 32) return;
      const unsigned code = t / 16, length = t % 16, start = code * LITERAL_CODES;
      unsigned limit = 0, place = start;
      for (unsigned i = 1; i <= length; i++) {
        limit += counts[code][i] << (LONGEST_CODE - i);
        place += i < length ? counts[code][i] : 0;
      }
      limits[code][length] = limit, firsts[code][length] = place;
      if (!counts[code][length]) return;
#pragma unroll 8
      for (unsigned i = 0; i < (code ? DISTANCE_CODES : LITERAL_CODES); i++)
        if (lengths[start + i] == length) symbols[place++] = i;
    });
    each_thread([&](int t) {
      for (unsigned i = t; i < LITERAL_LOOKUP + DISTANCE_LOOKUP; i += STRETCHES) {
        const bool is_distance = i >= LITERAL_LOOKUP;
        const Symbol symbol = search(i % LITERAL_LOOKUP, is_distance);
        const bool fits = 1u << (symbol.packed >> 5 & 15) <= (is_distance ? DISTANCE_LOOKUP : LITERAL_LOOKUP);
        lookup[i] = fits && !symbol.is_invalid() ? symbol : Symbol{0};
      }
    });
  }
};

// The bits of one window, with a row for each stretch. A row also has the words that a copy's
// distance may reach into. Its length is odd, so that threads at the same place use different banks.
struct Window {
  static constexpr unsigned OWN_WORDS = STRETCH_BITS / 32, ROW_WORDS = OWN_WORDS + 3;
  unsigned rows[STRETCHES * ROW_WORDS];

  // A window starts with the word that holds its first bit.
  __device__ void load(const File& file, unsigned position, unsigned stretches) {
    const unsigned* __restrict__ source = file.words + position / 32;
    const unsigned count = file.stream_words() - position / 32;
    each_thread([&](int t) {
#pragma unroll ROW_WORDS
      for (unsigned step = 0; step < ROW_WORDS; step++) {
        const unsigned i = step * STRETCHES + t, word = i / ROW_WORDS * OWN_WORDS + i % ROW_WORDS;
        if (i < stretches * ROW_WORDS) rows[i] = word < count ? source[word] : 0;
      }
    });
  }

  // Walks the literals and copies that start in a stretch, and returns the next stretch's entry. It is
  // safe from any entry. `visitor.stop` is told of an end or an invalid code, and says whether to stop.
  template <class Visitor>
  __device__ __forceinline__ unsigned walk(const Codes& codes, unsigned stretch, unsigned position,
                                           Visitor& visitor) const {
    const unsigned* words = rows + stretch * ROW_WORDS;
    // Each turn reads one symbol of either code, so that literals and copies take the same branches.
    for (unsigned length = 0; position < STRETCH_BITS || length;) {
      const unsigned bits = bits_at(words, position);
      const Symbol symbol = codes.symbol_at(bits, length != 0);
      const unsigned value = symbol.value(bits);
      position += symbol.bits();
      if (symbol.stops() && visitor.stop(symbol, position)) return 0;
      if (!symbol.is_length()) visitor.output(value, max(length, 1u));
      length = symbol.is_length() ? value : 0;
    }
    return position - STRETCH_BITS;
  }
};
