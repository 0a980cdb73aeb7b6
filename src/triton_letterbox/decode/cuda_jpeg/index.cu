// Walks the stream once more, from the true states, to check it and to record where each block
// starts and its DC value. As in libjpeg, whatever follows an interval's last block is ignored.

// The visitor that writes the `Block` entries of one stretch.
struct Indexer {
  Block* blocks;
  unsigned interval_blocks, image_blocks;
  unsigned count;  // blocks finished in this interval
  unsigned first = 0, wanted = 0, found = 0;
  unsigned last_block = 0;  // just after the last one found
  int y = 0, cb = 0, cr = 0;
  unsigned restarted = 0, invalid = 0;

  __device__ Indexer(const Batch& batch, unsigned count) : count(count) {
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

  __device__ void count_block(bool finished) {
    const bool counts = finished & (count < wanted);
    found += counts, count += finished;
    if (counts) last_block = first + count;
  }

  __device__ unsigned flags() const {
    return (invalid ? INVALID_CODE : 0) | (last_block == image_blocks ? REACHED_END : 0);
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

// Adds the DC sums of the earlier spans to those of each stretch. It also describes the ending,
// which saves a launch.
extern "C" __global__ void __launch_bounds__(STRETCHES) carry_dc(const Batch batch) {
  if (batch.status().skip) return;
  const Stream stream(batch);
  if ((int)blockIdx.x >= stream.spans()) return;
  describe_ending(batch, stream);
  if (!blockIdx.x) return;
  __shared__ DcSums scratch[STRETCHES];
  const Span* spans = batch.image_spans();
  const DcSums earlier = total_of(blockIdx.x, [&](int i) { return spans[i].dc_sums; }, scratch);
  each_thread([&](int t) {
    DcSums& sums = batch.image_stretches()[blockIdx.x * STRETCHES + t].dc_sums;
    sums = earlier + sums;
  });
}
