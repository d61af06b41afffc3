#pragma once

#include <troupe/models/forest.hpp>
#include <troupe/models/pass.hpp>

/// This is the head of a critic or a reward model, which gives a row one number.
namespace troupe {

/// Takes the values of all rows, and returns the gradient of a loss with respect to them.
using ValueSlopes = std::function<at::Tensor(const at::Tensor& values)>;

/// Runs a model with a value head over a forest, and returns the values of these rows in float32. With `slopes`, it
/// runs the backward pass too.
at::Tensor score_rows(const Parameters& parameters, const Forest& forest, std::span<const std::int64_t> rows,
                      const PassOptions& options = {}, const ValueSlopes& slopes = {});

}  // namespace troupe
