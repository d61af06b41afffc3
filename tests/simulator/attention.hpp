#pragma once

#include <cmath>

#include <ATen/core/Tensor.h>

namespace troupe::simulator {

/// The attention of one sequence, in float32. Its tensors are views on the host, [heads, rows, head_dim].
struct Sequence {
  void forward() const {
    const at::Tensor all = scores();
    output.copy_(all.softmax(-1).matmul(repeated(v)));
    log_sum.copy_(all.logsumexp(-1));
  }

  /// It goes by the output and the log-sum-exp that it is given, which may cover more keys than these.
  void backward(const at::Tensor& doutput, const at::Tensor& dq, const at::Tensor& dk, const at::Tensor& dv) const {
    const auto slope = doutput.to(at::kFloat), weights = scores().sub(log_sum.unsqueeze(-1)).exp();
    const auto mean = slope.mul(output).sum(-1, true);
    const auto dscores = slope.matmul(repeated(v).mT()).sub(mean).mul(weights).div(std::sqrt(q.size(2)));
    const auto by_key_head = [&](const at::Tensor& x) { return x.unflatten(0, {k.size(0), -1}).sum(1); };
    dq.copy_(dscores.matmul(repeated(k)));
    dk.copy_(by_key_head(dscores.mT().matmul(q.to(at::kFloat))));
    dv.copy_(by_key_head(weights.mT().matmul(slope)));
  }

  /// Returns a copy of the keys or values for each query head.
  at::Tensor repeated(const at::Tensor& x) const {
    return x.to(at::kFloat).repeat_interleave(q.size(0) / k.size(0), 0);
  }

  at::Tensor scores() const {
    const auto all = q.to(at::kFloat).matmul(repeated(k).mT()).div(std::sqrt(q.size(2)));
    return all.masked_fill(seen.logical_not(), -INFINITY);
  }

  at::Tensor q, k, v, output;
  at::Tensor log_sum;  // [heads, queries]
  at::Tensor seen;     // [queries, keys]
};

}  // namespace troupe::simulator
