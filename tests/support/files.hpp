#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include <catch2/catch_test_macros.hpp>

namespace troupe::test {

/// A fresh folder that is removed with all that it holds.
class TempDir {
 public:
  TempDir() {
    std::string name = std::filesystem::temp_directory_path() / "troupe-test-XXXXXX";
    REQUIRE(::mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// Returns a file of the checkout. TROUPE_CHECKOUT says where that is for a test program that was built on another
/// host.
inline std::filesystem::path source_file(const std::filesystem::path& name) {
  const char* moved = std::getenv("TROUPE_CHECKOUT");
  return (moved != nullptr ? moved : TROUPE_SOURCE_DIR) / name;
}

/// Returns a file of the public test data beside the checkout. Skips the test where it is absent.
inline std::filesystem::path shared_file(const std::filesystem::path& name) {
  auto path = source_file("../shared/data") / name;
  if (!std::filesystem::exists(path)) SKIP("../shared/data/" << name.string() << " is absent");
  return path;
}

}  // namespace troupe::test
