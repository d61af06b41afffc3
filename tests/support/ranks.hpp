#pragma once

#include <barrier>
#include <future>
#include <memory>
#include <vector>

#include <troupe/io/net/collectives.hpp>
#include <troupe/io/net/ucx.hpp>

namespace troupe::test {

/// Calls body(rank) for each rank on a thread of its own, and passes on an exception.
inline void on_each_rank(std::size_t size, const std::function<void(std::size_t)>& body) {
  std::vector<std::future<void>> running(size);
  for (std::size_t rank = 0; rank < size; ++rank) running[rank] = std::async(std::launch::async, body, rank);
  for (auto& rank : running) rank.get();
}

using Join = std::function<std::unique_ptr<Collectives>(const GroupOptions&)>;

/// Forms a real group, all of whose ranks are in this process.
inline std::vector<std::unique_ptr<Collectives>> form_group(std::size_t size, const GroupOptions& settings = {},
                                                            const Join& join = join_ucc_group) {
  const ucx::Context context;
  std::vector<std::unique_ptr<Collectives>> ranks(size);
  std::vector<std::string> parts(size);
  std::barrier meeting(static_cast<std::ptrdiff_t>(size));
  on_each_rank(size, [&](std::size_t rank) {
    GroupOptions options = settings;
    options.rank = rank;
    options.size = size;
    options.exchange = [&, rank](const std::string& own) {
      parts[rank] = own;
      meeting.arrive_and_wait();
      std::vector<std::string> all = parts;
      meeting.arrive_and_wait();
      return all;
    };
    ranks[rank] = join(options);
  });
  return ranks;
}

}  // namespace troupe::test
