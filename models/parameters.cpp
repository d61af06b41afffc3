#include <numeric>

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>

#include <troupe/kernels/experts/experts.hpp>
#include <troupe/kernels/matmul/matmul.hpp>
#include <troupe/models/parameters.hpp>

namespace troupe {
namespace {

at::Tensor times(const at::Tensor& x, const at::Tensor& matrices, const at::Tensor& ends) {
  return ends.defined() ? grouped_product(x, matrices, ends) : product(x, matrices);
}

}  // namespace

Parameters::Parameters(ModelSpec spec, at::Device device)
    : packed_(spec.parameters.size()), spec_(std::move(spec)), device_(device), tensors_(packed_.size()) {}

void Parameters::adopt(const Parameters& other) {
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    if (other.tensors_[i].defined()) tensors_[i] = other.tensors_[i];
    if (other.packed_[i]) packed_[i] = other.packed_[i];
  }
}

at::Tensor Parameters::look_up(int table, const at::Tensor& ids) const {
  const auto& packed = packed_[table];
  return packed ? packed->rows(ids) : tensors_[table].index_select(0, ids);
}

at::Tensor Parameters::by_output(int matrix, const at::Tensor& tensor) const {
  const ParameterSpec& spec = spec_.parameters[matrix];
  if (spec.experts > 0) return tensor.unflatten(0, {spec.experts, spec.rows() / spec.experts});
  return spec.input_major ? tensor.t() : tensor;
}

at::Tensor Parameters::multiply(int matrix, const at::Tensor& x, const at::Tensor& ends) const {
  const auto& packed = packed_[matrix];
  return packed ? packed->multiply(x, ends) : times(x, by_output(matrix, tensors_[matrix]).mT(), ends);
}

bool Parameters::adds_bias(Linear projection) const {
  const bool is_term = spec_.parameters[projection.weight].is_split() && projection.bias != no_parameter &&
                       !spec_.parameters[projection.bias].is_split();
  return projection.bias != no_parameter && (!is_term || spec_.tp_rank.index == 0);
}

at::Tensor Parameters::outputs_of(int matrix, const Adapter& adapter, const at::Tensor& y) const {
  const auto sections = spec_.parameters[matrix].sections.begin();
  const ParameterSpec& up = spec_.parameters[adapter.up];
  return y.narrow(1, std::reduce(sections, sections + adapter.section), up.rows() / up.matrices());
}

at::Tensor Parameters::project(Linear projection, const at::Tensor& x, bool with_adapters,
                               const at::Tensor& ends) const {
  // cuBLAS adds the bias as it writes the product, which spares a launch and a pass.
  const bool is_fused = adds_bias(projection) && !x.is_cpu() && tensors_[projection.bias].dtype() == x.dtype();
  auto y = is_fused
               ? at::addmm(tensors_[projection.bias], x, by_output(projection.weight, tensors_[projection.weight]).t())
               : multiply(projection.weight, x, ends);
  if (adds_bias(projection) && !is_fused) y.add_(tensors_[projection.bias]);
  if (!with_adapters) return y;
  for (const Adapter& adapter : spec_.parameters[projection.weight].adapters) {
    const auto low = multiply(adapter.down, x, ends).mul_(spec_.adapter_scale);
    outputs_of(projection.weight, adapter, y).add_(multiply(adapter.up, low, ends));
  }
  return y;
}

bool Parameters::add_projection(const at::Tensor& sum, Linear projection, const at::Tensor& x) const {
  if (x.is_cpu() || projection.bias != no_parameter || !spec_.parameters[projection.weight].adapters.empty())
    return false;
  matmul_into(sum, x, by_output(projection.weight, tensors_[projection.weight]).t(), /*accumulate=*/true);
  return true;
}

at::Tensor Parameters::logits(const at::Tensor& hidden) const {
  if (packed_[spec_.output]) return multiply(spec_.output, hidden);
  auto wide = at::empty({hidden.size(0), tensors_[spec_.output].size(0)}, hidden.options().dtype(at::kFloat));
  matmul_into(wide, hidden, tensors_[spec_.output].t());
  return wide;
}

at::Tensor Parameters::project_backward(Linear projection, const at::Tensor& x, const at::Tensor& dy,
                                        const GradientSums& gradients, const at::Tensor& ends) const {
  const auto add_gradient = [&](int matrix, const at::Tensor& input, const at::Tensor& doutput) {
    if (!gradients[matrix].defined()) return;
    if (ends.defined()) return add_grouped_gradient(by_output(matrix, gradients[matrix]), doutput, input, ends);
    const bool input_major = spec_.parameters[matrix].input_major;
    matmul_into(gradients[matrix], (input_major ? input : doutput).t(), input_major ? doutput : input,
                /*accumulate=*/true);
  };
  const auto back_through = [&](int matrix, const at::Tensor& doutput) {
    return times(doutput, by_output(matrix, tensors_[matrix]), ends);
  };
  add_gradient(projection.weight, x, dy);
  if (adds_bias(projection) && gradients[projection.bias].defined()) {
    gradients[projection.bias].add_(dy.sum(0, /*keepdim=*/false, at::kFloat));
  }
  auto dx = back_through(projection.weight, dy);
  for (const Adapter& adapter : spec_.parameters[projection.weight].adapters) {
    const auto doutputs = outputs_of(projection.weight, adapter, dy);
    const auto dlow = back_through(adapter.up, doutputs).mul_(spec_.adapter_scale);
    add_gradient(adapter.up, multiply(adapter.down, x, ends).mul_(spec_.adapter_scale), doutputs);
    add_gradient(adapter.down, x, dlow);
    if (ends.defined()) {
      dx.add_(back_through(adapter.down, dlow));
    } else {
      matmul_into(dx, dlow, tensors_[adapter.down], /*accumulate=*/true);
    }
  }
  return dx;
}

}  // namespace troupe
