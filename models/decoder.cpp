#include <algorithm>
#include <map>

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <troupe/kernels/support.hpp>
#include <troupe/models/block.hpp>
#include <troupe/models/decoder.hpp>

namespace troupe {
namespace {

at::Tensor indices(const std::vector<std::int64_t>& values, at::Device device) {
  return at::tensor(values, at::kLong).to(device);
}

/// The one pass over the model, of trainer and sampler alike. It goes a stage at a time in both directions, so its
/// caller can bring each stage's parameters just in time and take its gradients away.
class Decoder {
 public:
  /// `tokens` are those of the input, which a backward pass and a tensor-parallel part need on the host too.
  Decoder(const Parameters& parameters, const DeviceInput& input, std::span<const std::int64_t> tokens,
          const Attend& attend, const PassOptions& options)
      : spec_(parameters.spec()), input_(input), tokens_(tokens), pass_{parameters, options, attend} {
    if (spec_.learned_positions == no_parameter)
      pass_.angles = rope_angles(spec_.rope, input.rope_frequencies, input.positions);
    layers_.reserve(spec_.layers.size());
  }

  /// Returns the normed hidden states [outputs, width]. It is in the last stage then.
  at::Tensor forward() {
    const PassOptions& options = pass_.options;
    const bool trains = options.loss != nullptr, keep = trains && !options.recompute.layer;
    call(options.enter, 0, false);
    at::Tensor x = embed();
    for (std::size_t i = 0; i < spec_.layers.size(); ++i) {
      move(i, i + 1, false);
      // After the last attention no row looks at another.
      const auto outputs = i + 1 == spec_.layers.size() ? input_.outputs : at::Tensor();
      Layer& layer =
          layers_.emplace_back(trains && !keep ? x : at::Tensor(), Block(pass_, i, Block::Kind::attention, outputs),
                               Block(pass_, i, Block::Kind::mlp));
      x = layer.attention.forward(x, keep, options.recompute);
      x = layer.mlp.forward(x, keep, options.recompute);
      if (options.between_layers) options.between_layers();
    }
    call(options.leave, layers_.size(), false);
    call(options.enter, layers_.size() + 1, trains);
    return final_norm_.forward(pass_, spec_.final_norm, x, trains);
  }

  /// `dx` is the gradient of those states.
  void backward(at::Tensor dx) {
    dx = pass_.sum_parts(final_norm_.backward(pass_, dx));
    for (std::size_t stage = layers_.size(); stage > 0; --stage) {
      move(stage + 1, stage, true);
      if (pass_.options.between_layers) pass_.options.between_layers();
      auto& [input, attention, mlp] = layers_[stage - 1];
      if (input.defined()) mlp.set_input(attention.forward(std::exchange(input, {}), /*keep=*/true, {}));
      dx = mlp.backward(dx);
      dx = attention.backward(dx);
    }
    move(1, 0, true);
    embed_backward(dx);
    call(pass_.options.leave, 0, true);
  }

  static void call(const StageHook& hook, std::size_t stage, bool backward) {
    if (hook) hook(stage, backward);
  }

 private:
  struct Layer {
    /// Kept only if the blocks keep nothing.
    at::Tensor input;
    Block attention, mlp;
  };

  void move(std::size_t from, std::size_t to, bool backward) const {
    call(pass_.options.leave, from, backward);
    call(pass_.options.enter, to, backward);
  }

  /// The rows whose token this part has, other than `except`, and those tokens as rows of its table.
  std::pair<at::Tensor, at::Tensor> own_tokens(std::int64_t except) const {
    const std::int64_t first = spec_.part.first(spec_.vocabulary), count = spec_.part.length(spec_.vocabulary);
    std::vector<std::int64_t> rows, ids;
    for (std::int64_t row = 0; row < std::ssize(tokens_); ++row) {
      const std::int64_t token = tokens_[row];
      if (token == except || token < first || token >= first + count) continue;
      rows.push_back(row);
      ids.push_back(token - first);
    }
    return {indices(rows, pass_.parameters.device()), indices(ids, pass_.parameters.device())};
  }

  bool adds_positions() const { return spec_.learned_positions != no_parameter && spec_.part.index == 0; }

  at::Tensor embed() const {
    const Parameters& parameters = pass_.parameters;
    at::Tensor x;
    if (spec_.part.count == 1) {
      x = parameters.look_up(spec_.embedding, input_.tokens);
    } else {
      const auto [rows, ids] = own_tokens(-1);
      const auto found = parameters.look_up(spec_.embedding, ids);
      x = at::zeros({std::ssize(tokens_), spec_.width}, found.options()).index_copy_(0, rows, found);
    }
    if (adds_positions()) x.add_(parameters.look_up(spec_.learned_positions, input_.positions));
    return pass_.sum_parts(x);
  }

