#include <troupe/engine/gateway/keys.hpp>
#include <troupe/io/net/tls.hpp>

namespace troupe {
namespace {

constexpr std::string_view prefix = "sk-troupe-";

}  // namespace

std::string make_key() { return std::string(prefix) + tls::make_secret(); }

std::string without_keys(std::string_view text) {
  std::string kept;
  for (std::size_t at = 0; (at = text.find(prefix)) != std::string_view::npos;) {
    at += prefix.size();
    const std::size_t end = std::min(text.size(), text.find_first_not_of("0123456789abcdef", at));
    kept.append(text.substr(0, at)).append(end > at ? "..." : "");
    text.remove_prefix(end);
  }
  return kept.append(text);
}

}  // namespace troupe
