// Makes packed RGB of a picture whose planes are not grey or RGB as they stand: one with a palette,
// with fewer than 8 bits, or with transparency to lay over a background. The rules are the CPU's.

// Returns one whole sample of a pixel, of any depth.
__device__ inline unsigned sample_at(const File& file, unsigned channel, unsigned x, unsigned y) {
  const size_t row = (size_t)y * file.pitch;
  if (file.bits == 16) return file.plane(2 * channel)[row + x] << 8 | file.plane(2 * channel + 1)[row + x];
  const unsigned bit = x * file.bits;
  return file.plane(channel)[row + bit / 8] >> (8 - file.bits - bit % 8) & ((1 << file.bits) - 1);
}

// Deep samples keep their top 8 bits, and shallow ones are stretched to 255.
__device__ inline unsigned level_of(const File& file, unsigned sample) {
  return file.bits == 16 ? sample >> 8 : sample * (255 / ((1 << file.bits) - 1));
}

// Fills `rgb`, and returns the pixel's opacity. Returns -1 for an index that the palette lacks.
__device__ inline int colour_at(const File& file, unsigned x, unsigned y, unsigned rgb[3]) {
  if (file.palette_bytes) {
    const unsigned index = sample_at(file, 0, x, y);
    if (3 * index >= file.palette_bytes) return -1;
    for (int c = 0; c < 3; c++) rgb[c] = file.palette[3 * index + c];
    return index < file.transparency_bytes ? file.transparency[index] : 255;
  }
  bool is_key = file.transparency_bytes;  // which then names the one colour that is transparent
#pragma unroll
  for (unsigned c = 0; c < 3; c++) {
    const unsigned channel = file.channels < 3 ? 0 : c, sample = sample_at(file, channel, x, y);
    rgb[c] = level_of(file, sample);
    const unsigned char* key = file.transparency + 2 * channel;
    is_key = is_key && sample == ((key[0] << 8 | key[1]) & ((1u << file.bits) - 1));
  }
  if (file.channels % 2 == 0) return level_of(file, sample_at(file, file.channels - 1, x, y));
  return is_key ? 0 : 255;
}

extern "C" __global__ void __launch_bounds__(THREADS) convert_colours(const Batch batch) {
  const File file = batch.file();
  if (batch.status().stream_faults || !file.pixels) return;
  const size_t count = (size_t)file.width * file.height;
  each_thread([&](int t) {
    for (size_t pixel = blockIdx.x * THREADS + t; pixel < count; pixel += gridDim.x * THREADS) {
      const unsigned y = (unsigned)pixel / file.width, x = (unsigned)pixel - y * file.width;
      unsigned rgb[3];
      const int opacity = colour_at(file, x, y, rgb);
      if (opacity < 0) return (void)atomicOr(&batch.status().pixel_faults, BEYOND_PALETTE);
#pragma unroll
      for (int c = 0; c < 3; c++) {
        const unsigned behind = batch.background >> 8 * c & 255;
        file.pixels[3 * pixel + c] =
            batch.background < 0 ? rgb[c] : (rgb[c] * opacity + behind * (255 - opacity) + 127) / 255;
      }
    }
  });
}
