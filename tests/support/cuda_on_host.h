// As much of CUDA as our kernels use, for a host compiler. Build with -ffp-contract=off.
#include <math.h>
#include <stddef.h>

#include <utility>

#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)

struct Dimensions { unsigned x, y, z; };
static Dimensions blockIdx, blockDim, gridDim, threadIdx;

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned short half_bits(float value) {  // rounds to the nearest of 11 significant bits
  const float size = fabsf(value);
  const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  const int bits = size < 65520 ? (exponent + 14) * 1024 + lrintf(ldexpf(size, 10 - exponent)) : 0x7C00;
  return (signbit(value) ? 0x8000 : 0) | bits;
}
inline int __float2int_rn(float value) { return (int)lrintf(value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffsll(unsigned long long bits) { return __builtin_ffsll(bits); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; i++) picked |= (unsigned)(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __brev(unsigned bits) {
  bits = (bits & 0x55555555) << 1 | (bits >> 1 & 0x55555555);
  bits = (bits & 0x33333333) << 2 | (bits >> 2 & 0x33333333);
  return __builtin_bswap32((bits & 0x0F0F0F0F) << 4 | (bits >> 4 & 0x0F0F0F0F));
}
inline unsigned atomicXor(unsigned* at, unsigned value) { return std::exchange(*at, *at ^ value); }
inline unsigned atomicAdd(unsigned* at, unsigned value) { return std::exchange(*at, *at + value); }
inline unsigned atomicOr(unsigned* at, unsigned value) { return std::exchange(*at, *at | value); }
inline unsigned atomicMin(unsigned* at, unsigned value) { return std::exchange(*at, min(*at, value)); }

// Threads and blocks run now forwards and now backwards, so that a kernel which needs an order fails.
template <class Step>
void in_some_order(unsigned count, Step step) {
  static unsigned random = 1;
  random = random * 1103515245 + 12345;
  const bool backwards = random >> 30 & 1;
  for (unsigned i = 0; i < count; i++) step(backwards ? count - 1 - i : i);
}

template <class Step>
void each_thread(Step step) { in_some_order(blockDim.x, step); }

template <class Step>
bool any_thread(Step step) {
  bool any = false;
  each_thread([&](int t) { any |= step(t); });
  return any;
}

template <class T>
struct PerThread {
  T values[1024];

  T& operator[](int t) { return values[t]; }
};

// A kernel that is written in `each_thread` steps is called once for a block, and any other once
// for each thread.
template <class Parameter>
void launch(void (*kernel)(Parameter), bool in_steps, const Dimensions* shape, void** parameters) {
  const Dimensions grid = gridDim = shape[0], block = blockDim = shape[1];
  in_some_order(grid.x * grid.y * grid.z, [&](unsigned index) {
    blockIdx = {index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y};
    for (unsigned t = 0; t < (in_steps ? 1 : block.x * block.y); t++) {
      threadIdx = {t % block.x, t / block.x, 0};
      kernel(*(Parameter*)parameters[0]);
    }
  });
}
