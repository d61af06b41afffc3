#pragma once

#include <functional>
#include <vector>

#include <troupe/io/net/collectives.hpp>
#include <troupe/kernels/autograd.hpp>
#include <troupe/kernels/delta_rule/delta_rule.hpp>
#include <troupe/models/parameters.hpp>
#include <troupe/models/rope.hpp>

namespace troupe {

/// The rows of a layer that are not padding, and their fraction of those that all context-parallel ranks have.
struct RealRows {
  std::int64_t first = 0, count = 0;
  double share = 0;
};

/// The rows of a pass, on the device. A pass that starts from this never waits for the device.
struct DeviceInput {
  at::Tensor tokens, positions;
  /// The hidden states of these rows are wanted. A row may be named more than once. An undefined tensor stands for all
  /// rows.
  at::Tensor outputs;
  /// There is one for each of the model's RoPEs.
  Tensors rope_frequencies;
  /// Both are undefined, or routes in int32 [rows, layers with experts, top_k]. The pass writes its routers' choices
  /// into `chosen`, and takes those of `replayed` in their place.
  at::Tensor chosen, replayed;
  /// A balance loss is over these, of all rows and of the outputs.
  RealRows real_rows, real_outputs;
};

/// It alone knows which rows of a pass form a sequence, and what came before them: a forest in the trainer, and the
/// cache in a sampler.
class Sequences {
 public:
  virtual ~Sequences() = default;

  virtual at::Tensor attend(const Attention& module, const Recomputable& qkv) = 0;
  virtual at::Tensor recur(const GatedDelta& module, const DeltaInput& input) = 0;
  virtual bool has_cache() const { return false; }
};

/// It is called between layers, in the backward pass too. There a long pass adjusts its threads, reports, or gives up.
using LayerHook = std::function<void()>;

/// `stage` is one of ModelSpec::stages(). A pass with gradients is in the last only once, and that counts as backward.
using StageHook = std::function<void(std::size_t stage, bool backward)>;

using Projection = std::function<at::Tensor(const at::Tensor& x)>;
/// Returns project(x) for the matrix `weight`, and may record it or take it from a recording. `x` has the rows of the
/// pass from `first` on, or its outputs where only those are computed.
using LinearHook =
    std::function<at::Tensor(int weight, std::int64_t first, const at::Tensor& x, const Projection& project)>;

struct RouteCounts;

struct PassOptions {
  LayerHook between_layers;
  /// They are called around each use of a stage's parameters and gradients.
  StageHook enter, leave;
  /// These are the tensor-parallel ranks, if the parameters are the share of one such rank.
  Collectives* tp_group = nullptr;
  bool with_adapters = true;
  /// The backward pass adds to these. For a parameter that all tensor-parallel ranks have, each adds one term of a sum.
  /// It is null for a pass that only goes forward.
  const GradientSums* gradients = nullptr;
  Recompute recompute;
  /// The ranks of `ep_group` divide the experts, and those of `cp_group` divide the rows of a forest.
  Collectives *ep_group = nullptr, *cp_group = nullptr;
  /// Whether rows go to the experts that their forest's routes name.
  bool replays_routes = false;
  /// A pass over a forest adds to these, unless it is null.
  RouteCounts* route_counts = nullptr;
  /// The loss has this many times the mean of the layers' balance losses.
  double balance_weight = 0;
  /// If it is set, the output layer and each projection but those of experts go through it.
  LinearHook around_linear;
};

/// All that a module computes with, and all that differs between training, prefill and decoding. It is cheap to copy.
///
/// No graph keeps a matrix. The backward pass fetches each again, since a sharded trainer has let go of it meanwhile.
class Pass {
 public:
  /// It must outlive the passes that are made from it, and their graphs.
  struct Context {
    const Parameters& parameters;
    const PassOptions& options;
    const DeviceInput& input;
    Sequences& sequences;
    std::vector<RopeAngles> angles;
  };

  explicit Pass(const Context& context) : context_(&context), recompute_(context.options.recompute) {}

  const ModelSpec& spec() const { return context_->parameters.spec(); }
  const DeviceInput& input() const { return context_->input; }
  const RopeAngles& angles(int rope) const { return context_->angles[rope]; }

  /// Returns a small parameter, such as a norm's weight, for use in any differentiable op.
  at::Tensor parameter(int index) const;
  /// Applies a projection, with its bias and adapters. If its inputs are split, this is one rank's term of the sum.
  /// `ends` is for experts, as in Parameters::project().
  at::Tensor linear(Linear projection, const Recomputable& x, const at::Tensor& ends = {}) const;
  /// Adds linear() to `sum` in place, if this is a sampler's pass whose device can do that at once. Returns whether it
  /// has.
  bool add_linear(const at::Tensor& sum, Linear projection, const at::Tensor& x) const {
    return has_cache() && context_->options.tp_group == nullptr &&
           context_->parameters.add_projection(sum, projection, x);
  }
  /// Returns rows of a table. An id that lies outside a tensor-parallel rank's share gives zeros. `frozen_id` gets no
  /// gradient.
  at::Tensor look_up(int table, const at::Tensor& ids, std::int64_t frozen_id = -1) const;

  at::Tensor attend(const Attention& module, const Recomputable& qkv) const {
    return context_->sequences.attend(module, qkv);
  }
  at::Tensor recur(const GatedDelta& module, const DeltaInput& input) const {
    return context_->sequences.recur(module, input);
  }

  bool has_cache() const { return context_->sequences.has_cache(); }
  bool splits_rows() const { return context_->options.cp_group != nullptr; }

  /// Notes the router's `own` choices, and returns those that count.
  at::Tensor route(const Experts& module, const at::Tensor& own) const;
  /// Returns the rows of the module's balance loss. Their `share` is what that counts for on this rank.
  RealRows balanced_rows(const Experts& module) const;
  Collectives* ep_group() const { return context_->options.ep_group; }

  /// Marks where each tensor-parallel rank starts on its own term. The backward pass sums their gradients there.
  at::Tensor copy_to_ranks(const at::Tensor& x) const;
  /// Adds up the terms of the tensor-parallel ranks. It may overwrite `term`.
  at::Tensor sum_over_ranks(const at::Tensor& term) const;
  /// Returns the pass for what follows sum_over_ranks(). Every rank computes the whole gradient of a parameter there,
  /// so only the first adds it.
  Pass after_sum() const;

  Recompute recompute() const { return recompute_; }
  /// Returns the pass for the inside of a checkpoint, where nothing is dropped a second time.
  Pass keeping_all() const;
  /// Returns function(inputs), for a norm or an activation and any cheap ops after it. If those are recomputed, nothing
  /// keeps the result.
  Recomputable pointwise(TensorFunction function, Tensors inputs) const;

 private:
  const Context* context_;
  Recompute recompute_;
  bool adds_gradients_ = true;
};

}  // namespace troupe
