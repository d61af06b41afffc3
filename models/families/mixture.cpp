#include <troupe/models/families/mixture.hpp>

namespace troupe {
namespace {

using Kind = ParameterSpec::Kind;

// A route names an expert in 16 bits, and the elements of a tensor of all experts must not overflow.
constexpr std::int64_t max_experts = 4096;

Linear add_matrices(ModelSpec& spec, const std::string& module, const char* name, std::int64_t experts,
                    const std::vector<std::int64_t>& outputs, std::int64_t inputs, Split split) {
  const Linear one = add_linear(spec, {{module, outputs}}, inputs, split, /*bias=*/false);
  ParameterSpec& parameter = spec.parameters.back();
  parameter.experts = experts;
  parameter.shape[0] *= experts;
  WeightSpec& weight = spec.weights.back();
  weight.name = module + name;
  weight.shape.insert(weight.shape.begin(), experts);
  return one;
}

}  // namespace

Router read_router(const ConfigReader& config, const std::string& key, std::int64_t experts, std::int64_t top_k) {
  const std::string given = config.has("num_local_experts") ? "num_local_experts" : key;
  const Router router{.experts = config.size(given, experts), .top_k = config.size("num_experts_per_tok", top_k)};
  if (config.size(key, router.experts) != router.experts) config.refuse(key, "the same as num_local_experts");
  if (router.experts > max_experts) config.refuse(given, fmt::format("at most {} experts", max_experts));
  if (router.top_k > router.experts) config.refuse("num_experts_per_tok", "no more than there are experts");
  return router;
}

Block add_experts(LlamaBuilder& model, std::int64_t layer, const Mixture& mixture) {
  ModelSpec& spec = model.spec;
  const auto own = [&](const std::string& name) { return model.name(layer, mixture.module + "." + name); };
  const auto add_router = [&](const std::string& name, std::int64_t outputs) {
    return Linear{add_tensor(spec, Kind::router, own(name + ".weight"), {outputs}, Split::none, {spec.width})};
  };
  const std::int64_t count = mixture.router.experts, units = mixture.units;
  const Norm norm = model.norm(model.name(layer, "post_attention_layernorm"));
  Experts experts{.router = mixture.router, .units = units, .width = spec.width};
  experts.router.logits = add_router(mixture.router_name, count);
  experts.input =
      add_matrices(spec, own("experts"), ".gate_up_proj", count, {units, units}, spec.width, Split::outputs);
  experts.output = add_matrices(spec, own("experts"), ".down_proj", count, {spec.width}, units, Split::inputs);
  if (mixture.has_router_bias)
    experts.router.bias =
        add_tensor(spec, Kind::bias, own(mixture.router_name + ".e_score_correction_bias"), {count}, Split::none);
  if (mixture.shared_units > 0)
    std::tie(experts.shared, experts.shared_output) = model.mlp_of(own(mixture.shared_name), mixture.shared_units);
  if (mixture.has_shared_gate) experts.shared_gate = add_router("shared_expert_gate", 1);
  return {norm, experts};
}

}  // namespace troupe
