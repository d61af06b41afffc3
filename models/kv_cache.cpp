#include <map>

#include <c10/core/InferenceMode.h>

#include <troupe/models/kv_cache.hpp>

namespace troupe {
namespace {

/// Whether each row is the last of its own sequence, and wants its logits.
bool only_decodes(const DecoderInput& input, const PagedBatch& batch) {
  if (input.outputs.size() != batch.rows.size()) return false;
  for (std::int64_t row = 0; row < std::ssize(input.outputs); ++row) {
    if (input.outputs[row] != row) return false;
  }
  return true;
}

}  // namespace

KvCache::KvCache(const ModelSpec& spec, std::int64_t pages, const at::TensorOptions& options)
    : layers_(make_kv_pages(std::ssize(spec.layers), pages, spec.attention, options)) {}

void KvCache::record_graphs(std::span<const Parameters* const> copies, std::int64_t max_rows) {
  const c10::InferenceMode no_gradients;
  // The old ones go first, since their end frees what new ones would use.
  graphs_.reset();
  graphs_ = record_decode_graphs(copies, layers_, max_rows);
}

at::Tensor KvCache::extend(const Parameters& parameters, const DecoderInput& input, const PagedBatch& batch,
                           const LayerHook& between_layers) {
  const c10::InferenceMode no_gradients;
  if (graphs_ && only_decodes(input, batch)) {
    if (const auto hidden = graphs_->run(parameters, input, batch)) return parameters.logits(*hidden);
  }
  const ModelSpec& spec = parameters.spec();
  std::map<std::int64_t, PagedAttention> by_window;
  for (const LayerSpec& layer : spec.layers) {
    PagedAttention& attention = by_window[layer.window];
    if (!attention)
      attention = plan_paged_attention(batch, spec.attention, layers_.front().keys.options(), layer.window);
  }
  const Attend attend = [&](std::size_t layer, const at::Tensor& qkv) {
    return by_window.at(spec.layers[layer].window)(qkv, layers_[layer]);
  };
  return parameters.logits(
      hidden_states(parameters, to_device(input, spec, parameters.device()), attend, between_layers));
}

}  // namespace troupe
