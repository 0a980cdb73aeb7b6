// One thread for each 8 x 8 block: decodes its coefficients, dequantises, transforms, and writes
// its samples.

// blockIdx.x is a tile.
extern "C" __global__ void __launch_bounds__(TILE_BLOCKS) decode_blocks(const Batch batch) {
  const File& file = batch.file();
  Status& status = batch.status();
  if (status.skip == FINISHED) return;
  // Then every block is known to have a record, valid codes, and an end within the stream.
  const bool is_valid = status.walk_flags == REACHED_END && status.blocks_found == file.blocks();

  Tile tile;
  if (!tile.find(file)) return;
  const int component = tile.component, across = tile.across, down = tile.down;

  __shared__ Lookup lookup;
  __shared__ int quantisers[64];
  __shared__ Coefficients coefficients;
  const Image& image = batch.image();
  each_thread([&](int t) {
    if (!is_valid) return;
    copy_share(t, &lookup, &image.lookups[component], 1);
    if (t < 64) quantisers[t] = image.quantisers[component][t];
#pragma unroll
    for (int i = 0; i < 32; i++) coefficients.pairs[i][t] = {};
  });
  each_thread([&](int t) {
    if (tile.first + t >= tile.blocks()) return;
    const unsigned y = (tile.first + t) / tile.columns, x = tile.first + t - y * tile.columns;
    unsigned char* corner = tile.corner(batch.planes + 64ull * file.first_block, x, y);
    if (!is_valid) return clear_samples(corner, tile.pitch());
    const unsigned mcu = (y >> (down - 1)) * file.mcus_x + (x >> (across - 1));
    const unsigned in_mcu = tile.first_in_mcu + (y & (down - 1)) * across + (x & (across - 1));
    const Block block = batch.blocks[(size_t)file.first_block + mcu * file.mcu_blocks() + in_mcu];

    unsigned spread = 0;
    const auto store = [&](int zigzag, int value) {
      value *= quantisers[zigzag];
      spread |= value + VALUE_LIMIT;
      coefficients.at(t, zigzag) = (short)value;
    };
    Reader reader(batch.image_words(), block.position + block.dc_bits());
    const DcSums& carried = batch.image_stretches()[block.position / STRETCH_BITS].dc_sums;
    store(0, (short)(block.dc() + (block.restarted() ? 0 : carried.dc[component])));
    for (int zigzag = 1; zigzag < 64;) {
      const unsigned window = reader.window;
      const Symbol symbol = read_symbol(lookup, image.codes[component], window, false);
      reader.skip(symbol);
      zigzag += symbol.advance();
      if (symbol.value_bits()) store(zigzag - 1, read_value(symbol, window));
    }

    if (spread < 2 * VALUE_LIMIT && write_samples(coefficients, t, corner, tile.pitch())) return;
    atomicOr(&status.faults, OUT_OF_RANGE);
    clear_samples(corner, tile.pitch());
  });
}
