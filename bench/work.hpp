#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include <troupe/engine/trajectory/packer.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/hash.hpp>

/// Random work for the benchmarks of the trainer and the sampler, and how it is counted and timed.
namespace troupe::bench {

inline double seconds_of(const std::function<void()>& work) {
  const double started = steady_seconds();
  work();
  return steady_seconds() - started;
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

inline std::vector<std::int32_t> random_tokens(const ModelSpec& spec, std::int64_t seed, std::int64_t count) {
  std::vector<std::int32_t> ids(count);
  for (std::int64_t i = 0; i < count; ++i) ids[i] = static_cast<std::int32_t>(random_bits({seed, i}) % spec.vocabulary);
  return ids;
}

/// Only the products that the result needs: none that a mask hides or that is done twice.
inline double gflop_of(const ModelSpec& spec, const MicroBatch& batch) {
  const auto size = [&](int matrix) { return spec.parameters[matrix].rows() * spec.parameters[matrix].columns(); };
  const std::int64_t rows = batch.forest.rows(), outputs = batch.trained_tokens();
  std::int64_t pairs = 0, products = outputs * size(spec.output);
  for (const std::int64_t position : batch.forest.positions()) pairs += position + 1;
  for (const Layer& layer : spec.layers) {
    const std::int64_t going_on = &layer == &spec.layers.back() ? outputs : rows;
    for (const Block& block : layer.blocks) {
      const auto per_row = [&](int matrix) {
        if (matrix == no_parameter || spec.parameters[matrix].shape.size() < 2) return std::int64_t{0};
        const std::int64_t experts = spec.parameters[matrix].experts;
        return experts > 0 ? size(matrix) / experts * spec.routing.top_k : size(matrix);
      };
      for (const int matrix : block.parameters())
        products +=
            (&block == &layer.blocks.front() && matrix != block.output.weight ? rows : going_on) * per_row(matrix);
    }
  }
  const auto& [paged_layers, heads, recurrent_layers, delta] = spec.state;
  products +=
      paged_layers * 2 * pairs * heads.heads * heads.head_dim + recurrent_layers * 3 * rows * delta.matrix_values();
  return 6 * static_cast<double>(products) / 1e9;
}

/// Each sample has an advantage, so none is skipped.
inline Group random_group(const ModelSpec& spec, std::int64_t samples, std::int64_t prompt, std::int64_t completion) {
  Group group{{.prompt = random_tokens(spec, samples, prompt)}};
  for (std::int64_t i = 0; i < samples; ++i) {
    group.samples.push_back({.tokens = random_tokens(spec, i, completion),
                             .logprobs = std::vector<float>(completion),
                             .versions = std::vector<std::int64_t>(completion),
                             .loss_mask = std::vector<std::uint8_t>(completion, 1),
                             .advantage = i % 2 == 0 ? 1.0 : -1.0});
  }
  return group;
}

}  // namespace troupe::bench
