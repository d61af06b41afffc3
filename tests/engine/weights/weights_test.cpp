#include <cstring>
#include <map>
#include <random>
#include <thread>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/models.hpp"
#include <troupe/engine/weights/lender.hpp>
#include <troupe/engine/weights/transfer.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;
using Kind = Snapshot::Kind;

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

/// What a checkpoint engine has, in a process of its own as far as UCX can tell. `transports` is UCX_TLS; with "none"
/// all such nodes are one process.
struct Node {
  Node(std::string own_name, const std::string& transports)
      : name(std::move(own_name)),
        context(make_context(transports)),
        server(transports == "none" ? nullptr : std::make_unique<ucx::Worker>(context)),
        staging(std::make_shared<BucketPool>(context, server ? server->address() : "", 1024)),
        links(context, staging.pool().server(), [this](const auto&, const std::string& over) { link = over; }) {
    if (server) thaw();
    sink->store = [this](const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) {
      std::memcpy(&got.at(tensor.name)[offset], bytes.data(), bytes.size());
    };
    sink->read = [this](const TensorInfo& tensor, std::size_t offset, std::span<std::byte> out) {
      std::memcpy(out.data(), &got.at(tensor.name)[offset], out.size());
    };
  }

  static std::shared_ptr<ucx::Context> make_context(const std::string& transports) {
    if (transports != "none") ::setenv("UCX_TLS", transports.c_str(), 1);
    auto made = std::make_shared<ucx::Context>();
    ::unsetenv("UCX_TLS");
    return made;
  }

  void thaw() {
    serving = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) server->progress(0.01);
    });
  }

  void publish(unsigned version, Kind kind = Kind::copied) {
    TensorSources tensors;
    for (const auto& [tensor, bytes] : contents_of(version)) {
      tensors.push_back(
          {{tensor, "U8", {std::ssize(bytes)}, bytes.size()}, [bytes](std::size_t offset, std::span<std::byte> out) {
             std::memcpy(out.data(), &bytes[offset], out.size());
           }});
    }
    manifest = staging.publish(Channel::sampler, version, kind, tensors);
  }

  /// Starts on the holder's newest version, or goes on with it.
  void read_from(Node& other) {
    if (!transfer || manifest.version != other.manifest.version) {
      manifest = wire::decode<Manifest>(wire::encode(other.manifest));
      transfer = std::make_unique<Transfer>(manifest, sink, staging, links, /*timeout_seconds=*/2);
    }
    holder = &other;
    transfer->read_from({other.name});
    ++attempt;
    gone = false;
  }

  /// One bucket, if the holder has it.
  bool advance() {
    while (const auto bucket = transfer->next_to_open()) {
      holder->lender.ask({name, attempt, manifest.channel, manifest.version, bucket->bucket, bucket->finished});
    }
    while (auto answer = holder->lender.next_answer()) holder->answers[answer->first].push_back(answer->second);
    for (const Opened& opened : std::exchange(holder->answers[name], {})) {
      gone = gone || opened.gone;
      if (!gone) transfer->opened(opened.bucket);
    }
    if (!transfer->has_work()) return false;
    for (const auto before = transfer->finished_buckets(); transfer->finished_buckets() == before;) transfer->advance();
    if (transfer->whole()) served = holder->lender.release(name).value_or(Lender::Served{}).bytes;
    return true;
  }

  const Contents& finish() {
    while (advance()) {
    }
    links.tidy();
    return got;
  }

  const Contents& pull(Node& other) {
    read_from(other);
    return finish();
  }

  std::string name, link;
  Contents got = contents_of(1000);
  std::shared_ptr<Sink> sink = std::make_shared<Sink>();
  std::shared_ptr<ucx::Context> context;
  std::unique_ptr<ucx::Worker> server;
  Staging staging;
  Lender lender{staging};
  std::map<std::string, std::vector<Opened>> answers;
  Links links;
  Manifest manifest;
  std::unique_ptr<Transfer> transfer;
  Node* holder = nullptr;
  std::int64_t attempt = 0;
  std::size_t served = 0;
  bool gone = false;
  std::jthread serving;
};

