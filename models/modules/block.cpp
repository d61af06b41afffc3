#include <troupe/models/pass.hpp>

namespace troupe {
namespace {

Recomputable run(const Module& module, const Pass& pass, const Recomputable& x) {
  return std::visit([&](const auto& one) { return Recomputable(one.forward(pass, x)); }, module);
}

bool is_recomputed(const Module& module, Recompute recompute) {
  return std::visit([&](const auto& one) { return one.is_recomputed(recompute); }, module);
}

/// Returns module(norm(x)), and keeps as much of that as the pass asks.
Recomputable inner_of(const Block& block, const Pass& pass, const Recomputable& x) {
  const Pass keeping = pass.keeping_all();
  if (pass.recompute().layer) {
    return checkpointed([&block, keeping](const Tensors& in) { return inner_of(block, keeping, in[0]).value; }, {x});
  }
  const Recomputable normed = pass.pointwise(
      [&block, pass](const Tensors& in) { return block.norm.forward(pass, in[0]); }, {pass.copy_to_ranks(x.value)});
  if (!is_recomputed(block.module, pass.recompute())) return run(block.module, pass, normed);
  return checkpointed([&block, keeping](const Tensors& in) { return run(block.module, keeping, in[0]).value; },
                      {normed});
}

Recomputable select(const Recomputable& x, const at::Tensor& rows) {
  if (!rows.defined()) return x;
  return {x.value.index_select(0, rows), [saved = x.saved(), rows] { return saved().index_select(0, rows); }};
}

}  // namespace

at::Tensor Block::forward(const Pass& pass, const Recomputable& x, const at::Tensor& rows) const {
  Recomputable inner = select(inner_of(*this, pass, x), rows);
  at::Tensor residual = select(x, rows).value;
  if (output.exists() && !post_norm.exists() && scale == 1 && pass.add_linear(residual, output, inner.value))
    return residual;
  at::Tensor y = pass.sum_over_ranks(output.exists() ? pass.linear(output, inner) : inner.value);
  inner = at::Tensor();
  if (post_norm.exists()) y = post_norm.forward(pass.after_sum(), y);
  if (scale != 1) y = y.mul(scale);
  return y.add_(residual);
}

std::vector<int> Block::parameters() const {
  std::vector<int> all = std::visit([](const auto& one) { return one.parameters(); }, module);
  all.insert(all.begin(), {norm.weight, norm.bias});
  all.insert(all.end(), {output.weight, output.bias, post_norm.weight, post_norm.bias});
  return all;
}

Footprint Block::footprint(std::int64_t width, Recompute recompute) const {
  Footprint all = std::visit([&](const auto& one) { return one.footprint(recompute); }, module);
  if (is_recomputed(module, recompute)) all.saved = 0;
  all.saved += width * (1 + (recompute.norms ? 0 : 1) + (post_norm.exists() ? 1 : 0));
  all.working += 2 * width;
  return all;
}

at::Tensor Layer::forward(const Pass& pass, const at::Tensor& x, const at::Tensor& rows) const {
  Recomputable y = x;
  for (const Block& block : blocks) {
    const at::Tensor own_rows = &block == &blocks.front() ? rows : at::Tensor();
    if (pass.recompute().layer && &block != &blocks.back()) {
      const Pass keeping = pass.keeping_all();
      y = checkpointed(
          [&block, keeping, own_rows](const Tensors& in) { return block.forward(keeping, in[0], own_rows); }, {y});
    } else {
      y = block.forward(pass, y, own_rows);
    }
  }
  return y.value;
}

}  // namespace troupe
