// Finds where the decoder enters each stretch of a window.
//
// A Huffman decoder that starts at a wrong bit soon falls into step by itself. So every stretch is
// walked from a guess, and again whenever the one before it ends elsewhere. Photographs take two rounds.
//
// Where nearly all codes have one length, as in noise or a flat picture, a decoder can stay out of
// step for ever. But a stretch can then be entered at only a few bits. So after some rounds each is
// walked from all of those, and one thread follows the true entry through the trials.

constexpr unsigned TRIALS = 10;
// The rounds before the trials. There are fewer after a window that needed them.
constexpr unsigned PATIENT_ROUNDS = 8, IMPATIENT_ROUNDS = 2;

// The visitor that counts a stretch's raw bytes, up to its first stop. It walks on from there, since
// the stop may come from being out of step, and its exit is then still a good guess.
struct Measurer {
  static constexpr unsigned INVALID = 1 << 15;
  unsigned size = 0, size_at_stop = 0;
  unsigned first_stop = 0;  // the position after it, plus INVALID if it is no end of a block

  __device__ void output(unsigned, unsigned count) { size += count; }
  __device__ bool stop(Symbol symbol, unsigned position) {
    if (!first_stop) size_at_stop = size, first_stop = position | (symbol.is_invalid() ? INVALID : 0);
    return false;
  }
};

// What is known of one window. It lives in shared memory, and the whole block calls its functions.
struct Synchroniser {
  static constexpr unsigned STOPPED = 0x80;  // in place of a trial's exit
  static_assert(STRETCHES <= 256, "a stretch's number fits a byte");
  Window window;
  // For each stretch as it was last walked. `stops` and `sizes` are the `Measurer`'s.
  unsigned char entries[STRETCHES], exits[STRETCHES];
  unsigned short stops[STRETCHES];
  unsigned sizes[STRETCHES];
  unsigned char trial_exits[TRIALS][STRETCHES];
  // The stretches to walk in the next round. They go to the first threads, so that whole warps rest.
  struct { unsigned char stretch, entry; } queue[STRETCHES];
  unsigned queued[2];    // its length, by the round's parity
  unsigned first_stale;  // all the stretches before this one have their true entries
  unsigned last;         // the first stretch that has a stop, or else the window's last
  unsigned misses;       // the stretches whose true entry was not among the trials

  // Settles the stretches up to `last`, in the window whose first symbol is at `position`.
  // Returns the time that this took, in rounds.
  __device__ unsigned settle(const File& file, const Codes& codes, unsigned position, unsigned patience) {
    const unsigned origin = position / 32 * 32;
    const unsigned count = min((file.stream_bits() - origin - 1) / STRETCH_BITS + 1, (unsigned)STRETCHES);
    window.load(file, origin, count);
    each_thread([&](int t) {
      queue[t] = {(unsigned char)t, (unsigned char)(t ? 0 : position - origin)};
      sizes[t] = 0;
      if (t == 0) queued[0] = count;
    });
    for (unsigned rounds = 1;; rounds++) {
      walk_queue(codes, count, rounds);
      if (first_stale > last) return rounds > patience ? rounds + TRIALS + misses : rounds;
      if (rounds == patience) follow_trials(codes, count, rounds);
    }
  }

  __device__ void walk_queue(const Codes& codes, unsigned count, unsigned round) {
    each_thread([&](int t) {
      if (t == 0) queued[round & 1] = 0, first_stale = count, last = count - 1;
      if (t >= (int)queued[~round & 1]) return;
      const unsigned stretch = queue[t].stretch;
      Measurer measurer;
      entries[stretch] = queue[t].entry;
      exits[stretch] = window.walk(codes, stretch, queue[t].entry, measurer);
      stops[stretch] = measurer.first_stop;
      sizes[stretch] = measurer.first_stop ? measurer.size_at_stop : measurer.size;
    });
    each_thread([&](int t) {
      if (t >= (int)count) return;
      if (stops[t]) atomicMin(&last, t);
      if (!t || entries[t] == exits[t - 1]) return;
      atomicMin(&first_stale, t);
      queue[atomicAdd(&queued[round & 1], 1)] = {(unsigned char)t, exits[t - 1]};
    });
  }

  __device__ unsigned trial(const Codes& codes, unsigned stretch, unsigned entry) const {
    Measurer measurer;
    const unsigned exit = window.walk(codes, stretch, entry, measurer);
    return measurer.first_stop ? STOPPED : exit;
  }

  // Queues the true entries, so that the next round is the last.
  __device__ void follow_trials(const Codes& codes, unsigned count, unsigned round) {
    each_thread([&](int t) {
      if (t < (int)first_stale || t >= (int)count) return;
#pragma unroll 1
      for (unsigned entry = 0; entry < TRIALS; entry++) trial_exits[entry][t] = trial(codes, t, entry);
    });
    each_thread([&](int t) {
      if (t) return;
      unsigned length = 0, missed = 0, entry = exits[first_stale - 1];
      for (unsigned stretch = first_stale; stretch < count && entry != STOPPED; stretch++) {
        if (entry == entries[stretch]) {
          entry = stops[stretch] ? STOPPED : exits[stretch];
          continue;
        }
        queue[length++] = {(unsigned char)stretch, (unsigned char)entry};
        missed += entry >= TRIALS;
        entry = entry < TRIALS ? trial_exits[entry][stretch] : trial(codes, stretch, entry);
      }
      queued[round & 1] = length, misses = missed;
    });
  }
};
