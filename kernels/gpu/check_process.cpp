#include <algorithm>
#include <thread>

#include <fmt/format.h>

#include <troupe/io/clock.hpp>
#include <troupe/kernels/gpu/check_process.hpp>

namespace troupe::gpu {
namespace {

std::vector<std::string> command(std::size_t gpu, const std::vector<std::string>& checks) {
  std::vector<std::string> words{own_program, std::string(check_argument), std::to_string(gpu), "device"};
  words.insert(words.end(), checks.begin(), checks.end());
  return words;
}

}  // namespace

CheckProcess::CheckProcess(std::size_t gpu, const std::vector<std::string>& checks, std::string_view input)
    : process_(command(gpu, checks), input) {
  process_.close_input();
}

std::optional<std::string> CheckProcess::failure_of(std::string_view check, double seconds) {
  const std::string answer = fmt::format("{} {}", check_argument, check);
  for (const double deadline = steady_seconds() + seconds; steady_seconds() < deadline;) {
    const std::optional<int> status = process_.status();
    std::ranges::move(process_.read_lines(), std::back_inserter(lines_));
    for (; !lines_.empty(); lines_.pop_front()) {
      if (!lines_.front().starts_with(answer)) {
        if (!lines_.front().empty()) last_words_ = " after: " + lines_.front().substr(0, 300);
        continue;
      }
      const std::string why = lines_.front().substr(answer.size());
      lines_.pop_front();
      return why.empty() ? std::nullopt : std::optional(why.substr(1));
    }
    if (status) return fmt::format("its process {}{}", describe_status(*status), last_words_);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return fmt::format("it did not finish within {} s", seconds);
}

}  // namespace troupe::gpu
