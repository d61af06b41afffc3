#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <sstream>

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <troupe/io/error.hpp>
#include <troupe/io/files.hpp>
#include <troupe/io/net/interfaces.hpp>

namespace troupe {
namespace {

std::string text_of(const sockaddr* address) {
  std::array<char, INET_ADDRSTRLEN> text{};
  ::inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, text.data(), text.size());
  return text.data();
}

}  // namespace

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw Error("cannot list the network interfaces: {}", last_error());
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, &::freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & IFF_RUNNING) != 0) interfaces.push_back({entry->ifa_name, text_of(entry->ifa_addr)});
  }
  return interfaces;
}

std::vector<std::string> list_rdma_ports(bool active) {
  std::vector<std::string> ports;
  std::error_code absent;
  for (const fs::path& adapter : fs::directory_iterator("/sys/class/infiniband", absent)) {
    for (const fs::path& port : fs::directory_iterator(adapter / "ports", absent)) {
      std::string state;
      std::getline(std::ifstream(port / "state"), state);
      if (active && !state.ends_with(" ACTIVE")) continue;
      ports.push_back(fmt::format("{}:{}", adapter.filename().string(), port.filename().string()));
    }
  }
  std::ranges::sort(ports);
  return ports;
}

std::optional<std::string> resolve_host(const std::string& name) {
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (::getaddrinfo(name.c_str(), nullptr, &hints, &first) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(first, &::freeaddrinfo);
  return text_of(first->ai_addr);
}

std::optional<std::string> address_towards(const std::string& address) {
  const Descriptor probe(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_in end{.sin_family = AF_INET, .sin_port = htons(1)};
  auto* any = reinterpret_cast<sockaddr*>(&end);
  socklen_t size = sizeof end;
  if (::inet_pton(AF_INET, address.c_str(), &end.sin_addr) != 1 || ::connect(probe.get(), any, size) != 0 ||
      ::getsockname(probe.get(), any, &size) != 0) {
    return std::nullopt;
  }
  return text_of(any);
}

std::string default_interface() {
  std::ifstream routes("/proc/self/net/route");
  for (std::string line; std::getline(routes, line);) {
    std::string name, destination;
    if (std::istringstream(line) >> name >> destination && destination == "00000000") return name;
  }
  return "";
}

}  // namespace troupe
