#pragma once

#include <torch/csrc/autograd/custom_function.h>

/// For the files that define an op's backward pass. This header takes several seconds to compile.
namespace troupe {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// rope() from a kernel, Rotate(x, cos, sin, heads to turn, direction).
template <auto Rotate>
struct Rope : torch::autograd::Function<Rope<Rotate>> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& qkv, const at::Tensor& cos,
                            const at::Tensor& sin, std::int64_t heads) {
    context->save_for_backward({cos, sin});
    context->saved_data["heads"] = heads;
    return Rotate(qkv, cos, sin, heads, 1);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto saved = context->get_saved_variables();
    return {Rotate(grads[0].contiguous(), saved[0], saved[1], context->saved_data["heads"].toInt(), -1), {}, {}, {}};
  }
};

}  // namespace troupe
