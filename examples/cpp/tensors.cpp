// The checkpoint engine alone: one process publishes versions of some tensors, and any number of others pull them.
// Usage: example_tensors send FOLDER, and twice example_tensors receive FOLDER, in any order.

#include <exception>
#include <iostream>

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include <troupe/actors/tensor_link.hpp>

namespace {

constexpr std::int64_t last_version = 2;

void send(const char* folder) {
  troupe::TensorSender sender(folder);
  for (std::int64_t version = 0; version <= last_version; ++version) {
    const at::Tensor weight = at::full({1024, 1024}, version, at::kBFloat16);
    sender.publish(version, {{"weight", weight}, {"ids", at::arange(version + 3)}});
    if (!sender.wait_for(/*receivers=*/2, /*seconds=*/60)) throw std::runtime_error("a receiver is missing");
  }
}

void receive(const char* folder) {
  troupe::TensorReceiver receiver(folder);
  while (const auto version = receiver.pull(/*seconds=*/60)) {
    std::cout << "version " << version->number;
    for (const auto& [name, tensor] : version->tensors) std::cout << ", " << name << " " << tensor.max().item<double>();
    std::cout << '\n';
    if (version->number == last_version) return;
  }
  throw std::runtime_error("no new version came");
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string role = argc == 3 ? argv[1] : "";
  if (role != "send" && role != "receive") throw std::invalid_argument("give send or receive, and a folder");
  (role == "send" ? send : receive)(argv[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
