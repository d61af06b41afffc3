#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/experts/experts.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/over_ranks.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {
namespace {

/// Returns the weighted results of the experts that this rank has, for rows that are sorted by them. The weights go in
/// before the last projection, so the backward pass needs none of its results.
at::Tensor run_sorted(const Experts& module, const Pass& pass, const Recomputable& rows, const at::Tensor& weights,
                      const at::Tensor& ends) {
  const at::Tensor hidden = swiglu(pass.linear(module.input, rows, ends));
  const auto weighted = [hidden, factors = weights.to(hidden.scalar_type())] { return hidden.mul(factors); };
  return pass.linear(module.output, {weighted(), weighted}, ends);
}

/// Returns the weighted results of the experts of all ranks. It sends each row to the rank that has its expert,
/// and gets the result back.
at::Tensor run_on_owners(const Experts& module, const Pass& pass, const at::Tensor& rows, const at::Tensor& weights,
                         const at::Tensor& ends) {
  Collectives& group = *pass.ep_group();
  const std::int64_t ranks = group.size(), own = module.router.experts / ranks;
  // Its axes are the sending rank, the receiving rank, and the expert there.
  const at::Tensor counts = all_gather(group, ends)
                                .cpu()
                                .to(at::kLong)
                                .diff(1, 1, at::zeros({ranks, 1}, at::kLong))
                                .view({ranks, ranks, own});
  const auto totals = [](const at::Tensor& by_expert) {
    const at::Tensor sums = by_expert.sum(1);
    return std::vector(sums.const_data_ptr<std::int64_t>(), sums.const_data_ptr<std::int64_t>() + sums.numel());
  };
  const at::Tensor arriving = counts.select(1, group.rank());
  const RowCounts there{totals(counts[group.rank()]), totals(arriving)};
  const at::Tensor experts = at::arange(own, at::kLong).repeat({ranks}).repeat_interleave(arriving.flatten());
  const Dispatch local(experts.unsqueeze(1).to(rows.device()), own);
  const at::Tensor own_rows = local.spread(all_to_all(group, rows, there));
  const at::Tensor own_weights = local.sorted(all_to_all(group, weights, there));
  return all_to_all(group, local.combine(run_sorted(module, pass, own_rows, own_weights, local.ends())),
                    there.reversed());
}

}  // namespace

at::Tensor Experts::forward(const Pass& pass, const Recomputable& x) const {
  const at::Tensor scores = router.scores(pass, x), choices = pass.route(*this, router.choose(pass, scores));
  const Dispatch dispatch(choices, router.experts);
  const at::Tensor weights = dispatch.sorted(router.weights(scores, choices, pass.balanced_rows(*this)));
  const auto rows_again = [dispatch, saved = x.saved()] { return dispatch.spread(saved()); };
  at::Tensor y = dispatch.combine(
      is_divided ? run_on_owners(*this, pass, dispatch.spread(x.value), weights, dispatch.ends())
                 : run_sorted(*this, pass, {dispatch.spread(x.value), rows_again}, weights, dispatch.ends()));
  if (!shared.input.exists()) return y;
  const at::Tensor common = pass.linear(shared_output, shared.forward(pass, x));
  return y.add(shared_gate.exists() ? common.mul(activate(Activation::sigmoid, pass.linear(shared_gate, x))) : common);
}

Footprint Experts::footprint(Recompute recompute) const {
  const Footprint common = shared.footprint(recompute);
  // The indices of each copy take about as much as ten values.
  return {.saved = router.top_k * (3 * units + 10 + (is_divided ? width : 0)) + router.experts + common.saved +
                   (shared_gate.exists() ? width : 0),
          .working = std::max(common.working, router.top_k * 2 * (units + width))};
}

}  // namespace troupe
