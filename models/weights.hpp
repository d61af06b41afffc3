#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include <ATen/core/Tensor.h>

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/kernels/packed_matrix.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

/// One fp32 tensor per parameter of a model: its values, or an optimizer's moments. They start uninitialised.
class Weights {
 public:
  enum class Layout : std::uint8_t {
    plain,
    /// On the CPU, projections are packed. Such weights have no gradients and cannot be read back.
    decoding,
  };

  /// `spec` must outlive this object.
  Weights(const ModelSpec& spec, Layout layout, at::Device device = at::kCPU);

  const ModelSpec& spec() const { return *spec_; }
  at::Device device() const { return device_; }
  /// Undefined for a packed projection.
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

  bool has(const std::string& name) const { return by_name_.contains(name); }
  /// Stores a piece of the tensor that the model's files call `name`, from byte `offset` of it on.
  void store(const std::string& name, std::string_view dtype, std::size_t offset, std::span<const std::byte> bytes);
  /// Takes the page faults of the packed projections, from the last, while another thread stores from the first.
  void populate() const;
  /// Stores whole tensors.
  void load(std::span<const TensorSource> sources);
  /// The tensors under their names in the model's files. Without `copy` they show later changes.
  TensorSources sources(bool copy, const std::string& prefix = "") const;

  at::Tensor project(Affine projection, const at::Tensor& x) const;
  at::Tensor look_up(int table, const at::Tensor& ids) const;

 private:
  const ModelSpec* spec_;
  at::Device device_;
  std::vector<at::Tensor> tensors_;
  std::vector<std::optional<PackedMatrix>> packed_;
  std::unordered_map<std::string, const WeightSpec*> by_name_;
};

/// Seeded initial weights, made as they are read.
TensorSources random_weights(const ModelSpec& spec, std::int64_t seed);

}  // namespace troupe
