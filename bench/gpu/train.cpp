#include <ATen/ops/mm.h>
#include <ATen/ops/randn.h>

#include "../work.hpp"
#include "bench.hpp"
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe::bench {
namespace {

/// Times one large product of random values, in the trainer's type.
double measure_gflops(const Setting& setting) {
  const std::int64_t side = setting.small ? 64 : 8192;
  const auto matrix = at::randn({side, side}, at::dtype(trainer_type(setting.config)).device(setting.device));
  return 2e-9 * static_cast<double>(side * side * side) / seconds_on(setting.device, [&] { at::mm(matrix, matrix); });
}

}  // namespace

void time_training(const Setting& setting, const Model& model) {
  const double peak = measure_gflops(setting);
  report(fmt::format("a large product reaches {:.1f} TFLOP/s", peak / 1e3));
  RunConfig config = setting.config;
  config.model.path = model.files.folder();
  config.data.task = "largest_digit";
  config.run.dir = "unused";
  config = completed(config);
  constexpr std::int64_t steps = 3;
  Trainer trainer(model.spec, config, {.last_step = 2 * steps}, {}, setting.device);
  trainer.weights().load(quick_weights(model.spec));
  const std::vector<Group> groups = setting.small ? std::vector(2, random_group(model.spec, 2, 5, 4))
                                                  : std::vector(16, random_group(model.spec, 8, 128, 512));

  // The trainer reads the size of a micro-batch from the config at each pass.
  for (const std::int64_t tokens : {4096, 16384}) {
    config.trainer.micro_batch_tokens = tokens;
    double gflop = 0;
    for (const MicroBatch& batch : pack(groups, tokens)) gflop += gflop_of(model.spec, batch);
    std::vector<double> passes, updates;
    for (std::int64_t step = 0; step < steps; ++step) {
      trainer.add({trainer.version() + 1, groups, /*last=*/true});
      passes.push_back(seconds_of([&] {
        while (trainer.has_work()) trainer.run_micro_batch();
        gpu::synchronize(setting.device);
      }));
      updates.push_back(seconds_of([&] {
        trainer.reduce();
        trainer.finish_step();
      }));
    }
    report(fmt::format("micro-batches of {} tokens: {:.1f} TFLOP/s, {:.0f}% of that product's; the update {:.0f} ms",
                       tokens, gflop / median(passes) / 1e3, 100 * gflop / median(passes) / peak,
                       1e3 * median(updates)));
  }
}

}  // namespace troupe::bench
