// Following a stream from symbol to symbol, from a state that may be a guess.

// Reads a stream through a window of 32 bits, which holds any symbol. The next words are loaded while
// the symbol is looked up, so that a step waits for memory only once.
struct Reader {
  const unsigned* words;
  unsigned position, window, next, after_next;

  __device__ Reader(const unsigned* words, unsigned position) : words(words) { seek(position); }
  __device__ void fetch() { next = words[position / 32 + 1], after_next = words[position / 32 + 2]; }
  // A funnel shift reads only the low 5 bits of its count.
  __device__ void seek(unsigned to) {
    position = to;
    fetch();
    window = __funnelshift_l(next, words[position / 32], position);
  }
  __device__ void skip(Symbol symbol) {
    window = __funnelshift_l(__funnelshift_l(after_next, next, position), window, symbol.packed);
    position += symbol.bits();
    fetch();
  }
};

// Returns the symbol at the start of a window, or none if its code is too long for the table.
__device__ inline Symbol look_up(const Lookup& lookup, unsigned window, bool is_dc) {
  // The second index is the larger one exactly where the code starts with six ones.
  const int by_first_bits = (int)(window >> 22) + (is_dc ? SHORT_DC : 0);
  return {lookup.symbols[max(by_first_bits, (int)(window >> 16) + (LONG_AC - 0xFC00))]};
}

__device__ inline Symbol read_symbol(const Lookup& lookup, const Code* codes, unsigned window, bool is_dc) {
  const Symbol symbol = look_up(lookup, window, is_dc);
  return symbol.packed ? symbol : search(codes[!is_dc], window >> 16, is_dc);
}

// Returns the signed value that follows a symbol's code.
__device__ inline int read_value(Symbol symbol, unsigned window) {
  const int ones = (1 << symbol.value_bits()) - 1;
  const int bits = window >> (32 - symbol.bits()) & ones;
  return 2 * bits > ones ? bits : bits - ones;
}

// One image's stream, as far as its last interval goes.
struct Stream {
  const Image& image;
  const unsigned* ends;
  int intervals, mcu_blocks;
  unsigned bits, components;  // the second has 2 bits for each block of an MCU

  __device__ Stream(const Batch& batch) : image(batch.image()) {
    const File& file = batch.file();
    ends = batch.interval_ends + file.first_interval;
    intervals = image.intervals;
    const int luma_blocks = file.luma_x * file.luma_y, cb_end = luma_blocks + file.chroma_x * file.chroma_y;
    components = (0x55555u << 2 * luma_blocks) + (0x55555u << 2 * cb_end);
    mcu_blocks = file.mcu_blocks();
    bits = ends[intervals - 1];
  }
  __device__ int spans() const { return (bits + SPAN_BITS - 1) / SPAN_BITS; }
  __device__ int component(int block) const { return components >> 2 * block & 3; }

  // Returns the interval, from `first` on, that holds a position before the stream's end.
  __device__ int interval_at(unsigned position, int first) const {
    for (int last = intervals - 1, probe = first; first < last; probe = (first + last) / 2)
      if (ends[probe] > position) last = probe;
      else first = probe + 1;
    return first;
  }
};

