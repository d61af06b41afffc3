#include "communicator.hpp"

#include <bit>
#include <cstring>
#include <map>
#include <numeric>

#include "device.hpp"
#include <troupe/io/error.hpp>

namespace troupe::simulator {
namespace {

using Kind = gpu::Communicator::Kind;

/// One operation. Streams run one piece of work at a time, so it needs no lock.
struct Meeting {
  std::map<int, std::span<std::byte>> by_rank;

  /// It rounds after each rank, as a ring does.
  void sum_narrow() const {
    for (std::size_t i = 0; i < by_rank.at(0).size() / 2; ++i) {
      c10::BFloat16 sum = 0;
      for (const auto& [rank, bytes] : by_rank) sum += reinterpret_cast<const c10::BFloat16*>(bytes.data())[i];
      for (const auto& [rank, bytes] : by_rank) reinterpret_cast<c10::BFloat16*>(bytes.data())[i] = sum;
    }
  }

  void finish(Kind kind) const {
    const std::size_t size = by_rank.at(0).size(), part = size / by_rank.size();
    if (kind == Kind::narrow_sum) return sum_narrow();
    std::vector<float> sums(kind == Kind::gather ? 0 : size / sizeof(float));
    for (const auto& [rank, bytes] : by_rank) {
      ensure(bytes.size() == size, "all ranks give as much");
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += reinterpret_cast<const float*>(bytes.data())[i];
    }
    for (const auto& [rank, bytes] : by_rank) {
      if (kind == Kind::gather) {
        for (const auto& [other, theirs] : by_rank) std::memmove(&bytes[other * part], &theirs[other * part], part);
      } else if (kind == Kind::sum) {
        std::memcpy(bytes.data(), sums.data(), size);
      } else {
        std::memset(bytes.data(), 0xff, size);
        std::memcpy(&bytes[rank * part], &sums[rank * part / sizeof(float)], part);
      }
    }
  }
};

using Exchanges = std::map<int, Exchange>;

void finish(const Exchanges& by_rank) {
  const auto start_of = [](const std::vector<std::uint64_t>& bytes, int rank) {
    return std::reduce(bytes.begin(), bytes.begin() + rank);
  };
  for (const auto& [from, sender] : by_rank) {
    for (const auto& [to, receiver] : by_rank) {
      ensure(sender.sent_bytes[to] == receiver.received_bytes[from], "a rank receives what the other sends");
      std::copy_n(sender.sent + start_of(sender.sent_bytes, to), sender.sent_bytes[to],
                  receiver.received + start_of(receiver.received_bytes, from));
    }
  }
}

std::byte* on_host(const std::byte* address) {
  auto* host = std::bit_cast<std::byte*>(to_host(std::bit_cast<std::uint64_t>(address)));
  ensure(host != address, "a collective gets device memory");
  return host;
}

class Communicator final : public gpu::Communicator {
 public:
  Communicator(std::string id, int rank, int size) : id_(std::move(id)), rank_(rank), size_(size) {}

  void start(Kind kind, std::span<const std::span<std::byte>> buffers, c10::Stream stream) override {
    ensure(!late_, "an operation starts when the last is on its stream");
    ++counts().collectives;
    std::vector<std::function<bool()>> meets;
    for (const std::span<std::byte> bytes : buffers) {
      const std::span host(on_host(bytes.data()), bytes.size());
      meets.emplace_back(
          [=, key = std::pair(id_, started_++), rank = rank_, size = size_, alive = std::weak_ptr(alive_)] {
            static auto& meetings = *new std::map<std::pair<std::string, int>, Meeting>;
            Meeting& meeting = meetings[key];
            if (alive.expired()) return true;
            if (meeting.by_rank.emplace(rank, host).second && std::ssize(meeting.by_rank) == size) meeting.finish(kind);
            return std::ssize(meeting.by_rank) == size;
          });
    }
    late_ = [=] {
      for (const auto& meet : meets) enqueue(stream, meet);
    };
    polls_ = 0;
  }

  void start(const Exchange& exchange, c10::Stream stream) override {
    ensure(!late_, "an operation starts when the last is on its stream");
    const Exchange host{on_host(exchange.sent), on_host(exchange.received), exchange.sent_bytes,
                        exchange.received_bytes};
    const auto meet = [=, key = std::pair(id_, started_++), rank = rank_, size = size_, alive = std::weak_ptr(alive_)] {
      static auto& meetings = *new std::map<std::pair<std::string, int>, Exchanges>;
      Exchanges& by_rank = meetings[key];
      if (alive.expired()) return true;
      if (by_rank.emplace(rank, host).second && std::ssize(by_rank) == size) finish(by_rank);
      return std::ssize(by_rank) == size;
    };
    late_ = [=] { enqueue(stream, meet); };
    polls_ = 0;
  }

  bool ready() override {
    if (late_ && ++polls_ > 1) std::exchange(late_, {})();
    return !late_;
  }

 private:
  std::string id_;
  int rank_, size_, started_ = 0, polls_ = 0;
  std::function<void()> late_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
};

}  // namespace

std::unique_ptr<gpu::Communicator> connect(const std::string& id, int rank, int size) {
  return std::make_unique<Communicator>(id, rank, size);
}

}  // namespace troupe::simulator
