// Finds each span's true entry where the spans did not join.
//
// In a flat or periodic picture, a decoder that is out of step can stay so for ever. But such a
// stream has few ways to be read. So each span is walked from many guesses at once, and then the
// true state is followed from span to span through those trials.

// Spans that may be walked one after another because no trial had their entry. This bounds the
// time that any stream can take.
constexpr int MAX_MISSES = 128;

// Walks each span of an unsettled image from TRIALS entry states, and records where each one exits.
extern "C" __global__ void __launch_bounds__(TRIALS) try_entries(const Batch batch) {
  if (!(batch.status().walk_flags & UNSETTLED)) return;
  const Stream stream(batch);
  const int index = blockIdx.x;
  if (!index || index >= stream.spans()) return;
  __shared__ SpanWalker walker;
  Span* span = batch.image_spans() + index;
  walker.load<TRIALS>(batch, stream, index - 1);
  each_thread([&](int t) {
    // Guesses start all over the span before, at uneven steps so as not to share a phase.
    const int start = 29 * t * t + t / stream.mcu_blocks;
    static_assert(30 * TRIALS * TRIALS < SPAN_BITS, "every guess starts in that span");
    const State guess = {(unsigned short)(start % STRETCH_BITS), (unsigned char)(t % stream.mcu_blocks), 0};
    span->trial_entries[t] = t == TRIALS - 1 ? span[-1].exit
                                             : walker.walk_to_end(stream, index - 1, start / STRETCH_BITS, guess);
  });
  walker.load<TRIALS>(batch, stream, index);
  each_thread([&](int t) { span->trial_exits[t] = walker.walk_to_end(stream, index, 0, span->trial_entries[t]); });
}

// One block for each image follows the true state through the trials. That readies an unsettled
// image for another attempt. The other images are marked FINISHED.
extern "C" __global__ void __launch_bounds__(TRIALS) follow_trials(const Batch batch) {
  __shared__ SpanWalker walker;
  __shared__ bool unsettled;
  __shared__ unsigned match;
  __shared__ State state;
  Status& status = batch.status();
  each_thread([&](int t) {
    if (t) return;
    unsettled = status.walk_flags & UNSETTLED;
    status.skip = FINISHED;
    state = {};
  });
  if (!unsettled) return;

  const Stream stream(batch);
  int misses = 0;
  for (int i = 0; i < stream.spans(); i++) {
    Span& span = batch.image_spans()[i];
    const bool joined = state == span.entry;
    each_thread([&](int t) {
      if (t == 0) span.wanted = state, match = TRIALS;
    });
    each_thread([&](int t) {
      if (!joined && span.trial_entries[t] == state) atomicMin(&match, t);
    });
    if (!joined && match == TRIALS) {
      if (++misses > MAX_MISSES) return;
      walker.load<TRIALS>(batch, stream, i);
    }
    each_thread([&](int t) {
      if (t) return;
      state = joined           ? span.exit
              : match < TRIALS ? span.trial_exits[match]
                               : walker.walk_to_end(stream, i, 0, state);
    });
  }
  each_thread([&](int t) {
    if (t == 0) status.walk_flags = status.blocks_found = status.skip = 0;
  });
}
