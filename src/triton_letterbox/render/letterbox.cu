// Renders a ragged batch in one launch: one thread for each canvas pixel of each image.
//
// The resize gives the bytes of cv2.resize with INTER_LINEAR. ELEMENT is an unsigned type of the
// size of the tensor's elements, whose values come from a table. The file includes nothing, so
// NVRTC needs no CUDA headers.

// One image. Keep in step with `_ROW` in descriptors.py.
struct Descriptor {
  const unsigned char* origin;  // the source pixel that is top-left once upright
  long long step_x, step_y;     // bytes to the next upright column and row: the orientation
  double scale_x, scale_y;      // source pixels per canvas pixel
  int source_width, source_height;  // upright
  int left, top, width, height;     // on the canvas; a failed image has no area
};

// Two neighbouring source positions, and their weights out of 2048.
struct Taps {
  int first, second;
  int first_weight, second_weight;
};

__device__ inline int clamp_index(int index, int size) {
  return index < 0 ? 0 : index < size ? index : size - 1;
}

// OpenCV finds the position in double precision, without fused multiply-add, and rounds it to
// float. Past an edge it drops the fraction across but keeps it down, which rounds differently.
__device__ inline Taps find_taps(int position, double scale, int size, bool across) {
  const float centre = (float)__dadd_rn(__dmul_rn(position + 0.5, scale), -0.5);
  const float whole = floorf(centre);
  const int index = (int)whole;
  const float fraction = across && (index < 0 || index >= size - 1) ? 0.0f : centre - whole;
  return {clamp_index(index, size), clamp_index(index + 1, size),
          __float2int_rn((1.0f - fraction) * 2048.0f), __float2int_rn(fraction * 2048.0f)};
}

__device__ inline void sample(const Descriptor& image, int x, int y, int rgb[3]) {
  const Taps across = find_taps(x, image.scale_x, image.source_width, true);
  const Taps down = find_taps(y, image.scale_y, image.source_height, false);
  const unsigned char* upper = image.origin + down.first * image.step_y;
  const unsigned char* lower = image.origin + down.second * image.step_y;
  const long long left = across.first * image.step_x, right = across.second * image.step_x;
  for (int c = 0; c < 3; c++) {
    const int above = upper[left + c] * across.first_weight + upper[right + c] * across.second_weight;
    const int below = lower[left + c] * across.first_weight + lower[right + c] * across.second_weight;
    rgb[c] = ((down.first_weight * (above >> 4) >> 16) + (down.second_weight * (below >> 4) >> 16) + 2) >> 2;
  }
}

// `images` is [N, 3, height, width] and `preview` is [N, height, width, 3]; either may be null.
// `levels` is [3, 256], and `fill` is 0xBBGGRR.
extern "C" __global__ void letterbox(const Descriptor* __restrict__ descriptors,
                                     const ELEMENT* __restrict__ levels,
                                     ELEMENT* __restrict__ images,
                                     unsigned char* __restrict__ preview,
                                     int width, int height, int fill) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;

  const Descriptor& image = descriptors[blockIdx.z];
  const int inside_x = x - image.left, inside_y = y - image.top;
  int rgb[3] = {fill & 255, fill >> 8 & 255, fill >> 16 & 255};
  if (inside_x >= 0 && inside_x < image.width && inside_y >= 0 && inside_y < image.height)
    sample(image, inside_x, inside_y, rgb);

  const long long plane = (long long)width * height, pixel = (long long)y * width + x;
  const long long start = 3 * plane * blockIdx.z;
  for (int c = 0; c < 3; c++) {
    if (images) images[start + c * plane + pixel] = levels[256 * c + rgb[c]];
    if (preview) preview[start + 3 * pixel + c] = (unsigned char)rgb[c];
  }
}
