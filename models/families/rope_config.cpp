#include <cmath>
#include <functional>

#include <troupe/models/families/rope_config.hpp>

namespace troupe {
namespace {

using Scaling = RopeSpec::Scaling;

double growth(double factor, double rate) { return factor <= 1 ? 1 : 1 + 0.1 * rate * std::log(factor); }

double yarn_magnitude(const ConfigReader& scaling, double factor) {
  const auto grown = std::bind_front(growth, factor);
  const bool paired = scaling.is_nonzero("mscale") && scaling.is_nonzero("mscale_all_dim");
  return scaling.number("attention_factor",
                        paired ? grown(scaling.number("mscale")) / grown(scaling.number("mscale_all_dim")) : grown(1));
}

}  // namespace

void read_rope_scaling(const ConfigReader& scaling, std::int64_t context, RopeSpec& rope) {
  rope.theta = scaling.number("rope_theta", rope.theta);
  const std::string type_key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.text(type_key, "default");
  if (type != "default" && scaling.is_nonzero("mscale_all_dim"))
    rope.score_scale = std::pow(growth(scaling.number("factor"), scaling.number("mscale_all_dim")), 2);
  // "dynamic" differs only past the context, which no sequence exceeds.
  if (type == "default" || type == "dynamic") return;
  if (type != "linear" && type != "llama3" && type != "yarn") {
    scaling.refuse(type_key, R"("default", "linear", "dynamic", "llama3" or "yarn")");
  }
  rope.factor = scaling.number("factor");
  rope.original_context = scaling.number("original_max_position_embeddings", static_cast<double>(context));
  if (type == "linear") {
    rope.scaling = Scaling::linear;
  } else if (type == "llama3") {
    rope.scaling = Scaling::llama3;
    rope.low_turns = scaling.number("low_freq_factor");
    rope.high_turns = scaling.number("high_freq_factor");
    if (rope.high_turns <= rope.low_turns) scaling.refuse("high_freq_factor", "more than low_freq_factor");
  } else {
    rope.scaling = Scaling::yarn;
    rope.low_turns = scaling.number("beta_slow", 1);
    rope.high_turns = scaling.number("beta_fast", 32);
    rope.round_ramp = scaling.flag("truncate", true);
    rope.magnitude = yarn_magnitude(scaling, rope.factor);
  }
}

RopeSpec read_rope(const ConfigReader& config, std::int64_t head_dim, std::int64_t context, RopeDefaults defaults) {
  RopeSpec rope{.dimensions = head_dim, .theta = config.number("rope_theta", defaults.theta)};
  const auto read_share = [&](const ConfigReader& from, double fallback) {
    const double share = from.number("partial_rotary_factor", fallback);
    if (!defaults.share && share != 1) from.refuse("partial_rotary_factor", "1");
    rope.dimensions = static_cast<std::int64_t>(static_cast<double>(head_dim) * std::min(share, 1.0));
    return share;
  };
  double share = read_share(config, defaults.share.value_or(1));
  // transformers 5 writes rope_parameters, but a rope_scaling beside it wins unless it is empty.
  const std::string key =
      config.has("rope_scaling") && !config.object("rope_scaling").empty() ? "rope_scaling" : "rope_parameters";
  if (config.has(key)) {
    share = read_share(config.object(key), share);
    read_rope_scaling(config.object(key), context, rope);
  }
  if (share > 1 || rope.dimensions == 0 || rope.dimensions % 2 != 0) {
    config.refuse("partial_rotary_factor", "a share of head_dim that is an even number of dimensions");
  }
  // In transformers, one outside the object wins.
  if (rope.scaling != Scaling::none)
    rope.original_context = config.number("original_max_position_embeddings", rope.original_context);
  return rope;
}

}  // namespace troupe
