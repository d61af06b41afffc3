#pragma once

#include <optional>
#include <vector>

#include <troupe/engine/config/mesh.hpp>
#include <troupe/engine/train/rank_groups.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {

/// One rank's share of a model, and the whole parameters of its tensor-parallel rank as a pass needs them: gathered
/// from the replicas a stage ahead, and rounded to the type that it computes in.
class ShardedModel {
 public:
  /// `spec` and `groups` must outlive it. It starts offloaded if the config asks for
  /// that. Its values are undefined until stored() is filled.
  ShardedModel(const ModelSpec& spec, const RunConfig& config, const Mesh& mesh, const RankGroups& groups,
               at::Device device, std::string prefix = "");

  /// Returns the share as of the last whole step, wherever that is kept.
  Weights& stored() { return parked_ ? *parked_ : own(); }

  bool is_offloaded() const { return !resident_; }
  void onload();
  void offload();

  /// This method and those below need the model to be resident.
  Weights& own() { return resident_->own; }
  /// Call it after own() has changed.
  void changed();

  const Parameters& whole() const { return resident_->whole; }
  /// All replicas call these in the same order.
  void enter(std::size_t stage, bool backward);
  void leave(std::size_t stage);

 private:
  struct Resident {
    Resident(const ShardedModel& model);

    Parameters whole;
    /// These hold each replica's rows, padded to the same number.
    std::vector<at::Tensor> buffers;
    /// A ticket is set for a parameter that is whole, or will be.
    std::vector<std::optional<Collectives::Ticket>> tickets;
    Weights own;
  };

  /// Where the gathered parameters stay, the share lies inside them.
  Weights make_share(const ModelSpec& spec, std::vector<at::Tensor>& buffers) const;
  at::ScalarType type_of(const ParameterSpec& parameter) const { return parameter.stays_float32 ? at::kFloat : type_; }
  at::Tensor make_buffer(const ParameterSpec& parameter) const;
  at::Tensor own_rows(const ParameterSpec& parameter, const at::Tensor& buffer) const;
  void start_gather(int parameter);
  void start_gathers(std::size_t stage);
  void release(std::size_t parameter);

  const ModelSpec& spec_;
  std::vector<std::vector<int>> stages_;
  const RankGroups& groups_;
  bool keeps_whole_;
  at::ScalarType type_;
  WeightOptions options_;
  std::unique_ptr<Weights> parked_;
  std::unique_ptr<Resident> resident_;
};

}  // namespace troupe
