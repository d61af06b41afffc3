#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include <ATen/ops/zeros.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/attention/gpu/flashinfer.hpp>
#include <troupe/kernels/choice.hpp>
#include <troupe/kernels/experts/experts.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/models/cache/decode_graphs.hpp>
#include <troupe/models/rope.hpp>

namespace troupe {
namespace {

// A graph's input has this many words for each row, and then any plan for FlashInfer and the page table.
constexpr std::int64_t order_words = sizeof(DrawOrder) / sizeof(std::int32_t), words_per_row = 10 + order_words;
// A larger step computes for much longer than its launches take.
constexpr std::int64_t most_rows = 1024;

/// Rounds up to one of 1, 2, 3, 4, 6, 8, 12, 16 and so on. A step reads all the weights whatever its size, so padding
/// costs little.
std::int64_t padded(std::size_t rows) {
  const std::size_t step = std::max<std::size_t>(1, std::bit_floor(rows) / 2);
  return static_cast<std::int64_t>(divide_up(rows, step) * step);
}

std::vector<const void*> addresses_of(const Parameters& parameters) {
  std::vector<const void*> addresses;
  for (const at::Tensor& tensor : parameters.tensors()) addresses.push_back(tensor.const_data_ptr());
  return addresses;
}

/// Whether each grouped product of a decode step takes the kernel. Its twin waits for the device.
bool has_grouped_products(const Parameters& weights) {
  const ModelSpec& spec = weights.spec();
  const auto fits = [&](std::int64_t groups, std::int64_t depth, std::int64_t columns) {
    return has_gpu_grouped_product(groups, depth, columns, weights.options());
  };
  const auto* latent = std::get_if<LatentAttention>(&spec.layers.front().blocks.front().module);
  if (latent != nullptr && !fits(latent->heads, latent->key_dim, latent->value_dim)) return false;
  return std::ranges::all_of(spec.parameters, [&](const ParameterSpec& matrix) {
    return (matrix.experts == 0 && !matrix.is_read_whole) ||
           fits(matrix.matrices(), matrix.columns(), matrix.rows() / matrix.matrices());
  });
}

/// Sequences whose batch is already on the device.
class DeviceSequences final : public Sequences {
 public:
  DeviceSequences(const CachedState& cache, gpu::PagedRows rows, at::Tensor runs)
      : cache_(cache), rows_(std::move(rows)), runs_(std::move(runs)) {}

  at::Tensor attend(const Attention& module, const Recomputable& qkv) override {
    return gpu::paged_attention(qkv.value, cache_.pages[module.state_index], rows_, module.shape, module.window);
  }

  at::Tensor recur(const GatedDelta& module, const DeltaInput& input) override {
    return gpu::delta_steps(input, cache_.recurrent[module.state_index], runs_, module.shape);
  }

  bool has_cache() const override { return true; }

 private:
  const CachedState& cache_;
  gpu::PagedRows rows_;
  at::Tensor runs_;
};

/// All graphs are recorded together and destroyed together. In PyTorch after 2.11, destroying one frees the stream's
/// cuBLAS workspace, which the others would go on using.
class RecordedGraphs final : public DecodeGraphs {
 public:
  RecordedGraphs(std::span<const Parameters* const> copies, CachedState cache, std::int64_t max_rows)
      : cache_(std::move(cache)) {
    const ModelSpec& spec = copies.front()->spec();
    const at::Device device = copies.front()->device();
    rope_frequencies_ = rope_frequencies(spec, device);
    // A row lists the pages of its prompt and its own, and each of the two may end within a page.
    const std::int64_t pages_per_row = spec.context / page_tokens + 2;
    const bool has_pages = !cache_.pages.empty();
    if (has_pages && gpu::has_flashinfer(spec.state.paged, copies.front()->options()))
      chunked_heads_ = spec.state.paged;
    device_ = device;
    const std::int64_t entries = has_pages ? std::min(cache_.pages[0].keys.size(0), pages_per_row) : 0;
    input_ =
        at::zeros({table_start(padded(max_rows)) + padded(max_rows) * entries}, at::dtype(at::kInt).device(device));

    // The largest comes first, and the others fit into the memory of its temporaries.
    const gpu::Graph* first = nullptr;
    for (std::int64_t rows = padded(max_rows); rows > 0; --rows) {
      if (rows != padded(rows)) continue;
      // A capture can neither load kernels nor give cuBLAS its workspace. Rows of zeros leave the cache as it is.
      forward(*copies.front(), rows);
      for (const Parameters* copy : copies) {
        Step& step = steps_[addresses_of(*copy)][rows];
        step.graph = gpu::driver()->capture(device, [&] { step.output = forward(*copy, rows); }, first);
        if (first == nullptr) first = step.graph.get();
      }
    }
    gpu::synchronize(device);
  }

