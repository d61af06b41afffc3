#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/models/modules/block.hpp>
#include <troupe/models/modules/embedding.hpp>

namespace troupe {

enum class Subset : std::uint8_t { all, trained, frozen };

/// The two parameters of a low-rank term, which adds to a projection's outputs from this section of them on.
struct Adapter {
  int down = 0, up = 0, section = 0;
};

/// One tensor that the decoder computes with.
struct ParameterSpec {
  enum class Kind : std::uint8_t {
    projection,    // This matrix multiplies. The output layer may also serve as the embedding.
    router,        // This matrix multiplies, and takes no adapter.
    table,         // This matrix is only looked up.
    filter,        // It holds the taps of a convolution, with a row per channel.
    scale,         // This vector starts at 1.
    bias,          // This vector starts at 0.
    log_rate,      // This vector holds the logarithms of decay rates.
    adapter_down,  // [rank, inputs]
    adapter_up,    // [outputs, rank]
  };

  Kind kind = Kind::projection;
  std::vector<std::int64_t> shape;
  bool input_major = false;  // Whether a projection is stored as [inputs, outputs].
  bool stays_float32 = false;
  /// Tensor parallelism gives each rank its cut of each of these sections of that axis. With none, each has it whole.
  int split_axis = -1;
  std::vector<std::int64_t> sections;
  bool frozen = false;
  std::vector<Adapter> adapters;
  /// Above 0, its rows are the matrices of this many experts, one after the other. `sections` are then those of one.
  std::int64_t experts = 0;
  /// Whether a module takes the matrix itself, and not only products with it. A sampler then does not pack it.
  bool is_read_whole = false;

  std::int64_t rows() const { return shape[0]; }
  std::int64_t columns() const { return shape.size() > 1 ? shape[1] : 1; }
  std::int64_t matrices() const { return std::max<std::int64_t>(1, experts); }
  bool can_be_packed() const {
    return shape.size() > 1 && !is_read_whole && kind != Kind::table && kind != Kind::filter;
  }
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
  /// This is the name of its module in transformers, whatever prefix the files use.
  std::string module;
  /// Older files have this name for it.
  std::string old_name;

  std::int64_t elements() const;
};

/// Whether the tensor of this name is held and sent in float32, whatever the type of the others. That is so for the
/// terms of a decay rate, whose rounding would be multiplied by the length of the sequence, for the norm after the
/// delta rule, which 16-bit files may hold in float32 too, and for routers, where a rounding changes the choice.
bool stays_float32(std::string_view name);

struct RopeSpec {
  enum class Scaling : std::uint8_t { none, linear, llama3, yarn };

  /// It turns this many dimensions of each head.
  std::int64_t dimensions = 0;
  double theta = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1, original_context = 0;
  /// These count a frequency's turns over the original context. Below `low_turns` it is scaled in full, and above
  /// `high_turns` it is kept.
  double low_turns = 0, high_turns = 0;
  bool round_ramp = true;
  double magnitude = 1;
  /// Latent attention multiplies its scores by this.
  double score_scale = 1;
};

/// The layers that have experts, which all have as many.
struct RoutingSpec {
  std::int64_t layers = 0, experts = 0, top_k = 0;
  /// Whether the model's last layer is among them.
  bool has_last_layer = false;

  /// It counts the entries of a token's route.
  std::int64_t width() const { return layers * top_k; }
};

/// All that a pass needs to know of a model. A family's file fills it from config.json.
struct ModelSpec {
  std::string family;
  std::int64_t vocabulary = 0, width = 0, context = 0;
  /// Random weights have this standard deviation.
  double initial_std = 0;
  /// One of these precedes the names of all weights but the output layer's. The first is the one that the family's
  /// model has in transformers, and files may have any other, or none.
  std::vector<std::string> prefixes;

  Embedding embedding;
  std::vector<Layer> layers;
  Norm final_norm;
  /// The output layer gives logits over the vocabulary, or with `has_value_head` one number for each row.
  int output = no_parameter;
  bool has_value_head = false;
  std::vector<RopeSpec> ropes;
  StateSpec state;
  RoutingSpec routing;

  std::vector<ParameterSpec> parameters;
  std::vector<WeightSpec> weights;
  bool has_tensor_per_expert = false;

  /// The spec describes the share of this tensor-parallel rank.
  Cut tp_rank;
  /// It is 0 without adapters.
  double adapter_scale = 0;

  bool has_adapters() const { return adapter_scale > 0; }
  std::int64_t parameter_count(Subset subset = Subset::all) const;
  /// Replaces each tensor that has the matrices of all experts by those that files with a tensor per expert have.
  void use_tensor_per_expert();
  /// Works `state` and `routing` out from the modules, and tells each where its own lies.
  void lay_out_state();
  /// Returns the parameters that a pass uses together: before the layers, in each layer, and after them.
  std::vector<std::vector<int>> stages() const;
};

}  // namespace troupe
