#include <cstring>
#include <map>
#include <random>
#include <thread>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <troupe/engine/weights/staging.hpp>
#include <troupe/engine/weights/transfer.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

using Contents = std::map<std::string, std::string>;

Contents contents_of(unsigned version) {
  std::mt19937 random(version);
  Contents contents;
  for (const std::size_t size : {1023, 1024, 1025, 10000}) {
    std::string& bytes = contents[std::to_string(size)];
    while (bytes.size() < size) bytes += static_cast<char>(random());
  }
  return contents;
}

struct Receiver {
  /// Takes the newest version, through `worker`, from the staging that `source` serves.
  Receiver(ucx::Worker& worker, const Staging& staging, const ucx::Worker& source, double deadline = 10)
      : snapshot(staging.newest()),
        transfer(worker, wire::decode<Manifest>(wire::encode(snapshot->manifest(source))),
                 {[](const Slice&) { return true; },
                  [this](const Slice& slice, std::span<const std::byte> bytes) {
                    got[slice.tensor].replace(slice.tensor_offset, bytes.size(),
                                              reinterpret_cast<const char*>(bytes.data()), bytes.size());
                  }},
                 deadline) {}

  /// False if there was nothing left to pull.
  bool advance() {
    const auto bucket = transfer.next_bucket();
    if (bucket) transfer.pull(snapshot->open(*bucket).location);
    return bucket.has_value();
  }

  const Contents& finish() {
    while (advance()) {
    }
    return got;
  }

  Contents got;
  std::shared_ptr<Snapshot> snapshot;
  Transfer transfer;
};

struct Fixture {
  void publish(unsigned version, Snapshot::Kind kind = Snapshot::Kind::copied) {
    TensorSources tensors;
    for (const auto& [name, bytes] : contents_of(version)) {
      tensors.push_back(
          {name, "U8", {std::ssize(bytes)}, bytes.size(), [bytes](std::size_t offset, std::span<std::byte> out) {
             std::memcpy(out.data(), &bytes[offset], out.size());
           }});
    }
    staging.publish(kind, version, "trainer 0", tensors);
  }

  std::shared_ptr<ucx::Context> context = std::make_shared<ucx::Context>();
  ucx::Worker worker{context};
  Staging staging{context, 1024};
};

std::ptrdiff_t open_descriptors() { return std::distance(fs::directory_iterator("/proc/self/fd"), {}); }

}  // namespace

TEST_CASE_METHOD(Fixture, "tensors around the bucket's size arrive byte for byte, at this worker or another") {
  const auto kind = GENERATE(Snapshot::Kind::copied, Snapshot::Kind::streamed);
  publish(1, kind);
  CHECK(Receiver(worker, staging, worker).finish() == contents_of(1));
  CHECK(staging.buckets() == (kind == Snapshot::Kind::copied ? 13 : 1));

  ucx::Worker other(std::make_shared<ucx::Context>());
  const std::jthread server([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) worker.progress(0.01);
  });
  CHECK(Receiver(other, staging, worker).finish() == contents_of(1));
}

TEST_CASE_METHOD(Fixture, "a slow receiver keeps its whole version while newer ones pass it") {
  publish(1);
  Receiver slow(worker, staging, worker);
  for (unsigned version = 2; version < 6; ++version) {
    REQUIRE(slow.advance());
    publish(version);
    for (int i = 0; i < 2; ++i) CHECK(Receiver(worker, staging, worker).finish() == contents_of(version));
    CHECK(staging.buckets() == 26);
  }
  CHECK(slow.finish() == contents_of(1));
  slow.snapshot.reset();
  publish(6);
  CHECK(staging.buckets() == 13);
}

TEST_CASE_METHOD(Fixture, "a damaged slice is named, and never stored") {
  publish(3);
  // The buckets' memory is this process's own.
  *std::bit_cast<char*>(staging.newest()->open(0).location.address) ^= 1;
  Receiver receiver(worker, staging, worker);
  CHECK_THROWS_WITH(receiver.finish(), ContainsSubstring("10000 of version 3 arrived damaged from trainer 0"));
  CHECK(receiver.got.empty());
}

TEST_CASE("a source that freezes or dies in mid-transfer is named within the deadline") {
  // Over shared memory a reader needs no help from its source.
  ::setenv("UCX_TLS", "tcp", 1);
  auto source = std::make_unique<Fixture>();
  ucx::Worker reader(std::make_shared<ucx::Context>());
  ::unsetenv("UCX_TLS");
  source->publish(1);
  Receiver receiver(reader, source->staging, source->worker, 2);
  {
    const std::jthread server([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) source->worker.progress(0.01);
    });
    REQUIRE(receiver.advance());
  }
  if (GENERATE(false, true)) source.reset();
  CHECK_THROWS_WITH(receiver.finish(), ContainsSubstring("read from trainer 0"));
}

TEST_CASE_METHOD(Fixture, "500 syncs leave buckets and descriptors flat") {
  std::ptrdiff_t descriptors = 0;
  for (unsigned version = 0; version < 500; ++version) {
    publish(version);
    REQUIRE(Receiver(worker, staging, worker).finish() == contents_of(version));
    if (version == 0) descriptors = open_descriptors();
  }
  CHECK(open_descriptors() == descriptors);
  CHECK(staging.buckets() == 13);
}
