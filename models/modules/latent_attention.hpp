#pragma once

#include <troupe/models/modules/attention.hpp>

namespace troupe {

/// DeepSeek's multi-head latent attention. The keys and values of all heads are projections of one latent vector, and
/// all heads share the rotated part of their keys. A sampler caches only those two, but holds them twice, as a key
/// and as a value.
struct LatentAttention {
  /// In a model that has them, the queries are a projection of the result of `query_down` and `query_norm`.
  Linear query_down;
  Norm query_norm;
  /// It gives each head's query, the rotated part last.
  Linear input;
  /// `latent_down` gives the latent and then the rotated part of the key. `latent_up` gives the rest of each head's
  /// key, and then its value.
  Linear latent_down, latent_up;
  Norm latent_norm;
  /// `key_dim` does not count the rotated part.
  std::int64_t heads = 0, latent_dim = 0, rope_dim = 0, key_dim = 0, value_dim = 0;
  /// Whether RoPE pairs neighbouring dimensions, and not those of the two halves.
  bool interleaved = true;
  /// The scores are multiplied by this.
  double scale = 1;
  /// This is its index among the layers that have pages.
  std::int64_t state_index = 0;

  /// A trainer attends with all heads' keys and values, padded to one size. A sampler moves `latent_up` over to the
  /// queries and the results, so that it attends with the latent as its one key and value.
  HeadShape expanded() const { return {heads, heads, std::max(key_dim + rope_dim, value_dim)}; }
  HeadShape absorbed() const { return {heads, 1, latent_dim + rope_dim}; }

  at::Tensor forward(const Pass& pass, const Recomputable& x) const;
  std::vector<int> parameters() const {
    return {query_down.weight,  query_down.bias,  query_norm.weight,  input.weight,
            latent_down.weight, latent_down.bias, latent_norm.weight, latent_up.weight};
  }
  void add_state(StateSpec& state) {
    state_index = state.paged_layers++;
    state.paged = absorbed();
  }
  Footprint footprint(Recompute recompute) const;
  static bool is_recomputed(Recompute recompute) { return recompute.attention; }
  std::int64_t indivisible_heads() const { return heads; }
  void keep_share_of(Cut tp_rank) { heads /= tp_rank.count; }
};

}  // namespace troupe
