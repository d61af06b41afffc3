// Sums a model's gradients over two processes, as a step does but with no backward pass to hide behind.
// Usage: bench_all_reduce MODEL_FOLDER REPEATS. Prints the seconds of each sum, as JSON.

#include <array>
#include <cstdlib>

#include <ATen/Functions.h>
#include <fmt/ranges.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <troupe/engine/train/gradients.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/net/tls.hpp>
#include <troupe/io/net/ucx.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/models/model_folder.hpp>

using namespace troupe;

namespace {

std::vector<double> run_rank(std::size_t rank, int peer, const fs::path& folder, int repeats) {
  const auto exchange = [&](const std::string& own) {
    std::vector<std::string> both(2, own);
    ensure(::send(peer, own.data(), own.size(), 0) == std::ssize(own) &&
               ::recv(peer, both[1 - rank].data(), own.size(), MSG_WAITALL) == std::ssize(own),
           "the other rank answers");
    return both;
  };
  use_caching_allocator();
  use_threads(1);
  const ucx::Context context("lo", std::ranges::min(exchange(tls::make_secret())));
  const auto ranks = join_ucc_group({rank, 2, exchange});
  const Model model = open_model(folder, /*with_weights=*/false);
  const auto gradients = bucketed_gradients(model.spec, RunConfig().trainer, ranks.get());
  std::vector<double> seconds;
  for (int i = 0; i < repeats; ++i) {
    for (const at::Tensor& gradient : gradients->own()) gradient.fill_(static_cast<double>(rank + 1));
    ranks->gather("start");
    const double started = steady_seconds();
    gradients->finish_sum();
    ranks->gather("end");
    seconds.push_back(steady_seconds() - started);
    for (const at::Tensor& gradient : gradients->own()) ensure(gradient.eq(3).all().item<bool>(), "1 + 2 = 3");
  }
  return seconds;
}

}  // namespace

int main(int argc, char** argv) try {
  std::array<int, 2> ends{};
  ensure(argc == 3 && ::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "a model and a count are given");
  const std::size_t rank = ::fork() == 0 ? 1 : 0;
  const std::vector<double> seconds = run_rank(rank, ends.at(rank), argv[1], std::stoi(argv[2]));
  if (rank == 1) return 0;
  int status = 1;
  ::wait(&status);
  fmt::print("{}\n", seconds);
  return status == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
