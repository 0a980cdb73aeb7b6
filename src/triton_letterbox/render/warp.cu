// Renders a table of affine warps in one launch, to the bytes of OpenCV 4's warpAffine with
// INTER_LINEAR and a constant border. There is one thread for each canvas pixel of each warp, and
// blockIdx.z is the warp. core/warping.py does the same on the CPU.

// A map from the canvas to the upright picture. Python fills it as WARP in descriptors.py.
struct Warp {
  double a, b, c;  // the source's x is a x + b y + c
  double d, e, f;  // and its y is d x + e y + f
  int row;         // of the outputs
};

// One entry of the table that a launch renders. A picture without area is all padding.
struct WarpDescriptor {
  Picture picture;
  Warp warp;
};

// Returns a position in 1024ths of a pixel. The limit keeps sums of them from overflowing.
__device__ inline long long fixed(double position) {
  const double farthest = 4503599627370496.0;
  return (long long)fmin(fmax(rint(__dmul_rn(position, 1024)), -farthest), farthest);
}

// Returns one source coordinate in 32nds of a pixel. OpenCV rounds its two parts separately.
__device__ inline long long coordinate(double per_column, double per_row, double offset, int x, int y) {
  return (fixed(__dmul_rn(per_column, x)) + fixed(__dadd_rn(__dmul_rn(per_row, y), offset)) + 16) >> 5;
}

extern "C" __global__ void warp(const Outputs outputs) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= outputs.width || y >= outputs.height) return;

  const WarpDescriptor& entry = ((const WarpDescriptor*)outputs.descriptors)[blockIdx.z];
  const Picture picture = entry.picture;  // which is upright, as every held picture is
  const Warp& map = entry.warp;
  const long long across = coordinate(map.a, map.b, map.c, x, y), down = coordinate(map.d, map.e, map.f, x, y);
  int fill[3], rgb[3] = {512, 512, 512};
  set_to_fill(outputs, fill);
  for (int tap = 0; tap < 4; tap++) {
    const long long column = (across >> 5) + (tap & 1), row = (down >> 5) + (tap >> 1);
    const int u = across & 31, v = down & 31, weight = (tap & 1 ? u : 32 - u) * (tap >> 1 ? v : 32 - v);
    if (column >= 0 && column < picture.width && row >= 0 && row < picture.height)
      add_pixel(picture, (int)column, (int)row, weight, rgb);
    else
      for (int c = 0; c < 3; c++) rgb[c] += weight * fill[c];
  }
  for (int c = 0; c < 3; c++) rgb[c] >>= 10;
  put(outputs, {outputs.width, outputs.height, (long long)outputs.width * outputs.height * map.row}, x, y, rgb);
}
