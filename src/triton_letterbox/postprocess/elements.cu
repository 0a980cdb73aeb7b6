// Reading the elements of an FP16 or FP32 tensor, without CUDA's headers.
//
// An element is handled as the bits of a float32. CuPy compiles with denormal floats flushed to zero,
// and integers compare them as NumPy does.

constexpr int INFINITY_BITS = 0x7F800000, ONE_BITS = 0x3F800000, MAGNITUDE = 0x7FFFFFFF;

__device__ inline int widened(unsigned short half) {
  const int sign = (int)((half & 0x8000u) << 16), magnitude = half & 0x7FFF;
  if (magnitude < 0x400) return sign | __float_as_int(magnitude * (1.0f / (1 << 24)));
  if (magnitude >= 0x7C00) return sign | INFINITY_BITS | magnitude << 13;
  return sign | ((magnitude << 13) + ((127 - 15) << 23));
}

template <bool IS_HALF>
__device__ inline int bits_at(const char* address) {
  return IS_HALF ? widened(*(const unsigned short*)address) : *(const int*)address;
}
