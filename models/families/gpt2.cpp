#include <troupe/models/families/family.hpp>

namespace troupe {

ModelSpec read_gpt2(const ConfigReader& config) {
  ModelSpec spec;
  spec.prefixes = {"transformer."};
  spec.vocabulary = config.size("vocab_size");
  spec.width = config.size("n_embd");
  spec.context = config.size("n_positions", 1024);
  spec.initial_std = config.number("initializer_range", 0.02);
  const double epsilon = config.number("layer_norm_epsilon", 1e-5);
  const auto heads = config.size("n_head");
  if (spec.width % heads != 0) config.refuse("n_head", "a divisor of n_embd");

  const std::string activation = config.text("activation_function", "gelu_new");
  if (activation != "gelu_new" && activation != "gelu_pytorch_tanh" && activation != "gelu") {
    config.refuse("activation_function", R"("gelu_new", "gelu_pytorch_tanh" or "gelu")");
  }
  if (!config.flag("scale_attn_weights", true)) config.refuse("scale_attn_weights", "true");
  if (config.flag("scale_attn_by_inverse_layer_idx", false)) config.refuse("scale_attn_by_inverse_layer_idx", "false");

  using Kind = ParameterSpec::Kind;
  const std::int64_t width = spec.width, units = config.size("n_inner", 4 * width);
  const auto norm = [&](const std::string& module) {
    return Norm{add_tensor(spec, Kind::scale, module + ".weight", {width}, Split::none),
                add_tensor(spec, Kind::bias, module + ".bias", {width}, Split::none), epsilon};
  };
  const auto conv1d = [&](const Outputs& outputs, std::int64_t inputs, Split split) {
    return add_linear(spec, {outputs}, inputs, split, /*bias=*/true, /*input_major=*/true);
  };
  add_vocabulary(spec, "transformer.wte", config.flag("tie_word_embeddings", true));
  spec.embedding.positions =
      add_tensor(spec, Kind::table, "transformer.wpe.weight", {spec.context}, Split::none, {width});
  const auto layers = config.layers("n_layer");
  for (std::int64_t i = 0; i < layers; ++i) {
    const auto name = [&](std::string_view module) { return fmt::format("transformer.h.{}.{}", i, module); };
    const Block attention{
        .norm = norm(name("ln_1")),
        .module = Attention{.input = conv1d({name("attn.c_attn"), {width, width, width}}, width, Split::outputs),
                            .shape = {heads, heads, width / heads}},
        .output = conv1d({name("attn.c_proj"), {width}}, width, Split::inputs)};
    const Block mlp{.norm = norm(name("ln_2")),
                    .module = Mlp{.input = conv1d({name("mlp.c_fc"), {units}}, width, Split::outputs),
                                  .units = units,
                                  .activation = activation == "gelu" ? Activation::gelu : Activation::gelu_tanh,
                                  .gated = false},
                    .output = conv1d({name("mlp.c_proj"), {width}}, units, Split::inputs)};
    spec.layers.push_back({{attention, mlp}});
  }
  spec.final_norm = norm("transformer.ln_f");
  return spec;
}

}  // namespace troupe