// Walks the symbols that start in one stretch, and returns the state in which the next is entered.
// `words` begins with the stretch, at bit `origin` of the stream. It is safe from any state.
template <class Visitor>
__device__ __forceinline__ State walk(const Stream& stream, const Lookup* lookups, const unsigned* words,
                                      unsigned origin, State entry, Visitor& visitor) {
  const unsigned start = entry.overshoot, end = STRETCH_BITS;
  if (origin + start >= stream.bits) return {};
  int interval = stream.interval_at(origin + start, 0);
  unsigned boundary = stream.ends[interval] - origin;
  int block = entry.block, zigzag = entry.zigzag;
  Reader reader(words, start);
  // Taking no symbol changes nothing.
  const auto take = [&](Symbol symbol) {
    visitor.symbol(symbol, reader.window, origin + reader.position, stream.component(block), zigzag);
    reader.skip(symbol);
    zigzag += symbol.advance();
    const bool finished = zigzag >= 64;
    const int next_block = block + 1 < stream.mcu_blocks ? block + 1 : 0;
    visitor.count_block(finished);
    zigzag = finished ? 0 : zigzag;
    block = finished ? next_block : block;
  };

  visitor.enter(interval);
  while (reader.position < end) {
    // The decoder's time is this loop's latency, so it has no branch but its own.
    const unsigned clear = min(end, max(boundary, 32u) - 32);
    for (bool more = reader.position < clear; more;) {
      const Symbol symbol = look_up(lookups[stream.component(block)], reader.window, !zigzag);
      take(symbol);
      more = (reader.position < clear) & (symbol.packed != 0);
    }
    if (reader.position >= end) break;

    // One step with care, for a rare code or near the end of an interval.
    const int component = stream.component(block);
    const Symbol symbol = read_symbol(lookups[component], stream.image.codes[component], reader.window, !zigzag);
    const unsigned next = reader.position + symbol.bits();
    if (next <= boundary) take(symbol);  // or else these bits only fill an interval's last byte
    if (next < boundary) continue;
    block = zigzag = 0;
    if (origin + boundary == stream.bits) return {(unsigned short)(max(boundary, end) - end), 0, 0};
    reader.seek(boundary);
    interval = stream.interval_at(origin + boundary, interval + 1);
    boundary = stream.ends[interval] - origin;
    visitor.restart();
    visitor.enter(interval);
  }
  return {(unsigned short)(reader.position - end), (unsigned char)block, (unsigned char)zigzag};
}

// The visitor that only counts.
struct BlockCounter {
  unsigned blocks = 0;
  bool restarted = false;

  __device__ void enter(int) {}
  __device__ void symbol(Symbol, unsigned, unsigned, int, int) {}
  __device__ void count_block(bool finished) { blocks += finished; }
  __device__ void restart() { blocks = 0, restarted = true; }
};

// What the threads of a block need at hand to walk the stretches of a span.
struct SpanWalker {
  // A stretch's words, and those that a reader may look ahead to. The number is odd, so that
  // threads at the same place in their stretches use different banks.
  static constexpr unsigned OWN_WORDS = STRETCH_BITS / 32, ROW_WORDS = OWN_WORDS + 3;
  Lookup lookups[3];
  unsigned rows[STRETCHES * ROW_WORDS];

  template <int THREADS>
  __device__ void load(const Batch& batch, const Stream& stream, int span) {
    const unsigned first = span * SPAN_WORDS, count = (stream.bits + 31) / 32 - first;
    const unsigned* __restrict__ source = batch.image_words() + first;
    each_thread([&](int t) {
      copy_share(t, lookups, stream.image.lookups, batch.file().components());
#pragma unroll ROW_WORDS
      for (unsigned step = 0; step < STRETCHES / THREADS * ROW_WORDS; step++) {
        const unsigned i = step * THREADS + t, word = i / ROW_WORDS * OWN_WORDS + i % ROW_WORDS;
        rows[i] = word < count ? source[word] : 0;
      }
    });
  }

  template <class Visitor>
  __device__ State walk_stretch(const Stream& stream, int span, int stretch, State entry, Visitor& visitor) const {
    const unsigned origin = (unsigned)span * SPAN_BITS + stretch * STRETCH_BITS;
    return walk(stream, lookups, rows + stretch * ROW_WORDS, origin, entry, visitor);
  }

  // Returns the span's exit state, for `state` at stretch `first`. Threads that start at different
  // stretches still go through them together.
  __device__ State walk_to_end(const Stream& stream, int span, int first, State state) const {
    BlockCounter unused;
    for (int stretch = 0; stretch < STRETCHES; stretch++)
      if (stretch >= first) state = walk_stretch(stream, span, stretch, state, unused);
    return state;
  }
};
