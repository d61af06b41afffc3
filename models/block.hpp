#pragma once

#include <array>

#include <troupe/models/pass.hpp>
#include <troupe/models/rope.hpp>
#include <troupe/models/tape.hpp>

namespace troupe {

/// What the blocks of one pass share.
struct PassContext {
  const Parameters& parameters;
  const PassOptions& options;
  const Attend& attend;
  /// Undefined where positions are learned.
  RopeAngles angles;

  /// Adds up the terms of the tensor-parallel parts, in float32.
  at::Tensor sum_parts(const at::Tensor& term) const;
};

/// One use of a norm, and its backward pass.
class NormUse {
 public:
  at::Tensor forward(const PassContext& pass, Affine norm, const at::Tensor& x, bool record);
  at::Tensor backward(const PassContext& pass, const at::Tensor& dy);

 private:
  Tape tape_;
  std::vector<int> parameters_;
};

/// Half a layer in one pass: x + project(core(project(norm(x)))), where the core is attention or the activation. It
/// keeps what the backward pass needs, or computes it again then. The last projection is never repeated.
///
/// A tensor-parallel part has some of the core's heads or units. So all between `x` and the sum is its own term, and
/// the parts meet once in each direction.
class Block {
 public:
  enum class Kind : std::uint8_t { attention, mlp };

  /// `outputs`, if defined, are the only rows whose result is wanted.
  Block(const PassContext& pass, std::size_t layer, Kind kind, at::Tensor outputs = {});

  /// With `keep` unset it keeps nothing, and backward() needs a call with `keep` or to set_input() first.
  at::Tensor forward(const at::Tensor& x, bool keep, Recompute recompute);
  void set_input(at::Tensor x) { input_ = std::move(x); }
  /// Returns the gradient of `x`, and lets go of all that it has kept.
  at::Tensor backward(const at::Tensor& dy);

 private:
  void run_core(bool record, bool drop_norms);
  /// Norms queries and keys, if the model does, and rotates them.
  at::Tensor prepare_heads(const at::Tensor& qkv, bool record);
  at::Tensor heads_backward(const at::Tensor& dqkv);
  /// Each of the two with a row per head, and the values as they are.
  std::array<at::Tensor, 3> split_for_norms(const at::Tensor& qkv) const;
  at::Tensor select(const at::Tensor& x) const;
  at::Tensor unselect(const at::Tensor& dy, std::int64_t rows) const;

  const PassContext& pass_;
  const LayerSpec& layer_;
  std::size_t index_;
  bool attends_;
  Affine norm_spec_, in_, out_;
  at::Tensor outputs_;

  /// `projected_` is kept only in place of the output of the heads' norms.
  at::Tensor input_, normed_, projected_, inner_;
  NormUse norm_, query_norm_, key_norm_;
  Tape core_;
};

}  // namespace troupe
