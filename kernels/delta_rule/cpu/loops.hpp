#pragma once

#include <array>
#include <cstddef>

#include <troupe/kernels/layouts.hpp>

/// These single-threaded SIMD loops compute the gated delta rule in float32.
namespace troupe::cpu {

/// This is added to the squared length of each query and key, before they get unit length.
inline constexpr float length_epsilon = 1e-6F;

/// Some channels of a convolution.
struct Taps {
  const float* filter;  // [count, filter_stride]
  std::size_t filter_stride, count, channels;
};

/// The row that each tap sees, from the oldest on. It is null before the start of the sequence.
using TapRows = std::array<float*, DeltaShape::max_taps>;

/// Writes SiLU of one row of the convolution.
void convolve(const Taps& taps, const TapRows& inputs, float* out);
/// Adds the terms of one row of the convolution to the gradients of its inputs and of the filter.
void convolve_backward(const Taps& taps, const TapRows& inputs, const float* dout, const TapRows& dinputs,
                       float* dfilter);

/// One value head's part of the first of some rows, which are qkv_width() apart.
struct HeadRows {
  float *queries, *keys, *values;
};

/// One value head, over consecutive tokens of a sequence.
struct DeltaHead {
  HeadRows input;
  const float *log_decay, *beta;  // The rows lie `value_heads` apart.
  /// `from` is the matrix before the first token, where null is 0, and `to` is the one after the last. They may be the
  /// same memory.
  const float* from;
  float* to;
  float* output;  // The rows lie value_width() apart.
  std::size_t rows;
  DeltaShape shape;
};

/// Computes the recurrent form. A token's result does not depend on how its sequence is cut into calls.
void delta_steps(const DeltaHead& head);
/// Computes the chunked form, for up to `chunk_rows` rows. `to` may be null.
void delta_chunk(const DeltaHead& head);

/// Each gradient has the layout of its values. Those of the queries, the keys and `from` are added to.
struct DeltaGradients {
  HeadRows input;
  float *log_decay, *beta, *from;
  const float* to;
};
/// `head.output` holds the gradient of the output.
void delta_chunk_backward(const DeltaHead& head, const DeltaGradients& gradients);

}  // namespace troupe::cpu
