#pragma once

#include <troupe/models/modules/common.hpp>

namespace troupe {

struct Embedding {
  int tokens = no_parameter;
  /// This is the table of learned positions, in a model that has one.
  int positions = no_parameter;
  double scale = 1;
  /// Looking this token up gives its row no gradient.
  std::int64_t padding_token = -1;

  /// Returns [rows, width] for the tokens of the pass.
  at::Tensor forward(const Pass& pass) const;
};

}  // namespace troupe
