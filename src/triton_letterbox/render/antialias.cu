// Renders a table of views in one launch, to the bytes of Pillow's resize.
//
// SUPPORT is how far the filter reaches, and so names it: 1 is bilinear, 2 bicubic and 3 Lanczos.
//
// Pillow filters across, rounds to bytes, and filters those down. A block does both for a tile of
// the canvas, a band of source rows at a time, so the picture in between needs no memory. Weights
// are worked out in Pillow's doubles, without fused multiply-add.
//
// With REPEATS_EDGES, the source is taken to have a margin of its edge pixels, and the window on it
// is the one that keeps the view's scale. `_axis` in core/resizing/antialias.py does the same.
//
// With MAY_GO_DOWN_FIRST, a view that Pillow 13 filters down first is rendered transposed.

constexpr int BAND = 32;  // source rows
constexpr int TAPS = 32;  // weights across that are held at a time, for each column
constexpr int BITS = 22;  // of a weight's fraction

// One direction of a resize. Its positions count from the start of the margin.
struct Axis {
  double origin, scale, radius, inverse_widening;
  int start, size;  // the view's pixels in the upright picture
  int margin;
};

// The source positions under one canvas row or column. There are none under the padding.
struct Window {
  double centre, total;
  int first, count;
};

__device__ inline Axis axis_of(int start, int size, int resized, double scale) {
  int margin = 0;
  float low = 0, high = size;
  if (REPEATS_EDGES) {
    const double span = __dmul_rn(resized, scale);
    margin = (int)__dmul_rn(scale, 1.5) + 3;
    low = (float)__dadd_rn(margin, __dmul_rn(size - span, 0.5));
    high = (float)__dadd_rn(margin, __dmul_rn(size + span, 0.5));
  }
  scale = (double)(high - low) / resized;
  const double widening = scale > 1 ? scale : 1;
  return {low, scale, SUPPORT == 1 ? widening : __dmul_rn(SUPPORT, widening), 1 / widening, start, size, margin};
}

__device__ inline double sinc(double x) {
  const double angle = __dmul_rn(x, 3.14159265358979323846);
  return x ? sin(angle) / angle : 1;
}

// Returns the filter's weight for a source position, before the weights are made to total 1.
__device__ inline double filter_at(const Axis& axis, const Window& window, int position) {
  const double t = fabs(__dmul_rn(position - window.centre + 0.5, axis.inverse_widening));
  if (SUPPORT == 1) return t < 1 ? 1 - t : 0;
  if (t >= SUPPORT) return 0;
  if (SUPPORT == 3) return __dmul_rn(sinc(t), sinc(t / 3));
  if (t < 1) return __dmul_rn(__dmul_rn(__dmul_rn(1.5, t) - 2.5, t), t) + 1;
  return __dmul_rn(__dmul_rn(__dmul_rn(t - 5, t) + 8, t) - 4, -0.5);
}

__device__ inline Window window_of(const Axis& axis, int position) {
  Window window{__dadd_rn(axis.origin, __dmul_rn(position + 0.5, axis.scale))};
  window.first = max((int)(window.centre - axis.radius + 0.5), 0);
  window.count = min((int)(window.centre + axis.radius + 0.5), axis.size + 2 * axis.margin) - window.first;
  for (int tap = 0; tap < window.count; tap++) window.total += filter_at(axis, window, window.first + tap);
  return window;
}

__device__ inline int weight_of(const Axis& axis, const Window& window, int tap) {
  if (tap < 0 || tap >= window.count || !window.total) return 0;
  const double weight = __dmul_rn(filter_at(axis, window, window.first + tap) / window.total, 1 << BITS);
  return (int)__dadd_rn(SUPPORT > 1 && weight < 0 ? -0.5 : 0.5, weight);
}

__device__ inline int source_position(const Axis& axis, int position) {
  return axis.start + (REPEATS_EDGES ? clamp_below(position - axis.margin, axis.size) : position);
}

// Only the wider filters have negative weights, which can take a sum below 0.
__device__ inline int to_byte(int sum) {
  const int level = min((sum + (1 << (BITS - 1))) >> BITS, 255);
  return SUPPORT > 1 ? max(level, 0) : level;
}

// The rule of `goes_down_first` in core/resizing/__init__.py.
__device__ inline bool goes_down_first(const View& view) {
  const int lost_rows = view.source_height - view.height;
  return MAY_GO_DOWN_FIRST && lost_rows > 0 && lost_rows > 2LL * (view.source_width - view.width);
}

// Returns the same view of the same picture, with across and down exchanged.
__device__ inline Descriptor transposed(Descriptor entry) {
  const int turn = entry.picture.orientation;
  entry.picture.orientation = turn == 1 ? 5 : turn == 5 ? 1 : 10 - turn;
  const View v = entry.view;
  entry.view = {v.scale_y, v.scale_x, v.source_top, v.source_left, v.source_height, v.source_width,
                v.top, v.left, v.height, v.width, v.row};
  return entry;
}

// A block's shared memory. Rows have one place to spare, so that a warp meets no bank twice in either direction.
struct Tile {
  Axis across, down;
  Window columns[TILE_X], rows[TILE_Y];
  int max_taps;
  int across_weights[TAPS][TILE_X], down_weights[TILE_Y][BAND];
  int band[3][BAND][TILE_X + 1];  // sums across
  int sums[3][TILE_Y][TILE_X];
};

