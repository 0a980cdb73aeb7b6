// Appends each anchor that may pass the threshold to a list. A thread takes one anchor of one image.
//
// The order of the list is left to chance, and the host sorts it. `count` goes on past `capacity`, so
// that a second try knows the room that it needs.

// Strides are in bytes, and floats are given as their bits.
struct Sift {
  const char *boxes, *scores;
  const char* objectness;  // has the strides of `scores`, or is null
  const char* extras;
  long long boxes_image, boxes_anchor, boxes_channel;
  long long scores_image, scores_anchor, scores_channel;
  long long extras_image, extras_anchor, extras_channel;
  const int* confidence;         // [images]
  const unsigned char* allowed;  // [images, classes], or null for all
  unsigned* count;
  int* samples;  // [images, sample_count, 4]: the box of every `sample_step`th anchor
  int* rows;     // [capacity]: a `Row`, and then its extras
  int capacity, anchors, first_anchor, classes, extra_count, sample_step, sample_count, is_half;
};

struct Row {
  int image, anchor, best_class, highest, lowest, objectness, box[4];
};

template <bool IS_HALF>
__device__ void copy_channels(int* to, const char* from, long long stride, int count) {
  for (int i = 0; i < count; i++) to[i] = bits_at<IS_HALF>(from + i * stride);
}

// Returns an integer that is in the order of the float with these bits. Both zeros give 0.
__device__ inline int ordered(int bits) { return bits < 0 ? -(bits & MAGNITUDE) : bits; }

template <bool IS_HALF>
__device__ void sift_anchor(const Sift& job, int image, int anchor) {
  const char* box = job.boxes + image * job.boxes_image + anchor * job.boxes_anchor;
  if (job.sample_count && anchor % job.sample_step == 0) {
    int* sample = job.samples + 4 * (image * job.sample_count + anchor / job.sample_step);
    copy_channels<IS_HALF>(sample, box, job.boxes_channel, 4);
  }

  const long long offset = image * job.scores_image + anchor * job.scores_anchor;
  const int threshold = ordered(job.confidence[image]);
  const int objectness = job.objectness ? bits_at<IS_HALF>(job.objectness + offset) : ONE_BITS;
  if (job.objectness && (ordered(objectness) <= threshold || objectness > INFINITY_BITS)) return;

  // A NaN is ordered beyond an infinity, so it ends up as the highest or the lowest.
  const char* scores = job.scores + offset;
  int highest = -MAGNITUDE, lowest = 0, best_class = 0;
#pragma unroll 8
  for (int i = 0; i < job.classes; i++) {
    const int score = ordered(bits_at<IS_HALF>(scores + i * job.scores_channel));
    if (score > highest) highest = score, best_class = i;
    lowest = min(lowest, score);
  }
  if (highest > INFINITY_BITS || lowest < -INFINITY_BITS) return;
  if (!job.objectness && highest <= threshold) return;

  if (job.objectness && highest > 0) {
    // The product can tie two classes that differ in the last bit, and YOLOv5 takes the first.
    const float factor = __int_as_float(objectness), best = __int_as_float(highest) * factor;
    for (int i = 0; best > 0 && i < best_class; i++)
      if (__int_as_float(bits_at<IS_HALF>(scores + i * job.scores_channel)) * factor == best) best_class = i;
  }
  // The host must see scores outside 0 to 1 whatever their class, since they reveal a wrong format.
  const bool is_usual = lowest == 0 && highest <= ONE_BITS && objectness <= ONE_BITS;
  if (is_usual && job.allowed && !job.allowed[(long long)image * job.classes + best_class]) return;

  const unsigned index = atomicAdd(job.count, 1u);
  if (index >= (unsigned)job.capacity) return;
  Row* row = (Row*)(job.rows + (long long)index * (sizeof(Row) / sizeof(int) + job.extra_count));
  const auto as_bits = [](int order) { return order < 0 ? -order | ~MAGNITUDE : order; };
  row->image = image, row->anchor = job.first_anchor + anchor, row->best_class = best_class;
  row->highest = as_bits(highest), row->lowest = as_bits(lowest), row->objectness = objectness;
  copy_channels<IS_HALF>(row->box, box, job.boxes_channel, 4);
  const char* extras = job.extras + image * job.extras_image + anchor * job.extras_anchor;
  copy_channels<IS_HALF>((int*)(row + 1), extras, job.extras_channel, job.extra_count);
}

extern "C" __global__ void sift(Sift job) {
  const int image = blockIdx.x, anchor = blockIdx.y * blockDim.x + threadIdx.x;
  if (anchor >= job.anchors) return;
  if (job.is_half)
    sift_anchor<true>(job, image, anchor);
  else
    sift_anchor<false>(job, image, anchor);
}
