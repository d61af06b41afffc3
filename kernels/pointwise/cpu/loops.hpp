#pragma once

#include <cstddef>

#include <troupe/kernels/layouts.hpp>

/// These single-threaded SIMD loops work on one row of float32.
namespace troupe::cpu {

/// Returns 1 / rms, which the backward pass needs.
float rms_norm(const float* x, const float* weight, float epsilon, std::size_t size, float* out);
/// Writes `dx` and adds to `dweight`.
void rms_norm_backward(const float* dy, const float* x, const float* weight, float inverse_rms, std::size_t size,
                       float* dx, float* dweight);

/// `gate_up` and `dgate_up` hold `size` gates, then `size` values.
void swiglu(const float* gate_up, std::size_t size, float* out);
void swiglu_backward(const float* dy, const float* gate_up, std::size_t size, float* dgate_up);

struct Activated {
  Activation activation;
  const float* x;
  const float* factor;  // It may be null.
  std::size_t size;
};
void activate(const Activated& row, float* out);
/// It writes `dfactor` only if there is a factor.
void activate_backward(const Activated& row, const float* dy, float* dx, float* dfactor);

/// Rotates the first 2 * `half` values of one head. A `direction` of -1 undoes the rotation.
void rotate(const float* x, const float* cos, const float* sin, float direction, std::size_t half, float* out);

double sum_of_squares(const float* x, std::size_t size);

}  // namespace troupe::cpu
