#pragma once

#include <algorithm>
#include <vector>

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/models/spec.hpp>

/// Which elements of a model a rank has. Tensor parallelism gives it a share of each parameter, and sharding some rows
/// of that share.
namespace troupe {

/// Throws InputError, which starts with `what`, unless the heads divide among this many ranks.
void check_tensor_parallel(const ModelSpec& spec, std::int64_t ranks, std::string_view what);

/// The model as one tensor-parallel rank computes with it: fewer heads, and smaller parameters. Its `weights` are still
/// the whole's.
ModelSpec share_of(const ModelSpec& spec, Cut tp_rank);

struct Share {
  Cut tp_rank, trained_rows, frozen_rows;

  Cut rows_of(const ParameterSpec& parameter) const { return parameter.frozen ? frozen_rows : trained_rows; }
};

/// The parameter's shape, with as many rows for each of the cuts.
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

/// None of them is empty.
std::vector<Piece> pieces_of(const ModelSpec& spec, const WeightSpec& weight, Cut tp_rank, Cut rows);

/// Those pieces of each of `tensors`, which are named as in `spec`, after any prefix that ends in a slash.
TensorSources pieces_of(const ModelSpec& spec, const TensorSources& tensors, Cut tp_rank, Cut rows);

}  // namespace troupe
