// Describes the end of a scan that no end marker follows. What follows a cut can pass for the lost
// blocks, so endings.py judges from this whether the scan is whole.

// Where the last block ends, and how.
struct LastBlock {
  unsigned end;    // in bits
  bool is_closed;  // by an end-of-block symbol, in whose place no other symbol could finish it

  __device__ LastBlock(const Batch& batch, const Stream& stream) {
    const File& file = batch.file();
    const int component = stream.component(stream.mcu_blocks - 1);
    Reader reader(batch.image_words(), batch.blocks[file.first_block + file.blocks() - 1].position);
    for (int zigzag = 0; zigzag < 64;) {
      const Symbol symbol =
          read_symbol(stream.image.lookups[component], stream.image.codes[component], reader.window, !zigzag);
      is_closed = zigzag + 16 < 64;  // any other symbol advances by at most 16
      zigzag += symbol.advance();
      reader.skip(symbol);
    }
    end = reader.position;
  }
};

__device__ inline bool is_file_tag(unsigned window) {
  constexpr unsigned tags[] = FILE_TAGS;
  bool found = false;
#pragma unroll
  for (int i = 0; i < (int)(sizeof(tags) / sizeof(*tags)); i++) found |= window == tags[i];
  return found;
}

// Does this span's part of the description, if the scan has no end marker but has all its blocks.
__device__ inline void describe_ending(const Batch& batch, const Stream& stream) {
  Status& status = batch.status();
  if (!status.scan_end || status.walk_flags != REACHED_END || status.blocks_found != batch.file().blocks()) return;
  const LastBlock last(batch, stream);
  const unsigned used_bytes = (last.end + 7) / 8;
  const unsigned* words = batch.image_words();
  each_thread([&](int t) {
    const unsigned first = blockIdx.x * SPAN_BYTES + t * (STRETCH_BITS / 8);
    unsigned flags = 0;
    for (unsigned at = first; at < min(first + STRETCH_BITS / 8, used_bytes); at++)
      if (is_file_tag(__funnelshift_l(words[at / 4 + 1], words[at / 4], 8 * at))) flags = HAS_FILE_TAG;
    if (!first) {
      const unsigned fill = (1u << (-last.end & 7)) - 1;
      const bool is_filled = (((const unsigned char*)words)[(used_bytes - 1) ^ 3] & fill) == fill;
      flags |= (is_filled ? FILLED_WITH_ONES : 0) | (last.is_closed ? CLOSED : 0);
      status.spare_bytes = stream.bits / 8 - used_bytes;
    }
    if (flags) atomicOr(&status.ending_flags, flags);
  });
}
