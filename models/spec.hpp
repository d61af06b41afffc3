#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/layouts.hpp>

namespace troupe {

/// One of `count` consecutive parts of a length. The last ones are shorter, or empty, where it does not divide.
struct Cut {
  std::int64_t index = 0, count = 1;

  std::int64_t largest(std::int64_t whole) const { return divide_up(whole, count); }
  std::int64_t first(std::int64_t whole) const { return std::min(whole, index * largest(whole)); }
  std::int64_t length(std::int64_t whole) const { return std::min(largest(whole), whole - first(whole)); }
};

enum class Subset : std::uint8_t { all, trained, frozen };

/// The two parameters of a low-rank term, which adds to a projection's outputs from this section of them on.
struct Adapter {
  int down = 0, up = 0, section = 0;
};

/// One tensor that the decoder computes with.
struct ParameterSpec {
  enum class Kind : std::uint8_t {
    projection,    // a matrix that multiplies; the output layer may also serve as the embedding
    table,         // a matrix that is only looked up
    scale,         // a vector that starts at 1
    bias,          // a vector that starts at 0
    adapter_down,  // [rank, inputs]
    adapter_up,    // [outputs, rank]
  };

  Kind kind = Kind::projection;
  std::vector<std::int64_t> shape;
  bool input_major = false;      // a projection stored as [inputs, outputs]
  std::int64_t frozen_row = -1;  // of an embedding: looking it up gives it no gradient
  /// Tensor parallelism gives each part its cut of each of these sections of that axis. With none, each has it whole.
  int split_axis = -1;
  std::vector<std::int64_t> sections;
  bool frozen = false;
  std::vector<Adapter> adapters;

  std::int64_t rows() const { return shape[0]; }
  std::int64_t columns() const { return shape.size() > 1 ? shape[1] : 1; }
  bool multiplies() const { return shape.size() > 1 && kind != Kind::table; }
  bool is_split() const { return split_axis >= 0; }
  bool is_in(Subset subset) const { return subset == Subset::all || frozen == (subset == Subset::frozen); }
};

/// One tensor of the model's files: a run of elements of a parameter. Queries, keys and values are three of these in
/// one parameter, so that one product computes them.
struct WeightSpec {
  std::string name;
  std::vector<std::int64_t> shape;
  int parameter = 0;
  std::int64_t first = 0;

  std::int64_t elements() const;
};

inline constexpr int no_parameter = -1;

/// The parameters of a projection or a norm.
struct Affine {
  int weight = no_parameter, bias = no_parameter;
};

struct LayerSpec {
  Affine attention_norm, qkv, query_norm, key_norm, attention_out, mlp_norm, mlp_in, mlp_out;
  std::int64_t window = no_window;
  /// Whether RoPE turns its queries and keys, in a model that has RoPE.
  bool rotates = true;

  bool has_head_norms() const { return query_norm.weight != no_parameter; }
};

struct RopeSpec {
  enum class Scaling : std::uint8_t { none, linear, llama3, yarn };

  double theta = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1, original_context = 0;
  /// Turns over the original context below which a frequency is scaled in full, and above which it is kept.
  double low_turns = 0, high_turns = 0;
  bool round_ramp = true;
  double magnitude = 1;
};

/// All that the decoder needs to know of a model. A family's file fills it from config.json.
struct ModelSpec {
  enum class Norm : std::uint8_t { rms, layer };
  enum class Activation : std::uint8_t { swiglu, gelu_tanh, gelu };

  std::string family;
  std::int64_t vocabulary = 0, width = 0, context = 0;
  HeadShape attention;
  Norm norm = Norm::rms;
  double norm_epsilon = 0;
  Activation activation = Activation::swiglu;
  RopeSpec rope;            // used unless positions are learned
  double initial_std = 0;   // of random weights
  std::string base_prefix;  // of the names; files saved without the output layer leave it out

  int embedding = no_parameter, learned_positions = no_parameter, output = no_parameter;
  Affine final_norm;
  std::vector<LayerSpec> layers;

  std::vector<ParameterSpec> parameters;
  std::vector<WeightSpec> weights;

  /// Which tensor-parallel part this is.
  Cut part;
  /// 0 without adapters.
  double adapter_scale = 0;

  bool has_adapters() const { return adapter_scale > 0; }
  std::int64_t parameter_count(Subset subset = Subset::all) const;
  /// The parameters that a pass uses together: before the layers, in each layer, and after them.
  std::vector<std::vector<int>> stages() const;
};

}  // namespace troupe
