// Times parts of Troupe on the first GPU, or without one on the CPU. scripts/gpu-check runs it.
// Usage: bench_gpu full|small head
//        bench_gpu full|small decode|train MODEL_FOLDER    (the weights are random)

#include <cstring>

#include "../work.hpp"
#include "bench.hpp"
#include <troupe/engine/config/device.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/models/random_weights.hpp>

namespace troupe::bench {

double seconds_on(c10::Device device, const std::function<void()>& work) {
  // Several in a row, so that the wait at the end counts for little.
  constexpr int rounds = 5, in_a_row = 3;
  work();
  gpu::synchronize(device);
  std::vector<double> times(rounds);
  for (double& time : times) {
    time = seconds_of([&] {
      for (int i = 0; i < in_a_row; ++i) work();
      gpu::synchronize(device);
    });
  }
  return median(times) / in_a_row;
}

TensorSources quick_weights(const ModelSpec& spec) {
  TensorSources tensors = random_weights(spec, 0);
  // An odd number of values, so that no two rows are alike.
  const auto block = std::make_shared<std::vector<std::byte>>(std::min(tensors.front().bytes, sizeof(float) * 999'983));
  tensors.front().read(0, *block);
  for (TensorSource& tensor : tensors) {
    if (tensor.shape.size() < 2) continue;
    tensor.read = [block](std::size_t offset, std::span<std::byte> out) {
      for (std::size_t done = 0, count = 0; done < out.size(); done += count) {
        const std::size_t from = (offset + done) % block->size();
        count = std::min(out.size() - done, block->size() - from);
        std::memcpy(&out[done], &(*block)[from], count);
      }
    };
  }
  return tensors;
}

void report(std::string_view text) {
  fmt::print("= {}\n", text);
  std::fflush(stdout);
}

}  // namespace troupe::bench

int main(int argc, char** argv) try {
  using namespace troupe;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const bool is_head = words.size() == 2 && words[1] == "head";
  ensure(is_head || (words.size() == 3 && (words[1] == "decode" || words[1] == "train")),
         "the arguments are those at the top of main.cpp");
  bench::Setting setting{.small = words[0] == "small"};
  choose_device(setting.config);
  const OpenDevice opened = open_device(setting.config, 0);
  setting.device = opened.device;
  for (const std::string& warning : opened.warnings) bench::report("warning: " + warning);
  if (is_head) {
    bench::time_output_layer(setting);
  } else {
    (words[1] == "decode" ? bench::time_decoding : bench::time_training)(setting, open_model(words[2], false));
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
