#include <troupe/engine/gateway/keys.hpp>
#include <troupe/io/net/tls.hpp>

namespace troupe {
namespace {

constexpr std::string_view prefix = "sk-troupe-";

}  // namespace

std::string make_key() { return std::string(prefix) + tls::make_secret(); }

std::string without_keys(std::string text) {
  for (std::size_t at = text.find(prefix); at != std::string::npos; at = text.find(prefix, at)) {
    at += prefix.size();
    text.replace(at, text.find_first_not_of("0123456789abcdef", at) - at, "...");
  }
  return text;
}

}  // namespace troupe
