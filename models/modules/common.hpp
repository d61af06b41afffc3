#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/layouts.hpp>

namespace at {
class Tensor;
}

/// Modules are made of these types. A module is a plain value that names its parameters by their index in the
/// ModelSpec. It has only a forward pass, and autograd gives the backward pass.
namespace troupe {

class Pass;
struct Recomputable;

/// One of `count` consecutive parts of a length. The last ones are shorter, or empty, where it does not divide.
struct Cut {
  std::int64_t index = 0, count = 1;

  std::int64_t largest(std::int64_t whole) const { return divide_up(whole, count); }
  std::int64_t first(std::int64_t whole) const { return std::min(whole, index * largest(whole)); }
  std::int64_t length(std::int64_t whole) const { return std::min(largest(whole), whole - first(whole)); }
};

inline constexpr int no_parameter = -1;

struct Linear {
  bool exists() const { return weight != no_parameter; }

  int weight = no_parameter, bias = no_parameter;
};

struct Norm {
  bool exists() const { return weight != no_parameter; }
  at::Tensor forward(const Pass& pass, const at::Tensor& x) const;

  /// With a bias it is a layer norm, and without one an RMS norm.
  int weight = no_parameter, bias = no_parameter;
  double epsilon = 0;
  /// The normed values are multiplied by (weight + offset) * scale.
  double offset = 0, scale = 1;
};

/// What a sampler holds of each sequence, for one module or for all of a model.
struct StateSpec {
  /// This many layers have pages of keys and values. They all have the same heads.
  std::int64_t paged_layers = 0;
  HeadShape paged;
  /// This many layers have a recurrent state. They all have the same shape.
  std::int64_t recurrent_layers = 0;
  DeltaShape recurrent;
};

/// A module's activations, in values for each row.
struct Footprint {
  /// The module keeps this many from the forward pass to the backward pass, its result included.
  std::int64_t saved = 0;
  /// The backward pass holds this many beside `saved`.
  std::int64_t working = 0;
  /// A GPU holds this many more in float32, also for the rows that pad a segment to whole chunks.
  std::int64_t gpu_floats = 0;
};

/// What the backward pass computes again, so that the forward pass need not keep it.
struct Recompute {
  /// Each recomputes all that such a module keeps. `attention` covers the gated delta rule too.
  bool attention = false, mlp = false;
  /// It recomputes the output of each norm, and of the activation of an MLP or a delta layer.
  bool norms = false;
  /// It recomputes all but a layer's input.
  bool layer = false;
};

}  // namespace troupe
