#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include <troupe/models/tape.hpp>

namespace troupe {

namespace autograd = torch::autograd;

at::Tensor Tape::run(bool record, std::vector<at::Tensor> inputs, const Op& op) {
  if (!record) return op(inputs);
  const at::AutoGradMode gradients(true);
  for (at::Tensor& input : inputs) input = input.detach().requires_grad_();
  inputs_ = std::move(inputs);
  const at::Tensor output = op(inputs_);
  TORCH_CHECK(output.grad_fn() && output.output_nr() == 0, "Tape needs the first result of a differentiable op");
  root_ = output.grad_fn();
  return output.detach();
}

std::vector<at::Tensor> Tape::backward(const at::Tensor& doutput) {
  const Tape ended = std::exchange(*this, {});
  autograd::edge_list wanted;
  for (const at::Tensor& input : ended.inputs_) wanted.push_back(autograd::impl::gradient_edge(input));
  return autograd::Engine::get_default_engine().execute({{ended.root_, 0}}, {doutput}, /*keep_graph=*/false,
                                                        /*create_graph=*/false, /*accumulate_grad=*/false, wanted);
}

void Tape::drop_input() { inputs_.front().storage().set_data_ptr_noswap({nullptr, inputs_.front().device()}); }

void Tape::restore_input(const at::Tensor& values) {
  const at::Tensor& input = inputs_.front();
  TORCH_CHECK(values.storage().nbytes() == input.storage().nbytes() && values.strides() == input.strides(),
              "Tape needs ", input.sizes(), " back, got ", values.sizes());
  input.storage().set_data_ptr_noswap(values.storage().set_data_ptr({nullptr, values.device()}));
}

}  // namespace troupe
