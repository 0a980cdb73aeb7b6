// Walks the stream once more, from the true states, to check it and to record where each block
// starts and its DC value. As in libjpeg, whatever follows an interval's last block is ignored.

// The visitor that writes the `Block` entries of one stretch.
struct Indexer {
  const Batch& batch;
  Block* blocks;
  unsigned interval_blocks, image_blocks;
  unsigned count;  // blocks finished in this interval
  unsigned first = 0, wanted = 0, found = 0;
  unsigned last_block = 0, last_position = 0;  // just after the last one found
  int y = 0, cb = 0, cr = 0;
  unsigned restarted = 0, invalid = 0;

  __device__ Indexer(const Batch& batch, unsigned count) : batch(batch), count(count) {
    const File& file = batch.file();
    blocks = batch.blocks + file.first_block;
    interval_blocks = file.interval_mcus * file.mcu_blocks();
    image_blocks = file.blocks();
  }

  __device__ void enter(int interval) {
    first = interval * interval_blocks;
    wanted = min(interval_blocks, image_blocks - first);
  }

  __device__ void symbol(Symbol symbol, unsigned window, unsigned position, int component, int zigzag) {
    const bool counts = count < wanted;
    // An invalid code, or a value past the block's last place.
    invalid |= counts & (symbol.value_bits() != 0) & (max(zigzag, 1) + symbol.advance() > 64);
    const bool starts_block = counts & !zigzag & (symbol.packed != 0);
    const int difference = starts_block ? read_value(symbol, window) : 0;
    y += component == 0 ? difference : 0, cb += component == 1 ? difference : 0, cr += component == 2 ? difference : 0;
    const unsigned dc = (component == 0 ? y : component == 1 ? cb : cr) & 0xFFFF;
    if (starts_block) blocks[first + count] = {position, dc | symbol.bits() << 16 | restarted << 24};
  }

  __device__ void count_block(bool finished, unsigned position) {
    const bool counts = finished & (count < wanted);
    found += counts, count += finished;
    if (counts) last_block = first + count, last_position = position;
  }

  __device__ unsigned flags() const {
    const bool reached_end = last_block == image_blocks && ends_properly(last_position);
    return (invalid ? INVALID_CODE : 0) | (reached_end ? REACHED_END : 0);
  }

  // With no end marker, what follows a cut could pass for data. So ones must fill the last block's
  // byte, and at most one byte may follow: the first zero of any padding.
  __device__ bool ends_properly(unsigned position) const {
    if (batch.image().has_end_marker) return true;
    const unsigned fill = (1u << (-position & 7)) - 1;
    const unsigned char* stream = (const unsigned char*)batch.image_words();
    return (stream[position / 8 ^ 3] & fill) == fill && Stream(batch).bits - position < 16;
  }

  __device__ void restart() { count = y = cb = cr = 0, restarted = 1; }
};

extern "C" __global__ void __launch_bounds__(STRETCHES) index_blocks(const Batch batch) {
  Status& status = batch.status();
  if (status.skip) return;
  const Stream stream(batch);
  if ((int)blockIdx.x >= stream.spans()) return;
  __shared__ SpanWalker walker;
  __shared__ BlockCount block_counts[STRETCHES];
  __shared__ DcSums dc_sums[STRETCHES];
  __shared__ unsigned found;
  Span* spans = batch.image_spans();
  Span& span = spans[blockIdx.x];
  Stretch* stretches = batch.image_stretches() + blockIdx.x * STRETCHES;

  const BlockCount earlier = total_of(blockIdx.x, [&](int i) { return spans[i].block_count; }, block_counts);
  walker.load<STRETCHES>(batch, stream, blockIdx.x);
  each_thread([&](int t) {
    block_counts[t] = stretches[t].block_count;
    if (t) return;
    found = 0;
    if (blockIdx.x && !(span.entry == spans[blockIdx.x - 1].exit)) atomicOr(&status.walk_flags, UNSETTLED);
  });
  running_totals(block_counts);
  each_thread([&](int t) {
    Indexer indexer(batch, (t ? earlier + block_counts[t - 1] : earlier).blocks);
    walker.walk_stretch(stream, blockIdx.x, t, stretches[t].entry, indexer);
    dc_sums[t] = {{(short)indexer.y, (short)indexer.cb, (short)indexer.cr}, (short)indexer.restarted};
    atomicAdd(&found, indexer.found);
    if (const unsigned flags = indexer.flags()) atomicOr(&status.walk_flags, flags);
  });
  running_totals(dc_sums);
  each_thread([&](int t) {
    stretches[t].dc_sums = t ? dc_sums[t - 1] : DcSums{};
    if (t < STRETCHES - 1) return;
    span.dc_sums = dc_sums[t];
    atomicAdd(&status.blocks_found, found);
  });
}

// Adds the DC sums of the earlier spans to those of each stretch.
extern "C" __global__ void __launch_bounds__(STRETCHES) carry_dc(const Batch batch) {
  if (batch.status().skip || !blockIdx.x || (int)blockIdx.x >= Stream(batch).spans()) return;
  __shared__ DcSums scratch[STRETCHES];
  const Span* spans = batch.image_spans();
  const DcSums earlier = total_of(blockIdx.x, [&](int i) { return spans[i].dc_sums; }, scratch);
  each_thread([&](int t) {
    DcSums& sums = batch.image_stretches()[blockIdx.x * STRETCHES + t].dc_sums;
    sums = earlier + sums;
  });
}
