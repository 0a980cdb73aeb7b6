// Reading a decoded picture: its orientation, and libjpeg's upsampling and colour conversion.
//
// The kernels include nothing, so NVRTC needs no CUDA headers.

// A decoded picture, as stored and not yet upright. Python fills it as PICTURE in gpu/pictures.py.
//
// It is either packed RGB with any strides, or a JPEG's or WebP's planes one after another, with the
// picture at the top left of each. Grey has only the first plane.
struct Picture {
  const unsigned char* pixels;
  int width, height;
  int orientation;                // EXIF's, 1 to 8
  // Packed RGB's strides, in bytes, share the places of fields that only planes need. Every thread
  // keeps a Picture in its registers, and more fields would spill.
  int chroma_x;                               // pixels per chroma sample across, or 0 for grey
  union { int chroma_y, channel_stride; };    // the same down
  int luma_pitch;                             // the first plane's width in samples, or 0 for packed RGB
  union { int luma_rows, row_stride; };       // its height
  union { int chroma_pitch, pixel_stride; };  // the width of each other plane
  int chroma_rows;                            // and their height
  int is_rgb;                     // the planes are R, G and B, and not Y, Cb and Cr
  int is_webp;                    // the planes are a lossy WebP's, which has rules of its own
};

// A rectangle of a picture, and its place on a canvas. Python fills it as VIEW in descriptors.py.
struct View {
  double scale_x, scale_y;                                   // source pixels per canvas pixel
  int source_left, source_top, source_width, source_height;  // in the upright picture
  int left, top, width, height;  // on the canvas, which it may overhang; without area it is padding
  int row;                       // of the outputs
};

// One entry of the table that a launch renders.
struct Descriptor {
  Picture picture;
  View view;
};

__device__ inline int clamp_below(int value, int limit) {
  return value < 0 ? 0 : value < limit ? value : limit - 1;
}

// Returns the chroma sample that is second nearest to a pixel, along an axis with two pixels per sample.
__device__ inline int second_nearest(int position, int size) {
  return clamp_below(position / 2 + (position & 1 ? 1 : -1), (size + 1) / 2);
}

// Upsamples as libjpeg does: 3 parts of the nearest sample and 1 of the next along each halved axis,
// with a rounding that alternates between pixels. It only repeats samples that are halved across
// to a width of 1 or 2.
__device__ inline int chroma_at(const Picture& picture, const unsigned char* plane, int x, int y) {
  const bool across = picture.chroma_x == 2, down = picture.chroma_y == 2;
  const long long pitch = picture.chroma_pitch;
  const unsigned char* row = plane + (y >> down) * pitch;
  const int column = x >> across;
  if (across ? picture.width <= 4 : !down) return row[column];
  const int next_column = second_nearest(x, picture.width);
  if (!down) return (3 * row[column] + row[next_column] + 1 + (x & 1)) >> 2;
  const unsigned char* next_row = plane + second_nearest(y, picture.height) * pitch;
  const int nearest = 3 * row[column] + next_row[column];
  if (!across) return (nearest + 1 + (y & 1)) >> 2;
  return (3 * nearest + 3 * row[next_column] + next_row[next_column] + 8 - (x & 1)) >> 4;
}

// Sets `rgb` to pixel (x, y) of a lossy WebP's planes, as libwebp does. Its chroma is 9 parts of the
// nearest sample to 3, 3 and 1 of the next, and its colours are BT.601's in the studio range.
__device__ inline void webp_pixel(const Picture& picture, int x, int y, int rgb[3]) {
  const int pitch = picture.chroma_pitch, column = x / 2, next_column = second_nearest(x, picture.width);
  const unsigned char* plane = picture.pixels + (long long)picture.luma_pitch * picture.luma_rows;
  int chroma[2];
  for (int c = 0; c < 2; c++, plane += (long long)pitch * picture.chroma_rows) {
    const unsigned char* row = plane + y / 2 * pitch;
    const unsigned char* next_row = plane + second_nearest(y, picture.height) * pitch;
    chroma[c] = (9 * row[column] + 3 * (row[next_column] + next_row[column]) + next_row[next_column] + 8) >> 4;
  }
  // Each product is cut to 6 fractional bits. The constants hold the offsets and the rounding.
  const int luma = 19077 * picture.pixels[(long long)y * picture.luma_pitch + x] >> 8, u = chroma[0], v = chroma[1];
  rgb[0] = clamp_below((luma + (26149 * v >> 8) - 14234) >> 6, 256);
  rgb[1] = clamp_below((luma - (6419 * u >> 8) - (13320 * v >> 8) + 8708) >> 6, 256);
  rgb[2] = clamp_below((luma + (33050 * u >> 8) - 17685) >> 6, 256);
}

// Adds `weight` times one RGB pixel of the upright picture to `sum`.
__device__ inline void add_pixel(const Picture& picture, int column, int row, int weight, int sum[3]) {
  if (!weight) return;
  const int turn = picture.orientation;
  int x = turn > 4 ? row : column, y = turn > 4 ? column : row;
  if (turn == 2 || turn == 3 || turn == 7 || turn == 8) x = picture.width - 1 - x;
  if (turn == 3 || turn == 4 || turn == 6 || turn == 7) y = picture.height - 1 - y;
  if (!picture.luma_pitch) {
    const unsigned char* pixel =
        picture.pixels + (long long)y * picture.row_stride + (long long)x * picture.pixel_stride;
    for (int c = 0; c < 3; c++) sum[c] += weight * pixel[(long long)c * picture.channel_stride];
    return;
  }
  int samples[3];
  if (picture.is_webp) {
    webp_pixel(picture, x, y, samples);
    for (int c = 0; c < 3; c++) sum[c] += weight * samples[c];
    return;
  }
  samples[0] = samples[1] = samples[2] = picture.pixels[(long long)y * picture.luma_pitch + x];
  if (picture.chroma_x) {
    const unsigned char* second = picture.pixels + (long long)picture.luma_pitch * picture.luma_rows;
    samples[1] = chroma_at(picture, second, x, y);
    samples[2] = chroma_at(picture, second + (long long)picture.chroma_pitch * picture.chroma_rows, x, y);
  }
  if (!picture.chroma_x || picture.is_rgb) {
    for (int c = 0; c < 3; c++) sum[c] += weight * samples[c];
    return;
  }
  // JFIF's conversion, in the 16-bit fixed point of libjpeg.
  const int luma = (samples[0] << 16) + (1 << 15), cb = samples[1] - 128, cr = samples[2] - 128;
  sum[0] += weight * clamp_below((luma + 91881 * cr) >> 16, 256);
  sum[1] += weight * clamp_below((luma - 22554 * cb - 46802 * cr) >> 16, 256);
  sum[2] += weight * clamp_below((luma + 116130 * cb) >> 16, 256);
}
