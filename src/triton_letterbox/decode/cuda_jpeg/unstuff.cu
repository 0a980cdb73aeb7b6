// Turns a scan into a plain stream of bits: drops the zero after each FF, fill bytes and markers,
// and notes where each interval ends. One launch counts, and a second moves the bytes.

constexpr int SLICE_BYTES = 64;  // of one thread: a bit for each in a mask
static_assert(SLICE_BYTES * SLICES == SPAN_BYTES, "a block of threads covers a span");
typedef unsigned long long Mask;

// A span's bytes, and one more on each side. A word after each slice spreads threads over banks.
struct alignas(4) SpanBytes {
  unsigned char bytes[(SLICES + 2) * (SLICE_BYTES + 4)];

  __device__ unsigned char& operator[](int i) {
    const unsigned at = i + SLICE_BYTES;
    return bytes[at + at / SLICE_BYTES * 4];
  }
};

// What one thread has found in its SLICE_BYTES of the file.
struct Slice {
  Mask data, markers;  // which bytes are kept, and which are the second byte of a restart marker
  int end;             // the second byte of the first other marker, or SLICE_BYTES
  bool odd;            // it has FF FF 00, which libjpeg reads differently from place to place

  __device__ ByteCounts byte_counts() const {
    return {(unsigned)__popcll(data), (unsigned)__popcll(markers), end < SLICE_BYTES};
  }
};

__device__ inline Mask below(int bit) { return bit < 64 ? (1ull << bit) - 1 : ~0ull; }

__device__ inline Slice classify(SpanBytes& raw, int start) {
  const unsigned char* bytes = &raw[start];
  Mask ff = 0, zero = 0;
#pragma unroll
  for (int i = 0; i < SLICE_BYTES; i++) {
    ff |= (Mask)(bytes[i] == 0xFF) << i;
    zero |= (Mask)(bytes[i] == 0) << i;
  }
  const Mask after_ff = ff << 1 | (raw[start - 1] == 0xFF);
  const Mask stuffed = ff & (zero >> 1 | (Mask)(raw[start + SLICE_BYTES] == 0) << 63);
  const Mask markers = after_ff & ~ff & ~zero;
  int end = SLICE_BYTES;
  for (Mask left = markers; left && end == SLICE_BYTES; left &= left - 1)
    if (bytes[__ffsll(left) - 1] >> 3 != 0xD0 >> 3) end = __ffsll(left) - 1;
  return {(~(ff | after_ff) | stuffed) & below(end), markers & below(end), end,
          (stuffed & after_ff & below(end)) != 0};
}

// Loads this block's span into shared memory. Every file is read as if an end marker followed it.
__device__ inline void load_bytes(const Batch& batch, SpanBytes& raw) {
  const File& file = batch.file();
  const int start = blockIdx.x * SPAN_BYTES, left = (int)(file.length - file.scan) - start;
  const unsigned char* __restrict__ scan = batch.bytes + file.offset + file.scan;
  const auto byte = [&](int i) { return i < left ? scan[start + i] : i == left ? 0xFF : 0xD9; };
  each_thread([&](int t) {
#pragma unroll 16
    for (int i = 0; i < SLICE_BYTES; i++) raw[i * SLICES + t] = byte(i * SLICES + t);
    if (t == 0) raw[-1] = start ? byte(-1) : 0;
    if (t == 1) raw[SPAN_BYTES] = byte(SPAN_BYTES);
  });
}

// Counts each span's data bytes and restart markers.
// Three blocks after the last span build the tables meanwhile, which saves a launch.
extern "C" __global__ void __launch_bounds__(SLICES) count_bytes(const Batch batch) {
  if (blockIdx.x >= batch.file().spans()) return build_tables(batch, blockIdx.x - batch.file().spans());
  __shared__ SpanBytes raw;
  __shared__ ByteCounts totals[SLICES];
  load_bytes(batch, raw);
  each_thread([&](int t) { totals[t] = classify(raw, t * SLICE_BYTES).byte_counts(); });
  running_totals(totals);
  each_thread([&](int t) {
    if (t == SLICES - 1) batch.image_spans()[blockIdx.x].byte_counts = totals[t];
  });
}

// Records the markers of a slice that starts at byte `start` of the span, after `before`.
__device__ inline void note_markers(const Batch& batch, SpanBytes& raw, int start, Slice slice, ByteCounts before) {
  const File& file = batch.file();
  unsigned* ends = batch.interval_ends + file.first_interval;
  int interval = before.restarts;
  unsigned faults = slice.odd ? ODD_STREAM : 0;
  for (Mask left = slice.markers; left && interval < file.intervals; left &= left - 1, interval++) {
    const int at = __ffsll(left) - 1;
    ends[interval] = 8 * (before.bytes + __popcll(slice.data & below(at)));
    if (interval < file.intervals - 1 && (raw[start + at] & 7) != (interval & 7)) faults |= WRONG_RESTART;
  }
  if (slice.end < SLICE_BYTES) {
    const unsigned length = before.bytes + __popcll(slice.data);
    if (interval < file.intervals) ends[interval] = 8 * length;
    batch.image().intervals = min(interval + 1, file.intervals);
    const unsigned code = file.scan + blockIdx.x * SPAN_BYTES + start + slice.end;
    if (code >= file.length || raw[start + slice.end] != 0xD9) {
      batch.status().scan_end = code - 1;
      if (interval >= file.intervals) faults |= SPARE_RESTART;
    }
    for (int i = 0; i < SPARE_BYTES; i++) ((unsigned char*)batch.image_words())[(length + i) ^ 3] = 0;
  }
  if (faults) atomicOr(&batch.status().faults, faults);
}

// Writes each span's data bytes to their place in the plain stream.
extern "C" __global__ void __launch_bounds__(SLICES) unstuff(const Batch batch) {
  if (blockIdx.x >= batch.file().spans()) return;
  __shared__ SpanBytes raw, kept;
  __shared__ ByteCounts totals[SLICES];
  __shared__ Slice slices[SLICES];
  const Span* spans = batch.image_spans();
  const ByteCounts earlier = total_of(blockIdx.x, [&](int i) { return spans[i].byte_counts; }, totals);
  if (earlier.ended) return;

  load_bytes(batch, raw);
  each_thread([&](int t) {
    slices[t] = classify(raw, t * SLICE_BYTES);
    totals[t] = slices[t].byte_counts();
  });
  running_totals(totals);
  each_thread([&](int t) {
    const ByteCounts before = t ? totals[t - 1] : ByteCounts{};
    if (before.ended) return;
    const Slice slice = slices[t];
    const unsigned char* bytes = &raw[t * SLICE_BYTES];
    int to = before.bytes;
#pragma unroll
    for (int i = 0; i < SLICE_BYTES; i++)
      if (slice.data >> i & 1) kept[to++] = bytes[i];
    note_markers(batch, raw, t * SLICE_BYTES, slice, earlier + before);
  });
  each_thread([&](int t) {
    unsigned char* stream = (unsigned char*)batch.image_words();
    const int count = totals[SLICES - 1].bytes;
#pragma unroll 4
    for (int i = t; i < count; i += SLICES) stream[(earlier.bytes + i) ^ 3] = kept[i];
  });
}
