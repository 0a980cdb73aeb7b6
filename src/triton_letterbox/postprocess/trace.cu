// Traces each mask's logits to COCO's compressed RLE. A block takes one mask, and a thread takes a few
// neighbouring columns of the source. One kernel measures the texts, and the other writes them.
//
// The arithmetic is that of spans.py and masks.py, operation for operation, so no product may be fused
// with a sum. An edge is a pixel at which a mask changes, as column x height + row.

struct Span {
  double shift, step, density, lowest, highest;
  int factor, cells, pixels, start, stop, first_cell, stop_cell;
};

// How many edges there were, and the last three, on which the next one's text depends.
struct Recent {
  long long last, second_last, third_last;
  int count;

  __device__ void add(long long edge) { third_last = second_last, second_last = last, last = edge, count++; }

  __device__ Recent operator+(const Recent& later) const {
    Recent both = *this;
    if (later.count > 2) both.add(later.third_last);
    if (later.count > 1) both.add(later.second_last);
    if (later.count > 0) both.add(later.last);
    both.count = count + later.count;
    return both;
  }
};

// A place in a mask's text. core/masks.py describes the encoding.
struct Writer {
  Recent recent;
  int length;

  // Writes the run that ends at `edge`, or only counts its characters if `text` is null.
  __device__ void put(long long edge, char* text) {
    long long number = edge - recent.last;
    if (recent.count > 2) number -= recent.second_last - recent.third_last;
    recent.add(edge);
    for (bool more = true; more; number >>= 5, length++) {
      more = number < -16 || number > 15;
      if (text) text[length] = (char)('0' + (number & 31) + (more ? 32 : 0));
    }
  }
};

struct Trace {
  const Span* spans;        // [masks, 2]: across and down
  const long long* starts;  // [masks]: where each mask's cells begin in `logits`, row by row
  const float* logits;
  Writer* writers;           // [masks, THREADS]: where each thread's text begins
  int* lengths;              // [masks]: of each text, and 0 for an empty mask
  const long long* offsets;  // for each mask from `first_mask` on, where it begins in `text`
  char* text;
  int first_mask;
};

__device__ inline double position_of(const Span& span, int pixel) {
  const double centre = span.shift + __dmul_rn(pixel + 0.5, span.step);
  return fmin(fmax(__dmul_rn(centre, span.density) - 0.5, span.lowest), span.highest);
}

// The two cells around a line of the grid, counted from a box's first, and the share of the second.
struct Cells {
  int first, second;
  float weight;
};

__device__ inline Cells cells_at(const Span& span, int line) {
  const double position = fmin(fmax((line + 0.5) / span.factor - 0.5, 0.0), span.cells - 1.0);
  const int cell = (int)position, own = cell - span.first_cell, last = span.stop_cell - span.first_cell - 1;
  return {min(max(own, 0), last), min(max(own + 1, 0), last), (float)(position - cell)};
}

__device__ inline float between(float first, float second, float weight) {
  return __fmul_rn(second - first, weight) + first;
}

// A mask's logits at one column of the source, for each of its rows of cells.
struct Column {
  const float* logits;
  int width;
  Cells left, right;
  float weight;

  __device__ float operator[](int cell) const {
    const float* row = logits + cell * width;
    return between(between(row[left.first], row[left.second], left.weight),
                   between(row[right.first], row[right.second], right.weight), weight);
  }

  __device__ double on_line(const Span& down, int line) const {
    const Cells cells = cells_at(down, line);
    const double first = (*this)[cells.first], second = (*this)[cells.second];
    return first + __dmul_rn(second - first, (double)cells.weight);
  }
};

__device__ inline Column column_at(const float* logits, const Span& across, int pixel) {
  const double position = position_of(across, pixel);
  const int line = (int)position;
  return {logits, across.stop_cell - across.first_cell, cells_at(across, line), cells_at(across, line + 1),
          (float)(position - line)};
}

// Returns the first row, from `row` on, after the change of sign from the cell `cell - 1` to `cell`.
__device__ inline int row_of_change(const Column& column, const Span& down, int cell, double above, double below,
                                    int row) {
  const double crossing = (down.first_cell + cell - 1) + above / (above - below);
  const int line = (int)(__dmul_rn(crossing + 0.5, (double)down.factor) - 0.5);
  const double first = column.on_line(down, line), second = column.on_line(down, line + 1);
  const double change = line + fmin(fmax(first / (first - second), 0.0), 1.0);
  // A pixel exactly on the change has a logit of 0, and so is background.
  const bool begins_after = second > 0 && (first != 0 || above <= 0);
  for (int stop = down.stop; row < stop;) {
    const int middle = row + (stop - row) / 2;
    const double position = position_of(down, middle);
    if (position < change || (begins_after && position == change))
      row = middle + 1;
    else
      stop = middle;
  }
  return row;
}

