#pragma once

#include <troupe/io/net/collectives.hpp>
#include <troupe/kernels/autograd.hpp>

/// These are collectives on tensors. The caller may compute with each result at once.
namespace troupe {

/// Returns the sum of each rank's `term`, which it may overwrite. The CPU sums in float32, and a GPU in
/// the term's type. It returns as Collectives::follow() does.
at::Tensor all_reduce(Collectives& group, const at::Tensor& term);

/// Returns each rank's `own`, stacked. They must have one shape.
at::Tensor all_gather(Collectives& group, const at::Tensor& own);

/// The rows that a rank sends to each, and receives from each.
struct RowCounts {
  std::vector<std::int64_t> sent, received;

  RowCounts reversed() const { return {received, sent}; }
};

/// Sends the rows of a matrix to the ranks in their order, and returns those that come. Its backward pass sends the
/// gradients the other way.
at::Tensor all_to_all(Collectives& group, const at::Tensor& rows, const RowCounts& counts);

}  // namespace troupe
