// UCX lets whoever connects to one of its TCP ports read and write the process's memory, and has no hook to check a
// caller. But its transports do all that in libuct through a few functions of libucs, and a program's own definition of
// such a function comes first. The ones here wrap UCX's.
//
// A caller's first bytes are a fresh nonce and an HMAC of that and of the address that it calls, under the job's
// secret. The port answers with an HMAC of its own. UCX reads nothing from a connection before the other end has proved
// itself, and neither end waits for the other, so a frozen peer holds nothing up.
#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include <dlfcn.h>
#include <netinet/tcp.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <poll.h>
#include <sys/stat.h>

extern "C" {
#include <ucs/sys/sock.h>
}

#include <troupe/io/error.hpp>
#include <troupe/io/net/ucx_gate.hpp>

// The header that declares this function is not installed.
extern "C" ucs_status_t ucs_sysv_alloc(std::size_t* size, std::size_t max_size, void** address_p, int flags,
                                       const char* alloc_name, int* shmid);

namespace troupe::ucx {
namespace {

// The system keeps a caller that sends nothing from UCX for this long. It is then turned away.
constexpr int silent_seconds = 5, connect_milliseconds = 30'000;
// A process may be in several jobs, and cannot tell which a connection is for. So it offers a proof for each.
constexpr std::size_t max_secrets = 16;

using Digest = std::array<unsigned char, 32>;

struct Greeting {
  Digest nonce;
  std::array<Digest, max_secrets> proofs;
};

struct Gate {
  std::mutex mutex;
  std::multiset<std::string> secrets;
  /// These are the nonces of the callers that were let in, so that a greeting works only once.
  std::set<Digest> spent;
  /// For each socket whose port has not proved itself yet, this holds the answers that would do.
  std::map<int, std::vector<Digest>> awaited;
};

/// Returns the gate, which is never destroyed, since UCX's threads may outlast main.
Gate& gate() {
  static auto* const one = new Gate;
  return *one;
}

thread_local std::int64_t ports_opened = 0;

template <class Function>
Function* ucx_own(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

/// `side` keeps a caller's proof from serving as a port's.
Digest proof(const std::string& secret, char side, const Digest& nonce, const sockaddr* port) {
  std::array<char, UCS_SOCKADDR_STRING_LEN> address{};
  const std::string text =
      side + std::string(nonce.begin(), nonce.end()) + ucs_sockaddr_str(port, address.data(), address.size());
  Digest digest{};
  const bool made =
      HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data(), nullptr) != nullptr;
  // Nothing may be thrown through UCX, and zeros would be a proof that anyone can give.
  if (!made) std::abort();
  return digest;
}

bool has(const auto& digests, const Digest& wanted) {
  return std::ranges::any_of(
      digests, [&](const Digest& one) { return CRYPTO_memcmp(one.data(), wanted.data(), one.size()) == 0; });
}

bool send_whole(int socket, const auto& message) {
  return ::send(socket, &message, sizeof message, MSG_NOSIGNAL) == sizeof message;
}

bool greet(int socket, const sockaddr* port) {
  Greeting greeting{};
  if (RAND_bytes(greeting.nonce.data(), greeting.nonce.size()) != 1) return false;
  const std::scoped_lock lock(gate().mutex);
  std::vector<Digest>& answers = gate().awaited[socket] = {};
  for (const std::string& secret : std::set(gate().secrets.begin(), gate().secrets.end())) {
    greeting.proofs.at(answers.size()) = proof(secret, 'c', greeting.nonce, port);
    answers.push_back(proof(secret, 'p', greeting.nonce, port));
  }
  return send_whole(socket, greeting);
}

/// A greeting is one segment, and the system has held the connection back until its first came.
bool admit(int socket) {
  Greeting greeting{};
  sockaddr_storage own{};
  auto* port = reinterpret_cast<sockaddr*>(&own);
  socklen_t size = sizeof own;
  if (::recv(socket, &greeting, sizeof greeting, MSG_DONTWAIT) != sizeof greeting ||
      ::getsockname(socket, port, &size) != 0) {
    return false;
  }
  const std::scoped_lock lock(gate().mutex);
  gate().awaited.erase(socket);
  const auto shared = std::ranges::find_if(gate().secrets, [&](const std::string& secret) {
    return has(greeting.proofs, proof(secret, 'c', greeting.nonce, port));
  });
  return shared != gate().secrets.end() && gate().spent.insert(greeting.nonce).second &&
         send_whole(socket, proof(*shared, 'p', greeting.nonce, port));
}

ucs_status_t await_answer(int socket) {
  const std::scoped_lock lock(gate().mutex);
  const auto answers = gate().awaited.find(socket);
  if (answers == gate().awaited.end()) return UCS_OK;
  Digest answer{};
  const ssize_t count = ::recv(socket, answer.data(), answer.size(), MSG_DONTWAIT);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return UCS_ERR_NO_PROGRESS;
  if (count != std::ssize(answer) || !has(answers->second, answer)) return UCS_ERR_CONNECTION_RESET;
  gate().awaited.erase(answers);
  return UCS_OK;
}

}  // namespace

Admission::Admission(std::string secret) : secret_(std::move(secret)) {
  for (const char* name :
       {"ucs_socket_server_init", "ucs_socket_accept", "ucs_socket_connect", "ucs_socket_recv_nb", "ucs_sysv_alloc"}) {
    if (const void* own = ::dlsym(RTLD_NEXT, name); own != nullptr && ::dlsym(RTLD_DEFAULT, name) != own) continue;
    throw Error(
        "Troupe cannot guard UCX, since this program does not export {0}. Link it with -Wl,--export-dynamic-symbol={0}",
        name);
  }
  const std::scoped_lock lock(gate().mutex);
  const std::set distinct(gate().secrets.begin(), gate().secrets.end());
  if (!distinct.contains(secret_) && distinct.size() == max_secrets)
    throw Error("a process can be in {} jobs at once", max_secrets);
  gate().secrets.insert(secret_);
}

Admission::~Admission() {
  const std::scoped_lock lock(gate().mutex);
  gate().secrets.erase(gate().secrets.find(secret_));
}

std::int64_t guarded_ports() { return ports_opened; }

}  // namespace troupe::ucx