  void embed_backward(const at::Tensor& dx) const {
    const GradientSums& gradients = *pass_.options.gradients;
    if (!gradients[spec_.embedding].defined()) return;
    const auto wide = dx.to(at::kFloat);
    const auto [rows, ids] = own_tokens(spec_.parameters[spec_.embedding].frozen_row);
    gradients[spec_.embedding].index_add_(0, ids, wide.index_select(0, rows));
    if (adds_positions()) gradients[spec_.learned_positions].index_add_(0, input_.positions, wide);
  }

  const ModelSpec& spec_;
  const DeviceInput& input_;
  std::span<const std::int64_t> tokens_;
  PassContext pass_;
  std::vector<Layer> layers_;
  NormUse final_norm_;
};

/// One that has these slopes, and can be taken a few rows at a time.
RowLoss linear_loss(TokenScores slopes) {
  return [slopes = std::move(slopes)](std::int64_t first, const TokenScores& rows) {
    const auto part = [&](const at::Tensor& all) { return all.narrow(0, first, rows.logprob.size(0)); };
    return rows.logprob.mul(part(slopes.logprob)).add(rows.entropy.mul(part(slopes.entropy))).sum();
  };
}

VocabularyShard shard_of(const ModelSpec& spec, Collectives* parts) {
  if (parts == nullptr) return {};
  const auto gather = [parts, part = spec.part](const at::Tensor& own) {
    const auto all = std::make_shared<at::Tensor>(at::stack(std::vector(part.count, own)));
    parts->wait(parts->start_gather({static_cast<std::byte*>(all->data_ptr()), all->nbytes()}, all));
    return *all;
  };
  return {spec.part.first(spec.vocabulary), spec.part.largest(spec.vocabulary), gather};
}

}  // namespace

TokenScores score_tokens(const Parameters& parameters, const DecoderInput& input, std::span<const PromptTree> trees,
                         const std::vector<std::int64_t>& targets, double temperature, const PassOptions& options) {
  const c10::NoGradGuard by_hand;
  const ModelSpec& spec = parameters.spec();
  TORCH_CHECK(std::ranges::all_of(targets, [&](std::int64_t id) { return id >= 0 && id < spec.vocabulary; }),
              "score_tokens needs targets in [0, ", spec.vocabulary, ")");
  const DeviceInput sent = to_device(input, spec, parameters.device());
  const at::Tensor sent_targets = indices(targets, parameters.device());
  std::map<std::int64_t, TreeAttention> by_window;
  const Attend attend = [&](std::size_t layer, const at::Tensor& qkv) {
    const std::int64_t window = spec.layers[layer].window;
    TreeAttention& attention = by_window[window];
    if (!attention) attention = plan_tree_attention(trees, spec.attention, qkv.options(), window);
    return attention(qkv);
  };
  Decoder decoder(parameters, sent, input.tokens, attend, options);
  at::Tensor hidden = decoder.forward();
  HeadGradient gradient{options.loss, options.loss ? (*options.gradients)[spec.output] : at::Tensor()};
  const auto head = [&](const at::Tensor& states, HeadGradient* wanted) {
    return linear_cross_entropy(states, parameters.tensors()[spec.output], sent_targets, temperature, wanted,
                                shard_of(spec, options.parts), options.use_tma);
  };
  const std::int64_t rows = hidden.size(0);
  if (options.loss_needs_all_rows && hidden.is_cpu() &&
      logit_block_rows(rows, spec.part.largest(spec.vocabulary)) < rows) {
    gradient.loss = linear_loss(gradient_of(options.loss, 0, head(hidden, nullptr)));
  }
  TokenScores scores = head(std::exchange(hidden, {}), options.loss ? &gradient : nullptr);
  if (options.loss) {
    gradient.weight.reset();
    decoder.backward(std::move(gradient.hidden));
  } else {
    Decoder::call(options.leave, spec.layers.size() + 1, false);
  }
  return scores;
}

DeviceInput to_device(const DecoderInput& input, const ModelSpec& spec, at::Device device) {
  return {indices(input.tokens, device), indices(input.positions, device), indices(input.outputs, device),
          rope_frequencies(spec.rope, spec.attention.head_dim).to(device)};
}

at::Tensor hidden_states(const Parameters& parameters, const DeviceInput& input, const Attend& attend,
                         const LayerHook& between_layers) {
  const PassOptions options{between_layers};
  return Decoder(parameters, input, {}, attend, options).forward();
}

}  // namespace troupe
