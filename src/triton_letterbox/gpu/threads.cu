// How the threads of a block work together.
//
// A kernel here is a sequence of `each_thread` steps, and all that lasts from one step to the next
// is in shared memory or a `PerThread`. So a host compiler can run the very same kernels, with
// `each_thread` as a loop. Code between the steps runs in every thread, and must branch the same way
// in all of them.

#ifdef __CUDACC__
template <class Step>
__device__ __forceinline__ void each_thread(Step step) {
  __syncthreads();
  step((int)threadIdx.x);
  __syncthreads();
}

// The same for a step that returns a bool. Returns whether that was true in any thread.
template <class Step>
__device__ __forceinline__ bool any_thread(Step step) {
  __syncthreads();
  return __syncthreads_or(step((int)threadIdx.x));
}

// A value that each thread keeps in its registers. Thread t may use only `[t]`.
template <class T>
struct PerThread {
  T value;

  __device__ T& operator[](int) { return value; }
};
#endif

// Replaces each thread's value by the sum up to and including it. The sum need not commute.
template <class T>
__device__ void running_totals(T* values) {
  for (int step = 1; step < (int)blockDim.x; step *= 2)
    each_thread([&](int t) {
      if (t & step) values[t] = values[(t & -step) - 1] + values[t];
    });
}

// Returns the sum of `value(0)` to `value(count - 1)`, in order. `scratch` has room for one in each thread.
template <class T, class Value>
__device__ T total_of(int count, Value value, T* scratch) {
  if (!count) return T{};
  const int share = (count - 1) / (int)blockDim.x + 1;
  each_thread([&](int t) {
    T sum{};
    for (int i = t * share; i < min(count, (t + 1) * share); i++) sum = sum + value(i);
    scratch[t] = sum;
  });
  running_totals(scratch);
  return scratch[blockDim.x - 1];
}

// Does thread t's share of a copy that the whole block makes.
template <class T>
__device__ inline void copy_share(int t, T* to, const T* from, int count) {
  struct alignas(16) Piece { unsigned words[4]; };
  static_assert(alignof(T) >= sizeof(Piece), "copied 16 bytes at a time");
  for (int i = t; i < count * (int)(sizeof(T) / sizeof(Piece)); i += blockDim.x)
    ((Piece*)to)[i] = ((const Piece*)from)[i];
}
