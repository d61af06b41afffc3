#pragma once

#include <troupe/models/families/family.hpp>

namespace troupe::test {

/// Returns a small model, few of whose sizes divide by anything. `changes` go into its config.json.
inline ModelSpec small_spec(const char* family, bool tied, const Json& changes = Json::object()) {
  Json config{{"model_type", family},
              {"tie_word_embeddings", tied},
              {"vocab_size", 13},
              {"pad_token_id", 9},
              {"hidden_size", 24},
              {"intermediate_size", 49},
              {"num_hidden_layers", 3},
              {"num_attention_heads", 4},
              {"num_key_value_heads", 2},
              {"head_dim", 6},
              {"max_position_embeddings", 256},
              {"attention_bias", true},
              {"n_embd", 24},
              {"n_inner", 49},
              {"n_layer", 3},
              {"n_head", 4},
              {"n_positions", 256},
              {"initializer_range", 0.2}};
  if (std::string_view(family) == "qwen3_5_text") {
    config.update({{"layer_types", {"linear_attention", "full_attention", "linear_attention"}},
                   {"partial_rotary_factor", 0.75},
                   {"rms_norm_eps", 0.01},
                   {"linear_num_key_heads", 2},
                   {"linear_num_value_heads", 4},
                   {"linear_key_head_dim", 7},
                   {"linear_value_head_dim", 5}});
  }
  if (std::string_view(family) == "gemma3_text") {
    config.update({{"sliding_window", 5}, {"sliding_window_pattern", 2}, {"query_pre_attn_scalar", 9}});
  }
  config.update(changes);
  return read_spec(config, "config.json");
}

}  // namespace troupe::test
