// Renders a table of views in one launch, as PyTorch's bilinear `interpolate` resizes: in float, with
// no antialiasing. There is one thread for each canvas pixel of each view, and blockIdx.z is the view.
//
// The pixels are never rounded to bytes, so the table of levels is of no use. They are divided by
// DIVISOR, resized, and normalised with MEAN_0 to STD_2. Each operation is rounded by itself, as in
// core/resizing/float_linear.py. With IS_RESIZED the host has done the first two steps, and a
// picture is packed RGB floats.

#ifdef __CUDACC__
__device__ inline unsigned short half_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// Two neighbouring source positions, and their weights.
struct Taps {
  int positions[2];
  float weights[2];
};

// Returns the taps for one of `resized` positions, among the `size` source pixels from `start` on.
__device__ inline Taps find_taps(int position, int resized, int start, int size) {
  const float centre = fmaxf(fmaf(__fdiv_rn(size, resized), position + 0.5f, -0.5f), 0);
  const int first = min((int)centre, size - 1);
  const float fraction = fminf(centre - first, 1);
  return {{start + first, start + min(first + 1, size - 1)}, {1 - fraction, fraction}};
}

__device__ inline float blend(const Taps& taps, float first, float second) {
  return __fmul_rn(first, taps.weights[0]) + __fmul_rn(second, taps.weights[1]);
}

// Sets `rgb` to pixel (x, y) of the resized view.
__device__ inline void sample(const Descriptor& entry, int x, int y, float rgb[3]) {
  const View& view = entry.view;
  const Picture picture = entry.picture;
  if (IS_RESIZED) {
    for (int c = 0; c < 3; c++) rgb[c] = ((const float*)picture.pixels)[3 * ((long long)y * picture.width + x) + c];
    return;
  }
  const Taps across = find_taps(x, view.width, view.source_left, view.source_width);
  const Taps down = find_taps(y, view.height, view.source_top, view.source_height);
  float lines[2][3];
#pragma unroll
  for (int row = 0; row < 2; row++) {
    int first[3] = {}, second[3] = {};
    add_pixel(picture, across.positions[0], down.positions[row], 1, first);
    add_pixel(picture, across.positions[1], down.positions[row], 1, second);
    for (int c = 0; c < 3; c++)
      lines[row][c] = blend(across, __fdiv_rn(first[c], DIVISOR), __fdiv_rn(second[c], DIVISOR));
  }
  for (int c = 0; c < 3; c++) rgb[c] = blend(down, lines[0][c], lines[1][c]);
}

extern "C" __global__ void float_linear(const Outputs outputs) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  const Frame frame = frame_of(outputs, blockIdx.z);
  if (x >= frame.width || y >= frame.height) return;

  const Descriptor& entry = outputs.descriptors[blockIdx.z];
  const View& view = entry.view;
  const int inside_x = x - view.left, inside_y = y - view.top;
  int bytes[3];
  set_to_fill(outputs, bytes);
  if (inside_x < 0 || inside_x >= view.width || inside_y < 0 || inside_y >= view.height) {
    put(outputs, frame, x, y, bytes);
    return;
  }
  float rgb[3];
  sample(entry, inside_x, inside_y, rgb);
  for (int c = 0; c < 3; c++) bytes[c] = __float2int_rn(__fmul_rn(rgb[c], DIVISOR));
  put(outputs, frame, x, y, bytes, [&](ELEMENT values[3]) {
    const float mean[3] = {MEAN_0, MEAN_1, MEAN_2}, deviation[3] = {STD_0, STD_1, STD_2};
    for (int c = 0; c < 3; c++) {
      const int from = IS_BGR ? 2 - c : c;
      const float value = __fdiv_rn(rgb[from] - mean[c], deviation[c]);
      values[c] = sizeof(ELEMENT) == 4 ? __float_as_uint(value) : sizeof(ELEMENT) == 2 ? half_bits(value) : bytes[from];
    }
  });
}
