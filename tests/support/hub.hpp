#pragma once

#include <catch2/catch_test_macros.hpp>

#include <troupe/io/error.hpp>
#include <troupe/io/net/hub.hpp>

namespace troupe::test {

/// Returns SmolLM2's folder in the standard cache. Skips the test if the hub cannot give it.
inline fs::path smollm2_folder() {
  fs::path folder;
  try {
    folder = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", HubOptions::from_environment());
  } catch (const Error& error) {
    SKIP("needs SmolLM2 from the hub: " << error.what());
  }
  return folder;
}

}  // namespace troupe::test
