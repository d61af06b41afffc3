#pragma once

#include <cstddef>

/// These single-threaded SIMD loops compute a softmax over one row of float32. Attention, the head and sampling share
/// them.
namespace troupe::cpu {

float maximum(const float* x, std::size_t size);

/// With s = (logit - max) * scale, these are the sums of exp(s) and of s * exp(s).
struct ExpSums {
  float plain, weighted;
};
ExpSums exp_sums(const float* logits, std::size_t size, float max, float scale);
/// Writes exp((logit - max) * scale) and returns the sum. `out` may be `logits`.
float exp_shifted(const float* logits, std::size_t size, float max, float scale, float* out);
/// Replaces each logit by exp(s) * (constant + slope * s), where s = (logit - max) * scale.
void exp_affine(float* logits, std::size_t size, float max, float scale, float constant, float slope);

}  // namespace troupe::cpu
