#pragma once

#include <troupe/kernels/gpu/simt/thread.hpp>
#include <troupe/kernels/layouts.hpp>

namespace troupe::simt {

/// A thread convolves one channel of one run, and leaves its last inputs in the run's slot.
struct Convolve : Elementwise<Convolve> {
  Values qkv, filter;  // [rows, channels] and [channels, taps]
  float* recent;       // [slots, taps - 1, channels]
  float* mixed;        // [rows, channels]
  const StateRun* runs;
  std::int64_t count, channels, taps;

  TROUPE_SIMT std::int64_t items() const { return count * channels; }

  TROUPE_SIMT void work(std::int64_t item) const {
    const StateRun run = runs[item / channels];
    if (run.rows == 0) return;
    const std::int64_t channel = item % channels, kept = taps - 1;
    for (std::int64_t token = 0; token < run.rows; ++token) {
      float sum = 0;
      for (std::int64_t tap = 0; tap < taps; ++tap)
        sum += input(run, token - kept + tap, channel) * filter.get(channel * taps + tap);
      mixed[(run.first_row + token) * channels + channel] = sum / (1 + fast_exp(-sum));
    }
    for (std::int64_t i = 0; i < kept; ++i)
      recent[(run.to * kept + i) * channels + channel] = input(run, run.rows - kept + i, channel);
  }

  /// A `token` below 0 came before the run.
  TROUPE_SIMT float input(const StateRun& run, std::int64_t token, std::int64_t channel) const {
    if (token >= 0) return qkv.get((run.first_row + token) * channels + channel);
    return run.from == no_state ? 0 : recent[((run.from + 1) * (taps - 1) + token) * channels + channel];
  }
};

/// Computes the recurrent form. A thread has one column of one head's matrix, which no other column depends on. So a
/// warp moves whole rows of the matrix, and all its threads read the same query and key.
struct DeltaSteps : Elementwise<DeltaSteps> {
  /// A thread starts this many loads of the matrix before it uses the first.
  static constexpr int batch = 8;

  const float* mixed;             // [rows, 2 * key width + value width]
  const float *log_decay, *beta;  // [rows, value_heads]
  float* matrices;                // [slots, value_heads, key_dim, value_dim]
  Values output;                  // [rows, value width]
  const StateRun* runs;
  std::int64_t count, key_heads, value_heads, key_dim, value_dim;

  TROUPE_SIMT std::int64_t items() const { return count * value_heads * value_dim; }

  TROUPE_SIMT void work(std::int64_t item) const {
    const std::int64_t width = value_heads * value_dim, keys = key_heads * key_dim;
    const StateRun run = runs[item / width];
    const std::int64_t value = item % width, head = value / value_dim;
    float* first_slot = matrices + head * key_dim * value_dim + value % value_dim;
    float* to = first_slot + run.to * key_dim * width;
    const float* from = run.from == no_state ? nullptr : first_slot + run.from * key_dim * width;
    for (std::int64_t row = run.first_row; row < run.first_row + run.rows; ++row, from = to) {
      const float* token = mixed + row * (2 * keys + width);
      const float *q = token + head / (value_heads / key_heads) * key_dim, *k = q + keys;
      float read = 0, stored = 0, qq = 0, kk = 0, qk = 0;
      each_entry(from, [&](std::int64_t i, float entry) {
        read += q[i] * entry;
        stored += k[i] * entry;
        qq += q[i] * q[i];
        kk += k[i] * k[i];
        qk += q[i] * k[i];
      });
      const float q_scale = 1 / sqrtf((qq + 1e-6F) * static_cast<float>(key_dim)), k_scale = 1 / sqrtf(kk + 1e-6F);
      const float decay = expf(log_decay[row * value_heads + head]);
      const float change =
          beta[row * value_heads + head] * k_scale * (token[2 * keys + value] - decay * k_scale * stored);
      output.set(row * width + value, q_scale * (decay * read + qk * change));
      each_entry(from, [&](std::int64_t i, float entry) { to[i * value_dim] = decay * entry + k[i] * change; });
    }
  }

  /// Calls body(row, entry) for a column of a matrix. Null is a column of zeros.
  template <class Body>
  TROUPE_SIMT void each_entry(const float* column, const Body& body) const {
    for (std::int64_t first = 0; first < key_dim; first += batch) {
      float entries[batch];
      TROUPE_UNROLL
      for (int i = 0; i < batch; ++i)
        entries[i] = column != nullptr && first + i < key_dim ? column[(first + i) * value_dim] : 0;
      TROUPE_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i < key_dim) body(first + i, entries[i]);
      }
    }
  }
};

}  // namespace troupe::simt
