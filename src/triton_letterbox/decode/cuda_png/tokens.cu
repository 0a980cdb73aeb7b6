// Decodes every piece into tokens. A copy takes one token for each group that it touches, and is
// carried out later, so no thread needs another's bytes.

// Zeros continue a copy. They also keep an image that fails from showing an earlier one's pixels.
extern "C" __global__ void __launch_bounds__(THREADS) clear_area(const Batch batch) {
  Group* groups = (Group*)batch.file().area;
  const size_t count = batch.file().area_bytes / sizeof(Group);
  each_thread([&](int t) {
    for (size_t i = (size_t)blockIdx.x * THREADS + t; i < count; i += (size_t)gridDim.x * THREADS) groups[i] = {};
  });
}

// The visitor that writes the tokens of a stretch.
struct TokenWriter {
  unsigned short* tokens;
  unsigned at, window_bytes;
  bool is_too_far = false;

  __device__ void output(unsigned token, unsigned count) {
    is_too_far |= token > LAST_LITERAL + min(at, window_bytes);
    tokens[at] = token;
    for (unsigned next = at / GROUP * GROUP + GROUP; next < at + count; next += GROUP) tokens[next] = token;
    at += count;
  }
  __device__ bool stop(Symbol, unsigned) { return true; }
};

// The sizes of the reached sections add up to the raw bytes, so every token lies within those.
extern "C" __global__ void __launch_bounds__(STRETCHES) write_tokens(const Batch batch) {
  const File& file = batch.file();
  Status& status = batch.status();
  if (status.stream_faults) return;
  __shared__ Codes codes;
  __shared__ Window window;
  unsigned short* tokens = (unsigned short*)file.area;

  for (unsigned index = blockIdx.x; index < status.pieces; index += gridDim.x) {
    const Piece piece = file.pieces[index];
    const Section& section = file.sections[piece.section];
    if (section.offset == UNREACHED) continue;
    const unsigned offset = section.offset + piece.offset;
    if (piece.type == STORED) {
      const unsigned char* __restrict__ bytes = file.stream() + piece.position / 8;
      each_thread([&](int t) {
#pragma unroll 8
        for (unsigned i = t; i < piece.count; i += STRETCHES) tokens[offset + i] = FIRST_LITERAL + bytes[i];
      });
      continue;
    }
    codes.build(section, piece.type);
    window.load(file, piece.position, piece.count);
    each_thread([&](int t) {
      if (t >= (int)piece.count) return;
      const Stretch stretch = file.stretches[piece.first_stretch + t];
      TokenWriter writer = {tokens, offset + stretch.offset, 256u << (file.stream()[0] >> 4)};
      window.walk(codes, t, stretch.entry, writer);
      if (writer.is_too_far) atomicOr(&status.pixel_faults, TOO_FAR);
    });
  }
}