using troupe::ucx::ucx_own;

extern "C" {

ucs_status_t ucs_socket_server_init(const sockaddr* saddr, socklen_t socklen, int backlog, int silent_bind,
                                    int reuse_addr, int* listen_fd) {
  static auto* const next = ucx_own<decltype(ucs_socket_server_init)>(__func__);
  const ucs_status_t status = next(saddr, socklen, backlog, silent_bind, reuse_addr, listen_fd);
  if (status != UCS_OK) return status;
  ++troupe::ucx::ports_opened;
  return ucs_socket_setopt(*listen_fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &troupe::ucx::silent_seconds, sizeof(int));
}

ucs_status_t ucs_socket_accept(int fd, sockaddr* addr, socklen_t* length_ptr, int* accept_fd) {
  static auto* const next = ucx_own<decltype(ucs_socket_accept)>(__func__);
  const ucs_status_t status = next(fd, addr, length_ptr, accept_fd);
  if (status != UCS_OK || troupe::ucx::admit(*accept_fd)) return status;
  ucs_close_fd(accept_fd);
  // Any further caller keeps the port readable, so UCX comes back for it.
  return UCS_ERR_NO_PROGRESS;
}

ucs_status_t ucs_socket_connect(int fd, const sockaddr* dest_addr) {
  static auto* const next = ucx_own<decltype(ucs_socket_connect)>(__func__);
  const ucs_status_t status = next(fd, dest_addr);
  if (UCS_STATUS_IS_ERR(status)) return status;
  // A connection is still in progress only with UCX_TCP_CONN_NB. The greeting has to be sent first.
  if (pollfd connected{fd, POLLOUT, 0}; status == UCS_INPROGRESS)
    ::poll(&connected, 1, troupe::ucx::connect_milliseconds);
  return troupe::ucx::greet(fd, dest_addr) ? status : UCS_ERR_UNREACHABLE;
}

ucs_status_t ucs_socket_recv_nb(int fd, void* data, int flags, std::size_t* length_p) {
  static auto* const next = ucx_own<decltype(ucs_socket_recv_nb)>(__func__);
  const ucs_status_t status = troupe::ucx::await_answer(fd);
  if (status == UCS_OK) return next(fd, data, flags, length_p);
  *length_p = 0;
  return status;
}

/// UCX would let the user's group read and write its segments of shared memory.
ucs_status_t ucs_sysv_alloc(std::size_t* size, std::size_t max_size, void** address_p, int flags,
                            const char* alloc_name, int* shmid) {
  static auto* const next = ucx_own<decltype(ucs_sysv_alloc)>(__func__);
  return next(size, max_size, address_p, flags & ~(S_IRWXG | S_IRWXO), alloc_name, shmid);
}

}  // extern "C"
