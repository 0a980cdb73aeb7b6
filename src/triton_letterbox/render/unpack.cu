// Copies decoded pictures of any kind to upright, packed RGB. blockIdx.y is the picture, and each
// thread converts runs of four pixels, which it writes as three words.

// A run of pixels to copy, counted row by row. Python fills it as RUN in descriptors.py.
struct Run {
  unsigned* target;  // with room for a multiple of four pixels
  long long first, count;
};

struct Copy {
  Picture picture;
  Run run;
};

struct Copies {
  const Copy* table;
};

extern "C" __global__ void unpack(const Copies copies) {
  const Picture picture = copies.table[blockIdx.y].picture;
  const Run run = copies.table[blockIdx.y].run;
  const int width = picture.orientation > 4 ? picture.height : picture.width;
  const long long step = 4LL * gridDim.x * blockDim.x;
  for (long long at = 4LL * (blockIdx.x * blockDim.x + threadIdx.x); at < run.count; at += step) {
    int row = (int)((run.first + at) / width), column = (int)(run.first + at - (long long)row * width);
    unsigned words[3] = {};
#pragma unroll
    for (int pixel = 0; pixel < 4; pixel++) {
      int rgb[3] = {};
      if (at + pixel < run.count) add_pixel(picture, column, row, 1, rgb);
      for (int c = 0; c < 3; c++) words[(3 * pixel + c) / 4] |= (unsigned)rgb[c] << (3 * pixel + c) % 4 * 8;
      if (++column == width) column = 0, row++;
    }
    for (int word = 0; word < 3; word++) run.target[at / 4 * 3 + word] = words[word];
  }
}
