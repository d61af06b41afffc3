#include <cmath>

#include <ATen/ops/zeros_like.h>

#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {
namespace {

/// Returns `weights`, whose backward pass also takes the gradient of Switch Transformer's balance loss into `scores`.
/// For each expert, that loss multiplies its fraction of the rows by its mean score. It sums those products, and
/// multiplies the sum by the number of experts.
at::Tensor with_balance_loss(const at::Tensor& weights, const at::Tensor& scores, const at::Tensor& choices,
                             const RealRows& real) {
  const ManualGradient op({weights, scores});
  const at::Tensor counts = at::zeros_like(scores).scatter_(1, choices, 1).narrow(0, real.first, real.count).sum(0);
  const at::Tensor slopes = at::zeros_like(scores);
  slopes.narrow(0, real.first, real.count)
      .add_(counts, real.share * static_cast<double>(scores.size(1)) / static_cast<double>(real.count * real.count));
  return op.result(weights, [slopes](const at::Tensor& dy) { return Tensors{dy, slopes}; });
}

}  // namespace

at::Tensor Router::scores(const Pass& pass, const Recomputable& x) const {
  const at::Tensor all =
      pass.linear(logits, {x.value.to(at::kFloat), [saved = x.saved()] { return saved().to(at::kFloat); }});
  return uses_sigmoid ? activate(Activation::sigmoid, all) : all.softmax(1);
}

at::Tensor Router::choose(const Pass& pass, const at::Tensor& scores) const {
  const c10::NoGradGuard has_no_gradient;
  const auto best = [](const at::Tensor& x, std::int64_t count) { return x.topk(count, -1); };
  at::Tensor ranked = bias == no_parameter ? scores : scores.add(pass.parameter(bias));
  if (top_groups < groups) {
    const at::Tensor by_group = ranked.unflatten(1, {groups, experts / groups});
    const at::Tensor sums = std::get<0>(best(by_group, 2)).sum(2);
    const at::Tensor is_out = at::zeros_like(sums).scatter_(1, std::get<1>(best(sums, top_groups)), 1).eq(0);
    ranked = by_group.masked_fill(is_out.unsqueeze(2), -HUGE_VAL).flatten(1);
  }
  return std::get<0>(std::get<1>(best(ranked, top_k)).sort(1));
}

at::Tensor Router::weights(const at::Tensor& scores, const at::Tensor& choices, const RealRows& balanced) const {
  const auto shares_of = [](const at::Tensor& x) { return x.div(x.sum(1, /*keepdim=*/true).add(1e-20)); };
  at::Tensor chosen = scores.gather(1, choices);
  if (normalizes) chosen = shares_of(chosen);
  if (scale != 1) chosen = chosen.mul(scale);
  return balanced.share == 0 ? chosen
                             : with_balance_loss(chosen, uses_sigmoid ? shares_of(scores) : scores, choices, balanced);
}

}  // namespace troupe