// Calls `visit` with the edges of thread t's columns, in order. The last thread adds the image's end.
template <class Visit>
__device__ void each_edge(const Trace& job, int mask, int t, Visit visit) {
  const Span across = job.spans[2 * mask], down = job.spans[2 * mask + 1];
  const float* logits = job.logits + job.starts[mask];
  const long long height = down.pixels, end = across.pixels * height;
  const int share = (across.stop - across.start - 1) / THREADS + 1, cells = down.stop_cell - down.first_cell;
  const int start = across.start + t * share, stop = min(start + share, across.stop);

  // In a box of the image's full height, a run can go on from one column into the next. The thread
  // that has the second column decides on the edge between them, and traces the first as well.
  const bool wraps = down.start == 0 && down.stop == down.pixels;
  const long long lowest = start * height, limit = wraps && stop < across.stop ? stop * height : end;

  // Changes at the same pixel cancel, so each is held back until the next is known.
  long long held = -1;
  const auto change_at = [&](long long edge) {
    if (held != edge && held >= lowest && held < limit) visit(held);
    held = held == edge ? -1 : edge;
  };
  if (start < stop) {
    for (int x = wraps && t ? start - 1 : start; x < stop; x++) {
      const Column column = column_at(logits, across, x);
      int row = down.start;
      float above = column[0];
      if (above > 0) change_at(x * height + row);
      for (int cell = 1; cell < cells; cell++) {
        const float below = column[cell];
        if ((above > 0) != (below > 0)) {
          row = row_of_change(column, down, cell, above, below, row);
          change_at(x * height + row);
        }
        above = below;
      }
      if (above > 0) change_at(x * height + down.stop);
    }
    change_at(-1);
  }
  if (t == THREADS - 1) visit(end);
}

extern "C" __global__ void __launch_bounds__(THREADS) measure_masks(const Trace job) {
  __shared__ Recent recents[THREADS];
  __shared__ int lengths[THREADS];
  const int mask = blockIdx.x;
  const bool is_wild = any_thread([&](int t) {
    const Span &across = job.spans[2 * mask], &down = job.spans[2 * mask + 1];
    const int cells = (across.stop_cell - across.first_cell) * (down.stop_cell - down.first_cell);
    const float* logits = job.logits + job.starts[mask];
    bool any = false;
    for (int i = t; i < cells; i += THREADS) any |= !(fabsf(logits[i]) < (float)LARGEST_LOGIT);
    return any;
  });
  if (is_wild) {
    each_thread([&](int t) {
      if (t == 0) job.lengths[mask] = 0;
    });
    return;
  }

  // The text of a thread's first three edges depends on the threads before it, so it is counted later.
  PerThread<Recent> firsts;
  each_thread([&](int t) {
    Recent first = {};
    Writer writer = {};
    each_edge(job, mask, t, [&](long long edge) {
      writer.put(edge, nullptr);
      if (first.count < 3) first.add(edge), writer.length = 0;
    });
    firsts[t] = first, recents[t] = writer.recent, lengths[t] = writer.length;
  });
  running_totals(recents);
  each_thread([&](int t) {
    const Recent first = firsts[t];
    Writer writer = {};
    if (t) writer.recent = recents[t - 1];
    if (first.count > 2) writer.put(first.third_last, nullptr);
    if (first.count > 1) writer.put(first.second_last, nullptr);
    if (first.count > 0) writer.put(first.last, nullptr);
    lengths[t] += writer.length;
  });
  running_totals(lengths);
  each_thread([&](int t) {
    Writer writer = {};
    if (t) writer.recent = recents[t - 1], writer.length = lengths[t - 1];
    job.writers[(long long)mask * THREADS + t] = writer;
    if (t == THREADS - 1) job.lengths[mask] = recents[t].count > 1 ? lengths[t] : 0;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) write_masks(const Trace job) {
  const int mask = job.first_mask + blockIdx.x;
  if (!job.lengths[mask]) return;
  char* text = job.text + job.offsets[blockIdx.x];
  each_thread([&](int t) {
    Writer writer = job.writers[(long long)mask * THREADS + t];
    each_edge(job, mask, t, [&](long long edge) { writer.put(edge, text); });
  });
}
