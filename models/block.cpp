#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/zeros.h>

#include <troupe/models/block.hpp>

namespace troupe {
namespace {

at::Tensor activate(ModelSpec::Activation activation, const at::Tensor& x) {
  if (activation == ModelSpec::Activation::swiglu) return swiglu(x);
  return at::gelu(x, activation == ModelSpec::Activation::gelu_tanh ? "tanh" : "none");
}

at::Tensor join_heads(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values) {
  return at::cat({queries.view({values.size(0), -1}), keys.view({values.size(0), -1}), values}, 1);
}

}  // namespace

at::Tensor PassContext::sum_parts(const at::Tensor& term) const {
  if (options.parts == nullptr) return term;
  const auto sum = std::make_shared<at::Tensor>(term.to(at::kFloat).contiguous());
  options.parts->wait(options.parts->start_sum({sum->data_ptr<float>(), static_cast<std::size_t>(sum->numel())}, sum));
  return sum->to(term.scalar_type());
}

at::Tensor NormUse::forward(const PassContext& pass, Affine norm, const at::Tensor& x, bool record) {
  parameters_ = {norm.weight};
  if (norm.bias != no_parameter) parameters_.push_back(norm.bias);
  std::vector<at::Tensor> inputs{x};
  for (const int parameter : parameters_) inputs.push_back(pass.parameters.tensors()[parameter]);
  return tape_.run(record, std::move(inputs), [&spec = pass.parameters.spec()](const std::vector<at::Tensor>& in) {
    if (spec.norm == ModelSpec::Norm::rms) return troupe::rms_norm(in[0], in[1], spec.norm_epsilon);
    return at::layer_norm(in[0], {in[0].size(1)}, in[1], in[2], spec.norm_epsilon);
  });
}

at::Tensor NormUse::backward(const PassContext& pass, const at::Tensor& dy) {
  const std::vector<at::Tensor> gradients = tape_.backward(dy);
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (const at::Tensor& sum = (*pass.options.gradients)[parameters_[i]]; sum.defined()) sum.add_(gradients[1 + i]);
  }
  return gradients.front();
}

Block::Block(const PassContext& pass, std::size_t layer, Kind kind, at::Tensor outputs)
    : pass_(pass),
      layer_(pass.parameters.spec().layers[layer]),
      index_(layer),
      attends_(kind == Kind::attention),
      norm_spec_(attends_ ? layer_.attention_norm : layer_.mlp_norm),
      in_(attends_ ? layer_.qkv : layer_.mlp_in),
      out_(attends_ ? layer_.attention_out : layer_.mlp_out),
      outputs_(std::move(outputs)) {}

at::Tensor Block::forward(const at::Tensor& x, bool keep, Recompute recompute) {
  const bool keeps_norm = keep && !recompute.norms,
             keeps_core = keep && !(attends_ ? recompute.attention : recompute.mlp);
  if (keep) input_ = x;
  normed_ = norm_.forward(pass_, norm_spec_, x, keeps_norm);
  run_core(keeps_core, recompute.norms);
  if (!keeps_norm) normed_.reset();
  const auto term = pass_.parameters.project(out_, select(inner_), pass_.options.with_adapters);
  if (!keeps_core) inner_.reset();
  return pass_.sum_parts(term).add_(select(x));
}

void Block::run_core(bool record, bool drop_norms) {
  const auto projected = pass_.parameters.project(in_, normed_, pass_.options.with_adapters);
  if (!attends_) {
    inner_ = core_.run(record, {projected},
                       [&](const auto& in) { return activate(pass_.parameters.spec().activation, in[0]); });
    return;
  }
  const bool drops = record && drop_norms && layer_.has_head_norms();
  inner_ = core_.run(record, {prepare_heads(projected, record && !drops)},
                     [&](const auto& in) { return pass_.attend(index_, in[0]); });
  if (!drops) return;
  projected_ = projected;
  core_.drop_input();
}

at::Tensor Block::backward(const at::Tensor& dy) {
  const Parameters& parameters = pass_.parameters;
  const GradientSums& gradients = *pass_.options.gradients;
  if (!normed_.defined()) normed_ = norm_.forward(pass_, norm_spec_, input_, /*record=*/true);
  if (!inner_.defined()) run_core(/*record=*/true, /*drop_norms=*/false);
  if (projected_.defined()) core_.restore_input(prepare_heads(std::exchange(projected_, {}), /*record=*/true));
  const std::int64_t rows = std::exchange(input_, {}).size(0);

  auto dx = unselect(parameters.project_backward(out_, select(std::exchange(inner_, {})), dy, gradients), rows);
  dx = core_.backward(dx).front();
  if (attends_) dx = heads_backward(dx);
  dx = parameters.project_backward(in_, std::exchange(normed_, {}), dx, gradients);
  return pass_.sum_parts(norm_.backward(pass_, dx)).add_(unselect(dy, rows));
}

std::array<at::Tensor, 3> Block::split_for_norms(const at::Tensor& qkv) const {
  const auto [heads, kv_heads, head_dim] = pass_.parameters.spec().attention;
  const auto parts = qkv.split_with_sizes({heads * head_dim, kv_heads * head_dim, kv_heads * head_dim}, 1);
  return {parts[0].reshape({-1, head_dim}), parts[1].reshape({-1, head_dim}), parts[2]};
}

at::Tensor Block::prepare_heads(const at::Tensor& qkv, bool record) {
  at::Tensor normed = qkv;
  if (layer_.has_head_norms()) {
    const auto [queries, keys, values] = split_for_norms(qkv);
    normed = join_heads(query_norm_.forward(pass_, layer_.query_norm, queries, record),
                        key_norm_.forward(pass_, layer_.key_norm, keys, record), values);
  }
  const auto& [cos, sin] = pass_.angles;
  return cos.defined() && layer_.rotates ? rope(normed, cos, sin, pass_.parameters.spec().attention) : normed;
}

at::Tensor Block::heads_backward(const at::Tensor& dqkv) {
  const auto& [cos, sin] = pass_.angles;
  // A rotation's transpose turns the other way.
  auto dnormed = cos.defined() && layer_.rotates ? rope(dqkv, cos, sin.neg(), pass_.parameters.spec().attention) : dqkv;
  if (!layer_.has_head_norms()) return dnormed;
  const auto [dqueries, dkeys, dvalues] = split_for_norms(dnormed);
  return join_heads(query_norm_.backward(pass_, dqueries), key_norm_.backward(pass_, dkeys), dvalues);
}

at::Tensor Block::select(const at::Tensor& x) const { return outputs_.defined() ? x.index_select(0, outputs_) : x; }

at::Tensor Block::unselect(const at::Tensor& dy, std::int64_t rows) const {
  return outputs_.defined() ? at::zeros({rows, dy.size(1)}, dy.options()).index_add_(0, outputs_, dy) : dy;
}

}  // namespace troupe
