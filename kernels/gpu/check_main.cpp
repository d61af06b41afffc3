// A program that may use a GPU is linked with --wrap=main, and starts here. So any such program can be its own
// checking child, a user's too, without a line in its main().

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include <ATen/ops/ones.h>
#include <sys/resource.h>

#include <troupe/io/error.hpp>
#include <troupe/kernels/gpu/check_process.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe::gpu {
namespace {

std::string read_input() { return {std::istreambuf_iterator<char>(std::cin), {}}; }

void check(std::string_view name, std::size_t index) {
  if (inventory().devices.empty()) throw Error("{}", inventory().problem);
  const c10::Device device = device_at(index);
  if (name == "device") {
    bind_thread(device);
    const auto ones = at::ones({8, 8}, device);
    ensure(ones.mm(ones).sum().item<float>() == 512, "LibTorch can multiply");
  } else if (name == "lend") {
    lend_to_another_process(device, read_input());
  } else if (name == "read") {
    read_from_another_process(device, read_input());
  } else {
    const auto* op = std::ranges::find(op_names, name);
    ensure(op != op_names.end(), "a check exists");
    compare_with_twin(static_cast<Op>(op - op_names.begin()), device);
  }
  synchronize(device);
}

[[noreturn]] void run_checks(std::span<char*> arguments) {
  // A fault is an answer here, and its core file would be gigabytes.
  const rlimit none{};
  ::setrlimit(RLIMIT_CORE, &none);
  for (const char* name : arguments.subspan(1)) {
    std::string why;
    try {
      check(name, std::stoul(arguments[0]));
    } catch (const std::exception& error) {
      const std::string_view all = error.what();
      why = fmt::format(" {}", all.substr(0, all.find('\n')));
    }
    fmt::print("\n{} {}{}\n", check_argument, name, why);
    std::fflush(stdout);
    if (!why.empty()) std::_Exit(1);
  }
  std::_Exit(0);
}

}  // namespace

int own_main(int count, char** arguments) asm("__real_main");
int first_main(int count, char** arguments) asm("__wrap_main");

int first_main(int count, char** arguments) {
  if (count > 2 && arguments[1] == check_argument) run_checks({arguments + 2, arguments + count});
  return own_main(count, arguments);
}

}  // namespace troupe::gpu
