// Writing the outputs. ELEMENT is an unsigned type of the size of the tensor's elements, whose
// values come from a table. IS_BGR is the order of both, and HAS_FRAMES is set under `stride`.

// The canvas of one output row. Python fills it as FRAME in descriptors.py.
struct Frame {
  int width, height;
  long long start;  // the canvas pixels before it in each output
};

// A launch's parameter. Python fills it as OUTPUTS in descriptors.py. Any of the three output
// arrays may be null.
struct Outputs {
  const Descriptor* descriptors;
  const Frame* frames;     // one for each descriptor, if HAS_FRAMES
  const ELEMENT* levels;   // [3, 256]: the tensor's value for each channel and byte
  ELEMENT* images;         // [N, 3, height, width], or with IS_NHWC as `preview`
  unsigned char* preview;  // [N, height, width, 3]
  unsigned char* bgr;      // the same in BGR
  int width, height;
  int fill;                // 0xBBGGRR
};

__device__ inline Frame frame_of(const Outputs& outputs, int index) {
  if (HAS_FRAMES) return outputs.frames[index];
  const long long plane = (long long)outputs.width * outputs.height;
  return {outputs.width, outputs.height, plane * outputs.descriptors[index].view.row};
}

__device__ inline void set_to_fill(const Outputs& outputs, int rgb[3]) {
  for (int c = 0; c < 3; c++) rgb[c] = outputs.fill >> 8 * c & 255;
}

// Writes one canvas pixel to each of the outputs. If there is a tensor, `values_of` is called to fill
// an array with its three values, in its channel order.
template <class Values>
__device__ inline void put(const Outputs& outputs, const Frame& frame, int x, int y, const int rgb[3], Values values_of) {
  const long long plane = (long long)frame.width * frame.height, pixel = (long long)y * frame.width + x;
  if (outputs.images) {
    ELEMENT values[3];
    values_of(values);
    for (int c = 0; c < 3; c++)
      outputs.images[IS_NHWC ? 3 * (frame.start + pixel) + c : 3 * frame.start + c * plane + pixel] = values[c];
  }
  const long long packed = 3 * (frame.start + pixel);
  if (outputs.preview)
    for (int c = 0; c < 3; c++) outputs.preview[packed + c] = (unsigned char)rgb[c];
  if (outputs.bgr)
    for (int c = 0; c < 3; c++) outputs.bgr[packed + c] = (unsigned char)rgb[2 - c];
}

// The same, with the tensor's values from the table of levels.
__device__ inline void put(const Outputs& outputs, const Frame& frame, int x, int y, const int rgb[3]) {
  put(outputs, frame, x, y, rgb, [&](ELEMENT values[3]) {
    const ELEMENT* levels = outputs.levels;
    const int first = rgb[IS_BGR ? 2 : 0], last = rgb[IS_BGR ? 0 : 2];
    values[0] = levels[first], values[1] = levels[256 + rgb[1]], values[2] = levels[512 + last];
  });
}
