#include <ATen/Functions.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <troupe/models/decoder.hpp>
#include <troupe/models/rope.hpp>

namespace troupe {
namespace {

at::Tensor index_tensor(const std::vector<std::int64_t>& values, at::Device device) {
  return at::tensor(values, at::dtype(at::kLong).device(device));
}

at::Tensor normalize(const Weights& weights, Affine norm, const at::Tensor& x) {
  const ModelSpec& spec = weights.spec();
  const auto& tensors = weights.tensors();
  if (spec.norm == ModelSpec::Norm::rms) return troupe::rms_norm(x, tensors[norm.weight], spec.norm_epsilon);
  return at::layer_norm(x, {spec.width}, tensors[norm.weight], tensors[norm.bias], spec.norm_epsilon);
}

at::Tensor activate(ModelSpec::Activation activation, const at::Tensor& x) {
  if (activation == ModelSpec::Activation::swiglu) return swiglu(x);
  return at::gelu(x, activation == ModelSpec::Activation::gelu_tanh ? "tanh" : "none");
}

}  // namespace

std::vector<std::size_t> parameter_stages(const ModelSpec& spec) {
  std::vector<std::size_t> stages(spec.parameters.size());
  const auto set = [&](std::initializer_list<Affine> used, std::size_t stage) {
    for (const Affine affine : used) {
      for (const int parameter : {affine.weight, affine.bias}) {
        if (parameter != no_parameter) stages[parameter] = stage;
      }
    }
  };
  // From the end, so that a tied parameter keeps its first use.
  set({spec.final_norm, {spec.output}}, spec.layers.size() + 1);
  for (std::size_t stage = spec.layers.size(); stage > 0; --stage) {
    const auto& [attention_norm, qkv, attention_out, mlp_norm, mlp_in, mlp_out] = spec.layers[stage - 1];
    set({attention_norm, qkv, attention_out, mlp_norm, mlp_in, mlp_out}, stage);
  }
  set({{spec.embedding}, {spec.learned_positions}}, 0);
  return stages;
}

at::Tensor run_decoder(const Weights& weights, const DecoderInput& input, const Attend& attend,
                       const LayerHook& between_layers, const StageHook& stage_done) {
  const ModelSpec& spec = weights.spec();
  const auto positions = index_tensor(input.positions, weights.device());
  const bool rotary = spec.learned_positions == no_parameter;
  const RopeAngles angles = rotary ? rope_angles(spec.rope, spec.attention.head_dim, positions) : RopeAngles{};

  auto x = weights.look_up(spec.embedding, index_tensor(input.tokens, weights.device()));
  if (!rotary) x = x.add(weights.look_up(spec.learned_positions, positions));
  for (std::size_t i = 0; i < spec.layers.size(); ++i) {
    const LayerSpec& layer = spec.layers[i];
    auto qkv = weights.project(layer.qkv, normalize(weights, layer.attention_norm, x));
    if (rotary) qkv = rope(qkv, angles.cos, angles.sin, spec.attention);
    auto attended = attend(i, qkv);
    if (i + 1 == spec.layers.size()) {
      // From here on no row looks at another.
      const auto outputs = index_tensor(input.outputs, weights.device());
      attended = attended.index_select(0, outputs);
      x = x.index_select(0, outputs);
    }
    x = weights.project(layer.attention_out, attended).add_(x);
    const auto inner = activate(spec.activation, weights.project(layer.mlp_in, normalize(weights, layer.mlp_norm, x)));
    x = weights.project(layer.mlp_out, inner).add_(x);
    // Autograd runs later nodes first, so by the time that it comes to x it has finished the layers after this one.
    if (stage_done) x.register_hook([stage_done, i](const at::Tensor&) { stage_done(i + 2); });
    if (!between_layers) continue;
    between_layers();
    if (x.requires_grad()) x.register_hook([between_layers](const at::Tensor&) { between_layers(); });
  }
  return normalize(weights, spec.final_norm, x);
}

TokenScores score_tokens(const Weights& weights, const DecoderInput& input, std::span<const PromptTree> trees,
                         const std::vector<std::int64_t>& targets, double temperature, const RowLoss& loss,
                         const LayerHook& between_layers, const StageHook& stage_done) {
  const c10::AutoGradMode gradients(loss != nullptr);
  const ModelSpec& spec = weights.spec();
  const auto attend = [&](std::size_t, const at::Tensor& qkv) { return tree_attention(qkv, trees, spec.attention); };
  return linear_cross_entropy(run_decoder(weights, input, attend, between_layers, stage_done),
                              weights.tensors()[spec.output], index_tensor(targets, weights.device()), temperature,
                              loss);
}

KvCache::KvCache(const ModelSpec& spec, std::int64_t pages, at::Device device) {
  const HeadShape& shape = spec.attention;
  // A page's layers lie together, so that a short run touches only the front of the memory.
  const auto all = at::empty({pages, std::ssize(spec.layers), 2, shape.kv_heads, page_tokens * shape.head_dim},
                             at::dtype(at::kFloat).device(device));
  for (const at::Tensor& layer : all.unbind(1)) {
    layers_.push_back({layer.select(1, 0).unflatten(2, {shape.head_dim, page_tokens}),
                       layer.select(1, 1).unflatten(2, {page_tokens, shape.head_dim})});
  }
}

at::Tensor KvCache::extend(const Weights& weights, const DecoderInput& input, const PagedBatch& batch,
                           const LayerHook& between_layers) {
  const c10::InferenceMode no_gradients;
  const ModelSpec& spec = weights.spec();
  const auto attend = [&](std::size_t layer, const at::Tensor& qkv) {
    return paged_attention(qkv, layers_[layer], batch, spec.attention);
  };
  return weights.project({spec.output}, run_decoder(weights, input, attend, between_layers)).cpu();
}

}  // namespace troupe