struct Fixture {
  const std::string transports = GENERATE("none", "sm", "tcp");
  Node source{"trainer 0", transports}, first{"rollout 0", transports}, second{"rollout 1", transports};
};

std::size_t lines_in(const char* path) { return std::ranges::count(read_file(path), '\n'); }
std::ptrdiff_t open_descriptors() { return std::distance(fs::directory_iterator("/proc/self/fd"), {}); }

}  // namespace

TEST_CASE("tensors around the bucket's size arrive byte for byte, over each transport") {
  Fixture nodes;
  const auto kind = GENERATE(Kind::copied, Kind::streamed);
  nodes.source.publish(1, kind);
  CHECK(nodes.first.pull(nodes.source) == contents_of(1));
  CHECK(nodes.first.served == 13072);
  CHECK(nodes.source.staging.pool().size() == (kind == Kind::copied ? 13 : 2));
  CHECK_THAT(nodes.first.link, ContainsSubstring(nodes.transports == "sm"    ? "/memory"
                                                 : nodes.transports == "tcp" ? "tcp/lo"
                                                                             : ""));
}

TEST_CASE("a receiver relays each bucket as soon as it has it, in two buckets of its own") {
  auto [transports, source, first, second] = Fixture();
  source.publish(1);
  first.read_from(source);
  second.read_from(first);
  while (!first.transfer->whole()) {
    REQUIRE_FALSE(second.advance());
    REQUIRE((first.advance() && second.advance()));
  }
  CHECK(second.got == contents_of(1));
  CHECK(first.staging.pool().size() <= 2);
}

TEST_CASE("a slow receiver keeps its whole version while newer ones pass it") {
  auto [transports, source, first, second] = Fixture();
  Node slow("rollout 2", transports);
  source.publish(1);
  slow.read_from(source);
  for (unsigned version = 2; version < 6; ++version) {
    REQUIRE(slow.advance());
    source.publish(version);
    CHECK(first.pull(source) == contents_of(version));
    CHECK(second.pull(first) == contents_of(version));
    CHECK(source.staging.pool().size() == 26);
  }
  CHECK(slow.finish() == contents_of(1));
  source.publish(6);
  CHECK(source.staging.pool().size() == 13);
}

TEST_CASE("a relay that moves on says so, and never mixes two versions") {
  auto [transports, source, first, second] = Fixture();
  source.publish(1);
  first.pull(source);
  second.read_from(first);
  REQUIRE(second.advance());
  SECTION("its reader goes on from the source") {
    // Stands for any version that overwrites the relay's tensors.
    first.staging.relay({.bucket_bytes = 1024}, *first.sink);
    first.got = contents_of(2);
    second.finish();
    CHECK((second.gone && second.transfer->finished_buckets() == 2));
    CHECK(second.pull(source) == contents_of(1));
    CHECK(second.served == 13072 - 2048);
  }
  SECTION("or skips to the newest") {
    source.publish(2);
    first.pull(source);
    second.finish();
    CHECK(second.gone);
    CHECK(second.pull(source) == contents_of(2));
  }
}

TEST_CASE("a damaged slice is named, and never stored, whether the source or a relay damaged it") {
  auto [transports, source, first, second] = Fixture();
  source.publish(3);
  first.pull(source);
  Node& holder = GENERATE(true, false) ? source : first;
  first.got["10000"][5] ^= 1;
  if (const auto opened = source.staging.find(Channel::sampler, 3)->open(0)) opened->first->bytes()[5] ^= std::byte{1};
  CHECK_THROWS_WITH(second.pull(holder), ContainsSubstring("10000 of version 3 arrived damaged from " + holder.name));
  CHECK(second.got == contents_of(1000));
}

