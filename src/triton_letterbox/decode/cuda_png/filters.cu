// Undoes the rows' filters.
//
// A filter predicts each byte from the same byte of the pixels to the left and above. So the bytes of
// a pixel do not depend on each other: each gets a plane and a block of threads, and those that
// the picture does not need, such as a dropped alpha, are left out.

enum Filter : unsigned { NONE, SUB, UP, AVERAGE, PAETH };

// Moves the raw bytes to their planes, whose rows are padded with zeros to whole runs.
extern "C" __global__ void __launch_bounds__(THREADS) split_planes(const Batch batch) {
  const File file = batch.file();
  if (batch.status().stream_faults) return;
  const unsigned row_words = file.pitch / 4, words = row_words * file.height;
  const unsigned step = file.pixel_bytes(), columns = file.row_bytes() / step;
  each_thread([&](int t) {
    for (unsigned word = blockIdx.x * THREADS + t; word < words; word += gridDim.x * THREADS) {
      const unsigned y = word / row_words, x = 4 * (word - y * row_words);
      const unsigned char* __restrict__ row = file.area + y * (file.row_bytes() + 1);
      if (!x && row[0] > PAETH) atomicOr(&batch.status().pixel_faults, UNKNOWN_FILTER);
      for (unsigned plane = 0; plane < file.plane_count; plane++) {
        unsigned four = 0;
#pragma unroll
        for (unsigned i = 0; i < 4; i++)
          if (x + i < columns) four |= (unsigned)row[1 + (x + i) * step + plane * file.plane_step] << 8 * i;
        ((unsigned*)file.plane(plane))[word] = four;
      }
    }
  });
}

// The bytes of a row that a thread does in one step.
struct alignas(RUN_BYTES) Run {
  unsigned words[RUN_BYTES / 4];

  __device__ int operator[](int i) const { return words[i / 4] >> i % 4 * 8 & 255; }
};

// One thread's place in a plane. It starts before its first row, and rests between rows.
struct RowWalker {
  int x;  // in runs
  unsigned y, filter;
  int left, above_left;
  Run run, top;  // loaded a step early; only the first thread needs the row above from memory

  // Every filter but AVERAGE is PAETH with some neighbours taken as 0, so that no thread branches.
  __device__ __forceinline__ Run unfiltered(const Run filtered, const Run above, unsigned filter) {
    const int uses_left = filter == NONE || filter == UP ? 0 : 255, uses_above = filter >= UP ? 255 : 0;
    const int uses_corner = filter == PAETH ? 255 : 0;
    Run result = {};
#pragma unroll
    for (int i = 0; i < RUN_BYTES; i++) {
      const int a = left & uses_left, b = above[i] & uses_above, c = above_left & uses_corner;
      const int from_a = abs(b - c), from_b = abs(a - c), from_c = abs(a + b - 2 * c);
      const int paeth = from_a <= min(from_b, from_c) ? a : from_b <= from_c ? b : c;
      left = (filtered[i] + (filter == AVERAGE ? (a + b) >> 1 : paeth)) & 255;
      above_left = b;
      result.words[i / 4] |= (unsigned)left << i % 4 * 8;
    }
    return result;
  }
};

// blockIdx.x is a plane. Each thread takes a row, one run behind the thread with the row above, and
// then goes on to the row that is THREADS further down.
extern "C" __global__ void __launch_bounds__(THREADS) unfilter(const Batch batch) {
  const File file = batch.file();
  if (batch.status().stream_faults || blockIdx.x >= file.plane_count) return;
  __shared__ Run handed_down[2][THREADS];
  Run* plane = (Run*)file.plane(blockIdx.x);
  const int runs = file.pitch / RUN_BYTES;
  // The steps from one row of a thread to its next. By then the last thread must have written the
  // run that the first one loads.
  const int period = max(runs, THREADS + 1);
  const unsigned steps = (file.height - 1) / THREADS * period + (file.height - 1) % THREADS + runs;
  PerThread<RowWalker> walkers;

  const auto is_inside = [&](const RowWalker& at) { return at.x >= 0 && at.x < runs && at.y < file.height; };
  const auto load = [&](int t, RowWalker& at) {
    if (!is_inside(at)) return;
    const Run* run = plane + (size_t)at.y * runs + at.x;
    at.run = *run;
    if (!at.x) at.filter = file.area[at.y * (file.row_bytes() + 1)];
    if (!t && at.y) at.top = run[-runs];
  };
  each_thread([&](int t) { load(t, walkers[t] = {-t, (unsigned)t}); });
  for (unsigned step = 0; step < steps; step++)
    each_thread([&](int t) {
      RowWalker& walker = walkers[t];
      const RowWalker now = walker;
      if (++walker.x == period) walker.x = 0, walker.y += THREADS;
      load(t, walker);
      if (!is_inside(now)) return;
      if (!now.x) walker.left = walker.above_left = 0;
      const Run result = walker.unfiltered(now.run, t ? handed_down[~step & 1][t - 1] : now.top, now.filter);
      plane[(size_t)now.y * runs + now.x] = handed_down[step & 1][t] = result;
    });
}
