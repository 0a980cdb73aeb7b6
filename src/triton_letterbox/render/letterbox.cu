// Renders a table of views in one launch, to the bytes of cv2.resize with INTER_LINEAR.
// There is one thread for each canvas pixel of each view, and blockIdx.z is the view.

// Two neighbouring source positions, and their weights out of 2048.
struct Taps {
  int first, second;
  int first_weight, second_weight;
};

// Returns the taps for one canvas position, among the `size` source pixels from `start` on.
//
// OpenCV finds the position in double precision, without fused multiply-add, and rounds it to
// float. Past an edge it drops the fraction across but keeps it down, which rounds differently.
__device__ inline Taps find_taps(int position, double scale, int start, int size, bool across) {
  const float centre = (float)__dadd_rn(__dmul_rn(position + 0.5, scale), -0.5);
  const float whole = floorf(centre);
  const int index = (int)whole;
  const float fraction = across && (index < 0 || index >= size - 1) ? 0.0f : centre - whole;
  return {start + clamp_below(index, size), start + clamp_below(index + 1, size),
          __float2int_rn((1.0f - fraction) * 2048.0f), __float2int_rn(fraction * 2048.0f)};
}

// Sets `rgb` to pixel (x, y) of the resized view.
__device__ inline void sample(const Descriptor& entry, int x, int y, int rgb[3]) {
  const View& view = entry.view;
  const Taps across = find_taps(x, view.scale_x, view.source_left, view.source_width, true);
  const Taps down = find_taps(y, view.scale_y, view.source_top, view.source_height, false);
  const Picture picture = entry.picture;  // a copy, or each branch would load its fields again
  int above[3] = {}, below[3] = {};
  add_pixel(picture, across.first, down.first, across.first_weight, above);
  add_pixel(picture, across.second, down.first, across.second_weight, above);
  if (down.second_weight) {
    add_pixel(picture, across.first, down.second, across.first_weight, below);
    add_pixel(picture, across.second, down.second, across.second_weight, below);
  }
  for (int c = 0; c < 3; c++)
    rgb[c] = ((down.first_weight * (above[c] >> 4) >> 16) + (down.second_weight * (below[c] >> 4) >> 16) + 2) >> 2;
}

extern "C" __global__ void letterbox(const Outputs outputs) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  const Frame frame = frame_of(outputs, blockIdx.z);
  if (x >= frame.width || y >= frame.height) return;

  const Descriptor& entry = outputs.descriptors[blockIdx.z];
  const View& view = entry.view;
  const int inside_x = x - view.left, inside_y = y - view.top;
  int rgb[3];
  set_to_fill(outputs, rgb);
  if (inside_x >= 0 && inside_x < view.width && inside_y >= 0 && inside_y < view.height)
    sample(entry, inside_x, inside_y, rgb);
  put(outputs, frame, x, y, rgb);
}
