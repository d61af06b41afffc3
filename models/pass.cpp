#include <ATen/ops/zeros.h>

#include <troupe/models/pass.hpp>

namespace troupe {
namespace {

at::Tensor all_reduce(Collectives& group, const at::Tensor& term) {
  const auto sum = std::make_shared<at::Tensor>(term.to(at::kFloat).contiguous());
  group.wait(group.start_sum({sum->data_ptr<float>(), static_cast<std::size_t>(sum->numel())}, sum));
  return sum->to(term.scalar_type());
}

}  // namespace

at::Tensor Pass::parameter(int index) const {
  const at::Tensor& value = context_->parameters.tensors()[index];
  if (spec().parameters[index].frozen || !adds_gradients_) return value;
  return on_gradient(value, [sums = context_->options.gradients, index](const at::Tensor& gradient) {
    (*sums)[index].add_(gradient);
  });
}

at::Tensor Pass::linear(Linear projection, const Recomputable& x) const {
  const ManualGradient op({x.value});
  return op.result(
      context_->parameters.project(projection, x.value, context_->options.with_adapters),
      [context = context_, projection, saved = x.saved()](const at::Tensor& dy) {
        return Tensors{context->parameters.project_backward(projection, saved(), dy, *context->options.gradients)};
      });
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

Recomputable Pass::normed(TensorFunction function, Tensors inputs) const {
  at::Tensor value = function(inputs);
  if (!recompute_.norms) return value;
  return {std::move(value), std::bind_front(std::move(function), std::move(inputs))};
}

}  // namespace troupe
