// Combines the prototypes of a segmentation model into each mask's logits, inside its window alone.
// A thread takes one cell of one mask.

struct Window {
  int image, left, top, right, bottom;
};

// Strides are in bytes.
struct Combine {
  const char* prototypes;
  long long image_stride, channel_stride, row_stride, column_stride;
  const Window* windows;      // [masks]
  const long long* starts;    // [masks]: where each window's cells begin in `logits`, row by row
  const float* coefficients;  // [masks, channels]
  float* logits;
  int channels, is_half;
};

extern "C" __global__ void combine(Combine job) {
  const int mask = blockIdx.x, cell = blockIdx.y * blockDim.x + threadIdx.x;
  const Window window = job.windows[mask];
  const int width = window.right - window.left;
  if (cell >= width * (window.bottom - window.top)) return;
  const char* first = job.prototypes + window.image * job.image_stride +
                      (window.top + cell / width) * job.row_stride + (window.left + cell % width) * job.column_stride;
  // Products of floats are exact in a double, so the sum is the host's whether or not they are fused.
  double sum = 0;
  for (int i = 0; i < job.channels; i++) {
    const char* address = first + i * job.channel_stride;
    const float value = __int_as_float(job.is_half ? bits_at<true>(address) : bits_at<false>(address));
    sum += (double)value * job.coefficients[(long long)mask * job.channels + i];
  }
  job.logits[job.starts[mask] + cell] = (float)sum;
}
