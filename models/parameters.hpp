#pragma once

#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include <troupe/kernels/matmul/packed_matrix.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

/// One float32 tensor per parameter, which a backward pass adds to. A frozen parameter's is undefined.
using GradientSums = std::vector<at::Tensor>;

/// The tensors that a pass computes with. Only those of the stage that it is in need to be there.
class Parameters {
 public:
  /// `spec` may be that of one tensor-parallel rank.
  explicit Parameters(ModelSpec spec, at::Device device = at::kCPU);

  const ModelSpec& spec() const { return spec_; }
  at::Device device() const { return device_; }
  /// Returns the type and device that it computes in. Its last stage must be there.
  at::TensorOptions options() const { return tensors_[spec_.final_norm.weight].options(); }
  /// Returns a tensor for each parameter. That of a packed projection is undefined.
  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  void set(std::size_t parameter, at::Tensor tensor) { tensors_[parameter] = std::move(tensor); }
  /// Shares the tensors that `other` has.
  void adopt(const Parameters& other);

  at::Tensor look_up(int table, const at::Tensor& ids) const;
  /// If the inputs are split among tensor-parallel ranks, this is one term of their sum. For a projection of experts,
  /// the rows are sorted by expert, and each one's end at its entry of `ends`.
  at::Tensor project(Linear projection, const at::Tensor& x, bool with_adapters = true,
                     const at::Tensor& ends = {}) const;
  /// Adds the projection of `x` to `sum`, if a GPU can do that in one launch. Returns whether it has.
  bool add_projection(const at::Tensor& sum, Linear projection, const at::Tensor& x) const;
  /// Returns the result of the output layer, in float32.
  at::Tensor logits(const at::Tensor& hidden) const;
  /// Returns the gradient of `x`.
  at::Tensor project_backward(Linear projection, const at::Tensor& x, const at::Tensor& dy,
                              const GradientSums& gradients, const at::Tensor& ends = {}) const;

 protected:
  std::vector<std::optional<PackedMatrix>> packed_;

 private:
  at::Tensor multiply(int matrix, const at::Tensor& x, const at::Tensor& ends = {}) const;
  /// Returns [outputs, inputs] however it is stored, or for experts [experts, outputs, inputs].
  at::Tensor by_output(int matrix, const at::Tensor& tensor) const;
  /// Where tensor-parallel ranks each give a term of a sum, the first adds the bias.
  bool adds_bias(Linear projection) const;
  /// Returns the columns of a projection's outputs that an adapter adds to.
  at::Tensor outputs_of(int matrix, const Adapter& adapter, const at::Tensor& y) const;

  ModelSpec spec_;
  at::Device device_;
  std::vector<at::Tensor> tensors_;
};

}  // namespace troupe