TEST_CASE("a source that freezes or dies in mid-transfer is named within the deadline") {
  // Over shared memory a reader needs no help from its source.
  Node source("trainer 0", "tcp"), receiver("rollout 0", "tcp");
  source.publish(1);
  receiver.read_from(source);
  REQUIRE(receiver.advance());
  source.serving = {};
  if (GENERATE(false, true)) source.server.reset();
  CHECK_THROWS_WITH(receiver.finish(), ContainsSubstring("trainer 0"));
}

TEST_CASE("reads through shared memory are one-sided: they go on while the source is frozen") {
  Node source("trainer 0", "sm"), receiver("rollout 0", "sm");
  source.publish(1);
  source.serving = {};
  CHECK(receiver.pull(source) == contents_of(1));
}

TEST_CASE("500 syncs leave buckets, descriptors and mappings flat") {
  auto [transports, source, first, second] = Fixture();
  std::ptrdiff_t descriptors = 0;
  std::size_t mappings = 0, segments = 0;
  for (unsigned version = 0; version < 500; ++version) {
    // A reader that is still on the version before makes the source take new buckets, and later free some.
    if (version % 5 == 1) source.lender.ask({"slow", version, Channel::sampler, version - 1});
    source.publish(version);
    source.lender.release("slow");
    REQUIRE(first.pull(source) == contents_of(version));
    REQUIRE(second.pull(first) == contents_of(version));
    if (version != 19) continue;
    descriptors = open_descriptors();
    mappings = lines_in("/proc/self/maps");
    segments = source.staging.pool().size() + first.staging.pool().size();
  }
  CHECK(open_descriptors() == descriptors);
  CHECK(lines_in("/proc/self/maps") <= mappings + 20);
  CHECK(source.staging.pool().size() + first.staging.pool().size() == segments);
}

TEST_CASE("weights that are cast for a sampler are PyTorch's rounding, and a relay gives the same bytes back") {
  const auto [dtype, type] =
      GENERATE(std::pair("BF16", at::kBFloat16), std::pair("F16", at::kHalf), std::pair("F32", at::kFloat));
  const Model model = test::tiny_model();
  const Weights trained = test::seeded_weights(model.spec, Layout::plain);
  Weights packed(model.spec, {Layout::decoding}), relayed(model.spec);
  auto [transports, source, first, second] = Fixture();
  first.sink = sink_for({&packed}, nullptr);
  second.sink = sink_for({&relayed}, nullptr);
  const bool from_files = GENERATE(true, false);
  source.manifest = source.staging.publish(Channel::sampler, 0, Kind::copied,
                                           from_files ? cast(trained.sources(), dtype) : trained.sources(dtype));
  first.pull(source);
  second.pull(first);
  CHECK(second.served == model.spec.parameter_count() * element_bytes(dtype));
  CHECK(test::flat(relayed).equal(test::flat(trained).to(type).to(at::kFloat)));
}

TEST_CASE("the loader fills buckets for two trainers at a time, and a version that is read in place can be revoked") {
  Node source("loader 0", "none");
  const TensorSources tensors = random_weights(test::tiny_model().spec, 0);
  for (const std::int64_t share : {0, 1, 2}) {
    source.staging.publish(trainer_channel(share), 0, Kind::streamed, tensors);
    for (const std::uint64_t bucket : {0, 1})
      source.lender.ask({std::to_string(share), 0, trainer_channel(share), 0, bucket});
  }
  const auto answer = [&] { return source.lender.next_answer().value_or(std::pair("nobody", Opened{})); };
  for (const char* reader : {"0", "0", "1", "1", "nobody"}) CHECK(answer().first == reader);
  source.lender.release("0");
  CHECK(answer().first == "2");
  source.staging.find(trainer_channel(2), 0)->revoke();
  CHECK(answer().second.gone);
  CHECK(source.staging.pool().size() == 4);
}