// Adds up to TAPS more taps, from `start` on, to each sum of a band of `count` rows.
__device__ inline void filter_across(Tile& tile, const Picture picture, int top, int count, int start, int t) {
  // Neighbouring threads read neighbouring bytes, which in a turned picture are a column's.
  const bool turned = picture.orientation > 4;
  for (int i = t; i < (turned ? BAND : count) * TILE_X; i += THREADS) {
    const int x = turned ? i / BAND : i % TILE_X, y = turned ? i % BAND : i / TILE_X;
    if (y >= count) continue;
    const int row = source_position(tile.down, top + y), first = tile.columns[x].first + start;
    const int taps = min(tile.columns[x].count - start, TAPS);
    int sum[3];
    for (int c = 0; c < 3; c++) sum[c] = start ? tile.band[c][y][x] : 0;
    for (int tap = 0; tap < taps; tap++)
      add_pixel(picture, source_position(tile.across, first + tap), row, tile.across_weights[tap][x], sum);
    for (int c = 0; c < 3; c++) tile.band[c][y][x] = sum[c];
  }
}

__device__ inline void filter_down(Tile& tile, int top, int count, int t) {
  for (int i = t; i < TILE_X * TILE_Y; i += THREADS) {
    const int x = i % TILE_X, y = i / TILE_X, first = tile.rows[y].first - top;
    int sum[3] = {};
    for (int row = max(first, 0); row < min(first + tile.rows[y].count, count); row++)
      for (int c = 0; c < 3; c++) sum[c] += tile.down_weights[y][row] * to_byte(tile.band[c][row][x]);
    for (int c = 0; c < 3; c++) tile.sums[c][y][x] += sum[c];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) antialias(const Outputs outputs) {
  __shared__ Tile tile;
  const Frame frame = frame_of(outputs, blockIdx.z);
  const Descriptor* described = outputs.descriptors + blockIdx.z;
  int width = frame.width, height = frame.height, left = blockIdx.x * TILE_X, top = blockIdx.y * TILE_Y;
  const bool is_transposed = goes_down_first(described->view);
  if (is_transposed) {
    __shared__ Descriptor exchanged;
    each_thread([&](int t) {
      if (!t) exchanged = transposed(*described);
    });
    described = &exchanged;
    width = frame.height, height = frame.width;
    const int block = blockIdx.y * gridDim.x + blockIdx.x, blocks_across = (width - 1) / TILE_X + 1;
    left = block % blocks_across * TILE_X, top = block / blocks_across * TILE_Y;
  }
  if (left >= width || top >= height) return;

  // The part of the tile that the view covers.
  const Descriptor& entry = *described;
  const View& view = entry.view;
  const int x0 = max(view.left - left, 0), x1 = min(min(view.left + view.width, width) - left, TILE_X);
  const int y0 = max(view.top - top, 0), y1 = min(min(view.top + view.height, height) - top, TILE_Y);
  if (x0 < x1 && y0 < y1) {
    each_thread([&](int t) {
      if (t < TILE_X) {
        const Axis axis = axis_of(view.source_left, view.source_width, view.width, view.scale_x);
        tile.columns[t] = t >= x0 && t < x1 ? window_of(axis, left + t - view.left) : Window{};
        if (!t) tile.across = axis, tile.max_taps = (int)(2 * axis.radius) + 2;
      } else if (const int y = t - TILE_X; y < TILE_Y) {
        const Axis axis = axis_of(view.source_top, view.source_height, view.height, view.scale_y);
        tile.rows[y] = y >= y0 && y < y1 ? window_of(axis, top + y - view.top) : Window{};
        if (!y) tile.down = axis;
      }
      for (int i = t; i < TILE_X * TILE_Y; i += THREADS)
        for (int c = 0; c < 3; c++) tile.sums[c][i / TILE_X][i % TILE_X] = 0;
    });
    const int first_row = tile.rows[y0].first, end_row = tile.rows[y1 - 1].first + tile.rows[y1 - 1].count;
    const int max_taps = tile.max_taps;
    for (int row = first_row; row < end_row; row += BAND) {
      const int count = min(end_row - row, BAND);
      for (int start = 0; start < max_taps; start += TAPS) {
        if (row == first_row || max_taps > TAPS)
          each_thread([&](int t) {
            for (int i = t; i < min(max_taps - start, TAPS) * TILE_X; i += THREADS)
              tile.across_weights[i / TILE_X][i % TILE_X] = weight_of(tile.across, tile.columns[i % TILE_X], start + i / TILE_X);
          });
        each_thread([&](int t) {
          for (int i = t; i < TILE_Y * BAND && !start; i += THREADS) {
            const Window& window = tile.rows[i / BAND];
            tile.down_weights[i / BAND][i % BAND] = weight_of(tile.down, window, row + i % BAND - window.first);
          }
          filter_across(tile, entry.picture, row, count, start, t);
        });
      }
      each_thread([&](int t) { filter_down(tile, row, count, t); });
    }
  }
  each_thread([&](int t) {
    for (int i = t; i < TILE_X * TILE_Y; i += THREADS) {
      const int x = i % TILE_X, y = i / TILE_X;
      int rgb[3];
      set_to_fill(outputs, rgb);
      if (x >= x0 && x < x1 && y >= y0 && y < y1)
        for (int c = 0; c < 3; c++) rgb[c] = to_byte(tile.sums[c][y][x]);
      if (left + x < width && top + y < height)
        put(outputs, frame, is_transposed ? top + y : left + x, is_transposed ? left + x : top + y, rgb);
    }
  });
}
