#include <troupe/models/families/llama.hpp>

namespace troupe {

LlamaBuilder::LlamaBuilder(const ConfigReader& config, LlamaVariant variant)
    : config_(config), variant_(std::move(variant)), layers_(config.layers("num_hidden_layers")) {
  spec.prefixes = variant_.prefixes;
  spec.vocabulary = config.size("vocab_size", variant_.vocabulary);
  spec.width = config.size("hidden_size");
  spec.context = config.size("max_position_embeddings", variant_.context);
  spec.initial_std = config.number("initializer_range", 0.02);
  const auto heads = config.size("num_attention_heads", variant_.heads);
  const auto usual_kv_heads = config.is_null("num_key_value_heads") ? heads : variant_.kv_heads.value_or(heads);
  heads_ = {heads, config.size("num_key_value_heads", usual_kv_heads),
            config.size("head_dim", variant_.head_dim.value_or(spec.width / heads))};
  if (heads % heads_.kv_heads != 0) config.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  if (heads_.head_dim == 0 || heads_.head_dim % 2 != 0) config.refuse("head_dim", "an even size for each head");
  if (heads * heads_.head_dim > max_model_size) {
    config.refuse("head_dim", fmt::format("at most {} for all heads together", max_model_size));
  }
  const std::string activation = variant_.uses_gelu ? "gelu_pytorch_tanh" : "silu";
  if (config.text(variant_.activation_key, activation) != activation) {
    config.refuse(variant_.activation_key, to_text(activation));
  }
  add_vocabulary(spec, spec.prefixes.front() + "embed_tokens",
                 config.flag("tie_word_embeddings", variant_.tied) || variant_.is_tied_outside);
  // transformers builds these families' embeddings with a padding index, whatever else that token is used for.
  spec.embedding.padding_token = config.token("pad_token_id", variant_.pad_token);
}

std::string LlamaBuilder::name(std::int64_t layer, std::string_view module) const {
  return fmt::format("{}layers.{}.{}", spec.prefixes.front(), layer, module);
}

Norm LlamaBuilder::norm(const std::string& module, std::optional<std::int64_t> size) {
  const auto kind = variant_.norm_offset == 0 ? ParameterSpec::Kind::scale : ParameterSpec::Kind::bias;
  return {.weight = add_tensor(spec, kind, module + ".weight", {size.value_or(spec.width)}, Split::none),
          .epsilon = config_.number("rms_norm_eps", variant_.norm_epsilon),
          .offset = variant_.norm_offset};
}

Block LlamaBuilder::attention(std::int64_t layer) {
  const auto own = [&](const char* module) { return name(layer, std::string("self_attn.") + module); };
  const auto head_norm = [&](const char* module) {
    return variant_.head_norms ? norm(own(module), heads_.head_dim) : Norm();
  };
  const std::int64_t queries = heads_.heads * heads_.head_dim, keys = heads_.kv_heads * heads_.head_dim;
  const std::vector<Outputs> qkv{{own("q_proj"), {(variant_.gated_attention ? 2 : 1) * queries}},
                                 {own("k_proj"), {keys}},
                                 {own("v_proj"), {keys}}};
  return {.norm = norm(name(layer, "input_layernorm")),
          .module = Attention{.input = add_linear(spec, qkv, spec.width, Split::outputs, variant_.qkv_bias),
                              .shape = heads_,
                              .query_norm = head_norm("q_norm"),
                              .key_norm = head_norm("k_norm"),
                              .rope = 0,
                              .gated = variant_.gated_attention},
          .output = add_linear(spec, {{own("o_proj"), {spec.width}}}, queries, Split::inputs, variant_.out_bias)};
}

std::pair<Mlp, Linear> LlamaBuilder::mlp_of(const std::string& module, std::int64_t units) {
  const std::vector<Outputs> gate_up{{module + ".gate_proj", {units}}, {module + ".up_proj", {units}}};
  return {{.input = add_linear(spec, gate_up, spec.width, Split::outputs, variant_.mlp_bias),
           .units = units,
           .activation = variant_.uses_gelu ? Activation::gelu_tanh : Activation::silu},
          add_linear(spec, {{module + ".down_proj", {spec.width}}}, units, Split::inputs, variant_.mlp_bias)};
}

Block LlamaBuilder::mlp(std::int64_t layer, std::string_view norm_name) {
  const Norm before = norm(name(layer, norm_name));
  const auto [module, output] = mlp_of(name(layer, "mlp"), config_.size("intermediate_size"));
  return {before, module, output};
}

ModelSpec LlamaBuilder::finish() {
  spec.final_norm = norm(spec.prefixes.front() + "norm");
  if (spec.ropes.empty()) spec.ropes = {read_rope(config_, heads_.head_dim, spec.context, variant_.rope)};
  return std::move(spec);
}

ModelSpec read_llama_variant(const ConfigReader& config, const LlamaVariant& variant) {
  LlamaBuilder model(config, variant);
  for (std::int64_t i = 0; i < model.layers(); ++i) model.spec.layers.push_back({{model.attention(i), model.mlp(i)}});
  return model.finish();
}

void read_windows(ModelSpec& spec, const ConfigReader& config, std::int64_t window,
                  const std::function<bool(std::int64_t layer)>& slides) {
  const bool listed = config.has("layer_types");
  const std::vector<bool> sliding =
      listed ? config.per_layer("layer_types", spec.layers.size(), "sliding_attention", "full_attention")
             : std::vector<bool>();
  if (window == no_window && std::ranges::any_of(sliding, [](bool one) { return one; })) {
    config.refuse("layer_types", R"("full_attention" for each layer, since no sliding window is set)");
  }
  for (std::int64_t i = 0; i < std::ssize(spec.layers); ++i) {
    if (listed ? sliding[i] : slides(i)) attention_of(spec, i).window = window;
  }
}

ModelSpec read_llama(const ConfigReader& config) {
  const bool bias = config.flag("attention_bias", false);
  return read_llama_variant(config, {.qkv_bias = bias, .out_bias = bias, .mlp_bias = config.flag("mlp_bias", false)});
}

}  // namespace troupe
