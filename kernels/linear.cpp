#include <troupe/kernels/matmul.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

at::Tensor product(const at::Tensor& left, const at::Tensor& right) {
  auto out = at::empty({left.size(0), right.size(1)}, left.options());
  matmul_into(out, left, right);
  return out;
}

struct Linear : torch::autograd::Function<Linear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight, bool input_major) {
    context->save_for_backward({x, weight});
    context->saved_data["input_major"] = input_major;
    return product(x, input_major ? weight : weight.t());
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto saved = context->get_saved_variables();
    const at::Tensor &x = saved[0], &weight = saved[1], &dy = grads[0];
    const bool input_major = context->saved_data["input_major"].toBool();
    const WeightGradient dweight(weight);
    if (input_major) {
      matmul_into(dweight.sum, x.t(), dy, /*accumulate=*/true);
    } else {
      matmul_into(dweight.sum, dy.t(), x, /*accumulate=*/true);
    }
    return {product(dy, input_major ? weight.t() : weight), dweight.returned, {}};
  }
};

struct Embed : torch::autograd::Function<Embed> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& table, const at::Tensor& ids,
                            std::int64_t frozen) {
    context->save_for_backward({table, ids, ids.eq(frozen)});
    return table.index_select(0, ids);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto saved = context->get_saved_variables();
    const WeightGradient dtable(saved[0]);
    dtable.sum.index_add_(0, saved[1], grads[0].masked_fill(saved[2].unsqueeze(1), 0));
    return {dtable.returned, {}, {}};
  }
};

}  // namespace

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, bool input_major) {
  return Linear::apply(x, weight, input_major);
}

at::Tensor embed(const at::Tensor& table, const at::Tensor& ids, std::int64_t frozen) {
  return Embed::apply(table, ids, frozen);
}

}  // namespace troupe
