// Finds the state in which the decoder enters each stretch.
//
// A Huffman decoder that starts at a wrong bit soon falls into step by itself (Weissenberger and
// Schmidt, arXiv:2111.09219). So every stretch is walked from a guess, and again whenever the one
// before it ends in another state. Each round settles at least one more stretch of a span.

// After this many rounds, a stretch waits until the one before it is up to date. Otherwise a span that
// never falls into step would have all its stretches walked in every round.
constexpr int EAGER_ROUNDS = 32;

// Settles the entry states of one span's stretches. With `guess` it starts from nothing. Otherwise
// the span has been walked before, and has been given a new first state.
template <bool guess>
__device__ void synchronise(const Batch& batch) {
  if (batch.status().skip) return;
  const Stream stream(batch);
  if ((int)blockIdx.x >= stream.spans()) return;
  Span& span = batch.image_spans()[blockIdx.x];
  if (!guess && (!blockIdx.x || span.wanted == span.entry)) return;

  __shared__ SpanWalker walker;
  __shared__ State entries[STRETCHES], exits[STRETCHES];
  __shared__ BlockCount block_counts[STRETCHES];
  // The stretches to walk in this round. They go to the first threads, so that whole warps rest.
  __shared__ struct { State entry; int stretch; } queue[STRETCHES];
  __shared__ unsigned queued[2];
  Stretch* stretches = batch.image_stretches() + blockIdx.x * STRETCHES;
  walker.load<STRETCHES>(batch, stream, blockIdx.x);
  each_thread([&](int t) {
    if (t == 0) queued[0] = guess ? STRETCHES : 1;
    entries[t] = guess ? State{} : t ? stretches[t].entry : span.wanted;
    queue[t] = {entries[t], t};
    if (guess) return;
    exits[t] = t + 1 < STRETCHES ? stretches[t + 1].entry : span.exit;
    block_counts[t] = stretches[t].block_count;
  });

  for (int round = 0; queued[round & 1]; round++) {
    each_thread([&](int t) {
      if (t == 0) queued[~round & 1] = 0;
      if (t >= (int)queued[round & 1]) return;
      const int stretch = queue[t].stretch;
      BlockCounter counter;
      entries[stretch] = queue[t].entry;
      exits[stretch] = walker.walk_stretch(stream, blockIdx.x, stretch, queue[t].entry, counter);
      block_counts[stretch] = {counter.blocks, counter.restarted};
    });
    each_thread([&](int t) {
      const auto is_stale = [&](int i) { return i > 0 && !(entries[i] == exits[i - 1]); };
      if (is_stale(t) && (round < EAGER_ROUNDS || !is_stale(t - 1)))
        queue[atomicAdd(&queued[~round & 1], 1)] = {exits[t - 1], t};
    });
  }

  each_thread([&](int t) { stretches[t].entry = entries[t], stretches[t].block_count = block_counts[t]; });
  running_totals(block_counts);
  each_thread([&](int t) {
    if (t < STRETCHES - 1) return;
    span.entry = entries[0], span.exit = exits[t], span.block_count = block_counts[t];
    if (guess && (int)blockIdx.x + 1 < stream.spans()) (&span)[1].wanted = exits[t];
  });
}

extern "C" __global__ void __launch_bounds__(STRETCHES) settle_spans(const Batch batch) {
  synchronise<true>(batch);
}

extern "C" __global__ void __launch_bounds__(STRETCHES) join_spans(const Batch batch) {
  synchronise<false>(batch);
}