  std::optional<StepOutput> run(const Parameters& parameters, const StepInput& input,
                                const PagedBatch& batch) override {
    const std::int64_t rows = padded(batch.rows.size());
    const auto copy = steps_.find(addresses_of(parameters));
    if (copy == steps_.end() || !copy->second.contains(rows)) return std::nullopt;
    send(input, batch, rows);
    const Step& step = copy->second.at(rows);
    step.graph->replay();
    const auto unpadded = [&](const at::Tensor& x) { return x.defined() ? x.narrow(0, 0, std::ssize(batch.rows)) : x; };
    return StepOutput{.drawn = unpadded(step.output.drawn), .routes = unpadded(step.output.routes)};
  }

 private:
  struct Step {
    std::unique_ptr<gpu::Graph> graph;
    StepOutput output;
  };

  std::int64_t table_start(std::int64_t rows) const {
    return words_per_row * rows + (chunked_heads_ ? gpu::ChunkedAttention(rows, *chunked_heads_, device_).words() : 0);
  }

  /// Puts the step's input where the graphs read it.
  void send(const StepInput& input, const PagedBatch& batch, std::int64_t rows) const {
    std::vector<std::int32_t> words(words_per_row * rows);
    std::ranges::copy(input.tokens, words.begin());
    std::ranges::copy(input.positions, words.begin() + rows);
    std::memcpy(&words[2 * rows], batch.rows.data(), batch.rows.size() * sizeof(PagedRow));
    if (!batch.runs.empty()) std::memcpy(&words[6 * rows], batch.runs.data(), batch.runs.size() * sizeof(StateRun));
    std::memcpy(&words[10 * rows], input.orders.data(), input.orders.size_bytes());
    if (chunked_heads_) {
      const auto plan = gpu::ChunkedAttention(rows, *chunked_heads_, device_).plan(batch.rows, batch.page_table);
      words.insert(words.end(), plan.begin(), plan.end());
    }
    if (!cache_.pages.empty()) words.insert(words.end(), batch.page_table.begin(), batch.page_table.end());
    gpu::send(input_.narrow(0, 0, std::ssize(words)), std::as_bytes(std::span(words)));
  }

  StepOutput forward(const Parameters& parameters, std::int64_t rows) const {
    const auto words = [&](std::int64_t first, std::int64_t count) {
      return input_.narrow(0, first * rows, count * rows);
    };
    const at::Tensor plan = chunked_heads_ ? input_.slice(0, words_per_row * rows, table_start(rows)) : at::Tensor();
    DeviceSequences sequences(cache_, {words(2, 4).view({rows, 4}), input_.slice(0, table_start(rows)), plan},
                              words(6, 4).view({rows, 4}));
    const DeviceInput input{words(0, 1),
                            words(1, 1),
                            {},
                            rope_frequencies_,
                            blank_routes(parameters.spec().routing, rows, parameters.device())};
    const at::Tensor logits = parameters.logits(Decoder(parameters, input, sequences, {}).forward());
    return {.drawn = gpu::draw_tokens(logits, words(10, order_words)), .routes = input.chosen};
  }

  CachedState cache_;
  Tensors rope_frequencies_;
  at::Device device_ = at::kCPU;
  /// It is set if FlashInfer takes them.
  std::optional<HeadShape> chunked_heads_;
  /// It holds the tokens, the positions, the PagedRows, the StateRuns, the DrawOrders, FlashInfer's plan and the page
  /// table, in int32.
  at::Tensor input_;
  /// The keys are the addresses of the weights, and then the number of rows.
  std::map<std::vector<const void*>, std::map<std::int64_t, Step>> steps_;
};

}  // namespace

std::unique_ptr<DecodeGraphs> record_decode_graphs(std::span<const Parameters* const> copies, const CachedState& cache,
                                                   std::int64_t max_rows) {
  const Parameters& weights = *copies.front();
  const auto has = [&](gpu::Op op) { return choose(op, weights.options()) == Implementation::gpu; };
  // A sum over tensor-parallel ranks has a deadline that the host watches, which a graph cannot hold.
  if (weights.spec().tp_rank.count > 1 || !has_grouped_products(weights)) return nullptr;
  if (!has(gpu::Op::graphs) || !has(gpu::Op::sampling) ||
      !has_gpu_paged_attention(weights.spec().state.paged, weights.options()) ||
      (!cache.recurrent.empty() && !has(gpu::Op::delta_rule))) {
    return nullptr;
  }
  return std::make_unique<RecordedGraphs>(copies, cache, std::min(max_rows, most_rows));
}

}  // namespace troupe
