// Runs letterbox.cu on the CPU, one thread after another, so that its arithmetic is tested
// without a GPU. Build with -ffp-contract=off.
#include <math.h>

#define __device__
#define __global__
static struct { int x, y, z; } blockIdx, blockDim = {1, 1, 1}, threadIdx;
static double __dadd_rn(double a, double b) { return a + b; }
static double __dmul_rn(double a, double b) { return a * b; }
static int __float2int_rn(float value) { return (int)lrintf(value); }

typedef unsigned char ELEMENT;
#include "letterbox.cu"

extern "C" void render_one(const Descriptor* descriptor, const ELEMENT* levels, ELEMENT* image,
                           unsigned char* preview, int width, int height, int fill) {
  for (blockIdx.y = 0; blockIdx.y <= height; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x <= width; blockIdx.x++)
      letterbox(descriptor, levels, image, preview, width, height, fill);
}
