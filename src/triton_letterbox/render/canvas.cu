// Writing the outputs. ELEMENT is an unsigned type of the size of the tensor's elements, whose
// values come from a table. IS_BGR is the order of both, and HAS_FRAMES is set under `stride`.

// `Frame` in __init__.py.
struct Frame {
  int width, height;
  long long start;
};

// Keep in step with `_PARAMETER` in gpu.py. Any output may be null.
struct Canvases {
  const Descriptor* descriptors;
  const Frame* frames;     // one for each descriptor
  const ELEMENT* levels;   // [3, 256]
  ELEMENT* images;         // [N, 3, height, width]
  unsigned char* preview;  // [N, height, width, 3]
  unsigned char* bgr;      // the same
  int width, height;
  int fill;                // 0xBBGGRR
};

__device__ inline Frame frame_of(const Canvases& canvases, int index) {
  if (HAS_FRAMES) return canvases.frames[index];
  const long long plane = (long long)canvases.width * canvases.height;
  return {canvases.width, canvases.height, plane * canvases.descriptors[index].row};
}

__device__ inline void set_to_fill(const Canvases& canvases, int rgb[3]) {
  for (int c = 0; c < 3; c++) rgb[c] = canvases.fill >> 8 * c & 255;
}

__device__ inline void put(const Canvases& canvases, const Frame& frame, int x, int y, const int rgb[3]) {
  const long long plane = (long long)frame.width * frame.height, pixel = (long long)y * frame.width + x;
  if (canvases.images) {
    const ELEMENT* levels = canvases.levels;
    const int first = rgb[IS_BGR ? 2 : 0], last = rgb[IS_BGR ? 0 : 2];
    const ELEMENT values[3] = {levels[first], levels[256 + rgb[1]], levels[512 + last]};
    for (int c = 0; c < 3; c++) canvases.images[3 * frame.start + c * plane + pixel] = values[c];
  }
  const long long packed = 3 * (frame.start + pixel);
  if (canvases.preview)
    for (int c = 0; c < 3; c++) canvases.preview[packed + c] = (unsigned char)rgb[c];
  if (canvases.bgr)
    for (int c = 0; c < 3; c++) canvases.bgr[packed + c] = (unsigned char)rgb[2 - c];
}
