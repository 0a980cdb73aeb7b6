// Reading a decoded picture: its orientation, and libjpeg's upsampling and colour conversion.
//
// The kernels include nothing, so NVRTC needs no CUDA headers.

// One image. Keep in step with `_ROW` in descriptors.py.
struct Descriptor {
  const unsigned char* pixels;      // laid out as DevicePicture in pictures.py says
  double scale_x, scale_y;          // upright source pixels per canvas pixel
  int source_width, source_height;  // as stored
  int orientation;                  // EXIF's, 1 to 8
  int left, top, width, height;     // a crop overhangs the canvas; a failed image has no area
  // `Planes` in pictures.py, or zeros for packed RGB.
  int chroma_x, chroma_y;
  int luma_pitch, luma_rows, chroma_pitch, chroma_rows;
  int is_rgb;
  int row;                          // of the outputs
};

__device__ inline int clamp_below(int value, int limit) {
  return value < 0 ? 0 : value < limit ? value : limit - 1;
}

// The chroma sample that is second nearest to a pixel, along an axis with two pixels per sample.
__device__ inline int second_nearest(int position, int size) {
  return clamp_below(position / 2 + (position & 1 ? 1 : -1), (size + 1) / 2);
}

// libjpeg's upsampling: 3 parts of the nearest sample and 1 of the next along each halved axis,
// with a rounding that alternates between pixels. It only repeats samples that are halved across
// to a width of 1 or 2.
__device__ inline int chroma_at(const Descriptor& image, const unsigned char* plane, int x, int y) {
  const bool across = image.chroma_x == 2, down = image.chroma_y == 2;
  const long long pitch = image.chroma_pitch;
  const unsigned char* row = plane + (y >> down) * pitch;
  const int column = x >> across;
  if (across ? image.source_width <= 4 : !down) return row[column];
  const int next_column = second_nearest(x, image.source_width);
  if (!down) return (3 * row[column] + row[next_column] + 1 + (x & 1)) >> 2;
  const unsigned char* next_row = plane + second_nearest(y, image.source_height) * pitch;
  const int nearest = 3 * row[column] + next_row[column];
  if (!across) return (nearest + 1 + (y & 1)) >> 2;
  return (3 * nearest + 3 * row[next_column] + next_row[next_column] + 8 - (x & 1)) >> 4;
}

// Adds `weight` times one pixel of the upright source to `sum`.
__device__ inline void add_pixel(const Descriptor& image, int column, int row, int weight, int sum[3]) {
  if (!weight) return;
  const int turn = image.orientation;
  int x = turn > 4 ? row : column, y = turn > 4 ? column : row;
  if (turn == 2 || turn == 3 || turn == 7 || turn == 8) x = image.source_width - 1 - x;
  if (turn == 3 || turn == 4 || turn == 6 || turn == 7) y = image.source_height - 1 - y;
  if (!image.luma_pitch) {
    const unsigned char* pixel = image.pixels + 3 * ((long long)y * image.source_width + x);
    for (int c = 0; c < 3; c++) sum[c] += weight * pixel[c];
    return;
  }
  int samples[3];
  samples[0] = samples[1] = samples[2] = image.pixels[(long long)y * image.luma_pitch + x];
  if (image.chroma_x) {
    const unsigned char* second = image.pixels + (long long)image.luma_pitch * image.luma_rows;
    samples[1] = chroma_at(image, second, x, y);
    samples[2] = chroma_at(image, second + (long long)image.chroma_pitch * image.chroma_rows, x, y);
  }
  if (!image.chroma_x || image.is_rgb) {
    for (int c = 0; c < 3; c++) sum[c] += weight * samples[c];
    return;
  }
  // JFIF's conversion, in the 16-bit fixed point of libjpeg.
  const int luma = (samples[0] << 16) + (1 << 15), cb = samples[1] - 128, cr = samples[2] - 128;
  sum[0] += weight * clamp_below((luma + 91881 * cr) >> 16, 256);
  sum[1] += weight * clamp_below((luma - 22554 * cb - 46802 * cr) >> 16, 256);
  sum[2] += weight * clamp_below((luma + 116130 * cb) >> 16, 256);
}
