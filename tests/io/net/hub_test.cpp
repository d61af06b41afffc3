#include <algorithm>
#include <future>
#include <vector>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "io/net/fake_hub.hpp"
#include <troupe/io/formats/json.hpp>

using namespace troupe;
using namespace std::chrono_literals;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::MessageMatches;
using test::FakeHub;
using test::Reply;
using test::Request;

namespace {

void use_shards(FakeHub& fake, const Json& weight_map) {
  fake.files.erase("model.safetensors");
  fake.files["model.safetensors.index.json"] = to_text({{"weight_map", weight_map}});
}

}  // namespace

TEST_CASE("hub names are told from paths") {
  for (const char* name : {"gpt2", "org/Model-1.5B_x"}) CHECK(is_hub_name(name));
  for (const char* name : {"", "/a", "a/", "./a", "../a", "~/a", "a/b/c", "a/..", "a--b", "a b", "a/b.git", "a?b"}) {
    CHECK_FALSE(is_hub_name(name));
  }
}

TEST_CASE("hub options come from the variables of huggingface_hub") {
  const test::TempDir dir;
  std::map<std::string, test::ScopedVariable> variables;
  for (const char* name : {"HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN",
                           "HF_TOKEN_PATH", "HF_ENDPOINT", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "CURL_CA_BUNDLE",
                           "SSL_CERT_FILE", "HF_HUB_DOWNLOAD_TIMEOUT"}) {
    variables.try_emplace(name, name, nullptr);
  }
  const auto with = [&](const char* name, const std::string& value) {
    variables.at(name).set(value.c_str());
    return HubOptions::from_environment();
  };
  CHECK(with("HOME", dir.path()).cache == dir / ".cache/huggingface/hub");
  CHECK(with("XDG_CACHE_HOME", dir / "xdg").cache == dir / "xdg/huggingface/hub");
  CHECK(with("HF_HOME", "~").cache == dir / "hub");
  CHECK(with("HF_HUB_CACHE", dir / "own").cache == dir / "own");
  CHECK(with("HF_TOKEN", "").token.empty());
  write_file(dir / "token", "stored\n");
  CHECK(with("HF_TOKEN", "").token == "stored");
  CHECK(with("HF_TOKEN", "given").token == "given");
  CHECK(with("HF_ENDPOINT", "https://mirror.example").endpoint == "https://mirror.example");
  CHECK_FALSE(with("HF_HUB_OFFLINE", "0").offline);
  CHECK(with("HF_HUB_OFFLINE", "True").offline);
  CHECK(with("SSL_CERT_FILE", "/a.pem").ca_bundle == "/a.pem");
  CHECK(with("CURL_CA_BUNDLE", "/b.pem").ca_bundle == "/b.pem");
  CHECK(with("HF_HUB_DOWNLOAD_TIMEOUT", "90").stall_timeout == 90s);
  CHECK_THROWS_AS(with("HF_HUB_DOWNLOAD_TIMEOUT", "soon"), InputError);
}

