#include <troupe/models/families/mixture.hpp>

namespace troupe {
namespace {

using Kind = ParameterSpec::Kind;

DeltaShape read_delta_shape(const ConfigReader& config) {
  const DeltaShape shape{config.size("linear_num_key_heads", 16), config.size("linear_num_value_heads", 32),
                         config.size("linear_key_head_dim", 128), config.size("linear_value_head_dim", 128),
                         config.size("linear_conv_kernel_dim", 4)};
  if (shape.value_heads % shape.key_heads != 0) {
    config.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads");
  }
  if (shape.taps > DeltaShape::max_taps)
    config.refuse("linear_conv_kernel_dim", fmt::format("at most {}", DeltaShape::max_taps));
  if (shape.qkv_width() > max_model_size || shape.matrix_values() > max_model_size * 16) {
    config.refuse("linear_num_value_heads", "fewer or smaller heads");
  }
  return shape;
}

Mixture read_mixture(const ConfigReader& config) {
  return {.router = read_router(config, "num_experts", 256, 8),
          .units = config.size("moe_intermediate_size", 512),
          .shared_units = config.size("shared_expert_intermediate_size", 512),
          .has_shared_gate = true,
          .shared_name = "shared_expert"};
}

Block gated_delta(LlamaBuilder& model, std::int64_t layer, DeltaShape shape) {
  ModelSpec& spec = model.spec;
  const auto own = [&](const char* module) { return model.name(layer, std::string("linear_attn.") + module); };
  const std::int64_t heads = shape.value_heads, values = shape.value_width();
  const std::vector qkv{shape.key_width(), shape.key_width(), values};
  const std::vector<Outputs> inputs{{own("in_proj_qkv"), qkv},
                                    {own("in_proj_z"), {values}},
                                    {own("in_proj_b"), {heads}},
                                    {own("in_proj_a"), {heads}}};
  const Norm norm = model.norm(model.name(layer, "input_layernorm"));
  const GatedDelta delta{
      .input = add_linear(spec, inputs, spec.width, Split::outputs, /*bias=*/false),
      .shape = shape,
      .filter = add_tensor(spec, Kind::filter, own("conv1d.weight"), qkv, Split::outputs, {1, shape.taps}),
      .log_rate = add_tensor(spec, Kind::log_rate, own("A_log"), {heads}, Split::outputs),
      .step_bias = add_tensor(spec, Kind::scale, own("dt_bias"), {heads}, Split::outputs),
      // This is the one norm that adds nothing to its weight.
      .norm = {.weight = add_tensor(spec, Kind::scale, own("norm.weight"), {shape.value_dim}, Split::none),
               .epsilon = norm.epsilon}};
  return {norm, delta, add_linear(spec, {{own("out_proj"), {spec.width}}}, values, Split::inputs, /*bias=*/false)};
}

}  // namespace

ModelSpec read_qwen3_5(const ConfigReader& whole) {
  const std::string family = whole.text("model_type", "");
  const bool has_vision = !family.ends_with("_text"), has_experts = family.starts_with("qwen3_5_moe");
  const ConfigReader config = has_vision ? whole.language_model() : whole;
  const bool bias = config.flag("attention_bias", false);
  std::vector<std::string> prefixes{"model.", "model.language_model."};
  if (has_vision) std::ranges::reverse(prefixes);
  // For text, the three axes of its RoPE all hold the token's position, which makes it the plain one.
  LlamaBuilder model(config, {.qkv_bias = bias,
                              .out_bias = bias,
                              .head_norms = true,
                              .gated_attention = true,
                              .norm_offset = 1,
                              .prefixes = prefixes,
                              .vocabulary = 248320,
                              .heads = 16,
                              .head_dim = 256,
                              .kv_heads = has_experts ? 2 : 4,
                              .context = 32768,
                              .rope = {.share = 0.25},
                              .is_tied_outside = whole.flag("tie_word_embeddings", false)});
  const DeltaShape shape = read_delta_shape(config);
  const auto interval = config.size("full_attention_interval", 4);
  const auto listed = config.has("layer_types")
                          ? config.per_layer("layer_types", model.layers(), "full_attention", "linear_attention")
                          : std::vector<bool>();
  for (std::int64_t i = 0; i < model.layers(); ++i) {
    const bool attends = listed.empty() ? (i + 1) % interval == 0 : listed[i];
    model.spec.layers.push_back({{attends ? model.attention(i) : gated_delta(model, i, shape),
                                  has_experts ? add_experts(model, i, read_mixture(config)) : model.mlp(i)}});
  }
  return model.finish();
}

}  // namespace troupe
