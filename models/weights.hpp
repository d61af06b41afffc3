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
    /// On the CPU, projections are packed. Such weights have no gradients.
    decoding,
  };

  /// `spec` must outlive this object.
  Weights(const ModelSpec& spec, Layout layout, at::Device device = at::kCPU);

  const ModelSpec& spec() const { return *spec_; }
  at::Device device() const { return device_; }
  /// Undefined for a packed projection.
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

  bool has(const std::string& name) const { return by_name_.contains(name); }
  /// Stores a piece of the tensor that the model's files call `name`, from byte `offset` of it on. Threads may store
  /// different pieces at once.
  void store(const std::string& name, std::string_view dtype, std::size_t offset, std::span<const std::byte> bytes);
  /// The reverse. What was stored in a `dtype` is read back in it exactly.
  void read(const std::string& name, std::string_view dtype, std::size_t offset, std::span<std::byte> out) const;
  /// Takes the page faults of the packed projections, from the last, while another thread stores from the first.
  void populate() const;
  /// Stores whole tensors.
  void load(std::span<const TensorSource> sources);
  /// The tensors under their names in the model's files. They show later changes, and need this object.
  TensorSources sources(const std::string& dtype = "F32", const std::string& prefix = "") const;

  at::Tensor project(Affine projection, const at::Tensor& x) const;
  at::Tensor look_up(int table, const at::Tensor& ids) const;

 private:
  /// The parameter of a piece of a tensor, and the piece's first element in it.
  std::pair<int, std::int64_t> locate(const std::string& name, std::string_view dtype, std::size_t offset,
                                      std::size_t bytes) const;

  const ModelSpec* spec_;
  at::Device device_;
  std::vector<at::Tensor> tensors_;
  std::vector<std::optional<PackedMatrix>> packed_;
  std::unordered_map<std::string, const WeightSpec*> by_name_;
};

/// The tensors, rounded to `dtype` as they are read.
TensorSources cast(TensorSources tensors, const std::string& dtype);

/// Seeded initial weights, made as they are read.
TensorSources random_weights(const ModelSpec& spec, std::int64_t seed);

}  // namespace troupe
