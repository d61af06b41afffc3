#include <ATen/ops/mm.h>
#include <ATen/ops/randn.h>

#include "../work.hpp"
#include "bench.hpp"
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe::bench {
namespace {

/// Times one large product of random values, in the trainer's type.
double measure_gflops(const Setting& setting) {
  const std::int64_t side = setting.small ? 64 : 8192;
  const auto matrix = at::randn({side, side}, at::dtype(trainer_type(setting.config)).device(setting.device));
  return 2e-9 * static_cast<double>(side * side * side) / seconds_on(setting.device, [&] { at::mm(matrix, matrix); });
}

/// Times the forward and backward pass of one layer's attention over a group, in each library that has it.
void time_attention(const Setting& setting) {
  const c10::Device device = setting.device;
  if (device.is_cpu() || !gpu::runs(gpu::Op::cudnn_attention, device)) return;
  const HeadShape shape{12, 2, 128};
  const std::int64_t prompt = setting.small ? 5 : 512, completion = 2 * prompt;
  std::vector<Segment> group{{.rows = prompt}};
  for (int i = 0; i < 8; ++i) group.push_back({0, group.back().end_row(), completion, prompt});
  const auto qkv = at::randn({group.back().end_row(), shape.qkv_width()}, at::dtype(at::kBFloat16).device(device));
  const auto ms = [&](bool with_cudnn) {
    const ForestAttention attention = gpu::plan_forest_attention(group, shape, device, no_window, with_cudnn);
    return 1e3 * seconds_on(device, [&] { attention(qkv.detach().requires_grad_()).sum().backward(); });
  };
  report(fmt::format("attention over a group: cuDNN {:.2f} ms, flash attention {:.2f} ms", ms(true), ms(false)));
}

}  // namespace

void time_training(const Setting& setting, const Model& model) {
  const double peak = measure_gflops(setting);
  report(fmt::format("a large product reaches {:.1f} TFLOP/s", peak / 1e3));
  time_attention(setting);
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
