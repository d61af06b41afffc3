#include <map>

#include <ATen/ops/constant_pad_nd.h>
#include <c10/core/InferenceMode.h>

#include <troupe/models/cache/kv_cache.hpp>
#include <troupe/models/over_ranks.hpp>

namespace troupe {
namespace {

/// Whether each row is the last of its own sequence, and wants one draw.
bool only_decodes(const StepInput& input, const PagedBatch& batch) {
  if (input.outputs.size() != batch.rows.size() || input.orders.size() != batch.rows.size()) return false;
  for (std::int64_t row = 0; row < std::ssize(input.outputs); ++row) {
    if (input.outputs[row] != row) return false;
  }
  return true;
}

at::Tensor whole_logits(const at::Tensor& own, const ModelSpec& spec, Collectives& tp_group) {
  const at::Tensor padded = at::constant_pad_nd(own, {0, spec.tp_rank.largest(spec.vocabulary) - own.size(1)});
  return all_gather(tp_group, padded).transpose(0, 1).flatten(1).narrow(1, 0, spec.vocabulary).contiguous();
}

/// Sequences whose earlier tokens are in the cache. It plans each kernel when the first layer needs it.
class CachedSequences final : public Sequences {
 public:
  CachedSequences(const CachedState& state, const PagedBatch& batch) : state_(state), batch_(batch) {}

  at::Tensor attend(const Attention& module, const Recomputable& qkv) override {
    PagedAttention& attention = by_window_[module.window];
    if (!attention) attention = plan_paged_attention(batch_, module.shape, qkv.value.options(), module.window);
    return attention(qkv.value, state_.pages[module.state_index]);
  }

  at::Tensor recur(const GatedDelta& module, const DeltaInput& input) override {
    if (!delta_rule_) delta_rule_ = plan_cached_delta_rule(batch_, module.shape, input.qkv.options());
    return delta_rule_(input, state_.recurrent[module.state_index]);
  }

  bool has_cache() const override { return true; }

 private:
  const CachedState& state_;
  const PagedBatch& batch_;
  std::map<std::int64_t, PagedAttention> by_window_;
  CachedDeltaRule delta_rule_;
};

}  // namespace

KvCache::KvCache(const StateSpec& spec, CacheSize size, const at::TensorOptions& options) {
  if (spec.paged_layers > 0) state_.pages = make_kv_pages(spec.paged_layers, size.pages, spec.paged, options);
  for (std::int64_t i = 0; i < spec.recurrent_layers; ++i)
    state_.recurrent.push_back(make_delta_states(size.states, spec.recurrent, options.device()));
}

void KvCache::record_graphs(std::span<const Parameters* const> copies, std::int64_t max_rows) {
  const c10::InferenceMode no_gradients;
  // The old ones go first, since their end frees what new ones would use.
  graphs_.reset();
  graphs_ = record_decode_graphs(copies, state_, max_rows);
}

StepOutput KvCache::extend(const Parameters& parameters, const StepInput& input, const PagedBatch& batch,
                           const PassOptions& options) {
  const c10::InferenceMode no_gradients;
  if (graphs_ && only_decodes(input, batch)) {
    if (auto output = graphs_->run(parameters, input, batch)) return std::move(*output);
  }
  const auto sent = std::bind_front(indices_on, parameters.device());
  const DeviceInput rows{sent(input.tokens), sent(input.positions), sent(input.outputs),
                         rope_frequencies(parameters.spec(), parameters.device()),
                         blank_routes(parameters.spec().routing, std::ssize(input.tokens), parameters.device())};
  CachedSequences sequences(state_, batch);
  const at::Tensor hidden = Decoder(parameters, rows, sequences, options).forward();
  const Projection head = std::bind_front(&Parameters::logits, &parameters);
  const at::Tensor logits =
      options.around_linear ? options.around_linear(parameters.spec().output, 0, hidden, head) : head(hidden);
  return {.logits = options.tp_group != nullptr ? whole_logits(logits, parameters.spec(), *options.tp_group) : logits,
          .routes = rows.chosen};
}

}  // namespace troupe