TEST_CASE_METHOD(FakeHub, "a model lands in the layout of huggingface_hub") {
  std::vector<std::size_t> seen;
  const fs::path snapshot = fetch([&](std::string_view file, std::size_t done, std::size_t total) {
    CHECK(total == files.at(std::string(file)).size());
    if (file == "model.safetensors") seen.push_back(done);
  });
  CHECK(snapshot == folder() / "snapshots" / commit);
  CHECK(read_file(folder() / "refs/main") == commit);
  for (const char* file : {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}) {
    CHECK(holds(snapshot, file));
    CHECK(fs::read_symlink(snapshot / file) == "../../blobs/" + etag(file));
  }
  CHECK(std::distance(fs::directory_iterator(folder() / "blobs"), {}) == 4);
  CHECK(fs::exists(folder() / ".no_exist" / commit / "chat_template.jinja"));
  REQUIRE(seen.size() >= 2);
  CHECK((seen.front() == 0 && seen.back() == 100'000 && std::ranges::is_sorted(seen)));
}

TEST_CASE_METHOD(FakeHub, "a complete model costs no request") {
  const fs::path snapshot = fetch();
  hub.take_requests();
  options.offline = GENERATE(false, true);
  CHECK(fetch() == snapshot);
  CHECK(hub.take_requests().empty());
}

TEST_CASE_METHOD(FakeHub, "only the indexed shards are fetched") {
  use_shards(*this, {{"a", "1.safetensors"}, {"b", "1.safetensors"}, {"c", "more/#2 b.safetensors"}});
  files.insert({{"1.safetensors", "one"}, {"more/#2 b.safetensors", "two"}, {"3.safetensors", "three"}});
  const fs::path snapshot = fetch();
  CHECK(holds(snapshot, "1.safetensors"));
  CHECK(holds(snapshot, "more/#2 b.safetensors"));
  CHECK(storage.take_requests().size() == 2);
  hub.take_requests();
  CHECK(fetch() == snapshot);
  CHECK(hub.take_requests().empty());

  fs::remove(folder() / "blobs" / etag("1.safetensors"));
  CHECK(holds(fetch(), "1.safetensors"));
  CHECK(storage.take_requests().size() == 1);
}

TEST_CASE_METHOD(FakeHub, "a shard's name cannot leave the snapshot") {
  const std::string outside = dir / "outside.safetensors";
  const auto shard = GENERATE_COPY(as<std::string>{}, "../x.safetensors", "a/../../x.safetensors", outside, "", "a/");
  use_shards(*this, {{"a", shard}});
  files[shard] = "content";
  CHECK_THROWS_MATCHES(fetch(), InputError, MessageMatches(ContainsSubstring("not a file in its folder")));
  CHECK(storage.take_requests().empty());
}

TEST_CASE_METHOD(FakeHub, "a commit or etag cannot leave its folder") {
  const std::string header = GENERATE("X-Repo-Commit", "X-Linked-ETag");
  hub_fault = [&](const Request&, Reply& reply) { reply.headers[header] = "../../../outside"; };
  CHECK_THROWS_WITH(fetch(), ContainsSubstring("malformed"));
  CHECK(fs::is_empty(dir.path()));
}

TEST_CASE_METHOD(FakeHub, "a snapshot that may lack optional files serves while the hub does not") {
  const fs::path snapshot = fetch();
  fs::remove_all(folder() / ".no_exist");
  hub.take_requests();

  SECTION("offline") {
    options.offline = true;
    CHECK(fetch() == snapshot);
    CHECK(hub.take_requests().empty());
  }
  SECTION("after one failed try") {
    const int status = GENERATE(0, 401, 503);
    hub_fault = [status](const Request&, Reply& reply) { reply = {status}; };
    CHECK(fetch() == snapshot);
    CHECK(hub.take_requests().size() == 1);
  }
  SECTION("when a newer commit breaks off") {
    commit = std::string(40, 'b');
    files["model.safetensors"] = "newer";
    storage_fault = [](const Request&, Reply& reply) { reply = {500}; };
    CHECK(fetch() == snapshot);
    CHECK(read_file(folder() / "refs/main") == std::string(40, 'a'));
  }
  SECTION("but not without its tokenizer") {
    fs::remove(snapshot / "tokenizer.json");
    options.offline = true;
    CHECK_THROWS_AS(fetch(), InputError);
  }
}

TEST_CASE_METHOD(FakeHub, "a newer commit reuses the blobs that did not change") {
  fetch();
  fs::remove_all(folder() / ".no_exist");
  commit = std::string(40, 'b');
  files["chat_template.jinja"] = files["additional_chat_templates/tool_use.jinja"] = "{{ messages }}";
  const fs::path snapshot = fetch();
  CHECK(holds(snapshot, "additional_chat_templates/tool_use.jinja"));
  CHECK(snapshot.filename() == commit);
  CHECK(holds(snapshot, "chat_template.jinja"));
  CHECK(holds(snapshot, "model.safetensors"));
  CHECK(storage.take_requests().size() == 1);
}

TEST_CASE_METHOD(FakeHub, "a model that cannot be had is bad input with a mend") {
  std::string name = "org/tiny";
  const auto is_refused_with = [&](const std::string& mend) {
    CHECK_THROWS_MATCHES(fetch_model(name, options), InputError, MessageMatches(ContainsSubstring(mend)));
  };
  SECTION("no name") {
    name = "../tiny";
    is_refused_with("org/name");
  }
  SECTION("unknown") {
    name = "org/other";
    is_refused_with("Check its name");
  }
  SECTION("gated") {
    hub_fault = [](const Request&, Reply& reply) { reply = {403, {{"X-Error-Code", "GatedRepo"}}}; };
    is_refused_with("Accept its terms");
  }
  SECTION("no config") {
    files.erase("config.json");
    is_refused_with("has no config.json");
  }
  SECTION("no safetensors") {
    files.erase("model.safetensors");
    is_refused_with("save_pretrained");
  }
  SECTION("a shard is missing") {
    use_shards(*this, {{"a", "1.safetensors"}});
    is_refused_with("lacks its file 1.safetensors");
  }
  SECTION("an index without shards") {
    use_shards(*this, Json::object());
    is_refused_with("has no weight_map");
  }
  SECTION("offline") {
    options.offline = true;
    is_refused_with("HF_HUB_OFFLINE");
  }
}

TEST_CASE_METHOD(FakeHub, "a blob that another process has locked is waited for") {
  const std::string weights = etag("model.safetensors");
  const fs::path locks = options.cache / ".locks/models--org--tiny";
  fs::create_directories(locks);
  fs::create_directories(folder() / "blobs");
  std::optional<File> other(std::in_place, locks / (weights + ".lock"), File::Mode::append);
  REQUIRE(other->try_lock());

  SECTION("and used once it is there") {
    write_file(folder() / "blobs" / (weights + ".1234abcd.incomplete"), "12345");
    const fs::path snapshot = fetch([&](std::string_view file, std::size_t done, std::size_t) {
      if (file != "model.safetensors") return;
      CHECK(done == 5);
      write_file(folder() / "blobs" / weights, files.at("model.safetensors"));
      other.reset();
    });
    CHECK(holds(snapshot, "model.safetensors"));
  }
  SECTION("but not for ever") {
    options.lock_timeout = 10ms;
    CHECK_THROWS_WITH(fetch(), ContainsSubstring(weights + ".lock"));
  }
  CHECK(storage.take_requests().empty());
}

TEST_CASE_METHOD(FakeHub, "fetches at the same time download each file once") {
  std::vector<std::future<fs::path>> fetches(4);
  for (auto& one : fetches) one = std::async(std::launch::async, [&] { return fetch(); });
  for (auto& one : fetches) CHECK(holds(one.get(), "model.safetensors"));
  CHECK(storage.take_requests().size() == 1);
}
