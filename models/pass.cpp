#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <troupe/models/over_ranks.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {

at::Tensor Pass::parameter(int index) const {
  const at::Tensor& value = context_->parameters.tensors()[index];
  if (spec().parameters[index].frozen || !adds_gradients_) return value;
  return on_gradient(value, [sums = context_->options.gradients, index](const at::Tensor& gradient) {
    (*sums)[index].add_(gradient);
  });
}

at::Tensor Pass::linear(Linear projection, const Recomputable& x, const at::Tensor& ends) const {
  const ManualGradient op({x.value});
  const auto project = [&](const at::Tensor& rows) {
    return context_->parameters.project(projection, rows, context_->options.with_adapters, ends);
  };
  const LinearHook& hook = context_->options.around_linear;
  return op.result(hook && !ends.defined() ? hook(projection.weight, 0, x.value, project) : project(x.value),
                   [context = context_, projection, saved = x.saved(), ends](const at::Tensor& dy) {
                     return Tensors{context->parameters.project_backward(projection, saved(), dy,
                                                                         *context->options.gradients, ends)};
                   });
}

at::Tensor Pass::route(const Experts& module, const at::Tensor& own) const {
  const at::Tensor rows = module.is_last ? input().outputs : at::Tensor();
  if (input().chosen.defined()) {
    const at::Tensor column = input().chosen.select(1, module.index);
    rows.defined() ? column.index_copy_(0, rows, own.to(at::kInt)) : column.copy_(own);
  }
  if (!input().replayed.defined()) return own;
  const at::Tensor column = input().replayed.select(1, module.index);
  const at::Tensor given = (rows.defined() ? column.index_select(0, rows) : column).to(at::kLong);
  return at::where(given.lt(module.router.experts), given, own);
}

RealRows Pass::balanced_rows(const Experts& module) const {
  RealRows rows = module.is_last ? input().real_outputs : input().real_rows;
  // Each tensor-parallel rank has the whole router, and their gradients are summed.
  rows.share *= context_->options.balance_weight / static_cast<double>(spec().routing.layers * spec().tp_rank.count);
  return rows;
}

at::Tensor Pass::look_up(int table, const at::Tensor& ids, std::int64_t frozen_id) const {
  const Parameters& parameters = context_->parameters;
  const std::int64_t rows = spec().parameters[table].rows();
  const bool is_whole = spec().tp_rank.count == 1;
  const at::Tensor inside = is_whole ? ids : ids.clamp(0, rows - 1);
  at::Tensor found = rows > 0 ? parameters.look_up(table, inside)
                              : at::zeros({ids.size(0), spec().width}, parameters.tensors()[table].options());
  if (!is_whole) found.masked_fill_(inside.ne(ids).unsqueeze(1), 0);
  return on_gradient(found, [=, sums = context_->options.gradients](const at::Tensor& gradient) {
    if (!(*sums)[table].defined() || rows == 0) return;
    const at::Tensor skipped = inside.ne(ids).logical_or_(ids.eq(frozen_id)).unsqueeze(1);
    (*sums)[table].index_add_(0, inside, gradient.to(at::kFloat).masked_fill(skipped, 0));
  });
}

at::Tensor Pass::copy_to_ranks(const at::Tensor& x) const {
  Collectives* group = context_->options.tp_group;
  if (group == nullptr) return x;
  return ManualGradient({x}).result(x, [group](const at::Tensor& dy) { return Tensors{all_reduce(*group, dy)}; });
}

at::Tensor Pass::sum_over_ranks(const at::Tensor& term) const {
  Collectives* group = context_->options.tp_group;
  if (group == nullptr) return term;
  if (has_cache() && term.is_cpu()) {
    // The order of an all-reduce depends on a value's place, and so on a sampler's batch.
    const Tensors terms = all_gather(*group, term).unbind();
    at::Tensor sum = terms.front().to(at::kFloat);
    for (const at::Tensor& other : std::span(terms).subspan(1)) sum.add_(other);
    return sum.to(term.scalar_type());
  }
  const ManualGradient op({term});
  return op.result(all_reduce(*group, term), [](const at::Tensor& dy) { return Tensors{dy}; });
}

Pass Pass::after_sum() const {
  Pass after = *this;
  after.adds_gradients_ = spec().tp_rank.index == 0;
  return after;
}

Pass Pass::keeping_all() const {
  Pass keeping = *this;
  keeping.recompute_ = {};
  return keeping;
}

Recomputable Pass::pointwise(TensorFunction function, Tensors inputs) const {
  at::Tensor value = function(inputs);
  if (!recompute_.norms) return value;
  return {std::move(value), std::bind_front(std::move(function), std::move(inputs))};
}

}  // namespace troupe
