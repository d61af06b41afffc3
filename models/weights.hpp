#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include <troupe/io/spill_file.hpp>
#include <troupe/models/parameters.hpp>
#include <troupe/models/share.hpp>

namespace troupe {

enum class Layout : std::uint8_t {
  plain,
  /// On the CPU, projections are packed. Such weights are not sharded, and have no backward pass.
  decoding,
};

struct WeightOptions {
  Layout layout = Layout::plain;
  Subset subset = Subset::all;
  Share share;
  /// It precedes the tensors' names from the model's files.
  std::string prefix;
  /// Only a sampler holds trained parameters in less than float32.
  at::ScalarType frozen_type = at::kFloat, trained_type = at::kFloat;
  at::Device device = at::kCPU;
  /// It is the type of packed projections, adapters aside. Weights in int8 are filled only by copy_from().
  at::ScalarType packed_type = at::kFloat;
  /// If it is set, the values stay off the device: a GPU's in pinned host memory, and a CPU's in a file in this folder.
  std::optional<fs::path> offload;
  /// These tensors are used in place of new ones, or beside the subset.
  const Parameters* given = nullptr;
};

/// A rank's share of a model's values, or of an optimizer's moments, under the names of the model's files. They start
/// uninitialised.
class Weights : public Parameters {
 public:
  /// `model` must outlive this object.
  explicit Weights(const ModelSpec& model, WeightOptions options = {});

  bool has(const std::string& name) const { return by_name_.contains(name); }
  /// Whether its share has any element of that window, of a tensor that it has.
  bool has_any_of(const TensorInfo& tensor) const;
  /// Stores what it holds of a piece of `tensor`, from byte `offset` of its window on. Threads may store different
  /// pieces at once. The bytes may be in memory from gpu::allocate(), and a GPU must have finished with the tensors.
  void store(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes);
  /// Does the reverse of store(). What was stored in float32 is read back in the same dtype exactly.
  void read(const TensorInfo& tensor, std::size_t offset, std::span<std::byte> out) const;
  /// Stores the tensors that it has.
  void load(std::span<const TensorSource> sources);
  /// Returns these `rows` of the parameters in `subset`, which it must hold. What several ranks have is left to the
  /// first. The results show later changes, and need this object.
  TensorSources sources(const std::string& dtype = "F32", std::optional<Cut> rows = {},
                        Subset subset = Subset::trained) const;

  /// Takes the page faults of the packed projections, from the last, while another thread stores from the first.
  void populate() const;
  void zero();

  bool is_offloaded() const { return options_.offload.has_value(); }
  /// Returns a parameter's stored values from element `first` on, flat and on the device: a view, or if offloaded a
  /// copy of a bounded part of them. The result is empty past the end.
  at::Tensor fetch(std::size_t parameter, std::int64_t first) const;
  /// On a GPU this and fetch() only put their copies on the thread's stream.
  void copy_in(std::size_t parameter, std::int64_t first, const at::Tensor& from);
  /// Copies the parameters in `subset` that both hold. They must have one share and layout. It has finished when it
  /// returns.
  void copy_from(const Weights& other, Subset subset = Subset::all);

 private:
  struct Held {
    int parameter;
    std::vector<Piece> pieces;
  };

  bool holds(std::size_t parameter) const { return spec().parameters[parameter].is_in(options_.subset); }
  at::Tensor stored(std::size_t parameter) const;
  /// Returns a view of `rows` equal runs, a row of the parameter apart, which have `count` elements in all.
  at::Tensor runs(int parameter, std::int64_t first, std::int64_t count, std::int64_t rows) const;
  void copy_out(std::size_t parameter, std::int64_t first, const at::Tensor& to) const;
  /// Calls copy(parameter, first element in it, bytes, rows) for the `bytes` that it holds. They are that many equal
  /// runs, a row of the parameter apart. Only a GPU gets more than one, since each of its copies takes microseconds.
  template <class Byte, class Copy>
  void each_run(const TensorInfo& tensor, std::size_t offset, std::span<Byte> bytes, const Copy& copy) const;

  const ModelSpec* model_;
  WeightOptions options_;
  std::unique_ptr<SpillFile> file_;
  std::unordered_map<std::string, Held> by_name_;
};

/// Returns the bytes that Weights take up for one parameter of `spec`.
std::size_t stored_bytes(const ModelSpec& spec, const ParameterSpec& parameter, const WeightOptions& options);

/// Returns the tensors, rounded to the `wanted` type as they are read, except for those that stay in float32.
TensorSources cast(TensorSources tensors, const std::string& wanted);

}  // namespace troupe
