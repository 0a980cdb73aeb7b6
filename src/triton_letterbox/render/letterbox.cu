// Renders ragged pictures in one launch: one thread for each canvas pixel of each image.
//
// It gives the bytes of libjpeg's colour conversion, then of cv2.resize with INTER_LINEAR. ELEMENT
// is an unsigned type of the size of the tensor's elements, whose values come from a table. The
// file includes nothing, so NVRTC needs no CUDA headers.

// One image. Keep in step with `_ROW` in descriptors.py.
struct Descriptor {
  const unsigned char* pixels;      // laid out as DevicePicture in pictures.py says
  double scale_x, scale_y;          // upright source pixels per canvas pixel
  int source_width, source_height;  // as stored
  int orientation;                  // EXIF's, 1 to 8
  int left, top, width, height;     // on the canvas; a failed image has no area
  // `Planes` in pictures.py, or zeros for packed RGB.
  int chroma_x, chroma_y;
  int luma_pitch, luma_rows, chroma_pitch, chroma_rows;
  int is_rgb;
  int row;                          // of the outputs
};

// Two neighbouring source positions, and their weights out of 2048.
struct Taps {
  int first, second;
  int first_weight, second_weight;
};

__device__ inline int clamp_below(int value, int limit) {
  return value < 0 ? 0 : value < limit ? value : limit - 1;
}

// OpenCV finds the position in double precision, without fused multiply-add, and rounds it to
// float. Past an edge it drops the fraction across but keeps it down, which rounds differently.
__device__ inline Taps find_taps(int position, double scale, int size, bool across) {
  const float centre = (float)__dadd_rn(__dmul_rn(position + 0.5, scale), -0.5);
  const float whole = floorf(centre);
  const int index = (int)whole;
  const float fraction = across && (index < 0 || index >= size - 1) ? 0.0f : centre - whole;
  return {clamp_below(index, size), clamp_below(index + 1, size),
          __float2int_rn((1.0f - fraction) * 2048.0f), __float2int_rn(fraction * 2048.0f)};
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

__device__ inline void sample(const Descriptor& image, int x, int y, int rgb[3]) {
  const bool turned = image.orientation > 4;
  const Taps across = find_taps(x, image.scale_x, turned ? image.source_height : image.source_width, true);
  const Taps down = find_taps(y, image.scale_y, turned ? image.source_width : image.source_height, false);
  int above[3] = {}, below[3] = {};
  add_pixel(image, across.first, down.first, across.first_weight, above);
  add_pixel(image, across.second, down.first, across.second_weight, above);
  if (down.second_weight) {
    add_pixel(image, across.first, down.second, across.first_weight, below);
    add_pixel(image, across.second, down.second, across.second_weight, below);
  }
  for (int c = 0; c < 3; c++)
    rgb[c] = ((down.first_weight * (above[c] >> 4) >> 16) + (down.second_weight * (below[c] >> 4) >> 16) + 2) >> 2;
}

// Keep in step with `_PARAMETER` in gpu.py. Either output may be null.
struct Canvases {
  const Descriptor* descriptors;
  const ELEMENT* levels;   // [3, 256]
  ELEMENT* images;         // [N, 3, height, width]
  unsigned char* preview;  // [N, height, width, 3]
  int width, height;
  int fill;                // 0xBBGGRR
};

extern "C" __global__ void letterbox(const Canvases canvases) {
  const auto [descriptors, levels, images, preview, width, height, fill] = canvases;
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;

  const Descriptor& image = descriptors[blockIdx.z];
  const int inside_x = x - image.left, inside_y = y - image.top;
  int rgb[3] = {fill & 255, fill >> 8 & 255, fill >> 16 & 255};
  if (inside_x >= 0 && inside_x < image.width && inside_y >= 0 && inside_y < image.height)
    sample(image, inside_x, inside_y, rgb);

  const long long plane = (long long)width * height, pixel = (long long)y * width + x;
  const long long start = 3 * plane * image.row;
  const ELEMENT values[3] = {levels[rgb[0]], levels[256 + rgb[1]], levels[512 + rgb[2]]};
  for (int c = 0; c < 3; c++) {
    if (images) images[start + c * plane + pixel] = values[c];
    if (preview) preview[start + 3 * pixel + c] = (unsigned char)rgb[c];
  }
}
