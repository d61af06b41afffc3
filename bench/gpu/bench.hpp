#pragma once

#include <functional>
#include <string_view>

#include <c10/core/Device.h>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe::bench {

/// The device that is measured, with a run's default settings for it.
struct Setting {
  RunConfig config;
  c10::Device device = c10::kCPU;
  /// Sizes are tiny, so that a CPU or the simulator can run the same code.
  bool small = false;
};

/// The median time of `work` and of what it gives the device, after a warm-up.
double seconds_on(c10::Device device, const std::function<void()>& work);

/// Random weights that are quick to make, since each matrix repeats one block of values.
TensorSources quick_weights(const ModelSpec& spec);

/// Prints a line that scripts/gpu-check takes into its table.
void report(std::string_view text);

/// The output layer's log-prob and entropy: the Hopper kernel, cuBLAS in slices, and plain LibTorch.
void time_output_layer(const Setting& setting);
/// Decode steps, beside the bandwidth of a large copy.
void time_decoding(const Setting& setting, const Model& model);
/// The trainer's forward and backward passes, beside the rate of a large product.
void time_training(const Setting& setting, const Model& model);

}  // namespace troupe::bench
