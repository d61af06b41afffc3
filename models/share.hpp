#pragma once

#include <algorithm>
#include <vector>

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/models/spec.hpp>

/// These functions say which elements of a model a rank has. Tensor parallelism gives it a share of each parameter,
/// expert parallelism some of the experts, and sharding some rows of what that leaves.
namespace troupe {

/// The number of tensor-parallel ranks has to divide this.
std::int64_t indivisible_heads(const ModelSpec& spec);

/// Each throws InputError, which starts with `what`, unless the model divides among this many ranks.
void check_tensor_parallel(const ModelSpec& spec, std::int64_t ranks, std::string_view what);
void check_expert_parallel(const ModelSpec& spec, std::int64_t ranks, std::string_view what);
void check_context_parallel(const ModelSpec& spec, std::int64_t ranks, std::string_view what);

/// Returns the model as one rank computes with it: fewer heads and experts, and smaller parameters. Its `weights` are
/// still the whole's.
ModelSpec share_of(const ModelSpec& spec, Cut tp_rank, Cut ep_rank = {});

struct Share {
  /// `trained_rows` and `frozen_rows` are the rank's place among the replicas, if those divide such rows.
  Cut tp_rank, trained_rows, frozen_rows, ep_rank;

  /// An expert's rows are divided only among the replicas that have that expert.
  Cut rows_of(const ParameterSpec& parameter) const {
    const Cut rows = parameter.frozen ? frozen_rows : trained_rows;
    return parameter.experts > 0 && rows.count > 1 ? Cut{rows.index / ep_rank.count, rows.count / ep_rank.count} : rows;
  }
  Share with_rows(Cut rows) const { return {tp_rank, rows, rows, ep_rank}; }
};

/// Returns the parameter's shape, with as many rows for each of the cuts.
inline std::vector<std::int64_t> padded_shape(const ParameterSpec& parameter, Cut rows) {
  std::vector<std::int64_t> shape = parameter.shape;
  shape[0] = rows.largest(shape[0]) * rows.count;
  return shape;
}

/// A window of one tensor of the model's files, and where its corner lies among a rank's rows of the parameter.
struct Piece {
  Window window;
  std::int64_t row = 0, column = 0;
};

/// Returns the pieces of `weight` that lie in `share`. None of them is empty.
std::vector<Piece> pieces_of(const ModelSpec& spec, const WeightSpec& weight, const Share& share);

/// Returns the pieces in `share` of each of `tensors`, which are named as in `spec`, after any prefix that ends in a
/// slash.
TensorSources pieces_of(const ModelSpec& spec, const TensorSources& tensors, const Share& share);

/// Cuts `tensors`, which may be windows already, so that each of this many tensor-parallel ranks has all of a piece or
/// none of it.
TensorSources cut_for_ranks(const ModelSpec& spec, const TensorSources& tensors, std::int64_t ranks);

}  // namespace troupe
