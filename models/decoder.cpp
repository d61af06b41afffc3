#include <ATen/ops/full.h>

#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/models/decoder.hpp>

namespace troupe {
namespace {

void call(const auto& hook, auto... arguments) {
  if (hook) hook(arguments...);
}

}  // namespace

at::Tensor indices_on(at::Device device, std::span<const std::int64_t> values) {
  return gpu::upload(std::as_bytes(values), at::kLong, device);
}

at::Tensor blank_routes(const RoutingSpec& routing, std::int64_t rows, at::Device device) {
  if (routing.layers == 0) return {};
  return at::full({rows, routing.layers, routing.top_k}, no_expert, at::dtype(at::kInt).device(device));
}

std::vector<std::uint16_t> routes_on_host(const at::Tensor& routes) {
  if (!routes.defined()) return {};
  const at::Tensor on_host = routes.cpu();
  return {on_host.const_data_ptr<std::int32_t>(), on_host.const_data_ptr<std::int32_t>() + on_host.numel()};
}

Decoder::Decoder(const Parameters& parameters, const DeviceInput& input, Sequences& sequences,
                 const PassOptions& options)
    : context_{parameters, options, input, sequences} {
  for (std::size_t i = 0; i < input.rope_frequencies.size(); ++i)
    context_.angles.push_back(rope_angles(parameters.spec().ropes[i], input.rope_frequencies[i], input.positions));
}

at::Tensor Decoder::run_stage(std::size_t stage, const Tensors& inputs) const {
  const Pass pass(context_);
  const ModelSpec& spec = pass.spec();
  if (stage == 0) return spec.embedding.forward(pass);
  if (stage > spec.layers.size()) return spec.final_norm.forward(pass, pass.copy_to_ranks(inputs[0]));
  // After the last layer's first block no row looks at another, so only the outputs go on.
  const at::Tensor rows = stage == spec.layers.size() ? context_.input.outputs : at::Tensor();
  return spec.layers[stage - 1].forward(pass, inputs[0], rows);
}

at::Tensor Decoder::forward() {
  const c10::NoGradGuard only_in_graphs;
  const PassOptions& options = context_.options;
  const bool trains = options.gradients != nullptr;
  const std::size_t last = context_.parameters.spec().layers.size() + 1;
  Tensors x;
  for (std::size_t stage = 0;; ++stage) {
    call(options.enter, stage, trains && stage == last);
    const auto run = std::bind_front(&Decoder::run_stage, this, stage);
    x = {trains ? graphs_.emplace_back().record(run, x) : run(x)};
    if (stage == last) return x[0];
    if (stage > 0) call(options.between_layers);
    call(options.leave, stage, false);
  }
}

void Decoder::finish(at::Tensor dhidden) {
  const PassOptions& options = context_.options;
  const std::size_t last = context_.parameters.spec().layers.size() + 1;
  if (options.gradients == nullptr) return call(options.leave, last, false);
  Tensors dx{std::move(dhidden)};
  for (std::size_t stage = last + 1; stage-- > 0;) {
    if (stage < last) call(options.enter, stage, true);
    if (stage < last && stage > 0) call(options.between_layers);
    dx = graphs_[stage].backward(dx[0]);
    call(options.leave, stage, true);
  }
}

}  // namespace troupe
